"""The store protocol: what layers, optimizers and tables need, wherever the rows live."""

from __future__ import annotations

import enum
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.common.signals import held
from gradpipe.engine.listing import Listing
from gradpipe.engine.options import Options
from gradpipe.engine.records import Fetched, Found
from gradpipe.engine.table import LocalTable
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.space import IdSpace
from gradpipe.ids.strings import Strings
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats
from gradpipe.optim.history import check_closed_form
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots

from .freezing import Freezing, Processors
from .peers import Peers


class Placement(enum.Enum):
    REPLICATED = "Every worker holds the same copy."
    SHARDED = "Each worker holds the ids that it owns."
    REMOTE = "A server holds the rows, and workers do not wait for each other."


class Store(ABC):
    """One table's rows. It is read by key, and updated by handle (see `gradpipe.ids.space`).

    A layer call plans, gathers and prepares all its tables together, through a `StoreGroup`.

    Attributes:
        local: The rows that this process holds, if it holds any.
        peers: The workers that hold the other rows. Stores with the same ones are read together.
    """

    placement: ClassVar[Placement]
    options: Options
    space: IdSpace
    lock: threading.RLock
    local: LocalTable | None = None
    peers: Peers | None = None

    @functools.cached_property
    def freezing(self) -> Freezing:
        return Freezing()

    def note_processors(self, processors: Processors, name: str) -> None:
        """See `Freezing.note_processors`."""
        self.freezing.note_processors(processors, name)
        if self.local is not None:
            self.local.drop_claim()  # So that the next update is noted.

    @property
    def dim(self) -> int:
        return self.options.dim

    @property
    def replicated(self) -> bool:
        return self.placement is Placement.REPLICATED

    @property
    @abstractmethod
    def seed(self) -> int | None: ...

    def ensure_seed(self, draw: Callable[[], int]) -> None:  # noqa: B027
        """Draw a seed if the table has none yet."""

    @abstractmethod
    def reset(self, seed: int | None) -> None:
        """Become a new table, with another seed if one is given."""

    # Reading

    @abstractmethod
    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        """Return rows. An absent id reads as its first value in training, and else as zeros."""

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        """Return the rows that a gradient belongs to. ``owned`` ids are in this worker's shard."""
        return self.read(self.space.keys(handles), True, threads).rows

    # By hand. A sharded store answers for this worker's shard: see `gradpipe.tables.sharded_table`.

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def keys(self) -> ndarray:
        """Return the keys that have rows, in any order."""

    def listing(self) -> Listing:
        """List the ids, for `read_listed`."""
        keys = self.keys()
        with held, self.lock:
            handles = self.space.handles(keys)
        return Listing(handles, Strings.from_bytes(keys) if keys.dtype == object else None)

    def read_listed(self, listing: Listing, span: slice, threads: Threads) -> Found:
        """Read a run of a listing's ids as they are now, with zeros for those that have gone."""
        return self.read(listing.keys(span), False, threads)

    @abstractmethod
    def sample(self, count: int, seed: int | None) -> ndarray:
        """Draw keys uniformly, with replacement. A table without rows gives none."""

    @abstractmethod
    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        """Return whole records, and their slots. An absent id has zeros and fresh state."""

    @abstractmethod
    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        """Set the rows of distinct keys."""

    @abstractmethod
    def remove(self, keys: ndarray) -> int: ...

    # Updating

    @abstractmethod
    def steps_for(self, slots: Slots) -> int:
        """Return the step count that an optimizer which keeps ``slots`` would go on from."""

    def check_formula(self, formula: Formula | None) -> None:
        """Refuse an optimizer that ``catch_up`` cannot follow. None is one without a kernel."""
        if self.options.catch_up and self.options.rule is None:
            check_closed_form(formula)

    def inherit(  # noqa: B027
        self, slots: Slots, optimizer_class: str, rate: float | None = None
    ) -> None:
        """Translate another's state for an optimizer without a kernel, before that one fetches."""

    @abstractmethod
    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        """Return the records of distinct ids, as an update would find them."""

    @abstractmethod
    def prepare_write(
        self, fetched: Fetched, records: Floats, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        """Get ready to finish one update with the new values of what `fetch` returned."""

    def remember(self, keys: ndarray) -> ndarray:
        """Return the handles of keys that are getting a gradient, and keep their strings."""
        if keys.dtype != object:
            return keys
        with held, self.lock:
            self.space.arena.has_gradient = True
            return self.space.handles(keys, remember=True)

    def forget_unused(self) -> None:
        with held, self.lock:
            self.space.forget_unused()

    def send(self, handles: ndarray) -> ndarray:
        """Put ids in a message for other workers."""
        return self.space.pack(self.space.keys(handles))

    def receive(self, messages: ndarray) -> ndarray:
        """Return the handles of the ids in messages that follow one another."""
        parts = [NO_IDS]
        while len(messages):
            keys, messages = self.space.unpack(messages)
            parts.append(self.remember(keys))
        return np.concatenate(parts)

    # The whole

    @abstractmethod
    def snapshot(self) -> Arrays:
        """Return what a framework's own checkpoint carries of the table."""

    @abstractmethod
    def restore(self, *parts: Arrays) -> None:
        """Replace the contents with a snapshot's, or with all shards', or raise and stay."""

    def check_snapshot(self, arrays: Arrays, *, exactly: bool = False) -> None:  # noqa: B027
        """Raise ValueError if a snapshot that holds no rows is not of those that the store has.

        Changes that other workers have made since are allowed, unless ``exactly`` is set. A store
        whose snapshots hold its rows has nothing to check here.
        """

    def fingerprint(self) -> int:
        """Return a number that differs between workers that have treated the table differently."""
        return 0


def checked_records(fetched: Fetched, records: Floats) -> Floats:
    """Check what an optimizer has made of fetched records, since kernels trust their input."""
    if records.shape != fetched.records.shape:
        raise ValueError(
            f"A table's update has shape {records.shape}, but it needs {fetched.records.shape}. "
            "Keep a gradient's shape when changing it."
        )
    return np.ascontiguousarray(records, np.float32) if isinstance(records, ndarray) else records
