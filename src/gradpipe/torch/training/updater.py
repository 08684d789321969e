"""Applying a step's processed gradients, to tables and other weights, as one update."""

from __future__ import annotations

from collections.abc import Sequence

from torch import optim

from gradpipe.optim.plan import run_update
from gradpipe.pipeline.entries import Entry, Part, TableGradients
from gradpipe.torch.embeddings import max_norm

from .parameters import Parameters
from .row_methods import RowMethods
from .table_updater import TableUpdater, show_factor_in_grad
from .weight_updater import WeightUpdater


class Updater:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        methods = RowMethods(optimizer)
        self.tables = TableUpdater(methods)
        self.weights = WeightUpdater(methods)

    def apply(
        self, parts: Sequence[Part], parameters: Parameters, arguments: Sequence[object]
    ) -> None:
        """Make the update. ``arguments`` are for the wrapped optimizer's ``step``."""
        groups = parameters.groups_in(self.optimizer)
        of_tables: list[Part] = []
        lazy: list[Entry] = []
        whole: list[Entry] = []
        for part in parts:
            if isinstance(part, Entry) and part.present is False:
                continue
            if isinstance(part, TableGradients) or part.parameter.store is not None:
                of_tables.append(part)
            elif entry := self.weights.for_the_optimizer(part, groups[part.parameter.index]):
                whole.append(entry)
            else:
                lazy.append(part)
        max_norms = max_norm.limits_of(parameters)

        def step_weights() -> None:
            if max_norms:
                max_norm.limit_default_rows(parameters, whole)
            if whole or self.weights.empty_step_matters():
                with parameters.hiding_tables():
                    self.weights.step_optimizer(whole, parameters.stock, arguments)
            for entry in lazy:
                self.weights.update_lazily(entry, groups[entry.parameter.index])

        self.tables.steps.before_update(self.optimizer)
        run_update(self.tables.prepare(of_tables, groups, max_norms), step_weights)
        self.tables.steps.after_update(self.optimizer)
        if max_norms:
            max_norm.forget_noted(parameters)
        for part in of_tables:
            show_factor_in_grad(part)
