"""Questions and edits of a ShardedTable. programs/worker_cases.py has those of all ranks."""

import json

import numpy as np
import pytest
from processes import PROGRAMS, python
from rig import same

import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.tables.shard_calls import quotas


@pytest.mark.parametrize("front", [gt, gk])
def test_on_one_process_every_way_to_ask_gives_the_whole(front):
    table = front.ShardedTable(1)
    table.upsert([3, 1], [[1], [2]])
    for asked in (table, table.all_shards, table.local_shard):
        assert (len(asked), 3 in asked, 2 in asked, asked.stats().rows) == (2, True, False, 2)
        assert (set(asked.sample(50, seed=0)), asked.state([1])) == ({1, 3}, {})
        same(asked.keys(), [1, 3])
        same(asked.usage([1, 2])["last_update"], [0, -1])
    assert (table.remove([1, 2]), table.restrict(0)) == (1, 1)


def test_quotas_keep_the_rows_of_highest_priority():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shards = [np.sort(rng.integers(5, size=rng.integers(8)))[::-1] for _ in range(3)]
        whole, limit = np.sort(np.concatenate(shards))[::-1], int(rng.integers(20))
        counted = [np.unique(shard, return_counts=True) for shard in shards]
        allowed = quotas([{"priorities": p, "counts": c} for p, c in counted], limit)
        kept = np.concatenate([shard[:n] for shard, n in zip(shards, allowed, strict=True)])
        same(np.sort(kept)[::-1], whole[:limit])


@pytest.mark.slow
def test_an_edit_on_one_rank_raises(tmp_path):
    done = python(PROGRAMS / "ranks.py", "lone_edit", 2, tmp_path, "an_edit_on_one_rank_raises")
    assert json.loads(done.stdout) == [0, 0], done.stderr[-6000:]
