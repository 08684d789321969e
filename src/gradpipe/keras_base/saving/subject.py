"""A Keras model and its optimizer, as `Checkpoints` sees them."""

from __future__ import annotations

import collections
import functools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json, decode_json, encode_json
from gradpipe.common.tracing import is_tracing
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.keras_base import quirks
from gradpipe.keras_base.anchor import BaseAnchor
from gradpipe.keras_base.layers.table_layer import BaseIdLayer, BaseTableLayer
from gradpipe.keras_base.training.optimizer import BaseOptimizer
from gradpipe.keras_base.training.optimizer_state import kind_of, other_kind
from gradpipe.saving import names, schema
from gradpipe.saving.loader.gate import Gate
from gradpipe.saving.names import Shape, Shapes
from gradpipe.saving.others import Stateful, stateful
from gradpipe.saving.schema import Schema
from gradpipe.saving.subject import Subject, Weights
from gradpipe.tables.stores.peers import Peers
from gradpipe.tables.stores.protocol import Store

_LAYOUT = "layout"  # An array beside those of the optimizer's state.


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
        name = kind if automatic and not isinstance(layer, BaseIdLayer) else child.name
        name = attributes.get(id(child), name)
        counts[name] += 1
        if id(child) not in seen:
            seen.add(id(child))
            unique_name = f"{name} {counts[name]}" if counts[name] > 1 else name
            yield from _layers(child, f"{path}/{unique_name}".lstrip("/"), seen)


def _saved_by(layer: keras.Layer) -> Arrays:
    """Return what a layer saves itself, but for a table's rows. A `RedisTable` says which it is."""
    saved: dict[str, Any] = {}
    if not isinstance(layer, BaseIdLayer):
        layer.save_own_variables(saved)
    elif isinstance(layer, BaseTableLayer) and layer.embeddings.store.local is None:
        saved = layer.embeddings.store.snapshot()
    return saved


def _by_hand(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return the variables that a layer's own saving leaves out, or would save with its table."""
    variables = {f"seed {n}": seeds.state for n, seeds in enumerate(layer._seed_generators)}
    if isinstance(layer, BaseTableLayer):
        children = layer._flatten_layers(include_self=False)
        of_children = {id(weight) for child in children for weight in child.weights}
        for number, weight in enumerate(layer.weights):
            if not isinstance(weight, BaseAnchor) and id(weight) not in of_children:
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


class KerasSubject(Subject):
    def __init__(
        self,
        model: keras.Layer,
        optimizer: keras.optimizers.Optimizer | None,
        others: Mapping[str, Any],
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        adapted = {name: self._stateful(name, other) for name, other in others.items()}
        super().__init__(model, optimizer is not None, adapted)

    def _stateful(self, name: str, other: Any) -> Stateful:
        if isinstance(other, keras.random.SeedGenerator):
            other = other.state
        if isinstance(other, keras.Variable):
            return Stateful(other.numpy, other.assign)
        return stateful(name, other)

    def _layers(self) -> dict[str, keras.Layer]:
        if is_tracing():
            raise RuntimeError(
                "Checkpoints was called in a graph. Call it outside tf.function or jit."
            )
        if not self._model.built:
            raise ValueError(
                "the model is not built, so it has no weights. Call it on a batch first"
            )
        return dict(_layers(self._model, "", set()))

    def stores(self) -> dict[str, Store]:
        stores = {}
        for path, layer in _layers(self._model, "", set()):
            if isinstance(layer, BaseTableLayer) and layer.embeddings.store.local is not None:
                stores[path or "table"] = layer.embeddings.store
        return stores

    def schema(self) -> Schema:
        found: Schema = {}
        for path, layer in self._layers().items():
            if isinstance(layer, BaseIdLayer):
                for field, record in layer.saved_schema().items():
                    name = "/".join(part for part in (path, field) if part) or "table"
                    found.setdefault(name, record)  # A field's own layer knows less.
        return found

    def peers(self) -> Peers | None:
        return next((store.peers for store in self.stores().values() if store.peers), None)

    def guard_calls(self, gate: Gate) -> None:
        quirks.guard_calls(self._model, gate)

    # The weights

    def weight_arrays(self) -> Arrays:
        arrays = {}
        for path, layer in self._layers().items():
            for name, value in (_saved_by(layer) | _by_hand(layer) | _assets(layer)).items():
                arrays[f"{path}:{name}"] = _as_array(value)
        return arrays

    def weights_in(self, arrays: Arrays) -> Weights:
        return arrays

    def shape_of(self, name: str, weight: Any) -> Shape:
        return weight.shape

    def shapes(self) -> Shapes:
        shapes = {}
        for path, layer in self._layers().items():
            for name, shape in _shapes_in(layer).items():
                shapes[f"{path}:{name}"] = shape
        return shapes

    def load_weights(self, weights: Weights) -> None:
        for path, layer in self._layers().items():
            self._load_layer(layer, f"{path}:", weights)

    def _load_layer(self, layer: keras.Layer, prefix: str, weights: Weights) -> None:
        for name, variable in _by_hand(layer).items():
            if prefix + name in weights:
                variable.assign(weights[prefix + name])
        saved_by_it = _saved_by(layer)
        if any(prefix + name in weights for name in saved_by_it):
            values = _replaced(saved_by_it, prefix, weights)
            if isinstance(layer, BaseTableLayer):
                layer.embeddings.store.restore(values)
            else:
                layer.load_own_variables(values)
        assets = _assets(layer)
        new_assets = _replaced(assets, prefix, weights)
        if not all(np.array_equal(new_assets[name], data) for name, data in assets.items()):
            _load_assets(layer, new_assets)
            self._retrace()

    def _retrace(self) -> None:
        """Drop a model's graphs, which hold the vocabularies that it had."""
        for name in ("train_function", "test_function", "predict_function"):
            if getattr(self._model, name, None) is not None:
                setattr(self._model, name, None)

    def remote_snapshots(self, weights: Weights) -> dict[Store, Arrays]:
        return {
            layer.embeddings.store: {"header": weights[f"{path}:header"]}
            for path, layer in self._layers().items()
            if isinstance(layer, BaseTableLayer) and f"{path}:header" in weights
        }

    # The optimizer

    def is_holding(self) -> bool:
        return isinstance(self._optimizer, BaseOptimizer) and self._optimizer.is_holding

    def _stock_variables(self) -> dict[str, keras.Variable]:
        optimizer = self._optimizer
        assert optimizer is not None
        if not optimizer.built:
            optimizer.build(self._model.trainable_variables)
        return {str(number): variable for number, variable in enumerate(optimizer.variables)}

    def _layout(self) -> Json:
        """Name the optimizer's kind, and the layers of the dense weights that it has state for."""
        paths: dict[int, str] = {}
        for path, layer in self._layers().items():  # A child comes after its parent.
            paths |= {id(weight): path for weight in layer.weights}
        trained = [w for w in self._model.trainable_variables if not isinstance(w, BaseAnchor)]
        layers = [paths.get(id(weight), "") for weight in trained]
        return {"kind": kind_of(self._optimizer), "layers": layers}

    def optimizer_arrays(self) -> Arrays:
        if isinstance(self._optimizer, BaseOptimizer):
            state = self._optimizer.core.save()
        else:
            state = self._stock_variables()
        arrays = {name: _as_array(value) for name, value in state.items()}
        return {**arrays, _LAYOUT: encode_json(self._layout())}

    def stage_optimizer(self, arrays: Arrays, weight_names: Sequence[str]) -> Change:
        optimizer = self._optimizer
        arrays = {name: array.copy() for name, array in arrays.items()}
        if _LAYOUT in arrays:
            _check_layout(decode_json(arrays.pop(_LAYOUT)), self._layout())
        if isinstance(optimizer, BaseOptimizer):
            if "version" not in arrays:
                raise ValueError(
                    "it has a stock optimizer's state. Restore it without an optimizer"
                )
            return functools.partial(optimizer.core.load, arrays)
        variables = self._stock_variables()
        saved = {f"the optimizer's {name}": array.shape for name, array in arrays.items()}
        wanted = {f"the optimizer's {name}": tuple(v.shape) for name, v in variables.items()}
        schema.refuse(names.differences(saved, wanted, partial=False))
        return functools.partial(_assign, variables, arrays)


def _check_layout(saved: Json, present: Json) -> None:
    """Refuse state that a Keras optimizer, which goes by place, would give to other weights."""
    if saved["kind"] != present["kind"]:
        raise ValueError(other_kind(saved["kind"], present["kind"]))
    if saved["layers"] != present["layers"]:
        raise ValueError(
            f"its optimizer trained the layers {list(dict.fromkeys(saved['layers']))}, but this "
            f"one trains {list(dict.fromkeys(present['layers']))}. Build them in that order, and "
            "freeze the same ones"
        )


def _replaced(values: Mapping[str, Any], prefix: str, weights: Weights) -> Arrays:
    """Return a layer's values, with those among the weights in their places."""
    return {
        name: weights[prefix + name] if prefix + name in weights else _as_array(value)
        for name, value in values.items()
    }


def _shapes_in(layer: keras.Layer) -> dict[str, tuple[int, ...] | None]:
    """Return the shape that each of a layer's saved arrays must have, or None if any will do."""
    shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(_assets(layer))
    for name, variable in _by_hand(layer).items():
        shapes[name] = tuple(variable.shape)
    for name, value in _saved_by(layer).items():
        shapes[name] = None if isinstance(layer, BaseIdLayer) else _shape(value)
    return shapes


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)


def _as_array(value: Any) -> ndarray:
    if keras.ops.is_tensor(value) and not hasattr(value, "assign"):
        return np.array(keras.ops.convert_to_numpy(value))
    return value.numpy() if hasattr(value, "numpy") and value.shape else np.array(value)


def _assign(variables: Mapping[str, keras.Variable], arrays: Arrays) -> None:
    for name, variable in variables.items():
        variable.assign(arrays[name])
