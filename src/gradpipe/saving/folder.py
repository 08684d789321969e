"""A checkpoint's folder, which any number of savers and readers may use at once.

Savers take turns. A reader never waits for them: it holds a shared lock on the manifest that it
opened, and a saver that finds it locked keeps it, with its chunks, under another name.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from gradpipe.common.file_locks import taking_turns, try_lock, unlock
from gradpipe.common.saved import Json

from .manifest import CHUNK_NAME, MANIFEST, chunks_of, read_manifest

_IN_USE = re.compile(r"[0-9a-f]{16}\.manifest\.old")
_OURS = re.compile(rf"{CHUNK_NAME.pattern}|[0-9a-f]{{16}}\.manifest\.tmp")
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)
_GRACE = 3600  # Without locks, the seconds for which a file may be another saver's or reader's.
_under_way: set[str] = set()  # The saves of this process. A signal's handler may start another.


def write_file(path: Path, pieces: Sequence[ndarray]) -> None:
    with open(path, "xb") as file:
        file.writelines(piece.data for piece in pieces)
        file.flush()
        os.fsync(file.fileno())


def sync(folder: Path) -> None:
    """Some file systems, and Windows, cannot sync a folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


@contextlib.contextmanager
def has_readers(manifest: Path) -> Iterator[bool]:
    """If it has none, none can begin meanwhile."""
    try:
        descriptor = os.open(manifest, os.O_RDWR)  # NFS locks only what may be written.
    except (FileNotFoundError, PermissionError):
        yield False
        return
    try:
        yield try_lock(descriptor) is False
    finally:
        unlock(descriptor)


def _tidy(folder: Path, alone: bool) -> None:
    """Delete the chunks that nobody needs: old ones, and those of failed saves."""
    with contextlib.suppress(OSError, ValueError):
        files, needed = list(folder.iterdir()), set()
        for file in files:
            if _IN_USE.fullmatch(file.name):
                with has_readers(file) as in_use:
                    if not in_use:
                        file.unlink()
                        continue
            elif file.name != MANIFEST:
                continue
            needed |= {chunk["file"] for chunk in chunks_of(read_manifest(folder, file.name))}
        for file in files:
            spare = file.name not in needed and file.name[:16] not in _under_way
            idle = alone or time.time() - file.stat().st_mtime > _GRACE
            if spare and idle and _OURS.fullmatch(file.name):
                file.unlink()


@contextlib.contextmanager
def turn_to_save(folder: Path) -> Iterator[str]:
    """Wait for other savers, and yield a new save's id."""
    folder.mkdir(parents=True, exist_ok=True)
    with taking_turns(folder / ".gradpipe.lock") as alone:
        _tidy(folder, alone)
        _under_way.add(save_id := secrets.token_hex(8))
        try:
            yield save_id
        finally:
            _under_way.discard(save_id)
            _tidy(folder, alone)


def publish(folder: Path, manifest: Json) -> None:
    """Make a save take effect."""
    draft, current = folder / f"{manifest['save_id']}.manifest.tmp", folder / MANIFEST
    write_file(draft, [np.frombuffer(json.dumps(manifest, indent=1).encode(), np.uint8)])
    sync(folder)
    with has_readers(current) as in_use:
        if in_use:
            with contextlib.suppress(OSError):  # Without hard links, its readers start again.
                os.link(current, draft.with_suffix(".old"))
        os.replace(draft, current)
    sync(folder)
