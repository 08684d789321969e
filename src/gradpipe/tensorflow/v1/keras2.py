"""Training tables with the optimizers of Keras 2 (``tf_keras``), the legacy ones too."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.keras_base.placeholder import Refused
from gradpipe.keras_base.training.row_stepper import settings_of
from gradpipe.keras_base.training.stock_settings import CLIPS, clips_of
from gradpipe.optim import formulas
from gradpipe.pipeline.dispatch import uses_kernel
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.host.jobs import RowState
from gradpipe.tensorflow.graph import (
    GraphOptimizer,
    Tensor,
    Variable,
    callback,
    in_session_graph,
    plain_python,
    whole_step,
)
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.owners import owner_of
from gradpipe.tensorflow.training.pairs import Pair, from_pairs, process_pairs
from gradpipe.tensorflow.training.row_stepper import RowStepper
from gradpipe.tensorflow.training.variables import raw

from .slots import TableSlots
from .training import KernelRecipe, introduce_owner, split_off_tables


def is_keras_2(optimizer: object) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(optimizer).__mro__)


def _is_legacy(optimizer: GraphOptimizer) -> bool:
    """Tell the optimizers of ``tf_keras.optimizers.legacy`` from the newer ones."""
    return hasattr(optimizer, "_decayed_lr")


def _config_without_clips(optimizer: GraphOptimizer) -> Json:
    """Ask a copy that has plain numbers, since only a session could read a graph's variables."""
    attributes = {**vars(optimizer), "_learning_rate": 0.1}
    if _is_legacy(optimizer):
        attributes["_hyper"] = {**optimizer._hyper, "learning_rate": 0.1}
        for name, value in attributes["_hyper"].items():
            if in_session_graph() and isinstance(value, tf.Variable):
                attributes["_hyper"][name] = float(tf.get_static_value(value.initial_value))
    plain = object.__new__(optimizer.stock)
    object.__setattr__(plain, "__dict__", attributes)
    return {key: value for key, value in plain.get_config().items() if key not in CLIPS}


class _Keras3Variable:
    """Gives a variable of a Keras 2 optimizer the attributes that `RowStepper` reads."""

    def __init__(self, variable: Variable, trained_name: str) -> None:
        # A slot is called "Adam/m/rows:0" or "rows/m:0", where "rows" is what it belongs to.
        parts = variable.name.removesuffix(":0").split("/")
        self.name = [part for part in parts if part != trained_name][-1]
        self.value = variable
        self.dtype = variable.dtype
        self.numpy = variable.numpy
        self.assign = variable.assign


class _Keras3Optimizer:
    """Gives a class of Keras 2 optimizers, and its config, the methods that `RowStepper` calls."""

    def __init__(self, kind: Any, config: Json, **_: object) -> None:
        self._kind = kind
        self._config = config
        self.weight_decay = config.get("weight_decay")

    def get_config(self) -> Json:
        return {"kind": self._kind, "config": self._config}

    @classmethod
    def from_config(cls, config: Json) -> _Keras3Optimizer:
        return cls(**config)

    def build(self, variables: Sequence[Variable]) -> None:
        """Make the real optimizer, with slots for the one variable that it is given."""
        (scratch,) = variables
        overrides = {
            "learning_rate": 0.1,  # Any number, unlike a schedule, makes the rate assignable.
            "weight_decay": self.weight_decay,
            "jit_compile": False,
            "use_ema": False,
        }
        config = {key: overrides.get(key, value) for key, value in self._config.items()}
        self._inner = self._kind.from_config(config)
        if _is_legacy(self._inner):
            self._inner._create_all_weights([raw(scratch)])
        else:
            self._inner.build([raw(scratch)])
        state = list(self._inner.variables())
        if hasattr(self._inner, "_u_product"):  # Nadam does not list it.
            state.append(self._inner._u_product)
        self.variables = [_Keras3Variable(variable, scratch.name) for variable in state]

    @property
    def learning_rate(self) -> Tensor:
        """Always None: `RowStepper` only assigns the rate."""
        return None

    @learning_rate.setter
    def learning_rate(self, rate: Tensor) -> None:
        self._inner.learning_rate.assign(rate)

    def apply(self, grads: Sequence[Tensor], variables: Sequence[Variable]) -> None:
        raw_variables = [raw(variable) for variable in variables]
        self._inner._u_product_counter = 0  # Each block is the first of a step, for Nadam.
        self._inner.apply_gradients(zip(grads, raw_variables, strict=True))


class _SessionStepper(RowStepper):
    """Its clone lives outside the session's graph, so no checkpoint has the clone's variables."""

    def _build(self, optimizer: Any, decay: bool) -> None:
        with tf.__internal__.eager_context.eager_mode():
            super()._build(optimizer, decay)
        self._eager_step = self.step
        self._turn = threading.Lock()  # A session updates its tables side by side.
        self.step = self._step_from_graph

    def _step_from_graph(
        self, tensors: list[Tensor], grads: Tensor, scalars: Tensor, rate: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        def step(grads: Any, scalars: Any, rate: Any, *columns: Any) -> list[Any]:
            with self._turn, tf.__internal__.eager_context.eager_mode():
                given = tf.nest.map_structure(tf.constant, (list(columns), grads, scalars, rate))
                return [result.numpy() for result in tf.nest.flatten(self._eager_step(*given))]

        dtypes = [*(tensor.dtype for tensor in tensors), tf.float64]
        *results, after = callback(step, [grads, scalars, rate, *tensors], dtypes)
        for result, tensor in zip(results, tensors, strict=True):
            result.set_shape(tensor.shape)
        return results, after


class _TableTraining:
    """What an optimizer needs to train tables, in a plain object that Keras does not track."""

    def __init__(self, original: GraphOptimizer, write_back: str | None) -> None:
        self.original = original
        self.write_back = write_back
        self.steppers: dict[object, RowStepper] = {}
        self.slots = TableSlots()


class _TrainsTables:
    """A mix-in that goes before a Keras 2 optimizer's own class, which is ``stock``.

    An instance shares its ``__dict__`` with the user's optimizer, so both have the same settings
    and state. Only ``_training`` is not shared, which is why it is in ``__slots__``.
    """

    __slots__ = ("_training",)
    stock: type
    _training: _TableTraining

    def _clip_gradients(self, grads: Tensor) -> Tensor:
        """Do nothing, since `apply_gradients` has clipped tables and weights together."""
        return grads

    _transform_gradients = _clip_gradients  # The legacy optimizers' name for it.

    def _read_setting(self: Any, name: str) -> Tensor:
        return self._get_hyper(name, dtype=tf.float32) if _is_legacy(self) else getattr(self, name)

    def _kernel_recipe(self: Any, decay: float) -> KernelRecipe:
        """Read the settings that follow the rate. A user's subclass gets no kernel."""
        is_stock = self.stock.__module__.startswith("tf_keras.")
        kind = self.stock.__name__ if is_stock else None
        if kind == "SGD":
            sgd = partial(formulas.sgd, nesterov=self.nesterov, rate_inside=True, decay=decay)
            settings = [self._read_setting("momentum")]
            return KernelRecipe(settings, lambda lr, momentum: sgd(lr, momentum=momentum))
        if kind == "Adagrad":
            if _is_legacy(self):
                options = {"initial": self._initial_accumulator_value, "eps": self.epsilon}
            else:
                options = {"initial": self.initial_accumulator_value, "eps_inside": self.epsilon}
            return KernelRecipe([], partial(formulas.adagrad, decay=decay, **options))
        if kind in ("Adam", "AdamW"):
            adam = partial(formulas.adam, raw_eps=self.epsilon, amsgrad=self.amsgrad, decay=decay)
            return KernelRecipe([self._read_setting("beta_1"), self._read_setting("beta_2")], adam)
        return KernelRecipe([], None)

    def _scheduled_rate(self: Any) -> Tensor:
        """Return this step's rate, without the ``decay`` that a legacy optimizer applies to it."""
        rate = self._get_hyper("learning_rate") if _is_legacy(self) else self._learning_rate
        if callable(rate):
            rate = rate(self.iterations)
        return tf.cast(rate, tf.float32)

    def _table_updates(
        self: Any, pairs: list[Pair], turn: tables.Turn, ops: TensorFlowBackend
    ) -> list[tables.Update]:
        """Describe each table's update: by a kernel if it has one, or else by the optimizer."""
        grads, _ = from_pairs(pairs, ops)
        rate = self._scheduled_rate()
        slots = self._training.slots
        updates: list[tables.Update] = []
        for entry in grads.entries():
            table = entry.parameter
            decay = keras_quirks.weight_decay_of(self, raw(table.native))
            settings, make_formula = self._kernel_recipe(decay)
            if uses_kernel(table, make_formula is not None):
                decayed_rate = self._decayed_lr(tf.float32) if _is_legacy(self) else rate
                settings = [decayed_rate, *settings]
                slots.add_kernel_slots(table.native, make_formula, len(settings))
                updates.extend(tables.by_formula([entry], ops, settings, make_formula))
            else:
                stepper = self._stepper_for(entry, bool(decay))
                slots.add_stepped_slots(table.native, stepper.slots)
                on_rows = stepper.for_table(
                    RowState(self.stock.__name__, stepper.slots, stepper.scalars), rate
                )
                updates.append(tables.by_optimizer(entry, turn, ops, on_rows))
        return updates

    def _stepper_for(self: Any, entry: Entry, decays: bool) -> RowStepper:
        """Return a copy of this optimizer that runs on a table's rows, or refuse the table."""

        def refusal(reason: str) -> TypeError:
            return TypeError(
                f"{self.stock.__name__} cannot train the table {entry.parameter.name}: {reason}. "
                "Use one of tf.compat.v1.train, or give the table its own rule."
            )

        steppers = self._training.steppers
        row_shape = entry.parameter.shape[1:]
        key = (row_shape, decays, *settings_of(self).items())
        if key not in steppers:
            with tf.init_scope():
                adapted = _Keras3Optimizer(self.stock, _config_without_clips(self))
            kind = _SessionStepper if in_session_graph() else RowStepper
            steppers[key] = kind(adapted, row_shape, "float32", decays)
        if steppers[key].refusal:
            raise refusal(steppers[key].refusal)
        return steppers[key]

    def _refuse_unsupported_settings(self: Any) -> None:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1 or getattr(self, "use_ema", False):
            raise Refused(
                "With a Keras 2 optimizer, tables train on one replica, and without use_ema. For a "
                "strategy, use Keras 3 and gradpipe.tensorflow.Optimizer."
            )
        if getattr(self, "gradient_transformers", None):
            raise Refused(
                "The optimizer's gradient_transformers would miss its tables. Remove them, and "
                "change the gradients before apply_gradients."
            )

    @plain_python
    def apply_gradients(
        self: Any, grads_and_vars: Iterable[Pair], *args: object, **kwargs: object
    ) -> Any:
        pairs = list(grads_and_vars)
        original = self._training.original
        owner = owner_of(original)
        introduce_owner(pairs, owner)
        if not owner.stores:
            return original.apply_gradients(pairs, *args, **kwargs)
        self._refuse_unsupported_settings()
        ops = TensorFlowBackend()
        clips = clips_of(self)
        if clips:
            pairs = process_pairs(pairs, clips)
        table_pairs, dense_pairs = split_off_tables(pairs)
        with whole_step():
            if _is_legacy(self):  # Its count and its settings are variables only after this.
                with tf.init_scope():
                    self._create_hypers()
                    if dense_pairs:
                        self._create_all_weights([variable for _, variable in dense_pairs])
            turn = tables.Turn(owner, self.iterations)
            updates = self._table_updates(table_pairs, turn, ops)
            tables.apply([(turn, updates)], ops, self._training.write_back)
            with tf.control_dependencies(ops.effects.pending):
                if updates and all(grad is None for grad, _ in dense_pairs):
                    return self.iterations.assign_add(1)
                return self.stock.apply_gradients(self, dense_pairs, *args, **kwargs)

    def get_slot_names(self: Any) -> list[str]:
        dense_names = self.stock.get_slot_names(self) if _is_legacy(self) else []
        return list(dict.fromkeys([*dense_names, *self._training.slots.names]))

    def get_slot(self: Any, var: Variable, slot_name: str) -> Any:
        get_dense_slot = partial(self.stock.get_slot, self) if _is_legacy(self) else None
        return self._training.slots.find(var, slot_name, get_dense_slot)


@cache
def _subclass(stock: type) -> Any:
    return type(stock.__name__, (_TrainsTables, stock), {"stock": stock})


def for_keras_2(optimizer: GraphOptimizer, write_back: str | None) -> GraphOptimizer:
    """Make an optimizer that also trains tables, and shares the given one's settings and state.

    It is of a subclass, since ``compile`` takes no wrapper.
    """
    original = optimizer._training.original if isinstance(optimizer, _TrainsTables) else optimizer
    stock: type = type(original)
    twin = object.__new__(_subclass(stock))
    object.__setattr__(twin, "__dict__", vars(original))
    object.__setattr__(twin, "_training", _TableTraining(original, write_back))
    return twin
