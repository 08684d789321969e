"""Reading gradpipe's own format: safetensors chunks and a manifest (`docs/checkpoints.md`)."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from numpy import ndarray

from gradpipe.common.file_locks import locked
from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.common.signals import Background, deliver, held
from gradpipe.engine.contents import Contents
from gradpipe.engine.snapshots import following, snapshot
from gradpipe.optim.history import History
from gradpipe.tables.stores.peers import Peers, own_result, together

from .manifest import MANIFEST, read_manifest
from .packing import unpack
from .places import Place

T = TypeVar("T")

_TRIES = 5


def with_version(folder: Path, peers: Peers | None, use: Callable[[Json], T]) -> T:
    """Call ``use`` on the newest manifest, the same on all shards, while savers keep its chunks.

    Where they cannot, and one of them takes a chunk away, it is called again on the next.
    """
    first = peers is None or peers.rank == 0

    def newest(pin: contextlib.ExitStack) -> Json:
        descriptor = None
        with contextlib.suppress(OSError):  # Reading it says what is wrong.
            descriptor = pin.enter_context(locked(folder / MANIFEST, shared=True))
        return read_manifest(folder, MANIFEST, descriptor)

    def open_version(pin: contextlib.ExitStack) -> Json:
        return together(peers, lambda: newest(pin) if first else {})[0]

    failure, failed = None, None
    for _ in range(_TRIES):
        with contextlib.ExitStack() as pin:
            manifest = open_version(pin)
            if manifest["save_id"] == failed:
                break
            try:
                return own_result(peers, functools.partial(use, manifest))
            except (ValueError, OSError) as error:
                failure, failed = error, manifest["save_id"]
    assert failure is not None
    raise failure


def _check_size(place: Place, chunk: Json, size: int | None) -> None:
    with reading(place / chunk["file"]):
        if size is None:
            raise ValueError("the file is missing. Copy the whole folder")
        if size != chunk["bytes"]:
            raise ValueError(f"it has {size:,} bytes, not {chunk['bytes']:,}: cut short or damaged")


def verified(place: Place, chunk: Json) -> ndarray:
    """A chunk's bytes."""
    data = None
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        data = place.read(chunk["file"])
    _check_size(place, chunk, None if data is None else len(data))
    assert data is not None
    with reading(place / chunk["file"]):
        if zlib.crc32(data.data) != chunk["crc32"]:
            raise ValueError("its checksum is wrong, so it is damaged. Restore it from a copy")
    return data


def _read_chunk(place: Place, chunk: Json) -> Arrays:
    data = verified(place, chunk)
    with reading(place / chunk["file"]):
        return unpack(data)


def read_chunks(place: Place, chunks: list[Json]) -> Iterator[tuple[Json, Arrays]]:
    """Verified chunks, in order. The next is read while one is being used."""
    reads = (Background(functools.partial(_read_chunk, place, chunk)) for chunk in chunks)
    ahead = next(reads, None)
    for chunk in chunks:
        assert ahead is not None
        arrays, ahead = ahead.result(), next(reads, None)
        yield chunk, arrays


def parts_for(table: Contents, parts: list[Json]) -> tuple[list[Json], bool]:
    """Those that have its rows, and whether they were saved by as many shards as it has."""
    shard, shards = table.shard or (0, 1)
    return (parts[shard : shard + 1], True) if len(parts) == shards else (parts, False)


def read_history(place: Place, source: object, part: Json) -> History | None:
    arrays: Arrays = {}
    for chunk in part["chunks"]:
        arrays |= _read_chunk(place, chunk) if chunk["content"] == "history" else {}
    with reading(source):
        return snapshot.history_of(part["header"], arrays)


def load(
    place: Place,
    source: object,
    parts: list[Json],
    table: Contents,
    name: str,
    state: bool = True,
    advance: Callable[[int], object] = int,
) -> Contents:
    """Fill an empty table with the rows that it owns, however many shards saved them.

    Args:
        source: The manifest, for messages.
        name: For the cursor, from which later saves can go on.
        state: Whether to take the optimizer's state and the counts of sightings too.
        advance: Is told each chunk's size, once that has been read.
    """
    (parts, same_split), sizes = parts_for(table, parts), place.sizes()
    for part in parts:
        for chunk in part["chunks"]:
            _check_size(place, chunk, sizes.get(chunk["file"]))
    with reading(source):
        headers = [p["header"] if state else snapshot.without_state(p["header"]) for p in parts]
        rows = snapshot.begin(table, headers, same_split)
    table.reserve(rows if same_split else rows // (table.shard or (0, 1))[1], queues=False)
    with held:
        for header, part in zip(headers, parts, strict=True):
            contents = ("rows", "removed", *("seen", "counts") * state)
            wanted = [chunk for chunk in part["chunks"] if chunk["content"] in contents]
            counts, past = None, read_history(place, source, part)
            snapshot.take_history(table, past, state)
            for chunk, arrays in read_chunks(place, wanted):
                deliver()
                advance(chunk["bytes"])
                with reading(place / chunk["file"]):
                    if chunk["content"] == "rows":
                        snapshot.add_rows(table, arrays, header["floor"], past, state)
                    elif chunk["content"] == "removed":
                        snapshot.drop_rows(table, snapshot.keys_of(arrays, table.space.kind))
                    elif chunk["content"] == "seen":
                        snapshot.add_seen(table, header, arrays)
                    else:
                        snapshot.add_counts(table, header, counts := arrays)
            if counts is None:
                with reading(source):
                    snapshot.add_counts(table, header, None)
    with reading(source):
        snapshot.end(table, rows, same_split)
    form = "history" in headers[0], "row_dtype" in headers[0]
    if same_split and state and form == (table.options.catch_up, table.options.half):
        following.mark(table, name)
    return table
