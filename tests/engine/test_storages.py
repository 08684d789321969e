"""Wherever rows live, a table trains as in memory: on disk bit for bit, on a device to rounding."""

import copy
import itertools

import numpy as np
import pytest
import torch
from bare import on, train
from rig import close, contents, make, same
from torch.utils._pytree import tree_map_only

import gradpipe as gp
from gradpipe.engine.storage import disk
from gradpipe.kernels.history import ERA
from gradpipe.optim import formulas

DIM, IDS = 5, 40


def sines(ids):
    return np.sin(np.c_[[len(id) if isinstance(id, str) else id for id in ids]] + np.arange(DIM))


# An optimizer, its settings, and the table's.
CASES = {
    "adamw": ("AdamW", {}, {}),
    "amsgrad": ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}, {}),
    "per row": ("SparseAdam", {"bias_correction": "per_row"}, {"ttl": 3}),
    "dampened": ("SGD", {"momentum": 0.9, "dampening": 0.3}, {"initializer": sines}),
    "adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 1}, {"min_count": 2}),
    "rowwise": ("SGD", {}, {"rule": gp.rules.RowwiseAdagrad(0.1), "max_rows": 15}),
    "ftrl": ("SGD", {}, {"rule": gp.rules.Ftrl(0.1, l1=0.1), "max_rows": 15, "eviction": "lfu"}),
    "no kernel": ("NAdam", {}, {"min_count": 2, "max_rows": 20}),
    "late adam": ("AdamW", {"weight_decay": 0.5}, {"catch_up": True, "max_rows": 25}),
    "late amsgrad": (
        "SparseAdam",
        {"amsgrad": True, "bias_correction": "per_row"},
        {"catch_up": True},
    ),
    "late momentum": (
        "SGD",
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"catch_up": True},
    ),
    "late decay": ("SGD", {"weight_decay": 0.1}, {"catch_up": True}),
    "bfloat16": ("Adam", {}, {"row_dtype": "bfloat16", "min_count": 2}),
    "bfloat16, no kernel": ("RMSprop", {}, {"row_dtype": "bfloat16"}),
}
EACH_CASE = pytest.mark.parametrize("case", CASES)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(disk, "_BLOCK_BYTES", 200)


def job(front, case, storage, processors=()):
    """Two tables, of integers and of strings."""
    optimizer, settings, options = CASES[case]
    parts = {name: gp.Table(DIM, seed=1, storage=storage, **options) for name in "ts"}
    return make(front, processors, {"w": [0.0], **parts}, optimizer, 0.1, **settings)


def run(rig, steps):
    """What the layers read along the way, with edits by hand in between."""
    seen = []
    for step in steps:
        rng = np.random.default_rng(step)
        ids, rows = rng.integers(IDS, size=12), rng.normal(size=(12, DIM))
        words = ["x" * id for id in ids]
        rig.step(w=[step], t=(ids, rows), s=[(words, rows), (words[:3], rows[:3])])
        if step % 4 == 2:
            rig["t"].upsert([ids[0], 100 + step], rows[:2])
            rig["s"].remove(words[:2])
            seen += [rig.read("t", range(IDS), training) for training in (False, True)]
    return np.array(seen)


def held(rig):
    """Without the strings that have no row, which a version leaves out."""
    unsaved = dict.fromkeys(("waiting_text", "waiting_lengths"))
    return {name: contents(rig[name]) | unsaved for name in "ts"}


def alike(actual, expected, tolerance=1e-5):
    """Rows and state to rounding, and all else exactly."""
    for name in "ts":
        ours, theirs = contents(actual[name]), contents(expected[name])
        close(ours.pop("state"), theirs.pop("state"), tolerance, tolerance)
        keys = expected[name].keys()
        close(actual[name].lookup(keys), expected[name].lookup(keys), tolerance, tolerance)
        same(ours | {"rows": None}, theirs | {"rows": None})


@pytest.mark.slow
@EACH_CASE
@pytest.mark.parametrize("cache_bytes", [0, 900])
def test_on_disk(case, cache_bytes, tmp_path):
    rigs = [job("torch", case, storage) for storage in (gp.OnDisk(tmp_path, cache_bytes), "host")]
    same(*(run(rig, range(20)) for rig in rigs))
    same(*(rig.everything() for rig in rigs))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop"])
def test_on_disk_in_keras(optimizer, tmp_path):
    def keras_job(storage):
        options = {"max_rows": 25, "catch_up": optimizer == "AdamW", "row_dtype": "bfloat16"}
        parts = {name: gp.Table(DIM, seed=1, storage=storage, **options) for name in "ts"}
        return make("traced", [gp.GlobalNormClip(1)], {"w": [0.0], **parts}, optimizer, 0.1)

    rigs = list(map(keras_job, (gp.OnDisk(tmp_path, 900), "host")))
    same(*(run(rig, range(12)) for rig in rigs))
    same(*(rig.everything() for rig in rigs))


@pytest.mark.slow
@EACH_CASE
def test_on_a_device(case, device):
    ours, theirs = job(device, case, "device"), job("torch", case, "host")
    assert ours["t"].store.local._contents.rows.device.type == device
    tolerance = 2**-7 if "bfloat16" in case else 1e-5  # A last bit may tip a rounding.
    rows, expected = run(ours, range(7)), run(theirs, range(7))
    close(rows, expected, tolerance, tolerance)
    assert np.isclose(rows, expected, 1e-5, 1e-5).mean() > 0.98
    alike(ours, theirs, tolerance)


PIPELINES = {
    "window": [gp.Accumulate(2), gp.SkipNonFinite(), gp.GlobalNormClip(1)],
    "clips": [
        gp.CheckGradient(),
        gp.NormClip(3),
        gp.ValueClip(0.8),
        gp.AdaptiveClip(5),
        gp.AutoClip(),
    ],
    "by name": [
        gp.ScaleGradient(("t.*", 0.5)),
        gp.MapGradient(lambda g, w: g + w),
        gp.SummaryGradient(),
    ],
}


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_processors_on_a_device(pipeline, storage, device):
    ours = job(device, "dampened", storage, PIPELINES[pipeline])
    theirs = job("torch", "dampened", "host", PIPELINES[pipeline])
    close(run(ours, range(4)), run(theirs, range(4)), 1e-5, 1e-5)
    close(ours["w"], theirs["w"])
    clipped = ([row.clipped for row in rig.optimizer.health().parameters] for rig in (ours, theirs))
    same(*clipped)


def storages(tmp_path, device):
    return {"torch": "host", "disk": gp.OnDisk(tmp_path, 900), device: "device"}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["late adam", "bfloat16"])
def test_what_one_storage_saved_any_other_opens(case, device, tmp_path):
    """Each goes on from the last one's version, and writes only what it changed."""
    saved = None
    for number, (place, storage) in enumerate([*storages(tmp_path, device).items()] * 2):
        rig = job(place if place == device else "torch", case, storage)
        checkpoints = rig.checkpoints(tmp_path / "run")
        assert (checkpoints.restore() or 0) == number
        if number:
            same(held(rig), saved)
        run(rig, [number])
        saved = held(rig)
        checkpoints.save(number + 1, wait=False)
        run(rig, [9])  # While it is written.
        checkpoints.wait()
        rig["t"].save(tmp_path / "table")
        opened = gp.Table.load(tmp_path / "table")
        assert opened.options.storage == "host"
        same(contents(opened), contents(rig["t"]))
        twin = copy.deepcopy(rig["t"]).store.local._contents.rows
        assert type(twin) is type(rig["t"].store.local._contents.rows)


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("case", ["adamw", "no kernel"])
def test_a_window_resumes_on_a_device_bit_for_bit(case, storage, device):
    first, second, on_cpu = (
        job(d, case, storage, [gp.Accumulate(2)]) for d in (device, device, "torch")
    )
    run(first, range(3))
    for rig in (second, on_cpu):
        for part in ("model", "optimizer"):  # As torch.load(map_location="cpu") would give them.
            state = getattr(first, part).state_dict()
            state = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().clone(), state)
            getattr(rig, part).load_state_dict(state)
    for rig in (first, second, on_cpu):
        run(rig, [3])
    same(held(second), held(first))
    alike(on_cpu, first)


def test_another_optimizer_takes_over(device, tmp_path):
    tables = [
        gp.Table(DIM, seed=1, catch_up=True, storage=s) for s in storages(tmp_path, device).values()
    ]
    steps = [formulas.adam(0.1, 0.9, 0.99, eps=1e-8, amsgrad=peak) for peak in (False, True, False)]
    steps += [formulas.sgd(0.1, momentum=0.5), formulas.adagrad(0.1, initial=2.0)]
    on(device, tables[2])
    for table in tables:
        table.upsert(range(9), sines(range(9)))
        with pytest.warns(UserWarning, match="another optimizer's state"):
            for number, formula in enumerate(itertools.chain(*zip(steps, steps, strict=True))):
                train(table, np.arange(number, number + 4), sines(range(4)), formula)
    same(contents(tables[1]), contents(tables[0]))
    alike(dict.fromkeys("ts", tables[2]), dict.fromkeys("ts", tables[0]))


@pytest.mark.slow
@pytest.mark.parametrize("row_dtype", ["float32", "bfloat16"])
def test_rows_at_rest_outlast_the_history(row_dtype, device, tmp_path):
    options = {"seed": 1, "catch_up": True, "row_dtype": row_dtype}
    tables = [gp.Table(DIM, storage=s, **options) for s in storages(tmp_path, device).values()]
    formula = formulas.adam(0.01, 0.9, 0.99, eps=1e-8, decay=0.05)
    for table in tables:
        for step in range(2 * ERA + 2):
            if step == 2 * ERA - 2:  # The device is slow, so it gets only the steps that matter.
                on(device, table)
            train(table, np.arange(30 if step == 3 else 1), formula=formula)
    assert set(contents(tables[2])["stamps"]) == {2 * ERA, 2 * ERA + 2}
    same(contents(tables[1]), contents(tables[0]))
    close(
        tables[2].lookup(range(30)),
        tables[0].lookup(range(30)),
        2**-6 if row_dtype == "bfloat16" else 1e-5,
    )
