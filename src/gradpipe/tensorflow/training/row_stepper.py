"""Running any element-wise Keras optimizer, unmodified, on gathered rows and their state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.pipeline.backend import Parameter
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, outside

from .stock_settings import CLIPS
from .tables import RowOptimizer

_SCRATCH = "gradpipe_rows"
_BLOCK_FLOATS = 2**16
# What the wrapper does for all rows together, or refuses.
_TURNED_OFF = {
    **dict.fromkeys([*CLIPS, "gradient_accumulation_steps", "loss_scale_factor"]),
    "use_ema": False,
}


def settings_of(optimizer: keras.optimizers.Optimizer) -> dict[str, float]:
    """Return an optimizer's public numbers and flags, which may be assigned between steps."""
    settings = {}
    for name, value in vars(optimizer).items():
        is_setting = not name.startswith("_") and name != "built" and name not in _TURNED_OFF
        if is_setting and isinstance(value, int | float):
            settings[name] = value
    return settings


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
        self._shape = shape
        self._dtype = dtype
        self._block = block_rows(shape)
        self._decay = decay
        self._settings = settings_of(optimizer)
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
        self._sort_state()
        if self.refusal is None and self._couples_rows(random):
            self.refusal = "its update of one row depends on the other rows"
        if self.refusal is None:
            self._trace()

    def _sort_state(self) -> None:
        """Sort the clone's new variables into slots and scalars, or refuse one that is neither."""
        rows = self._scratch.numpy()
        self._slot_variables = []
        self._scalar_variables = []
        for variable in self._clone.variables:
            value = variable.numpy()
            copies_rows = np.array_equal(value, rows)
            if value.shape == rows.shape and (copies_rows or (value == value.flat[0]).all()):
                name = variable.name.removeprefix(f"{_SCRATCH}_")
                self.slots[name] = None if copies_rows else float(value.flat[0])
                self._slot_variables.append(variable)
            elif value.shape != ():
                self.refusal = (
                    f"its state {variable.name!r} is neither a number nor one for each element"
                )
            elif variable is not self._clone.learning_rate:
                self.scalars.append(float(value))
                self._scalar_variables.append(variable)

    def for_table(self, kind: str, rate: Tensor) -> RowOptimizer:
        """Describe the clone's step at this rate. ``kind`` names the optimizer's class."""

        def step(columns: list[Tensor], grads: Tensor, scalars: Tensor, is_new: Tensor) -> Any:
            for number, first_value in enumerate(self.slots.values(), 1):
                if first_value is None:
                    columns[number] = tf.where(is_new, columns[0], columns[number])
            return self.step(columns, grads, scalars, rate)

        return RowOptimizer(kind, self.slots, self.scalars, step)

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
            [rows] * (1 + len(self._slot_variables)),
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
            tensors = [rows, *state]
            scalars = tf.constant(self.scalars, tf.float64)
            for grad in grads:
                tensors, scalars = self._step_block(tensors, grad, scalars)
            results.append(tensors[0][0].numpy().astype(np.float64))
            data[:, 1:] = data[:, 1:] ** 3 * -7
        return not np.allclose(results[0], results[1], rtol=1e-6, atol=1e-8)

    def _step_block(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        variables = [self._scratch, *self._slot_variables]
        for variable, value in zip(variables, tensors, strict=True):
            variable.assign(value)
        for number, variable in enumerate(self._scalar_variables):
            variable.assign(tf.cast(scalars[number], variable.dtype))
        self._clone.apply([grads], [self._scratch])
        after = [tf.cast(variable.value, tf.float64) for variable in self._scalar_variables]
        return [variable.value.read_value() for variable in variables], tf.stack(after)

    def _step(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor, rate: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return the rows and each slot after one step, and the scalars after it."""
        self._clone.learning_rate = rate
        return in_blocks(partial(self._step_block, scalars=scalars), tensors, grads, scalars)


class RowSteppers:
    """One optimizer's steppers: one for each shape and type of row, with or without decay."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._made: dict[tuple[object, ...], RowStepper] = {}

    def _made_for(self, parameter: Parameter) -> RowStepper:
        decays = bool(quirks.weight_decay_of(self._optimizer, parameter.native))
        key = parameter.shape[1:], parameter.dtype, decays
        if key not in self._made:
            self._made[key] = RowStepper(self._optimizer, *key)
        return self._made[key]

    def refusal(self, parameter: Parameter) -> str | None:
        """Say why the optimizer cannot work on this parameter's rows, if it cannot."""
        return self._made_for(parameter).refusal

    def stepper(self, parameter: Parameter) -> RowStepper:
        """Return a parameter's stepper, which has no `refusal`, with the present settings."""
        stepper = self._made_for(parameter)
        stepper.follow(self._optimizer)
        return stepper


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
    count = tf.shape(grads)[0]
    size = block_rows(shape)
    spare_row = tf.zeros([1, *shape], grads.dtype)  # It fills up the last block.
    grads = tf.concat([grads, spare_row], 0)
    tensors = [tf.concat([tensor, spare_row], 0) for tensor in tensors]

    def has_more(start: Tensor, *_: Tensor) -> Tensor:
        return start < tf.maximum(count, 1)

    def next_block(start: Tensor, wholes: list[Tensor], _: Tensor) -> tuple[Any, ...]:
        rows = tf.minimum(start + tf.range(size), count)
        blocks, after = step([tf.gather(whole, rows) for whole in wholes], tf.gather(grads, rows))
        wholes = [
            tf.tensor_scatter_nd_update(whole, rows[:, None], block)
            for whole, block in zip(wholes, blocks, strict=True)
        ]
        with tf.control_dependencies(wholes):
            return start + size, wholes, after

    start = 0, tensors, scalars
    _, results, after = tf.while_loop(has_more, next_block, start, parallel_iterations=1)
    return [result[:count] for result in results], after
