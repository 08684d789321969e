"""What ``gradpipe inspect`` says of a folder."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradpipe.common.saved import Json, reading

from .catalog import Catalog, OpenVersion, Version
from .format import chunks
from .format.manifest import OF_ONE_TABLE, entries_in
from .progress import progress_bar

Line = Sequence[object]


class Report(NamedTuple):
    text: str
    damage: list[str]


def describe(catalog: Catalog) -> Report:
    """Describe the versions and the newest one's tables. Every checksum is verified."""
    opened: dict[Version, OpenVersion] = {}
    faults: dict[str, str] = {}  # By file.
    with contextlib.ExitStack() as pins:
        versions = catalog.versions()
        for version in versions:
            try:
                opened[version] = pins.enter_context(catalog.opened(version))
            except (ValueError, FileNotFoundError) as error:
                faults[version.file] = str(error)
        faults |= _verify(list(opened.values()))
    newest = opened[max(opened)] if opened else None
    if newest is not None and newest.manifest.get(OF_ONE_TABLE):
        with reading(newest.source):
            return Report(_one_table(newest.manifest, not faults), list(faults.values()))

    lines: list[Line] = [("step", "saved (UTC)", "ranks", "written", "size", "checksums")]
    damage: dict[str, str] = {}
    remaining = catalog.versions()  # One that a saver has taken away meanwhile is not damaged.
    for version in sorted(set(versions) & set(remaining)):
        files = [version.file]
        facts: Line = ["?"] * 4
        if version in opened:
            files += [entry["file"] for entry in entries_in(opened[version].manifest)]
            facts = _facts_of(opened[version])
        its_faults = {file: faults[file] for file in files if file in faults}
        damage |= its_faults
        lines.append((version.step, *facts, "DAMAGED" if its_faults else "verified"))
    text = _in_columns(lines)
    if newest is not None and newest.manifest["tables"]:
        with reading(newest.source):
            text += f"\n\nAt step {newest.version.step}:\n{_tables(newest.manifest)}"
    return Report(text, list(damage.values()))


def _verify(versions: Sequence[OpenVersion]) -> dict[str, str]:
    """Say what is wrong with each chunk that is not as it was written."""
    entries = {e["file"]: e for opened in versions for e in entries_in(opened.manifest)}
    faults = {}
    with progress_bar("Verifying", chunks.total_bytes(entries.values())) as progress:
        for name, entry in entries.items():
            try:
                chunks.verified(versions[0].chunks, entry)
            except ValueError as error:
                faults[name] = str(error)
            progress.update(entry["bytes"])
    return faults


def _in_columns(lines: Sequence[Line]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*lines, strict=True)]
    texts = []
    for line in lines:
        cells = [str(cell).ljust(width) for cell, width in zip(line, widths, strict=True)]
        texts.append("  ".join(cells).rstrip())
    return "\n".join(texts)


def _size(entries: Iterable[Json]) -> str:
    size = sum({entry["file"]: entry["bytes"] for entry in entries}.values())
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} B"


def _facts_of(opened: OpenVersion) -> Line:
    manifest = opened.manifest
    with reading(opened.source):
        saved_at = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(manifest["time"]))
    entries = list(entries_in(manifest))
    written = [entry for entry in entries if entry["file"].startswith(opened.version.id)]
    return saved_at, len(manifest["dense"]), _size(written), _size(entries)


def _summary(table: Json) -> Json:
    headers = [part["header"] for part in table["parts"]]
    return {
        "rows": f"{sum(header['rows'] for header in headers):,}",
        "dim": headers[0]["dim"],
        "ids": next((header["kind"] for header in headers if header["kind"]), "none yet"),
        "optimizer state": ", ".join(slot["name"] for slot in headers[0]["slots"]) or "none",
        "shards": len(headers),
    }


def _tables(manifest: Json) -> str:
    lines: list[Line] = [("table", "rows", "dim", "ids", "optimizer state", "shards", "size")]
    for table in manifest["tables"].values():
        size = _size(entry for part in table["parts"] for entry in part["chunks"])
        names = [name if name.isprintable() else repr(name) for name in table["names"]]
        lines.append((", ".join(names), *_summary(table).values(), size))
    return _in_columns(lines)


def _one_table(manifest: Json, is_sound: bool) -> str:
    (table,) = manifest["tables"].values()
    header = table["parts"][0]["header"]
    entries = list(entries_in(manifest))
    facts = {
        "format version": manifest["version"],
        **_summary(table),
        "updates": f"{header['clock']:,}",
        "seed": header["seed"],
        "saves": len({entry["file"].split("-")[0] for entry in entries}),
        "size": f"{chunks.total_bytes(entries):,} bytes in {len(entries)} chunks",
    }
    for name, value in table["options"].items():
        facts.setdefault(name, json.dumps(value))
    facts["checksums"] = "all verified" if is_sound else "DAMAGED"
    return "\n".join(f"{name:<16} {value}" for name, value in facts.items())
