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
    """Each by its attribute or its given name. Keras's own names differ from build to build, so
    a layer that has neither goes by its place among its kind."""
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
            own = f"{name} {counts[name]}" if counts[name] > 1 else name
            yield from _layers(child, f"{path}/{own}".lstrip("/"), seen)


def _by_hand(layer: keras.Layer) -> dict[str, keras.Variable]:
    """The variables that a layer's own saving leaves out, or would save with its table."""
    own = {f"seed {n}": seeds.state for n, seeds in enumerate(layer._seed_generators)}
    if isinstance(layer, TableLayer):
        own |= {str(n): v for n, v in enumerate(layer.weights) if not isinstance(v, Anchor)}
        for child in layer._flatten_layers(include_self=False):
            own = {n: v for n, v in own.items() if not any(v is w for w in child.weights)}
    return own


def _assets(layer: keras.Layer) -> Arrays:
    """The files that a layer saves, such as an adapted vocabulary."""
    if not hasattr(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): np.fromfile(file, np.uint8) for file in files}


def _load_assets(layer: keras.Layer, files: Arrays) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            (file := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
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
        self._model, self._optimizer = model, optimizer
        sections = [MODEL] if optimizer is None else [MODEL, OPTIMIZER]
        super().__init__(path, model, keep, overwrite, storage_options, sections)

    def _layers(self) -> dict[str, keras.Layer]:
        if not self._model.built:
            raise ValueError(
                "the model is not built, so it has no weights. Call it on a batch first"
            )
        return dict(_layers(self._model, "", set()))

    def _stores(self) -> dict[str, Store]:
        layers = _layers(self._model, "", set())
        stores = {n: own.embeddings.store for n, own in layers if isinstance(own, TableLayer)}
        return {name or "table": s for name, s in stores.items() if s.local is not None}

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

    def _own(self, layer: keras.Layer) -> Arrays:
        """What the layer saves itself. A `RedisTable` saves which one it is."""
        own: dict[str, Any] = {}
        if not isinstance(layer, IdLayer):
            layer.save_own_variables(own)
        elif isinstance(layer, TableLayer) and layer.embeddings.store.local is None:
            own = layer.embeddings.store.snapshot()
        return own

    def _state(self, section: str) -> Arrays:
        if not tf.executing_eagerly():
            raise RuntimeError("Checkpoints was called in a graph. Call it outside tf.function.")
        if section == MODEL:
            return {
                f"{path}:{name}": _as_array(value)
                for path, layer in self._layers().items()
                for name, value in (self._own(layer) | _by_hand(layer) | _assets(layer)).items()
            }
        if isinstance(self._optimizer, Optimizer):
            return {n: np.array(own) for n, own in self._optimizer.saved_state.save().items()}
        return {name: _as_array(variable) for name, variable in self._stock_variables().items()}

    def _retrace(self) -> None:
        """A model's graphs hold the vocabularies that it had."""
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
        optimizer, shapes = self._optimizer, {name: a.shape for name, a in arrays.items()}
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
        layers = {path: (layer, self._own(layer)) for path, layer in self._layers().items()}
        by_hand = {
            f"{p}:{n}": v for p, (own, _) in layers.items() for n, v in _by_hand(own).items()
        }
        wanted = {name: variable.shape for name, variable in by_hand.items()}
        for path, (layer, own) in layers.items():
            fixed = not isinstance(layer, IdLayer)
            wanted |= {f"{path}:{n}": _shape(value) if fixed else None for n, value in own.items()}
        assets = {path: _assets(layer) for path, (layer, _) in layers.items()}
        wanted |= {f"{path}:{name}": None for path, own in assets.items() for name in own}
        check_fit(shapes, wanted, optimizer is not None)

        def load() -> None:
            _assign(by_hand, arrays)
            for path, (layer, own) in layers.items():
                if saved := {name: arrays[f"{path}:{name}"] for name in own}:
                    table = isinstance(layer, TableLayer)
                    (layer.embeddings.store.restore if table else layer.load_own_variables)(saved)
                files = {name: arrays[f"{path}:{name}"] for name in assets[path]}
                if not all(np.array_equal(files[name], assets[path][name]) for name in files):
                    _load_assets(layer, files)
                    self._retrace()

        return load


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
        self._schedule, self._first = Schedule(every, resume, wait), 0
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
        """With ``steps_per_execution``, several have passed."""
        self._schedule.after_batches(max(batch - self._first + 1, 1))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._schedule.after_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._schedule.end()
