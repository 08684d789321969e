"""What a front end supplies to keep a table's records on an accelerator.

The engine decides which records are read and written, and in what order things happen. The front
end has the memory (`DeviceRows`) and the tensor operations (`DeviceRecords`).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.engine.options import Options
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory
from gradpipe.optim.formulas import Formula
from gradpipe.optim.gradients import Floats, RowGradients
from gradpipe.optim.history import History
from gradpipe.optim.slots import Slots

from . import rounding
from .rows import RowStorage, blocks


class MissedSteps(NamedTuple):
    """What brings each of some records up to date, in a table with ``catch_up``.

    Attributes:
        form: How a row moves without a gradient: one of those in `gradpipe.kernels.history`.
        coefficients: Rows of `History.coefficients`.
        choices: For each record, the number of its row of ``coefficients``.
    """

    form: int
    coefficients: ndarray
    choices: ndarray


class Selection(NamedTuple):
    """Some records of one table. Position -1 stands for an id without a row."""

    storage: RowStorage
    positions: ndarray


class Gathering(NamedTuple):
    """A request for the records of tables of one layout, table after table.

    Attributes:
        first_rows: A row for each position of -1. With None, those are zeros.
        slots: The state that is wanted. What the tables lack of it is fresh.
        fresh_state: Whether all of it is fresh, since the tables hold another optimizer's.
    """

    selections: Sequence[Selection]
    first_rows: ndarray | None
    slots: Slots
    fresh_state: bool
    missed_steps: MissedSteps | None


# Writes records, and allocates nothing. It is given the positions that they have after admission.
PreparedWrite = Callable[[Sequence[Selection]], None]


class DeviceRecords(ABC):
    """Copies of some records, as they are now, in float32 tensors."""

    @property
    @abstractmethod
    def rows(self) -> Floats: ...

    @abstractmethod
    def as_matrix(self) -> Floats:
        """Return the rows and their state side by side."""

    @abstractmethod
    def assign(self, matrix: Floats, slots: Slots) -> None:
        """Replace the rows and the first slots, which are ``slots``, with a matrix of records."""

    @abstractmethod
    def fill_slot(self, number: int, value: float) -> None: ...

    @abstractmethod
    def limit_norms(self, max_norms: ndarray) -> None:
        """Scale each row down to its limit, which may be infinite."""

    @abstractmethod
    def step(self, formula: Formula, steps: int, gradients: RowGradients, scales: ndarray) -> None:
        """Update records that have had ``steps`` steps. ``scales`` has one, or one per field."""

    @abstractmethod
    def prepare_write(
        self, targets: Sequence[Selection], rounding_keys: ndarray | None
    ) -> PreparedWrite:
        """Take all the memory that writing these records needs. bfloat16 rows come with keys."""


class DeviceRows(RowStorage):
    """One table's records on a device."""

    @property
    @abstractmethod
    def device_capacity(self) -> int: ...

    @abstractmethod
    def reserve_on_device(self, count: int) -> None:
        """Make room for ``count`` records, or raise MemoryError with nothing changed."""

    @abstractmethod
    def catch_up_on_device(self, positions: ndarray, missed: MissedSteps, keys: ndarray) -> None:
        """Bring at most a block of records up to date. bfloat16 rows are rounded by ``keys``."""

    @property
    def capacity(self) -> int:
        return min(self.device_capacity, len(self._side_table))

    def reserve(self, count: int, in_use: int) -> None:
        side_table = memory.grown(self._side_table, count, in_use)
        self.reserve_on_device(count)
        self._side_table = side_table

    def catch_up(self, head: Head, history: History, positions: ndarray) -> None:
        positions = positions[positions >= 0]
        for block in blocks(len(positions), self.block):
            stamps = self.stamps[positions[block]]
            missed = MissedSteps(history.form, *history.coefficients(stamps))
            keys = rounding.keys_for(head, np.zeros(len(stamps), np.int64))
            self.catch_up_on_device(positions[block], missed, keys)


class Device(ABC):
    """An accelerator. Two objects that stand for the same one are equal."""

    @abstractmethod
    def new_rows(self, options: Options, slots: Slots) -> DeviceRows: ...

    @abstractmethod
    def join(self, vectors: Sequence[Floats]) -> Floats:
        """Put vectors one after another, on the device."""

    @abstractmethod
    def gather(self, request: Gathering) -> DeviceRecords: ...
