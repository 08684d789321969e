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
from gradpipe.common.signals import held
from gradpipe.engine.members.admission import Sightings
from gradpipe.engine.members.eviction import Eviction
from gradpipe.engine.members.index import Index, Members
from gradpipe.engine.owners.ownership import Owner, OwnerReference
from gradpipe.engine.snapshots.changes import Changes
from gradpipe.engine.storage import rounding
from gradpipe.engine.storage.devices import Device
from gradpipe.engine.storage.disk import DiskRows
from gradpipe.engine.storage.rows import HostRows, RowStorage, blocks, state_columns
from gradpipe.ids.keys import NO_IDS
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

from .first_values import describe_initializer, first_rows
from .locks import new_lock
from .options import OnDisk, Options
from .shards import Shard, owners_of

_STEPS_OFFSET = vars(Head)["steps"].offset
_SHRINK = "Set max_rows, call restrict(), or shard the table"
_KEPT_FOR_LIFE = "lock", "space", "cell", "_cell"  # What layers and graphs refer to.


class Watcher(Protocol):
    """What needs rows as they were: see `gradpipe.engine.snapshots.frozen_rows`."""

    def preserve(self, members: Members | None) -> None: ...

    def pace(self) -> None: ...


WATCHED: dict[Contents, tuple[Watcher, ...]] = {}  # Mostly empty, which an update sees at once.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHED.clear)


def _widened(low_bits: ndarray, now: int) -> ndarray:
    """Return the latest int64 counts, up to ``now``, that end in these 32 bits."""
    return now - (np.uint32(now % 2**32) - low_bits).astype(np.int64)


def _random_seed() -> int:
    return secrets.randbits(63)


class Contents:
    """The inside of a `LocalTable`, which holds ``lock`` and signals while anything here changes.

    Attributes:
        cell: The address by which kernels find the table, whatever it adopts.
        identity: An object that is replaced whenever the table adopts other contents.
        edits: A checksum of the changes made by hand.
        device: Where the records are, unless that is the host's memory or a file.
        history: With ``catch_up``, what brings a stored record up to date.
        reference: If it has only the rows of a table that had a history, that one's `reference`.
        scalars: The state of an optimizer without a kernel that is not per row.
        owner: The optimizer that made the state. With None, any may go on with it.
        claimant: The optimizer that is making an update, or that made the last.
        has_other_catch_up: Whether its state came with a model whose ``catch_up`` was not its own.
    """

    def __init__(
        self,
        options: Options,
        seed: int | None,
        shard: Shard | None = None,
        device: Device | None = None,
    ) -> None:
        self.options = options
        self.dim = options.dim
        self.shard = shard
        self.device = device
        self.identity = object()
        self.lock = new_lock()
        self.head = Head()
        self._cell = ctypes.c_int64(ctypes.addressof(self.head))
        self.cell = ctypes.addressof(self._cell)
        describe_initializer(options, self.head)
        self.set_seed(seed)
        self.index = Index(self.head)
        is_whole = shard is None or shard.shards == 1
        self.space = IdSpace(self.index, options.kind, is_whole=is_whole)
        self.eviction = Eviction(self.head, self.index, options)
        self.sightings: Sightings | None = None
        if options.min_count > 1:
            self.sightings = Sightings(self.head, options.min_count, options.sketch_size)
        self.changes = Changes(self.head)
        self.edits = 0
        self.scalars: Json = {}
        self.owner: OwnerReference | None = None
        self.claimant: OwnerReference | None = None
        self.has_other_catch_up = False
        self.history: History | None = None
        self.reference: Reference | None = None
        if options.catch_up:
            self.set_history(History())
        self.set_rows(self.new_rows(options.slots))

    def blank(self, seed: int | None = None) -> Contents:
        """Make an empty table like this one, to fill and `adopt`."""
        return Contents(self.options, seed, self.shard, self.device)

    def adopt(self, other: Contents) -> None:
        """Take over all that the other holds, but stay what layers and graphs refer to."""
        self.preserve(None)
        before = copy.copy(self)
        before.space = copy.copy(self.space)
        self.set_claimant(None)
        self.space.adopt(other.space)
        for name, value in vars(other).items():
            if name not in _KEPT_FOR_LIFE:
                setattr(self, name, value)
        self._cell.value = ctypes.addressof(self.head)
        if owner := before.living_owner():
            owner.note_load(self, before)

    def set_seed(self, seed: int | None) -> None:
        self.seed = seed
        self.head.seed = seed or 0

    def ensure_seed(self, draw: Callable[[], int] = _random_seed) -> None:
        if self.seed is None:
            self.set_seed(draw())

    def set_history(self, history: History) -> None:
        head = self.head
        width = compiled_width(self.dim)
        head.gather_caught_up = gatherer(width, self.options.half, catches_up=True)
        head.catch_up, head.pass_time = catch_up.functions(width, self.options.half)
        self.history = history
        head.history = history.array.ctypes.data

    def new_rows(self, slots: Slots) -> RowStorage:
        return _new_rows(self.options, slots, self.device)

    def set_rows(self, rows: RowStorage) -> None:
        if self.history and not self.history.now:
            self.history.restart(form_of(rows.slots), self.history.kept)
        self.rows = rows
        rows.describe(self.head)
        self.recheck_state()
        self.recheck_room()

    def recheck_state(self) -> None:
        """Make the next update look again at whether the records suit its optimizer."""
        self.head.state_token = 0

    def recheck_room(self) -> None:
        """Make the next update reserve room, whatever has been reserved so far."""
        self.head.budget = -1

    def move_to(self, device: Device | None) -> None:
        """Keep the records elsewhere from now on, or raise with all of them where they were."""
        if device == self.device:
            return
        rows = _new_rows(self.options, self.rows.slots, device)
        extent = self.head.extent
        try:
            memory.require(rows.memory_for(extent))
            rows.reserve(extent, 0)
        except MemoryError as error:
            raise self._out_of_memory("move", error) from error
        self.rows.copy_to(rows, extent)
        self.device = device
        self.set_rows(rows)

    # Reading

    def owned(self, keys: ndarray) -> ndarray | slice:
        """Return an index that picks the keys whose rows belong to this shard."""
        if self.shard is None:
            return slice(None)
        return owners_of(keys, self.shard.shards) == self.shard.number

    def positions_of(self, keys: ndarray) -> ndarray:
        """Return the position of each key's record, or -1 if it has none."""
        return self.index.find(self.space.handles(keys))

    def last_used(self, positions: ndarray) -> ndarray:
        """Return the last update that touched each row, if that is under 2**32 updates ago."""
        return _widened(self.rows.used[positions], self.head.clock)

    def stamps_of(self, positions: ndarray) -> ndarray:
        """Return the step of the history that each record is at."""
        assert self.history is not None
        return _widened(self.rows.stamps[positions], self.history.now)

    def read_state(self, positions: ndarray, slots: Slots, out: ndarray) -> ndarray:
        """Fill the columns of those ``slots`` that the table has. Position -1 is passed over."""
        stored = shapes(self.rows.slots)
        columns = state_columns(slots, self.dim)
        for slot in slots:
            if (slot.name, slot.per_element) in stored:
                self.rows.read(positions, out[:, columns[slot.name]], slot.name)
        return out

    def write_state(self, positions: ndarray, slots: Slots, state: ndarray) -> None:
        for name, columns in state_columns(slots, self.dim).items():
            self.rows.write(positions, state[:, columns], name)

    def records(self, positions: ndarray, slots: Slots) -> ndarray:
        """Return rows with these slots, up to date. An absent row is zeros with fresh state."""
        records = slot_module.fresh_records(len(positions), slots, self.dim)
        self.rows.read(positions, records[:, : self.dim])
        self.read_state(positions, slots, records[:, self.dim :])
        if self.history:
            assert slots == self.rows.slots
            present = positions >= 0
            stamps = np.full(len(positions), self.history.now)
            stamps[present] = self.stamps_of(positions[present])
            self.history.catch_up_copies(records, stamps, self.dim)
        return records

    def current_rows(self, positions: ndarray) -> ndarray:
        """Return rows that are up to date, without their state. An absent row is zeros."""
        records = self.records(positions, self.rows.slots if self.history else ())
        return np.ascontiguousarray(records[:, : self.dim])

    def first_rows(self, keys: ndarray) -> ndarray:
        """Return what the initializer gives these keys, in the precision of the table's rows."""
        self.ensure_seed()
        rows = first_rows(self.options, keys, self.space, self.head.seed)
        return rounding.rounded(rows) if self.options.half else rows

    def unseen_rows(self, keys: ndarray) -> ndarray:
        """Return what ids that have had no gradient read as in training."""
        rows = self.first_rows(keys)
        return rows * np.float32(self.history.kept) if self.history else rows

    def rounded_as_in_update(self, handles: ndarray, rows: ndarray) -> ndarray:
        """Return what the coming update would store of these rows."""
        if not self.options.half:
            return rows
        return rounding.rounded(rows, rounding.keys_for(self.head, handles))

    @property
    def bytes(self) -> int:
        parts = self.index, self.eviction, self.space, self.sightings, self.history
        return self.rows.bytes_for(self.head.extent) + sum(part.bytes for part in parts if part)

    # Making room, which changes nothing that can be read

    def reserve(self, extra: int, *, queues: bool = True, for_restrict: bool = False) -> None:
        """Make room for ``extra`` more rows, or raise with every row as it was.

        Without ``queues``, no row is evicted before the next call. ``for_restrict`` asks for the
        queue that ``max_rows`` uses, though that may not bind.
        """
        head = self.head
        count = head.count + extra
        # The rows that kernels may add before this is called again.
        budget = extra + min(3 * extra, 2**18) + max(head.count // 4, 1024)
        self.note_departures()
        self.recheck_room()
        try:
            memory.require(self.rows.memory_for(count - max(self.rows.capacity, head.extent)))
            self.rows.reserve(count, head.extent)
            self.rows.describe(head)
            self.index.reserve(count, budget)
            self.eviction.reserve_scores(count)
            if queues:
                limit_binds = for_restrict or 0 < head.max_rows < count
                self.eviction.reserve_queues(limit_binds, budget, self.last_used)
        except MemoryError as error:
            if for_restrict:
                remedy = "Free some memory, or remove() some ids, which takes none"
                raise self._out_of_memory("rank its rows", error, remedy) from error
            raise self._out_of_memory(f"grow by {extra:,} rows", error) from error
        if queues:
            head.row_limit = min(self.rows.capacity, self.index.capacity, self.eviction.capacity)
            head.budget = budget
        else:
            head.row_limit = count

    def reserve_for_update(self, absent: int) -> None:
        """Make room to count so many ids without a row, and to admit them all."""
        try:
            if self.sightings is not None:
                self.sightings.reserve(absent)
        except MemoryError as error:
            raise self._out_of_memory(f"grow by {absent:,} counts", error) from error
        self.reserve(absent)

    def _out_of_memory(
        self, attempt: str, error: MemoryError, remedy: str = _SHRINK
    ) -> MemoryError:
        return MemoryError(
            f"A table of {self.head.count:,} rows cannot {attempt}: {error}. It is unchanged. "
            f"{remedy}."
        )

    # The optimizer's state

    @property
    def has_state(self) -> bool:
        return bool(self.rows.slots or any(self.scalars.values()))

    def step_counter(self) -> ndarray:
        """Give a view of the optimizer's step count, which holds until the table is loaded."""
        return np.ctypeslib.as_array(ctypes.c_int64.from_buffer(self.head, _STEPS_OFFSET))

    def living_owner(self) -> Owner | None:
        return None if self.owner is None else self.owner()

    def set_claimant(self, claimant: OwnerReference | None) -> None:
        """Note which optimizer is about to update the table, and tell the last one."""
        last = None if self.claimant is None else self.claimant()
        if last is not None:
            last.note_claim_lost()
        self.claimant = claimant

    @property
    def state_is_foreign(self) -> bool:
        """Whether the state is another optimizer's than the one that is making an update."""
        return None not in (self.owner, self.claimant) and self.owner is not self.claimant

    def _records_suit(self, slots: Slots) -> bool:
        """Say whether an optimizer that keeps ``slots`` can use the records as they are."""
        if self.state_is_foreign:  # One that needs no state leaves it for an owner that is alive.
            return not slots and self.living_owner() is not None
        return shapes(self.rows.slots)[: len(slots)] == shapes(slots)

    def starts_afresh(self, slots: Slots) -> bool:
        """Say whether an optimizer that keeps ``slots`` shares no state with the last one."""
        if self.state_is_foreign:
            return True
        if self._records_suit(slots):
            return False
        return set(shapes(self.rows.slots)).isdisjoint(shapes(slots))

    def steps_for(self, slots: Slots) -> int:
        """Return the step count that an optimizer which keeps ``slots`` would go on from."""
        return 0 if self.starts_afresh(slots) else self.head.steps

    def storage_for(self, slots: Slots) -> RowStorage | None:
        """Make room for records with these slots. Returns None if the present ones will do."""
        if self._records_suit(slots):
            return None
        stored = shapes(self.rows.slots)
        lost = [name for name, per_element in stored if (name, per_element) not in shapes(slots)]
        if lost and self.head.count and not self.state_is_foreign:
            warnings.warn(
                f"A table holds another optimizer's state ({', '.join(lost)}), which this one "
                "does not use and now replaces. The rows are kept. To resume instead, train with "
                "the optimizer that it was trained with.",
                stacklevel=2,
            )
        storage = self.new_rows(slots)
        extent = self.head.extent
        try:
            memory.require(storage.memory_for(extent) - self.rows.memory_for(extent))
            storage.reserve(self.rows.capacity, 0)
        except MemoryError as error:
            raise self._out_of_memory("grow by an optimizer's state", error) from error
        return storage

    def _restarts_history(self, slots: Slots) -> bool:
        """Say whether rows with these slots would catch up in another way than the present ones."""
        if self.history is None:
            return False
        return not self._records_suit(slots) or self.history.form != form_of(slots)

    def get_ready_for(self, slots: Slots, storage: RowStorage | None) -> None:
        """Do ahead of `use_slots` all that touches records, at the price of a second copy."""
        if self._restarts_history(slots):
            self._catch_all_up()
        if storage is not None:
            self._copy_records(storage, for_good=False)
            storage.copied_at = self.head.epoch, self.head.revision

    def _copy_records(self, storage: RowStorage, for_good: bool) -> None:
        storage.reserve(self.rows.capacity, 0)
        with_state = not self.state_is_foreign
        self.rows.copy_to(storage, self.head.extent, for_good=for_good, with_state=with_state)

    def use_slots(self, slots: Slots, storage: RowStorage | None = None) -> None:
        """Keep ``slots`` from now on, in what `storage_for` gave if it gave anything."""
        head = self.head
        restarts = self._restarts_history(slots)
        if restarts:
            self._catch_all_up()
        if self._records_suit(slots):  # Their initial values may still differ.
            self.rows.slots = slots + self.rows.slots[len(slots) :]
        else:
            self.before_changing_all()
            storage = storage or self.new_rows(slots)
            if storage.copied_at != (head.epoch, head.revision):
                self._copy_records(storage, for_good=True)
            if self.starts_afresh(slots):
                head.steps = 0
                self.scalars = {}
            self.rows = storage
            self.owner = self.claimant
        if restarts and self.history:
            self.history.restart(form_of(slots), self.history.kept)
            self.rows.stamps[: head.extent] = 0
        self.rows.describe(head)
        head.state_token = slot_module.token_of(slots)

    # Catching up

    def catch_up(self, positions: ndarray) -> None:
        """Bring these records up to date, which changes nothing that is read."""
        if self.history:
            behind = positions[self.rows.stamps[positions] != self.history.now % 2**32]
            self.rows.catch_up(self.head, self.history, behind)
            self.stamp(behind)

    def _catch_all_up(self) -> None:
        self.before_changing_all()
        self.catch_up(np.arange(self.head.extent, dtype=np.int32))

    def sweep(self, *, as_change: bool) -> None:
        """Before an era's first step, catch up the rows whose stamps the history will forget.

        ``as_change`` makes the next save take them.
        """
        if not self.history or self.history.now % ERA:
            return
        head = self.head
        positions = self.history.expiring(self.rows.stamps[: head.extent])
        if not len(positions):
            return
        with held:
            if self in WATCHED:
                members = self.index.members()
                self.preserve(members.handles[np.isin(members.positions, positions)])
            head.revision += as_change
            self.rows.changed[positions] = head.revision % 2**32
            if head.log:  # Their ids are not at hand, so the log is overrun.
                head.logged = max(head.logged, head.log_size + 1)
            for block in blocks(len(positions), self.rows.block):  # A device may fail after any.
                self.catch_up(positions[block])

    def stamp(self, positions: ndarray) -> None:
        """Mark these records as up to date."""
        if self.history:
            self.rows.stamps[positions] = self.history.now % 2**32

    # Telling saves of changes

    def watch(self, watcher: Watcher) -> None:
        WATCHED[self] = (*WATCHED.get(self, ()), watcher)

    def unwatch(self, watcher: Watcher) -> None:
        others = tuple(other for other in WATCHED.pop(self, ()) if other is not watcher)
        if others:
            WATCHED[self] = others

    def preserve(self, handles: ndarray | None) -> None:
        """Let saves set aside rows that are about to change: these or all, and the freed ones."""
        for watcher in WATCHED.get(self, ()):
            self.note_departures()
            watcher.preserve(None if handles is None else self.index.members_among(handles))

    def before_changing_all(self) -> None:
        """Get ready for a change of every record, after which the next save writes them all."""
        self.preserve(None)
        self.changes.drop_all_cursors()

    def note_departures(self) -> ndarray:
        """Tell the strings and the saves of the ids that kernels have removed, and return those."""
        if not self.head.departed:
            return NO_IDS
        for watcher in WATCHED.get(self, ()):
            watcher.preserve(self.index.departed_members())
        handles = self.index.take_departures()
        if self.changes.cursors:
            self.changes.note_removed(self.space.keys(handles))
        self.space.release(handles)
        return handles


def _new_rows(options: Options, slots: Slots, device: Device | None) -> RowStorage:
    if device is not None:
        return device.new_rows(options, slots)
    if isinstance(options.storage, OnDisk):
        return DiskRows(options, slots)
    return HostRows(options, slots)
