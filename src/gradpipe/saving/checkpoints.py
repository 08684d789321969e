"""What every front end's ``Checkpoints`` does."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from gradpipe.common import checks
from gradpipe.common.callers import warn
from gradpipe.common.saved import Json
from gradpipe.common.signals import deliver, held
from gradpipe.engine.locks import set_aside
from gradpipe.engine.snapshots.chunks import ChangedIds
from gradpipe.ids.keys import join_strings
from gradpipe.tables.stores.peers import on_first_rank, own_result
from gradpipe.tables.stores.protocol import Store

from .catalog import Catalog, OpenVersion, Version
from .format.manifest import OF_ONE_TABLE, WINDOW
from .loader import warm_start
from .loader.reading import Read, listed, read_version
from .loader.restoring import Followed, Restoring, local_of, no_changes
from .loader.warm_start import WarmStart
from .older.table_folder import is_table_folder
from .places import place_of
from .subject import Subject
from .writer.chains import Wishes
from .writer.exiting import finish_at_exit
from .writer.familiar import shared_by
from .writer.writing import Save, SaveRequest

T = TypeVar("T")

_POLL_SECONDS = 0.05
_MOST_FOLLOWED = 32  # Saves whose changes a version lists for followers.


def checked_step(step: Any) -> int:
    """Check a step, which may be a framework's counter."""
    number = step.cpu() if hasattr(step, "is_cuda") else step
    number = number.numpy() if hasattr(number, "numpy") else number
    number = number[()] if isinstance(number, np.ndarray) else number
    checks.integer("step", number, 0, 2**63 - 1)
    return int(number)


class BaseCheckpoints:
    def __init__(
        self,
        path: str | os.PathLike[str],
        subject: Subject,
        keep: int | None,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        if keep is not None:
            checks.integer("keep", keep)
        checks.choice("overwrite", overwrite, (False, True))
        self._subject = subject
        self._familiar, self._gate = shared_by(subject.model)
        self._overwrite = overwrite
        self._catalog = Catalog(place_of(path, storage_options))
        self._keep = keep
        self._pending: Save | None = None
        self._last: Version | None = None
        self._followed: dict[Store, Followed] | None = None  # Until a follower has restored.
        self._unlisted_changes: dict[Store, Callable[[], ChangedIds]] = {}
        self._changes: dict[str, ChangedIds] | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._catalog.place)!r}, keep={self._keep})"

    @property
    def steps(self) -> list[int]:
        """Those of the versions that are there, in the order in which they were saved."""
        return [version.step for version in self._catalog.versions()]

    @contextlib.contextmanager
    def _one_call_at_a_time(self) -> Iterator[None]:
        """Keep other threads' calls out, and leave the tables' locks free for the writer."""
        if self._process != os.getpid():  # A fork has neither those threads nor the writer's.
            self._process = os.getpid()
            self._lock = threading.RLock()
            self._pending = None
        with held, set_aside(store.lock for store in self._subject.stores().values()):
            while not self._lock.acquire(timeout=_POLL_SECONDS):
                deliver()
            try:
                yield
            finally:
                self._lock.release()

    # Saving

    def save(self, step: SupportsIndex, *, wait: bool = True) -> None:
        """Save the present state as the newest version, in place of any with this ``step``.

        With ``wait=False`` it is written while training goes on. A failure is then raised by the
        next `save`, `restore` or `wait`, or at exit. Unless ``overwrite`` was given, it raises
        ``FileExistsError`` if the folder has versions that this model has neither saved nor found
        there at a `restore` or a `warm_start`.
        """
        self.save_with_progress(checked_step(step), wait, {})

    def save_with_progress(self, step: int, wait: bool, progress: Json) -> None:
        """Save a version that notes how far a callback's run has come.

        :meta private:
        """
        with self._one_call_at_a_time():
            self._finish_pending()
            save = self._start(step, progress)
            if finish_at_exit(save) and not wait:
                return
            self._finish_or_cancel(save)
            if save.found_damage:  # It has built on a damaged chunk, which the next one will not.
                self._finish_or_cancel(self._start(step, progress))

    def wait(self) -> None:
        """Return once the last `save` has been written, or raise its failure."""
        with self._one_call_at_a_time():
            self._finish_pending()

    def _start(self, step: int, progress: Json) -> Save:
        peers = self._subject.peers()
        request = own_result(peers, lambda: self._request(step, progress))
        save = Save(self._catalog, peers, request)
        self._pending = save
        self._familiar.add(self._catalog.place, [save.version], save.earlier)
        return save

    def _request(self, step: int, progress: Json) -> SaveRequest:
        """Copy all of the present state that is not in a table."""
        subject = self._subject
        tables = subject.tables()
        holding = subject.is_holding()
        sections = subject.sections()
        for store, (name, *_) in tables.items():
            if holding and store.replicated and store.space.has_strings:
                with store.lock:  # Each rank's window has strings of its own.
                    text, lengths = join_strings(store.space.waiting())
                strings = {f"{name}:text": text, f"{name}:lengths": lengths}
                sections.setdefault(WINDOW, {}).update(strings)
        followed_saves = min(self._keep or _MOST_FOLLOWED, _MOST_FOLLOWED)
        purges = self._keep is not None
        return SaveRequest(
            subject=f"step {step}",
            step=step,
            tables=tables,
            wishes=Wishes(True, followed_saves, with_waiting_strings=holding, purges=purges),
            dense=sections,
            extras={"schema": subject.schema(), "progress": progress},
            keep=self._keep,
            check=self._check_versions,
            last=self._last,
        )

    def _finish_pending(self) -> None:
        while (save := self._pending) is not None:
            self._finish(save)
            if save.found_damage:
                warn(
                    f"An earlier chunk in {self._catalog.place} is damaged, so the versions up to "
                    f"step {save.version.step} may not open. The next save does not build on it."
                )

    def _finish_or_cancel(self, save: Save) -> None:
        try:
            self._finish(save)
        except BaseException:
            save.cancel()
            if self._pending is save:
                self._pending = None
            raise

    def _finish(self, save: Save) -> None:
        try:
            save.finish()
            self._last = save.version
        finally:
            if save.finished and self._pending is save:
                self._pending = None

    # Whose folder it is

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
        peers = self._subject.peers()
        present = listed(self._catalog, peers)
        if same_run:
            self._familiar.add(place, present, present)
        try:
            on_first_rank(peers, lambda: self._check_versions(present))
        except FileExistsError:
            raise FileExistsError(
                f"{place} has versions up to step {present[-1].step} that this model has neither "
                "saved nor restored from, and new ones would push them out. Let a new callback "
                "restore them with resume=True, use another folder, or pass overwrite=True to give "
                "them up."
            ) from None
        return present[-1].step if present else 0

    # Restoring

    def restore(
        self, step: SupportsIndex | None = None, *, partial: bool = False, missing_ok: bool = False
    ) -> int | None:
        """Load a version, by default the newest, and return its step.

        Without an optimizer it takes only weights and rows, and each later call reads only what has
        changed. Other threads may call the model meanwhile, and each call sees one version. A
        version that is damaged, or does not fit the model, raises and changes nothing.

        Args:
            step: That of the version.
            partial: Whether a model without an optimizer may lack some of what was saved.
            missing_ok: Whether, without an optimizer, to return None if there is no version yet.
                With an optimizer it always does.
        """
        checks.choice("partial", partial, (False, True))
        checks.choice("missing_ok", missing_ok, (False, True))
        if partial and self._subject.resumes:
            raise ValueError(
                "partial=True is for a server, and an optimizer cannot resume on a part of its "
                "model. To train on from what fits, call warm_start()."
            )
        restored = self._restore(step, partial, lambda progress: None)
        if restored is None and not (missing_ok or self._subject.resumes):
            raise self._no_version(", or pass missing_ok=True to wait for the first")
        return restored

    def restore_with_progress(self, take: Callable[[Json], None]) -> int | None:
        """Restore the newest version, unless ``take`` refuses the progress that it notes.

        :meta private:
        """
        return self._restore(None, False, take)

    def _restore(
        self, step: SupportsIndex | None, partial: bool, take: Callable[[Json], None]
    ) -> int | None:
        def stage(restoring: Restoring) -> None:
            take(restoring.opened.manifest.get("progress", {}))
            restoring.stage_all(partial, self._followed)

        subject = self._subject
        with self._one_call_at_a_time():
            if not subject.resumes:
                subject.guard_calls(self._gate)
            found = self._load(step, stage)
            if found is None:
                return None
            self._last = found.version
            if not subject.resumes:
                self._followed = {
                    store: Followed(found.version.id, local_of(store).revision)
                    for store in subject.tables()
                }
            return found.version.step

    def warm_start(
        self, step: SupportsIndex | None = None, *, rename: Mapping[str, str] | None = None
    ) -> WarmStart:
        """Take what fits from a version of a model that has since changed, and report on it.

        Tables are found by name, and come with their optimizer state. One that is wider now gives
        its new columns their first values. Dense weights are found by name and shape. The
        optimizer and the ``others`` stay as they are.

        Args:
            step: That of the version; by default, the newest.
            rename: Maps the name that a field or a layer had to the one that it has.
        """
        rename = dict(rename or {})
        if not all(isinstance(name, str | int) for pair in rename.items() for name in pair):
            raise TypeError(f"rename is {rename!r}. Pass a dict from old names to new ones.")
        with self._one_call_at_a_time():
            found = self._load(step, lambda restoring: warm_start.stage(restoring, rename))
            if found is None:
                raise self._no_version("")
            return found.result

    def _load(self, step: SupportsIndex | None, stage: Callable[[Restoring], T]) -> Read[T] | None:
        """Let a function stage a version, and apply that. Returns None if there is no version."""

        def stage_opened(opened: OpenVersion) -> tuple[Restoring, T]:
            if opened.manifest.get(OF_ONE_TABLE):
                raise self._of_one_table()
            restoring = Restoring(self._subject, opened)
            return restoring, stage(restoring)

        number = None if step is None else checked_step(step)
        self._gate.check_not_held()
        self._finish_pending()
        self._unlisted_changes = {}
        self._changes = None
        peers = self._subject.peers()
        found = read_version(self._catalog, peers, number, stage_opened)
        if found is None:
            on_first_rank(peers, self._refuse_table_folder)
            return None
        restoring, result = found.result
        with self._gate.closed():
            restoring.apply()
        self._unlisted_changes = restoring.changes
        self._familiar.add(self._catalog.place, found.present, found.present)
        return Read(found.version, found.present, result)

    def _no_version(self, other_remedy: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self._catalog.place} has no version, so the model is as it was. Pass the path that "
            f"the trainer saves to{other_remedy}."
        )

    # Following

    @property
    def changes(self) -> dict[str, ChangedIds]:
        """By table, the ids that the last `restore` of a follower has ``changed`` and ``removed``.

        If the table was loaded whole, or weight decay has shrunk it, all its ids count as changed.
        """
        if self._subject.resumes:
            raise RuntimeError("changes is for a follower. Make a Checkpoints with no optimizer.")
        with self._one_call_at_a_time():
            if self._changes is None:
                self._changes = {}
                for store, names in self._subject.tables().items():
                    list_them = self._unlisted_changes.get(store)
                    ids = no_changes(store) if list_them is None else list_them()
                    self._changes |= dict.fromkeys(names, ids)
            return self._changes

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Return a context inside which no version is applied, so that several calls see one.

        Another thread's `restore` waits for its end. A single call of the model needs none.
        """
        return self._gate.held_open()
