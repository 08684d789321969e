"""Copying a Keras model's TensorFlow objects."""

from __future__ import annotations

import enum
from typing import Any

import keras
import tensorflow as tf

from gradpipe.keras_base.layers.copying import BaseCopier

_Trackable = tf.__internal__.tracking.Trackable


# What a compiled model of Keras 2 has, or any of its layers, that refers to the original.
_DROPPED = (
    *("train_function", "train_tf_function", "test_function", "predict_function", "history"),
    *("optimizer", "compiled_loss", "compiled_metrics", "_obj_reference_counts_dict"),
)
_UNTRACKED = {
    "_train_counter",
    "_test_counter",
    "_predict_counter",
    "_checkpoint",
    "_steps_per_execution",
}


def _is_of_keras_2(thing: object, base: str = "") -> bool:
    """Say whether its class has a base, by default any, from ``tf_keras``."""
    kinds = () if isinstance(thing, type | enum.Enum) else type(thing).__mro__
    return any(k.__module__.startswith("tf_keras.") and base in ("", k.__name__) for k in kinds)


class Copier(BaseCopier):
    def __init__(self) -> None:
        super().__init__()
        self._layers: list[tuple[keras.Layer, set[str]]] = []

    def copy(self, root: object) -> Any:
        result = super().copy(root)
        while self._layers:  # TensorFlow's record of each one's children is made anew.
            layer, children = self._layers.pop()
            for name, value in list(vars(layer).items()):
                if name in children:
                    vars(layer)[name] = child = tf.__internal__.tracking.wrap(value)
                    if isinstance(child, _Trackable):
                        layer._track_trackable(child, name, overwrite=True)
        return result

    def _start(self, thing: Any) -> Any:
        if isinstance(thing, tf.Variable):
            return tf.Variable(thing.read_value(), thing.trainable, name=thing.name.split(":")[0])
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            function = self._copy_of(thing.python_function)
            return tf.function(function, input_signature=thing.input_signature)
        if isinstance(thing, _Trackable) and isinstance(thing, tuple):  # These three are wrappers.
            return tuple(map(self._copy_of, thing))
        if isinstance(thing, _Trackable) and isinstance(thing, list | dict):
            return self._to_be_filled(thing, [] if isinstance(thing, list) else {})
        return super()._start(thing)

    def _has_attributes_to_copy(self, thing: object) -> bool:
        if _is_of_keras_2(thing):  # Its graph knows symbolic tensors by their id().
            return hasattr(thing, "__dict__") and not _is_of_keras_2(thing, "KerasTensor")
        return super()._has_attributes_to_copy(thing)

    def _key(self, key: object) -> object:
        return self._copy_of(key) if _is_of_keras_2(key, "Layer") else super()._key(key)

    def _fill(self, thing: Any, twin: Any) -> None:
        is_layer_of_keras_2 = _is_of_keras_2(thing, "Layer")
        dropped = [name for name in _DROPPED if is_layer_of_keras_2 and name in vars(thing)]
        for name in dropped:
            self.replace(vars(thing)[name], None)
        super()._fill(thing, twin)
        if is_layer_of_keras_2:
            vars(twin).pop("_obj_reference_counts_dict", None)
            tracked = map(self._copy_of, thing._self_tracked_trackables)
            vars(twin)["_self_tracked_trackables"] = [x for x in tracked if x is not None]
            vars(twin)["_is_compiled"] = False
        if is_layer_of_keras_2 or isinstance(twin, keras.Layer):
            children = {name for name, x in vars(thing).items() if isinstance(x, _Trackable)}
            if is_layer_of_keras_2:
                children -= _UNTRACKED
            self._layers.append((twin, children))
