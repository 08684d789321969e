"""The two forms in which the pipeline keeps gradients: one parameter's, and one layer call's."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store

from .backend import Backend, MergedRows, Parameter
from .tensors import Flag, Scalar, Tensor


@dataclass(eq=False, slots=True)
class Entry:
    """One parameter's gradient, which is ``factor * value``.

    Multiplying waits as the ``factor``, so that several scalings cost one pass over the value.

    Attributes:
        ids: If it is sparse, the distinct ids that the value has a row for.
        norm: The L2 norm of ``value``, if that has been taken.
        present: Whether there is a gradient at all. In a graph, only the run may be able to tell.
        partial: Whether these are one shard's rows, and other workers have the rest.
        lookup: The front end's note of the lookup that found ``ids``, while they are unchanged.
            With it the update need not search the table again.
    """

    parameter: Parameter
    value: Tensor
    ids: Tensor | None = None
    norm: Scalar | None = None
    factor: Scalar | None = None
    present: Flag = True
    partial: bool = False
    lookup: Any = None

    @classmethod
    def of_merged(cls, parameter: Parameter, merged: MergedRows) -> Entry:
        return cls(parameter, merged.rows, merged.ids, merged.norm)

    @property
    def parameters(self) -> Sequence[Parameter]:
        return (self.parameter,)

    @property
    def sparse_ids(self) -> Tensor:
        """The ``ids``, for code that has only sparse gradients to deal with."""
        assert self.ids is not None
        return self.ids

    @property
    def factor_or_one(self) -> Scalar:
        return 1.0 if self.factor is None else self.factor

    def with_value(self, value: Tensor) -> Entry:
        """Return a gradient of the same ids that is exactly ``value``."""
        return self._changed(value, None, None)

    def times(self, factor: Scalar) -> Entry:
        return self._changed(self.value, self.norm, _product(self.factor, factor))

    def _changed(self, value: Tensor, norm: Scalar | None, factor: Scalar | None) -> Entry:
        return Entry(
            self.parameter, value, self.ids, norm, factor, self.present, self.partial, self.lookup
        )

    def dense_value(self, ops: Backend) -> Tensor:
        """Return ``value`` in the parameter's whole shape, without the factor."""
        if self.ids is None:
            return self.value
        return ops.densify(self.ids, self.value, self.parameter.shape[0])


@dataclass(eq=False, slots=True)
class TableGradients:
    """The gradients of all tables of one layer call, which are ``factor * rows``.

    The backward pass makes it, and the commit takes it. In between, norms and factors work on it
    whole. It is split into an `Entry` for each field only if a processor looks closer.

    Attributes:
        group: The tables, one for each field.
        untaught: The tables whose gradients lack some ids: see `StoreGroup.untaught`.
        parameters: The optimizer's parameter for each field, once a step has taken it.
        stepped_factors: What each field was multiplied by, once a step has taken it.
    """

    group: StoreGroup
    rows: RowGradients
    untaught: Container[Store] = ()
    parameters: Sequence[Parameter] = ()
    factor: Scalar | None = None
    stepped_factors: ndarray | None = None

    @property
    def norm(self) -> float:
        """The L2 norm of all fields' ``rows`` together."""
        return math.hypot(*self.rows.norms.tolist())

    def times(self, factor: Scalar) -> TableGradients:
        product = _product(self.factor, factor)
        return TableGradients(self.group, self.rows, self.untaught, self.parameters, product)

    def split(self, ops: Backend) -> list[Entry]:
        """Return an entry for each field, which shares this object's memory."""
        entries = []
        for number, parameter in enumerate(self.parameters):
            field = self.rows.field(number)
            entry = Entry(parameter, ops.from_host(field.rows), ops.from_host(field.ids))
            entry.norm = None if math.isnan(field.norms[0]) else field.norms[0]
            entry.factor = self.factor
            entry.lookup = field.positions, field.epochs
            entries.append(entry)
        return entries


Part = Entry | TableGradients


def _product(earlier: Scalar | None, factor: Scalar) -> Scalar:
    return factor if earlier is None else earlier * factor


def apply_factors(entries: Sequence[Entry], ops: Backend, *, overwrite: bool = True) -> None:
    """Multiply the entries' values by the factors that are waiting, in one operation."""
    waiting = [entry for entry in entries if entry.factor is not None]
    if not waiting:
        return
    values = [entry.value for entry in waiting]
    factors = [entry.factor_or_one for entry in waiting]
    for entry, value in zip(waiting, ops.scale(values, factors, overwrite=overwrite), strict=True):
        entry.value = value
        entry.factor = None
        entry.norm = None
