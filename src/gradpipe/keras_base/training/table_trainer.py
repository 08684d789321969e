"""One Keras optimizer, as the trainer of some tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import keras

from gradpipe.keras_base.common import outside
from gradpipe.keras_base.training.formulas import betas, formula_maker
from gradpipe.keras_base.training.optimizer_state import iterations_of
from gradpipe.keras_base.training.owners import shared_owner
from gradpipe.keras_base.training.row_stepper import RowSteppers
from gradpipe.keras_base.training.stock_settings import check_settings_for
from gradpipe.pipeline import dispatch
from gradpipe.pipeline.backend import Parameter


class TableTrainer:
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
        self.owner = shared_owner(optimizer)
        self.owner.add(table.table for table in parameters)
        make_formula = formula_maker(optimizer, 0)
        formula = outside(lambda: make_formula and make_formula(1.0, *map(float, betas(optimizer))))
        for table in parameters:
            dispatch.check_trainable(table, optimizer, formula, partial(steppers.refusal, table))

    def check_on_rows(self, table: Parameter) -> None:
        refusal = partial(self._steppers.refusal, table)
        dispatch.check_trainable(table, self._optimizer, None, refusal)

    def check_settings(self) -> None:
        if self.parameters:
            check_settings_for(self.parameters[0], self._optimizer)

    def steps(self) -> dict[str, int]:
        """Give each table's step count under this optimizer, by its parameter's key."""
        self.owner.follow(iterations_of(self._optimizer))
        return {table.key: self.owner.steps_on(table.table) for table in self.parameters}

    def resume(self, steps: Mapping[str, int]) -> None:
        """Note that the optimizer has been loaded, with what is known of its `steps`."""
        iterations = iterations_of(self._optimizer)
        counts = [steps.get(table.key) if iterations else 0 for table in self.parameters]
        self.owner.resume([table.table for table in self.parameters], counts)
        self.owner.expect(iterations)
