"""Which tables a processor such as `Freeze` keeps from learning.

Their ids without a row will never get one, so lookups read those as zeros, as evaluation does.
"""

from __future__ import annotations

import weakref
from typing import Protocol


class Processors(Protocol):
    def freezes(self, name: str) -> bool: ...


class Freezing:
    """The processors of the optimizers that were bound to one table since its last update.

    Attributes:
        is_possible: Whether any of them has frozen it. If not, nothing else needs asking.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Processors, str] = weakref.WeakKeyDictionary()
        self.is_possible = False

    def note_processors(self, processors: Processors, name: str) -> None:
        """Note that an optimizer with these has the table as a parameter of this name."""
        self._names[processors] = name
        self.is_possible |= processors.freezes(name)

    def note_update(self) -> None:
        """Note that the table is learning, whatever an earlier optimizer's processors said."""
        self._names.clear()
        self.is_possible = False

    @property
    def is_frozen(self) -> bool:
        """Whether every optimizer that is about to step on the table drops its gradient."""
        verdicts = [processors.freezes(name) for processors, name in self._names.items()]
        return bool(verdicts) and all(verdicts)
