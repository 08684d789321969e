"""The source of a live layer's rows: its tables, read by one callback and one for the gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops
from numpy import ndarray

from gradpipe.engine.plan import Plan
from gradpipe.ids import encoded
from gradpipe.ids.batch import Batch, check_examples
from gradpipe.ids.keys import Id, naming
from gradpipe.keras.anchor import SHAPE, Anchor
from gradpipe.keras.backends.adapter import Spec
from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras_base.common import Tensor
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.layers import live
from gradpipe.layers.array_ops import ArrayOps
from gradpipe.layers.inputs import TensorIds, find_padding, weighted_bags
from gradpipe.layers.layer import LayerInput, Part, Route, Rows
from gradpipe.pipeline.host.tables import call_gradients
from gradpipe.tables.stores.group import StoreGroup


class KerasOps(ArrayOps):
    def __init__(self) -> None:
        super().__init__(ops, ops.cast)

    def is_padding(self, ids: Tensor, padding_id: Id) -> Tensor:
        return id_bytes.is_padding(ids, padding_id)


OPS: Any = KerasOps()


class LiveTables:
    """The tables of a layer's fields."""

    def __init__(self, anchors: Sequence[Anchor]) -> None:
        self.anchors = tuple(anchors)
        self.group = StoreGroup([anchor.store for anchor in anchors])


class LiveSource:
    """A `gradpipe.layers.layer.Source` for one call. It takes `TensorIds` of flat, encoded ids."""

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
        """A traced tensor does not say whether its gradient will be asked for."""
        return False

    def default_row(self, number: int) -> Tensor:
        return self._default_rows[number]

    def read(self, part: Part, given: LayerInput) -> Rows:
        fields: list[TensorIds] = [given.ids[number] for number in part.numbers]
        lookup = _Lookup(self._tables, part, fields, self._training)
        placeholders = [anchor.value for anchor in lookup.distinct_anchors]
        rows, unmatched, *_ = BACKEND.look_up(lookup, placeholders, [ids.values for ids in fields])
        shape = rows.shape[0], *part.row_shape
        unmatched = ops.reshape(unmatched, shape) if part.defaulted else None
        bags = None
        if part.route is Route.STOCK:
            field = part.fields[0]
            weights = given.weights.get(part.numbers[0])
            bags = weighted_bags(
                OPS, field, fields[0], find_padding(OPS, field, fields[0]), weights
            )
        return Rows(ops.reshape(rows, shape), unmatched, bags)


class _Lookup:
    """A `gradpipe.keras.backends.adapter.HostLookup` of one part. It holds no tensor."""

    def __init__(
        self, tables: LiveTables, part: Part, fields: Sequence[TensorIds], training: bool | None
    ) -> None:
        self._part = part
        self._group = tables.group.subset(part.numbers)
        self._training = training
        anchors = [tables.anchors[number] for number in part.numbers]
        self.distinct_anchors = list({id(anchor): anchor for anchor in anchors}.values())
        self._learning = tuple(place for place, anchor in enumerate(anchors) if anchor.trainable)
        self._frozen = [place for place, anchor in enumerate(anchors) if not anchor.trainable]
        pools = part.route is Route.KERNELS
        self._bag_shapes = [ids.bags.shape if ids.bags and pools else None for ids in fields]
        counts = [ids.values.shape[0] for ids in fields]
        examples = [(shape or [n])[0] for shape, n in zip(self._bag_shapes, counts, strict=True)]
        check_examples(part.names, examples)
        width = sum(part.dims)
        self.specs = [
            Spec((examples[0], width), "float32"),
            Spec((examples[0], width if part.defaulted else 0), "bool"),
            Spec((sum(counts),), "int32"),
            Spec((2 * len(fields),), "int32"),  # The tables' epochs, as halves of int64.
        ]

    def _batch(self, arrays: Sequence[ndarray], has_gradient: bool) -> Batch:
        columns = []
        for name, array, shape in zip(self._part.names, arrays, self._bag_shapes, strict=True):
            with naming(name):
                column = encoded.decode(array)
            columns.append(
                column if shape is None else replace(column, shape=tuple(shape)).rows_as_bags()
            )
        training = has_gradient if self._training is None else self._training
        training = training and bool(self._learning)
        batch = live.batch_for(self._part, self._group.spaces, columns, {}, training)
        batch.frozen = self._frozen
        return batch

    def forward(self, has_gradient: bool, *ids: ndarray) -> list[ndarray]:
        batch = self._batch(ids, has_gradient)
        plan = self._group.plan(batch, DEFAULT_THREADS)
        rows = self._group.gather(plan, DEFAULT_THREADS)
        unmatched = np.zeros(self.specs[1].shape, bool)
        if self._part.defaulted:
            unmatched = plan.unmatched(self._part.defaulted).T.repeat(self._part.dims, 1)
        positions = np.pad(plan.positions, (0, self.specs[2].shape[0] - len(plan.positions)))
        return [rows, unmatched, positions, plan.epochs.view(np.int32)]

    def backward(self, upstream: ndarray, *results_and_ids: ndarray) -> ndarray:
        _, positions, epochs, *ids = results_and_ids
        codes = np.zeros((len(self.distinct_anchors), *SHAPE), np.float32)
        if not self._learning:
            return codes
        batch = self._batch(ids, True)
        plan = Plan(batch, positions[: len(batch.ids)].copy(), epochs.copy().view(np.int64))
        call = call_gradients(self._group, plan, upstream, self._learning, self._part.defaulted)
        for number, anchor in enumerate(self.distinct_anchors):
            if fields := call.group.fields_of.get(anchor.store):
                codes[number] = anchor.slots.keep(call, math.hypot(*call.rows.norms[list(fields)]))
        return codes
