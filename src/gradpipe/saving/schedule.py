"""When a framework's callback restores and saves."""

from __future__ import annotations

from collections.abc import Callable

from gradpipe.common import checks
from gradpipe.common.saved import Json

from .checkpoints import BaseCheckpoints


class Schedule:
    """Its step counts batches, and goes on from the newest version.

    Attributes:
        progress: The framework's counts, such as the ``epochs`` that are complete. The callback
            keeps them up to date, and each version notes them.
    """

    _checkpoints: BaseCheckpoints

    def __init__(
        self,
        every: int | None,
        resume: bool,
        resume_epoch: bool,
        wait: bool,
        before_saving: Callable[[], object] = lambda: None,
    ) -> None:
        if every is not None:
            checks.integer("every", every)
        checks.choice("resume_epoch", resume_epoch, (False, True))
        self._every = every
        self._resume = resume
        self._resume_epoch = resume_epoch
        self._wait = wait
        self._before_saving = before_saving
        self._step = self._saved = 0
        self.progress: Json = {}

    def begin(
        self,
        checkpoints: BaseCheckpoints,
        limits: Json,
        *,
        fresh: bool = True,
        same_run: bool = False,
    ) -> Json:
        """Restore a ``fresh`` model in the first run, or else check that the folder may be used.

        Args:
            limits: The `progress` at which this ``fit`` ends. A count may have none.
            same_run: Whether the framework has resumed the run that saved to this folder.

        Returns:
            The `progress` to go on from. It is empty if the ``fit`` is to run all its epochs.
        """
        resumed: Json = {}

        def take(progress: Json) -> None:
            resumed.clear()
            if self._resume_epoch:
                _check_unfinished(progress, limits)
                resumed.update(progress)

        restored = checkpoints.restore_with_progress(take) if self._resume and fresh else None
        start = checkpoints.take_over_folder(same_run) if restored is None else restored
        self._checkpoints = checkpoints
        self._resume = False
        self._step = self._saved = start
        self.progress = dict(resumed)
        return resumed

    def before_batch(self) -> None:
        """Save a version that is due. After its batch, the schedulers had not yet stepped."""
        if self._every and self._step // self._every > self._saved // self._every:
            self._save()

    def after_batches(self, count: int = 1) -> None:
        self._step += count

    def after_epoch(self) -> None:
        if not self._every:
            self._save()

    def end(self) -> None:
        self._save()
        self._checkpoints.wait()

    def _save(self) -> None:
        if self._step > self._saved:
            self._before_saving()
            self._checkpoints.save_with_progress(self._step, self._wait, dict(self.progress))
            self._saved = self._step


def _check_unfinished(progress: Json, limits: Json) -> None:
    for name, limit in limits.items():
        if limit is not None and 0 <= limit <= progress.get(name, -1):
            raise ValueError(
                f"It has had {progress[name]} {name}, and this fit asks for {limit}, so nothing is "
                f"left to run. Ask for more {name}, give a new run another folder, or pass "
                "resume_epoch=False to run them all from the saved state."
            )
