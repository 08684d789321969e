"""The versions at one path: their names and manifests, and deleting what none of them needs."""

from __future__ import annotations

import contextlib
import json
import math
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from gradpipe.common import checks
from gradpipe.common.saved import Json, reading

from .manifest import MANIFEST, check_chunks, check_parts, checksum, parsed
from .places import IN_USE, Place

FORMAT = "gradpipe-checkpoints"
SECTIONS = MODEL, OPTIMIZER, OTHERS, WINDOW = "model", "optimizer", "others", "window"
_NAME = re.compile(r"([0-9a-f]{16})-step-(0|[1-9]\d{0,18})\.json")
_OURS = re.compile(r"[0-9a-f]{16}-\d+-(\d+\.safetensors|\w+\.note(\.tmp)?)")


def _serial(name: str) -> int:
    """A save's id, and so the name of each of its files, begins with its place in the order."""
    return int(name[:8], 16)


class Version(NamedTuple):
    id: str
    step: int

    @property
    def file(self) -> str:
        return f"{self.id}-step-{self.step}.json"


def _version_in(name: str) -> Version | None:
    return Version(match[1], int(match[2])) if (match := _NAME.fullmatch(name)) else None


def chunks_of(manifest: Json) -> Iterator[Json]:
    """All that a version lists, some of them twice."""
    for own in manifest["dense"]:
        yield from own
    for table in manifest["tables"].values():
        for part in table["parts"]:
            yield from part["chunks"]
            for save in part["recent"]:
                yield from save["chunks"]


class Catalog:
    def __init__(self, place: Place) -> None:
        self.place, self.manifests, self.chunks = place, place / "versions", place / "chunks"
        self._latest: tuple[Version, Json] | None = None
        self._needs: dict[Version, set[str]] = {}

    def versions(self) -> list[Version]:
        """In the order of their saving. A step that was saved again hides its earlier version."""
        by_step = {v.step: v for v in map(_version_in, sorted(self.manifests.sizes())) if v}
        if not by_step and MANIFEST in self.place.sizes():
            raise ValueError(
                f"{self.place} has a {MANIFEST}, as the folder of one table does. Open that with "
                "Table.load(), and give Checkpoints a folder of its own."
            )
        return sorted(by_step.values())

    def find(self, step: int | None, versions: list[Version]) -> Version | None:
        """Pick a step, or else the newest, among what `versions` listed."""
        if found := [version for version in versions if step in (None, version.step)]:
            return found[-1]
        if step is not None:
            steps = [version.step for version in versions]
            raise FileNotFoundError(f"{self.place} has no step {step}. Pass one of {steps}.")
        return None

    def next_id(self, versions: list[Version]) -> str:
        return f"{_serial(versions[-1].id) + 1 if versions else 0:08x}{secrets.token_hex(4)}"

    @contextlib.contextmanager
    def opened(self, version: Version) -> Iterator[Json]:
        """Its checked manifest. Where there are locks, its chunks stay meanwhile."""
        with self.manifests.pinned(version.file) as text:
            self._latest = version, self._checked(version, text)
            yield self._latest[1]

    def manifest(self, version: Version, name: str = "") -> Json:
        if self._latest is not None and self._latest[0] == version:
            return self._latest[1]
        return self._checked(version, self.manifests.read(name or version.file).tobytes())

    def _checked(self, version: Version, text: bytes) -> Json:
        with reading(self.manifests / version.file):
            manifest = parsed(text, FORMAT, "gradpipe's Checkpoints")
            if (manifest["save_id"], manifest["step"]) != version:
                raise ValueError("it has been renamed, and is the manifest of another version")
            checks.integer("its number of ranks", len(manifest["dense"]))
            for own in manifest["dense"]:
                check_chunks(own, SECTIONS)
            for table in manifest["tables"].values():
                check_parts(table["parts"])
                for save in (save for part in table["parts"] for save in part["recent"]):
                    check_chunks(save["chunks"], ("rows", "removed"))
        return manifest

    def publish(self, version: Version, content: Json) -> None:
        manifest = {"format": FORMAT, "save_id": version.id, "step": version.step, **content}
        manifest["crc32"] = checksum(manifest)
        self.manifests.publish(version.file, json.dumps(manifest).encode())
        self._latest = version, manifest

    def tidy(self, keep: int | None, alone: bool, spared: str = "") -> None:
        """Delete all but the last ``keep`` versions, and the chunks that none needs.

        Unless this saver is ``alone``, a chunk may be of another's save that has not appeared yet.
        That one cannot be older than all that are kept. ``spared`` is the id of a save under way.
        """
        kept = self.versions()[-(keep or 0) :]
        names = {version.file for version in kept}
        for name in self.manifests.sizes():
            older = _version_in(name) and kept and name < kept[-1].file and name not in names
            if older or (_version_in(name.removesuffix(IN_USE)) and name.endswith(IN_USE)):
                self.manifests.retire(name)
            elif alone and name.endswith(".tmp") and _version_in(name.removesuffix(".tmp")):
                self.manifests.delete([name])
        self.manifests.sync()
        needs, unknown = {}, -1
        for name in self.manifests.sizes():
            if version := _version_in(name.removesuffix(IN_USE)):
                try:
                    needs[version] = self._needs.get(version) or {
                        chunk["file"] for chunk in chunks_of(self.manifest(version, name))
                    }
                except ValueError:  # It may yet be mended, or be of a later release.
                    unknown = max(unknown, _serial(name))
        self._needs, needed = needs, set[str]().union(*needs.values())
        end = math.inf if alone else _serial(kept[0].id) if kept else 0
        self.chunks.delete(
            name
            for name in self.chunks.sizes().keys() - needed
            if _OURS.fullmatch(name) and unknown < _serial(name) < end and name[:16] != spared
        )
