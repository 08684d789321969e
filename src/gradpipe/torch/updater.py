"""Applying processed gradients: dense ones by the wrapped optimizer, sparse ones row by row."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from ..pipeline.allreduce import dense_value
from ..pipeline.backend import Parameter
from ..pipeline.gradients import Entry, settle
from ..stores.group import has_kernel
from ..update.formulas import Formula
from ..update.gradients import RowGradients
from ..update.plan import Transaction, run_update
from . import amp, formulas
from .anchor import TableParameter
from .backend import OPS, THREADS, on_host
from .formulas import Group
from .row_stepper import RowStepper
from .sparse_adam import SparseAdam, step_rows


def _refuse_bare_step(optimizer: optim.Optimizer, *_: Any) -> None:
    """A hook on the wrapped optimizer. In a proper step, tables' gradients have been taken."""
    for group in optimizer.param_groups:
        if any(type(p) is TableParameter and p.grad is not None for p in group["params"]):
            raise RuntimeError(
                f"step() was called on the wrapped {type(optimizer).__name__}, which cannot train "
                "tables. Call it on the gradpipe.torch.Optimizer."
            )


class Updater:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        optimizer.register_step_pre_hook(_refuse_bare_step)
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
        if not has_kernel(parameter.store, self._formula(group)):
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
        arguments: Sequence[Any],
    ) -> None:
        """``groups`` has each parameter's group, and ``arguments`` are for the optimizer's step.

        Whatever can fail for a table comes first.
        """
        tables, lazy, dense = [], [], []
        for entry in entries:
            parameter = entry.parameter
            if entry.present is False:
                continue
            if parameter.store is not None:
                tables.append(entry)
            elif entry.ids is not None and self._can_be_lazy(parameter, groups[parameter.index]):
                lazy.append(entry)
            else:
                dense.append(entry)

        def step_weights() -> None:
            settle(lazy, OPS)
            self._step_dense(dense, parameters, arguments)
            for entry in lazy:
                self._update_embedding(entry, groups[entry.parameter.index])

        run_update(self._prepare_tables(tables, groups), step_weights)

    def _step_dense(
        self, entries: list[Entry], parameters: Sequence[Parameter], arguments: Sequence[Any]
    ) -> None:
        optimizer = self.optimizer
        factor = amp.foldable_factor(optimizer, entries)
        if factor is None:
            settle(entries, OPS)
        originals = show(entries, parameters)
        try:
            if entries or self._step_is_observed():
                amp.step(optimizer, arguments, factor)
        finally:
            for native, grad in originals:
                native.grad = grad

    def _step_is_observed(self) -> bool:
        """Whether a step with no gradients could matter: to a subclass, a scheduler or a hook."""
        optimizer = self.optimizer
        hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
        stock = type(optimizer).__module__.startswith("torch.optim")
        return not stock or "step" in vars(optimizer) or hooks > 1

    def _prepare_tables(
        self, entries: Sequence[Entry], groups: Sequence[Group]
    ) -> Iterator[Transaction]:
        for entry in entries:
            parameter, store = entry.parameter, entry.parameter.store
            assert store is not None
            group, ids = groups[parameter.index], on_host(entry.ids)
            formula = self._formula(group)
            if has_kernel(store, formula):
                rows = on_host(entry.value)
                gradients = RowGradients.joined((store.dim,), [len(ids)], ids, rows, entry.origin)
                scale = np.array([1.0 if entry.factor is None else float(entry.factor)])
                yield from parameter.native.group.prepare(gradients, [formula], scale, THREADS)
            else:
                settle([entry], OPS)
                yield self._stepper(parameter, group).prepare_table(group, store, ids, entry.value)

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
            step_rows(optimizer.state[param], group, param, ids, grads)
        elif not (
            formula
            and formulas.update_embedding(optimizer.state[param], param, ids, grads, formula)
        ):
            self._stepper(entry.parameter, group).update_embedding(group, param, ids, grads)


def show(entries: Sequence[Entry], parameters: Sequence[Parameter]) -> list[tuple[Tensor, Any]]:
    """Let the wrapped optimizer see these gradients and no others. Returns what was replaced."""
    originals, dense = [], {entry.parameter: dense_value(entry, OPS) for entry in entries}
    for parameter in parameters:
        native, grad = parameter.native, dense.get(parameter)
        if parameter.store is not None:
            native.grad = None  # A step uses up a table's gradient.
        elif native.grad is not grad:
            originals.append((native, native.grad))
            if grad is not None and grad.stride() != native.stride():
                grad = torch.empty_like(native).copy_(grad)  # Fused optimizers assume one layout.
            native.grad = None if grad is None else grad.to(native)
    return originals
