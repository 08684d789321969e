"""The gradients of parameters, as the pipeline keeps them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup

from .backend import Backend, Parameter, Tensor


@dataclass(eq=False, slots=True)
class Entry:
    """One parameter's gradient: ``factor * value``. Scaling waits, so that it is done once."""

    parameter: Parameter
    value: Tensor
    ids: Tensor = None  # Distinct rows, if it is sparse.
    norm: Tensor = None  # Of `value`, if it is known.
    factor: Tensor = None
    present: Tensor = True  # In a graph, a predicate where only the run can tell if there is one.
    partial: bool = False  # These are one shard's rows, and other workers have the rest.
    origin: Any = None  # The front end's note of the lookup, while `ids` are still that one's.

    def with_value(self, value: Tensor) -> Entry:
        own = self.present, self.partial, self.origin
        return Entry(self.parameter, value, self.ids, None, None, *own)

    def times(self, factor: Tensor) -> Entry:
        factor = factor if self.factor is None else self.factor * factor
        own = self.present, self.partial, self.origin
        return Entry(self.parameter, self.value, self.ids, self.norm, factor, *own)


@dataclass(eq=False, slots=True)
class Bundle:
    """The entries of one layer call's tables, as the kernels left them.

    A norm, a factor and the update take it whole. It is split only if a processor looks closer.
    """

    parameters: Sequence[Parameter]
    group: StoreGroup
    gradients: RowGradients
    factor: Tensor = None

    @property
    def norm(self) -> float:
        return math.hypot(*self.gradients.norms.tolist())

    def times(self, factor: Tensor) -> Bundle:
        factor = factor if self.factor is None else self.factor * factor
        return Bundle(self.parameters, self.group, self.gradients, factor)

    def entries(self, ops: Backend) -> list[Entry]:
        result = []
        for number, parameter in enumerate(self.parameters):
            own = self.gradients.field(number)
            tensors = ops.from_host(own.rows), ops.from_host(own.ids)
            norm = None if math.isnan(own.norms[0]) else own.norms[0]
            result.append(Entry(parameter, *tensors, norm, self.factor))
            result[-1].origin = own.positions, own.epochs
        return result


def apply_factors(entries: Sequence[Entry], ops: Backend, *, overwrite: bool = True) -> None:
    waiting = [entry for entry in entries if entry.factor is not None]
    if waiting:
        values, factors = [e.value for e in waiting], [e.factor for e in waiting]
        scaled = ops.scale(values, factors, overwrite=overwrite)
        for entry, value in zip(waiting, scaled, strict=True):
            entry.value, entry.factor, entry.norm = value, None, None


def dense_value(entry: Entry, ops: Backend) -> Tensor:
    if entry.ids is None:
        return entry.value
    return ops.densify(entry.ids, entry.value, entry.parameter.shape[0])


def wide(dtype: str) -> str:
    """The type that sums of ``dtype`` are kept in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype
