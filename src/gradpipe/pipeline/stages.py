"""A list of processors, checked and turned into the stages that a step goes through."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .accumulate import Accumulate
from .allreduce import AllReduce
from .checks import FiniteCheck
from .clipping import Clip
from .gradients import Gradients
from .processor import Context, Gate, GradientProcessor

SPOILED = "overflowed"


class Stage(NamedTuple):
    processor: GradientProcessor
    prefix: str  # Of its state: its class and its number among those, never its position.
    declared: Mapping[str, Any]
    builtin: bool


class ImplicitGate(GradientProcessor):
    """A stage that every pipeline has, and that most steps can pass over."""

    def idle(self, run: Any, lanes: Sequence[Any]) -> bool:
        raise NotImplementedError


class OverflowGate(ImplicitGate):
    """Discards a window in which the loss scale overflowed, at its normal end."""

    def idle(self, run: Any, lanes: Sequence[Any]) -> bool:
        return SPOILED not in run.memory

    def process(self, grads: Gradients, context: Context) -> Gradients:
        blamed = context._run.memory.read(SPOILED, np.float64(-2))
        context._gates.append(Gate(blamed > -2, "overflow", lambda: blamed))
        return grads

    def _stopped(self, context: Context) -> None:
        context._run.memory.write(SPOILED, -2.0)


class _WeightGate(ImplicitGate):
    """Applies nothing if the total weight is 0."""

    def idle(self, run: Any, lanes: Sequence[Any]) -> bool:
        return run.ops.known(lanes[0].weight > 0) is True

    def process(self, grads: Gradients, context: Context) -> Gradients:
        context._gates.append(Gate(context.weight <= 0, "zero weight", hold=True))
        return grads


def check_processors(processors: Any) -> list[GradientProcessor]:
    if isinstance(processors, GradientProcessor) or not hasattr(processors, "__iter__"):
        raise TypeError(f"processors is {processors!r}. Pass a list, such as [gp.ValueClip()].")
    listed = list(processors)
    for item in listed:
        if not isinstance(item, GradientProcessor):
            hint = f"Call it: {item.__name__}(...)" if isinstance(item, type) else "Subclass that"
            raise TypeError(f"{item!r} is not a GradientProcessor. {hint}, or use MapGradient.")
    if sum(isinstance(item, AllReduce) for item in listed) > 1:
        raise ValueError("AllReduce is listed twice, which would reduce twice. List it once.")
    return listed


def warn_of_order(processors: Sequence[GradientProcessor]) -> None:
    check = next((i for i, p in enumerate(processors) if isinstance(p, FiniteCheck)), 0)
    for clip in (p for p in processors[:check] if isinstance(p, Clip)):
        clip_name, check_name = type(clip).__name__, type(processors[check]).__name__
        warnings.warn(
            f"{clip_name} is listed before {check_name}, and a clip can hide an infinity. "
            f"List {check_name} first.",
            stacklevel=4,
        )


def _after_last(processors: Sequence[GradientProcessor], kinds: Any) -> int:
    return max((i + 1 for i, p in enumerate(processors) if isinstance(p, kinds)), default=0)


def stages(processors: Sequence[GradientProcessor], implicit: AllReduce | None) -> list[Stage]:
    """``implicit`` is the reduction that the front end needs if none is listed."""
    listed = list(processors)
    if implicit is not None and not _after_last(listed, AllReduce):
        leading = next(
            (i for i, p in enumerate(listed) if not isinstance(p, Accumulate)), len(listed)
        )
        listed.insert(leading, implicit)
    listed.insert(_after_last(listed, Accumulate | AllReduce), _WeightGate())
    listed.insert(_after_last(listed, Accumulate), OverflowGate())
    seen: Counter[str] = Counter()
    result = []
    for processor in listed:
        kind = type(processor)
        seen[kind.__name__] += 1
        declared = {name: np.asarray(v)[()] for name, v in processor.initial_state().items()}
        prefix = f"{kind.__name__}#{seen[kind.__name__]}/"
        result.append(Stage(processor, prefix, declared, kind.__module__.startswith("gradpipe.")))
    return result
