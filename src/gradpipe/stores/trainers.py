"""A table has one optimizer's state, so two that take turns on it mix theirs."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence

from .._callers import warn
from .protocol import Store

_TRAINER = operator.attrgetter("trainer")


class Trainer:
    """Stands for one optimizer. A later one may take a table over, but may not hand it back."""

    def __init__(self) -> None:
        self._trained: weakref.WeakSet[Store] = weakref.WeakSet()

    def claim(self, stores: Sequence[Store]) -> None:
        """Before it updates these."""
        if set(map(_TRAINER, stores)) == {self}:
            return
        for store in (store for store in stores if store.trainer is not self):
            has_state = store.contents is not None and store.contents.rows.slots
            if store in self._trained and has_state and store.options.rule is None:
                warn(
                    "Two optimizers take turns on one table, which keeps only one set of moments "
                    "and one step count, so theirs are mixed. Leave the table to one of them, or "
                    "give it its own rule, such as rule=gp.rules.Adam(1e-3)."
                )
            store.trainer = self
            self._trained.add(store)
