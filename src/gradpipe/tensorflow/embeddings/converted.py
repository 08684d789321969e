"""Moving a model with stock embeddings over to tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, Unpack

import keras
import numpy as np
import tensorflow as tf

from gradpipe.keras_base.layers.converted import (
    EXACT_FLOATS,
    BaseConverted,
    convert_layers,
    may_be_rounded,
)
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import Table

from .inputs import GivenIds, checked
from .layers import DynamicEmbedding

M = TypeVar("M", bound=keras.Layer)


@keras.saving.register_keras_serializable("gradpipe")
class Embedding(BaseConverted, DynamicEmbedding[Table]):
    """What `convert` makes of a stock layer. Weights files find a layer by its class's name."""

    def ids_in(self, given: Any, *, of_frame: bool = False, lists: bool = False) -> GivenIds:
        """Take floats too, as the stock layer does, since that is the default type of an input."""
        if isinstance(given, np.ndarray) and given.dtype.kind == "f":
            given = tf.constant(given)
        if isinstance(given, tf.Tensor) and given.dtype.is_floating:
            error = may_be_rounded()
            with checked(self.name, tf.abs(tf.cast(given, tf.float32)) <= EXACT_FLOATS, error):
                return GivenIds(tf.cast(given, tf.int64))
        return super().ids_in(given, of_frame=of_frame, lists=lists)

    def note_symbolic(self, ids: keras.KerasTensor, *, of_frame: bool = False) -> None:
        if not keras.backend.is_float_dtype(ids.dtype):
            super().note_symbolic(ids, of_frame=of_frame)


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
    convert_layers(model, Embedding, skip, options)
    return model
