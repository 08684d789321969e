"""Gradients of rows, with repeated ids summed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from gradpipe.ids.batch import MAX_IDS, NO_FACTORS, NO_OFFSETS, Batch
from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.kernels import merge as merge_kernels
from gradpipe.kernels import norms as norm_kernels
from gradpipe.kernels.head import STALE
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.machine import address_of
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import Widths, widths_of

Count = Any  # An int, or a tensor in a graph.
Floats = Any  # float32: an array, or for tables on a device, a tensor there.
_PILE = 2**16


@dataclass(eq=False, slots=True)
class RowGradients:
    """For each of some fields, one after another: distinct ids and their summed gradients.

    Attributes:
        values: A float32 vector.
        starts: ``[2, fields + 1]``: where each field begins in ``ids``, and in ``values``.
        norms: Each field's L2 norm; NaN where it has not been taken.
        positions: Where the lookup found each id. They hold while a table is at its field's
            ``epochs``, so that the update need not search again.
    """

    dims: tuple[int, ...]
    ids: ndarray
    values: Floats
    starts: ndarray
    norms: ndarray
    positions: ndarray
    epochs: ndarray

    @classmethod
    def joined(
        cls,
        dims: tuple[int, ...],
        counts: Sequence[int] | ndarray,
        ids: ndarray,
        values: Floats,
        found: tuple[ndarray, ndarray] | None = None,
    ) -> RowGradients:
        """From arrays that hold ``counts`` distinct ids of each field, and their positions and
        epochs if those were ``found``. Kernels trust the result, so it is checked here."""
        starts = np.zeros((2, len(dims) + 1), np.int64)
        starts[0, 1:], starts[1, 1:] = counts, np.multiply(counts, dims)
        starts.cumsum(axis=1, out=starts)
        if ids.shape != (starts[0, -1],) or math.prod(values.shape) != starts[1, -1]:
            raise ValueError(
                f"A table's gradient has ids of shape {ids.shape} and values of shape "
                f"{values.shape}, but its rows have width {dims[0]}. Keep a gradient's shape."
            )
        if found is None or found[0].shape != ids.shape:
            positions, epochs = np.empty(len(ids), np.int32), np.full(len(dims), STALE)
        else:
            positions, epochs = np.array(found[0], np.int32), np.array(found[1], np.int64)
        values = np.ascontiguousarray(values, np.float32) if isinstance(values, ndarray) else values
        norms = np.full(len(dims), np.nan)
        return cls(
            dims, np.array(ids, np.int64), values.reshape(-1), starts, norms, positions, epochs
        )

    @classmethod
    def concatenated(
        cls, parts: Sequence[RowGradients], join: Callable[[list[Floats]], Floats]
    ) -> RowGradients:
        """The fields of all parts, whose values ``join`` puts together."""
        ids, positions, epochs = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("ids", "positions", "epochs")
        )
        counts = np.concatenate([np.diff(part.starts[0]) for part in parts])
        dims, values = sum((part.dims for part in parts), ()), join([p.values for p in parts])
        return cls.joined(dims, counts, ids, values, (positions, epochs))

    @property
    def on_device(self) -> bool:
        return type(self.values) is not ndarray

    def unmeasured(self) -> Sequence[Floats]:
        """Each field's values, if they are on a device and their norms have not been taken."""
        if type(self.values) is ndarray or not np.isnan(self.norms).any():
            return ()
        return self.values.split(np.diff(self.starts[1]).tolist())

    @property
    def rows(self) -> Floats:
        """``values`` as a matrix, where all fields have one width."""
        return self.values.reshape(len(self.ids), self.dims[0])

    def field(self, number: int) -> RowGradients:
        """One field, as views."""
        if len(self.dims) == 1:
            return self
        starts, own = self.starts[:, number : number + 2], slice(number, number + 1)
        (first, last), (begin, end) = starts.tolist()
        return RowGradients(
            self.dims[own],
            self.ids[first:last],
            self.values[begin:end],
            np.array([[0, last - first], [0, end - begin]]),
            self.norms[own],
            self.positions[first:last],
            self.epochs[own],
        )


def merge_batch(
    batch: Batch,
    widths: Widths,
    grads: ndarray,
    threads: Threads,
    found: tuple[ndarray, ndarray] | None = None,
    chosen: ndarray | None = None,
    ordered: bool = False,
) -> RowGradients:
    """Sum the gradient of a batch's output by id, for all fields or the ``chosen`` ones.

    ``found`` has the lookup's positions and epochs. Outside training, ids that had no position get
    no gradient. ``ordered`` ids come in order of first appearance, which takes longer.
    """
    count, dims = len(batch.ids), widths.dims
    positions, epochs = found or (NO_POSITIONS, np.full(batch.fields, STALE))
    grads = np.ascontiguousarray(grads, np.float32)
    if grads.size != batch.bags * widths.total or (found and len(positions) != count):
        raise ValueError(f"A lookup's gradient has shape {grads.shape}, which is not its output's.")
    if chosen is None:
        chosen, epochs = widths.fields, epochs.copy()
    else:
        dims, epochs = tuple(np.array(dims)[chosen].tolist()), epochs[chosen]
    ids, kept = memory.empty((count,), np.int64), memory.empty((count,), np.int32)
    values = memory.empty((count * widths.widest,))
    scratch = memory.empty((merge_kernels.scratch_size(count, len(dims)),), np.int64)
    starts, norms = np.empty((2, len(dims) + 1), np.int64), np.empty(len(dims))
    merge_kernels.merge(
        threads.team(count * (widths.widest + 16)),
        widths.summers(len(values)),
        widths.columns,
        chosen,
        batch.ids,
        batch.offsets,
        batch.factors,
        positions,
        batch.bags,
        address_of(grads.reshape(-1)),
        merge_kernels.SALT,
        not batch.training,
        ordered,
        scratch,
        starts,
        ids,
        kept,
        values,
        norms,
    )
    distinct, floats = starts.item(0, -1), starts.item(1, -1)
    return RowGradients(
        dims, ids[:distinct], values[:floats], starts, norms, kept[:distinct], epochs
    )


def merge(ids: ndarray, values: ndarray, threads: Threads, ordered: bool = False) -> RowGradients:
    """Sum the rows of ``values`` (``[len(ids), width]``) that have the same id."""
    if values.ndim != 2 or ids.shape != values.shape[:1] or len(ids) > MAX_IDS:
        raise ValueError(
            f"A sparse gradient has ids of shape {ids.shape} and values of shape {values.shape}. "
            "It needs one row for each id, and fewer than 2**30."
        )
    ids = memory.plain(ids, np.int64)
    batch = Batch(ids, 1, len(ids), ids.shape, True, NO_OFFSETS, NO_FACTORS)
    return merge_batch(batch, widths_of(values.shape[1:]), values, threads, ordered=ordered)


def is_worth_merging(unmerged: Count, merged: Count) -> Count:
    """Whether to merge rows that have piled up. The total cost is then linear in their number."""
    return (unmerged > 2 * merged) & (unmerged > _PILE)


def norms(vectors: Sequence[tuple[int, int]], threads: Threads) -> ndarray:
    """The L2 norms of float32 vectors, given by address and length, which the caller keeps alive.

    A norm is finite exactly if every element is.
    """
    table, result = np.array(vectors, np.int64).reshape(-1, 2), np.empty(len(vectors))
    firsts = np.zeros(len(vectors) + 1, np.int64)
    np.cumsum(-(-table[:, 1] // norm_kernels.TASK_FLOATS), out=firsts[1:])
    team = threads.team(int(table[:, 1].sum()) // 4)
    norm_kernels.norms(team, table, firsts, np.empty(firsts[-1]), result)
    return result
