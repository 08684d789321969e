"""What the other modules here have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from gradpipe.common.signals import Background, held

T = TypeVar("T")
Tensor: TypeAlias = Any  # Wherever Keras takes one, it takes a number or a variable too.
Variable: TypeAlias = Any  # Keras's, or on TensorFlow that one's own.


def outside(function: Callable[[], T]) -> T:
    """Run outside any trace, scope or strategy. Those belong to a thread, so a new one has none."""
    with held:
        return Background(function).result()


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def is_embedding(variable: Variable) -> bool:
    return path_of(variable).rsplit("/", 1)[-1] == "embeddings"
