"""Marks of the changes to a Redis table, which tell whether the server has the rows one expects."""

from __future__ import annotations

import zlib
from typing import NamedTuple

from gradpipe.common.saved import Json

_LANES = 4096


class Mark(NamedTuple):
    """One change to a table. Of two marks, the greater is the later.

    The number of changes cannot show that a server has gone back to older data, since workers that
    join afterwards raise it again. So each writer has a lane, and the server keeps the last
    revision of each lane. A change is lost if its lane has not reached its revision.

    Attributes:
        revision: How many changes the table had had with this one. It is 0 before the first.
        lane: That of the writer which made the change.
    """

    revision: int = 0
    lane: int = 0


def lane_of(writer: str) -> int:
    """Pick a writer's lane. Some share one, so that the metadata stays small for any number."""
    return zlib.crc32(writer.encode()) % _LANES


def saved_mark(header: Json) -> Mark | None:
    """Return the last change before a state was saved. The states of gradpipe 0.1 have none."""
    if "mark" not in header:
        return None
    revision, lane = header["mark"]
    return Mark(int(revision), int(lane))
