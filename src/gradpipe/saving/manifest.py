"""The file that lists a checkpoint's chunks (`docs/checkpoints.md`)."""

from __future__ import annotations

import json
import os
import re
import zlib
from pathlib import Path

from gradpipe.common import checks
from gradpipe.common.saved import Json, check_version, reading

FORMAT = "gradpipe-table"
MANIFEST = "manifest.json"
CHUNK_NAME = re.compile(r"[0-9a-f]{16}-\d{1,6}-\d{1,9}\.safetensors")
_CONTENTS = "rows", "removed", "seen", "counts", "history"
_MAX_MANIFEST_BYTES = 256 << 20


def checksum(manifest: Json) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def chunks_of(manifest: Json) -> list[Json]:
    return [chunk for part in manifest["parts"] for chunk in part["chunks"]]


def read_manifest(folder: Path, name: str = MANIFEST, descriptor: int | None = None) -> Json:
    """The manifest, checked as far as it can be without reading chunks.

    With a ``descriptor``, it is the one that was opened, whatever has replaced it since.
    """
    file = folder / name
    if not file.is_file():
        raise FileNotFoundError(
            f"Cannot load {folder}: it is not a folder with a {MANIFEST}. "
            "Pass the path that was given to Table.save()."
        )
    with reading(file):
        if file.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError("it is far too large for a manifest")
        with open(file if descriptor is None else os.dup(descriptor), "rb") as opened:
            text = opened.read()
        manifest = parsed(text, FORMAT, "a gradpipe table")
        check_parts(manifest["parts"])
    return manifest


def parsed(text: bytes, format: str, what: str) -> Json:
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is damaged or cut short, not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != format:
        raise ValueError(f"it is not the manifest of {what}")
    check_version(manifest["version"])
    if manifest["crc32"] != checksum(manifest):
        raise ValueError("its checksum is wrong, so it is damaged or was edited")
    if not isinstance(manifest["save_id"], str):
        raise ValueError("its save_id is not a string")
    return manifest


def check_chunks(chunks: list[Json], contents: tuple[str, ...] = _CONTENTS) -> None:
    for chunk in chunks:
        if not CHUNK_NAME.fullmatch(chunk["file"]):
            raise ValueError(f"{chunk['file']!r} is not the name of a chunk in its folder")
        checks.choice("a chunk's content", chunk["content"], contents)
        checks.integer("a chunk's generation", chunk.get("generation", 0), 0)
        checks.integer("a chunk's size", chunk["bytes"], 8)


def check_parts(parts: list[Json]) -> None:
    """Of one table."""
    checks.integer("its number of parts", len(parts))
    for part in parts:
        check_chunks(part["chunks"])
        header = part["header"]
        checks.integer("its dim", header["dim"])
        checks.integer("its row count", header["rows"], 0)
        size = sum(chunk["bytes"] for chunk in part["chunks"])
        if header["rows"] * ((2 if "row_dtype" in header else 4) * header["dim"] + 16) > size:
            raise ValueError(f"it claims {header['rows']:,} rows, more than its chunks hold")
