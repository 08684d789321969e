"""Reading tables from a graph, with a gradient for each table's anchor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..pipeline.backend import Tensor
from ..table import lookup
from ..table.ids import parse, refusal
from ..table.lookup import Field
from .anchor import Anchor
from .backend import row_gradients
from .graph import POOL, callback, in_session_graph, in_xla


class FloatIds(TypeError, NotImplementedError):
    """The second base makes a ``Sequential`` with no ``Input``, which guesses float32, wait for
    its real input."""


def check_dtype(name: str, dtype: Any) -> None:
    dtype = tf.as_dtype(dtype)
    if not (dtype.is_integer or dtype == tf.string):
        raise FloatIds(
            f"{name}: {refusal(dtype.name)} A keras.Input needs dtype='int64' or 'string'."
        )


def as_ids(name: str, ids: Any) -> Any:
    """Ids as a dense, ragged or sparse tensor, without loss."""
    if not tf.is_tensor(ids):
        with lookup.named(name):
            keys, kind, shape = parse(ids)
        ids = tf.constant((keys.view(np.uint64) if kind == "uint64" else keys).reshape(shape), kind)
    check_dtype(name, ids.dtype)
    return ids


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
            slices = []
            arguments = [tf.convert_to_tensor(upstream), *inputs]
            for handles, values, norm in row_gradients(backward, arguments, [dim] * len(wanted)):
                handles.gradpipe_merged = values, norm  # Spares the optimizer a second merge.
                slices.append(tf.IndexedSlices(values, handles, tf.constant([1, dim], tf.int64)))
            return slices

        return rows(), gradient

    wanted = [i for i, source in enumerate(sources) if source.anchor.trainable]
    if not wanted:
        return rows()
    return rows_with_gradient(*(tf.convert_to_tensor(sources[i].anchor) for i in wanted))
