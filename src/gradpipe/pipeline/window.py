"""Sums of gradients over several steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradpipe.optim.gradients import is_worth_merging

from .backend import Backend, Memory, Parameter, Tensor
from .entries import Entry, wide

_ZERO = np.float64(0)
_PILES = ("new_ids", "new_rows", "new_count")


class Window:
    """Sums of gradients, in the front end's memory under ``prefix``.

    A parameter's buffer is dense or holds only its touched rows, as its first gradient did. Under
    XLA, where a buffer cannot grow, touched rows are marked in a dense one. New rows wait in
    a pile until merging is worth it, or a long window would cost the square of its length.
    """

    def __init__(self, memory: Memory, prefix: str, ops: Backend) -> None:
        self.memory, self.prefix, self.ops = memory, prefix, ops

    def _key(self, parameter: Parameter, part: str) -> str:
        return f"{self.prefix}{part}/{parameter.key}"

    def _has(self, parameter: Parameter, part: str) -> bool:
        return self._key(parameter, part) in self.memory

    def _dense(self, parameter: Parameter) -> Tensor:
        key = self._key(parameter, "sum")
        return self.memory.buffer(key, parameter.shape, wide(parameter.dtype))

    def _sparse(self, parameter: Parameter) -> tuple[Tensor, Tensor]:
        shape = (0, *parameter.shape[1:])
        return (
            self.memory.buffer(self._key(parameter, "ids"), (0,), "int64"),
            self.memory.buffer(self._key(parameter, "rows"), shape, wide(parameter.dtype)),
        )

    def _marks(self, parameter: Parameter) -> Tensor:
        return self.memory.buffer(self._key(parameter, "marks"), parameter.shape[:1], "float32")

    def add(self, entries: Sequence[Entry], weight: Tensor, counts: Tensor = True) -> None:
        """Add ``weight`` times each gradient. ``counts`` is false for a discarded piece."""
        ops, memory = self.ops, self.memory
        dense = []
        for entry in entries:
            parameter, ids, value = entry.parameter, entry.ids, entry.value
            if entry.present is False:
                continue
            seen = self._key(parameter, "seen")
            now = ops.cast(counts, "float64") * ops.cast(entry.present, "float64")
            memory.write(seen, memory.read(seen, _ZERO) + now)
            factor = weight if entry.factor is None else weight * entry.factor
            starts_sparse = not (ids is None or ops.fixed_shapes or self._has(parameter, "sum"))
            if starts_sparse or self._has(parameter, "ids"):
                self._add_rows(parameter, ids, ops.add_scaled([None], [value], [factor])[0])
            else:
                dense.append((parameter, self._marked_dense(parameter, ids, value), factor))
        if dense:
            parameters, values, factors = zip(*dense, strict=True)
            totals = ops.add_scaled([self._dense(p) for p in parameters], values, factors)
            for parameter, total in zip(parameters, totals, strict=True):
                memory.write(self._key(parameter, "sum"), total)

    def _add_rows(self, parameter: Parameter, ids: Tensor, rows: Tensor) -> None:
        """Add to a sparse buffer. A dense gradient, with no ids, counts as all rows."""
        ops, (held_ids, held) = self.ops, self._sparse(parameter)
        if held is None:
            self._keep(parameter, ops.adopt(ids, ids), rows)
            return
        ids = ops.adopt(np.arange(parameter.shape[0]) if ids is None else ids, held_ids)
        if not self.memory.keeps_piles:
            self._keep(parameter, *self._merged(parameter, [ids], [rows]))
            return
        new_ids, new_rows, new_count = (self._key(parameter, pile) for pile in _PILES)
        self.memory.push(new_ids, ids)
        self.memory.push(new_rows, rows)
        count = self.memory.read(new_count, np.int64(0)) + ops.length(ids)
        self.memory.write(new_count, count)

        def merge() -> None:
            self._keep(parameter, *self._merged(parameter, *self._piles(parameter)))
            self._clear(parameter, _PILES)

        ops.branch(is_worth_merging(count, ops.length(held_ids)), merge, lambda: None)

    def _keep(self, parameter: Parameter, ids: Tensor, rows: Tensor) -> None:
        self.memory.write(self._key(parameter, "ids"), ids)
        self.memory.write(self._key(parameter, "rows"), rows)

    def _piles(self, parameter: Parameter) -> tuple[list[Tensor], list[Tensor]]:
        if not self.memory.keeps_piles:
            return [], []
        if self.ops.traced:  # So that this graph clears what another adds.
            self.memory.read(self._key(parameter, "new_count"), np.int64(0))
        shape = (0, *parameter.shape[1:])
        return (
            self.memory.pile(self._key(parameter, "new_ids"), (0,), "int64"),
            self.memory.pile(self._key(parameter, "new_rows"), shape, wide(parameter.dtype)),
        )

    def _merged(
        self, parameter: Parameter, ids: list[Tensor], rows: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ops, (held_ids, held) = self.ops, self._sparse(parameter)
        if not ids:
            return held_ids, held
        joined = ops.concat([held_ids, *ids]), ops.concat([held, *rows])
        return ops.merge(*joined, parameter.store is not None, ordered=True)[:2]

    def _marked_dense(self, parameter: Parameter, ids: Tensor, value: Tensor) -> Tensor:
        """A gradient for a dense buffer, whose touched rows are marked if it began sparse."""
        ops, shape = self.ops, parameter.shape
        if self._has(parameter, "marks") or (ids is not None and not self._has(parameter, "sum")):
            marks = (
                1.0 if ids is None else ops.densify(ids, ops.cast(ids >= 0, "float32"), shape[0])
            )
            self.memory.write(self._key(parameter, "marks"), self._marks(parameter) + marks)
        return value if ids is None else ops.densify(ids, value, shape[0])

    def expect(self, parameters: Sequence[Parameter]) -> None:
        """Make buffers for gradients that this graph lacks, but that another graph may add."""
        for parameter in parameters:
            if not self._has(parameter, "seen"):
                self.memory.read(self._key(parameter, "seen"), _ZERO)
                if len(parameter.shape) == 2 and not self.ops.fixed_shapes:
                    self._sparse(parameter)  # It may be a large embedding.
                else:
                    self._dense(parameter)

    def sums(self, parameters: Sequence[Parameter], certain: Sequence[Entry]) -> list[Entry]:
        """What has been added. The parameters of ``certain`` are known to have a sum."""
        ops, entries = self.ops, []
        given = {entry.parameter: entry for entry in certain}
        for parameter in parameters:
            if not self._has(parameter, "seen"):
                continue
            present = self.memory.read(self._key(parameter, "seen"), _ZERO) > 0
            if ops.known(present) is False:
                continue
            if ops.known(present) or (parameter in given and given[parameter].present is True):
                present = True
            if self._has(parameter, "ids"):
                ids, value = self._merged(parameter, *self._piles(parameter))
            else:
                ids, value = None, self._dense(parameter)
                if self._has(parameter, "marks"):
                    ids = ops.nonzero(self._marks(parameter) > 0)
                    value = ops.take(value, ids)
            entries.append(Entry(parameter, value, ids, present=present))
        return entries

    def clear(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            if self._has(parameter, "seen"):
                self._clear(parameter, ("seen", "sum", "marks", "ids", "rows", *_PILES))

    def _clear(self, parameter: Parameter, parts: Sequence[str]) -> None:
        for part in parts:
            if self._has(parameter, part):
                self.memory.clear(self._key(parameter, part))


def merge_piles(values: dict[str, Tensor], ops: Backend) -> dict[str, Tensor]:
    """Saved windows have no piles. Merging early changes no bit of the final sums."""
    result = dict(values)
    for key in values:
        stage, part, name = [*key.split("/", 2), "", ""][:3]
        if part == "new_ids":
            new_ids, new_rows, _ = (result.pop(f"{stage}/{pile}/{name}", None) for pile in _PILES)
            held = f"{stage}/ids/{name}", f"{stage}/rows/{name}"
            ids, rows = (
                ops.concat([result[held[0]], *new_ids]),
                ops.concat([result[held[1]], *new_rows]),
            )
            result[held[0]], result[held[1]], _ = ops.merge(ids, rows, False, ordered=True)
    return result
