"""Which optimizer owns the state in a table, and when that optimizer has been loaded.

The rules are those of `tables/trainers.py`. This tells them what a Keras optimizer does.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.trainers import Trainer


class StateOwner:
    """Stands for one stock optimizer, whatever wraps it.

    Attributes:
        stores: The tables that it has been given to train.
        variable_names: In graph mode, those of the optimizer's own variables.
    """

    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.variable_names: set[str] = set()
        self._trainer = Trainer()
        self._was_loaded = False
        self._expected_count = 0  # What the optimizer's count is, unless something has loaded it.

    def add(self, stores: Iterable[Store]) -> None:
        new = [store for store in stores if store not in self.stores]
        self.stores += new
        if self._was_loaded:
            self.resume(new, None)

    def resume_all(self) -> None:
        """Note a load for all its tables, which it may learn of only at its first step."""
        self._was_loaded = True
        self.resume(self.stores, None)

    def steps_on(self, store: Store) -> int:
        """Give the table's step count to save with the optimizer, which `resume` takes back."""
        return self._trainer.steps_on(store)

    def resume(self, stores: Sequence[Store], steps: Sequence[int | None] | None) -> None:
        """Note that the optimizer's saved state was loaded: see `Trainer.resume`."""
        self._trainer.resume(stores, steps)

    def expect(self, iterations: int) -> None:
        """Note the count that a load has left, so that `follow` does not take it for another."""
        self._expected_count = iterations

    def follow(self, iterations: int) -> None:
        """Take a count that no step has left for a load, of which Keras tells nobody."""
        if iterations != self._expected_count:
            self.resume(self.stores, None if iterations else [0] * len(self.stores))
            self._expected_count = iterations

    def claim(self, stores: Sequence[Store]) -> None:
        """Get ready to update some of its tables, or raise if its state in one is lost."""
        self._trainer.claim(stores)

    def count_step(self) -> None:
        self._expected_count += 1


Owners = weakref.WeakKeyDictionary[object, StateOwner]
_owners = Owners()


def shared_owner(optimizer: object, owners: Owners = _owners) -> StateOwner:
    """Give every wrapper around an optimizer the same."""
    if optimizer not in owners:
        owners[optimizer] = StateOwner()
    return owners[optimizer]
