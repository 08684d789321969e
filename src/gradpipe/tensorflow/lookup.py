"""Reading tables from a graph, with a gradient for each table's anchor."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..ids.keys import parse, refusal
from ..pipeline.backend import Tensor
from ..stores import lookup
from ..stores.lookup import Field
from .anchor import Anchor
from .backend import distinct_slices, row_gradients
from .graph import POOL, callback, in_session_graph, in_xla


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


def as_ids(name: str, ids: Any, strings: bool) -> Any:
    """Ids as a dense, ragged or sparse tensor, without loss. ``strings`` are what is expected."""
    if not tf.is_tensor(ids):
        with lookup.named(name):
            keys, kind, shape = parse(ids)
        ids = tf.constant((keys.view(np.uint64) if kind == "uint64" else keys).reshape(shape), kind)
    if _are_ids(ids.dtype):
        return ids
    graph = getattr(tf.compat.v1.get_default_graph(), "name", "")
    if graph.startswith(("serving_default", "scratch_graph")):
        return _stand_in(name, ids, strings)
    raise TypeError(f"{name}: {refusal(ids.dtype.name)}")


class Source(NamedTuple):
    name: str
    anchor: Anchor
    padding_id: Any


def read(
    sources: Sequence[Source],
    ids: Sequence[Tensor],
    training: bool,
    offsets: Tensor = None,
    combiner: str = "sum",
) -> Tensor:
    """``[bags, sources * dim]``, from each source's flat ids, or from one matrix of them all."""
    if in_xla():
        raise ValueError(
            f"{sources[0].name} reads its table through Python, which XLA cannot do. "
            "Compile with jit_compile=False."
        )
    links = [source.anchor.link for source in sources]
    dim, in_session = links[0].table.dim, in_session_graph()
    inputs = [*ids] if offsets is None else [*ids, offsets]

    def fields(arrays: Sequence[Any]) -> list[Field]:
        columns = arrays[0].T if arrays[0].ndim == 2 else arrays
        result = []
        for source, link, column in zip(sources, links, columns, strict=False):
            with lookup.named(source.name):
                bounds = None if offsets is None else arrays[-1]
                result.append(Field(link.table._store, column, training, source.padding_id, bounds))
                if combiner != "sum":
                    result[-1].weigh(combiner, None)
        return result

    def forward(*arrays: Any) -> list[Any]:
        return [lookup.read(fields(arrays), False, POOL)]

    def backward(grads: Any, *arrays: Any) -> Any:
        if in_session and not all(links[i].claimed for i in wanted):
            raise RuntimeError(
                f"{sources[0].name} got a gradient, but a stock optimizer cannot train a table. "
                "Wrap it in gradpipe.tensorflow.v1.DynamicEmbeddingOptimizer."
            )
        return lookup.gradients(fields(arrays), wanted, grads, POOL)

    def rows() -> Tensor:
        (result,) = callback(forward, inputs, [tf.float32])
        result.set_shape([None, len(sources) * dim])
        return result

    @tf.custom_gradient
    def rows_with_gradient(*anchors: Tensor) -> tuple[Tensor, Any]:
        def gradient(upstream: Any) -> list[Any]:
            if "WhileBodyGrad" in type(tf.compat.v1.get_default_graph()).__name__:
                raise ValueError(
                    f"{sources[0].name} is called inside a TensorFlow loop, whose gradient is made "
                    "dense and so loses the ids. Look all ids up before the loop."
                )
            arguments = [tf.convert_to_tensor(upstream), *inputs]
            merged = row_gradients(backward, arguments, [dim] * len(wanted))
            return [distinct_slices(ids, values, (0, dim), norm) for ids, values, norm in merged]

        return rows(), gradient

    wanted = [i for i, source in enumerate(sources) if source.anchor.trainable]
    if not wanted:
        return rows()
    return rows_with_gradient(*(tf.convert_to_tensor(sources[i].anchor) for i in wanted))
