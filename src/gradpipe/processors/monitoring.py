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


class _Monitor(RegexProcessor):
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
    for name, value, *_ in samples:
        flat = value.reshape(-1)
        with np.errstate(invalid="ignore"):
            mean = flat.sum(dtype=np.float64) / max(flat.size, 1)
        rms = np.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64) / max(flat.size, 1))
        first = " ".join(f"{x:.4g}" for x in flat[:20])
        print(
            f"update {update} {name}: shape {value.shape}, mean {mean:.4g}, "
            f"rms {rms:.4g}, [{first}{' ...' * (value.size > 20)}]"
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
        from .events import EventFile

        return EventFile(checks.local_path(str(self.logdir)))

    def process(self, grads: Gradients, context: Context) -> Gradients:
        writes = self.logdir is not None and context.first_worker

        def record(update: int, samples: list[Sample]) -> None:
            events = [(s.name, s.value, s.record()) for s in samples if s.value.size]
            if writes:
                self._events.write(update, events)

        context.observe(self._chosen(grads), record, every=self.every, weights=True)
        return grads
