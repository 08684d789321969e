"""Processors that show gradients and leave them as they are."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from .. import _checks
from .._config import register
from .backend import Parameter
from .gradients import Gradients
from .history import rms
from .processor import EVERYTHING, Context, RegexProcessor


class _Monitor(RegexProcessor):
    every: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.integer(f"{type(self).__name__}'s every", self.every)

    def _watch(
        self, grads: Gradients, context: Context, show: Callable[..., None], weights: bool
    ) -> Gradients:
        """In every ``every``-th update, call ``show(update, parameters, values, weights)``."""
        ops, chosen, update = context._ops, self._chosen(grads), context.updates
        if ops.fixed_shapes:
            raise ValueError(
                f"{type(self).__name__} calls back into Python, which XLA cannot do. "
                "Compile with jit_compile=False."
            )
        parameters, values = [entry.parameter for entry in chosen._entries], chosen.values
        count = len(values)

        def call(update: ndarray, *arrays: ndarray) -> None:
            show(int(update), parameters, arrays[:count], arrays[count:])

        def look() -> None:
            ops.host(call, [update, *values, *(chosen.weights if weights else ())])

        ops.branch(update % self.every < 1, look, lambda: None)
        return grads


@register
@dataclass(frozen=True)
class PrintGradient(_Monitor):
    """Print each matching gradient's shape, mean, RMS and first 20 values."""

    regex: str = EVERYTHING
    every: int = 1

    def process(self, grads: Gradients, context: Context) -> Gradients:
        def show(update: int, parameters: list[Parameter], values: list[ndarray], _: None) -> None:
            for parameter, value in zip(parameters, values, strict=True):
                with np.errstate(invalid="ignore"):
                    mean = value.sum(dtype=np.float64) / max(value.size, 1)
                first = " ".join(f"{x:.4g}" for x in value.flat[:20])
                print(
                    f"update {update} {parameter.name}: shape {value.shape}, mean {mean:.4g}, "
                    f"rms {rms(value):.4g}, [{first}{' ...' * (value.size > 20)}]"
                )

        return self._watch(grads, context, show, weights=False)


@register
@dataclass(frozen=True)
class SummaryGradient(_Monitor):
    """Record each matching gradient's size for ``optimizer.health()``.

    With ``logdir``, the first worker also writes TensorBoard events: ``<name>/gradient``, a
    histogram, and ``<name>/gradient_rms``, a debiased moving average with decay 0.95.
    """

    regex: str = EVERYTHING
    logdir: str | os.PathLike[str] | None = None
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logdir is not None:
            object.__setattr__(self, "logdir", os.fspath(self.logdir))
            _checks.optional_import("tensorboard", "tensorboard", "SummaryGradient(logdir=...)")

    def process(self, grads: Gradients, context: Context) -> Gradients:
        pipeline, prefix = context._run.pipeline, context.state._prefix
        write = self.logdir is not None and grads._workers.rank == 0 and "@" not in prefix

        def show(
            update: int, parameters: list[Parameter], values: list[ndarray], weights: list[ndarray]
        ) -> None:
            events = []
            for parameter, value, weight in zip(parameters, values, weights, strict=True):
                if value.size:
                    trace = pipeline.trace(prefix, parameter)
                    trace.record(update, value, weight)
                    events.append((parameter.name, value, trace.averages()[0]))
            if write:
                pipeline.event_file(self.logdir).write(update, events)

        return self._watch(grads, context, show, weights=True)
