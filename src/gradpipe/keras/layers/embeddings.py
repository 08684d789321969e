"""The embedding and bag layers on JAX and PyTorch."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from gradpipe.ids import encoded
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import weights_of
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras.layers.table_layer import TableLayer
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.table_layer import BaseBag
from gradpipe.tables.table import AnyTable


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbedding(TableLayer[AnyTable]):
    """As `gradpipe.tensorflow.DynamicEmbedding`. In a model, it takes what `tensors` gives."""

    def call(self, ids: Any, training: bool | None = None) -> Any:
        return self._look_up([self], "concat", [self.tensors(ids)], {}, training)

    def compute_mask(self, ids: Any, mask: Tensor = None) -> Any:
        return id_bytes.IdMask.of(self.tensors(ids), self.padding_id) if self.mask_padding else None

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        id_bytes.check_symbolic(self.name, ids)
        return keras.KerasTensor((*ids.shape[:-1], self.dim), self.compute_dtype)


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingBag(BaseBag[AnyTable], TableLayer[AnyTable]):
    """As `gradpipe.tensorflow.DynamicEmbeddingBag`. In a model, it takes what `tensors` gives."""

    def call(self, ids: Any, weights: Any = None, training: bool | None = None) -> Any:
        """``weights`` has the structure of ``ids``."""
        if not (weights is None or ops.is_tensor(weights) or id_bytes.is_encoded(ids)):
            with naming(self.name):
                column = self.read_column(ids)
                filled_up = encoded.padded(column, round_up=True)
                weights = encoded.padded_like(weights_of(weights, column), filled_up)
        ids = self.tensors(ids)
        if len(ids.shape) < 3:
            raise ValueError(
                f"{self.name}: ids have shape {ids.shape[:-1]}. Pass [bags, n], or lists."
            )
        leading = tuple(ids.shape[:-2])
        bags = ops.reshape(ids, (math.prod(leading), *ids.shape[-2:]))
        weighted = {} if weights is None else {0: weights}
        rows = self._look_up([self], "concat", [bags], weighted, training)
        return ops.reshape(rows, (*leading, self.dim))

    def compute_output_spec(
        self, ids: Tensor, weights: Tensor = None, training: bool | None = None
    ) -> Any:
        id_bytes.check_symbolic(self.name, ids)
        return keras.KerasTensor((*ids.shape[:-2], self.dim), self.compute_dtype)
