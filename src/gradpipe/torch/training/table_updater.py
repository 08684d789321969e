"""Preparing the updates of an optimizer's tables."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradpipe.engine.local_update import NormLimits
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.pipeline import dispatch
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry, Part, TableGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store

from .backend import OPS, THREADS, as_torch, on_host
from .formulas import ParamGroup
from .row_methods import RowMethods
from .table_steps import table_steps_of

MaxNorms = Mapping[Store, NormLimits]


class TableUpdater:
    """Trains tables as the wrapped optimizer would train matrices.

    Arguments called ``groups`` have each parameter's group, by the parameter's index.
    """

    def __init__(self, methods: RowMethods) -> None:
        self._methods = methods
        self.steps = table_steps_of(methods.optimizer)
        self._device_group: StoreGroup | None = None

    def check(self, table: Parameter, group: ParamGroup) -> None:
        """Refuse an optimizer that cannot train the table."""
        methods = self._methods
        dispatch.check_trainable(
            table,
            methods.optimizer,
            methods.formula(group),
            lambda: methods.stepper(table, group).refusal,
        )

    def switch_mode(
        self, table: Parameter, group: ParamGroup, mode: str, arguments: Sequence[object]
    ) -> None:
        """Do to a table what the wrapped optimizer's ``train`` or ``eval`` does to a weight."""
        store = table.table
        trained = store.local is None or self.steps.trainer.steps_on(store)
        if trained and not dispatch.uses_kernel(table, self._methods.has_formula):
            self.steps.claim([store])
            switch = operator.methodcaller(mode, *arguments)
            self._methods.stepper(table, group).run_on_table(group, store, switch)

    def prepare(
        self, parts: Sequence[Part], groups: Sequence[ParamGroup], max_norms: MaxNorms
    ) -> Iterator[Transaction]:
        """Do all of the updates that can fail. No table changes."""
        routes = dispatch.route(parts, self._methods.has_formula)
        on_devices = []
        for part in routes.by_kernel:
            gradients = part if isinstance(part, TableGradients) else _of_one_table(part)
            self.steps.claim(gradients.group.stores)
            if gradients.group.all_on_devices():
                on_devices.append(gradients)
            else:
                yield from self._by_kernel(gradients, groups, max_norms)
        if on_devices:
            yield from self._on_devices(on_devices, groups, max_norms)
        for part in routes.by_optimizer:
            gradients = part if isinstance(part, TableGradients) else _of_one_table(part)
            self.steps.claim(gradients.group.stores)
            for _, run in gradients.runs([id(groups[p.index]) for p in gradients.parameters]):
                yield from self._by_optimizer(run, groups[run.parameters[0].index], max_norms)

    def _formulas(
        self, gradients: TableGradients, groups: Sequence[ParamGroup]
    ) -> list[Formula | None]:
        """Return one formula for all fields, or one for each if their groups differ.

        The fields' parameters are in order, so they share a group if the outer two do.
        """
        if gradients.group.all_have_rules:
            return [None]
        parameters = gradients.parameters
        if groups[parameters[0].index] is groups[parameters[-1].index]:
            parameters = parameters[:1]
        return [self._methods.formula(groups[parameter.index]) for parameter in parameters]

    def _by_kernel(
        self, gradients: TableGradients, groups: Sequence[ParamGroup], max_norms: MaxNorms
    ) -> Iterator[Transaction]:
        rows = gradients.rows
        if rows.on_device:  # The model has left the device since the backward pass.
            rows = replace(rows, values=on_host(rows.values))
        formulas = self._formulas(gradients, groups)
        scales = gradients.factors
        return gradients.group.prepare(rows, formulas, scales, THREADS, max_norms=max_norms)

    def _on_devices(
        self, calls: Sequence[TableGradients], groups: Sequence[ParamGroup], max_norms: MaxNorms
    ) -> Iterator[Transaction]:
        """Join all layer calls, so that the number of operations does not grow with them."""
        stores: list[Store] = []
        formulas: list[Formula | None] = []
        scales: list[float] = []
        for gradients in calls:
            fields = len(gradients.group.stores)
            call_formulas = self._formulas(gradients, groups)
            stores += gradients.group.stores
            formulas += call_formulas * (fields // len(call_formulas))
            scales += np.broadcast_to(gradients.factors, fields).tolist()
        if self._device_group is None or self._device_group.stores != stores:
            self._device_group = StoreGroup(stores)
        rows = calls[0].rows
        if len(calls) > 1:
            rows = RowGradients.concatenated([gradients.rows for gradients in calls], _join)
        return self._device_group.prepare(
            rows, formulas, np.array(scales), THREADS, max_norms=max_norms
        )

    def _by_optimizer(
        self, gradients: TableGradients, group: ParamGroup, max_norms: MaxNorms
    ) -> Iterator[Transaction]:
        """Step the records of all tables together if that can be, and else each table's."""
        stepper = self._methods.stepper(gradients.parameters[0], group)
        is_limited = not max_norms.keys().isdisjoint(gradients.group.stores)
        if not is_limited and (transaction := stepper.prepare_blocks(group, gradients)):
            yield transaction
        elif len(gradients.parameters) > 1:
            for _, field in gradients.runs(gradients.parameters):
                yield from self._by_optimizer(field, group, max_norms)
        else:
            (store,) = gradients.group.stores
            ids = gradients.rows.ids
            grads = OPS.from_host(gradients.rows.rows)
            if gradients.factor is not None:
                grads = grads * gradients.factors.item()
            limits = max_norms[store](ids) if is_limited else None
            yield stepper.prepare_table(group, store, ids, grads, limits)


def _of_one_table(entry: Entry) -> TableGradients:
    """Put a gradient that processors have split off into the form that the kernels take."""
    table = entry.parameter
    ids = on_host(entry.ids)
    value = as_torch(entry.value)
    values = on_host(value) if value.is_cpu else value
    rows = RowGradients.joined((table.table.dim,), [len(ids)], ids, values, entry.lookup)
    return TableGradients(table.native.group, rows, parameters=[table], factor=entry.factor)


def _join(vectors: Sequence[Floats]) -> Floats:
    return OPS.concat([OPS.from_host(vector) for vector in vectors])


def show_factor_in_grad(part: Part) -> None:
    """Leave in a table's ``grad`` the factor that a dense gradient has been multiplied by."""
    anchor = part.parameters[0].native
    if isinstance(part, Entry):
        if anchor.holds(part.value):
            anchor.note_step(float(part.factor_or_one))
    elif part.stepped_factors is not None and len(part.parameters) == 1:
        anchor.note_step(1.0 if part.factor is None else part.factors.item())
    elif part.stepped_factors is not None and part.factor is not None:
        part.stepped_factors[:] = part.factors
