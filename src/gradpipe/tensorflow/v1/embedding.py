"""Training tables in graph mode, with TFRA's interface."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.optim import formulas
from gradpipe.pipeline.dispatch import uses_kernel
from gradpipe.pipeline.entries import Entry
from gradpipe.tensorflow.distributed.workers import Reduced
from gradpipe.tensorflow.graph import GraphOptimizer, Tensor, Variable, in_session_graph
from gradpipe.tensorflow.saving.keras_files import Saved
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.optimizer import Optimizer
from gradpipe.tensorflow.training.owners import owner_of
from gradpipe.tensorflow.training.pairs import Pair, from_pairs

from .keras2 import for_keras_2, is_keras_2
from .optimizers import LOAD_NOTICE_NAME, Proxy, as_op, inner_of, with_inner
from .scratch import Scratch, is_scratch
from .slots import TableSlots
from .training import KernelRecipe, introduce_owner, split_off_tables

train = tf.compat.v1.train
# The environment variables in which Horovod's and MPI's launchers give the number of processes.
_PROCESS_COUNTS = "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
_WRITE_BACK_BY_BP_V2 = {None: None, True: "delta", False: "overwrite"}


def _recipe_of(optimizer: GraphOptimizer) -> KernelRecipe:
    """Read a stock optimizer's settings. A subclass may compute anything, so it gets no kernel."""

    def settings(*names: str) -> list[Tensor]:
        values = [getattr(optimizer, name) for name in names]
        return [value() if callable(value) else value for value in values]

    kind = type(optimizer)
    if kind is train.GradientDescentOptimizer:
        return KernelRecipe(settings("_learning_rate"), formulas.sgd)
    if kind is train.MomentumOptimizer:
        sgd = partial(formulas.sgd, nesterov=optimizer._use_nesterov)
        return KernelRecipe(
            settings("_learning_rate", "_momentum"), lambda lr, momentum: sgd(lr, momentum=momentum)
        )
    if kind is train.AdagradOptimizer:
        adagrad = partial(formulas.adagrad, initial=optimizer._initial_accumulator_value)
        return KernelRecipe(settings("_learning_rate"), adagrad)
    if kind is train.AdamOptimizer:
        return KernelRecipe(
            settings("_lr", "_beta1", "_beta2", "_epsilon"),
            lambda lr, beta1, beta2, eps: formulas.adam(lr, beta1, beta2, raw_eps=eps),
        )
    return KernelRecipe([], None)


def _load_notice(optimizer: GraphOptimizer) -> Saved:
    """Make what tells the optimizer's tables that ``tf.train.Checkpoint`` has loaded it.

    Keras's optimizers show that by their count of steps, but these have none.
    """
    owner = owner_of(optimizer)
    notice = Saved(dict, lambda arrays: owner.resume_all())
    if isinstance(optimizer, train.Optimizer):
        optimizer._track_trackable(notice, LOAD_NOTICE_NAME, overwrite=True)
    return notice


def _refuse_unreduced_replicas() -> None:
    is_reduced = isinstance(tf.distribute.get_replica_context(), Reduced)
    if tf.distribute.get_strategy().num_replicas_in_sync > 1 and not is_reduced:
        raise ValueError(
            "Each replica would update the tables on its own. Wrap this in ZooOptimizer."
        )


class _TableTrainer(Proxy):
    """Trains the tables among its variables, and leaves the others to the wrapped optimizer."""

    def __init__(self, optimizer: GraphOptimizer, write_back: str | None) -> None:
        super().__init__(optimizer, "DynamicEmbeddingOptimizer")
        if not in_session_graph():
            self.track_load_notice(_load_notice(optimizer))
        self._write_back = write_back
        self._table_slots = TableSlots()
        self._scratches: dict[object, Scratch] = {}  # By table: they are updated side by side.

    def variables(self) -> list[Any]:
        return [variable for variable in super().variables() if not is_scratch(variable)]

    def get_slot(self, var: Variable, name: str) -> Tensor:
        return self._table_slots.find(var, name, super().get_slot)

    def get_slot_names(self) -> list[str]:
        return sorted({*super().get_slot_names(), *self._table_slots.names})

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        _refuse_unreduced_replicas()
        ops = TensorFlowBackend()
        owner = owner_of(self._inner)
        table_pairs, dense_pairs = split_off_tables(grads_and_vars)
        introduce_owner(table_pairs, owner)

        updates = self._table_updates(table_pairs, ops)
        if updates:
            tables.apply([(tables.Turn(owner), updates)], ops, self._write_back)

        # With no gradient at all, the wrapped optimizer is still called, to raise its usual error.
        if any(grad is not None for grad, _ in dense_pairs) or not updates:
            ops.effects.add(lambda: as_op(Proxy.apply_gradients(self, dense_pairs, global_step)))
        elif global_step is not None:
            ops.effects.add(lambda: tf.compat.v1.assign_add(global_step, 1))

        if in_session_graph():  # By these names, a table tells whether a Saver restores this too.
            with tf.init_scope():
                owner.variable_names = {variable.op.name for variable in self.variables()}
        return tf.group(ops.effects.pending, name=name)

    def _table_updates(self, pairs: list[Pair], ops: TensorFlowBackend) -> list[tables.Update]:
        """Describe each table's update: by a kernel if it has one, or else by the optimizer."""
        settings, make_formula = _recipe_of(self._inner)
        grads, _ = from_pairs(pairs, ops)
        kernel_entries = []
        updates = []
        for entry in grads.entries():
            table = entry.parameter
            if type(self._inner) is train.AdamOptimizer and hasattr(table.native, "params"):
                table.native.params.adam_beta2 = tf.get_static_value(settings[2])
            if uses_kernel(table, make_formula is not None):
                kernel_entries.append(entry)
                self._table_slots.add_kernel_slots(table.native, make_formula, len(settings))
            else:
                updates.append(self._update_by_optimizer(entry, ops))
        updates.extend(tables.by_formula(kernel_entries, ops, settings, make_formula))
        return updates

    def _update_by_optimizer(self, entry: Entry, ops: TensorFlowBackend) -> tables.Update:
        table = entry.parameter
        if table.table not in self._scratches:
            scratch = Scratch(self._inner, table.shape[1])
            if getattr(train, type(self._inner).__name__, None) is not type(self._inner):
                self._check_users_optimizer(table.name, scratch)
            self._scratches[table.table] = scratch
        scratch = self._scratches[table.table]
        self._table_slots.add_stepped_slots(table.native, scratch.first_values)
        turn = tables.Turn(owner_of(self._inner))
        return tables.by_optimizer(entry, turn, ops, scratch.on_rows())

    def _check_users_optimizer(self, table_name: str, scratch: Scratch) -> None:
        refusal = scratch.refusal(self.variables())
        if refusal is not None:
            raise TypeError(
                f"{type(self._inner).__name__} cannot train the table {table_name}: {refusal}. "
                "Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
            )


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
    if synchronous and any(int(os.environ.get(name, 1)) > 1 for name in _PROCESS_COUNTS):
        raise ValueError(
            "synchronous=True means Horovod, which gradpipe does not use, so the workers would "
            "drift apart. Use MultiWorkerMirroredStrategy, with gradpipe.tensorflow.ShardedTable."
        )
    write_back = _WRITE_BACK_BY_BP_V2[bp_v2]
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return _for_keras_3(optimizer, write_back)
    if is_keras_2(optimizer):
        return for_keras_2(optimizer, write_back)
    if isinstance(optimizer, _TableTrainer):
        return _TableTrainer(inner_of(optimizer), write_back)
    if isinstance(optimizer, Proxy):  # Its processors must see the tables' gradients too.
        return with_inner(optimizer, DynamicEmbeddingOptimizer(inner_of(optimizer), bp_v2))
    return _TableTrainer(optimizer, write_back)


def _for_keras_3(optimizer: GraphOptimizer, write_back: str | None) -> Optimizer:
    """Wrap a Keras 3 optimizer. One that is wrapped already is copied, and stays as it was."""
    wrapper = copy.deepcopy(optimizer) if isinstance(optimizer, Optimizer) else Optimizer(optimizer)
    wrapper.set_write_back(write_back)
    return wrapper
