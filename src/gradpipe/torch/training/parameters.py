"""An optimizer's parameters as the pipeline knows them, and their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn, optim

from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.entries import Entry, Part, TableGradients
from gradpipe.pipeline.gradients import Gradients
from gradpipe.tables.stores.group import cannot_teach
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.anchors import clear_gradients

from .backend import OPS, describe, entry_of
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
        index = 0
        while index < len(self.all):
            parameter = self.all[index]
            part: Part | None
            if parameter.store is None:
                part = self._entry(parameter, warn)
            else:
                part = self._of_layer_call(index) or self._of_one_table(parameter)
            if part is not None:
                parts.append(part)
            elif parameter.native.requires_grad:
                absent.append(parameter)
            index += 1 if part is None else len(part.parameters)
        return Gradients(parts, absent, OPS, workers)

    def _of_layer_call(self, first: int) -> TableGradients | None:
        """Take a layer call's gradients whole, if its tables are the parameters from ``first`` on.

        That needs the call to be all that each of them has had since its gradient was cleared.
        """
        inbox = self.all[first].native.inbox
        if len(inbox) != 1 or not isinstance(call := inbox[0], TableGradients):
            return None
        stores = call.group.stores
        parameters = self.all[first : first + len(stores)]
        if call.untaught or call.stepped_factors is not None or len(parameters) < len(stores):
            return None
        for parameter, store in zip(parameters, stores, strict=True):
            if parameter.store is not store or parameter.native.inbox != inbox:
                return None
        call.stepped_factors = np.ones(len(stores))
        return TableGradients(call.group, call.rows, parameters=parameters)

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
        return TableGradients(total.group, total.rows, parameters=[parameter], factor=total.factor)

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
