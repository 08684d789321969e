"""Where files are kept: a local folder, or anything that fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from gradpipe.common import checks, urls
from gradpipe.common.file_locks import has_readers, locked

IN_USE = ".old"  # The ending of a retired file that a reader still holds.
UNFINISHED = ".tmp"
MAX_PINNED_BYTES = 256 << 20
_PLAIN_ERRORS = FileNotFoundError, IsADirectoryError, PermissionError, TimeoutError, OSError
# What a file system that cannot sync a folder answers, and Windows.
_NO_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM


class Place(ABC):
    """Files that are written once, under names that are never used again."""

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """Return the size of each of its files. A place that does not exist has none."""

    def names(self) -> list[str]:
        return list(iter(self.sizes()))

    @abstractmethod
    def read(self, name: str) -> ndarray:
        """Return a file's bytes, as uint8."""

    @abstractmethod
    def write(self, name: str, pieces: Sequence[ndarray]) -> None: ...

    @abstractmethod
    def publish(self, name: str, data: bytes) -> None:
        """Write a file that is whole, unless one with the ending `UNFINISHED` is beside it."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    def modified(self, names: Iterable[str]) -> dict[str, float]:
        """Return the times at which these files were last written, as far as they are known."""
        return {}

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
    """Write a new file. It is no more open to others than one that is in the folder already."""
    mode = 0o666
    with os.scandir(path.parent) as siblings, contextlib.suppress(StopIteration, FileNotFoundError):
        mode = next(siblings).stat().st_mode & 0o666 | 0o600
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.writelines(piece.data for piece in pieces)
        file.flush()
        os.fsync(file.fileno())


def _check_pinned_size(file: Place, size: int) -> None:
    if size > MAX_PINNED_BYTES:
        raise ValueError(f"Cannot load {file}: it is far too large for a manifest.")


class _LocalSizes(Mapping[str, int]):
    """Looks only at the files that are asked for, since a folder may have thousands."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __getitem__(self, name: str) -> int:
        try:
            return os.stat(os.path.join(self._path, name)).st_size
        except (FileNotFoundError, NotADirectoryError):
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            yield from os.listdir(self._path)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Local(Place):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Local:
        return Local(self.path / name)

    def sizes(self) -> Mapping[str, int]:
        return _LocalSizes(self.path)

    def read(self, name: str) -> ndarray:
        return np.fromfile(self.path / name, np.uint8)

    def write(self, name: str, pieces: Sequence[ndarray]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.path / name, pieces)

    def modified(self, names: Iterable[str]) -> dict[str, float]:
        times = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                times[name] = os.path.getmtime(os.path.join(self.path, name))
        return times

    def publish(self, name: str, data: bytes) -> None:
        draft = name + UNFINISHED
        try:
            self.write(draft, [np.frombuffer(data, np.uint8)])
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


@contextlib.contextmanager
def _as_os_errors(url: str, place: str) -> Iterator[None]:
    """Turn a client's own kinds of error into OSError, and keep the URL's secrets out of all."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        is_plain = isinstance(error, OSError)
        text = str(error) if is_plain else f"{place} failed with {type(error).__name__}: {error}"
        if urls.shown(url) != url:  # Its causes may have them too.
            kind = next(
                kind for kind in _PLAIN_ERRORS if isinstance(error, kind) or kind is OSError
            )
            raise kind(urls.without_secrets(text, url)) from None
        if is_plain:
            raise
        raise OSError(text) from error


class Remote(Place):
    """Nothing is renamed or locked, and a file may be seen while it is half written."""

    def __init__(self, system: Any, path: str, shown: str, url: str) -> None:
        self._system = system
        self._path = path.rstrip("/")
        self._shown = shown.rstrip("/")
        self._url = url

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> Remote:
        return Remote(self._system, f"{self._path}/{name}", f"{self}/{name}", self._url)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        with _as_os_errors(self._url, self._shown):
            self._system.invalidate_cache()
            yield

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

    def publish(self, name: str, data: bytes) -> None:
        self.write(name + UNFINISHED, [np.zeros(0, np.uint8)])
        self.write(name, [np.frombuffer(data, np.uint8)])
        self.delete([name + UNFINISHED])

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
    try:
        system, inside = fsspec.core.url_to_fs(text, **options or {})
    except (ValueError, TypeError, OSError) as error:
        cause = urls.without_secrets(str(error), text)
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"Cannot open {urls.shown(text)}: {cause}") from None
    return Remote(system, inside, urls.shown(text), text)
