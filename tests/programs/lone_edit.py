"""A check for torch.distributed ranks, of which only the first edits a sharded table."""

import datetime
import os

import pytest
import torch.distributed as dist
from rig import same

from gradpipe.tables import shard_calls
from gradpipe.torch import ShardedTable


def start(folder):
    ranks = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    limit = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout=limit, **ranks)


def finish():
    dist.barrier()
    dist.destroy_process_group()


def an_edit_on_one_rank_raises(folder):
    table = ShardedTable(1)
    table.upsert(range(10), [[1]] * 10)
    shard_calls._PATIENCE = 0.05
    edits = (
        lambda: table.upsert(range(10), [[2]] * 10),
        lambda: table.remove(range(10)),
        lambda: table.restrict(0),
    )
    if dist.get_rank() == 0:
        for edit in edits:
            with pytest.raises(RuntimeError, match="Only some ranks called"):
                edit()
    same(table.lookup(range(10)), [[1]] * 10)
