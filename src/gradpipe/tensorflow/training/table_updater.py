"""Training tables with one Keras optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import keras
import tensorflow as tf

from gradpipe.pipeline import dispatch
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.weights.placeholder import Refused

from . import row_blocks, tables
from .backend import TensorFlowBackend
from .formulas import betas, formula_maker, nadam_scalars
from .optimizer_state import iterations_of
from .owners import owner_of
from .row_stepper import RowSteppers
from .stock_settings import refuse_own_stages
from .variables import raw

# A subclass of Adam keeps its state under the kernel's names, so that either can go on with it.
_ADAM_SLOTS = {"momentum": "m", "velocity": "v", "velocity_hat": "v_max"}


def check_settings_for(table: Parameter, optimizer: keras.optimizers.Optimizer) -> None:
    """Refuse the settings of an optimizer that would miss this table."""
    refuse_own_stages(optimizer, f"the table {table.name}")
    if optimizer.use_ema:
        raise Refused(
            f"use_ema keeps no average of the table {table.name}, so the averaged model would mix "
            "two states. Turn use_ema off."
        )


class TableUpdater:
    """Making one refuses an optimizer that cannot train these tables."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        parameters: Sequence[Parameter],
        steppers: RowSteppers,
    ) -> None:
        self.parameters = parameters
        self._optimizer = optimizer
        self._steppers = steppers
        self._owner = owner_of(optimizer)
        self._owner.add(table.table for table in parameters)
        self.turn = tables.Turn(self._owner, raw(quirks.call_counter(optimizer)))
        make_formula = formula_maker(optimizer, 0)
        with tf.init_scope():
            formula = make_formula and make_formula(1.0, *map(float, betas(optimizer)))
        for table in parameters:
            dispatch.check_trainable(table, optimizer, formula, partial(steppers.refusal, table))

    def check_settings(self) -> None:
        if self.parameters:
            check_settings_for(self.parameters[0], self._optimizer)

    def steps(self) -> dict[str, int]:
        """Give each table's step count under this optimizer, by its parameter's key."""
        self._owner.follow(iterations_of(self._optimizer))
        return {table.key: self._owner.steps_on(table.table) for table in self.parameters}

    def resume(self, steps: Mapping[str, int]) -> None:
        """Note that the optimizer has been loaded, with what is known of its `steps`."""
        iterations = iterations_of(self._optimizer)
        counts = [steps.get(table.key) if iterations else 0 for table in self.parameters]
        self._owner.resume([table.table for table in self.parameters], counts)
        self._owner.expect(iterations)

    def describe(
        self, entries: Sequence[Entry], rate: Tensor, ops: TensorFlowBackend
    ) -> list[tables.Update]:
        """Describe the updates that apply these gradients."""
        optimizer = self._optimizer
        has_formula = formula_maker(optimizer, 0) is not None
        updates = []
        by_decay: dict[float, list[Entry]] = {}
        without_kernel: dict[tuple[float, int], list[Entry]] = {}
        for entry in entries:
            table = entry.parameter
            decay = quirks.weight_decay_of(optimizer, table.native)
            if dispatch.uses_kernel(table, has_formula):
                by_decay.setdefault(decay, []).append(entry)
            elif entry.present is True:
                without_kernel.setdefault((decay, table.shape[1]), []).append(entry)
            else:
                updates.append(
                    tables.by_optimizer(entry, self.turn, ops, self._on_rows(table, rate))
                )
        for alike in without_kernel.values():
            on_rows = self._on_rows(alike[0].parameter, rate)
            if len(alike) == 1:
                updates.append(tables.by_optimizer(alike[0], self.turn, ops, on_rows))
            else:
                updates.append(row_blocks.by_optimizer(alike, self.turn, ops, on_rows))
        for decay, alike in by_decay.items():
            settings = [rate, *betas(optimizer)]
            updates += tables.by_formula(alike, ops, settings, formula_maker(optimizer, decay))
        return updates

    def _on_rows(self, table: Parameter, rate: Tensor) -> tables.RowOptimizer:
        optimizer = self._optimizer
        dispatch.check_trainable(table, optimizer, None, partial(self._steppers.refusal, table))
        on_rows = self._steppers.stepper(table).for_table(type(optimizer).__name__, rate)
        if isinstance(optimizer, keras.optimizers.Adam):
            slots = {_ADAM_SLOTS.get(name, name): first for name, first in on_rows.slots.items()}
            return on_rows._replace(slots=slots)
        if type(optimizer) is keras.optimizers.Nadam:
            return on_rows._replace(scalars_after=partial(nadam_scalars, optimizer))
        return on_rows
