"""What both front ends' ``Checkpoints`` do."""

from __future__ import annotations

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.common.signals import deliver, held
from gradpipe.engine.locks import set_aside
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.engine.table import LocalTable, Revision
from gradpipe.ids.keys import join_strings, split_strings
from gradpipe.tables.stores.peers import Peers, on_first_rank, own_result, together
from gradpipe.tables.stores.protocol import Store

from . import dense, field_order
from .catalog import Catalog, OpenVersion, Version
from .chains import Wishes, cursor_name
from .exiting import finish_at_exit
from .familiar import familiar_to
from .manifest import MODEL, OF_ONE_TABLE, OPTIMIZER, OTHERS, WINDOW
from .older.table_folder import is_table_folder
from .places import place_of
from .reading import check_chunks_are_there, listed, read_version, saved_parts
from .writing import Save, SaveRequest

_POLL_SECONDS = 0.05
_MOST_FOLLOWED = 32  # Saves whose changes a version lists for followers.


class _Followed(NamedTuple):
    """The version whose rows a table had, and its revision then, to tell that it still has."""

    save_id: str
    revision: Revision


class _Staged(NamedTuple):
    """A version that has been read and checked. Only the optimizer's change can still refuse."""

    optimizer: Change
    others: list[Change]


def checked_step(step: Any) -> int:
    """Check a step, which may be a framework's counter."""
    number = step.cpu() if hasattr(step, "is_cuda") else step
    number = number.numpy() if hasattr(number, "numpy") else number
    number = number[()] if isinstance(number, np.ndarray) else number
    checks.integer("step", number, 0, 2**63 - 1)
    return int(number)


def check_fit(saved: Mapping[str, Any], wanted: Mapping[str, Any], whole: bool) -> None:
    """Compare shapes by name, of which None fits any. Unless ``whole``, some may be left over."""
    if missing := [name for name in wanted if name not in saved]:
        raise ValueError(
            f"it lacks {missing[:5]}, which the model has. Build the model that was saved"
        )
    if whole and (unused := [name for name in saved if name not in wanted]):
        raise ValueError(
            f"it has {unused[:5]}, which the model lacks. Build the model that was saved"
        )
    for name, shape in wanted.items():
        if None not in (shape, saved[name]) and tuple(shape) != tuple(saved[name]):
            raise ValueError(
                f"its {name} has shape {tuple(saved[name])}, but the model's has {tuple(shape)}. "
                "Build the model that was saved"
            )


class BaseCheckpoints(ABC):
    def __init__(
        self,
        path: str | os.PathLike[str],
        model: object,
        keep: int | None,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
        sections: Collection[str],
    ) -> None:
        if keep is not None:
            checks.integer("keep", keep)
        checks.choice("overwrite", overwrite, (False, True))
        self._familiar = familiar_to(model)
        self._overwrite = overwrite
        self._catalog = Catalog(place_of(path, storage_options))
        self._keep = keep
        self._sections = sections
        self._resumes = OPTIMIZER in sections
        self._pending: Save | None = None
        self._last: Version | None = None
        self._followed: dict[Store, _Followed] = {}
        self._lock = threading.RLock()

    # A front end's

    @abstractmethod
    def _stores(self) -> dict[str, Store]:
        """Return by layer the tables whose rows are in this process."""

    @abstractmethod
    def _fields_by_layer(self) -> dict[str, list[str]]:
        """List the fields of each layer of several, by the prefix of their names in `_stores`."""

    @abstractmethod
    def _gives_fields_by_name(self, prefix: str) -> bool:
        """Say whether the order of that layer's fields is of no account."""

    @abstractmethod
    def _state(self, section: str) -> Arrays:
        """Copy one section of the state, without those tables."""

    @abstractmethod
    def _staged(self, section: str, arrays: Arrays) -> Change:
        """Check what `_state` gave. Only the optimizer's may still be refused by the change."""

    @abstractmethod
    def _remote_snapshots(self, arrays: Arrays) -> dict[Store, Arrays]:
        """Find what a model's saved state says about each table whose rows are on a server."""

    @abstractmethod
    def _peers(self) -> Peers | None: ...

    @abstractmethod
    def _holding(self) -> bool:
        """Say whether the optimizer has a partly filled window."""

    # The user's

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._catalog.place)!r}, keep={self._keep})"

    @property
    def steps(self) -> list[int]:
        """Those of the versions that are there, in the order in which they were saved."""
        return [version.step for version in self._catalog.versions()]

    def save(self, step: SupportsIndex, *, wait: bool = True) -> None:
        """Save the present state as the newest version, in place of any with this ``step``.

        With ``wait=False`` it is written while training goes on. A failure is then raised by the
        next `save`, `restore` or `wait`, or at exit. Unless ``overwrite`` was given, it raises
        ``FileExistsError`` if the folder has versions that this model has neither saved nor found
        there at a `restore`.
        """
        number = checked_step(step)
        with self._one_call_at_a_time():
            self._finish_pending()
            peers = self._peers()
            request = own_result(peers, lambda: self._request(number))
            save = Save(self._catalog, peers, request)
            self._pending = save
            self._familiar.add(self._catalog.place, [save.version], save.earlier)
            if not finish_at_exit(save) or wait:
                try:
                    self._finish(save)
                except BaseException:
                    save.cancel()
                    if self._pending is save:
                        self._pending = None
                    raise

    def wait(self) -> None:
        """Return once the last `save` has been written, or raise its failure."""
        with self._one_call_at_a_time():
            self._finish_pending()

    def _check_versions(self, present: list[Version]) -> None:
        if not present:
            self._refuse_table_folder()
        if not self._overwrite:
            self._familiar.check(present)

    def _refuse_table_folder(self) -> None:
        if is_table_folder(self._catalog.place):
            raise self._of_one_table()

    def _of_one_table(self) -> ValueError:
        return ValueError(
            f"{self._catalog.place} is the folder of one table. Open that with Table.load(), and "
            "give Checkpoints a folder of its own."
        )

    def take_over_folder(self, same_run: bool) -> int:
        """Make sure, without restoring, that a callback can save, and return the newest step or 0.

        If other means have resumed the ``same_run`` that saved there, its versions are the model's.

        :meta private:
        """
        place = self._catalog.place
        present = listed(self._catalog, self._peers())
        if same_run:
            self._familiar.add(place, present, present)
        try:
            on_first_rank(self._peers(), lambda: self._check_versions(present))
        except FileExistsError:
            raise FileExistsError(
                f"{place} has versions up to step {present[-1].step} that this model has neither "
                "saved nor restored from, and new ones would push them out. Let a new callback "
                "restore them with resume=True, use another folder, or pass overwrite=True to give "
                "them up."
            ) from None
        return present[-1].step if present else 0

    @contextlib.contextmanager
    def _one_call_at_a_time(self) -> Iterator[None]:
        """Keep other threads' calls out, and leave the tables' locks free for the writer."""
        with held, set_aside(store.lock for store in self._stores().values()):
            while not self._lock.acquire(timeout=_POLL_SECONDS):
                deliver()
            try:
                yield
            finally:
                self._lock.release()

    def _finish_pending(self) -> None:
        while self._pending is not None:
            self._finish(self._pending)

    def _finish(self, save: Save) -> None:
        try:
            save.finish()
            self._last = save.version
        finally:
            if save.finished and self._pending is save:
                self._pending = None

    def _tables(self) -> dict[Store, list[str]]:
        tables: dict[Store, list[str]] = {}
        for name, store in self._stores().items():
            tables.setdefault(store, []).append(name)
        return {store: sorted(names) for store, names in tables.items()}

    def _request(self, step: int) -> SaveRequest:
        """Copy all of the present state that is not in a table."""
        tables = self._tables()
        holding = self._holding()
        sections = {section: self._state(section) for section in self._sections}
        for store, (name, *_) in tables.items():
            if holding and store.replicated and store.space.kind == "string":
                with store.lock:  # Each rank's window has strings of its own.
                    text, lengths = join_strings(store.space.waiting())
                sections.setdefault(WINDOW, {}).update({f"{name}:text": text, name: lengths})
        followed_saves = min(self._keep or _MOST_FOLLOWED, _MOST_FOLLOWED)
        return SaveRequest(
            subject=f"step {step}",
            step=step,
            tables=tables,
            wishes=Wishes(True, followed_saves, with_waiting_strings=holding),
            dense=sections,
            extras={"fields": self._fields_by_layer()},
            keep=self._keep,
            check=self._check_versions,
            last=self._last,
        )

    def restore(self, step: SupportsIndex | None = None) -> int | None:
        """Load a version, by default the newest, and return its step. None if there is none yet.

        Without an optimizer it takes only weights and rows, and each later call reads only what has
        changed. A version that is damaged, or does not fit the model, raises and changes nothing.
        """
        number = None if step is None else checked_step(step)
        with self._one_call_at_a_time():
            self._finish_pending()
            peers = self._peers()
            found = read_version(self._catalog, peers, number, self._stage)
            if found is None:
                on_first_rank(peers, self._refuse_table_folder)
                return None
            self._apply(found.version, found.result, peers)
            self._familiar.add(self._catalog.place, found.present, found.present)
            return found.version.step

    def _apply(self, version: Version, staged: _Staged, peers: Peers | None) -> None:
        """Make the changes. If one rank refuses the optimizer's state, the others take it back."""
        before = self._state(OPTIMIZER) if peers and self._resumes else None
        try:
            together(peers, staged.optimizer)
        except ValueError:
            if before is not None:
                take_back = self._staged(OPTIMIZER, before)
                take_back()
            raise
        self._followed = {}
        for change in staged.others:
            change()
        self._last = version
        if not self._resumes:
            for store in self._tables():
                self._followed[store] = _Followed(version.id, _local(store).revision)

    def _stage(self, opened: OpenVersion) -> _Staged:
        """Read and check all of a version, before any of it replaces what the model has."""
        manifest = opened.manifest
        if manifest.get(OF_ONE_TABLE):
            raise self._of_one_table()
        with reading(opened.source):
            self._check_field_order(manifest)
        peers = self._peers()
        by_rank = manifest["dense"]
        entries = by_rank[peers.rank if peers and peers.size == len(by_rank) else 0]
        optimizer = self._stage_dense(OPTIMIZER, opened, entries) if self._resumes else _nothing
        changes = []
        for section in (OTHERS, MODEL):
            if section in self._sections:
                changes.append(self._stage_dense(section, opened, entries))
        changes += self._stage_tables(opened)
        if self._resumes:
            changes.append(self._stage_window(opened, entries))
        return _Staged(optimizer, changes)

    def _check_field_order(self, manifest: Json) -> None:
        for prefix, fields in self._fields_by_layer().items():
            saved = field_order.reordered(manifest, prefix, fields)
            if saved is not None and not self._gives_fields_by_name(prefix):
                raise field_order.wrong_order(prefix, saved, fields)

    def _stage_dense(self, section: str, opened: OpenVersion, entries: list[Json]) -> Change:
        following = section == MODEL and self._last is not None and not self._resumes
        present = self._state(section) if following else {}
        arrays = dense.read(opened.chunks, _of_section(entries, section), present)
        if arrays is None and section != MODEL:
            raise ValueError(
                f"It was saved without {section}=, so training cannot go on where it stopped. To "
                f"start from what it has, restore it with a Checkpoints that has no {section}=."
            )
        if arrays is None and following:
            return _nothing
        with reading(opened.source):
            change = self._staged(section, arrays or {})
            remote = self._remote_snapshots(arrays or {}) if section == MODEL else {}
        for store, snapshot in remote.items():
            store.check_snapshot(snapshot, exactly=not opened.is_newest)
        return change

    def _stage_tables(self, opened: OpenVersion) -> list[Change]:
        saved = opened.manifest["tables"]
        tables = self._tables()
        with reading(opened.source):
            saved_as = {name: first for first, table in saved.items() for name in table["names"]}
            check_fit(dict.fromkeys(saved_as), dict.fromkeys(self._stores()), self._resumes)
            for names in tables.values():
                if len({saved_as[name] for name in names}) > 1:
                    raise ValueError(f"{names} had tables of their own. Do not share one here")
        changes = []
        to_load_whole = {}
        for store, names in tables.items():
            name = saved_as[names[0]]
            change = self._stage_changed_rows(store, opened, saved[name])
            if change is None:
                to_load_whole[store] = name
            else:
                changes.append(change)
        if to_load_whole:
            check_chunks_are_there(opened, [saved[name] for name in to_load_whole.values()])
        for store, name in to_load_whole.items():
            parts = saved_parts(opened, saved[name])
            cursor = cursor_name(opened.version.id, name)
            changes.append(_local(store).stage(parts, self._resumes, cursor))
        return changes

    def _stage_changed_rows(self, store: Store, opened: OpenVersion, table: Json) -> Change | None:
        """Read only what a table lacks, if it still has the rows of a version that leads here."""
        followed = self._followed.get(store)
        if followed is None or followed.revision != _local(store).revision:
            return None
        if followed.save_id == opened.version.id:
            return _nothing
        return _local(store).stage_changes(saved_parts(opened, table), followed.save_id)

    def _stage_window(self, opened: OpenVersion, entries: list[Json]) -> Change:
        arrays = dense.read(opened.chunks, _of_section(entries, WINDOW), {}) or {}
        waiting = {}
        with reading(opened.source):
            for name, store in self._stores().items():
                if name in arrays:
                    lengths = arrays[name].astype(np.int64)
                    waiting[store] = split_strings(arrays[f"{name}:text"], lengths)

        def remember() -> None:
            for store, keys in waiting.items():
                store.remember(keys)

        return remember


def _local(store: Store) -> LocalTable:
    assert store.local is not None
    return store.local


def _of_section(entries: list[Json], section: str) -> list[Json]:
    return [entry for entry in entries if entry["content"] == section]


def _nothing() -> None:
    pass
