"""Keras's embedding and bag layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.ids.column import Column
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.keras_base.layers.table_layer import BaseBag
from gradpipe.layers.layer import LayerInput
from gradpipe.tables.table import AnyTable
from gradpipe.tensorflow.graph import Tensor, plain_python

from .inputs import PaddingMask, flat_weights
from .ops import TensorFlowOps, in_shape
from .table_layer import TableLayer


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbedding(TableLayer[AnyTable]):
    """Maps integer or string ids of any shape to ``[..., dim]``, with no vocabulary size.

    With ``training=False``, as in ``evaluate`` and ``predict``, an id without a row reads as zeros.
    So it does in a frozen layer. If nothing says which, a call is training only if its gradient is
    taken. A missing value, or a gap in a sparse tensor, always reads as zeros.

    Args:
        dim: The width of a row.
        table: The table to use, which other layers may share. By default, a new `gradpipe.Table`.
        padding_id: An id that reads as zeros and never gets a row.
        max_norm: Scale what is read to at most this L2 norm. The stored row does not change.
        default_row: Train one more row, which missing values and ids without a row read in place
            of zeros, in training too.
        mask_padding: Give later layers a mask that hides ``padding_id``, as ``mask_zero`` does.
        **table_options: Arguments for the new `gradpipe.Table`, and Keras's own for a layer.

    Example:
        >>> layer = gk.DynamicEmbedding(8)
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), layer, keras.layers.Dense(1)])
        >>> model.compile(gk.Optimizer(keras.optimizers.Adam()), "mse")
        >>> _ = model.fit(np.array([7, 2**62, 7]), np.ones(3), verbose=0)
        >>> layer.table
        Table(dim=8, rows=2)
    """

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Any:
        given = self.ids_in(ids)
        flat = LayerInput([given.flat], {}, {0: given.tensor})
        return self._look_up([self], "concat", flat, training)

    def compute_mask(self, ids: Tensor, mask: Tensor = None) -> Any:
        if not self.mask_padding or self.padding_id is None:
            return None
        if isinstance(ids, keras.KerasTensor):
            return None if ids.ragged else PaddingMask(self.padding_id)(ids)
        given = self.ids_in(ids, of_frame=True, lists=not tf.is_tensor(ids))
        if given.is_ragged:
            return None
        mask = ~TensorFlowOps().is_padding(given.tensor, self.padding_id)
        return mask if given.present is None else mask & given.shaped_like(given.present)

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape, self.dim)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        self.note_symbolic(ids)
        return keras.KerasTensor((*ids.shape, self.dim), self.compute_dtype, ragged=ids.ragged)


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingBag(BaseBag[AnyTable], TableLayer[AnyTable]):
    """Pools the last axis of dense ids, or the rows of ragged or sparse ones, to ``[..., dim]``.

    Padding and missing values are not counted, and an empty bag gives zeros. The other arguments
    are those of `DynamicEmbedding`.

    Args:
        combiner: ``"sum"`` gives ``sum(w * row)``. ``"mean"`` divides that by ``sum(w)``, and
            ``"sqrtn"`` by ``sqrt(sum(w * w))``. Without weights, each ``w`` is 1.

    Example:
        >>> tags = gk.DynamicEmbeddingBag(1, combiner="mean")
        >>> tags.table.upsert(["jazz", "live"], [[1.0], [3.0]])
        >>> tags(tf.ragged.constant([["jazz", "live"], ["live"], []])).numpy().tolist()
        [[2.0], [3.0], [0.0]]
    """

    @plain_python
    def call(self, ids: Tensor, weights: Tensor = None, training: bool | None = None) -> Any:
        """``weights`` has the structure of ``ids``."""
        with naming(self.name):
            if not tf.is_tensor(ids):
                ids = column_of(ids, allow_lists=True, kind=self.schema().kind)
                if ids.kind is None and len(ids.shape) == 1 and ids.offsets is None:
                    ids.shape = (*ids.shape, 1)  # Lists that are all missing.
            if not (weights is None or tf.is_tensor(weights)):
                weights = tf.constant(weights_of(weights, ids if isinstance(ids, Column) else None))
        given = self.ids_in(ids, lists=True)
        with naming(self.name):
            bags = given.in_bags()
            weighted = {} if weights is None else {0: flat_weights(weights, given)}
        rows = self._look_up([self], "concat", LayerInput([bags], weighted, {}), training)
        if given.is_ragged:
            rows.set_shape([given.tensor.shape[0], self.dim])
            return rows
        return in_shape(rows, tf.shape(given.tensor)[:-1], given.tensor.shape[:-1])

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape[:-1], self.dim)

    def compute_output_spec(
        self, ids: Tensor, weights: Tensor = None, training: bool | None = None
    ) -> Any:
        self.note_symbolic(ids)
        return keras.KerasTensor((*ids.shape[:-1], self.dim), self.compute_dtype)
