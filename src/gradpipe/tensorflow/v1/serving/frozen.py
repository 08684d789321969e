"""Serving without gradpipe: a frozen `Variable`, and a session's graph with such."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from gradpipe.layers.frozen import RowDtype, check_row_dtype
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings.ops import TensorFlowOps
from gradpipe.tensorflow.export.static import StaticRows
from gradpipe.tensorflow.graph import CALLBACK, Tensor, in_session_graph
from gradpipe.tensorflow.saving.saveables import if_imported

from .imported import absent_row

tf1 = tf.compat.v1
_LOOKUPS = ("gradpipe_lookups",)  # A collection. It is a tuple, so that a MetaGraph leaves it out.


class FrozenVariable(tf.Module):
    """A table in stock tensors. An absent id reads as its first value, or zeros if it is random."""

    def __init__(self, variable: Any, rows: StaticRows) -> None:
        super().__init__()
        if variable.value_dtype.is_integer:
            raise ValueError(
                f"{variable.name} holds integers, and only embeddings can be frozen. Put what its "
                "export() gives into a tf.lookup.StaticHashTable."
            )
        self.rows = rows
        self.key_dtype = variable.key_dtype
        self.dim = variable.dim
        self._absent = absent_row(variable.table)

    def lookup(self, ids: Tensor) -> Tensor:
        ops = TensorFlowOps()
        flat_ids = tf.reshape(ids, [-1])
        flat_ids = flat_ids if ids.dtype == tf.string else tf.cast(flat_ids, tf.int64)
        positions = self.rows.find(flat_ids, ops)
        is_absent = tf.equal(positions, self.rows.count)[:, None]
        rows = tf.where(is_absent, self._absent, self.rows.rows_at(positions, ops))
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), [self.dim]], 0))
        return tf.ensure_shape(rows, ids.shape.concatenate([self.dim]))


class _Lookup(NamedTuple):
    """``rows`` come from an Identity operation, in front of which a frozen table can be put."""

    variable: Any
    ids: Tensor
    rows: Tensor


def mark_lookup(variable: Any, ids: Tensor, rows: Tensor) -> Tensor:
    """Note a lookup of a session's graph for `export_frozen` and an import. Pass its rows on."""
    if not in_session_graph() or tf.inside_function():
        return rows
    if variable.imported is not None:
        rows = if_imported(variable.imported.lookup(ids), otherwise=rows)
    rows = tf.identity(rows, "rows")
    tf1.add_to_collection(_LOOKUPS, _Lookup(variable, ids, rows))
    return rows


def export_frozen(
    session: Any,
    export_dir: str | os.PathLike[str],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    *,
    row_dtype: RowDtype | None = None,
) -> None:
    """Write a SavedModel that runs without gradpipe, as ``tf.saved_model.simple_save`` would.

    It has only what the outputs need, with the present values of tables and variables. An absent id
    reads as its first value, or as zeros if that is random.

    Args:
        session: A ``Session`` or a ``MonitoredSession``. Its graph may be finalized.
        export_dir: A new folder.
        inputs: The tensors that a request feeds, by name.
        outputs: Those that it gets.
        row_dtype: As for `gradpipe.tensorflow.to_static`.

    Example:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     ids = tf.compat.v1.placeholder(tf.int64, [None])
        ...     rows = v1.embedding_lookup(v1.get_variable("users", initializer=0.5), ids)
        ...     v1.export_frozen(session, "served", {"ids": ids}, {"rows": rows})
        >>> serve = tf.saved_model.load("served").signatures["serving_default"]
        >>> serve(ids=tf.constant([7], tf.int64))["rows"].numpy().tolist()
        [[0.5]]
    """
    check_row_dtype(row_dtype, already_static=False)
    graph = session.graph
    initializers = graph.get_collection(tf1.GraphKeys.TABLE_INITIALIZERS)  # Of stock lookup tables.
    roots = [*(tensor.op for tensor in outputs.values()), *initializers]
    lookups = _lookups_behind(roots, graph, inputs.values())
    kept = [*roots, *(lookup.ids.op for lookup in lookups), *(x.op for x in inputs.values())]
    definition = _with_constants(session, lookups, inputs.values(), [op.name for op in kept])
    with tf.Graph().as_default() as served, tf1.Session() as writing:
        tf.import_graph_def(definition, name="")
        for operation in initializers:
            served.add_to_collection(
                tf1.GraphKeys.TABLE_INITIALIZERS, served.get_operation_by_name(operation.name)
            )
        _put_frozen_tables_in(writing, lookups, row_dtype)

        def in_served(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: served.get_tensor_by_name(x.name) for name, x in tensors.items()}

        signature = tf1.saved_model.predict_signature_def(in_served(inputs), in_served(outputs))
        assets = graph.get_collection(tf1.GraphKeys.ASSET_FILEPATHS)
        names = {node.name for node in definition.node}
        builder = tf1.saved_model.Builder(os.fspath(export_dir))
        builder.add_meta_graph_and_variables(
            writing,
            [tf.saved_model.SERVING],
            {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
            [served.get_tensor_by_name(x.name) for x in assets if x.op.name in names],
            main_op=tf1.tables_initializer(),
            clear_devices=True,
        )
        builder.save()


def _lookups_behind(
    roots: list[tf.Operation], graph: tf.Graph, fed: Iterable[Tensor]
) -> list[_Lookup]:
    """Find the lookups that these operations need. Behind a lookup lie only its ids."""
    lookups = {lookup.rows.op: lookup for lookup in graph.get_collection(_LOOKUPS)}
    seen = {tensor.op for tensor in fed}
    waiting = list(roots)
    found = []
    while waiting:
        operation = waiting.pop()
        if operation in seen:
            continue
        seen.add(operation)
        if operation in lookups:
            found.append(lookups[operation])
            waiting.append(lookups[operation].ids.op)
        else:
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found


def _with_constants(
    session: Any, lookups: list[_Lookup], fed: Iterable[Tensor], kept: list[str]
) -> Any:
    """Give the graph behind ``kept``, with constants for variables, and with lookups cut off."""
    definition = session.graph.as_graph_def()
    nodes = {node.name: node for node in definition.node}

    def make_placeholder(node: Any, tensor: Tensor) -> None:
        node.op = "Placeholder"
        node.ClearField("input")
        node.ClearField("attr")
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())

    for lookup in lookups:
        name = lookup.rows.op.name
        make_placeholder(definition.node.add(name=f"{name}/frozen"), lookup.rows)
        nodes[name].input[:] = [f"{name}/frozen"]
    for tensor in fed:
        if len(tensor.op.outputs) == 1:
            make_placeholder(nodes[tensor.op.name], tensor)
    definition = tf1.graph_util.extract_sub_graph(definition, kept)
    definition = tf1.graph_util.convert_variables_to_constants(
        _without_hooks(session), definition, kept
    )
    _refuse_python(definition)
    return definition


def _without_hooks(session: Any) -> Any:
    """A ``MonitoredSession`` would take a read of its variables for a step."""
    if hasattr(session, "run_step_fn"):
        return session.run_step_fn(lambda step_context: step_context.session)
    return session


def _refuse_python(definition: Any) -> None:
    functions = {each.signature.name: each.node_def for each in definition.library.function}
    waiting = list(definition.node)
    while waiting:
        node = waiting.pop()
        if node.op == "PyFunc" and CALLBACK in node.name:
            raise ValueError(
                f"The outputs need {node.name}, which reads a table through Python. Only the "
                "values of v1's lookups can be frozen, outside of tf.cond, loops and functions."
            )
        for attribute in node.attr.values():
            for function in (attribute.func, *attribute.list.func):
                waiting += functions.pop(function.name, [])


def _put_frozen_tables_in(session: Any, lookups: list[_Lookup], row_dtype: str | None) -> None:
    """Feed their first values, since a graph can hold only 2 GB of constants."""
    graph = session.graph
    feeds = {}

    def fed_variable(make: Callable[..., Any], initial_value: Any, **options: Any) -> Any:
        first = tf1.placeholder(initial_value.dtype, initial_value.shape)
        feeds[first] = initial_value
        return make(initial_value=first, **options)

    frozen: dict[int, FrozenVariable] = {}
    for variable, ids, rows in lookups:
        if id(variable) not in frozen:
            with tf.variable_creator_scope(fed_variable):
                frozen[id(variable)] = FrozenVariable(
                    variable, StaticRows(variable.table.store, row_dtype)
                )
        read = frozen[id(variable)].lookup(graph.get_tensor_by_name(ids.name))
        quirks.rewire(graph.get_operation_by_name(rows.op.name), read)
    session.run(tf1.global_variables_initializer(), feeds)
