"""Keras's embedding and bag layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, naming
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.layers.fields import check_combiner
from gradpipe.tables.table import AnyTable
from gradpipe.tensorflow.export import onnx
from gradpipe.tensorflow.graph import Tensor, plain_python

from . import pooling
from .batches import Request
from .inputs import Ids, PaddingMask, check_symbolic
from .lookup import could_be_learned
from .table_layer import LayerOptions, TableLayer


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
        return self.embed(self.ids_in(ids), None, training)

    def request(self, ids: Ids, weights: Tensor) -> Request | None:
        usable = self.static_rows is None and ids.tensor.shape.rank == 1
        return Request(*ids, self.padding_id) if usable else None

    def embed(self, ids: Ids, weights: Tensor, training: bool | None) -> Tensor:
        values = ids.tensor.flat_values if ids.is_ragged else ids.tensor
        rows = self.shaped(
            self.rows_for(ids.flat, training), tf.shape(values), values.shape, self.dim
        )
        return ids.tensor.with_flat_values(rows) if ids.is_ragged else rows

    def compute_mask(self, ids: Tensor, mask: Tensor = None) -> Any:
        if not self.mask_padding or self.padding_id is None:
            return None
        if isinstance(ids, keras.KerasTensor):
            return None if ids.ragged else PaddingMask(self.padding_id)(ids)
        own = self.ids_in(ids, named=True, lists=not tf.is_tensor(ids))
        if own.is_ragged:
            return None
        mask = ~onnx.is_padding(own.tensor, self.padding_id)
        return mask if own.present is None else mask & own.shaped_like(own.present)

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape, self.dim)

    def compute_output_spec(self, ids: Tensor, training: bool | None = None) -> Any:
        check_symbolic(self.name, ids.dtype)
        return keras.KerasTensor((*ids.shape, self.dim), self.compute_dtype, ragged=ids.ragged)


@keras.saving.register_keras_serializable("gradpipe")
class DynamicEmbeddingBag(TableLayer[AnyTable]):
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

    def __init__(
        self,
        dim: int,
        *,
        combiner: str = "mean",
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        check_combiner(combiner)
        super().__init__(
            dim,
            table=table,
            padding_id=padding_id,
            max_norm=max_norm,
            default_row=default_row,
            **options,
        )
        self.combiner = combiner

    @plain_python
    def call(self, ids: Tensor, weights: Tensor = None, training: bool | None = None) -> Any:
        """``weights`` has the structure of ``ids``."""
        with naming(self.name):
            if not tf.is_tensor(ids):
                ids = column_of(ids, lists=True)
                if ids.kind is None and len(ids.shape) == 1 and ids.offsets is None:
                    ids.shape = (*ids.shape, 1)  # Lists that are all missing.
            if not (weights is None or tf.is_tensor(weights)):
                weights = tf.constant(weights_of(weights, ids if isinstance(ids, Column) else None))
        return self.embed(self.ids_in(ids, lists=True), weights, training)

    def _as_request(self, ids: Ids, weights: Tensor) -> tuple[Request, Tensor]:
        """And the shape of the bags."""
        with naming(self.name):
            offsets, shape = pooling.as_bags(ids.tensor)
            weights = None if weights is None else pooling.flat_weights(weights, ids)
        return Request(*ids.flat, self.padding_id, offsets, weights, self.combiner), shape

    def _fits_kernels(self, weights: Tensor) -> bool:
        """The kernels give weights no gradient."""
        plain = self.static_rows is None and self.max_norm is None and self.default_row is None
        return plain and (weights is None or not could_be_learned(weights))

    def request(self, ids: Ids, weights: Tensor) -> Request | None:
        if ids.tensor.shape.rank not in (2, None):
            raise ValueError(f"{self.name}: ids have shape {ids.tensor.shape}. Pass [batch, n].")
        return self._as_request(ids, weights)[0] if self._fits_kernels(weights) else None

    def embed(self, ids: Ids, weights: Tensor, training: bool | None) -> Tensor:
        request, shape = self._as_request(ids, weights)
        if self._fits_kernels(weights):
            rows = self.reader.read([request], training)
        else:
            flat = ids.flat
            shares = tf.ones(tf.shape(flat.tensor)) if weights is None else request.weights
            if self.padding_id is not None:
                padded = onnx.is_padding(flat.tensor, self.padding_id)
                shares = tf.where(
                    padded if flat.present is None else padded & flat.present, 0.0, shares
                )
            if flat.present is not None and self.default_row is None:
                shares = tf.where(flat.present, shares, 0.0)
            rows = self.rows_for(flat, training)
            if self.static_rows is None or ids.is_ragged:
                rows = onnx.pool(rows, request.offsets, shares, self.combiner)
            else:
                rows = pooling.pool_evenly(rows, tf.shape(ids.tensor), shares, self.combiner)
        return self.shaped(rows, shape, ids.tensor.shape[:-1], self.dim)

    def compute_output_shape(self, ids_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*ids_shape[:-1], self.dim)

    def compute_output_spec(
        self, ids: Tensor, weights: Tensor = None, training: bool | None = None
    ) -> Any:
        check_symbolic(self.name, ids.dtype)
        return keras.KerasTensor((*ids.shape[:-1], self.dim), self.compute_dtype)

    def get_config(self) -> Json:
        config = {**super().get_config(), "combiner": self.combiner}
        del config["mask_padding"]
        return config
