"""The source of a static layer's rows: frozen tables, which stock operations read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from .inputs import TensorIds, find_padding, weighted_bags
from .layer import FieldSchema, LayerInput, Part, Rows
from .ops import Tensor, TensorOps

LAST_ID = 2**63 - 1  # It follows a table's sorted ids, so that no search ends beyond them.


class StaticTable(Protocol):
    """A `gradpipe.layers.frozen.FrozenTable` in a framework's tensors."""

    @property
    def count(self) -> int:
        """The number of ids, which is also the position of the row of zeros."""

    def find(self, ids: Tensor, ops: TensorOps) -> Tensor:
        """Give the position of each id's row, or that of the zeros."""

    def rows_at(self, positions: Tensor, ops: TensorOps) -> Tensor:
        """Give these rows, in the type of the layer's output."""


class StaticSource:
    """A `gradpipe.layers.layer.Source` that takes `TensorIds`, and reads each field by itself."""

    has_kernels = False

    def __init__(
        self, tables: Sequence[StaticTable], default_rows: Sequence[Tensor], ops: TensorOps
    ) -> None:
        self._tables = tables
        self._default_rows = default_rows
        self._ops = ops

    def conditions(self) -> None:
        return None

    def kernels_take(self, weights: Tensor) -> bool:
        return False

    def default_row(self, number: int) -> Tensor:
        return self._default_rows[number]

    def read(self, part: Part, given: LayerInput) -> Rows:
        (number,) = part.numbers
        ids = given.ids[number]
        weights = given.weights.get(number)
        return _read_field(self._ops, self._tables[number], part.fields[0], ids, weights)


def _read_field(
    ops: TensorOps, table: StaticTable, field: FieldSchema, ids: TensorIds, weights: Tensor
) -> Rows:
    """Read a row for each id. Those that are unknown, missing or padding get the row of zeros."""
    positions = table.find(ids.values, ops)
    if ids.present is not None:
        positions = ops.where(ids.present, positions, table.count)
    is_padding = find_padding(ops, field, ids)
    unmatched = None
    if field.has_default_row:
        unmatched = ops.equal(positions, table.count)
        if is_padding is not None:
            unmatched = unmatched & ~is_padding
        unmatched = unmatched[..., None]
    if is_padding is not None:
        positions = ops.where(~is_padding, positions, table.count)
    bags = weighted_bags(ops, field, ids, is_padding, weights)
    return Rows(table.rows_at(positions, ops), unmatched, bags)


def find_integers(
    ops: TensorOps, sorted_ids: Tensor, count: int, kind: str | None, given: Tensor
) -> Tensor:
    """Give the position of each of some flat ids among ``count`` sorted ones, or else ``count``."""
    ids = ops.as_int64(given)
    if ops.for_onnx:
        positions = ops.zeros_like(ids)
        for stride in strides(count):
            further = positions + stride
            positions = ops.where(ids < ops.take(sorted_ids, further), positions, further)
    else:
        positions = ops.search_sorted(sorted_ids, ids)
    is_found = ops.equal(ops.take(sorted_ids, positions), ids)
    if ops.is_unsigned(given) != (kind == "uint64"):  # -1 and 2**64 - 1 have the same bits.
        is_found = is_found & ~(ids < 0)
    return ops.where(is_found, positions, count)


def strides(count: int) -> list[int]:
    """Give the steps of a binary search among ``count`` sorted ids, for runtimes that have none.

    Start at 0, and take each stride unless it leads to a greater id than the one sought.
    """
    result = []
    while count > 1:
        result.append(count // 2)
        count -= count // 2
    return result


def gather_rows(ops: TensorOps, rows: Tensor, scales: Tensor, positions: Tensor) -> Tensor:
    """Gather rows, and scale int8 ones only then, so that no exporter stores them widened."""
    gathered = ops.take(rows, positions)
    if scales is None:
        return gathered
    return ops.cast(gathered, scales) * ops.take(scales, positions)
