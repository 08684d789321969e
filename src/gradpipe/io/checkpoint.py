"""Reading gradpipe's own format: safetensors chunks and a manifest (`docs/checkpoints.md`)."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.numpy

from .. import _checks
from .._saved import Arrays, Json, check_version, reading
from .._signals import Background, deliver, held
from ..stores import snapshot
from ..stores.admission import COUNTERS_PER_SIGHTING
from ..stores.contents import Contents

FORMAT = "gradpipe-table"
MANIFEST = "manifest.json"
CHUNK_NAME = re.compile(r"[0-9a-f]{16}-\d{1,6}-\d{1,9}\.safetensors")
_MAX_MANIFEST_BYTES = 256 << 20


def checksum(manifest: Json) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def is_there(folder: Path, chunk: Json) -> bool:
    file = folder / chunk["file"]
    return file.is_file() and file.stat().st_size == chunk["bytes"]


def read_manifest(folder: Path) -> Json:
    """The manifest, checked as far as it can be without reading chunks."""
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(
            f"Cannot load {folder}: it is not a folder with a {MANIFEST}. "
            "Pass the path that was given to Table.save()."
        )
    with reading(file):
        if file.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError("it is far too large for a manifest")
        try:
            manifest = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is damaged or cut short, not valid JSON ({error})") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a gradpipe table")
        check_version(manifest["version"])
        if manifest["crc32"] != checksum(manifest):
            raise ValueError("its checksum is wrong, so it is damaged or was edited")
        _checks.integer("its number of parts", len(manifest["parts"]))
        for part in manifest["parts"]:
            for chunk in part["chunks"]:
                if not CHUNK_NAME.fullmatch(chunk["file"]):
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
    with reading(file):
        if not file.is_file():
            raise ValueError("the file is missing. Copy the whole folder")
        if not is_there(folder, chunk):
            size = file.stat().st_size
            raise ValueError(f"it has {size:,} bytes, not {chunk['bytes']:,}: cut short or damaged")


def _read_chunk(folder: Path, chunk: Json) -> Arrays:
    file = folder / chunk["file"]
    with reading(file):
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
    reads = (Background(functools.partial(_read_chunk, folder, chunk)) for chunk in chunks)
    ahead = next(reads, None)
    for chunk in chunks:
        assert ahead is not None
        arrays, ahead = ahead.result(), next(reads, None)
        yield chunk, arrays


def load(folder: Path, table: Contents) -> None:
    """Fill an empty table with the rows that it owns, however many shards saved them."""
    manifest, (shard, shards) = read_manifest(folder), table.shard or (0, 1)
    same_split = len(manifest["parts"]) == shards
    parts = manifest["parts"][shard : shard + 1] if same_split else manifest["parts"]
    for part in parts:
        for chunk in part["chunks"]:
            _check_size(folder, chunk)
    with reading(folder / MANIFEST):
        headers = [part["header"] for part in parts]
        rows = sum(header["rows"] for header in headers)
        merged = {**headers[0], "floor": max(header["floor"] for header in headers)}
        merged["kind"] = next((header["kind"] for header in headers if header["kind"]), None)
        for name in ("admissions", "evictions"):
            merged[name] = sum(header[name] for header in headers) * (same_split or shard == 0)
        snapshot.begin(table, merged)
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
                    else:
                        snapshot.add_counts(table, part["header"], arrays)
    with reading(folder / MANIFEST):
        if (same_split or shards == 1) and table.head.count != rows:
            raise ValueError(f"it lists {rows:,} rows, but its chunks hold {table.head.count:,}")
    if same_split:
        table.changes.mark(manifest["save_id"], table.head.revision)
