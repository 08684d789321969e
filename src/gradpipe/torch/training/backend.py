"""The pipeline's operations in PyTorch. Statistics are NumPy on the host, where they cost least."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor

from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim import gradients as row_gradients
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.pipeline.backend import Parameter, one_or_many
from gradpipe.pipeline.backend import Tensor as Value
from gradpipe.pipeline.entries import Entry, wide
from gradpipe.pipeline.numpy_backend import NumpyBackend
from gradpipe.tables.stores.group import grouped
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.device import transfer


def _openmp() -> ctypes.CDLL | None:
    """PyTorch's library, through which its OpenMP team can be reached."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return None


THREADS = Threads(torch.get_num_threads, _openmp())
_DISTRIBUTED = dist.is_available()


def is_distributed() -> bool:
    return _DISTRIBUTED and dist.is_initialized()


def several_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def on_host(value: Value) -> ndarray:
    """A tensor as NumPy, without a copy where it can be."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return as_numpy(value if value.dtype is torch.float32 else widened(value))


def as_numpy(tensor: Tensor) -> ndarray:
    """``force`` doubles the cost, and only a tensor with a graph or on a device needs it."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        return tensor.numpy(force=True)


def fits_kernels(value: Tensor) -> bool:
    """On PyTorch 2.6's lazy device, a wrapper with no memory can claim to be on the CPU."""
    plain = value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()
    return plain and not torch._is_functional_tensor(value)


def merge_rows(
    ids: Tensor, rows: Tensor, ordered: bool = False
) -> tuple[Tensor, Tensor, float | None]:
    """Distinct ids, their summed rows in new tensors, and on the CPU the norm of those."""
    rows = widened(rows)
    if rows.is_cpu and rows.dtype == torch.float32 and rows.dim() == 2 and rows.shape[1]:
        merged = row_gradients.merge(on_host(ids), on_host(rows), THREADS, ordered)
        return torch.from_numpy(merged.ids), torch.from_numpy(merged.rows), merged.norms[0]
    distinct, inverse = torch.unique(ids, return_inverse=True)
    if ids.is_cpu:  # A table's stay on the host, where their number is known without a wait.
        inverse = transfer.send(rows.device, inverse.numpy())[0].long()
    sums = rows.new_zeros((len(distinct), *rows.shape[1:]))
    return distinct, sums.index_put_((inverse,), rows, accumulate=True), None


def merged_gradient(handles: ndarray, rows: Tensor) -> RowGradients:
    """Of one table. It stays where its rows are."""
    if rows.is_cpu:
        return row_gradients.merge(handles, on_host(rows), THREADS)
    ids, sums, _ = merge_rows(torch.from_numpy(handles), rows)
    return RowGradients.joined(tuple(rows.shape[1:]), [len(ids)], ids.numpy(), sums)


def take_norms(gradients: RowGradients) -> None:
    if vectors := gradients.unmeasured():
        gradients.norms[:] = OPS.norms(vectors)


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


def describe(
    name: str, index: int, native: Tensor, store: Store | None = None, reduced: bool = False
) -> Parameter:
    form = (
        (tuple(native.shape), dtype_name(native.dtype))
        if store is None
        else ((1, store.dim), "float32")
    )
    return Parameter(name, name, index, native, *form, store, reduced=reduced)


def _native(*operands: Value) -> list[Tensor] | None:
    """All operands as tensors, if any is one."""
    like = next((x for x in operands if isinstance(x, Tensor)), None)
    return None if like is None else [_beside(x, like.device) for x in operands]


def _beside(x: Value, device: torch.device) -> Tensor:
    """A statistic gets to an accelerator with no wait, and as float32."""
    if isinstance(x, Tensor) or device.type == "cpu":
        return torch.as_tensor(x, device=device)
    if not (array := np.asarray(x)).ndim:
        return torch.full((), array.item(), device=device)
    (sent,) = transfer.send(device, array)
    return sent.bool() if array.dtype == bool else sent


def _by_device(values: Sequence[Tensor]) -> Iterable[tuple[int, ...]]:
    """A list operation is one kernel only on one device, and may crash on several."""
    return grouped(value.device for value in values).values()


def _each_norm(values: Sequence[Tensor]) -> list[Tensor]:
    norms: dict[int, Tensor] = {}
    for members in _by_device(values):
        norms.update(zip(members, torch._foreach_norm([values[i] for i in members]), strict=True))
    return [norms[i] for i in range(len(values))]


def _is_far(x: Value) -> bool:
    return isinstance(x, Tensor) and not x.is_cpu


class TorchBackend(NumpyBackend):
    def to_host(self, value: Value) -> ndarray:
        return on_host(value)

    def from_host(self, array: Floats) -> Tensor:
        return torch.from_numpy(array) if isinstance(array, ndarray) else array

    def would_wait(self, scalars: Sequence[Value]) -> bool:
        return any(map(_is_far, scalars))

    def stack(self, scalars: Sequence[Value]) -> ndarray:
        """Those that are on devices come in one transfer."""
        far = [scalar for scalar in scalars if isinstance(scalar, Tensor) and not scalar.is_cpu]
        if not far:
            return super().stack(scalars)
        joined = torch.stack([(x.reshape(()) if x.dim() else x).to(far[0].device) for x in far])
        numbers = iter(on_host(joined).tolist())
        return super().stack([next(numbers) if _is_far(x) else x for x in scalars])

    # Lists

    def norms(self, values: Sequence[Tensor]) -> ndarray:
        result = np.empty(len(values))
        fast = [i for i, value in enumerate(values) if fits_kernels(value)]
        vectors = [(values[i].data_ptr(), values[i].numel()) for i in fast]
        result[fast] = row_gradients.norms(vectors, THREADS)
        others = sorted(set(range(len(values))).difference(fast))
        if others:
            wide_values = [widened(values[i]) for i in others]
            result[others] = self.stack(_each_norm(wide_values))
            for i, value in zip(others, wide_values, strict=True):
                if result[i] == np.inf:
                    result[i] = float(torch.linalg.vector_norm(value.abs().cpu().double()))
        return result

    def peaks(self, values: Sequence[Tensor]) -> ndarray:
        ends = [torch.aminmax(v) if v.numel() else (0, 0) for v in values]
        return np.abs(self.stack([x for pair in ends for x in pair])).reshape(-1, 2).max(axis=1)

    def exceed(self, values: Sequence[Tensor], limit: float) -> list[Value]:
        flags: list[Value] = list(self.peaks([v for v in values if v.is_cpu]) > limit)[::-1]
        return [flags.pop() if v.is_cpu else (widened(v).abs() > limit).any() for v in values]

    @one_or_many
    def scale(
        self, values: Sequence[Tensor], factors: Value, *, overwrite: bool = False
    ) -> list[Tensor]:
        each = factors if isinstance(factors, list | tuple) else [factors] * len(values)
        wide_values, numbers = list(map(widened, values)), list(map(float, each))
        for members in _by_device(values):
            own = [wide_values[i] for i in members], [numbers[i] for i in members]
            if overwrite:
                torch._foreach_mul_(*own)
            else:
                for i, product in zip(members, torch._foreach_mul(*own), strict=True):
                    wide_values[i] = product
        return wide_values

    @one_or_many
    def clamp(
        self, values: Sequence[Tensor], low: float, high: float, *, overwrite: bool = False
    ) -> list[Tensor]:
        return [(value.clamp_ if overwrite else value.clamp)(low, high) for value in values]

    def add_scaled(
        self, totals: Sequence[Value], values: Sequence[Tensor], factors: Sequence[Value]
    ) -> list[Tensor]:
        return [
            widened(value) * float(factor)
            if total is None
            else total.to(value.device).add_(value, alpha=float(factor))
            for total, value, factor in zip(totals, values, factors, strict=True)
        ]

    def discard(
        self, predicate: Value, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        return [v[:0] if s else torch.zeros_like(v) for v, s in zip(values, sparse, strict=True)]

    # Sparse gradients and parameters

    def merge(
        self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False
    ) -> tuple[Tensor, Tensor, Value]:
        return merge_rows(ids, rows, ordered)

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
            return self.from_host(parameter.store.weights(on_host(ids), THREADS, owned=owned))
        weights = parameter.native.detach()
        return weights if ids is None else weights[ids]

    def adopt(self, value: Value, like: Tensor) -> Tensor:
        tensor = torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
        return tensor.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)

    # Single values: tensors, or NumPy statistics

    def cast(self, x: Value, dtype: str) -> Value:
        return x.to(getattr(torch, dtype)) if isinstance(x, Tensor) else super().cast(x, dtype)

    def widen(self, x: Tensor) -> Tensor:
        return x.double() if x.is_cpu else widened(x)

    def unit_norms(self, x: Tensor, axes: Sequence[int] | None) -> Tensor:
        x = self.widen(x)
        if x.is_cpu or not x.numel():
            return self.sum(x**2, axes).sqrt()
        limits = torch.finfo(x.dtype)
        peak = (x.abs().max() if axes is None else x.abs().amax(tuple(axes), True)).clamp(
            min=limits.tiny
        )
        return (self.sum((x / peak) ** 2, axes).sqrt() * peak).clamp(max=limits.max)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        tensors = _native(condition, a, b)
        return torch.where(*tensors) if tensors else super().where(condition, a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return torch.minimum(*tensors) if (tensors := _native(a, b)) else np.minimum(a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return torch.maximum(*tensors) if (tensors := _native(a, b)) else np.maximum(a, b)

    def sqrt(self, x: Value) -> Value:
        return x.sqrt() if isinstance(x, Tensor) else np.sqrt(x)

    def isfinite(self, x: Value) -> Value:
        return x.isfinite() if isinstance(x, Tensor) else super().isfinite(x)

    def concat(self, tensors: Sequence[Value]) -> Value:
        if isinstance(tensors[-1], Tensor):
            return torch.cat([tensor.to(tensors[-1].device) for tensor in tensors])
        return np.concatenate(tensors)

    def nonzero(self, x: Tensor) -> Tensor:
        return x.nonzero()[:, 0]


OPS = TorchBackend()
