"""Spreading a kernel's tasks over threads, without the GIL.

A *team* is an int64 vector, which `new_team` makes and `threads.py` hands out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import make_array
from numpy import ndarray

from .jit import CHECKED, inline, native
from .machine import I32, I64, Builder, Value, atomic_add, call, int64s, stack_words

MAX_THREADS = 256
_RUN, _DRAIN, _LAUNCH, _THREADS, _WORTHWHILE, _CREW = range(6)  # A team.
_TASK, _JOB, _COUNT, _SHARES, _ARRIVALS = range(5)  # What a call's threads share.
_LINE = 8  # After that, each share's counter has a cache line to itself.
_stack_space = stack_words(_LINE * (MAX_THREADS + 1))


def _drain(address: int) -> int:
    """Begin with one share of neighbouring tasks, and then help with the others."""
    shared = int64s(address, _LINE)
    first = atomic_add(address + 8 * _ARRIVALS, 1)
    count = shared[_COUNT]
    shares = shared[_SHARES]
    for turn in range(shares):
        share = (first + turn) % shares
        while True:
            number = count * share // shares + atomic_add(address + 8 * _LINE * (share + 1), 1)
            if number >= count * (share + 1) // shares:
                break
            call(shared[_TASK], (shared[_JOB], number))
    return 0


def _run(address: int, task: int, job: int, count: int, work: int) -> int:
    team = int64s(address, _CREW + 1)
    at = _stack_space()
    threads = max(min(team[_THREADS], count, 1 + work // team[_WORTHWHILE]), 1)
    shared = int64s(at, _LINE * (threads + 1))
    for i in range(len(shared)):
        shared[i] = 0
    shared[_TASK] = task
    shared[_JOB] = job
    shared[_COUNT] = count
    shared[_SHARES] = threads
    if threads == 1:
        return call(team[_DRAIN], (at,))
    size = threads if team[_CREW] else team[_THREADS]  # OpenMP would end the threads left out.
    return call(team[_LAUNCH], (team[_DRAIN], at, size, team[_CREW]))


@functools.cache
def _runners() -> tuple[int, int]:
    return native(_run), native(_drain)


def new_team(threads: int = 1, launch: int = 0, worthwhile: int = 1, crew: int = 0) -> ndarray:
    """Describe some threads to the kernels.

    ``launch`` is the address of a function like ``GOMP_parallel``, whose last argument is ``crew``.
    ``worthwhile`` is the floats that tasks must move for each further thread.
    """
    return np.array([*_runners(), launch, threads, worthwhile, crew], np.int64)


def spread(task: Callable[..., None]) -> Callable[..., None]:
    """Make ``run(team, job, count, work)``, which calls ``task(job, n)`` for n below ``count``.

    ``work`` is about how many floats the tasks move.
    """
    compiled: Any = inline(task)

    def in_turn(team: ndarray, job: object, count: int, work: int) -> None:
        for number in range(count):
            compiled(job, number)

    def run(typing: object, team: object, job: object, count: object, work: object) -> object:
        compiled.compile((job, types.int64))

        def emit(context: Any, builder: Builder, _: object, values: list[Value]) -> None:
            entry = _entry_point(context, builder, compiled.overloads[job, types.int64], values[1])
            vector = make_array(team)(context, builder, values[0]).data
            pointers = vector, entry, cgutils.alloca_once_value(builder, values[1])
            runner = ir.FunctionType(I32, [I64] * 5).as_pointer()
            builder.call(
                builder.inttoptr(builder.load(vector), runner),
                [*(builder.ptrtoint(pointer, I64) for pointer in pointers), *values[2:]],
            )

        return types.void(team, job, types.int64, types.int64), emit

    return inline(in_turn) if CHECKED else intrinsic(run)  # No exception could leave a thread.


def _entry_point(context: Any, builder: Builder, task: Any, job: Value) -> Value:
    """Emit a C function of the job's address and a number, which calls a compiled task."""
    name = builder.module.get_unique_name(f"{builder.function.name}.task")
    entry = ir.Function(builder.module, ir.FunctionType(I32, [I64, I64]), name)
    entry.linkage = "internal"
    inner = ir.IRBuilder(entry.append_basic_block())
    given = inner.load(inner.inttoptr(entry.args[0], job.type.as_pointer()))
    context.add_linking_libs([task.library])
    context.call_internal_no_propagate(inner, task.fndesc, task.signature, [given, entry.args[1]])
    inner.ret(I32(0))
    return entry


@inline
def piece_of(firsts: ndarray, number: int) -> tuple[np.int64, np.int64]:
    """Return the field that a task belongs to, and the task's number within that field.

    ``firsts`` has each field's first task.
    """
    low = np.int64(0)
    high = np.int64(len(firsts) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        if firsts[middle] <= number:
            low = middle
        else:
            high = middle
    return low, number - firsts[low]
