"""Summing a batch's gradient by id.

A large field is split by a hash of the id into *classes*, which threads merge on their own. The
classes depend only on the field's size, and each id's sum keeps the batch's order. So the result
is the same on any number of threads, and wherever the rows happen to lie.
"""

from __future__ import annotations

import functools
import math
import secrets
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel, native, view
from gradpipe.kernels.runtime.machine import (
    address,
    call,
    float32s,
    float64s,
    int32s,
    prefetch,
    prefetch_once,
)
from gradpipe.kernels.runtime.parallel import piece_of, spread

from .lookup import first_id
from .norms import squares
from .rows import prefetch_floats, rows_ahead
from .runtime import vector as v

SALT = secrets.randbits(63)
_MAX_CLASSES = 64
_CLASS_IDS = 4096  # So that a class's sums stay in a core's own cache.
_RUN_IDS = 8192  # One task sorts this many of a field's ids into their classes.
_LARGE_BYTES = 4 << 20  # A gradient this large would push the rows out of the cache.
WIDTH = 0  # `native` sets it.


class Source(NamedTuple):
    """A batch (see `lookup`) and the gradient of its output.

    Attributes:
        positions: Where the lookup found each id. It may be empty.
        columns: Each field's first column in the gradient, and then the gradient's width.
        grads: The address of float32 ``[bags, columns[-1]]``, or 0 if only the ids are wanted.
        skip_absent: Whether ids without a position are left out.
        row_starts: If it is not empty, each field is one bag, and the gradient has a row for each
            id. This says at which float each field's rows begin.
    """

    ids: ndarray
    offsets: ndarray
    factors: ndarray
    positions: ndarray
    bags: int
    columns: ndarray
    grads: int
    skip_absent: bool
    row_starts: ndarray = np.empty(0, np.int64)


class Result(NamedTuple):
    """The arrays that `merge` fills, one field after another.

    Attributes:
        ids: The distinct ids.
        positions: Their positions. Without a gradient, where each of the batch's ids is in ``ids``.
        values: Their summed gradients.
        starts: Where each field begins, and the last ends: in ``ids``, and then in ``values``.
        norms: Each field's L2 norm. It may be empty.
    """

    ids: ndarray
    positions: ndarray
    values: ndarray
    starts: ndarray
    norms: ndarray


class _Run(NamedTuple):
    """The bags that one task sorts into classes, and what it must know of their field."""

    start: int
    stop: int
    first_bag_of_field: int
    classes: int


class _Merge(NamedTuple):
    """The work of one `merge`. Each class has a stretch of ``keys`` to ``lookups``."""

    summers: ndarray
    columns: ndarray
    chosen: ndarray
    ids: ndarray
    offsets: ndarray
    factors: ndarray
    positions: ndarray
    bags: int
    grads: int
    salt: int
    skip_absent: bool
    row_starts: ndarray
    first_runs: ndarray  # For each chosen field.
    first_classes: ndarray
    run_counts: ndarray  # For each run and class: its ids, and then where they go.
    class_starts: ndarray
    class_firsts: ndarray  # Its count of distinct ids, and then its first in the result.
    class_squares: ndarray
    keys: ndarray
    places: ndarray  # In the batch.
    sources: ndarray  # Rows of the gradient.
    targets: ndarray  # Among the class's distinct ids.
    distinct: ndarray  # Where in the stretch each of those first occurs.
    lookups: ndarray  # Hash tables.
    value_starts: ndarray  # For each chosen field.
    out_ids: ndarray
    out_positions: ndarray
    out_values: ndarray


def scratch_size(ids: int, fields: int) -> int:
    """Return how many int64 `merge` needs as scratch space."""
    runs = ids // _RUN_IDS + fields
    classes = ids // _CLASS_IDS + fields
    return 2 * (fields + 1) + 3 * (classes + 1) + _MAX_CLASSES * runs + 5 * ids


@inline
def _class_of(key: int, classes: int) -> np.uint64:
    hashed = (np.uint64(key) * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(32)
    return (hashed * np.uint64(classes)) >> np.uint64(32)


@inline
def _run_of(job: _Merge, number: int) -> _Run:
    choice, run = piece_of(job.first_runs, number)
    runs = job.first_runs[choice + 1] - job.first_runs[choice]
    base = job.chosen[choice] * job.bags
    classes = job.first_classes[choice + 1] - job.first_classes[choice]
    return _Run(base + job.bags * run // runs, base + job.bags * (run + 1) // runs, base, classes)


@view
def _counts_of(job: _Merge, run: int) -> ndarray:
    return job.run_counts[run * _MAX_CLASSES : (run + 1) * _MAX_CLASSES]


@spread
def _count_runs(job: _Merge, number: int) -> None:
    """Count how many of a run's ids fall into each class."""
    run = _run_of(job, number)
    classes = run.classes
    start = first_id(job.offsets, run.start)
    stop = first_id(job.offsets, run.stop)
    counts = _counts_of(job, number)
    counts[:classes] = 0
    if classes == 1 and not job.skip_absent:
        counts[0] = stop - start
        return
    for i in range(np.uint64(start), np.uint64(stop)):
        counts[_class_of(job.ids[i], classes)] += not job.skip_absent or job.positions[i] >= 0


@spread
def _sort_runs(job: _Merge, number: int) -> None:
    """Copy a run's ids into the stretches of their classes, with where each came from."""
    start, stop, base, classes = _run_of(job, number)
    cursors = _counts_of(job, number)
    offsets = job.offsets
    if classes == 1 and not job.skip_absent and not len(offsets):
        for i in range(np.uint64(stop - start)):
            at = np.uint64(cursors[0]) + i
            bag = start + np.int64(i)
            job.keys[at] = job.ids[np.uint64(bag)]
            job.places[at] = bag
            job.sources[at] = bag - base
        return
    has_rows = len(job.row_starts) > 0
    first_of_field = first_id(offsets, base)
    for bag in range(start, stop):
        for i in range(np.uint64(first_id(offsets, bag)), np.uint64(first_id(offsets, bag + 1))):
            if not job.skip_absent or job.positions[i] >= 0:
                id_class = _class_of(job.ids[i], classes)
                at = np.uint64(cursors[id_class])
                job.keys[at] = job.ids[i]
                job.places[at] = i
                job.sources[at] = np.int64(i) - first_of_field if has_rows else bag - base
                cursors[id_class] += 1
                # The processor cannot follow three streams for each class by itself.
                prefetch(address(job.keys) + 8 * np.int64(at) + 128)
                prefetch(address(job.places) + 4 * np.int64(at) + 64)
                prefetch(address(job.sources) + 4 * np.int64(at) + 64)


@spread
def _group_classes(job: _Merge, number: int) -> None:
    """Number a class's distinct ids in order of first appearance, by a small hash table."""
    start, stop = job.class_starts[number], job.class_starts[number + 1]
    size = 1
    while 2 * size <= 4 * (stop - start):
        size *= 2
    keys = job.keys[start:stop]
    targets = job.targets[start:stop]
    distinct = job.distinct[start:stop]
    lookup = job.lookups[4 * start : 4 * stop][:size]
    lookup[:] = -1
    for k in range(np.uint64(len(keys))):  # A pass of its own, which is vectorised.
        x = np.uint64(keys[k] ^ job.salt) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
        targets[k] = (x >> np.uint64(32)) & np.uint64(size - 1)
    # First occurrences. A new id finds its own, so it takes the same branch as a repeat.
    for k in range(np.uint64(len(keys))):
        key = keys[k]
        at = np.uint64(targets[k])
        while True:
            held = np.int64(lookup[at])
            first = held + ((held >> 63) & (np.int64(k) + 1))
            if keys[np.uint64(first)] == key:
                break
            at = (at + np.uint64(1)) & np.uint64(size - 1)
        lookup[at] = targets[k] = first
    count = np.uint64(0)
    for k in range(np.uint64(len(keys))):
        earlier = np.uint64(targets[k])
        distinct[count] = k
        targets[k] = count
        targets[k] = targets[earlier]
        count += np.uint64(earlier == k)
    job.class_firsts[number] = count


@spread
def _sum_classes(job: _Merge, number: int) -> None:
    """Write a class's distinct ids and their summed gradients to the result."""
    choice, _ = piece_of(job.first_classes, number)
    start, stop = job.class_starts[number], job.class_starts[number + 1]
    first = job.class_firsts[number]
    field = job.chosen[choice]
    count = job.class_firsts[number + 1] - first
    keys = job.keys[start:stop]
    places = job.places[start:stop]
    ids = job.out_ids[first : first + count]
    positions = job.out_positions[first : first + count]
    for u in range(np.uint64(count)):
        k = np.uint32(job.distinct[np.uint64(start) + u])
        ids[u] = keys[k]
        if len(job.positions):
            positions[u] = job.positions[np.uint32(places[k])]
    job.class_squares[number] = 0.0
    if not job.grads:  # Only the distinct ids are wanted, and where each of the batch's went.
        for at in range(start, stop):
            job.out_positions[job.places[at]] = first + job.targets[at]
        return
    dim = job.columns[field + 1] - job.columns[field]
    skipped = (first - job.class_firsts[job.first_classes[choice]]) * dim
    values = address(job.out_values) + 4 * (job.value_starts[choice] + skipped)
    has_rows = len(job.row_starts) > 0
    arguments = (
        dim,
        job.grads + 4 * (job.row_starts[field] if has_rows else job.columns[field]),
        4 * (dim if has_rows else job.columns[-1]),
        address(job.sources) + 4 * start,
        address(job.targets) + 4 * start,
        address(job.places) + 4 * start,
        address(job.factors) if len(job.factors) else 0,
        stop - start,
        values,
        not len(job.offsets) and 4 * job.columns[-1] * job.bags >= _LARGE_BYTES,
    )
    call(job.summers[field], arguments)
    job.class_squares[number] = squares(values, count * dim)


@inline
def _cut(offsets: ndarray, bags: int, field: int, ordered: bool) -> tuple[int, int]:
    """Return the numbers of runs and of classes that a field is cut into."""
    count = first_id(offsets, (field + 1) * bags) - first_id(offsets, field * bags)
    classes = 1 if ordered else max(min(count // _CLASS_IDS, _MAX_CLASSES), 1)
    return max(min(count // _RUN_IDS, bags), 1), classes


@inline
def _place_runs(job: _Merge) -> None:
    """Turn each run's count of a class into the place of the first of those ids."""
    at = 0
    for choice in range(len(job.chosen)):
        for number in range(job.first_classes[choice], job.first_classes[choice + 1]):
            job.class_starts[number] = at
            id_class = number - job.first_classes[choice]
            for run in range(job.first_runs[choice], job.first_runs[choice + 1]):
                counts = _counts_of(job, run)
                count = counts[id_class]
                counts[id_class] = at
                at += count
    job.class_starts[-1] = at


@inline
def _place_classes(job: _Merge, starts: ndarray) -> None:
    """Turn each class's count of distinct ids into the place of its first in the result."""
    at = starts[0] = job.value_starts[0] = 0
    for choice, field in enumerate(job.chosen):
        for number in range(job.first_classes[choice], job.first_classes[choice + 1]):
            count = job.class_firsts[number]
            job.class_firsts[number] = at
            at += count
        starts[choice + 1] = job.class_firsts[-1] = at
        floats = (at - starts[choice]) * (job.columns[field + 1] - job.columns[field])
        job.value_starts[choice + 1] = job.value_starts[choice] + floats


@kernel
def merge(
    team: ndarray,
    summers: ndarray,
    source: Source,
    chosen: ndarray,
    ordered: bool,
    salt: int,
    scratch: ndarray,
    result: Result,
) -> None:
    """Find the distinct ids of the ``chosen`` fields, and sum the gradient of each id.

    ``summers`` has each field's `summer`. ``ordered`` ids come in order of first appearance.
    """
    fields = len(chosen)
    count = len(source.ids)
    first_runs = scratch[: fields + 1]
    first_classes = scratch[fields + 1 : 2 * fields + 2]
    first_runs[0] = first_classes[0] = 0
    for choice in range(fields):
        runs, classes = _cut(source.offsets, source.bags, chosen[choice], ordered)
        first_runs[choice + 1] = first_runs[choice] + runs
        first_classes[choice + 1] = first_classes[choice] + classes
    runs = first_runs[-1]
    classes = first_classes[-1]
    by_class = scratch[2 * fields + 2 :]
    by_run = by_class[3 * classes + 2 :]
    by_id = by_run[runs * _MAX_CLASSES :]
    words = int32s(address(by_id) + 8 * count, 2 * len(by_id) - 2 * count)
    job = _Merge(
        summers=summers,
        columns=source.columns,
        chosen=chosen,
        ids=source.ids,
        offsets=source.offsets,
        factors=source.factors,
        positions=source.positions,
        bags=source.bags,
        grads=source.grads,
        salt=salt,
        skip_absent=source.skip_absent,
        row_starts=source.row_starts,
        first_runs=first_runs,
        first_classes=first_classes,
        run_counts=by_run[: runs * _MAX_CLASSES],
        class_starts=by_class[: classes + 1],
        class_firsts=by_class[classes + 1 : 2 * classes + 2],
        class_squares=float64s(address(by_class) + 8 * (2 * classes + 2), classes),
        keys=by_id[:count],
        places=words[:count],
        sources=words[count : 2 * count],
        targets=words[2 * count : 3 * count],
        distinct=words[3 * count : 4 * count],
        lookups=words[4 * count : 8 * count],
        value_starts=result.starts[1],
        out_ids=result.ids,
        out_positions=result.positions,
        out_values=result.values,
    )
    _count_runs(team, job, runs, count * (classes > fields))
    _place_runs(job)
    _sort_runs(team, job, runs, 4 * count)
    _group_classes(team, job, classes, 12 * count)
    _place_classes(job, result.starts[0])
    _sum_classes(team, job, classes, count * source.columns[-1] // len(summers))
    for choice in range(len(result.norms)):
        total = 0.0
        for number in range(first_classes[choice], first_classes[choice + 1]):
            total += job.class_squares[number]
        result.norms[choice] = math.sqrt(total)


def _sum_rows(
    given_dim: int,
    grads: int,
    stride: int,
    sources_at: int,
    targets_at: int,
    places_at: int,
    factors_at: int,
    count: int,
    sums: int,
    large: int,
) -> int:
    """Add ``count`` rows of a gradient, each times its factor, to the sums of their ids.

    Targets first occur in rising order, so a new sum is recognised without a branch.
    """
    dim = WIDTH or given_dim
    end = np.uint64(count)
    sources = int32s(sources_at, count)
    targets = int32s(targets_at, count)
    places = int32s(places_at, count)
    factors = float32s(factors_at, 2**31)
    ahead = np.uint64(rows_ahead(dim, 64))
    started = 0
    for k in range(min(ahead, end)):
        prefetch_floats(grads + stride * sources[k], dim)
    for k in range(end):
        if k + ahead < end:
            coming = grads + stride * sources[k + ahead]
            for j in range(0, dim + (v.LANES if coming & 63 or dim % v.LANES else 0), v.LANES):
                if large:
                    prefetch_once(coming + 4 * min(j, dim - 1))
                else:
                    prefetch(coming + 4 * min(j, dim - 1))
            prefetch_floats(sums + 4 * dim * targets[k + ahead], dim)
        source = grads + stride * sources[k]
        target = sums + 4 * dim * targets[k]
        factor = factors[np.uint32(places[k])] if factors_at else np.float32(1.0)
        new = targets[k] == started
        started += new
        for j in range(0, dim, v.LANES):
            value = v.load(source + 4 * j, dim - j) * factor
            before = v.keep(v.load(target + 4 * j, dim - j), not new)
            v.store(target + 4 * j, dim - j, before + value)
    return 0


@functools.cache
def summer(width: int) -> int:
    """Compile the function that sums gradients of one width, and return its address."""
    return native(_sum_rows, WIDTH=width)
