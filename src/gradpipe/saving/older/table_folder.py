"""The folders that ``Table.save`` wrote in release 0.1: one ``manifest.json`` beside its chunks."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from gradpipe.common.saved import Json, reading
from gradpipe.saving.catalog import Catalog, OpenVersion, Version
from gradpipe.saving.format.manifest import CHUNK_NAME, OF_ONE_TABLE, check_contents, parsed
from gradpipe.saving.places import Place

_MANIFEST = "manifest.json"
_FORMAT = "gradpipe-table"
_OTHER_FILES = re.compile(rf"{CHUNK_NAME.pattern}|[0-9a-f]{{16}}\.manifest\.(tmp|old)")
_ITS_VERSION = Version("0" * 16, 0)


def is_table_folder(place: Place) -> bool:
    return _MANIFEST in place.sizes()


class CatalogWithTableFolder(Catalog):
    """Lists such a folder's table as the only version, until a later ``Table.save`` replaces it."""

    def versions(self) -> list[Version]:
        is_older = is_table_folder(self.place)  # Asked first, since a save deletes it last.
        versions = super().versions()
        if is_older and not (versions and self.manifest(versions[-1]).get(OF_ONE_TABLE)):
            return [_ITS_VERSION]
        return versions

    @contextlib.contextmanager
    def opened(self, version: Version, is_newest: bool = False) -> Iterator[OpenVersion]:
        if version != _ITS_VERSION:
            with super().opened(version, is_newest) as opened:
                yield opened
            return
        source = self.place / _MANIFEST
        with self.place.pinned(_MANIFEST) as text:
            with reading(source):
                manifest = _as_version(parsed(text, _FORMAT))
                check_contents(manifest)
            yield OpenVersion(version, manifest, source, self.place, is_newest)


def _as_version(older: Json) -> Json:
    options = {"catch_up": False, "row_dtype": "float32", **older["options"]}
    parts = [{**part, "recent": []} for part in older["parts"]]
    table = {"names": ["table"], "options": options, "parts": parts}
    return {
        "version": older["version"],
        "dense": [[]],
        "tables": {"table": table},
        OF_ONE_TABLE: True,
    }


def delete_table_folder(place: Place) -> None:
    """Delete such a table's files, once a version has replaced it. Another program's stay."""
    names = place.names()
    others = [name for name in names if _OTHER_FILES.fullmatch(name)]
    if others:
        place.delete([_MANIFEST, *others])
