"""The store whose rows are in this process."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ..ids.keys import NO_IDS, hashes
from ..kernels import combined, memory
from ..kernels import rows as row_kernels
from ..kernels.threads import Pool
from ..kernels.update import update
from ..update import formulas as fused
from ..update.formulas import Formula, Slot
from ..update.gradients import NO_FACTORS, NO_OFFSETS, Grouping
from . import snapshot
from .admission import Sketch
from .eviction import Eviction
from .index import Index, owners
from .options import ZEROS, Options
from .protocol import Commit, Scalars, Store
from .rows import Records

_PROBE_WORK = 16  # Finding an id costs as much as moving this many floats.


def _checksum(array: Any, start: int = 0) -> int:
    return zlib.crc32(array, start)


class LocalStore(Store):
    """An index, the records, and the policies that decide which ids have one."""

    copied = True
    shard: list[int] | None = None  # Its number and how many there are, if it is one.

    def __init__(self, options: Options, seed: int | None) -> None:
        super().__init__(options, seed)
        self.index = Index()
        self.records = Records(self.dim, options.rule._at(1.0).slots if options.rule else ())
        self.sketch = Sketch(options.sketch_size) if options.min_count > 1 else None
        self.eviction = Eviction(options.eviction, options.max_rows, options.ttl)
        self.clock = 0  # Updates so far. Unlike `steps`, it never starts again.
        self.edits = 0  # A checksum of the changes made by hand.
        self.journal = snapshot.Journal()
        self.hits = self.misses = self.admissions = self.evictions = 0

    # Reading

    def _first(self, training: bool) -> tuple[ndarray, int]:
        """What an absent id reads as, in the kernels' terms. A function is applied afterwards."""
        return (self.options.first, self.settle_seed()) if training else (ZEROS, 0)

    def pool_into(
        self,
        handles: ndarray,
        offsets: ndarray,
        factors: ndarray,
        out: ndarray,
        column: int,
        training: bool,
        pool: Pool,
        beside: Callable[[], object] | None = None,
    ) -> ndarray:
        """Write bags of rows to ``out``, while ``beside`` runs, and return the ids' slots."""
        slots = memory.empty((len(handles),), np.int32)
        arguments = slots, handles, *self._first(training), offsets, factors, out, column

        def read(start: int, stop: int) -> int:
            span = (offsets[start], offsets[stop]) if len(offsets) else (start, stop)
            absent = self.index.probe(handles, slots, *span)
            row_kernels.pool(*self.records.tagged, *arguments, start, stop)
            return absent

        work = len(handles) * (self.dim + _PROBE_WORK)
        tasks: list[Any] = [partial(read, *span) for span in pool.ranges(len(out), work)]
        with self.lock:
            results: list[Any] = pool.run([beside, *tasks] if beside else tasks, work)
            self._count_lookups(len(handles), sum(results[-len(tasks) :]))
        return slots

    def merge_and_pool(
        self,
        handles: ndarray,
        offsets: ndarray,
        factors: ndarray,
        out: ndarray,
        column: int,
        training: bool,
    ) -> Grouping:
        """`pool_into` on one thread, where merging ids first saves probing the repeats."""

        def kernel(*arrays: ndarray) -> int:
            with self.lock:
                table = *self.records.tagged, self.index.entries, self.index.salt
                batch = handles, *self._first(training), offsets, factors, out, column
                found, absent = combined.merge_and_pool(*table, *batch, *arrays)
                self._count_lookups(len(handles), absent)
            return found

        return Grouping(handles, offsets, factors, kernel)

    def _count_lookups(self, total: int, absent: int) -> None:
        self.hits += total - absent
        self.misses += absent

    def read(self, keys: ndarray, training: bool, pool: Pool) -> ndarray:
        rows = memory.empty((len(keys), self.dim))
        fill_later = training and (keys.dtype == object or callable(self.options.initializer))
        with self.lock:
            handles = self.ids.handles(keys)
            slots = self.pool_into(
                handles, NO_OFFSETS, NO_FACTORS, rows, 0, training and not fill_later, pool
            )
        if fill_later:
            rows[slots < 0] = self.first_rows(keys[slots < 0])
        return rows

    def present(self, keys: ndarray) -> ndarray:
        with self.lock:
            return self.index.find(self.ids.handles(keys)) >= 0

    def all_keys(self) -> ndarray:
        with self.lock:
            return self.ids.keys(self.index.ids())

    def fetch(self, handles: ndarray, slots: tuple[Slot, ...]) -> ndarray:
        records = np.empty((len(handles), self.dim + fused.width(slots, self.dim)), np.float32)
        with self.lock:
            self.use_slots(slots)
            found = self.index.find(handles)
            self.records.read(found, 0, records)
            records[found < 0, : self.dim] = self.first_rows(self.ids.keys(handles[found < 0]))
        records[found < 0, self.dim :] = fused.fresh_state(slots, self.dim)
        return records

    # Updating

    def use_slots(self, slots: tuple[Slot, ...]) -> None:
        """Lay records out for an optimizer that keeps ``slots``."""
        current = self.records.slots
        if current[: len(slots)] == slots:
            return
        old, new = ([(slot.name, slot.wide) for slot in group] for group in (current, slots))
        if old[: len(new)] == new:  # Only the first values differ.
            self.records.slots = slots + current[len(slots) :]
            return
        lost = [name for name, wide in old if (name, wide) not in new]
        if lost and self.index.count:
            warnings.warn(
                f"A table holds another optimizer's state ({', '.join(lost)}), which this one "
                "does not use and now replaces. The rows are kept. To resume instead, train with "
                "the optimizer that it was trained with.",
                stacklevel=2,
            )
        self.records = self.records.with_slots(slots, self.index.extent)
        if not set(old) & set(new):
            self.steps, self.scalars = 0, {}
        self.journal.forget()

    def reserve(self, extra: int, slots: tuple[Slot, ...] = ()) -> None:
        """Make room for ``extra`` more rows, or raise with every row as it was."""
        try:
            self.use_slots(slots)
            self.records.reserve(max(self.index.extent, self.index.count + extra))
            self.index.reserve(extra)
            self.eviction.reserve(self.index, self.clock, extra)
        except MemoryError as error:
            raise MemoryError(
                f"A table of {self.index.count:,} rows cannot grow by {extra:,}: {error}. It is "
                "unchanged. Set max_rows, call restrict(), or shard the table."
            ) from error

    def prepare(
        self, handles: ndarray, grads: ndarray, formula: Formula, scale: float, pool: Pool
    ) -> Commit:
        self.check_gradient(handles, grads)
        with self.lock:
            self.reserve(len(handles), formula.slots)
            if self.ids.kind == "string" or callable(self.options.initializer):
                return super().prepare(handles, grads, formula, scale, pool)
            settings = np.array(formula.settings(self.steps + 1), np.float64)
            reserved = self.records, self.index.count
        places = fused.places(formula.slots, self.dim)
        slots = np.empty(len(handles), np.int32)
        rule = places, slots, grads, formula.code, settings, scale * formula.sign

        def commit() -> None:
            with self.lock:
                if reserved != (self.records, self.index.count):  # Another thread came between.
                    self.reserve(len(handles), formula.slots)
                index = self.index.entries, self.index.salt, handles, self.clock + 1
                step = partial(combined.probe_and_update, *self.records.tagged, *rule, *index)
                # Halved, since the lookup has left the rows in this thread's cache.
                work = len(handles) * (self.records.width // 2 + _PROBE_WORK)
                absent = sum(pool.over(step, len(handles), work))
                self.eviction.touched(slots)
                if absent or self.sketch is not None:
                    self._step_new_rows(handles, slots, rule, pool)
                self._finish_update()

        return commit

    def _step_new_rows(self, handles: ndarray, slots: ndarray, rule: Any, pool: Pool) -> None:
        """Create the rows that are admitted, and update each while it is in the cache."""
        positions, added = self._admit(handles, slots)
        ids, size = handles[positions], max(2**17 // self.records.width, 1)
        slots[:] = -1
        slots[positions] = added

        def create_and_step(start: int) -> None:
            stop = min(start + size, len(ids))
            self._create(ids, added, start, stop)
            update(*self.records.tagged, *rule, positions[start], positions[stop - 1] + 1)

        tasks = [partial(create_and_step, start) for start in range(0, len(ids), size)]
        pool.run(tasks, 4 * len(ids) * self.records.width)

    def prepare_write(
        self, handles: ndarray, slots: tuple[Slot, ...], records: ndarray, scalars: Scalars
    ) -> Commit:
        self.check_gradient(handles, records, self.dim + fused.width(slots, self.dim))
        with self.lock:
            self.reserve(len(handles), slots)
            self.ids.keys(handles)  # Raises for a string that has been forgotten.

        def commit() -> None:
            with self.lock:
                self.reserve(len(handles), slots)
                found = self.index.find(handles, self.clock + 1)
                self.eviction.touched(found)
                positions, added = self._admit(handles, found)
                if records.shape[1] < self.records.width:
                    self._create(handles[positions], added, 0, len(added))
                found[positions] = added
                self.records.write(found, 0, records)
                self.scalars = scalars or self.scalars
                self._finish_update()

        return commit

    def _admit(self, handles: ndarray, slots: ndarray) -> tuple[ndarray, ndarray]:
        """Add the absent ids that have been seen often enough: their positions and slots."""
        positions = np.flatnonzero(slots < 0)
        if self.sketch is not None:
            counts = self.sketch.count(hashes(self.ids.keys(handles[positions])))
            positions = positions[counts >= self.options.min_count]
        self.admissions += len(positions)
        return positions, self._add(handles[positions], self.clock + 1)

    def _add(self, handles: ndarray, clock: int) -> ndarray:
        slots = self.index.add(handles, np.array([clock], np.int64))
        self.eviction.added(handles, slots, clock)
        self.ids.keep(handles)
        return slots

    def _create(self, handles: ndarray, slots: ndarray, start: int, stop: int) -> None:
        state = fused.fresh_state(self.records.slots, self.dim)
        arguments = slots, handles, self.options.first, self.settle_seed(), state, start, stop
        row_kernels.create(self.records.addresses, self.records.layout, *arguments)

    def _finish_update(self) -> None:
        self.clock += 1
        self.steps += 1
        self._left(self.eviction.enforce(self.index, self.clock), evicted=True)
        self.ids.tick()

    def _left(self, handles: ndarray, *, evicted: bool) -> int:
        if len(handles):
            self.journal.removed(self.ids.keys(handles), self.index.count)
            self.ids.release(handles)
            self.evictions += len(handles) * evicted
        return len(handles)

    # Changes by hand

    def owns(self, keys: ndarray) -> Any:
        """An index that picks the keys whose rows belong here."""
        if self.shard is None:
            return slice(None)
        return owners(hashes(keys), self.shard[1]) == self.shard[0]

    def upsert(self, keys: ndarray, rows: ndarray) -> None:
        """Set the rows of distinct keys."""
        with self.lock:
            self.reserve(len(keys))
            handles = self.ids.handles(keys, remember=True)
            slots = self.index.find(handles, self.clock)
            new = handles[slots < 0]
            slots[slots < 0] = added = self._add(new, self.clock)
            fresh = fused.fresh_state(self.records.slots, self.dim)
            for at in range(0, len(added) if fresh.size else 0, 4096):
                part = added[at : at + 4096]
                self.records.write(part, self.dim, np.repeat(fresh, len(part), axis=0))
            self.records.write(slots, 0, rows)
            self.edits = _checksum(rows, _checksum(handles, self.edits))

    def remove(self, keys: ndarray) -> int:
        with self.lock:
            removed = self.index.remove(self.ids.handles(keys))
            self.edits = _checksum(removed, self.edits)
            return self._left(removed, evicted=False)

    def restrict(self, rows: int) -> int:
        with self.lock:
            over = self.index.count > rows
            evicted = self.eviction.restrict(self.index, self.clock, rows) if over else NO_IDS
            self.edits = _checksum(evicted, self.edits)
            return self._left(evicted, evicted=True)

    # The whole

    def sorted_handles(self, *, changed_only: bool = False) -> ndarray:
        """Handles in the order of their keys, which does not depend on the table's history."""
        handles = self.index.ids(changed_only=changed_only)
        if self.ids.kind == "string":
            return handles[np.argsort(self.ids.keys(handles))]
        handles.view(self.ids.kind or "int64").sort()
        return handles

    @property
    def bytes(self) -> int:
        sketch = 0 if self.sketch is None else 2 * self.sketch.current.nbytes
        records = 4 * self.records.width * self.index.extent
        return records + self.index.bytes + self.eviction.bytes + self.ids.bytes + sketch

    def snapshot(self) -> dict[str, ndarray]:
        with self.lock:
            return snapshot.take(self)

    def restore(self, arrays: dict[str, ndarray]) -> None:
        loaded = LocalStore(self.options, None)
        snapshot.fill(loaded, arrays, self.shard)
        self.adopt(loaded)

    def adopt(self, other: LocalStore) -> None:
        """Take over another store's contents."""
        with self.lock:
            vars(self).update({**vars(other), "lock": self.lock})

    def fingerprint(self) -> int:
        marks = [self.seed or 0, self.clock, self.steps, self.index.count, self.edits]
        return _checksum(np.array(marks, np.int64))

    def __deepcopy__(self, memo: dict[int, Any]) -> LocalStore:
        copy = object.__new__(type(self))
        LocalStore.__init__(copy, self.options, None)
        vars(copy).update({**vars(self), **vars(copy)})
        copy.restore(self.snapshot())
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options, None), self.snapshot()

    def __setstate__(self, arrays: dict[str, ndarray]) -> None:
        self.restore(arrays)
