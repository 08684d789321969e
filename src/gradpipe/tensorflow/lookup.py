"""Reading tables from a graph, with a gradient for each table's anchor."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .._callers import frames, module_of
from ..ids.batch import Batch, batch_of
from ..ids.keys import Id, naming, refusal
from ..ids.reading import parse
from ..kernels import memory
from ..pipeline.backend import Tensor
from ..stores.group import Plan, StoreGroup
from .anchor import Anchor
from .backend import Distinct, distinct_slices
from .graph import THREADS, callback, in_session_graph, in_xla, whole_step


class FloatIds(TypeError, NotImplementedError):
    """The second base makes a ``Sequential`` with no ``Input``, which guesses float32, give up
    building a graph of its layers and call them in turn on its real input."""


def _are_ids(dtype: Any) -> bool:
    return tf.as_dtype(dtype).is_integer or dtype == "string"


def check_symbolic(name: str, dtype: str) -> None:
    if not _are_ids(dtype):
        remedy = "Start the model with keras.Input(shape, dtype='int64'), or 'string'."
        warnings.warn(
            f"{name} has no input of ids. A Sequential can do without, but tf.train.Checkpoint "
            f"then misses its layers. {remedy}",
            stacklevel=2,
        )
        raise FloatIds(f"{name}: {refusal(dtype)} {remedy}")


def _stand_in(name: str, floats: Tensor, strings: bool) -> Tensor:
    """To load or export a subclassed model, Keras traces it on float32 and throws the graph away.
    That trace must succeed, and could never run."""
    failure = tf.raw_ops.Assert(condition=False, data=[f"{name}: {refusal(floats.dtype.name)}"])
    with tf.control_dependencies([failure]):
        return tf.as_string(floats) if strings else tf.cast(floats, tf.int64)


def as_ids(name: str, ids: Tensor, strings: bool) -> Any:
    """Ids as a dense, ragged or sparse tensor, without loss. ``strings`` are what is expected."""
    if not tf.is_tensor(ids):
        with naming(name):
            keys, kind, shape = parse(ids)
        ids = tf.constant((keys.view(np.uint64) if kind == "uint64" else keys).reshape(shape), kind)
    if _are_ids(ids.dtype):
        return ids
    graph = getattr(tf.compat.v1.get_default_graph(), "name", "")
    if graph.startswith(("serving_default", "scratch_graph")):
        return _stand_in(name, ids, strings)
    raise TypeError(f"{name}: {refusal(ids.dtype.name)}")


class Joint(NamedTuple):
    """The tensors of one call's `RowGradients`, and the tables that they are for."""

    group: StoreGroup
    ids: Tensor
    rows: Tensor
    counts: Tensor
    positions: Tensor
    epochs: Tensor


class Origin(NamedTuple):
    """One field of a `Joint`, with the rows that it had there."""

    joint: Joint
    field: int
    rows: Tensor


def _split(joint: Joint, norms: Tensor) -> list[tf.IndexedSlices]:
    count, dim = len(joint.group.stores), joint.group.stores[0].dim
    ids, rows = (
        tf.split(tensor, joint.counts, num=count) if count > 1 else [tensor]
        for tensor in (joint.ids, joint.rows)
    )
    return [
        distinct_slices(own, Distinct(values, norm, Origin(joint, field, values)), (0, dim))
        for field, (own, values, norm) in enumerate(
            zip(ids, rows, tf.unstack(norms, count), strict=True)
        )
    ]


def _is_by_hand() -> bool:
    """Whether the layer is called on its own, not by a model or another layer."""
    own = (frame for frame in frames() if module_of(frame).endswith("layers.layer"))
    return sum(frame.f_code.co_name == "__call__" for frame in own) < 2


def _is_recorded(anchors: Sequence[Anchor]) -> bool:
    """Whether a tape watches any of them. If one does, it keeps the gradient's function."""
    functions = []

    @tf.custom_gradient
    def probe(*values: Tensor) -> tuple[Tensor, object]:
        def gradient(upstream: Tensor) -> Sequence[Tensor]:
            return values

        functions.append(weakref.ref(gradient))
        return values[0], gradient

    with whole_step():
        result = probe(*(tf.convert_to_tensor(anchor.value) for anchor in anchors))
    return result is not None and functions[0]() is not None


class Reader:
    """The tables of one layer, which a call reads with one callback, and one for the gradient."""

    def __init__(self, names: Sequence[str], anchors: Sequence[Anchor]) -> None:
        self._names, self._anchors = tuple(names), tuple(anchors)
        self._group = StoreGroup([anchor.store for anchor in anchors])

    def read(
        self,
        ids: Sequence[Tensor],
        training: bool | None,
        padding_id: Id | None,
        offsets: Tensor = None,
        combiner: str = "sum",
    ) -> Tensor:
        """``[bags, fields * dim]``, from each field's flat ids, or from one matrix of them all."""
        names, group, in_session = self._names, self._group, in_session_graph()
        if in_xla():
            raise ValueError(
                f"{names[0]} reads its table through Python, which XLA cannot do. "
                "Compile with jit_compile=False."
            )
        for number, space in enumerate(group.spaces):
            space.expects_strings |= ids[number % len(ids)].dtype == tf.string
        inputs = [*ids] if offsets is None else [*ids, offsets]
        fields = tuple(number for number, anchor in enumerate(self._anchors) if anchor.trainable)
        links = [self._anchors[number].link for number in fields]

        # Only a gradient makes an unmarked call one of training. A graph's is built before it runs.
        if training is None and (in_session or tf.executing_eagerly()):
            training = in_session or _is_by_hand() or bool(fields and _is_recorded(self._anchors))
        unmarked = training is None

        def batch_from(arrays: Sequence[np.ndarray]) -> Batch:
            columns = arrays[0].T if arrays[0].ndim == 2 else list(arrays[: len(names)])
            bounds = None if offsets is None else arrays[-1]
            batch = batch_of(group.spaces, columns, bool(training), padding_id, bounds, names)
            if combiner != "sum":
                batch.weigh([combiner], None)
            return batch

        def forward(*arrays: np.ndarray) -> list[np.ndarray]:
            plan = group.plan(batch_from(arrays), THREADS)
            return [group.gather(plan, THREADS), plan.positions, plan.epochs]

        def backward(grads: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            if in_session and not all(link.claimed for link in links):
                raise RuntimeError(
                    f"{names[0]} got a gradient, but a stock optimizer cannot train a table. "
                    "Wrap it in gradpipe.tensorflow.v1.DynamicEmbeddingOptimizer."
                )
            positions, epochs = memory.plain(arrays[0], np.int32), memory.plain(arrays[1], np.int64)
            own = group.gradients(
                Plan(batch_from(arrays[2:]), positions, epochs), grads, THREADS, fields
            )
            return [own.ids, own.rows, np.diff(own.starts[0]), own.positions, own.epochs, own.norms]

        def look_up() -> list[Tensor]:
            results = callback(forward, inputs, [tf.float32, tf.int32, tf.int64])
            results[0].set_shape([None, group.widths.total])
            return results

        @tf.custom_gradient
        def with_gradient(*anchors: Tensor) -> tuple[Tensor, object]:
            rows, *found = look_up()

            def gradient(upstream: Tensor) -> list[tf.IndexedSlices]:
                nonlocal training
                training = training or unmarked
                if "WhileBodyGrad" in type(tf.compat.v1.get_default_graph()).__name__:
                    raise ValueError(
                        f"{names[0]} is called inside a TensorFlow loop, whose gradient is made "
                        "dense and so loses the ids. Look all ids up before the loop."
                    )
                arguments = [tf.convert_to_tensor(upstream), *found, *inputs]
                dtypes = [tf.int64, tf.float32, tf.int64, tf.int32, tf.int64, tf.float64]
                *tensors, norms = results = callback(backward, arguments, dtypes, ordered=False)
                for tensor in results:
                    tensor.set_shape(
                        [None, group.widths.widest] if tensor is results[1] else [None]
                    )
                return _split(Joint(group.subset(fields), *tensors), norms)

            return rows, gradient

        if not fields:
            return look_up()[0]
        with whole_step():  # Or the variables that a handler reads would count as the lookup's.
            return with_gradient(
                *(tf.convert_to_tensor(self._anchors[number].value) for number in fields)
            )
