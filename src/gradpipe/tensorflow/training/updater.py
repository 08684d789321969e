"""Applying processed gradients: those of tables first, since only they can still fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.keras_base.placeholder import readable
from gradpipe.keras_base.training.row_stepper import RowSteppers
from gradpipe.keras_base.training.stock_settings import check_settings_for, clips_of, members_of
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.standalone import process_without_state
from gradpipe.tensorflow.graph import Variable
from gradpipe.tensorflow.training.row_stepper import RowStepper

from . import tables
from .backend import TensorFlowBackend
from .table_updater import TableUpdater
from .variables import assign_to_copies, raw
from .weight_updater import WeightUpdater


class _Member(NamedTuple):
    """One optimizer, with the parameters that it trains.

    Attributes:
        clips_by_processors: Whether it cannot clip by itself, since it does not see every gradient.
    """

    optimizer: keras.optimizers.Optimizer
    parameters: Sequence[Parameter]
    tables: TableUpdater
    weights: WeightUpdater
    clips_by_processors: bool


class Updater:
    """Updates by the wrapped optimizer, or by each member of a ``MultiOptimizer``.

    Attributes:
        write_back: If it is set, it overrides how a `RedisTable` takes the updates.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, lazy: bool) -> None:
        self.optimizer = optimizer
        self.lazy = lazy
        self.write_back: str | None = None
        self.weights: list[Variable] = []  # Those that the wrapped optimizer is built for.
        self._members: list[_Member] = []

    def build(self, parameters: Sequence[Parameter]) -> None:
        """Build the wrapped optimizer, and refuse one that cannot train the tables."""
        shares: dict[int, list[Parameter]] = {}  # By the id of the member that trains them.
        with readable(), tf.init_scope():
            for parameter in parameters:
                member = keras_quirks.member_for(self.optimizer, parameter.native)
                shares.setdefault(id(member), []).append(parameter)
                if parameter.store is not None:
                    check_settings_for(parameter, member)
            self.weights = [parameter.native for parameter in parameters]
            if not self.optimizer.built:
                self.optimizer.build(self.weights)
        members = [member for member in members_of(self.optimizer) if id(member) in shares]
        self._members = [self._member(member, shares[id(member)]) for member in members]

    def _member(
        self, optimizer: keras.optimizers.Optimizer, parameters: Sequence[Parameter]
    ) -> _Member:
        steppers = RowSteppers(optimizer, RowStepper)
        its_tables = [parameter for parameter in parameters if parameter.store is not None]
        clips_by_processors = self.lazy or bool(its_tables)
        return _Member(
            optimizer,
            parameters,
            TableUpdater(optimizer, its_tables, steppers),
            WeightUpdater(optimizer, parameters, steppers, self.lazy, clips_by_processors),
            clips_by_processors,
        )

    def table_steps(self) -> dict[str, int]:
        """Give each table's step count under its optimizer, by its parameter's key."""
        steps: dict[str, int] = {}
        for member in self._members:
            steps |= member.tables.steps()
        return steps

    def resume(self, steps: Mapping[str, int]) -> None:
        """Note that the optimizer has been loaded, with what is known of its `table_steps`."""
        for member in self._members:
            member.tables.resume(steps)

    def apply(self, grads: Gradients, ops: TensorFlowBackend) -> None:
        table_updates = []
        weight_steps = []
        for member in self._members:
            member.tables.check_settings()
            entries = _entries_of(member, grads, ops)
            missing = [p for p in grads.missing_parameters() if p in member.parameters]
            rate = tf.cast(member.optimizer.learning_rate, tf.float32)
            of_weights = [entry for entry in entries if entry.parameter.store is None]
            weight_steps.append(member.weights.prepare(of_weights, missing, rate, ops))
            if member.tables.parameters:
                of_tables = [entry for entry in entries if entry.parameter.store is not None]
                updates = member.tables.describe(of_tables, rate, ops)
                table_updates.append((member.tables.turn, updates))
        tables.apply(table_updates, ops, self.write_back)
        with tf.control_dependencies(ops.effects.pending if table_updates else []):
            for step_weights in weight_steps:
                step_weights()
            if self.optimizer not in members_of(self.optimizer):
                assign_to_copies(self.optimizer.iterations, raw(self.optimizer.iterations) + 1)


def _entries_of(member: _Member, grads: Gradients, ops: TensorFlowBackend) -> list[Entry]:
    """Return the gradients of a member's parameters, clipped if it cannot do that itself."""
    trained = set(member.parameters)
    entries = [e for e in grads.entries() if e.parameter in trained and e.present is not False]
    if entries and member.clips_by_processors:
        for clip in clips_of(member.optimizer):
            chosen = grads.with_parts(entries, [])
            entries = process_without_state(clip, chosen, member.parameters, ops, 0).entries()
    return entries
