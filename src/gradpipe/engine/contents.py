"""All that a table holds in this process: an index, records, and the policies that bound them."""

from __future__ import annotations

import copy
import ctypes
import os
import secrets
import warnings
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.engine.owners.ownership import Owner, OwnerReference
from gradpipe.engine.snapshots.changes import Changes
from gradpipe.engine.storage.disk import DiskRows
from gradpipe.engine.storage.rows import HostRows, Rows
from gradpipe.ids.keys import NO_IDS, hashes
from gradpipe.ids.space import IdSpace
from gradpipe.kernels import catch_up
from gradpipe.kernels.head import Head
from gradpipe.kernels.history import ERA
from gradpipe.kernels.lookup import gatherer
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.widths import compiled_width
from gradpipe.optim import slots as slot_module
from gradpipe.optim.history import History, Reference, form_of
from gradpipe.optim.slots import Slots, shapes

from . import rounding
from .admission import Sightings
from .eviction import Eviction
from .index import Index, owners
from .locks import new_lock
from .options import OnDisk, Options

_STEPS_OFFSET = vars(Head)["steps"].offset

Shard = tuple[int, int]  # Its number, and how many there are.
Place = Callable[[Options, Slots], Rows]


class Watcher(Protocol):
    """What needs rows as they were: see `gradpipe.engine.snapshots.capture`."""

    def preserve(self, positions: ndarray | None) -> None: ...

    def pace(self) -> None: ...


WATCHED: dict[Contents, tuple[Watcher, ...]] = {}  # Mostly empty, which an update sees at once.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHED.clear)


def _widened(low_bits: ndarray, now: int) -> ndarray:
    """The latest int64 counts, up to ``now``, that end in these 32 bits."""
    return now - (np.uint32(now % 2**32) - low_bits).astype(np.int64)


class Contents:
    """Callers hold ``lock``, and hold signals back while they change anything.

    Attributes:
        cell: The address by which kernels find the table, whatever it adopts.
        edits: A checksum of the changes made by hand.
        place: What makes its row storage.
        history: With ``catch_up``, what brings a stored record up to date.
        reference: If it has only the rows of a table that had a history, that one's `reference`.
        scalars: The state of an optimizer without a kernel that is not per row.
        owner: The optimizer that made the state. With None, any may go on with it.
        claimant: The optimizer that is making an update, or that made the last.
    """

    def __init__(
        self,
        options: Options,
        seed: int | None,
        shard: Shard | None = None,
        place: Place | None = None,
    ) -> None:
        self.options, self.dim, self.shard = options, options.dim, shard
        self.place = place or (DiskRows if isinstance(options.storage, OnDisk) else HostRows)
        self.head = head = Head()
        self.lock, self.space = new_lock(), IdSpace(head)
        self._cell = ctypes.c_int64(ctypes.addressof(head))
        self.cell = ctypes.addressof(self._cell)
        options.describe(head)
        self.set_seed(seed)
        self.index = Index(head)
        self.eviction = Eviction(head, self.index, options)
        counted = options.min_count > 1
        self.sightings = (
            Sightings(head, options.min_count, options.sketch_size) if counted else None
        )
        self.changes = Changes(head)
        self.edits = 0
        self.scalars: Json = {}
        self.owner: OwnerReference | None = None
        self.claimant: OwnerReference | None = None
        self.history: History | None = None
        self.reference: Reference | None = None
        if options.catch_up:
            self.set_history(History())
        self.set_rows(self.new_rows(options.slots))

    def blank(self, seed: int | None = None) -> Contents:
        """An empty table like this one, to fill and `adopt`."""
        return Contents(self.options, seed, self.shard, self.place)

    def adopt(self, other: Contents) -> None:
        """Become the other, but stay what layers and graphs refer to."""
        self.preserve(None)
        before = copy.copy(self)
        before.space = copy.copy(self.space)
        self.space.adopt(other.space)
        kept = {name: vars(self)[name] for name in ("lock", "space", "cell", "_cell")}
        vars(self).update(vars(other) | kept)
        self._cell.value = ctypes.addressof(self.head)
        if owner := before.living_owner():
            owner.note_load(self, before)

    def set_seed(self, seed: int | None) -> None:
        self.seed, self.head.seed = seed, seed or 0

    def ensure_seed(self, draw: Callable[[], int] = lambda: secrets.randbits(63)) -> None:
        if self.seed is None:
            self.set_seed(draw())

    def set_history(self, history: History) -> None:
        head, width = self.head, compiled_width(self.dim)
        head.gather_late = gatherer(width, self.options.half, True)
        head.settle, head.pass_time = catch_up.functions(width, self.options.half)
        self.history, head.history = history, history.array.ctypes.data

    def new_rows(self, slots: Slots) -> Rows:
        return self.place(self.options, slots)

    def set_rows(self, rows: Rows) -> None:
        if self.history and not self.history.now:
            self.history.restart(form_of(rows.slots), self.history.kept)
        self.rows = rows
        rows.describe(self.head)
        self.head.state_token, self.head.budget = 0, -1  # So the next update looks again.

    def move(self, place: Place) -> None:
        """Keep the records elsewhere from now on, or raise with all of them where they were."""
        if place == self.place:
            return
        rows, extent = place(self.options, self.rows.slots), self.head.extent
        try:
            memory.require(rows.memory_for(extent))
            rows.reserve(extent, 0)
        except MemoryError as error:
            raise self._cannot("move", error) from error
        self.rows.copy_to(rows, extent)
        self.place = place
        self.set_rows(rows)

    @property
    def kind(self) -> object:
        """None on the host. On a device, it is the same for tables that are served together."""
        if self.rows.device is None:
            return None
        form = self.history and self.history.form
        layout = self.place, self.dim, self.options.half, *shapes(self.rows.slots)
        return *layout, form, self.state_is_foreign

    # Reading

    def owns(self, keys: ndarray) -> ndarray | slice:
        """An index that picks the keys whose rows belong here."""
        if self.shard is None:
            return slice(None)
        return owners(hashes(keys), self.shard[1]) == self.shard[0]

    def last_used(self, positions: ndarray) -> ndarray:
        """The last update that touched each row, if that is under 2**32 updates ago."""
        return _widened(self.rows.used[positions], self.head.clock)

    def stamps_of(self, positions: ndarray) -> ndarray:
        """The step of its history that each record is at."""
        assert self.history is not None
        return _widened(self.rows.stamps[positions], self.history.now)

    def read_state(self, positions: ndarray, slots: Slots, out: ndarray) -> ndarray:
        """Fill the columns of those ``slots`` that the table has. Position -1 is passed over."""
        held = shapes(self.rows.slots)
        for slot, span in zip(slots, slot_module.columns(slots, self.dim).values(), strict=True):
            if (slot.name, slot.per_element) in held:
                self.rows.read(
                    positions, out[:, span.start - self.dim : span.stop - self.dim], slot.name
                )
        return out

    def write_state(self, positions: ndarray, slots: Slots, state: ndarray) -> None:
        for name, span in slot_module.columns(slots, self.dim).items():
            self.rows.write(positions, state[:, span.start - self.dim : span.stop - self.dim], name)

    def records(self, positions: ndarray, slots: Slots) -> ndarray:
        """Rows with these slots. An absent row is zeros, and absent state is fresh."""
        records = slot_module.fresh_records(len(positions), slots, self.dim)
        self.rows.read(positions, records[:, : self.dim])
        self.read_state(positions, slots, records[:, self.dim :])
        if self.history:
            assert slots == self.rows.slots
            stamps = np.full(len(positions), self.history.now)
            stamps[positions >= 0] = self.stamps_of(positions[positions >= 0])
            self.history.settle(records, stamps, self.dim)
        return records

    def current_rows(self, positions: ndarray) -> ndarray:
        """`records`, without their state."""
        records = self.records(positions, self.rows.slots if self.history else ())
        return np.ascontiguousarray(records[:, : self.dim])

    def first_rows(self, keys: ndarray) -> ndarray:
        self.ensure_seed()
        rows = self.options.first_rows(keys, self.space, self.head.seed)
        return rounding.rounded(rows) if self.options.half else rows

    def as_updated(self, handles: ndarray, rows: ndarray) -> ndarray:
        """What the coming update stores of these rows."""
        if not self.options.half:
            return rows
        return rounding.rounded(rows, rounding.keys_for(self.head, handles))

    def unseen_rows(self, keys: ndarray) -> ndarray:
        """What ids that have had no gradient read as in training."""
        rows = self.first_rows(keys)
        return rows * np.float32(self.history.kept) if self.history else rows

    def sorted_handles(self) -> ndarray:
        """All handles, in the order of their keys."""
        handles = self.index.items()[0]
        if self.space.kind == "string":
            return handles[np.argsort(self.space.keys(handles))]
        handles.view(self.space.kind or "int64").sort()
        return handles

    @property
    def bytes(self) -> int:
        parts = self.index, self.eviction, self.space, self.sightings, self.history
        return self.rows.bytes_for(self.head.extent) + sum(part.bytes for part in parts if part)

    # Making room, which changes nothing that can be read

    def reserve(self, extra: int, *, queues: bool = True, limited: bool = False) -> None:
        """Make room for ``extra`` more rows, or raise with every row as it was.

        Without ``queues``, no row is evicted before the next call. ``limited`` asks for the queue
        that ``max_rows`` uses, though that may not bind.
        """
        head, rows = self.head, self.head.count + extra
        budget = extra + min(3 * extra, 2**18) + max(head.count // 4, 1024)
        self.note_departures()
        head.budget = -1
        try:
            memory.require(self.rows.memory_for(rows - max(self.rows.capacity, head.extent)))
            self.rows.reserve(rows, head.extent)
            self.rows.describe(head)
            self.index.reserve(rows, budget)
            self.eviction.reserve_scores(rows)
            if queues:
                self.eviction.reserve_queues(
                    limited or 0 < head.max_rows < rows, budget, self.last_used
                )
        except MemoryError as error:
            raise self._cannot(f"grow by {extra:,} rows", error) from error
        capacity = min(self.rows.capacity, self.index.capacity, self.eviction.capacity)
        head.row_limit, head.budget = (capacity, budget) if queues else (rows, -1)

    def reserve_for_update(self, absent: int) -> None:
        """Make room to count so many ids without a row, and to admit them all."""
        try:
            if self.sightings is not None:
                self.sightings.reserve(absent)
        except MemoryError as error:
            raise self._cannot(f"grow by {absent:,} counts", error) from error
        self.reserve(absent)

    def _cannot(self, what: str, error: MemoryError) -> MemoryError:
        return MemoryError(
            f"A table of {self.head.count:,} rows cannot {what}: {error}. It is unchanged. "
            "Set max_rows, call restrict(), or shard the table."
        )

    @property
    def has_state(self) -> bool:
        return bool(self.rows.slots or any(self.scalars.values()))

    def step_counter(self) -> ndarray:
        """Give a view of the optimizer's step count, which holds until the table is loaded."""
        return np.ctypeslib.as_array(ctypes.c_int64.from_buffer(self.head, _STEPS_OFFSET))

    def living_owner(self) -> Owner | None:
        return None if self.owner is None else self.owner()

    @property
    def state_is_foreign(self) -> bool:
        """Whether the state is another optimizer's than the one that is making an update."""
        return None not in (self.owner, self.claimant) and self.owner is not self.claimant

    def _suits(self, slots: Slots) -> bool:
        if self.state_is_foreign:  # One that needs no state leaves it for an owner that is alive.
            return not slots and self.living_owner() is not None
        return shapes(self.rows.slots)[: len(slots)] == shapes(slots)

    def starts_afresh(self, slots: Slots) -> bool:
        """Whether an optimizer that keeps ``slots`` shares no state with the last one."""
        if self.state_is_foreign:
            return True
        return not self._suits(slots) and not set(shapes(self.rows.slots)) & set(shapes(slots))

    def storage_for(self, slots: Slots) -> Rows | None:
        """Room for the records of an optimizer that keeps ``slots``, if the present will not do."""
        if self._suits(slots):
            return None
        lost = [name for name, kind in shapes(self.rows.slots) if (name, kind) not in shapes(slots)]
        if lost and self.head.count and not self.state_is_foreign:
            warnings.warn(
                f"A table holds another optimizer's state ({', '.join(lost)}), which this one "
                "does not use and now replaces. The rows are kept. To resume instead, train with "
                "the optimizer that it was trained with.",
                stacklevel=2,
            )
        storage, extent = self.new_rows(slots), self.head.extent
        try:
            memory.require(storage.memory_for(extent) - self.rows.memory_for(extent))
            storage.reserve(self.rows.capacity, 0)
        except MemoryError as error:
            raise self._cannot("grow by an optimizer's state", error) from error
        return storage

    # Changes

    def watch(self, watcher: Watcher) -> None:
        WATCHED[self] = *WATCHED.get(self, ()), watcher

    def unwatch(self, watcher: Watcher) -> None:
        if others := tuple(other for other in WATCHED.pop(self, ()) if other is not watcher):
            WATCHED[self] = others

    def preserve(self, positions: ndarray | None) -> None:
        """These rows, or all, are about to change. So may those that have been freed."""
        for watcher in WATCHED.get(self, ()):
            self.note_departures()
            watcher.preserve(positions)

    def before_changing_all(self) -> None:
        """No cursor can follow what comes next."""
        self.preserve(None)
        self.changes.forget()

    def _restarts_history(self, slots: Slots) -> bool:
        history = self.history
        return history is not None and not (self._suits(slots) and history.form == form_of(slots))

    def _settle_all(self) -> None:
        self.before_changing_all()
        self.settle(np.arange(self.head.extent, dtype=np.int32))

    def get_ready_for(self, slots: Slots, storage: Rows | None) -> None:
        """Do ahead of `use_slots` all that touches records, at the price of a second copy."""
        if self._restarts_history(slots):
            self._settle_all()
        if storage is not None:
            storage.reserve(self.rows.capacity, 0)
            self.rows.copy_to(storage, self.head.extent, with_state=not self.state_is_foreign)
            storage.copied_at = self.head.epoch, self.head.revision

    def use_slots(self, slots: Slots, storage: Rows | None = None) -> None:
        """Keep ``slots`` from now on, in what `storage_for` gave if it gave anything."""
        head, restarts = self.head, self._restarts_history(slots)
        if restarts:
            self._settle_all()
        if self._suits(slots):  # Their initial values may still differ.
            self.rows.slots = slots + self.rows.slots[len(slots) :]
        else:
            self.before_changing_all()
            storage = storage or self.new_rows(slots)
            if storage.copied_at != (head.epoch, head.revision):
                storage.reserve(self.rows.capacity, 0)
                with_state = not self.state_is_foreign
                self.rows.copy_to(storage, head.extent, for_good=True, with_state=with_state)
            if self.starts_afresh(slots):
                head.steps, self.scalars = 0, {}
            self.rows, self.owner = storage, self.claimant
        if restarts and self.history:
            self.history.restart(form_of(slots), self.history.kept)
            self.rows.stamps[: head.extent] = 0
        self.rows.describe(head)
        head.state_token = slot_module.token_of(slots)

    def settle(self, positions: ndarray) -> None:
        """Bring these records up to date, which changes nothing that is read."""
        if self.history:
            positions = positions[self.rows.stamps[positions] != self.history.now % 2**32]
            self.rows.settle(self.head, self.history, positions)
            self.stamp(positions)

    def sweep(self) -> None:
        """After an update. Once in an era, write the rows that the history is about to forget."""
        head, history = self.head, self.history
        if history and not history.now % ERA:
            self.preserve(positions := history.expiring(self.rows.stamps[: head.extent]))
            self.settle(positions)
            self.rows.changed[positions] = head.revision % 2**32
            if head.log and len(positions):  # Their ids are not at hand, so the log is overrun.
                head.logged = max(head.logged, head.log_size + 1)

    def stamp(self, positions: ndarray) -> None:
        """These records are up to date."""
        if self.history:
            self.rows.stamps[positions] = self.history.now % 2**32

    def note_departures(self) -> ndarray:
        """Tell the strings and the cursors of the rows that kernels have removed."""
        if not self.head.departed:
            return NO_IDS
        for watcher in WATCHED.get(self, ()):
            watcher.preserve(self.index.last_freed())
        handles = self.index.take_departures()
        if self.changes.cursors:
            self.changes.removed(self.space.keys(handles), self.head.count)
        self.space.release(handles)
        return handles
