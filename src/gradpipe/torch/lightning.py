"""`Checkpoints` for Lightning."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl

from gradpipe.saving.places import place_of
from gradpipe.saving.schedule import Schedule
from gradpipe.torch import quirks
from gradpipe.torch.saving.checkpoints import Checkpoints

__all__ = ["CheckpointCallback"]

_FOLDERS = "gradpipe_folders"  # In Lightning's own checkpoint: where its run saved versions.


class CheckpointCallback(pl.Callback):
    """Saves versions during ``fit``, and first restores the newest that is there.

    A version's step counts batches, through all runs. It holds the schedulers and the loss scale
    too, and notes the epochs that are complete. It does not hold the place in the data, so an epoch
    that was cut short is run again from its start.

    The other arguments are those of `Checkpoints`.

    Args:
        every: The batches between versions. By default, one is saved after each epoch.
        resume: Whether to restore. That is left out if Lightning has resumed by ``ckpt_path``. A
            ``fit`` that does not restore refuses a folder with another run's versions, unless
            ``overwrite`` is given.
        resume_epoch: Whether a ``fit`` that restores runs only the epochs and steps that are left,
            and is refused if none are. Otherwise it runs them all from the saved state.
        wait: As for `Checkpoints.save`. ``fit`` always waits for the last version.

    Example:
        >>> import lightning
        >>> from gradpipe.torch.lightning import CheckpointCallback
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.rows = gt.DynamicEmbedding(2)
        ...     def training_step(self, ids):
        ...         return self.rows(ids).sum()
        ...     def configure_optimizers(self):
        ...         return gt.Optimizer(torch.optim.Adam(self.parameters()), model=self)
        >>> model, callback = Model(), CheckpointCallback("runs/ctr", every=2)
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=[callback], barebones=True)
        >>> trainer.fit(model, torch.utils.data.DataLoader(range(4)))
        >>> gt.Checkpoints("runs/ctr", model).steps
        [2, 4]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 3,
        overwrite: bool = False,
        resume: bool = True,
        resume_epoch: bool = True,
        others: Mapping[str, Any] | None = None,
        wait: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._schedule = Schedule(every, resume, resume_epoch, wait)
        self._others = dict(others or {})
        self._path = path
        self._options: Any = {
            "keep": keep,
            "overwrite": overwrite,
            "storage_options": storage_options,
        }
        self._same_run = False

    def _folder_digest(self) -> str:
        """Identify the folder without revealing a URL's secrets."""
        place = place_of(self._path, self._options["storage_options"])
        return hashlib.sha256(os.fsencode(str(place))).hexdigest()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(_FOLDERS, []).append(self._folder_digest())

    def on_load_checkpoint(
        self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._same_run = self._folder_digest() in checkpoint.get(_FOLDERS, ())

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        first, *more = trainer.optimizers
        others = self._others | {f"optimizer {n}": other for n, other in enumerate(more, 1)}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            others[f"scheduler {number}"] = config.scheduler
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            others["scaler"] = scaler
        checkpoints = Checkpoints(self._path, module, first, others=others, **self._options)
        limits = {"epochs": trainer.max_epochs, "steps": trainer.max_steps}
        fresh = not trainer.global_step
        resumed = self._schedule.begin(checkpoints, limits, fresh=fresh, same_run=self._same_run)
        if resumed:
            quirks.set_trainer_progress(trainer, resumed["epochs"], resumed.get("steps", 0))
        self._same_run = False

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._schedule.before_batch()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._schedule.progress = {"epochs": trainer.current_epoch, "steps": trainer.global_step}
        self._schedule.after_batches()

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self._schedule.progress["epochs"] = trainer.current_epoch + 1
        self._schedule.after_epoch()

    def on_train_end(self, *_: Any) -> None:
        self._schedule.end()
