"""Checks that every worker runs, in either framework. ``make`` builds a rig for all workers."""

import os

import numpy as np
import pytest
import store_contract
from random_jobs import random_batch, random_parts, random_processors, weights_of
from rig import Stock, close, same, zeros_table

import gradpipe as gp

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own(*values, rest=0):
    return values[RANK] if len(values) > RANK else rest


def known_answers(make):
    rig = make([gp.AllReduce("mean"), gp.ValueClip(2)], {"w": [0]})
    rig.step(w=[own(10, -8, rest=1)])
    close(rig["w"], [-1])
    rig = make([gp.ValueClip(2), gp.AllReduce("mean")], {"w": [0]})
    rig.step(w=[own(10, -8)])
    close(rig["w"], [0])
    rig = make([gp.AllReduce("mean")], {"w": [0], "t": zeros_table()})
    gradient = own(4, 0, rest=np.nan)
    rig.step(own(1, 3), w=[gradient], t=([1], [gradient]))
    close([rig["w"], rig.rows("t", [1])[0]], [[-1], [-1]])
    for op, move in (("mean", 0.5 / SIZE), ("sum", 0.5)):
        rig = make([gp.AllReduce(op)], {"t": zeros_table(), "e": Stock(np.zeros((3, 1)))})
        rig.step(t=([f"id{RANK}"], [0.5]), e=([RANK], [0.5]))
        close(
            [rig.rows("t", [f"id{r}" for r in range(SIZE)]), rig["e"][:SIZE]],
            np.full((2, SIZE, 1), -move),
        )


def one_workers_fault_stops_all(make):
    reduce, skip = gp.AllReduce("mean"), gp.SkipNonFinite()
    for processors, scale in (([reduce, skip], 0), ([skip, reduce], 0), ([reduce], 4)):
        rig = make(processors, {"w": [0], "t": zeros_table()}, loss_scale=scale)
        steps = [rig.step(w=[1], t=([1], [own(1, g, rest=1)])) for g in (1, np.nan, 1)]
        assert [step.reason for step in steps] == [
            None,
            "overflow" if scale else "non-finite",
            None,
        ]
        close([rig["w"], rig.rows("t", [1])[0]], [[-2], [-2]])
        assert rig.optimizer.health()[rig.name("t")].skips == 1
    rig = make([gp.Accumulate(2), reduce], {"w": [0]}, loss_scale=4)
    reasons = [rig.step(w=[own(1, g, rest=1)]).reason for g in (np.inf, 1, 1, 1)]
    assert reasons == ["accumulating", "overflow", "accumulating", None]
    close(rig["w"], [-1])


def unused_parameters_and_empty_batches(make):
    parts = {
        "some": [0],
        "none": [1],
        "t": zeros_table(),
        "u": zeros_table(),
        "e": Stock(np.zeros((2, 1))),
    }
    rig = make(
        [gp.Accumulate(1), gp.AllReduce("sum"), gp.GlobalNormClip(99)], parts, weight_decay=0.5
    )
    step = rig.step(
        **own({"some": [2], "t": ([1], [3]), "e": ([1], [6])}, {"t": ([], [])}, rest={})
    )
    assert step.global_norm == 7
    same([rig["some"], rig["none"], rig.rows("t", [1])[0], rig["e"][1]], [[-2], [1], [-3], [-6]])
    assert rig["u"].stats().updates == 0
    rig = make([gp.AllReduce(), gp.GlobalNormClip(99)], {"t": zeros_table()})
    assert rig.step(t=([], [])).global_norm == 0


def compression(make):
    for kind, rounded in (("fp16", 1 + 2**-9), ("bf16", 1)):
        rig = make([gp.AllReduce("sum", kind)], {"w": [0], "t": zeros_table()})
        gradient = own(1 + 2**-9 + 2**-14)
        rig.step(w=[gradient], t=([1], [gradient]))
        same([rig["w"], rig.rows("t", [1])[0]], [[-rounded]] * 2)


def a_subclass_of_all_reduce_runs_and_reduces_once(make):
    class Before(gp.AllReduce):
        def process(self, grads, context):
            return grads.with_values(context.ops.clamp(grads.values, -2, 2))

    class After(gp.AllReduce):
        def process(self, grads, context):
            reduced = super().process(grads, context)
            return reduced.with_values(context.ops.clamp(reduced.values, -2, 2))

    for kind, expected in ((Before, -1), (After, -2)):
        rig = make([kind("sum")], {"w": [0]})
        rig.step(w=[own(10, -1)])
        close(rig["w"], [expected])


def pieces_equal_the_whole(make, table=gp.Table):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        processors, references = random_processors(rng)
        parts = random_parts(rng) | {"t": table(3, initializer=gp.init.Normal(1.0), seed=1)}
        head = [gp.Accumulate(2), gp.AllReduce("mean")][:: 1 if seed else -1]
        rig = make([*head, gp.SkipNonFinite(), *processors], parts, lr=0.5)
        expected = weights_of(rig)
        for pieces in (2, 2, 1):
            counts, joined = rng.integers(1, 9, (pieces, SIZE)), dict.fromkeys("wet", 0)
            for (_, rank), count in np.ndenumerate(counts):
                given, dense = random_batch(rng)
                joined = {
                    name: joined[name] + dense[name] * count / counts.sum() for name in joined
                }
                if rank == RANK:
                    rig.step(count, **given)
            rig.optimizer.flush()
            for reference in references:
                joined = reference(joined, expected)
            expected = {name: expected[name] - 0.5 * joined[name] for name in expected}
        for name, actual in weights_of(rig).items():
            close(actual, expected[name], rtol=1e-4, atol=1e-5)


CASES = [
    known_answers,
    one_workers_fault_stops_all,
    unused_parameters_and_empty_batches,
    compression,
    a_subclass_of_all_reduce_runs_and_reduces_once,
    pieces_equal_the_whole,
]


# Those of a `sharded` table.


def sharded_pieces_equal_the_whole(make, sharded):
    pieces_equal_the_whole(make, sharded)


def sharded_policies_and_strings(make, sharded):
    table = sharded(1, initializer=0.0, min_count=2, max_rows=10)
    job = make([gp.AllReduce("sum"), gp.SkipNonFinite()], {"t": table})
    for sender in (0, 1):  # Sightings on different ranks add up.
        assert len(table.all_shards) == 0
        job.step(t=(["a"], [1]) if sender == RANK else ([], []))
    same(
        job.read("t", own(["a", "b"], rest=np.array([], object)), training=False),
        own([[-1], [0]], rest=np.zeros((0, 1))),
    )
    assert job.step(t=(["a"], [own(np.nan)])).reason == "non-finite"
    for _ in range(2):
        job.step(t=([str(i) for i in range(100)], np.ones(100)))
    assert len(table.all_shards) == 10


def shards_keep_the_stores_contract(make, sharded):
    for check in store_contract.CHECKS:
        for ids in (store_contract.INTEGERS, store_contract.STRINGS):
            check(lambda **options: sharded(2, **{"initializer": 0.0, **options}), ids)


ID_KINDS = (
    np.arange(-20, 80),
    np.arange(100, dtype=np.uint64) + np.uint64(2**63 - 50),
    np.array([f"é{number}" for number in range(100)], object),
)


def _questions_are_refused_without_waiting(table, id):
    """Only the first rank asks, so a question that waited for the others would hang."""
    if RANK:
        return
    assert f"local_rows={len(table.local_shard)})" in repr(table)
    for question in (
        *(lambda: len(table), lambda: id in table, table.keys, table.stats),
        *(lambda: table.state([id]), lambda: table.usage([id]), lambda: table.sample(1)),
    ):
        with pytest.raises(TypeError, match=r"table\.all_shards.*table\.local_shard"):
            question()


def all_shards_answer_as_one_table(make, sharded):
    for ids in ID_KINDS:
        options = {"seed": 1, "eviction": "lfu", "max_rows": 1000, "rule": gp.rules.Adam(0.1)}
        table, whole = sharded(2, **options), gp.Table(2, **options)
        every, asked = table.all_shards, ids[RANK * 4 :][:90].reshape(-1, 3)[: own(30, 0, rest=9)]
        same(every.usage(asked), whole.usage(asked))
        with pytest.raises(ValueError, match="no rows to sample"):
            every.sample(1)
        job = make([gp.AllReduce("sum")], {"t": table, "whole": whole})
        for count in (1, 80, 30):  # The first step reaches one shard alone.
            grads = ids[:count], np.full((count, 2), RANK + count)
            job.step(t=grads, whole=grads)
            same(every.state(asked), whole.state(asked))
        same(every.usage(asked), whole.usage(asked))
        same(every.keys(), whole.keys())
        assert [id in every for id in ids[78 - RANK :][:3]] == [True, True, RANK > 0]
        stats = every.stats()
        assert (len(every), stats.rows, stats.admissions, stats.updates) == (80, 80, 80, 3)
        assert 0 < len(table.local_shard) < 80
        _questions_are_refused_without_waiting(table, ids[0])

        drawn = every.sample(8000 + RANK, seed=RANK)
        same(every.sample(8000 + RANK, seed=RANK), drawn)
        keys, counts = np.unique(drawn, return_counts=True)
        same(keys, whole.keys())
        assert (len(drawn), counts.min() > 55, counts.max() < 145) == (8000 + RANK, True, True)
        assert 0 < np.isin(drawn[:50], table.local_shard.keys()).sum() < 50

        assert [table.restrict(n) for n in (80, 47, 30)] == [0, 33, 17]
        same(every.keys(), np.sort(ids[:30]))  # Those that were in two updates or more.


def edits_reach_all_shards(make, sharded):
    for ids in ID_KINDS:
        table, rows = sharded(1), np.arange(100.0)[:, None]
        assert table.remove(ids) == 0
        table.upsert(own(ids[:60], rest=[]), own(rows[:60], rest=[]))
        table.upsert(ids[60 + RANK :: SIZE], rows[60 + RANK :: SIZE])
        same(table.lookup(ids), rows)
        table.upsert(ids[:20], np.full((20, 1), RANK + 7))
        same(table.lookup(ids[:20]), np.full((20, 1), 7))
        assert table.remove(ids[RANK * 10 :][:20]) == 10 + 10 * SIZE
        assert table.remove(table.local_shard.keys()) == 90 - 10 * SIZE
        with pytest.raises(RuntimeError, match="different calls"):
            table.restrict(RANK)


SHARDED = [
    all_shards_answer_as_one_table,
    edits_reach_all_shards,
    sharded_pieces_equal_the_whole,
    sharded_policies_and_strings,
    shards_keep_the_stores_contract,
]
