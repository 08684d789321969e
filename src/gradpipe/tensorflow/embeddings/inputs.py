"""Whatever holds a layer's ids, as tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, objects, refusal
from gradpipe.ids.reading import column_of, padding_key
from gradpipe.layers.fields import not_one_id
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor

_FLOAT_REMEDY = (
    "In fit(), Keras makes float32 of a frame's float64 columns: pass layer.tensors(frame) instead."
)


class FloatIds(TypeError, NotImplementedError):
    """The second base makes a ``Sequential`` with no ``Input``, which guesses float32, give up
    building a graph of its layers and call them in turn on its real input."""


class Ids(NamedTuple):
    """Dense or ragged ids and, if any may be missing, a vector that says which are not."""

    tensor: Tensor
    present: Tensor = None

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.tensor, tf.RaggedTensor)

    @property
    def flat(self) -> Ids:
        values = self.tensor.flat_values if self.is_ragged else self.tensor
        return Ids(values if values.shape.rank == 1 else tf.reshape(values, [-1]), self.present)

    def shaped_like(self, flat: Tensor) -> Tensor:
        """A value for each id, in the ids' structure."""
        if self.is_ragged:
            return self.tensor.with_flat_values(flat)
        return tf.reshape(flat, tf.shape(self.tensor))

    def single(self, name: str) -> Ids:
        """One id for each example, missing where its list is empty."""
        tensor = self.tensor
        if not self.is_ragged:
            if tensor.shape.rank is not None and tensor.shape[1:] not in ([], [1], [None]):
                raise not_one_id(f"shape {tensor.shape}")
            return Ids(tf.reshape(tensor, tf.shape(tensor)[:1]), self.present)
        sizes, (values, present) = tensor.row_lengths(), self.flat
        with _checked(name, sizes <= 1, not_one_id("lists")):
            places = tf.where(sizes > 0, tensor.row_starts() + 1, 0)
        present = sizes > 0 if present is None else tf.gather(tf.pad(present, [[1, 0]]), places)
        return Ids(tf.gather(tf.concat([tf.zeros(1, values.dtype), values], 0), places), present)


def _checked(name: str, condition: Tensor, error: Exception) -> Any:
    """Raise now if that can be, and else before what is made in this context."""
    if tf.executing_eagerly():
        if not tf.reduce_all(condition):
            raise error
        return tf.control_dependencies([])
    message = f"{name}: {error}"
    check = tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])
    return tf.control_dependencies([check])


def _are_ids(dtype: Any) -> bool:
    return tf.as_dtype(dtype).is_integer or dtype == "string"


def check_symbolic(name: str, dtype: str, *, named: bool = False) -> None:
    if not (_are_ids(dtype) or (named and dtype == "float64")):
        remedy = "Start the model with keras.Input(shape, dtype='int64'), or 'string'."
        quirks.track_layers_of_sequentials()
        raise FloatIds(f"{name}: {refusal(dtype)} {remedy}")


def _stand_in(name: str, floats: Tensor, strings: bool) -> Tensor:
    """To load or export a subclassed model, Keras traces it on float32 and throws the graph away.
    That trace must succeed, and could never run."""
    with _checked(name, tf.constant(False), refusal(floats.dtype.name)):
        return tf.as_string(floats) if strings else tf.cast(floats, tf.int64)


def from_column(column: Column, strings: bool) -> Ids:
    """``strings`` are what a column with no ids is taken for."""
    kind, values = column.kind or ("string" if strings else "int64"), column.values
    if kind == "string":
        values = objects([b""] * len(values))
        values[column.mask] = column.keys()
    tensor = tf.constant(
        (values.view(kind) if kind == "uint64" else values).reshape(column.shape), kind
    )
    if column.offsets is not None:
        tensor = tf.RaggedTensor.from_row_splits(tensor, column.offsets, validate=False)
    return Ids(tensor, None if column.present is None else tf.constant(column.present))


def as_ids(
    name: str, given: Any, strings: bool, *, named: bool = False, lists: bool = False
) -> Ids:
    """Without loss. A sparse tensor's rows are ``lists``, or else its gaps are missing values.

    ``strings`` are what is expected. A ``named`` column is a frame's, which may be float64.
    """
    if isinstance(given, Ids):
        return given
    if not tf.is_tensor(given):
        return from_column(column_of(given, named=named, lists=lists), strings)
    if isinstance(given, tf.SparseTensor) and lists and given.shape.rank != 1:
        given = rows_of(given)
    if isinstance(given, tf.SparseTensor):
        values, present = as_ids(name, given.values, strings, named=named)
        present = tf.ones(tf.shape(values), tf.bool) if present is None else present
        ids, present = (
            tf.sparse.to_dense(given.with_values(own), validate_indices=False)
            for own in (values, present)
        )
        ids.set_shape(given.shape)
        return Ids(ids, tf.reshape(present, [-1]))
    if _are_ids(given.dtype):
        return Ids(given)
    if isinstance(given, tf.RaggedTensor):
        values, present = as_ids(name, given.flat_values, strings, named=named)
        return Ids(given.with_flat_values(values), present)
    if named and given.dtype == tf.float64:
        present = ~tf.math.is_nan(given)
        values = tf.where(present, given, 0)
        error = ValueError("ids are float64, but not all are whole and below 2**53. Use strings.")
        with _checked(name, (tf.abs(values) < 2.0**53) & tf.equal(values, tf.floor(values)), error):
            return Ids(tf.cast(values, tf.int64), tf.reshape(present, [-1]))
    graph = getattr(tf.compat.v1.get_default_graph(), "name", "")
    if graph.startswith(("serving_default", "scratch_graph")):
        return Ids(_stand_in(name, given, strings))
    raise TypeError(f"{refusal(given.dtype.name)} {_FLOAT_REMEDY * named}".rstrip())


def rows_of(tensor: tf.SparseTensor) -> tf.RaggedTensor:
    if tensor.shape.rank != 2:
        raise ValueError(f"sparse input has rank {tensor.shape.rank}. Pass [bags, n].")
    order = tf.argsort(tensor.indices[:, 0], stable=True)
    values, rows = tf.gather(tensor.values, order), tf.gather(tensor.indices[:, 0], order)
    return tf.RaggedTensor.from_value_rowids(values, rows, tensor.dense_shape[0])


def is_padding(ids: Tensor, padding_id: Id) -> Tensor:
    kind = ids.dtype.name if ids.dtype in (tf.string, tf.uint64) else "int64"
    key = padding_key(padding_id, kind)
    key = key.view(np.uint64) if kind == "uint64" else key
    return tf.equal(ids if kind == "string" else tf.cast(ids, kind), tf.constant(key, kind)[0])


def plain(padding_id: Id | None) -> Id | None:
    """For a config."""
    return padding_id.item() if isinstance(padding_id, np.generic) else padding_id


@keras.saving.register_keras_serializable("gradpipe")
class PaddingMask(keras.layers.Layer):
    """A functional model's masks must come from operations that it can save."""

    def __init__(self, padding_id: Id, **options: Any) -> None:
        super().__init__(**options)
        self.padding_id = padding_id

    def call(self, ids: Tensor) -> Tensor:
        return ~is_padding(ids, self.padding_id)

    def compute_output_spec(self, ids: Tensor) -> Any:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> Json:
        return {**super().get_config(), "padding_id": plain(self.padding_id)}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        padding_id = keras.saving.deserialize_keras_object(config["padding_id"])
        return cls(**{**config, "padding_id": padding_id})
