"""Processors that look for missing and non-finite gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gradpipe.common import checks
from gradpipe.common.config import register
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor


@register
@dataclass(frozen=True)
class FilterNoneGrad(GradientProcessor):
    """Drop missing gradients, so that later processors do not count them as missing.

    Args:
        verbose: Whether to warn, once, with their names.

    Example:
        >>> processors = [gp.FilterNoneGrad(verbose=False), gp.RequireGradients()]
        >>> gp.process(processors, {"used": [1.0], "unused": None})
        {'used': array([1.])}
    """

    verbose: bool = True

    def process(self, grads: Gradients, context: Context) -> Gradients:
        if self.verbose and grads.missing:
            context.warn(
                f"No gradient for {', '.join(grads.missing)}: they are not trained in such steps."
            )
        return grads.drop_missing()


@register
@dataclass(frozen=True)
class RequireGradients(GradientProcessor):
    """Raise a ``ValueError`` if a trainable parameter has no gradient, before anything changes.

    It finds layers that were cut off from the loss by mistake. List `Freeze` before it for those
    that are meant to be.

    Example:
        >>> gp.process([gp.RequireGradients()], {"used": [1.0], "unused": None})
        Traceback (most recent call last):
        ValueError: No gradient for unused. Usual causes: ...
    """

    def process(self, grads: Gradients, context: Context) -> Gradients:
        message = (
            "No gradient for {}. Usual causes: the loss does not depend on it; the way to the "
            "loss is detached, or passes through NumPy or an operation without a gradient; or it "
            "was used outside the tape or under no_grad. Freeze it if that is intended."
        )
        missing = grads.missing
        if missing and context.traced:
            raise ValueError(message.format(", ".join(missing)))
        context.raise_if(bool(missing), ValueError, message, blame=grads.blame_missing)
        return grads


@register
@dataclass(frozen=True)
class CheckGradient(GradientProcessor):
    """Raise on a NaN or an infinity, naming the parameter, before anything changes.

    Inside a ``tf.function`` the error is a ``tf.errors.InvalidArgumentError``. To train on past
    such steps, use `SkipNonFinite`.

    Example:
        >>> gp.process([gp.CheckGradient()], {"w": [1.0], "b": [np.nan]})
        Traceback (most recent call last):
        FloatingPointError: The gradient of b has a NaN or an infinity, so nothing was updated. ...
    """

    role = "check"

    def process(self, grads: Gradients, context: Context) -> Gradients:
        faulty = ~context.ops.isfinite(grads.global_norm())
        message = (
            "The gradient of {} has a NaN or an infinity, so nothing was updated. Check the "
            "batch and the learning rate, or use SkipNonFinite() to pass over such steps."
        )
        context.raise_if(faulty, FloatingPointError, message, blame=grads.blame_non_finite)
        return grads


@register
@dataclass(frozen=True)
class SkipNonFinite(GradientProcessor):
    """Skip the whole update, on all workers, if any gradient has a NaN or an infinity.

    Weights, rows and the optimizer's state stay as they were. ``optimizer.last_step.reason`` is
    then ``"non-finite"``, and ``optimizer.health()`` names the parameter.

    Args:
        max_consecutive: After this many skips in a row, the next raises ``FloatingPointError``.

    Example:
        >>> gp.process([gp.SkipNonFinite()], {"w": [1.0], "b": [np.inf]})  # Nothing is applied.
        {}
    """

    max_consecutive: int = 100
    role = "check"

    def __post_init__(self) -> None:
        checks.integer("SkipNonFinite's max_consecutive", self.max_consecutive, 0)

    def initial_state(self) -> Mapping[str, int]:
        return {"consecutive": 0}

    def process(self, grads: Gradients, context: Context) -> Gradients:
        faulty = ~context.ops.isfinite(grads.global_norm())
        message = (
            f"Gradients were not finite in more than {self.max_consecutive} steps in a row, this "
            "time in {}. Training has probably diverged: lower the rate, or check the data."
        )
        hopeless = faulty
        if context.ops.known(faulty) is not False:  # A good eager step need not read the state.
            hopeless = faulty & (context.state["consecutive"] >= self.max_consecutive)
        context.skip_if(faulty, "non-finite", blame=grads.blame_non_finite)
        context.raise_if(hopeless, FloatingPointError, message, blame=grads.blame_non_finite)
        return grads

    def on_continue(self, grads: Gradients, context: Context) -> Gradients:
        context.state["consecutive"] = 0
        return grads

    def on_skip(self, context: Context) -> None:
        context.state["consecutive"] += 1
