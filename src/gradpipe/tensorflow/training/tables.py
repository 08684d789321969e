"""Updating tables from a graph: by kernels, or by an optimizer that steps their gathered rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.engine.records import Fetched
from gradpipe.keras_base.training.formulas import MakeFormula
from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.optim import slots as slot_module
from gradpipe.optim.gradients import RowGradients
from gradpipe.optim.plan import Transaction, run_update
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.host.jobs import RowState
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store
from gradpipe.tensorflow.graph import THREADS, Tensor, callback

from .backend import TINY, TensorFlowBackend
from .slices import FieldOfLookup, LookupGradients

# From rows and their slots, their gradients, the scalars, and which rows are new, to the next rows
# and slots, and the next scalars.
StepRows = Callable[[list[Tensor], Tensor, Tensor, Tensor], tuple[list[Tensor], Tensor]]


class Update(NamedTuple):
    """An update of some tables, as it is described while a graph is built.

    Attributes:
        present: Whether they have a gradient when the graph runs.
        prepare: Is then given the way to write back to a server, and the values of ``inputs``.
    """

    stores: Sequence[Store]
    present: Tensor
    inputs: list[Tensor]
    prepare: Callable[..., Iterable[Transaction]]


class Turn(NamedTuple):
    """One optimizer's part in a step. ``iterations`` is its count before that, if it has one."""

    owner: StateOwner
    iterations: Tensor = None


class RowOptimizer(NamedTuple):
    """An optimizer without a kernel, as a graph runs it. ``step`` fills in new rows' copies."""

    state: RowState
    step: StepRows


def by_formula(
    entries: Sequence[Entry],
    ops: TensorFlowBackend,
    settings: Sequence[Tensor],
    formula: MakeFormula | None,
) -> Iterator[Update]:
    """Describe updates by kernels: by each table's own rule, or else by ``formula(*settings)``.

    The fields of one lookup stay one update.
    """
    while entries:
        gradients = _whole_lookup(entries) or _single_field(entries[0])
        group = gradients.group
        taken = entries[: len(group.stores)]
        entries = entries[len(taken) :]
        factors = ops.stack([entry.factor_or_one for entry in taken])
        inputs = [*gradients[1:], factors, ops.stack(settings)]
        prepare = functools.partial(_prepare_by_formula, group, formula)
        yield Update(group.stores, taken[0].present, inputs, prepare)


def _whole_lookup(entries: Sequence[Entry]) -> LookupGradients | None:
    """Return the first entry's lookup, if the entries begin with all its fields, in order."""
    first: FieldOfLookup | None = entries[0].lookup
    if first is None:
        return None
    whole = first.whole
    fields = entries[: len(whole.group.stores)]
    if [entry.parameter.store for entry in fields] != whole.group.stores:
        return None
    for entry in fields:
        if entry.present is not True or entry.lookup is None or entry.lookup.whole is not whole:
            return None
    if all(entry.value is entry.lookup.rows for entry in fields):
        return whole
    values = [entry.value for entry in fields]
    if whole.rows.shape.rank == 1:
        values = [tf.reshape(value, [-1]) for value in values]
    return whole._replace(rows=tf.concat(values, 0))


def _single_field(entry: Entry) -> LookupGradients:
    positions = tf.zeros(0, tf.int32)
    epochs = tf.zeros(1, tf.int64)
    if entry.lookup is not None:
        whole, field, _ = entry.lookup
        start = tf.reduce_sum(whole.counts[:field])
        positions = whole.positions[start : start + whole.counts[field]]
        epochs = whole.epochs[field : field + 1]
    group = StoreGroup([entry.parameter.table])
    counts = tf.shape(entry.ids, tf.int64)
    return LookupGradients(group, entry.ids, entry.value, counts, positions, epochs)


def _prepare_by_formula(
    group: StoreGroup, make_formula: MakeFormula | None, write_back: str | None, *arrays: ndarray
) -> Iterable[Transaction]:
    ids, rows, counts, positions, epochs, factors, settings = arrays
    if np.abs(factors).min() < TINY:
        rows = rows.reshape(-1) * np.repeat(factors, counts * group.widths.dims)
        factors = np.ones(1)
    gradients = RowGradients.joined(group.widths.dims, counts, ids, rows, (positions, epochs))
    formula = None if make_formula is None else make_formula(*settings.tolist())
    return group.prepare(gradients, [formula], np.array(factors), THREADS, write_back)


def by_optimizer(
    entry: Entry, turn: Turn, ops: TensorFlowBackend, optimizer: RowOptimizer
) -> Update:
    """Describe an update that fetches a table's records, steps them, and writes them back."""
    store = entry.parameter.table
    state = optimizer.state
    slots = state.slots
    owner = turn.owner

    def fetch(ids: ndarray, numbers: ndarray) -> list[ndarray]:
        has_gradient, *iterations = numbers.tolist()
        if iterations:
            owner.follow(int(iterations[0]))
        if has_gradient:  # The state that is fetched depends on who claims the table.
            owner.claim([store])
        fetched, scalars = state.fetch(store, ids)
        return [fetched.records, fetched.present, scalars]

    def prepare(write_back: str | None, *arrays: ndarray) -> Iterable[Transaction]:
        ids, before, present, after, scalars = arrays
        fetched = Fetched(np.array(ids), slots, before, present, 0, {})
        return [store.prepare_write(fetched, after, state.saved(scalars), write_back)]

    apply_factors([entry], ops)
    counts = [] if turn.iterations is None else [turn.iterations]
    inputs = [entry.ids, ops.stack([entry.present, *counts])]
    dtypes = [tf.float32, tf.bool, tf.float64]
    records, present, scalars = ops.effects.add(lambda: callback(fetch, inputs, dtypes))
    dim = store.dim
    records.set_shape([None, dim + slot_module.width(slots, dim)])
    scalars.set_shape([len(state.first_scalars)])
    columns = [records[:, n * dim : (n + 1) * dim] for n in range(1 + len(state.first_values))]
    is_new = tf.equal(records[:, -1:], 0)
    columns, scalars = optimizer.step(columns, entry.value, scalars, is_new)
    if state.marks_started_rows:
        columns.append(tf.ones_like(records[:, :1]))
    results = [entry.ids, records, present, tf.concat(columns, 1), scalars]
    return Update([store], entry.present, results, prepare)


class _PlannedUpdate(NamedTuple):
    """What the callback keeps of an `Update`. A tensor would keep its graph alive."""

    owner: StateOwner
    stores: Sequence[Store]
    prepare: Callable[..., Iterable[Transaction]]
    inputs: slice


def apply(
    parts: Sequence[tuple[Turn, Sequence[Update]]], ops: TensorFlowBackend, write_back: str | None
) -> None:
    """Make all the updates in one call, after preparing all, so that a failure changes none.

    An optimizer that has tables must be told of its steps even if none of them has a gradient.
    """
    if not parts:
        return
    planned = []
    flags = []
    inputs: list[Tensor] = []
    for turn, updates in parts:
        for update in updates:
            span = slice(len(inputs), len(inputs) + len(update.inputs))
            planned.append(_PlannedUpdate(turn.owner, update.stores, update.prepare, span))
            flags.append(update.present)
            inputs += update.inputs
    counted = [turn for turn, _ in parts if turn.iterations is not None]
    counting_owners = [turn.owner for turn in counted]

    def transactions(due: list[_PlannedUpdate], arrays: Sequence[ndarray]) -> Iterator[Transaction]:
        for update in due:
            yield from update.prepare(write_back, *arrays[update.inputs])

    def run(numbers: ndarray, *arrays: ndarray) -> None:
        due = [planned[number] for number in np.flatnonzero(numbers[: len(planned)])]
        for owner, iterations in zip(counting_owners, numbers[len(planned) :], strict=True):
            owner.follow(int(iterations))
        for update in due:
            update.owner.claim(update.stores)
        run_update(transactions(due, arrays))
        for owner in counting_owners:
            owner.count_step()

    numbers = ops.stack([*flags, *(turn.iterations for turn in counted)])
    ops.effects.add(lambda: callback(run, [numbers, *inputs], []))
