"""Saving one version. The state is fixed at the call, and a thread of its own writes it.

That thread uses no collective, since the ranks go on training. They leave notes among the chunks
instead, from which the first rank makes the manifest. `Save.finish` tells all ranks the outcome.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradpipe.common.saved import VERSION, Arrays, Json
from gradpipe.common.signals import Background, deliver
from gradpipe.engine.contents import Contents
from gradpipe.engine.snapshots import following
from gradpipe.tables.stores.peers import Peers, together
from gradpipe.tables.stores.protocol import Store

from . import dense
from .catalog import Catalog, Version
from .chains import Chunk, Link, are_there, write_chunk

_WRITES_AT_ONCE = 4
_MOST_RECENT = 32  # Saves whose changes a version lists for followers.
_DENSE_SECONDS = 60.0  # Then a rank writes its dense state, whether or not the first has the same.
_EXIT_SECONDS = 600.0


class State(NamedTuple):
    """``dense`` has copies, by section. Layers that share a table give it several names.

    ``fields`` has those of each layer of several, in order: see `field_order`.
    """

    tables: Mapping[Store, list[str]]
    fields: Mapping[str, Sequence[str]]
    dense: Mapping[str, Arrays]
    holding: bool


class _Table(NamedTuple):
    contents: Contents
    link: Link
    after: str | None  # The id of the save that it builds on.
    recent: list[Json]


class _Cancelled(Exception):
    pass


class _FailedElsewhere(OSError):
    pass


def cursor_name(save_id: str, table: str) -> str:
    return f"{save_id}/{table}"


def _wait(event: threading.Event) -> None:
    while not event.wait(0.05):
        deliver()


class Save:
    """All ranks make one together, with signals held.

    Args:
        last: A version whose dense files may be used again.
        check: Is given the folder's versions once it is this saver's turn, and may refuse them.

    Attributes:
        earlier: The versions that were in the folder then.
    """

    def __init__(
        self,
        catalog: Catalog,
        peers: Peers | None,
        step: int,
        keep: int | None,
        state: State,
        last: Version | None,
        check: Callable[[list[Version]], None],
    ) -> None:
        self._catalog, self._peers, self._keep = catalog, peers, keep
        self._rank, self._ranks = (0, 1) if peers is None else (peers.rank, peers.size)
        self._tables: dict[str, _Table] = {}
        self._dense, self._borrowed = dict(state.dense), list[Json]()
        self._described = {
            names[0]: {"names": names, "options": store.options.to_config()}
            for store, names in state.tables.items()
        }
        self._fields_by_layer = state.fields
        self._files: list[str] = []
        self._writes: collections.deque[Background[None]] = collections.deque()
        self._part: Json = {}
        self._parts: list[Json] | None = None
        self._failure: BaseException | None = None
        self._written, self._done, self._news = (threading.Event() for _ in range(3))
        self._cancelled, self._alone, self._deadline = False, False, math.inf
        self.version, self.finished = Version("", step), False
        with contextlib.ExitStack() as stack, self._explained():
            self._stack = stack
            save_id, known = together(peers, lambda: self._begin(check))[0]
            self.version = Version(save_id, step)
            self.earlier = list(itertools.starmap(Version, known))
            _check_alike(together(peers, lambda: self._capture(state, self.earlier, last)))
            self._stack = stack.pop_all()
        Background(self._run)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = (
                f"Cannot save step {self.version.step} to {self._catalog.place}: "
                f"{error.strerror or error}. The model and the earlier versions are intact. Fix "
                "the cause and save again"
            )
            raise (
                OSError(error.errno, message) if error.errno else type(error)(message)
            ) from error

    # At the call

    def _begin(self, check: Callable[[list[Version]], None]) -> tuple[str, list[Version]]:
        if self._rank:
            return "", []
        self._alone = self._stack.enter_context(self._catalog.place.turn())
        versions = self._catalog.versions()
        check(versions)
        return self._catalog.next_id(versions), versions

    def _capture(self, state: State, versions: list[Version], last: Version | None) -> Json:
        """Returns what all ranks must have in common."""
        sizes, common = self._catalog.chunks.sizes(), {"the step": [self.version.step]}
        if last in versions:
            with contextlib.suppress(ValueError, FileNotFoundError):
                every = itertools.chain(*self._catalog.manifest(last)["dense"])
                self._borrowed = [entry for entry in every if are_there([entry], sizes)]
        for store, (name, *_) in state.tables.items():
            contents = store.contents
            assert contents is not None
            head, copied = contents.head, contents.shard is None
            common[f"the table {name}"] = [head.clock, *[head.count, contents.edits] * copied]
            if copied and self._rank:
                continue
            if contents.shard not in (None, (self._rank, self._ranks)):
                raise ValueError(
                    f"The table {name} is sharded over other ranks than those that save. Give the "
                    "optimizer and all tables the same process_group."
                )
            after, base = self._base(name, contents, versions, sizes)
            since = None if after is None else cursor_name(after, name)
            with contents.lock:
                link = Link(contents, since, base["chunks"], followed=True, waiting=state.holding)
                self._stack.callback(link.close)
                following.mark(contents, cursor_name(self.version.id, name))
            whole = all(are_there(save["chunks"], sizes) for save in base["recent"])
            after = after if link.has_base else None
            self._tables[name] = _Table(contents, link, after, base["recent"] * whole)
        return common

    def _base(
        self, name: str, table: Contents, versions: list[Version], sizes: Mapping[str, int]
    ) -> tuple[str | None, Json]:
        """The latest version that this table saved or loaded, and its part there."""
        for version in reversed(versions):
            if cursor_name(version.id, name) in table.changes.cursors:
                with contextlib.suppress(ValueError, FileNotFoundError, KeyError):
                    parts = self._catalog.manifest(version)["tables"][name]["parts"]
                    if are_there((part := parts[(table.shard or (0,))[0]])["chunks"], sizes):
                        return version.id, part
        return None, {"chunks": [], "recent": []}

    # On its own thread

    def _run(self) -> None:
        publishing = False
        try:
            with self._explained():
                self._tidy(None, self.version.id)
                self._write_part()
                self._written.set()
                if not self._rank:
                    content, publishing = self._collected(), True
                    self._catalog.publish(self.version, content)
        except BaseException as error:
            self._failure = error
            for write in self._writes:
                write.wait()
            with contextlib.suppress(OSError):
                self._catalog.chunks.delete([] if publishing else self._files)
                if self._ranks > 1:
                    self._leave("failed", None)
        finally:
            try:
                self._dense = {}
                if self._failure is None:
                    self._tidy(self._keep)
                self._stack.close()
            finally:
                self._written.set()
                self._done.set()

    def _tidy(self, keep: int | None, spared: str = "") -> None:
        with contextlib.suppress(OSError):  # The next save tries again.
            if not self._rank:
                self._catalog.tidy(keep, self._alone, spared)

    def _write(self, chunk: Chunk) -> None:
        name = f"{self.version.id}-{self._rank}-{len(self._files)}.safetensors"
        if self._cancelled:
            raise _Cancelled
        self._files.append(name)
        self._writes.append(Background(lambda: write_chunk(self._catalog.chunks, name, chunk)))
        self._settle(_WRITES_AT_ONCE - 1)

    def _settle(self, left: int = 0) -> None:
        while len(self._writes) > left:
            self._writes.popleft().result()

    def _write_dense(self) -> list[Json]:
        known = self._borrowed + (self._note_of_the_first() if self._rank else [])
        by_content, entries = {(e["content"], e["sha256"]): e for e in known}, []
        for section in list(self._dense):
            for digest, arrays in dense.in_files(self._dense.pop(section)):
                if (entry := by_content.get((section, digest))) is None:
                    entry = {"content": section, "sha256": digest}
                    self._write(Chunk(entry, arrays))
                entries.append(entry)
        if self._ranks > 1 and not self._rank:
            self._settle()
            self._leave("dense", entries)
        return entries

    def _write_rows(self) -> None:
        """First those that updates have had to set aside."""
        pending = {table.link: table.link.pending() for table in self._tables.values()}
        while pending:
            link = max(pending, key=lambda link: link.backlog)
            if (chunk := next(pending[link], None)) is None:
                del pending[link]
            else:
                self._write(chunk)

    def _write_part(self) -> None:
        if self._rank:
            self._write_rows()
        entries = self._write_dense()
        if not self._rank:
            self._write_rows()
        self._settle()
        self._catalog.chunks.sync()
        tables = {}
        for name, (_, link, after, recent) in self._tables.items():
            saves = [*recent, {"after": after, "chunks": link.changes}] if after else []
            recent = saves[-min(self._keep or _MOST_RECENT, _MOST_RECENT) :]
            tables[name] = {"header": link.header, "chunks": link.chunks, "recent": recent}
        self._part = {"dense": entries, "tables": tables}
        if self._rank:
            self._leave("part", self._part)

    def _note(self, rank: int, kind: str) -> str:
        return f"{self.version.id}-{rank}-{kind}.note"

    def _leave(self, kind: str, content: object) -> None:
        """An empty note needs no room on the disk."""
        data = b"" if content is None else json.dumps(content).encode()
        self._catalog.chunks.publish(self._note(self._rank, kind), data)

    def _await(self, rank: int, kind: str, seconds: float = math.inf) -> Any:
        """That rank's note. None after that time, or if `finish` has brought all parts."""
        chunks, pause, end = self._catalog.chunks, 0.002, time.monotonic() + seconds
        while self._parts is None and time.monotonic() < end:
            with contextlib.suppress(FileNotFoundError):
                return json.loads(chunks.read(self._note(rank, kind)).tobytes())
            with contextlib.suppress(FileNotFoundError):
                chunks.read(self._note(rank, "failed"))
                raise _FailedElsewhere(f"it failed on rank {rank}")
            if self._cancelled:
                raise _Cancelled
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"rank {rank} never wrote its part")
            self._news.wait(pause := min(1.5 * pause, 0.5))
        return None

    def _note_of_the_first(self) -> list[Json]:
        return self._await(0, "dense", _DENSE_SECONDS) or []

    def _collected(self) -> Json:
        parts = [self._part, *(self._await(rank, "part") for rank in range(1, self._ranks))]
        parts = self._parts or parts
        tables: dict[str, Json] = {
            name: {**own, "parts": [p["tables"][name] for p in parts if name in p["tables"]]}
            for name, own in self._described.items()
        }
        shards = [part for table in tables.values() for part in table["parts"]]
        needed = [chunk for part in shards for chunk in part["chunks"]]
        needed += [entry for part in parts for entry in part["dense"]]
        if self._cancelled:
            raise _Cancelled
        if not are_there(needed, self._catalog.chunks.sizes()):
            raise OSError(
                "some of its chunks are not there. All ranks must share the path, and where it has "
                "no locks, only one job may save to it"
            )
        return {
            "version": max((part["header"]["version"] for part in shards), default=VERSION),
            "time": round(time.time()),
            "dense": [part["dense"] for part in parts],
            "tables": tables,
            "fields": self._fields_by_layer,
        }

    # Afterwards

    def _outcome(self) -> Json:
        if self._failure is not None:
            raise self._failure
        return self._part

    def _own_outcome(self) -> Json:
        """The rank that failed first can say why."""
        return {} if isinstance(self._failure, _FailedElsewhere) else self._outcome()

    def finish(self) -> None:
        """Wait until the version is there, or raise on every rank."""
        if self.finished:  # A signal's handler has done this.
            self._outcome()
            return
        _wait(self._written)
        try:
            if self._peers is not None:
                self._parts = together(self._peers, self._own_outcome)
                self._news.set()
        except BaseException:
            self.cancel()
            raise
        _wait(self._done)
        self.finished, saved = True, False
        try:
            saved = bool(together(self._peers, lambda: self._outcome() and None))
        finally:
            self._drop_cursors(saved)

    def _drop_cursors(self, saved: bool) -> None:
        for name, table in self._tables.items():
            with table.contents.lock:
                spent = table.after if saved else self.version.id
                table.contents.changes.drop(cursor_name(spent or "", name))

    def cancel(self) -> None:
        """The version may still appear, whole."""
        if not self.finished:
            self._cancelled = self.finished = True
            self._news.set()
            self._done.wait()
            self._drop_cursors(False)

    def finish_alone(self) -> None:
        """At exit, when the other ranks may be gone."""
        self._deadline = time.monotonic() + _EXIT_SECONDS
        self._done.wait()
        self.finished = True
        self._outcome()


def _check_alike(ranks: list[Json]) -> None:
    for what in sorted(set().union(*ranks)):
        if any(own.get(what) != ranks[0].get(what) for own in ranks):
            raise ValueError(
                f"The ranks differ in {what}, so no one version holds them all. Train and edit "
                "the same model on every rank, and call save() with the same step."
            )
