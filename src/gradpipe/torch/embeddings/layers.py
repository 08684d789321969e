"""Embedding layers whose rows are in a table."""

from __future__ import annotations

from typing import Unpack

from numpy.typing import ArrayLike
from torch import Tensor

from gradpipe.ids.keys import Id, Ids, naming
from gradpipe.layers.fields import check_combiner
from gradpipe.layers.inputs import TensorIds
from gradpipe.layers.layer import LayerInput
from gradpipe.layers.stock import explaining_stock_arguments
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import AnyTable
from gradpipe.torch.older import uncompiled

from . import inputs
from .table_layer import TableLayer


class DynamicEmbedding(TableLayer[AnyTable]):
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

    def forward(self, ids: Ids) -> Tensor:
        if self._is_for_graph(ids):
            return self._look_up_in_graph(LayerInput([TensorIds(ids)], {}, {}))
        return self._look_up(ids)

    @uncompiled
    def _look_up(self, ids: Ids) -> Tensor:
        wiring = self._wired(ids)
        with naming(type(self).__name__):
            given = inputs.for_embedding(ids, wiring.layer.kinds[0])
        return wiring.look_up(given)


class DynamicEmbeddingBag(TableLayer[AnyTable]):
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

    @explaining_stock_arguments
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
        self.combiner = combiner
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: Ids,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
    ) -> Tensor:
        """``input`` is ``[bags, n]``, flat with ``offsets``, jagged, or a column of lists."""
        if self._is_for_graph(input, offsets, per_sample_weights):
            given = inputs.tensors_for_bag(
                input, offsets, per_sample_weights, self.include_last_offset
            )
            if given is not None:
                return self._look_up_in_graph(given)
        return self._look_up(input, offsets, per_sample_weights)

    @uncompiled
    def _look_up(
        self, input: Ids, offsets: ArrayLike | None, per_sample_weights: ArrayLike | None
    ) -> Tensor:
        wiring = self._wired(input)
        with naming(type(self).__name__):
            given = inputs.for_bag(
                input, offsets, per_sample_weights, self.include_last_offset, wiring.layer.kinds[0]
            )
        return wiring.look_up(given)
