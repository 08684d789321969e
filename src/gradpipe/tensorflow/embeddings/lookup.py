"""The source of a live layer's rows: its tables, read by one callback and one for the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.engine.plan import Plan
from gradpipe.ids.batch import renumbered
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.runtime import memory
from gradpipe.layers.inputs import TensorIds, find_padding, weighted_bags
from gradpipe.layers.layer import LayerInput, Part, Route, Rows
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

from .batches import Packing, pack
from .ops import TensorFlowOps
from .tapes import could_be_learned, is_recorded


def no_export(name: str) -> ValueError:
    return ValueError(
        f"{name} reads its table through Python, so an exported model could not run. "
        "Export gradpipe.tensorflow.to_static(model) instead."
    )


def check_can_call_back(name: str) -> None:
    if in_xla():
        raise ValueError(
            f"{name} reads its table through Python, which XLA cannot do. "
            "Compile with jit_compile=False."
        )
    if quirks.keras_is_exporting():
        raise no_export(name)


class LiveTables:
    """The tables of a layer's fields.

    Attributes:
        zeros_if_frozen: Whether an id without a row reads as zeros where its table cannot learn.
    """

    def __init__(self, anchors: Sequence[Anchor]) -> None:
        self.anchors = tuple(anchors)
        self.group = StoreGroup([anchor.store for anchor in anchors])
        self.zeros_if_frozen = True


class LiveSource:
    """A `gradpipe.layers.layer.Source` for one call.

    It takes flat `TensorIds` for each field, or one matrix of integers with a column for each.
    """

    has_kernels = True

    def __init__(
        self, tables: LiveTables, default_rows: Sequence[Tensor], training: bool | None
    ) -> None:
        self._tables = tables
        self._default_rows = default_rows
        self._training = training

    def conditions(self) -> None:
        return None

    def kernels_take(self, weights: Tensor) -> bool:
        return not could_be_learned(weights)

    def default_row(self, number: int) -> Tensor:
        return self._default_rows[number]

    def read(self, part: Part, given: LayerInput) -> Rows:
        check_can_call_back(part.names[0])
        if tf.is_tensor(given.ids):
            return self._read(Packing(part, ()), [given.ids])
        fields = [given.ids[number] for number in part.numbers]
        weights = renumbered(given.weights, part.numbers)
        if part.route is Route.KERNELS:
            return self._read(*pack(part, fields, weights))
        (ids,) = fields
        rows = self._read(*pack(part, [TensorIds(ids.values, ids.present)], {}))
        ops = TensorFlowOps()
        is_padding = find_padding(ops, part.fields[0], ids)
        return rows._replace(
            bags=weighted_bags(ops, part.fields[0], ids, is_padding, weights.get(0))
        )

    def _read(self, packing: Packing, inputs: list[Tensor]) -> Rows:
        lookup = _Lookup(self._tables, packing, self._training)
        if lookup.learning:
            matrices = _read_with_gradient(lookup, inputs)
        else:
            matrices, _ = _read(lookup, inputs)
        row_shape = packing.part.row_shape
        if len(row_shape) > 1:
            matrices = [tf.reshape(matrix, [-1, *row_shape]) for matrix in matrices]
        return Rows(*matrices)


class _Lookup:
    """The two callbacks of one part's lookup. Their graph holds this, so it holds no tensor.

    Attributes:
        learning: The places of the fields that are trainable.
        is_unmarked: Whether the call has not said if it is training, and only a gradient will tell.
        plan_types: Those of the arrays that carry the plan from `forward` to `backward`.
    """

    def __init__(self, tables: LiveTables, packing: Packing, training: bool | None) -> None:
        self._packing = packing
        self.part = packing.part
        self.group = tables.group.subset(self.part.numbers)
        anchors = [tables.anchors[number] for number in self.part.numbers]
        self.learning = tuple(place for place, anchor in enumerate(anchors) if anchor.trainable)
        self.learning_anchors = [anchors[place] for place in self.learning]
        self._frozen = [place for place, anchor in enumerate(anchors) if not anchor.trainable]
        self._zeros_if_frozen = tables.zeros_if_frozen
        self._in_session = in_session_graph()
        self.widths = {self.part.dims[place] for place in self.learning}
        self.plan_types = [tf.int32, tf.int64]
        for place in packing.string_fields:
            self.group.spaces[place].expects_strings = True
        if packing.string_fields:
            self.plan_types.append(tf.int64)  # The strings' handles.

        if not self.learning and self._zeros_if_frozen:
            training = False
        elif training is None and tf.executing_eagerly():
            training = bool(self.learning) and is_recorded(self.watched())
        elif training is None and self._in_session:
            training = True
        self.is_unmarked = training is None
        self.training = bool(training)

    def watched(self) -> list[Tensor]:
        return [anchor.watched() for anchor in self.learning_anchors]

    def forward(self, *arrays: ndarray) -> list[ndarray]:
        """Return the rows, where any default rows replace them, and the plan."""
        group = self.group
        batch = self._packing.batch(arrays, group, self.training)
        batch.frozen = self._frozen
        plan = group.plan(batch, THREADS)
        if not self._zeros_if_frozen:
            batch.frozen = ()
        results = [group.gather(plan, THREADS)]
        if self.part.defaulted:
            results.append(plan.unmatched(self.part.defaulted).T.repeat(self.part.dims, 1))
        results += [plan.positions, plan.epochs]
        if len(self.plan_types) > 2:
            results.append(NO_IDS if plan.handles is None else plan.handles)
        return results

    def backward(self, upstream: ndarray, *arrays: ndarray) -> list[ndarray]:
        """From the plan's arrays and then the inputs, return those of `RowGradients`.

        Outside training, a flag for each field follows: see `StoreGroup.untaught`.
        """
        if self._in_session and not all(anchor.link.owners for anchor in self.learning_anchors):
            raise RuntimeError(
                f"{self.part.names[0]} got a gradient, but a stock optimizer cannot train a table. "
                "Wrap it in gradpipe.tensorflow.v1.DynamicEmbeddingOptimizer."
            )
        group = self.group
        positions, epochs, *handles = arrays[: len(self.plan_types)]
        batch = self._packing.batch(arrays[len(self.plan_types) :], group, self.training)
        plan = Plan(batch, memory.plain(positions, np.int32), memory.plain(epochs, np.int64))
        if handles and len(handles[0]):
            plan.handles = handles[0]
        flags = []
        if not self.training:
            batch.frozen = [n for n in self.learning if group.stores[n].freezing.is_frozen]
            untaught = group.untaught(plan, upstream, self.learning, self.part.defaulted)
            flags.append(np.isin(self.learning, untaught))
        sums = group.gradients(plan, upstream, THREADS, self.learning)
        rows = sums.rows if len(self.widths) == 1 else sums.values
        counts = np.diff(sums.starts[0])
        return [sums.ids, rows, counts, sums.positions, sums.epochs, sums.norms, *flags]


def _read(lookup: _Lookup, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the matrices that `_Lookup.forward` gives, and apart from them its plan."""
    matrix_types = [tf.float32, tf.bool] if lookup.part.defaulted else [tf.float32]
    results = callback(lookup.forward, inputs, matrix_types + lookup.plan_types)
    matrices = results[: len(matrix_types)]
    for matrix in matrices:
        matrix.set_shape([None, lookup.group.widths.total])
    return matrices, results[len(matrix_types) :]


def _read_with_gradient(lookup: _Lookup, inputs: list[Tensor]) -> list[Tensor]:
    @tf.custom_gradient
    def read(*anchors: Tensor) -> tuple[list[Tensor], Any]:
        matrices, plan = _read(lookup, inputs)

        def gradient(upstream: Tensor, *_: Tensor) -> list[tf.IndexedSlices]:
            return _gradients(lookup, tf.convert_to_tensor(upstream), [*plan, *inputs])

        return matrices, gradient

    with whole_step():  # Or the variables that a handler reads would count as the lookup's.
        return read(*lookup.watched())


def _gradients(lookup: _Lookup, upstream: Tensor, inputs: list[Tensor]) -> list[tf.IndexedSlices]:
    """Return the gradient of each learning field's anchor."""
    name = lookup.part.names[0]
    if quirks.in_gradient_of_loop():
        raise ValueError(
            f"{name} is called inside a TensorFlow loop, whose gradient is made dense and so loses "
            "the ids. Look all ids up before the loop."
        )
    lookup.training |= lookup.is_unmarked  # A graph's gradient is built before its lookup runs.
    dtypes = [tf.int64, tf.float32, tf.int64, tf.int32, tf.int64, tf.float64]
    if not lookup.training:
        dtypes.append(tf.bool)
    results = callback(lookup.backward, [upstream, *inputs], dtypes, ordered=False)
    ids, rows, counts, positions, epochs, norms, *untaught = results
    rows.set_shape([None, *lookup.widths] if len(lookup.widths) == 1 else [None])
    for vector in (ids, counts, positions, epochs, norms, *untaught):
        vector.set_shape([None])
    rows = without_derivative(rows, upstream, name)
    group = lookup.group.subset(lookup.learning)
    slices = split_by_field(LookupGradients(group, ids, rows, counts, positions, epochs), norms)
    if lookup.training:
        return slices
    flags = tf.unstack(untaught[0], len(slices))
    return [marked_untaught(*pair) for pair in zip(slices, flags, strict=True)]
