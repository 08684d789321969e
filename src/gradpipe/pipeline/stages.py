"""A list of processors, checked and turned into the stages that a step goes through."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .context import Context, StepState
from .gradients import Gradients
from .processor import GradientProcessor
from .reduction import Reduction
from .tensors import Scalar

OVERFLOWED = "overflowed"  # The key of the index of the parameter that overflowed in this window.
NO_OVERFLOW = -2.0  # Its value if none has. With -1, the loss scale did, and no parameter is known.


class Stage(NamedTuple):
    """A processor at its place in a step.

    Attributes:
        prefix: What the keys of its state begin with. That is its class and its number among
            those of the class, never its position, so that the list may change between runs.
        declared: Its state's names and first values.
        builtin: Whether it is one of gradpipe's, which set the same gates on every worker.
    """

    processor: GradientProcessor
    prefix: str
    declared: Mapping[str, np.ndarray]
    builtin: bool

    def prefix_for(self, replica: int) -> str:
        """Give each of this process's replicas a state of its own."""
        return f"{self.prefix.removesuffix('/')}@{replica}/" if replica else self.prefix


class ImplicitGate(GradientProcessor):
    """A stage that every pipeline has, and that most steps can pass over."""

    def is_idle(self, step: StepState, weight: Scalar) -> bool:
        raise NotImplementedError


class OverflowGate(ImplicitGate):
    """Discards a window in which the loss scale overflowed, at its normal end."""

    def is_idle(self, step: StepState, weight: Scalar) -> bool:
        return OVERFLOWED not in step.memory

    def process(self, grads: Gradients, context: Context) -> Gradients:
        blamed = context.step.memory.read(OVERFLOWED, np.float64(NO_OVERFLOW))
        context.skip_if(blamed > NO_OVERFLOW, "overflow", blame=lambda: blamed)
        return grads

    def on_skip(self, context: Context) -> None:
        context.step.memory.write(OVERFLOWED, NO_OVERFLOW)


class _WeightGate(ImplicitGate):
    """Applies nothing if the total weight is 0."""

    def is_idle(self, step: StepState, weight: Scalar) -> bool:
        return step.ops.known(weight > 0) is True

    def process(self, grads: Gradients, context: Context) -> Gradients:
        context.hold_if(context.weight <= 0, "zero weight")
        return grads


class ShardExchange(GradientProcessor):
    """What tables that are not replicated need beside DDP, when no reduction is listed."""

    role = "reduce"

    def process(self, grads: Gradients, context: Context) -> Gradients:
        step = context.step
        method = Reduction(step.ops, step.workers, step.tables, only_tables=True)
        grads, context.weight = method.across_workers(grads, context.weight, step.parameters)
        return grads


def check_processors(processors: Iterable[GradientProcessor]) -> list[GradientProcessor]:
    if isinstance(processors, GradientProcessor) or not hasattr(processors, "__iter__"):
        raise TypeError(f"processors is {processors!r}. Pass a list, such as [gp.ValueClip()].")
    listed = list(processors)
    for item in listed:
        if not isinstance(item, GradientProcessor):
            hint = f"Call it: {item.__name__}(...)" if isinstance(item, type) else "Subclass that"
            raise TypeError(f"{item!r} is not a GradientProcessor. {hint}, or use MapGradient.")
    if sum(item.role == "reduce" for item in listed) > 1:
        raise ValueError("AllReduce is listed twice, which would reduce twice. List it once.")
    return listed


def _after_last(processors: Sequence[GradientProcessor], *roles: str) -> int:
    """Return the position after the last processor with one of these roles, or else 0."""
    positions = [n for n, processor in enumerate(processors, 1) if processor.role in roles]
    return max(positions, default=0)


def stages_of(
    processors: Sequence[GradientProcessor], implicit: GradientProcessor | None = None
) -> list[Stage]:
    """Add the stages that nobody lists, and give each stage the keys of its state.

    ``implicit`` is the reduction that the front end needs if none is listed.
    """
    listed = list(processors)
    if implicit is not None and not _after_last(listed, "reduce"):
        leading_windows = itertools.takewhile(lambda item: item.role == "window", listed)
        listed.insert(len(list(leading_windows)), implicit)
    listed.insert(_after_last(listed, "window", "reduce"), _WeightGate())
    listed.insert(_after_last(listed, "window"), OverflowGate())
    seen: Counter[str] = Counter()
    result = []
    for processor in listed:
        kind = type(processor)
        seen[kind.__name__] += 1
        first_values = processor.initial_state()
        declared = {name: np.asarray(value)[()] for name, value in first_values.items()}
        if processor.role == "window" and "count" not in declared:
            raise TypeError(
                f"{kind.__name__} has the role 'window', so flush() must know what it holds. "
                "Declare the state 'count', the number of calls that it has held back."
            )
        prefix = f"{kind.__name__}#{seen[kind.__name__]}/"
        result.append(Stage(processor, prefix, declared, kind.__module__.startswith("gradpipe.")))
    return result


def window_counts(stages: Sequence[Stage]) -> list[str]:
    """Return the keys under which windows count the calls that they hold."""
    return [stage.prefix + "count" for stage in stages if stage.processor.role == "window"]
