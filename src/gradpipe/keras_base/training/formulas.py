"""Keras's stock optimizers, as the kernels' formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import keras

from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.training.sparse_adam import BaseSparseAdam, present_value
from gradpipe.optim import formulas
from gradpipe.optim.formulas import Formula
from gradpipe.pipeline.host.jobs import RowState

MakeFormula = Callable[..., Formula]

# A subclass of Adam keeps its state under the kernel's names, so that either can go on with it.
_ADAM_SLOTS = {"momentum": "m", "velocity": "v", "velocity_hat": "v_max"}


def formula_maker(optimizer: keras.optimizers.Optimizer, decay: float) -> MakeFormula | None:
    """Return what makes a formula of the rate and the `betas`. A subclass may compute anything."""
    kind = quirks.stock_class(optimizer)
    is_sparse_adam = issubclass(kind, BaseSparseAdam) and kind.__module__.startswith("gradpipe.")
    if kind is keras.optimizers.SGD:
        settings = {"momentum": optimizer.momentum, "nesterov": optimizer.nesterov}
        return partial(formulas.sgd, **settings, rate_inside=True, decay=decay)
    if kind is keras.optimizers.Adagrad:
        initial = optimizer.initial_accumulator_value
        return partial(formulas.adagrad, initial=initial, eps_inside=optimizer.epsilon, decay=decay)
    if is_sparse_adam or kind in (keras.optimizers.Adam, keras.optimizers.AdamW):
        return partial(
            formulas.adam,
            raw_eps=optimizer.epsilon,
            amsgrad=bool(optimizer.amsgrad),
            per_row=is_sparse_adam and optimizer.bias_correction == "per_row",
            decay=decay,
        )
    return None


def betas(optimizer: keras.optimizers.Optimizer) -> list[Tensor]:
    """Return the settings, beside the rate, that may change between the runs of one graph."""
    if not isinstance(optimizer, keras.optimizers.Adam):
        return []
    return [present_value(optimizer.beta_1), present_value(optimizer.beta_2)]


def _nadam_scalars(optimizer: keras.optimizers.Optimizer, steps: int) -> list[float]:
    """Return the product of Nadam's momenta after so many steps."""
    numbers = range(1, min(steps, 10**4) + 1)
    return [math.prod(optimizer.beta_1 * (1 - 0.96**number / 2) for number in numbers)]


def row_state(
    optimizer: keras.optimizers.Optimizer,
    slots: Mapping[str, float | None],
    scalars: Sequence[float],
) -> RowState:
    """Describe what a table keeps for an optimizer that has no kernel, from its first values."""
    if isinstance(optimizer, keras.optimizers.Adam):
        slots = {_ADAM_SLOTS.get(name, name): first for name, first in slots.items()}
    is_nadam = quirks.stock_class(optimizer) is keras.optimizers.Nadam
    scalars_after = partial(_nadam_scalars, optimizer) if is_nadam else None
    return RowState(type(optimizer).__name__, dict(slots), scalars, scalars_after)
