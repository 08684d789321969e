"""The messages of a question or an edit that all ranks put to a sharded table together."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.ids.keys import NO_IDS, check_kind, hashes
from gradpipe.saving.format.packing import pack, unpack
from gradpipe.tables.stores.peers import everyones
from gradpipe.tables.stores.sharded import ShardedStore, joined_keys, places_by_owner

T = TypeVar("T")

_PATIENCE = 300  # Seconds. A rank may still be reading the rows for an edit.


class ShardCall:
    """Making one checks that all ranks are in the same call, with ids of the table's kind.

    Attributes:
        kind: The table's kind of id, or that of the ids given if it has none yet.
    """

    def __init__(
        self, store: ShardedStore, name: str, keys: ndarray = NO_IDS, kind: str | None = None
    ) -> None:
        self._store = store
        self._keys = keys
        told = self.everyones((name, store.space.kind, kind))
        names, table_kinds, given_kinds = zip(*told, strict=True)
        if len(set(names)) > 1:
            raise RuntimeError(
                f"The ranks made different calls on a ShardedTable: {', '.join(names)}. Make the "
                "same calls on every rank, in the same order."
            )
        # A rank that no id has reached yet does not know the kind.
        store.space.kind = store.space.kind or next(filter(None, table_kinds), None)
        self.kind: str | None = store.space.kind or next(filter(None, given_kinds), None)
        check_kind(keys, kind, self.kind)

    @classmethod
    def of_edit(
        cls, store: ShardedStore, name: str, keys: ndarray = NO_IDS, kind: str | None = None
    ) -> Self:
        """Wait for the other ranks first, so that an edit on only some raises and sends nothing."""
        if not store.peers.meet(_PATIENCE):
            raise RuntimeError(
                f"Only some ranks called {name} on a ShardedTable, whose rows are on all. Nothing "
                "was changed. Call it on every rank, with no ids if need be."
            )
        return cls(store, name, keys, kind)

    def everyones(self, value: T) -> list[T]:
        """Return each rank's value, which is JSON data."""
        return everyones(self._store.peers, value)

    def exchange(self, messages: Sequence[Arrays]) -> list[Arrays]:
        """Send each rank its message, and return what each sent to this one."""
        packed = [pack(dict(message)) for message in messages]
        return [unpack(message) for message in self._store.peers.exchange(packed)]

    def _exchange_keys(self, keys: Sequence[ndarray]) -> list[ndarray]:
        space = self._store.space
        arrived = self.exchange([{"keys": space.pack(part)} for part in keys])
        return [space.unpack(message["keys"])[0] for message in arrived]

    def joined_keys(self, keys: Sequence[ndarray]) -> ndarray:
        """Send each rank some keys, and return all that arrive, in the order of their senders."""
        return joined_keys(self._exchange_keys(keys))

    def _places_by_owner(self) -> list[ndarray]:
        return places_by_owner(self._keys, self._store.peers.size)

    def keys_for_this_shard(self) -> ndarray:
        """Return the keys that any rank gave and this one owns. A table with no kind has none."""
        if self._store.space.kind is None:
            return NO_IDS
        return self.joined_keys([self._keys[places] for places in self._places_by_owner()])

    def ask_owners(self, answer: Callable[[ndarray], Arrays]) -> Arrays:
        """Have each key's owner answer for it. Every array has one entry for each key."""
        places = self._places_by_owner()
        asked = self._exchange_keys([self._keys[part] for part in places])
        replies = self.exchange([answer(keys) for keys in asked])
        order = np.argsort(np.concatenate(places))
        return {
            name: np.concatenate([reply[name] for reply in replies])[order] for name in replies[0]
        }

    def send_to_owners(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        """Return distinct keys and their rows, among which are all that were given for this shard.

        Where several ranks give a row for one key, that of the lowest rank counts.
        """
        checksum = zlib.crc32(rows.reshape(-1).data, zlib.crc32(hashes(self._keys).tobytes()))
        if len(set(self.everyones(checksum))) == 1:  # Each rank has its rows already.
            return self._keys, rows
        self._store.space.kind = self.kind
        keys = self.keys_for_this_shard()
        arrived = self.exchange([{"rows": rows[places]} for places in self._places_by_owner()])
        keys, first = np.unique(keys, return_index=True)
        return keys, np.concatenate([message["rows"] for message in arrived])[first]


def quotas(shards: Sequence[Arrays], limit: int) -> list[int]:
    """Say how many rows each shard keeps, if only the ``limit`` of highest priority may stay.

    Each shard has its rows' distinct ``priorities``, and their ``counts``. Where the limit falls
    among rows of one priority, the shards keep those in proportion.
    """
    priorities = np.unique(np.concatenate([shard["priorities"] for shard in shards]))
    totals = np.zeros(len(priorities), np.int64)
    for shard in shards:
        totals[np.searchsorted(priorities, shard["priorities"])] += shard["counts"]
    if totals.sum() <= limit:
        return [int(shard["counts"].sum()) for shard in shards]
    border = priorities[np.searchsorted(np.cumsum(totals), totals.sum() - limit)]
    above = [int(shard["counts"][shard["priorities"] > border].sum()) for shard in shards]
    tied = [int(shard["counts"][shard["priorities"] == border].sum()) for shard in shards]
    room = limit - sum(above)
    result = []
    for rank in range(len(shards)):
        share = room * tied[rank] // max(sum(tied[rank:]), 1)
        result.append(above[rank] + share)
        room -= share
    return result
