"""Processors that show gradients and leave them as they are."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.context import Context, Sample
from gradpipe.pipeline.gradients import Gradients

from .patterns import EVERYTHING, RegexProcessor

if TYPE_CHECKING:
    from .events import EventFile

_PRINTED_VALUES = 20


class _Monitor(RegexProcessor):
    """A processor that looks at the matching gradients once in ``every`` updates."""

    every: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer(f"{type(self).__name__}'s every", self.every)


@register
@dataclass(frozen=True)
class PrintGradient(_Monitor):
    """Print each matching gradient's shape, mean, RMS and first 20 values.

    Args:
        regex: The parameters to print, by whole name.
        every: Print in one of this many updates.

    Example:
        >>> _ = gp.process([gp.PrintGradient()], {"w": [1.0, 7.0]})
        update 0 w: shape (2,), mean 4, rms 5, [1 7]
    """

    regex: str = EVERYTHING
    every: int = 1

    def process(self, grads: Gradients, context: Context) -> Gradients:
        context.observe(self._chosen(grads), _print, every=self.every)
        return grads


def _print(update: int, samples: list[Sample]) -> None:
    """Print one line for each gradient."""
    for sample in samples:
        values = sample.value.reshape(-1)
        count = max(values.size, 1)
        with np.errstate(invalid="ignore"):  # Infinities of both signs sum to NaN.
            mean = values.sum(dtype=np.float64) / count
        sum_of_squares = np.einsum("i,i->", values, values, dtype=np.float64)
        rms = np.sqrt(sum_of_squares / count)
        shown = " ".join(f"{value:.4g}" for value in values[:_PRINTED_VALUES])
        if values.size > _PRINTED_VALUES:
            shown += " ..."
        print(
            f"update {update} {sample.name}: shape {sample.value.shape}, mean {mean:.4g}, "
            f"rms {rms:.4g}, [{shown}]"
        )


@register
@dataclass(frozen=True)
class SummaryGradient(_Monitor):
    """Record each matching gradient's size for ``optimizer.health()``, and for TensorBoard.

    The size is the RMS, ``sqrt(mean(g * g))``, as a debiased moving average with decay 0.95.

    Args:
        regex: The parameters to record, by whole name.
        logdir: With it, the first worker writes TensorBoard events there: the histogram
            ``<name>/gradient``, and ``<name>/gradient_rms``. It needs the extra ``tensorboard``.
        every: Record in one of this many updates. Each time, the gradients are copied to the host.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> optimizer = gt.Optimizer(sgd, [gp.SummaryGradient()], model=model)
        >>> model(torch.tensor([1.0, 7.0])).backward()
        >>> optimizer.step()
        >>> round(optimizer.health()["weight"].rms, 3)
        5.0
    """

    regex: str = EVERYTHING
    logdir: str | os.PathLike[str] | None = None
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logdir is not None:
            object.__setattr__(self, "logdir", os.fspath(self.logdir))
            checks.local_path(str(self.logdir))
            checks.optional_import("tensorboard", "tensorboard", "SummaryGradient(logdir=...)")

    @functools.cached_property
    def _events(self) -> EventFile:
        """The event file. It is made, and TensorBoard imported, only at the first write."""
        from .events import EventFile

        return EventFile(checks.local_path(str(self.logdir)))

    def process(self, grads: Gradients, context: Context) -> Gradients:
        writes_events = self.logdir is not None and context.first_worker

        def record(update: int, samples: list[Sample]) -> None:
            samples = [sample for sample in samples if sample.value.size]
            moving_rms = [sample.record() for sample in samples]
            if writes_events:
                self._events.write(update, samples, moving_rms)

        context.observe(self._chosen(grads), record, every=self.every, weights=True)
        return grads
