"""The layers of many named fields on JAX and PyTorch."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops
from numpy import ndarray

from gradpipe.ids import encoded
from gradpipe.ids.frames import ColumnName, fields_first, named_columns
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras.layers.embeddings import DynamicEmbedding, DynamicEmbeddingBag
from gradpipe.keras.layers.table_layer import IdLayer
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.features import BaseCollection, BaseFeatures
from gradpipe.keras_base.layers.field_layers import BaseFieldLayers
from gradpipe.layers.inputs import field_column, fitted
from gradpipe.layers.layer import Output
from gradpipe.saving.names import field_label
from gradpipe.tables.table import AnyTable, Table


class FieldLayers(IdLayer, BaseFieldLayers[AnyTable]):
    embedding_class = DynamicEmbedding
    bag_class = DynamicEmbeddingBag


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingCollection(BaseCollection[AnyTable], FieldLayers[AnyTable]):
    """As `gradpipe.tensorflow.DynamicEmbeddingCollection`. A model gives it `tensors`."""

    def tensors(self, ids: Any) -> dict[ColumnName, Tensor]:
        """Each field's ids as bytes that Keras cannot change, from a frame or ``[..., fields]``."""
        with naming(self.name):
            columns = named_columns(ids, self.fields)
            if columns is None:
                id_bytes.refuse_plain_tensor(ids)
                columns = list(fields_first(ids, self.fields))
        tensors = {}
        for layer, column in zip(self.field_layers, columns, strict=True):
            if not id_bytes.is_encoded(column):
                with naming(layer.column):
                    id_bytes.refuse_plain_tensor(column)
                    column = column_of(column, of_frame=True, kind=layer.schema().kind)
            tensors[layer.column] = layer.tensors(column)
        return tensors

    def inputs(self, ids: Any) -> dict[ColumnName, keras.KerasTensor]:
        """A ``keras.Input`` for each of `tensors`."""
        tensors = self.tensors(ids)
        return {name: id_bytes.declared(tensors[name], field_label(name)) for name in tensors}

    def call(self, ids: Any, training: bool | None = None) -> Any:
        columns = list(self.tensors(ids).values())
        shape = tuple(columns[0].shape[:-1])
        flat = [ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in columns]
        rows = self._look_up(self.field_layers, "stack", flat, {}, training)
        return ops.reshape(rows, (*shape, len(columns), self.dim))

    def compute_mask(self, ids: Any, mask: Tensor = None) -> Any:
        if not self.field_layers[0].mask_padding:
            return None
        pairs = zip(self.field_layers, self.tensors(ids).values(), strict=True)
        return ops.stack([layer.compute_mask(column) for layer, column in pairs], -1)

    def compute_output_spec(self, ids: Any, training: bool | None = None) -> Any:
        first, *_ = self.tensors(ids).values()
        return keras.KerasTensor(
            (*first.shape[:-1], len(self.fields), self.dim), self.compute_dtype
        )


@keras.saving.register_keras_serializable("gradpipe")
class DynamicFeatures(BaseFeatures, FieldLayers[Table]):
    """As `gradpipe.tensorflow.DynamicFeatures`. In a model, it takes what `tensors` gives."""

    def tensors(self, frame: Any) -> dict[str, Tensor]:
        """A frame's fields as bytes that Keras cannot change, for ``fit`` and ``predict``.

        Lists are filled up to one length. `inputs` declares these to a functional model.
        """
        columns = self._columns(frame, self.field_layers)
        weighted_by = dict(self._weighted_by)
        tensors = {}
        for layer in self.field_layers:
            weights_name = weighted_by.get(layer.column)
            ids = columns[layer.column]
            weights = None if weights_name is None else columns[weights_name]
            if not id_bytes.is_encoded(ids):
                with naming(layer.column):
                    ids, weights = self._encode(layer, ids, weights)
            tensors[layer.name] = ids
            if weights_name is not None:
                tensors[field_label(weights_name)] = weights
        return tensors

    def _encode(self, layer: Any, given: Any, weights: Any) -> tuple[ndarray, Tensor]:
        id_bytes.refuse_plain_tensor(given)
        field = layer.schema()
        column = field_column(given, field)
        if not (weights is None or ops.is_tensor(weights)):
            weights = weights_of(weights, column)
        column = fitted(column, field, self._as_dict)
        column = id_bytes.in_tables_kind(column, layer.embeddings.store.space)
        if field.combiner is not None and column.offsets is None:
            column = column.rows_as_bags()
        ids = encoded.padded(column, round_up=field.combiner is not None)
        if isinstance(weights, ndarray):
            weights = encoded.padded_like(weights, ids)
        return encoded.encode(ids), weights

    def inputs(self, frame: Any) -> dict[str, keras.KerasTensor]:
        """A ``keras.Input`` for each of `tensors`."""
        return {name: id_bytes.declared(x, name) for name, x in self.tensors(frame).items()}

    def masks(self, frame: Any) -> dict[ColumnName, Tensor]:
        """For each field with a ``max_len``, ``[batch, max_len]`` flags that mark the real ids."""
        tensors = self.tensors(frame)
        layers = [layer for layer in self.field_layers if layer.max_len is not None]
        return {layer.column: id_bytes.IdMask.of(tensors[layer.name], None) for layer in layers}

    def call(self, frame: Any, training: bool | None = None) -> Any:
        tensors = self.tensors(frame)
        numbers = {name: number for number, name in enumerate(self.fields)}
        weights = {numbers[name]: tensors[field_label(by)] for name, by in self._weighted_by}
        ids = [tensors[layer.name] for layer in self.field_layers]
        output: Output = "dict" if self._as_dict else "concat"
        return self._look_up(self.field_layers, output, ids, weights, training)

    def compute_mask(self, frame: Any, mask: Tensor = None) -> Any:
        if not self._as_dict or not any(layer.mask_padding for layer in self.field_layers):
            return None
        tensors = self.tensors(frame)
        return {
            layer.column: layer.compute_mask(tensors[layer.name]) if layer.mask_padding else None
            for layer in self.field_layers
        }

    def compute_output_spec(self, frame: Any, training: bool | None = None) -> Any:
        columns = self._columns(frame, self.field_layers)
        specs = {}
        for layer in self.field_layers:
            ids = columns[layer.column]
            id_bytes.check_symbolic(layer.name, ids)
            shape = ids.shape[:1] if layer.combiner else ids.shape[:-1]
            if layer.max_len is not None:
                shape = shape[0], layer.max_len
            specs[layer.column] = keras.KerasTensor((*shape, layer.dim), self.compute_dtype)
        if self._as_dict:
            return specs
        return keras.KerasTensor((ids.shape[0], self.dim), self.compute_dtype)
