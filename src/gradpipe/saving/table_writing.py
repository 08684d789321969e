"""Writing gradpipe's own format.

Chunks are never rewritten. A save adds new ones, and takes effect when the manifest is replaced.
Signals' handlers run between chunks. They may raise, change the table, or save it themselves.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from gradpipe.common.saved import Json
from gradpipe.common.signals import Background, deliver, held
from gradpipe.engine.contents import Contents
from gradpipe.engine.locks import set_aside
from gradpipe.engine.options import Options
from gradpipe.engine.snapshots import following
from gradpipe.tables.stores.peers import Peers, together

from . import folder as folders
from .chains import Link, are_there, write_chunk
from .manifest import CHUNK_NAME, FORMAT, MANIFEST, checksum, read_manifest
from .places import Local

_INTERRUPTED_TRIES = 3  # Then handlers wait, or ones that keep changing the table would never end.


def _manifest_in(folder: Path) -> Json | None:
    """What a save there would replace."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        return read_manifest(folder)
    if (folder / MANIFEST).exists() and not any(map(CHUNK_NAME.fullmatch, os.listdir(folder))):
        raise FileExistsError(
            f"{folder / MANIFEST} is not a gradpipe manifest, and saving would overwrite it. "
            "Save to an empty folder."
        )
    return None


class _Attempt:
    """One try at a save, in steps that all shards take together."""

    def __init__(self, table: Contents, peers: Peers | None, folder: Path) -> None:
        self.table, self.peers, self.folder = table, peers, folder
        self.rank = 0 if peers is None else peers.rank
        self.id = ""
        self.previous: Json | None = None

    def _begin(self, turn: contextlib.ExitStack) -> tuple[str, Json | None]:
        if self.rank:
            return "", None
        return turn.enter_context(folders.turn_to_save(self.folder)), _manifest_in(self.folder)

    def _base(self) -> tuple[str | None, list[Json]]:
        """Return the id and the chunks of the save that an incremental one can build on."""
        if not self.previous or self.previous["save_id"] not in self.table.changes.cursors:
            return None, []
        chunks = self.previous["parts"][self.rank]["chunks"]
        if not are_there(chunks, Local(self.folder).sizes()):
            return None, []
        return self.previous["save_id"], chunks

    def write_part(self, incremental: bool, interruptible: bool) -> Json | None:
        """Write this shard's chunks, and return its part of the manifest.

        Returns None if a handler has changed the table, or replaced the chunks that this builds on.
        """
        table = self.table
        head, revision, place = table.head, table.head.revision, Local(self.folder)
        link, writing = Link(table, *(self._base() if incremental else (None, []))), None
        try:
            for chunk in link.pending():
                name = f"{self.id}-{self.rank}-{len(link.chunks) - 1}.safetensors"
                if writing is not None:  # The disk has worked while this chunk was gathered.
                    writing.result()
                if interruptible and deliver():
                    same = table.head is head and head.revision == revision
                    if not (same and are_there(link.kept, place.sizes())):
                        return None
                writing = Background(functools.partial(write_chunk, place, name, chunk))
        finally:
            link.close()
            if writing is not None:
                writing.wait()
        assert writing is not None
        writing.result()
        return {"header": link.header, "chunks": link.chunks}

    def commit(self, options: Options, parts: list[Json | None]) -> None:
        manifest = {
            "format": FORMAT,
            "version": max(part["header"]["version"] for part in parts if part),
            "save_id": self.id,
            "options": options.to_config(),
            "parts": parts,
        }
        folders.publish(self.folder, {**manifest, "crc32": checksum(manifest)})

    def run(self, options: Options, incremental: bool, interruptible: bool) -> bool:
        peers = self.peers
        with contextlib.ExitStack() as turn:
            self.id, self.previous = together(peers, lambda: self._begin(turn))[0]
            turn.enter_context(self.table.lock)  # Not before: lookups go on while this one waits.
            parts = together(peers, lambda: self.write_part(incremental, interruptible))
            if None in parts:
                return False
            together(peers, lambda: None if self.rank else self.commit(options, parts))
            replaced = self.previous["save_id"] if self.previous else None
            following.mark(self.table, self.id, replaced)
        return True


def save(
    table: Contents, options: Options, peers: Peers | None, folder: Path, incremental: bool
) -> None:
    """Save a table, or with ``peers`` each one's shard. ``options`` are those of the whole."""
    with held, set_aside([table.lock]):
        try:
            for tries in range(_INTERRUPTED_TRIES + 1):
                if _Attempt(table, peers, folder).run(
                    options, incremental, tries < _INTERRUPTED_TRIES
                ):
                    return
        except OSError as error:
            message = (
                f"Cannot save a table to {folder}: {error.strerror or error}. The table and any "
                "earlier checkpoint there are intact. Fix the cause and save again"
            )
            raise (
                OSError(error.errno, message) if error.errno else type(error)(message)
            ) from error
