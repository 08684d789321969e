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
from gradpipe.pipeline.host.jobs import RowState, block_rows
from gradpipe.tensorflow.distributed.workers import Reduced
from gradpipe.tensorflow.graph import Effects, GraphOptimizer, Tensor, Variable, in_session_graph
from gradpipe.tensorflow.saving.keras_files import Saved
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.optimizer import Optimizer
from gradpipe.tensorflow.training.owners import owner_of
from gradpipe.tensorflow.training.pairs import Pair, from_pairs
from gradpipe.tensorflow.training.row_stepper import in_blocks

from .coupling import coupling_operation
from .keras2 import for_keras_2, is_keras_2
from .optimizers import LOAD_NOTICE_NAME, Proxy, as_op, inner_of, with_inner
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
            if uses_kernel(table, make_formula is not None):
                kernel_entries.append(entry)
                self._table_slots.add_kernel_slots(table.native, make_formula, len(settings))
            else:
                updates.append(self._update_by_optimizer(entry, ops))
        updates.extend(tables.by_formula(kernel_entries, ops, settings, make_formula))
        return updates

    def _slots_of(self, variable: Variable) -> dict[str, Variable]:
        slots = {name: self.get_slot(variable, name) for name in self.get_slot_names()}
        return {name: slot for name, slot in slots.items() if slot is not None}

    def _keeps_state_only_in_slots(self) -> bool:
        if not hasattr(self._inner, "get_slot"):
            return False
        slot_identities: set[int] = set()
        for variable in tf.compat.v1.global_variables():
            slot_identities.update(id(slot) for slot in self._slots_of(variable).values())
        return all(id(variable) in slot_identities for variable in self.variables())

    def _check_users_optimizer(self, table_name: str, variables: list[Variable]) -> None:
        """Refuse an optimizer that cannot run on one block of rows after another.

        It must keep no state for the whole matrix, such as a count, and must not mix rows.
        ``variables`` are the scratch variable and its slots.
        """
        kind = type(self._inner).__name__
        if not self._keeps_state_only_in_slots():
            raise TypeError(
                f"{kind} cannot train the table {table_name} in graph mode: it keeps state outside "
                "its slots. Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
            )
        with tf.init_scope():
            operation = coupling_operation(self._inner, variables)
        if operation is not None:
            raise TypeError(
                f"{kind} cannot train the table {table_name}: it would see only the touched rows, "
                f"but its {operation} operation may make one row's update depend on the others. "
                "Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
            )

    def _update_by_optimizer(self, entry: Entry, ops: TensorFlowBackend) -> tables.Update:
        """Run the optimizer itself on a scratch variable, through which the rows pass in blocks."""
        optimizer = self._inner
        kind = type(optimizer).__name__
        table = entry.parameter
        with tf.init_scope():
            shape = block_rows(table.shape[1:]), table.shape[1]
            scratch = tf.Variable(tf.zeros(shape), trainable=False, name="gradpipe_rows")
            # This operation is never run. Building it makes the slots.
            optimizer.apply_gradients([(tf.zeros(shape), scratch)])
        slots = self._slots_of(scratch)
        variables = [scratch, *slots.values()]
        is_stock = getattr(train, kind, None) is type(optimizer)
        if not is_stock:
            self._check_users_optimizer(table.name, variables)
        first_values = {name: slot.initial_value[0] for name, slot in slots.items()}
        self._table_slots.add_stepped_slots(table.native, first_values)

        def step_block(rows_and_state: list[Tensor], grads: Tensor) -> tuple[list[Tensor], Tensor]:
            in_order = Effects()
            for variable, value in zip(variables, rows_and_state, strict=True):
                in_order.add(partial(variable.assign, value, read_value=False))
            in_order.add(lambda: as_op(optimizer.apply_gradients([(grads, scratch)])))
            results = [in_order.add(variable.read_value) for variable in variables]
            return results, tf.zeros(1, tf.float64)  # It has no scalars but the unused count.

        def step(tensors: list[Tensor], grads: Tensor, scalars: Tensor, is_new: Tensor) -> Any:
            rows, *stored_state = tensors
            state = [
                tf.where(is_new, first_value, stored)
                for first_value, stored in zip(first_values.values(), stored_state, strict=True)
            ]
            return in_blocks(step_block, [rows, *state], grads, scalars)

        # The slots' first values are tensors, so None leaves it to `step` to fill them in.
        slot_names: dict[str, float | None] = dict.fromkeys(slots)
        turn = tables.Turn(owner_of(optimizer))
        return tables.by_optimizer(
            entry, turn, ops, tables.RowOptimizer(RowState(kind, slot_names, [0]), step)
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
