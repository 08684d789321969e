"""A table split by id over ``torch.distributed`` ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from gradpipe.engine.options import (
    DEFAULT_INITIALIZER,
    DEFAULT_SKETCH_SIZE,
    Initializer,
    Options,
    Storage,
)
from gradpipe.pipeline.backend import Parameter
from gradpipe.rules import Rule
from gradpipe.saving.format.packing import pack
from gradpipe.tables.sharded_table import BaseShardedTable
from gradpipe.tables.stores.local import LocalStore
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.torch.embeddings.table_layer import draw_seed
from gradpipe.torch.saving.entries import parts_in
from gradpipe.torch.saving.table_state import gathered
from gradpipe.torch.training.backend import several_ranks

from .workers import TorchWorkers, ranks_of


class ShardedTable(BaseShardedTable):
    """A `Table` whose rows are split by id over the ranks of ``torch.distributed``.

    It takes `Table`'s arguments, and divides ``max_rows`` among the shards. Every rank creates it,
    and makes each lookup, `upsert`, `remove`, `restrict`, `save`, `restore` and ``state_dict``, in
    the same order, with no ids if need be. For ``len``, ``in`` and other questions, ask
    `all_shards` or `local_shard`. Each rank saves its part to a folder that all share, and any
    number of ranks loads it. On one process it is a plain `Table`.

    Args:
        process_group: The ranks that share it. By default all, until an `Optimizer` names a group.
        gather: Whether ``state_dict()`` holds the whole table on every rank, as tools that save
            from one rank need. Otherwise it holds this rank's part, which is enough for
            ``torch.distributed.checkpoint``, and for tables larger than one machine's memory.

    Example:
        The same lines run alone and on each rank:

        >>> layer = gt.DynamicEmbedding(8, table=gt.ShardedTable(8, max_rows=10**9))
        >>> adam = torch.optim.Adam(layer.parameters())
        >>> optimizer = gt.Optimizer(adam, [gp.AllReduce()], model=layer)
        >>> layer([7, 8]).sum().backward()
        >>> optimizer.step()
        >>> layer.table.save("users")
        >>> gp.Table.load("users")
        Table(dim=8, rows=2)
    """

    def __init__(
        self,
        dim: int,
        *,
        initializer: Initializer = DEFAULT_INITIALIZER,
        seed: int | None = None,
        rule: Rule | None = None,
        min_count: int = 1,
        max_rows: int | None = None,
        eviction: str = "lru",
        ttl: int | None = None,
        sketch_size: int = DEFAULT_SKETCH_SIZE,
        catch_up: bool = False,
        row_dtype: str = "float32",
        storage: Storage = "host",
        kind: str | None = None,
        process_group: dist.ProcessGroup | None = None,
        gather: bool = True,
    ) -> None:
        limits = min_count, max_rows, eviction, ttl, sketch_size
        options = Options(dim, initializer, rule, *limits, catch_up, row_dtype, storage, kind)
        if several_ranks():
            store = ShardedStore(options, seed, ranks_of(process_group), draw_seed)
            store.gathers = gather
            store.chosen = process_group is not None
            self._store = store
            return
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            raise RuntimeError(
                "ShardedTable was created before torch.distributed was started, so it would not be "
                "sharded. Call torch.distributed.init_process_group() first."
            )
        self._store = LocalStore(options, seed)


def follow_group(parameter: Parameter, group: dist.ProcessGroup | None) -> None:
    """Shard a table over an optimizer's ranks, to which its gradients go, or raise."""
    store = parameter.store
    if not isinstance(store, ShardedStore):
        return
    ranks = ranks_of(group)
    assert isinstance(store.peers, TorchWorkers)
    if store.peers.members == ranks.members:
        return
    whole = None
    if not store.chosen and store.is_used:
        whole = gathered(store.peers, torch.from_numpy(pack(store.snapshot()))[None])
    if store.chosen or isinstance(whole, str):
        raise ValueError(
            f"The table {parameter.name} is sharded over the ranks {store.peers.members}, but the "
            f"optimizer combines those of {ranks.members}. Give both the same process_group."
        )
    store.regroup(ranks, [] if whole is None else parts_in(whole, "a table"))
