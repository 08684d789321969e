"""The store protocol: what layers and optimizers need of a table, wherever its rows live."""

from __future__ import annotations

import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _checks
from ..ids.keys import IdSpace, hashes
from ..kernels import rows as row_kernels
from ..kernels.threads import Pool
from ..kernels.update import update
from ..update import formulas as fused
from ..update.formulas import Formula, Slot
from .options import Options
from .rows import addressed

Commit = Callable[[], None]
Scalars = dict[str, Any]

_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_held_for_fork: list[Store] = []


def _before_fork() -> None:
    """A child must not inherit a lock that is held, or a table that is half updated."""
    for store in list(_stores):
        store.lock.acquire()
        _held_for_fork.append(store)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


class Store:
    """Reads rows by key, and applies updates by handle (see `gradpipe.table.ids`).

    An update has two halves, so that a step can be all or nothing: `prepare` and `prepare_write`
    do all that can fail, and return the function that makes the change.
    """

    copied = False  # Under AllReduce, every worker holds the same copy.
    sharded = False  # Each worker holds a part.
    write_back = "delta"  # How a store that others also write to takes an update.

    def __init__(self, options: Options, seed: int | None) -> None:
        if seed is not None:
            _checks.integer("seed", seed, -(2**63), 2**64 - 1)
            seed = (int(seed) + 2**63) % 2**64 - 2**63
        self.options = options
        self.dim = options.dim
        self.seed = seed
        self.ids = IdSpace()
        self.steps = 0  # The optimizer's step count for this table.
        self.scalars: Scalars = {}  # State of a general optimizer that is not per row.
        self.lock = threading.RLock()
        _stores.add(self)

    def settle_seed(self, draw: Callable[[], int] = lambda: secrets.randbits(63)) -> int:
        if self.seed is None:
            self.seed = draw()
        return self.seed

    def read(self, keys: ndarray, training: bool, pool: Pool) -> ndarray:
        """Rows. An absent id reads as its first value in training, and otherwise as zeros."""
        raise NotImplementedError

    def present(self, keys: ndarray) -> ndarray:
        """Whether each id has a row."""
        raise NotImplementedError

    def all_keys(self) -> ndarray:
        """The keys that have rows here, in any order."""
        raise NotImplementedError

    def fetch(self, handles: ndarray, slots: tuple[Slot, ...]) -> ndarray:
        """The records that an update of these distinct ids starts from: rows, then ``slots``."""
        raise NotImplementedError

    def prepare_write(
        self, handles: ndarray, slots: tuple[Slot, ...], records: ndarray, scalars: Scalars
    ) -> Commit:
        """Get ready to finish one update with the new values of what `fetch` returned."""
        raise NotImplementedError

    def prepare(
        self, handles: ndarray, grads: ndarray, formula: Formula, scale: float, pool: Pool
    ) -> Commit:
        """Get ready to update distinct ids with ``scale * grads``."""
        self.check_gradient(handles, grads)
        records = self.fetch(handles, formula.slots)
        count = len(handles)
        update(
            *addressed(records, self.dim),
            fused.places(formula.slots, self.dim),
            np.arange(count, dtype=np.int32),
            grads,
            formula.code,
            np.array(formula.settings(self.steps + 1), np.float64),
            scale * formula.sign,
            0,
            count,
        )
        return self.prepare_write(handles, formula.slots, records, {})

    def own_formula(self) -> Formula | None:
        """The formula of the table's own rule, if it has one."""
        rule = self.options.rule
        return None if rule is None else rule._formula(self.steps)

    def weights(self, handles: ndarray, pool: Pool, *, owned: bool = False) -> ndarray:
        """The rows that a gradient belongs to. ``owned`` ids are in this worker's shard."""
        return self.read(self.ids.keys(handles), True, pool)

    def remember(self, keys: ndarray) -> ndarray:
        """The handles of keys that are getting a gradient."""
        if keys.dtype != object:
            return keys
        with self.lock:
            return self.ids.handles(keys, remember=True)

    def send(self, handles: ndarray) -> ndarray:
        """Ids as a message for other workers. A graph keeps this, as `restore` replaces `ids`."""
        return self.ids.pack(handles)

    def receive(self, messages: ndarray) -> ndarray:
        """The handles of the ids in messages that follow one another."""
        return self.remember(self.ids.unpack(messages))

    def first_rows(self, keys: ndarray) -> ndarray:
        """First values, which depend only on the seed and the id."""
        count, initializer = len(keys), self.options.initializer
        rows = np.empty((count, self.dim), np.float32)
        if count and callable(initializer):
            made = np.asarray(initializer(self.ids.public(keys.copy())))
            if made.shape != rows.shape or made.dtype.kind not in "fiu":
                raise ValueError(
                    f"The initializer returned {made.dtype} of shape {made.shape} for {count} ids. "
                    f"Return numbers of shape {rows.shape}."
                )
            rows[:] = made
        elif count:
            row_kernels.create(
                *addressed(rows, self.dim)[1:],
                np.arange(count, dtype=np.int32),
                hashes(keys),
                self.options.first,
                self.settle_seed(),
                fused.fresh_state((), self.dim),
                0,
                count,
            )
        return rows

    def check_gradient(self, handles: ndarray, values: ndarray, width: int | None = None) -> None:
        """Kernels trust their input, and a processor may have returned anything."""
        expected = (len(handles), width or self.dim)
        if values.shape != expected or values.dtype != np.float32 or not values.flags.c_contiguous:
            raise ValueError(
                f"A table's update is {values.dtype} of shape {values.shape}, but it needs "
                f"contiguous float32 of shape {expected}. Keep a gradient's shape when changing it."
            )

    def snapshot(self) -> dict[str, ndarray]:
        """What a framework's own checkpoint carries: see `gradpipe.table.snapshot`."""
        raise NotImplementedError

    def restore(self, arrays: dict[str, ndarray]) -> None:
        """Replace the contents with a snapshot's, or raise and stay as it was."""
        raise NotImplementedError

    def fingerprint(self) -> int:
        """A number that differs between copies that have been treated differently."""
        return 0
