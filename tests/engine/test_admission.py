"""min_count's tallies: exact, small, and saved in step with what they hold."""

import collections

import numpy as np
import pytest
from bare import manifest_of, shard_store, train
from rig import contents, same, zeros_table

import gradpipe as gp
from gradpipe.common.saved import decode_json, encode_json
from gradpipe.engine.members import admission
from gradpipe.saving.format.manifest import entries_in

SIZE = 5000


def stream(step, strings=False):
    ids = np.random.default_rng(step).integers(30_000, size=1500)
    return ids.astype(str) if strings else ids


@pytest.mark.parametrize("strings", [False, True])
def test_admission_is_exact_over_two_generations(strings):
    table = zeros_table(min_count=3, sketch_size=SIZE)
    rows, (current, previous) = set(), (collections.Counter(), collections.Counter())
    for step in range(30):
        train(table, ids := stream(step, strings))
        current.update(absent := set(ids.tolist()) - rows)
        rows |= {id for id in absent if current[id] + previous[id] >= 3}
        if current.total() >= SIZE:
            current, previous = collections.Counter(), current
        assert set(table.keys().tolist()) == rows
    assert len(rows) > 300


def test_counts_cost_what_they_hold(tmp_path):
    table = zeros_table(min_count=2)
    assert table.stats().bytes < 5000
    for start in range(0, 100_000, 1000):
        train(table, np.arange(start, start + 1000))
    assert (len(table), table.stats().bytes < 2_500_000) == (0, True)
    table.save(tmp_path)
    before = set(tmp_path.glob("*/*"))
    train(table, -np.arange(1, 100))
    table.save(tmp_path, incremental=True)
    assert sum(file.stat().st_size for file in set(tmp_path.glob("*/*")) - before) < 3000


@pytest.mark.parametrize("strings", [False, True])
def test_counts_resume_from_any_save(tmp_path, strings):
    table, twin = (gp.Table(1, seed=0, min_count=3, sketch_size=SIZE) for _ in range(2))
    for step in range(24):
        for own in (table, twin):
            train(own, stream(step, strings))
        if step % 5 != 3:
            table.save(tmp_path, incremental=True)
            loaded = gp.Table.load(tmp_path)
            same(contents(loaded), contents(twin))
            table = loaded if step % 3 == 0 else table
    manifest = manifest_of(tmp_path)
    assert manifest["version"] == 2
    assert 1 <= sum(chunk["content"] == "seen" for chunk in entries_in(manifest)) <= 8
    table._store.restore(contents(twin))
    same(contents(table), contents(twin))


def test_each_shard_takes_its_own_counts():
    table = gp.Table(1, seed=0, min_count=3)
    train(table, np.arange(300))
    shards = [shard_store(table._store.options, None, rank, 3) for rank in range(3)]
    for shard in shards:
        shard.restore(contents(table))
    assert sum(len(shard.snapshot()["seen"]) for shard in shards) == 300
    table._store.restore(*(shard.snapshot() for shard in shards))
    for rows in (0, 300):
        train(table, np.arange(300))
        assert len(table) == rows


def test_a_version_1_sketch_counts_until_it_has_aged_out(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(admission, "LARGEST_SKETCH", SIZE)
        old = zeros_table(min_count=3, sketch_size=SIZE)
    train(old, [1, 2, 3])
    train(old, [1, 2])
    old.save(tmp_path)
    assert manifest_of(tmp_path)["version"] == 1
    table = gp.Table.load(tmp_path)
    train(table, [1, 3])
    table.save(tmp_path, incremental=True)
    table = gp.Table.load(tmp_path)
    train(table, [3, 4])
    same(table.keys(), [1, 3])
    for start in (10**6, 10**7):
        train(table, np.arange(start, start + SIZE))
    train(table, [2])
    assert (2 in table, contents(table)["sketch"].size) == (False, 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda a: a["seen_counts"].fill(0),
        lambda a: a["seen_runs"].fill(-1),
        lambda a: a.pop("seen"),
        lambda a: a.update(
            header=encode_json(decode_json(a["header"]) | {"sketch": {"generation": -1}})
        ),
    ],
)
def test_damaged_counts_are_refused(damage):
    table = zeros_table(min_count=2)
    train(table, [1, 2])
    arrays = contents(table)
    damage(arrays)
    with pytest.raises(ValueError, match="Nothing was changed"):
        table._store.restore(arrays)
