"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..ids.keys import parse, refusal
from ..io import static
from ..table import store_of
from . import pooling
from .backend import dtype_name
from .layers import DynamicEmbedding, DynamicEmbeddingBag, DynamicEmbeddingCollection

M = TypeVar("M", bound=nn.Module)


class StaticRows(nn.Module):
    """Sorted ids and their rows, with a last row of zeros for all other ids."""

    ids: Tensor
    rows: Tensor

    def __init__(self, layer: DynamicEmbedding | DynamicEmbeddingBag) -> None:
        super().__init__()
        keys, rows = static.contents(store_of(layer.table))
        self.vocabulary: dict[Any, int] | None = None
        if keys.dtype == object:
            self.vocabulary = {s: i for i, s in enumerate(store_of(layer.table).space.public(keys))}
            keys = np.arange(len(keys))
        like = layer.weight
        self.register_buffer("ids", torch.from_numpy(np.append(keys, 2**63 - 1)).to(like.device))
        self.register_buffer("rows", torch.from_numpy(rows).to(like.device, like.dtype))

    def positions(self, ids: Tensor) -> Tensor:
        found = torch.searchsorted(self.ids, ids.contiguous())
        return torch.where(self.ids[found] == ids, found, len(self.ids) - 1)


class StaticEmbedding(nn.Module):
    """A `DynamicEmbedding` in evaluation, frozen.

    Attributes:
        vocabulary: For a table of strings, each string's number; otherwise None. Look strings up
            in it first, with -1 for an unknown one. The padding string is -2.
    """

    def __init__(self, layer: DynamicEmbedding | DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__()
        self.table, self.max_norm, self.vocabulary = table, layer.max_norm, table.vocabulary
        self.padding: int | None = None
        if isinstance(layer.padding_id, str | bytes):
            self.padding = -2
            self.vocabulary = {**(table.vocabulary or {}), layer.padding_id: -2}
        elif layer.padding_id is not None:
            self.padding = int(parse(layer.padding_id)[0][0])

    def _integers(self, ids: Any) -> Tensor:
        if not isinstance(ids, Tensor):
            raise TypeError(
                "A static embedding takes an integer tensor. For strings, pass "
                "torch.tensor([layer.vocabulary.get(s, -1) for s in strings])."
            )
        if ids.is_floating_point():
            raise refusal(dtype_name(ids.dtype))
        return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()

    def _rows(self, ids: Tensor) -> Tensor:
        positions = self.table.positions(ids)
        if self.padding is not None:
            positions = torch.where(ids == self.padding, len(self.table.ids) - 1, positions)
        return pooling.limit_norm(
            nn.functional.embedding(positions, self.table.rows), self.max_norm
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows(self._integers(ids))


class StaticEmbeddingBag(StaticEmbedding):
    """A `DynamicEmbeddingBag` in evaluation, frozen. It takes ``[bags, n]``, or ids and offsets."""

    def __init__(self, layer: DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__(layer, table)
        self.combiner, self.include_last_offset = layer.combiner, layer.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids = self._integers(input)
        if offsets is None:
            starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
        else:
            starts = (offsets[:-1] if self.include_last_offset else offsets).long()
        ids, weights = ids.reshape(-1), per_sample_weights
        weights = None if weights is None else weights.reshape(-1)
        if self.padding is not None:
            weights = (ids != self.padding) * (1.0 if weights is None else weights)
        index = torch.arange(ids.shape[0], device=ids.device)
        return pooling.pool(self._rows(ids), index, starts, weights, self.combiner)


class StaticEmbeddingCollection(nn.Module):
    """A `DynamicEmbeddingCollection` in evaluation, frozen."""

    def __init__(self, layers: dict[str, StaticEmbedding]) -> None:
        super().__init__()
        self.fields, self.layers = tuple(layers), nn.ModuleList(layers.values())
        self.vocabularies = {name: layer.vocabulary for name, layer in layers.items()}

    def forward(self, ids: Tensor | Mapping[str, Tensor]) -> Tensor:
        columns = ids.unbind(-1) if isinstance(ids, Tensor) else [ids[name] for name in self.fields]
        return torch.stack([layer(c) for layer, c in zip(self.layers, columns, strict=True)], -2)


def to_static(model: M) -> M:
    """A copy of ``model`` in evaluation mode, whose tables are frozen into stock tensors.

    It passes ``torch.export``, and the exported program runs without gradpipe. Unknown ids give
    zeros. A layer of strings has a ``vocabulary`` to apply first (``vocabularies``, by field, in
    a collection).
    """
    tables: dict[int, StaticRows] = {}
    replaced: dict[int, Any] = {}
    for layer in model.modules():
        if isinstance(layer, DynamicEmbedding | DynamicEmbeddingBag):
            static.check_plain(type(layer), "forward", (DynamicEmbedding, DynamicEmbeddingBag))
            if id(layer.table) not in tables:
                tables[id(layer.table)] = StaticRows(layer)
            kind: Any = (
                StaticEmbedding if isinstance(layer, DynamicEmbedding) else StaticEmbeddingBag
            )
            replaced[id(layer)] = kind(layer, tables[id(layer.table)])
    for layer in model.modules():
        if isinstance(layer, DynamicEmbeddingCollection):
            static.check_plain(type(layer), "forward", (DynamicEmbeddingCollection,))
            fields = {name: replaced[id(child)] for name, child in layer.named_children()}
            replaced[id(layer)] = StaticEmbeddingCollection(fields)
    return copy.deepcopy(model, replaced).eval()
