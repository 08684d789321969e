"""A saved table as the engine sees it, whether it comes from files or from a framework's state.

`docs/checkpoints.md` describes the header and each kind of chunk.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.engine.shards import Shard

ROWS = "rows"
REMOVED = "removed"
SEEN = "seen"
COUNTS = "counts"
HISTORY = "history"
TABLE_CONTENTS = ROWS, REMOVED, SEEN, COUNTS, HISTORY

Change = Callable[[], None]  # It puts into effect what has been read and checked.


class ChangedIds(NamedTuple):
    """What a follower's ``restore`` has done to one table.

    Attributes:
        changed: The ids whose rows are new or may have other values, sorted.
        removed: The ids that have lost their rows, sorted.

    Example:
        >>> trained = gt.DynamicFeatures({"item": 1})
        >>> trained.tables["item"].upsert([7], [[1.0]])
        >>> gt.Checkpoints("run", trained).save(1)
        >>> follower = gt.Checkpoints("run", gt.DynamicFeatures({"item": 1}))
        >>> follower.restore(), follower.changes["item"].changed
        (1, array([7]))
    """

    changed: ndarray
    removed: ndarray


class StagedTable(NamedTuple):
    """A saved table that has been read and checked.

    Attributes:
        apply: Puts it into effect.
        undo: Takes back an ``apply`` that may have failed halfway. With None, that cannot fail.
        changes: Lists the ids concerned, once it is in effect.
    """

    apply: Change
    undo: Change | None
    changes: Callable[[], ChangedIds]


class Chunk(NamedTuple):
    """Arrays that have been read and not yet checked. An error about them names ``source``."""

    content: str
    arrays: Arrays
    source: object


class SavedPart(NamedTuple):
    """What one shard has saved of a table.

    Attributes:
        read: Gives, in order, the chunks that have one of the given contents.
        read_changes: Gives the rows and removals that lead from an earlier save, by its id, to
            this one. It returns None if those are not listed.
    """

    shard: Shard
    header: Json
    read: Callable[[Collection[str]], Iterable[Chunk]]
    read_changes: Callable[[str], Iterable[Chunk] | None] = lambda save_id: None


class SavedParts(NamedTuple):
    """All the parts of a saved table. An error about their headers names ``source``."""

    parts: list[SavedPart]
    source: object
