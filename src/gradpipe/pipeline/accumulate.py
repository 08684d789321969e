"""Gradient accumulation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks
from .._config import register
from .backend import Backend, Memory, Parameter, Tensor
from .gradients import Entry, Gradients, wide
from .processor import Context, Gate, GradientProcessor

HELD = "accumulating"
_ZERO = np.float64(0)


class Window:
    """Sums of gradients, in the front end's memory under ``prefix``.

    A parameter's buffer is dense or holds only its touched rows, as its first gradient did. Under
    XLA, where a buffer cannot grow, touched rows are marked in a dense one.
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

    def add(self, entries: Sequence[Entry], weight: Any, counts: Any = True) -> None:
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
            ids = ops.adopt(ids, ids)
        else:
            ids = ops.adopt(np.arange(parameter.shape[0]), held_ids) if ids is None else ids
            ids, rows, _ = ops.merge(
                ops.concat([held_ids, ids]), ops.concat([held, rows]), parameter
            )
        self.memory.write(self._key(parameter, "ids"), ids)
        self.memory.write(self._key(parameter, "rows"), rows)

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
                ids, value = self._sparse(parameter)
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
                for part in ("seen", "sum", "marks", "ids", "rows"):
                    if self._has(parameter, part):
                        self.memory.clear(self._key(parameter, part))


@register
@dataclass(frozen=True)
class Accumulate(GradientProcessor):
    """Hold gradients back for ``steps`` calls, then pass on ``sum(w * g) / sum(w)``.

    ``w`` is each call's ``weight``; ``reduction="sum"`` passes on ``sum(g)``. Sparse gradients stay
    sparse, and half-precision ones are summed in float32. Processors listed after this one run
    once for each window.
    """

    steps: int
    reduction: str = "mean"

    def __post_init__(self) -> None:
        _checks.integer("Accumulate's steps", self.steps)
        _checks.choice("Accumulate's reduction", self.reduction, ("mean", "sum"))

    def initial_state(self) -> dict[str, Any]:
        return {"count": 0, "weight": 0.0}

    @staticmethod
    def _window(context: Context) -> Window:
        return Window(context._run.memory, context.state._prefix, context._ops)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        state, weight, window = context.state, context.weight, self._window(context)
        window.add(grads._entries, weight if self.reduction == "mean" else 1.0, weight > 0)
        if context._ops.traced:
            window.expect(grads._absent)
        state["count"] = count = state["count"] + 1
        state["weight"] += weight
        if not context._run.flushing:
            context._gates.append(Gate(count < self.steps, HELD, hold=True))
        return grads

    def _resume(self, grads: Gradients, context: Context) -> Gradients:
        ops, run, window = context._ops, context._run, self._window(context)
        context.weight = total = context.state["weight"]
        context.state["count"], context.state["weight"] = 0, 0.0
        entries = window.sums(run.parameters, grads._entries)
        window.clear(run.parameters)
        for entry in entries:
            store = entry.parameter.store
            entry.partial = run.reduced and store is not None and not store.replicated
        summed = {entry.parameter for entry in entries if entry.present is True}
        result = grads._with(entries, [p for p in grads._absent if p not in summed])
        if self.reduction == "sum":
            return result
        return result._times(1 / ops.where(total > 0, total, 1.0))
