"""What ``gradpipe inspect`` says of a folder of versions."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from gradpipe.common.saved import Json, reading

from .catalog import Catalog, Version, chunks_of
from .progress import Progress
from .table_reading import verified


def _columns(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _size(chunks: Sequence[Json]) -> str:
    size = sum({chunk["file"]: chunk["bytes"] for chunk in chunks}.values())
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} B"


def _tables(manifest: Json) -> str:
    rows: list[Sequence[object]] = [
        ("table", "rows", "dim", "ids", "optimizer state", "shards", "size")
    ]
    for table in manifest["tables"].values():
        headers = [part["header"] for part in table["parts"]]
        rows.append(
            (
                ", ".join(table["names"]),
                f"{sum(header['rows'] for header in headers):,}",
                headers[0]["dim"],
                next((header["kind"] for header in headers if header["kind"]), "none yet"),
                ", ".join(slot["name"] for slot in headers[0]["slots"]) or "none",
                len(headers),
                _size([chunk for part in table["parts"] for chunk in part["chunks"]]),
            )
        )
    return _columns(rows)


def _verify(catalog: Catalog, chunks: Sequence[Json]) -> dict[str, str]:
    """What is wrong, by file."""
    distinct, faults = {chunk["file"]: chunk for chunk in chunks}, {}
    with Progress("Verifying", sum(chunk["bytes"] for chunk in distinct.values())) as progress:
        for name, chunk in distinct.items():
            try:
                verified(catalog.chunks, chunk)
            except ValueError as error:
                faults[name] = str(error)
            progress.advance(chunk["bytes"])
    return faults


def describe(catalog: Catalog) -> tuple[str, list[str]]:
    """The versions and the newest one's tables, and any damage. Every checksum is verified."""
    manifests: dict[Version, Json] = {}
    with contextlib.ExitStack() as pins:
        versions, faults = catalog.versions(), {}
        for version in versions:
            try:
                manifests[version] = pins.enter_context(catalog.opened(version))
            except (ValueError, FileNotFoundError) as error:
                faults[version.file] = str(error)
        faults |= _verify(catalog, [c for own in manifests.values() for c in chunks_of(own)])
    rows: list[Sequence[object]] = [
        ("step", "saved (UTC)", "ranks", "written", "size", "checksums")
    ]
    damage, remaining = dict[str, str](), catalog.versions()
    for version in (version for version in versions if version in remaining):
        chunks = list(chunks_of(manifests[version])) if version in manifests else []
        files = [version.file, *(chunk["file"] for chunk in chunks)]
        damage |= (own := {file: faults[file] for file in files if file in faults})
        facts: Sequence[object] = ["?"] * 4
        if manifest := manifests.get(version):
            with reading(catalog.manifests / version.file):
                saved = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(manifest["time"]))
            new = [chunk for chunk in chunks if chunk["file"].startswith(version.id)]
            facts = saved, len(manifest["dense"]), _size(new), _size(chunks)
        rows.append((version.step, *facts, "DAMAGED" if own else "verified"))
    text = _columns(rows)
    for version, manifest in list(manifests.items())[-1:]:
        with reading(catalog.manifests / version.file):
            text += f"\n\nAt step {version.step}:\n{_tables(manifest)}" * bool(manifest["tables"])
    return text, list(damage.values())
