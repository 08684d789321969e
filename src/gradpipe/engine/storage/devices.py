"""What a store needs from a front end that keeps records on an accelerator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from numpy import ndarray

from gradpipe.engine.contents import Contents
from gradpipe.engine.local_update import LocalUpdate
from gradpipe.engine.options import Options
from gradpipe.optim.gradients import Floats
from gradpipe.optim.slots import Slots

from .rows import Rows


class Device(ABC):
    """A table's `Contents.place`, while it is there.

    Attributes:
        update: For tables of one `Contents.kind`, with one formula and step count.
    """

    update: type[LocalUpdate]

    @abstractmethod
    def __call__(self, options: Options, slots: Slots) -> Rows: ...

    @abstractmethod
    def join(self, vectors: Sequence[Floats]) -> Floats:
        """One after another, on the device."""

    @abstractmethod
    def fetch(self, table: Contents, positions: ndarray, first: ndarray, slots: Slots) -> Floats:
        """`Contents.records`, on the device. Absent ids have these ``first`` rows."""


def update_for(table: Contents) -> type[LocalUpdate]:
    return table.place.update if isinstance(table.place, Device) else LocalUpdate
