"""Processors that limit the size of gradients. Repeated ids are summed before any of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.backend import Ops
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.tensors import Scalar, Tensor

from .patterns import EVERYTHING, RegexProcessor


def _needs_clipping(ops: Ops, norm: Tensor, limit: Scalar) -> Tensor:
    """Tell whether a norm is above its limit, and finite.

    A gradient that is not finite is left alone, so that a later check can still name it.
    """
    return (norm > limit) & ops.isfinite(norm)


def _clip_factor(ops: Ops, clipped: Tensor, norm: Tensor, limit: Scalar) -> Tensor:
    """Return ``limit / norm`` where ``clipped``, and 1 elsewhere, without dividing by zero."""
    divisor = ops.where(clipped, norm, 1.0)
    return ops.where(clipped, limit / divisor, 1.0)


def _clip_together(grads: Gradients, context: Context, norm: Tensor, limit: Scalar) -> Gradients:
    """Scale all gradients by one factor, so that their joint ``norm`` is at most ``limit``."""
    ops = context.ops
    context.record_norm(norm)
    clipped = _needs_clipping(ops, norm, limit)
    outcome = ops.known(clipped)  # None in a graph, where only a run can tell.
    if outcome is False:
        return grads
    context.record_clip(grads, clipped)
    if outcome is None:
        return grads.scaled(_clip_factor(ops, clipped, norm, limit))
    return grads.scaled(limit / norm)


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
        clamped, was_clipped = chosen.clamped(self.limit)
        context.record_clip(clamped, was_clipped)
        return grads.update(clamped)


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
        chosen = self._chosen(grads)
        norms = chosen.norms()
        clipped = _needs_clipping(context.ops, norms, self.max_norm)
        factors = _clip_factor(context.ops, clipped, norms, self.max_norm)
        context.record_clip(chosen, clipped)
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
        ops = context.ops

        def factors_for(grad_norms: Tensor, weight_norms: Tensor) -> Tensor:
            limits = ops.maximum(weight_norms, self.eps) * self.ratio
            return _clip_factor(ops, _needs_clipping(ops, grad_norms, limits), grad_norms, limits)

        clipped, was_clipped = self._chosen(grads).scaled_by_unit(factors_for)
        context.record_clip(clipped, was_clipped)
        return grads.update(clipped)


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

    @property
    def _norms_key(self) -> str:
        """The state's key for a ring of the last ``window`` norms, with infinity in unused places.

        Both keys name the window, so that state which was saved with another one is not taken up.
        """
        return f"norms{self.window}"

    @property
    def _count_key(self) -> str:
        """The state's key for the number of finite norms so far."""
        return f"seen{self.window}"

    def initial_state(self) -> Mapping[str, ArrayLike]:
        return {self._norms_key: np.full(self.window, np.inf), self._count_key: 0.0}

    def process(self, grads: Gradients, context: Context) -> Gradients:
        norm = grads.global_norm()
        norms, count = self._remember(norm, context)
        limit = self._percentile_of(norms, count, context.ops)
        return _clip_together(grads, context, norm, limit)

    def _remember(self, norm: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Put a finite norm in the place of the oldest, and return the new ring and count."""
        ops = context.ops
        state = context.state
        count = state[self._count_key]
        finite = ops.isfinite(norm)
        places = np.arange(self.window, dtype=np.float64)
        is_oldest = abs(count % self.window - places) < 0.5
        norms = ops.where(is_oldest & finite, norm, state[self._norms_key])
        count = count + ops.cast(finite, "float64")
        state[self._norms_key] = norms
        state[self._count_key] = count
        return norms, count

    def _percentile_of(self, norms: Tensor, count: Tensor, ops: Ops) -> Tensor:
        """Interpolate between the two recorded norms that are nearest to the percentile."""
        highest_rank = ops.maximum(ops.minimum(count, self.window) - 1, 0)
        rank = highest_rank * (self.percentile / 100)
        fraction = rank % 1
        rank_below = rank - fraction
        rank_above = ops.minimum(rank_below + 1, highest_rank)
        ranks = ops.cast(ops.stack([rank_below, rank_above]), "int64")
        nearest = ops.take(ops.sort(norms), ranks)
        nearest = ops.where(ops.isfinite(nearest), nearest, 0.0)  # The ring may still be empty.
        return nearest[0] + fraction * (nearest[1] - nearest[0])
