"""A store that is split by id over workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays
from gradpipe.common.signals import held
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.records import Found
from gradpipe.engine.shards import Shard, owners_of
from gradpipe.engine.table import LocalTable
from gradpipe.ids.keys import NO_IDS
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import Floats

from .local import LocalStore
from .peers import Peers, everyones
from .protocol import Placement


def places_by_owner(keys: ndarray, ranks: int) -> list[ndarray]:
    """Return for each rank where the keys that it owns are among these."""
    owners = owners_of(keys, ranks)
    return [np.flatnonzero(owners == rank) for rank in range(ranks)]


def joined_keys(parts: Sequence[ndarray]) -> ndarray:
    """Concatenate keys. An empty part has no kind, and must not decide the type of the whole."""
    return np.concatenate([part for part in parts if len(part)] or [NO_IDS])


def _as_bytes(arrays: Sequence[ndarray]) -> ndarray:
    return np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])


class _Inbox:
    """A message from each worker, which is read from the front."""

    def __init__(self, messages: list[ndarray]) -> None:
        self._messages = messages

    def take_keys(self, store: ShardedStore) -> list[ndarray]:
        """Take one table's keys off each message."""
        by_sender = []
        for sender, message in enumerate(self._messages):
            words = message[: len(message) // 8 * 8].view(np.int64)
            keys, rest = store.space.unpack(words)
            self._messages[sender] = message[8 * (len(words) - len(rest)) :]
            by_sender.append(keys)
        return by_sender

    def take_rows(self, counts: Sequence[int], row_bytes: int) -> ndarray:
        """Take so many rows off each message, and join them in a matrix of bytes."""
        parts = []
        for sender, count in enumerate(counts):
            message = self._messages[sender]
            parts.append(message[: count * row_bytes])
            self._messages[sender] = message[count * row_bytes :]
        return np.concatenate(parts).reshape(sum(counts), row_bytes)


class _Routed:
    """Making one sends several tables' keys to their owners, with any rows, in one exchange.

    Attributes:
        sent: For each table and worker, the places of the keys that went there.
        keys: For each table, those that arrived here, in the order of their senders.
        counts: For each table and worker, how many came from there.
        inbox: The rows that arrived, table after table.
    """

    def __init__(
        self, stores: Sequence[ShardedStore], keys: Sequence[ndarray], rows: Sequence[ndarray] = ()
    ) -> None:
        peers = stores[0].peers
        self.sent = [places_by_owner(table_keys, peers.size) for table_keys in keys]
        messages = []
        for rank in range(peers.size):
            parts = []
            for table, store in enumerate(stores):
                parts.append(store.space.pack(keys[table][self.sent[table][rank]]))
            for table, matrix in enumerate(rows):
                parts.append(matrix[self.sent[table][rank]])
            messages.append(_as_bytes(parts))
        self.inbox = _Inbox(peers.exchange(messages))
        self.keys = []
        self.counts = []
        for store in stores:
            by_sender = self.inbox.take_keys(store)
            self.keys.append(joined_keys(by_sender))
            self.counts.append([len(part) for part in by_sender])


class ShardedStore(LocalStore):
    """Reading sends each id to its owner, and brings its row back. All workers read together.

    All else concerns this worker's shard alone. ``options`` are those of the whole table.

    Attributes:
        gathers: Whether a framework's state should hold all shards.
        chosen: Whether the user named the peers.
    """

    placement = Placement.SHARDED
    peers: Peers

    def __init__(
        self, options: Options, seed: int | None, peers: Peers, draw: Callable[[], int]
    ) -> None:
        self.options = options
        self.peers = peers
        self.gathers = True
        self.chosen = False
        shard_options = self._options_among(peers)
        first_seed = everyones(peers, draw() if seed is None else checked_seed(seed))[0]
        self._use(LocalTable(shard_options, first_seed, Shard(peers.rank, peers.size)))
        self._first_revision = self.local.revision

    def _options_among(self, peers: Peers) -> Options:
        """Return the options of this worker's shard, which has its share of ``max_rows``."""
        max_rows = self.options.max_rows
        if max_rows is None:
            return self.options
        checks.integer("max_rows, which the ranks divide,", max_rows, peers.size)
        share, remainder = divmod(max_rows, peers.size)
        return dataclasses.replace(self.options, max_rows=share + (peers.rank < remainder))

    @property
    def is_used(self) -> bool:
        """Whether it has been trained, edited or loaded, which all peers agree on."""
        return self.local.revision != self._first_revision

    def regroup(self, peers: Peers, parts: Sequence[Arrays]) -> None:
        """Be split over other peers. ``parts`` are all shards' snapshots, if any has changed."""
        with held:
            shard = Shard(peers.rank, peers.size)
            self.local.become_shard(shard, self._options_among(peers), parts)
            self.peers = peers
            self.chosen = True

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        return self.read_together([self], [keys], training, threads)[0]

    @classmethod
    def read_together(
        cls, stores: Sequence[Self], keys: Sequence[ndarray], training: bool, threads: Threads
    ) -> list[Found]:
        peers = stores[0].peers
        routed = _Routed(stores, keys)
        replies: list[list[ndarray]] = [[] for _ in range(peers.size)]
        for store, asked, counts in zip(stores, routed.keys, routed.counts, strict=True):
            found = store.local.read(asked, training, threads)
            start = 0
            for reply, count in zip(replies, counts, strict=True):
                reply += [found.rows[start : start + count], found.present[start : start + count]]
                start += count

        sent_counts = [[len(places) for places in sent] for sent in routed.sent]
        reply_sizes = np.array([4 * store.dim + 1 for store in stores]) @ sent_counts
        messages = [_as_bytes(reply) for reply in replies]
        inbox = _Inbox(peers.exchange(messages, reply_sizes.tolist()))
        results = []
        for store, sent, counts in zip(stores, routed.sent, sent_counts, strict=True):
            order = np.concatenate(sent)
            found = Found(np.empty((len(order), store.dim), np.float32), np.empty(len(order), bool))
            found.rows[order] = inbox.take_rows(counts, 4 * store.dim).view(np.float32)
            found.present[order] = inbox.take_rows(counts, 1)[:, 0]
            results.append(found)
        return results

    @classmethod
    def to_owners(
        cls, stores: Sequence[Self], handles: Sequence[ndarray], rows: Sequence[ndarray]
    ) -> list[tuple[ndarray, ndarray]]:
        """Send gradients, as matrices of bytes, to the rows' owners. Returns those that arrive."""
        keys = [store.space.keys(ids) for store, ids in zip(stores, handles, strict=True)]
        routed = _Routed(stores, keys, rows)
        results = []
        for table, store in enumerate(stores):
            arrived = routed.inbox.take_rows(routed.counts[table], rows[table].shape[1])
            results.append((store.remember(routed.keys[table]), arrived))
        return results

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        if owned:
            return super().weights(handles, threads)
        return self.read(self.space.keys(handles), True, threads).rows

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A ShardedTable cannot be pickled. Use its save(), or a state_dict().")
