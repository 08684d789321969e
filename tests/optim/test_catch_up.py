"""Tables that catch up, against the stock optimizer on a dense matrix."""

import copy
import ctypes
import math
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from rig import Stock, close, contents, make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe._command import main
from gradpipe.common.saved import decode_json, encode_json
from gradpipe.engine.snapshots.capture import CaptureRequest
from gradpipe.kernels.history import ERA, ERAS
from gradpipe.rules import any_formula_of
from gradpipe.tensorflow.v1 import DynamicEmbeddingOptimizer

ROWS = 300
IDS = np.arange(ROWS)


def batches(seed, steps, dim, size=6, rows=ROWS - 10, scale=None):
    """Skewed ids, so that gaps are from none to all steps. The last ten never come."""
    rng, shares = np.random.default_rng(seed), np.arange(1.0, rows + 1) ** -1.4
    ids = rng.choice(rows, (steps, size), p=shares / shares.sum())
    grads = rng.standard_normal((steps, size, dim), np.float32) * (
        scale or 10 ** rng.uniform(-3, -1)
    )
    return list(zip(ids, grads.astype(np.float32), strict=True))


def table(dim=4, **options):
    return gp.Table(
        dim, seed=1, **{"initializer": gp.init.Normal(0.3), "catch_up": True, **options}
    )


def seen(own, ids=IDS):
    return own.lookup(ids, training=True)


def densified(ids, grads):
    whole = np.zeros((ROWS, grads.shape[1]), np.float32)
    np.add.at(whole, ids, grads)
    return whole


class Dense:
    """A stock PyTorch optimizer on a matrix."""

    def __init__(self, like, kind="AdamW", **settings):
        self.weight = torch.nn.Parameter(torch.tensor(seen(like)))
        self.optimizer = getattr(torch.optim, kind)([self.weight], **settings)

    def step(self, ids, grads):
        self.weight.grad = torch.tensor(densified(ids, grads))
        self.optimizer.step()

    @property
    def rows(self):
        return self.weight.detach().numpy()


ADAMW = {"lr": 0.01, "weight_decay": 0.1}


def adamw(**options):
    return table(rule=gp.rules.Adam(**ADAMW), **options)


def train(own, steps, *others, seed=0, **options):
    for ids, grads in batches(seed, steps, own.dim, **options):
        own.apply_gradients(ids, grads)
        for other in others:
            (other.step if isinstance(other, Dense) else other.apply_gradients)(ids, grads)
    return own


# Against the stock optimizers

TORCH = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "maximize": True}),
    ("AdamW", {"weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.3, "betas": (0.9, 0.95)}),
    ("AdamW", {"weight_decay": 0.1, "betas": (0.99, 0.999), "eps": 1e-6}),
    ("AdamW", {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
    ("AdamW", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.9, 0.5)}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.02, "nesterov": True}),
    ("SGD", {"momentum": 0.8, "weight_decay": 0.05, "dampening": 0.3}),
    ("SGD", {"momentum": 0.99, "weight_decay": 0.05}),  # Its absent rows swing about zero.
]


def schedule(name, optimizer, rate):
    """A function to call after each step."""
    group, schedulers = optimizer.param_groups[0], torch.optim.lr_scheduler
    if name == "one cycle":
        cycles = group.get("momentum", group.get("betas") == (0.9, 0.999))
        return schedulers.OneCycleLR(optimizer, rate, 1001, cycle_momentum=bool(cycles)).step
    decay, rng = group["weight_decay"], np.random.default_rng(0)

    def erratic():
        group["lr"], group["weight_decay"] = rate * rng.integers(3) / 2, decay * rng.uniform(0, 2)

    return erratic if name == "erratic" else lambda: None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", ["constant", "one cycle", "erratic"])
@pytest.mark.parametrize("number", range(len(TORCH)))
def test_pytorch_matches_a_dense_matrix(number, name):
    (kind, settings), dim = TORCH[number], [3, 16, 20][number % 3]
    rate = 0.05 if kind == "SGD" else 0.005
    tables = {"late": table(dim), "lazy": table(dim, catch_up=False)}
    rig = make("torch", [], tables, kind, rate, **settings)
    dense = Dense(tables["late"], kind, lr=rate, **settings)
    schedules = [schedule(name, own.optimizer, rate) for own in (rig, dense)]
    for step, given in enumerate(batches(number, 1000, dim, scale=kind == "SGD" and 0.1)):
        rig.step(late=given, lazy=given), dense.step(*given)
        for advance in schedules:
            advance()
        if step % 111 == 0:
            close(seen(rig["late"]), dense.rows, 0, 1e-4)
    assert np.abs(seen(rig["lazy"]) - dense.rows).max() > 0.01
    state, known = dense.optimizer.state[dense.weight], rig["late"].keys()
    for slot, values in rig["late"].state(known).items():
        if slot != "steps":
            expected = state[gt.training.formulas.STATE_KEYS[slot]].numpy()
            close(values, expected[known], 1e-3, 1e-4 * np.abs(expected).max())


KERAS = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.2, "beta_2": 0.99}),
    ("SGD", {"weight_decay": 0.05}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.05}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"weight_decay": 0.05}),
]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(KERAS)))
def test_keras_matches_a_dense_matrix(number):
    (kind, settings), dim = KERAS[number], [3, 16, 20][number % 3]
    peak = 0.005 if "Adam" in kind else 0.05
    rate = keras.optimizers.schedules.CosineDecay(0.0, 900, warmup_target=peak, warmup_steps=100)
    tables = {"late": table(dim), "lazy": table(dim, catch_up=False)}
    weight = keras.Variable(seen(tables["late"]))
    stock = getattr(keras.optimizers, kind)(rate, **settings)
    dense_step = tf.function(lambda grads: stock.apply([grads], [weight]))
    rig = make("traced", [], tables, kind, rate, **settings)
    for step, given in enumerate(batches(number, 1000, dim, scale=kind == "SGD" and 0.1)):
        rig.step(late=given, lazy=given), dense_step(densified(*given))
        if step % 111 == 0:
            close(rig.read("late", IDS, True), weight.numpy(), 0, 1e-4)
    assert np.abs(seen(rig["lazy"]) - weight.numpy()).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "kind", "settings"),
    [
        (gp.rules.Adam, "AdamW", {"weight_decay": 0.02}),
        (gp.rules.SGD, "SGD", {"weight_decay": 0.005, "momentum": 0.9}),
        (gp.rules.Adagrad, "Adagrad", {}),
    ],
)
def test_a_rule_over_several_eras(rule, kind, settings):
    def rate(step):
        return 0.004 * (1.1 + math.cos(step / 300))

    own = table(rule=rule(rate, **settings))
    dense = Dense(own, kind, lr=1, **settings)
    for step, given in enumerate(batches(0, 4300, 4, size=1)):
        dense.optimizer.param_groups[0]["lr"] = rate(step)
        own.apply_gradients(*given), dense.step(*given)
        if step % 512 in (0, 511):
            close(seen(own), dense.rows, 0, 1e-4)


def test_counting_each_rows_steps_is_counting_all():
    own = table(rule=gp.rules.Adam(**ADAMW, bias_correction="per_row"))
    close(seen(train(own, 200, other := adamw())), seen(other))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("betas", "start", "any_size", "usual"),
    [
        ((0.9, 0.999), 0, 0.02, 5e-5),
        ((0.9, 0.999), 100, 1e-5, 1e-5),
        ((0.9, 0.95), 0, 0.06, 4e-4),
        ((0.9, 0.95), 100, 0.01, 1e-4),
        ((0.99, 0.999), 0, 0.5, 4e-3),
        ((0.99, 0.999), 100, 0.01, 2e-4),
        ((0.9, 0.9), 0, 0.4, 0.02),
        ((0.9, 0.9), 100, 0.3, 0.02),
    ],
)
def test_the_error_bounds_in_the_docs(betas, start, any_size, usual):
    """In units of the rate, after a row's only gradient: of any size, or of 10,000 times eps."""
    grads = np.logspace(-11, -1, 41, dtype=np.float32)[None]
    own = table(41, initializer=0.0, rule=gp.rules.Adam(1.0, betas=betas))
    weight = torch.nn.Parameter(torch.zeros(41, dtype=torch.float64))
    stock, errors = torch.optim.Adam([weight], 1.0, betas), []
    for step in range(start + 700):
        own.apply_gradients([int(step == start)], grads * (step == start))
        weight.grad = torch.tensor(grads[0] * (step == start)).double()
        stock.step()
        errors.append(np.abs(own.lookup(1) - weight.detach().numpy()))
    assert np.max(errors) < any_size
    assert np.max(errors, 0)[grads[0] >= 1e-4].max() < usual


@pytest.mark.slow
def test_the_history_stays_bounded_and_right():
    """Past the point at which both of its rings wrap, by the kernels that an update calls."""
    rule = gp.rules.Adam(1.0, weight_decay=1e-6)
    own = train(table(rule=rule), 300)
    for _ in range(300):
        own.apply_gradients([], [])
    before, head, steps = seen(own), own.store.local._contents.head, 2 * ERA * ERAS + 77
    settings = np.array(any_formula_of(rule).settings)
    pass_time = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64)(head.pass_time)
    size = own.stats().bytes
    at, sweep = (ctypes.addressof(head), settings.ctypes.data), own.store.local._contents.sweep
    for _ in range(steps):
        sweep(as_change=False)
        pass_time(*at)
    close(seen(own), before * (1 - 1e-6) ** steps)
    assert own.stats().bytes - size < 230_000
    assert contents(own)["history"].nbytes < 230_000


# With the rest


def test_lookups_change_nothing_and_agree():
    own = train(adamw(), 100)
    before, known = contents(own), own.keys()
    rows = own.lookup(known)
    same(seen(own, known), rows)
    same(own.lookup([ROWS - 1]), np.zeros((1, 4)))
    bag = gt.DynamicEmbeddingBag(4, table=own, combiner="mean")
    close(bag(torch.tensor(known[None])).detach(), rows.mean(0, keepdims=True))
    same(gt.to_static(gt.DynamicEmbedding(4, table=own))(torch.tensor(known)), rows)
    model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(4, table=own)])
    same(gk.to_static(model)(known), rows)
    same(gt.DynamicEmbedding(4, table=own).all_rows()[1].detach(), rows)
    own.state(known)
    same(contents(own), before)


@pytest.mark.slow
def test_a_large_lookup_of_mixed_fields():
    late, lazy = train(adamw(dim=64), 50), table(16, catch_up=False)
    layer = gt.DynamicFeatures({"a": gp.Field(table=late), "b": gp.Field(table=lazy)})
    ids = np.random.default_rng(0).integers(ROWS, size=50_000)
    same(layer({"a": ids, "b": ids}).detach(), np.hstack([seen(late)[ids], seen(lazy)[ids]]))


@pytest.mark.slow
@pytest.mark.parametrize("front", ["torch", "traced"])
def test_processors_windows_and_skipped_steps(front):
    def processors():
        return [gp.SkipNonFinite(), gp.Accumulate(3), gp.AdaptiveClip(0.02)]

    own = table()
    rig = make(front, processors(), {"t": own}, "AdamW", 0.02, weight_decay=0.5)
    dense = make(front, processors(), {"t": seen(own)}, "AdamW", 0.02, weight_decay=0.5)
    if front != "torch":  # Keras takes a plain matrix's units by column.
        parts = {"t": Stock(seen(own))}
        dense = make(front, processors(), parts, "AdamW", 0.02, weight_decay=0.5, lazy=False)
    for step, (ids, grads) in enumerate(batches(0, 240, 4)):
        grads = grads * (np.nan if step % 17 == 3 else 1)
        rig.step(t=(ids, grads))
        dense.step(t=densified(ids, grads) if front == "torch" else (ids, grads))
    close(seen(own), dense["t"], 0, 1e-5)


@pytest.mark.parametrize("kind", ["strings", "function"])
def test_first_values_that_python_makes(kind):
    options = {"initializer": lambda ids: np.outer(ids % 7, [0.1, -0.1, 0.2, 0])}
    own = adamw(**options if kind == "function" else {})
    names = IDS if kind == "function" else np.array([f"id {i}" for i in IDS], object)
    dense = Dense(adamw(), **ADAMW)
    dense.weight.data = torch.tensor(seen(own, names))
    for ids, grads in batches(0, 200, 4):
        own.apply_gradients(names[ids], grads), dense.step(ids, grads)
    close(seen(own, names), dense.rows, 0, 1e-5)


def test_admission_eviction_and_upsert():
    """A gradient that is not admitted counts as zero, and an evicted id as never seen."""
    own = adamw(min_count=2, max_rows=25)
    dense, untouched = Dense(own, **ADAMW), Dense(own, **ADAMW)
    for step, (ids, grads) in enumerate(batches(0, 400, 4, size=3)):
        before = own.keys()
        own.apply_gradients(ids, grads)
        dense.step(ids, grads * np.isin(ids, own.keys())[:, None]), untouched.step(ids, 0 * grads)
        gone = np.setdiff1d(before, own.keys())
        dense.weight.data[gone] = untouched.weight.data[gone]
        for name in ("exp_avg", "exp_avg_sq"):
            dense.optimizer.state[dense.weight][name][gone] = 0
        if step % 50 == 49:
            chosen = [*own.keys()[-2:], ROWS - 1 - step // 50]
            own.upsert(chosen, np.ones((3, 4)))
            dense.weight.data[chosen] = 1
        close(seen(own), dense.rows, 0, 1e-5)
    assert own.stats().evictions > 20


@pytest.mark.filterwarnings("ignore:A table holds another", "ignore:Two optimizers")
def test_another_optimizer_goes_on_from_the_caught_up_rows():
    own = table()
    dense = Dense(own)
    for seed, (kind, settings) in enumerate([TORCH[0], TORCH[7], TORCH[9], TORCH[2]]):
        rig = make("torch", [], {"t": own}, kind, 0.01, **settings)
        dense.optimizer = getattr(torch.optim, kind)([dense.weight], lr=0.01, **settings)
        for given in batches(seed, 70, 4):
            rig.step(t=given), dense.step(*given)
        known = own.keys()
        close(own.lookup(known), dense.rows[known], 0, 2e-3 if seed == 3 else 1e-5)


# Saving


@pytest.mark.parametrize("front", ["torch", "traced"])
def test_resuming_by_the_frameworks_own_calls(front, tmp_path):
    first, second = (make(front, [], {"t": table()}, "AdamW", 0.01) for _ in range(2))
    for given in batches(0, 100, 4):
        first.step(t=given)
    first.save(tmp_path)
    second.step(t=given), second.load(tmp_path)
    for given in batches(1, 40, 4):
        first.step(t=given), second.step(t=given)
    same(second.everything(), first.everything())


def test_a_keras_file_keeps_the_option(tmp_path):
    own = train(adamw(), 70)
    model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(4, table=own)])
    model.save(tmp_path / "model.keras")
    same(contents(keras.saving.load_model(tmp_path / "model.keras").layers[0].table), contents(own))


def test_incremental_saves_resume_bit_for_bit_across_eras(tmp_path):
    own = adamw()
    for seed in range(7):
        train(own, 450, seed=seed, size=1).save(tmp_path, incremental=True)
        loaded = gp.Table.load(tmp_path)
        same(contents(loaded), contents(own))
    copies = loaded, copy.deepcopy(own), pickle.loads(pickle.dumps(own))
    train(own, 1100, *copies, size=1)
    for other in copies:
        same(contents(other), contents(own))


def test_every_way_to_load_shows_the_caught_up_rows(tmp_path):
    own = train(adamw(), 100)
    own.save(tmp_path / "t")
    known = own.keys()
    rows_only = gp.Table.load(tmp_path / "t", state=False)
    same(seen(rows_only), seen(own))
    assert rows_only.state(known) == {}
    lazy = gp.Table.load(tmp_path / "t", catch_up=False)
    same(lazy.lookup(known), own.lookup(known))
    same(lazy.state(known), own.state(known))
    assert main(["export", str(tmp_path / "t"), str(tmp_path / "rows.npz")]) == 0
    same(np.load(tmp_path / "rows.npz")["rows"], own.lookup(known))


def test_a_lazy_table_can_begin_to_catch_up(tmp_path):
    lazy = train(adamw(catch_up=False), 50)
    lazy.save(tmp_path)
    own, dense = gp.Table.load(tmp_path, catch_up=True), Dense(lazy, **ADAMW)
    moments = {
        gt.training.formulas.STATE_KEYS[k]: torch.tensor(v) for k, v in lazy.state(IDS).items()
    }
    dense.optimizer.state[dense.weight] = {"step": torch.tensor(50.0), **moments}
    close(seen(train(own, 100, dense)), dense.rows, 0, 1e-5)


@pytest.mark.parametrize("saved_late", [True, False])
def test_a_save_after_changing_the_option_does_not_build_on_the_old_rows(saved_late, tmp_path):
    train(adamw(catch_up=saved_late), 80).save(tmp_path)
    own = train(gp.Table.load(tmp_path, catch_up=not saved_late), 2)
    own.save(tmp_path, incremental=True)
    same(contents(gp.Table.load(tmp_path)), contents(own))


@pytest.mark.parametrize("kind", ["AdamOptimizer", "MomentumOptimizer"])
def test_graph_mode(kind):
    v1, own = tf.compat.v1, table()
    with tf.Graph().as_default(), v1.Session() as session:
        ids, grads = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float32, [None, 4])
        layer, dense = gk.DynamicEmbedding(4, table=own), tf.Variable(seen(own))
        ours, stock = (getattr(v1.train, kind)(0.01, 0.9) for _ in range(2))
        steps = [
            DynamicEmbeddingOptimizer(ours).minimize(tf.reduce_sum(layer(ids) * grads)),
            stock.minimize(tf.reduce_sum(tf.one_hot(ids, ROWS) @ dense * grads)),
        ]
        session.run(v1.global_variables_initializer())
        for given in batches(0, 100, 4):
            session.run(steps, dict(zip((ids, grads), given, strict=True)))
        close(seen(own), session.run(dense), 0, 1e-5)


def test_shared_tables_bags_and_blank_columns():
    """A table that a batch reads nothing from has had an update, as a dense one would."""
    fields = {"a": 4, "b": gp.Field(share="a", combiner="mean"), "c": 4}
    layer = gt.DynamicFeatures(fields, catch_up=True, seed=0)
    dense = {name: Dense(layer.tables[name], **ADAMW) for name in "ac"}
    optimizer = gt.Optimizer(torch.optim.AdamW(layer.parameters(), **ADAMW), model=layer)
    for step, (ids, grads) in enumerate(batches(0, 60, 4, size=3)):
        blank = step % 3 > 0
        rows = layer({"a": ids[:1], "b": [ids[1:].tolist()], "c": [None if blank else 5]})
        rows.backward(torch.tensor(grads.reshape(1, -1)))
        optimizer.step(), optimizer.zero_grad()
        dense["a"].step(ids, np.stack([grads[0], grads[1] / 2, grads[1] / 2]))
        dense["c"].step([5], grads[2:] * (not blank))
    for name, stock in dense.items():
        close(seen(layer.tables[name]), stock.rows, 0, 1e-5)


def folder_size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("served_late", [True, False])
@pytest.mark.parametrize(
    "rule",
    [
        gp.rules.Adam(0.01),
        gp.rules.Adam(lambda step: 0.01 / (1 + step / 500), weight_decay=0.05),
        gp.rules.SGD(0.01, momentum=0.9, weight_decay=0.005),
        gp.rules.SGD(0.01, weight_decay=0.05),
    ],
)
def test_a_follower_serves_the_trainers_values(rule, served_late, tmp_path):
    own, served = table(16, rule=rule), table(16, catch_up=served_late)
    own.upsert(np.arange(ROWS, 20_000), np.ones((20_000 - ROWS, 16)))
    rig = make("torch", [], {"t": own})
    saver = rig.checkpoints(tmp_path, keep=None)
    follower = make("torch", [], {"t": served}).checkpoints(tmp_path, serving=True)
    saver.save(0), follower.restore()
    whole, head = folder_size(tmp_path), served.store.local._contents.head
    for version, steps in enumerate([1, 5, 200, 30, 3, 900, 1100, 7, 7, 40], 1):
        train(own, steps, seed=version, size=2).remove([version])
        size, known = folder_size(tmp_path), own.keys()
        expected = own.lookup(known)
        saver.save(version, wait=False)
        train(own, 2, seed=99), saver.wait()
        swings = getattr(rule, "momentum", 0) and version < 5  # Decay sets all rows moving.
        assert swings or folder_size(tmp_path) - size < whole / 7
        if version not in (4, 8):
            assert follower.restore() == version
            same(served.keys(), known)
            close(served.lookup(known), expected, 1e-5, 1e-6)
            # Shrinking all rows in place could not be undone, so a table without a history is new.
            in_place = version >= 6 and (served_late or not rule.weight_decay)
            assert not in_place or served.store.local._contents.head is head
            head = served.store.local._contents.head
    assert served.state(known) == {}


def test_a_background_save_holds_the_rows_that_an_era_rewrites(tmp_path):
    own = train(adamw(), 2 * ERA, size=1)
    before = contents(own)
    request = CaptureRequest(None, None, lambda *_: True, 1 << 24, False, True, False)
    capture = own.store.local.capture(request)
    own.apply_gradients([], [])
    assert (contents(own)["stamps"] != before["stamps"]).sum() > 10
    parts = [chunk.arrays for chunk in capture.chunks() if chunk.content == "rows"]
    order = np.argsort(np.concatenate([part["ids"] for part in parts]))
    for name in ("rows", "state", "stamps"):
        same(np.concatenate([part[name] for part in parts])[order], before[name])


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, header: arrays.pop("history"),
        lambda arrays, header: arrays.pop("stamps"),
        lambda arrays, header: arrays.update(history=arrays["history"][:-1]),
        lambda arrays, header: arrays["stamps"].fill(-1),
        lambda arrays, header: arrays["stamps"].fill(11),
        lambda arrays, header: header["history"].update(form=3),
        lambda arrays, header: header["history"].update(form=9),
        lambda arrays, header: header["history"].update(now=-1),
        lambda arrays, header: header["slots"][0].update(wide=False),
    ],
)
def test_a_damaged_history_is_refused(damage):
    own = train(adamw(), 10)
    before, arrays = contents(own), contents(own)
    damage(arrays, header := decode_json(arrays["header"]))
    with pytest.raises(ValueError, match="Nothing was changed"):
        own.store.restore({**arrays, "header": encode_json(header)})
    same(contents(own), before)


# Refusals


@pytest.mark.parametrize(
    ("front", "kind", "settings", "remedy"),
    [
        ("torch", "Adam", {"weight_decay": 0.1}, "Use AdamW"),
        ("torch", "Adagrad", {"weight_decay": 0.1}, "weight_decay=0"),
        ("torch", "Adam", {"betas": (0.9, 0.8)}, "Raise the second"),
        ("torch", "RMSprop", {}, "rule=gp.rules.Adam"),
        ("eager", "Lion", {}, "rule=gp.rules.Adam"),
        ("eager", "Adam", {"beta_2": 0.5}, "Raise the second"),
    ],
)
def test_optimizers_with_no_closed_form(front, kind, settings, remedy):
    def step(own):
        make(front, [], {"t": own}, kind, 0.1, **settings).step(t=([1], [[1.0] * 4]))

    with pytest.raises(ValueError, match=f"catch_up=True.*{remedy}"):
        step(table())
    step(own := adamw())
    assert len(own) == 1


def test_a_setting_that_loses_its_closed_form_changes_nothing():
    rig = make("torch", [], {"t": table(), "w": [0.0]}, "Adam", 0.1)
    rig.step(t=([1], [[1.0] * 4]), w=[1.0])
    before, rig.optimizer.param_groups[0]["weight_decay"] = rig.everything(), 0.1
    with pytest.raises(ValueError, match="Use AdamW"):
        rig.step(t=([1], [[1.0] * 4]), w=[1.0])
    same(rig.everything(), before)


def test_tables_that_cannot_catch_up():
    for rule in (gp.rules.Ftrl(0.1), gp.rules.RowwiseAdagrad(0.1, weight_decay=0.1)):
        with pytest.raises(ValueError, match="pass catch_up=False"):
            table(rule=rule)
    with pytest.raises(ValueError, match="ShardedTable"):
        gp.RedisTable("redis://127.0.0.1:1", "t", 4, catch_up=True)
    with pytest.raises(TypeError, match="True or False"):
        table(catch_up="no")
