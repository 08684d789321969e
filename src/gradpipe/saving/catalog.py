"""The versions at one path: their names and manifests, and deleting what none of them needs."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

from gradpipe.common.saved import Json, reading

from .format.manifest import FORMAT, check_contents, checksum, entries_in, parsed
from .places import IN_USE, UNFINISHED, Local, Place

_MANIFEST_NAME = re.compile(r"([0-9a-f]{16})-step-(0|[1-9]\d{0,18})\.json")
_CHUNK_OR_NOTE = re.compile(r"[0-9a-f]{16}-\d+-(\d+\.safetensors|\w+\.note(\.tmp)?)")


class Version(NamedTuple):
    """A save's id begins with its serial number, and so does the name of each of its files."""

    id: str
    step: int

    @property
    def serial(self) -> int:
        return _serial(self.id)

    @property
    def file(self) -> str:
        return f"{self.id}-step-{self.step}.json"


class OpenVersion(NamedTuple):
    """A version that is being read.

    Attributes:
        source: Its manifest's path, for messages.
        chunks: Where the files that it lists are.
    """

    version: Version
    manifest: Json
    source: object
    chunks: Place
    is_newest: bool


def _serial(name: str) -> int:
    return int(name[:8], 16)


@functools.lru_cache(4096)
def _version_in(name: str) -> Version | None:
    match = _MANIFEST_NAME.fullmatch(name)
    return Version(match[1], int(match[2])) if match else None


class Catalog:
    """The versions at a place.

    Args:
        grace: Where there are no locks, the seconds for which a chunk that no version lists is
            kept, since another saver or a reader may need it.

    Attributes:
        may_have_leftovers: Whether `tidy` must look for unneeded chunks even if no version goes.
    """

    def __init__(self, place: Place, grace: float = 0) -> None:
        self.place = place
        self._grace = grace
        self.manifests = place / "versions"
        self.chunks = place / "chunks"
        self.may_have_leftovers = True
        self._last_read: tuple[Version, Json] | None = None
        self._files_by_version: dict[Version, set[str]] = {}

    def versions(self) -> list[Version]:
        """List them in the order of their saving. A step that was saved again hides the earlier."""
        by_step = {version.step: version for version in self.published()}
        return sorted(by_step.values())

    def published(self) -> list[Version]:
        """List all whose manifests are whole, also the hidden ones."""
        names = set(self.manifests.names())
        whole = sorted(name for name in names if name + UNFINISHED not in names)
        return [version for version in map(_version_in, whole) if version is not None]

    @property
    def spares_new_chunks(self) -> bool:
        """Whether savers that cannot take turns leave each other's chunks alone."""
        return bool(self._grace) and isinstance(self.place, Local)

    def find(self, step: int | None, versions: list[Version]) -> Version:
        """Pick a step, or else the newest, among what `versions` listed."""
        for version in reversed(versions):
            if step in (None, version.step):
                return version
        steps = [version.step for version in versions]
        raise FileNotFoundError(f"{self.place} has no step {step}. Pass one of {steps}.")

    def next_id(self, versions: list[Version]) -> str:
        serial = versions[-1].serial + 1 if versions else 0
        return f"{serial:08x}{secrets.token_hex(4)}"

    @contextlib.contextmanager
    def opened(self, version: Version, is_newest: bool = False) -> Iterator[OpenVersion]:
        """Read and check a manifest. Where there are locks, its chunks stay meanwhile."""
        with self.manifests.pinned(version.file) as text:
            manifest = self._checked(version, text)
            self._last_read = version, manifest
            source = self.manifests / version.file
            yield OpenVersion(version, manifest, source, self.chunks, is_newest)

    def cannot_open(self, version: Version, error: Exception) -> ValueError:
        return ValueError(f"Step {version.step} cannot be restored. {error}")

    def manifest(self, version: Version, file: str = "") -> Json:
        """Return a version's checked manifest, which may lie in another ``file`` than its own."""
        if self._last_read is not None and self._last_read[0] == version:
            return self._last_read[1]
        return self._checked(version, self.manifests.read(file or version.file).tobytes())

    def _checked(self, version: Version, text: bytes) -> Json:
        with reading(self.manifests / version.file):
            manifest = parsed(text)
            if (manifest["save_id"], manifest["step"]) != version:
                raise ValueError("it has been renamed, and is the manifest of another version")
            check_contents(manifest)
        return manifest

    def publish(self, version: Version, content: Json) -> None:
        """Make a version appear."""
        manifest = {"format": FORMAT, "save_id": version.id, "step": version.step, **content}
        manifest["crc32"] = checksum(manifest)
        self.manifests.publish(version.file, json.dumps(manifest).encode())
        self._last_read = version, manifest

    def tidy(self, keep: int | None, alone: bool, spared: str = "") -> None:
        """Delete all but the last ``keep`` versions, and the chunks that none needs.

        Unless this saver is ``alone``, a chunk may be of another's save that has not appeared yet.
        That one cannot be older than all that are kept. ``spared`` is the id of a save under way.
        """
        kept = self.versions()
        if keep is not None:
            kept = kept[-keep:]
        has_retired = self._retire_all_but(kept, alone)
        if not (has_retired or self.may_have_leftovers):
            return
        self.may_have_leftovers = not alone
        needed, last_unreadable = self._needed_files()
        first_unsafe: float = math.inf
        if not alone:
            first_unsafe = kept[0].serial if kept else 0
            needed |= self._recent(self.chunks, self.chunks.names())
        unneeded = []
        for name in set(self.chunks.names()) - needed:
            if not _CHUNK_OR_NOTE.fullmatch(name) or (spared and name.startswith(spared)):
                continue
            if last_unreadable < _serial(name) < first_unsafe:
                unneeded.append(name)
        self.chunks.delete(unneeded)

    def _recent(self, place: Place, names: list[str]) -> set[str]:
        """Find the files that a saver who is still at work may have written."""
        times = place.modified(names)
        return {name for name, at in times.items() if time.time() - at < self._grace}

    def _retire_all_but(self, kept: list[Version], alone: bool) -> bool:
        """Retire the older and the unfinished manifests, and say whether there were any others."""
        kept_files = {version.file for version in kept}
        others = sorted(set(self.manifests.names()) - kept_files)  # An ending comes after its file.
        for name in others:
            is_older = bool(kept) and name < kept[-1].file
            if _version_in(name):
                if is_older:
                    self.manifests.retire(name)
            elif _version_in(name.removesuffix(IN_USE)):
                self.manifests.retire(name)
            elif _version_in(name.removesuffix(UNFINISHED)):
                is_overtaken = kept and _serial(name) < kept[0].serial
                if alone or (is_overtaken and not self._recent(self.manifests, [name])):
                    self.manifests.delete([name])
        if others:
            self.manifests.sync()
        return bool(others)

    def _needed_files(self) -> tuple[set[str], int]:
        """Find the chunks that manifests list, and the serial of the last that cannot be read.

        That one may yet be mended, or be of a later release, so any chunk up to it may be needed.
        """
        files_by_version = {}
        last_unreadable = -1
        names = set(self.manifests.names())
        for name in names:
            version = _version_in(name.removesuffix(IN_USE))
            if version is None or name + UNFINISHED in names:
                continue
            if version in self._files_by_version:
                files_by_version[version] = self._files_by_version[version]
                continue
            try:
                entries = entries_in(self.manifest(version, name))
                files_by_version[version] = {entry["file"] for entry in entries}
            except ValueError:
                last_unreadable = max(last_unreadable, _serial(name))
        self._files_by_version = files_by_version
        return set[str]().union(*files_by_version.values()), last_unreadable
