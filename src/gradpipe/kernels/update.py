"""The two phases of an update of several tables: checking it, and making it.

The gradients are as `merge` leaves them: ``starts[0]`` says where each table's ``ids`` and
``positions`` begin, and ``starts[1]`` its floats from the address ``grads``.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, atomic_add, call, int64s
from gradpipe.kernels.runtime.parallel import piece_of, spread

from .eviction import MAX_CREDIT, enforce_limits, enqueue_new, scores_of
from .head import LOGGED, Head, head_address, head_at, head_in
from .index import AHEAD, find, insert, prefetch_bucket, probe
from .lookup import PROBE_WORK
from .rows import CHANGED, USED, marks_of, record_of, write_first_row, write_fresh_state

ADMIT = 1
STEP = 2
FINISH = 4
FIRST_VALUES = 8  # Without it, the caller writes new rows between ADMIT and STEP.
WHOLE = ADMIT | STEP | FINISH | FIRST_VALUES
ABSENT, READY, FIRST_TASK = range(3)  # The rows of `notes`, which has a column for each table.
SCRATCH = 5  # The int64 that `commit` needs for each id, if any is absent.
TASK_IDS = 512


class _Probe(NamedTuple):
    cells: ndarray
    epochs: ndarray
    starts: ndarray
    ids: ndarray
    positions: ndarray
    firsts: ndarray


@inline
def _span(starts: ndarray, firsts: ndarray, number: int) -> tuple[int, int, int]:
    """Return a task's field, and where its ids start and stop."""
    field, piece = piece_of(firsts, number)
    count = starts[0, field + 1] - starts[0, field]
    pieces = firsts[field + 1] - firsts[field]
    first = starts[0, field]
    return field, first + count * piece // pieces, first + count * (piece + 1) // pieces


@spread
def _probe_again(job: _Probe, number: int) -> None:
    field, start, stop = _span(job.starts, job.firsts, number)
    head = head_in(job.cells[field])
    if job.epochs[field] != head.epoch:
        probe(head, job.ids[start:stop], job.positions[start:stop])


@inline
def _is_ready(head: Head, state_token: int, extra: int) -> bool:
    has_room = head.count + extra <= head.row_limit and extra <= head.budget
    can_count = not head.tally_salt or extra <= head.tally_room
    return has_room and can_count and head.state_token == state_token


@kernel
def prepare(
    team: ndarray,
    cells: ndarray,
    epochs: ndarray,
    starts: ndarray,
    ids: ndarray,
    positions: ndarray,
    state_tokens: ndarray,
    notes: ndarray,
) -> tuple[int, bool]:
    """Bring ``positions`` and ``epochs`` up to date, and fill ``notes``. No table changes.

    A table is ready if it has room for its absent ids, and the states that its token stands for.
    There is one token for all tables, or one for each. Returns the number of absent ids, and
    whether all tables are ready.
    """
    firsts = notes[FIRST_TASK]
    stale = 0
    firsts[0] = 0
    for field in range(len(cells)):
        count = starts[0, field + 1] - starts[0, field]
        firsts[field + 1] = firsts[field] + max(count // TASK_IDS, 1)
        stale += count * (epochs[field] != head_in(cells[field]).epoch)
    if stale:
        job = _Probe(cells, epochs, starts, ids, positions, firsts)
        _probe_again(team, job, firsts[-1], stale * PROBE_WORK)
    total = 0
    all_ready = True
    for field in range(len(cells)):
        head = head_in(cells[field])
        absent = 0
        for i in range(np.uint64(starts[0, field]), np.uint64(starts[0, field + 1])):
            absent += positions[i] < 0
        ready = _is_ready(head, state_tokens[field % len(state_tokens)], absent)
        epochs[field] = head.epoch
        notes[ABSENT, field] = absent
        notes[READY, field] = ready
        total = total + absent
        all_ready = all_ready and ready
    return total, all_ready


class _Update(NamedTuple):
    cells: ndarray
    starts: ndarray
    ids: ndarray
    positions: ndarray
    grads: int
    steppers: ndarray
    settings: ndarray
    scales: ndarray
    notes: ndarray
    scratch: ndarray  # It begins with a flag for each id: whether its row is new.
    first_values: bool


@spread
def _admit(job: _Update, field: int) -> None:
    table = head_address(job.cells[field])
    start = job.starts[0, field]
    stop = job.starts[0, field + 1]
    head = head_at(table)
    if not job.notes[ABSENT, field]:
        start = stop = 0
    ids = job.ids[start:stop]
    positions = job.positions[start:stop]
    new = job.scratch[start:stop]
    work_space = job.scratch[len(job.ids) + (SCRATCH - 1) * start :]
    count = added = 0
    for i in range(len(ids)):
        work_space[count] = i
        new[i] = 0
        count += positions[i] < 0
    places = work_space[:count]
    keys = work_space[count:]
    if head.min_count > 1:
        places = places[
            : call(head.keep_admitted, (table, address(ids), len(ids), address(places), count))
        ]
    for k, i in enumerate(places):
        prefetch_bucket(head, ids[places[min(k + AHEAD, len(places) - 1)]])
        if find(head, ids[i]) < 0:  # Loaded state could repeat an id.
            positions[i] = insert(head, ids[i])
            new[i] = 1
            keys[added] = ids[i]
            added += 1
    head.admissions += added
    enqueue_new(table, keys[:added], head.clock + 1, keys[added:])


@inline
def _mark(table: int, ids: ndarray, positions: ndarray) -> None:
    head = head_at(table)
    used = np.uint32(head.clock + 1)
    changed = np.uint32(head.revision + 1)
    logged_for = head.revision - head.logged_after if head.log else 2**32
    for i in range(len(positions)):
        if positions[i] >= 0:
            marks = marks_of(head, positions[i])
            if (head.revision - np.int64(marks[CHANGED])) & 0xFFFFFFFF >= logged_for:
                at = atomic_add(table + LOGGED, 1)
                if at < head.log_size:
                    int64s(head.log, head.log_size)[at] = ids[i]
            marks[USED] = used
            marks[CHANGED] = changed


@spread
def _step(job: _Update, number: int) -> None:
    field, start, stop = _span(job.starts, job.notes[FIRST_TASK], number)
    table = head_address(job.cells[field])
    positions = job.positions[start:stop]
    head = head_at(table)
    for i in range(start, stop if job.notes[ABSENT, field] else start):
        if job.scratch[i]:
            if job.first_values:
                write_first_row(head, job.ids[i], record_of(head, job.positions[i]))
            if not head.unreachable:
                write_fresh_state(head, job.positions[i])
            if head.log:  # The mark is that of the row that was here before.
                marks_of(head, job.positions[i])[CHANGED] = np.uint32(head.logged_after)
            if head.scores:
                scores_of(head)[job.positions[i]] = head.floor
    if head.scores:
        scores = scores_of(head)
        cap = head.floor + (MAX_CREDIT if head.max_rows else 2**62)
        for position in positions:
            if position >= 0:
                scores[position] += scores[position] < cap
    if len(job.steppers):
        floats = job.starts[1, field] + (start - job.starts[0, field]) * head.dim
        settings = address(job.settings[field % len(job.settings)])
        scale = address(job.scales) + 8 * (field % len(job.scales))
        rows = table, address(job.ids) + 8 * start, address(positions), stop - start
        if head.history:
            new = address(job.scratch) + 8 * start if job.notes[ABSENT, field] else 0
            call(head.catch_up, (*rows, new, settings))
        call(job.steppers[field], (*rows, job.grads + 4 * floats, settings, scale))
    if head.marks:  # Last, since the rule has fetched them along with the rows.
        _mark(table, job.ids[start:stop], positions)


@spread
def _finish(job: _Update, field: int) -> None:
    head = head_in(job.cells[field])
    head.clock += 1
    head.steps += 1
    head.revision += 1
    if head.history:
        settings = address(job.settings[field % len(job.settings)])
        call(head.pass_time, (head_address(job.cells[field]), settings))
    enforce_limits(head_address(job.cells[field]), head.ttl, head.max_rows or head.count)


@kernel
def commit(
    team: ndarray,
    cells: ndarray,
    epochs: ndarray,
    starts: ndarray,
    ids: ndarray,
    positions: ndarray,
    state_tokens: ndarray,
    grads: int,
    steppers: ndarray,
    settings: ndarray,
    scales: ndarray,
    notes: ndarray,
    scratch: ndarray,
    stages: int,
) -> bool:
    """Make a prepared update, or some of its stages. Returns False if it must be prepared again.

    ``steppers`` has each table's rule, or is empty if the caller writes the records itself.
    ``settings`` and ``scales`` have one row for all tables, or one for each.
    """
    job = _Update(
        cells=cells,
        starts=starts,
        ids=ids,
        positions=positions,
        grads=grads,
        steppers=steppers,
        settings=settings,
        scales=scales,
        notes=notes,
        scratch=scratch,
        first_values=stages & FIRST_VALUES != 0,
    )
    absent = evicting = work = 0
    for field in range(len(cells)):
        head = head_in(cells[field])
        count = starts[0, field + 1] - starts[0, field]
        ready = _is_ready(head, state_tokens[field % len(state_tokens)], notes[ABSENT, field])
        if stages & ADMIT and not (ready and epochs[field] == head.epoch):
            return False
        absent += notes[ABSENT, field]
        evicting += count if head.ttl else notes[ABSENT, field] * (head.max_rows > 0)
        work += count * (head.stride // 4 + PROBE_WORK)
    if stages & ADMIT:
        _admit(team, job, len(cells), 2 * PROBE_WORK * absent)
    if stages & STEP:
        _step(team, job, notes[FIRST_TASK, len(cells)], work)
    if stages & FINISH:
        _finish(team, job, len(cells), 2 * PROBE_WORK * evicting)
    return True
