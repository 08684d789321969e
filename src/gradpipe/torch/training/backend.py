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

from gradpipe.common.thread_count import thread_count
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim import gradients as row_gradients
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.pipeline.backend import MergedRows, Parameter, one_factor_each, one_or_many, sum_type
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.numpy_backend import NumpyBackend
from gradpipe.pipeline.tensors import Native
from gradpipe.tables.stores.group import grouped
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.device import transfer


def _openmp() -> ctypes.CDLL | None:
    """Open PyTorch's library, through which its OpenMP team can be reached."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return None


THREADS = Threads(lambda: thread_count(torch.get_num_threads()), _openmp())
_DISTRIBUTED = dist.is_available()


def is_distributed() -> bool:
    return _DISTRIBUTED and dist.is_initialized()


def several_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_torch(tensor: Native) -> Tensor:
    """Tell the type checker that one of the pipeline's tensors is PyTorch's."""
    return tensor


def widened(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def on_host(value: Native) -> ndarray:
    """Convert a tensor or a number to NumPy, without a copy where that is possible."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return as_numpy(value if value.dtype is torch.float32 else widened(value))


def as_numpy(tensor: Tensor) -> ndarray:
    """Convert to NumPy. ``force`` doubles the cost, so it is for graphs and devices only."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        return tensor.numpy(force=True)


def fits_kernels(value: Tensor) -> bool:
    """Say whether a kernel can read the tensor's memory.

    On PyTorch 2.6's lazy device, a wrapper with no memory can claim to be on the CPU.
    """
    plain = value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()
    return plain and not torch._is_functional_tensor(value)


def merge_rows(ids: Tensor, rows: Tensor, ordered: bool = False) -> MergedRows:
    """Sum the rows that have the same id, into new tensors."""
    rows = widened(rows)
    if rows.is_cpu and rows.dtype == torch.float32 and rows.dim() == 2 and rows.shape[1]:
        merged = row_gradients.merge(on_host(ids), on_host(rows), THREADS, ordered)
        return MergedRows(OPS.from_host(merged.ids), OPS.from_host(merged.rows), merged.norms[0])
    distinct, inverse = torch.unique(ids, return_inverse=True)
    if ids.is_cpu:  # A table's stay on the host, where their number is known without a wait.
        inverse = transfer.send(rows.device, inverse.numpy())[0].long()
    sums = rows.new_zeros((len(distinct), *rows.shape[1:]))
    return MergedRows(distinct, sums.index_put_((inverse,), rows, accumulate=True))


def merged_gradient(handles: ndarray, rows: Tensor) -> RowGradients:
    """Sum one table's gradient by id. The result stays on the device of ``rows``."""
    if rows.is_cpu:
        return row_gradients.merge(handles, on_host(rows), THREADS)
    ids, sums, _ = merge_rows(torch.from_numpy(handles), rows)
    return RowGradients.joined(tuple(rows.shape[1:]), [ids.shape[0]], on_host(ids), sums)


def take_norms(gradients: RowGradients) -> None:
    """Fill in the norms that a gradient still lacks."""
    gradients.measure(THREADS)
    if vectors := gradients.unmeasured():
        gradients.norms[:] = OPS.norms(vectors)


def entry_of(parameter: Parameter, grad: Tensor) -> Entry:
    """Wrap a stock gradient. The repeated ids of a sparse one are summed."""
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
    return Entry.of_merged(parameter, merge_rows(ids, grad._values()))


def sparse_tensor(entry: Entry) -> Tensor:
    """Turn a sparse gradient, without its factor, back into PyTorch's form."""
    ids = as_torch(entry.sparse_ids)[None]
    rows = as_torch(entry.value)
    shape = entry.parameter.shape
    return torch.sparse_coo_tensor(ids, rows, shape, check_invariants=False).coalesce()


def describe(
    name: str, index: int, native: Tensor, store: Store | None = None, reduced: bool = False
) -> Parameter:
    """Describe a weight, or with ``store`` a table, to the pipeline."""
    if store is not None:
        return Parameter(name, name, index, native, (1, store.dim), "float32", store)
    dtype = dtype_name(native.dtype)
    return Parameter(name, name, index, native, tuple(native.shape), dtype, reduced=reduced)


def _as_tensors(*operands: Native) -> list[Tensor] | None:
    """Convert all operands to tensors, if any is one."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    return [_on_device(operand, tensors[0].device) for operand in operands] if tensors else None


def _on_device(x: Native, device: torch.device) -> Tensor:
    """Make a tensor on the device. A statistic gets to an accelerator as float32, with no wait."""
    if isinstance(x, Tensor) or device.type == "cpu":
        return torch.as_tensor(x, device=device)
    array = np.asarray(x)
    if not array.ndim:
        return torch.full((), array.item(), device=device)
    (sent,) = transfer.send(device, array)
    return sent.bool() if array.dtype == bool else sent


def _by_device(values: Sequence[Tensor]) -> Iterable[tuple[int, ...]]:
    """Group the values' numbers by device, since a list operation may crash on several."""
    return grouped(value.device for value in values).values()


def _each_norm(values: Sequence[Tensor]) -> list[Tensor]:
    norms: dict[int, Tensor] = {}
    for members in _by_device(values):
        norms.update(zip(members, torch._foreach_norm([values[i] for i in members]), strict=True))
    return [norms[i] for i in range(len(values))]


def _is_on_accelerator(x: Native) -> bool:
    return isinstance(x, Tensor) and not x.is_cpu


class TorchBackend(NumpyBackend):
    keeps_tables_whole = True
    threads = THREADS

    def to_host(self, value: Native) -> ndarray:
        return on_host(value)

    def from_host(self, array: Floats) -> Tensor:
        return torch.from_numpy(array) if isinstance(array, ndarray) else array

    def would_wait(self, scalars: Sequence[Native]) -> bool:
        return any(map(_is_on_accelerator, scalars))

    def stack(self, scalars: Sequence[Native]) -> Native:
        """Fetch the scalars that are on accelerators in one transfer."""
        to_fetch = [scalar for scalar in scalars if _is_on_accelerator(scalar)]
        if not to_fetch:
            return super().stack(scalars)
        device = to_fetch[0].device
        joined = torch.stack([(x.reshape(()) if x.dim() else x).to(device) for x in to_fetch])
        fetched = iter(on_host(joined).tolist())
        return super().stack([next(fetched) if _is_on_accelerator(x) else x for x in scalars])

    # Lists

    def norms(self, values: Sequence[Native]) -> Native:
        norms = np.empty(len(values))
        for_kernel = [i for i, value in enumerate(values) if fits_kernels(value)]
        vectors = [(values[i].data_ptr(), values[i].numel()) for i in for_kernel]
        norms[for_kernel] = row_gradients.norms(vectors, THREADS)
        others = sorted(set(range(len(values))).difference(for_kernel))
        if others:
            wide_values = [widened(values[i]) for i in others]
            norms[others] = self.stack(_each_norm(wide_values))
            for i, value in zip(others, wide_values, strict=True):
                if norms[i] == np.inf:  # The squares of finite numbers may have overflowed.
                    norms[i] = float(torch.linalg.vector_norm(value.abs().cpu().double()))
        return norms

    def peaks(self, values: Sequence[Native]) -> Native:
        extremes: list[Native] = []
        for value in values:
            extremes += torch.aminmax(value) if value.numel() else (0, 0)
        return np.abs(self.stack(extremes)).reshape(-1, 2).max(axis=1)

    def exceed(self, values: Sequence[Native], limit: float) -> list[Native]:
        host_flags = iter(self.peaks([value for value in values if value.is_cpu]) > limit)
        return [
            next(host_flags) if value.is_cpu else (widened(value).abs() > limit).any()
            for value in values
        ]

    @one_or_many
    def scale(
        self, values: Sequence[Native], factors: Native, *, overwrite: bool = False
    ) -> list[Native]:
        numbers = [float(factor) for factor in one_factor_each(factors, len(values))]
        results = [widened(value) for value in values]
        for members in _by_device(values):
            tensors = [results[i] for i in members]
            multipliers = [numbers[i] for i in members]
            if overwrite:
                torch._foreach_mul_(tensors, multipliers)
                continue
            for i, product in zip(members, torch._foreach_mul(tensors, multipliers), strict=True):
                results[i] = product
        return results

    @one_or_many
    def clamp(
        self, values: Sequence[Native], low: float, high: float, *, overwrite: bool = False
    ) -> list[Native]:
        if overwrite:
            return [value.clamp_(low, high) for value in values]
        return [value.clamp(low, high) for value in values]

    def add_scaled(
        self, totals: Sequence[Native], values: Sequence[Native], factors: Sequence[Native]
    ) -> list[Native]:
        results = []
        for total, value, factor in zip(totals, values, factors, strict=True):
            if total is None:
                results.append(widened(value) * float(factor))
            else:
                results.append(total.to(value.device).add_(value, alpha=float(factor)))
        return results

    def discard(
        self, predicate: Native, values: Sequence[Native], sparse: Sequence[bool]
    ) -> list[Native]:
        pairs = zip(values, sparse, strict=True)
        return [value[:0] if is_sparse else torch.zeros_like(value) for value, is_sparse in pairs]

    # Sparse gradients and parameters

    def merge(self, ids: Native, rows: Native, table: bool, ordered: bool = False) -> MergedRows:
        return merge_rows(ids, rows, ordered)

    def densify(self, ids: Native, rows: Native, count: int) -> Tensor:
        return rows.new_zeros((count, *rows.shape[1:])).index_copy_(0, ids, rows)

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor | None, Tensor]:
        if not sparse:
            return None, torch.zeros_like(parameter.native)
        device = "cpu" if parameter.store else parameter.native.device
        shape = (0, *parameter.shape[1:])
        dtype = getattr(torch, sum_type(parameter.dtype))
        ids = torch.zeros(0, dtype=torch.int64, device=device)
        if parameter.store and parameter.store.options.storage == "device":
            device = parameter.native.device  # Sums and norms there round as on the other ranks.
        return ids, torch.zeros(shape, dtype=dtype, device=device)

    def weights(self, parameter: Parameter, ids: Native, owned: bool) -> Tensor:
        if parameter.store is not None:
            return self.from_host(parameter.store.weights(on_host(ids), THREADS, owned=owned))
        weights = parameter.native.detach()
        return weights if ids is None else weights[ids]

    def adopt(self, value: Native, model: Native) -> Tensor:
        tensor = torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
        return tensor.to(
            model.device, model.dtype, copy=True, memory_format=torch.contiguous_format
        )

    # Single values: tensors, or NumPy statistics

    def cast(self, x: Native, dtype: str) -> Native:
        return x.to(getattr(torch, dtype)) if isinstance(x, Tensor) else super().cast(x, dtype)

    def widen(self, x: Native) -> Tensor:
        return x.double() if x.is_cpu else widened(x)

    def unit_norms(self, x: Native, axes: Sequence[int] | None) -> Tensor:
        x = self.widen(x)
        if x.is_cpu or not x.numel():
            return self.sum(x**2, axes).sqrt()
        # Without float64, dividing by the largest magnitude keeps the squares from overflowing.
        limits = torch.finfo(x.dtype)
        peak = x.abs().max() if axes is None else x.abs().amax(tuple(axes), keepdim=True)
        peak = peak.clamp(min=limits.tiny)
        return (self.sum((x / peak) ** 2, axes).sqrt() * peak).clamp(max=limits.max)

    def where(self, condition: Native, a: Native, b: Native) -> Native:
        tensors = _as_tensors(condition, a, b)
        return torch.where(*tensors) if tensors else super().where(condition, a, b)

    def minimum(self, a: Native, b: Native) -> Native:
        tensors = _as_tensors(a, b)
        return torch.minimum(*tensors) if tensors else np.minimum(a, b)

    def maximum(self, a: Native, b: Native) -> Native:
        tensors = _as_tensors(a, b)
        return torch.maximum(*tensors) if tensors else np.maximum(a, b)

    def sqrt(self, x: Native) -> Native:
        return x.sqrt() if isinstance(x, Tensor) else np.sqrt(x)

    def isfinite(self, x: Native) -> Native:
        return x.isfinite() if isinstance(x, Tensor) else super().isfinite(x)

    def concat(self, tensors: Sequence[Native]) -> Native:
        if isinstance(tensors[-1], Tensor):
            return torch.cat([tensor.to(tensors[-1].device) for tensor in tensors])
        return np.concatenate(tensors)

    def nonzero(self, x: Native) -> Tensor:
        return x.nonzero()[:, 0]


OPS = TorchBackend()
