"""Rows in half the bytes. PyTorch's own bfloat16 is the reference for which values there are."""

import numpy as np
import pytest
import torch
from bare import first_values, look_up, manifest_of, prepare, train
from rig import close, contents, make, same

import gradpipe as gp
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim import formulas
from gradpipe.optim.plan import run_update

ADAM = formulas.adam(0.01, 0.9, 0.99, eps=1e-8, decay=0.1)


def halved(dim, **options):
    return gp.Table(dim, **{"seed": 1, "row_dtype": "bfloat16", **options})


def nearest(values):
    return torch.tensor(np.float32(values)).bfloat16().float().numpy()


def neighbours(values):
    """The bfloat16 on both sides of each value."""
    bits = np.float32(values).view(np.uint32)
    return [((bits + carry) >> 16 << 16).view(np.float32) for carry in (0, 0xFFFF)]


@pytest.mark.parametrize("dim", [1, 7, 16, 33])
def test_what_is_set_by_hand_or_drawn_takes_the_nearest_value(dim):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, np.inf, -np.inf, 1e-40, 3.4e38]
    odd = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]).view(np.float32)  # All are NaN.
    values = np.concatenate(
        [np.float32(ties), odd, np.random.default_rng(0).random(99, np.float32)]
    )
    rows, table = np.resize(values, (108, dim)), halved(dim)
    table.upsert(range(108), rows)
    same(table.lookup(range(108)), nearest(rows))
    for ids in ([200, 201], ["a", "b"]):
        same(first_values(halved(dim), ids), nearest(first_values(gp.Table(dim, seed=1), ids)))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["SGD", "subclass"])
def test_a_thousand_small_steps_count_on_average(optimizer):
    table = halved(16, initializer=1.0)
    kind = torch.optim.SGD if optimizer == "SGD" else type("Own", (torch.optim.SGD,), {})
    rig = make("torch", [], {"t": table}, kind, 1e-4)
    for _ in range(1000):
        rig.step(t=(np.arange(200), np.ones((200, 16))))
    rows = table.lookup(range(200))
    close(rows.mean(), 0.9, 0, 1e-3)
    close(rows.mean(0), 0.9, 0, 6e-3)  # In every column, though each value strays by about 0.02.
    assert len(np.unique(rows, axis=0)) == 200


@pytest.mark.slow
@pytest.mark.parametrize("dim", [5, 16, 40])
@pytest.mark.parametrize(
    "rule", [gp.rules.Adam(0.01), gp.rules.RowwiseAdagrad(0.1), gp.rules.Ftrl(0.1)], ids=repr
)
def test_an_update_is_float32s_rounded_up_or_down_and_the_state_is_exact(rule, dim):
    rng, ids = np.random.default_rng(0), np.arange(50)
    table, wide = halved(dim, rule=rule), gp.Table(dim, rule=rule)
    for _ in range(3):
        wide.upsert(ids, table.lookup(ids, training=True))
        grads = rng.normal(size=(50, dim))
        table.apply_gradients(ids, grads), wide.apply_gradients(ids, grads)
        (low, high), rows = neighbours(wide.lookup(ids)), table.lookup(ids)
        assert ((rows == low) | (rows == high)).all()
        assert (rows != nearest(wide.lookup(ids))).any()
        same(table.state(ids), wide.state(ids))


def test_rounding_depends_only_on_the_seed_the_id_and_the_step():
    rng = np.random.default_rng(0)
    first, second, other = (halved(8, initializer=1.0, seed=seed) for seed in (1, 1, 2))
    second.upsert(np.arange(9000, 0, -1), np.ones((9000, 8)))  # Its rows lie elsewhere.
    beside, team = gp.Table(3), Threads(lambda: 3)
    for _ in range(5):
        ids = rng.permutation(9000)[:6000]
        train(first, ids, 1e-3), train(other, ids, 1e-3)
        run_update(prepare([beside, second], [ids, ids[::-1]], 1e-3, threads=team)[1])
    same(second.lookup(first.keys()), first.lookup(first.keys()))
    assert (other.lookup(first.keys()) != first.lookup(first.keys())).mean() > 0.2


def test_bags_are_summed_in_float32():
    table = halved(3)
    table.upsert([1, 2], [[256] * 3, [1] * 3])
    same(look_up([table], [[1, 2, 2, 2]], offsets=np.array([0, 4]))[2], [[259] * 3])


@pytest.mark.slow
def test_absent_rows_catch_up():
    table, wide = (halved(8, catch_up=True, row_dtype=kind) for kind in ("bfloat16", "float32"))
    wide.upsert(range(99), first_values(table, np.arange(99)))
    for step in range(2100):  # Past two eras, at whose ends rows at rest are written.
        for own in (table, wide):
            train(own, np.arange(99 if step in (1, 5, 90) else 0), formula=ADAM)
    expected = wide.lookup(range(99))
    close(table.lookup(range(99)), expected, 0, 0.02 * np.abs(expected).max())


@pytest.mark.parametrize("catch_up", [False, True])
def test_resumed_equals_uninterrupted(framework, catch_up, tmp_path):
    def run(rig, steps):
        for step in steps:
            rig.step(t=([f"id {n}" for n in (step, step // 2, 99)], np.sin(step + np.c_[:15])))
        return contents(rig["t"])

    first, second = (
        make(framework, [], {"t": halved(5, catch_up=catch_up)}, "Adam", 0.01) for _ in range(2)
    )
    run(first, range(4))
    first.save(tmp_path), second.load(tmp_path)
    same(run(second, range(4, 9)), run(first, range(4, 9)))


def test_checkpoints_have_half_the_bytes_and_open_as_either_type(tmp_path):
    tables = {kind: halved(64, row_dtype=kind) for kind in ("bfloat16", "float32")}
    sizes, versions = {}, {}
    for kind, table in tables.items():
        train(table, np.arange(4000), 0.01)
        table.save(tmp_path / kind)
        sizes[kind] = sum(file.stat().st_size for file in (tmp_path / kind).glob("*/*"))
        versions[kind] = manifest_of(tmp_path / kind)["version"]
        same(contents(gp.Table.load(tmp_path / kind)), contents(table))
    assert versions == {"bfloat16": 4, "float32": 1}
    saved = 4000 * 64 * 2
    assert 0 <= saved - (sizes["float32"] - sizes["bfloat16"]) < 200
    assert tables["float32"].stats().bytes - tables["bfloat16"].stats().bytes == saved
    for kind, other in (("bfloat16", "float32"), ("float32", "bfloat16")):
        opened = gp.Table.load(tmp_path / kind, row_dtype=other)
        same(opened.lookup(range(4000)), nearest(tables[kind].lookup(range(4000))))
        train(opened, [7])
        opened.save(tmp_path / kind, incremental=True)  # It must not build on the other type.
        same(
            gp.Table.load(tmp_path / kind, row_dtype="float32").lookup(range(4000)),
            opened.lookup(range(4000)),
        )


def test_another_type_is_refused():
    with pytest.raises(ValueError, match=r"row_dtype .*float16.*bfloat16"):
        gp.Table(2, row_dtype="float16")
