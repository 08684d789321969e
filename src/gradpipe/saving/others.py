"""What ``others=`` takes in any front end, and how its state is read and set."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Stateful(NamedTuple):
    """The two functions by which something's state is saved and restored."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def stateful(name: str, other: Any) -> Stateful:
    if hasattr(other, "state_dict") and hasattr(other, "load_state_dict"):
        return Stateful(other.state_dict, other.load_state_dict)
    if isinstance(other, dict):
        return Stateful(other.copy, functools.partial(_replace_items, other))
    if other is random or isinstance(other, random.Random):
        return Stateful(other.getstate, other.setstate)
    if other is np.random or isinstance(other, np.random.RandomState):
        return Stateful(functools.partial(other.get_state, legacy=False), other.set_state)
    if isinstance(other, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(other, "bit_generator", other)
        return Stateful(lambda: bits.state, functools.partial(setattr, bits, "state"))
    raise TypeError(
        f"others[{name!r}] is a {type(other).__name__}, which restore() could not change in place. "
        "Pass a dict that holds it, a random generator, or an object with state_dict and "
        "load_state_dict."
    )


def _replace_items(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    items = dict(saved)
    target.clear()
    target.update(items)
