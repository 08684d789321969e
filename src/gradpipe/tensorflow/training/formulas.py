"""Keras's stock optimizers, as the kernels' formulas."""

from __future__ import annotations

import math
from functools import partial

import keras

from gradpipe.optim import formulas
from gradpipe.tensorflow.graph import Tensor

from .sparse_adam import SparseAdam, present_value
from .tables import MakeFormula


def formula_maker(optimizer: keras.optimizers.Optimizer, decay: float) -> MakeFormula | None:
    """Return what makes a formula of the rate and the `betas`. A subclass may compute anything."""
    kind = type(optimizer)
    if kind is keras.optimizers.SGD:
        settings = {"momentum": optimizer.momentum, "nesterov": optimizer.nesterov}
        return partial(formulas.sgd, **settings, rate_inside=True, decay=decay)
    if kind is keras.optimizers.Adagrad:
        initial = optimizer.initial_accumulator_value
        return partial(formulas.adagrad, initial=initial, eps_inside=optimizer.epsilon, decay=decay)
    if kind in (keras.optimizers.Adam, keras.optimizers.AdamW, SparseAdam):
        return partial(
            formulas.adam,
            raw_eps=optimizer.epsilon,
            amsgrad=bool(optimizer.amsgrad),
            per_row=kind is SparseAdam and optimizer.bias_correction == "per_row",
            decay=decay,
        )
    return None


def betas(optimizer: keras.optimizers.Optimizer) -> list[Tensor]:
    """Return the settings, beside the rate, that may change between the runs of one graph."""
    if not isinstance(optimizer, keras.optimizers.Adam):
        return []
    return [present_value(optimizer.beta_1), present_value(optimizer.beta_2)]


def nadam_scalars(optimizer: keras.optimizers.Optimizer, steps: int) -> list[float]:
    """Return the product of Nadam's momenta after so many steps."""
    numbers = range(1, min(steps, 10**4) + 1)
    return [math.prod(optimizer.beta_1 * (1 - 0.96**number / 2) for number in numbers)]
