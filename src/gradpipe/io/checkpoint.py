"""gradpipe's own format: a folder of safetensors chunks and a manifest (`docs/checkpoints.md`).

Chunks are never rewritten. A save adds new ones, and takes effect when the manifest is replaced.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .. import _checks
from ..stores import snapshot
from ..stores.admission import COUNTERS_PER_SIGHTING
from ..stores.local import LocalStore
from ..stores.options import Options
from ..stores.snapshot import Arrays

FORMAT = "gradpipe-table"
MANIFEST = "manifest.json"
CHUNK_BYTES = 16 << 20
_MAX_MANIFEST_BYTES = 256 << 20
_CHUNK_NAME = re.compile(r"[0-9a-f]{16}-\d{1,6}-\d{1,9}\.safetensors")
_OURS = re.compile(rf"{_CHUNK_NAME.pattern}|[0-9a-f]{{16}}\.manifest\.tmp")

Json = dict[str, Any]


def _checksum(manifest: Json) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


# Saving


def _write(path: Path, data: bytes) -> None:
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


class Save:
    """One save, in steps that several shards can take together: write parts, then commit."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path)
        self.id = secrets.token_hex(8)
        self.previous: Json | None = None
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(ValueError, FileNotFoundError):
            self.previous = read_manifest(self.folder)
        existing = self.folder / MANIFEST
        if self.previous is None and existing.exists() and not self._has_chunks():
            raise FileExistsError(
                f"{existing} is not a gradpipe manifest, and saving would overwrite it. "
                "Save to an empty folder."
            )

    def _has_chunks(self) -> bool:
        return any(_CHUNK_NAME.fullmatch(file.name) for file in self.folder.iterdir())

    def write_part(self, store: LocalStore, number: int, incremental: bool) -> Json:
        """Write a locked store's chunks, and return its part of the manifest."""
        base = self.previous if incremental else None
        if base is not None and base["save_id"] != store.journal.save_id:
            base = None
        kept = [] if base is None else base["parts"][number]["chunks"]
        if not all(_is_there(self.folder, chunk) for chunk in kept):
            base, kept = None, []
        chunks = [chunk for chunk in kept if chunk["content"] != "counts"]
        with ThreadPoolExecutor(1) as writer:  # The disk works while the next chunk is gathered.
            writing: Future[None] | None = None
            for content, arrays in _chunks(store, base is not None):
                data = safetensors.numpy.save(arrays)
                name = f"{self.id}-{number}-{len(chunks)}.safetensors"
                size, crc = len(data), zlib.crc32(data)
                chunks.append({"file": name, "content": content, "bytes": size, "crc32": crc})
                if writing is not None:
                    writing.result()
                writing = writer.submit(_write, self.folder / name, data)
            if writing is not None:
                writing.result()
        return {"header": snapshot.header(store), "chunks": chunks}

    def commit(self, options: Options, parts: list[Json]) -> None:
        manifest = {
            "format": FORMAT,
            "version": snapshot.VERSION,
            "save_id": self.id,
            "options": options.to_config(),
            "parts": parts,
        }
        manifest["crc32"] = _checksum(manifest)
        draft = self.folder / f"{self.id}.manifest.tmp"
        _write(draft, json.dumps(manifest, indent=1).encode())
        _sync_folder(self.folder)
        os.replace(draft, self.folder / MANIFEST)
        _sync_folder(self.folder)
        self.tidy()

    def finish(self, store: LocalStore) -> None:
        """After the commit, later incremental saves build on this one."""
        store.index.mark_saved()
        store.journal.start(self.id)

    def tidy(self) -> None:
        """Delete chunks that the manifest on disk does not list: old, or of a failed save."""
        with contextlib.suppress(OSError, ValueError):
            parts = read_manifest(self.folder)["parts"] if (self.folder / MANIFEST).exists() else []
            listed = {chunk["file"] for part in parts for chunk in part["chunks"]}
            for file in list(self.folder.iterdir()):
                if _OURS.fullmatch(file.name) and file.name not in listed:
                    file.unlink()


def _is_there(folder: Path, chunk: Json) -> bool:
    file = folder / chunk["file"]
    return file.is_file() and file.stat().st_size == chunk["bytes"]


def _chunks(store: LocalStore, incremental: bool) -> Iterator[tuple[str, Arrays]]:
    if incremental and store.journal.removals:
        removed = np.concatenate(store.journal.removals)
        for at in range(0, len(removed), CHUNK_BYTES // 8):
            yield "removed", snapshot.key_arrays(removed[at : at + CHUNK_BYTES // 8])
    handles = store.sorted_handles(changed_only=incremental)
    size = max(CHUNK_BYTES // (4 * store.records.width + 16), 1)
    for at in range(0, len(handles), size):
        yield "rows", snapshot.row_arrays(store, handles[at : at + size])
    yield "counts", snapshot.count_arrays(store)


def failure(path: object, error: OSError) -> OSError:
    message = (
        f"Cannot save a table to {path}: {error.strerror or error}. The table and any earlier "
        "checkpoint there are intact. Fix the cause and save again"
    )
    return OSError(error.errno, message) if error.errno else type(error)(message)


def save(store: LocalStore, path: str | os.PathLike[str], incremental: bool) -> None:
    with store.lock:
        try:
            attempt = Save(path)
            attempt.tidy()
            try:
                attempt.commit(store.options, [attempt.write_part(store, 0, incremental)])
            except BaseException:
                attempt.tidy()
                raise
        except OSError as error:
            raise failure(path, error) from error
        attempt.finish(store)


# Loading


def read_manifest(folder: Path) -> Json:
    """The manifest, checked as far as it can be without reading chunks."""
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(
            f"Cannot load {folder}: it is not a folder with a {MANIFEST}. "
            "Pass the path that was given to Table.save()."
        )
    with snapshot.reading(file):
        if file.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError("it is far too large for a manifest")
        try:
            manifest = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is damaged or cut short, not valid JSON ({error})") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a gradpipe table")
        snapshot.check_version(manifest["version"])
        if manifest["crc32"] != _checksum(manifest):
            raise ValueError("its checksum is wrong, so it is damaged or was edited")
        _checks.integer("its number of parts", len(manifest["parts"]))
        for part in manifest["parts"]:
            for chunk in part["chunks"]:
                if not _CHUNK_NAME.fullmatch(chunk["file"]):
                    raise ValueError(f"{chunk['file']!r} is not the name of a chunk in its folder")
                _checks.choice("a chunk's content", chunk["content"], ("rows", "removed", "counts"))
                _checks.integer("a chunk's size", chunk["bytes"], 8)
            header = part["header"]
            _checks.integer("its dim", header["dim"])
            _checks.integer("its row count", header["rows"], 0)
            size = sum(chunk["bytes"] for chunk in part["chunks"])
            sketch = manifest["options"]["sketch_size"] * 2 * COUNTERS_PER_SIGHTING
            if header["sketch"] is not None and sketch > size:
                raise ValueError("its sketch_size is more than its chunks hold")
            if header["rows"] * (4 * header["dim"] + 16) > size:
                raise ValueError(f"it claims {header['rows']:,} rows, more than its chunks hold")
    return manifest


def _check_size(folder: Path, chunk: Json) -> None:
    file = folder / chunk["file"]
    with snapshot.reading(file):
        if not file.is_file():
            raise ValueError("the file is missing. Copy the whole folder")
        if not _is_there(folder, chunk):
            size = file.stat().st_size
            raise ValueError(f"it has {size:,} bytes, not {chunk['bytes']:,}: cut short or damaged")


def _read_chunk(folder: Path, chunk: Json) -> Arrays:
    file = folder / chunk["file"]
    with snapshot.reading(file):
        data = file.read_bytes()
        if zlib.crc32(data) != chunk["crc32"]:
            raise ValueError("its checksum is wrong, so it is damaged. Restore it from a copy")
        try:
            return safetensors.numpy.load(data)
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is not a safetensors file ({error})") from None


def read_chunks(folder: Path, part: Json) -> Iterator[tuple[Json, Arrays]]:
    """A part's verified chunks, in order. The next is read while one is being used."""
    chunks = part["chunks"]
    for chunk in chunks:
        _check_size(folder, chunk)
    with ThreadPoolExecutor(1) as reader:
        ahead = [reader.submit(_read_chunk, folder, chunk) for chunk in chunks[:1]]
        for number, chunk in enumerate(chunks, 1):
            arrays = ahead.pop().result()
            ahead += [reader.submit(_read_chunk, folder, c) for c in chunks[number : number + 1]]
            yield chunk, arrays


def load(
    folder: Path, manifest: Json, options: Options, shard: int = 0, shards: int = 1
) -> LocalStore:
    """A new store with the rows of one of ``shards`` shards, however many saved them."""
    store = LocalStore(options, None)
    same_split = len(manifest["parts"]) == shards
    parts = manifest["parts"][shard : shard + 1] if same_split else manifest["parts"]
    if not same_split and shards > 1:
        store.shard = [shard, shards]  # So that it takes only the rows that it owns.
    for part in parts:
        for chunk in part["chunks"]:
            _check_size(folder, chunk)
    with snapshot.reading(folder / MANIFEST):
        headers = [part["header"] for part in parts]
        rows = sum(header["rows"] for header in headers)
        merged = {**headers[0], "floor": max(header["floor"] for header in headers)}
        merged["kind"] = next((header["kind"] for header in headers if header["kind"]), None)
        for name in ("admissions", "evictions"):
            merged[name] = sum(header[name] for header in headers) * (same_split or shard == 0)
        snapshot.begin(store, merged)
    store.index.reserve(rows if store.shard is None else rows // shards)
    for part in parts:
        for chunk, arrays in read_chunks(folder, part):
            with snapshot.reading(folder / chunk["file"]):
                if chunk["content"] == "rows":
                    snapshot.add_rows(store, arrays, part["header"]["floor"])
                elif chunk["content"] == "removed":
                    keys = snapshot.keys_of(arrays, store.ids.kind)
                    store.ids.forget(store.index.remove(store.ids.handles(keys)))
                else:
                    snapshot.add_counts(store, part["header"], arrays)
    with snapshot.reading(folder / MANIFEST):
        if store.shard is None and store.index.count != rows:
            raise ValueError(f"it lists {rows:,} rows, but its chunks hold {store.index.count:,}")
    store.index.mark_saved()
    store.journal.start(manifest["save_id"] if same_split else None)
    return store
