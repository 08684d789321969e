"""Sums of `HostTables`' gradients over several steps.

The memory has one pile for all of them. They are saved as `Window` has them, by parameter. A sum
does not depend on how its terms were grouped or on when they were merged, so a resumed window gives
the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradpipe.optim import flat
from gradpipe.optim.gradients import is_worth_merging
from gradpipe.pipeline.backend import Backend, Memory
from gradpipe.pipeline.entries import TableGradients
from gradpipe.pipeline.tensors import Native, Scalar
from gradpipe.pipeline.window import Window

from .host_tables import HostTables, Term, addends_of

_PILE = "held tables"  # Its key, after the window's prefix.


class _Held(NamedTuple):
    """A term in the pile, with the number of ids up to it that came after the first term."""

    term: Term
    piled: int


class TableWindow:
    def __init__(self, memory: Memory, prefix: str, tables: HostTables) -> None:
        self._memory: Any = memory  # Its piles can hold any object, since there is no graph.
        self._key = prefix + _PILE
        self._tables = tables
        self._ops = tables.ops
        if tables.places and self._key not in memory:
            self._take_loaded(Window(memory, prefix, tables.ops))

    def _take_loaded(self, window: Window) -> None:
        """Move the sums that a load has left by parameter to the pile."""
        parameters = list(self._tables.places)
        entries = window.sums(parameters, ())
        if not entries:
            return
        window.clear(parameters)
        for entry in entries:
            group = self._tables.group_of(entry.parameters)
            self._push(self._tables.term(TableGradients.of_entry(entry, group, self._ops), 1.0))

    @property
    def _pile(self) -> list[_Held]:
        return self._memory.pile(self._key, (), "")

    def _push(self, term: Term) -> None:
        pile = self._pile
        piled = pile[-1].piled + len(term.rows.ids) if pile else 0
        self._memory.push(self._key, _Held(term, piled))

    def add(self, parts: Sequence[TableGradients], factor: Scalar) -> None:
        """Keep a copy of ``factor`` times the gradients."""
        for part in parts:
            term = self._tables.term(part, factor)
            self._push(Term(term.keys, self._tables.stack([term], part.parameters)))
        pile = self._pile
        if pile and is_worth_merging(pile[-1].piled, len(pile[0].term.rows.ids)):
            merged = _merged(pile, self._ops)
            self._memory.clear(self._key)
            self._push(merged)

    def take(self, reduced: bool) -> list[TableGradients]:
        """Give the sums, and start again. If ``reduced``, shards hold only their own rows."""
        terms = [held.term for held in self._pile]
        keys = {key for term in terms for key in term.keys}
        parameters = [parameter for parameter in self._tables.places if parameter.key in keys]
        results = []
        if parameters:
            group = self._tables.group_of(parameters)
            addends = addends_of(terms, [parameter.key for parameter in parameters])
            rows = flat.total(addends, group.widths.dims, self._ops.threads, ordered=True)
            are_partial = [reduced and not store.replicated for store in group.stores]
            for is_partial, run in TableGradients(group, rows, (), parameters).runs(are_partial):
                run.partial = is_partial
                results.append(run)
        self._memory.clear(self._key)
        return results


def _merged(pile: Sequence[_Held], ops: Backend) -> Term:
    terms = [held.term for held in pile]
    dims: dict[str, int] = {}
    for term in terms:
        dims.update(zip(term.keys, term.rows.dims, strict=True))
    addends = addends_of(terms, list(dims))
    return Term(list(dims), flat.total(addends, tuple(dims.values()), ops.threads, ordered=True))


def by_parameter(values: dict[str, Native], ops: Backend) -> dict[str, Native]:
    """Replace the piles among a memory's values by each parameter's sum, for saving."""
    result = dict(values)
    for key in [key for key in values if key.endswith(f"/{_PILE}")]:
        prefix = key.removesuffix(_PILE)
        merged = _merged(result.pop(key), ops)
        for number, name in enumerate(merged.keys):
            field = merged.rows.field(number)
            result[f"{prefix}seen/{name}"] = np.float64(1)
            result[f"{prefix}ids/{name}"] = ops.from_host(field.ids)
            result[f"{prefix}rows/{name}"] = ops.from_host(field.rows)
    return result
