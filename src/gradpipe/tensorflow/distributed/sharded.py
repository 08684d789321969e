"""A table split by id over the workers of a ``MultiWorkerMirroredStrategy``."""

from __future__ import annotations

import json
import os
import random
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from gradpipe.common.saved import VERSION, Arrays, encode_json
from gradpipe.engine.initializers import seed_of
from gradpipe.engine.options import Options
from gradpipe.saving.format.packing import pack
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.sharded_table import BaseShardedTable
from gradpipe.tables.stores.local import LocalStore
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.stores.sharded import ShardedStore

from .peers import peers_of

_PATIENCE = 300  # Seconds. A worker may still be writing other weights.


class ShardedTable(BaseShardedTable):
    """A `Table` whose rows are split by id over the workers of a strategy.

    It takes `Table`'s arguments, and divides ``max_rows`` among the shards. Every worker creates it
    under ``strategy.scope()``, and makes each lookup, `upsert`, `remove`, `restrict`, `save` and
    `restore` in the same order, with no ids if need be. For ``len``, ``in`` and other questions,
    ask `all_shards` or `local_shard`. Each saves its part to a folder that all share, and any
    number of workers loads it. On one it is a plain `Table`.

    Args:
        gather: Whether Keras's files and ``tf.train.Checkpoint`` hold the whole table on every
            worker, so that the chief's will do. Otherwise they hold this worker's part.

    Example:
        >>> strategy = tf.distribute.get_strategy()  # Or a MultiWorkerMirroredStrategy.
        >>> with strategy.scope():
        ...     layer = gk.DynamicEmbedding(8, table=gk.ShardedTable(8, max_rows=10**9))
        >>> layer([7, 8]).shape
        TensorShape([2, 8])
    """

    def __init__(self, dim: int, *, gather: bool = True, **options: Unpack[TableOptions]) -> None:
        given: dict[str, Any] = {**options}
        seed = given.pop("seed", seed_of(given.get("initializer")))
        settings = Options(dim, **given)
        if (peers := peers_of(tf.distribute.get_strategy())) is not None:
            self._store = ShardedStore(settings, seed, peers, lambda: random.getrandbits(62))
            self._store.gathers = gather
            return
        if not tf.distribute.has_strategy() and _configured_workers() > 1:
            raise RuntimeError(
                "ShardedTable was created outside the strategy of TF_CONFIG's workers, so it would "
                "not be sharded. Create it under strategy.scope()."
            )
        self._store = LocalStore(settings, seed)


def _configured_workers() -> int:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    trainers = "chief", "worker"
    if config.get("task", {}).get("type") not in trainers:
        return 1
    return sum(len(config.get("cluster", {}).get(job, ())) for job in trainers)


def whole_state(store: Store) -> Arrays:
    """Return what a framework's file holds of any table."""
    if not (isinstance(store, ShardedStore) and store.gathers):
        return store.snapshot()
    if not store.peers.meet(_PATIENCE):
        raise RuntimeError(
            "A ShardedTable is being saved on only some workers, which lack the others' rows. Save "
            "on every worker, with a scratch path on all but the chief, or use Checkpoints."
        )
    parts = store.peers.exchange([pack(store.snapshot())] * store.peers.size)
    sizes = np.array(list(map(len, parts)))
    header = encode_json({"version": VERSION})
    return {"header": header, "shards": np.concatenate(parts), "shard_sizes": sizes}
