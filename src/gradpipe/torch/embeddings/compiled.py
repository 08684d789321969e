"""The source of a live layer's rows under ``torch.compile``: two registered operations.

An operation takes only tensors and numbers, so it finds its layer by a key. The tables' parameters
are among its inputs, so that autograd, hooks and DDP treat them as they do outside a graph.
"""

import itertools
import weakref
from typing import Any, NamedTuple, Sequence  # noqa: UP035 (PyTorch 2.6 reads only this Sequence.)

import numpy as np
import torch
from torch import Tensor

from gradpipe.engine.plan import Plan
from gradpipe.ids.batch import Batch
from gradpipe.layers import live
from gradpipe.layers.inputs import TensorIds, find_padding, weighted_bags
from gradpipe.layers.layer import LayerInput, Part, Route, Rows
from gradpipe.torch.older import OUTSIDE_CUDA_GRAPHS, is_exporting
from gradpipe.torch.training.backend import THREADS, on_host
from gradpipe.torch.weights.anchors import Anchors
from gradpipe.torch.weights.stand_in import unobserved

from . import inputs
from .lookup import deliver
from .ops import OPS

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()
# A table's parameter has no elements, so Inductor would drop the operation that makes its gradient.
# That operation therefore makes this tensor's gradient too, which nothing reads.
_TETHER = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
_SIGNED = torch.int64, torch.int32, torch.int16, torch.int8


def register(layer: Any) -> int:
    key = next(_serials)
    _layers[key] = layer
    return key


def takes(key: int, ids: Any, *others: Any) -> bool:
    """While a graph is made, say whether the operations can take these arguments."""
    if is_exporting() or not isinstance(ids, Tensor) or ids.is_nested or ids.dtype not in _SIGNED:
        return False
    are_plain = [given is None or isinstance(given, Tensor) for given in others]
    return all(are_plain) and _reads_on_the_host(key)


@torch.compiler.assume_constant_result
def _reads_on_the_host(key: int) -> bool:
    wiring = _layers[key].wiring()
    pads_with_text = any(isinstance(f.padding_id, str | bytes) for f in wiring.layer.fields)
    return wiring.source.anchors.group.device_layouts() is None and not pads_with_text


class _Call(NamedTuple):
    part: Part
    anchors: Anchors
    batch: Batch


def _call(
    key: int,
    numbers: Sequence[int],
    training: bool,
    ids: Tensor,
    starts: Tensor | None,
    weights: Tensor | None,
) -> _Call:
    """Build the batch of ``[fields, n]`` ids. With ``starts``, they are one field's bags."""
    wiring = _layers[key].wiring()
    part = Part(wiring.layer, tuple(numbers), Route.STOCK if starts is None else Route.KERNELS)
    anchors = wiring.source.anchors
    anchors = anchors if part.has_all_fields else anchors.subset(part.numbers)
    columns: Any = on_host(ids)
    if starts is not None:
        columns = inputs.for_bag(ids[0], starts, None, False, part.fields[0].kind).ids
    by_place = {} if weights is None else {0: on_host(weights)}
    batch = live.batch_for(part, anchors.group.spaces, columns, by_place, training)
    with unobserved():
        batch.frozen = anchors.frozen_fields()
    return _Call(part, anchors, batch)


@torch.library.custom_op("gradpipe::lookup", mutates_args=(), **OUTSIDE_CUDA_GRAPHS)
def lookup(
    key: int,
    numbers: Sequence[int],
    training: bool,
    ids: Tensor,
    starts: Tensor | None,
    weights: Tensor | None,
    parameters: Sequence[Tensor],
    tether: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the sums, the ``[fields, bags]`` that read a default row, and the plan's vectors."""
    part, anchors, batch = _call(key, numbers, training, ids, starts, weights)
    anchors.note_ddp()
    plan = anchors.group.plan(batch, THREADS)
    sums = anchors.group.gather(plan, THREADS)
    unmatched = np.zeros((batch.fields, batch.bags), bool)
    if part.defaulted:
        unmatched[...] = plan.unmatched(part.defaulted)
    positions = np.pad(plan.positions, (0, ids.numel() - len(plan.positions)))  # For any padding.
    as_tensor = torch.from_numpy
    return as_tensor(sums), as_tensor(unmatched), as_tensor(positions), as_tensor(plan.epochs)


@lookup.register_fake
def _shapes_of_lookup(
    key: int,
    numbers: Sequence[int],
    training: bool,
    ids: Tensor,
    starts: Tensor | None,
    weights: Tensor | None,
    parameters: Sequence[Tensor],
    tether: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bags = ids.shape[1] if starts is None else starts.shape[0]
    width = sum(parameter.shape[1] for parameter in parameters)
    return (
        torch.empty((bags, width), dtype=torch.float32, device="cpu"),
        torch.empty((len(numbers), bags), dtype=torch.bool, device="cpu"),
        torch.empty(ids.numel(), dtype=torch.int32, device="cpu"),
        torch.empty(len(numbers), dtype=torch.int64, device="cpu"),
    )


@torch.library.custom_op("gradpipe::deliver", mutates_args=(), **OUTSIDE_CUDA_GRAPHS)
def deliver_gradient(
    key: int,
    numbers: Sequence[int],
    training: bool,
    ids: Tensor,
    starts: Tensor | None,
    weights: Tensor | None,
    upstream: Tensor,
    positions: Tensor,
    epochs: Tensor,
    learning: Sequence[bool],
    serial: int,
) -> Tensor:
    """Hand the tables their gradients, and give that of `_TETHER`.

    The ``serial`` differs for each use, or a compiler would take two equal ones for one.
    """
    part, anchors, batch = _call(key, numbers, training, ids, starts, weights)
    batch.frozen = [n for n, store in enumerate(anchors.group.stores) if store.freezing.is_frozen]
    plan = Plan(batch, on_host(positions)[: len(batch.ids)], on_host(epochs))
    deliver(anchors, plan, part.defaulted, upstream, learning, on_device=False)
    return torch.zeros(1, dtype=torch.float32, device="cpu")


@deliver_gradient.register_fake
def _shape_of_delivery(*_: Any) -> Tensor:
    return torch.empty(1, dtype=torch.float32, device="cpu")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    key, numbers, training, ids, starts, weights, parameters, _ = inputs
    ctx.call = key, numbers, training
    with unobserved():
        ctx.learning = [parameter.requires_grad for parameter in parameters]
        ctx.forms = [(p.shape, p.device, p.dtype) for p in parameters]
    ctx.save_for_backward(ids, starts, weights, *output[2:])


def _backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Any, ...]:
    ids, starts, weights, *plan = ctx.saved_tensors
    done = deliver_gradient(
        *ctx.call, ids, starts, weights, upstream, *plan, ctx.learning, next(_serials)
    )
    grads = [torch.zeros(shape, device=device, dtype=dtype) for shape, device, dtype in ctx.forms]
    return None, None, None, None, None, None, grads, done


lookup.register_autograd(_backward, setup_context=_remember)


class CompiledSource:
    """A `gradpipe.layers.layer.Source` that a compiler can follow.

    It takes `TensorIds` for one field, or a matrix with a column for each.
    """

    has_kernels = True

    def __init__(self, key: int, fields: Sequence[Any]) -> None:
        self._key = key
        self._fields = fields

    def conditions(self) -> tuple[bool, ...]:
        return tuple([field.training for field in self._fields])

    def kernels_take(self, weights: Tensor) -> bool:
        return not weights.requires_grad

    def default_row(self, number: int) -> Tensor | None:
        return self._fields[number].default_row

    def read(self, part: Part, given: LayerInput) -> Rows:
        if isinstance(given.ids, Tensor):
            matrix = given.ids if part.has_all_fields else given.ids[..., list(part.numbers)]
            by_field = matrix.reshape(-1, len(part.numbers)).T
            return self._read(part, by_field, matrix.shape[:-1], None, None)
        ids: TensorIds = given.ids[0]
        flat = ids.values.reshape(1, -1)
        weights = given.weights.get(0)
        if ids.bags is not None and part.route is Route.KERNELS:
            return self._read(part, flat, ids.bags.offsets.shape, ids.bags.offsets, weights)
        rows = self._read(part, flat, ids.values.shape, None, None)
        field = part.fields[0]
        bags = weighted_bags(OPS, field, ids, find_padding(OPS, field, ids), weights)
        return Rows(rows.values, rows.unmatched, bags)

    def _read(
        self,
        part: Part,
        ids: Tensor,
        examples: Sequence[int],
        starts: Tensor | None,
        weights: Tensor | None,
    ) -> Rows:
        fields = [self._fields[number] for number in part.numbers]
        parameters = [field.weight for field in fields]
        numbers = list(part.numbers)
        with unobserved():
            tether = _TETHER if any(parameter.requires_grad for parameter in parameters) else None
            sums, unmatched, _, _ = lookup(
                self._key, numbers, fields[0].training, ids, starts, weights, parameters, tether
            )
            device = parameters[0].device
            rows = sums.to(device, parameters[0].dtype).reshape(*examples, *part.row_shape)
        if not part.defaulted:
            return Rows(rows)
        by_column = unmatched.T.repeat_interleave(part.dims[0], 1)
        return Rows(rows, by_column.to(device).reshape(rows.shape))
