"""Converted layers on JAX and PyTorch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, Unpack

import keras
from keras import ops
from numpy import ndarray

from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras.layers.embeddings import DynamicEmbedding
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.converted import (
    EXACT_FLOATS,
    BaseConverted,
    convert_layers,
    may_be_rounded,
)
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import Table

M = TypeVar("M", bound=keras.Layer)


@keras.saving.register_keras_serializable("gradpipe")
class Embedding(BaseConverted, DynamicEmbedding[Table]):
    """What `convert` makes of a stock layer. Its ids are small, so it takes plain tensors."""

    def tensors(self, ids: Any) -> Tensor:
        is_array_of_floats = isinstance(ids, ndarray) and ids.dtype.kind == "f"
        if id_bytes.is_encoded(ids) or not (ops.is_tensor(ids) or is_array_of_floats):
            return super().tensors(ids)
        ids = ops.convert_to_tensor(ids)
        if not keras.backend.is_float_dtype(ids.dtype):
            return id_bytes.of_small_integers(ids)
        may_be_changed = ops.abs(ids) > EXACT_FLOATS
        if not BACKEND.is_traced(ids) and ops.any(may_be_changed):
            raise may_be_rounded()
        encoded = id_bytes.of_small_integers(ops.cast(ids, "int32"))
        return ops.where(may_be_changed[..., None], 255, encoded)  # No id has that tag.

    def compute_mask(self, ids: Any, mask: Tensor = None) -> Any:
        if id_bytes.is_encoded(ids) or not self.mask_padding:
            return super().compute_mask(ids)
        return ops.not_equal(ids, 0)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        if id_bytes.is_encoded(ids):
            return super().compute_output_spec(ids)
        return keras.KerasTensor((*ids.shape, self.dim), self.compute_dtype)

    def all_rows(self) -> tuple[Tensor, Tensor]:
        """The ids and rows of the stock layer's matrix. It works in compiled functions too."""
        ids = ops.arange(self.stock_rows)
        return ids, self._rows_of(self.tensors(ids))


def convert(model: M, *, skip: Iterable[str] = (), **options: Unpack[TableOptions]) -> M:
    """As `gradpipe.tensorflow.convert`."""
    convert_layers(model, Embedding, skip, options)
    return model
