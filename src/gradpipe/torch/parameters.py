"""An optimizer's parameters as the pipeline knows them, and their gradients."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..pipeline.backend import Parameter, Workers
from ..pipeline.entries import Bundle
from ..pipeline.gradients import Gradients, Part
from .anchor import Delivery, TableParameter, clear_gradients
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
        self._anchors = [parameter.native for parameter in self.tables]
        self._inboxes = [anchor.inbox for anchor in self._anchors]
        self._stores = [parameter.store for parameter in self.all]
        self._inbox_of = [p.native.inbox if p.store else None for p in self.all]

    def match(self, groups: Sequence[Group]) -> bool:
        return _layout(groups) == self._layout

    def clear_tables(self) -> bool:
        """Says whether any had a gradient."""
        had = any(self._inboxes)
        clear_gradients(self._anchors, self._inboxes)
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
        anchor: TableParameter = self.all[index].native
        if len(anchor.inbox) == 1 and isinstance(delivery := anchor.inbox[0], Delivery):
            stores = delivery.group.stores
            span = slice(index, index + len(stores))
            if self._stores[span] == stores and self._inbox_of[span] == [[delivery]] * len(stores):
                return Bundle(self.all[span], delivery.group, delivery.gradients)
        if (found := anchor.gradient()) is None:
            return None
        return Bundle(
            [self.all[index]], anchor.group, found[0], None if found[1] == 1 else found[1]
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
