"""Updating tables from a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..pipeline.backend import Tensor
from ..pipeline.gradients import Entry, settle
from ..stores import lookup
from ..stores.protocol import Commit, Store
from ..update import formulas as fused
from ..update.formulas import Formula, Slot
from .backend import TINY, TensorFlowBackend
from .graph import POOL, callback


class Update(NamedTuple):
    """One table's update. ``prepare`` gets the values of ``inputs`` when the graph runs."""

    entry: Entry
    inputs: list[Tensor]
    prepare: Callable[..., Commit]


def _store(entry: Entry) -> Store:
    assert entry.parameter.store is not None
    return entry.parameter.store


def by_formula(
    entry: Entry,
    ops: TensorFlowBackend,
    settings: Sequence[Any],
    formula: Callable[..., Formula] | None,
) -> Update:
    """A fused update, by the table's own rule or else by ``formula(*settings)``."""
    store = _store(entry)

    def prepare(ids: Any, grads: Any, numbers: Any) -> Commit:
        factor, *values = numbers.tolist()
        if abs(factor) < TINY:
            grads, factor = (grads.astype(np.float64) * factor).astype(np.float32), 1.0
        chosen = store.own_formula() or (formula and formula(*values))
        assert chosen is not None
        return store.prepare(ids, grads, chosen, factor, POOL)

    numbers = ops.stack([1.0 if entry.factor is None else entry.factor, *settings])
    return Update(entry, [entry.ids, entry.value, numbers], prepare)


def by_steps(
    entry: Entry,
    ops: TensorFlowBackend,
    kind: str,
    firsts: dict[str, float | None],
    scalars: Sequence[float],
    step: Callable[[list[Tensor], Tensor, Tensor, Tensor], tuple[list[Tensor], Tensor]],
) -> Update:
    """An update by ``step(rows and slots, gradient, scalars, which rows are new)``.

    The first of ``scalars`` is the step count. A slot's first value of None is left to ``step``.
    """
    store, dim = _store(entry), entry.parameter.shape[1]
    slots = tuple(Slot(name, first or 0.0) for name, first in firsts.items())
    marked = None in firsts.values()
    slots += (Slot(f"{kind}_started", wide=False),) * marked

    def fetch(ids: Any) -> list[Any]:
        records = store.fetch(ids, slots)
        rest = store.scalars.get(kind, scalars[1:])
        return [records, np.array([store.steps, *rest], np.float64)]

    def prepare(ids: Any, records: Any, after: Any) -> Commit:
        return store.prepare_write(ids, slots, records, {kind: after[1:].tolist()})

    settle([entry], ops)
    records, before = ops.effects.add(
        lambda: callback(fetch, [entry.ids], [tf.float32, tf.float64])
    )
    records.set_shape([None, dim + fused.width(slots, dim)])
    before.set_shape([len(scalars)])
    tensors = [records[:, i * dim : (i + 1) * dim] for i in range(1 + len(firsts))]
    tensors, after = step(tensors, entry.value, before, tf.equal(records[:, -1:], 0))
    tensors += [tf.ones_like(records[:, :1])] * marked
    return Update(entry, [entry.ids, tf.concat(tensors, 1), after], prepare)


def apply(updates: Sequence[Update], ops: TensorFlowBackend, write_back: str | None) -> None:
    """Make all the updates in one call, after preparing all, so that a failure changes none."""
    if not updates:
        return
    stores = [_store(update.entry) for update in updates]
    preparers = [update.prepare for update in updates]

    def run(present: Any, *arrays: Any) -> list[Any]:
        chosen = np.flatnonzero(present).tolist()
        commits = [preparers[i](*arrays[3 * i : 3 * i + 3]) for i in chosen]
        usual = [store.write_back for store in stores]
        try:
            for store in stores:
                store.write_back = write_back or store.write_back
            work = 4 * sum(grads.size for grads in arrays[1::3])
            lookup.update_all(commits, [stores[i] for i in chosen], work, POOL)
        finally:
            for store, mode in zip(stores, usual, strict=True):
                store.write_back = mode
        return []

    present = ops.stack([update.entry.present for update in updates])
    inputs = [present, *(tensor for update in updates for tensor in update.inputs)]
    ops.effects.add(lambda: callback(run, inputs, []))
