"""Reading gradpipe's own format: safetensors chunks and a manifest (`docs/checkpoints.md`)."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from .._file_locks import locked
from .._saved import Arrays, Json, reading
from .._signals import Background, deliver, held
from ..stores import snapshot
from ..stores.contents import Contents
from ..stores.peers import Peers, together
from .manifest import MANIFEST, is_there, read_manifest
from .packing import unpack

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

    def attempt(manifest: Json) -> T:
        results: list[T] = []
        together(peers, lambda: results.append(use(manifest)))
        return results[0]

    failure, failed = None, None
    for _ in range(_TRIES):
        with contextlib.ExitStack() as pin:
            manifest = open_version(pin)
            if manifest["save_id"] == failed:
                break
            try:
                return attempt(manifest)
            except (ValueError, OSError) as error:
                failure, failed = error, manifest["save_id"]
    assert failure is not None
    raise failure


def _check_size(folder: Path, chunk: Json) -> None:
    file = folder / chunk["file"]
    with reading(file):
        if not file.is_file():
            raise ValueError("the file is missing. Copy the whole folder")
        if not is_there(folder, chunk):
            size = file.stat().st_size
            raise ValueError(f"it has {size:,} bytes, not {chunk['bytes']:,}: cut short or damaged")


def _read_chunk(folder: Path, chunk: Json) -> Arrays:
    file = folder / chunk["file"]
    with reading(file):
        data = np.fromfile(file, np.uint8)
        if zlib.crc32(data.data) != chunk["crc32"]:
            raise ValueError("its checksum is wrong, so it is damaged. Restore it from a copy")
        return unpack(data)


def read_chunks(folder: Path, part: Json) -> Iterator[tuple[Json, Arrays]]:
    """A part's verified chunks, in order. The next is read while one is being used."""
    chunks = part["chunks"]
    for chunk in chunks:
        _check_size(folder, chunk)
    reads = (Background(functools.partial(_read_chunk, folder, chunk)) for chunk in chunks)
    ahead = next(reads, None)
    for chunk in chunks:
        assert ahead is not None
        arrays, ahead = ahead.result(), next(reads, None)
        yield chunk, arrays


def load(folder: Path, manifest: Json, table: Contents) -> Contents:
    """Fill an empty table with the rows that it owns, however many shards saved them."""
    shard, shards = table.shard or (0, 1)
    same_split = len(manifest["parts"]) == shards
    parts = manifest["parts"][shard : shard + 1] if same_split else manifest["parts"]
    for part in parts:
        for chunk in part["chunks"]:
            _check_size(folder, chunk)
    with reading(folder / MANIFEST):
        rows = snapshot.begin(table, [part["header"] for part in parts], same_split)
    table.reserve(rows if same_split else rows // shards, queues=False)
    with held:
        for part in parts:
            for chunk, arrays in read_chunks(folder, part):
                deliver()
                with reading(folder / chunk["file"]):
                    if chunk["content"] == "rows":
                        snapshot.add_rows(table, arrays, part["header"]["floor"])
                    elif chunk["content"] == "removed":
                        snapshot.drop_rows(table, arrays)
                    elif chunk["content"] == "seen":
                        snapshot.add_seen(table, part["header"], arrays)
                    else:
                        snapshot.add_counts(table, part["header"], arrays)
    with reading(folder / MANIFEST):
        snapshot.end(table, rows, same_split)
    if same_split:
        table.mark(manifest["save_id"])
    return table
