"""The settings with which a Keras optimizer changes gradients before its update.

Where it updates whole weights, it follows them itself. For tables and lazy rows, processors do the
clipping, and the other settings are refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras

from gradpipe.keras_base.common import Variable, path_of
from gradpipe.keras_base.placeholder import Refused
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.processors.clipping import GlobalNormClip, NormClip, ValueClip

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


def check_settings_for(table: Parameter, optimizer: keras.optimizers.Optimizer) -> None:
    """Refuse the settings of an optimizer that would miss this table."""
    refuse_own_stages(optimizer, f"the table {table.name}")
    if optimizer.use_ema:
        raise Refused(
            f"use_ema keeps no average of the table {table.name}, so the averaged model would mix "
            "two states. Turn use_ema off."
        )


def refuse_constraint(variable: Variable) -> None:
    if variable.constraint is not None:
        raise ValueError(
            f"{path_of(variable)} has a constraint, which would change every row, but its updates "
            "are lazy. Remove the constraint, or use DynamicEmbedding(max_norm=...)."
        )


def slots_of(
    optimizer: keras.optimizers.Optimizer, weights: Sequence[Variable], index: int
) -> list[Variable]:
    """Find an optimizer's variables for one of its weights. Keras names them after its path.

    Paths can repeat, and one can be the beginning of another.
    """
    stems = [path_of(weight).replace("/", "_") + "_" for weight in weights]
    stem = stems[index]
    longer_stems = tuple(other for other in stems if other.startswith(stem) and other != stem)
    by_name: dict[str, list[Variable]] = {}
    for variable in optimizer.variables:
        if variable.name.startswith(stem) and not variable.name.startswith(longer_stems):
            by_name.setdefault(variable.name, []).append(variable)
    earlier_with_this_path = stems[:index].count(stem)
    return [namesakes[earlier_with_this_path] for namesakes in by_name.values()]


def check_lazy(
    optimizer: keras.optimizers.Optimizer,
    parameter: Parameter,
    refusal_for: Callable[[Parameter], str | None],
) -> None:
    refuse_constraint(parameter.native)
    refuse_own_stages(optimizer, "lazy=True")
    if refusal := refusal_for(parameter):
        raise TypeError(
            f"{type(optimizer).__name__} cannot update only the touched rows of "
            f"{parameter.name}: {refusal}. Pass lazy=False."
        )
