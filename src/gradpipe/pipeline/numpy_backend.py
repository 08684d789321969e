"""The pipeline's operations in NumPy. PyTorch's backend keeps its statistics with these too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim.gradients import merge

from .backend import MergedRows, Parameter, WithoutDevices, one_factor_each, one_or_many, sum_type
from .tensors import Native


def _widened(value: ndarray) -> ndarray:
    return np.asarray(value, sum_type(value.dtype.name))


class NumpyBackend(WithoutDevices):
    traced = False
    fixed_shapes = False
    keeps_tables_whole = False
    threads = DEFAULT_THREADS

    def known(self, predicate: Native) -> bool:
        return bool(predicate)

    def branch(self, predicate: Native, yes: Callable[[], None], no: Callable[[], None]) -> None:
        (yes if predicate else no)()

    def to_host(self, value: Native) -> ndarray:
        return np.asarray(value)

    def from_host(self, array: ndarray) -> Native:
        return array

    def host(
        self, function: Callable[..., Native], inputs: Sequence[Native], *dtypes: str
    ) -> list[Native]:
        result = function(*map(self.to_host, inputs))
        return [self.from_host(result)] if dtypes else []

    def check(
        self, failed: Native, error: type[Exception], messages: list[str], which: Native
    ) -> None:
        if failed:
            raise error(messages[which])

    # Lists

    def norms(self, values: Sequence[Native]) -> Native:
        return np.array([np.linalg.norm(np.ravel(value).astype(np.float64)) for value in values])

    def peaks(self, values: Sequence[Native]) -> Native:
        return np.array([np.abs(value).max(initial=0) for value in values], np.float64)

    @one_or_many
    def scale(
        self, values: Sequence[Native], factors: Native, *, overwrite: bool = False
    ) -> list[Native]:
        each = one_factor_each(factors, len(values))
        return self.add_scaled([None] * len(values), values, each)

    @one_or_many
    def clamp(
        self, values: Sequence[Native], low: float, high: float, *, overwrite: bool = False
    ) -> list[Native]:
        return [np.asarray(np.clip(value, low, high)) for value in values]

    def add_scaled(
        self, totals: Sequence[Native], values: Sequence[Native], factors: Sequence[Native]
    ) -> list[Native]:
        results = []
        for total, value, factor in zip(totals, values, factors, strict=True):
            product = np.asarray(value * np.float64(factor), sum_type(value.dtype.name))
            results.append(product + (0 if total is None else total))
        return results

    def discard(
        self, predicate: Native, values: Sequence[Native], sparse: Sequence[bool]
    ) -> list[Native]:
        pairs = zip(values, sparse, strict=True)
        return [value[:0] if is_sparse else np.zeros_like(value) for value, is_sparse in pairs]

    # Sparse gradients and parameters

    def merge(self, ids: Native, rows: Native, table: bool, ordered: bool = False) -> MergedRows:
        rows = _widened(rows)
        if rows.dtype == np.float32 and rows.ndim == 2 and rows.shape[1]:
            merged = merge(ids, rows, DEFAULT_THREADS, ordered)
            return MergedRows(self.from_host(merged.ids), merged.rows, merged.norms[0])
        distinct, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        sums = np.zeros((len(distinct), *rows.shape[1:]), rows.dtype)
        np.add.at(sums, inverse, rows)
        order = np.argsort(firsts)
        return MergedRows(self.from_host(distinct[order]), self.from_host(sums[order]))

    def densify(self, ids: Native, rows: Native, count: int) -> Native:
        dense = np.zeros((count, *rows.shape[1:]), rows.dtype)
        dense[ids] = rows
        return dense

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Native, Native]:
        if sparse:
            return np.zeros(0, np.int64), np.zeros((0, *parameter.shape[1:]), parameter.dtype)
        return None, np.zeros(parameter.shape, parameter.dtype)

    def weights(self, parameter: Parameter, ids: Native, owned: bool) -> Native:
        if parameter.native is None:
            raise ValueError(
                f"A processor needs the weights of {parameter.name}. Pass them in weights=."
            )
        return parameter.native if ids is None else parameter.native[ids]

    def adopt(self, value: Native, model: Native) -> Native:
        return np.array(value, model.dtype)

    # Single values

    def cast(self, x: Native, dtype: str) -> Native:
        return np.asarray(x, dtype)[()]

    def sum(self, x: Native, axes: Sequence[int] | None = None) -> Native:
        return x.sum() if axes is None else x.sum(tuple(axes), keepdims=True)

    def mean(self, x: Native, axes: Sequence[int] | None = None) -> Native:
        return x.mean() if axes is None else x.mean(tuple(axes), keepdims=True)

    def any(self, x: Native) -> Native:
        return x.any()

    def where(self, condition: Native, a: Native, b: Native) -> Native:
        return np.asarray(np.where(condition, a, b))[()]

    def minimum(self, a: Native, b: Native) -> Native:
        return np.minimum(a, b)

    def maximum(self, a: Native, b: Native) -> Native:
        return np.maximum(a, b)

    def sqrt(self, x: Native) -> Native:
        return np.sqrt(x)

    def isfinite(self, x: Native) -> Native:
        if isinstance(x, float):
            return np.True_ if math.isfinite(x) else np.False_
        return np.isfinite(x)

    def stack(self, scalars: Sequence[Native]) -> Native:
        return np.array(list(map(float, scalars)))

    def hypot(self, scalars: Sequence[Native]) -> Native:
        return np.float64(math.hypot(*scalars))

    def concat(self, tensors: Sequence[Native]) -> Native:
        return np.concatenate(tensors)

    def length(self, x: Native) -> int:
        return len(x)

    def sort(self, x: Native) -> Native:
        return np.sort(x)

    def take(self, x: Native, positions: Native) -> Native:
        return x[positions]

    def argmax(self, x: Native) -> Native:
        return x.argmax()

    def nonzero(self, x: Native) -> Native:
        return np.flatnonzero(x)


NUMPY = NumpyBackend()
