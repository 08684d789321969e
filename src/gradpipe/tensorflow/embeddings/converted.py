"""Moving a model with stock embeddings over to tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, Unpack

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.layers.stock import cannot_convert, check_conversion, check_saved_matrix, set_rows
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import Table
from gradpipe.tensorflow import quirks

from .inputs import GivenIds, checked
from .layers import DynamicEmbedding

M = TypeVar("M", bound=keras.Layer)
_EXACT_FLOATS = 2**24


@keras.saving.register_keras_serializable("gradpipe")
class Embedding(DynamicEmbedding[Table]):
    """What `convert` makes of a stock layer. Weights files find a layer by its class's name."""

    keeps_padding_row = True

    def __init__(self, dim: int, *, stock_rows: int, **options: Any) -> None:
        super().__init__(dim, **options)
        self.stock_rows = stock_rows

    @property
    def input_dim(self) -> int:
        return self.stock_rows

    @property
    def mask_zero(self) -> bool:
        return self.mask_padding

    def ids_in(self, given: Any, *, of_frame: bool = False, lists: bool = False) -> GivenIds:
        """Take floats too, as the stock layer does, since that is the default type of an input."""
        if isinstance(given, np.ndarray) and given.dtype.kind == "f":
            given = tf.constant(given)
        if isinstance(given, tf.Tensor) and given.dtype.is_floating:
            error = ValueError("float ids above 2**24 may have been rounded. Pass integers.")
            with checked(self.name, tf.abs(tf.cast(given, tf.float32)) <= _EXACT_FLOATS, error):
                return GivenIds(tf.cast(given, tf.int64))
        return super().ids_in(given, of_frame=of_frame, lists=lists)

    def note_symbolic(self, ids: keras.KerasTensor, *, of_frame: bool = False) -> None:
        if not keras.backend.is_float_dtype(ids.dtype):
            super().note_symbolic(ids, of_frame=of_frame)

    def get_config(self) -> Json:
        return {**super().get_config(), "stock_rows": self.stock_rows}

    def load_now(self, store: Any) -> None:
        if list(store.keys()) != ["0"]:
            super().load_now(store)
            return
        matrix = np.asarray(store["0"], np.float32)
        check_saved_matrix(matrix.shape, self.stock_rows, self.dim)
        set_rows(self.table, matrix)


def convert(model: M, *, skip: Iterable[str] = (), **options: Unpack[TableOptions]) -> M:
    """Give each ``keras.layers.Embedding`` of ``model`` a table, and return the model.

    It is changed in place, and computes as before: rows, ``mask_zero``, ties and frozenness are
    kept, and it still loads the stock one's weights files. Compile it afterwards, with `Optimizer`.

    The tables have ``catch_up``, so the model trains as before too, with one difference. An id that
    a batch repeats has its gradients summed, where Keras's optimizers square each by itself.

    Args:
        model: Any model or layer, or one stock embedding.
        skip: The names of layers to leave as they are.
        **options: Arguments for each new `gradpipe.Table`.

    Example:
        >>> model = gk.convert(keras.Sequential([keras.layers.Embedding(100, 8)]))
        >>> model.compile(gk.Optimizer(keras.optimizers.Adam()), "mse")
        >>> model.layers[0].table
        Table(dim=8, rows=100)
    """
    skip = skip if isinstance(skip, str) else list(skip)
    layers = model._flatten_layers()
    embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    check_conversion(options, skip, [layer.name for layer in embeddings])
    chosen = [layer for layer in embeddings if layer.name not in skip]
    for layer in chosen:
        _check_embedding(layer)
    for layer in chosen:
        if not layer.built:
            layer.build(None)
    _check_ties(layers, chosen)

    settings: Any = {"catch_up": True, **options}
    tables: dict[int, Table] = {}
    for layer in chosen:
        if id(layer.embeddings) not in tables:
            table = tables[id(layer.embeddings)] = Table(layer.output_dim, **settings)
            set_rows(table, np.asarray(layer.embeddings.numpy(), np.float32))
    for layer, table in [(layer, tables[id(layer.embeddings)]) for layer in chosen]:
        _turn_into_table_layer(layer, table)
    for layer in layers:
        if isinstance(layer, keras.Model):  # What it has traced reads the matrices.
            layer.train_function = layer.test_function = layer.predict_function = None
            layer.jit_compile = False if chosen else layer.jit_compile
    return model


def _check_embedding(layer: keras.layers.Embedding) -> None:
    name = layer.name
    if type(layer) is not keras.layers.Embedding:
        why = f"it is a {type(layer).__name__} with code of its own, which a table would not run"
        raise cannot_convert(name, why, "Build it on a DynamicEmbedding")
    if layer.lora_rank or layer.quantization_mode is not None:
        raise cannot_convert(name, "it has LoRA or is quantized", "Convert the plain model")
    if layer.variable_dtype == "float64":
        raise cannot_convert(name, "a table's rows are float32", "Build it in float32")
    weight = layer.embeddings if layer.built else None
    if layer.embeddings_regularizer or getattr(weight, "regularizer", None):
        remedy = "Use the optimizer's weight_decay, or add that loss on layer.all_rows()"
        raise cannot_convert(name, "a table has no embeddings_regularizer", remedy)
    if layer.embeddings_constraint or getattr(weight, "constraint", None):
        remedy = "Use a DynamicEmbedding with max_norm"
        raise cannot_convert(name, "a table has no embeddings_constraint", remedy)


def _check_ties(layers: list[keras.Layer], chosen: list[keras.Layer]) -> None:
    """Refuse to convert an embedding if another user of its matrix would be left with a copy."""
    names = {id(layer.embeddings): layer.name for layer in chosen}
    for other in set(layers) - set(chosen):
        for variable in (*other._trainable_variables, *other._non_trainable_variables):
            if id(variable) in names:
                why = f"its weight is also one of {other.name!r}, a {type(other).__name__}"
                remedy = "Let that one call the embedding's all_rows()"
                raise cannot_convert(names[id(variable)], why, remedy)


def _turn_into_table_layer(layer: keras.layers.Embedding, table: Table) -> None:
    is_trained = layer.embeddings.trainable
    options = {
        "table": table,
        "stock_rows": layer.input_dim,
        "padding_id": 0 if layer.mask_zero else None,
        "mask_padding": layer.mask_zero,
        "name": layer.name,
        "dtype": layer.dtype_policy,
        "trainable": layer.trainable,
        "activity_regularizer": layer.activity_regularizer,
    }
    quirks.remake_layer(layer, Embedding, table.dim, **options)
    layer.embeddings.trainable = is_trained
