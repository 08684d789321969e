"""Training tables in graph mode, with TFRA's interface."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.optim import formulas
from gradpipe.pipeline.backend import Tensor
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.gradients import entries_of
from gradpipe.tables.stores.group import has_kernel
from gradpipe.tensorflow.distributed.workers import Reduced
from gradpipe.tensorflow.graph import Effects, GraphOptimizer, Variable, in_session_graph
from gradpipe.tensorflow.saving.keras_files import Saved
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.optimizer import Optimizer, set_write_back
from gradpipe.tensorflow.training.owners import owner_of
from gradpipe.tensorflow.training.pairs import Pair, from_pairs
from gradpipe.tensorflow.training.row_stepper import block_rows, in_blocks
from gradpipe.tensorflow.weights.anchor import link_of

from .coupling import coupling_operation
from .keras2 import for_keras_2, is_keras_2
from .optimizers import TABLES, Proxy, around, as_op, inner_of
from .slots import TableSlots

train = tf.compat.v1.train
_PROCESS_COUNTS = "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"


def _formula(optimizer: GraphOptimizer) -> tuple[list[Any], Callable[..., formulas.Formula] | None]:
    """A stock optimizer's settings, which may be tensors, and its formula given their values."""
    kind = type(optimizer)
    formula: Callable[..., formulas.Formula]
    if kind is train.GradientDescentOptimizer:
        names, formula = ["_learning_rate"], formulas.sgd
    elif kind is train.MomentumOptimizer:
        names, nesterov = ["_learning_rate", "_momentum"], optimizer._use_nesterov
        formula = lambda lr, momentum: formulas.sgd(lr, momentum=momentum, nesterov=nesterov)  # noqa: E731
    elif kind is train.AdagradOptimizer:
        names, formula = (
            ["_learning_rate"],
            partial(formulas.adagrad, initial=optimizer._initial_accumulator_value),
        )
    elif kind is train.AdamOptimizer:
        names = ["_lr", "_beta1", "_beta2", "_epsilon"]
        formula = lambda lr, beta1, beta2, eps: formulas.adam(lr, beta1, beta2, raw_eps=eps)  # noqa: E731
    else:
        return [], None
    settings = [getattr(optimizer, name) for name in names]
    return [setting() if callable(setting) else setting for setting in settings], formula


def _load_notice(optimizer: GraphOptimizer) -> Saved:
    """Make what tells the optimizer's tables that ``tf.train.Checkpoint`` has loaded it.

    Keras's optimizers show that by their count of steps, but these have none.
    """
    owner = owner_of(optimizer)
    notice = Saved(dict, lambda arrays: owner.resume_all())
    if isinstance(optimizer, train.Optimizer):
        optimizer._track_trackable(notice, TABLES, overwrite=True)
    return notice


class _TableTrainer(Proxy):
    def __init__(self, optimizer: GraphOptimizer, write_back: str | None) -> None:
        super().__init__(optimizer, "DynamicEmbeddingOptimizer")
        if not in_session_graph():
            self.track_tables(_load_notice(optimizer))
        self._write_back, self._tables = write_back, TableSlots()

    def get_slot(self, var: Variable, name: str) -> Tensor:
        return self._tables.find(var, name, super().get_slot)

    def get_slot_names(self) -> list[str]:
        return sorted({*super().get_slot_names(), *self._tables.names})

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1 and not isinstance(
            tf.distribute.get_replica_context(), Reduced
        ):
            raise ValueError(
                "Each replica would update the tables on its own. Wrap this in ZooOptimizer."
            )
        ops, owner = TensorFlowBackend(), owner_of(self._inner)
        pairs: list[Pair] = []
        tabled: list[Pair] = []
        for grad, variable in grads_and_vars:
            link = link_of(variable)
            (pairs if link is None else tabled).append((grad, variable))
            if link is not None:
                link.add_owner(owner)
        settings, formula = _formula(self._inner)
        fused, updates = [], []
        for entry in entries_of(from_pairs(tabled, ops)[0]):
            assert entry.parameter.store is not None
            if has_kernel(entry.parameter.store, formula):
                fused.append(entry)
                self._tables.by_formula(entry.parameter.native, formula, len(settings))
            else:
                updates.append(self._by_steps(entry, ops))
        updates += tables.by_formula(fused, ops, settings, formula)
        tables.apply([(tables.Turn(owner), updates)] if updates else [], ops, self._write_back)
        if any(grad is not None for grad, _ in pairs) or not updates:
            ops.effects.add(lambda: as_op(Proxy.apply_gradients(self, pairs, global_step)))
        elif global_step is not None:
            ops.effects.add(lambda: tf.compat.v1.assign_add(global_step, 1))
        if in_session_graph():
            with tf.init_scope():
                owner.variable_names = {variable.op.name for variable in self.variables()}
        return tf.group(ops.effects.pending, name=name)

    def _check_custom(self, table: str, variables: list[Variable]) -> None:
        """A user's optimizer runs on blocks of rows, so it must count nothing and couple none."""
        kind, names = type(self._inner).__name__, self.get_slot_names()
        slots = {id(self.get_slot(v, n)) for v in tf.compat.v1.global_variables() for n in names}
        if not hasattr(self._inner, "get_slot") or any(
            id(v) not in slots for v in self.variables()
        ):
            raise TypeError(
                f"{kind} cannot train the table {table} in graph mode: it keeps state outside "
                "its slots. Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
            )
        with tf.init_scope():
            operation = coupling_operation(self._inner, variables)
        if operation is not None:
            raise TypeError(
                f"{kind} cannot train the table {table}: it would see only the touched rows, but "
                f"its {operation} operation may make one row's update depend on the others. Give "
                "the table its own rule, such as rule=gp.rules.Adam(1e-3)."
            )

    def _by_steps(self, entry: Entry, ops: TensorFlowBackend) -> tables.Update:
        """Run the optimizer itself on a scratch variable, through which the rows pass."""
        optimizer, kind = self._inner, type(self._inner)
        with tf.init_scope():
            shape = block_rows(entry.parameter.shape[1:]), entry.parameter.shape[1]
            scratch = tf.Variable(tf.zeros(shape), trainable=False, name="gradpipe_rows")
            # This operation is never run. Building it makes the slots.
            optimizer.apply_gradients([(tf.zeros(shape), scratch)])
        slots = {name: self.get_slot(scratch, name) for name in self.get_slot_names()}
        slots = {name: slot for name, slot in slots.items() if slot is not None}
        variables = [scratch, *slots.values()]
        if getattr(train, kind.__name__, None) is not kind:
            self._check_custom(entry.parameter.name, variables)
        firsts = {name: slot.initial_value[0] for name, slot in slots.items()}
        self._tables.by_steps(entry.parameter.native, firsts)

        def step_block(tensors: list[Tensor], grads: Tensor) -> tuple[list[Tensor], Tensor]:
            order = Effects()
            for variable, value in zip(variables, tensors, strict=True):
                order.add(partial(variable.assign, value, read_value=False))
            order.add(lambda: as_op(optimizer.apply_gradients([(grads, scratch)])))
            results = [order.add(variable.read_value) for variable in variables]
            return results, tf.zeros(1, tf.float64)

        def step(tensors: list[Tensor], grads: Tensor, scalars: Tensor, new: Tensor) -> Any:
            pairs = zip(firsts.values(), tensors[1:], strict=True)
            state = [tf.where(new, first, held) for first, held in pairs]
            return in_blocks(step_block, [tensors[0], *state], grads, scalars)

        turn = tables.Turn(owner_of(optimizer))
        return tables.by_steps(entry, turn, ops, kind.__name__, dict.fromkeys(slots), [0], step)


def DynamicEmbeddingOptimizer(
    self: GraphOptimizer, bp_v2: bool | None = None, synchronous: bool = False
) -> Any:
    """An optimizer like the given one, which also trains tables and keeps their slots in them.

    Args:
        self: An optimizer of graph mode, Keras 2 or Keras 3, under TFRA's name for this argument.
            Its class is not changed, so use the result.
        bp_v2: On a `RedisTable`, True writes back deltas, False overwrites, and None follows the
            table. A local table loses no update either way.
        synchronous: It is ignored in one process.

    Example:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     users = v1.get_variable("users", dim=2)
        ...     loss = tf.reduce_sum(v1.embedding_lookup(users, [7, 7]))
        ...     sgd = tf.compat.v1.train.GradientDescentOptimizer(0.5)
        ...     train = v1.DynamicEmbeddingOptimizer(sgd).minimize(loss)
        ...     session.run(tf.compat.v1.global_variables_initializer())
        ...     _ = session.run(train)
        ...     print(session.run(users.lookup(7)))
        [-1. -1.]
    """
    optimizer = self
    checks.choice("bp_v2", bp_v2, (None, True, False))
    if synchronous and max(int(os.environ.get(name, 1)) for name in _PROCESS_COUNTS) > 1:
        raise ValueError(
            "synchronous=True means Horovod, which gradpipe does not use, so the workers would "
            "drift apart. Use MultiWorkerMirroredStrategy, with gradpipe.tensorflow.ShardedTable."
        )
    write_back = None if bp_v2 is None else "delta" if bp_v2 else "overwrite"
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return _for_keras(optimizer, write_back)
    if is_keras_2(optimizer):
        return for_keras_2(optimizer, write_back)
    if isinstance(optimizer, _TableTrainer):
        return _TableTrainer(inner_of(optimizer), write_back)
    if isinstance(optimizer, Proxy):  # Its processors must see the tables' gradients too.
        return around(optimizer, DynamicEmbeddingOptimizer(inner_of(optimizer), bp_v2))
    return _TableTrainer(optimizer, write_back)


def _for_keras(optimizer: GraphOptimizer, write_back: str | None) -> Optimizer:
    wrapper = copy.deepcopy(optimizer) if isinstance(optimizer, Optimizer) else Optimizer(optimizer)
    set_write_back(wrapper, write_back)
    return wrapper
