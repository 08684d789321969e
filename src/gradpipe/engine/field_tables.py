"""The contents of a layer's tables, sorted once by the extra care that they need in a step."""

from collections.abc import Sequence

import numpy as np

from gradpipe.engine.storage.devices import Device

from .contents import Contents
from .locks import Locks
from .options import OnDisk


class FieldTables:
    """A table for each field. Fields are known by their numbers.

    Attributes:
        cells: The addresses by which kernels find the tables.
        on_disk: The tables whose records are in a file, each with its fields.
        movable: The tables whose records follow their layer to a device.
        catching_up: The fields whose tables have ``catch_up``.
        with_initializer_function: The fields whose first values come from a user's function.
    """

    def __init__(self, tables: Sequence[Contents]) -> None:
        self.tables = list(tables)
        self.spaces = [table.space for table in tables]
        self.cells = np.array([table.cell for table in tables])
        self.locks = Locks(table.lock for table in tables)
        self.on_disk: dict[Contents, list[int]] = {}
        self.movable: list[Contents] = []
        self.catching_up: list[int] = []
        self.with_initializer_function: set[int] = set()
        for number, table in enumerate(tables):
            if isinstance(table.options.storage, OnDisk):
                self.on_disk.setdefault(table, []).append(number)
            if table.options.storage == "device":
                self.movable.append(table)
            if table.options.catch_up:
                self.catching_up.append(number)
            if callable(table.options.initializer):
                self.with_initializer_function.add(number)

    def devices(self) -> list[Device]:
        """Return the device of each table that is on one now."""
        return [table.device for table in self.movable if table.device is not None]

    def have_collisions(self) -> bool:
        """Say whether any string's handle is not its hash, from which kernels take first values."""
        return any(self.tables[number].space.arena.has_collisions for number in self.of_strings())

    def of_strings(self) -> list[int]:
        """Return the fields whose ids are strings."""
        return [number for number, table in enumerate(self.tables) if table.space.has_strings]
