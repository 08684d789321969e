"""The layer's stock operations, for a library whose functions are named as NumPy's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradpipe.layers.ops import Bags, Tensor


class ArrayOps:
    """See `gradpipe.layers.ops.TensorOps`. All bags have one size. It looks into no ids."""

    for_onnx = False

    def __init__(self, library: Any, cast: Callable[[Tensor, Any], Tensor]) -> None:
        self._library = library
        self._cast = cast
        self.concat = library.concatenate
        self.stack = library.stack
        self.reshape = library.reshape
        self.where = library.where
        self.equal = library.equal
        self.sqrt = library.sqrt
        self.zeros_like = library.zeros_like
        self.ones_like = library.ones_like

    def zeros(self, size: int, template: Tensor) -> Tensor:
        return self.cast(self._library.zeros((size,)), template)

    def cast(self, tensor: Tensor, template: Tensor) -> Tensor:
        return self._cast(tensor, template.dtype)

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        bounds = [0, *itertools.accumulate(widths)]
        return [tensor[..., start:stop] for start, stop in itertools.pairwise(bounds)]

    def take(self, tensor: Tensor, positions: Tensor) -> Tensor:
        return self._library.take(tensor, positions, axis=0)

    def limit_norm(self, rows: Tensor, max_norm: float) -> Tensor:
        squares = self._library.sum(rows * rows, axis=-1, keepdims=True)
        return rows * (max_norm / self.sqrt(self._library.maximum(squares, max_norm**2)))

    def sum_bags(self, rows: Tensor, bags: Bags) -> Tensor:
        assert bags.shape is not None
        if bags.weights is not None:
            rows = rows * bags.weights[:, None]
        return self._library.sum(self.reshape(rows, (*bags.shape, rows.shape[1])), axis=1)

    def unflatten(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        return self.reshape(rows, (*shape, rows.shape[-1]))
