"""Variables that tell graph mode's ``Saver`` themselves what to save, and how to restore it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import CALLBACK, Tensor, callback

# This class has no public name.
_SaveableObject = tf.lookup.experimental.MutableHashTable._Saveable.__base__
_ON_RESTORE = "gradpipe_restore"
_REPLACEMENTS = ("gradpipe_replacements",)  # A collection that a MetaGraph leaves out: a tuple.
_NOT_IMPORTED = (
    b"<gradpipe: an imported graph can only look rows up, since all else that a table does needs "
    b"Python. Build the graph with your program, and restore the checkpoint into that>"
)


class Spec:
    """One key of a checkpoint. ``read`` makes the tensor to save under it."""

    slice_spec = ""

    def __init__(self, name: str, dtype: tf.DType, device: str, read: Callable[[], Tensor]) -> None:
        self.name = name
        self.dtype = dtype
        self.device = device
        self._read = read

    @property
    def tensor(self) -> Tensor:
        return self._read()


class Saving(Protocol):
    specs: list[Spec]

    def restore(self, path: Tensor) -> Tensor:
        """Make the operation that restores from the checkpoint at this path."""


def own_spec(variable: tf.Variable) -> Spec:
    """Describe a variable's value, under its stock key."""

    def read() -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)

    return Spec(variable.op.name, variable.dtype, variable.device, read)


def take_over(variable: tf.Variable, saving: Saving) -> None:
    """Have every ``Saver`` that is given this variable leave it to ``saving``."""
    variable.gradpipe_saving = saving
    quirks.give_class(variable, _saveable_class(type(variable)))  # type: ignore[arg-type]
    quirks.rewrite_meta_graphs(variable.graph, functools.partial(_make_importable, variable.graph))


@functools.cache
def _saveable_class(stock: type) -> type:
    def specs(variable: tf.Variable) -> list[Spec]:
        """A restore reads all keys in one operation. That must have one, though it is not run."""
        building = quirks.restore_being_built()
        if building and not all(hasattr(other, "gradpipe_saving") for other in building[1]):
            return []
        return variable.gradpipe_saving.specs

    def restore(variable: tf.Variable, *_: object) -> Tensor:
        building = quirks.restore_being_built()
        assert building is not None
        return variable.gradpipe_saving.restore(building[0])

    members = {"specs": property(specs), "restore": restore}
    return type(stock.__name__, (stock, _SaveableObject), members)


def on_restore(function: Callable[[str], bool], path: Tensor) -> Tensor:
    """Call a function of the checkpoint's path. In an imported graph, the result is just True."""

    def run(prefix: np.ndarray) -> list[np.bool_]:
        return [np.bool_(function(np.asarray(prefix).item().decode()))]

    return tf.reshape(callback(run, [path], [tf.bool], name=_ON_RESTORE)[0], [])


def if_imported(stock: Tensor, *, otherwise: Tensor) -> Tensor:
    """Give ``otherwise`` in this graph, and ``stock`` in one from ``import_meta_graph``."""
    result = tf.identity(otherwise)
    result.graph.add_to_collection(_REPLACEMENTS, (result.op.name, stock.name))
    return result


def _make_importable(graph: tf.Graph, definition: Any) -> None:
    """Let a graph be restored in any process. What still needs Python there says what to do."""
    listed = graph.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)
    listed[:] = [update for update in listed if update.graph is graph]  # And not in a branch.
    replacements = dict(graph.get_collection(_REPLACEMENTS))
    for node in definition.node:
        if node.name in replacements:
            node.input[0] = replacements[node.name]
    functions = definition.library.function
    for node in [*definition.node, *(node for each in functions for node in each.node_def)]:
        if node.op == "PyFunc" and _ON_RESTORE in node.name:
            node.op = "Const"
            node.ClearField("input")
            node.ClearField("attr")
            node.attr["dtype"].type = tf.bool.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(True))
        elif node.op == "PyFunc" and CALLBACK in node.name:
            node.attr["token"].s = _NOT_IMPORTED


class OlderKey(NamedTuple):
    """Where another library saved a part of the state, and how to compute that from it."""

    key: str
    dtype: tf.DType
    convert: Callable[[Tensor], Tensor]


class SavedState:
    """A variable of the pipeline. A checkpoint that another library wrote has none of those."""

    def __init__(self, variable: tf.Variable, older: OlderKey | None) -> None:
        self.specs = [own_spec(variable)]
        self._variable = variable
        self._older = older

    def restore(self, path: Tensor) -> Tensor:
        variable = self._variable
        older = self._older

        def from_elsewhere() -> Tensor:
            if older is None:
                return tf.identity(variable.initial_value)
            return tf.cond(
                on_restore(
                    lambda prefix: tf.train.load_checkpoint(prefix).has_tensor(older.key), path
                ),
                lambda: tf.cast(
                    older.convert(read_key(path, older.key, older.dtype)), variable.dtype
                ),
                lambda: tf.identity(variable.initial_value),
            )

        value = tf.cond(
            _is_ours(path),
            lambda: read_key(path, variable.op.name, variable.dtype),
            from_elsewhere,
        )
        return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def read_key(path: Tensor, key: str, dtype: tf.DType) -> Tensor:
    """Make the operation that reads one key of the checkpoint at this path."""
    with tf.device("CPU:0"):
        names = {"tensor_names": [key], "shape_and_slices": [""]}
        return tf.raw_ops.RestoreV2(prefix=path, **names, dtypes=[dtype])[0]


def _is_ours(path: Tensor) -> Tensor:
    """Tell whether a checkpoint has any of the pipeline's state. A restore asks that once."""

    def has_state(prefix: str) -> bool:
        return any(key.startswith("gradpipe/") for key, _ in tf.train.list_variables(prefix))

    asked = path.graph.get_collection_ref((_ON_RESTORE, path.name))  # A MetaGraph leaves it out.
    if not asked:
        asked.append(on_restore(has_state, path))
    return asked[0]
