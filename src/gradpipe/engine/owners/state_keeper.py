"""Whose optimizer state a table holds.

A stock weight's state is in its optimizer, so a new optimizer starts afresh, and loading weights
leaves the moments alone. A table keeps its state beside its rows, and gets the same behaviour from
a note of the state's owner: see `Contents.owner`.
"""

from __future__ import annotations

import weakref

from gradpipe.engine.contents import Contents

from .inheritance import carry_state
from .ownership import unknown_optimizer

_LOST = -1  # In place of a step count: another optimizer has replaced the state.


class StateKeeper:
    """Stands for one optimizer towards the tables that it trains.

    It has no say over a table with a rule of its own.

    Attributes:
        claims_lost: How often a table that it had claimed was loaded, or claimed by another.
    """

    def __init__(self) -> None:
        self.claims_lost = 0
        self._reference = weakref.ref(self)
        # The tables in which it had state when another optimizer came.
        self._contested: weakref.WeakSet[Contents] = weakref.WeakSet()
        # Since the optimizer was loaded, and until it updates them: the step counts it expects.
        self._expected_steps: weakref.WeakKeyDictionary[Contents, int | None]
        self._expected_steps = weakref.WeakKeyDictionary()
        self._resumed: weakref.WeakSet[Contents] = weakref.WeakSet()
        # Since weights alone were loaded into them: the earlier contents, which have its state.
        self._displaced: weakref.WeakKeyDictionary[Contents, Contents]
        self._displaced = weakref.WeakKeyDictionary()

    def resume(self, table: Contents, steps: int | None) -> None:
        """Note that the optimizer's saved state was loaded, before or after the table was.

        ``steps`` is the table's step count when that state was saved, or None if it is not known.
        With 0, the optimizer had not trained the table, and so starts afresh on it.
        """
        self._resumed.add(table)
        if table.options.rule is not None:
            return
        self._displaced.pop(table, None)
        self._contested.discard(table)
        self._expected_steps.pop(table, None)
        table.set_claimant(None)
        if steps != 0:
            owner = table.living_owner()
            if owner and owner is not self:
                owner.note_rival(table)
            table.owner = self._reference
            self._expected_steps[table] = steps
        elif table.owner is self._reference:
            table.owner = unknown_optimizer

    def steps_on(self, table: Contents) -> int:
        """Give the step count to save with the optimizer, which `resume` takes back."""
        if table.options.rule is not None:
            return 0
        if self._has_lost(table):
            return _LOST
        if table in self._expected_steps:
            return self._expected_steps[table] or table.head.steps
        source = self._displaced.get(table, table)
        return source.head.steps if table.owner is self._reference and source.has_state else 0

    def has_claimed(self, table: Contents) -> bool:
        return table.claimant is self._reference

    def claim(self, table: Contents) -> None:
        """Get ready to update the table, or raise if the optimizer's state in it is lost."""
        if table.has_other_catch_up and table in self._resumed:
            raise RuntimeError(
                f"A table has catch_up={table.options.catch_up}, but the run that this optimizer "
                "resumes had not, so training would go on by another rule. Build the table as it "
                "was, or load only the model and go on with a new optimizer."
            )
        if table.options.rule is None:
            self._check_state(table)
        table.has_other_catch_up = False
        self._resumed.discard(table)
        self.put_state_back(table)
        self._expected_steps.pop(table, None)
        owner = table.living_owner()
        if owner:
            owner.note_rival(table)
        has_state = table.has_state or (owner and owner.displaced(table))
        if table.owner is None or table.options.rule is not None or not has_state:
            table.owner = self._reference
        table.set_claimant(self._reference)
        table.recheck_state()

    def _has_lost(self, table: Contents) -> bool:
        """Say whether another optimizer has replaced this one's state in the table."""
        if self._expected_steps.get(table) == _LOST:
            return True
        return table in self._contested and table.owner not in (self._reference, None)

    def _check_state(self, table: Contents) -> None:
        if self._has_lost(table):
            raise RuntimeError(
                "Two optimizers take turns on one table, and the other has replaced this one's "
                "state: a table keeps one set of moments. Leave the table to one of them, or give "
                "it its own rule, such as rule=gp.rules.Adam(1e-3)."
            )
        expected = self._expected_steps.get(table)
        if expected not in (None, table.head.steps):
            raise RuntimeError(
                f"The optimizer's state was saved after {expected:,} steps on a table, but the "
                f"table's moments, which are saved with the model, are those of step "
                f"{table.head.steps:,}. Load the model and the optimizer from one checkpoint, or "
                "go on with a new optimizer."
            )

    # What a table tells or asks of the owner of its state

    def note_rival(self, table: Contents) -> None:
        """Note that an optimizer is about to update the table, and may replace this one's state."""
        if self._displaced.get(table, table).has_state:
            self._contested.add(table)

    def note_claim_lost(self) -> None:
        self.claims_lost += 1

    def note_load(self, table: Contents, before: Contents) -> None:
        """Keep this optimizer's state if the table, which was as ``before``, took only weights."""
        if table in self._expected_steps:
            table.owner = self._reference
        elif table.owner is unknown_optimizer and table.options.rule is None:
            table.owner = self._reference
            if before.has_state or table.has_state:
                self._displaced.setdefault(table, before)
        else:
            self._displaced.pop(table, None)

    def put_state_back(self, table: Contents) -> None:
        """Give a table that has taken only weights this optimizer's state again, for good."""
        if table.owner is self._reference and table in self._displaced:
            carry_state(table, self._displaced[table])
        self._displaced.pop(table, None)

    def displaced(self, table: Contents) -> Contents | None:
        """Return the earlier contents that have this optimizer's state, if a load replaced them."""
        return self._displaced.get(table)
