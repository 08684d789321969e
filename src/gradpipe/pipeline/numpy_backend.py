"""The pipeline's operations in NumPy. PyTorch's backend keeps its statistics with these too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim.gradients import merge

from .backend import Parameter, Tensor, WithoutDevices, one_or_many
from .entries import wide


def _widened(value: ndarray) -> ndarray:
    return np.asarray(value, wide(value.dtype.name))


class NumpyBackend(WithoutDevices):
    traced = False
    fixed_shapes = False

    def known(self, predicate: Tensor) -> bool:
        return bool(predicate)

    def branch(self, predicate: Tensor, yes: Callable[[], None], no: Callable[[], None]) -> None:
        (yes if predicate else no)()

    def to_host(self, value: Tensor) -> ndarray:
        return np.asarray(value)

    def from_host(self, array: ndarray) -> Tensor:
        return array

    def host(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], *dtypes: str
    ) -> list[Tensor]:
        result = function(*map(self.to_host, inputs))
        return [self.from_host(result)] if dtypes else []

    def check(
        self, failed: Tensor, error: type[Exception], messages: list[str], which: Tensor
    ) -> None:
        if failed:
            raise error(messages[which])

    # Lists

    def norms(self, values: Sequence[Tensor]) -> ndarray:
        return np.array([np.linalg.norm(np.ravel(value).astype(np.float64)) for value in values])

    def peaks(self, values: Sequence[Tensor]) -> ndarray:
        return np.array([np.abs(value).max(initial=0) for value in values], np.float64)

    @one_or_many
    def scale(
        self, values: Sequence[Tensor], factors: Tensor, *, overwrite: bool = False
    ) -> list[Tensor]:
        each = factors if isinstance(factors, list | tuple) else [factors] * len(values)
        return self.add_scaled([None] * len(values), values, each)

    @one_or_many
    def clamp(
        self, values: Sequence[Tensor], low: float, high: float, *, overwrite: bool = False
    ) -> list[Tensor]:
        return [np.asarray(np.clip(value, low, high)) for value in values]

    def add_scaled(
        self, totals: Sequence[Tensor], values: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> list[Tensor]:
        return [
            np.asarray(value * np.float64(factor), wide(value.dtype.name))
            + (0 if total is None else total)
            for total, value, factor in zip(totals, values, factors, strict=True)
        ]

    def discard(
        self, predicate: Tensor, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        return [v[:0] if s else np.zeros_like(v) for v, s in zip(values, sparse, strict=True)]

    # Sparse gradients and parameters

    def merge(
        self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = _widened(rows)
        if rows.dtype == np.float32 and rows.ndim == 2 and rows.shape[1]:
            merged = merge(ids, rows, DEFAULT_THREADS, ordered)
            return merged.ids, merged.rows, merged.norms[0]
        distinct, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        sums, order = np.zeros((len(distinct), *rows.shape[1:]), rows.dtype), np.argsort(firsts)
        np.add.at(sums, inverse, rows)
        return distinct[order], sums[order], None

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor:
        dense = np.zeros((count, *rows.shape[1:]), rows.dtype)
        dense[ids] = rows
        return dense

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor, Tensor]:
        if sparse:
            return np.zeros(0, np.int64), np.zeros((0, *parameter.shape[1:]), parameter.dtype)
        return None, np.zeros(parameter.shape, parameter.dtype)

    def weights(self, parameter: Parameter, ids: Tensor, owned: bool) -> Tensor:
        if parameter.native is None:
            raise ValueError(
                f"A processor needs the weights of {parameter.name}. Pass them in weights=."
            )
        return parameter.native if ids is None else parameter.native[ids]

    def adopt(self, value: Tensor, like: Tensor) -> Tensor:
        return np.array(value, like.dtype)

    # Single values

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return np.asarray(x, dtype)[()]

    def sum(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return x.sum() if axes is None else x.sum(tuple(axes), keepdims=True)

    def mean(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return x.mean() if axes is None else x.mean(tuple(axes), keepdims=True)

    def any(self, x: Tensor) -> Tensor:
        return x.any()

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return np.asarray(np.where(condition, a, b))[()]

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return np.minimum(a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return np.maximum(a, b)

    def sqrt(self, x: Tensor) -> Tensor:
        return np.sqrt(x)

    def isfinite(self, x: Tensor) -> Tensor:
        if isinstance(x, float):
            return np.True_ if math.isfinite(x) else np.False_
        return np.isfinite(x)

    def stack(self, scalars: Sequence[Tensor]) -> ndarray:
        return np.array(list(map(float, scalars)))

    def hypot(self, scalars: Sequence[Tensor]) -> np.float64:
        return np.float64(math.hypot(*scalars))

    def concat(self, tensors: Sequence[Tensor]) -> Tensor:
        return np.concatenate(tensors)

    def length(self, x: Tensor) -> int:
        return len(x)

    def sort(self, x: ndarray) -> ndarray:
        return np.sort(x)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return x[positions]

    def argmax(self, x: ndarray) -> Tensor:
        return x.argmax()

    def nonzero(self, x: Tensor) -> Tensor:
        return np.flatnonzero(x)


NUMPY = NumpyBackend()
