"""An optimizer's tables whose rows are in this process and on its host, as one group."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.optim import flat
from gradpipe.optim.gradients import RowGradients
from gradpipe.pipeline.backend import Backend, Parameter
from gradpipe.pipeline.entries import Entry, TableGradients
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.tensors import Scalar
from gradpipe.tables.stores.group import StoreGroup


class Term(NamedTuple):
    """``factors`` times some tables' gradients, with their parameters' keys. It can be pickled."""

    keys: Sequence[str]
    rows: RowGradients
    factors: float | ndarray = 1.0


class HostTables:
    """Sums such tables' gradients with no Python for each.

    Attributes:
        places: Each of their parameters, in the optimizer's order, with its place among them.
    """

    def __init__(self, parameters: Sequence[Parameter], ops: Backend) -> None:
        self.ops = ops
        on_host = [parameter for parameter in parameters if _is_on_host(parameter)]
        self.places = {parameter: place for place, parameter in enumerate(on_host)}

    @functools.cached_property
    def _group(self) -> StoreGroup:
        return StoreGroup([parameter.table for parameter in self.places])

    def group_of(self, parameters: Sequence[Parameter]) -> StoreGroup:
        """Give the tables of some of the parameters, which are in their order."""
        return self._group.subset(tuple(self.places[parameter] for parameter in parameters))

    def term(self, part: TableGradients, factor: Scalar) -> Term:
        keys = [parameter.key for parameter in part.parameters]
        return Term(keys, part.rows, float(factor) * part.factors)

    def stack(self, terms: Sequence[Term], parameters: Sequence[Parameter]) -> RowGradients:
        """Copy what the terms have for these parameters into one field for each."""
        addends = addends_of(terms, [parameter.key for parameter in parameters])
        dims = tuple(parameter.shape[1] for parameter in parameters)
        return flat.stack(addends, dims, self.ops.threads)


def _is_on_host(parameter: Parameter) -> bool:
    store = parameter.store
    return store is not None and store.local is not None and store.options.storage != "device"


def addends_of(terms: Sequence[Term], keys: Sequence[str]) -> list[flat.Addend]:
    """Aim the terms at a result that has a field for each of these keys."""
    places = {key: place for place, key in enumerate(keys)}
    addends = []
    for term in terms:
        targets = np.array([places.get(key, -1) for key in term.keys])
        addends.append(flat.Addend(term.rows, targets, term.factors))
    return addends


class Separated(NamedTuple):
    """The gradients of `HostTables`, and an entry for each other parameter."""

    whole: list[TableGradients]
    entries: list[Entry]


def separate(grads: Gradients, tables: HostTables | None) -> Separated:
    if tables is None:
        return Separated([], grads.entries())
    result = Separated([], [])
    for part in grads.parts:
        for is_on_host, run in part.runs([p in tables.places for p in part.parameters]):
            if isinstance(run, TableGradients) and is_on_host and not run.rows.on_device:
                result.whole.append(run)
                continue
            for entry in run.split(tables.ops) if isinstance(run, TableGradients) else [run]:
                if is_on_host and entry.present is True:
                    group = tables.group_of(entry.parameters)
                    result.whole.append(TableGradients.of_entry(entry, group, tables.ops))
                else:
                    result.entries.append(entry)
    return result
