"""Reading tables from a graph, with a gradient for each table's anchor."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from gradpipe.engine.plan import Plan
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.runtime import memory
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import (
    THREADS,
    Tensor,
    callback,
    in_session_graph,
    in_xla,
    whole_step,
)
from gradpipe.tensorflow.training.slices import LookupGradients, split_by_field
from gradpipe.tensorflow.weights.anchor import Anchor
from gradpipe.tensorflow.weights.table_gradient import marked_untaught, without_derivative

from .batches import Packing, Request


class Source(Protocol):
    """The layer of one field."""

    name: str
    embeddings: Anchor
    default_row: keras.Variable | None


def could_be_learned(weights: Tensor) -> bool:
    """Whether a gradient may be asked for. In a graph, any but a constant or an input's values."""
    values = getattr(weights, "flat_values", getattr(weights, "values", weights))
    if not isinstance(values, tf.Tensor):
        return True
    if tf.executing_eagerly():
        return _is_recorded([values])
    return not tf.is_symbolic_tensor(values) or _is_computed(values)


def _is_computed(tensor: Tensor) -> bool:
    """Whether it is anything but a data set's element or a constant, cast or reshaped."""
    while tensor.op.type in ("Cast", "Identity", "Reshape"):
        tensor = tensor.op.inputs[0]
    return tensor.op.type not in ("Const", "IteratorGetNext")


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Whether a tape watches any of them. If one does, it keeps the gradient's function."""
    functions = []

    @tf.custom_gradient
    def probe(*values: Tensor) -> tuple[Tensor, object]:
        def gradient(upstream: Tensor) -> Sequence[Tensor]:
            return values

        functions.append(weakref.ref(gradient))
        return values[0], gradient

    with whole_step():
        result = probe(*map(tf.convert_to_tensor, tensors))
    return result is not None and functions[0]() is not None


def no_export(name: str) -> ValueError:
    return ValueError(
        f"{name} reads its table through Python, so an exported model could not run. "
        "Export gradpipe.tensorflow.to_static(model) instead."
    )


class Reader:
    """The tables of one layer, which a call reads with one callback, and one for the gradient.

    Attributes:
        zeros_if_frozen: Whether an id without a row reads as zeros where its table cannot learn.
    """

    def __init__(self, layers: Sequence[Source]) -> None:
        self._names = tuple(layer.name for layer in layers)
        self._anchors = tuple(layer.embeddings for layer in layers)
        self._defaults = tuple(layer.default_row for layer in layers)
        self._group = StoreGroup([anchor.store for anchor in self._anchors])
        self.zeros_if_frozen = True

    def read(self, requests: Sequence[Request], training: bool | None) -> Tensor:
        """``[bags, sum of widths]``. A field with a default row must have single ids."""
        defaulted = [number for number, row in enumerate(self._defaults) if row is not None]
        rows, *unmatched = self._read(requests, training, defaulted)
        if not defaulted:
            return rows
        pairs = zip(self._defaults, self._group.widths.dims, strict=True)
        each = [tf.zeros(dim) if row is None else tf.convert_to_tensor(row) for row, dim in pairs]
        return tf.where(unmatched[0], tf.concat(each, 0), rows)

    def _read(
        self, requests: Sequence[Request], training: bool | None, defaulted: Sequence[int]
    ) -> list[Tensor]:
        names, group, in_session = self._names, self._group, in_session_graph()
        if in_xla():
            raise ValueError(
                f"{names[0]} reads its table through Python, which XLA cannot do. "
                "Compile with jit_compile=False."
            )
        if quirks.keras_is_exporting():
            raise no_export(names[0])
        packing, inputs = Packing(requests, names), Packing.tensors(requests)
        for space, of_strings in zip(group.spaces, packing.of_strings, strict=False):
            space.expects_strings |= of_strings
        fields = tuple(number for number, anchor in enumerate(self._anchors) if anchor.trainable)
        frozen = [number for number in range(len(names)) if number not in fields]
        widths = {group.widths.dims[number] for number in fields}
        links = [self._anchors[number].link for number in fields]

        # Only a gradient makes an unmarked call one of training. A graph's is built before it runs.
        if not fields and self.zeros_if_frozen:
            training = False
        elif training is None and tf.executing_eagerly():
            training = bool(fields) and _is_recorded([self._anchors[n].watched() for n in fields])
        elif training is None and in_session:
            training = True
        unmarked = training is None
        planned = 2 + any(packing.of_strings)  # The plan's tensors. Only strings have handles.

        def forward(*arrays: np.ndarray) -> list[np.ndarray]:
            batch = packing.batch(arrays, group.spaces, bool(training))
            batch.frozen = frozen
            plan = group.plan(batch, THREADS)
            if not self.zeros_if_frozen:
                batch.frozen = ()
            results = [group.gather(plan, THREADS)]
            results += (
                [group.unmatched(plan, defaulted).repeat(group.widths.dims, 1)] if defaulted else []
            )
            handles = NO_IDS if plan.handles is None else plan.handles
            return results + [plan.positions, plan.epochs, handles][:planned]

        def backward(grads: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            if in_session and not all(link.owners for link in links):
                raise RuntimeError(
                    f"{names[0]} got a gradient, but a stock optimizer cannot train a table. "
                    "Wrap it in gradpipe.tensorflow.v1.DynamicEmbeddingOptimizer."
                )
            positions, epochs = memory.plain(arrays[0], np.int32), memory.plain(arrays[1], np.int64)
            batch = packing.batch(arrays[planned:], group.spaces, bool(training))
            plan = Plan(batch, positions, epochs)
            plan.handles = arrays[2] if planned > 2 and len(arrays[2]) else None
            flags = []
            if not training:
                batch.frozen = [n for n in fields if group.stores[n].freezing.is_frozen]
                flags.append(np.isin(fields, group.untaught(plan, grads, fields, defaulted)))
            own = group.gradients(plan, grads, THREADS, fields)
            values = own.rows if len(widths) == 1 else own.values
            counts = np.diff(own.starts[0])
            return [own.ids, values, counts, own.positions, own.epochs, own.norms, *flags]

        def look_up() -> list[Tensor]:
            dtypes = [tf.float32, *[tf.bool] * bool(defaulted)]
            dtypes += [tf.int32, tf.int64, tf.int64][:planned]
            results = callback(forward, inputs, dtypes)
            for matrix in results[:-planned]:
                matrix.set_shape([None, group.widths.total])
            return results

        @tf.custom_gradient
        def with_gradient(*anchors: Tensor) -> tuple[list[Tensor], object]:
            results = look_up()

            def gradient(upstream: Tensor, *_: Tensor) -> list[tf.IndexedSlices]:
                nonlocal training
                training = training or unmarked
                if quirks.in_gradient_of_loop():
                    raise ValueError(
                        f"{names[0]} is called inside a TensorFlow loop, whose gradient is made "
                        "dense and so loses the ids. Look all ids up before the loop."
                    )
                upstream = tf.convert_to_tensor(upstream)
                arguments = [upstream, *results[-planned:], *inputs]
                dtypes = [tf.int64, tf.float32, tf.int64, tf.int32, tf.int64, tf.float64]
                dtypes += [] if training else [tf.bool]
                made = callback(backward, arguments, dtypes, ordered=False)
                for tensor in made:
                    is_matrix = tensor is made[1] and len(widths) == 1
                    tensor.set_shape([None, *widths] if is_matrix else [None])
                joint = LookupGradients(group.subset(fields), *made[:5])
                rows = without_derivative(joint.rows, upstream, names[0])
                slices = split_by_field(joint._replace(rows=rows), made[5])
                if training:
                    return slices
                return list(map(marked_untaught, slices, tf.unstack(made[6], len(fields))))

            return results[:-planned], gradient

        if not fields:
            return look_up()[:-planned]
        with whole_step():  # Or the variables that a handler reads would count as the lookup's.
            return with_gradient(*(self._anchors[number].watched() for number in fields))
