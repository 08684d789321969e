"""The files that a version lists. Each holds named arrays, and is never rewritten.

An *entry* is what a manifest says of one: its ``file``, ``content``, ``bytes`` and ``crc32``.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from numpy import ndarray

from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.common.signals import Background, deliver
from gradpipe.saving.places import Place

from .packing import in_pieces, unpack

CHUNK_BYTES = 16 << 20
_damaged: dict[str, set[str]] = {}  # By place.


def total_bytes(entries: Iterable[Json]) -> int:
    return sum(entry["bytes"] for entry in entries)


def are_there(entries: Iterable[Json], sizes: Mapping[str, int]) -> bool:
    """Say whether a place whose files have these sizes has all these chunks."""
    return all(sizes.get(entry["file"]) == entry["bytes"] for entry in entries)


def write(place: Place, name: str, arrays: Arrays, entry: Json) -> None:
    """Write a chunk, and complete its entry."""
    pieces = in_pieces(arrays)
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece.data, crc)
    entry.update(file=name, bytes=sum(len(piece) for piece in pieces), crc32=crc)
    place.write(name, pieces)


def check_size(place: Place, entry: Json, size: int | None) -> None:
    with reading(place / entry["file"]):
        if size is None:
            raise ValueError("the file is missing. Copy the whole folder")
        if size != entry["bytes"]:
            raise ValueError(f"it has {size:,} bytes, not {entry['bytes']:,}: cut short or damaged")


def verified(place: Place, entry: Json) -> ndarray:
    """Return a chunk's bytes, if they are those that were written."""
    data = None
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        data = place.read(entry["file"])
    is_sound = data is not None and zlib.crc32(data.data) == entry["crc32"]
    if data is not None and not is_sound:
        _damaged.setdefault(str(place), set()).add(entry["file"])
    check_size(place, entry, None if data is None else len(data))
    assert data is not None
    with reading(place / entry["file"]):
        if not is_sound:
            raise ValueError("its checksum is wrong, so it is damaged. Restore it from a copy")
    return data


def known_damage(place: Place) -> list[str]:
    """Name the chunks at a place that this process has found damaged."""
    return sorted(_damaged.get(str(place), ()))


def _read(place: Place, entry: Json) -> Arrays:
    data = verified(place, entry)
    with reading(place / entry["file"]):
        return unpack(data)


def read_in_order(place: Place, entries: Sequence[Json]) -> Iterator[tuple[Json, Arrays]]:
    """Give each entry with its arrays. The next is read while one is being used.

    Nothing has changed yet while a version is read, so signals' handlers may run in between.
    """
    reads = (Background(functools.partial(_read, place, entry)) for entry in entries)
    upcoming = next(reads, None)
    for entry in entries:
        assert upcoming is not None
        arrays = upcoming.result()
        upcoming = next(reads, None)
        deliver()
        yield entry, arrays
