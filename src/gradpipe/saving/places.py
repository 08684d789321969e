"""Where files are kept: a local folder, or anything that fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.file_locks import has_readers, locked

IN_USE = ".old"  # The ending of a retired file that a reader still holds.
MAX_PINNED_BYTES = 256 << 20
# What a file system that cannot sync a folder answers, and Windows.
_NO_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM


class Place(ABC):
    """Files that are written once, under names that are never used again."""

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return the size of each of its files. A place that does not exist has none."""

    @abstractmethod
    def read(self, name: str) -> ndarray:
        """Return a file's bytes, as uint8."""

    @abstractmethod
    def write(self, name: str, pieces: Sequence[ndarray]) -> None: ...

    def publish(self, name: str, data: bytes) -> None:
        """Write a file that appears whole or not at all."""
        self.write(name, [np.frombuffer(data, np.uint8)])

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    def written_within(self, seconds: float) -> set[str]:
        """Name the files that are known to be younger than this."""
        return set()

    def sync(self) -> None:
        """Make the files that were written outlast a power cut."""
        return

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Wait for other savers. Yields whether they really are kept out."""
        yield False

    @contextlib.contextmanager
    def pinned(self, name: str) -> Iterator[bytes]:
        """Give a manifest's bytes. Where there are locks, `retire` keeps it meanwhile."""
        yield self.read(name).tobytes()

    def retire(self, name: str) -> None:
        """Delete a file, or if it is pinned, give it the ending `IN_USE`."""
        self.delete([name])


def write_file(path: Path, pieces: Sequence[ndarray]) -> None:
    with open(path, "xb") as file:
        file.writelines(piece.data for piece in pieces)
        file.flush()
        os.fsync(file.fileno())


def _check_pinned_size(file: Place, size: int) -> None:
    if size > MAX_PINNED_BYTES:
        raise ValueError(f"Cannot load {file}: it is far too large for a manifest.")


class Local(Place):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Local:
        return Local(self.path / name)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self.path) as files,
        ):
            for file in files:
                sizes[file.name] = -1  # It is going, and what replaces it may not be listed.
                with contextlib.suppress(FileNotFoundError):
                    sizes[file.name] = file.stat().st_size
        return sizes

    def read(self, name: str) -> ndarray:
        return np.fromfile(self.path / name, np.uint8)

    def write(self, name: str, pieces: Sequence[ndarray]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.path / name, pieces)

    def written_within(self, seconds: float) -> set[str]:
        recent = set()
        for name in self.sizes():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - (self.path / name).stat().st_mtime < seconds:
                    recent.add(name)
        return recent

    def publish(self, name: str, data: bytes) -> None:
        draft = f"{name}.tmp"
        try:
            super().publish(draft, data)
            os.replace(self.path / draft, self.path / name)
        finally:
            self.delete([draft])
        self.sync()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_NO_SYNC):
                raise

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / ".gradpipe.lock") as descriptor:
            yield descriptor is not None

    @contextlib.contextmanager
    def pinned(self, name: str) -> Iterator[bytes]:
        with locked(self.path / name, shared=True) as descriptor:
            source = self.path / name if descriptor is None else os.dup(descriptor)
            with open(source, "rb") as file:
                _check_pinned_size(self / name, os.fstat(file.fileno()).st_size)
                yield file.read()

    def retire(self, name: str) -> None:
        file = self.path / name
        with has_readers(file) as in_use:
            if not in_use:
                file.unlink(missing_ok=True)
            elif not name.endswith(IN_USE):
                os.replace(file, self.path / f"{name}{IN_USE}")


class Remote(Place):
    """Nothing is renamed or locked. An object store shows a file only once it is whole."""

    def __init__(self, system: Any, path: str, shown: str) -> None:
        self._system = system
        self._path = path.rstrip("/")
        self._shown = shown.rstrip("/")

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> Remote:
        return Remote(self._system, f"{self._path}/{name}", f"{self}/{name}")

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Make the client forget its listings, and turn its own kinds of error into OSError."""
        try:
            self._system.invalidate_cache()
            yield
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise OSError(f"{self} failed with {type(error).__name__}: {error}") from error

    def sizes(self) -> dict[str, int]:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            files = self._system.ls(self._path, detail=True)
            return {file["name"].rpartition("/")[2]: file["size"] for file in files}
        return {}

    def read(self, name: str) -> ndarray:
        with self._asking():
            return np.frombuffer(bytearray(self._system.cat_file(f"{self._path}/{name}")), np.uint8)

    def write(self, name: str, pieces: Sequence[ndarray]) -> None:
        path = f"{self._path}/{name}"
        data = b"".join(piece.data for piece in pieces)
        with self._asking():
            try:
                self._system.pipe_file(path, data)
            except FileNotFoundError:
                if hasattr(self._system, "split_path"):  # It has buckets, and would create one.
                    raise
                self._system.makedirs(self._path, exist_ok=True)
                self._system.pipe_file(path, data)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with self._asking(), contextlib.suppress(FileNotFoundError):
                self._system.rm_file(f"{self._path}/{name}")


def place_of(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Place:
    """Open a folder or a URL. ``options`` are for fsspec's client."""
    text = os.fsdecode(path)
    if not checks.is_remote(text):
        return Local(checks.local_path(path).absolute())
    fsspec = checks.optional_import("fsspec", "remote", "A URL")
    system, inside = fsspec.core.url_to_fs(text, **options or {})
    return Remote(system, inside, re.sub(r"(?<=//)[^/]*@", "", text))
