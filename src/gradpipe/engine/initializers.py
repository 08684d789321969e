"""Keras's and TensorFlow's initializers as a table's. They are known by their names and configs."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import hashes
from gradpipe.ids.reading import parse
from gradpipe.init import Normal, TruncatedNormal, Uniform
from gradpipe.kernels.index import owners

_FRAMEWORKS = "keras", "tf_keras", "tensorflow"
_DRAWS = 4096
_TRUNCATED_STD = 0.8796256610342398  # Of a standard normal that is cut at two deviations.
_SCALES = {"glorot": 1.0, "lecun": 1.0, "he": 2.0}
_BY_NAME = {
    **dict.fromkeys(("zeros", "zero"), 0.0),
    **dict.fromkeys(("ones", "one"), 1.0),
    **dict.fromkeys(("uniform", "randomuniform"), Uniform(-0.05, 0.05)),
    **dict.fromkeys(("normal", "randomnormal"), Normal(0.05)),
    "truncatednormal": TruncatedNormal(0.05),
}


def _is_a_frameworks(initializer: object) -> bool:
    kinds = (initializer if isinstance(initializer, type) else type(initializer)).__mro__
    roots = (kind.__module__.partition(".")[0] for kind in kinds)
    return any(root in _FRAMEWORKS for root in roots) and hasattr(initializer, "get_config")


def seed_of(initializer: object) -> int | None:
    """The one that a framework's initializer was given."""
    made = _is_a_frameworks(initializer) and not isinstance(initializer, type)
    seed = initializer.get_config().get("seed") if made else None  # type: ignore[attr-defined]
    return seed if isinstance(seed, int) else None


def _variance_scaling(scale: float, distribution: str, dim: int) -> Normal | Uniform:
    std = math.sqrt(scale / dim)
    if distribution == "uniform":
        return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)
    whole = distribution == "untruncated_normal"
    return Normal(std) if whole else TruncatedNormal(std / _TRUNCATED_STD)


def _named(name: str, dim: int) -> Any:
    """Find what one of Keras's names means. The usual ones do not need Keras."""
    key = name.replace("_", "").lower()
    if key in _BY_NAME:
        return _BY_NAME[key]
    for family, scale in _SCALES.items():
        if key in (f"{family}uniform", f"{family}normal"):
            return _variance_scaling(scale, key.removeprefix(family), dim)
    if "keras" in sys.modules:
        with contextlib.suppress(ValueError):
            return adopted(sys.modules["keras"].initializers.get(name), dim)
    raise TypeError(
        f"initializer is {name!r}, which is not a known name. Pass one such as 'zeros' or "
        "'glorot_uniform', a number, gp.init.Normal or a function. For a rarer name of Keras's, "
        "import keras first."
    )


def adopted(initializer: Any, dim: int) -> Any:
    """Any other is returned as it is. Both fans of a variance-scaling one are ``dim``."""
    if isinstance(initializer, str):
        return _named(initializer, dim)
    if not _is_a_frameworks(initializer):
        return initializer
    initializer = initializer() if isinstance(initializer, type) else initializer
    stock = type(initializer).__module__.partition(".")[0] in _FRAMEWORKS
    names = {kind.__name__ for kind in type(initializer).__mro__} if stock else set()
    if names & {"Zeros", "Ones"}:
        return float("Ones" in names)
    if "Constant" in names and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    if names & {"RandomNormal", "TruncatedNormal"}:
        kind = Normal if "RandomNormal" in names else TruncatedNormal
        return kind(float(initializer.stddev), float(initializer.mean))
    if "RandomUniform" in names:
        high = 1.0 if initializer.maxval is None else initializer.maxval
        return Uniform(float(initializer.minval), float(high))
    if "VarianceScaling" in names:
        return _variance_scaling(initializer.scale, initializer.distribution, dim)
    return _drawn(initializer, dim, "Constant" in names)


def _drawn(initializer: Any, dim: int, constant: bool) -> Callable[[ndarray], ndarray]:
    """It draws once. An id picks among each column's draws, so its lookups and update agree."""
    if constant:
        draws = np.broadcast_to(np.float32(initializer.value).reshape(-1), (1, dim))
    else:
        with sys.modules["tensorflow"].__internal__.eager_context.eager_mode():
            draws = np.asarray(initializer((_DRAWS, dim)), np.float32)

    def first_rows(ids: ndarray) -> ndarray:
        mixed = hashes(parse(ids)[0])[:, None] * (2**20 + 1) + np.arange(dim)
        owners(mixed.ravel(), len(draws), picks := np.empty(mixed.size, np.int64))
        return draws[picks.reshape(mixed.shape), np.arange(dim)]

    return first_rows
