"""The base class of processors, and what they are given."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .backend import Backend, Memory, Ops, Parameter, Tensor
from .gradients import Gradients

EVERYTHING = ".*"


class GradientProcessor:
    """One stage between the backward pass and the update. A subclass runs on both frameworks.

    Keep settings in a frozen dataclass, and anything that changes in ``context.state``. Do not
    branch in Python on a tensor's value: use ``context.ops.where`` or ``context.skip_if``.
    """

    def process(self, grads: Gradients, context: Context) -> Gradients:
        """Return the gradients that the next processor should see."""
        raise NotImplementedError(f"{type(self).__name__} must define process(grads, context).")

    def initial_state(self) -> Mapping[str, Any]:
        """Declare ``context.state``: names, and their first values as numbers or NumPy arrays."""
        return {}

    def _bind(self, names: Sequence[str]) -> None:
        """Check the settings against all parameter names, whenever those or the list change."""

    def _resume(self, grads: Gradients, context: Context) -> Gradients:
        """Follows `process` if the step was neither held nor skipped."""
        return grads

    def _stopped(self, context: Context) -> None:
        """Follows `process` if it was."""


class State:
    """A processor's declared state, which is saved with the optimizer."""

    def __init__(self, memory: Memory, prefix: str, declared: Mapping[str, Any]) -> None:
        self._memory, self._prefix, self._declared = memory, prefix, declared

    def _key(self, name: str) -> str:
        if name not in self._declared:
            raise KeyError(f"The state {name!r} is not declared. Return it from initial_state().")
        return self._prefix + name

    def __getitem__(self, name: str) -> Any:
        return self._memory.read(self._key(name), self._declared[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self[name]
        self._memory.write(self._key(name), value)


class Gate(NamedTuple):
    """A condition that ends a step early. ``blame`` gives the parameter's index, or -1."""

    predicate: Tensor
    reason: str
    blame: Callable[[], Tensor] | None = None
    error: type[Exception] | None = None  # With it, `reason` is a message, and {} the parameter.
    hold: bool = False  # The same on every worker, and no fault.


class Context:
    """What a processor has besides the gradients.

    Attributes:
        ops: Tensor operations that work in both frameworks.
        state: The values declared by ``initial_state``; assign to change them.
        weight: How many examples or tokens the gradients stand for.
    """

    ops: Ops
    state: State
    weight: Any

    def __init__(self, run: Any, state: State, weight: Any) -> None:
        self.ops = run.ops
        self._ops: Backend = run.ops
        self.state = state
        self.weight = weight
        self._run = run
        self._gates: list[Gate] = []

    @property
    def updates(self) -> Any:
        """How many updates have been applied before this one."""
        return self._run.memory.read("updates", np.int64(0))

    def skip_if(self, predicate: Any, reason: str) -> None:
        """Skip the whole update, on all workers, if the scalar ``predicate`` is true on any."""
        self._gates.append(Gate(predicate, str(reason)))

    def _clipped(self, parameters: Sequence[Parameter], flags: Tensor) -> None:
        """Tell `health()` which gradients were clipped: one flag for all, or one each."""
        self._run.clips.append((parameters, flags))


def check_regex(owner: str, pattern: object) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"{owner} got {pattern!r} as a pattern. Pass a regex, as a string.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{owner}({pattern!r}) is not a valid regex: {error}. Use '.*' for any characters."
        ) from None


def check_matches(
    owner: str, shown: str, pattern: str, names: Sequence[str], *, required: bool = False
) -> None:
    """Warn of a pattern that matches nothing, or with ``required`` raise."""
    if pattern == EVERYTHING:
        return
    matched = [name for name in names if re.fullmatch(pattern, name)]
    if repeated := sorted({name for name in matched if matched.count(name) > 1}):
        raise ValueError(
            f'{owner}("{shown}") matches {repeated[0]}, the path of several variables. '
            "Pass model= to the optimizer, and use the chain of layer names."
        )
    if not matched:
        near = sorted(names, key=lambda name: -difflib.SequenceMatcher(None, shown, name).ratio())
        message = f'{owner}("{shown}") matches no parameter. Nearest: {", ".join(near[:3])}.'
        if required:
            raise ValueError(message)
        warnings.warn(f"{message} A regex must match the whole name.", stacklevel=2)


class RegexProcessor(GradientProcessor):
    """A processor that works on the gradients that its ``regex`` matches."""

    regex: str

    def __post_init__(self) -> None:
        check_regex(type(self).__name__, self.regex)

    def _bind(self, names: Sequence[str]) -> None:
        check_matches(type(self).__name__, self.regex, self.regex, names)

    def _chosen(self, grads: Gradients) -> Gradients:
        return grads if self.regex == EVERYTHING else grads.select(self.regex)
