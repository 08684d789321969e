"""Running any element-wise Keras optimizer, unmodified, on gathered rows and their state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.pipeline.backend import Tensor
from gradpipe.tensorflow.graph import outside

from .stock_settings import CLIPS

_SCRATCH = "gradpipe_rows"
_BLOCK_FLOATS = 2**16
# What the wrapper does for all rows together, or refuses.
_TURNED_OFF = {
    **dict.fromkeys([*CLIPS, "gradient_accumulation_steps", "loss_scale_factor"]),
    "use_ema": False,
}


def settings_of(optimizer: keras.optimizers.Optimizer) -> dict[str, float]:
    """The optimizer's public numbers and flags, which may be assigned between steps."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float) and name[0] != "_" and name not in ("built", *_TURNED_OFF)
    }


class RowStepper:
    """A clone of an optimizer, built on a scratch variable through which rows pass in blocks.

    Attributes:
        slots: Each slot's name, and its first value; None if it starts as a copy of the row.
        scalars: The first values of the clone's other variables, its iteration count first.
        refusal: Why the optimizer cannot work on rows, if it cannot.
    """

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, shape: tuple[int, ...], dtype: str, decay: bool
    ) -> None:
        self._shape, self._dtype = shape, dtype
        self._block = block_rows(shape)
        self._decay, self._settings = decay, settings_of(optimizer)
        self.slots: dict[str, float | None] = {}
        self.scalars: list[float] = []
        self.refusal: str | None = None
        try:
            outside(lambda: self._build(optimizer, decay))
        except Exception as error:
            self.refusal = f"a copy of it cannot take a plain step on a matrix ({error})"

    def _build(self, optimizer: keras.optimizers.Optimizer, decay: bool) -> None:
        config = {name: _TURNED_OFF.get(name, x) for name, x in optimizer.get_config().items()}
        config["learning_rate"] = 0.1
        self._clone = clone = type(optimizer).from_config(config)
        if not decay:
            clone.weight_decay = None
        random = np.random.default_rng(0)
        start = random.normal(size=(self._block, *self._shape))
        self._scratch = keras.Variable(start, dtype=self._dtype, name=_SCRATCH)
        clone.build([self._scratch])
        self._slots, self._scalars = [], []
        for variable in clone.variables:
            value = variable.numpy()
            copied = np.array_equal(value, self._scratch.numpy())
            if value.shape == start.shape and (copied or (value == value.flat[0]).all()):
                name = variable.name.removeprefix(f"{_SCRATCH}_")
                self.slots[name] = None if copied else float(value.flat[0])
                self._slots.append(variable)
            elif value.shape != ():
                self.refusal = (
                    f"its state {variable.name!r} is neither a number nor one for each element"
                )
            elif variable is not clone.learning_rate:
                self.scalars.append(float(value))
                self._scalars.append(variable)
        if self.refusal is None and self._couples_rows(random):
            self.refusal = "its update of one row depends on the other rows"
        if self.refusal is None:
            self._trace()

    def follow(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Take over the settings that have been assigned to the optimizer since the last step."""
        settings = settings_of(optimizer)
        if settings == self._settings:
            return
        for name, value in settings.items():
            if name != "weight_decay" or self._decay:
                setattr(self._clone, name, value)
        outside(self._trace)
        self._settings = settings

    def _trace(self) -> None:
        rows = tf.TensorSpec([None, *self._shape], self._dtype)
        signature = [
            [rows] * (1 + len(self._slots)),
            rows,
            tf.TensorSpec([len(self.scalars)], tf.float64),
            tf.TensorSpec([], tf.float32),
        ]
        self.step = tf.function(self._step, autograph=False).get_concrete_function(*signature)

    def _couples_rows(self, random: np.random.Generator) -> bool:
        """Take a few steps twice, with all rows but the first different, and compare that one."""
        data = random.normal(size=(4, self._block, *self._shape))
        results = []
        for _ in range(2):
            rows, *grads = (tf.cast(array, self._dtype) for array in data)
            state = [
                rows if first is None else tf.fill(rows.shape, tf.cast(first, self._dtype))
                for first in self.slots.values()
            ]
            tensors, scalars = [rows, *state], tf.constant(self.scalars, tf.float64)
            for grad in grads:
                tensors, scalars = self._step_block(tensors, grad, scalars)
            results.append(tensors[0][0].numpy().astype(np.float64))
            data[:, 1:] = data[:, 1:] ** 3 * -7
        return not np.allclose(results[0], results[1], rtol=1e-6, atol=1e-8)

    def _step_block(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        variables = [self._scratch, *self._slots]
        for variable, value in zip(variables, tensors, strict=True):
            variable.assign(value)
        for number, variable in enumerate(self._scalars):
            variable.assign(tf.cast(scalars[number], variable.dtype))
        self._clone.apply([grads], [self._scratch])
        after = tf.stack([tf.cast(variable.value, tf.float64) for variable in self._scalars])
        return [variable.value.read_value() for variable in variables], after

    def _step(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor, rate: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """The rows and each slot after one step, and the scalars after it."""
        self._clone.learning_rate = rate
        return in_blocks(partial(self._step_block, scalars=scalars), tensors, grads, scalars)


def block_rows(shape: Sequence[int]) -> int:
    return max(_BLOCK_FLOATS // math.prod(shape), 2)


def in_blocks(
    step: Callable[[list[Tensor], Tensor], tuple[list[Tensor], Tensor]],
    tensors: list[Tensor],
    grads: Tensor,
    scalars: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Pass any number of rows through a ``step`` that takes exactly `block_rows`, at least once."""
    shape = grads.shape.as_list()[1:]
    count, size = tf.shape(grads)[0], block_rows(shape)
    spare = tf.zeros([1, *shape], grads.dtype)  # It fills up the last block.
    grads, *tensors = (tf.concat([x, spare], 0) for x in (grads, *tensors))

    def body(at: Tensor, results: list[Tensor], _: Tensor) -> tuple[Any, ...]:
        rows = tf.minimum(at + tf.range(size), count)
        new, after = step([tf.gather(result, rows) for result in results], tf.gather(grads, rows))
        pairs = zip(results, new, strict=True)
        results = [tf.tensor_scatter_nd_update(old, rows[:, None], block) for old, block in pairs]
        with tf.control_dependencies(results):
            return at + size, results, after

    _, results, after = tf.while_loop(
        lambda at, *_: at < tf.maximum(count, 1), body, (0, tensors, scalars), parallel_iterations=1
    )
    return [result[:count] for result in results], after
