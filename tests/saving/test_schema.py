"""A model differs in one thing. Each way to load gives the saved outputs, or refuses."""

import copy
import io

import keras
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp
from rig import contents, make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

FRONTS = pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
IDS = np.array([[0, 1, 2], [3, 9, 1], [9, 9, 0]])
FRAME = {"a": IDS[:, 1], "b": IDS[:, 0], "c": IDS[:, 2], "d": IDS[:, 0], "tags": IDS}
FRAME["w"] = np.float32(IDS + 1)
CHANGES = [
    *("none", "order", "renamed", "dropped", "added", "shared", "weights"),
    *("combiner", "padding_id", "max_norm", "default_row"),
    *("bag combiner", "bag padding_id", "bag default_row", "bag table", "swapped bags"),
]


def recipe(rng):
    fields = {name: {"dim": 2} for name in map(str, rng.permutation([*"abc", "tags"]))}
    fields["tags"]["combiner"] = "mean"
    fields[str(rng.choice([*"abc"]))]["default_row"] = True
    return {"fields": fields, "first": {"combiner": "mean"}, "second": {"combiner": "sum"}}


def changed(saved, change, rng):
    result = copy.deepcopy(saved)
    fields = result["fields"]
    name, other = map(str, rng.permutation([*"abc"])[:2])
    if change == "order":
        result["fields"] = dict(reversed(fields.items()))
    elif change == "renamed":
        result["fields"] = {"d" if key == name else key: value for key, value in fields.items()}
    elif change == "dropped":
        del fields[name]
    elif change == "added":
        fields["d"] = {"dim": 2}
    elif change == "shared":
        fields[name]["share"] = other
    elif change in ("combiner", "weights"):
        fields["tags"][change] = {"combiner": "sqrtn", "weights": "w"}[change]
    elif change == "default_row":
        fields[name][change] = not fields[name].get(change)
    elif change in ("padding_id", "max_norm"):
        fields[name][change] = 1
    elif change == "bag table":
        result["third shares"] = True
    elif change == "swapped bags":
        result["first"], result["second"] = result["second"], result["first"]
    elif change.startswith("bag"):
        setting = change.removeprefix("bag ")
        result["second"][setting] = {"combiner": "mean", "padding_id": 1}.get(setting, True)
    return result


def add_layers(model, front, plan):
    fields = {name: gp.Field(**options) for name, options in plan["fields"].items()}
    model.features = front.DynamicFeatures(fields)
    model.first = front.DynamicEmbeddingBag(2, **plan["first"])
    model.second = front.DynamicEmbeddingBag(2, table=model.first.table, **plan["second"])
    table = model.first.table if plan.get("third shares") else None
    model.third = front.DynamicEmbeddingBag(2, table=table)


def outputs(model):
    bags = [layer(IDS) for layer in (model.first, model.second, model.third)]
    results = [model.features(FRAME), *bags]
    return np.hstack([x.detach() if isinstance(x, torch.Tensor) else x for x in results])


def tables(model):
    return [*model.features.tables.values(), model.first.table, model.third.table]


def build(front, plan, rng=None):
    model = torch.nn.Module() if front is gt else keras.Model()
    add_layers(model, front, plan)
    model.built = True
    for table in tables(model) if rng else ():
        table.upsert(range(4), 2 * rng.standard_normal((4, 2)))
    return model.eval() if front is gt else model


def by_checkpoints(front, saved, target, folder):
    front.Checkpoints(folder, saved).save(1)
    front.Checkpoints(folder, target).restore()


def by_torch_save(front, saved, target, folder):
    torch.save(saved.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_safetensors(front, saved, target, folder):
    state = {key: value.clone() for key, value in saved.state_dict().items()}
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))


def by_distributed_checkpoint(front, saved, target, folder):
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    state = target.state_dict()
    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise RuntimeError from error
    target.load_state_dict(state)


def by_static_state(front, saved, target, folder):
    (static := gt.to_static(target)).load_state_dict(gt.to_static(saved).state_dict())
    return static


def by_weights_file(front, saved, target, folder):
    saved.save_weights(folder / "m.weights.h5")
    target.load_weights(folder / "m.weights.h5")


def by_object_checkpoint(front, saved, target, folder):
    path = tf.train.Checkpoint(model=saved).save(folder / "c")
    tf.train.Checkpoint(model=target).restore(path).expect_partial()


def by_set_weights(front, saved, target, folder):
    target.set_weights(saved.get_weights())


WAYS = [
    *((gt, way) for way in (by_checkpoints, by_torch_save, by_safetensors, by_static_state)),
    (gt, by_distributed_checkpoint),
    *((gk, way) for way in (by_checkpoints, by_weights_file, by_object_checkpoint, by_set_weights)),
]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("front", "load"), WAYS, ids=lambda x: x.__name__.rpartition(".")[2])
def test_one_change_gives_the_saved_outputs_or_is_refused(front, load, tmp_path):
    wrong = []
    for seed, change in enumerate(CHANGES):
        rng = np.random.default_rng(seed)
        plan = recipe(rng)
        saved, target = build(front, plan, rng), build(front, changed(plan, change, rng))
        (folder := tmp_path / str(seed)).mkdir()
        try:
            target = load(front, saved, target, folder) or target
        except (ValueError, RuntimeError):
            assert change != "none"
            assert load is not by_checkpoints or not any(map(len, tables(target)))
        else:
            expected, got = outputs(saved), outputs(target)
            if expected.shape != got.shape or not np.allclose(got, expected, atol=1e-6):
                wrong.append(change)
    # TensorFlow restores an object once, and does not say that two were saved for it.
    assert wrong == ["bag table"] * (load is by_object_checkpoint)


@FRONTS
def test_all_differences_are_listed(front, tmp_path):
    saved = front.DynamicFeatures({"a": 1, "b": gp.Field(1, combiner="sum"), "c": 1})
    other = front.DynamicFeatures({"a": 2, "b": gp.Field(1, combiner="mean"), "d": 1})
    front.Checkpoints(tmp_path, saved).save(1)
    with pytest.raises(ValueError) as caught:
        front.Checkpoints(tmp_path, other).restore()
    for part in (
        "'d' is new",
        "'c' is missing",
        "dim=1, but has 2",
        "combiner='sum'",
        "warm_start",
    ):
        assert part in str(caught.value)
    assert other.slices == {"a": slice(0, 2), "b": slice(2, 3), "d": slice(3, 4)}


def test_a_part_of_a_state_loads_under_another_prefix():
    saved = build(gt, plan := recipe(rng := np.random.default_rng(0)), rng)
    state = torch.nn.ModuleDict({"module": saved}).state_dict()
    target = build(gt, plan)
    target.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    same(outputs(target), outputs(saved))


def test_a_server_lacks_a_part_only_if_it_says_so(framework, tmp_path):
    saved = make(framework, [], {"w": [3.0], "v": [4.0], "t": gp.Table(1)})
    saved.checkpoints(tmp_path).save(1)
    server = make(framework, [], {"v": [0.0]})
    with pytest.raises(ValueError, match=r"'t' is missing.*partial=True"):
        server.checkpoints(tmp_path, serving=True).restore()
    with pytest.raises(ValueError, match="warm_start"):
        server.checkpoints(tmp_path).restore(partial=True)
    assert server["v"] == 0
    server.checkpoints(tmp_path, serving=True).restore(partial=True)
    assert server["v"] == 4


@FRONTS
def test_layers_are_not_matched_by_place_among_fewer(front, tmp_path):
    def stack(count):
        if front is gt:
            return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))
        return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(count))])

    front.Checkpoints(tmp_path, stack(2)).save(1)
    with pytest.raises(ValueError, match="only by its place"):
        front.Checkpoints(tmp_path, stack(1)).restore(partial=True)
    assert front.Checkpoints(tmp_path, stack(1)).warm_start().loaded == []


def test_a_server_with_a_mistyped_path_is_refused(framework, tmp_path):
    rig = make(framework)
    with pytest.raises(FileNotFoundError, match=r"no version.*missing_ok=True"):
        rig.checkpoints(tmp_path, serving=True).restore()
    assert rig.checkpoints(tmp_path, serving=True).restore(missing_ok=True) is None
    assert rig.checkpoints(tmp_path).restore() is None


def trained(framework, order="uvst", optimizer="Adam", **table_options):
    tables = {name: gp.Table(1, seed=1, **table_options) for name in "st"}
    parts = {name: tables.get(name, [0.0]) for name in order}
    return make(framework, [], parts, optimizer, 0.1)


def step(rig, with_s=True):
    rig.step(u=[1], v=[-3], t=([1], [2]), **({"s": ([2], [1])} if with_s else {}))
    return {"u": rig["u"], "v": rig["v"], "s": contents(rig["s"]), "t": contents(rig["t"])}


@pytest.mark.parametrize("own_calls", [False, True])
def test_pytorch_matches_optimizer_state_by_name(tmp_path, own_calls):
    saved, other = trained("torch"), trained("torch", "tsvu")
    step(saved), step(saved, with_s=False)
    if own_calls:
        saved.save(tmp_path), other.load(tmp_path)
    else:
        saved.checkpoints(tmp_path).save(1), other.checkpoints(tmp_path).restore()
    same(step(other), step(saved))


def test_a_stock_optimizers_state_is_matched_by_name(tmp_path):
    def job(order):
        model = torch.nn.ParameterDict([(name, torch.zeros(1)) for name in order])
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def advance(model, optimizer):
        optimizer.zero_grad()
        (model["u"] - 3 * model["v"]).backward()
        optimizer.step()
        return model["u"].item(), model["v"].item()

    advance(*(saved := job("uv")))
    gt.Checkpoints(tmp_path, *saved).save(1)
    gt.Checkpoints(tmp_path, *(other := job("vu"))).restore()
    assert advance(*other) == advance(*saved)


def test_keras_refuses_optimizer_state_in_another_order(tmp_path):
    step(saved := trained("eager"))
    saved.checkpoints(tmp_path).save(1)
    with pytest.raises(ValueError, match=r"trained the layers \['u', 'v'\]"):
        trained("eager", "vust").checkpoints(tmp_path).restore()


@pytest.mark.parametrize("kind", ["SGD", "Adamax"])
def test_another_kind_of_optimizer_is_refused(framework, kind, tmp_path):
    step(saved := trained(framework))
    saved.checkpoints(tmp_path).save(1)
    before = (other := trained(framework, optimizer=kind)).everything()
    with pytest.raises(ValueError, match=f"Adam, but this one is {kind}"):
        other.checkpoints(tmp_path).restore()
    same(other.everything(), before)
    if framework == "torch":
        for state in (saved.optimizer, saved.optimizer.inner_optimizer)[: 1 + (kind == "SGD")]:
            with pytest.raises(ValueError, match=f"but this one is {kind}"):
                other.optimizer.load_state_dict(state.state_dict())


@pytest.mark.parametrize("front", ["torch", "eager"])
def test_a_run_does_not_resume_with_another_catch_up(front, tmp_path):
    step(saved := trained(front, catch_up=True))
    saved.checkpoints(tmp_path / "run").save(1), saved.save(tmp_path)
    other = trained(front)
    with pytest.raises(ValueError, match="catch_up"):
        other.checkpoints(tmp_path / "run").restore()
    other.load(tmp_path)
    with pytest.raises(RuntimeError, match="catch_up=False"):
        step(other)
    assert other["u"] == saved["u"]
