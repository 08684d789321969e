"""The table that lives in this process, as the rest of gradpipe sees it."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.common.signals import held
from gradpipe.engine.owners import inheritance
from gradpipe.engine.owners.state_keeper import StateKeeper
from gradpipe.engine.snapshots import following, loading, snapshot
from gradpipe.engine.snapshots.capture import Capture, CaptureRequest
from gradpipe.engine.snapshots.chunks import ChangedIds, SavedParts, StagedTable
from gradpipe.engine.storage.devices import Device
from gradpipe.ids.batch import NO_FACTORS, NO_OFFSETS, Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.strings import Strings
from gradpipe.init import Normal, Uniform
from gradpipe.kernels.flat import scores
from gradpipe.kernels.lookup import gatherer
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.kernels.widths import compiled_width
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slot, Slots, fresh_state, shapes

from . import edits
from .contents import Contents
from .device_update import gather_on_device
from .first_values import describe_initializer
from .listing import Listing
from .local_tables import LocalTables
from .local_update import Computed, Method, UpdateRequest
from .options import Options
from .plan import Plan
from .records import Fetched, Found
from .shards import Shard

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


class Counters(NamedTuple):
    """What a table has counted. `gradpipe.Stats` explains each."""

    rows: int
    updates: int
    hits: int
    misses: int
    admissions: int
    evictions: int


class Revision(NamedTuple):
    """A state of a table's rows. Two are equal if it was not trained, edited or loaded between."""

    identity: object
    number: int


class ImportedBlock(NamedTuple):
    """Some int64 ids from another library's files, with their rows or one slot's values."""

    ids: ndarray
    values: ndarray


def _atomic(
    method: Callable[Concatenate[LocalTable, Arguments], T],
) -> Callable[Concatenate[LocalTable, Arguments], T]:
    """Keep other threads and signals' handlers from the table while the method runs."""

    @functools.wraps(method)
    def call(table: LocalTable, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        with held, table.lock:
            return method(table, *args, **kwargs)

    return call


class LocalTable:
    """A map from ids to rows with their optimizer state, or one shard of such a map.

    Each call is whole: no other thread and no signal's handler sees half of it. A step goes through
    a `group` of tables.

    Attributes:
        space: Its kind of id, and the strings behind its handles.
        lock: Holding it keeps the table as it is over several calls.
    """

    def __init__(self, options: Options, seed: int | None, shard: Shard | None = None) -> None:
        self._contents = Contents(options, seed, shard)
        self._alone = LocalTables([self._contents])
        self.space = self._contents.space
        self.lock = self._contents.lock
        self._listing: Listing | None = None

    @staticmethod
    def group(tables: Sequence[LocalTable]) -> LocalTables:
        """Join tables, so that one kernel call serves them all in each phase of a step."""
        return LocalTables([table._contents for table in tables])

    # What it is

    @property
    def options(self) -> Options:
        return self._contents.options

    @property
    def seed(self) -> int | None:
        return self._contents.seed

    @property
    def shard(self) -> Shard | None:
        return self._contents.shard

    @property
    def device(self) -> Device | None:
        """Where the records are, unless that is the host's memory or a file."""
        return self._contents.device

    @property
    def row_count(self) -> int:
        return self._contents.head.count

    @property
    def revision(self) -> Revision:
        return Revision(self._contents.identity, self._contents.head.revision)

    @property
    def is_untouched(self) -> bool:
        """Whether it has no row, and has had no update and no edit."""
        contents = self._contents
        return not (contents.head.count or contents.head.clock or contents.edits)

    @_atomic
    def counters(self) -> Counters:
        head = self._contents.head
        return Counters(
            head.count, head.clock, head.hits, head.misses, head.admissions, head.evictions
        )

    @_atomic
    def bytes(self) -> int:
        return self._contents.bytes

    def progress(self) -> list[int]:
        """Return numbers on which all ranks agree if they have trained and edited it alike."""
        contents = self._contents
        if contents.shard is not None:
            return [contents.head.clock]
        return [contents.head.clock, contents.head.count, contents.edits]

    def fingerprint(self) -> int:
        """Return a number that differs between copies which have been treated differently."""
        head = self._contents.head
        if self.shard is not None:
            return head.clock
        return zlib.crc32(np.array([head.seed, head.steps, *self.progress()], np.int64).data)

    def device_layout(self) -> object:
        """Return a value that tables on a device share if they are read together, or else None."""
        contents = self._contents
        if contents.device is None:
            return None
        return (
            contents.device,
            contents.dim,
            contents.options.half,
            tuple(shapes(contents.rows.slots)),
            contents.history and contents.history.form,
            contents.state_is_foreign,
        )

    def update_group(self) -> object:
        """Return what `device_layout` does, but for tables that one formula updates together."""
        layout = self.device_layout()
        return layout and (layout, self._contents.head.steps, *self._contents.scalars)

    # Settings

    def ensure_seed(self, draw: Callable[[], int]) -> None:
        self._contents.ensure_seed(draw)

    @_atomic
    def set_initializer(self, initializer: float | Normal | Uniform) -> None:
        contents = self._contents
        contents.options = dataclasses.replace(contents.options, initializer=initializer)
        describe_initializer(contents.options, contents.head)

    @_atomic
    def move_to(self, device: Device | None) -> None:
        """Keep the records on a device, or with None on the host. If that raises, none moved."""
        self._contents.move_to(device)

    # Reading

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        """Return rows. An absent id reads as its first value in training, and else as zeros."""
        needs_python = keys.dtype == object or callable(self.options.initializer)
        by_kernels = training and not needs_python and self.device is None
        found = self._read(keys, by_kernels, threads)
        if training and not by_kernels:  # A user's function runs with no lock held.
            absent = ~found.present
            found.rows[absent] = self.unseen_rows(keys[absent])
        return found

    @_atomic
    def _read(self, keys: ndarray, with_first_values: bool, threads: Threads) -> Found:
        handles = memory.plain(self.space.handles(keys), np.int64)
        batch = Batch(handles, 1, len(keys), keys.shape, with_first_values, NO_OFFSETS, NO_FACTORS)
        plan = self._alone.plan(batch, threads)
        assert plan is not None
        if self.device is None:
            rows = self._alone.gather(plan, threads)
        else:
            rows = self._contents.current_rows(plan.positions)
        return Found(rows, plan.positions >= 0)

    def unseen_rows(self, keys: ndarray) -> ndarray:
        """Return what ids that have had no gradient read as in training."""
        return self._contents.unseen_rows(keys)

    @_atomic
    def records(self, keys: ndarray) -> tuple[Found, Slots]:
        """Return rows with their state, and its slots. An absent id has zeros and fresh state."""
        contents = self._contents
        positions = contents.positions_of(keys)
        slots = contents.rows.slots
        return Found(contents.records(positions, slots), positions >= 0), slots

    @_atomic
    def handles(self) -> ndarray:
        """Return the handles of all ids that have rows, in no particular order."""
        return self._contents.index.members().handles

    def keys(self) -> ndarray:
        """Return all keys that have rows, in no particular order."""
        return self._beside_lookups(self._list).keys(slice(None))

    def _beside_lookups(self, function: Callable[[], T]) -> T:
        with held:
            return self._alone.locks.read(function)

    def _list(self) -> Listing:
        contents = self._contents
        handles, positions = contents.index.members()
        strings = None
        if self.space.has_strings:
            found = self.space.arena.locate(handles)
            strings = Strings.from_lengths(found.packed(), found.lengths)
        return Listing(handles, strings, positions, self._state_of_ids)

    @property
    def _state_of_ids(self) -> tuple[object, int]:
        return self._contents.identity, self._contents.head.epoch

    def listing(self) -> Listing:
        """List the ids. The list is kept until one comes or goes."""
        listing = self._listing
        if listing is None or listing.state != self._state_of_ids:
            listing = self._listing = self._beside_lookups(self._list).in_order_of_positions()
        return listing

    def read_listed(self, listing: Listing, span: slice, threads: Threads) -> Found:
        """Read a run of a listing's ids as they are now, if possible without a search."""
        identity, epoch = listing.state
        if self.device is None and identity is self._contents.identity:
            handles = listing.handles[span]
            batch = Batch(handles, 1, len(handles), handles.shape, False, NO_OFFSETS, NO_FACTORS)
            plan = Plan(batch, listing.positions[span], np.array([epoch]))
            rows = self._alone.gather(plan, threads)
            if identity is self._contents.identity:
                return Found(rows, plan.positions >= 0)
        return self.read(listing.keys(span), False, threads)

    def products(
        self, listing: Listing, span: slice, queries: ndarray, max_norm: float, threads: Threads
    ) -> ndarray | None:
        """Multiply queries with a run of listed rows, or give None unless a kernel can do that."""
        contents = self._contents
        if contents.dim > scores.WIDEST or self.options.storage != "host":
            return None
        handles = listing.handles[span]
        products = memory.empty((len(queries), len(handles)))
        team = threads.team(len(handles) * queries.size)
        gather = gatherer(compiled_width(contents.dim), self.options.half)
        found = gather, handles, listing.positions[span], memory.plain(queries, np.float32)

        def run() -> bool:
            identity, epoch = listing.state
            is_the_same = identity is contents.identity
            return is_the_same and scores.score(
                team, contents.cell, epoch, *found, float(max_norm), products
            )

        return products if self._beside_lookups(run) else None

    def lfu_scores(self, listing: Listing) -> ndarray:
        """Return the LFU score of each listed id, or 0 if it has lost its row."""

        def read() -> ndarray:
            positions = listing.positions
            if listing.state != self._state_of_ids:
                positions = self._contents.index.find(listing.handles)
            counts = np.zeros(len(positions), np.int64)
            counts[positions >= 0] = self._contents.eviction.scores[positions[positions >= 0]]
            return counts

        return self._beside_lookups(read)

    @_atomic
    def sample(self, count: int, seed: int | None) -> ndarray:
        """Draw keys uniformly, with replacement. A table without rows gives none."""
        if not self.row_count:
            return NO_IDS
        start = int(np.random.default_rng(seed).integers(2**63))
        return self.space.keys(self._contents.index.sample(count, start))

    @_atomic
    def usage(self, keys: ndarray) -> dict[str, ndarray]:
        """Return each key's ``last_update``, and with LFU its ``score``; -1 if it has no row."""
        contents = self._contents
        positions = contents.positions_of(keys)
        present = positions >= 0
        usage = {"last_update": np.full(len(keys), -1)}
        usage["last_update"][present] = contents.last_used(positions[present])
        if contents.eviction.lfu:
            usage["score"] = np.full(len(keys), -1)
            usage["score"][present] = contents.eviction.scores[positions[present]]
        return usage

    # Edits

    @_atomic
    def upsert(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        """Set the rows of distinct keys, if they belong to this shard."""
        edits.upsert(self._contents, keys, kind, rows)

    @_atomic
    def touch(self, keys: ndarray, kind: str | None, rows: ndarray, counts: ndarray | int) -> None:
        """Set the rows of distinct keys, and count that as so many uses."""
        edits.touch(self._contents, keys, kind, rows, counts)

    @_atomic
    def overwrite(self, handles: ndarray, rows: ndarray) -> None:
        """Set rows that exist, without counting that as a use."""
        edits.overwrite(self._contents, handles, rows)

    @_atomic
    def remove(self, keys: ndarray) -> int:
        """Remove these keys' rows, and return how many there were."""
        return edits.remove(self._contents, keys)

    @_atomic
    def restrict(self, rows: int) -> int:
        """Evict until at most so many rows remain, and return how many left."""
        return edits.restrict(self._contents, rows)

    def reset(self, seed: int | None) -> None:
        """Become a new table with this seed."""
        self._adopt(self._contents.blank(seed))

    @_atomic
    def _adopt(self, contents: Contents) -> None:
        self._contents.adopt(contents)

    # Whose optimizer state it holds: `StateKeeper` explains these.

    def is_claimed_by(self, keeper: StateKeeper) -> bool:
        return keeper.has_claimed(self._contents)

    @_atomic
    def claim_for(self, keeper: StateKeeper) -> None:
        keeper.claim(self._contents)

    def drop_claim(self) -> None:
        self._contents.set_claimant(None)

    def resume_with(self, keeper: StateKeeper, steps: int | None) -> None:
        keeper.resume(self._contents, steps)

    def steps_of(self, keeper: StateKeeper) -> int:
        return keeper.steps_on(self._contents)

    def steps_for(self, slots: Slots) -> int:
        """Return the step count that an optimizer which keeps ``slots`` would go on from."""
        return self._contents.steps_for(slots)

    def step_counter(self) -> ndarray:
        """Give a view of the optimizer's step count, which holds until the table is loaded."""
        return self._contents.step_counter()

    # An update by an optimizer without a kernel

    @_atomic
    def inherit(self, slots: Slots, optimizer_class: str, rate: float | None) -> None:
        """Translate the state that another optimizer has left, where that can be done."""
        inheritance.inherit(self._contents, slots, optimizer_class, rate)

    @_atomic
    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        """Return the records of distinct ids, as an update would find them."""
        contents = self._contents
        positions = contents.index.find(handles)
        absent = positions < 0
        first_rows = contents.first_rows(self.space.keys(handles[absent]))
        if contents.device is not None:
            records = gather_on_device([contents], [positions], first_rows, slots).as_matrix()
        else:
            records = contents.records(positions, slots)
            records[absent, : contents.dim] = first_rows
            if contents.state_is_foreign:
                records[:, contents.dim :] = fresh_state(slots, contents.dim)
        scalars = {} if contents.starts_afresh(slots) else contents.scalars
        return Fetched(handles, slots, records, ~absent, contents.steps_for(slots), scalars)

    def prepare_write(self, fetched: Fetched, records: Floats, scalars: Json) -> Transaction:
        """Get ready to finish one update with the new values of what `fetch` returned."""
        # The update admits and marks the ids of a gradient, whose values it does not read.
        touched = RowGradients.joined(records.shape[1:], [len(records)], fetched.handles, records)
        method = Method.without_kernel(fetched.slots)
        computed = Computed(records, scalars)
        request = UpdateRequest(touched, method, DEFAULT_THREADS, computed=computed)
        return self._alone.prepare_request(request)

    # Saving

    @_atomic
    def capture(self, request: CaptureRequest) -> Capture:
        """Fix the present moment for a save. The table may change while that is written."""
        return Capture(self._contents, request)

    def has_cursor(self, name: str) -> bool:
        """Say whether the table knows what has changed since it saved or loaded under this name."""
        return name in self._contents.changes.cursors

    @_atomic
    def drop_cursor(self, name: str) -> None:
        self._contents.changes.drop_cursor(name)

    @_atomic
    def snapshot(self, *, for_copy: bool = False) -> Arrays:
        """Copy all of the table, as part of a model's weights.

        Only an optimizer that is loaded too goes on with a snapshot's state. In one ``for_copy``,
        any optimizer may, if any may now.
        """
        has_owner = self._contents.owner is not None
        return snapshot.take(self._contents, owned=has_owner or not for_copy)

    def copy(self) -> LocalTable:
        twin = LocalTable(self.options, None, self.shard)
        twin.move_to(self.device)
        twin.restore([self.snapshot(for_copy=True)])
        return twin

    # Loading. Each of these raises, or else replaces all that the table holds.

    def stage(
        self,
        saved: SavedParts,
        with_state: bool,
        cursor: str | None = None,
        *,
        widen: bool = False,
        for_follower: bool = False,
    ) -> StagedTable:
        """Read and check a saved table, to put it in this one's place.

        Args:
            cursor: The name under which later saves can build on the saved one.
            widen: Whether its rows may be narrower than this one's.
            for_follower: Whether to find out which ids lose their rows.
        """
        loaded = self._contents.blank()
        loading.load(loaded, saved, with_state, cursor, widen=widen)
        removed = NO_IDS
        if for_follower and self.row_count:
            keys = self.keys()
            removed = self.space.sorted_ids(keys[loaded.positions_of(keys) < 0])
        adopt = functools.partial(self._adopt, loaded)
        return StagedTable(adopt, None, functools.partial(self._changed_ids, None, removed))

    def stage_changes(self, saved: SavedParts, since: str) -> StagedTable | None:
        """Do as `stage` does for rows alone, but read only what has changed since a save.

        The table must have that save's rows. Returns None if the changes are not to be had.
        """
        staged = following.stage(self._contents, saved, since)
        if staged is None:
            return None
        removed = self.space.sorted_ids(staged.removed)
        return StagedTable(
            functools.partial(self._edit, staged.forward),
            functools.partial(self._edit, staged.backward),
            functools.partial(self._changed_ids, staged.changed, removed),
        )

    @_atomic
    def _edit(self, edit: following.Edit) -> None:
        following.apply(self._contents, edit)

    def _changed_ids(self, keys: ndarray | None, removed: ndarray) -> ChangedIds:
        """Pair removed ids with those of the keys that have changed, or with None of all."""
        return ChangedIds(self.space.sorted_ids(self.keys() if keys is None else keys), removed)

    def restore(self, snapshots: Sequence[Arrays]) -> None:
        """Take what `snapshot` gave: for this shard, or for all that there were."""
        self.stage(snapshot.parts_of(snapshots), with_state=True).apply()

    def become_shard(self, shard: Shard, options: Options, snapshots: Sequence[Arrays]) -> None:
        """Be another shard from now on, with its rows from the snapshots of all present ones."""
        contents = Contents(options, self.seed, shard, self.device)
        if snapshots:
            loading.load(contents, snapshot.parts_of(snapshots), with_state=True)
        self._adopt(contents)

    def import_tfra(
        self,
        rows: Iterable[ImportedBlock],
        state: Mapping[Slot, Iterable[ImportedBlock]],
        steps: int,
        kind: str = "int64",
    ) -> None:
        """Take TFRA's rows and slots. The first optimizer that trains on them translates those."""
        contents = self._contents.blank(self.seed)
        if self.options.kind not in (None, kind):
            raise ValueError(f"TFRA's files have {kind} ids. Leave out kind={self.options.kind!r}.")
        contents.space.kind = kind
        contents.use_slots(tuple(state))
        for ids, values in rows:
            edits.upsert(contents, ids, kind, values)
        for slot, slot_blocks in state.items():
            for ids, values in slot_blocks:
                contents.rows.write(contents.positions_of(ids), values, slot.name)
        contents.head.steps = steps
        contents.scalars = {inheritance.FROM_TFRA: {}} if state else {}
        self._adopt(contents)
