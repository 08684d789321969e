"""What kernels need to know of the widths of a batch's fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from .lookup import gatherer
from .merge import summer
from .rules import RowRule, stepper

# Loops that are compiled for one width are a quarter faster. Compiling takes seconds, once, so an
# unusual width gets its own only when a batch of this many floats comes.
USUAL = (8, 16, 32, 64, 128)
_WIDEST = 256
LARGE_BATCH = 2**15


def compiled_width(dim: int, large: bool = False) -> int:
    """Return the width to compile a loop for, or 0 for the loop that takes any width."""
    return dim if dim in USUAL or (large and dim <= _WIDEST) else 0


def _summer(width: int, half: bool) -> int:
    return summer(width)  # Gradients are float32 either way.


class Widths:
    """Each field's first column, and the compiled functions for a batch of so many ``floats``.

    ``halves`` says of each field, or of none, whether its rows are bfloat16.
    """

    def __init__(self, dims: tuple[int, ...], halves: tuple[bool, ...] = ()) -> None:
        self.dims = dims
        self._halves = halves or (False,) * len(dims)
        self.dim_array = np.array(dims)
        self.columns = np.cumsum([0, *dims])
        self.total = sum(dims)
        self.widest = max(dims)
        self.fields = np.arange(len(dims))
        self._functions: dict[tuple[object, ...], ndarray] = {}

    def starts(self, counts: Sequence[int] | ndarray) -> ndarray:
        """Say where each field begins, with so many ids: among all ids, and among all floats."""
        starts = np.zeros((2, len(self.dims) + 1), np.int64)
        starts[0, 1:] = counts
        np.multiply(starts[0, 1:], self.dim_array, out=starts[1, 1:])
        return starts.cumsum(axis=1, out=starts)

    def _each(self, compiler: Callable[..., int], floats: int, *arguments: object) -> ndarray:
        """Return, for each field, the address of what ``compiler`` makes for its width."""
        large = floats >= LARGE_BATCH
        key = (compiler, large, *arguments)
        if key not in self._functions:
            addresses = [
                compiler(*arguments, compiled_width(dim, large), half)
                for dim, half in zip(self.dims, self._halves, strict=True)
            ]
            self._functions[key] = np.array(addresses)
        return self._functions[key]

    def gatherers(self, floats: int) -> ndarray:
        return self._each(gatherer, floats)

    def summers(self, floats: int) -> ndarray:
        return self._each(_summer, floats)

    def steppers(self, rule: RowRule, states: int, floats: int) -> ndarray:
        return self._each(stepper, floats, rule, states)


widths_of = functools.lru_cache(1024)(Widths)
