"""Keras layers of many named fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

import keras
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.ids.keys import Id, naming
from gradpipe.ids.reading import check_columns, column_of, named_columns, weights_of
from gradpipe.layers.fields import (
    Defaults,
    Field,
    columns_by_name,
    fitted,
    resolve_features,
    resolve_fields,
)
from gradpipe.tables.table import AnyTable, Table
from gradpipe.tensorflow.graph import Tensor, plain_python
from gradpipe.tensorflow.saving.keras_files import table_for

from . import pooling
from .batches import Request
from .field_layers import SETTINGS, FieldLayers
from .inputs import Ids, check_symbolic
from .layers import DynamicEmbedding, DynamicEmbeddingBag
from .table_layer import LayerOptions, TableLayer

_MISSING = "{}.missing"


class FeatureOptions(LayerOptions, Defaults, total=False):
    """The fields' defaults, and the arguments of any Keras layer."""


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingCollection(FieldLayers[AnyTable]):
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

    def __init__(
        self,
        fields: Sequence[str],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        mask_padding: bool = False,
        **table_options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(table_options)
        resolved = resolve_fields(fields, dim, tables, table_options)
        values = padding_id, max_norm, default_row, mask_padding
        shared: Json = dict(zip(SETTINGS, values, strict=True), trainable=self.trainable)
        with keras.name_scope(self.name):
            layers: list[TableLayer] = [
                DynamicEmbedding(dim, table=cast(Table, t), name=n, **shared)
                for n, t in resolved.items()
            ]
        self._hold(layers, order_matters=True)
        self.dim = dim

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Any:
        layers, count = self.field_layers, len(self.field_layers)
        together = all(layer.static_rows is None for layer in layers)
        together &= len({layer.max_norm for layer in layers}) == 1
        with naming(self.name):
            given = named_columns(ids, self.fields)
        if given is not None:
            columns = [f.ids_in(c, named=True) for f, c in zip(layers, given, strict=True)]
            for number, name in enumerate(self.fields):
                if columns[number].is_ragged:
                    with naming(name):
                        columns[number] = columns[number].single(name)
            shape, static = tf.shape(columns[0].tensor), columns[0].tensor.shape
            flat = [column.flat for column in columns]
        else:
            ids, present = layers[0].ids_in(ids)
            with naming(self.name):
                check_columns(ids.shape, self.fields)
            shape, static = tf.shape(ids)[:-1], ids.shape[:-1]
            flat = [Ids(matrix := tf.reshape(ids, [tf.reduce_prod(shape), count]))]
            alike = len({layer.padding_id for layer in layers}) == 1
            if not (together and alike and present is None and ids.dtype != tf.string):
                masks = (
                    [None] * count
                    if present is None
                    else tf.unstack(tf.reshape(present, [-1, count]), axis=1)
                )
                flat = list(map(Ids, tf.unstack(matrix, axis=1), masks))
        if together:
            requests = [Request(*c, f.padding_id) for f, c in zip(layers, flat, strict=False)]
            rows = tf.reshape(self._read(layers, requests, training), [-1, self.dim])
            rows = pooling.limit_norm(rows, layers[0].max_norm)
        else:
            rows = tf.concat(
                [f.rows_for(c, training) for f, c in zip(layers, flat, strict=True)], 1
            )
        return self.shaped(rows, shape, static, count, self.dim)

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
            check_columns(ids.shape, self.fields)
            columns, shape = [ids], ids.shape[:-1]
        for column in columns:
            check_symbolic(self.name, column.dtype, named=column is not ids)
        return keras.KerasTensor((*shape, len(self.fields), self.dim), self.compute_dtype)

    def compute_output_shape(self, ids_shape: Any) -> tuple[int | None, ...]:
        leading = ids_shape[self.fields[0]] if isinstance(ids_shape, Mapping) else ids_shape[:-1]
        return (*leading, len(self.fields), self.dim)

    def get_config(self) -> Json:
        first = self.field_layers[0].get_config()
        return {
            **super().get_config(),
            **{key: first[key] for key in ("dim", *SETTINGS)},
            "fields": list(self.fields),
            "tables": self._links(),
        }

    @classmethod
    def from_config(cls, config: Json) -> Any:
        load = keras.saving.deserialize_keras_object
        links = zip(config["fields"], config["tables"], strict=True)
        tables = {name: table_for(link, f"{config['name']}.{name}") for name, link in links}
        return cls(**{**config, "tables": tables, "padding_id": load(config["padding_id"])})


@keras.saving.register_keras_serializable("gradpipe")
class DynamicFeatures(FieldLayers[Table]):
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

    def __init__(
        self,
        fields: Mapping[str, Field | int],
        *,
        output: str = "concat",
        **defaults: Unpack[FeatureOptions],
    ) -> None:
        super().__init__(defaults)
        resolved, layers = resolve_features(fields, output, defaults), []
        with keras.name_scope(self.name):
            for name, (table, combiner, _, options) in resolved.items():
                own = {**options, "combiner": combiner} if combiner else options
                kind: Any = DynamicEmbeddingBag if combiner else DynamicEmbedding
                own |= {"name": name, "trainable": self.trainable, "dtype": self.dtype_policy}
                if combiner or own.get("padding_id") is None:
                    own.pop("mask_padding", None)  # A default is for the fields that it fits.
                layers.append(kind(table.dim, table=table, **own))
        self._hold(layers, order_matters=output != "dict")
        self._as_dict, self.dim = output == "dict", sum(layer.dim for layer in layers)
        self._weighted_by = tuple((name, f.weights) for name, f in resolved.items() if f.weights)

    def _columns(self, frame: Any) -> dict[str, Any]:
        with naming(self.name):
            return columns_by_name(frame, [*self.fields, *dict(self._weighted_by).values()])

    def _inputs(self, frame: Any) -> list[tuple[Ids, Tensor]]:
        """Each field's ids and weights."""
        given, weighted_by, found = self._columns(frame), dict(self._weighted_by), []
        for layer in self.field_layers:
            name, pooled = layer.name, isinstance(layer, DynamicEmbeddingBag)
            ids, weights = given[name], given.get(weighted_by.get(name, ""))
            with naming(name):
                column = None if tf.is_tensor(ids) else column_of(ids, named=True, lists=True)
                if not (weights is None or tf.is_tensor(weights)):
                    weights = tf.constant(weights_of(weights, column))
                ids = ids if column is None else fitted(column, pooled, self._as_dict)
            ids = layer.ids_in(ids, named=True, lists=pooled or not self._as_dict)
            if isinstance(frame, Mapping) and _MISSING.format(name) in frame:
                missing = Ids(frame[_MISSING.format(name)]).flat.tensor
                ids = ids._replace(present=~tf.cast(missing, tf.bool))
            with naming(name):
                found.append((ids if pooled or self._as_dict else ids.single(name), weights))
        return found

    def tensors(self, frame: Any) -> dict[str, Tensor]:
        """A frame's fields as a dict of tensors, for ``fit``, ``predict`` and ``tf.data``.

        Lists become ragged. No id is reserved for a missing value, so beside each field's ids
        there is a mask, ``"<field>.missing"``. `inputs` declares these to a functional model.
        """
        tensors, weighted_by = {}, dict(self._weighted_by)
        for layer, (ids, weights) in zip(self.field_layers, self._inputs(frame), strict=True):
            missing = tf.zeros(tf.shape(ids.flat.tensor), tf.bool)
            own = {_MISSING.format(layer.name): missing if ids.present is None else ~ids.present}
            if weights is not None:
                own[weighted_by[layer.name]] = pooling.flat_weights(weights, ids)
            tensors[layer.name] = ids.tensor
            tensors |= {name: ids.shaped_like(flat) for name, flat in own.items()}
        return tensors

    def inputs(self, frame: Any) -> dict[str, keras.KerasTensor]:
        """A ``keras.Input`` for each of `tensors`, with the types that this frame has."""
        return {
            name: keras.Input(
                tuple(tensor.shape[1:]),
                dtype=tensor.dtype.name,
                ragged=isinstance(tensor, tf.RaggedTensor),
                name=name,
            )
            for name, tensor in self.tensors(frame).items()
        }

    @plain_python
    def call(self, frame: Any, training: bool | None = None) -> Any:
        results, together = dict.fromkeys(self.fields), {}
        for layer, (ids, weights) in zip(self.field_layers, self._inputs(frame), strict=True):
            if isinstance(layer, DynamicEmbeddingBag) and ids.tensor.shape.rank == 1:
                ids = ids._replace(tensor=ids.tensor[:, None])
            if (request := layer.request(ids, weights)) is None:
                results[layer.name] = layer.embed(ids, weights, training)
            else:
                together[layer] = request
        if together:
            rows = self._read(list(together), list(together.values()), training)
            limits = [layer.max_norm for layer in together]
            if not self._as_dict and len(together) == len(results) and not any(limits):
                return tf.cast(rows, self.compute_dtype)
            parts = tf.split(rows, [layer.dim for layer in together], 1)
            for layer, part, limit in zip(together, parts, limits, strict=True):
                results[layer.name] = tf.cast(pooling.limit_norm(part, limit), self.compute_dtype)
        return results if self._as_dict else tf.concat(list(results.values()), 1)

    def compute_mask(self, frame: Any, mask: Tensor = None) -> Any:
        if not self._as_dict or not any(layer.mask_padding for layer in self.field_layers):
            return None
        given = self._columns(frame)
        return {layer.name: layer.compute_mask(given[layer.name]) for layer in self.field_layers}

    def compute_output_spec(self, frame: Any, training: bool | None = None) -> Any:
        given, specs = self._columns(frame), {}
        for layer in self.field_layers:
            ids, one_row = given[layer.name], isinstance(layer, DynamicEmbeddingBag)
            check_symbolic(layer.name, ids.dtype, named=True)
            shape = *ids.shape[: 1 if one_row else None], layer.dim
            ragged = ids.ragged and not one_row
            specs[layer.name] = keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)
        if self._as_dict:
            return specs
        return keras.KerasTensor((ids.shape[0], self.dim), self.compute_dtype)

    def get_config(self) -> Json:
        fields, weighted_by = [], dict(self._weighted_by)
        for layer, link in zip(self.field_layers, self._links(), strict=True):
            own = {
                k: v for k, v in layer.get_config().items() if k in ("name", "combiner", *SETTINGS)
            }
            fields.append({**own, "table": link, "weights": weighted_by.get(layer.name)})
        output = "dict" if self._as_dict else "concat"
        return {**super().get_config(), "fields": fields, "output": output}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        fields = {}
        for own in map(dict, config["fields"]):
            name = own.pop("name")
            own["table"] = table_for(own["table"], f"{config['name']}.{name}")
            own["padding_id"] = keras.saving.deserialize_keras_object(own["padding_id"])
            fields[name] = Field(**own)
        return cls(**{**config, "fields": fields})
