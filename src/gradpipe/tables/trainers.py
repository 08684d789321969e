"""An optimizer, as the tables that it trains know it."""

from __future__ import annotations

from collections.abc import Sequence

from gradpipe.engine.owners.state_keeper import StateKeeper
from gradpipe.tables.stores.protocol import Store


class Trainer:
    """Keeps an optimizer's state in its tables its own: see `StateKeeper`.

    It has no say over a server's table, whose state all workers share.
    """

    def __init__(self) -> None:
        self._keeper = StateKeeper()
        self._claimed: set[Store] = set()
        self._claims_lost = 0  # The keeper's count, when `_claimed` was last right.

    def resume(self, stores: Sequence[Store], steps: Sequence[int | None] | None = None) -> None:
        """Note that the optimizer's saved state was loaded, before or after these tables were.

        ``steps`` has each table's step count when that state was saved, or None where it is not
        known. With 0, the optimizer had not trained the table, and so starts afresh on it.
        """
        for store, count in zip(stores, steps or [None] * len(stores), strict=True):
            if store.local is not None:
                store.local.resume_with(self._keeper, count)

    def steps_on(self, store: Store) -> int:
        """Give the step count to save with the optimizer, which `resume` takes back."""
        return 0 if store.local is None else store.local.steps_of(self._keeper)

    def claim(self, stores: Sequence[Store]) -> bool:
        """Get ready to update these tables, or raise if the optimizer's state for one is lost.

        Returns whether any has been loaded, or updated by another, since its last claim.
        """
        if self._claims_lost != self._keeper.claims_lost:
            self._claims_lost = self._keeper.claims_lost
            self._claimed.clear()
        if self._claimed.issuperset(stores):
            return False
        any_was_unclaimed = False
        for store in stores:
            store.freezing.note_update()
            if store.local is None:
                continue
            if not store.local.is_claimed_by(self._keeper):
                store.local.claim_for(self._keeper)
                any_was_unclaimed = True
            self._claimed.add(store)
        return any_was_unclaimed
