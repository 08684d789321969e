"""What the Keras optimizer wrapper is on every back end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from gradpipe.common.config import from_config, to_config
from gradpipe.common.saved import Json
from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import Tensor, Variable
from gradpipe.keras_base.saving.links import packed, supplied, unpacked
from gradpipe.keras_base.training.stock_settings import CLIPS, members_of
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.processor import GradientProcessor

_SETTINGS = (
    *("weight_decay", "use_ema", "ema_momentum", "ema_overwrite_frequency"),
    *("gradient_accumulation_steps", *CLIPS),
)
_FIXED = "model", "lazy", "loss_scaling", "initial_scale", "dynamic_growth_steps"


class _Unstated(int):
    """The default weight: 1, or in ``fit`` the batch's share of a full one."""


ONE = _Unstated(1)


def _check_inner(optimizer: keras.optimizers.Optimizer) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer) or isinstance(
        optimizer, BaseOptimizer
    ):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass a Keras optimizer that is not "
            "wrapped yet, such as keras.optimizers.Adam()."
        )


def _batch_size(data: Any) -> Tensor | None:
    first: Any = next((item for item in keras.tree.flatten(data) if item is not None), None)
    has_rows = keras.ops.is_tensor(first) and getattr(first.shape, "rank", 1) and len(first.shape)
    return keras.ops.shape(first)[0] if has_rows else None


class BaseOptimizer(keras.optimizers.LossScaleOptimizer):
    core_class: ClassVar[Any]
    built: bool

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        processors: Iterable[GradientProcessor] = (),
        *,
        model: keras.Model = None,
        lazy: bool = False,
        loss_scaling: bool | None = None,
        name: str | None = None,
    ) -> None:
        optimizer = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
        scaler = optimizer if type(optimizer) is keras.optimizers.LossScaleOptimizer else None
        optimizer = optimizer if scaler is None else scaler.inner_optimizer
        _check_inner(optimizer)
        if model is not None and not isinstance(model, keras.layers.Layer):
            raise TypeError(f"model is a {type(model).__name__}. Pass the Keras model itself.")
        keras.optimizers.Optimizer.__init__(self, learning_rate=0.0, name=name)
        for setting in _SETTINGS:  # So that the wrapped optimizer's show through.
            object.__delattr__(self, setting)
        self._core = core = self.core_class(optimizer, processors, model, lazy)
        core.loss_scale.enabled = loss_scaling
        if scaler is not None:
            core.loss_scale.enabled = loss_scaling is not False
            core.loss_scale.initial = scaler.initial_scale
            core.loss_scale.growth_steps = scaler.dynamic_growth_steps
        self._scales()
        self._connect()

    def _connect(self) -> None:
        """Show the state to a back end's own way of saving, if it has one."""

    def __dir__(self) -> list[str]:
        """Hide from Keras, which saves what it finds here, what it must not save or read.

        The wrapped optimizer is part of this one's state, which loads before either is built.
        """
        hidden = "inner_optimizer", "last_step", "is_holding", "core"
        return [name for name in super().__dir__() if name not in hidden]

    @property
    def inner_optimizer(self) -> Any:
        return self._core.optimizer

    @property
    def variables(self) -> list[Any]:
        return self.inner_optimizer.variables

    def set_weights(self, weights: Tensor) -> None:
        self.inner_optimizer.set_weights(weights)
        self._core.updater.resume({})

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Any = None
    ) -> None:
        for member in self._members():
            member.exclude_from_weight_decay(var_list, var_names)

    def _members(self) -> list[keras.optimizers.Optimizer]:
        return members_of(self.inner_optimizer)

    def _lends(self, name: str) -> bool:
        """Say whether an attribute is one that only the wrapped optimizer has."""
        if name.startswith("_") or "_core" not in vars(self):
            return False
        is_the_wrappers = hasattr(type(self), name) or name in vars(self)
        return not is_the_wrappers and hasattr(self.inner_optimizer, name)

    def __getattr__(self, name: str) -> Any:
        if self._lends(name):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Tensor) -> None:
        ready = "_core" in vars(self)
        if name == "loss_scale_factor" and ready:  # As an optimizer around this one does.
            raise ValueError(
                "gradpipe's Optimizer must be the outermost, since it scales the loss itself and "
                "must see all gradients. Put the MultiOptimizer or LossScaleOptimizer inside it."
            )
        if ready and name in _FIXED:
            raise AttributeError(
                f"{name} is fixed when the optimizer is created, so assigning it would change "
                "nothing. Make a new Optimizer around optimizer.inner_optimizer."
            )
        if ready and name in _SETTINGS and self.inner_optimizer not in self._members():
            raise AttributeError(
                f"A MultiOptimizer ignores its own {name}. Set it on each of optimizer.optimizers."
            )
        if self._lends(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _scales(self) -> bool:
        scale = self._core.loss_scale
        model = self._core.model
        policy = keras.config.dtype_policy() if model is None else model.dtype_policy
        if scale.enabled is None and policy.name == "mixed_float16":
            scale.enabled = True
        return bool(scale.enabled)

    @property
    def processors(self) -> list[GradientProcessor]:
        """The processors, in order. The list may be changed between updates.

        A ``tf.function`` that was traced before then raises. ``fit`` goes on, given ``model=``.
        """
        return self._core.pipeline.processors

    @processors.setter
    def processors(self, processors: Iterable[GradientProcessor]) -> None:
        self._core.set_processors(processors)

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        return self._core.pipeline.ledger.updates

    def health(self) -> Health:
        """Each parameter's gradient size, clips and skips, with what looks wrong."""
        return self._core.pipeline.health()

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End ``fit``. A partly filled window waits for the next, as Keras's own does."""
        self._core.raise_kept()
        self.inner_optimizer.finalize_variable_values(var_list)

    def save_own_variables(self, store: Any) -> None:
        store["state"] = packed(self._core.save())

    def load_own_variables(self, store: Any) -> None:
        if "state" in list(store.keys()):
            state = unpacked(np.asarray(store["state"]).tobytes())
            self._core.load(state, optional=True)
        else:  # A stock optimizer's, or none.
            self.inner_optimizer.load_own_variables(store)

    def get_config(self) -> Json:
        return {**self._settings(), "processors": to_config(list(self.processors), "processors")}

    def _settings(self) -> Json:
        core = self._core
        scale = core.loss_scale
        variables = [parameter.native for parameter in core.parameters]
        variables = variables or getattr(core.model, "trainable_variables", [])
        self._scales()
        return {
            "name": self.name,
            "optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "lazy": core.updater.lazy,
            "loss_scale": [scale.enabled, scale.initial, scale.growth_steps],
            "names": core.names(variables) if variables else list(core.saved_names),
            "write_back": core.updater.write_back,
        }

    @classmethod
    def from_config(cls, config: Json, custom_objects: Any = None) -> Self:
        scope = keras.saving.custom_object_scope(custom_objects)
        with scope if custom_objects else contextlib.nullcontext():
            inner = keras.optimizers.deserialize(config["optimizer"])
            processors = from_config(config["processors"], supplied)
        return cls._assemble(inner, processors, config)

    @classmethod
    def _assemble(cls, inner: keras.optimizers.Optimizer, processors: Any, config: Json) -> Self:
        optimizer = cls(inner, processors, lazy=config["lazy"], name=config["name"])
        core = optimizer._core
        scale = core.loss_scale
        scale.enabled, scale.initial, scale.growth_steps = config["loss_scale"]
        core.saved_names = config["names"]
        optimizer.set_write_back(config["write_back"])
        return optimizer

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Make a copy with the same state, for whichever variables it is then built for."""
        inner = type(self.inner_optimizer).from_config(self.inner_optimizer.get_config())
        copy = self._assemble(inner, self.processors, self._settings())
        copy._core.load(self._core.save())
        return copy

    def set_write_back(self, write_back: str | None) -> None:
        """Override how a `RedisTable` takes this optimizer's updates.

        :meta private:
        """
        self._core.updater.write_back = write_back

    @property
    def is_holding(self) -> bool:
        """Whether a window is partly filled, or may have been loaded so.

        :meta private:
        """
        return self._core.pipeline.holding or not self._core.pipeline.stages

    def scale_loss(self, loss: Tensor) -> Any:
        """Multiply the loss by the loss scale. In a custom loop, call it inside the tape."""
        loss = self.inner_optimizer.scale_loss(loss)
        if not self._scales():
            return loss
        self._core.loss_scale.used = True
        return loss * keras.ops.cast(self.dynamic_scale, loss.dtype)

    def build(self, var_list: Sequence[Variable]) -> None:
        if not self.built:
            self._core.build(list(var_list))
            self.built = True

    def apply(
        self,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        weight: Tensor = ONE,
    ) -> None:
        """Run the processors, and update unless one of them holds or skips the step.

        ``weight`` is the number of examples or tokens that the gradients' mean loss is over. In
        ``fit``, `Accumulate` weighs each batch by its size unless one is given.
        """
        if trainable_variables is None and not self.built:
            raise ValueError(
                "The optimizer does not know its variables yet. Pass trainable_variables, or "
                "call optimizer.build(variables) first."
            )
        if trainable_variables is None:
            trainable_variables = [parameter.native for parameter in self._core.parameters]
        variables = list(trainable_variables)
        self.build(variables)
        has_window = any(processor.role == "window" for processor in self.processors)
        fitting = quirks.running_train_step(self) if has_window and weight is ONE else None
        size = None if fitting is None else _batch_size(fitting.data)
        if size is None:
            self._core.step(list(grads), variables, weight, relative=False)
        else:
            self._core.step(list(grads), variables, size, relative=True)

    def apply_gradients(self, grads_and_vars: Any, *, weight: Tensor = ONE) -> Any:
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs], weight=weight)
        return self.iterations

    def flush(self) -> None:
        """Apply a partly filled accumulation window. All workers call it together."""
        self._core.flush()

    @property
    def core(self) -> Any:
        """:meta private:"""
        return self._core
