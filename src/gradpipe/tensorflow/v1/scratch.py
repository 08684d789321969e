"""Running a graph-mode optimizer on a scratch variable, through which rows pass in blocks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from gradpipe.pipeline.host.jobs import RowState, block_rows
from gradpipe.tensorflow.graph import Effects, GraphOptimizer, Tensor, Variable, in_session_graph
from gradpipe.tensorflow.training import tables
from gradpipe.tensorflow.training.row_stepper import in_blocks

from .optimizers import as_op

_ELEMENT_WISE = {
    *("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
    *("Identity", "StopGradient", "Snapshot", "Cast", "CheckNumerics", "ZerosLike", "OnesLike"),
    *("Add", "AddV2", "AddN", "Sub", "Mul", "MulNoNan", "Div", "RealDiv", "DivNoNan", "Neg"),
    *("Reciprocal", "Square", "SquaredDifference", "Sqrt", "Rsqrt", "Pow", "Abs", "Sign"),
    *("Exp", "Expm1", "Log", "Log1p", "Tanh", "Sigmoid", "Softplus", "Relu", "Atan", "Atan2"),
    *("Floor", "Ceil", "Round", "Maximum", "Minimum", "ClipByValue", "Select", "SelectV2"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("IsFinite", "IsNan", "IsInf", "LogicalAnd", "LogicalOr", "LogicalNot", "Switch", "Merge"),
}
_REDUCTIONS = "Sum", "Mean", "Max", "Min"


def _is_row_wise(operation: tf.Operation) -> bool:
    """Tell whether each row of an operation's result surely depends on that row alone."""
    if operation.type in _REDUCTIONS:
        axes = tf.get_static_value(operation.inputs[1])
        within_rows = axes is not None and set(axes.reshape(-1).tolist()) <= {1, -1}
        return within_rows and operation.get_attr("keep_dims")
    return operation.type in _ELEMENT_WISE or operation.type.startswith("ResourceApply")


def is_scratch(variable: Variable) -> bool:
    return hasattr(variable, "gradpipe_scratch")


class Scratch:
    """A block of rows and its slots. They are written before each read, so nothing saves them."""

    def __init__(self, optimizer: GraphOptimizer, dim: int) -> None:
        self._optimizer = optimizer
        with tf.init_scope():
            zeros = tf.zeros((block_rows([dim]), dim))
            self._rows = tf.Variable(zeros, trainable=False, name="gradpipe_rows")
            self._build_trial()
            slots = self._slots_of(self._rows)
            self._variables = [self._rows, *slots.values()]
            self.first_values = {
                name: (slot.initial_value if in_session_graph() else slot)[0]
                for name, slot in slots.items()
            }
            for variable in self._variables:
                variable.gradpipe_scratch = True
            saved = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
            saved[:] = [variable for variable in saved if not is_scratch(variable)]

    def _build_trial(self) -> list[tf.Operation]:
        """Build an update that is never run. It makes the slots, and starts with its gradient."""

        def build() -> None:
            graph = tf.compat.v1.get_default_graph()
            zeros = tf.zeros(self._rows.shape)
            gradient = tf.compat.v1.placeholder_with_default(zeros, zeros.shape)
            start = len(graph.get_operations()) - 1
            self._optimizer.apply_gradients([(gradient, self._rows)])
            built[:] = graph.get_operations()[start:]

        built: list[tf.Operation] = []
        if in_session_graph():
            build()
        else:
            self._traced = tf.function(build, autograph=False).get_concrete_function()
        return built

    def _slots_of(self, variable: Variable) -> dict[str, Variable]:
        names: list[str] = getattr(self._optimizer, "get_slot_names", list)()
        slots = {name: self._optimizer.get_slot(variable, name) for name in names}
        return {name: slot for name, slot in slots.items() if slot is not None}

    def refusal(self, state: Sequence[Variable]) -> str | None:
        """Say why an optimizer with this other ``state`` cannot run block by block, if it cannot.

        That is read from its operations. A trial step would need values for what is fed.
        """
        variables = tf.compat.v1.global_variables()
        slots = {id(slot) for variable in variables for slot in self._slots_of(variable).values()}
        if not hasattr(self._optimizer, "get_slot") or not slots.issuperset(map(id, state)):
            return "it keeps state outside its slots"
        # A graph lists each operation after its inputs, so one pass finds all that the rows reach.
        gradient, *operations = self._build_trial()
        handles = [variable.handle for variable in self._variables]
        if not in_session_graph():
            captures = self._traced.graph.captures
            handles = [inner for outer, inner in captures if any(outer is h for h in handles)]
        carrying_rows = {gradient, *(handle.op for handle in handles)}
        for operation in operations:
            if any(tensor.op in carrying_rows for tensor in operation.inputs):
                if not _is_row_wise(operation):
                    return (
                        f"it would see only the touched rows, but its {operation.type} operation "
                        "may make one row's update depend on the others"
                    )
                carrying_rows.add(operation)
        return None

    def on_rows(self) -> tables.RowOptimizer:
        # The slots' first values are tensors, so None leaves it to `_step` to fill them in.
        slots: dict[str, float | None] = dict.fromkeys(self.first_values)
        return tables.RowOptimizer(RowState(type(self._optimizer).__name__, slots, [0]), self._step)

    def _step(self, tensors: list[Tensor], grads: Tensor, scalars: Tensor, is_new: Tensor) -> Any:
        rows, *stored_state = tensors
        state = [
            tf.where(is_new, first_value, stored)
            for first_value, stored in zip(self.first_values.values(), stored_state, strict=True)
        ]
        return in_blocks(self._step_block, [rows, *state], grads, scalars)

    def _step_block(self, tensors: list[Tensor], grads: Tensor) -> tuple[list[Tensor], Tensor]:
        in_order = Effects()
        for variable, value in zip(self._variables, tensors, strict=True):
            in_order.add(partial(variable.assign, value, read_value=False))
        in_order.add(lambda: as_op(self._optimizer.apply_gradients([(grads, self._rows)])))
        results = [in_order.add(variable.read_value) for variable in self._variables]
        return results, tf.zeros(1, tf.float64)  # It has no scalars but the unused count.
