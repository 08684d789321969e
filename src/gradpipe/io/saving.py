"""Writing gradpipe's own format.

Chunks are never rewritten. A save adds new ones, and takes effect when the manifest is replaced.
Signals' handlers run between chunks. They may raise, change the table, or save it themselves.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import safetensors.numpy

from .._saved import VERSION, Arrays, Json
from .._signals import Background, deliver, held
from ..stores import snapshot
from ..stores.changes import Cursor
from ..stores.contents import Contents
from ..stores.options import Options
from ..stores.peers import Peers, everyones
from .checkpoint import CHUNK_NAME, FORMAT, MANIFEST, checksum, is_there, read_manifest

T = TypeVar("T")

CHUNK_BYTES = 16 << 20
_INTERRUPTED_TRIES = 3  # Then handlers wait, or ones that keep changing the table would never end.
_OURS = re.compile(rf"{CHUNK_NAME.pattern}|[0-9a-f]{{16}}\.manifest\.tmp")
_under_way: set[str] = set()  # The saves of this process, whose chunks no other may tidy away.


def write_file(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _tidy(folder: Path) -> None:
    """Delete chunks that the manifest on disk does not list: old, or of a failed save."""
    with contextlib.suppress(OSError, ValueError):
        parts = read_manifest(folder)["parts"] if (folder / MANIFEST).exists() else []
        listed = {chunk["file"] for part in parts for chunk in part["chunks"]}
        for file in list(folder.iterdir()):
            spare = file.name not in listed and file.name[:16] not in _under_way
            if spare and _OURS.fullmatch(file.name):
                file.unlink()


def _manifest_in(folder: Path) -> Json | None:
    """What a save there would replace."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(ValueError, FileNotFoundError):
        return read_manifest(folder)
    if (folder / MANIFEST).exists() and not any(map(CHUNK_NAME.fullmatch, os.listdir(folder))):
        raise FileExistsError(
            f"{folder / MANIFEST} is not a gradpipe manifest, and saving would overwrite it. "
            "Save to an empty folder."
        )
    return None


def _chunks(table: Contents, since: Cursor | None) -> Iterator[tuple[str, Arrays]]:
    if since is not None:
        removed = table.changes.removed_since(since)
        for at in range(0, len(removed), CHUNK_BYTES // 8):
            yield "removed", snapshot.key_arrays(removed[at : at + CHUNK_BYTES // 8])
    handles = table.sorted_handles(since)
    size = max(CHUNK_BYTES // (4 * table.rows.width + 16), 1)
    for at in range(0, len(handles), size):
        yield "rows", snapshot.row_arrays(table, handles[at : at + size])
    yield "counts", snapshot.count_arrays(table)


class _Attempt:
    """One try at a save, in steps that all shards take together."""

    def __init__(self, table: Contents, peers: Peers | None, folder: Path) -> None:
        self.table, self.peers, self.folder = table, peers, folder
        self.rank = 0 if peers is None else peers.rank
        self.previous: Json | None = None
        self.id = self.together(self._begin)[0]

    def together(self, action: Callable[[], T]) -> list[T]:
        """Every shard's result, as JSON data. If the action fails for any, all raise."""
        if self.peers is None:
            return [action()]
        failure = None
        try:
            outcome: Json = {"result": action()}
        except Exception as error:
            failure, outcome = error, {"error": f"on rank {self.rank}: {error}"}
        outcomes = everyones(self.peers, outcome)
        if failure is not None:
            raise failure
        if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            raise OSError(f"it failed {errors[0]}")
        return [outcome["result"] for outcome in outcomes]

    def _begin(self) -> str:
        self.previous = _manifest_in(self.folder)
        if self.rank == 0:
            _tidy(self.folder)
        return secrets.token_hex(8)

    def _base(self) -> tuple[Cursor | None, list[Json]]:
        """What an incremental save builds on."""
        cursor = self.previous and self.table.changes.cursors.get(self.previous["save_id"])
        if not (self.previous and cursor):
            return None, []
        chunks = self.previous["parts"][self.rank]["chunks"]
        if not all(is_there(self.folder, chunk) for chunk in chunks):
            return None, []
        return cursor, [chunk for chunk in chunks if chunk["content"] != "counts"]

    def write_part(self, incremental: bool, interruptible: bool) -> Json | None:
        """Write this shard's chunks, and return its part of the manifest.

        Returns None if a handler has changed the table, or replaced the chunks that this builds on.
        """
        table = self.table
        table.note_departures()
        head, revision = table.head, table.head.revision
        since, chunks = self._base() if incremental else (None, [])
        base, writing = list(chunks), None
        try:
            for content, arrays in _chunks(table, since):
                data = safetensors.numpy.save(arrays)
                name = f"{self.id}-{self.rank}-{len(chunks)}.safetensors"
                size, crc = len(data), zlib.crc32(data)
                chunks.append({"file": name, "content": content, "bytes": size, "crc32": crc})
                if writing is not None:  # The disk has worked while this chunk was gathered.
                    writing.result()
                if interruptible and deliver():
                    same = table.head is head and head.revision == revision
                    if not (same and all(is_there(self.folder, chunk) for chunk in base)):
                        return None
                writing = Background(functools.partial(write_file, self.folder / name, data))
        finally:
            if writing is not None:
                writing.wait()
        assert writing is not None
        writing.result()
        return {"header": snapshot.header(table), "chunks": chunks}

    def commit(self, options: Options, parts: list[Json | None]) -> None:
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "save_id": self.id,
            "options": options.to_config(),
            "parts": parts,
        }
        manifest["crc32"] = checksum(manifest)
        draft = self.folder / f"{self.id}.manifest.tmp"
        write_file(draft, json.dumps(manifest, indent=1).encode())
        _sync_folder(self.folder)
        os.replace(draft, self.folder / MANIFEST)
        _sync_folder(self.folder)

    def run(self, options: Options, incremental: bool, interruptible: bool) -> bool:
        _under_way.add(self.id)
        try:
            parts = self.together(lambda: self.write_part(incremental, interruptible))
            if None in parts:
                return False
            self.together(lambda: None if self.rank else self.commit(options, parts))
        finally:
            _under_way.discard(self.id)
            if self.rank == 0:
                _tidy(self.folder)
        replaced = self.previous["save_id"] if self.previous else None
        self.table.changes.mark(self.id, self.table.head.revision, replaced)
        return True


def save(
    table: Contents, options: Options, peers: Peers | None, folder: Path, incremental: bool
) -> None:
    """Save a table, or with ``peers`` each one's shard. ``options`` are those of the whole."""
    with held, table.lock:
        try:
            for tries in range(_INTERRUPTED_TRIES + 1):
                if _Attempt(table, peers, folder).run(
                    options, incremental, tries < _INTERRUPTED_TRIES
                ):
                    return
        except OSError as error:
            message = (
                f"Cannot save a table to {folder}: {error.strerror or error}. The table and any "
                "earlier checkpoint there are intact. Fix the cause and save again"
            )
            raise (
                OSError(error.errno, message) if error.errno else type(error)(message)
            ) from error
