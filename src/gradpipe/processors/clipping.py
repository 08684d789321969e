"""Processors that limit the size of gradients. Repeated ids are summed before any of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.backend import Ops, Tensor
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor

from .patterns import EVERYTHING, RegexProcessor


def _over(ops: Ops, norm: Tensor, limit: Tensor) -> Tensor:
    """A gradient that is not finite is left alone, so that a check can still name it."""
    return (norm > limit) & ops.isfinite(norm)


def _shrink(ops: Ops, over: Tensor, norm: Tensor, limit: Tensor) -> Tensor:
    return ops.where(over, limit / ops.where(over, norm, 1.0), 1.0)


def _clip_together(grads: Gradients, context: Context, norm: Tensor, limit: Tensor) -> Gradients:
    ops = context.ops
    context.record_norm(norm)
    over = _over(ops, norm, limit)
    known = ops.known(over)
    if known is False:
        return grads
    context.record_clip(grads, over)
    return grads.scaled(limit / norm if known else _shrink(ops, over, norm, limit))


@register
@dataclass(frozen=True)
class ValueClip(RegexProcessor):
    """Clamp each element to ``[-limit, limit]``.

    Args:
        limit: The largest magnitude that passes unchanged.
        regex: The parameters to clip, by whole name.

    Example:
        >>> gp.process([gp.ValueClip(1.0)], {"w": np.array([-3.0, 0.5, 2.0])})
        {'w': array([-1. ,  0.5,  1. ])}
    """

    limit: float = 1.0
    regex: str = EVERYTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("ValueClip's limit", self.limit, 0, above=True)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        chosen = self._chosen(grads)
        values = chosen.values
        context.record_clip(chosen, context.ops.exceed(values, self.limit))
        clamped = context.ops.clamp(values, -self.limit, self.limit, overwrite=True)
        return grads.update(chosen.with_values(clamped))


@register
@dataclass(frozen=True)
class NormClip(RegexProcessor):
    """Limit each gradient's L2 norm: ``g * min(1, max_norm / norm(g))``.

    Args:
        max_norm: The largest norm that passes unchanged.
        regex: The parameters to clip, by whole name.

    Example:
        >>> gp.process([gp.NormClip(1.0)], {"w": [3.0, 4.0], "b": [0.5]})
        {'w': array([0.6, 0.8]), 'b': array([0.5])}
    """

    max_norm: float
    regex: str = EVERYTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("NormClip's max_norm", self.max_norm, 0, above=True)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        ops, chosen = context.ops, self._chosen(grads)
        norms = chosen.norms()
        over = _over(ops, norms, self.max_norm)
        factors = _shrink(ops, over, norms, self.max_norm)
        context.record_clip(chosen, over)
        return grads.update(chosen.scaled([factors[i] for i in range(len(chosen))]))


@register
@dataclass(frozen=True)
class GlobalNormClip(GradientProcessor):
    """Limit the L2 norm of all gradients together: ``g * min(1, global_norm / norm(all))``.

    Unlike `NormClip`, it keeps the direction of the update (Pascanu et al., 2013). Gradients under
    the limit do not change by a bit, and large finite ones do not overflow.

    Args:
        global_norm: The largest joint norm that passes unchanged.

    Example:
        >>> gp.process([gp.GlobalNormClip(1.0)], {"w": [3.0], "b": [4.0]})
        {'w': array([0.6]), 'b': array([0.8])}
    """

    global_norm: float

    def __post_init__(self) -> None:
        checks.number("GlobalNormClip's global_norm", self.global_norm, 0, above=True)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return _clip_together(grads, context, grads.global_norm(), self.global_norm)


@register
@dataclass(frozen=True)
class AdaptiveClip(RegexProcessor):
    """Limit each unit's gradient by its weights: ``g * min(1, ratio * max(|w|, eps) / |g|)``.

    A unit is an output of a layer or a row of an embedding, and a vector is one unit. ``|w|`` and
    ``|g|`` are the unit's L2 norms (Brock et al., 2021).

    Args:
        ratio: How large a gradient may be, as a multiple of its weights.
        eps: The least norm that weights count as, so that those at zero can still move.
        regex: The parameters to clip, by whole name.

    Example:
        >>> gp.process([gp.AdaptiveClip(0.1)], {"w": [3.0, 4.0]}, weights={"w": [10.0, 0.0]})
        {'w': array([0.6, 0.8])}
    """

    ratio: float
    eps: float = 1e-3
    regex: str = EVERYTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("AdaptiveClip's ratio", self.ratio, 0, above=True)
        checks.number("AdaptiveClip's eps", self.eps, 0)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        ops, chosen = context.ops, self._chosen(grads)
        values, flags = [], []
        for given, weights, axes in zip(
            chosen.values, chosen.weights, chosen.unit_axes, strict=True
        ):
            value = ops.widen(given)
            norm, size = ops.unit_norms(value, axes), ops.unit_norms(weights, axes)
            limit = ops.maximum(size, self.eps) * self.ratio
            over = _over(ops, norm, limit)
            values.append(value * ops.widen(_shrink(ops, over, norm, limit)))
            flags.append(ops.any(over))
        context.record_clip(chosen, flags)
        return grads.update(chosen.with_values(values))


@register
@dataclass(frozen=True)
class AutoClip(GradientProcessor):
    """`GlobalNormClip` whose limit is a percentile of recent norms, so that it needs no tuning.

    The present norm is among them. Norms are recorded before clipping, if they are finite
    (Seetharaman et al., 2020).

    Args:
        percentile: From 0 to 100. About this share of the steps pass unclipped.
        window: How many norms it remembers.

    Example:
        >>> clip, state = [gp.AutoClip(percentile=50)], {}
        >>> for size in (1.0, 2.0, 100.0):  # The last is cut to the median.
        ...     print(gp.process(clip, {"w": [size]}, state=state)["w"])
        [1.]
        [1.5]
        [2.]
    """

    percentile: float = 10
    window: int = 1000

    def __post_init__(self) -> None:
        checks.number("AutoClip's percentile", self.percentile, 0, 100)
        checks.integer("AutoClip's window", self.window)

    def initial_state(self) -> Mapping[str, ArrayLike]:
        return {f"norms{self.window}": np.full(self.window, np.inf), f"seen{self.window}": 0.0}

    def process(self, grads: Gradients, context: Context) -> Gradients:
        ops, state = context.ops, context.state
        norms_key, seen_key = f"norms{self.window}", f"seen{self.window}"
        norm, seen = grads.global_norm(), state[seen_key]
        finite = ops.isfinite(norm)
        here = (abs(seen % self.window - np.arange(self.window, dtype=np.float64)) < 0.5) & finite
        state[norms_key] = norms = ops.where(here, norm, state[norms_key])
        state[seen_key] = seen = seen + ops.cast(finite, "float64")

        last = ops.maximum(ops.minimum(seen, self.window) - 1, 0)
        position = last * (self.percentile / 100)
        share = position % 1
        pair = ops.stack([position - share, ops.minimum(position - share + 1, last)])
        around = ops.take(ops.sort(norms), ops.cast(pair, "int64"))
        around = ops.where(ops.isfinite(around), around, 0.0)
        return _clip_together(grads, context, norm, around[0] + share * (around[1] - around[0]))
