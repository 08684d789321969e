"""Whether a tensor's gradient may be asked for."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import tensorflow as tf

from gradpipe.tensorflow.graph import Tensor, whole_step


def could_be_learned(weights: Tensor) -> bool:
    """Say whether a gradient may be asked for. In a graph, only data's cannot be."""
    if tf.executing_eagerly():
        return is_recorded([weights])
    if not tf.is_symbolic_tensor(weights):
        return True
    while weights.op.type in ("Cast", "Identity", "Reshape"):
        weights = weights.op.inputs[0]
    return weights.op.type not in ("Const", "IteratorGetNext")


def is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Say whether a tape watches any of them. If one does, it keeps the gradient's function."""
    functions = []

    @tf.custom_gradient
    def probe(*values: Tensor) -> tuple[Tensor, object]:
        def gradient(upstream: Tensor) -> Sequence[Tensor]:
            return values

        functions.append(weakref.ref(gradient))
        return values[0], gradient

    with whole_step():
        result = probe(*map(tf.convert_to_tensor, tensors))
    return result is not None and functions[0]() is not None
