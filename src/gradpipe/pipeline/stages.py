"""A list of processors, checked and turned into the stages that a step goes through."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .backend import Tensor
from .context import Context, Shared, shared_of
from .gradients import Gradients
from .processor import GradientProcessor
from .reduction import Reduction

OVERFLOWED = "overflowed"  # In memory: the parameter that overflowed in this window, or...
NO_OVERFLOW = -2.0


class Stage(NamedTuple):
    processor: GradientProcessor
    prefix: str  # Of its state: its class and its number among those, never its position.
    declared: Mapping[str, Tensor]
    builtin: bool  # So it sets the same gates on every worker.


class ImplicitGate(GradientProcessor):
    """A stage that every pipeline has, and that most steps can pass over."""

    def idle(self, shared: Shared, weight: Tensor) -> bool:
        raise NotImplementedError


class OverflowGate(ImplicitGate):
    """Discards a window in which the loss scale overflowed, at its normal end."""

    def idle(self, shared: Shared, weight: Tensor) -> bool:
        return OVERFLOWED not in shared.memory

    def process(self, grads: Gradients, context: Context) -> Gradients:
        blamed = shared_of(context).memory.read(OVERFLOWED, np.float64(NO_OVERFLOW))
        context.skip_if(blamed > NO_OVERFLOW, "overflow", blame=lambda: blamed)
        return grads

    def on_skip(self, context: Context) -> None:
        shared_of(context).memory.write(OVERFLOWED, NO_OVERFLOW)


class _WeightGate(ImplicitGate):
    """Applies nothing if the total weight is 0."""

    def idle(self, shared: Shared, weight: Tensor) -> bool:
        return shared.ops.known(weight > 0) is True

    def process(self, grads: Gradients, context: Context) -> Gradients:
        context.hold_if(context.weight <= 0, "zero weight")
        return grads


class ShardExchange(GradientProcessor):
    """What tables that are not replicated need beside DDP, when no reduction is listed."""

    role = "reduce"

    def process(self, grads: Gradients, context: Context) -> Gradients:
        shared = shared_of(context)
        how = Reduction(shared.ops, shared.workers, only_tables=True)
        grads, context.weight = how.across_workers(grads, context.weight, shared.parameters)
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
    return max((i + 1 for i, p in enumerate(processors) if p.role in roles), default=0)


def stages_of(
    processors: Sequence[GradientProcessor], implicit: GradientProcessor | None = None
) -> list[Stage]:
    """``implicit`` is the reduction that the front end needs if none is listed."""
    listed = list(processors)
    if implicit is not None and not _after_last(listed, "reduce"):
        leading = next((i for i, p in enumerate(listed) if p.role != "window"), len(listed))
        listed.insert(leading, implicit)
    listed.insert(_after_last(listed, "window", "reduce"), _WeightGate())
    listed.insert(_after_last(listed, "window"), OverflowGate())
    seen: Counter[str] = Counter()
    result = []
    for processor in listed:
        kind = type(processor)
        seen[kind.__name__] += 1
        declared = {name: np.asarray(v)[()] for name, v in processor.initial_state().items()}
        if processor.role == "window" and "count" not in declared:
            raise TypeError(
                f"{kind.__name__} has the role 'window', so flush() must know what it holds. "
                "Declare the state 'count', the number of calls that it has held back."
            )
        prefix = f"{kind.__name__}#{seen[kind.__name__]}/"
        result.append(Stage(processor, prefix, declared, kind.__module__.startswith("gradpipe.")))
    return result


def window_counts(stages: Sequence[Stage]) -> list[str]:
    """The keys under which windows count what they hold."""
    return [stage.prefix + "count" for stage in stages if stage.processor.role == "window"]
