"""Training tables with the optimizers of Keras 2 (``tf_keras``), the legacy ones too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.optim import formulas
from gradpipe.pipeline.backend import Tensor
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.gradients import entries_of
from gradpipe.tables.stores.group import has_kernel
from gradpipe.tensorflow.graph import (
    GraphOptimizer,
    Variable,
    in_session_graph,
    plain_python,
    whole_step,
)
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.backend import TensorFlowBackend, raw
from gradpipe.tensorflow.training.owners import owner_of
from gradpipe.tensorflow.training.pairs import Pair, from_pairs, process_pairs
from gradpipe.tensorflow.training.row_stepper import RowStepper, settings_of
from gradpipe.tensorflow.training.stock_settings import CLIPS, clips_of
from gradpipe.tensorflow.weights.anchor import link_of
from gradpipe.tensorflow.weights.placeholder import Refused

from .slots import TableSlots


def is_keras_2(optimizer: object) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(optimizer).__mro__)


def _is_legacy(optimizer: GraphOptimizer) -> bool:
    return hasattr(optimizer, "_decayed_lr")


def _unclipped(optimizer: GraphOptimizer) -> Json:
    return {key: value for key, value in optimizer.get_config().items() if key not in CLIPS}


class _Held:
    """A variable, as `RowStepper` knows those of Keras 3."""

    def __init__(self, variable: Variable, stem: str) -> None:
        parts = [part for part in variable.name.removesuffix(":0").split("/") if part != stem]
        self.value, self.name, self.dtype = variable, parts[-1], variable.dtype
        self.numpy, self.assign = variable.numpy, variable.assign


class _AsKeras3:
    """An optimizer, as `RowStepper` knows those of Keras 3."""

    def __init__(self, kind: type, config: Json, **_: object) -> None:
        self._kind, self._config, self.weight_decay = kind, config, config.get("weight_decay")

    def get_config(self) -> Json:
        return {"kind": self._kind, "config": self._config}

    @classmethod
    def from_config(cls, config: Json) -> _AsKeras3:
        return cls(**config)

    def build(self, variables: Sequence[Variable]) -> None:
        changed = {"learning_rate": 0.1, "weight_decay": self.weight_decay}
        changed |= {"jit_compile": False, "use_ema": False}
        config = {key: changed.get(key, value) for key, value in self._config.items()}
        self._inner = inner = self._kind.from_config(config)  # type: ignore[attr-defined]
        (inner._create_all_weights if _is_legacy(inner) else inner.build)([raw(variables[0])])
        self.variables = [_Held(own, variables[0].name) for own in inner.variables()]

    learning_rate = property(
        lambda self: None, lambda self, rate: self._inner.learning_rate.assign(rate)
    )

    def apply(self, grads: Sequence[Tensor], variables: Sequence[Variable]) -> None:
        self._inner.apply_gradients(zip(grads, map(raw, variables), strict=True))


class _Tables:
    """What an optimizer needs to train tables, apart from it so that Keras does not track it."""

    def __init__(self, original: GraphOptimizer, write_back: str | None) -> None:
        self.original, self.write_back = original, write_back
        self.steppers: dict[object, RowStepper] = {}
        self.slots = TableSlots()


class _TrainsTables:
    """Goes before the optimizer's own class. All attributes but one are the original's."""

    __slots__ = ("_tables",)
    stock: type
    _tables: _Tables

    def _clip_gradients(self, grads: Tensor) -> Tensor:
        """Do nothing, since `apply_gradients` has clipped tables and weights together."""
        return grads

    _transform_gradients = _clip_gradients  # The legacy optimizers' name for it.

    def _formula(self: Any, decay: float) -> tuple[list[Tensor], tables.MakeFormula | None]:
        """Its settings after the rate, and its formula. A subclass may differ, so has none."""
        name, legacy = self.stock.__name__, _is_legacy(self)
        name = name if self.stock.__module__.startswith("tf_keras.") else None
        setting = partial(self._get_hyper, dtype=tf.float32) if legacy else partial(getattr, self)
        if name == "SGD":
            sgd = partial(formulas.sgd, nesterov=self.nesterov, rate_inside=True, decay=decay)
            return [setting("momentum")], lambda lr, momentum: sgd(lr, momentum=momentum)
        if name == "Adagrad":
            initial = getattr(self, "_" * legacy + "initial_accumulator_value")
            eps = {"eps" if legacy else "eps_inside": self.epsilon}
            return [], partial(formulas.adagrad, initial=initial, decay=decay, **eps)
        if name in ("Adam", "AdamW"):
            adam = partial(formulas.adam, raw_eps=self.epsilon, amsgrad=self.amsgrad, decay=decay)
            return [setting("beta_1"), setting("beta_2")], adam
        return [], None

    def _rate(self: Any) -> Tensor:
        """Before a legacy optimizer's ``decay``."""
        rate = self._get_hyper("learning_rate") if _is_legacy(self) else self._learning_rate
        return tf.cast(rate(self.iterations) if callable(rate) else rate, tf.float32)

    def _updates(
        self: Any, entries: Iterable[Entry], turn: tables.Turn, ops: TensorFlowBackend
    ) -> Iterator[tables.Update]:
        rate = self._rate()
        for entry in entries:
            store, decay = entry.parameter.store, getattr(self, "weight_decay", None) or 0.0
            decay = decay if decay and self._use_weight_decay(raw(entry.parameter.native)) else 0.0
            settings, formula = self._formula(decay)
            assert store is not None
            if has_kernel(store, formula):
                self._tables.slots.by_formula(entry.parameter.native, formula, 1 + len(settings))
                decayed = self._decayed_lr(tf.float32) if _is_legacy(self) else rate
                yield from tables.by_formula([entry], ops, [decayed, *settings], formula)
            else:
                stepper = self._stepper(entry, bool(decay))
                self._tables.slots.by_steps(entry.parameter.native, stepper.slots)
                yield tables.by_stepper(entry, turn, ops, self.stock.__name__, stepper, rate)

    def _stepper(self: Any, entry: Entry, decay: bool) -> RowStepper:
        refusal, key = (
            "in graph mode, only SGD, Adagrad and Adam do",
            (entry.parameter.shape[1:], decay, *settings_of(self).items()),
        )
        if not in_session_graph():
            if key not in self._tables.steppers:
                with tf.init_scope():
                    adapted = _AsKeras3(self.stock, _unclipped(self))
                self._tables.steppers[key] = RowStepper(
                    adapted, entry.parameter.shape[1:], "float32", decay
                )
            refusal = self._tables.steppers[key].refusal
        if refusal:
            raise TypeError(
                f"{self.stock.__name__} cannot train the table {entry.parameter.name}: {refusal}. "
                "Use one of tf.compat.v1.train, or give the table its own rule."
            )
        return self._tables.steppers[key]

    def _check_settings(self: Any) -> None:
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
        pairs, original = list(grads_and_vars), self._tables.original
        owner = owner_of(original)
        for link in filter(None, (link_of(variable) for _, variable in pairs)):
            link.add_owner(owner)
        if not owner.stores:
            return original.apply_gradients(pairs, *args, **kwargs)
        self._check_settings()
        ops = TensorFlowBackend()
        if clips := clips_of(self):
            pairs = process_pairs(pairs, clips)
        tabled = [(grad, variable) for grad, variable in pairs if link_of(variable)]
        dense = [(grad, variable) for grad, variable in pairs if not link_of(variable)]
        with whole_step():
            if _is_legacy(self):
                with tf.init_scope():
                    self._create_all_weights([variable for _, variable in dense])
            turn = tables.Turn(owner, self.iterations)
            updates = list(self._updates(entries_of(from_pairs(tabled, ops)[0]), turn, ops))
            tables.apply([(turn, updates)], ops, self._tables.write_back)
            with tf.control_dependencies(ops.effects.pending):
                if updates and all(grad is None for grad, _ in dense):
                    return self.iterations.assign_add(1)
                return self.stock.apply_gradients(self, dense, *args, **kwargs)

    def get_slot_names(self: Any) -> list[str]:
        own = self.stock.get_slot_names(self) if _is_legacy(self) else []
        return list(dict.fromkeys([*own, *self._tables.slots.names]))

    def get_slot(self: Any, var: Variable, slot_name: str) -> Any:
        return self._tables.slots.find(
            var, slot_name, partial(self.stock.get_slot, self) if _is_legacy(self) else None
        )


@cache
def _subclass(stock: type) -> Any:
    return type(stock.__name__, (_TrainsTables, stock), {"stock": stock})


def for_keras_2(optimizer: GraphOptimizer, write_back: str | None) -> GraphOptimizer:
    """One of a subclass, as ``compile`` requires, with the given one's settings and state."""
    original = optimizer._tables.original if isinstance(optimizer, _TrainsTables) else optimizer
    stock: type = type(original)
    twin = object.__new__(_subclass(stock))
    object.__setattr__(twin, "__dict__", vars(original))
    object.__setattr__(twin, "_tables", _Tables(original, write_back))
    return twin
