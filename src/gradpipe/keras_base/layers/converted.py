"""Moving a model with stock embeddings over to tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from gradpipe.common.saved import Json
from gradpipe.keras_base import quirks
from gradpipe.keras_base.layers.table_layer import BaseTableLayer
from gradpipe.layers.stock import cannot_convert, check_conversion, check_saved_matrix, set_rows
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import Table

EXACT_FLOATS = 2**24


def may_be_rounded() -> ValueError:
    return ValueError("float ids above 2**24 may have been rounded. Pass integers.")


class BaseConverted(BaseTableLayer[Table]):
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

    def get_config(self) -> Json:
        return {**super().get_config(), "stock_rows": self.stock_rows}

    def load_now(self, store: Any) -> None:
        if list(store.keys()) != ["0"]:
            super().load_now(store)
            return
        matrix = np.asarray(store["0"], np.float32)
        check_saved_matrix(matrix.shape, self.stock_rows, self.dim)
        set_rows(self.table, matrix)


def convert_layers(
    model: keras.Layer, kind: type, skip: Iterable[str], options: TableOptions
) -> None:
    """Turn the stock embeddings into layers of this ``kind``, or raise and change nothing."""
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
        _turn_into(kind, layer, table)
    for layer in layers:
        if isinstance(layer, keras.Model):  # What it has traced reads the matrices.
            layer.train_function = layer.test_function = layer.predict_function = None
            layer.jit_compile = layer.jit_compile and all(x.supports_jit for x in chosen)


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


def _turn_into(kind: type, layer: keras.layers.Embedding, table: Table) -> None:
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
    quirks.remake_layer(layer, kind, table.dim, **options)
    layer.embeddings.trainable = is_trained
