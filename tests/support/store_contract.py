"""What every store must do. Each check takes a function that makes a table of width 2.

For a sharded table all workers run a check together, with the same ids.
"""

import copy

import numpy as np
import pytest
from bare import SGD, first_values, look_up
from rig import close, same

import gradpipe as gp
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim import formulas
from gradpipe.optim.gradients import merge
from gradpipe.optim.plan import run_update
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.peers import everyones

ADAGRAD = formulas.adagrad(1.0, initial=9.0)
INTEGERS = [-(2**63), 0, 7, 2**63 - 1, 11, 12]
STRINGS = ["", "é", "a\0", "a", "long" * 50, "b"]
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2) + 1


def whole(table):
    """Each id's record, from all shards."""
    keys, peers = getattr(table, "local_shard", table).keys(), table.store.peers
    records = table.store.get(table.store.space.accept(keys)[0])[0].rows
    own = list(zip(keys.tolist(), records.tolist(), strict=True))
    return dict(
        pair for part in ([own] if peers is None else everyones(peers, own)) for pair in part
    )


def all_of(table):
    return getattr(table, "all_shards", table)


def handles_of(table, ids):
    """The handles of the ids that this worker would be sent, and which those are."""
    store = table.store
    keys = store.space.accept(ids, fix_kind=True)[0]
    mine = slice(None) if store.local is None else store.local._contents.owned(keys)
    return store.remember(keys[mine]), mine


def prepared(table, ids, grads, formula=SGD):
    handles, mine = handles_of(table, ids)
    gradients = merge(handles, np.float32(grads)[mine], DEFAULT_THREADS)
    group = StoreGroup([table.store])
    return list(group.prepare(gradients, [formula], np.ones(1), DEFAULT_THREADS))


def what_is_put_is_got_until_it_is_removed(new, ids):
    table = new()
    table.upsert(ids[:4], ROWS[:4])
    table.upsert(ids[3:5], ROWS[4:])
    assert whole(table) == dict(zip(ids, ROWS[[0, 1, 2, 4, 5]].tolist(), strict=False))
    every = all_of(table)
    assert len(every) == len(every.keys()) == sum(id in every for id in ids) == 5
    assert table.remove([ids[0], ids[5]]) == 1
    same(table.lookup(ids), [[0, 0], *ROWS[[1, 2, 4, 5]], [0, 0]])


def absent_ids_read_as_first_values_only_in_training(new, ids):
    table, options = new(initializer=gp.init.Normal(), seed=3), {"seed": 3}
    options["row_dtype"] = table.options.row_dtype
    table.upsert(ids[:1], ROWS[:1])
    before, expected = whole(table), first_values(gp.Table(2, **options), ids)
    same(first_values(table, ids), [ROWS[0], *expected[1:]])
    same(look_up([table], [ids], training=False)[2], ROWS * (np.arange(6) == 0)[:, None])
    assert whole(table) == before


def fields_are_read_together_as_they_are_alone(new, ids):
    tables = [new(), gp.Table(3, initializer=1.0), new(initializer=5.0)]
    tables[0].upsert(ids, ROWS)
    columns, offsets = [ids, [1] * 6, ids[::-1]], np.array([0, 0, 2, 6])
    rows = look_up(tables, columns, offsets=offsets)[2]
    same(rows, [[0] * 7, [4, 6, 2, 2, 2, 10, 10], [32, 36, 4, 4, 4, 20, 20]])


def only_ids_with_rows_get_a_gradient_in_evaluation(new, ids):
    table = new()
    table.upsert(ids[:2], ROWS[:2])
    group, plan, _ = look_up([table], [[ids[1], ids[2], ids[1]]], training=False)
    gradients = group.gradients(plan, ROWS[:3], DEFAULT_THREADS)
    space = table.store.space
    assert space.public(space.keys(gradients.ids)).tolist() == [ids[1]]
    same(gradients.rows, [ROWS[0] + ROWS[2]])


def preparing_changes_nothing_and_committing_does_it_all(new, ids):
    table = new()
    table.upsert(ids[:3], ROWS[:3])
    before = whole(table)
    prepared(table, ids, ROWS, formulas.adam(1.0, 0.9, 0.9))  # Never committed.
    transactions = prepared(table, ids[1:5], np.full((4, 2), 4), ADAGRAD)
    assert (whole(table), all_of(table).state([])) == (before, {})
    assert table.store.steps_for(()) == 0
    run_update(transactions)
    after = whole(table)
    assert (set(after), table.store.steps_for(ADAGRAD.slots)) == (set(ids[:5]), 1)
    precision = 2**-7 if table.options.row_dtype == "bfloat16" else 1e-5
    close([after[id] for id in ids[:4:3]], [[1, 2, 9, 9], [-0.8, -0.8, 25, 25]], precision)


def an_edit_between_preparing_and_committing_is_kept(new, ids):
    table = new()
    table.upsert(ids[:2], ROWS[:2])
    transactions = prepared(table, ids[1:4], np.ones((3, 2)))
    table.remove(ids[:1])
    table.upsert([ids[2], ids[5]], ROWS[4:])
    run_update(transactions)
    assert whole(table) == {ids[1]: [2, 3], ids[2]: [8, 9], ids[3]: [-1, -1], ids[5]: [11, 12]}


def an_optimizer_without_a_kernel_fetches_and_writes(new, ids):
    table = new(initializer=1.0)
    store = table.store
    for step in range(2):
        fetched = store.fetch(handles_of(table, ids[: 3 + step])[0], ADAGRAD.slots)
        assert (fetched.steps, fetched.scalars) == (step, {"own": 0} if step else {})
        with pytest.raises(ValueError, match="Keep a gradient's shape"):
            store.prepare_write(fetched, fetched.records[:, :3], {})
        run_update([store.prepare_write(fetched, fetched.records * 2, {"own": step})])
    assert whole(table) == {**dict.fromkeys(ids[:3], [4, 4, 36, 36]), ids[3]: [2, 2, 18, 18]}  # noqa: RUF024


def a_copy_and_a_snapshot_hold_the_same(new, ids):
    table = new()
    run_update(prepared(table, ids, ROWS, ADAGRAD))
    before = whole(table)
    table.store.restore(table.store.snapshot())
    with pytest.raises(ValueError, match="Nothing was changed"):
        table.store.restore({"header": np.frombuffer(b"{}", np.uint8)})
    assert whole(table) == before
    if not isinstance(table, gp.RedisTable):  # That refuses to be copied.
        assert whole(copy.deepcopy(table)) == before


def ids_of_another_kind_are_refused(new, ids):
    table = new()
    table.upsert(ids, ROWS)
    with pytest.raises(TypeError, match="Convert them"):
        look_up([table], [STRINGS if ids is INTEGERS else INTEGERS])


CHECKS = [
    what_is_put_is_got_until_it_is_removed,
    absent_ids_read_as_first_values_only_in_training,
    fields_are_read_together_as_they_are_alone,
    only_ids_with_rows_get_a_gradient_in_evaluation,
    preparing_changes_nothing_and_committing_does_it_all,
    an_edit_between_preparing_and_committing_is_kept,
    an_optimizer_without_a_kernel_fetches_and_writes,
    a_copy_and_a_snapshot_hold_the_same,
    ids_of_another_kind_are_refused,
]
