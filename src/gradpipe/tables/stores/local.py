"""The store whose rows are all in this process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.engine.listing import Listing
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.records import Fetched, Found
from gradpipe.engine.table import LocalTable
from gradpipe.init import Normal, Uniform
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import Floats
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots

from .protocol import Placement, Store, checked_records


class LocalStore(Store):
    """Presents a `LocalTable` as a store."""

    placement = Placement.REPLICATED
    local: LocalTable

    def __init__(self, options: Options, seed: int | None) -> None:
        self.options = options
        self._use(LocalTable(options, checked_seed(seed)))

    def _use(self, table: LocalTable) -> None:
        self.local = table
        self.space = table.space
        self.lock = table.lock

    @property
    def seed(self) -> int | None:
        return self.local.seed

    def ensure_seed(self, draw: Callable[[], int]) -> None:
        self.local.ensure_seed(draw)

    def set_initializer(self, initializer: float | Normal | Uniform) -> None:
        """Give a table whose initializer is no function another such."""
        self.options = replace(self.options, initializer=initializer)
        self.local.set_initializer(initializer)

    def reset(self, seed: int | None) -> None:
        self.local.reset(self.seed if seed is None else seed)

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        return self.local.read(keys, training, threads)

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        if self.local.device is not None:
            return self.local.fetch(handles, ()).records
        return self.local.read(self.space.keys(handles), True, threads).rows

    def count(self) -> int:
        return self.local.row_count

    def keys(self) -> ndarray:
        return self.local.keys()

    def listing(self) -> Listing:
        return self.local.listing()

    def read_listed(self, listing: Listing, span: slice, threads: Threads) -> Found:
        return self.local.read_listed(listing, span, threads)

    def sample(self, count: int, seed: int | None) -> ndarray:
        return self.local.sample(count, seed)

    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        return self.local.records(keys)

    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        self.local.upsert(keys, kind, rows)

    def remove(self, keys: ndarray) -> int:
        return self.local.remove(keys)

    def steps_for(self, slots: Slots) -> int:
        return self.local.steps_for(slots)

    def inherit(self, slots: Slots, optimizer_class: str, rate: float | None = None) -> None:
        self.local.inherit(slots, optimizer_class, rate)

    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        self.check_formula(None)
        return self.local.fetch(handles, slots)

    def prepare_write(
        self, fetched: Fetched, records: Floats, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        return self.local.prepare_write(fetched, checked_records(fetched, records), scalars)

    def snapshot(self) -> Arrays:
        return self.local.snapshot()

    def restore(self, *parts: Arrays) -> None:
        self.local.restore(parts)

    def fingerprint(self) -> int:
        return self.local.fingerprint()

    def __deepcopy__(self, memo: dict[int, object]) -> LocalStore:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).pop("freezing", None)  # No optimizer has been given the copy.
        twin._use(self.local.copy())
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.options, None), self.local.snapshot(for_copy=True)

    def __setstate__(self, arrays: Arrays) -> None:
        self.restore(arrays)
