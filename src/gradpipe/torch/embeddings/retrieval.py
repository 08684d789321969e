"""A live layer's ``all_rows``, ``top_k`` and ``sample``."""

from __future__ import annotations

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.common.signals import held
from gradpipe.common.tracing import is_tracing
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import column_of
from gradpipe.kernels.runtime import memory
from gradpipe.layers import retrieval
from gradpipe.layers.layer import FieldSchema, Layer
from gradpipe.layers.retrieval import Catalog, Exclusions
from gradpipe.torch.training.backend import THREADS, on_host
from gradpipe.torch.weights.anchors import Anchors

from . import inputs
from .id_layer import anchor_of, cannot_trace
from .lookup import LiveSource
from .ops import OPS


def _catalog(layer: Any) -> Catalog:
    if is_tracing():
        raise cannot_trace(layer)
    return Catalog(anchor_of(layer).store, layer.padding_id, layer.max_norm)


def _as_tensor(layer: Any, ids: ndarray) -> Tensor | ndarray:
    """Strings stay in NumPy, since no tensor holds them."""
    if ids.dtype == object:
        return ids
    return torch.from_numpy(ids).to(anchor_of(layer).element().device)


def _public(layer: Any, keys: ndarray) -> ndarray:
    return anchor_of(layer).store.space.public(keys.reshape(-1)).reshape(keys.shape)


def _rows_of(layer: Any, ids: ndarray) -> Tensor:
    """Read a row for each id, with its gradient, whatever the layer does with bags and padding."""
    anchor = anchor_of(layer)
    field = FieldSchema(type(layer).__name__, layer.dim, None, None, layer.max_norm, False)
    source = LiveSource(Anchors([anchor], [layer.max_norm]), [None], [layer.training])
    given = inputs.for_embedding(ids, anchor.store.options.kind)
    with held:  # Other threads' lookups can then go on meanwhile.
        return Layer([field], "concat").look_up(given, source, OPS)


def all_rows(layer: Any) -> tuple[Tensor | ndarray, Tensor]:
    catalog = _catalog(layer)
    if layer.keeps_padding_row:
        catalog = catalog._replace(padding_id=None)
    ids = _public(layer, retrieval.sorted_keys(catalog))
    return _as_tensor(layer, ids), _rows_of(layer, ids)


def sample(layer: Any, n: int, by: str, seed: int) -> Tensor | ndarray:
    catalog = _catalog(layer)
    retrieval.check_sample(catalog, n, by)
    return _as_tensor(layer, _public(layer, retrieval.sample(catalog, int(n), by, seed)))


def exclusions_of(exclude: Any, queries: int, kind: str | None) -> Exclusions:
    with naming("exclude"):
        column = column_of(inputs.ids_of(exclude), allow_lists=True, kind=kind)
    return retrieval.exclusions_of(column, queries)


def _product(queries: ndarray, rows: ndarray) -> ndarray:
    scores = memory.empty((len(queries), len(rows)))
    torch.mm(torch.from_numpy(queries), torch.from_numpy(rows).T, out=torch.from_numpy(scores))
    return scores


def top_k(layer: Any, queries: Any, k: int, exclude: Any) -> tuple[Tensor, Tensor | ndarray]:
    catalog = _catalog(layer)
    anchor = anchor_of(layer)
    template = anchor.element()
    queries = torch.as_tensor(queries).to(template)
    retrieval.check_top_k(queries.shape, layer.dim, k)
    matrix = on_host(queries.float()).reshape(-1, layer.dim)
    exclusions = None
    if exclude is not None:
        exclusions = exclusions_of(exclude, len(matrix), anchor.store.options.kind)
    best = retrieval.top_k(catalog, matrix, int(k), exclusions, _product, THREADS)
    shape = *queries.shape[:-1], best.scores.shape[1]
    ids = _public(layer, best.keys.reshape(shape))
    scores = torch.from_numpy(best.scores.reshape(shape)).to(template)
    if torch.is_grad_enabled() and (queries.requires_grad or anchor.requires_grad):
        products = (_rows_of(layer, ids) * queries[..., None, :]).sum(-1)
        scores = scores + torch.where(scores.isfinite(), products - products.detach(), 0)
    return scores, _as_tensor(layer, ids)
