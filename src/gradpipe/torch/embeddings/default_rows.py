"""Putting default rows into float32 rows on the CPU, at a cost that follows their number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.plan import Plan
from gradpipe.kernels import bags as kernels
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.widths import Widths
from gradpipe.layers.layer import Part
from gradpipe.torch.training.backend import on_host


class _Where(NamedTuple):
    """The arguments that `gradpipe.kernels.bags.put_defaults` and its reverse share."""

    columns: ndarray
    fields: ndarray
    unmatched: ndarray


class _PutDefaults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, where: _Where, rows: Tensor, defaults: Tensor) -> Tensor:
        ctx.where = where
        ctx.size = len(defaults)
        ctx.mark_dirty(rows)
        sums = on_host(rows).reshape(where.unmatched.shape[1], where.columns[-1])
        kernels.put_defaults(sums, *where, on_host(defaults))
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor]:
        where: _Where = ctx.where
        totals = np.zeros(ctx.size)
        if where.unmatched.any():
            grads = memory.empty(tuple(upstream.shape))
            grads[...] = on_host(upstream)
            by_bag = grads.reshape(where.unmatched.shape[1], where.columns[-1])
            kernels.take_defaults(by_bag, *where, totals)
            upstream = torch.from_numpy(grads)
        return None, upstream, torch.from_numpy(totals.astype(np.float32))


def with_default_rows(
    rows: Tensor, part: Part, plan: Plan, widths: Widths, default_rows: Sequence[Any]
) -> Tensor:
    """Change the rows that have just been read. ``default_rows`` are those of the whole layer."""
    defaults = torch.cat([default_rows[part.numbers[place]] for place in part.defaulted])
    if defaults.shape != (sum(part.dims[place] for place in part.defaulted),):
        raise ValueError("A default row has been given another shape. Keep it at [dim].")
    unmatched = np.ascontiguousarray(plan.unmatched(part.defaulted))
    where = _Where(widths.columns, np.array(part.defaulted), unmatched)
    return _PutDefaults.apply(where, rows, defaults.to(rows))
