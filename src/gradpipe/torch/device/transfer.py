"""Crossing between the host and a device: once, and with no wait that can be avoided."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor


def need_not_wait(device: torch.device) -> bool:
    """MPS reads a ``non_blocking`` copy's source later, and does not keep it alive until then."""
    return device.type != "mps"


def _pins(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def current_stream(device: torch.device) -> Any:
    """Give this thread's stream, or None for a device that has only one queue."""
    return torch.get_device_module(device).current_stream(device) if _pins(device) else None


def staged(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return host memory for one transfer. PyTorch uses it again only when that has ended."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=_pins(device))


def split(tensor: Tensor, sizes: Sequence[int], axis: int = 0) -> Sequence[Tensor]:
    """Split a tensor. The lazy device's ``split`` gives parts that most operations refuse."""
    if tensor.device.type == "lazy":
        return tensor.tensor_split(list(itertools.accumulate(sizes[:-1])), axis)
    return tensor.split(list(sizes), axis)


def send(device: torch.device, *arrays: ndarray) -> list[Tensor]:
    """Send floats as float32 and all else as int32, in one transfer that nothing waits for."""
    kinds = [np.float32 if array.dtype.kind == "f" else np.int32 for array in arrays]
    if device.type == "cpu" or not arrays:
        pairs = zip(arrays, kinds, strict=True)
        return [torch.from_numpy(np.array(array, kind, order="C")) for array, kind in pairs]
    sizes = [array.size for array in arrays]
    buffer = staged((sum(sizes),), torch.int32, device)
    words = buffer.numpy()
    for array, kind in zip(arrays, kinds, strict=True):
        words[: array.size].view(kind).reshape(array.shape)[...] = array
        words = words[array.size :]
    parts = split(buffer.to(device, non_blocking=need_not_wait(device)), sizes)
    return [
        (part.view(torch.float32) if kind is np.float32 else part).view(array.shape)
        for part, kind, array in zip(parts, kinds, arrays, strict=True)
    ]


def receive(tensor: Tensor) -> Tensor:
    """Copy to the host, which waits for the device."""
    if not _pins(tensor.device) or not math.prod(tensor.shape):
        return tensor.cpu()
    return staged(tuple(tensor.shape), tensor.dtype, tensor.device).copy_(tensor)


def placed(values: ndarray | Tensor, device: torch.device) -> Tensor:
    """Return the values as float32 on the device."""
    if isinstance(values, Tensor) and not values.is_cpu:
        return values.to(device, torch.float32)
    floats = values.float().numpy(force=True) if isinstance(values, Tensor) else values
    return send(device, np.asarray(floats, np.float32))[0]


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, device: torch.device, *arrays: ndarray
    ) -> tuple[Tensor, ...]:
        sent = [part.detach() for part in send(device, rows.numpy(force=True), *arrays)]
        ctx.mark_non_differentiable(*sent[1:])
        ctx.set_materialize_grads(False)
        return tuple(sent)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None if grads[0] is None else receive(grads[0]), *[None] * len(grads)


def along(rows: Tensor, device: torch.device, *arrays: ndarray) -> list[Tensor]:
    """Put rows and arrays on the device. If the rows must cross, their gradient comes back."""
    if rows.is_cpu and device.type != "cpu":
        return list(_Crossing.apply(rows, device, *arrays))
    return [rows, *send(device, *arrays)]
