"""A store that is split by id over workers. It wraps the store that holds this worker's part."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, Json
from gradpipe.common.signals import held
from gradpipe.engine.contents import Contents
from gradpipe.engine.index import owners
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.snapshots import snapshot
from gradpipe.ids.keys import NO_IDS, hashes
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import Floats
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots

from .local import LocalStore
from .peers import Peers, everyones
from .protocol import Fetched, Found, Placement, Store


def share_of(rows: int, rank: int, size: int) -> int:
    return rows // size + (rank < rows % size)


def _as_bytes(arrays: Sequence[ndarray]) -> ndarray:
    return np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])


class _Routed:
    """Several tables' keys, each sent to its owner, in one exchange.

    Attributes:
        sent: For each table and worker, the places of the keys that went there.
        keys: For each table, those that arrived here, in the order of their senders.
        counts: For each table and worker, how many came from there.
        rest: For each worker, the bytes that followed its keys.
    """

    def __init__(
        self, stores: Sequence[ShardedStore], keys: Sequence[ndarray], rows: Sequence[ndarray] = ()
    ) -> None:
        peers = stores[0].peers
        ranks = range(peers.size)
        owned = (owners(hashes(own), peers.size) for own in keys)
        self.sent = [[np.flatnonzero(owner == rank) for rank in ranks] for owner in owned]
        messages = []
        for rank in ranks:
            places = [sent[rank] for sent in self.sent]
            parts = [s.space.pack(k[p]) for s, k, p in zip(stores, keys, places, strict=True)]
            messages.append(_as_bytes(parts + [r[p] for r, p in zip(rows, places, strict=False)]))
        arrived: list[list[ndarray]] = [[] for _ in stores]
        self.rest = []
        for message in peers.exchange(messages):
            total = len(message) // 8
            words = message[: 8 * total].view(np.int64)
            for store, found in zip(stores, arrived, strict=True):
                own, words = store.space.unpack(words)
                found.append(own)
            self.rest.append(message[8 * (total - len(words)) :])
        self.counts = [[len(part) for part in found] for found in arrived]
        self.keys = [np.concatenate([p for p in found if len(p)] or [NO_IDS]) for found in arrived]


def _take(messages: list[ndarray], counts: Sequence[int], width: int) -> ndarray:
    """Take ``counts[r]`` rows of ``width`` bytes off each worker's message, and join them."""
    parts = [message[: count * width] for message, count in zip(messages, counts, strict=True)]
    messages[:] = [message[len(part) :] for message, part in zip(messages, parts, strict=True)]
    return np.concatenate(parts).reshape(sum(counts), width)


class ShardedStore(Store):
    """Reading sends each id to its owner, and brings its row back. All workers read together."""

    placement = Placement.SHARDED
    contents: Contents
    peers: Peers

    def __init__(
        self, options: Options, seed: int | None, peers: Peers, draw: Callable[[], int]
    ) -> None:
        self.options, self.peers = options, peers
        self.gathers = True  # Whether a framework's state should hold all shards.
        self.chosen = False  # Whether the user named the peers.
        own = self._share(peers)
        seed = everyones(peers, draw() if seed is None else checked_seed(seed))[0]
        self._wrap(LocalStore(own, seed, (peers.rank, peers.size)))
        self._first_head = self.contents.head

    def _share(self, peers: Peers) -> Options:
        if (rows := self.options.max_rows) is None:
            return self.options
        checks.integer("max_rows, which the ranks divide,", rows, peers.size)
        return dataclasses.replace(self.options, max_rows=share_of(rows, peers.rank, peers.size))

    @property
    def is_used(self) -> bool:
        """Whether it has been trained, edited or loaded, which all peers agree on."""
        return bool(self.contents.head.revision) or self.contents.head is not self._first_head

    def regroup(self, peers: Peers, parts: Sequence[Arrays]) -> None:
        """Be split over other peers. ``parts`` are all shards' snapshots, if any has changed."""
        shard = peers.rank, peers.size
        contents = Contents(self._share(peers), self.seed, shard, self.contents.place)
        if parts:
            snapshot.fill(contents, parts)
        with held, self.lock:
            self.contents.adopt(contents)
            self.peers, self.part.options, self.chosen = peers, contents.options, True

    def _wrap(self, part: LocalStore) -> None:
        self.part, self.contents, self.space, self.lock = part, part.contents, part.space, part.lock

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        return self.read_together([self], [keys], training, threads)[0]

    @classmethod
    def read_together(
        cls, stores: Sequence[Self], keys: Sequence[ndarray], training: bool, threads: Threads
    ) -> list[Found]:
        peers, routed = stores[0].peers, _Routed(stores, keys)
        replies: list[list[ndarray]] = [[] for _ in range(peers.size)]
        for store, asked, counts in zip(stores, routed.keys, routed.counts, strict=True):
            for array in store.part.read(asked, training, threads):
                for reply, part in zip(
                    replies, np.split(array, np.cumsum(counts)[:-1]), strict=True
                ):
                    reply.append(part)
        asked_of = [[len(places) for places in sent] for sent in routed.sent]
        sizes = np.array([4 * store.dim + 1 for store in stores]) @ asked_of
        messages = peers.exchange(list(map(_as_bytes, replies)), sizes.tolist())
        result = []
        for store, sent, own in zip(stores, routed.sent, asked_of, strict=True):
            order = np.concatenate(sent)
            found = Found(np.empty((len(order), store.dim), np.float32), np.empty(len(order), bool))
            found.rows[order] = _take(messages, own, 4 * store.dim).view(np.float32)
            found.present[order] = _take(messages, own, 1)[:, 0]
            result.append(found)
        return result

    @classmethod
    def to_owners(
        cls, stores: Sequence[Self], handles: Sequence[ndarray], rows: Sequence[ndarray]
    ) -> list[tuple[ndarray, ndarray]]:
        """Send gradients, as matrices of bytes, to the rows' owners. Returns those that arrive."""
        keys = [store.space.keys(own) for store, own in zip(stores, handles, strict=True)]
        routed = _Routed(stores, keys, rows)
        return [
            (store.remember(arrived), _take(routed.rest, counts, sent.shape[1]))
            for store, arrived, counts, sent in zip(
                stores, routed.keys, routed.counts, rows, strict=True
            )
        ]

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        return self.part.weights(handles, threads) if owned else super().weights(handles, threads)

    # The rest concerns this worker's part alone.

    @property
    def seed(self) -> int | None:
        return self.part.seed

    def count(self) -> int:
        return self.part.count()

    def keys(self) -> ndarray:
        return self.part.keys()

    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        return self.part.get(keys)

    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        self.part.put(keys, kind, rows)

    def remove(self, keys: ndarray) -> int:
        return self.part.remove(keys)

    def steps_for(self, slots: Slots) -> int:
        return self.part.steps_for(slots)

    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        return self.part.fetch(handles, slots)

    def prepare_write(
        self, fetched: Fetched, records: Floats, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        return self.part.prepare_write(fetched, records, scalars)

    def snapshot(self) -> Arrays:
        return self.part.snapshot()

    def restore(self, *parts: Arrays) -> None:
        self.part.restore(*parts)

    def fingerprint(self) -> int:
        return self.contents.head.clock

    def __deepcopy__(self, memo: dict[int, object]) -> ShardedStore:
        twin = object.__new__(ShardedStore)
        vars(twin).update(vars(self))
        twin._wrap(copy.deepcopy(self.part, memo))
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A ShardedTable cannot be pickled. Use its save(), or a state_dict().")
