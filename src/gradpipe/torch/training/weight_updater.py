"""Updating the weights that are not tables: whole by the wrapped optimizer, or row by row."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.torch.weights.anchor import TableParameter

from . import amp, formulas
from .backend import OPS, as_torch, sparse_tensor
from .formulas import ParamGroup
from .row_methods import RowMethods
from .sparse_adam import SparseAdam, step_rows
from .wrapping import Wrapper

_stepping: set[optim.Optimizer] = set()  # The wrapped ones whose wrappers are stepping them.


def _refuse_stock_step(optimizer: optim.Optimizer, *_: object) -> None:
    """Keep any optimizer but a wrapper, or one around it, from stepping a table's gradient."""
    if optimizer in _stepping:
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            has_rows = isinstance(param, TableParameter) and param.inbox
            if has_rows and not _holds_a_wrapper(optimizer):
                name = type(optimizer).__name__
                raise param.not_trained(f"a stock optimizer is stepping it ({name})")


def _holds_a_wrapper(optimizer: optim.Optimizer) -> bool:
    return any(isinstance(held, Wrapper) for held in (optimizer, *vars(optimizer).values()))


@functools.cache
def _guard_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stock_step)


class WeightUpdater:
    """Applies the gradients of stock parameters. A sparse one updates only its rows, *lazily*."""

    def __init__(self, methods: RowMethods) -> None:
        _guard_all_optimizers()
        self._methods = methods
        self._optimizer = methods.optimizer
        self._knows_rows = methods.has_formula or isinstance(methods.optimizer, SparseAdam)
        self._takes_sparse: dict[Parameter, bool] = {}

    def for_the_optimizer(self, entry: Entry, group: ParamGroup) -> Entry | None:
        """Return a gradient as the wrapped optimizer should get it, or None if it will be lazy."""
        if entry.ids is None:
            return entry
        if self._does_more_with_sparse(entry.parameter, group):
            return replace(entry, value=sparse_tensor(entry), ids=None)
        return None if self._can_be_lazy(entry.parameter, group) else entry

    def _does_more_with_sparse(self, parameter: Parameter, group: ParamGroup) -> bool:
        """Say whether the optimizer takes a sparse gradient, and is then not just lazy."""
        if type(self._optimizer) is optim.SGD:
            return bool(group["momentum"] and not group["weight_decay"] and not group["fused"])
        if self._knows_rows:
            return False
        if parameter not in self._takes_sparse:
            stepper = self._methods.stepper(parameter, group)
            self._takes_sparse[parameter] = stepper.takes_sparse(group)
        return self._takes_sparse[parameter]

    def _can_be_lazy(self, parameter: Parameter, group: ParamGroup) -> bool:
        if self._knows_rows:
            return True
        refusal = self._methods.stepper(parameter, group).refusal
        if refusal:
            warnings.warn(
                f"{type(self._optimizer).__name__} cannot update only the touched rows of "
                f"{parameter.name}: {refusal}. Its gradient is made dense, which costs more.",
                stacklevel=2,
            )
        return not refusal

    def empty_step_matters(self) -> bool:
        """Say whether a subclass, a scheduler or a hook could notice a step with no gradients."""
        optimizer = self._optimizer
        hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
        is_stock = type(optimizer).__module__.startswith("torch.optim")
        return not is_stock or "step" in vars(optimizer) or hooks > 0

    def step_optimizer(
        self, entries: list[Entry], parameters: Sequence[Parameter], arguments: Sequence[object]
    ) -> None:
        """Call the wrapped optimizer's ``step(*arguments)``, with only these gradients in place."""
        factor = amp.foldable_factor(self._optimizer, entries)
        if factor is None:
            apply_factors(entries, OPS)
        replaced = expose(entries, parameters)
        _stepping.add(self._optimizer)
        try:
            amp.step(self._optimizer, arguments, factor)
        finally:
            _stepping.discard(self._optimizer)
            for param, grad in replaced:
                param.grad = grad

    def update_lazily(self, entry: Entry, group: ParamGroup) -> None:
        apply_factors([entry], OPS)
        param = entry.parameter.native
        ids = as_torch(entry.sparse_ids).to(param.device)
        grads = as_torch(entry.value).to(param.device)
        state = self._optimizer.state[param]
        if isinstance(self._optimizer, SparseAdam):
            step_rows(state, group, param, ids, grads)
            return
        formula = self._methods.formula(group)
        if formula is None or not formulas.update_embedding(state, param, ids, grads, formula):
            self._methods.stepper(entry.parameter, group).update_embedding(group, param, ids, grads)


def expose(
    entries: Sequence[Entry], parameters: Sequence[Parameter]
) -> list[tuple[Tensor, Tensor | None]]:
    """Let the wrapped optimizer see these gradients and no others. Returns what was replaced."""
    dense = {entry.parameter: as_torch(entry.dense_value(OPS)) for entry in entries}
    replaced = []
    for parameter in parameters:
        param = parameter.native
        grad = dense.get(parameter)
        if param.grad is grad:
            continue
        replaced.append((param, param.grad))
        if grad is not None and not grad.is_sparse and grad.stride() != param.stride():
            grad = torch.empty_like(param).copy_(grad)  # Fused optimizers assume one layout.
        param.grad = None if grad is None else grad.to(param)
    return replaced
