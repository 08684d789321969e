"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradpipe.layers.frozen import RowDtype, check_row_dtype
from gradpipe.saving.schema import Schema
from gradpipe.torch.embeddings.converted import ConvertedEmbedding, ConvertedEmbeddingBag
from gradpipe.torch.embeddings.features import (
    DynamicEmbeddingCollection,
    DynamicFeatures,
    FieldLayers,
)
from gradpipe.torch.embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag

from .static_layers import (
    StaticEmbedding,
    StaticEmbeddingBag,
    StaticEmbeddingCollection,
    StaticFeatures,
)
from .static_rows import StaticRows

M = TypeVar("M", bound=nn.Module)
_FROZEN: dict[type[nn.Module], Any] = {
    DynamicEmbedding: StaticEmbedding,
    DynamicEmbeddingBag: StaticEmbeddingBag,
    DynamicEmbeddingCollection: StaticEmbeddingCollection,
    DynamicFeatures: StaticFeatures,
}
_LAYERS = tuple(_FROZEN)
_WITHOUT_OWN_CODE = *_LAYERS, ConvertedEmbedding, ConvertedEmbeddingBag


def _of_frozen(name: str) -> property:
    return property(lambda self: getattr(self.frozen, name))


class _Delegate:
    """Comes after a user's subclass and before the layer's class, so ``super()`` finds it."""

    frozen: Any
    # These undo all that a live layer does for its table.
    __setattr__ = nn.Module.__setattr__
    __getattr__ = nn.Module.__getattr__
    __setstate__ = nn.Module.__setstate__
    _apply = nn.Module._apply
    register_parameter = nn.Module.register_parameter
    extra_repr = nn.Module.extra_repr
    _save_to_state_dict = nn.Module._save_to_state_dict
    _load_from_state_dict = nn.Module._load_from_state_dict
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def forward(self, *arguments: object, **options: object) -> Tensor:
        return self.frozen(*arguments, **options)

    def all_rows(self, *field: str) -> Any:
        return self.frozen.all_rows(*field)

    def top_k(self, *arguments: object, **options: object) -> Any:
        return self.frozen.top_k(*arguments, **options)

    def sample(self, *arguments: object, **options: object) -> Any:
        return self.frozen.sample(*arguments, **options)

    def masks(self, frame: Any) -> Any:
        return self.frozen.masks(frame)

    def saved_schema(self) -> Schema:
        return self.frozen.saved_schema()

    slices = _of_frozen("slices")
    vocabulary = _of_frozen("vocabulary")
    vocabularies = _of_frozen("vocabularies")


def _of_the_same_class(layer: nn.Module, frozen: nn.Module) -> nn.Module:
    """Copy a layer whose class a user has extended, so far without its attributes."""
    base = next(kind for kind in _LAYERS if isinstance(layer, kind))
    delegate = type(base.__name__, (_Delegate, base), {})
    twin: nn.Module = object.__new__(
        type(f"Static{type(layer).__name__}", (type(layer), delegate), {})
    )
    vars(twin).update(_modules={"frozen": frozen})
    return twin


def to_static(model: M, *, row_dtype: RowDtype | None = None) -> M:
    """A copy of ``model`` in evaluation mode, whose tables are frozen into stock tensors.

    It takes what the model takes, and unknown ids give zeros. It passes ``torch.export`` and
    ``torch.onnx.export``, and what they write runs without gradpipe. For that, a layer of strings
    has a ``vocabulary`` to apply first (``vocabularies``, by field, in a layer of several).

    Args:
        model: Any module with gradpipe's layers in it, or one such layer.
        row_dtype: Store rows as ``"float16"``, or as ``"int8"`` with a scale for each row. Outputs
            keep their dtype.

    Example:
        >>> layer = gt.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [7, 2**60])
        >>> program = torch.export.export(gt.to_static(layer), (torch.tensor([7, 7]),))
        >>> program.module()(torch.tensor([2**60, 5])).tolist()
        [[2.0], [0.0]]
    """
    already_static = any(isinstance(module, StaticRows) for module in model.modules())
    check_row_dtype(row_dtype, already_static=already_static)
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, _LAYERS)]
    memo = _frozen_layers(layers, row_dtype)  # What deepcopy puts in the place of each object.
    for module in model.modules():
        for attribute in vars(module).values():
            if isinstance(attribute, Tensor) and not attribute.is_leaf:  # deepcopy refuses it.
                memo[id(attribute)] = attribute.detach().clone()
            elif isinstance(attribute, torch.optim.Optimizer):
                memo[id(attribute)] = None
    for layer in layers:
        _copy_attributes(layer, memo)
    return copy.deepcopy(model, memo).eval()


def _frozen_layers(layers: list[Any], row_dtype: str | None) -> dict[int, Any]:
    """Make each layer's static copy, by the layer's id. Tables and their weights map to None."""
    copies: dict[int, Any] = {}
    tables: dict[int, StaticRows] = {}
    for layer in sorted(layers, key=lambda layer: isinstance(layer, FieldLayers)):  # Fields first.
        kind = next(static for live, static in _FROZEN.items() if isinstance(layer, live))
        if isinstance(layer, FieldLayers):
            frozen = kind(
                layer, {name: copies[id(field)] for name, field in layer.field_layers().items()}
            )
        else:
            if id(layer.table) not in tables:
                tables[id(layer.table)] = StaticRows(layer, row_dtype)
            frozen = kind(layer, tables[id(layer.table)])
            copies[id(layer.weight)] = None
            copies[id(layer.table)] = None
        frozen.record_schema()
        is_plain = type(layer) in _WITHOUT_OWN_CODE
        copies[id(layer)] = frozen if is_plain else _of_the_same_class(layer, frozen)
    return copies


def _copy_attributes(layer: nn.Module, memo: dict[int, Any]) -> None:
    """Give a layer's static copy its hooks, or for a user's subclass all its attributes."""
    attributes = layer.__getstate__()
    if type(layer) in _WITHOUT_OWN_CODE:
        attributes = {name: v for name, v in attributes.items() if name.startswith("_forward_")}
    twin = vars(memo[id(layer)])
    static_modules = twin["_modules"]
    twin.update(copy.deepcopy(attributes, memo))
    twin["_modules"] |= static_modules
