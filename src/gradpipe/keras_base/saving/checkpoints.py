"""Versions of a Keras model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import keras

from gradpipe.keras_base import quirks
from gradpipe.keras_base.saving.subject import KerasSubject
from gradpipe.saving.checkpoints import BaseCheckpoints
from gradpipe.saving.schedule import Schedule


class KerasCheckpoints(BaseCheckpoints):
    subject_class: ClassVar[type[KerasSubject]] = KerasSubject

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: keras.Layer,
        optimizer: keras.optimizers.Optimizer | None = None,
        *,
        keep: int | None = 3,
        overwrite: bool = False,
        others: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model is a {type(model).__name__}. Pass the Keras model itself.")
        if not (optimizer is None or isinstance(optimizer, keras.optimizers.Optimizer)):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass model.optimizer.")
        subject = self.subject_class(model, optimizer, others or {})
        super().__init__(path, subject, keep, overwrite, storage_options)


class BaseCheckpointCallback(keras.callbacks.Callback):
    checkpoints_class: ClassVar[type[KerasCheckpoints]] = KerasCheckpoints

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
        super().__init__()
        self._schedule = Schedule(every, resume, resume_epoch, wait, self._fetch_state)
        self._first = 0
        self._path = path
        self._options: Any = {
            "keep": keep,
            "overwrite": overwrite,
            "others": others,
            "storage_options": storage_options,
        }

    def _fetch_state(self) -> keras.Model:
        """On JAX, ``fit`` holds the weights until a callback asks for the model."""
        return self.model

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        checkpoints = self.checkpoints_class(self._path, model, model.optimizer, **self._options)
        resumed = self._schedule.begin(checkpoints, {"epochs": self.params["epochs"]})
        if resumed.get("epochs"):
            quirks.set_first_epoch(self.model, resumed["epochs"])
        self.model.make_train_function()  # Restoring may have dropped it.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        quirks.set_first_epoch(self.model, None)  # Or it would hold for every later fit.
        self._schedule.progress["epochs"] = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._schedule.before_batch()
        self._first = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Count the batches, of which ``steps_per_execution`` runs several at once."""
        self._schedule.after_batches(max(batch - self._first + 1, 1))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._schedule.progress["epochs"] = epoch + 1
        self._schedule.after_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._schedule.end()
