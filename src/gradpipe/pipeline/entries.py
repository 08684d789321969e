"""The two forms in which the pipeline keeps gradients: one parameter's, and many tables'."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store

from .backend import Backend, MergedRows, Parameter
from .tensors import Flag, Scalar, Tensor

Key = TypeVar("Key")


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

    @property
    def unit_axes(self) -> tuple[int, ...] | None:
        """See `Gradients.unit_axes`."""
        rank = len(self.parameter.shape)
        if rank < 2:
            return None
        if self.parameter.units_first or self.ids is not None:
            return tuple(range(1, rank))
        return tuple(range(rank - 1))

    def with_value(self, value: Tensor) -> Entry:
        """Return a gradient of the same ids that is exactly ``value``."""
        return self._changed(value, None, None)

    def times(self, factor: Scalar) -> Entry:
        return self._changed(self.value, self.norm, _product(self.factor, factor))

    def _changed(self, value: Tensor, norm: Scalar | None, factor: Scalar | None) -> Entry:
        return Entry(
            self.parameter, value, self.ids, norm, factor, self.present, self.partial, self.lookup
        )

    def runs(self, keys: Sequence[Key]) -> Iterable[tuple[Key, Entry]]:
        """Do as `TableGradients.runs` does, for its one parameter."""
        return [(keys[0], self)]

    def dense_value(self, ops: Backend) -> Tensor:
        """Return ``value`` in the parameter's whole shape, without the factor."""
        if self.ids is None:
            return self.value
        return ops.densify(self.ids, self.value, self.parameter.shape[0])


@dataclass(eq=False, slots=True)
class TableGradients:
    """The gradients of many tables, which are ``factor * rows``.

    The backward pass of a layer call makes it, and the commit takes it. In between, processors,
    windows and collectives work on it whole. It is split into an `Entry` for each field only if a
    processor asks for each one's values.

    Attributes:
        group: The tables, one for each field.
        untaught: The tables whose gradients lack some ids: see `StoreGroup.untaught`.
        parameters: The optimizer's parameter for each field, in its order, once a step has it.
        factor: One for all fields, or a vector with one for each.
        stepped_factors: What each field was multiplied by, once a step has taken it. In a step,
            only gradients that are still the memory of the parameters' ``grad`` have these.
        partial: Whether these are one shard's rows, and other workers have the rest.
    """

    group: StoreGroup
    rows: RowGradients
    untaught: Container[Store] = ()
    parameters: Sequence[Parameter] = ()
    factor: Any = None
    stepped_factors: ndarray | None = None
    partial: bool = False

    @classmethod
    def of_entry(cls, entry: Entry, group: StoreGroup, ops: Backend) -> TableGradients:
        """Put the gradient of a table whose rows are on the host in this form."""
        ids = ops.to_host(entry.sparse_ids)
        values = ops.to_host(entry.value)
        rows = RowGradients.joined(group.widths.dims, [len(ids)], ids, values, entry.lookup)
        return cls(group, rows, (), [entry.parameter], entry.factor, None, entry.partial)

    @property
    def factors(self) -> ndarray:
        """A float64 vector with one factor for all fields, or one for each."""
        return np.array(1.0 if self.factor is None else self.factor, np.float64).reshape(-1)

    def norms(self) -> list[float]:
        """Give each field's L2 norm with its factor. Those of ``rows`` must have been taken."""
        norms = self.rows.norms
        return (norms if self.factor is None else norms * abs(self.factors)).tolist()

    def times(self, factor: Any) -> TableGradients:
        factor = factor if isinstance(factor, ndarray) else float(factor)
        product = _product(self.factor, factor)
        return TableGradients(
            self.group,
            self.rows,
            self.untaught,
            self.parameters,
            product,
            self.stepped_factors,
            self.partial,
        )

    def with_rows(self, rows: RowGradients) -> TableGradients:
        """Return gradients of the same tables that are exactly ``rows``."""
        return TableGradients(self.group, rows, (), self.parameters, partial=self.partial)

    def fields(self, start: int, stop: int) -> TableGradients:
        """Return the gradients of a run of fields, which share this object's memory."""
        if stop - start == len(self.group.stores):
            return self
        has_many_factors = isinstance(self.factor, ndarray) and self.factor.size > 1
        return TableGradients(
            self.group.subset(tuple(range(start, stop))),
            self.rows.fields(start, stop),
            self.untaught,
            self.parameters[start:stop],
            self.factor[start:stop] if has_many_factors else self.factor,
            None if self.stepped_factors is None else self.stepped_factors[start:stop],
            self.partial,
        )

    def runs(self, keys: Iterable[Key]) -> Iterator[tuple[Key, TableGradients]]:
        """Cut it where the fields' keys change, and give each run with its key."""
        start = 0
        for key, alike in itertools.groupby(keys):
            stop = start + len(list(alike))
            yield key, self.fields(start, stop)
            start = stop

    def split(self, ops: Backend) -> list[Entry]:
        """Return an entry for each field, which shares this object's memory."""
        entries = []
        factors = np.broadcast_to(self.factors, len(self.parameters))
        for number, parameter in enumerate(self.parameters):
            field = self.rows.field(number)
            entry = Entry(parameter, ops.from_host(field.rows), ops.from_host(field.ids))
            entry.norm = None if math.isnan(field.norms[0]) else field.norms[0]
            entry.factor = None if self.factor is None else factors[number]
            entry.partial = self.partial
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
