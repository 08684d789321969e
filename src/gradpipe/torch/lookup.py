"""Reading tables from a forward pass, with a gradient for each table's parameter."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from .._callers import warn
from ..ids.batch import Batch
from ..stores.group import Plan
from . import pooling
from .anchor import Anchors
from .backend import THREADS, on_host
from .stand_in import unobserved

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Anchors, Plan, Sequence[int]], *_: Tensor) -> Tensor:
        ctx.anchors, ctx.plan, shape = call
        return torch.from_numpy(ctx.anchors.group.gather(ctx.plan, THREADS).reshape(shape))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            warn(
                "A table's gradient cannot be differentiated again, so a penalty or a second-order "
                "term leaves its rows out. Take create_graph=True with respect to the layer's "
                "output instead."
            )
        anchors, needed = ctx.anchors, ctx.needs_input_grad[1:]
        fields = None if all(needed) else tuple(itertools.compress(itertools.count(), needed))
        gradients = anchors.group.gradients(ctx.plan, on_host(grads[0]), THREADS, fields)
        return None, *anchors.deliver(gradients, fields)


# Without the Python around it, which goes through every argument for `torch.func`'s sake.
_apply = super(torch.autograd.Function, _Lookup).apply


def _read(anchors: Anchors, plan: Plan, shape: Sequence[int]) -> Tensor:
    """The kernels' lookup, on the anchors' device and of their type."""
    group, like = anchors.group, anchors.parameters[0]
    if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, anchors.parameters)):
        apply = _Lookup.apply if torch._C._are_functorch_transforms_active() else _apply
        rows = apply((anchors, plan, shape), *anchors.parameters)
    else:
        rows = torch.from_numpy(group.gather(plan, THREADS).reshape(shape))
    return rows if like.is_cpu and like.dtype == torch.float32 else rows.to(like.device, like.dtype)


def look_up_side_by_side(anchors: Anchors, batch: Batch, defaults: Mapping[int, Tensor]) -> Tensor:
    """``[bags, sum of widths]``, with the default rows of these fields, which have single ids."""
    group, plan = anchors.group, anchors.group.plan(batch, THREADS)
    rows = _read(anchors, plan, (batch.bags, group.widths.total))
    if not defaults:
        return rows
    unmatched = torch.from_numpy(group.unmatched(plan, defaults)).to(rows.device)
    each = [
        defaults[n] if n in defaults else rows.new_zeros(d) for n, d in enumerate(group.widths.dims)
    ]
    return torch.where(unmatched, torch.cat(each).to(rows), rows)


def look_up(
    anchors: Anchors,
    batch: Batch,
    shape: Sequence[int],
    max_norm: float | None,
    combiner: str = "sum",
    weights: Tensor | None = None,
    defaults: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """``[bags, fields, dim]``, reshaped to ``shape``. With ``defaults``, each id is a bag."""
    learned = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    with unobserved():
        if defaults:
            rows = look_up_side_by_side(anchors, batch, defaults)
            return pooling.limit_norm(rows.reshape(shape), max_norm)
        if max_norm is None and not learned and anchors.parameters[0].is_cpu:
            if combiner != "sum" or weights is not None:
                batch.weigh([combiner], None if weights is None else on_host(weights))
            return _read(anchors, anchors.group.plan(batch, THREADS), shape)
        # Only the distinct rows go to the device, and stock operations do the rest.
        distinct, places = batch.distinct(THREADS)
        plan = anchors.group.plan(distinct, THREADS)
        rows = _read(anchors, plan, (distinct.bags * batch.fields, shape[-1]))
    rows = pooling.limit_norm(rows, max_norm)

    def on_device(array: ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(rows.device)

    if not len(batch.offsets):
        by_example = places.reshape(batch.fields, batch.bags).T
        return nn.functional.embedding(on_device(by_example), rows).reshape(shape)
    if weights is not None:
        weights = weights.reshape(-1)
        weights = weights if batch.kept is None else weights[torch.from_numpy(batch.kept)]
    bags = pooling.pool(rows, on_device(places), on_device(batch.offsets[:-1]), weights, combiner)
    return bags.reshape(batch.fields, batch.bags, shape[-1]).transpose(0, 1).reshape(shape)
