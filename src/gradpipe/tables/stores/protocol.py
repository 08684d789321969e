"""The store protocol: what layers, optimizers and tables need, wherever the rows live."""

from __future__ import annotations

import enum
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json
from gradpipe.common.signals import held
from gradpipe.engine.contents import Contents
from gradpipe.engine.options import Options
from gradpipe.engine.owners.inheritance import inherit
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.space import IdSpace
from gradpipe.init import Normal, Uniform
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


class Found(NamedTuple):
    """float32 rows for some keys, and whether each key has one."""

    rows: ndarray
    present: ndarray


class Fetched(NamedTuple):
    """What an update outside the table starts from. Leave it as it is: a server needs it to tell
    this worker's change."""

    handles: ndarray
    slots: Slots
    records: Floats
    present: ndarray
    steps: int
    scalars: Json


class Store(ABC):
    """One table's rows. It is read by key, and updated by handle (see `gradpipe.ids.space`).

    A layer call plans, gathers and prepares all its tables together, through a `StoreGroup`.

    Attributes:
        contents: The rows that this process holds, if it holds any.
        peers: The workers that hold the other rows. Stores with the same ones are read together.
    """

    placement: ClassVar[Placement]
    options: Options
    space: IdSpace
    lock: threading.RLock
    contents: Contents | None = None
    peers: Peers | None = None

    @functools.cached_property
    def freezing(self) -> Freezing:
        return Freezing()

    def note_processors(self, processors: Processors, name: str) -> None:
        """See `Freezing.note_processors`."""
        self.freezing.note_processors(processors, name)
        if self.contents is not None:
            self.contents.claimant = None  # So that the next update is noted.

    @property
    def dim(self) -> int:
        return self.options.dim

    @property
    def replicated(self) -> bool:
        return self.placement is Placement.REPLICATED

    @property
    @abstractmethod
    def seed(self) -> int | None: ...

    def ensure_seed(self, draw: Callable[[], int]) -> None:
        if self.contents is not None:
            self.contents.ensure_seed(draw)

    def set_initializer(self, initializer: float | Normal | Uniform) -> None:
        """For a table in this process, whose initializer is no function."""
        contents = self.contents
        assert contents is not None
        with held, self.lock:
            self.options = replace(self.options, initializer=initializer)
            contents.options = replace(contents.options, initializer=initializer)
            contents.options.describe(contents.head)

    def reset(self, seed: int | None) -> None:
        """Become a new table, with another seed if one is given."""
        contents = self.contents
        assert contents is not None
        empty = contents.blank(self.seed if seed is None else seed)
        with held, self.lock:
            contents.adopt(empty)

    # Reading

    @abstractmethod
    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        """An absent id reads as its first value in training, and otherwise as zeros."""

    @classmethod
    def read_together(
        cls, stores: Sequence[Self], keys: Sequence[ndarray], training: bool, threads: Threads
    ) -> list[Found]:
        return [s.read(k, training, threads) for s, k in zip(stores, keys, strict=True)]

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        """The rows that a gradient belongs to. ``owned`` ids are in this worker's shard."""
        return self.read(self.space.keys(handles), True, threads).rows

    # By hand. A sharded store answers for this worker's shard: see `gradpipe.tables.sharded_table`.

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def keys(self) -> ndarray:
        """The keys that have rows, in any order."""

    def sample(self, count: int, seed: int | None) -> ndarray:
        """Keys drawn uniformly, with replacement. None at all if there are no rows."""
        assert self.contents is not None
        with held, self.lock:
            if not self.contents.head.count:
                return NO_IDS
            start = int(np.random.default_rng(seed).integers(2**63))
            return self.space.keys(self.contents.index.sample(count, start))

    @abstractmethod
    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        """Whole records, and their slots. An absent id has zeros and fresh state."""

    @abstractmethod
    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        """Set the rows of distinct keys."""

    @abstractmethod
    def remove(self, keys: ndarray) -> int: ...

    # Updating

    @abstractmethod
    def steps_for(self, slots: Slots) -> int:
        """The step count that an optimizer which keeps ``slots`` would go on from."""

    def check_formula(self, formula: Formula | None) -> None:
        """Refuse an optimizer that ``catch_up`` cannot follow. None is one without a kernel."""
        if self.options.catch_up and self.options.rule is None:
            check_closed_form(formula)

    def inherit(self, slots: Slots, kind: str, rate: float | None = None) -> None:
        """Before an optimizer without a kernel fetches: see `engine/owners/inheritance.py`."""
        if self.contents is not None:
            with held, self.lock:
                inherit(self.contents, slots, kind, rate)

    @abstractmethod
    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        """The records of distinct ids, as an update would find them. It changes nothing."""

    @abstractmethod
    def prepare_write(
        self, fetched: Fetched, records: Floats, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        """Get ready to finish one update with the new values of what `fetch` returned."""

    def remember(self, keys: ndarray) -> ndarray:
        """The handles of keys that are getting a gradient."""
        if keys.dtype != object:
            return keys
        with held, self.lock:
            return self.space.handles(keys, remember=True)

    def forget_unused(self) -> None:
        with held, self.lock:
            self.space.forget_unused()

    def send(self, handles: ndarray) -> ndarray:
        """Ids as a message for other workers."""
        return self.space.pack(self.space.keys(handles))

    def receive(self, messages: ndarray) -> ndarray:
        """The handles of the ids in messages that follow one another."""
        parts = [NO_IDS]
        while len(messages):
            keys, messages = self.space.unpack(messages)
            parts.append(self.remember(keys))
        return np.concatenate(parts)

    # The whole

    @abstractmethod
    def snapshot(self) -> Arrays:
        """What a framework's own checkpoint carries: see `gradpipe.engine.snapshots.snapshot`."""

    @abstractmethod
    def restore(self, *parts: Arrays) -> None:
        """Replace the contents with a snapshot's, or with all shards', or raise and stay."""

    def check_snapshot(self, arrays: Arrays, *, exactly: bool = False) -> None:  # noqa: B027
        """Raise ValueError if a snapshot that holds no rows is not of those that the store has.

        Changes that other workers have made since are allowed, unless ``exactly`` is set. A store
        whose snapshots hold its rows has nothing to check here.
        """

    def fingerprint(self) -> int:
        """A number that differs between workers that have treated the table differently."""
        return 0


def checked_records(fetched: Fetched, records: Floats) -> Floats:
    """Kernels trust their input, and an optimizer may have returned anything."""
    if records.shape != fetched.records.shape:
        raise ValueError(
            f"A table's update has shape {records.shape}, but it needs {fetched.records.shape}. "
            "Keep a gradient's shape when changing it."
        )
    return np.ascontiguousarray(records, np.float32) if isinstance(records, ndarray) else records
