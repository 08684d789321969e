"""What kernels need to know of the widths of a batch's fields."""

from __future__ import annotations

import functools

import numpy as np
from numpy import ndarray

from .jit import fixed_width
from .lookup import gatherer
from .merge import summer
from .rules import Rule, stepper


class Widths:
    """Each field's first column, and the functions compiled for it, which are made when needed."""

    def __init__(self, dims: tuple[int, ...]) -> None:
        self.dims = dims
        self.columns = np.cumsum([0, *dims])
        self.total, self.widest = sum(dims), max(dims)
        self.fields = np.arange(len(dims))
        self._steppers: dict[Rule, ndarray] = {}

    @functools.cached_property
    def gatherers(self) -> ndarray:
        return np.array([gatherer(fixed_width(dim)) for dim in self.dims])

    @functools.cached_property
    def summers(self) -> ndarray:
        return np.array([summer(fixed_width(dim)) for dim in self.dims])

    def steppers(self, rule: Rule, states: int) -> ndarray:
        if rule not in self._steppers:
            found = [stepper(rule, states, fixed_width(dim)) for dim in self.dims]
            self._steppers[rule] = np.array(found)
        return self._steppers[rule]


widths_of = functools.lru_cache(1024)(Widths)
