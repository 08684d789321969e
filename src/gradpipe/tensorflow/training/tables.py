"""Updating tables from a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.optim import slots as slot_module
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import RowGradients
from gradpipe.optim.plan import Transaction, run_update
from gradpipe.optim.slots import Slot
from gradpipe.pipeline.backend import Tensor
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Fetched, Store
from gradpipe.tensorflow.embeddings.lookup import Joint
from gradpipe.tensorflow.graph import THREADS, callback

from .backend import TINY, TensorFlowBackend
from .owners import StateOwner
from .row_stepper import RowStepper

MakeFormula = Callable[..., Formula]


class Update(NamedTuple):
    """An update of some tables. When the graph runs, ``prepare`` gets the way to write back to a
    server, and the values of ``inputs``."""

    stores: Sequence[Store]
    present: Tensor
    inputs: list[Tensor]
    prepare: Callable[..., Iterable[Transaction]]


class Turn(NamedTuple):
    """One optimizer's part in a step. ``iterations`` is its count before that, if it has one."""

    owner: StateOwner
    iterations: Tensor = None


def _store(entry: Entry) -> Store:
    assert entry.parameter.store is not None
    return entry.parameter.store


def _joint_of(entries: Sequence[Entry]) -> Joint | None:
    """The first entry's lookup, if its fields are all there, in order, from that entry on."""
    joint = entries[0].origin and entries[0].origin.joint
    own = entries[: len(joint.group.stores)] if joint else []
    whole = joint and list(map(_store, own)) == joint.group.stores
    if not whole or not all(
        e.present is True and e.origin and e.origin.joint is joint for e in own
    ):
        return None
    if any(entry.value is not entry.origin.rows for entry in own):
        is_vector = joint.rows.shape.rank == 1
        values = [tf.reshape(entry.value, [-1]) if is_vector else entry.value for entry in own]
        return joint._replace(rows=tf.concat(values, 0))
    return joint


def _alone(entry: Entry) -> Joint:
    counts, positions, epochs = (
        tf.shape(entry.ids, tf.int64),
        tf.zeros(0, tf.int32),
        tf.zeros(1, tf.int64),
    )
    if entry.origin is not None:
        joint, field, _ = entry.origin
        start = tf.reduce_sum(joint.counts[:field])
        positions = joint.positions[start : start + joint.counts[field]]
        epochs = joint.epochs[field : field + 1]
    return Joint(StoreGroup([_store(entry)]), entry.ids, entry.value, counts, positions, epochs)


def by_formula(
    entries: Sequence[Entry],
    ops: TensorFlowBackend,
    settings: Sequence[Tensor],
    formula: MakeFormula | None,
) -> Iterator[Update]:
    """Updates by kernels, by each table's own rule or else by ``formula(*settings)``.

    The fields of one lookup stay one update.
    """
    while entries:
        joint = _joint_of(entries) or _alone(entries[0])
        own, entries = entries[: len(joint.group.stores)], entries[len(joint.group.stores) :]
        factors = ops.stack([1.0 if entry.factor is None else entry.factor for entry in own])
        inputs = [*joint[1:], factors, ops.stack(settings)]
        yield Update(joint.group.stores, own[0].present, inputs, _preparer(joint.group, formula))


def _preparer(
    group: StoreGroup, formula: MakeFormula | None
) -> Callable[..., Iterable[Transaction]]:
    def prepare(write_back: str | None, *arrays: ndarray) -> Iterable[Transaction]:
        ids, rows, counts, positions, epochs, factors, settings = arrays
        if np.abs(factors).min() < TINY:
            rows = rows.reshape(-1) * np.repeat(factors, counts * group.widths.dims)
            factors = np.ones(1)
        gradients = RowGradients.joined(group.widths.dims, counts, ids, rows, (positions, epochs))
        formulas = [formula and formula(*settings.tolist())]
        return group.prepare(gradients, formulas, np.array(factors), THREADS, write_back)

    return prepare


def by_steps(
    entry: Entry,
    turn: Turn,
    ops: TensorFlowBackend,
    kind: str,
    firsts: dict[str, float | None],
    scalars: Sequence[float],
    step: Callable[[list[Tensor], Tensor, Tensor, Tensor], tuple[list[Tensor], Tensor]],
    scalars_after: Callable[[int], Sequence[float]] | None = None,
) -> Update:
    """An update by ``step(rows and slots, gradient, scalars, which rows are new)``.

    The first of ``scalars`` is the step count. A slot's first value of None is left to ``step``.
    ``scalars_after`` gives the others for a table that has only that count.
    """
    store, dim = _store(entry), entry.parameter.shape[1]
    slots = tuple(Slot(name, first or 0.0) for name, first in firsts.items())
    marked = None in firsts.values()
    slots += (Slot(f"{kind}_started", per_element=False),) * marked

    owner, counts = turn.owner, [] if turn.iterations is None else [turn.iterations]

    def fetch(ids: ndarray, numbers: ndarray) -> list[ndarray]:
        has_gradient, *iterations = numbers.tolist()
        if iterations:
            owner.follow(int(iterations[0]))
        if has_gradient:  # The state that is fetched depends on who claims the table.
            owner.claim([store])
        store.inherit(slots, kind)
        fetched = store.fetch(np.array(ids), slots)
        if (rest := fetched.scalars.get(kind)) is None:
            rest = scalars_after(fetched.steps) if scalars_after else scalars[1:]
        return [fetched.records, fetched.present, np.array([fetched.steps, *rest], np.float64)]

    def prepare(write_back: str | None, *arrays: ndarray) -> Iterable[Transaction]:
        ids, before, present, records, after = arrays
        fetched = Fetched(np.array(ids), slots, before, present, 0, {})
        return [store.prepare_write(fetched, records, {kind: after[1:].tolist()}, write_back)]

    apply_factors([entry], ops)
    numbers = ops.stack([entry.present, *counts])
    records, present, before = ops.effects.add(
        lambda: callback(fetch, [entry.ids, numbers], [tf.float32, tf.bool, tf.float64])
    )
    records.set_shape([None, dim + slot_module.width(slots, dim)])
    before.set_shape([len(scalars)])
    tensors = [records[:, i * dim : (i + 1) * dim] for i in range(1 + len(firsts))]
    tensors, after = step(tensors, entry.value, before, tf.equal(records[:, -1:], 0))
    tensors += [tf.ones_like(records[:, :1])] * marked
    return Update(
        [store], entry.present, [entry.ids, records, present, tf.concat(tensors, 1), after], prepare
    )


def apply(
    parts: Sequence[tuple[Turn, Sequence[Update]]], ops: TensorFlowBackend, write_back: str | None
) -> None:
    """Make all the updates in one call, after preparing all, so that a failure changes none.

    An optimizer that has tables must be told of its steps even if none of them has a gradient.
    """
    if not parts:
        return
    updates = [update for _, own in parts for update in own]
    preparers = [update.prepare for update in updates]
    starts = np.cumsum([0, *(len(update.inputs) for update in updates)]).tolist()
    claims = [(turn.owner, update.stores) for turn, own in parts for update in own]
    counted = [turn for turn, _ in parts if turn.iterations is not None]
    counting_owners = [turn.owner for turn in counted]

    def run(numbers: ndarray, *arrays: ndarray) -> None:
        present = np.flatnonzero(numbers[: len(claims)]).tolist()
        for owner, iterations in zip(counting_owners, numbers[len(claims) :].tolist(), strict=True):
            owner.follow(int(iterations))
        for number in present:
            owner, stores = claims[number]
            owner.claim(stores)
        run_update(
            transaction
            for number in present
            for transaction in preparers[number](
                write_back, *arrays[starts[number] : starts[number + 1]]
            )
        )
        for owner in counting_owners:
            owner.count_step()

    numbers = ops.stack([*(u.present for u in updates), *(turn.iterations for turn in counted)])
    inputs = [numbers, *(tensor for update in updates for tensor in update.inputs)]
    ops.effects.add(lambda: callback(run, inputs, []))


def by_stepper(
    entry: Entry,
    turn: Turn,
    ops: TensorFlowBackend,
    kind: str,
    stepper: RowStepper,
    rate: Tensor,
    names: Mapping[str, str] = MappingProxyType({}),
    scalars_after: Callable[[int], Sequence[float]] | None = None,
) -> Update:
    """`by_steps`, of a Keras optimizer. The table keeps some slots under other ``names``."""

    def step(tensors: list[Tensor], grads: Tensor, scalars: Tensor, new: Tensor) -> Tensor:
        for number, first in enumerate(stepper.slots.values(), 1):
            if first is None:
                tensors[number] = tf.where(new, tensors[0], tensors[number])
        return stepper.step(tensors, grads, scalars, rate)

    firsts = {names.get(name, name): first for name, first in stepper.slots.items()}
    return by_steps(entry, turn, ops, kind, firsts, stepper.scalars, step, scalars_after)
