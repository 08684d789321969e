"""Finding out whether all ranks have come to the same call, without a collective.

A collective that some ranks never join would hang, or spoil the group. So the ranks meet at one
key of the group's key-value store, whose text is ``number rank rank ...#writer``: the number of the
present meeting, the ranks that wait for it, and who wrote this. The last rank to come starts the
next meeting, which is how the others learn that this one was complete.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

_KEY = "gradpipe/meeting"
_POLL_SECONDS = 0.002


class _Meeting(NamedTuple):
    number: int
    waiting: set[int]

    @classmethod
    def parse(cls, text: str) -> _Meeting:
        number, *waiting = map(int, text.partition("#")[0].split())
        return cls(number, set(waiting))


def meet(store: dist.Store, rank: int, size: int, seconds: float) -> bool:
    """Say whether all ``size`` ranks call this within that time. All get the same answer."""
    deadline = time.monotonic() + seconds

    def join(meeting: _Meeting) -> _Meeting:
        waiting = meeting.waiting | {rank}
        if len(waiting) == size:
            return _Meeting(meeting.number + 1, set())
        return _Meeting(meeting.number, waiting)

    def leave(meeting: _Meeting) -> _Meeting:
        return _Meeting(meeting.number, meeting.waiting - {rank})

    joined = _change(store, rank, join).number
    try:
        while _Meeting.parse(store.get(_KEY).decode()).number == joined:
            if time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
    finally:
        left = _change(store, rank, leave).number
    return left != joined


def _change(store: dist.Store, rank: int, change: Callable[[_Meeting], _Meeting]) -> _Meeting:
    """Change the meeting atomically, and return what it was before."""
    while True:
        text = store.compare_set(_KEY, "", "0").decode()
        before = _Meeting.parse(text)
        after = change(before)
        new_text = " ".join(map(str, [after.number, *after.waiting])) + f"#{rank}"
        if store.compare_set(_KEY, text, new_text).decode() == new_text:
            return before
