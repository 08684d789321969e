"""Bags and ``max_norm`` in stock operations: for accelerators, learned weights and export."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    """Scale rows down. As in ``nn.Embedding``, their gradient passes as it is."""
    if max_norm is None:
        return rows
    plain = rows.detach() if rows.requires_grad else rows
    limited = plain * (max_norm / plain.norm(dim=-1, keepdim=True).clamp(min=max_norm))
    return limited + (rows - plain) if rows.requires_grad else limited


def pool(
    rows: Tensor, index: Tensor, starts: Tensor, weights: Tensor | None, combiner: str
) -> Tensor:
    """Combine ``rows[index]`` in the bags that begin at ``starts``."""
    weights = None if weights is None else weights.to(rows)
    sums = embedding_bag(index, rows, starts, mode="sum", per_sample_weights=weights)
    if combiner == "sum":
        return sums
    if weights is not None and combiner == "sqrtn":
        weights = weights * weights
    first, ones = torch.zeros_like(index), rows.new_ones((1, 1))
    totals = embedding_bag(first, ones, starts, mode="sum", per_sample_weights=weights)
    return _divided(sums, totals, combiner)


def pool_evenly(rows: Tensor, shape: torch.Size, weights: Tensor | None, combiner: str) -> Tensor:
    """`pool` of ids of shape ``[bags, n]``, for ONNX, where ``embedding_bag`` becomes a loop."""
    return _pool_with(lambda x: x.reshape(*shape, x.shape[1]).sum(1), rows, weights, combiner)


def pool_by_scatter(rows: Tensor, starts: Tensor, weights: Tensor | None, combiner: str) -> Tensor:
    """`pool` of all rows, for ONNX."""
    begun = starts.new_zeros(rows.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    bags = begun.cumsum(0)[:-1, None] - 1

    def add_up(values: Tensor) -> Tensor:
        sums = values.new_zeros((starts.shape[0], values.shape[1]))
        return sums.scatter_add(0, bags.expand_as(values), values)

    return _pool_with(add_up, rows, weights, combiner)


def _pool_with(
    add_up: Callable[[Tensor], Tensor], rows: Tensor, weights: Tensor | None, combiner: str
) -> Tensor:
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # As embedding_bag sums.
    shares = torch.ones_like(wide[:, :1]) if weights is None else weights.to(wide)[:, None]
    sums = add_up(wide if weights is None else wide * shares)
    if combiner != "sum":
        sums = _divided(sums, add_up(shares if combiner == "mean" else shares * shares), combiner)
    return sums.to(rows.dtype)


def _divided(sums: Tensor, totals: Tensor, combiner: str) -> Tensor:
    safe = torch.where(totals != 0, totals, 1)
    return sums * ((totals != 0) / (safe if combiner == "mean" else safe.sqrt()))
