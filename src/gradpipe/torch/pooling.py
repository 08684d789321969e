"""Bags and ``max_norm`` in stock operations: for accelerators, learned weights and export."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    if max_norm is None:
        return rows
    return rows * (max_norm / rows.norm(dim=-1, keepdim=True).clamp(min=max_norm))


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
    safe = torch.where(totals != 0, totals, 1)
    return sums * ((totals != 0) / (safe if combiner == "mean" else safe.sqrt()))
