"""Versions of a Keras model on TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradpipe.keras_base.saving.checkpoints import BaseCheckpointCallback, KerasCheckpoints
from gradpipe.keras_base.saving.subject import KerasSubject
from gradpipe.saving.others import Stateful
from gradpipe.tables.stores.peers import Peers
from gradpipe.tensorflow.distributed.peers import peers_of


class _Subject(KerasSubject):
    def _stateful(self, name: str, other: Any) -> Stateful:
        variable = other.state if isinstance(other, tf.random.Generator) else other
        if isinstance(variable, tf.Variable):
            return Stateful(variable.numpy, variable.assign)
        return super()._stateful(name, other)

    def peers(self) -> Peers | None:
        strategy = getattr(self._optimizer, "_distribution_strategy", None)
        return super().peers() if strategy is None else peers_of(strategy)


class Checkpoints(KerasCheckpoints):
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

    subject_class = _Subject


class CheckpointCallback(BaseCheckpointCallback):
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

    checkpoints_class = Checkpoints
