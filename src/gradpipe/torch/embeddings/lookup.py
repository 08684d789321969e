"""Reading tables from a forward pass, with a gradient for each table's parameter."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from gradpipe.ids.batch import Batch, renumbered
from gradpipe.ids.keys import NO_IDS
from gradpipe.tables.stores.group import Plan, grouped
from gradpipe.torch.device import lookup as on_device
from gradpipe.torch.device import transfer
from gradpipe.torch.training.backend import THREADS, on_host
from gradpipe.torch.weights.anchors import Anchors
from gradpipe.torch.weights.stand_in import unobserved

from . import pooling


class _Read(NamedTuple):
    """What a lookup's backward pass needs.

    Attributes:
        shape: That of the kernels' output. With None, the rows are read on a device.
        defaults: The fields that have default rows.
    """

    anchors: Anchors
    plan: Plan
    shape: Sequence[int] | None
    defaults: Container[int]


class _Lookup(torch.autograd.Function):
    """Its rows are the kernels', or on a device those of the plan's distinct ids."""

    @staticmethod
    def forward(ctx: Any, read: _Read, rows: list[Tensor], *_: Tensor) -> Tensor:
        ctx.read = read
        return rows[0] if rows else _gather(read)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A table's gradient cannot be differentiated again, so a penalty or a second-order "
                "term would leave its rows out. Take create_graph=True with respect to the layer's "
                "output instead."
            )
        anchors, plan, shape, defaults = ctx.read
        group, needed = anchors.group, ctx.needs_input_grad[2:]
        fields = None if all(needed) else tuple(itertools.compress(itertools.count(), needed))
        if shape is None:
            gradients = on_device.gradients(group, plan, grads[0].detach(), fields)
            untaught = group.untaught(plan, None, fields)
        else:
            output_gradient = on_host(grads[0])
            gradients = group.gradients(plan, output_gradient, THREADS, fields)
            untaught = group.untaught(plan, output_gradient, fields, defaults)
        return None, None, *anchors.deliver(gradients, fields, untaught)


# Without the Python around it, which goes through every argument for `torch.func`'s sake.
_apply = super(torch.autograd.Function, _Lookup).apply


def _gather(read: _Read) -> Tensor:
    group = read.anchors.group
    assert read.shape is not None
    return torch.from_numpy(group.gather(read.plan, THREADS).reshape(read.shape))


def _read(
    anchors: Anchors,
    plan: Plan,
    shape: Sequence[int] | None,
    defaults: Container[int] = (),
    rows: Sequence[Tensor] = (),
) -> Tensor:
    """float32: from the kernels in this shape, or with none, from the device."""
    read, frozen = _Read(anchors, plan, shape, defaults), anchors.frozen_fields()
    if frozen:
        plan.batch.frozen = sorted({*plan.batch.frozen, *frozen})
    if not torch.is_grad_enabled() or len(frozen) == len(anchors.parameters):
        return rows[0] if rows else _gather(read)
    anchors.note_ddp()
    apply = _Lookup.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply(read, list(rows), *anchors.parameters)


def _distinct_rows(anchors: Anchors, batch: Batch) -> tuple[Tensor, ndarray, Plan]:
    """Those of tables on a device or of one table, which of them each id has, and their plan."""
    group, (distinct, inverse) = anchors.group, batch.distinct(THREADS)
    if group.device_layouts() is None:
        plan = group.plan(distinct, THREADS)
        return _read(anchors, plan, (distinct.bags, group.widths.total)), inverse, plan
    distinct.frozen = sorted({*distinct.frozen, *anchors.frozen_fields()})
    plan, rows = group.read_on_device(distinct, THREADS)
    return _read(anchors, plan, None, rows=[rows]), inverse, plan


def _on_device(anchors: Anchors, batch: Batch) -> tuple[Tensor, Plan]:
    """What the kernels would gather. Stock operations spread the rows, and sum their gradient."""
    rows, inverse, plan = _distinct_rows(anchors, batch)
    if len(batch.offsets):
        index, starts, shares = transfer.send(
            rows.device, inverse, batch.offsets[:-1], batch.factors
        )
        bags = pooling.pool(rows, index, starts, shares if len(shares) else None, "sum")
        rows = bags.reshape(batch.fields, batch.bags, rows.shape[1]).transpose(0, 1)
    else:
        by_example = inverse.reshape(batch.fields, batch.bags).T
        rows = nn.functional.embedding(transfer.send(rows.device, by_example)[0], rows)
    shape = batch.bags, anchors.group.widths.total
    return rows.reshape(shape), Plan(batch, plan.positions[inverse], plan.epochs)


def _in_parts(
    anchors: Anchors, batch: Batch, defaults: Mapping[int, Tensor], parts: Iterable[tuple[int, ...]]
) -> Tensor:
    columns: dict[int, Tensor] = {}
    for fields in parts:
        subset, own = anchors.subset(fields), renumbered(defaults, fields)
        rows = look_up(subset, batch.select(fields), (batch.bags, subset.group.widths.total), own)
        columns.update(zip(fields, transfer.split(rows, subset.group.widths.dims, 1), strict=True))
    return torch.cat([columns[number] for number in range(batch.fields)], 1)


def look_up(
    anchors: Anchors, batch: Batch, shape: Sequence[int], defaults: Mapping[int, Tensor]
) -> Tensor:
    """``[bags, sum of widths]`` in ``shape``, on the anchors' device and of their type.

    The fields that have ``defaults``, their default rows, have single ids.
    """
    group, like, layouts = anchors.group, anchors.parameters[0], anchors.group.device_layouts()
    kinds = layouts and grouped(layouts)
    with unobserved():
        if not kinds:
            plan = group.plan(batch, THREADS)
            rows = _read(anchors, plan, shape, defaults)
            if like.is_cpu and not defaults:
                return rows if like.dtype == torch.float32 else rows.to(like.dtype)
        elif len(kinds) == 1:
            rows, plan = _on_device(anchors, batch)
        else:
            return _in_parts(anchors, batch, defaults, kinds.values()).reshape(shape)
        device, dtype, dims = like.device, like.dtype, group.widths.dims
    if not defaults:
        return transfer.along(rows, device)[0].to(dtype).reshape(shape)
    masks = group.unmatched(plan, defaults), group.widths.fields.repeat(dims)
    rows, unmatched, fields = transfer.along(rows, device, *masks)
    rows, zeros = rows.to(dtype).reshape(batch.bags, len(fields)), rows.new_zeros(len(fields))
    each = [defaults.get(number, own) for number, own in enumerate(transfer.split(zeros, dims))]
    chosen = unmatched.bool().index_select(1, fields)
    return torch.where(chosen, torch.cat(each).to(rows), rows).reshape(shape)


def needs_stock_pooling(weights: Tensor | None, max_norm: float | None) -> bool:
    """Kernels do not limit norms, and have weights on the host and without a gradient."""
    if weights is None or max_norm is not None:
        return max_norm is not None
    return not weights.is_cpu or (weights.requires_grad and torch.is_grad_enabled())


def look_up_bags(
    anchors: Anchors, batch: Batch, combiner: str, weights: Tensor | None, max_norm: float | None
) -> Tensor:
    """``[bags, dim]``, of one field."""
    if not needs_stock_pooling(weights, max_norm):
        if combiner != "sum" or weights is not None:
            batch.weigh([combiner], None if weights is None else on_host(weights))
        return look_up(anchors, batch, (batch.bags, anchors.group.widths.total), {})
    like, kept = anchors.parameters[0].element(), NO_IDS
    if weights is not None and batch.kept is not None:
        kept = np.flatnonzero(batch.kept)
    with unobserved():
        rows, inverse, _ = _distinct_rows(anchors, batch)
    rows, index, starts, places = transfer.along(
        rows, like.device, inverse, batch.offsets[:-1], kept
    )
    if weights is not None:
        weights = weights.to(like.device)
        weights = weights if batch.kept is None else weights.index_select(0, places)
    rows = pooling.limit_norm(rows.to(like.dtype), max_norm)
    return pooling.pool(rows, index, starts, weights, combiner)
