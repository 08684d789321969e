"""A readable view of how training is going."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace

import numpy as np

from gradpipe.common import checks

from .history import Trace

# The rules of thumb behind the verdicts. `docs/processors.md` states them.
DEAD_ZEROS = 0.99
EXPLODING_RMS = 1e3
EXPLODING_GROWTH = 100
VANISHING_RMS = 1e-8
VANISHING_SHARE = 1e-4


@dataclass(frozen=True)
class ParameterHealth:
    """One parameter's line in `Health`.

    ``rms``, ``ratio`` and ``zeros`` are moving averages, and are NaN without a `SummaryGradient`.

    Attributes:
        name: The parameter's name.
        rms: The size of its gradient, ``sqrt(mean(g * g))``.
        ratio: That size, divided by the RMS of its weights.
        zeros: The share of its gradient that is zero.
        clipped: The share of updates in which it was clipped.
        skips: How many skipped steps it caused.
        verdict: ``"vanishing"``, ``"exploding"``, ``"dead"``, or None if it looks healthy.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> optimizer = gt.Optimizer(sgd, [gp.SummaryGradient()], model=model)
        >>> model(torch.zeros(2)).backward()
        >>> optimizer.step()
        >>> weight = optimizer.health()["weight"]
        >>> weight.zeros, weight.verdict
        (1.0, 'dead')
    """

    name: str
    rms: float
    ratio: float
    zeros: float
    clipped: float
    skips: int
    verdict: str | None = None


@dataclass(frozen=True)
class Skip:
    """A skipped step: how many updates came before it, and the parameter at fault, if any."""

    update: int
    parameter: str | None


@dataclass(frozen=True, repr=False)
class Health:
    """What ``optimizer.health()`` returns. Print it, or draw it with `plot`.

    ``health[name]`` is one parameter's `ParameterHealth`.

    Attributes:
        parameters: Those of all parameters.
        updates: How many updates were applied.
        skipped: How many steps were skipped.
        recent_skips: The last of those. Each has ``update``, the number of updates before it, and
            ``parameter``, the name of the one at fault or None.

    Example:
        >>> model = torch.nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> optimizer = gt.Optimizer(sgd, [gp.SkipNonFinite()], model=model)
        >>> model(torch.tensor([torch.inf])).backward()
        >>> optimizer.step()
        >>> health = optimizer.health()
        >>> health.updates, health.skipped, health["weight"].skips
        (0, 1, 1)
    """

    parameters: tuple[ParameterHealth, ...]
    updates: int
    skipped: int
    recent_skips: tuple[Skip, ...]
    _traces: tuple[Trace | None, ...] = field(compare=False)

    def __getitem__(self, name: str) -> ParameterHealth:
        return {parameter.name: parameter for parameter in self.parameters}[name]

    def __repr__(self) -> str:
        width = max([len("parameter"), *(len(p.name) for p in self.parameters)])
        lines = [f"{'parameter':<{width}}   grad RMS  / weights  zeros  clipped  skips"]
        for p in self.parameters:
            figures = f"{p.rms:9.2e}  {p.ratio:9.2e}  {p.zeros:5.0%}"
            figures = f"{'-':>9}  {'-':>9}  {'-':>5}" if math.isnan(p.rms) else figures
            row = f"{p.name:<{width}}  {figures}  {p.clipped:7.0%}  {p.skips:5}  {p.verdict or ''}"
            lines.append(row.rstrip())
        return "\n".join([*lines, "", *self._findings()])

    def _findings(self) -> list[str]:
        lines = [f"{self.updates:,} updates applied, {self.skipped:,} skipped."]
        for p in self.parameters:
            if p.skips:
                when = [str(skip.update) for skip in self.recent_skips if skip.parameter == p.name]
                latest = f" (latest: after update {when[-1]})" if when else ""
                lines.append(f"Not finite: {p.name} caused {p.skips:,} of the skips{latest}.")
        advice = {
            "vanishing": "Look for saturated activations or tiny weights between it and the loss.",
            "exploding": "Lower the learning rate, or add a clip or normalisation.",
            "dead": "Nearly all of its gradient is zero: look for units that never activate.",
        }
        for verdict, remedy in advice.items():
            if names := [p.name for p in self.parameters if p.verdict == verdict]:
                lines.append(f"{verdict.capitalize()}: {', '.join(names)}. {remedy}")
        if not any(self._traces):
            lines.append(
                "No gradient was recorded. List gp.SummaryGradient() among the processors."
            )
        elif not any(p.verdict for p in self.parameters):
            lines.append("No layer looks vanishing, exploding or dead.")
        return lines

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw gradient RMS for each parameter against updates, and mark recent skips."""
        figures = checks.optional_import("matplotlib.figure", "plot", "Health.plot")
        from matplotlib import colormaps, colors

        rows = [(p, t) for p, t in zip(self.parameters, self._traces, strict=True) if t]
        if not rows:
            raise ValueError(
                "There is nothing to plot: no gradient was recorded. "
                "List gp.SummaryGradient() among the processors, and train."
            )
        width = max(trace.width for _, trace in rows)
        image = np.array([trace.series(width) for _, trace in rows])
        columns = np.flatnonzero(~np.isnan(image).all(axis=0))
        edges = np.append(columns, columns[-1] + 1) * width
        positive = image[image > 0]
        low, high = (positive.min(), positive.max()) if positive.size else (1e-8, 1.0)

        size = (9, min(1.6 + 0.3 * len(rows), 150))
        figure = figures.Figure(figsize=size, layout="constrained")
        axes = figure.subplots()
        mesh = axes.pcolormesh(
            edges,
            np.arange(len(rows) + 1) - 0.5,
            np.maximum(image[:, columns], low / 2),
            norm=colors.LogNorm(low, max(high, 10 * low)),
            cmap=colormaps["viridis"].with_extremes(under="black", bad="white"),
        )
        labels = [p.name + (f" ({p.verdict})" if p.verdict else "") for p, _ in rows]
        axes.set_yticks(range(len(rows)), labels)
        axes.invert_yaxis()
        axes.set_xlabel("update")
        figure.colorbar(mesh, label="gradient RMS (black: zero)", extend="min")
        names = [p.name for p, _ in rows]
        for skip in self.recent_skips:
            axes.axvline(skip.update, color="red", linewidth=1)
            if skip.parameter in names:
                at = skip.update, names.index(skip.parameter)
                axes.plot(*at, "X", color="red", markeredgecolor="white", markersize=10)
        if self.recent_skips:
            axes.set_title(
                "Red line: a skipped step. Cross: the parameter that caused it.", size=10
            )
        figure.savefig(path, dpi=110)


def describe(name: str, trace: Trace | None, clipped: float, skips: int) -> ParameterHealth:
    """Sum up one parameter, with the verdicts that need no comparison with the others."""
    if trace is None:
        return ParameterHealth(name, math.nan, math.nan, math.nan, clipped, skips)
    size, weights, zeros = trace.averages()
    verdict = None
    if zeros >= DEAD_ZEROS:
        verdict = "dead"
    elif size > EXPLODING_RMS or size > max(EXPLODING_GROWTH * trace.first_rms, weights):
        verdict = "exploding"
    ratio = size / weights if weights else math.inf
    return ParameterHealth(name, size, ratio, zeros, clipped, skips, verdict)


def mark_vanishing(parameters: list[ParameterHealth]) -> tuple[ParameterHealth, ...]:
    """Add the verdict for gradients that are tiny, by themselves or beside the largest."""
    largest = max((p.rms for p in parameters if p.verdict is None and p.rms > 0), default=0)
    floor = max(VANISHING_RMS, VANISHING_SHARE * largest)
    return tuple(
        replace(p, verdict="vanishing") if p.verdict is None and p.rms < floor else p
        for p in parameters
    )
