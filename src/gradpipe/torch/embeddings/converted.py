"""Moving a model with stock embeddings over to tables."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gradpipe.layers.stock import cannot_convert, check_conversion, check_saved_matrix, set_rows
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import Table
from gradpipe.torch.training.backend import on_host

from .id_layer import anchor_of
from .layers import DynamicEmbedding, DynamicEmbeddingBag
from .table_layer import TableLayer, draw_seed

M = TypeVar("M", bound=nn.Module)
_STOCK = nn.Embedding, nn.EmbeddingBag
_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_"))]


class _Converted(TableLayer[Table]):
    """It keeps the stock layer's row for the padding, its size, and its saved weights."""

    keeps_padding_row = True
    stock_rows: int

    @property
    def num_embeddings(self) -> int:
        return self.stock_rows

    @property
    def padding_idx(self) -> Any:
        return self.padding_id

    def _load_matrix(self, matrix: Tensor) -> None:
        check_saved_matrix(matrix.shape, self.stock_rows, self.dim)
        set_rows(self.table, on_host(matrix.float()))


class ConvertedEmbedding(_Converted, DynamicEmbedding[Table]):
    """What `convert` makes of an ``nn.Embedding``."""

    def forward(self, input: Any) -> Tensor:
        rows = super().forward(input)
        if self.padding_id is None or not rows.requires_grad:
            return rows
        ids: Any = input if isinstance(input, Tensor) else torch.as_tensor(np.asarray(input))
        if not rows.is_nested:
            return _without_gradient(rows, ids == self.padding_id)
        values = _without_gradient(rows.values(), ids.values() == self.padding_id)
        return torch.nested.nested_tensor_from_jagged(values, rows.offsets())  # type: ignore[attr-defined]


def _without_gradient(rows: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen.to(rows.device)[..., None], rows.detach(), rows)


class ConvertedEmbeddingBag(_Converted, DynamicEmbeddingBag[Table]):
    """What `convert` makes of an ``nn.EmbeddingBag``."""

    @property
    def mode(self) -> str | None:
        return self.combiner


class TiedLinear(_Converted, DynamicEmbedding[Table]):
    """What `convert` makes of an ``nn.Linear`` whose weight is an embedding's."""

    bias: nn.Parameter | None
    in_features: int
    out_features: int

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        rows = super().forward(torch.arange(self.out_features, device=input.device))
        return functional.linear(input, rows, self.bias)


class _Use(NamedTuple):
    """A module that has an embedding's matrix as a parameter, under the module's first name."""

    name: str
    module: Any


def convert(model: M, *, skip: Iterable[str] = (), **options: Unpack[TableOptions]) -> M:
    """Give each ``nn.Embedding`` and ``nn.EmbeddingBag`` of ``model`` a table, and return it.

    The model is changed in place, and computes and trains as before: rows, padding, ``max_norm``,
    mode, ties and frozenness are kept. A table has ``catch_up`` unless its layer was sparse. The
    model still loads the stock one's saved weights. Create its optimizer afterwards.

    Args:
        model: Any module, or one stock layer.
        skip: The names of layers to leave as they are, as in ``named_modules()``.
        **options: Arguments for each new `gradpipe.Table`.

    Example:
        >>> model = gt.convert(torch.nn.Sequential(torch.nn.Embedding(100, 8)))
        >>> optimizer = gt.Optimizer(torch.optim.AdamW(model.parameters()), model=model)
        >>> model[0].table
        Table(dim=8, rows=100)
    """
    skip = skip if isinstance(skip, str) else list(skip)
    embeddings = {n: module for n, module in model.named_modules() if isinstance(module, _STOCK)}
    check_conversion(options, skip, embeddings)
    chosen = {name: module for name, module in embeddings.items() if name not in skip}
    for name, module in chosen.items():
        _check_embedding(name, module)
    uses: dict[int, list[_Use]] = {id(module.weight): [] for module in chosen.values()}
    for name, user in model.named_modules():
        for parameter in user.parameters(recurse=False):
            if id(parameter) in uses:
                uses[id(parameter)].append(_Use(name, user))
    for sharing in uses.values():
        _check_ties(sharing, chosen.values())

    successors: dict[nn.Module, nn.Module] = {}
    for sharing in uses.values():
        table = _table_for(sharing, options)
        for _, module in sharing:
            successors[module] = _successor(module, table)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in successors:
                parent._modules[name] = successors[child]
    return cast(M, successors.get(model, model))


def _check_embedding(name: str, layer: Any) -> None:
    if type(layer) not in _STOCK or "forward" in vars(layer):
        why = f"it is a {type(layer).__name__} with code of its own, which a table would not run"
        raise cannot_convert(name, why, "Build it on a DynamicEmbedding")
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or len(list(layer.state_dict())) > 1:
        why = "its weight is pruned, computed or sharded, or it holds other tensors"
        raise cannot_convert(name, why, "Convert the model before that is done")
    if weight.is_meta:
        raise cannot_convert(name, "its weight has no values yet", "Load the weights first")
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        why = f"its weight is {weight.dtype}, and a table's rows are float32"
        raise cannot_convert(name, why, "Call model.float() first")
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        raise cannot_convert(name, "its weight has hooks", "Register them after converting")
    if layer.scale_grad_by_freq:
        raise cannot_convert(name, "a table has no scale_grad_by_freq", "Turn that off")
    if layer.max_norm is not None and layer.norm_type != 2:
        raise cannot_convert(name, "a table's max_norm is of the L2 norm", "Use norm_type=2")
    if getattr(layer, "mode", None) == "max":
        remedy = "Use mode='sum' or 'mean', or take amax() of an nn.Embedding's output"
        raise cannot_convert(name, "a table cannot pool by mode='max'", remedy)


def _check_ties(sharing: Sequence[_Use], chosen: Iterable[nn.Module]) -> None:
    """Refuse to convert an embedding if another user of its matrix would be left with a copy."""
    chosen = set(chosen)
    name = next(use.name for use in sharing if use.module in chosen)
    has_max_norm = any(getattr(use.module, "max_norm", None) for use in sharing)
    for other, module in sharing:
        is_output_layer = type(module) is nn.Linear and "forward" not in vars(module)
        if module in chosen or (is_output_layer and not has_max_norm):
            continue
        why = f"its weight is also a parameter of {other!r}, a {type(module).__name__}"
        raise cannot_convert(name, why, "Let that one call the embedding's all_rows()")


def _table_for(sharing: Sequence[_Use], options: TableOptions) -> Table:
    weight = sharing[0].module.weight
    is_sparse = all(getattr(use.module, "sparse", False) for use in sharing)
    settings: Any = {"catch_up": not is_sparse, **options}
    table = Table(weight.shape[1], **settings)
    with torch.random.fork_rng([]):  # So that dropout and samplers go on as in the stock model.
        table.store.ensure_seed(draw_seed)
    set_rows(table, on_host(weight.float()))
    return table


def _successor(stock: Any, table: Table) -> nn.Module:
    layer: _Converted
    if isinstance(stock, nn.Linear):
        layer = TiedLinear(table.dim, table=table)
        layer.in_features = stock.in_features
        layer.out_features = stock.out_features
        layer.register_parameter("bias", stock.bias)
    else:
        settings = {"table": table, "padding_id": stock.padding_idx, "max_norm": stock.max_norm}
        if isinstance(stock, nn.Embedding):
            layer = ConvertedEmbedding(table.dim, **settings)
        else:
            settings |= {"combiner": stock.mode, "include_last_offset": stock.include_last_offset}
            layer = ConvertedEmbeddingBag(table.dim, **settings)
    layer.stock_rows = len(stock.weight)
    layer.weight = anchor_of(layer).moved(stock.weight.detach())
    layer.weight.requires_grad_(stock.weight.requires_grad)
    layer.training = stock.training
    for name in _HOOKS:
        setattr(layer, name, collections.OrderedDict(getattr(stock, name)))
    layer._is_full_backward_hook = stock._is_full_backward_hook
    return layer
