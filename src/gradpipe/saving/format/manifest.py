"""Checking the file that lists a version's chunks (`docs/checkpoints.md`)."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Sequence

from gradpipe.common import checks
from gradpipe.common.saved import Json, check_version
from gradpipe.engine.snapshots.chunks import REMOVED, ROWS, TABLE_CONTENTS

from .chunks import total_bytes

FORMAT = "gradpipe-checkpoints"
SECTIONS = MODEL, OPTIMIZER, OTHERS, WINDOW = "model", "optimizer", "others", "window"
OF_ONE_TABLE = "of_one_table"  # The key that marks what `Table.save` has written.
_LATEST_TIME = 2**34  # In the year 2514.
CHUNK_NAME = re.compile(r"[0-9a-f]{16}-\d{1,6}-\d{1,9}\.safetensors")


def checksum(manifest: Json) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def entries_in(manifest: Json) -> Iterator[Json]:
    """Go through the entries of all chunks that a version lists, some of them twice."""
    for rank_entries in manifest["dense"]:
        yield from rank_entries
    for table in manifest["tables"].values():
        for part in table["parts"]:
            yield from part["chunks"]
            for save in part["recent"]:
                yield from save["chunks"]


def parsed(text: bytes, format: str = FORMAT) -> Json:
    """Return a manifest whose format, version and checksum are right."""
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is damaged or cut short, not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != format:
        raise ValueError("it is not the manifest of a gradpipe checkpoint")
    check_version(manifest["version"])
    if manifest["crc32"] != checksum(manifest):
        raise ValueError("its checksum is wrong, so it is damaged or was edited")
    if not isinstance(manifest["save_id"], str):
        raise ValueError("its save_id is not a string")
    return manifest


def check_contents(manifest: Json) -> None:
    """Check all that can be checked without reading a chunk."""
    checks.integer("its number of ranks", len(manifest["dense"]))
    for rank_entries in manifest["dense"]:
        _check_entries(rank_entries, SECTIONS)
        if not all(isinstance(entry["sha256"], str) for entry in rank_entries):
            raise ValueError("a chunk's sha256 is not a string")
    checks.number("its time", manifest.get("time", 0), 0)
    if manifest.get("time", 0) > _LATEST_TIME:
        raise ValueError("its time is out of range")
    for count in manifest.get("progress", {}).values():
        checks.integer("its progress", count, 0)
    if not all(isinstance(record, dict) for record in manifest.get("schema", {}).values()):
        raise ValueError("its schema is malformed")
    for table in manifest["tables"].values():
        names = table["names"]
        if not (isinstance(names, list) and names and all(isinstance(n, str) for n in names)):
            raise ValueError("a table's names are not a list of strings")
        checks.integer("its number of parts", len(table["parts"]))
        for part in table["parts"]:
            _check_part(part)


def _check_part(part: Json) -> None:
    _check_entries(part["chunks"], TABLE_CONTENTS)
    for save in part["recent"]:
        _check_entries(save["chunks"], (ROWS, REMOVED))
    header = part["header"]
    checks.integer("its dim", header["dim"])
    checks.integer("its row count", header["rows"], 0)
    least_row_bytes = (2 if "row_dtype" in header else 4) * header["dim"] + 16
    if header["rows"] * least_row_bytes > total_bytes(part["chunks"]):
        raise ValueError(f"it claims {header['rows']:,} rows, more than its chunks hold")


def _check_entries(entries: list[Json], contents: Sequence[str]) -> None:
    for entry in entries:
        if not CHUNK_NAME.fullmatch(entry["file"]):
            raise ValueError(f"{entry['file']!r} is not the name of a chunk in its folder")
        checks.choice("a chunk's content", entry["content"], contents)
        checks.integer("a chunk's generation", entry.get("generation", 0), 0)
        checks.integer("a chunk's size", entry["bytes"], 8, 2**48)
