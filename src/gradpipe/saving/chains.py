"""One table's share of a save: which earlier chunks it builds on, and what it adds to them."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.engine.contents import Contents
from gradpipe.engine.snapshots import following, snapshot
from gradpipe.engine.snapshots.capture import Capture
from gradpipe.ids.keys import NO_IDS, NO_POSITIONS

from .packing import in_pieces
from .places import Place

CHUNK_BYTES = 16 << 20
_FEWEST_FILES, _MOST_FILES, _BYTES_FOR_A_FILE = 16, 512, 64 << 10


class Chunk(NamedTuple):
    """``entry`` is for the manifest. `write_chunk` completes it."""

    entry: Json
    arrays: Arrays


def write_chunk(place: Place, name: str, chunk: Chunk) -> None:
    crc, pieces = 0, in_pieces(chunk.arrays)
    for piece in pieces:
        crc = zlib.crc32(piece.data, crc)
    chunk.entry.update(file=name, bytes=sum(map(len, pieces)), crc32=crc)
    place.write(name, pieces)


def are_there(chunks: list[Json], sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(chunk["file"]) == chunk["bytes"] for chunk in chunks)


def _is_too_long(table: Contents, chunks: list[Json], new_rows: int) -> bool:
    """Whether writing all rows again is due. That keeps a chain within twice the table's size, and
    adds little to the mean cost of a save."""
    row = table.rows.record_bytes + 16 + 8 * table.eviction.lfu + 8 * table.options.catch_up
    whole = row * table.head.count + table.space.bytes + 9 * table.head.sightings
    size = sum(chunk["bytes"] for chunk in chunks) + row * new_rows
    files = min(max(whole // _BYTES_FOR_A_FILE, _FEWEST_FILES), _MOST_FILES)
    return size > 2 * whole + _BYTES_FOR_A_FILE or len(chunks) > files + 2 * whole // CHUNK_BYTES


class Link:
    """The table as it is when this is made, with its lock held. It may change afterwards.

    Args:
        cursor_name: That of the save that this one should build on, if there is one. If the table
            no longer has that cursor, all rows are written.
        earlier: That save's chunks.
        followed: Whether another thread writes it, for followers. They need `changes` even when
            all rows are written again.
        waiting: Whether a held gradient may refer to strings that have no row.

    Attributes:
        has_base: Whether it does build on that save.
        kept: The earlier chunks that it still needs.
        chunks: Those, and then the ones that `pending` has given.
        changes: The new chunks that lead from the earlier save's rows to these.
    """

    def __init__(
        self,
        table: Contents,
        cursor_name: str | None,
        earlier: list[Json],
        *,
        followed: bool = False,
        waiting: bool = True,
    ) -> None:
        if owner := table.living_owner():
            owner.put_state_back(table)
        table.note_departures()  # This drops the cursors that too many removals have passed.
        since = None if cursor_name is None else table.changes.cursors.get(cursor_name)
        self.has_base = since is not None
        self.header = copy.deepcopy(snapshot.header(table))
        generation = table.head.generation
        lasting = (c for c in earlier if c.get("generation", generation) > generation - 2)
        self.kept = [chunk for chunk in lasting if chunk["content"] not in ("counts", "history")]
        changed = (NO_IDS, NO_POSITIONS) if since is None else following.changed_since(table, since)
        if followed and since is not None and table.history:
            changed = following.with_moving_rows(table, table.history, since, changed)
        whole = since is None or _is_too_long(table, self.kept, len(changed[0]))
        if whole:
            self.kept = []
        self.chunks, self.changes = list(self.kept), list[Json]()

        # Each source of chunks, with the lists that they belong in.
        self._small: list[tuple[Chunk, list[list[Json]]]] = []
        if since is not None and (followed or not whole):
            for keys in _in_blocks(following.gone_since(table, since), max(CHUNK_BYTES // 8, 1)):
                removed = Chunk({"content": "removed"}, snapshot.key_arrays(keys))
                self._small.append((removed, [self.changes] + [self.chunks] * (not whole)))
        seen = snapshot.seen_arrays(table, *([since.counted] if since and not whole else []))
        if seen and len(seen["seen"]):
            entry = {"content": "seen", "generation": generation}
            self._small.append((Chunk(entry, seen), [self.chunks]))
        counts = snapshot.count_arrays(table, waiting)
        if not followed or any(array.size for array in counts.values()):
            self._small.append((Chunk({"content": "counts"}, counts), [self.chunks]))
        if history := snapshot.history_arrays(table):
            self._small.append((Chunk({"content": "history"}, history), [self.chunks]))
        block = max(CHUNK_BYTES // (4 * table.rows.width + 16), 1)
        rest = _other_rows(table, changed[1]) if whole else (NO_IDS, NO_POSITIONS)
        self._captures = {Capture(table, changed, block, followed): [self.chunks, self.changes]}
        try:
            self._captures[Capture(table, rest, block, followed)] = [self.chunks]
        except BaseException:
            self.close()
            raise

    @property
    def backlog(self) -> int:
        return sum(capture.backlog for capture in self._captures)

    def pending(self) -> Iterator[Chunk]:
        """What there is to write. An id is in one chunk only, so their order does not matter."""
        for chunk, lists in itertools.chain(self._rows(), self._small):
            for listed in lists:
                listed.append(chunk.entry)
            yield chunk
        self._small = []

    def _rows(self) -> Iterator[tuple[Chunk, list[list[Json]]]]:
        unread = list(self._captures)
        while unread:
            capture = max(unread, key=lambda capture: capture.backlog)
            if (arrays := capture.take()) is None:
                unread.remove(capture)
            else:
                yield Chunk({"content": "rows"}, arrays), self._captures[capture]

    def close(self) -> None:
        for capture in self._captures:
            capture.close()


def _in_blocks(keys: ndarray, size: int) -> list[ndarray]:
    return [keys[at : at + size] for at in range(0, len(keys), size)]


def _other_rows(table: Contents, positions: ndarray) -> tuple[ndarray, ndarray]:
    handles, every = table.index.items()
    if not len(positions):
        return handles, every
    other = np.ones(table.head.extent, bool)
    other[positions] = False
    return handles[other[every]], every[other[every]]
