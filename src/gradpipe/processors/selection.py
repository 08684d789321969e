"""Processors that pick gradients by name, to change, scale or drop them."""

from __future__ import annotations

import functools
import inspect
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor

from .patterns import EVERYTHING, RegexProcessor, check_matches, check_regex

_log = logging.getLogger("gradpipe")
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def takes_two(func: Callable[..., Any]) -> bool:
    """Tell whether a function requires a second positional argument."""
    try:
        parameters = inspect.signature(func).parameters.values()
    except (TypeError, ValueError):  # Many native operations have no signature.
        return False
    required = [
        parameter
        for parameter in parameters
        if parameter.kind in _POSITIONAL and parameter.default is parameter.empty
    ]
    return len(required) >= 2


@register
@dataclass(frozen=True)
class MapGradient(RegexProcessor):
    """Replace each matching gradient by ``func(grad)`` or ``func(grad, var)``.

    Args:
        func: It gets native tensors, which for a sparse gradient hold only the touched rows. It
            returns a tensor of the same shape, or None to drop the gradient.
        regex: The parameters to map, by whole name.

    Example:
        >>> decay = gp.MapGradient(lambda grad, var: grad + 0.1 * var, regex="w")
        >>> gp.process([decay], {"w": [1.0], "b": [1.0]}, weights={"w": [5.0], "b": [5.0]})
        {'w': array([1.5]), 'b': array([1.])}
    """

    func: Callable[..., Any]
    regex: str = EVERYTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.func):
            raise TypeError(f"MapGradient's func is {self.func!r}. Pass a function of a gradient.")

    def process(self, grads: Gradients, context: Context) -> Gradients:
        chosen = self._chosen(grads)
        if takes_two(self.func):
            results = map(self.func, chosen.values, chosen.weights)
        else:
            results = map(self.func, chosen.values)
        return grads.update(chosen.with_values(results), replacing=chosen)


def is_one_multiplier(given: object) -> bool:
    """Tell one ``(regex, factor)`` from a list of them."""
    return isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], str)


def _is_pair(given: object) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2


def first_factor(multipliers: Sequence[tuple[str, float]], name: str) -> float:
    """Return the factor of the first pattern that matches the whole name, or 1 if none does."""
    for pattern, factor in multipliers:
        if re.fullmatch(pattern, name):
            return factor
    return 1.0


_remembered_factor = functools.lru_cache(2**16)(first_factor)


@register
@dataclass(frozen=True)
class ScaleGradient(GradientProcessor):
    """Multiply each gradient by the factor of the first pattern that matches its whole name.

    Adam and Adagrad divide a constant factor out again, so with those, change the learning rate.

    Args:
        multipliers: One ``(regex, factor)``, or a list of them. A factor of 0 drops the gradient.
        verbose: Whether to log the matches, at INFO level to the ``gradpipe`` logger.

    Example:
        >>> scale = gp.ScaleGradient([("encoder.*", 0.1)])
        >>> gp.process([scale], {"encoder.weight": [2.0], "head.weight": [2.0]})
        {'encoder.weight': array([0.2]), 'head.weight': array([2.])}
    """

    multipliers: tuple[str, float] | Sequence[tuple[str, float]]
    verbose: bool = True

    def __post_init__(self) -> None:
        pairs: Any = [self.multipliers] if is_one_multiplier(self.multipliers) else self.multipliers
        if not isinstance(pairs, list | tuple) or not all(_is_pair(pair) for pair in pairs):
            raise TypeError(
                f"ScaleGradient got {self.multipliers!r}. Pass (regex, factor), or a list of them."
            )
        checked = []
        for pattern, factor in pairs:
            check_regex("ScaleGradient", pattern)
            checks.number(f"ScaleGradient's factor for {pattern!r}", factor)
            checked.append((pattern, float(factor)))
        object.__setattr__(self, "multipliers", tuple(checked))

    @property
    def _pairs(self) -> Sequence[tuple[str, float]]:
        """The multipliers, which `__post_init__` has turned into a tuple of pairs."""
        return cast(Sequence[tuple[str, float]], self.multipliers)

    def _factor(self, name: str) -> float:
        return _remembered_factor(self.multipliers, name)

    def freezes(self, name: str) -> bool:
        return self._factor(name) == 0

    def check_names(self, names: Sequence[str]) -> None:
        for pattern, _ in self._pairs:
            check_matches("ScaleGradient", pattern, pattern, names)
        if not self.verbose:
            return
        for name in names:
            factor = self._factor(name)
            if factor != 1:
                _log.info("The gradient of %s is multiplied by %g", name, factor)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        if any(factor == 0 for _, factor in self._pairs):
            names = [*grads.names, *grads.missing]
            grads = grads.select([name for name in names if self._factor(name) != 0])
        return grads.scaled([self._factor(name) for name in grads.names])


@dataclass(frozen=True)
class _Scoped(GradientProcessor):
    """A processor that picks the parameters under some scopes, such as all of one layer's."""

    scopes: str | Sequence[str]

    def __post_init__(self) -> None:
        scopes = tuple(self.scopes) if isinstance(self.scopes, list | tuple) else (self.scopes,)
        for scope in scopes:
            check_regex(type(self).__name__, scope)
        object.__setattr__(self, "scopes", scopes)

    @staticmethod
    def _regex(scopes: Sequence[str]) -> str:
        """Build a regex for the names that are one of the scopes, or go on from it by . or /."""
        return "|".join(f"(?:{scope.removesuffix('/')})(?:[./].*)?" for scope in scopes)

    def check_names(self, names: Sequence[str]) -> None:
        for scope in self.scopes:
            check_matches(type(self).__name__, scope, self._regex([scope]), names)


@register
@dataclass(frozen=True)
class TrainOnly(_Scoped):
    """Keep only the gradients under some scopes, and freeze the rest as `Freeze` does.

    Args:
        scopes: One scope, or a list. A scope is a regex for a leading run of whole name parts, so
            ``layer1`` is not ``layer10``. One that matches nothing raises.

    Example:
        >>> gp.process([gp.TrainOnly("layer1")], {"layer1.bias": [1.0], "layer10.bias": [1.0]})
        {'layer1.bias': array([1.])}
    """

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return grads.select(self._regex(self.scopes))

    def freezes(self, name: str) -> bool:
        return not re.fullmatch(self._regex(self.scopes), name)


@register
@dataclass(frozen=True)
class Freeze(_Scoped):
    """Drop the gradients under some scopes, so that those parameters do not change at all.

    A dropped gradient is not a zero: there is no momentum, no decay, and no share of a global norm.

    Args:
        scopes: One scope, or a list, as for `TrainOnly`.

    Example:
        >>> gp.process([gp.Freeze("encoder")], {"encoder.0.weight": [1.0], "head.weight": [1.0]})
        {'head.weight': array([1.])}
    """

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return grads.drop(self._regex(self.scopes))

    def freezes(self, name: str) -> bool:
        return bool(re.fullmatch(self._regex(self.scopes), name))
