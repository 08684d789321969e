"""Each processor on known answers, on every front end."""

import logging
import re

import numpy as np
import pytest
from rig import Stock, close, make, same, zeros_table
from user_processors import SkipSpikes

import gradpipe as gp

INF, NAN = float("inf"), float("nan")

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
TWICE = ([2, 2], [[1.5, 0], [1.5, 0]])


@pytest.fixture(params=["table", "stock"])
def sparse(request):
    return lambda dim=1: (
        zeros_table(dim) if request.param == "table" else Stock(np.zeros((10, dim)))
    )


def test_global_norm_sums_repeated_ids_first(front, sparse):
    rig = make(front, [gp.GlobalNormClip(1)], {"e": sparse(2), "w": [0]})
    assert rig.step(e=TWICE, w=[4]) == gp.Step(True, None, 5.0)
    close(rig.rows("e", [2]), [[-0.6, 0]])
    close(rig["w"], [-0.8])


def test_value_clip_sums_repeated_ids_first(front, sparse):
    rig = make(front, [gp.ValueClip(2)], {"e": sparse(2), "w": [0]})
    assert rig.step(e=TWICE, w=[4]).global_norm is None
    same(rig.rows("e", [2]), [[-2, 0]])
    same(rig["w"], [-2])


def test_layer_called_twice_updates_each_row_once(front, sparse):
    rig = make(front, parts={"e": sparse()}, momentum=0.5)
    rig.step(e=[([7], [1]), ([7, 8, 7], [1, 1, 1])])
    same(rig.rows("e", [7, 8]), [[-3], [-1]])


@pytest.mark.slow
def test_empty_batch_passes_every_processor(front, sparse):
    processors = [
        *(gp.FilterNoneGrad(), gp.RequireGradients(), gp.CheckGradient(), gp.SkipNonFinite()),
        *(gp.Accumulate(1), gp.AllReduce(), gp.MapGradient(lambda g: g + 1), gp.TrainOnly("e")),
        *(gp.ScaleGradient(("e.*", 2)), gp.ValueClip(), gp.NormClip(1), gp.GlobalNormClip(1)),
        *(gp.AdaptiveClip(0.1), gp.AutoClip(), gp.PrintGradient(), gp.SummaryGradient()),
    ]
    rig = make(front, processors, {"e": sparse(2)}, "AdamW")
    assert rig.step(e=([], [])) == gp.Step(True, None, 0.0)
    assert not rig.rows("e", list(range(10))).any()


def test_extreme_ids_are_different_rows(front):
    ids = [0, -1, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]
    rig = make(front, [gp.Accumulate(1)], {"t": zeros_table()})
    rig.step(t=(ids, range(1, 7)))
    same(rig["t"].keys(), sorted(ids))
    same(rig.rows("t", ids)[:, 0], -np.arange(1, 7))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e20, 3e38])
@pytest.mark.parametrize("clip", [gp.GlobalNormClip, gp.NormClip])
def test_large_finite_gradients_do_not_overflow(front, size, clip):
    rig = make(front, [gp.SkipNonFinite(), clip(1)], {"w": np.zeros(100), "t": zeros_table(100)})
    rig.step(w=np.full(100, size))
    rig.step(t=([5], np.full(100, size)))
    close(rig["w"], np.full(100, -0.1), rtol=1e-4)
    close(rig.rows("t", [5])[0], np.full(100, -0.1), rtol=1e-4)


def test_clips_are_exact_under_the_limit(front):
    gradient = np.random.default_rng(0).normal(size=7).astype(np.float32)
    rig = make(
        front, [gp.GlobalNormClip(99), gp.NormClip(99), gp.ValueClip(99)], {"w": np.zeros(7)}
    )
    rig.step(w=gradient)
    same(rig["w"], -gradient)


def test_skip_non_finite_with_a_halving_rate(front):
    rig, rate, steps = make(front, [gp.SkipNonFinite()]), 1.0, []
    for gradient in (1, INF, 1):
        steps.append(rig.step(w=[gradient]))
        rate /= 2 if steps[-1].applied else 1
        rig.set_rate(rate)
    assert [step.reason for step in steps] == [None, "non-finite", None]
    same(rig["w"], [-1.5])


def test_skip_non_finite_raises_past_its_limit(front):
    rig = make(front, [gp.SkipNonFinite(2)])
    for gradient in (NAN, NAN, 1, NAN, NAN):
        rig.step(w=[gradient])
    with pytest.raises((FloatingPointError, *rig.errors), match=r"more than 2 steps.* w.weight"):
        rig.step(w=[NAN])
    same(rig["w"], [-1])


def test_check_gradient_names_the_parameter_and_changes_nothing(front):
    rig = make(front, [gp.CheckGradient()], {"t": zeros_table(), "w": [0]}, "Adam")
    rig.step(t=([1], [1]), w=[1])
    before = rig.everything()
    with pytest.raises((FloatingPointError, *rig.errors), match=f"gradient of {rig.name('t')} has"):
        rig.step(t=([1, 2], [1, NAN]), w=[1])
    same(rig.everything(), before)


@pytest.mark.slow
def test_freeze_keeps_weights_and_moments_and_leaves_the_norm(front):
    parts = {"encoder": [1.0], "encoder2": [1.0], "t": zeros_table()}
    rig = make(front, [gp.GlobalNormClip(99)], parts, "AdamW", 0.1)
    grads = {"encoder": [3], "encoder2": [4], "t": ([1], [12])}
    for _ in range(5):
        assert rig.step(**grads).global_norm == 13
    before = rig.everything()
    rig.optimizer.processors.insert(0, gp.Freeze(["encoder", "t"]))
    for _ in range(100):
        assert rig.step(**grads).global_norm == 4
    after = rig.everything()
    same({name: after[name] for name in ("encoder", "t")}, {n: before[n] for n in ("encoder", "t")})
    assert after["encoder2"] < before["encoder2"]
    kept = [k for k, v in after["optimizer"].items() if v.any() and v == before["optimizer"][k]]
    # Its two moments, and Keras's rate or PyTorch's step counts of it and of the table.
    assert len(kept) == (4 if front == "torch" else 3)


def test_train_only_matches_whole_name_parts(front):
    rig = make(front, [gp.TrainOnly("layer1")], {"layer1": [0], "layer10": [0]})
    rig.step(layer1=[1], layer10=[1])
    assert (rig["layer1"], rig["layer10"]) == (-1, 0)


def test_patterns_that_match_nothing(framework):
    with pytest.raises(
        ValueError, match=r'Freeze\("encodr"\) matches no parameter.*Nearest: encoder'
    ):
        make(framework, [gp.Freeze("encodr")], {"decoder": [0], "encoder": [0]}).step(encoder=[1])
    for processor in (gp.ValueClip(regex="w"), gp.ScaleGradient([(".*t", 2), ("w", 0.1)])):
        with pytest.raises(ValueError, match=r'\("w"\) matches no parameter.*Nearest: w.weight'):
            make(framework, [processor]).step(w=[1])


def test_scale_gradient_first_match_wins_and_zero_drops(front, caplog):
    scale = gp.ScaleGradient([("a.*", 2), ("[ab].*", 0)])
    with caplog.at_level(logging.INFO, "gradpipe"):
        rig = make(front, [scale], {"a": [0], "b": [1], "c": [0]}, weight_decay=0.5)
        rig.step(a=[1], b=[1], c=[1])
    assert (rig["a"], rig["b"], rig["c"]) == (-2, 1, -1)
    assert f"{rig.name('a')} is multiplied by 2" in caplog.text


def test_map_gradient(front):
    table = gp.Table(1, initializer=3.0)
    processors = [
        gp.MapGradient(lambda g, var: g + var, "[at].*"),
        gp.MapGradient(lambda g: None, "b.*"),
    ]
    rig = make(front, processors, {"a": [2], "b": [5], "t": table})
    rig.step(a=[1], b=[1], t=([4, 4], [1, 1]))
    assert (rig["a"], rig["b"], rig.rows("t", [4])) == (-1, 5, -2)


def test_a_mapped_weight_is_not_overwritten_by_a_later_clip(front):
    rig = make(front, [gp.MapGradient(lambda g, var: var), gp.GlobalNormClip(1)], {"w": [4]})
    rig.step(w=[0])
    same(rig["w"], [3])


def test_map_gradient_must_keep_the_shape(front):
    rig = make(front, [gp.MapGradient(lambda g: g[:, :1])], {"t": zeros_table(4)})
    with pytest.raises(ValueError, match="changed the gradient of t"):
        rig.step(t=([1], [1, 1, 1, 1]))
    assert len(rig["t"]) == 0


def test_missing_gradients(front):
    parts = {"a": [0], "b": [0]}
    rig = make(front, [gp.FilterNoneGrad(), gp.RequireGradients()], parts)
    with pytest.warns(UserWarning, match=f"No gradient for {rig.name('b')}") as caught:
        rig.step(a=[1])
        rig.step(a=[1])
    assert len(caught) == 1
    strict = make(front, [gp.RequireGradients()], parts)
    with pytest.raises(ValueError, match=f"No gradient for {rig.name('b')}. Usual causes"):
        strict.step(a=[1])
    assert strict["a"] == 0


def test_adaptive_clip_is_per_unit(front):
    matrix, grad = np.array([[3.0, 4.0], [0.0, 0.0]]), np.array([[6.0, 8.0], [0.0, 1.0]])
    table = zeros_table(2)
    table.upsert([0, 1], matrix)
    flip = (lambda x: x) if front == "torch" else np.transpose  # Keras's output units come last.
    rig = make(
        front, [gp.AdaptiveClip(0.1, eps=2)], {"w": flip(matrix), "t": table, "e": Stock(matrix)}
    )
    rig.step(w=flip(grad), t=([0, 1], grad), e=([0, 1], grad))
    for result in (flip(rig["w"]), rig.rows("t", [0, 1]), rig["e"]):
        close(result, matrix - [[0.3, 0.4], [0, 0.2]])


def test_auto_clip_follows_numpy_percentile_over_its_window(front):
    rig, history, expected = make(front, [gp.AutoClip(30, window=4)]), [], 0
    for norm in (5, 1, 9, 3, 7, 8, 2, 10):
        history.append(norm)
        expected -= min(norm, np.percentile(history[-4:], 30))
        assert rig.step(w=[norm]).global_norm == norm
        close(rig["w"], [expected])


@pytest.mark.parametrize("bad", [NAN, INF])
def test_auto_clip_does_not_record_a_norm_that_is_not_finite(front, bad):
    rig = make(front, [gp.AutoClip(50, window=3)], {"w": [0], "lost": [0]})
    for grads in ({"w": [2]}, {"lost": [bad]}, {"lost": [bad]}, {"w": [6]}):
        rig.step(**grads)
    close(rig["w"], [-2 - 4])  # The median of 2 and 6.


def test_print_gradient(front, capsys):
    rig = make(front, [gp.PrintGradient("w.*", every=2)], {"w": np.zeros(25), "b": [0]})
    for _ in range(3):
        rig.step(w=np.full(25, -2), b=[1])
    line = f"{rig.name('w')}: shape (25,), mean -2, rms 2, [{' '.join(['-2'] * 20)} ...]"
    assert capsys.readouterr().out.splitlines() == [f"update 0 {line}", f"update 2 {line}"]


def test_a_users_processor_with_state(front, tmp_path):
    first, second = (make(front, [SkipSpikes()], {"w": [0, 0]}) for _ in range(2))
    assert first.step(w=[3, 1]).applied
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.step(w=[300, 1]).reason == "spike"
    same(second["w"], [-1, 1])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_clip_may_come_before_the_check(framework):
    rig = make(framework, [gp.ValueClip(), gp.SkipNonFinite()])
    assert [rig.step(w=[value]).applied for value in (np.inf, np.nan)] == [True, False]
    assert rig["w"] == -1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gp.GlobalNormClip(-1), "global_norm is -1"),
        (lambda: gp.ValueClip(NAN), "limit is nan"),
        (lambda: gp.NormClip("1"), "not a number"),
        (lambda: gp.Accumulate(0), "steps is 0"),
        (lambda: gp.Accumulate(2, "max"), "'mean', 'sum'"),
        (lambda: gp.AutoClip(101), "at most 100"),
        (lambda: gp.AllReduce(compression="int8"), "'fp16', 'bf16'"),
        (lambda: gp.Freeze("("), "not a valid regex"),
        (lambda: gp.ScaleGradient([1, 2]), "Pass (regex, factor)"),
        (lambda: gp.MapGradient(3), "Pass a function"),
        (lambda: make("torch", [gp.ValueClip]), "Call it: ValueClip(...)"),
        (lambda: make("torch", [gp.AllReduce(), gp.AllReduce()]), "listed twice"),
        (lambda: make("torch").step(weight=-1, w=[1]), "weight is -1"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        build()
