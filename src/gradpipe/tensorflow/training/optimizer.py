"""The Keras optimizer wrapper."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.config import from_config, to_config
from gradpipe.common.saved import Json
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.ledger import Step
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, Variable, in_xla, plain_python
from gradpipe.tensorflow.saving.keras_files import Saved, supplied, unpacked

from .core import OptimizerCore
from .stock_settings import CLIPS, members_of

_SETTINGS = (
    *("weight_decay", "use_ema", "ema_momentum", "ema_overwrite_frequency"),
    *("gradient_accumulation_steps", *CLIPS),
)
_FIXED = "model", "lazy", "loss_scaling", "initial_scale", "dynamic_growth_steps"


class _Unstated(int):
    """The default weight: 1, or in ``fit`` the batch's share of a full one."""


_ONE = _Unstated(1)


def _batch_size(data: Any) -> Tensor | None:
    first: Any = next((item for item in keras.tree.flatten(data) if item is not None), None)
    return tf.shape(first)[0] if tf.is_tensor(first) and first.shape.rank else None


def _check_inner(optimizer: keras.optimizers.Optimizer) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer) or isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass a Keras optimizer that is not "
            "wrapped yet, such as keras.optimizers.Adam()."
        )


@keras.saving.register_keras_serializable("gradpipe")
class Optimizer(keras.optimizers.LossScaleOptimizer):
    """Runs gradient processors before any Keras optimizer, and lets it train tables.

    It does its own loss scaling, and is a ``LossScaleOptimizer`` so that Keras adds no other.

    Args:
        optimizer: The optimizer to wrap, which may be a ``MultiOptimizer``. All that it offers is
            passed on. A ``LossScaleOptimizer`` lends its settings.
        processors: They run in this order, on dense, sparse and table gradients together.
        model: With it, parameters are named by their chain of layer names, not by their paths.
        lazy: Update only the touched rows of stock embeddings too, as those of tables are.
        loss_scaling: Whether `scale_loss` scales. By default it does under ``mixed_float16``.
        name: The optimizer's name in Keras.

    Example:
        >>> layer = gk.DynamicEmbedding(2, initializer=0.0)
        >>> optimizer = gk.Optimizer(keras.optimizers.SGD(1.0), [gp.GlobalNormClip(2.5)])
        >>> with tf.GradientTape() as tape:  # Or give it to model.compile.
        ...     loss = tf.reduce_sum(layer(["ann"], training=True) * [3.0, 4.0])
        >>> optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        >>> optimizer.last_step.global_norm, layer.table.lookup("ann").tolist()
        (5.0, [-1.5, -2.0])
    """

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
        self._core = core = OptimizerCore(optimizer, processors, model, lazy)
        core.loss_scale.enabled = loss_scaling
        if scaler is not None:
            core.loss_scale.enabled = loss_scaling is not False
            core.loss_scale.initial = scaler.initial_scale
            core.loss_scale.growth_steps = scaler.dynamic_growth_steps
        self._scales()
        self.saved_state = Saved(core.save, core.load)

    def __dir__(self) -> list[str]:
        """Hide from Keras, which saves what it finds here, what it must not save or read.

        The wrapped optimizer is part of this one's state, which loads before either is built.
        """
        hidden = "inner_optimizer", "last_step", "is_holding"
        return [name for name in super().__dir__() if name not in hidden]

    # The wrapped optimizer's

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

    # Loss scaling

    def _scales(self) -> bool:
        scale = self._core.loss_scale
        model = self._core.model
        policy = keras.config.dtype_policy() if model is None else model.dtype_policy
        if scale.enabled is None and policy.name == "mixed_float16":
            scale.enabled = True
        return bool(scale.enabled)

    @property
    def dynamic_scale(self) -> Any:
        """The variable that holds the loss scale, or None if the loss is not scaled."""
        return self._core.loss_scale.variable if self._scales() else None

    @plain_python
    def scale_loss(self, loss: Tensor) -> Any:
        """Multiply the loss by the loss scale. In a custom loop, call it inside the tape."""
        loss = self.inner_optimizer.scale_loss(loss)
        if not self._scales():
            return loss
        self._core.loss_scale.used = True
        return loss * tf.cast(self.dynamic_scale, loss.dtype)

    # The pipeline's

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

    @property
    def last_step(self) -> Step:
        """What the last `apply` or `flush` did. Read it outside ``tf.function``."""
        if not tf.executing_eagerly():
            raise RuntimeError(
                "last_step was read while tracing, when no step has run. Read it after the "
                "tf.function returns."
            )
        self._core.raise_kept()
        return self._core.pipeline.ledger.last_step

    def health(self) -> Health:
        """Each parameter's gradient size, clips and skips, with what looks wrong."""
        return self._core.pipeline.health()

    @plain_python
    def build(self, var_list: Sequence[Variable]) -> None:
        if not self.built:
            self._core.build(list(var_list))
            self.built = True

    @plain_python
    def apply(
        self,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        weight: Tensor = _ONE,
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
        roles = {processor.role for processor in self.processors}
        wants_batch_size = "window" in roles and weight is _ONE
        cannot_raise = "check" in roles and in_xla()
        fitting = quirks.running_train_step(self) if wants_batch_size or cannot_raise else None
        size = _batch_size(fitting.data) if fitting and wants_batch_size else None
        if size is None:
            self._core.step(list(grads), variables, weight, relative=False)
        else:
            self._core.step(list(grads), variables, size, relative=True)
        if fitting and cannot_raise:
            quirks.call_after_each_step(fitting.model, self._core.raise_kept)

    @plain_python
    def apply_gradients(self, grads_and_vars: Any, *, weight: Tensor = _ONE) -> Any:
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs], weight=weight)
        return self.iterations

    @plain_python
    def flush(self) -> None:
        """Apply a partly filled accumulation window. All workers call it together."""
        self._core.flush()

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End ``fit``. A partly filled window waits for the next, as Keras's own does."""
        self._core.raise_kept()
        self.inner_optimizer.finalize_variable_values(var_list)

    # Saving

    def save_own_variables(self, store: Any) -> None:
        store["state"] = np.frombuffer(self.saved_state.serialize(), np.uint8)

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
    def from_config(cls, config: Json, custom_objects: Any = None) -> Optimizer:
        scope = keras.saving.custom_object_scope(custom_objects)
        with scope if custom_objects else contextlib.nullcontext():
            inner = keras.optimizers.deserialize(config["optimizer"])
            processors = from_config(config["processors"], supplied)
        return cls._assemble(inner, processors, config)

    @classmethod
    def _assemble(
        cls, inner: keras.optimizers.Optimizer, processors: Any, config: Json
    ) -> Optimizer:
        optimizer = cls(inner, processors, lazy=config["lazy"], name=config["name"])
        core = optimizer._core
        scale = core.loss_scale
        scale.enabled, scale.initial, scale.growth_steps = config["loss_scale"]
        core.saved_names = config["names"]
        optimizer.set_write_back(config["write_back"])
        return optimizer

    def __deepcopy__(self, memo: dict[int, Any]) -> Optimizer:
        """Make a copy with the same state, for whichever variables it is then built for."""
        inner = type(self.inner_optimizer).from_config(self.inner_optimizer.get_config())
        copy = self._assemble(inner, self.processors, self._settings())
        copy._core.load(self._core.save())
        return copy

    # For the rest of gradpipe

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
