"""Whatever holds a layer's ids, as tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.ids.column import Column
from gradpipe.ids.keys import TEXT_KINDS, Id, objects, refusal
from gradpipe.keras_base.layers.table_layer import FloatIds, plain
from gradpipe.layers.inputs import TensorIds, not_one_id
from gradpipe.layers.ops import Bags
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor

from .ops import TensorFlowOps

_FLOAT_REMEDY = (
    "In fit(), Keras makes float32 of a frame's float64 columns: pass layer.tensors(frame) instead."
)


class GivenIds(NamedTuple):
    """Dense or ragged ids and, if any may be missing, a vector that says which are not."""

    tensor: Tensor
    present: Tensor = None

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.tensor, tf.RaggedTensor)

    @property
    def flat(self) -> TensorIds:
        values = self.tensor.flat_values if self.is_ragged else self.tensor
        return TensorIds(
            values if values.shape.rank == 1 else tf.reshape(values, [-1]), self.present
        )

    @property
    def mask(self) -> Tensor:
        """Which ids are not missing, in their structure."""
        all_present = tf.ones(tf.shape(self.flat.values), tf.bool)
        return self.shaped_like(all_present if self.present is None else self.present)

    def in_bags(self) -> TensorIds:
        """Take the last axis of dense ids for the bags, or the rows of ragged ones."""
        ids = self.tensor
        if self.is_ragged:
            if ids.shape.rank != 2:
                raise ValueError(f"ragged ids have rank {ids.shape.rank}. Pass [bags, (n)].")
            return self.flat._replace(bags=Bags(tf.cast(ids.row_splits, tf.int64)))
        if ids.shape.rank is not None and ids.shape.rank < 2:
            raise ValueError(f"ids have shape {ids.shape}. Pass [bags, n], or a ragged tensor.")
        count = tf.reduce_prod(tf.shape(ids)[:-1])
        size = tf.shape(ids)[-1]
        offsets = tf.cast(tf.range(count + 1) * size, tf.int64)
        return self.flat._replace(bags=Bags(offsets, [count, size]))

    def shaped_like(self, flat: Tensor) -> Tensor:
        """Put a value for each id in the ids' structure."""
        if self.is_ragged:
            return self.tensor.with_flat_values(flat)
        return tf.reshape(flat, tf.shape(self.tensor))

    def single(self, name: str) -> GivenIds:
        """Return one id for each example, missing where its list is empty."""
        tensor = self.tensor
        if not self.is_ragged:
            if tensor.shape.rank is not None and tensor.shape[1:] not in ([], [1], [None]):
                raise not_one_id(f"shape {tensor.shape}")
            return GivenIds(tf.reshape(tensor, tf.shape(tensor)[:1]), self.present)
        sizes = tensor.row_lengths()
        values, present, _ = self.flat
        with checked(name, sizes <= 1, not_one_id("lists")):
            places = tf.where(sizes > 0, tensor.row_starts() + 1, 0)
        present = sizes > 0 if present is None else tf.gather(tf.pad(present, [[1, 0]]), places)
        after_a_blank = tf.concat([tf.zeros(1, values.dtype), values], 0)
        return GivenIds(tf.gather(after_a_blank, places), present)


def checked(name: str, condition: Tensor, error: Exception) -> Any:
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


def check_symbolic(name: str, dtype: str, *, of_frame: bool = False) -> None:
    if not (_are_ids(dtype) or dtype == "bool" or (of_frame and dtype == "float64")):
        remedy = "Start the model with keras.Input(shape, dtype='int64'), or 'string'."
        quirks.track_layers_of_sequentials()
        raise FloatIds(f"{name}: {refusal(dtype)} {remedy}")


def _stand_in(name: str, floats: Tensor, strings: bool) -> Tensor:
    """Make ids for a trace that must succeed, though it could never run.

    To load or export a subclassed model, Keras traces it on float32 and throws the graph away.
    """
    with checked(name, tf.constant(False), refusal(floats.dtype.name)):
        return tf.as_string(floats) if strings else tf.cast(floats, tf.int64)


def from_column(column: Column, kind_if_blank: str) -> GivenIds:
    """Turn a checked column into tensors."""
    kind = column.kind or kind_if_blank
    kind = "string" if kind in TEXT_KINDS else kind
    values = column.values.view(np.uint64) if kind == "uint64" else column.values
    if kind == "string":
        values = objects([b""] * len(values))
        values[column.mask] = column.keys()
    tensor = tf.constant(values.reshape(column.shape), kind)
    if column.offsets is not None:
        tensor = tf.RaggedTensor.from_row_splits(tensor, column.offsets, validate=False)
    return GivenIds(tensor, None if column.present is None else tf.constant(column.present))


def as_ids(
    name: str,
    given: Tensor,
    strings: bool,
    *,
    of_frame: bool = False,
    lists: bool = False,
) -> GivenIds:
    """Take a dense, ragged or sparse tensor for ids, without loss.

    Args:
        strings: Whether strings are expected.
        of_frame: Whether it is a frame's column, which may be float64.
        lists: Whether a sparse tensor's rows are lists. Otherwise its gaps are missing values.
    """
    if isinstance(given, tf.SparseTensor) and lists and given.shape.rank != 1:
        given = rows_of(given)
    if isinstance(given, tf.SparseTensor):
        values, present = as_ids(name, given.values, strings, of_frame=of_frame)
        present = tf.ones(tf.shape(values), tf.bool) if present is None else present
        ids = tf.sparse.to_dense(given.with_values(values), validate_indices=False)
        present = tf.sparse.to_dense(given.with_values(present), validate_indices=False)
        ids.set_shape(given.shape)
        return GivenIds(ids, tf.reshape(present, [-1]))
    if given.dtype == tf.bool:
        return GivenIds(tf.cast(given, tf.int64))
    if _are_ids(given.dtype):
        return GivenIds(given)
    if isinstance(given, tf.RaggedTensor):
        values, present = as_ids(name, given.flat_values, strings, of_frame=of_frame)
        return GivenIds(given.with_flat_values(values), present)
    if of_frame and given.dtype == tf.float64:
        present = ~tf.math.is_nan(given)
        values = tf.where(present, given, 0)
        error = ValueError("ids are float64, but not all are whole and below 2**53. Use strings.")
        with checked(name, (tf.abs(values) < 2.0**53) & tf.equal(values, tf.floor(values)), error):
            return GivenIds(tf.cast(values, tf.int64), tf.reshape(present, [-1]))
    graph = getattr(tf.compat.v1.get_default_graph(), "name", "")
    if graph.startswith(("serving_default", "scratch_graph")):
        return GivenIds(_stand_in(name, given, strings))
    refused = refusal(given.dtype.name)
    raise TypeError(f"{refused} {_FLOAT_REMEDY}") if of_frame else refused


def rows_of(tensor: tf.SparseTensor) -> tf.RaggedTensor:
    if tensor.shape.rank != 2:
        raise ValueError(f"sparse input has rank {tensor.shape.rank}. Pass [bags, n].")
    order = tf.argsort(tensor.indices[:, 0], stable=True)
    values = tf.gather(tensor.values, order)
    rows = tf.gather(tensor.indices[:, 0], order)
    return tf.RaggedTensor.from_value_rowids(values, rows, tensor.dense_shape[0])


def flat_weights(weights: Tensor, ids: GivenIds) -> Tensor:
    """Return a float32 vector, from a tensor with the ids' structure."""
    if isinstance(weights, tf.SparseTensor):
        weights = rows_of(weights)
    vector = tf.cast(GivenIds(weights).flat.values, tf.float32)
    values = ids.flat.values
    if not vector.shape.is_compatible_with(values.shape):
        raise ValueError(
            f"there are {vector.shape[0]} weights for {values.shape[0]} ids. Pass one for each."
        )
    return tf.reshape(vector, tf.shape(values))  # This checks the same when a graph runs.


@keras.saving.register_keras_serializable("gradpipe")
class PaddingMask(keras.layers.Layer):
    """A functional model's masks must come from operations that it can save."""

    def __init__(self, padding_id: Id, **options: Any) -> None:
        super().__init__(**options)
        self.padding_id = padding_id

    def call(self, ids: Tensor) -> Tensor:
        return ~TensorFlowOps().is_padding(ids, self.padding_id)

    def compute_output_spec(self, ids: Tensor) -> Any:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> Json:
        return {**super().get_config(), "padding_id": plain(self.padding_id)}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        padding_id = keras.saving.deserialize_keras_object(config["padding_id"])
        return cls(**{**config, "padding_id": padding_id})


def declared(tensor: Tensor, name: str | None = None) -> keras.KerasTensor:
    """Make the input of a functional model that takes tensors like this one."""
    ragged = isinstance(tensor, tf.RaggedTensor)
    return keras.Input(tuple(tensor.shape[1:]), dtype=tensor.dtype.name, ragged=ragged, name=name)
