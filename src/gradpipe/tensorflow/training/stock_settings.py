"""The settings with which a Keras optimizer changes gradients before its update.

Where it updates whole weights, it follows them itself. For tables and lazy rows, processors do the
clipping, and the other settings are refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import keras

from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.processors.clipping import GlobalNormClip, NormClip, ValueClip
from gradpipe.tensorflow.weights.placeholder import Refused

_CLIPS = {"clipnorm": NormClip, "global_clipnorm": GlobalNormClip, "clipvalue": ValueClip}
CLIPS = tuple(_CLIPS)


def members_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Return the optimizers in a ``MultiOptimizer``, or else this one alone."""
    has_members = isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))
    return optimizer.optimizers if has_members else [optimizer]


def clips_of(optimizer: keras.optimizers.Optimizer) -> list[GradientProcessor]:
    """Return a Keras optimizer's clipping options as processors."""
    limits = {name: getattr(optimizer, name, None) for name in CLIPS}
    return [_CLIPS[name](limit) for name, limit in limits.items() if limit and limit > 0]


@contextlib.contextmanager
def without_clips(optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    """Turn an optimizer's clipping off for an update whose gradients have been clipped."""
    limits = {name: getattr(optimizer, name) for name in CLIPS if getattr(optimizer, name)}
    try:
        for name in limits:
            setattr(optimizer, name, None)
        yield
    finally:
        for name, limit in limits.items():
            setattr(optimizer, name, limit)


def refuse_own_stages(optimizer: keras.optimizers.Optimizer, obstacle: str) -> None:
    """Refuse an optimizer that accumulates or unscales by itself, given what is in the way."""
    if steps := optimizer.gradient_accumulation_steps:
        raise Refused(
            f"The wrapped optimizer has gradient_accumulation_steps={steps}, which does not work "
            f"with {obstacle}. Remove it, and list gp.Accumulate({steps}) among the processors."
        )
    if optimizer.loss_scale_factor:
        raise Refused(
            f"The wrapped optimizer has a loss_scale_factor, which does not work with {obstacle}. "
            "Remove it, and pass loss_scaling=True."
        )
