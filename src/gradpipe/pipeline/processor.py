"""The base class of processors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from numpy.typing import ArrayLike

from .context import Context
from .gradients import Gradients


class GradientProcessor:
    """One stage between the backward pass and the update. A subclass runs on every framework.

    Keep settings in a frozen dataclass, and anything that changes in ``context.state``. Do not
    branch in Python on a tensor's value: use ``context.ops.where`` or ``context.skip_if``.

    Attributes:
        role: What the pipeline must know of it, if anything. A ``"window"`` holds gradients back,
            counts them in its state ``count``, and lets them go when ``context.flushing``.
            A ``"reduce"`` combines the workers' gradients. A ``"check"`` looks for numbers
            that are not finite.

    Example:
        >>> class SkipLarge(gp.GradientProcessor):
        ...     def process(self, grads, context):
        ...         context.skip_if(grads.global_norm() > 10, "too large")
        ...         return grads
        >>> gp.process([SkipLarge()], {"w": [3.0]}), gp.process([SkipLarge()], {"w": [30.0]})
        ({'w': array([3.])}, {})
    """

    role: ClassVar[str | None] = None

    def process(self, grads: Gradients, context: Context) -> Gradients:
        """Return the gradients that the next processor should see."""
        raise NotImplementedError(f"{type(self).__name__} must define process(grads, context).")

    def initial_state(self) -> Mapping[str, ArrayLike]:
        """Declare ``context.state``: names, and their first values as numbers or NumPy arrays."""
        return {}

    def check_names(self, names: Sequence[str]) -> None:
        """Check the settings against all parameter names, whenever those or the list change."""

    def freezes(self, name: str) -> bool:
        """Whether it always drops this parameter's gradient, so that a table cannot learn."""
        return False

    def on_continue(self, grads: Gradients, context: Context) -> Gradients:
        """Follows `process`, with its result, unless that has held or skipped the step."""
        return grads

    def on_skip(self, context: Context) -> None:
        """Follows `process` if that has skipped the step."""

    def sums_replicas(self) -> bool:
        """Whether a ``"reduce"`` gets the sum of one process's replicas, or their weighted mean."""
        return False
