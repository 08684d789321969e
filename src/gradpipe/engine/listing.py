"""All of a table's ids at one moment, for going through its rows with no copy of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.ids.strings import Strings


@dataclass(eq=False)
class Listing:
    """Ids go by their numbers in it. Their order is that in which the rows are fastest to read.

    Attributes:
        strings: A copy of the ids, if they are strings.
        positions: Where a local table had the rows, when it was at ``state``.
        state: The identity of the table's contents, and their epoch.
    """

    handles: ndarray
    strings: Strings | None
    positions: ndarray = field(default_factory=NO_POSITIONS.copy)
    state: tuple[object, int] = None, 0

    def __len__(self) -> int:
        return len(self.handles)

    def keys(self, numbers: ndarray | slice) -> ndarray:
        return self.handles[numbers] if self.strings is None else self.strings[numbers].keys()

    @functools.cached_property
    def by_handle(self) -> ndarray:
        """The numbers in an order that does not depend on the table's history."""
        return np.argsort(self.handles)

    def in_order_of_positions(self) -> Listing:
        numbers = np.full(self.positions.max(initial=0) + 1, -1, np.int32)
        numbers[self.positions] = np.arange(len(self), dtype=np.int32)
        order = numbers[numbers >= 0]
        strings = None if self.strings is None else self.strings[order]
        return Listing(self.handles[order], strings, self.positions[order], self.state)
