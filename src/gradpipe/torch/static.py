"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..ids.keys import refusal
from ..ids.reading import columns_of, named_columns, parse
from ..io import static
from ..table import store_of
from . import pooling
from .backend import dtype_name
from .layers import DynamicEmbedding, DynamicEmbeddingBag, DynamicEmbeddingCollection, as_bags

M = TypeVar("M", bound=nn.Module)
_LAYERS = DynamicEmbedding, DynamicEmbeddingBag, DynamicEmbeddingCollection


def _text(key: bytes) -> str | None:
    with contextlib.suppress(UnicodeDecodeError):
        return key.decode()
    return None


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
        vocabulary: For a table of strings, each string's number; otherwise None. For export,
            look strings up in it first, with -1 for an unknown one. The padding string is -2.
    """

    def __init__(self, layer: DynamicEmbedding | DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__()
        self.table, self.max_norm, self.vocabulary = table, layer.max_norm, table.vocabulary
        self.dim = self.embedding_dim = layer.dim
        self.padding_id = layer.padding_id
        self.padding: int | None = None
        if isinstance(layer.padding_id, str | bytes):
            self.padding = -2
            self.vocabulary = {**(table.vocabulary or {}), layer.padding_id: -2}
        elif layer.padding_id is not None:
            self.padding = int(parse(layer.padding_id)[0][0])

    def _integers(self, ids: Any) -> Tensor:
        if not isinstance(ids, Tensor):
            keys, kind, shape = parse(ids)
            if kind == "string":
                known = self.vocabulary or {}
                keys = np.array([known.get(k, known.get(_text(k), -1)) for k in keys], np.int64)
            ids = torch.tensor(keys, device=self.table.ids.device).reshape(shape)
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
        if not isinstance(input, Tensor) or input.is_nested:
            given = input, offsets, per_sample_weights, self.include_last_offset
            input, bounds, per_sample_weights = as_bags(*given)
            bounds = bounds if self.include_last_offset else bounds[:-1]
            offsets = torch.tensor(bounds, device=self.table.ids.device)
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

    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__()
        self.fields, self.layers = tuple(layers), nn.ModuleList(layers.values())
        self.vocabularies = {name: layer.vocabulary for name, layer in layers.items()}
        self.dim = self.embedding_dim = self.layers[0].dim

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("fields", ()) and name != "layers":
            return self.layers[self.fields.index(name)]
        return super().__getattr__(name)

    def forward(self, ids: Tensor | Mapping[str, Tensor]) -> Tensor:
        if isinstance(ids, Tensor):
            columns: Any = ids.unbind(-1)
        elif (columns := named_columns(ids, self.fields)) is None:
            columns = columns_of(ids, self.fields)
        return torch.stack([layer(c) for layer, c in zip(self.layers, columns, strict=True)], -2)


class _Delegate:
    """Comes after a user's subclass and before the layer's class, so ``super()`` finds it."""

    frozen: Any
    __setattr__, __getattr__ = nn.Module.__setattr__, nn.Module.__getattr__
    _apply, register_parameter = nn.Module._apply, nn.Module.register_parameter
    _save_to_state_dict, extra_repr = nn.Module._save_to_state_dict, nn.Module.extra_repr
    _load_from_state_dict = nn.Module._load_from_state_dict
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def forward(self, *arguments: object, **options: object) -> Tensor:
        return self.frozen(*arguments, **options)

    vocabulary = property(lambda self: self.frozen.vocabulary)
    vocabularies = property(lambda self: self.frozen.vocabularies)


def _of_the_same_class(layer: nn.Module, frozen: nn.Module) -> nn.Module:
    """A copy of a layer whose class a user has extended. Its attributes are not copied yet."""
    base = next(kind for kind in _LAYERS if isinstance(layer, kind))
    delegate = type(base.__name__, (_Delegate, base), {})
    twin: nn.Module = object.__new__(
        type(f"Static{type(layer).__name__}", (type(layer), delegate), {})
    )
    vars(twin).update(_modules={"frozen": frozen})
    return twin


def to_static(model: M) -> M:
    """A copy of ``model`` in evaluation mode, whose tables are frozen into stock tensors.

    It takes what the model takes, and unknown ids give zeros. It passes ``torch.export``, and the
    exported program runs without gradpipe. For that, a layer of strings has a ``vocabulary`` to
    apply first (``vocabularies``, by field, in a collection).
    """
    tables: dict[int, StaticRows] = {}
    memo: dict[int, Any] = {}
    layers = [layer for layer in model.modules() if isinstance(layer, _LAYERS)]
    for layer in sorted(layers, key=lambda layer: isinstance(layer, DynamicEmbeddingCollection)):
        frozen: nn.Module
        if isinstance(layer, DynamicEmbeddingCollection):
            frozen = StaticEmbeddingCollection(
                {n: memo[id(layer._modules[n])] for n in layer.fields}
            )
        else:
            if id(layer.table) not in tables:
                tables[id(layer.table)] = StaticRows(layer)
            kind: Any = (
                StaticEmbedding if isinstance(layer, DynamicEmbedding) else StaticEmbeddingBag
            )
            frozen = kind(layer, tables[id(layer.table)])
            memo[id(layer.weight)] = memo[id(layer.table)] = None
        memo[id(layer)] = frozen if type(layer) in _LAYERS else _of_the_same_class(layer, frozen)
    for module in model.modules():  # What deepcopy refuses, or would copy for nothing.
        for held in vars(module).values():
            if isinstance(held, Tensor) and not held.is_leaf:
                memo[id(held)] = held.detach().clone()
            elif isinstance(held, torch.optim.Optimizer):
                memo[id(held)] = None
    for layer in layers:
        twin, own = memo[id(layer)], layer.__getstate__()
        if type(layer) in _LAYERS:
            own = {name: hooks for name, hooks in own.items() if name.startswith("_forward_")}
        added = vars(twin)["_modules"]
        vars(twin).update(copy.deepcopy(own, memo))
        vars(twin)["_modules"] |= added
    return copy.deepcopy(model, memo).eval()
