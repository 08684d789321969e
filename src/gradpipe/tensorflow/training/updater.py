"""Applying processed gradients: dense ones by the wrapped optimizer, sparse ones row by row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gradpipe.optim import formulas
from gradpipe.pipeline.backend import Parameter, Tensor
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.gradients import Gradients, entries_of, missing_of, rebuilt
from gradpipe.pipeline.standalone import process_without_state
from gradpipe.tables.stores.group import has_kernel
from gradpipe.tensorflow.distributed.workers import on_each_replica
from gradpipe.tensorflow.graph import Variable
from gradpipe.tensorflow.weights.placeholder import Refused, readable

from . import tables
from .backend import TensorFlowBackend, copies, get_rows, raw, set_rows
from .optimizer_state import iterations_of
from .owners import owner_of
from .pairs import is_embedding, native, path_of
from .row_stepper import RowStepper
from .sparse_adam import SparseAdam, present_value, refuse_constraint, warn_dense
from .stock_settings import clips_of, refuse_own_stages, without_clips

_ADAM_SLOTS = {"momentum": "m", "velocity": "v", "velocity_hat": "v_max"}


def _formula(optimizer: keras.optimizers.Optimizer, decay: float) -> tables.MakeFormula | None:
    """A stock optimizer's formula, given its rate and `_betas`. A subclass has none."""
    kind, stock = type(optimizer), keras.optimizers
    if kind is stock.SGD:
        settings = {"momentum": optimizer.momentum, "nesterov": optimizer.nesterov}
        return partial(formulas.sgd, **settings, rate_inside=True, decay=decay)
    if kind is stock.Adagrad:
        initial = optimizer.initial_accumulator_value
        return partial(formulas.adagrad, initial=initial, eps_inside=optimizer.epsilon, decay=decay)
    if kind in (stock.Adam, stock.AdamW, SparseAdam):
        return partial(
            formulas.adam,
            raw_eps=optimizer.epsilon,
            amsgrad=bool(optimizer.amsgrad),
            per_row=kind is SparseAdam and optimizer.bias_correction == "per_row",
            decay=decay,
        )
    return None


def _betas(optimizer: keras.optimizers.Optimizer) -> list[Tensor]:
    adam = isinstance(optimizer, keras.optimizers.Adam)
    return [present_value(optimizer.beta_1), present_value(optimizer.beta_2)] if adam else []


def _nadam_scalars(optimizer: keras.optimizers.Optimizer, steps: int) -> list[float]:
    """The product of its momenta so far."""
    return [
        math.prod(optimizer.beta_1 * (1 - 0.96**n / 2) for n in range(1, min(steps, 10**4) + 1))
    ]


def _assign(variable: Variable, value: Tensor) -> None:
    for copy in copies(variable):
        copy.assign(tf.cast(value, copy.dtype))


def members_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    several = isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))
    return optimizer.optimizers if several else [optimizer]


def _check_for_table(optimizer: keras.optimizers.Optimizer, table: Parameter) -> None:
    refuse_own_stages(optimizer, f"the table {table.name}")
    if optimizer.use_ema:
        raise Refused(
            f"use_ema keeps no average of the table {table.name}, so the averaged model would mix "
            "two states. Turn use_ema off."
        )


class Updater:
    """For the wrapped optimizer, or for each member of a ``MultiOptimizer``."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, lazy: bool) -> None:
        self.optimizer, self.lazy = optimizer, lazy
        self.write_back: str | None = None
        self._shares: list[_Share] = []

    def build(self, parameters: Sequence[Parameter]) -> None:
        """Build the wrapped optimizer, and refuse one that cannot train the tables."""
        optimizer = self.optimizer
        choose = getattr(optimizer, "_optimizer_map", lambda variable: optimizer)
        with readable(), tf.init_scope():
            chosen = [choose(parameter.native) for parameter in parameters]
            for parameter, member in zip(parameters, chosen, strict=True):
                if parameter.store is not None:
                    _check_for_table(member, parameter)
            if not optimizer.built:
                optimizer.build([parameter.native for parameter in parameters])
        self._shares = [
            _Share(
                member,
                self.lazy,
                [p for p, m in zip(parameters, chosen, strict=True) if m is member],
            )
            for member in members_of(optimizer)
            if member in chosen
        ]

    def table_steps(self) -> dict[str, int]:
        """Give each table's step count under its optimizer, by its parameter's key."""
        steps: dict[str, int] = {}
        for share in self._shares:
            share.owner.follow(iterations_of(share.optimizer))
            steps |= {key: share.owner.steps_on(store) for key, store in share.stores.items()}
        return steps

    def resume(self, steps: Mapping[str, int]) -> None:
        """Note that the optimizer has been loaded, with what is known of its `table_steps`."""
        for share in self._shares:
            iterations = iterations_of(share.optimizer)
            counts = [steps.get(key) if iterations else 0 for key in share.stores]
            share.owner.resume(list(share.stores.values()), counts)
            share.owner.expect(iterations)

    def apply(self, grads: Gradients, ops: TensorFlowBackend) -> None:
        steps = [share.prepare(grads, ops) for share in self._shares]
        pairs = zip(self._shares, steps, strict=True)
        parts = [(share.turn, updates) for share, (updates, _) in pairs if share.stores]
        tables.apply(parts, ops, self.write_back)  # It alone can still fail.
        with tf.control_dependencies(ops.effects.pending if parts else []):
            for _, step_weights in steps:
                step_weights()
            if self.optimizer not in members_of(self.optimizer):
                _assign(self.optimizer.iterations, raw(self.optimizer.iterations) + 1)


class _Share:
    """The parameters that one optimizer trains."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, lazy: bool, parameters: Sequence[Parameter]
    ) -> None:
        self.optimizer, self.lazy = optimizer, lazy
        self._parameters = parameters
        self._table = next((p for p in parameters if p.store is not None), None)
        self.stores = {p.key: p.store for p in parameters if p.store is not None}
        self.owner = owner_of(optimizer)
        self.owner.add(self.stores.values())
        self.turn = tables.Turn(self.owner, raw(optimizer._iterations))
        self._by_rows = lazy or self._table is not None
        self._steppers: dict[tuple[Any, ...], RowStepper] = {}
        formula = _formula(optimizer, 0)
        with tf.init_scope():
            betas = list(map(float, _betas(optimizer))) if formula else []
        for parameter in parameters:
            if parameter.store:
                parameter.store.check_formula(formula(1.0, *betas) if formula else None)
            if parameter.store and not has_kernel(parameter.store, formula):
                self._stepper(parameter, "Give it its own rule, such as rule=gp.rules.Adam(1e-3).")

    def _decay(self, parameter: Parameter) -> float:
        optimizer = self.optimizer
        decays = optimizer.weight_decay and optimizer._use_weight_decay(parameter.native)
        return optimizer.weight_decay if decays else 0.0

    def _stepper(self, parameter: Parameter, remedy: str = "Pass lazy=False.") -> RowStepper:
        key = parameter.shape[1:], parameter.dtype, bool(self._decay(parameter))
        if key not in self._steppers:
            self._steppers[key] = RowStepper(self.optimizer, *key)
        if refusal := self._steppers[key].refusal:
            raise TypeError(
                f"{type(self.optimizer).__name__} cannot update only the touched rows of "
                f"{parameter.name}: {refusal}. {remedy}"
            )
        self._steppers[key].follow(self.optimizer)
        return self._steppers[key]

    def _slots(self, parameter: Parameter) -> list[Any]:
        """The wrapped optimizer's variables for a parameter, which Keras names after its path."""
        stems = [path_of(p.native).replace("/", "_") + "_" for p in self._parameters]
        index = self._parameters.index(parameter)
        stem = stems[index]
        longer = tuple(other for other in stems if other.startswith(stem) and other != stem)
        by_name: dict[str, list[Any]] = {}
        for variable in self.optimizer.variables:
            if variable.name.startswith(stem) and not variable.name.startswith(longer):
                by_name.setdefault(variable.name, []).append(variable)
        return [same[stems[:index].count(stem)] for same in by_name.values()]

    def _scalars(self) -> list[Any]:
        slots = {id(v) for p in self._parameters if not p.shape for v in self._slots(p)}
        shared = [v for v in self.optimizer.variables if not len(v.shape) and id(v) not in slots]
        return [variable for variable in shared if variable.name != "learning_rate"]

    def _own_entries(self, grads: Gradients, ops: TensorFlowBackend) -> list[Entry]:
        """Its parameters' gradients, clipped if the optimizer cannot do that itself."""
        own = set(self._parameters)
        entries = [e for e in entries_of(grads) if e.parameter in own and e.present is not False]
        for clip in clips_of(self.optimizer) if self._by_rows and entries else ():
            chosen = rebuilt(grads, entries, [])
            entries = entries_of(process_without_state(clip, chosen, self._parameters, ops, 0))
        return entries

    def _check_lazy(self, lazy: Sequence[Entry], alone: bool) -> None:
        """Refuse what lazy rows cannot follow. ``alone`` is whether no other weight is updated."""
        for entry in lazy:
            refuse_constraint(entry.parameter.native)
            refuse_own_stages(self.optimizer, "lazy=True")
            self._stepper(entry.parameter)
        if lazy and alone and self.optimizer.use_ema:
            raise Refused(
                "use_ema keeps no average in a step that updates only lazy rows. Pass lazy=False."
            )

    def prepare(
        self, grads: Gradients, ops: TensorFlowBackend
    ) -> tuple[list[tables.Update], Callable[[], None]]:
        """The updates of its tables, and a function that updates its other weights."""
        if self._table is not None:
            _check_for_table(self.optimizer, self._table)
        entries = self._own_entries(grads, ops)
        missing = [parameter for parameter in missing_of(grads) if parameter in self._parameters]
        stock = [entry for entry in entries if entry.parameter.store is None]
        lazy = [entry for entry in stock if self._is_lazy(entry)]
        self._check_lazy(lazy, alone=len(lazy) == len(stock))
        apply_factors(stock, ops)
        rate = tf.cast(self.optimizer.learning_rate, tf.float32)
        updates = list(self._table_updates([e for e in entries if e.parameter.store], ops, rate))

        def step_weights() -> None:
            scalars = [self._update_rows(entry, rate) for entry in lazy]
            dense = [entry for entry in stock if entry not in lazy]
            sure = [entry for entry in dense if entry.present is True]
            plain = partial(self._update_dense, sure, missing, scalars[0] if scalars else None)
            if len(sure) == len(dense):
                plain()
                return
            unsure = [entry for entry in dense if entry.present is not True]
            any_there = tf.reduce_any([entry.present for entry in unsure])
            ops.branch(any_there, partial(self._update_unsure, sure, unsure), plain)

        return updates, step_weights

    def _is_lazy(self, entry: Entry) -> bool:
        variable = entry.parameter.native
        if not self.lazy or isinstance(self.optimizer, SparseAdam):
            return False
        if entry.ids is None and is_embedding(variable) and entry.present is True:
            warn_dense(entry.parameter.name)
        return entry.ids is not None and (entry.present is True or is_embedding(variable))

    def _table_updates(
        self, entries: Sequence[Entry], ops: TensorFlowBackend, rate: Tensor
    ) -> Iterator[tables.Update]:
        by_decay: dict[float, list[Entry]] = {}
        for entry in entries:
            assert entry.parameter.store is not None
            if has_kernel(entry.parameter.store, _formula(self.optimizer, 0)):
                by_decay.setdefault(self._decay(entry.parameter), []).append(entry)
            else:
                yield self._by_steps(entry, ops, rate)
        for decay, alike in by_decay.items():
            settings = [rate, *_betas(self.optimizer)]
            yield from tables.by_formula(alike, ops, settings, _formula(self.optimizer, decay))

    def _by_steps(self, entry: Entry, ops: TensorFlowBackend, rate: Tensor) -> tables.Update:
        names = _ADAM_SLOTS if isinstance(self.optimizer, keras.optimizers.Adam) else {}
        kind, stepper = type(self.optimizer), self._stepper(entry.parameter)
        after = partial(_nadam_scalars, self.optimizer) if kind is keras.optimizers.Nadam else None
        return tables.by_stepper(entry, self.turn, ops, kind.__name__, stepper, rate, names, after)

    def _update_rows(self, entry: Entry, rate: Tensor) -> Tensor:
        """Update a stock embedding's touched rows, and return the optimizer's next scalars."""
        stepper = self._stepper(entry.parameter)
        variables, scalars = (
            [entry.parameter.native, *self._slots(entry.parameter)],
            self._scalars(),
        )
        if (len(variables) - 1, len(scalars)) != (len(stepper.slots), len(stepper.scalars)):
            raise TypeError(
                f"The state that {type(self.optimizer).__name__} keeps for {entry.parameter.name} "
                "cannot be found. Create it with add_variable_from_reference, or pass lazy=False."
            )
        before = tf.stack([tf.cast(raw(variable), tf.float64) for variable in scalars])
        rows = [get_rows(variable, entry.ids) for variable in variables]
        rows, after = stepper.step(rows, tf.cast(entry.value, entry.parameter.dtype), before, rate)
        for variable, new in zip(variables, rows, strict=True):
            for copy in copies(variable):
                set_rows(copy, entry.ids, new)
        return after

    def _update_dense(
        self, entries: Sequence[Entry], missing: Sequence[Parameter], scalars: Tensor
    ) -> None:
        optimizer = self.optimizer
        if not entries and scalars is None:
            _assign(optimizer._iterations, raw(optimizer._iterations) + 1)
        elif not entries:
            for number, variable in enumerate(self._scalars()):
                _assign(variable, scalars[number])
        else:
            given = {entry.parameter for entry in entries}
            missing = [p for p in missing if p not in given and p.store is None]
            grads = [*map(native, entries), *[None] * len(missing)]
            variables = [p.native for p in (*(entry.parameter for entry in entries), *missing)]
            with without_clips(optimizer) if self._by_rows else contextlib.nullcontext():
                on_each_replica(partial(optimizer.apply, grads, variables))

    def _update_unsure(self, sure: Sequence[Entry], unsure: Sequence[Entry]) -> None:
        """Update all, then put back those that turn out to have had no gradient."""
        kept = [
            (entry.present, variable, tf.identity(raw(variable)))
            for entry in unsure
            for variable in (entry.parameter.native, *self._slots(entry.parameter))
        ]
        self._update_dense([*sure, *unsure], (), None)
        for present, variable, before in kept:
            _assign(variable, tf.where(present, raw(variable), before))
