"""The source of a live layer's rows: its tables, with a gradient for each table's parameter."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.plan import Plan
from gradpipe.ids.batch import Batch, Columns, DistinctIds, renumbered
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.reading import column_of
from gradpipe.layers import live
from gradpipe.layers.layer import LayerInput, Part, Route, Rows
from gradpipe.layers.ops import Bags
from gradpipe.torch.device import gradients as device_gradients
from gradpipe.torch.device import transfer
from gradpipe.torch.training.backend import THREADS, on_host
from gradpipe.torch.weights.anchors import Anchors
from gradpipe.torch.weights.stand_in import unobserved

from .default_rows import with_default_rows
from .ops import OPS


class _Read(NamedTuple):
    """What a lookup's backward pass needs."""

    anchors: Anchors
    plan: Plan
    defaulted: Sequence[int]
    on_device: bool


class _Lookup(torch.autograd.Function):
    """Passes on rows that have been read, and hands their gradient to the tables' parameters."""

    @staticmethod
    def forward(ctx: Any, read: _Read, rows: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.read = read
        return rows[0]  # It comes in a list, or autograd would take it for an input.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A table's gradient cannot be differentiated again, so a penalty or a second-order "
                "term would leave its rows out. Take create_graph=True with respect to the layer's "
                "output instead."
            )
        anchors, plan, defaulted, on_device = ctx.read
        needed = ctx.needs_input_grad[2:]
        return None, None, *deliver(anchors, plan, defaulted, grads[0], needed, on_device=on_device)


def deliver(
    anchors: Anchors,
    plan: Plan,
    defaulted: Sequence[int],
    upstream: Tensor,
    needed: Sequence[bool],
    *,
    on_device: bool,
) -> list[Tensor | None]:
    """Sum a lookup's gradient by id for the fields that have ``needed`` it, and hand it on."""
    group = anchors.group
    fields = None if all(needed) else tuple(np.flatnonzero(needed).tolist())
    if on_device:
        gradients = device_gradients.by_field(group, plan, upstream.detach(), fields)
        untaught = group.untaught(plan, None, fields)
    else:
        grads = on_host(upstream)
        gradients = group.gradients(plan, grads, THREADS, fields)
        untaught = group.untaught(plan, grads, fields, defaulted)
    return anchors.deliver(gradients, fields, untaught)


# This lacks the Python around `apply`, which goes through every argument for `torch.func`'s sake.
_apply = super(torch.autograd.Function, _Lookup).apply


def _read(
    anchors: Anchors, batch: Batch, shape: Sequence[int] | None, defaulted: Sequence[int]
) -> tuple[Tensor, Plan]:
    """Read float32 sums in this shape by the kernels, or with None each id's row on its device."""
    frozen = anchors.frozen_fields()
    batch.frozen = frozen
    group = anchors.group
    if shape is None:
        plan, rows = group.read_on_device(batch, THREADS)
    else:
        plan = group.plan(batch, THREADS)
        rows = torch.from_numpy(group.gather(plan, THREADS).reshape(shape))
    if torch.is_grad_enabled() and len(frozen) < len(anchors.parameters):
        anchors.note_ddp()
        apply = _Lookup.apply if torch._C._are_functorch_transforms_active() else _apply
        rows = apply(_Read(anchors, plan, defaulted, shape is None), [rows], *anchors.parameters)
    return rows, plan


def _read_distinct(
    anchors: Anchors, batch: Batch, defaulted: Sequence[int]
) -> tuple[Tensor, Plan, DistinctIds]:
    """Read a row for each distinct id: of one table, or of several that are on a device."""
    distinct = batch.distinct_ids(THREADS)
    on_host_shape = len(distinct.ids), anchors.group.widths.total
    shape = None if anchors.group.device_layouts() else on_host_shape
    rows, plan = _read(anchors, batch.of_distinct(distinct), shape, defaulted)
    return rows, plan, distinct


def _gather_on_device(anchors: Anchors, batch: Batch) -> tuple[Tensor, Plan]:
    """Do what the kernels would. Stock operations spread the rows, and sum their gradient."""
    rows, plan, distinct = _read_distinct(anchors, batch, ())
    places = distinct.places
    if len(batch.offsets):
        index, starts, shares = transfer.send(
            rows.device, places, batch.offsets[:-1], batch.factors
        )
        sums = OPS.sum_bags(rows, Bags(starts, None, shares if len(shares) else None, index))
        rows = sums.reshape(batch.fields, batch.bags, rows.shape[1]).transpose(0, 1)
    else:
        (by_example,) = transfer.send(rows.device, places.reshape(batch.fields, batch.bags).T)
        rows = OPS.take(rows, by_example)
    return rows, Plan(batch, plan.positions[places], plan.epochs)


class LiveSource:
    """A `gradpipe.layers.layer.Source` that takes `Columns`, and reads the fields' tables.

    Rows come on the device of the tables' parameters, and of their type.
    """

    has_kernels = True

    def __init__(
        self, anchors: Anchors, default_rows: Sequence[Tensor | None], training: Sequence[bool]
    ) -> None:
        self.anchors = anchors
        self._default_rows = default_rows
        self._training = training
        self._modes_differ = len(set(training)) > 1

    def conditions(self) -> tuple[Hashable, ...] | None:
        layouts = self.anchors.group.device_layouts()
        if layouts is None:
            return tuple(self._training) if self._modes_differ else None
        return tuple(zip(self._training, layouts, strict=True))

    def kernels_take(self, weights: Tensor) -> bool:
        return weights.is_cpu and not (weights.requires_grad and torch.is_grad_enabled())

    def default_row(self, number: int) -> Tensor | None:
        return self._default_rows[number]

    def read(self, part: Part, given: LayerInput) -> Rows:
        anchors = self.anchors
        columns: Columns = given.ids
        if not part.has_all_fields:
            anchors = anchors.subset(part.numbers)
            columns = [column_of(columns[number]) for number in part.numbers]
        weights = renumbered(given.weights, part.numbers) if given.weights else {}
        training = self._training[part.numbers[0]]
        if part.route is Route.STOCK:
            batch = live.batch_for(part, anchors.group.spaces, columns, {}, training)
            return _for_stock_pooling(part, anchors, batch, columns, weights.get(0))
        on_the_host = {place: on_host(vector) for place, vector in weights.items()}
        batch = live.batch_for(part, anchors.group.spaces, columns, on_the_host, training)
        return _by_kernels(part, anchors, batch, self._default_rows)


def _by_kernels(
    part: Part, anchors: Anchors, batch: Batch, default_rows: Sequence[Tensor | None]
) -> Rows:
    group = anchors.group
    examples = (batch.bags,) if part.pools_in_kernels else batch.shape
    shape = *examples, *part.row_shape
    with unobserved():
        if group.device_layouts() is None:
            rows, plan = _read(anchors, batch, shape, part.defaulted)
        else:
            rows, plan = _gather_on_device(anchors, batch)
            rows = rows.reshape(shape)
        parameter = anchors.parameters[0]
        dtype = parameter.dtype
        if parameter.is_cpu and not part.defaulted:
            return Rows(rows if dtype == torch.float32 else rows.to(dtype))
        device = parameter.device
    if device.type == "cpu" and dtype == torch.float32:
        return Rows(with_default_rows(rows, part, plan, group.widths, default_rows))
    if not part.defaulted:
        return Rows(transfer.along(rows, device)[0].to(dtype))
    # Only a flag for each field crosses to a device, where it is spread over the field's columns.
    flags = plan.unmatched(part.defaulted).T
    field_of_each_column = group.widths.fields.repeat(group.widths.dims)
    rows, unmatched, fields = transfer.along(rows, device, flags, field_of_each_column)
    unmatched = unmatched.bool().index_select(1, fields)
    return Rows(rows.to(dtype), unmatched.reshape(shape))


def _for_stock_pooling(
    part: Part, anchors: Anchors, batch: Batch, columns: Columns, weights: Tensor | None
) -> Rows:
    """Read the rows of one field's distinct ids, with the bags that say how to pool them."""
    with unobserved():
        rows, plan, distinct = _read_distinct(anchors, batch, part.defaulted)
    bags = live.distinct_bags(part, column_of(columns[0]), batch, distinct)
    flags: ndarray = NO_IDS
    if part.defaulted:  # One more row, which is unmatched too, stands for the missing values.
        flags = np.append(plan.unmatched(part.defaulted), True)
    counted = NO_IDS if weights is None or bags.counted is None else bags.counted
    template = anchors.parameters[0].element()
    arrays = bags.row_numbers, bags.offsets[:-1], counted, flags
    rows, index, starts, counted_there, unmatched = transfer.along(rows, template.device, *arrays)
    rows = rows.to(template.dtype)
    if weights is not None:
        weights = weights.to(template.device)
        if bags.counted is not None:
            weights = weights.index_select(0, counted_there)
    pooling = Bags(starts, None, weights, index)
    if not part.defaulted:
        return Rows(rows, None, pooling)
    rows = torch.cat([rows, rows.new_zeros((1, rows.shape[1]))])
    return Rows(rows, unmatched.bool()[:, None], pooling)
