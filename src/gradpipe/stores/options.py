"""A table's settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _checks
from .._config import to_config
from ..init import Normal, Uniform
from ..kernels import rows as kernels
from ..rules import _Rule

Initializer = float | Normal | Uniform | Callable[[ndarray], Any]
DEFAULT_INITIALIZER = Normal(0.05)
DEFAULT_SKETCH_SIZE = 2**20
ZEROS = np.zeros(3, np.float32)


@dataclass(frozen=True)
class Options:
    """The arguments of `gradpipe.Table`, but for the seed, which is part of its contents."""

    dim: int
    initializer: Initializer = DEFAULT_INITIALIZER
    rule: _Rule | None = None
    min_count: int = 1
    max_rows: int | None = None
    eviction: str = "lru"
    ttl: int | None = None
    sketch_size: int = DEFAULT_SKETCH_SIZE

    def __post_init__(self) -> None:
        _checks.integer("dim", self.dim, 1, 2**20)
        _checks.integer("min_count", self.min_count, 1, 255)
        _checks.integer("sketch_size", self.sketch_size, 4, 2**30)
        _checks.choice("eviction", self.eviction, ("lru", "lfu"))
        for name in ("max_rows", "ttl"):
            if getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name), 1, 2**62)
        for name in ("dim", "min_count", "sketch_size", "max_rows", "ttl"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, int(getattr(self, name)))
        if not (callable(self.initializer) or isinstance(self.initializer, Normal | Uniform)):
            _checks.number(
                "initializer (or gp.init.Normal, Uniform or a function)", self.initializer
            )
        if self.rule is not None and not isinstance(self.rule, _Rule):
            raise TypeError(
                f"rule is {self.rule!r}, which is not a row rule. Pass one from gradpipe.rules, "
                "such as gp.rules.RowwiseAdagrad(0.05)."
            )

    @functools.cached_property
    def first(self) -> ndarray:
        """The initializer as the kernels take it. A function is applied afterwards."""
        init = self.initializer
        if isinstance(init, Normal):
            return np.array([kernels.NORMAL, init.mean, init.std], np.float32)
        if isinstance(init, Uniform):
            middle, radius = (init.low + init.high) / 2, (init.high - init.low) / 2
            return np.array([kernels.UNIFORM, middle, radius], np.float32)
        return ZEROS if callable(init) else np.array([kernels.CONSTANT, init, 0], np.float32)

    def to_config(self, prefix: str = "") -> dict[str, Any]:
        return {f.name: to_config(getattr(self, f.name), prefix + f.name) for f in fields(self)}
