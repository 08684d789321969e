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


class _Merge(NamedTuple):
    """Each class has a stretch of the arrays from ``keys`` to ``lookups``."""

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
    """The int64 that `merge` needs."""
    runs, classes = ids // _RUN_IDS + fields, ids // _CLASS_IDS + fields
    return 2 * (fields + 1) + 3 * (classes + 1) + _MAX_CLASSES * runs + 5 * ids


@inline
def _class_of(key: int, classes: int) -> np.uint64:
    hashed = (np.uint64(key) * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(32)
    return (hashed * np.uint64(classes)) >> np.uint64(32)


@inline
def _run_of(job: _Merge, number: int) -> tuple[int, int, int, int]:
    """A run's first bag, its last, the first of its field, and its field's number of classes."""
    choice, run = piece_of(job.first_runs, number)
    runs, base = job.first_runs[choice + 1] - job.first_runs[choice], job.chosen[choice] * job.bags
    classes = job.first_classes[choice + 1] - job.first_classes[choice]
    return base + job.bags * run // runs, base + job.bags * (run + 1) // runs, base, classes


@view
def _counts_of(job: _Merge, run: int) -> ndarray:
    return job.run_counts[run * _MAX_CLASSES : (run + 1) * _MAX_CLASSES]


@spread
def _count_runs(job: _Merge, number: int) -> None:
    start, stop, _, classes = _run_of(job, number)
    start, stop = first_id(job.offsets, start), first_id(job.offsets, stop)
    counts = _counts_of(job, number)
    counts[:classes] = 0
    if classes == 1 and not job.skip_absent:
        counts[0] = stop - start
        return
    for i in range(np.uint64(start), np.uint64(stop)):
        counts[_class_of(job.ids[i], classes)] += not job.skip_absent or job.positions[i] >= 0


@spread
def _sort_runs(job: _Merge, number: int) -> None:
    start, stop, base, classes = _run_of(job, number)
    cursors, offsets = _counts_of(job, number), job.offsets
    if classes == 1 and not job.skip_absent and not len(offsets):
        for i in range(np.uint64(stop - start)):
            at, bag = np.uint64(cursors[0]) + i, start + np.int64(i)
            job.keys[at], job.places[at], job.sources[at] = job.ids[np.uint64(bag)], bag, bag - base
        return
    for bag in range(start, stop):
        for i in range(np.uint64(first_id(offsets, bag)), np.uint64(first_id(offsets, bag + 1))):
            if not job.skip_absent or job.positions[i] >= 0:
                own = _class_of(job.ids[i], classes)
                at = np.uint64(cursors[own])
                job.keys[at], job.places[at], job.sources[at] = job.ids[i], i, bag - base
                cursors[own] += 1
                # The processor cannot follow three streams for each class by itself.
                prefetch(address(job.keys) + 8 * np.int64(at) + 128)
                prefetch(address(job.places) + 4 * np.int64(at) + 64)
                prefetch(address(job.sources) + 4 * np.int64(at) + 64)


@spread
def _group_classes(job: _Merge, number: int) -> None:
    start, stop = job.class_starts[number], job.class_starts[number + 1]
    size = 1
    while 2 * size <= 4 * (stop - start):
        size *= 2
    keys, targets = job.keys[start:stop], job.targets[start:stop]
    distinct, lookup = job.distinct[start:stop], job.lookups[4 * start : 4 * stop][:size]
    lookup[:] = -1
    for k in range(np.uint64(len(keys))):  # A pass of its own, which is vectorised.
        x = np.uint64(keys[k] ^ job.salt) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
        targets[k] = (x >> np.uint64(32)) & np.uint64(size - 1)
    # First occurrences. A new id finds its own, so it takes the same branch as a repeat.
    for k in range(np.uint64(len(keys))):
        key, at = keys[k], np.uint64(targets[k])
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
        distinct[count], targets[k] = k, count
        targets[k] = targets[earlier]
        count += np.uint64(earlier == k)
    job.class_firsts[number] = count


@spread
def _sum_classes(job: _Merge, number: int) -> None:
    choice, _ = piece_of(job.first_classes, number)
    start, stop = job.class_starts[number], job.class_starts[number + 1]
    first, field = job.class_firsts[number], job.chosen[choice]
    count = job.class_firsts[number + 1] - first
    keys, places = job.keys[start:stop], job.places[start:stop]
    ids, positions = job.out_ids[first : first + count], job.out_positions[first : first + count]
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
    arguments = (
        dim,
        job.grads + 4 * job.columns[field],
        4 * job.columns[-1],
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
    """A field's numbers of runs and classes."""
    count = first_id(offsets, (field + 1) * bags) - first_id(offsets, field * bags)
    classes = 1 if ordered else max(min(count // _CLASS_IDS, _MAX_CLASSES), 1)
    return max(min(count // _RUN_IDS, bags), 1), classes


@inline
def _place_runs(job: _Merge) -> None:
    """Turn each run's count of a class into the place of the first of those ids."""
    at = 0
    for choice in range(len(job.chosen)):
        for number in range(job.first_classes[choice], job.first_classes[choice + 1]):
            job.class_starts[number], own = at, number - job.first_classes[choice]
            for run in range(job.first_runs[choice], job.first_runs[choice + 1]):
                counts = _counts_of(job, run)
                at, counts[own] = at + counts[own], at
    job.class_starts[-1] = at


@inline
def _place_classes(job: _Merge, starts: ndarray) -> None:
    """Turn each class's count of distinct ids into the place of its first in the result."""
    at = starts[0] = job.value_starts[0] = 0
    for choice, field in enumerate(job.chosen):
        for number in range(job.first_classes[choice], job.first_classes[choice + 1]):
            at, job.class_firsts[number] = at + job.class_firsts[number], at
        starts[choice + 1] = job.class_firsts[-1] = at
        floats = (at - starts[choice]) * (job.columns[field + 1] - job.columns[field])
        job.value_starts[choice + 1] = job.value_starts[choice] + floats


@kernel
def merge(
    team: ndarray,
    summers: ndarray,
    columns: ndarray,
    chosen: ndarray,
    ids: ndarray,
    offsets: ndarray,
    factors: ndarray,
    positions: ndarray,
    bags: int,
    grads: int,
    salt: int,
    skip_absent: bool,
    ordered: bool,
    scratch: ndarray,
    starts: ndarray,
    out_ids: ndarray,
    out_positions: ndarray,
    out_values: ndarray,
    norms: ndarray,
) -> None:
    """For the ``chosen`` fields of a batch (see `lookup`): distinct ids, their summed gradients.

    ``grads`` is the address of float32 ``[bags, columns[-1]]``. Field after field, ``out_ids`` gets
    the ids, ``out_positions`` their ``positions`` if those are given, and ``out_values`` the sums.
    ``starts[0]`` gets where each field begins in the ids and ``starts[1]`` in the values, and then
    their ends. ``ordered`` ids come in order of first appearance.

    With no ``grads``, ``out_positions`` gets where each of the batch's ids is in ``out_ids``.
    """
    fields, count = len(chosen), len(ids)
    first_runs, first_classes = scratch[: fields + 1], scratch[fields + 1 : 2 * fields + 2]
    first_runs[0] = first_classes[0] = 0
    for choice in range(fields):
        runs, classes = _cut(offsets, bags, chosen[choice], ordered)
        first_runs[choice + 1] = first_runs[choice] + runs
        first_classes[choice + 1] = first_classes[choice] + classes
    runs, classes = first_runs[-1], first_classes[-1]
    by_class = scratch[2 * fields + 2 :]
    by_run = by_class[3 * classes + 2 :]
    by_id = by_run[runs * _MAX_CLASSES :]
    words = int32s(address(by_id) + 8 * count, 2 * len(by_id) - 2 * count)
    job = _Merge(
        summers=summers,
        columns=columns,
        chosen=chosen,
        ids=ids,
        offsets=offsets,
        factors=factors,
        positions=positions,
        bags=bags,
        grads=grads,
        salt=salt,
        skip_absent=skip_absent,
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
        value_starts=starts[1],
        out_ids=out_ids,
        out_positions=out_positions,
        out_values=out_values,
    )
    _count_runs(team, job, runs, count * (classes > fields))
    _place_runs(job)
    _sort_runs(team, job, runs, 4 * count)
    _group_classes(team, job, classes, 12 * count)
    _place_classes(job, starts[0])
    _sum_classes(team, job, classes, count * columns[-1] // len(summers))
    for choice in range(len(norms)):
        total = 0.0
        for number in range(first_classes[choice], first_classes[choice + 1]):
            total += job.class_squares[number]
        norms[choice] = math.sqrt(total)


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
    """Targets first occur in rising order, so a new sum is known without a branch."""
    dim, end = WIDTH or given_dim, np.uint64(count)
    sources, targets = int32s(sources_at, count), int32s(targets_at, count)
    places, factors = int32s(places_at, count), float32s(factors_at, 2**31)
    ahead, started = np.uint64(rows_ahead(dim, 64)), 0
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
        source, target = grads + stride * sources[k], sums + 4 * dim * targets[k]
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
    """The function that sums gradients of a width."""
    return native(_sum_rows, WIDTH=width)
