"""What both front ends' ``Checkpoints`` do."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.common.signals import deliver, held
from gradpipe.engine.locks import set_aside
from gradpipe.ids.keys import join_strings, split_strings
from gradpipe.tables.stores.peers import Peers, own_result, together
from gradpipe.tables.stores.protocol import Store

from . import field_order, staging
from .catalog import MODEL, OPTIMIZER, OTHERS, WINDOW, Catalog, Version
from .exiting import finish_at_exit
from .familiar import familiar_to
from .places import place_of
from .staging import Change, Followed
from .writing import Save, State, cursor_name

_TRIES = 20  # For versions that expire while they are read.
_POLL_SECONDS = 0.05


def checked_step(step: Any) -> int:
    """A framework's counter will do."""
    number = step.cpu() if hasattr(step, "is_cuda") else step
    number = number.numpy() if hasattr(number, "numpy") else number
    number = number[()] if isinstance(number, np.ndarray) else number
    checks.integer("step", number, 0, 2**63 - 1)
    return int(number)


def check_fit(saved: Mapping[str, Any], wanted: Mapping[str, Any], whole: bool) -> None:
    """Shapes by name; None fits any. Unless it is ``whole``, a model may lack what was saved."""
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
        self._familiar, self._overwrite = familiar_to(model), overwrite
        self._catalog, self._keep = Catalog(place_of(path, storage_options)), keep
        self._sections, self._resumes = sections, OPTIMIZER in sections
        self._pending: Save | None = None
        self._last: Version | None = None
        self._followed: dict[Store, Followed] = {}
        self._lock = threading.RLock()

    # A front end's

    @abstractmethod
    def _stores(self) -> dict[str, Store]:
        """By layer, the tables whose rows are in this process."""

    @abstractmethod
    def _fields_by_layer(self) -> dict[str, list[str]]:
        """List the fields of each layer of several, by the prefix of their names in `_stores`."""

    @abstractmethod
    def _gives_fields_by_name(self, prefix: str) -> bool:
        """Say whether the order of that layer's fields is of no account."""

    @abstractmethod
    def _state(self, section: str) -> Arrays:
        """Copies, without those tables."""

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
        """Whether the optimizer has a partly filled window."""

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
            state = own_result(peers, self._present_state)
            save = Save(
                self._catalog, peers, number, self._keep, state, self._last, self._check_versions
            )
            self._pending = save
            self._familiar.add(self._catalog.place, [save.version], save.earlier)
            del state
            if not finish_at_exit(save) or wait:
                try:
                    self._finish(save)
                except BaseException:
                    save.cancel()
                    self._pending = None if self._pending is save else self._pending
                    raise

    def wait(self) -> None:
        """Return once the last `save` has been written, or raise its failure."""
        with self._one_call_at_a_time():
            self._finish_pending()

    def _check_versions(self, present: list[Version]) -> None:
        if not self._overwrite:
            self._familiar.check(present)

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

    def _present_state(self) -> State:
        tables, holding = self._tables(), self._holding()
        sections = {section: self._state(section) for section in self._sections}
        for store, (name, *_) in tables.items():
            if holding and store.replicated and store.space.kind == "string":
                with store.lock:  # Each rank's window has strings of its own.
                    text, lengths = join_strings(store.space.waiting())
                sections.setdefault(WINDOW, {}).update({f"{name}:text": text, name: lengths})
        return State(tables, self._fields_by_layer(), sections, holding)

    def restore(self, step: SupportsIndex | None = None) -> int | None:
        """Load a version, by default the newest, and return its step. None if there is none yet.

        Without an optimizer it takes only weights and rows, and each later call reads only what has
        changed. A version that is damaged, or does not fit the model, raises and changes nothing.
        """
        number = None if step is None else checked_step(step)
        with self._one_call_at_a_time():
            self._finish_pending()
            for _ in range(_TRIES):
                present = self._listed()
                if (version := self._catalog.find(number, present)) is None:
                    return None
                if self._restore(version, rollback=version != present[-1]):
                    self._familiar.add(self._catalog.place, present, present)
                    return version.step
        raise TimeoutError(
            f"The versions in {self._catalog.place} expire before they can be read. Raise the "
            "saver's keep."
        )

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        """Give every rank what the action returns or raises on the first."""
        first = (peers := self._peers()) is None or not peers.rank
        return together(peers, lambda: action() if first else None)[0]

    def _listed(self) -> list[Version]:
        return list(itertools.starmap(Version, self._on_first_rank(self._catalog.versions)))

    def _restore(self, version: Version, rollback: bool) -> bool:
        """False if the version has expired meanwhile. A ``rollback`` passes over a newer one."""
        peers = self._peers()
        try:
            first, *rest = own_result(peers, lambda: self._stage(version, peers, rollback))
        except (ValueError, FileNotFoundError) as error:
            if not all(together(peers, lambda: version in self._catalog.versions())):
                return False
            raise ValueError(f"Step {version.step} cannot be restored. {error}") from error
        self._apply_first(first, peers)
        self._followed = {}
        for change in rest:
            change()
        self._last = version
        for store in () if self._resumes else self._tables():
            assert store.contents is not None
            head = store.contents.head
            self._followed[store] = Followed(version.id, head, head.revision)
        return True

    def _apply_first(self, change: Change, peers: Peers | None) -> None:
        """The optimizer's state, which one rank alone may refuse."""
        before = self._state(OPTIMIZER) if peers and self._resumes else None
        try:
            together(peers, change)
        except ValueError:
            if before is not None:
                self._staged(OPTIMIZER, before)()
            raise

    def _stage(self, version: Version, peers: Peers | None, rollback: bool) -> list[Change]:
        """The optimizer's change, and then the others."""
        source = str(self._catalog.manifests / version.file)
        with self._catalog.opened(version) as manifest:
            with reading(source):
                self._check_field_order(manifest)
            ranks = manifest["dense"]
            entries = ranks[peers.rank if peers and peers.size == len(ranks) else 0]
            sections = [s for s in (OPTIMIZER, OTHERS, MODEL) if s in self._sections]
            changes = [self._stage_dense(name, entries, source, rollback) for name in sections]
            changes += self._stage_tables(version, manifest["tables"], source)
            if self._resumes:
                changes.append(self._stage_window(entries, source))
        return changes if self._resumes else [_nothing, *changes]

    def _check_field_order(self, manifest: Json) -> None:
        for prefix, fields in self._fields_by_layer().items():
            saved = field_order.reordered(manifest, prefix, fields)
            if saved is not None and not self._gives_fields_by_name(prefix):
                raise field_order.wrong_order(prefix, saved, fields)

    def _read(self, section: str, entries: list[Json], present: Arrays) -> Arrays | None:
        own = [entry for entry in entries if entry["content"] == section]
        return staging.dense_state(self._catalog.chunks, own, present)

    def _stage_dense(
        self, section: str, entries: list[Json], source: str, rollback: bool
    ) -> Change:
        following = section == MODEL and self._last is not None and not self._resumes
        arrays = self._read(section, entries, self._state(section) if following else {})
        if arrays is None and section != MODEL:
            raise ValueError(
                f"It was saved without {section}=, so training cannot go on where it stopped. To "
                f"start from what it has, restore it with a Checkpoints that has no {section}=."
            )
        if arrays is None and following:
            return _nothing
        with reading(source):
            change = self._staged(section, arrays or {})
            remote = self._remote_snapshots(arrays or {}) if section == MODEL else {}
        for store, snapshot in remote.items():
            store.check_snapshot(snapshot, exactly=rollback)
        return change

    def _stage_tables(self, version: Version, saved: Json, source: str) -> list[Change]:
        chunks, changes = self._catalog.chunks, []
        with reading(source):
            owners = {name: first for first, table in saved.items() for name in table["names"]}
            check_fit(dict.fromkeys(owners), dict.fromkeys(self._stores()), self._resumes)
            tables = self._tables()
            for names in tables.values():
                if len({owners[name] for name in names}) > 1:
                    raise ValueError(f"{names} had tables of their own. Do not share one here")
        for store, names in tables.items():
            table = store.contents
            assert table is not None
            name, followed, change = owners[names[0]], self._followed.get(store), None
            parts, cursor = saved[name]["parts"], cursor_name(version.id, name)
            if (
                followed
                and followed.head is table.head
                and followed.revision == table.head.revision
            ):
                if followed.save_id == version.id:
                    continue
                change = staging.changed_rows(chunks, source, parts, table, followed.save_id)
            changes.append(
                change or staging.whole_table(chunks, source, parts, table, cursor, self._resumes)
            )
        return changes

    def _stage_window(self, entries: list[Json], source: str) -> Change:
        arrays, stores = self._read(WINDOW, entries, {}) or {}, self._stores()
        with reading(source):
            waiting = {
                stores[name]: split_strings(arrays[f"{name}:text"], lengths.astype(np.int64))
                for name, lengths in arrays.items()
                if name in stores
            }

        def remember() -> None:
            for store, keys in waiting.items():
                store.remember(keys)

        return remember


def take_over_folder(checkpoints: BaseCheckpoints, same_run: bool) -> int:
    """Make sure, without restoring, that a callback can save, and return the newest step or 0.

    If other means have resumed the ``same_run`` that saved there, its versions are the model's.
    """
    present, place = checkpoints._listed(), checkpoints._catalog.place
    if same_run:
        checkpoints._familiar.add(place, present, present)
    try:
        checkpoints._on_first_rank(lambda: checkpoints._check_versions(present))
    except FileExistsError:
        raise FileExistsError(
            f"{place} has versions up to step {present[-1].step} that this model has neither saved "
            "nor restored from, and new ones would push them out. Let a new callback restore them "
            "with resume=True, use another folder, or pass overwrite=True to give them up."
        ) from None
    return present[-1].step if present else 0


def _nothing() -> None:
    pass
