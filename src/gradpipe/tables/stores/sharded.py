"""A store that is split by id over workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays
from gradpipe.common.signals import held
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.records import Found
from gradpipe.engine.shards import Shard, owners_of
from gradpipe.engine.table import LocalTable
from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.strings import FieldStrings, Strings
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim.gradients import Floats

from .group import StoreGroup
from .local import LocalStore
from .messages import OutgoingIds, unpack
from .peers import Peers, everyones
from .protocol import Placement, Store
from .routing import Route


def places_by_owner(keys: ndarray, ranks: int) -> list[ndarray]:
    """Return for each rank where the keys that it owns are among these."""
    owners = owners_of(keys, ranks)
    return [np.flatnonzero(owners == rank) for rank in range(ranks)]


def joined_keys(parts: Sequence[ndarray]) -> ndarray:
    """Concatenate keys. An empty part has no kind, and must not decide the type of the whole."""
    return np.concatenate([part for part in parts if len(part)] or [NO_IDS])


class Arrived(NamedTuple):
    """One worker's gradients: each table's count of ids, their handles, and their rows' bytes."""

    counts: ndarray
    handles: ndarray
    rows: ndarray


def send_to_owners(
    group: StoreGroup, sent: Arrived, float_bytes: int, threads: Threads
) -> list[Arrived]:
    """Send sharded tables' gradients to the rows' owners. Returns what each has sent here."""
    peers = group.stores[0].peers
    assert peers is not None
    batch = group.with_keys(sent.counts, sent.handles)
    route = Route(peers, group.spaces, batch, float_bytes * group.widths.dim_array)
    return [
        Arrived(np.diff(ids.offsets), group.remember(ids, threads), rows)
        for ids, rows in route.send(sent.rows)
    ]


def send_to_all(peers: Peers, group: StoreGroup, sent: Arrived, threads: Threads) -> list[Arrived]:
    """Send copied tables' gradients to every worker. Returns each one's, this one's too."""
    ids = OutgoingIds(group.spaces, group.with_keys(sent.counts, sent.handles))
    messages = [np.concatenate([ids.message().view(np.uint8), sent.rows])] * peers.size
    messages[peers.rank] = messages[0][:0]
    results = []
    for rank, message in enumerate(peers.exchange(messages)):
        if rank == peers.rank:
            results.append(sent)
        else:
            batch, rows = unpack(group.spaces, message, True)
            results.append(Arrived(np.diff(batch.offsets), group.remember(batch, threads), rows))
    return results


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
        are_strings = keys.dtype == object
        ids = np.arange(len(keys)) if are_strings else keys
        batch = Batch.of_counts(np.array([len(keys)]), ids, training)
        if are_strings:
            batch.strings = FieldStrings.of({0: Strings.from_bytes(keys)}, 1)
        rows, present = StoreGroup([self]).read_rows(batch, threads)
        return Found(rows.reshape(len(keys), self.dim), present)

    @staticmethod
    def to_owners(
        stores: Sequence[Store], handles: Sequence[ndarray], rows: Sequence[ndarray]
    ) -> list[tuple[ndarray, ndarray]]:
        """Do as `send_to_owners` does, with a matrix of bytes for each table."""
        group = StoreGroup(stores)
        float_bytes = rows[0].shape[1] // stores[0].dim
        counts = np.array([len(ids) for ids in handles])
        all_rows = np.concatenate([matrix.reshape(-1) for matrix in rows])
        sent = Arrived(counts, np.concatenate(handles), all_rows)
        ids_by_sender = []
        rows_by_sender = []
        for arrived in send_to_owners(group, sent, float_bytes, DEFAULT_THREADS):
            id_starts, float_starts = group.widths.starts(arrived.counts)[:, 1:-1]
            ids_by_sender.append(np.split(arrived.handles, id_starts))
            rows_by_sender.append(np.split(arrived.rows, float_bytes * float_starts))
        results = []
        for number, matrix in enumerate(rows):
            ids = np.concatenate([by_table[number] for by_table in ids_by_sender])
            data = np.concatenate([by_table[number] for by_table in rows_by_sender])
            results.append((ids, data.reshape(len(ids), matrix.shape[1])))
        return results

    def weights(self, handles: ndarray, threads: Threads, *, owned: bool = False) -> Floats:
        if owned:
            return super().weights(handles, threads)
        return self.read(self.space.keys(handles), True, threads).rows

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A ShardedTable cannot be pickled. Use its save(), or a state_dict().")
