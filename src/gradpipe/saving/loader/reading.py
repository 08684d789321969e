"""Opening a version, and presenting its tables to the engine's one loader."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from gradpipe.common.saved import Json
from gradpipe.engine.shards import Shard
from gradpipe.engine.snapshots.chunks import Chunk, SavedPart, SavedParts
from gradpipe.saving.catalog import Catalog, OpenVersion, Version
from gradpipe.saving.format import chunks
from gradpipe.tables.stores.peers import Peers, on_first_rank, own_result, together

T = TypeVar("T")
Advance = Callable[[int], object]

_TRIES = 20  # For versions that expire while they are read.


class Read(NamedTuple, Generic[T]):
    """What was made of a version, and the versions among which it was found."""

    version: Version
    present: list[Version]
    result: T


def listed(catalog: Catalog, peers: Peers | None) -> list[Version]:
    """Give every rank the versions that the first one sees."""
    return list(itertools.starmap(Version, on_first_rank(peers, catalog.versions)))


def read_version(
    catalog: Catalog, peers: Peers | None, step: int | None, use: Callable[[OpenVersion], T]
) -> Read[T] | None:
    """Call ``use`` on the version of a step, or on the newest: the same one on every rank.

    If a saver takes that version away meanwhile, this starts again. None if there is no version.
    """

    def open_and_use() -> T:
        with catalog.opened(version, is_newest=version == present[-1]) as opened:
            return use(opened)

    def is_still_there() -> bool:
        return version in catalog.versions()

    for _ in range(_TRIES):
        present = listed(catalog, peers)
        if step is None and not present:
            return None
        version = catalog.find(step, present)
        try:
            return Read(version, present, own_result(peers, open_and_use))
        except (ValueError, FileNotFoundError) as error:
            if all(together(peers, is_still_there)):
                raise catalog.cannot_open(version, error) from error
    raise TimeoutError(
        f"The versions in {catalog.place} expire before they can be read. Raise the saver's keep."
    )


def saved_parts(opened: OpenVersion, table: Json, advance: Advance | None = None) -> SavedParts:
    """Present one of a manifest's tables. ``advance`` is told each chunk's size."""
    parts = []
    for number, part in enumerate(table["parts"]):
        reader = _PartReader(opened, part, advance)
        shard = Shard(number, len(table["parts"]))
        parts.append(SavedPart(shard, part["header"], reader.read, reader.read_changes))
    return SavedParts(parts, opened.source)


class _PartReader(NamedTuple):
    opened: OpenVersion
    part: Json
    advance: Advance | None

    def read(self, contents: Collection[str]) -> Iterator[Chunk]:
        return self._chunks(
            [entry for entry in self.part["chunks"] if entry["content"] in contents]
        )

    def read_changes(self, save_id: str) -> Iterator[Chunk] | None:
        """Give the chunks that lead from that save to this one, unless the whole is smaller."""
        recent = self.part["recent"]
        starts = [save["after"] for save in recent]
        if save_id not in starts:
            return None
        entries = [entry for save in recent[starts.index(save_id) :] for entry in save["chunks"]]
        if chunks.total_bytes(entries) > chunks.total_bytes(self.part["chunks"]):
            return None
        return self._chunks(entries)

    def _chunks(self, entries: Sequence[Json]) -> Iterator[Chunk]:
        place = self.opened.chunks
        for entry, arrays in chunks.read_in_order(place, entries):
            if self.advance is not None:
                self.advance(entry["bytes"])
            yield Chunk(entry["content"], arrays, place / entry["file"])


def check_chunks_are_there(opened: OpenVersion, tables: Sequence[Json]) -> None:
    """Refuse tables that lack a file, before the loader takes memory for their rows."""
    sizes = opened.chunks.sizes()
    for table in tables:
        for part in table["parts"]:
            for entry in part["chunks"]:
                chunks.check_size(opened.chunks, entry, sizes.get(entry["file"]))
