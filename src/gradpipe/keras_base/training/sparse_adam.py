"""The settings and state of ``SparseAdam``. Each back end adds its update."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras

from gradpipe.common import checks
from gradpipe.common.saved import Json
from gradpipe.keras_base.common import Tensor, Variable

_SETTINGS = ("learning_rate", "beta_1", "beta_2")
_WIDEST = "float64" if keras.backend.backend() == "tensorflow" else "float32"


def _as_setting(value: object) -> object:
    """Wrap a tensor in a function, since Keras would take a variable for one of its own."""
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    return functools.partial(present_value, value) if is_tensor else value


def present_value(setting: Tensor) -> Tensor:
    """Read a setting that is a number, a tensor, a variable or a function of no arguments."""
    value = setting() if callable(setting) else setting
    return value if isinstance(value, float | int) else keras.ops.cast(value, _WIDEST)


class BaseSparseAdam(keras.optimizers.Adam):
    loss_scale_factor: float | None

    def __init__(self, *args: Any, bias_correction: str = "global", **kwargs: Any) -> None:
        kwargs |= {name: _as_setting(kwargs[name]) for name in _SETTINGS if name in kwargs}
        super().__init__(*map(_as_setting, args[:3]), *args[3:], **kwargs)
        betas = [0 if callable(beta) else beta for beta in (self.beta_1, self.beta_2)]
        checks.adam("SparseAdam", betas, bias_correction)
        if self.gradient_accumulation_steps:
            raise ValueError(
                "gradient_accumulation_steps would make sparse gradients dense. Use "
                "gradpipe.keras.Optimizer(SparseAdam(...), [gp.Accumulate(steps)])."
            )
        self.bias_correction = bias_correction
        self._scale = self.loss_scale_factor  # `apply` unscales, since Keras's way is dense.
        self.loss_scale_factor = None

    def build(self, var_list: Sequence[Variable]) -> None:
        if self.built:
            return
        super().build(var_list)
        if self.bias_correction == "per_row":
            self._row_steps = [
                self.add_variable(tuple(v.shape)[:1], dtype="float32", name=f"row_steps_{number}")
                for number, v in enumerate(var_list)
            ]

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self._scale is None else loss * self._scale

    def _clip_gradients(self, grads: Any) -> Any:
        return grads  # `apply` has, since the stock way neither merges ids nor stays sparse.

    def _apply_weight_decay(self, variables: Any) -> None:
        """`update_step` decays what it updates."""

    def get_config(self) -> Json:
        extra: Json = {"bias_correction": self.bias_correction, "loss_scale_factor": self._scale}
        for name in ("beta_1", "beta_2"):
            extra[name] = float(present_value(getattr(self, name)))
        if not inspect.ismethod(self._learning_rate):  # Some releases save it by its name alone.
            with contextlib.suppress(TypeError):
                return {**super().get_config(), **extra}
        # Keras cannot save this function, so the rate that it gives now is.
        twin: BaseSparseAdam = object.__new__(BaseSparseAdam)
        twin.__dict__.update(self.__dict__, _learning_rate=None)
        rate = float(present_value(self._learning_rate))
        return {**super(BaseSparseAdam, twin).get_config(), **extra, "learning_rate": rate}
