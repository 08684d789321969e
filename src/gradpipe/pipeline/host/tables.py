"""From the gradients of layer calls to the pipeline's, and from those to the tables' updates."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.engine.plan import Plan
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim import flat
from gradpipe.optim.formulas import Formula
from gradpipe.optim.plan import Transaction
from gradpipe.pipeline.backend import Backend, Parameter
from gradpipe.pipeline.entries import Part, TableGradients
from gradpipe.pipeline.host.jobs import Job, RowState, jobs_for
from gradpipe.tables.stores.group import StoreGroup, cannot_teach
from gradpipe.tables.stores.protocol import Store


class Share(NamedTuple):
    """What one layer call adds to a step: its gradients, times a factor for each field."""

    call: TableGradients
    factors: ndarray


class OnRows(NamedTuple):
    """An optimizer without a kernel. ``step`` changes a job in place, and gives its scalars."""

    state: RowState
    step: Callable[[Job], ndarray]


def call_gradients(
    group: StoreGroup,
    plan: Plan,
    upstream: ndarray,
    learning: tuple[int, ...],
    defaulted: Sequence[int],
) -> TableGradients:
    """Sum the gradient of what a lookup gave by id, for the fields that are ``learning``."""
    upstream = np.asarray(upstream, np.float32)
    untaught = [group.stores[n] for n in group.untaught(plan, upstream, learning, defaulted)]
    rows = group.gradients(plan, upstream, DEFAULT_THREADS, learning)
    rows.measure(DEFAULT_THREADS)
    return TableGradients(group.subset(learning), rows, untaught)


def sum_shares(
    shares: Sequence[Share], parameters: Mapping[Store, Parameter], remedy: str, ops: Backend
) -> list[TableGradients]:
    """Give each of these tables one gradient. A call that shares no table with any stays whole."""
    uses: Counter[Store] = Counter()
    for call, factors in shares:
        uses.update(itertools.compress(call.group.stores, factors))
        for store in call.group.stores:
            if store in call.untaught and store in parameters and not store.freezing.is_frozen:
                raise cannot_teach(parameters[store].name, remedy)
    parts = []
    entangled = []
    for share in shares:
        stores = share.call.group.stores
        indices = [parameters[s].index for s in stores if s in parameters and uses[s] == 1]
        if len(indices) == len(stores) and indices == sorted(indices) and share.factors.all():
            part = TableGradients(share.call.group, share.call.rows)
            part.parameters = [parameters[store] for store in stores]
            parts.append(part if (share.factors == 1).all() else part.times(share.factors))
        else:
            entangled.append(share)
    return parts + _merged(entangled, parameters, ops)


def _merged(
    shares: Sequence[Share], parameters: Mapping[Store, Parameter], ops: Backend
) -> list[TableGradients]:
    used = {s for call, factors in shares for s in itertools.compress(call.group.stores, factors)}
    stores = [store for store in parameters if store in used]
    if not stores:
        return []
    places = {store: place for place, store in enumerate(stores)}
    addends = []
    for call, factors in shares:
        targets = np.array([places.get(store, -1) for store in call.group.stores])
        addends.append(flat.Addend(call.rows, np.where(factors != 0, targets, -1), factors))
    group = StoreGroup(stores)
    rows = flat.total(addends, group.widths.dims, ops.threads)
    return [TableGradients(group, rows, (), [parameters[store] for store in stores])]


def table_parts(parts: Iterable[Part], ops: Backend) -> list[TableGradients]:
    """Pick the tables' gradients, also those that a processor has split off."""
    found = []
    for part in parts:
        if isinstance(part, TableGradients):
            found.append(part)
        elif part.parameter.store is not None and part.present is not False:
            found.append(TableGradients.of_entry(part, StoreGroup([part.parameter.store]), ops))
    return found


def prepare(
    parts: Iterable[TableGradients],
    method_for: Callable[[Parameter], Formula | OnRows | None],
    ops: Backend,
    write_back: str | None = None,
) -> Iterator[Transaction]:
    """Do all of the updates that can fail. A table with a rule of its own needs no method."""
    for part in parts:
        for method, run in part.runs(map(method_for, part.parameters)):
            if not isinstance(method, OnRows):
                yield from run.group.prepare(
                    run.rows, [method], run.factors, ops.threads, write_back
                )
                continue
            rows = (
                run.rows if run.factor is None else flat.scaled(run.rows, run.factors, ops.threads)
            )
            for job in jobs_for(run.group, rows, method.state, ops.threads):
                yield job.finish(method.step(job), write_back)
