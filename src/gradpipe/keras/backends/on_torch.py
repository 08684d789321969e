"""The `gradpipe.keras.backends.adapter.Adapter` for PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from numpy import ndarray

from gradpipe.keras.backends.adapter import HostLookup, several_devices
from gradpipe.keras_base.common import Tensor

can_compile = False


def is_traced(tensors: Any) -> bool:
    """To find a model's shapes, Keras calls it on the meta device."""
    return any(getattr(leaf, "is_meta", False) for leaf in keras.tree.flatten(tensors))


def to_numpy(tensor: Tensor) -> ndarray:
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, rows: list[Tensor], *placeholders: Tensor) -> Tensor:
        ctx.to_codes = backward
        return rows[0]  # It comes in a list, or autograd would take it for an input.

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A table's gradient cannot be differentiated again. Take create_graph=True with "
                "respect to the layer's output instead."
            )
        codes = torch.from_numpy(ctx.to_codes(to_numpy(upstream[0]))).to(upstream[0].device)
        return None, None, *codes.unbind()


def look_up(
    lookup: HostLookup, placeholders: Sequence[Tensor], ids: Sequence[Tensor]
) -> list[Tensor]:
    if is_traced([placeholders, ids]):
        types = [getattr(torch, spec.dtype) for spec in lookup.specs]
        pairs = zip(lookup.specs, types, strict=True)
        return [torch.empty(spec.shape, dtype=dtype, device="meta") for spec, dtype in pairs]
    if torch._C._get_tracing_state() or torch.compiler.is_compiling():
        raise RuntimeError(
            "A table is read through Python, so a traced or exported model would ignore its ids. "
            "Give that tool gradpipe.keras.to_static(model)."
        )
    has_gradient = torch.is_grad_enabled() and any(p.requires_grad for p in placeholders)
    arrays = [to_numpy(tensor).copy() for tensor in ids]
    results = lookup.forward(has_gradient, *arrays)
    rows, *others = (torch.from_numpy(result).to(placeholders[0].device) for result in results)
    if has_gradient:
        kept = *results[1:], *arrays
        rows = _Lookup.apply(
            lambda upstream: lookup.backward(upstream, *kept), [rows], *placeholders
        )
    return [rows, *others]


def call(function: Callable[[Any], Any], specs: Any, tensors: Any) -> Any:
    raise RuntimeError("An optimizer cannot step on the meta device. Move the model to another.")


def finish() -> None:
    """No call is ever left to wait for."""


def copy_of(thing: object) -> Any:
    return copy.deepcopy(thing) if isinstance(thing, torch.nn.Parameter) else None


def holds_state(thing: object) -> bool:
    return isinstance(thing, torch.nn.Module)


def check_one_device() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise several_devices()
