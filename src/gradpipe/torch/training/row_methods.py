"""The ways in which a wrapped optimizer can update some rows of a matrix, and leave the rest."""

from __future__ import annotations

import torch
from torch import Tensor, optim

from gradpipe.optim.formulas import Formula
from gradpipe.pipeline.backend import Parameter

from . import formulas
from .formulas import ParamGroup
from .row_stepper import RowStepper, State, first_state_in
from .sparse_adam import SparseAdam
from .table_steps import table_steps_of


class RowMethods:
    """One optimizer's fused formula, if it has one, and else a `RowStepper` for each parameter."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.has_formula = type(optimizer) in (*formulas.STOCK_OPTIMIZERS, SparseAdam)
        self._steppers: dict[Parameter, RowStepper] = {}
        self._first_states: dict[Tensor, State] = {}

    def formula(self, group: ParamGroup) -> Formula | None:
        """Return the formula with a parameter group's present settings."""
        if type(self.optimizer) is SparseAdam:
            return formulas.adam_formula(group)
        return formulas.stock_formula(self.optimizer, group) if self.has_formula else None

    def stepper(self, parameter: Parameter, group: ParamGroup) -> RowStepper:
        if parameter not in self._steppers:
            first_state = self._first_state(parameter.native) if parameter.store else None
            with torch.no_grad():
                stepper = RowStepper(self.optimizer, group, first_state)
            if group.get("bias_correction") == "per_row":
                stepper.refusal = "only SparseAdam itself counts each row's steps"
            table_steps_of(self.optimizer).scalars = stepper.scalars
            self._steppers[parameter] = stepper
        return self._steppers[parameter]

    def _first_state(self, anchor: Tensor) -> State:
        """Return the state that the optimizer's constructor made for a table, as Adagrad's does."""
        if anchor not in self._first_states:
            self._first_states[anchor] = first_state_in(self.optimizer.state.get(anchor, {}))
        return self._first_states[anchor]
