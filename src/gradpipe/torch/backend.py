"""The pipeline's operations in PyTorch. Statistics are NumPy on the host, where they cost least."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..kernels.threads import Threads
from ..pipeline.backend import Parameter
from ..pipeline.gradients import Entry, wide
from ..update import gradients as row_gradients


def _openmp() -> ctypes.CDLL | None:
    """PyTorch's library, through which its OpenMP team can be reached."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return None


THREADS = Threads(torch.get_num_threads, _openmp())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def on_host(value: Any) -> ndarray:
    """A tensor as NumPy, without a copy where it can be."""
    return widened(value).numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def fits_kernels(value: Tensor) -> bool:
    return value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()


def merge_rows(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, float | None]:
    """Distinct ids, their summed rows in new tensors, and on the CPU the norm of those."""
    rows = widened(rows)
    if rows.is_cpu and rows.dtype == torch.float32 and rows.dim() == 2 and rows.shape[1]:
        merged = row_gradients.merge(on_host(ids), on_host(rows), THREADS)
        return torch.from_numpy(merged.ids), torch.from_numpy(merged.rows), merged.norms[0]
    distinct, inverse = torch.unique(ids.to(rows.device), return_inverse=True)
    sums = rows.new_zeros((len(distinct), *rows.shape[1:]))
    return distinct, sums.index_put_((inverse,), rows, accumulate=True), None


def entry_of(parameter: Parameter, grad: Tensor) -> Entry:
    """A stock gradient, with the repeated ids of a sparse one summed."""
    if grad.layout == torch.strided:
        return Entry(parameter, grad)
    if not grad.is_sparse or grad.sparse_dim() != 1 or grad.dim() != 2:
        return Entry(parameter, grad.to_dense())
    ids = grad._indices()[0]
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < len(grad):
        raise IndexError(
            f"The sparse gradient of {parameter.name} has rows outside 0 to {len(grad) - 1}. "
            "Check the code that builds it."
        )
    ids, rows, norm = merge_rows(ids, grad._values())
    return Entry(parameter, rows, ids, norm)


def describe(name: str, index: int, native: Tensor, **more: Any) -> Parameter:
    shape = (1, more["store"].dim) if more.get("store") else tuple(native.shape)
    dtype = "float32" if more.get("store") else dtype_name(native.dtype)
    return Parameter(name, name, index, native, shape, dtype, **more)


def _native(*operands: Any) -> list[Tensor] | None:
    """All operands as tensors, if any is one."""
    like = next((x for x in operands if isinstance(x, Tensor)), None)
    return None if like is None else [torch.as_tensor(x, device=like.device) for x in operands]


class TorchBackend:
    traced = False
    fixed_shapes = False

    def known(self, predicate: Any) -> bool:
        return bool(predicate)

    def branch(self, predicate: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
        (yes if predicate else no)()

    def host(self, function: Callable[..., Any], inputs: Sequence[Any], *dtypes: str) -> Any:
        result = function(*map(on_host, inputs))
        return [torch.from_numpy(result)] if dtypes else []

    def check(self, failed: Any, error: type[Exception], messages: list[str], which: Any) -> None:
        if failed:
            raise error(messages[which])

    # Lists

    def norms(self, values: Sequence[Tensor]) -> ndarray:
        result = np.empty(len(values))
        fast = [i for i, value in enumerate(values) if fits_kernels(value)]
        vectors = [(values[i].data_ptr(), values[i].numel()) for i in fast]
        result[fast] = row_gradients.norms(vectors, THREADS)
        others = sorted(set(range(len(values))).difference(fast))
        if others:
            wide_values = [widened(values[i]) for i in others]
            result[others] = self._collect(torch._foreach_norm(wide_values))
            for i, value in zip(others, wide_values, strict=True):
                if result[i] == np.inf:
                    result[i] = float(torch.linalg.vector_norm(value.abs().cpu().double()))
        return result

    def peaks(self, values: Sequence[Tensor]) -> ndarray:
        ends = [torch.aminmax(v) if v.numel() else (v.new_zeros(()),) * 2 for v in values]
        return np.abs(self._collect([x for pair in ends for x in pair])).reshape(-1, 2).max(axis=1)

    @staticmethod
    def _collect(scalars: Sequence[Tensor]) -> ndarray:
        """Scalar tensors on the host, with one transfer."""
        if not scalars:
            return np.empty(0)
        device = scalars[0].device
        return on_host(torch.stack([scalar.to(device) for scalar in scalars])).astype(np.float64)

    def scale(self, values: Sequence[Tensor], factors: Any) -> list[Tensor]:
        if values:
            each = factors if isinstance(factors, list | tuple) else [factors] * len(values)
            values = [widened(value) for value in values]
            torch._foreach_mul_(values, [float(factor) for factor in each])
        return list(values)

    def clamp(self, values: Sequence[Tensor], low: float, high: float) -> list[Tensor]:
        return [value.clamp_(low, high) for value in values]

    def add_scaled(
        self, totals: Sequence[Any], values: Sequence[Tensor], factors: Sequence[Any]
    ) -> list[Tensor]:
        return [
            widened(value) * float(factor)
            if total is None
            else total.to(value.device).add_(value, alpha=float(factor))
            for total, value, factor in zip(totals, values, factors, strict=True)
        ]

    def discard(
        self, predicate: Any, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        return [v[:0] if s else torch.zeros_like(v) for v, s in zip(values, sparse, strict=True)]

    # Sparse gradients and parameters

    def merge(self, ids: Tensor, rows: Tensor, parameter: Parameter) -> tuple[Tensor, Tensor, Any]:
        return merge_rows(ids, rows)

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor:
        return rows.new_zeros((count, *rows.shape[1:])).index_copy_(0, ids, rows)

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor | None, Tensor]:
        if not sparse:
            return None, torch.zeros_like(parameter.native)
        device = "cpu" if parameter.store else parameter.native.device
        shape, dtype = (0, *parameter.shape[1:]), getattr(torch, wide(parameter.dtype))
        ids = torch.zeros(0, dtype=torch.int64, device=device)
        return ids, torch.zeros(shape, dtype=dtype, device=device)

    def weights(self, parameter: Parameter, ids: Tensor | None, owned: bool) -> Tensor:
        if parameter.store is not None:
            return torch.from_numpy(parameter.store.weights(on_host(ids), THREADS, owned=owned))
        weights = parameter.native.detach()
        return weights if ids is None else weights[ids]

    def adopt(self, value: Any, like: Tensor) -> Tensor:
        tensor = torch.as_tensor(value).detach()
        return tensor.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)

    # Single values: tensors, or NumPy statistics

    def dtype(self, value: Tensor) -> str:
        return dtype_name(value.dtype)

    def cast(self, x: Any, dtype: str) -> Any:
        if isinstance(x, Tensor):
            return x.to(getattr(torch, dtype))
        return np.asarray(x, dtype)[()]

    def sum(self, x: Any, axes: Sequence[int] | None = None) -> Any:
        return x.sum() if axes is None else x.sum(tuple(axes), keepdims=True)

    def mean(self, x: Any, axes: Sequence[int] | None = None) -> Any:
        return x.mean() if axes is None else x.mean(tuple(axes), keepdims=True)

    def any(self, x: Any) -> Any:
        return x.any()

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if tensors := _native(condition, a, b):
            return torch.where(*tensors)
        return np.where(condition, a, b)[()]

    def minimum(self, a: Any, b: Any) -> Any:
        return torch.minimum(*tensors) if (tensors := _native(a, b)) else np.minimum(a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return torch.maximum(*tensors) if (tensors := _native(a, b)) else np.maximum(a, b)

    def sqrt(self, x: Any) -> Any:
        return x.sqrt() if isinstance(x, Tensor) else np.sqrt(x)

    def isfinite(self, x: Any) -> Any:
        if isinstance(x, float):
            return np.True_ if math.isfinite(x) else np.False_
        return x.isfinite() if isinstance(x, Tensor) else np.isfinite(x)

    def stack(self, scalars: Sequence[Any]) -> ndarray:
        return np.array(list(map(float, scalars)))

    def hypot(self, scalars: Sequence[Any]) -> np.float64:
        return np.float64(math.hypot(*scalars))

    def concat(self, tensors: Sequence[Any]) -> Any:
        if isinstance(tensors[-1], Tensor):
            return torch.cat([tensor.to(tensors[-1].device) for tensor in tensors])
        return np.concatenate(tensors)

    def sort(self, x: ndarray) -> ndarray:
        return np.sort(x)

    def take(self, x: Any, positions: Any) -> Any:
        return x[positions]

    def argmax(self, x: ndarray) -> Any:
        return x.argmax()

    def nonzero(self, x: Tensor) -> Tensor:
        return x.nonzero()[:, 0]


OPS = TorchBackend()


class DictMemory:
    """The pipeline's state. A cleared buffer is freed."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def read(self, key: str, initial: Any) -> Any:
        if key not in self.values:
            self.values[key] = initial.copy()
        return self.values[key]

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Any:
        return self.values.get(key)

    def write(self, key: str, value: Any) -> None:
        self.values[key] = value

    def clear(self, key: str) -> None:
        self.values.pop(key, None)

    def peek(self, key: str, default: Any) -> Any:
        return self.values.get(key, default)
