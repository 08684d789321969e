"""The store whose rows are all in this process."""

from __future__ import annotations

import zlib

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.common.signals import held
from gradpipe.engine import edits
from gradpipe.engine.contents import Contents, Shard
from gradpipe.engine.local_tables import LocalTables, Method
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.snapshots import snapshot
from gradpipe.engine.storage.devices import Device, update_for
from gradpipe.ids.batch import NO_FACTORS, NO_OFFSETS, Batch
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots, fresh_state

from .protocol import Fetched, Found, Placement, Store, checked_records


class LocalStore(Store):
    placement = Placement.REPLICATED
    contents: Contents

    def __init__(self, options: Options, seed: int | None, shard: Shard | None = None) -> None:
        self.options, self.contents = options, Contents(options, checked_seed(seed), shard)
        self.space, self.lock = self.contents.space, self.contents.lock
        self._alone = LocalTables([self.contents])

    @property
    def seed(self) -> int | None:
        return self.contents.seed

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        with held, self.lock:
            handles = memory.plain(self.space.handles(keys), np.int64)
            by_hand = training and (keys.dtype == object or callable(self.options.initializer))
            batch = Batch(
                handles, 1, len(keys), keys.shape, training and not by_hand, NO_OFFSETS, NO_FACTORS
            )
            positions, epochs = self._alone.plan(batch, threads)
            if self.contents.rows.device is None:
                rows = self._alone.gather(batch, positions, epochs, threads)
            else:
                rows, by_hand = self.contents.current_rows(positions), training
        if by_hand:
            rows[positions < 0] = self.contents.unseen_rows(keys[positions < 0])
        return Found(rows, positions >= 0)

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        if self.contents.rows.device is None:
            return super().weights(handles, threads)
        return self._fetch(handles, ()).records

    def count(self) -> int:
        return self.contents.head.count

    def keys(self) -> ndarray:
        with held, self.lock:
            return self.space.keys(self.contents.index.items()[0])

    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        contents = self.contents
        with held, self.lock:
            positions, slots = contents.index.find(self.space.handles(keys)), contents.rows.slots
            return Found(contents.records(positions, slots), positions >= 0), slots

    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        with held, self.lock:
            edits.upsert(self.contents, keys, kind, rows)

    def remove(self, keys: ndarray) -> int:
        with held, self.lock:
            return edits.remove(self.contents, keys)

    def steps_for(self, slots: Slots) -> int:
        return 0 if self.contents.starts_afresh(slots) else self.contents.head.steps

    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        self.check_formula(None)
        return self._fetch(handles, slots)

    def _fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        contents = self.contents
        with held, self.lock:
            positions = contents.index.find(handles)
            new = positions < 0
            first = contents.first_rows(self.space.keys(handles[new]))
            if isinstance(contents.place, Device):
                records = contents.place.fetch(contents, positions, first, slots)
            else:
                records = contents.records(positions, slots)
                records[new, : self.dim] = first
                if contents.state_is_foreign:
                    records[:, self.dim :] = fresh_state(slots, self.dim)
            scalars = {} if contents.starts_afresh(slots) else contents.scalars
            return Fetched(handles, slots, records, ~new, self.steps_for(slots), scalars)

    def prepare_write(
        self, fetched: Fetched, records: Floats, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        records = checked_records(fetched, records)
        ids = RowGradients.joined(records.shape[1:], [len(records)], fetched.handles, records)
        method, written = Method.keeping([fetched.slots]), (records, scalars)
        update = update_for(self.contents)(
            self._alone, ids, method, DEFAULT_THREADS, written=written
        )
        return Transaction(update.commit)

    def snapshot(self) -> Arrays:
        with held, self.lock:
            return snapshot.take(self.contents)

    def restore(self, *parts: Arrays) -> None:
        loaded = self.contents.blank()
        snapshot.fill(loaded, parts)
        with held, self.lock:
            self.contents.adopt(loaded)

    def fingerprint(self) -> int:
        head = self.contents.head
        marks = [head.seed, head.clock, head.steps, head.count, self.contents.edits]
        return zlib.crc32(np.array(marks, np.int64).data)

    def __deepcopy__(self, memo: dict[int, object]) -> LocalStore:
        copy = LocalStore(self.options, None, self.contents.shard)
        copy.contents.move(self.contents.place)
        copy.restore(snapshot.for_a_copy(self.snapshot(), self.contents))
        return copy

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.options, None), snapshot.for_a_copy(self.snapshot(), self.contents)

    def __setstate__(self, arrays: Arrays) -> None:
        self.restore(arrays)
