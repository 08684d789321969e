"""Keras layers whose rows are in a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Unpack, cast

import keras
import numpy as np
import tensorflow as tf

from .._saved import Json, decode_json, encode_json
from ..fields import check_combiner, check_layer, resolve, resolve_fields
from ..ids.keys import Id, naming
from ..ids.reading import check_columns, named_columns, padding_key
from ..pipeline.backend import Tensor
from ..stores.protocol import Placement
from ..table import (
    AnyTable,
    Table,
    TableOptions,
    check_setting,
    no_such_setting,
    store_of,
)
from . import lookup, pooling
from .anchor import Anchor, draw_seed
from .graph import plain_python
from .saving import TableLink, table_for

_LAYER_ARGUMENTS = ("name", "dtype", "trainable", "activity_regularizer", "autocast")
_STOCK_SETTINGS = (
    *("input_dim", "mask_zero", "enable_lora", "lora_rank"),
    *("embeddings_initializer", "embeddings_regularizer", "embeddings_constraint"),
)


class LayerOptions(TableOptions, total=False):
    """A table's arguments, and those of any Keras layer."""

    name: str | None
    dtype: str | keras.DTypePolicy | None
    trainable: bool
    activity_regularizer: str | keras.Regularizer | None
    autocast: bool


class _IdLayer(keras.layers.Layer):
    """A layer that takes ids as they come, and has nothing to build."""

    _no_settings: tuple[str, ...] = _STOCK_SETTINGS

    def __init__(self, options: LayerOptions) -> None:
        """Takes Keras's own arguments out of ``options``."""
        given = cast(dict[str, object], options)
        super().__init__(**{name: given.pop(name) for name in _LAYER_ARGUMENTS if name in given})
        self.supports_jit = False
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        check_setting(self, name, self._no_settings)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _STOCK_SETTINGS:
            raise no_such_setting(self, name)
        return object.__getattribute__(self, "dim" if name == "output_dim" else name)

    def count_params(self) -> int:
        """Of the rows that its tables have now."""
        tables = [w.store for w in self.weights if isinstance(w, Anchor)]
        return super().count_params() + sum((store.count() - 1) * store.dim for store in tables)

    def get_config(self) -> Json:
        """Keras's own settings, without the constructor's arguments that it would add."""
        dtype = keras.dtype_policies.serialize(self.dtype_policy)
        config = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        if self.activity_regularizer is not None:
            config["activity_regularizer"] = keras.regularizers.serialize(self.activity_regularizer)
        return config

    def _shaped(self, rows: Tensor, leading: Tensor, static: Any, *trailing: int) -> Tensor:
        rows = tf.reshape(rows, tf.concat([leading, trailing], 0))
        rows.set_shape(tf.TensorShape(static).concatenate(trailing))
        return tf.cast(rows, self.compute_dtype)


class TableLayer(_IdLayer, Generic[AnyTable]):
    def __init__(
        self,
        dim: int,
        *,
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        **table_options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(table_options)
        check_layer(padding_id, max_norm)
        own = resolve(dim, table, table_options)
        if store_of(own).placement is Placement.SHARDED:
            raise TypeError("A ShardedTable is for PyTorch. In Keras, use a Table or a RedisTable.")
        store_of(own).ensure_seed(draw_seed)
        self.dim, self.padding_id, self.max_norm = own.dim, padding_id, max_norm
        with keras.name_scope(self.name):
            anchor = Anchor.of(own)
        trainable, anchor.trainable = anchor.trainable, True  # Or Keras could never unfreeze it.
        self.embeddings = anchor
        anchor.trainable = trainable and self.trainable
        self.table_state = anchor.link.state
        self.loads_into: TableLink | None = None  # Set by a collection, for one load.
        self._reader = lookup.Reader([self.name], [anchor])
        self.static_rows: Any = None  # Set by to_static.

    @property
    def table(self) -> AnyTable:
        """The store of rows: a `Table` or a `RedisTable`."""
        return cast(AnyTable, self.embeddings.link.table)

    def _ids(self, ids: Tensor) -> Any:
        strings = store_of(self.table).space.kind == "string" or isinstance(
            self.padding_id, str | bytes
        )
        return lookup.as_ids(self.name, ids, strings)

    def _fusable(self) -> bool:
        return self.static_rows is None and self.max_norm is None

    def _is_padding(self, ids: Tensor) -> Tensor:
        kind = ids.dtype.name if ids.dtype in (tf.string, tf.uint64) else "int64"
        assert self.padding_id is not None
        key = padding_key(self.padding_id, kind)
        key = key.view(np.uint64) if kind == "uint64" else key
        return tf.equal(ids if kind == "string" else tf.cast(ids, kind), tf.constant(key, kind))

    def _rows(self, ids: Tensor, training: bool | None) -> Tensor:
        """float32 ``[n, dim]`` for flat ids."""
        if self.static_rows is None:
            rows = self._reader.read([ids], training, self.padding_id)
        else:
            rows = self.static_rows.read(ids)
            if self.padding_id is not None:
                rows = tf.where(self._is_padding(ids)[:, None], 0.0, rows)
        return pooling.limit_norm(rows, self.max_norm)

    def get_config(self) -> Json:
        if self.static_rows is not None:
            raise ValueError(
                "A static model is for export(). Save the model that it was made from instead."
            )
        padding = self.padding_id
        return {
            **super().get_config(),
            "dim": self.dim,
            "table": self.embeddings.link.serialized(self.name),
            "padding_id": padding.item() if isinstance(padding, np.generic) else padding,
            "max_norm": self.max_norm,
        }

    @classmethod
    def from_config(cls, config: Json) -> Any:
        load = keras.saving.deserialize_keras_object
        table = table_for(config["table"], config["name"])
        return cls(**{**config, "table": table, "padding_id": load(config["padding_id"])})

    def _added_weights(self) -> dict[str, keras.Variable]:
        """A subclass's."""
        own = [*self._trainable_variables, *self._non_trainable_variables]
        return {str(n): v for n, v in enumerate(v for v in own if v is not self.embeddings)}

    def save_own_variables(self, store: Any) -> None:
        self.embeddings.link.save(store)
        for name, variable in self._added_weights().items():
            store[name] = variable

    def load_own_variables(self, store: Any) -> None:
        for name, variable in self._added_weights().items():
            if name in list(store.keys()):
                variable.assign(store[name])
        link, self.loads_into = self.loads_into or self.embeddings.link, None
        link.load(store)

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        """Also takes a stock ``Embedding``'s matrix, as the rows of the ids 0, 1, 2 and so on."""
        if len(weights) == len(self.weights) == 1:
            self.embeddings.assign(weights[0])
        else:
            super().set_weights(weights)

    def quantize(self, *_: object, **__: object) -> None:
        raise NotImplementedError(
            f"{self.name} keeps its rows in a table, as float32. Leave it out, with filters=."
        )

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        if save_type != "savedmodel":
            return super()._trackable_children(save_type, **kwargs)
        if self.static_rows is None:
            raise ValueError(
                f"{self.name} reads its table through Python, so an exported model could not run. "
                "Export gradpipe.tensorflow.to_static(model) instead."
            )
        return {"static_rows": self.static_rows}


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbedding(TableLayer[AnyTable]):
    """Maps integer or string ids of any shape to ``[..., dim]``, with no vocabulary size.

    With ``training=False``, as in ``evaluate`` and ``predict``, an id without a row reads as zeros.
    If nothing says which, a model's or a graph's call is training only if its gradient is taken.

    Args:
        dim: The width of a row.
        table: The table to use, which other layers may share. By default, a new `gradpipe.Table`.
        padding_id: An id that reads as zeros and never gets a row.
        max_norm: Scale what is read to at most this L2 norm. The stored row does not change.
        **table_options: Arguments for the new `gradpipe.Table`, and Keras's own for a layer.
    """

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Any:
        ids = self._ids(ids)
        if isinstance(ids, tf.SparseTensor):
            raise TypeError(f"{self.name}: ids are sparse. Use DynamicEmbeddingBag, or ragged ids.")
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.call(ids.flat_values, training))
        rows = self._rows(tf.reshape(ids, [-1]), training)
        return self._shaped(rows, tf.shape(ids), ids.shape, self.dim)

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape, self.dim)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        lookup.check_symbolic(self.name, ids.dtype)
        return keras.KerasTensor((*ids.shape, self.dim), self.compute_dtype, ragged=ids.ragged)


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingBag(TableLayer[AnyTable]):
    """Pools the last axis of dense ids, or the rows of ragged or sparse ones, to ``[..., dim]``.

    ``"sum"`` gives ``sum(w * row)``; ``"mean"`` divides that by ``sum(w)``, and ``"sqrtn"`` by
    ``sqrt(sum(w * w))``. Padding is not counted, and an empty bag gives zeros. The other arguments
    are those of `DynamicEmbedding`.
    """

    def __init__(
        self,
        dim: int,
        *,
        combiner: str = "mean",
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        check_combiner(combiner)
        super().__init__(dim, table=table, padding_id=padding_id, max_norm=max_norm, **options)
        self.combiner = combiner

    @plain_python
    def call(self, ids: Tensor, weights: Tensor = None, training: bool | None = None) -> Any:
        """``weights`` has the structure of ``ids``."""
        if isinstance(ids, list) and ids and all(isinstance(bag, list) for bag in ids):
            flat = self._ids([i for bag in ids for i in bag])
            ids = tf.RaggedTensor.from_row_lengths(flat, list(map(len, ids)))
        ids = self._ids(ids)
        with naming(self.name):
            flat, offsets, weights, shape = pooling.as_bags(ids, weights)
        if weights is None and self._fusable():
            rows = self._reader.read([flat], training, self.padding_id, offsets, self.combiner)
        else:
            weights = tf.ones(tf.shape(flat)) if weights is None else weights
            if self.padding_id is not None:
                weights = tf.where(self._is_padding(flat), 0.0, weights)
            rows = pooling.pool(self._rows(flat, training), offsets, weights, self.combiner)
        return self._shaped(rows, shape, ids.shape[:-1], self.dim)

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape[:-1], self.dim)

    def compute_output_spec(
        self, ids: Tensor, weights: Tensor = None, training: bool | None = None
    ) -> Any:
        lookup.check_symbolic(self.name, ids.dtype)
        return keras.KerasTensor((*ids.shape[:-1], self.dim), self.compute_dtype)

    def get_config(self) -> Json:
        return {**super().get_config(), "combiner": self.combiner}


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingCollection(_IdLayer, Generic[AnyTable]):
    """Many named fields, each with a table of its own, in one call.

    It maps ``[batch, fields]``, or a dict of ``[batch]`` ids, to ``[batch, fields, dim]``. Each
    field is a weight, ``<layer>/<field>/embeddings``. ``tables`` gives some or all fields existing
    tables. The other arguments are those of `DynamicEmbedding`, and apply to each field.
    """

    _no_settings = (*_STOCK_SETTINGS, "padding_id", "max_norm")  # Each field has its own.

    def __init__(
        self,
        fields: Sequence[str],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        **table_options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(table_options)
        resolved = resolve_fields(fields, dim, tables, table_options)
        shared: Json = {"padding_id": padding_id, "max_norm": max_norm, "trainable": self.trainable}
        with keras.name_scope(self.name):
            self.field_layers = [
                DynamicEmbedding(dim, table=t, name=n, **shared) for n, t in resolved.items()
            ]
        self._reader = lookup.Reader(self.fields, [layer.embeddings for layer in self.field_layers])
        self.dim = dim

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields' names, in the order of the output."""
        return tuple(layer.name for layer in self.field_layers)

    @property
    def tables(self) -> Mapping[str, AnyTable | Table]:
        """Each field's table."""
        tables = {layer.name: layer.table for layer in self.field_layers}
        return MappingProxyType(cast("dict[str, AnyTable | Table]", tables))

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Any:
        layers, count = self.field_layers, len(self.field_layers)
        with naming(self.name):
            given = named_columns(ids, self.fields)
        if given is not None:
            columns = [f._ids(column) for f, column in zip(layers, given, strict=True)]
            shape, static = tf.shape(columns[0]), columns[0].shape
            flat = [tf.reshape(column, [-1]) for column in columns]
        else:
            ids = layers[0]._ids(ids)
            with naming(self.name):
                check_columns(ids.shape, self.fields)
            shape, static = tf.shape(ids)[:-1], ids.shape[:-1]
            flat = [tf.reshape(ids, [tf.reduce_prod(shape), count])]
        (padding_id, max_norm, static_rows), *others = {
            (layer.padding_id, layer.max_norm, layer.static_rows) for layer in layers
        }
        if static_rows is None and not others:
            rows = self._reader.read(flat, training, padding_id)
            rows = pooling.limit_norm(tf.reshape(rows, [-1, self.dim]), max_norm)
        else:
            flat = flat if given is not None else tf.unstack(flat[0], axis=1)
            rows = tf.concat(
                [layer._rows(c, training) for layer, c in zip(layers, flat, strict=True)], 1
            )
        return self._shaped(rows, shape, static, count, self.dim)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        if (columns := named_columns(ids, self.fields)) is not None:
            shape = columns[0].shape
        else:
            check_columns(ids.shape, self.fields)
            columns, shape = [ids], ids.shape[:-1]
        for column in columns:
            lookup.check_symbolic(self.name, column.dtype)
        return keras.KerasTensor((*shape, len(self.fields), self.dim), self.compute_dtype)

    def compute_output_shape(self, ids_shape: Any) -> tuple[int | None, ...]:
        named = isinstance(ids_shape, Mapping)
        return (
            *(ids_shape[self.fields[0]] if named else ids_shape[:-1]),
            len(self.fields),
            self.dim,
        )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["fields"] = encode_json(self.fields)

    def load_own_variables(self, store: Any) -> None:
        """Keras goes on to load the fields by position, so each is told whose rows it will get."""
        entries = {name: store[name] for name in list(store.keys())}
        saved = list(decode_json(entries.pop("fields"))) if "fields" in entries else self.fields
        super().load_own_variables(entries)
        if sorted(saved) != sorted(self.fields):
            raise ValueError(
                f"The saved tables are those of the fields {saved}, but {self.name} has "
                f"{list(self.fields)}. Load them into a layer with those fields, and pass its "
                "tables on with tables=."
            )
        links = {layer.name: layer.embeddings.link for layer in self.field_layers}
        for layer, name in zip(self.field_layers, saved, strict=True):
            layer.loads_into = links[name]

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        """``tf.train.Checkpoint`` does not look into a Keras layer's lists."""
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "savedmodel":
            children |= {f"field_{layer.name}": layer for layer in self.field_layers}
        return children

    def get_config(self) -> Json:
        first = self.field_layers[0].get_config()
        links = {
            f.name: f.embeddings.link.serialized(f"{self.name}.{f.name}") for f in self.field_layers
        }
        return {
            **super().get_config(),
            **{key: first[key] for key in ("dim", "padding_id", "max_norm")},
            "fields": list(self.fields),
            "tables": [links[name] for name in self.fields],
        }

    @classmethod
    def from_config(cls, config: Json) -> Any:
        load = keras.saving.deserialize_keras_object
        links = zip(config["fields"], config["tables"], strict=True)
        tables = {name: table_for(link, f"{config['name']}.{name}") for name, link in links}
        return cls(**{**config, "tables": tables, "padding_id": load(config["padding_id"])})
