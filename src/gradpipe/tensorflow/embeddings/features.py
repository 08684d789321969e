"""Keras layers of many named fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.ids.frames import ColumnName, check_matrix_shape, columns_by_name, named_columns
from gradpipe.ids.keys import naming
from gradpipe.keras_base.layers.features import BaseCollection, BaseFeatures
from gradpipe.layers.inputs import TensorIds, field_column
from gradpipe.layers.layer import LayerInput
from gradpipe.saving.names import field_label
from gradpipe.tables.table import AnyTable, Table
from gradpipe.tensorflow.embeddings.inputs import declared
from gradpipe.tensorflow.graph import Tensor, plain_python

from .field_layers import FieldLayers
from .inputs import GivenIds
from .ops import in_shape
from .reading import MISSING, FieldTensors, SequenceMask
from .table_layer import TableLayer


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingCollection(BaseCollection[AnyTable], FieldLayers[AnyTable]):
    """Many named fields of one width, each with a table of its own, in one call.

    It maps ``[batch, fields]``, or a dict of ``[batch]`` ids, to ``[batch, fields, dim]``. The
    other arguments are those of `DynamicEmbedding`, and apply to each field. For bags or mixed
    widths, use `DynamicFeatures`.

    Args:
        fields: Their names. Each is a weight, ``<layer>/<field>/embeddings``.
        tables: Existing tables for some or all fields, by name.

    Example:
        >>> layer = gk.DynamicEmbeddingCollection(["user", "item"], 8)
        >>> layer({"user": ["ann", "bo", "cy"], "item": [7, 8, 7]}).shape
        TensorShape([3, 2, 8])
    """

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Any:
        with naming(self.name):
            columns = named_columns(ids, self.fields)
        by_field: Any
        if columns is None:
            given = self.field_layers[0].ids_in(ids)
            with naming(self.name):
                check_matrix_shape(given.tensor.shape, self.fields)
            shape = tf.shape(given.tensor)[:-1]
            known_shape = given.tensor.shape[:-1]
            by_field = self._fields_of_matrix(given, tf.reduce_prod(shape))
        else:
            singles = [
                self._single_ids(*pair) for pair in zip(self.field_layers, columns, strict=True)
            ]
            shape = tf.shape(singles[0].tensor)
            known_shape = singles[0].tensor.shape
            by_field = [single.flat for single in singles]
        rows = self._look_up(self.field_layers, "stack", LayerInput(by_field, {}, {}), training)
        return in_shape(rows, shape, known_shape)

    def tensors(self, frame: Any) -> dict[ColumnName, Tensor]:
        """Each field's column of a frame, as `DynamicEmbedding.tensors` gives it."""
        columns = columns_by_name(frame, self.fields)
        return {layer.column: layer.tensors(columns[layer.column]) for layer in self.field_layers}

    def inputs(self, frame: Any) -> dict[ColumnName, keras.KerasTensor]:
        """A ``keras.Input`` for each of `tensors`."""
        return {name: declared(ids, field_label(name)) for name, ids in self.tensors(frame).items()}

    def _single_ids(self, layer: TableLayer, column: Any) -> GivenIds:
        given = layer.ids_in(column, of_frame=True)
        with naming(layer.name):
            return given.single(layer.name) if given.is_ragged else given

    def _fields_of_matrix(self, given: GivenIds, examples: Tensor) -> Tensor | list[TensorIds]:
        """Split ``[..., fields]`` ids by field, unless live tables can take them as one tensor."""
        count = len(self.field_layers)
        matrix = tf.reshape(given.tensor, [examples, count])
        if given.present is not None:
            masks = tf.unstack(tf.reshape(given.present, [-1, count]), axis=1)
            return [
                TensorIds(*pair) for pair in zip(tf.unstack(matrix, axis=1), masks, strict=True)
            ]
        if matrix.dtype == tf.string or self.field_layers[0].static_rows is not None:
            return [TensorIds(column) for column in tf.unstack(matrix, axis=1)]
        return matrix

    def compute_mask(self, ids: Tensor, mask: Tensor = None) -> Any:
        first = self.field_layers[0]
        if not first.mask_padding or (columns := named_columns(ids, self.fields)) is None:
            return first.compute_mask(ids)
        masks = [f.compute_mask(c) for f, c in zip(self.field_layers, columns, strict=True)]
        return keras.ops.stack(masks, -1)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        if (columns := named_columns(ids, self.fields)) is not None:
            shape = columns[0].shape[: 1 if columns[0].ragged else None]
        else:
            check_matrix_shape(ids.shape, self.fields)
            columns = [ids] * len(self.fields)
            shape = ids.shape[:-1]
        for layer, column in zip(self.field_layers, columns, strict=True):
            layer.note_symbolic(column, of_frame=column is not ids)
        return keras.KerasTensor((*shape, len(self.fields), self.dim), self.compute_dtype)

    def compute_output_shape(self, ids_shape: Any) -> tuple[int | None, ...]:
        leading = ids_shape[self.fields[0]] if isinstance(ids_shape, Mapping) else ids_shape[:-1]
        return (*leading, len(self.fields), self.dim)


@keras.saving.register_keras_serializable("gradpipe")
class DynamicFeatures(BaseFeatures, FieldLayers[Table]):
    """Maps a data frame to its fields' rows: any mix of widths, kinds of id, bags and tables.

    Columns are found by name in a dict, a pandas or polars frame, or an Arrow table or batch. Other
    columns are ignored, and missing values read as zeros. ``fit`` takes a frame through `tensors`.

    Args:
        fields: For each column a `gradpipe.Field`, or a width.
        output: ``"concat"`` gives ``[batch, dim]``, the fields in order. ``"dict"`` gives them by
            name, and lets a field without a combiner hold a sequence.
        **defaults: A ``dim``, and a layer's and a table's options, for fields that lack their own.
            Keras's own arguments for a layer go here too.

    Example:
        >>> features = gk.DynamicFeatures({"user": 8, "tags": gp.Field(4, combiner="mean")})
        >>> features({"user": [7, None], "tags": [["jazz", "live"], []]}).shape
        TensorShape([2, 12])
    """

    def _read(self, frame: Any, layers: Sequence[TableLayer]) -> list[FieldTensors]:
        columns = self._columns(frame, layers)
        weighted_by = dict(self._weighted_by)
        found = []
        for layer in layers:
            ids = columns[layer.column]
            weights = columns[weighted_by[layer.column]] if layer.column in weighted_by else None
            missing = _missing(frame, layer)
            found.append(layer.reader().field(ids, weights, missing, self._as_dict))
        return found

    def tensors(self, frame: Any) -> dict[str, Tensor]:
        """A frame's fields as a dict of tensors, for ``fit``, ``predict`` and ``tf.data``.

        Lists become ragged, or dense with a ``max_len``. No id is reserved for a missing value, so
        beside each field's ids there is a mask, ``"<field>.missing"``. `inputs` declares these to
        a functional model.
        """
        weighted_by = dict(self._weighted_by)
        layers = self.field_layers
        tensors = {}
        for layer, (ids, weights) in zip(layers, self._read(frame, layers), strict=True):
            tensors[layer.name] = ids.tensor
            tensors[layer.name + MISSING] = ~ids.mask
            if weights is not None:
                tensors[field_label(weighted_by[layer.column])] = ids.shaped_like(weights)
        return tensors

    def inputs(self, frame: Any) -> dict[str, keras.KerasTensor]:
        """A ``keras.Input`` for each of `tensors`. A field with no kind has this frame's."""
        columns = self._columns(frame, self.field_layers)
        tensors = self.tensors(frame)
        for layer in self.field_layers:
            ids = columns[layer.column]
            space = layer.embeddings.store.space
            has_kind = space.kind or space.expects_strings or layer.padding_id is not None
            with naming(layer.column):
                if not (has_kind or tf.is_tensor(ids) or field_column(ids, layer.schema()).kind):
                    raise ValueError(
                        "the column is blank in this frame, so its type is not known. Declare the "
                        "field's kind=, or pass a frame in which it has an id."
                    )
            space.expects_strings |= tensors[layer.name].dtype == tf.string
        return {name: declared(tensor, name) for name, tensor in tensors.items()}

    @plain_python
    def masks(self, frame: Any) -> dict[ColumnName, Tensor]:
        """For each field with a ``max_len``, ``[batch, max_len]`` flags that mark the real ids."""
        layers = [layer for layer in self.field_layers if layer.max_len is not None]
        columns = self._columns(frame, layers)
        masks = {}
        for layer in layers:
            ids = columns[layer.column]
            if isinstance(ids, keras.KerasTensor):
                masks[layer.column] = SequenceMask.of(layer.schema())(ids, _missing(frame, layer))
            else:
                masks[layer.column] = self._read(frame, [layer])[0].ids.mask
        return masks

    @plain_python
    def call(self, frame: Any, training: bool | None = None) -> Any:
        by_field = []
        weighted = {}
        sequences = {}
        masks = {}
        for number, (ids, weights) in enumerate(self._read(frame, self.field_layers)):
            layer = self.field_layers[number]
            if layer.combiner is not None:
                with naming(layer.column):
                    by_field.append(_in_bags(ids))
            else:
                by_field.append(ids.flat)
                if ids.tensor.shape.rank != 1:
                    sequences[number] = ids.tensor
            if weights is not None:
                weighted[number] = weights
            if layer.max_len is not None and layer.default_row is not None:
                masks[number] = ids.mask
        given = LayerInput(by_field, weighted, sequences, masks)
        return self._look_up(
            self.field_layers, "dict" if self._as_dict else "concat", given, training
        )

    def compute_mask(self, frame: Any, mask: Tensor = None) -> Any:
        if not self._as_dict or not any(layer.mask_padding for layer in self.field_layers):
            return None
        columns = self._columns(frame, self.field_layers)
        of_sequences = self.masks(frame)
        masks: dict[ColumnName, Tensor] = {}
        for layer in self.field_layers:
            ids = columns[layer.column]
            if not layer.mask_padding or (layer.separator is not None and layer.max_len is None):
                masks[layer.column] = None
            elif layer.max_len is not None:
                masks[layer.column] = of_sequences[layer.column]
            elif isinstance(ids, keras.KerasTensor):
                masks[layer.column] = layer.compute_mask(ids)
            else:
                masks[layer.column] = layer.compute_mask(self._read(frame, [layer])[0].ids)
        return masks

    def compute_output_spec(self, frame: Any, training: bool | None = None) -> Any:
        columns = self._columns(frame, self.field_layers)
        specs = {}
        for layer in self.field_layers:
            ids = columns[layer.column]
            layer.note_symbolic(ids, of_frame=True)
            specs[layer.column] = self._spec_of_field(layer, ids)
        if self._as_dict:
            return specs
        return keras.KerasTensor((ids.shape[0], self.dim), self.compute_dtype)

    def _spec_of_field(self, layer: TableLayer, ids: keras.KerasTensor) -> keras.KerasTensor:
        batch = ids.shape[0]
        dtype = self.compute_dtype
        if layer.combiner is not None:
            return keras.KerasTensor((batch, layer.dim), dtype)
        if layer.max_len is not None:
            return keras.KerasTensor((batch, layer.max_len, layer.dim), dtype)
        if layer.separator is not None and len(ids.shape) == 1:
            return keras.KerasTensor((batch, None, layer.dim), dtype, ragged=True)
        return keras.KerasTensor((*ids.shape, layer.dim), dtype, ragged=ids.ragged)


def _missing(frame: Any, layer: TableLayer) -> Tensor | None:
    """Find the mask that `DynamicFeatures.tensors` has put beside a field's ids."""
    return frame.get(layer.name + MISSING) if isinstance(frame, Mapping) else None


def _in_bags(ids: GivenIds) -> TensorIds:
    """Take one bag for each example. A flat column has bags of one id."""
    if ids.tensor.shape.rank == 1:
        ids = ids._replace(tensor=ids.tensor[:, None])
    if ids.tensor.shape.rank not in (2, None):
        raise ValueError(f"ids have shape {ids.tensor.shape}. Pass [batch, n].")
    return ids.in_bags()
