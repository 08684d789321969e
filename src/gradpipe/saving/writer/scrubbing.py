"""Finding damaged chunks, so that later saves do not build on them.

A save cannot read all that it builds on, or it would cost as much as a full one. It verifies the
chunks whose files have been modified, and one stretch of the others, which is the next each time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from gradpipe.common.saved import Json
from gradpipe.saving.catalog import Catalog, Version
from gradpipe.saving.format import chunks
from gradpipe.saving.format.manifest import entries_in


def _verify(catalog: Catalog, entries: Iterable[Json]) -> bool:
    """Say whether these chunks are sound. `chunks.known_damage` lists those that are not."""
    are_sound = True
    for entry in entries:
        try:
            chunks.verified(catalog.chunks, entry)
        except ValueError:
            are_sound = False
    return are_sound


def _distinct_entries(manifest: Json) -> dict[str, Json]:
    return {entry["file"]: entry for entry in entries_in(manifest)}


def verify_modified(catalog: Catalog, version: Version) -> None:
    """Verify those of a version's chunks that are no older than its manifest."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        for saved_at in catalog.manifests.modified([version.file]).values():
            entries = _distinct_entries(catalog.manifest(version))
            times = catalog.chunks.modified(entries)
            _verify(catalog, [entries[name] for name, time in times.items() if time >= saved_at])


def verify_some(catalog: Catalog, version: Version) -> bool:
    """Verify one stretch of the chunks that a version has from earlier ones."""
    stretches: list[list[Json]] = [[]]
    size = 0
    for name, entry in sorted(_distinct_entries(catalog.manifest(version)).items()):
        if not name.startswith(version.id):
            if size >= chunks.CHUNK_BYTES // 2:
                stretches.append([])
                size = 0
            stretches[-1].append(entry)
            size += entry["bytes"]
    return _verify(catalog, stretches[version.serial % len(stretches)])
