"""An optimizer's parameters as the pipeline knows them, and their gradients."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.entries import Bundle
from gradpipe.pipeline.gradients import Gradients, Part
from gradpipe.tables.stores.group import cannot_teach
from gradpipe.torch.weights.anchor import Delivery, TableParameter
from gradpipe.torch.weights.anchors import clear_gradients, restore_gradients

from .backend import OPS, describe, entry_of
from .formulas import Group
from .model import ModelView, sharded_error

_PARAMS = operator.itemgetter("params")


def _layout(groups: Sequence[Group]) -> tuple[list[int], list[int]]:
    lists = list(map(_PARAMS, groups))
    return list(map(len, lists)), list(map(id, itertools.chain.from_iterable(lists)))


class Parameters:
    """Made again whenever the groups change. A layer's tables cost no Python each in a step.

    Attributes:
        all: In the groups' order.
        stock: Those that are not tables.
        anchors: The tables' own parameters.
        unnamed_tables: The tables that are not part of the model.
        group_numbers: For each of ``all``.
        names: Of all the model's parameters, and of the optimizer's.
    """

    def __init__(self, groups: Sequence[Group], model: nn.Module) -> None:
        self._layout, self.view = _layout(groups), ModelView(model)
        self.all: list[Parameter] = []
        self.group_numbers = [n for n, group in enumerate(groups) for _ in group["params"]]
        for index, param in enumerate(param for group in groups for param in group["params"]):
            name = self.view.names.get(id(param), f"parameter{index}")
            if hasattr(param, "device_mesh"):
                raise sharded_error(name)
            store = param.store if isinstance(param, TableParameter) else None
            reduced = store is None and id(param) in self.view.under_ddp
            self.all.append(describe(name, index, param, store, reduced))
        self.names = list(dict.fromkeys([*self.view.names.values(), *(p.name for p in self.all)]))
        self.stock = [parameter for parameter in self.all if parameter.store is None]
        self.tables = [parameter for parameter in self.all if parameter.store is not None]
        self.anchors = [parameter.native for parameter in self.tables]
        self.unnamed_tables = [p for p in self.tables if id(p.native) not in self.view.names]
        self._inboxes = [anchor.inbox for anchor in self.anchors]
        self._stores = [parameter.store for parameter in self.all]
        self._inbox_of = [p.native.inbox if p.store else None for p in self.all]

    def match(self, groups: Sequence[Group]) -> bool:
        return _layout(groups) == self._layout

    @contextlib.contextmanager
    def hiding_tables(self) -> Iterator[None]:
        """Meanwhile the tables have no gradients, so that a stock optimizer passes over them."""
        hidden = list(map(list.copy, self._inboxes))
        self.clear_tables()
        try:
            yield
        finally:
            restore_gradients(self._inboxes, hidden)

    def clear_tables(self) -> bool:
        """Says whether any had a gradient."""
        had = any(self._inboxes)
        clear_gradients(self.anchors, self._inboxes)
        return had

    def clear_stock(self) -> None:
        for parameter in self.stock:
            parameter.native.grad = None

    def are_all_dense(self) -> bool:
        grads = (parameter.native.grad for parameter in self.all)
        return not self.tables and all(g is None or g.layout == torch.strided for g in grads)

    def gradients(self, workers: Workers, warn: Callable[[str], None]) -> Gradients:
        parts: list[Part] = []
        absent, index = [], 0
        while index < len(self.all):
            parameter = self.all[index]
            part = self._table_part(index) if parameter.store else self._entry(parameter, warn)
            if part is not None:
                parts.append(part)
            elif parameter.native.requires_grad:
                absent.append(parameter)
            index += len(part.parameters) if isinstance(part, Bundle) else 1
        return Gradients(parts, absent, OPS, workers)

    def _table_part(self, index: int) -> Bundle | None:
        """A whole layer call's gradients, if that call is all that its tables have had."""
        parameter = self.all[index]
        anchor: TableParameter = parameter.native
        if len(anchor.inbox) == 1 and isinstance(delivery := anchor.inbox[0], Delivery):
            stores = delivery.group.stores
            span = slice(index, index + len(stores))
            whole = self._stores[span] == stores and self._inbox_of[span] == [[delivery]] * len(
                stores
            )
            if whole and delivery.factors is None and not delivery.untaught:
                delivery.factors = np.ones(len(stores))
                return Bundle(self.all[span], delivery.group, delivery.gradients)
        if (found := anchor.gradient()) is None:
            return None
        if found.untaught and not anchor.store.freezing.is_frozen:
            raise cannot_teach(
                parameter.name,
                "Call model.train() first, or freeze the layer with requires_grad_(False).",
            )
        if isinstance(delivery := anchor.inbox[0], Delivery):
            delivery.factors = np.ones(1)
        return Bundle(
            [parameter], anchor.group, found.rows, None if found.factor == 1 else found.factor
        )

    def _entry(self, parameter: Parameter, warn: Callable[[str], None]) -> Part | None:
        grad: Tensor | None = parameter.native.grad
        if grad is None:
            return None
        entry = entry_of(parameter, grad)
        if entry.ids is None and id(parameter.native) in self.view.meant_sparse:
            warn(
                f"{parameter.name} has sparse=True but a dense gradient, so every row is updated. "
                "A regulariser or a tied layer uses the whole matrix: use weight_decay, or "
                "penalise the layer's output."
            )
        return entry
