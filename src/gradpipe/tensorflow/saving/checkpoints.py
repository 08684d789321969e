"""Versions of a Keras model."""

from __future__ import annotations

import collections
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.saving.checkpoints import BaseCheckpoints, check_fit
from gradpipe.saving.manifest import MODEL, OPTIMIZER
from gradpipe.saving.schedule import Schedule
from gradpipe.tables.stores.peers import Peers
from gradpipe.tables.stores.protocol import Store
from gradpipe.tensorflow.distributed.peers import peers_of
from gradpipe.tensorflow.embeddings.features import DynamicEmbeddingCollection, DynamicFeatures
from gradpipe.tensorflow.embeddings.table_layer import IdLayer, TableLayer
from gradpipe.tensorflow.training.optimizer import Optimizer
from gradpipe.tensorflow.weights.anchor import Anchor


def _layers(layer: keras.Layer, path: str, seen: set[int]) -> Iterator[tuple[str, keras.Layer]]:
    """Go through a layer and all inside it, with paths that are the same in every build.

    A layer goes by its attribute or its given name. Keras's own names differ from build to build,
    so one that has neither goes by its place among its kind.
    """
    yield path, layer
    attributes = {id(value): name for name, value in vars(layer).items() if name[0] != "_"}
    counts: collections.Counter[str] = collections.Counter()
    for child in layer._flatten_layers(include_self=False, recursive=False):
        kind = type(child).__name__
        automatic = re.sub(r"_\d+$|_", "", child.name) == kind.lower().replace("_", "")
        name = kind if automatic and not isinstance(layer, IdLayer) else child.name
        name = attributes.get(id(child), name)
        counts[name] += 1
        if id(child) not in seen:
            seen.add(id(child))
            unique_name = f"{name} {counts[name]}" if counts[name] > 1 else name
            yield from _layers(child, f"{path}/{unique_name}".lstrip("/"), seen)


def _saved_by(layer: keras.Layer) -> Arrays:
    """Return what a layer saves itself, but for a table's rows. A `RedisTable` says which it is."""
    saved: dict[str, Any] = {}
    if not isinstance(layer, IdLayer):
        layer.save_own_variables(saved)
    elif isinstance(layer, TableLayer) and layer.embeddings.store.local is None:
        saved = layer.embeddings.store.snapshot()
    return saved


def _by_hand(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return the variables that a layer's own saving leaves out, or would save with its table."""
    variables = {f"seed {n}": seeds.state for n, seeds in enumerate(layer._seed_generators)}
    if isinstance(layer, TableLayer):
        children = layer._flatten_layers(include_self=False)
        of_children = {id(weight) for child in children for weight in child.weights}
        for number, weight in enumerate(layer.weights):
            if not isinstance(weight, Anchor) and id(weight) not in of_children:
                variables[str(number)] = weight
    return variables


def _assets(layer: keras.Layer) -> Arrays:
    """Return the files that a layer saves, such as an adapted vocabulary."""
    if not hasattr(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): np.fromfile(file, np.uint8) for file in files}


def _load_assets(layer: keras.Layer, files: Arrays) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            data.tofile(file)
        layer.load_assets(folder)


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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model is a {type(model).__name__}. Pass the Keras model itself.")
        if not (optimizer is None or isinstance(optimizer, keras.optimizers.Optimizer)):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass model.optimizer.")
        self._model = model
        self._optimizer = optimizer
        sections = [MODEL] if optimizer is None else [MODEL, OPTIMIZER]
        super().__init__(path, model, keep, overwrite, storage_options, sections)

    def _layers(self) -> dict[str, keras.Layer]:
        if not self._model.built:
            raise ValueError(
                "the model is not built, so it has no weights. Call it on a batch first"
            )
        return dict(_layers(self._model, "", set()))

    def _stores(self) -> dict[str, Store]:
        stores = {}
        for path, layer in _layers(self._model, "", set()):
            if isinstance(layer, TableLayer) and layer.embeddings.store.local is not None:
                stores[path or "table"] = layer.embeddings.store
        return stores

    def _layers_of_fields(self) -> dict[str, Any]:
        return {
            f"{path}/".lstrip("/"): layer
            for path, layer in self._layers().items()
            if isinstance(layer, DynamicFeatures | DynamicEmbeddingCollection)
        }

    def _fields_by_layer(self) -> dict[str, list[str]]:
        return {prefix: list(layer.fields) for prefix, layer in self._layers_of_fields().items()}

    def _gives_fields_by_name(self, prefix: str) -> bool:
        return self._layers_of_fields()[prefix].get_config().get("output") == "dict"

    def _remote_snapshots(self, arrays: Arrays) -> dict[Store, Arrays]:
        return {
            layer.embeddings.store: {"header": arrays[f"{path}:header"]}
            for path, layer in self._layers().items()
            if isinstance(layer, TableLayer) and layer.embeddings.store.local is None
        }

    def _peers(self) -> Peers | None:
        if (strategy := getattr(self._optimizer, "_distribution_strategy", None)) is not None:
            return peers_of(strategy)
        return next((store.peers for store in self._stores().values() if store.peers), None)

    def _holding(self) -> bool:
        return isinstance(self._optimizer, Optimizer) and self._optimizer.is_holding

    def _state(self, section: str) -> Arrays:
        if not tf.executing_eagerly():
            raise RuntimeError("Checkpoints was called in a graph. Call it outside tf.function.")
        if section == MODEL:
            return {
                f"{path}:{name}": _as_array(value)
                for path, layer in self._layers().items()
                for name, value in (_saved_by(layer) | _by_hand(layer) | _assets(layer)).items()
            }
        if isinstance(self._optimizer, Optimizer):
            return {
                name: np.array(value) for name, value in self._optimizer.saved_state.save().items()
            }
        return {name: _as_array(variable) for name, variable in self._stock_variables().items()}

    def _retrace(self) -> None:
        """Drop a model's graphs, which hold the vocabularies that it had."""
        for name in ("train_function", "test_function", "predict_function"):
            if getattr(self._model, name, None) is not None:
                setattr(self._model, name, None)

    def _stock_variables(self) -> dict[str, keras.Variable]:
        optimizer = self._optimizer
        assert optimizer is not None
        if not optimizer.built:
            optimizer.build(self._model.trainable_variables)
        return {str(number): variable for number, variable in enumerate(optimizer.variables)}

    def _staged(self, section: str, arrays: Arrays) -> Change:
        optimizer = self._optimizer
        shapes = {name: array.shape for name, array in arrays.items()}
        if section == OPTIMIZER and isinstance(optimizer, Optimizer):
            if "version" not in arrays:
                raise ValueError(
                    "it has a stock optimizer's state. Restore it without an optimizer"
                )
            return lambda: optimizer.saved_state.load({n: a.copy() for n, a in arrays.items()})
        if section == OPTIMIZER:
            variables = self._stock_variables()
            check_fit(shapes, {name: v.shape for name, v in variables.items()}, True)
            return lambda: _assign(variables, arrays)
        wanted = {}
        for path, layer in self._layers().items():
            for name, shape in _shapes_in(layer).items():
                wanted[f"{path}:{name}"] = shape
        check_fit(shapes, wanted, whole=optimizer is not None)

        def load() -> None:
            for path, layer in self._layers().items():
                self._load_layer(layer, f"{path}:", arrays)

        return load

    def _load_layer(self, layer: keras.Layer, prefix: str, arrays: Arrays) -> None:
        for name, variable in _by_hand(layer).items():
            variable.assign(arrays[prefix + name])
        if values := {name: arrays[prefix + name] for name in _saved_by(layer)}:
            if isinstance(layer, TableLayer):
                layer.embeddings.store.restore(values)
            else:
                layer.load_own_variables(values)
        assets = _assets(layer)
        if not all(np.array_equal(arrays[prefix + name], data) for name, data in assets.items()):
            _load_assets(layer, {name: arrays[prefix + name] for name in assets})
            self._retrace()


def _shapes_in(layer: keras.Layer) -> dict[str, tuple[int, ...] | None]:
    """Return the shape that each of a layer's saved arrays must have, or None if any will do."""
    shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(_assets(layer))
    for name, variable in _by_hand(layer).items():
        shapes[name] = variable.shape
    for name, value in _saved_by(layer).items():
        shapes[name] = None if isinstance(layer, IdLayer) else _shape(value)
    return shapes


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)


def _as_array(value: Any) -> ndarray:
    return value.numpy() if hasattr(value, "numpy") and value.shape else np.array(value)


def _assign(variables: Mapping[str, keras.Variable], arrays: Arrays) -> None:
    for name, variable in variables.items():
        variable.assign(arrays[name])


class CheckpointCallback(keras.callbacks.Callback):
    """Saves versions during ``fit``, and first restores the newest that is there.

    A version's step counts batches, through all runs. It does not hold the place in the data.

    The other arguments are those of `Checkpoints`.

    Args:
        every: The batches between versions. By default, one is saved after each epoch.
        resume: Whether the first ``fit`` restores. A ``fit`` that does not restore refuses a folder
            with another run's versions, unless ``overwrite`` is given.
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
        wait: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._schedule = Schedule(every, resume, wait)
        self._first = 0
        self._path = path
        self._options: Any = {
            "keep": keep,
            "overwrite": overwrite,
            "storage_options": storage_options,
        }

    def on_train_begin(self, logs: Any = None) -> None:
        checkpoints = Checkpoints(self._path, self.model, self.model.optimizer, **self._options)
        self._schedule.begin(checkpoints)
        self.model.make_train_function()  # Restoring may have dropped it.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._schedule.before_batch()
        self._first = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Count the batches, of which ``steps_per_execution`` runs several at once."""
        self._schedule.after_batches(max(batch - self._first + 1, 1))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._schedule.after_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._schedule.end()
