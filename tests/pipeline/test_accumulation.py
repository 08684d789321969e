"""Accumulation and loss scaling."""

import numpy as np
import pytest
import torch
from rig import Stock, close, make, same, zeros_table

import gradpipe as gp
from gradpipe.torch.training.optimizer_state import LAYOUT, unpacked

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
INF, NAN = float("inf"), float("nan")


def test_pieces_are_weighted(front):
    rig = make(front, [gp.Accumulate(3)], {"w": [0], "t": zeros_table()})
    assert rig.step(1, w=[4], t=([1], [4])).reason == "accumulating"
    rig.step(0, w=[NAN], t=([2], [NAN]))
    assert rig.step(3, w=[0], t=([1], [0])).applied
    assert (rig["w"], rig.rows("t", [1]), list(rig["t"].keys())) == (-1, -1, [1])


@pytest.mark.parametrize("processors", [[], [gp.Accumulate(2)]])
def test_a_total_weight_of_zero_applies_nothing(front, processors):
    rig = make(front, processors, {"w": [1]}, "AdamW", weight_decay=0.5)
    rig.step(0, w=[NAN])
    assert rig.step(0, w=[1]).reason == "zero weight"
    assert (rig["w"], rig.optimizer.updates) == (1, 0)


def test_sum_ignores_weights(front):
    rig = make(front, [gp.Accumulate(2, "sum")])
    rig.step(5, w=[1])
    rig.step(7, w=[2])
    assert rig["w"] == -3


def test_a_later_clip_sees_the_mean(front):
    rig = make(front, [gp.Accumulate(3), gp.ValueClip(2)])
    for gradient in (10, -8, 1):
        rig.step(w=[gradient])
    close(rig["w"], [-1])


def test_decay_counts_applied_updates(front):
    rig = make(front, [gp.Accumulate(3)], {"w": [1]}, "AdamW", 0.1, weight_decay=0.5)
    for _ in range(3):
        rig.step(w=[0])
    close(rig["w"], [0.95])


def test_flush(front):
    rig = make(front, [gp.Accumulate(4)], {"w": [0], "t": zeros_table()})
    for _ in range(6):
        rig.step(w=[1], t=([3], [1]))
    rig.optimizer.flush()
    assert rig.last.applied
    rig.optimizer.flush()
    assert rig.last.reason == "nothing to flush"
    assert (rig["w"], rig.rows("t", [3]), rig.optimizer.updates) == (-2, -2, 2)


def test_rate_halved_after_each_update(front):
    rig = make(front, [gp.Accumulate(4)])
    for _ in range(8):
        rig.step(w=[1])
        rig.set_rate(0.5**rig.optimizer.updates)
    assert (rig["w"], rig.optimizer.updates) == (-1.5, 2)


@pytest.mark.parametrize("stock", [False, True])
def test_sparse_windows(front, stock):
    rig = make(
        front, [gp.Accumulate(2)], {"e": Stock(np.zeros((10, 1))) if stock else zeros_table()}
    )
    for window in (0, 1):
        rig.step(e=([1, 5], [2, 4]))
        same(rig.rows("e", [1, 5, 9])[:, 0], np.array([-1, -3, -3]) * window)
        rig.step(e=([5, 9], [2, 6]))
    same(rig.rows("e", [1, 5, 9])[:, 0], [-2, -6, -6])


def test_nothing_table_sized_is_held(framework):
    rig = make(framework, [gp.Accumulate(3)], {"e": Stock(np.zeros((100_000, 4)))})
    rig.step(e=([1, 5, 5], np.ones((3, 4))))
    if framework == "torch":
        held = unpacked(
            rig.optimizer.state_dict()["gradpipe"], rig.optimizer._workers, torch.device("cpu")
        )
        del held[LAYOUT]  # The parameters' names.
    else:
        held = rig.optimizer._core.memory.save()
    assert max(np.asarray(value).size for value in held.values()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_missing_in_some_pieces_is_zero_and_in_all_stays_missing(front, order):
    parts = {"a": [0], "b": [0], "m": np.zeros((2, 2)), "never": [1], "t": zeros_table()}
    rig = make(front, [gp.Accumulate(2)], parts, weight_decay=0.5)
    rig.step(a=[0])  # So that the graph without the others is traced first.
    rig.step(a=[0])
    for piece in [{"a": [2]}, {"a": [2], "b": [4], "m": np.ones((2, 2)), "t": ([1], [6])}][::order]:
        rig.step(**piece)
    rig.step(a=[0])
    rig.step(a=[0])
    assert (rig["a"], rig["b"], rig["never"], rig.rows("t", [1])) == (-1, -2, 1, -3)
    same(rig["m"], np.full((2, 2), -0.5))
    assert rig["t"].stats().updates == 1


def test_an_infinity_reaches_no_later_window(front):
    rig = make(front, [gp.Accumulate(2), gp.SkipNonFinite()], {"w": [0], "t": zeros_table()})
    reasons = [rig.step(w=[g], t=([1], [g])).reason for g in (INF, 1, 1, 3)]
    assert reasons == ["accumulating", "non-finite", "accumulating", None]
    assert (rig["w"], rig.rows("t", [1])) == (-2, -2)


def test_removing_accumulate_mid_window_raises(front):
    rig = make(front, [gp.Accumulate(2)])
    rig.step(w=[1])
    rig.optimizer.processors.clear()
    with pytest.raises(RuntimeError, match=r"call flush\(\) first"):
        rig.step(w=[1])


@pytest.fixture(params=["torch", "torch, unscaled first", "eager", "traced"])
def scaled(request):
    def build(processors):
        parts = {"t": zeros_table(), "w": [0]}
        rig = make(request.param.split(",")[0], processors, parts, loss_scale=1024)
        rig.unscale_first = "," in request.param
        return rig

    return build


def test_processors_see_unscaled_gradients(scaled):
    rig = scaled([gp.GlobalNormClip(1)])
    assert rig.step(t=([1], [3]), w=[4]).global_norm == pytest.approx(5)
    close([rig.rows("t", [1])[0], rig["w"]], [[-0.6], [-0.8]])


@pytest.mark.slow
@pytest.mark.parametrize(("row", "dense", "culprit"), [(INF, 1, "t"), (1, INF, "w"), (NAN, 1, "t")])
def test_an_overflow_anywhere_skips_everything(scaled, row, dense, culprit):
    rig = scaled([gp.CheckGradient()])
    assert rig.step(t=([1], [row]), w=[dense]).reason == "overflow"
    assert (len(rig["t"]), rig["w"], rig.loss_scale()) == (0, 0, 512)
    assert rig.optimizer.health()[rig.name(culprit)].skips == 1
    assert rig.step(t=([1], [1]), w=[1]).applied
    assert (rig.rows("t", [1]), rig["w"]) == (-1, -1)


def test_an_overflow_discards_its_window_at_the_normal_end(scaled):
    rig = scaled([gp.CheckGradient(), gp.Accumulate(3)])
    reasons = [rig.step(t=([1], [g]), w=[1]).reason for g in (1, INF, 1, 1, 2, 3)]
    assert reasons == ["accumulating"] * 2 + ["overflow"] + ["accumulating"] * 2 + [None]
    close([rig.rows("t", [1])[0], rig["w"]], [[-2], [-1]])


@pytest.mark.parametrize("front", ["eager", "traced"])
def test_the_keras_loss_scale_doubles_after_a_run_without_overflow(front):
    import keras

    import gradpipe.tensorflow as gk

    rig, scales = make(front), []
    inner = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 8.0, 3)
    rig.optimizer = gk.Optimizer(inner)
    for gradient in (1, 1, 1, 1, INF, 1, 1, 1):
        rig.step(w=[gradient])
        scales.append(rig.loss_scale())
    assert (scales, rig["w"]) == ([8, 8, 16, 16, 8, 8, 8, 16], -7)


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
def test_a_long_window_merges_each_row_a_few_times_and_resumes_exactly(
    framework, stock, monkeypatch, tmp_path
):
    """Merging at every step would make the cost grow with the square of the window's length."""
    from gradpipe.pipeline import window
    from gradpipe.pipeline.joined import window as window_of_tables

    counted = Counted(window.is_worth_merging)
    monkeypatch.setattr(window, "is_worth_merging", counted)
    monkeypatch.setattr(window_of_tables, "is_worth_merging", counted)

    def build():
        part = Stock(np.zeros((400_000, 1))) if stock else zeros_table(seed=0)
        return make(framework, [gp.Accumulate(200), gp.GlobalNormClip(0.5)], {"e": part})

    rng, expected = np.random.default_rng(0), np.zeros(400_000)
    steps = [(rng.integers(400_000, size=2000), rng.normal(size=2000)) for _ in range(200)]
    whole, resumed = build(), build()
    for number, given in enumerate(steps):
        if number == 150:
            whole.save(tmp_path)
        norm = whole.step(e=given).global_norm
        np.add.at(expected, *given)
    resumed.load(tmp_path)
    for given in steps[150:]:
        resumed.step(e=given)
    everything = np.arange(400_000)
    close(whole.rows("e", everything)[:, 0], -0.5 * expected / np.linalg.norm(expected), 1e-4)
    same(resumed.rows("e", everything), whole.rows("e", everything))
    assert resumed.last.global_norm == norm
    assert framework != "torch" or 0 < sum(counted.results) < 5


class Counted:
    def __init__(self, function):
        self.function, self.results = function, []

    def __call__(self, *arguments):
        self.results.append(self.function(*arguments))
        return self.results[-1]
