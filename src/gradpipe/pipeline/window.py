"""Sums of gradients over several steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradpipe.optim.gradients import is_worth_merging

from .backend import Backend, Memory, Parameter, sum_type
from .entries import Entry
from .tensors import Flag, Native, Scalar, Tensor

_ZERO = np.float64(0)
_PILES = ("new_ids", "new_rows", "new_count")


class Window:
    """Sums of gradients, in the front end's memory under ``prefix + part + "/" + parameter.key``.

    A parameter's sum is dense or sparse, as its first gradient was. These are the parts:

    - ``seen`` counts the gradients that have been added.
    - ``sum`` is a dense sum.
    - ``marks`` is above zero at the rows that sparse gradients have added to a dense sum. That is
      how a sparse sum is kept under XLA, where a buffer cannot grow.
    - ``ids`` and ``rows`` are a sparse sum.
    - ``new_ids``, ``new_rows`` and ``new_count`` are piles of what has yet to be merged into
      those. Merging in every call would make a long window cost the square of its length.
    """

    def __init__(self, memory: Memory, prefix: str, ops: Backend) -> None:
        self.memory = memory
        self.prefix = prefix
        self.ops = ops

    def _key(self, parameter: Parameter, part: str) -> str:
        return f"{self.prefix}{part}/{parameter.key}"

    def _has(self, parameter: Parameter, part: str) -> bool:
        return self._key(parameter, part) in self.memory

    def _dense_sum(self, parameter: Parameter) -> Tensor | None:
        key = self._key(parameter, "sum")
        return self.memory.buffer(key, parameter.shape, sum_type(parameter.dtype))

    def _sparse_sum(self, parameter: Parameter) -> tuple[Tensor, Tensor] | None:
        """Return the ids and rows that have been merged so far, if the memory has any."""
        shape = (0, *parameter.shape[1:])
        ids = self.memory.buffer(self._key(parameter, "ids"), (0,), "int64")
        rows = self.memory.buffer(self._key(parameter, "rows"), shape, sum_type(parameter.dtype))
        return None if ids is None or rows is None else (ids, rows)

    def _marks(self, parameter: Parameter) -> Tensor:
        marks = self.memory.buffer(self._key(parameter, "marks"), parameter.shape[:1], "float32")
        assert marks is not None  # Only a graph has marks, and it makes every buffer.
        return marks

    def add(self, entries: Sequence[Entry], weight: Scalar, counts: Flag = True) -> None:
        """Add ``weight`` times each gradient. ``counts`` is false for a discarded micro-batch."""
        ops = self.ops
        dense_parameters = []
        dense_values = []
        dense_factors = []
        for entry in entries:
            if entry.present is False:
                continue
            parameter = entry.parameter
            seen = self._key(parameter, "seen")
            added = ops.cast(counts, "float64") * ops.cast(entry.present, "float64")
            self.memory.write(seen, self.memory.read(seen, _ZERO) + added)
            factor = weight if entry.factor is None else weight * entry.factor
            if self._sums_sparsely(entry):
                (rows,) = ops.add_scaled([None], [entry.value], [factor])
                self._add_rows(parameter, entry.ids, rows)
            else:
                self._mark_rows(entry)
                dense_parameters.append(parameter)
                dense_values.append(entry.dense_value(ops))
                dense_factors.append(factor)
        totals = [self._dense_sum(parameter) for parameter in dense_parameters]
        sums = ops.add_scaled(totals, dense_values, dense_factors)
        for parameter, total in zip(dense_parameters, sums, strict=True):
            self.memory.write(self._key(parameter, "sum"), total)

    def _sums_sparsely(self, entry: Entry) -> bool:
        if self._has(entry.parameter, "ids"):
            return True
        can_start = not self.ops.fixed_shapes and not self._has(entry.parameter, "sum")
        return can_start and entry.ids is not None

    def _add_rows(self, parameter: Parameter, ids: Tensor | None, rows: Tensor) -> None:
        """Add to a sparse sum. A dense gradient, with no ids, counts as all rows."""
        ops = self.ops
        earlier = self._sparse_sum(parameter)
        if earlier is None:
            assert ids is not None
            self._write_sparse_sum(parameter, ops.adopt(ids, ids), rows)
            return
        merged_ids, _ = earlier
        ids = ops.adopt(np.arange(parameter.shape[0]) if ids is None else ids, merged_ids)
        if not self.memory.keeps_piles:
            self._write_sparse_sum(parameter, *self._merged_with(parameter, [ids], [rows]))
            return
        self.memory.push(self._key(parameter, "new_ids"), ids)
        self.memory.push(self._key(parameter, "new_rows"), rows)
        count_key = self._key(parameter, "new_count")
        piled = self.memory.read(count_key, np.int64(0)) + ops.length(ids)
        self.memory.write(count_key, piled)

        def merge() -> None:
            self._write_sparse_sum(parameter, *self._merged_with_piles(parameter))
            self._clear(parameter, _PILES)

        ops.branch(is_worth_merging(piled, ops.length(merged_ids)), merge, lambda: None)

    def _write_sparse_sum(self, parameter: Parameter, ids: Tensor, rows: Tensor) -> None:
        self.memory.write(self._key(parameter, "ids"), ids)
        self.memory.write(self._key(parameter, "rows"), rows)

    def _merged_with_piles(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        """Return the ids and rows of the whole sparse sum."""
        if not self.memory.keeps_piles:
            return self._merged_with(parameter, [], [])
        if self.ops.traced:  # So that this graph clears what another adds.
            self.memory.read(self._key(parameter, "new_count"), np.int64(0))
        shape = (0, *parameter.shape[1:])
        ids = self.memory.pile(self._key(parameter, "new_ids"), (0,), "int64")
        rows = self.memory.pile(self._key(parameter, "new_rows"), shape, sum_type(parameter.dtype))
        return self._merged_with(parameter, ids, rows)

    def _merged_with(
        self, parameter: Parameter, new_ids: list[Tensor], new_rows: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the ids and rows that have been merged so far, with these added."""
        earlier = self._sparse_sum(parameter)
        assert earlier is not None
        if not new_ids:
            return earlier
        ids = self.ops.concat([earlier[0], *new_ids])
        rows = self.ops.concat([earlier[1], *new_rows])
        merged = self.ops.merge(ids, rows, parameter.store is not None, ordered=True)
        return merged.ids, merged.rows

    def _mark_rows(self, entry: Entry) -> None:
        """Note which rows a gradient adds to a dense sum, if that began with a sparse one."""
        parameter = entry.parameter
        ids = entry.ids
        begins_sparse = ids is not None and not self._has(parameter, "sum")
        if not (begins_sparse or self._has(parameter, "marks")):
            return
        touched: Scalar = 1.0
        if ids is not None:
            touched = self.ops.densify(ids, self.ops.cast(ids >= 0, "float32"), parameter.shape[0])
        self.memory.write(self._key(parameter, "marks"), self._marks(parameter) + touched)

    def expect(self, parameters: Sequence[Parameter]) -> None:
        """Make buffers for gradients that this graph lacks, but that another graph may add."""
        for parameter in parameters:
            if self._has(parameter, "seen"):
                continue
            self.memory.read(self._key(parameter, "seen"), _ZERO)
            if len(parameter.shape) == 2 and not self.ops.fixed_shapes:
                self._sparse_sum(parameter)  # It may be a large embedding.
            else:
                self._dense_sum(parameter)

    def sums(self, parameters: Sequence[Parameter], last_added: Sequence[Entry]) -> list[Entry]:
        """Return what has been added. ``last_added`` tells a graph which sums surely exist."""
        certain = {entry.parameter for entry in last_added if entry.present is True}
        entries = []
        for parameter in parameters:
            if not self._has(parameter, "seen"):
                continue
            seen = self.memory.read(self._key(parameter, "seen"), _ZERO) > 0
            if self.ops.known(seen) is False:
                continue
            entry = self._sum_of(parameter)
            entry.present = True if self.ops.known(seen) or parameter in certain else seen
            entries.append(entry)
        return entries

    def _sum_of(self, parameter: Parameter) -> Entry:
        if self._has(parameter, "ids"):
            ids, rows = self._merged_with_piles(parameter)
            return Entry(parameter, rows, ids)
        total = self._dense_sum(parameter)
        assert total is not None
        if self._has(parameter, "marks"):
            ids = self.ops.nonzero(self._marks(parameter) > 0)
            return Entry(parameter, self.ops.take(total, ids), ids)
        return Entry(parameter, total)

    def clear(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            if self._has(parameter, "seen"):
                self._clear(parameter, ("seen", "sum", "marks", "ids", "rows", *_PILES))

    def _clear(self, parameter: Parameter, parts: Sequence[str]) -> None:
        for part in parts:
            if self._has(parameter, part):
                self.memory.clear(self._key(parameter, part))


def merge_piles(values: dict[str, Native], ops: Backend) -> dict[str, Native]:
    """Merge the piles among a memory's values into their sparse sums, for saving.

    Merging early changes no bit of the final sums.
    """
    result = dict(values)
    for key in values:
        stage, _, rest = key.partition("/")
        part, _, name = rest.partition("/")
        if part != "new_ids":
            continue
        ids_key = f"{stage}/ids/{name}"
        rows_key = f"{stage}/rows/{name}"
        ids = ops.concat([result[ids_key], *result.pop(key)])
        rows = ops.concat([result[rows_key], *result.pop(f"{stage}/new_rows/{name}")])
        result.pop(f"{stage}/new_count/{name}", None)
        merged = ops.merge(ids, rows, table=False, ordered=True)
        result[ids_key] = merged.ids
        result[rows_key] = merged.rows
    return result
