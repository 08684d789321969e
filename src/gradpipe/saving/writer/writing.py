"""The one writer. It fixes the state at the call, and a thread of its own writes that version.

at the call:    take a turn -> capture each table
on the thread:  write the chunks -> the first rank publishes the manifest -> delete what is old
`Save.finish`:  wait, and tell all ranks the outcome
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gradpipe.common.saved import VERSION, Arrays, Json
from gradpipe.common.signals import Background, deliver
from gradpipe.saving.catalog import Catalog, Version
from gradpipe.saving.format import chunks, dense
from gradpipe.tables.stores.peers import Peers, on_first_rank, together
from gradpipe.tables.stores.protocol import Store

from . import scrubbing
from .chains import Link, Wishes, find_base
from .notes import FailedElsewhere, Notes

_WRITES_AT_ONCE = 4
_DENSE_SECONDS = 60.0  # Then a rank writes its dense state, whether or not the first has the same.


class SaveRequest(NamedTuple):
    """What goes into a version, and what happens to the others.

    Attributes:
        subject: What an error calls it.
        tables: Each table's names. Layers that share a table give it several.
        dense: Copies of all else, by section. The save takes them out as it writes them.
        extras: More keys for the manifest.
        keep: How many versions stay. With None, all do.
        check: Is given the folder's versions once it is this saver's turn, and may refuse them.
        last: A version whose dense chunks may be used again.
        advance: Is told the size of each chunk that has been written.
    """

    subject: str
    step: int
    tables: Mapping[Store, list[str]]
    wishes: Wishes
    dense: dict[str, Arrays]
    extras: Json
    keep: int | None
    check: Callable[[list[Version]], None]
    last: Version | None = None
    advance: Callable[[int], object] | None = None


class _Turn(NamedTuple):
    """What the first rank finds when it is this saver's turn, and tells the others."""

    save_id: str
    earlier: list[Version]
    is_alone: bool
    damaged_chunks: list[str]


class _Cancelled(Exception):
    pass


def _wait(event: threading.Event) -> None:
    while not event.wait(0.05):
        deliver()


class Save:
    """All ranks make one together, with signals held.

    Attributes:
        earlier: The versions that were in the folder when it was this saver's turn.
        found_damage: Whether, once it has finished, a chunk that it builds on has proved damaged.
    """

    def __init__(self, catalog: Catalog, peers: Peers | None, request: SaveRequest) -> None:
        self._catalog = catalog
        self._peers = peers
        self._request = request
        self._rank = 0 if peers is None else peers.rank
        self._ranks = 1 if peers is None else peers.size
        self._is_alone = False  # Whether a lock keeps other savers out.
        self._links: dict[str, Link] = {}
        self._reusable: list[Json] = []  # The entries of dense chunks that are there already.
        self._files: list[str] = []
        self._writes: collections.deque[Background[None]] = collections.deque()
        self._part: Json = {}
        self._all_parts: list[Json] | None = None  # Once `finish` has brought them.
        self._failure: BaseException | None = None
        self._part_is_written = threading.Event()
        self._thread_has_ended = threading.Event()
        self._is_cancelled = False
        self.finished = False
        self.found_damage = False
        with contextlib.ExitStack() as self._held, self._explaining_errors():
            turn = _Turn(*on_first_rank(peers, self._take_turn))
            self.version = Version(turn.save_id, request.step)
            self.earlier = list(itertools.starmap(Version, turn.earlier))
            _check_alike(together(peers, lambda: self._capture(turn)))
            self._held = self._held.pop_all()  # The thread lets go of the turn and the captures.
        self._notes = Notes(catalog.chunks, turn.save_id, self._rank)
        if self._ranks > 1 and threading.main_thread().is_alive():  # Else no thread may start.
            Background(functools.partial(self._notes.show_life, self._part_is_written))
        Background(self._run)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = (
                f"Cannot save {self._request.subject} to {self._catalog.place}: "
                f"{error.strerror or error}. What is in memory and the earlier versions are "
                "intact. Fix the cause and save again"
            )
            explained = OSError(error.errno, message) if error.errno else type(error)(message)
            raise explained from error

    # At the call

    def _take_turn(self) -> _Turn:
        """Wait for other savers, and look at what is there."""
        self._is_alone = self._held.enter_context(self._catalog.place.turn())
        versions = self._catalog.versions()
        self._request.check(versions)
        if versions and self._request.wishes.incremental:
            scrubbing.verify_modified(self._catalog, versions[-1])
        damaged = chunks.known_damage(self._catalog.chunks)
        return _Turn(self._catalog.next_id(versions), versions, self._is_alone, damaged)

    def _capture(self, turn: _Turn) -> Json:
        """Fix the moment for each table, and return what all ranks must have in common."""
        request = self._request
        usable: Any = self._catalog.chunks.sizes()
        sizes = collections.ChainMap(dict.fromkeys(turn.damaged_chunks, -1), usable)
        # Without locks, another saver may be deleting any but the newest.
        bases = self.earlier if turn.is_alone else self.earlier[-1:]
        if request.last in bases:
            with contextlib.suppress(ValueError, FileNotFoundError):
                entries = itertools.chain(*self._catalog.manifest(request.last)["dense"])
                self._reusable = [entry for entry in entries if chunks.are_there([entry], sizes)]
        common = {"the step": [request.step]}
        for store, (name, *_) in request.tables.items():
            table = store.local
            assert table is not None
            common[f"the table {name}"] = table.progress()
            if table.shard is None and self._rank:  # The first rank saves its copy for all.
                continue
            if table.shard not in (None, (self._rank, self._ranks)):
                raise ValueError(
                    f"The table {name} is sharded over other ranks than those that save. Give the "
                    "optimizer and all tables the same process_group."
                )
            base = find_base(self._catalog, bases, sizes, name, table)
            self._links[name] = Link(name, table, self.version.id, base, request.wishes)
            self._held.callback(self._links[name].close)
        return common

    # On its own thread

    def _run(self) -> None:
        may_be_published = False
        try:
            with self._explaining_errors():
                self._tidy(keep=None, spared=self.version.id)
                self._write_part()
                self._part_is_written.set()
                if not self._rank:
                    manifest = self._manifest()
                    may_be_published = True
                    self._catalog.publish(self.version, manifest)
                    if self._has_rival():
                        self._catalog.manifests.delete([self.version.file])
                        may_be_published = False
                        raise OSError(
                            "another job has saved there meanwhile, and where there are no locks, "
                            "each could delete the other's chunks. Give each job its own path"
                        )
        except BaseException as error:
            self._failure = error
            self._catalog.may_have_leftovers = True
            self._clean_up(may_be_published)
        finally:
            try:
                self._request.dense.clear()
                if self._failure is None:
                    self._catalog.may_have_leftovers |= self._ranks > 1  # They leave notes.
                    self._tidy(self._request.keep)
                    self._scrub()
                self._held.close()
            finally:
                self._part_is_written.set()
                self._thread_has_ended.set()

    def _has_rival(self) -> bool:
        """Say whether a version has appeared that the saver did not find at its turn.

        A saver deletes chunks only after it has published. So if there is no such version now,
        any that follows will see this one.
        """
        if self._is_alone or self._catalog.spares_new_chunks:
            return False
        found = {self.version, *self.earlier}
        newest_found = {version.step: version for version in self.earlier}
        return any(
            version not in found and version > newest_found.get(version.step, Version("", 0))
            for version in self._catalog.published()
        )

    def _scrub(self) -> None:
        with contextlib.suppress(OSError):
            if not self._rank:
                self.found_damage = not scrubbing.verify_some(self._catalog, self.version)

    def _tidy(self, keep: int | None, spared: str = "") -> None:
        with contextlib.suppress(OSError):  # The next save tries again.
            if not self._rank:
                self._catalog.tidy(keep, self._is_alone, spared)

    def _clean_up(self, may_be_published: bool) -> None:
        """Delete this rank's chunks, unless the manifest is there or a server may yet show it."""
        for write in self._writes:
            write.wait()
        with contextlib.suppress(OSError):
            if may_be_published and self._is_alone:
                may_be_published = self.version in self._catalog.versions()
            if not may_be_published:
                self._catalog.chunks.delete(self._files)
            if self._ranks > 1:
                self._notes.leave_failure()

    def _write_part(self) -> None:
        """Write this rank's chunks. The first one's dense ones go first, for all to use."""
        if self._rank:
            self._write_tables()
            dense_entries = self._write_dense()
        else:
            dense_entries = self._write_dense()
            self._write_tables()
        self._wait_for_writes()
        self._catalog.chunks.sync()
        tables = {name: link.part() for name, link in self._links.items()}
        self._part = {"dense": dense_entries, "tables": tables}
        if self._rank:
            self._notes.leave("part", self._part)

    def _write_dense(self) -> list[Json]:
        """Write the dense chunks that are not there yet, and return the entries of all."""
        sections = self._request.dense
        if not sections:
            return []
        reusable = self._reusable
        if self._rank:
            reusable = reusable + (self._notes.wait_for(0, "dense", _DENSE_SECONDS) or [])
        by_content = {(entry["content"], entry["sha256"]): entry for entry in reusable}
        entries = []
        for section in list(sections):
            for digest, arrays in dense.in_chunks(sections.pop(section)):
                entry = by_content.get((section, digest))
                if entry is None:
                    entry = {"content": section, "sha256": digest}
                    self._write(entry, arrays)
                entries.append(entry)
        if self._ranks > 1 and not self._rank:
            self._wait_for_writes()
            self._notes.leave("dense", entries)
        return entries

    def _write_tables(self) -> None:
        """Write the tables' chunks, and first the rows that updates have had to set aside."""
        unwritten = {link: link.new_chunks() for link in self._links.values()}
        while unwritten:
            size = 0  # Many small tables are ranked only once for each chunk's worth of bytes.
            for link in sorted(unwritten, key=lambda link: -link.backlog):
                chunk = next(unwritten[link], None)
                if chunk is None:
                    del unwritten[link]
                    continue
                size += sum(array.nbytes for array in chunk[1].values())
                self._write(*chunk)
                if size >= chunks.CHUNK_BYTES // 2:
                    break

    def _write(self, entry: Json, arrays: Arrays) -> None:
        if self._is_cancelled:
            raise _Cancelled
        name = f"{self.version.id}-{self._rank}-{len(self._files)}.safetensors"
        self._files.append(name)
        write = functools.partial(chunks.write, self._catalog.chunks, name, arrays, entry)
        self._writes.append(Background(write))
        self._wait_for_writes(but_for=_WRITES_AT_ONCE - 1)
        if self._request.advance is not None:
            self._request.advance(sum(array.nbytes for array in arrays.values()))

    def _wait_for_writes(self, but_for: int = 0) -> None:
        while len(self._writes) > but_for:
            self._writes.popleft().result()

    def _manifest(self) -> Json:
        """Collect all ranks' parts, and check that every chunk which they list is there."""
        noted = [self._notes.wait_for(rank, "part") for rank in range(1, self._ranks)]
        if self._is_cancelled:
            raise _Cancelled
        parts = self._all_parts or [self._part, *noted]
        needed = [entry for part in parts for entry in part["dense"]]
        tables = {}
        format_version = VERSION
        for store, names in self._request.tables.items():
            name = names[0]
            shards = [part["tables"][name] for part in parts if name in part["tables"]]
            tables[name] = {"names": names, "options": store.options.to_config(), "parts": shards}
            for shard in shards:
                needed += shard["chunks"]
                format_version = max(format_version, shard["header"]["version"])
        if not chunks.are_there(needed, self._catalog.chunks.sizes()):
            raise OSError(
                "some of its chunks are not there. All ranks must share the path, and where it has "
                "no locks, only one job may save to it"
            )
        return {
            "version": format_version,
            "time": round(time.time()),
            "dense": [part["dense"] for part in parts],
            "tables": tables,
            **self._request.extras,
        }

    # Afterwards

    def finish(self) -> None:
        """Wait until the version is there, or raise on every rank."""
        if self.finished:  # A signal's handler has done this.
            self._raise_failure()
            return
        _wait(self._part_is_written)
        try:
            if self._peers is not None:
                self._all_parts = together(self._peers, self._written_part)
                self._notes.stop_waiting()
        except BaseException:
            self.cancel()
            raise
        _wait(self._thread_has_ended)
        self.finished = True
        saved = False
        try:
            self.found_damage = any(together(self._peers, self._outcome))
            saved = True
        finally:
            self._drop_spent_cursors(saved)

    def _outcome(self) -> bool:
        """Raise the failure, if there was one, and else return `found_damage`."""
        self._raise_failure()
        return self.found_damage

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _written_part(self) -> Json:
        """Return this rank's part, or raise if it was this rank that failed, and so can say why."""
        if not isinstance(self._failure, FailedElsewhere):
            self._raise_failure()
        return self._part

    def _drop_spent_cursors(self, saved: bool) -> None:
        for link in self._links.values():
            link.drop_spent_cursor(saved)

    def cancel(self) -> None:
        """Give the save up. The version may still appear, whole."""
        if not self.finished:
            self.finished = True
            self._is_cancelled = True
            self._notes.stop_waiting()
            self._thread_has_ended.wait()
            self._drop_spent_cursors(saved=False)

    def finish_alone(self) -> None:
        """Wait for the version at exit, when the other ranks may be gone."""
        self._notes.is_alone = True
        self._thread_has_ended.wait()
        self.finished = True
        self._raise_failure()


def _check_alike(ranks: list[Json]) -> None:
    for what in sorted(set().union(*ranks)):
        if any(facts.get(what) != ranks[0].get(what) for facts in ranks):
            raise ValueError(
                f"The ranks differ in {what}, so no one version holds them all. Train and edit "
                "the same model on every rank, and call save() with the same step."
            )
