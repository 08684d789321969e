"""Applying processed gradients: dense ones by the wrapped optimizer, sparse ones row by row."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, optim

from ..pipeline.backend import Parameter
from ..pipeline.gradients import Entry, settle
from ..table import lookup
from ..table.fused import Formula
from ..table.store import Commit
from . import formulas
from .backend import OPS, POOL, on_host
from .formulas import Group
from .general import RowStepper
from .sparse_adam import SparseAdam


class Updater:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._steppers: dict[Parameter, RowStepper] = {}

    def _formula(self, group: Group) -> Formula | None:
        if type(self.optimizer) is SparseAdam:
            return formulas.adam_formula(group)
        return formulas.formula_of(self.optimizer, group)

    def _stepper(self, parameter: Parameter, group: Group) -> RowStepper:
        if parameter not in self._steppers:
            anchor = parameter.native if parameter.store else None
            self._steppers[parameter] = stepper = RowStepper(self.optimizer, group, anchor)
            if group.get("bias_correction") == "per_row":
                stepper.refusal = "only SparseAdam itself counts each row's steps"
        return self._steppers[parameter]

    def check_table(self, parameter: Parameter, group: Group) -> None:
        """Refuse an optimizer that cannot train the table."""
        assert parameter.store is not None
        if parameter.store.options.rule is None and self._formula(group) is None:
            with torch.no_grad():
                refusal = self._stepper(parameter, group).refusal
            if refusal:
                raise TypeError(
                    f"{type(self.optimizer).__name__} cannot train the table {parameter.name}: "
                    f"{refusal}. Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
                )

    def apply(
        self,
        entries: Sequence[Entry],
        parameters: Sequence[Parameter],
        groups: Sequence[Group],
        step_dense: Callable[[bool], None],
    ) -> None:
        """``groups`` has each parameter's group. Whatever can fail for a table comes first."""
        entries = [entry for entry in entries if entry.present is not False]
        tables = [entry for entry in entries if entry.parameter.store is not None]
        stock = [entry for entry in entries if entry.parameter.store is None]
        settle(stock, OPS)
        commits = self._prepare_tables(tables, groups)

        dense: dict[Parameter, Tensor] = {}
        lazy = []
        for entry in stock:
            parameter, native = entry.parameter, entry.parameter.native
            if entry.ids is None:
                dense[parameter] = entry.value.to(native.device, native.dtype)
            elif self._can_be_lazy(parameter, groups[parameter.index]):
                lazy.append(entry)
            else:
                dense[parameter] = OPS.densify(entry.ids, entry.value, len(native)).to(native)
        originals = show(dense, parameters)
        try:
            step_dense(bool(dense))
        finally:
            for native, grad in originals:
                native.grad = grad
        for entry in lazy:
            self._update_embedding(entry, groups[entry.parameter.index])
        work = sum(4 * entry.value.numel() for entry in tables)
        lookup.update_all(
            commits, [e.parameter.store for e in tables if e.parameter.store], work, POOL
        )

    def _prepare_tables(self, entries: Sequence[Entry], groups: Sequence[Group]) -> list[Commit]:
        commits = []
        by_group: dict[int, Formula | None] = {}
        for entry in entries:
            parameter, store = entry.parameter, entry.parameter.store
            assert store is not None
            group, ids = groups[parameter.index], on_host(entry.ids)
            if id(group) not in by_group:
                by_group[id(group)] = self._formula(group)
            formula = store.own_formula() or by_group[id(group)]
            if formula is None:
                settle([entry], OPS)
                commits.append(
                    self._stepper(parameter, group).prepare_table(group, store, ids, entry.value)
                )
            else:
                grads = np.ascontiguousarray(on_host(entry.value), np.float32)
                factor = 1.0 if entry.factor is None else float(entry.factor)
                commits.append(store.prepare(ids, grads, formula, factor, POOL))
        return commits

    def _can_be_lazy(self, parameter: Parameter, group: Group) -> bool:
        if self._formula(group) is not None or isinstance(self.optimizer, SparseAdam):
            return True
        refusal = self._stepper(parameter, group).refusal
        if refusal:
            warnings.warn(
                f"{type(self.optimizer).__name__} cannot update only the touched rows of "
                f"{parameter.name}: {refusal}. Its gradient is made dense, which costs more.",
                stacklevel=2,
            )
        return not refusal

    def _update_embedding(self, entry: Entry, group: Group) -> None:
        optimizer, param = self.optimizer, entry.parameter.native
        ids, grads = entry.ids.to(param.device), entry.value.to(param.device)
        formula = self._formula(group)
        if isinstance(optimizer, SparseAdam):
            optimizer._step_rows(group, param, ids, grads)
        elif not (
            formula
            and formulas.update_embedding(optimizer.state[param], param, ids, grads, formula)
        ):
            self._stepper(entry.parameter, group).update_embedding(group, param, ids, grads)


def show(
    dense: dict[Parameter, Tensor], parameters: Sequence[Parameter]
) -> list[tuple[Tensor, Tensor | None]]:
    """Let the wrapped optimizer see ``dense`` and no other gradient. Returns what was replaced."""
    originals = []
    for parameter in parameters:
        native, grad = parameter.native, dense.get(parameter)
        if parameter.store is not None:
            native.grad = None  # A step uses up a table's gradient.
        elif native.grad is not grad:
            originals.append((native, native.grad))
            if grad is not None and grad.stride() != native.stride():
                grad = torch.empty_like(native).copy_(grad)  # Fused optimizers assume one layout.
            native.grad = grad
    return originals
