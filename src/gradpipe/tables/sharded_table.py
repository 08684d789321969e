"""What both front ends' ``ShardedTable`` answers: for one shard, for all, or not at all.

Ranks wait for each other only in an edit, which all of them must make, and in a question that the
program puts to `AllShards`. So printing and logging on one rank never hang.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays
from gradpipe.ids.keys import Id, Ids
from gradpipe.tables.stores.peers import together
from gradpipe.tables.stores.sharded import ShardedStore

from .base_table import check_one_id, check_sample, nothing_to_sample
from .shard_calls import ShardCall, quotas
from .table import Stats, Table


def _split_store(table: Table) -> ShardedStore | None:
    """Return the table's store if other ranks hold some of its rows."""
    store = table.store
    return store if isinstance(store, ShardedStore) and store.peers.size > 1 else None


class LocalShard:
    """`Table`'s questions about the rows that this rank holds. It never waits for another rank."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return Table.__len__(self._table)

    def __contains__(self, id: Id) -> bool:
        return Table.__contains__(self._table, id)

    def keys(self) -> ndarray:
        return Table.keys(self._table)

    def state(self, ids: Ids) -> dict[str, ndarray]:
        return Table.state(self._table, ids)

    def usage(self, ids: Ids) -> dict[str, ndarray]:
        return Table.usage(self._table, ids)

    def stats(self) -> Stats:
        return Table.stats(self._table)

    def sample(self, n: int, seed: int | None = None) -> ndarray:
        return Table.sample(self._table, n, seed)


class AllShards:
    """`Table`'s questions about the whole table. All ranks ask together, each about its own ids."""

    def __init__(self, store: ShardedStore, local: LocalShard) -> None:
        self._store = store
        self._local = local

    def __len__(self) -> int:
        return sum(ShardCall(self._store, "len").everyones(len(self._local)))

    def __contains__(self, id: Id) -> bool:
        check_one_id(self._store.space.parse(id).shape)
        return bool(self._ask_owners("in", id, self._local.usage)["last_update"] >= 0)

    def keys(self) -> ndarray:
        store = self._store
        keys = ShardCall(store, "keys").joined_keys([store.keys()] * store.peers.size)
        return store.space.sorted_ids(keys)

    def state(self, ids: Ids) -> dict[str, ndarray]:
        return self._ask_owners("state", ids, self._local.state)

    def usage(self, ids: Ids) -> dict[str, ndarray]:
        return self._ask_owners("usage", ids, self._local.usage)

    def stats(self) -> Stats:
        local = dataclasses.asdict(self._local.stats())
        shards = ShardCall(self._store, "stats").everyones(local)
        total = {name: sum(shard[name] for shard in shards) for name in local}
        total["updates"] = local["updates"]
        total["hit_rate"] = total["hits"] / max(total["hits"] + total["misses"], 1)
        return Stats(**total)

    def sample(self, n: int, seed: int | None = None) -> ndarray:
        check_sample(n, seed)
        store = self._store
        call = ShardCall(store, "sample")
        rng = np.random.default_rng(seed)
        sizes = np.array(call.everyones(len(self._local)))
        counts = rng.multinomial(n, sizes / sizes.sum()) if sizes.any() else sizes
        seeds = rng.integers(2**63, size=len(sizes))
        orders = call.exchange(
            [{"order": np.array(order)} for order in zip(counts, seeds, strict=True)]
        )
        drawn = call.joined_keys([store.sample(*order["order"].tolist()) for order in orders])
        if len(drawn) < n:
            raise nothing_to_sample()
        return store.space.public(rng.permutation(drawn))

    def _ask_owners(self, name: str, ids: Ids, question: Callable[[Ids], Arrays]) -> Arrays:
        keys, kind, shape = self._store.space.parse(ids)
        call = ShardCall(self._store, name, keys, kind)
        if self._store.space.kind is None:  # No shard has ever had a row.
            return question(ids)
        answers = call.ask_owners(lambda asked: question(self._store.space.public(asked)))
        return {key: array.reshape(shape + array.shape[1:]) for key, array in answers.items()}


class BaseShardedTable(Table):
    """A table whose store may be split over ranks. On one process it is a plain `Table`."""

    _given_once = "gather", "process_group"

    @property
    def local_shard(self) -> LocalShard:
        """This rank's rows, for ``len``, ``in``, `keys`, `state`, `usage`, `stats` and `sample`.

        It never waits for another rank, and an id that another holds counts as absent.
        """
        return LocalShard(self)

    @property
    def all_shards(self) -> AllShards | LocalShard:
        """All rows, for ``len``, ``in``, `keys`, `state`, `usage`, `stats` and `sample`.

        Every rank makes each of those calls, in the same order, with arguments of its own.
        """
        store = _split_store(self)
        return self.local_shard if store is None else AllShards(store, self.local_shard)

    def __repr__(self) -> str:
        if (store := _split_store(self)) is None:
            return super().__repr__()
        ranks = f"rank={store.peers.rank}, ranks={store.peers.size}"
        return f"{type(self).__name__}(dim={self.dim}, {ranks}, local_rows={store.count():,})"

    # Questions that one shard cannot answer

    def _only_shard(self, question: str) -> LocalShard:
        """Refuse the question unless this rank has all rows. ``{}`` in it stands for the table."""
        if (store := _split_store(self)) is not None:
            raise TypeError(
                f"{question.format('table')} needs all of a ShardedTable's rows, which are on "
                f"{store.peers.size} ranks. Use {question.format('table.all_shards')} on every "
                f"rank together, or {question.format('table.local_shard')} for this rank's rows."
            )
        return self.local_shard

    def __len__(self) -> int:
        return len(self._only_shard("len({})"))

    def __contains__(self, id: Id) -> bool:
        return id in self._only_shard("`id in {}`")

    def keys(self) -> ndarray:
        """As `Table.keys`. With several ranks, ask `all_shards` or `local_shard`."""
        return self._only_shard("{}.keys()").keys()

    def state(self, ids: Ids) -> dict[str, ndarray]:
        """As `Table.state`. With several ranks, ask `all_shards` or `local_shard`."""
        return self._only_shard("{}.state(ids)").state(ids)

    def usage(self, ids: Ids) -> dict[str, ndarray]:
        """As `Table.usage`. With several ranks, ask `all_shards` or `local_shard`."""
        return self._only_shard("{}.usage(ids)").usage(ids)

    def stats(self) -> Stats:
        """As `Table.stats`. With several ranks, ask `all_shards` or `local_shard`."""
        return self._only_shard("{}.stats()").stats()

    def sample(self, n: int, seed: int | None = None) -> ndarray:
        """As `Table.sample`. With several ranks, ask `all_shards` or `local_shard`."""
        return self._only_shard("{}.sample(n)").sample(n, seed)

    # Edits, which all ranks make together

    def _put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        if (store := _split_store(self)) is None:
            super()._put(keys, kind, rows)
            return
        call = ShardCall.of_edit(store, "upsert", keys, kind)
        owned_keys, owned_rows = call.send_to_owners(rows)
        together(store.peers, lambda: store.put(owned_keys, call.kind, owned_rows))

    def remove(self, ids: Ids) -> int:
        """Remove the rows that any rank names, and return how many there were in all shards."""
        if (store := _split_store(self)) is None:
            return super().remove(ids)
        keys, kind, _ = self._store.space.parse(ids)
        call = ShardCall.of_edit(store, "remove", keys, kind)
        owned_keys = call.keys_for_this_shard()
        return sum(together(store.peers, lambda: store.remove(owned_keys)))

    def restrict(self, n: int) -> int:
        """Evict now until at most ``n`` rows remain in all shards, and return how many left."""
        if (store := _split_store(self)) is None:
            return super().restrict(n)
        checks.integer("restrict's n", n, 0)
        call = ShardCall.of_edit(store, f"restrict({n})")
        usage = self.local_shard.usage(self.local_shard.keys())
        priorities, counts = np.unique(usage.get("score", usage["last_update"]), return_counts=True)
        shards = call.exchange([{"priorities": priorities, "counts": counts}] * store.peers.size)
        quota = quotas(shards, int(n))[store.peers.rank]
        return sum(together(store.peers, lambda: Table.restrict(self, quota)))
