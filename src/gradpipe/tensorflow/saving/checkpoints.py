"""Versions of a Keras model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import keras

from gradpipe.saving.checkpoints import BaseCheckpoints
from gradpipe.saving.schedule import Schedule
from gradpipe.tensorflow import quirks

from .subject import KerasSubject


class Checkpoints(BaseCheckpoints):
    """Numbered versions of a built model's weights and tables, and of its optimizer.

    A version appears whole or not at all, and shares what has not changed with those before it.
    With an optimizer or a `ShardedTable`, all workers of a strategy make each call together.

    Args:
        path: A folder, or a URL that fsspec can write to.
        model: The model or layer to save, or to restore into.
        optimizer: Without one, `restore` takes only what a server needs, and follows the saver.
        keep: How many versions stay. With None, all do.
        overwrite: Whether new versions may push out those of another run. Otherwise `save` refuses
            a folder with versions that this model has neither saved nor found at a `restore`.
        others: More to save, by name: a dict of plain values, a variable, or a random generator of
            Keras, TensorFlow, NumPy or Python. `restore` changes each in place.
        storage_options: For fsspec's client, such as an endpoint and keys.

    Example:
        >>> model, served = gk.DynamicEmbedding(2), gk.DynamicEmbedding(2)
        >>> checkpoints = gk.Checkpoints("runs/ctr", model)
        >>> model.table.upsert(["ann"], [[1.0, 2.0]])
        >>> checkpoints.save(1)
        >>> gk.Checkpoints("runs/ctr", served).restore()
        1
        >>> served(["ann"]).numpy().tolist()
        [[1.0, 2.0]]
    """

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
        subject = KerasSubject(model, optimizer, others or {})
        super().__init__(path, subject, keep, overwrite, storage_options)


class CheckpointCallback(keras.callbacks.Callback):
    """Saves versions during ``fit``, and first restores the newest that is there.

    A version's step counts batches, through all runs. It notes the epochs that are complete, but
    not the place in the data, so an epoch that was cut short is run again from its start.

    The other arguments are those of `Checkpoints`.

    Args:
        every: The batches between versions. By default, one is saved after each epoch.
        resume: Whether the first ``fit`` restores. A ``fit`` that does not restore refuses a folder
            with another run's versions, unless ``overwrite`` is given.
        resume_epoch: Whether a ``fit`` that restores runs only the epochs that are left, and is
            refused if none are. Otherwise it runs all its epochs from the saved state.
        wait: As for `Checkpoints.save`. ``fit`` always waits for the last version.

    Example:
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(1)])
        >>> model.compile(gk.Optimizer(keras.optimizers.Adam()), "mse")
        >>> callback = gk.CheckpointCallback("runs/ctr", every=2)
        >>> _ = model.fit(np.arange(4), np.ones(4), batch_size=1, callbacks=[callback], verbose=0)
        >>> gk.Checkpoints("runs/ctr", model).steps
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
        super().__init__()
        self._schedule = Schedule(every, resume, resume_epoch, wait)
        self._first = 0
        self._path = path
        self._options: Any = {
            "keep": keep,
            "overwrite": overwrite,
            "others": others,
            "storage_options": storage_options,
        }

    def on_train_begin(self, logs: Any = None) -> None:
        checkpoints = Checkpoints(self._path, self.model, self.model.optimizer, **self._options)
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
