"""One table's part of a version: the earlier chunks that it builds on, and those that it adds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradpipe.common.saved import Arrays, Json
from gradpipe.engine.snapshots.capture import CaptureRequest, Sizes
from gradpipe.engine.snapshots.chunks import COUNTS, HISTORY, SEEN
from gradpipe.engine.table import LocalTable
from gradpipe.saving.catalog import Catalog, Version
from gradpipe.saving.format import chunks

_FEWEST_FILES = 16
_MOST_FILES = 512
_BYTES_FOR_A_FILE = 64 << 10


def cursor_name(save_id: str, table: str) -> str:
    """Name the moment at which a table was saved to a version, or loaded from it."""
    return f"{save_id}/{table}"


class Base(NamedTuple):
    """A table's part of the save that a new one may build on.

    Attributes:
        recent: The changes that it lists for followers.
    """

    save_id: str | None = None
    chunks: Sequence[Json] = ()
    recent: Sequence[Json] = ()


def find_base(
    catalog: Catalog,
    versions: Sequence[Version],
    sizes: Mapping[str, int],
    name: str,
    table: LocalTable,
) -> Base:
    """Find the latest version that this table has saved or loaded, if its chunks are all there."""
    for version in reversed(versions):
        if not table.has_cursor(cursor_name(version.id, name)):
            continue
        with contextlib.suppress(ValueError, FileNotFoundError, KeyError):
            parts = catalog.manifest(version)["tables"][name]["parts"]
            part = parts[0 if table.shard is None else table.shard.number]
            if chunks.are_there(part["chunks"], sizes):
                can_be_followed = all(chunks.are_there(s["chunks"], sizes) for s in part["recent"])
                return Base(version.id, part["chunks"], part["recent"] if can_be_followed else ())
    return Base()


class Wishes(NamedTuple):
    """How tables are to be saved.

    Attributes:
        incremental: Whether to write only what has changed, where that can be done.
        followed_saves: For how many saves a version lists the changes, for followers.
        with_waiting_strings: Whether a held gradient may refer to strings that have no row.
        purges: Whether old versions go, so that a table is written whole after a ``remove``.
    """

    incremental: bool
    followed_saves: int
    with_waiting_strings: bool
    purges: bool


class Link:
    """The next link in a table's chain of saves. Making one fixes the moment that is saved."""

    def __init__(
        self, name: str, table: LocalTable, save_id: str, base: Base, wishes: Wishes
    ) -> None:
        self._table = table
        self._base = base
        self._followed_saves = wishes.followed_saves
        self._cursor = cursor_name(save_id, name)
        self._base_cursor = None if base.save_id is None else cursor_name(base.save_id, name)
        request = CaptureRequest(
            base_cursor=self._base_cursor if wishes.incremental else None,
            new_cursor=self._cursor,
            is_whole_due=self._is_too_long,
            chunk_bytes=chunks.CHUNK_BYTES,
            for_followers=wishes.followed_saves > 0,
            with_waiting_strings=wishes.with_waiting_strings,
            purges=wishes.purges,
        )
        self._capture = table.capture(request)
        is_whole = self._capture.is_whole
        self._entries = [] if is_whole else self._lasting_entries(self._capture.generation)
        self._changes: list[Json] = []  # The entries that lead from the base's rows to these.

    def _lasting_entries(self, generation: int) -> list[Json]:
        """Return the base's chunks, but for those that each save replaces and counts that aged."""
        lasting = []
        for entry in self._base.chunks:
            has_aged = entry.get("generation", generation) <= generation - 2
            if entry["content"] not in (COUNTS, HISTORY) and not has_aged:
                lasting.append(entry)
        return lasting

    def _is_too_long(self, sizes: Sizes, generation: int) -> bool:
        """Say whether writing all rows again is due.

        That keeps a chain within twice the table's size, and adds little to a save's mean cost.
        """
        entries = self._lasting_entries(generation)
        too_large = (
            chunks.total_bytes(entries) + sizes.changed > 2 * sizes.whole + _BYTES_FOR_A_FILE
        )
        small_files = min(max(sizes.whole // _BYTES_FOR_A_FILE, _FEWEST_FILES), _MOST_FILES)
        return too_large or len(entries) > small_files + 2 * sizes.whole // chunks.CHUNK_BYTES

    @property
    def backlog(self) -> int:
        """The number of rows that updates have had to set aside for this save."""
        return self._capture.backlog

    def new_chunks(self) -> Iterator[tuple[Json, Arrays]]:
        """Give what there is to write, each with an entry for the writer to complete."""
        for chunk in self._capture.chunks():
            entry: Json = {"content": chunk.content}
            if chunk.content == SEEN:
                entry["generation"] = self._capture.generation
            if chunk.for_loaders:
                self._entries.append(entry)
            if chunk.for_followers:
                self._changes.append(entry)
            yield entry, chunk.arrays

    def part(self) -> Json:
        """Return this part of the manifest, once all `new_chunks` have been written."""
        recent = []
        if self._capture.has_base and self._followed_saves:
            this_save = {"after": self._base.save_id, "chunks": self._changes}
            recent = [*self._base.recent, this_save][-self._followed_saves :]
        return {"header": self._capture.header, "chunks": self._entries, "recent": recent}

    def close(self) -> None:
        self._capture.close()

    def drop_spent_cursor(self, saved: bool) -> None:
        """Let the table forget the moment of the base, or of this save if it has failed."""
        spent = self._base_cursor if saved else self._cursor
        if spent is not None:
            self._table.drop_cursor(spent)
