"""Copying a Keras model's TensorFlow objects."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from gradpipe.keras_base.layers.copying import BaseCopier

_Trackable = tf.__internal__.tracking.Trackable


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

    def _fill(self, thing: Any, twin: Any) -> None:
        super()._fill(thing, twin)
        if isinstance(twin, keras.Layer):
            children = {name for name, x in vars(thing).items() if isinstance(x, _Trackable)}
            self._layers.append((twin, children))
