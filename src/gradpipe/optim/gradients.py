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
_FEWEST_WORTH_MERGING = 2**16
_MERGE_WORK = 16  # Grouping one id costs as much as moving this many floats.


@dataclass(eq=False, slots=True)
class RowGradients:
    """The gradients of some fields: each field's distinct ids, and a summed row for each id.

    The fields follow one another in ``ids``, ``values`` and ``positions``.

    Attributes:
        dims: Each field's width.
        values: The rows, as one float32 vector.
        starts: ``[2, fields + 1]``: where each field begins in ``ids``, and in ``values``.
        norms: Each field's L2 norm; NaN where it has not been taken.
        positions: Where in its table the lookup found each id, or -1.
        epochs: Each table's epoch at the lookup. While that stands, ``positions`` are still right,
            and the update need not search again.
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
        """Wrap arrays that hold ``counts`` distinct ids of each field, and their rows.

        ``found`` has the lookup's positions and epochs, if there was one. Kernels trust the result,
        so its shapes are checked here.
        """
        starts = widths_of(dims).starts(counts)
        id_count, float_count = starts[:, -1].tolist()
        if ids.shape != (id_count,) or math.prod(values.shape) != float_count:
            raise ValueError(
                f"A table's gradient has ids of shape {ids.shape} and values of shape "
                f"{values.shape}, but its rows have width {dims[0]}. Keep a gradient's shape."
            )
        if found is not None and found[0].shape == ids.shape:
            positions = np.array(found[0], np.int32)
            epochs = np.array(found[1], np.int64)
        else:
            positions = np.empty(len(ids), np.int32)
            epochs = np.full(len(dims), STALE)
        if isinstance(values, ndarray):
            values = np.ascontiguousarray(values, np.float32)
        ids = np.array(ids, np.int64)
        norms = np.full(len(dims), np.nan)
        return cls(dims, ids, values.reshape(-1), starts, norms, positions, epochs)

    @classmethod
    def concatenated(
        cls, parts: Sequence[RowGradients], join: Callable[[list[Floats]], Floats]
    ) -> RowGradients:
        """Put the fields of all parts one after another. ``join`` concatenates their values."""
        dims = tuple(dim for part in parts for dim in part.dims)
        counts = np.concatenate([np.diff(part.starts[0]) for part in parts])
        ids = np.concatenate([part.ids for part in parts])
        values = join([part.values for part in parts])
        positions = np.concatenate([part.positions for part in parts])
        epochs = np.concatenate([part.epochs for part in parts])
        return cls.joined(dims, counts, ids, values, (positions, epochs))

    @property
    def on_device(self) -> bool:
        return type(self.values) is not ndarray

    def unmeasured(self) -> Sequence[Floats]:
        """Return each field's values, if they are on a device and some norm is still missing."""
        if not self.on_device or not np.isnan(self.norms).any():
            return ()
        return self.values.split(np.diff(self.starts[1]).tolist())

    def measure(self, threads: Threads) -> None:
        """Take the norms that are missing, if the values are on the host."""
        if not self.on_device and math.isnan(self.norms.sum()):
            addresses = address_of(self.values) + 4 * self.starts[1, :-1]
            self.norms[:] = norms(np.stack([addresses, np.diff(self.starts[1])], axis=1), threads)

    def with_values(self, values: Floats) -> RowGradients:
        """Give gradients of the same ids, whose norms are yet to be taken."""
        unknown = np.full(len(self.dims), np.nan)
        found = self.positions, self.epochs
        return RowGradients(self.dims, self.ids, values, self.starts, unknown, *found)

    @property
    def rows(self) -> Floats:
        """The values as a matrix. All fields must have the same width."""
        return self.values.reshape(len(self.ids), self.dims[0])

    def span(self, number: int) -> slice:
        """Return where a field's ids are among ``ids``."""
        return slice(*self.starts[0, number : number + 2])

    def field(self, number: int) -> RowGradients:
        return self.fields(number, number + 1)

    def fields(self, start: int, stop: int) -> RowGradients:
        """Return the gradients of a run of fields, which share their memory with these."""
        if stop - start == len(self.dims):
            return self
        id_start, value_start = self.starts[:, start].tolist()
        id_stop, value_stop = self.starts[:, stop].tolist()
        return RowGradients(
            dims=self.dims[start:stop],
            ids=self.ids[id_start:id_stop],
            values=self.values[value_start:value_stop],
            starts=self.starts[:, start : stop + 1] - self.starts[:, start : start + 1],
            norms=self.norms[start:stop],
            positions=self.positions[id_start:id_stop],
            epochs=self.epochs[start:stop],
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
    count = len(batch.ids)
    positions, epochs = found or (NO_POSITIONS, np.full(batch.fields, STALE))
    grads = np.ascontiguousarray(grads, np.float32)
    if grads.size != batch.bags * widths.total or (found and len(positions) != count):
        raise ValueError(f"A lookup's gradient has shape {grads.shape}, which is not its output's.")
    if chosen is None:
        chosen = widths.fields
        epochs = epochs.copy()
    else:
        epochs = epochs[chosen]
    source = merge_kernels.Source(
        ids=batch.ids,
        offsets=batch.offsets,
        factors=batch.factors,
        positions=positions,
        bags=batch.bags,
        columns=widths.columns,
        grads=address_of(grads.reshape(-1)),
        skip_absent=not batch.training,
    )
    return merge_source(source, widths, chosen, epochs, threads, ordered)


def merge_source(
    source: merge_kernels.Source,
    widths: Widths,
    chosen: ndarray,
    epochs: ndarray,
    threads: Threads,
    ordered: bool,
) -> RowGradients:
    """Run the kernel on the ``chosen`` fields, whose tables were at these ``epochs``."""
    count = len(source.ids)
    dims = widths.dims if chosen is widths.fields else tuple(widths.dim_array[chosen].tolist())
    result = merge_kernels.Result(
        ids=memory.empty((count,), np.int64),
        positions=memory.empty((count,), np.int32),
        values=memory.empty((count * widths.widest,)),
        starts=np.empty((2, len(dims) + 1), np.int64),
        norms=np.empty(len(dims)),
    )
    scratch = memory.empty((merge_kernels.scratch_size(count, len(dims)),), np.int64)
    team = threads.team(count * (widths.widest + _MERGE_WORK))
    summers = widths.summers(len(result.values))
    merge_kernels.merge(team, summers, source, chosen, ordered, merge_kernels.SALT, scratch, result)
    id_count = result.starts.item(0, -1)
    float_count = result.starts.item(1, -1)
    return RowGradients(
        dims=dims,
        ids=result.ids[:id_count],
        values=result.values[:float_count],
        starts=result.starts,
        norms=result.norms,
        positions=result.positions[:id_count],
        epochs=epochs,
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
    """Tell whether enough unmerged rows have piled up beside the merged ones to merge them now.

    Waiting for twice as many keeps the total cost of merging linear in the number of rows.
    """
    return (unmerged > 2 * merged) & (unmerged > _FEWEST_WORTH_MERGING)


def norms(vectors: Sequence[tuple[int, int]] | ndarray, threads: Threads) -> ndarray:
    """Return the L2 norms of float32 vectors, each of which is given by its address and length.

    The caller keeps the vectors alive. A norm is finite exactly if every element is.
    """
    addresses_and_lengths = np.array(vectors, np.int64).reshape(-1, 2)
    lengths = addresses_and_lengths[:, 1]
    task_counts = (lengths + norm_kernels.TASK_FLOATS - 1) // norm_kernels.TASK_FLOATS
    first_tasks = np.zeros(len(vectors) + 1, np.int64)
    np.cumsum(task_counts, out=first_tasks[1:])
    task_sums = np.empty(first_tasks[-1])
    result = np.empty(len(vectors))
    team = threads.team(int(lengths.sum()) // 4)
    norm_kernels.norms(team, addresses_and_lengths, first_tasks, task_sums, result)
    return result
