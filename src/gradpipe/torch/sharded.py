"""A table split by id over ``torch.distributed`` ranks."""

from __future__ import annotations

import os

import torch.distributed as dist

from .. import _checks
from ..stores.local import LocalStore
from ..stores.options import Options
from ..stores.sharded import ShardedStore, share_of
from ..table import Table
from .anchor import several_ranks
from .layers import draw_seed
from .workers import all_ranks


class ShardedTable(Table):
    """A `Table` whose rows are split by id over the ranks of ``torch.distributed``.

    It takes `Table`'s arguments, and divides ``max_rows`` among the shards. Every rank creates it,
    and makes each lookup, `save` and `restore`, in the same order, with no ids if need be.
    `upsert`, `remove` and `restrict` take the same arguments on every rank. ``len``, ``in``,
    `keys`, `state` and `stats` describe this rank's shard. Each rank saves its part to a folder
    that all share, and any number of ranks loads it. On one process it is a plain `Table`.
    """

    def _make_store(self, options: Options, seed: int | None) -> LocalStore | ShardedStore:
        if several_ranks():
            return ShardedStore(options, seed, all_ranks(), draw_seed)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            raise RuntimeError(
                "ShardedTable was created before torch.distributed was started, so it would not be "
                "sharded. Call torch.distributed.init_process_group() first."
            )
        return LocalStore(options, seed)

    def restrict(self, n: int) -> int:
        _checks.integer("restrict's n", n, 0)
        return super().restrict(share_of(n, *self._store.contents.shard or (0, 1)))
