"""The tables of one layer call, which go through each phase together.

batch -> `plan` -> `gather` -> `gradients` -> (processors) -> `prepare` -> commit
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.contents import Contents
from gradpipe.engine.local_tables import LocalTables, gather_rows
from gradpipe.engine.local_update import LocalUpdate, NormLimits, shrinkage
from gradpipe.engine.locks import Locks
from gradpipe.engine.matrix import Matrix
from gradpipe.engine.plan import Plan
from gradpipe.engine.storage.devices import Device, update_for
from gradpipe.ids import arena
from gradpipe.ids.arena import Use
from gradpipe.ids.batch import Batch
from gradpipe.kernels.head import STALE
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import widths_of
from gradpipe.optim import slots as slot_module
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import RowGradients, merge_batch
from gradpipe.optim.plan import Transaction
from gradpipe.rules import formula_of, slots_of

from .protocol import Found, Store

Key = TypeVar("Key")
_MAY_BE_FROZEN = operator.attrgetter("freezing.is_possible")
_PROGRESS = operator.attrgetter("head.steps", "head.state_token")


def grouped(keys: Iterable[Key]) -> dict[Key, tuple[int, ...]]:
    """The numbers of equal keys."""
    found: dict[Key, list[int]] = {}
    for number, key in enumerate(keys):
        found.setdefault(key, []).append(number)
    return {key: tuple(numbers) for key, numbers in found.items()}


class StoreGroup:
    """A store for each field. Tables in this process take one kernel call for each phase, and
    with integer ids no Python for each field. The others are asked for their distinct keys."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = list(stores)
        self.spaces = [store.space for store in stores]
        self.widths = widths_of(tuple(store.dim for store in stores))
        here = [store.contents for store in stores if store.contents is not None]
        self._local = LocalTables(here) if len(here) == len(stores) else None
        whole = self._local and all(store.replicated for store in stores)
        self._direct = (
            self._local if whole and self._local and not self._local.with_functions else None
        )
        self.locks = Locks(store.lock for store in stores)
        self._movable = any(store.options.storage == "device" for store in stores)
        self._rules = [store.options.rule for store in stores]
        self._one_rule = self._rules.count(self._rules[0]) == len(stores)
        self.all_have_rules = None not in self._rules
        self._subsets: dict[tuple[int, ...], StoreGroup] = {}

    def subset(self, fields: tuple[int, ...]) -> StoreGroup:
        if len(fields) == len(self.stores):
            return self
        if fields not in self._subsets:
            self._subsets[fields] = StoreGroup([self.stores[number] for number in fields])
        return self._subsets[fields]

    @functools.cached_property
    def fields_of(self) -> dict[Store, tuple[int, ...]]:
        """Fields may share a store."""
        return grouped(self.stores)

    # Reading

    def plan(self, batch: Batch, threads: Threads) -> Plan:
        self._note_frozen(batch)
        if self._direct is not None and not (self._movable and self._direct.places()):
            if not batch.strings:
                return Plan(batch, *self._direct.plan(batch, threads))
            if plan := self.locks.run(self._resolved, batch, threads):
                return plan
        ids, starts, positions = batch.distinct_ids(threads)
        requests = np.split(ids, starts[1:-1])
        for number, start in enumerate(starts[:-1].tolist()):
            positions[batch.span(number)] -= start
            if number in batch.strings:
                requests[number] = batch.strings[number][requests[number]].keys()
        return Plan(batch, positions, np.full(batch.fields, STALE), requests)

    def _note_frozen(self, batch: Batch) -> None:
        if any(map(_MAY_BE_FROZEN, self.stores)):
            by_processors = [n for n, store in enumerate(self.stores) if store.freezing.is_frozen]
            batch.frozen = sorted({*batch.frozen, *by_processors})

    def kinds(self) -> dict[object, tuple[int, ...]] | None:
        """If any tables are read on a device, the fields of each `Contents.kind`.

        Shards are not: their rows travel between the workers' hosts.
        """
        if not self._movable:
            return None
        kinds = grouped(
            s.contents.kind if s.contents and s.replicated else None for s in self.stores
        )
        return kinds if any(kinds) else None

    def all_on_devices(self) -> bool:
        local = self._local if self._movable else None
        return local is not None and len(local.places()) == len(self.stores)

    def locate(self, batch: Batch, threads: Threads) -> Plan:
        """A plan whose positions are the tables' own, for whoever can read those. Hold `locks`."""
        assert self._local is not None
        self._note_frozen(batch)
        if batch.strings and (plan := self._resolved(batch, threads)):
            return plan
        handles = batch.ids.copy()
        for number in batch.strings:
            handles[batch.span(number)] = self.spaces[number].handles(batch.keys(number))
        return Plan(batch, *self._local.plan(replace(batch, ids=handles), threads))

    def _uses(self, batch: Batch, fields: Iterable[int], current: Sequence[bool] = ()) -> list[Use]:
        bounds, current = batch.bounds(), current or [False] * batch.fields
        return [
            Use(self.spaces[n].arena, batch.strings[n], bounds[n], bounds[n + 1], current[n])
            for n in fields
            if n in batch.strings
        ]

    def _resolved(self, batch: Batch, threads: Threads) -> Plan | None:
        """None if two strings share a hash: kernels take first values from handles."""
        assert self._local is not None
        handles = memory.copy(batch.ids)
        if not arena.resolve(self._uses(batch, batch.strings), handles, threads):
            return None
        found = self._local.plan(replace(batch, ids=handles), threads)
        return Plan(batch, *found, handles=handles)

    def gather(self, plan: Plan, threads: Threads) -> ndarray:
        """The fields' bags side by side, as a new float32 ``[bags, sum of widths]``."""
        batch = plan.batch
        if plan.requests is None:
            assert self._direct is not None
            batch = batch if plan.handles is None else replace(batch, ids=plan.handles)
            sums = self._direct.gather(batch, plan.positions, plan.epochs, threads)
            if batch.training and batch.frozen:
                self._gather_frozen_again(plan, sums, threads)
            return sums
        matrices, found = [], self._read(plan.requests, batch.training, threads)
        plan.present = [present for _, present in found]
        for number, (rows, present) in enumerate(found):
            matrices.append(Matrix(rows, rows.shape[1]))
            if not batch.training:
                positions = plan.positions[batch.span(number)]
                positions[~present[positions]] = -1
            elif number in batch.frozen:
                rows[~present] = 0
        cells = np.array([matrix.cell for matrix in matrices])
        out = gather_rows(cells, self.widths, batch, plan.positions, plan.epochs, threads)
        assert out is not None
        return out

    def _gather_frozen_again(self, plan: Plan, out: ndarray, threads: Threads) -> None:
        """Read as in evaluation the frozen fields in which the kernel has met an absent id."""
        batch, columns = plan.batch, self.widths.columns
        for number in batch.frozen:
            if (plan.positions[batch.span(number)] < 0).any():
                group, field = self.subset((number,)), batch.select([number])
                field.training = False
                rows = group.gather(group.plan(field, threads), threads)
                out[:, columns[number] : columns[number + 1]] = rows

    def untaught(
        self,
        plan: Plan,
        grads: ndarray | None,
        fields: Iterable[int] | None = None,
        defaults: Container[int] = (),
    ) -> list[int]:
        """Find the fields in which an id without a row got a gradient, outside training.

        It was read as zeros, and `gradients` leaves it out, so a step would never teach it: see
        `cannot_teach`. ``grads`` is the gradient of what `gather` returned. Without that, and in
        the fields that have ``defaults``, their default rows, every such id counts.
        """
        batch, columns = plan.batch, self.widths.columns
        if batch.training or not (plan.positions < 0).any():
            return []
        found = []
        for number in range(batch.fields) if fields is None else fields:
            bags = plan.bags_of_absent_ids(number)
            if not len(bags) or number in batch.frozen:
                continue
            span = slice(columns[number], columns[number + 1])
            if (
                grads is None
                or number in defaults
                or grads.reshape(batch.bags, -1)[bags, span].any()
            ):
                found.append(number)
        return found

    def unmatched(self, plan: Plan, fields: Iterable[int]) -> ndarray:
        """After `gather`, which of ``[bags, fields]`` read a default row, in these ``fields``.

        Those are of missing values, and of ids without a row.
        """
        batch = plan.batch
        unmatched = np.zeros((batch.fields, batch.bags), bool)
        for number in fields:
            unmatched[number][plan.bags_of_absent_ids(number)] = True
            if number in batch.present:
                unmatched[number] |= ~batch.present[number]
        return unmatched.T

    def _read(self, requests: list[ndarray], training: bool, threads: Threads) -> list[Found]:
        routes = grouped((type(store), store.peers) for store in self.stores)
        found: dict[int, Found] = {}
        for numbers in routes.values():
            stores, keys = [self.stores[n] for n in numbers], [requests[n] for n in numbers]
            replies = stores[0].read_together(stores, keys, training, threads)
            found.update(zip(numbers, replies, strict=True))
        return [found[number] for number in range(len(self.stores))]

    def gradients(
        self, plan: Plan, grads: ndarray, threads: Threads, fields: tuple[int, ...] | None = None
    ) -> RowGradients:
        """The gradients of all fields or of some, from that of what `gather` returned."""
        batch = plan.batch
        if batch.strings:
            batch = replace(batch, ids=self.handles(plan, threads, fields))
        chosen = None if fields is None or len(fields) == batch.fields else np.array(fields)
        return merge_batch(
            batch, self.widths, grads, threads, (plan.positions, plan.epochs), chosen
        )

    def handles(self, plan: Plan, threads: Threads, fields: tuple[int, ...] | None) -> ndarray:
        """The batch's. Only the strings of ``fields``, which get a gradient, are remembered."""
        if not plan.batch.strings:
            return plan.batch.ids
        with held:
            return self.locks.run(self._remembered, plan, fields, threads)

    def _remembered(self, plan: Plan, fields: tuple[int, ...] | None, threads: Threads) -> ndarray:
        batch, current = plan.batch, []
        if plan.handles is not None and self._local is not None:
            epochs = zip(self._local.tables, plan.epochs.tolist(), strict=True)
            current = [table.head.epoch == epoch for table, epoch in epochs]
        handles = memory.copy(batch.ids if plan.handles is None else plan.handles)
        if uses := self._uses(batch, batch.strings if fields is None else fields, current):
            options = {"hashed": plan.handles is not None, "training": batch.training}
            arena.remember(uses, batch.ids, plan.positions, handles, threads, **options)
        return handles

    # Updating

    def prepare(
        self,
        gradients: RowGradients,
        formulas: Sequence[Formula | None],
        scales: ndarray,
        threads: Threads,
        write_back: str | None = None,
        max_norms: Mapping[Store, NormLimits] | None = None,
    ) -> Iterator[Transaction]:
        """Get ready to update distinct tables with ``scales`` times their gradients.

        A table follows its own rule, or else its formula. ``formulas`` and ``scales`` are one for
        all tables, or one for each. A sharded table's gradient is of the ids that it owns.
        In a table that has one of ``max_norms``, those ids' rows are first scaled down to those.
        """
        if gradients.dims != self.widths.dims or len(self.fields_of) < len(self.stores):
            raise ValueError(
                f"Gradients of widths {gradients.dims} cannot update tables of {self.widths.dims}, "
                "or one table twice. Keep a gradient's shape, and sum a shared table's first."
            )
        chosen = self._formulas(formulas)
        if self._movable and (parts := self._apart(chosen)):
            for fields in parts:
                theirs = [chosen[number % len(chosen)] for number in fields]
                group, factors = self.subset(fields), scales[np.array(fields) % len(scales)]
                yield from group.prepare(
                    group._joined(gradients, fields),
                    theirs,
                    factors,
                    threads,
                    write_back,
                    max_norms,
                )
            return
        limits = self._limits(gradients, max_norms) if max_norms else None
        if self._local is not None:
            update = update_for(self._local.tables[0]) if self._movable else LocalUpdate
            method = self._local.method_for(chosen, len(gradients.values))
            prepared = update(self._local, gradients, method, threads, scales, max_norms=limits)
            yield Transaction(prepared.commit)
            return
        for number, store in enumerate(self.stores):
            own, formula = gradients.field(number), chosen[number % len(chosen)]
            fetched = store.fetch(own.ids, formula.slots)
            records, spans = (
                fetched.records.copy(),
                slot_module.columns(formula.slots, store.dim).values(),
            )
            if limits is not None:
                rows, span = (
                    records[:, : store.dim],
                    slice(*gradients.starts[0, number : number + 2]),
                )
                rows *= shrinkage(rows, limits[span])
            Matrix(records, store.dim).step(
                formula,
                [4 * span.start for span in spans],
                fetched.steps,
                np.arange(len(records)),
                own.values,
                scales[number % len(scales)],
                threads,
            )
            yield store.prepare_write(fetched, records, {}, write_back)

    def _limits(
        self, gradients: RowGradients, max_norms: Mapping[Store, NormLimits]
    ) -> ndarray | None:
        """Give each id the greatest norm of its row, unless none of these tables has a limit."""
        if max_norms.keys().isdisjoint(self.stores):
            return None
        limits = np.full(len(gradients.ids), np.inf)
        for number, store in enumerate(self.stores):
            if store in max_norms:
                span = slice(*gradients.starts[0, number : number + 2])
                limits[span] = max_norms[store](gradients.ids[span])
        return limits

    def _apart(self, formulas: Sequence[Formula]) -> list[tuple[int, ...]]:
        """The fields that can be updated together, unless all can."""

        def key(table: Contents | None, formula: Formula) -> object:
            kind = table and table.kind
            return table and kind and (kind, formula, table.head.steps, *table.scalars)

        parts = grouped(map(key, [s.contents for s in self.stores], itertools.cycle(formulas)))
        return list(parts.values()) if len(parts) > 1 else []

    def _joined(self, gradients: RowGradients, fields: tuple[int, ...]) -> RowGradients:
        """Those of a larger group's ``fields``, which are this one's."""
        place = getattr(self.stores[0].contents, "place", None)
        join = place.join if isinstance(place, Device) else np.concatenate
        return RowGradients.concatenated(list(map(gradients.field, fields)), join)

    def _formulas(self, given: Sequence[Formula | None]) -> list[Formula]:
        rule, count = self._rules[0], len(self.stores)
        if self._one_rule and rule is None:
            count = len(given)
        elif self._one_rule and rule is not None:
            if not callable(rule.lr):
                return self._constant_formula
            if self._local is not None and len(set(map(_PROGRESS, self._local.tables))) == 1:
                count = 1
        return [self._formula(number, given[number % len(given)]) for number in range(count)]

    @functools.cached_property
    def _constant_formula(self) -> list[Formula]:
        return [self._formula(0, None)]

    def _formula(self, number: int, given: Formula | None) -> Formula:
        rule = self._rules[number]
        if rule is None:
            assert given is not None
            return given
        return formula_of(rule, lambda: self.stores[number].steps_for(slots_of(rule)))


def cannot_teach(table: str, remedy: str) -> RuntimeError:
    """Make the error for a step whose gradient is of ids that `StoreGroup.untaught` has found."""
    return RuntimeError(
        f"The table {table} was read in evaluation mode, where an id without a row reads as zeros, "
        f"and such ids got a gradient. No step could teach them, so this one changed nothing. "
        f"{remedy}"
    )
