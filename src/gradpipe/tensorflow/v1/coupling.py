"""Whether a graph-mode optimizer updates each row by itself, read from its operations.

A trial step, as Keras's optimizers get, would need a session and values for what is fed.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from gradpipe.tensorflow.graph import GraphOptimizer, Variable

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


def coupling_operation(optimizer: GraphOptimizer, variables: Sequence[Variable]) -> str | None:
    """Name the first operation of an update that may mix rows, or give None if none does.

    ``variables`` are a matrix and its slots. The update is built, but never run.
    """
    matrix = variables[0]
    graph = tf.compat.v1.get_default_graph()
    gradient = tf.compat.v1.placeholder_with_default(tf.zeros(matrix.shape), matrix.shape)
    count_before = len(graph.get_operations())
    optimizer.apply_gradients([(gradient, matrix)])

    # A graph lists each operation after its inputs, so one pass finds all that the rows reach.
    carrying_rows = {gradient.op, *(variable.handle.op for variable in variables)}
    for operation in graph.get_operations()[count_before:]:
        if any(tensor.op in carrying_rows for tensor in operation.inputs):
            if not _is_row_wise(operation):
                return operation.type
            carrying_rows.add(operation)
    return None
