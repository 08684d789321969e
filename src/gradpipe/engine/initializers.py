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

from .shards import owners_of

_FRAMEWORKS = "keras", "tf_keras", "tensorflow"
_DRAWS = 4096
_TRUNCATED_STD = 0.8796256610342398  # Of a standard normal that is cut at two deviations.
_SCALES = {"glorot": 1.0, "lecun": 1.0, "he": 2.0}
_BY_NAME = {
    "zeros": 0.0,
    "zero": 0.0,
    "ones": 1.0,
    "one": 1.0,
    "uniform": Uniform(-0.05, 0.05),
    "randomuniform": Uniform(-0.05, 0.05),
    "normal": Normal(0.05),
    "randomnormal": Normal(0.05),
    "truncatednormal": TruncatedNormal(0.05),
}


def _is_defined_by_a_framework(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _FRAMEWORKS


def _is_framework_initializer(initializer: object) -> bool:
    """Say whether this is a framework's initializer, its class, or a user's subclass of one."""
    cls = initializer if isinstance(initializer, type) else type(initializer)
    if not hasattr(initializer, "get_config"):
        return False
    return any(_is_defined_by_a_framework(base) for base in cls.__mro__)


def seed_of(initializer: Any) -> int | None:
    """Return the seed that a framework's initializer was given, if any."""
    if isinstance(initializer, type) or not _is_framework_initializer(initializer):
        return None
    seed = initializer.get_config().get("seed")
    return seed if isinstance(seed, int) else None


def _variance_scaling(scale: float, distribution: str, dim: int) -> Normal | Uniform:
    """Return the distribution of a variance-scaling initializer whose fans are both ``dim``."""
    std = math.sqrt(scale / dim)
    if distribution == "uniform":
        return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)
    if distribution == "untruncated_normal":
        return Normal(std)
    return TruncatedNormal(std / _TRUNCATED_STD)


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
            return converted(sys.modules["keras"].initializers.get(name), dim)
    raise TypeError(
        f"initializer is {name!r}, which is not a known name. Pass one such as 'zeros' or "
        "'glorot_uniform', a number, gp.init.Normal or a function. For a rarer name of Keras's, "
        "import keras first."
    )


def converted(initializer: Any, dim: int) -> Any:
    """Turn a framework's initializer, or its name, into a table's. Others stay as they are."""
    if isinstance(initializer, str):
        return _named(initializer, dim)
    if not _is_framework_initializer(initializer):
        return initializer
    if isinstance(initializer, type):
        initializer = initializer()
    class_names = set()
    if _is_defined_by_a_framework(type(initializer)):  # A user's subclass may draw anything.
        class_names = {base.__name__ for base in type(initializer).__mro__}
    if "Zeros" in class_names:
        return 0.0
    if "Ones" in class_names:
        return 1.0
    if "Constant" in class_names:
        if np.ndim(initializer.value) == 0:
            return float(initializer.value)
        return _picking_from(np.broadcast_to(np.float32(initializer.value).reshape(-1), (1, dim)))
    if "RandomNormal" in class_names:
        return Normal(float(initializer.stddev), float(initializer.mean))
    if "TruncatedNormal" in class_names:
        return TruncatedNormal(float(initializer.stddev), float(initializer.mean))
    if "RandomUniform" in class_names:
        high = 1.0 if initializer.maxval is None else initializer.maxval
        return Uniform(float(initializer.minval), float(high))
    if "VarianceScaling" in class_names:
        return _variance_scaling(initializer.scale, initializer.distribution, dim)
    with sys.modules["tensorflow"].__internal__.eager_context.eager_mode():
        return _picking_from(np.asarray(initializer((_DRAWS, dim)), np.float32))


def _picking_from(draws: ndarray) -> Callable[[ndarray], ndarray]:
    """Make an initializer by which each id picks among each column's draws.

    The pick depends only on the id, so that its lookups and its update agree.
    """
    count, dim = draws.shape
    columns = np.arange(dim)

    def first_rows(ids: ndarray) -> ndarray:
        keys, _, _ = parse(ids)
        by_id_and_column = hashes(keys)[:, None] * (2**20 + 1) + columns
        picks = owners_of(by_id_and_column.ravel(), count)
        return draws[picks.reshape(by_id_and_column.shape), columns]

    return first_rows
