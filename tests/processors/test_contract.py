"""What every processor must do, on NumPy and on each framework, and how they are extended."""

import copy
import inspect
import json
from dataclasses import dataclass

import keras
import numpy as np
import pytest
from rig import Stock, close, make, same, zeros_table

import gradpipe as gp
import gradpipe.keras as gk

EXAMPLES = [
    gp.Accumulate(2),
    gp.AdaptiveClip(0.3),
    gp.AllReduce(),
    gp.AutoClip(30, 3),
    gp.CheckGradient(),
    gp.FilterNoneGrad(),
    gp.Freeze("w"),
    gp.GlobalNormClip(1.5),
    gp.MapGradient(abs),
    gp.NormClip(1.5),
    gp.PrintGradient(),
    gp.RequireGradients(),
    gp.ScaleGradient([("w.*", -2), ("t.*", 3)]),
    gp.SkipNonFinite(),
    gp.SummaryGradient(),
    gp.TrainOnly(["w", "t"]),
    gp.ValueClip(0.5),
]
every = pytest.mark.parametrize("processor", EXAMPLES, ids=lambda p: type(p).__name__)
START = {"w": np.array([1.0, -2]), "e": np.arange(10.0).reshape(5, 2), "t": np.ones((5, 2))}


def batches(count=4):
    rng = np.random.default_rng(0)
    return [
        {"w": rng.normal(size=2)}
        | {n: (rng.integers(5, size=4), rng.normal(size=(4, 2))) for n in "et"}
        for _ in range(count)
    ]


def densified(grads):
    result = dict(grads)
    for name in "et":
        if isinstance(grads.get(name), tuple):
            result[name] = np.zeros((5, 2))
            np.add.at(result[name], *grads[name])
    return result


def test_every_built_in_processor_is_among_the_examples():
    found = [getattr(gp, name) for name in gp.__all__]
    kinds = {k for k in found if inspect.isclass(k) and issubclass(k, gp.GradientProcessor)}
    assert kinds - {gp.GradientProcessor} == set(map(type, EXAMPLES))


@every
def test_sparse_equals_dense_and_the_input_stays_as_it_was(processor):
    states = {}, {}
    for grads in batches():
        given = copy.deepcopy(grads)
        sparse = gp.process([processor], given, weights=START, state=states[0])
        dense = gp.process([processor], densified(grads), weights=START, state=states[1])
        same(densified(given), densified(grads))
        assert sparse.keys() == dense.keys()
        for name, value in densified(sparse).items():
            close(value, dense[name])
    assert sparse


@pytest.mark.slow
@every
def test_a_framework_gives_what_numpy_does(processor, every_front):
    parts = {"w": START["w"], "e": Stock(START["e"]), "t": gp.Table(2, initializer=1.0)}
    rig, expected, state = make(every_front, [processor], parts), copy.deepcopy(START), {}
    for number, grads in enumerate(batches(), 1):
        applied = gp.process([processor], grads, weights=expected, weight=number, state=state)
        assert rig.step(number, **grads).applied == bool(applied)
        for name, value in densified(applied).items():
            expected[name] -= value
    close(rig["w"], expected["w"], atol=1e-5)
    close([rig["e"], rig.read("t", range(5), True)], [expected["e"], expected["t"]], atol=1e-5)


@every
def test_all_that_changes_is_in_its_state(processor):
    state, steps = {}, batches(6)
    for grads in steps[:3]:
        gp.process([processor], grads, weights=START, state=state)
    twin, twin_state = type(processor)(**vars(processor)), copy.deepcopy(state)
    for grads in steps[3:]:
        first = gp.process([processor], grads, weights=START, state=state)
        same(
            densified(gp.process([twin], grads, weights=START, state=twin_state)), densified(first)
        )


@every
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_empty_and_zero_gradients_pass_in_their_own_type(processor, dtype):
    grads, state = {"w": np.zeros(2, dtype), "t": ([], np.zeros((0, 2), dtype))}, {}
    for _ in range(2):
        result = gp.process([processor], grads, weights=START, state=state)
    assert (result["t"][1].shape, result["t"][1].dtype) == ((0, 2), dtype)
    same(result.get("w", np.zeros(2)), [0, 0])


@every
def test_it_never_hides_a_nan_from_a_later_check(processor):
    grads, state = {"w": np.ones(2), "t": ([1], [[np.nan, 1]])}, {}
    with np.errstate(invalid="ignore"):
        try:
            results = [gp.process([processor], grads, weights=START, state=state) for _ in range(2)]
        except FloatingPointError:
            results = [{}]
    assert (results[-1] == {}) == (processor.role == "check")
    assert not results[-1] or np.isnan(results[-1]["t"][1][0, 0])


@every
def test_its_settings_survive_a_keras_config(processor):
    config = json.dumps(gk.Optimizer(keras.optimizers.SGD(), [processor]).get_config())
    loaded = gk.Optimizer.from_config(json.loads(config), {"processors[0].func": abs})
    assert loaded.processors == [processor]


def test_process_on_known_answers_and_bad_input():
    close(gp.process([gp.NormClip(1.0)], {"w": [3, 4]})["w"], [0.6, 0.8])
    ids, rows = gp.process([gp.ValueClip(3)], {"t": ([9, -1, 9], [[2], [1], [2]]), "w": None})["t"]
    assert (ids.tolist(), rows.tolist()) == ([9, -1], [[3], [1]])
    with pytest.raises(ValueError, match="No gradient for w"):
        gp.process([gp.RequireGradients()], {"w": None})
    with pytest.raises(ValueError, match="Pass them in weights="):
        gp.process([gp.AdaptiveClip(1)], {"w": [1]})
    with pytest.raises(ValueError, match="a matrix with a row for each"):
        gp.process([], {"t": ([1, 2], [[1]])})
    with pytest.raises(TypeError, match="not a real number"):
        gp.process([], {"w": "a"})


class Halved(gp.GradientProcessor):
    def __init__(self, how):
        self.how = how

    def process(self, grads, context):
        values, ops = grads.values, context.ops
        halves = {
            "scale": lambda: ops.scale(values, 0.5),
            "scale one": lambda: [ops.scale(value, 0.5) for value in values],
            "clamp": lambda: ops.clamp(values, -2, 2),
            "scaled": lambda: grads.scaled(0.5).values,
        }[self.how]()
        return grads.with_values(g - half for g, half in zip(values, halves, strict=True))


@pytest.mark.parametrize("how", ["scale", "scale one", "clamp", "scaled"])
def test_an_operation_leaves_its_input_alone(every_front, how):
    rig = make(every_front, [Halved(how)], {"w": [0], "t": zeros_table()})
    rig.step(w=[4], t=([1], [4]))
    assert (rig["w"], rig.rows("t", [1])) == (-2, -2)


def test_a_subclass_of_all_reduce_runs(every_front):
    class Doubled(gp.AllReduce):
        def process(self, grads, context):
            return super().process(grads.scaled(2), context)

    rig = make(every_front, [Doubled()])
    rig.step(w=[1])
    assert rig["w"] == -2


class UntilHeavy(gp.GradientProcessor):
    """A window of a user's own, which ends when its weight reaches 5."""

    role = "window"

    def initial_state(self):
        return {"count": 0, "weight": 0.0}

    def process(self, grads, context):
        context.add_to_window(grads, 1.0)
        context.state["count"] += 1
        context.state["weight"] += context.weight
        if not context.flushing:
            context.hold_if(context.state["weight"] < 5, "light")
        return grads

    def on_continue(self, grads, context):
        context.weight = context.state["weight"]
        context.state["count"], context.state["weight"] = 0, 0.0
        return context.take_window(grads)


def test_a_role_is_all_that_the_pipeline_needs_to_know(every_front):
    rig = make(every_front, [UntilHeavy()], {"w": [0], "t": zeros_table()})
    reasons = [rig.step(weight, w=[1], t=([1], [1])).reason for weight in (2, 2, 2, 1)]
    assert (reasons, rig["w"]) == (["light", "light", None, "light"], -3)
    rig.flush()
    assert (rig["w"], rig.rows("t", [1]), rig.optimizer.health().skipped) == (-4, -4, 0)


def test_registered_classes_of_one_name_each_load_as_themselves():
    def define(module):
        return gp.register(dataclass(type("Clip", (gp.GradientProcessor,), {"__module__": module})))

    kinds = define("one"), define("other")
    config = gk.Optimizer(keras.optimizers.SGD(), [kind() for kind in kinds]).get_config()
    assert tuple(map(type, gk.Optimizer.from_config(config).processors)) == kinds
    del config["processors"][0]["path"]  # As the first release saved it.
    with pytest.raises(ValueError, match=r"could be any of one\.Clip, other\.Clip"):
        gk.Optimizer.from_config(config)
