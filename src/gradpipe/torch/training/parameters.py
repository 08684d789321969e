"""An optimizer's parameters as the pipeline knows them, and their gradients."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn, optim

from gradpipe.optim import flat
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.entries import Entry, Part, TableGradients
from gradpipe.pipeline.gradients import Gradients
from gradpipe.tables.stores.group import cannot_teach
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.anchors import clear_gradients

from .backend import OPS, THREADS, describe, entry_of
from .formulas import ParamGroup
from .model import ModelView, sharded_error


def _layout(groups: Sequence[ParamGroup]) -> list[list[int]]:
    """Identify the parameters in each group. Comparing tensors would compare their values."""
    return [list(map(id, group["params"])) for group in groups]


class Parameters:
    """An optimizer's parameters. It is made again whenever the optimizer's groups change.

    Attributes:
        all: All of them, in the groups' order.
        stock: Those that are not tables.
        anchors: The tables' own parameters.
        unnamed_tables: The tables that are not part of the model.
        view: What the model says of them.
        names: The names of all the model's parameters, and of the optimizer's.
    """

    def __init__(self, groups: Sequence[ParamGroup], model: nn.Module) -> None:
        self._layout = _layout(groups)
        self.view = ModelView(model)
        self.all: list[Parameter] = []
        self._group_numbers = [n for n, group in enumerate(groups) for _ in group["params"]]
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
        self._by_store = {parameter.store: parameter for parameter in self.tables}
        self.anchors = [parameter.native for parameter in self.tables]
        self.unnamed_tables = [p for p in self.tables if id(p.native) not in self.view.names]

    def match(self, groups: Sequence[ParamGroup]) -> bool:
        """Say whether these are still the parameters of the optimizer's groups."""
        return _layout(groups) == self._layout

    def groups_in(self, optimizer: optim.Optimizer) -> list[ParamGroup]:
        """Return the parameter group of each of ``all``."""
        groups = optimizer.param_groups
        return [groups[number] for number in self._group_numbers]

    @contextlib.contextmanager
    def hiding_tables(self) -> Iterator[None]:
        """Take the tables' gradients away for a while, so that a stock optimizer passes over."""
        hidden = [anchor.inbox.copy() for anchor in self.anchors]
        clear_gradients(self.anchors)
        try:
            yield
        finally:
            for anchor, gradients in zip(self.anchors, hidden, strict=True):
                anchor.inbox[:] = gradients

    def clear_tables(self) -> bool:
        """Clear the tables' gradients, and say whether any had one."""
        had_any = any(anchor.inbox for anchor in self.anchors)
        clear_gradients(self.anchors)
        return had_any

    def clear_stock(self) -> None:
        for parameter in self.stock:
            parameter.native.grad = None

    def are_all_dense(self) -> bool:
        grads = (parameter.native.grad for parameter in self.all)
        return not self.tables and all(g is None or g.layout == torch.strided for g in grads)

    def gradients(self, workers: Workers, warn: Callable[[str], None]) -> Gradients:
        """Collect the gradients for a step."""
        parts: list[Part] = []
        absent = []
        taken: set[Parameter] = set()
        for parameter in self.all:
            if parameter in taken:
                continue
            if parameter.store is None:
                found: Sequence[Part | None] = [self._entry(parameter, warn)]
            else:
                found = self._of_layer_calls(parameter, taken) or [self._of_one_table(parameter)]
            for part in found:
                if part is not None:
                    parts.append(part)
                    taken.update(part.parameters)
                elif parameter.native.requires_grad:
                    absent.append(parameter)
        return Gradients(parts, absent, OPS, workers)

    def _of_layer_calls(self, first: Parameter, taken: set[Parameter]) -> list[TableGradients]:
        """Take the gradients of all tables of the layer that has read this one, if all are ours.

        Tables stay together if they have had nothing but that layer's calls since they were
        cleared, and one field of each.
        """
        inbox = list(first.native.inbox)
        if not inbox or not all(_is_fresh_call(call, inbox[0]) for call in inbox):
            return []
        group = inbox[0].group
        if len(group.stores) == 1 and len(inbox) > 1:
            return []
        parameters = [self._by_store.get(store) for store in group.stores]
        if None in parameters or not taken.isdisjoint(parameters):
            return []
        fields = cast(list[Parameter], parameters)
        are_plain = [parameter.native.inbox == inbox for parameter in fields]
        if len(group.fields_of) < len(fields):
            are_plain = [
                is_plain and len(group.fields_of[store]) == 1
                for is_plain, store in zip(are_plain, group.stores, strict=True)
            ]
        others = dict.fromkeys(fields[n] for n, is_plain in enumerate(are_plain) if not is_plain)
        parts = [part for parameter in others if (part := self._of_one_table(parameter))]
        if not any(are_plain):
            return parts
        call = inbox[0] if len(inbox) == 1 else _sum_of_calls(inbox, fields, are_plain)
        call.stepped_factors = np.ones(len(fields))  # Only now, when no other table has the call.
        whole = TableGradients(group, call.rows, (), fields, None, call.stepped_factors)
        return parts + [run for key, run in whole.runs(_run_keys(fields, are_plain)) if key]

    def _of_one_table(self, parameter: Parameter) -> TableGradients | None:
        """Take the sum of all that a table has had, with what stock code has done to it."""
        anchor: TableParameter = parameter.native
        total = anchor.gradient()
        if total is None:
            return None
        if total.untaught and not anchor.store.freezing.is_frozen:
            raise cannot_teach(
                parameter.name,
                "Call model.train() first, or freeze the layer with requires_grad_(False).",
            )
        total.stepped_factors = np.ones(1)
        rows = total.rows
        return TableGradients(
            total.group, rows, (), [parameter], total.factor, total.stepped_factors
        )

    def _entry(self, parameter: Parameter, warn: Callable[[str], None]) -> Entry | None:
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


def _is_fresh_call(item: object, first: Any) -> bool:
    """Say whether an inbox's item is a call of the first one's layer, and is as it was made."""
    if not isinstance(item, TableGradients) or item.untaught or item.stepped_factors is not None:
        return False
    if item is first:
        return True
    return item.group is first.group and not (item.rows.on_device or first.rows.on_device)


def _sum_of_calls(
    calls: Sequence[TableGradients], fields: Sequence[Parameter], chosen: Sequence[bool]
) -> TableGradients:
    """Put the sum of a layer's calls in their place, in the inboxes of the chosen fields."""
    group = calls[0].group
    targets = np.where(chosen, group.widths.fields, -1)
    addends = [flat.Addend(call.rows, targets) for call in calls]
    total = TableGradients(group, flat.total(addends, group.widths.dims, THREADS))
    for parameter in itertools.compress(fields, chosen):
        parameter.native.inbox[:] = [total]
    return total


def _run_keys(fields: Sequence[Parameter], chosen: Sequence[bool]) -> list[int]:
    """Number the runs of chosen fields that are in the optimizer's order. The others get 0."""
    keys = []
    run = 1
    last_index = -1
    for parameter, is_chosen in zip(fields, chosen, strict=True):
        run += parameter.index < last_index
        last_index = parameter.index
        keys.append(run if is_chosen else 0)
    return keys
