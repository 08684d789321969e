"""Applying processed gradients: dense ones by the wrapped optimizer, sparse ones row by row."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradpipe.engine.local_update import NormLimits
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.plan import Transaction, run_update
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Bundle, Entry, apply_factors, dense_value
from gradpipe.pipeline.gradients import Part
from gradpipe.tables.stores.group import StoreGroup, has_kernel
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.embeddings import max_norm
from gradpipe.torch.weights.anchor import TableParameter

from . import amp, formulas
from .backend import OPS, THREADS, on_host
from .formulas import Group
from .parameters import Parameters
from .row_stepper import RowStepper, first_state_in
from .sparse_adam import SparseAdam, step_rows
from .table_steps import table_steps_of
from .wrapping import Wrapper


class _Job(NamedTuple):
    """The arguments of `StoreGroup.prepare`."""

    group: StoreGroup
    gradients: RowGradients
    formulas: Sequence[Formula | None]
    scales: np.ndarray


def _join(vectors: Sequence[Floats]) -> Tensor:
    return OPS.concat(list(map(OPS.from_host, vectors)))


_stepping: set[optim.Optimizer] = set()  # The wrapped ones whose wrappers are stepping them.


def _refuse_stock_step(optimizer: optim.Optimizer, *_: object) -> None:
    """Keep any optimizer but a wrapper, or one around it, from stepping a table's gradient."""
    if optimizer in _stepping:
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (
                isinstance(param, TableParameter)
                and param.inbox
                and not _holds_a_wrapper(optimizer)
            ):
                raise param.not_trained(
                    f"a stock optimizer is stepping it ({type(optimizer).__name__})"
                )


def _holds_a_wrapper(optimizer: optim.Optimizer) -> bool:
    return any(isinstance(held, Wrapper) for held in (optimizer, *vars(optimizer).values()))


@functools.cache
def _guard_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stock_step)


class Updater:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        _guard_all_optimizers()
        self.optimizer = optimizer
        self._max_norms: dict[Store, NormLimits] = {}  # Of the step that is being applied.
        self._takes_sparse: dict[Parameter, bool] = {}
        self._steppers: dict[Parameter, RowStepper] = {}
        self.table_steps = table_steps_of(optimizer)
        self._first_states: dict[Tensor, dict[str, object]] = {}
        self._together: StoreGroup | None = None

    def _formula(self, group: Group) -> Formula | None:
        if type(self.optimizer) is SparseAdam:
            return formulas.adam_formula(group)
        return formulas.formula_of(self.optimizer, group)

    def _stepper(self, parameter: Parameter, group: Group) -> RowStepper:
        if parameter not in self._steppers:
            first_state = self._first_state(parameter.native) if parameter.store else None
            self._steppers[parameter] = stepper = RowStepper(self.optimizer, group, first_state)
            self.table_steps.scalars = stepper.scalars
            if group.get("bias_correction") == "per_row":
                stepper.refusal = "only SparseAdam itself counts each row's steps"
        return self._steppers[parameter]

    def _first_state(self, anchor: Tensor) -> dict[str, object]:
        """What the optimizer's constructor made for a table, as Adagrad's does, by value."""
        if anchor not in self._first_states:
            self._first_states[anchor] = first_state_in(self.optimizer.state.get(anchor, {}))
        return self._first_states[anchor]

    def check_table(self, parameter: Parameter, group: Group) -> None:
        """Refuse an optimizer that cannot train the table."""
        assert parameter.store is not None
        parameter.store.check_formula(self._formula(group))
        if not has_kernel(parameter.store, self._formula(group)):
            with torch.no_grad():
                refusal = self._stepper(parameter, group).refusal
            if refusal:
                raise TypeError(
                    f"{type(self.optimizer).__name__} cannot train the table {parameter.name}: "
                    f"{refusal}. Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
                )

    def switch_tables(self, known: Parameters, mode: str, arguments: Sequence[object]) -> None:
        """Do to the tables what the wrapped optimizer's ``train`` or ``eval`` does to a weight."""
        for parameter in known.tables:
            group = self.optimizer.param_groups[known.group_numbers[parameter.index]]
            assert parameter.store is not None
            store = parameter.store
            trained = store.contents is None or self.table_steps.trainer.steps_on(store)
            if trained and not has_kernel(store, self._formula(group)):
                self.table_steps.claim([store])
                with torch.no_grad():
                    call = operator.methodcaller(mode, *arguments)
                    self._stepper(parameter, group).run_on_table(group, parameter.store, call)

    def apply(self, parts: Sequence[Part], known: Parameters, arguments: Sequence[object]) -> None:
        """``arguments`` are for the wrapped optimizer's step."""
        groups = list(map(self.optimizer.param_groups.__getitem__, known.group_numbers))
        tables: list[Part] = []
        lazy, dense = [], []
        for part in parts:
            if isinstance(part, Bundle):
                tables.append(part)
            elif part.present is False:
                continue
            elif part.parameter.store is not None:
                tables.append(part)
            elif part.ids is not None and self._is_left_to_the_optimizer(part.parameter, groups):
                dense.append(replace(part, value=sparse_tensor(part), ids=None))
            elif part.ids is not None and self._can_be_lazy(part.parameter, groups):
                lazy.append(part)
            else:
                dense.append(part)

        def step_weights() -> None:
            if self._max_norms:
                max_norm.limit_default_rows(known, dense)
            if dense or self._step_is_observed():
                with known.hiding_tables():
                    self._step_dense(dense, known.stock, arguments)
            for entry in lazy:
                apply_factors([entry], OPS)
                self._update_embedding(entry, groups[entry.parameter.index])

        self._max_norms = max_norm.limits_of(known)
        self.table_steps.before_update(self.optimizer)
        run_update(self._prepare(tables, groups), step_weights)
        self.table_steps.after_update(self.optimizer)
        if self._max_norms:
            max_norm.forget_noted(known)
        for part in tables:
            _note_step(part)

    def _step_dense(
        self, entries: list[Entry], parameters: Sequence[Parameter], arguments: Sequence[object]
    ) -> None:
        factor = amp.foldable_factor(self.optimizer, entries)
        if factor is None:
            apply_factors(entries, OPS)
        originals = expose(entries, parameters)
        _stepping.add(self.optimizer)
        try:
            amp.step(self.optimizer, arguments, factor)
        finally:
            _stepping.discard(self.optimizer)
            for native, grad in originals:
                native.grad = grad

    def _step_is_observed(self) -> bool:
        """Whether a step with no gradients could matter: to a subclass, a scheduler or a hook."""
        optimizer = self.optimizer
        hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
        stock = type(optimizer).__module__.startswith("torch.optim")
        return not stock or "step" in vars(optimizer) or hooks > 0

    def _prepare(self, parts: Sequence[Part], groups: Sequence[Group]) -> Iterator[Transaction]:
        """Tables on devices are joined, so that their operations do not grow with the parts."""
        far = []
        for job in (job for part in parts for job in self._jobs(part, groups)):
            if isinstance(job, Transaction):
                yield job
            elif job.group.all_on_devices():
                far.append(job)
            else:
                gradients = job.gradients
                if gradients.on_device:  # The model has left the device since.
                    gradients = replace(gradients, values=on_host(gradients.values))
                yield from self._prepare_job(job._replace(gradients=gradients))
        if far:
            yield from self._prepare_job(far[0] if len(far) == 1 else self._joined(far))

    def _prepare_job(self, job: _Job) -> Iterator[Transaction]:
        group, gradients, formulas, scales = job
        return group.prepare(gradients, formulas, scales, THREADS, max_norms=self._max_norms)

    def _joined(self, jobs: Sequence[_Job]) -> _Job:
        stores = [store for job in jobs for store in job.group.stores]
        if self._together is None or self._together.stores != stores:
            self._together = StoreGroup(stores)
        numbers = [(job, number) for job in jobs for number in range(len(job.group.stores))]
        return _Job(
            self._together,
            RowGradients.concatenated([job.gradients for job in jobs], _join),
            [job.formulas[number % len(job.formulas)] for job, number in numbers],
            np.array([job.scales[0] for job, _ in numbers]),
        )

    def _jobs(self, part: Part, groups: Sequence[Group]) -> Iterator[_Job | Transaction]:
        """Work for the kernels, or the transaction of an optimizer that has none."""
        scale = np.array([1.0 if part.factor is None else float(part.factor)])
        if isinstance(part, Bundle):
            own = groups[part.parameters[0].index : part.parameters[-1].index + 1]
            ruled = part.group.all_have_rules
            formulas = (
                [None] if ruled else list(map(self._formula, own[:1] if own[0] is own[-1] else own))
            )
            if ruled or None not in formulas:
                self.table_steps.claim(part.group.stores)
                yield _Job(part.group, part.gradients, formulas, scale)
            else:
                for entry in part.entries(OPS):
                    yield from self._jobs(entry, groups)
            return
        parameter, store = part.parameter, part.parameter.store
        assert store is not None
        self.table_steps.claim([store])
        group, ids = groups[parameter.index], on_host(part.ids)
        formula = self._formula(group)
        if has_kernel(store, formula):
            rows = on_host(part.value) if part.value.is_cpu else part.value
            gradients = RowGradients.joined((store.dim,), [len(ids)], ids, rows, part.origin)
            yield _Job(parameter.native.group, gradients, [formula], scale)
        else:
            grads = part.value if part.factor is None else part.value * float(part.factor)
            limits = self._max_norms[store](ids) if store in self._max_norms else None
            yield self._stepper(parameter, group).prepare_table(group, store, ids, grads, limits)

    def _is_left_to_the_optimizer(self, parameter: Parameter, groups: Sequence[Group]) -> bool:
        """Say whether it takes a sparse gradient itself, and then does more than a lazy update."""
        optimizer, group = self.optimizer, groups[parameter.index]
        if type(optimizer) is optim.SGD:
            return bool(group["momentum"] and not group["weight_decay"] and not group["fused"])
        if self._formula(group) is not None or isinstance(optimizer, SparseAdam):
            return False
        if parameter not in self._takes_sparse:
            self._takes_sparse[parameter] = self._stepper(parameter, group).takes_sparse(group)
        return self._takes_sparse[parameter]

    def _can_be_lazy(self, parameter: Parameter, groups: Sequence[Group]) -> bool:
        group = groups[parameter.index]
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


def _note_step(part: Part) -> None:
    """Leave in a table's ``grad`` the factor that a dense gradient has been multiplied by."""
    factor = 1.0 if part.factor is None else float(part.factor)
    if isinstance(part, Bundle):
        first = part.parameters[0].native
        if len(part.parameters) == 1:
            first.note_step(factor)
        elif first.inbox:
            first.inbox[0].factors[:] = factor
    elif part.parameter.native.holds(part.value):
        part.parameter.native.note_step(factor)


def sparse_tensor(entry: Entry) -> Tensor:
    parts = entry.ids[None], entry.value, entry.parameter.shape
    return torch.sparse_coo_tensor(*parts, check_invariants=False).coalesce()


def expose(
    entries: Sequence[Entry], parameters: Sequence[Parameter]
) -> list[tuple[Tensor, Tensor | None]]:
    """Let the wrapped optimizer see these gradients and no others. Returns what was replaced."""
    originals, dense = [], {entry.parameter: dense_value(entry, OPS) for entry in entries}
    for parameter in parameters:
        native, grad = parameter.native, dense.get(parameter)
        if native.grad is not grad:
            originals.append((native, native.grad))
            if grad is not None and not grad.is_sparse and grad.stride() != native.stride():
                grad = torch.empty_like(native).copy_(grad)  # Fused optimizers assume one layout.
            native.grad = None if grad is None else grad.to(native)
    return originals
