"""Describing one Keras optimizer's updates of tables to a graph."""

from __future__ import annotations

from collections.abc import Sequence

from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.keras_base.training.formulas import betas, formula_maker, row_state
from gradpipe.keras_base.training.table_trainer import TableTrainer
from gradpipe.pipeline import dispatch
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry
from gradpipe.tensorflow.graph import Tensor

from . import row_blocks, tables
from .backend import TensorFlowBackend
from .variables import raw


class TableUpdater(TableTrainer):
    @property
    def turn(self) -> tables.Turn:
        return tables.Turn(self.owner, raw(keras_quirks.call_counter(self._optimizer)))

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
            decay = keras_quirks.weight_decay_of(optimizer, table.native)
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
        self.check_on_rows(table)
        stepper = self._steppers.stepper(table)
        return stepper.for_table(row_state(self._optimizer, stepper.slots, stepper.scalars), rate)
