"""The tables of one layer call, which go through each phase together.

batch -> `plan` -> `gather` -> `gradients` -> (processors) -> `prepare` -> commit
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.block_update import BlockUpdate
from gradpipe.engine.local_tables import LocalTables
from gradpipe.engine.local_update import NormLimits
from gradpipe.engine.locks import Locks
from gradpipe.engine.matrix import gather_requested, step_records
from gradpipe.engine.plan import Plan
from gradpipe.engine.records import Found
from gradpipe.engine.table import LocalTable
from gradpipe.ids import arena
from gradpipe.ids.arena import Resolved
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS, NO_POSITIONS
from gradpipe.ids.strings import FieldStrings, Strings
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import widths_of
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients, merge_batch
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots
from gradpipe.rules import formula_of, slots_of

from .protocol import Store
from .routing import Route

Key = TypeVar("Key")
_MOST_SUBSETS = 1024  # That are kept for the next call.


def grouped(keys: Iterable[Key]) -> dict[Key, tuple[int, ...]]:
    """Return the numbers at which each distinct key stands."""
    numbers_by_key: dict[Key, list[int]] = {}
    for number, key in enumerate(keys):
        numbers_by_key.setdefault(key, []).append(number)
    return {key: tuple(numbers) for key, numbers in numbers_by_key.items()}


class StoreGroup:
    """A store for each field. Fields go by their numbers, and may share a store.

    Whole tables in this process are read *directly*, by one kernel call for each phase. The others
    are asked for the rows of their distinct keys.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = list(stores)
        self.spaces = [store.space for store in stores]
        self.widths = widths_of(tuple(store.dim for store in stores))
        self.locks = Locks(store.lock for store in stores)
        tables = [store.local for store in stores if store.local is not None]
        self._local = LocalTable.group(tables) if len(tables) == len(stores) else None
        self._is_direct = (
            self._local is not None
            and all(store.replicated for store in stores)
            and not self._local.has_initializer_function
        )
        self._freezings = [store.freezing for store in stores]
        self._movable = any(store.options.storage == "device" for store in stores)
        self._rules = [store.options.rule for store in stores]
        self._has_one_rule = self._rules.count(self._rules[0]) == len(stores)
        self.all_have_rules = None not in self._rules
        self._subsets: dict[tuple[int, ...], StoreGroup] = {}

    @property
    def _tables(self) -> LocalTables:
        """The tables in this process, for code that has no others to deal with."""
        assert self._local is not None
        return self._local

    def subset(self, fields: tuple[int, ...]) -> StoreGroup:
        if len(fields) == len(self.stores):
            return self
        if len(self._subsets) > _MOST_SUBSETS:
            self._subsets.clear()
        if fields not in self._subsets:
            self._subsets[fields] = StoreGroup([self.stores[number] for number in fields])
        return self._subsets[fields]

    @functools.cached_property
    def fields_of(self) -> dict[Store, tuple[int, ...]]:
        return grouped(self.stores)

    # Reading

    def plan(self, batch: Batch, threads: Threads) -> Plan:
        """Find where a batch's rows are."""
        self._note_frozen(batch)
        plan = None
        if self._is_direct and not (self._movable and self._tables.devices()):
            plan = self._tables.plan(batch, threads)
        return plan or Plan.of_requests(batch, threads)

    def _note_frozen(self, batch: Batch) -> None:
        candidates = [n for n, freezing in enumerate(self._freezings) if freezing.is_possible]
        if candidates:
            frozen = [number for number in candidates if self._freezings[number].is_frozen]
            batch.frozen = sorted({*batch.frozen, *frozen})

    def gather(self, plan: Plan, threads: Threads) -> ndarray:
        """Return the fields' bags side by side, as a new float32 ``[bags, sum of widths]``."""
        if plan.requests is not None:
            return self._gather_requested(plan, plan.requests, threads)
        sums = self._tables.gather(plan, threads)
        if plan.batch.training and plan.batch.frozen:
            self._gather_frozen_again(plan, sums, threads)
        return sums

    def _gather_frozen_again(self, plan: Plan, sums: ndarray, threads: Threads) -> None:
        """Read as in evaluation the frozen fields in which the kernel has met an absent id."""
        columns = self.widths.columns
        for number in plan.batch.frozen:
            if (plan.positions[plan.batch.span(number)] < 0).any():
                group = self.subset((number,))
                batch = plan.batch.select([number])
                batch.training = False
                rows = group.gather(group.plan(batch, threads), threads)
                sums[:, columns[number] : columns[number + 1]] = rows

    def _gather_requested(self, plan: Plan, requests: Batch, threads: Threads) -> ndarray:
        batch = plan.batch
        rows, present = self.read_rows(requests, threads)
        plan.absent = ~present[plan.positions]
        if not batch.training:
            plan.positions[plan.absent] = -1
        elif batch.frozen:
            by_field = self._by_field(Found(rows, present), requests)
            for number in batch.frozen:
                field_rows, field_present = by_field[number]
                field_rows.reshape(-1, self.widths.dims[number])[~field_present] = 0
        return gather_requested(rows, self.widths, plan, threads)

    def read_rows(self, batch: Batch, threads: Threads) -> Found:
        """Return a row for each id. Shards with the same peers are asked together."""
        by_peers = grouped(store.peers for store in self.stores)
        if len(by_peers) > 1:
            by_field: dict[int, Found] = {}
            for numbers in by_peers.values():
                group = self.subset(numbers)
                part = batch.select(numbers)
                found = group._by_field(group.read_rows(part, threads), part)
                by_field.update(zip(numbers, found, strict=True))
            return _joined([by_field[number] for number in range(batch.fields)])
        (peers,) = by_peers
        if peers is None:
            return self._read_here(batch, threads)
        route = Route(peers, self.spaces, batch, 4 * self.widths.dim_array)
        return route.ask(lambda asked: self._read_here(asked, threads))

    def _read_here(self, batch: Batch, threads: Threads) -> Found:
        """Read without the other workers: from this one's shards, or from whole tables."""
        found = self._local and self._local.read_rows(batch, threads)
        if found:
            return found
        sources = [store.local or store for store in self.stores]
        return _joined(
            [
                source.read(batch.keys(n), batch.training, threads)
                for n, source in enumerate(sources)
            ]
        )

    def _by_field(self, found: Found, batch: Batch) -> list[Found]:
        id_starts, float_starts = self.widths.starts(np.diff(batch.bounds()))[:, 1:-1]
        rows = np.split(found.rows, float_starts)
        return list(map(Found, rows, np.split(found.present, id_starts)))

    def weights(self, gradients: RowGradients, threads: Threads, owned: bool) -> ndarray | None:
        """Return the rows that gradients belong to, or None if each store must be asked.

        ``owned`` says that the ids of any shards are this worker's.
        """
        if self._local is None or not (owned or self._is_direct):
            return None
        batch = Batch.of_counts(np.diff(gradients.starts[0]), gradients.ids, True)
        found = self._local.read_rows(batch, threads)
        return None if found is None else found.rows

    # Reading on a device

    def device_layouts(self) -> tuple[object, ...] | None:
        """If any tables are read on a device, give each field's `LocalTable.device_layout`.

        Shards are not: their rows travel between the workers' hosts.
        """
        if not self._movable:
            return None
        layouts = tuple(
            store.local.device_layout() if store.local and store.replicated else None
            for store in self.stores
        )
        return layouts if any(layouts) else None

    def all_on_devices(self) -> bool:
        if not self._movable or self._local is None:
            return False
        return len(self._local.devices()) == len(self.stores)

    def read_on_device(self, batch: Batch, threads: Threads) -> tuple[Plan, Floats]:
        """Return a row for each id, from tables of one layout, with the plan that found them."""
        self._note_frozen(batch)
        with held:
            return self.locks.run(self._read_on_device, batch, threads)

    def _read_on_device(self, batch: Batch, threads: Threads) -> tuple[Plan, Floats]:
        plan = self._tables.plan(batch, threads)
        if plan is None:
            plan = self._tables.plan(batch, threads, any_handles=True)
            assert plan is not None
            plan.handles = None  # They are not all hashes.
        return plan, self._tables.rows_on_device(plan)

    # The backward pass

    def gradients(
        self, plan: Plan, grads: ndarray, threads: Threads, fields: tuple[int, ...] | None = None
    ) -> RowGradients:
        """Sum the gradient of what `gather` returned by id, for all fields or for some."""
        batch = plan.batch
        if batch.strings:
            batch = replace(batch, ids=self.handles(plan, threads, fields))
        chosen = None if fields is None or len(fields) == batch.fields else np.array(fields)
        found = plan.positions, plan.epochs
        return merge_batch(batch, self.widths, grads, threads, found, chosen)

    def handles(self, plan: Plan, threads: Threads, fields: tuple[int, ...] | None) -> ndarray:
        """Return a batch's handles. The strings of ``fields``, which get a gradient, are kept."""
        if not plan.batch.strings:
            return plan.batch.ids
        with held:
            return self.locks.run(self._remember_strings, plan, fields, threads)

    def _remember_strings(
        self, plan: Plan, fields: tuple[int, ...] | None, threads: Threads
    ) -> ndarray:
        batch = plan.batch
        strings = batch.with_arenas(self.spaces, fields)
        if plan.handles is None:
            resolved = Resolved(memory.copy(batch.ids), False)
            unchanged = np.zeros(batch.fields, bool)
        else:
            resolved = Resolved(memory.copy(plan.handles), True)
            unchanged = self._tables.unchanged_since(plan)
        for field_arena in filter(None, strings.arenas):
            field_arena.has_gradient = True
        arena.remember(strings, resolved, threads, (plan.positions, unchanged), batch.training)
        return resolved.handles

    # Gradients between workers, where ids travel as keys and not as handles

    def with_keys(self, counts: ndarray, handles: ndarray) -> Batch:
        """Make a batch of so many ids of each field, with their strings in place of handles."""
        batch = Batch.of_counts(counts, handles, True)
        fields = [n for n, space in enumerate(self.spaces) if space.has_strings and counts[n]]
        if fields:
            batch.ids = handles.copy()
            strings = {}
            for number in fields:
                span = batch.span(number)
                strings[number] = self.spaces[number].arena.locate(handles[span])
                batch.ids[span] = np.arange(counts[number])
            joined = FieldStrings.of(strings, batch.fields)
            joined.all = Strings.from_lengths(joined.all.packed(), joined.all.lengths)
            batch.strings = joined  # It has a copy, since an arena's strings may move.
        return batch

    def remember(self, batch: Batch, threads: Threads) -> ndarray:
        """Return the handles of ids that have arrived with a gradient, and keep their strings."""
        return self.handles(Plan(batch, NO_POSITIONS, NO_IDS), threads, None)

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
        batch = plan.batch
        if batch.training or not (plan.positions < 0).any():
            return []
        found = []
        have_absent_ids = plan.bags_with_absent_ids()
        for number in range(batch.fields) if fields is None else fields:
            bags = np.flatnonzero(have_absent_ids[number])
            if not len(bags) or number in batch.frozen:
                continue
            columns = slice(*self.widths.columns[number : number + 2])
            measured = None if grads is None else grads.reshape(batch.bags, -1)[bags, columns]
            if measured is None or number in defaults or measured.any():
                found.append(number)
        return found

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
        batches = self._batches_for_devices(chosen) if self._movable else []
        if len(batches) > 1:
            for fields in batches:
                group = self.subset(fields)
                yield from group.prepare(
                    group._take_fields(gradients, fields),
                    [chosen[number % len(chosen)] for number in fields],
                    scales[np.array(fields) % len(scales)],
                    threads,
                    write_back,
                    max_norms,
                )
            return
        limits = self._limit_of_each_id(gradients, max_norms) if max_norms else None
        if self._local is not None:
            yield self._local.prepare(gradients, chosen, scales, threads, limits)
            return
        for number, store in enumerate(self.stores):
            field = gradients.field(number)
            formula = chosen[number % len(chosen)]
            fetched = store.fetch(field.ids, formula.slots)
            field_limits = None if limits is None else limits[gradients.span(number)]
            scale = scales[number % len(scales)]
            records = step_records(fetched, formula, field.rows, scale, field_limits, threads)
            yield store.prepare_write(fetched, records, {}, write_back)

    def fetch_blocks(
        self,
        gradients: RowGradients,
        scales: ndarray,
        slots: Slots,
        optimizer_class: str,
        threads: Threads,
    ) -> BlockUpdate | None:
        """Do as `Store.fetch` does for all tables at once, or give None if each must be asked."""
        if self._local is None or gradients.dims != self.widths.dims:
            return None
        return self._local.fetch_blocks(gradients, scales, slots, optimizer_class, threads)

    def _limit_of_each_id(
        self, gradients: RowGradients, max_norms: Mapping[Store, NormLimits]
    ) -> ndarray | None:
        """Give each id the greatest norm of its row, unless none of these tables has a limit."""
        if max_norms.keys().isdisjoint(self.stores):
            return None
        limits = np.full(len(gradients.ids), np.inf)
        for number, store in enumerate(self.stores):
            if store in max_norms:
                span = gradients.span(number)
                limits[span] = max_norms[store](gradients.ids[span])
        return limits

    def _batches_for_devices(self, formulas: Sequence[Formula]) -> list[tuple[int, ...]]:
        """Sort the fields into those that one update can take. Those on the host are one batch."""
        keys = []
        for number, store in enumerate(self.stores):
            update_group = store.local and store.local.update_group()
            keys.append(update_group and (update_group, formulas[number % len(formulas)]))
        return list(grouped(keys).values())

    def _take_fields(self, gradients: RowGradients, fields: tuple[int, ...]) -> RowGradients:
        """Join the gradients of a larger group's ``fields``, which are this group's tables."""
        table = self.stores[0].local
        join = table.device.join if table and table.device else np.concatenate
        return RowGradients.concatenated([gradients.field(number) for number in fields], join)

    def _formulas(self, given: Sequence[Formula | None]) -> list[Formula]:
        """Put each table's rule in the place of what is given. One formula may serve all."""
        rule = self._rules[0]
        count = len(self.stores)
        if self._has_one_rule:
            if rule is None:
                count = len(given)
            elif not callable(rule.lr):
                return self._constant_formula
            elif self._local is not None and self._local.are_at_one_step():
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


def _joined(by_field: Sequence[Found]) -> Found:
    rows = np.concatenate([found.rows.reshape(-1) for found in by_field])
    return Found(rows, np.concatenate([found.present for found in by_field]))


def cannot_teach(table: str, remedy: str) -> RuntimeError:
    """Make the error for a step whose gradient is of ids that `StoreGroup.untaught` has found."""
    return RuntimeError(
        f"The table {table} was read in evaluation mode, where an id without a row reads as zeros, "
        f"and such ids got a gradient. No step could teach them, so this one changed nothing. "
        f"{remedy}"
    )
