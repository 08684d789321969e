"""Which tables a processor such as `Freeze` keeps from learning.

Their ids without a row will never get one, so lookups read those as zeros, as evaluation does.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Protocol

from .protocol import Store


class Processors(Protocol):
    def freezes(self, name: str) -> bool: ...


# For each table, the processors that were bound to it since its last update, and its name there.
_holders: weakref.WeakKeyDictionary[Store, weakref.WeakKeyDictionary[Processors, str]]
_holders = weakref.WeakKeyDictionary()
_candidates: weakref.WeakSet[Store] = weakref.WeakSet()  # Those that any of them has frozen.


def note_processors(store: Store, processors: Processors, name: str) -> None:
    """Note that an optimizer with these processors has the table as a parameter of this name."""
    _holders.setdefault(store, weakref.WeakKeyDictionary())[processors] = name
    if processors.freezes(name):
        _candidates.add(store)
    if store.contents is not None:
        store.contents.claimant = None  # So that the next update calls `note_update`.


def note_update(store: Store) -> None:
    """Note that the table is learning, whatever an earlier optimizer's processors said."""
    _holders.pop(store, None)
    _candidates.discard(store)


def is_frozen(store: Store) -> bool:
    """Say whether every optimizer that is about to step on the table drops its gradient."""
    holders = _holders.get(store) if store in _candidates else None
    return bool(holders and all(processors.freezes(name) for processors, name in holders.items()))


def frozen_fields(stores: Sequence[Store]) -> list[int]:
    if not _candidates:
        return []
    return [number for number, store in enumerate(stores) if is_frozen(store)]
