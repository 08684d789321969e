"""Running any element-wise Keras optimizer, unmodified, on gathered rows and their state."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import keras
import numpy as np
from numpy import ndarray

from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import Tensor, outside
from gradpipe.keras_base.training.stock_settings import CLIPS
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.host.jobs import block_rows, couples_rows

_SCRATCH = "gradpipe_rows"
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


class BaseRowStepper:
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

    def _couples_rows(self, random: np.random.Generator) -> bool:
        def step(columns: list[ndarray], grads: ndarray, scalars: ndarray) -> Any:
            grads = keras.ops.convert_to_tensor(grads, self._dtype)
            columns, scalars = self._step_block(columns, grads, scalars)
            return [keras.ops.convert_to_numpy(column) for column in columns], np.array(scalars)

        shape = self._block, *self._shape
        return couples_rows(step, shape, self.slots.values(), np.array(self.scalars), random)

    def _trace(self) -> None:
        """Make a graph of the step with the present settings, on a back end that needs one."""

    def _step_block(self, tensors: list[Tensor], grads: Tensor, scalars: Tensor) -> Any:
        """Return a block's rows and each slot after one step, and the scalars after it."""
        raise NotImplementedError


class RowSteppers:
    """One optimizer's steppers: one for each shape and type of row, with or without decay.

    Args:
        weight_of: Gives the variable by which the optimizer knows a parameter.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        kind: type[BaseRowStepper],
        weight_of: Callable[[Parameter], Any] = attrgetter("native"),
    ) -> None:
        self._weight_of = weight_of
        self._optimizer = optimizer
        self._kind = kind
        self._made: dict[tuple[object, ...], Any] = {}

    def _made_for(self, parameter: Parameter) -> Any:
        decays = bool(quirks.weight_decay_of(self._optimizer, self._weight_of(parameter)))
        key = parameter.shape[1:], parameter.dtype, decays
        if key not in self._made:
            self._made[key] = self._kind(self._optimizer, *key)
        return self._made[key]

    def refusal(self, parameter: Parameter) -> str | None:
        """Say why the optimizer cannot work on this parameter's rows, if it cannot."""
        return self._made_for(parameter).refusal

    def stepper(self, parameter: Parameter) -> Any:
        """Return a parameter's stepper, which has no `refusal`, with the present settings."""
        stepper = self._made_for(parameter)
        stepper.follow(self._optimizer)
        return stepper
