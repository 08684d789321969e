"""Keras casts a model's inputs to their declared types, which can change ids. A graph shows it."""

from __future__ import annotations

import tensorflow as tf

from gradpipe.tensorflow.graph import Tensor

from .inputs import checked

_INPUTS = (
    "Placeholder",
    "IteratorGetNext",
    "OptionalGetValue",
    "MultiDeviceIteratorGetNextFromShard",
)
_REARRANGING = "Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Unpack"
_BITS_OF_PRECISION = {tf.bfloat16: 8, tf.float16: 11, tf.float32: 24, tf.float64: 53}
_WIDEST = tf.int64, tf.uint64, tf.string


def _operation_before(tensor: tf.Tensor, skipped: tuple[str, ...]) -> tf.Operation:
    """Find the operation that made a tensor's values, passing over those of some types."""
    operation = tensor.op
    while operation.type in skipped:
        operation = operation.inputs[0].op
    return operation


def as_given(name: str, ids: Tensor, is_declared_input: bool) -> Tensor:
    """Undo a cast of the model's input, or make the graph refuse values that it may have changed.

    Args:
        is_declared_input: Whether the ids are a ``keras.Input``, so that no cast is the user's.
    """
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(as_given(name, ids.flat_values, is_declared_input))
    if not tf.is_symbolic_tensor(ids) or not (ids.dtype.is_integer or ids.dtype == tf.string):
        return ids
    cast = _operation_before(ids, _REARRANGING)
    if cast.type != "Cast":
        return ids
    source = cast.inputs[0]
    if source.dtype == tf.bool:
        return ids
    is_input = _operation_before(source, (*_REARRANGING, "Cast")).type in _INPUTS
    if not (is_input or is_declared_input):
        return ids
    if is_declared_input and not source.dtype.is_floating and ids.dtype in _WIDEST:
        return source if cast is ids.op else _in_rank(source, ids.shape.rank)
    if is_declared_input and tf.string in (source.dtype, ids.dtype):
        raise TypeError(
            f"ids are {source.dtype.name}, but the model's input is {ids.dtype.name}. Declare the "
            "field's kind=, and pass layer.tensors(frame)."
        )
    is_exact = _survives(source, ids.dtype, is_declared_input)
    if is_exact is None:
        return ids
    error = ValueError(
        f"ids were cast from {source.dtype.name} to {ids.dtype.name}, which may have changed some. "
        "Keras makes float32 of float64 data, and casts each input to its declared type. Pass "
        "int64 ids, to an Input of that type."
    )
    with checked(name, is_exact, error):
        return tf.identity(ids)


def _in_rank(source: tf.Tensor, rank: int) -> tf.Tensor:
    """Add or drop a last axis of size 1, as Keras does after its cast."""
    if source.shape.rank == rank:
        return source
    return source[..., None] if source.shape.rank < rank else tf.squeeze(source, -1)


def _survives(source: tf.Tensor, dtype: tf.DType, must_be_whole: bool) -> Tensor | None:
    """Say which values a cast to integers leaves as they were meant, or give None if all."""
    if source.dtype.is_floating:
        digits = _BITS_OF_PRECISION[source.dtype]
        values = tf.cast(source, tf.float64)
        lowest = max(1 - 2**digits, dtype.min)
        highest = min(2**digits - 1, dtype.max)
        fits = (values >= float(lowest)) & (values <= float(highest))
        return fits & tf.equal(values, tf.floor(values)) if must_be_whole else fits
    if not (source.dtype.is_integer and dtype.is_integer) or dtype.size >= source.dtype.size == 8:
        return None
    if dtype.min <= source.dtype.min and source.dtype.max <= dtype.max:
        return None
    return tf.equal(tf.cast(tf.cast(source, dtype), tf.float64), tf.cast(source, tf.float64))
