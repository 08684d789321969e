"""When a framework's callback restores and saves."""

from __future__ import annotations

from gradpipe.common import checks

from .checkpoints import BaseCheckpoints


class Schedule:
    """Its step counts batches, and goes on from the newest version."""

    _checkpoints: BaseCheckpoints

    def __init__(self, every: int | None, resume: bool, wait: bool) -> None:
        if every is not None:
            checks.integer("every", every)
        self._every = every
        self._resume = resume
        self._wait = wait
        self._step = self._saved = 0

    def begin(
        self, checkpoints: BaseCheckpoints, *, fresh: bool = True, same_run: bool = False
    ) -> None:
        """Restore a ``fresh`` model in the first run, or else check that the folder may be used.

        ``same_run`` says that the framework has resumed the run that saved to this folder.
        """
        restored = checkpoints.restore() if self._resume and fresh else None
        start = checkpoints.take_over_folder(same_run) if restored is None else restored
        self._checkpoints = checkpoints
        self._resume = False
        self._step = self._saved = start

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
            self._checkpoints.save(self._step, wait=self._wait)
            self._saved = self._step
