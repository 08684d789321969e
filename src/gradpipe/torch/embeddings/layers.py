"""Embedding layers whose rows are in a table."""

from __future__ import annotations

from typing import Unpack

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor

from gradpipe.ids.batch import Batch, batch_of
from gradpipe.ids.column import checked_offsets
from gradpipe.ids.keys import Id, Ids, naming
from gradpipe.ids.reading import column_of
from gradpipe.layers.fields import check_combiner
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import AnyTable
from gradpipe.torch.device import transfer
from gradpipe.torch.older import uncompiled
from gradpipe.torch.weights.anchors import Anchors

from . import inputs, pooling
from .lookup import look_up, look_up_bags
from .table_layer import TableLayer, default_rows


class _TableLayer(TableLayer[AnyTable]):
    def _batch(self, ids: object, offsets: ndarray | None = None) -> tuple[Anchors, Batch]:
        anchors, names = self._anchors((self,)), (type(self).__name__,)
        spaces = anchors.group.spaces
        return anchors, batch_of(spaces, [ids], self.training, self.padding_id, offsets, names)

    def _each(self, ids: object) -> tuple[Tensor, Batch]:
        anchors, batch = self._batch(ids)
        shape, defaults = (*batch.shape, self.dim), default_rows((self,))
        return pooling.limit_norm(look_up(anchors, batch, shape, defaults), self.max_norm), batch


class DynamicEmbedding(_TableLayer[AnyTable]):
    """Maps ids of any shape to ``[..., dim]``, with no vocabulary size.

    Ids are integers or strings, in a tensor, a list, or a column of NumPy, pandas, polars or Arrow.
    Jagged ids and a column of lists give a jagged tensor. A missing value reads as zeros, and so
    does an id without a row in ``eval()``.

    Args:
        dim: The width of a row.
        table: The table to use, which other layers may share. By default, a new `gradpipe.Table`.
        padding_id: An id that reads as zeros and never gets a row.
        max_norm: Scale what is read to at most this L2 norm, as ``nn.Embedding`` does. The stored
            row is scaled too, but only by an update of it.
        default_row: Train one more row, which missing values and ids without a row read in place
            of zeros, in training too.
        **table_options: Arguments for the new `gradpipe.Table`.

    Example:
        >>> layer = gt.DynamicEmbedding(8)
        >>> optimizer = gt.Optimizer(torch.optim.Adam(layer.parameters()), model=layer)
        >>> rows = layer(torch.tensor([[7, 2**62, 7]]))
        >>> rows.shape
        torch.Size([1, 3, 8])
        >>> rows.sum().backward()
        >>> optimizer.step()  # The update creates the rows.
        >>> layer.table
        Table(dim=8, rows=2)
    """

    @uncompiled
    def forward(self, ids: Ids) -> Tensor:
        self._check_live(ids)
        with naming(type(self).__name__):
            column = inputs.ids_of(ids)
            if type(column) is not ndarray or column.dtype.kind != "i":
                column = column_of(column)
        if type(column) is ndarray or column.offsets is None:
            return self._each(column)[0]
        return inputs.jagged(self._each(column.flat())[0], column, ids)


class DynamicEmbeddingBag(_TableLayer[AnyTable]):
    """Pools bags of ids into ``[bags, dim]``, and is called like ``nn.EmbeddingBag``.

    Padding and missing values are not counted, and an empty bag gives zeros. The other arguments
    are those of `DynamicEmbedding`.

    Args:
        combiner: ``"sum"`` gives ``sum(w * row)``. ``"mean"`` divides that by ``sum(w)``, and
            ``"sqrtn"`` by ``sqrt(sum(w * w))``. Without weights, each ``w`` is 1.
        include_last_offset: Whether offsets end with the number of ids.

    Example:
        >>> tags = gt.DynamicEmbeddingBag(1, combiner="mean")
        >>> tags.table.upsert(["jazz", "live"], [[1.0], [3.0]])
        >>> tags([["jazz", "live"], ["live"], []]).tolist()
        [[2.0], [3.0], [0.0]]
    """

    def __init__(
        self,
        dim: int,
        *,
        combiner: str = "mean",
        include_last_offset: bool = False,
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **options: Unpack[TableOptions],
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
        self.combiner, self.include_last_offset = combiner, include_last_offset

    @uncompiled
    def forward(
        self,
        input: Ids,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
    ) -> Tensor:
        """``input`` is ``[bags, n]``, flat with ``offsets``, jagged, or a column of lists."""
        self._check_live(input)
        with naming(type(self).__name__):
            ids, bounds, weights = inputs.as_bags(
                input, offsets, per_sample_weights, self.include_last_offset
            )
        if not default_rows((self,)):
            anchors, batch = self._batch(ids, bounds)
            return look_up_bags(anchors, batch, self.combiner, weights, self.max_norm)
        with naming(type(self).__name__):
            column = column_of(ids).flat()
            offsets = checked_offsets(bounds, len(column.values))
        rows, batch = self._each(column)
        counted = np.ones(len(rows), bool) if batch.kept is None else batch.kept | ~column.mask
        shares, starts = transfer.send(rows.device, counted.astype(np.float32), offsets[:-1])
        shares = shares if weights is None else shares * weights.to(rows)
        index = torch.arange(len(rows), dtype=starts.dtype, device=rows.device)
        return pooling.pool(rows, index, starts, shares, self.combiner)
