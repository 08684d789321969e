"""TFRA's files, written by the real 0.8.1 (see programs/tfra/write_tfra.py)."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from processes import DATA
from rig import close, make, same, zeros_table

import gradpipe as gp
from gradpipe._command import main
from gradpipe.tensorflow import v1

CASES = json.loads((DATA / "tfra_optimizers.json").read_text())
IDS = [-5, 3, 2**40]
GRADS = np.random.default_rng(0).normal(size=(7, 3, 2)).astype(np.float32)[4:]
CENTERED = {"momentum": 0.5, "centered": True}
# The optimizer with the same formula in Keras 3, and in PyTorch.
OPTIMIZERS = {
    "Adam": (("Adam", {}), ("Adam", {"eps": 1e-7})),
    "Adam-amsgrad": (("Adam", {"amsgrad": True}), ("Adam", {"amsgrad": True})),
    "Adagrad": (("Adagrad", {}), ("Adagrad", {})),
    "Adadelta": (("Adadelta", {}), ("Adadelta", {"rho": 0.95, "eps": 1e-7})),
    "Adamax": (("Adamax", {}), ("Adamax", {})),
    "Ftrl": (("Ftrl", {}), ("SGD", {})),  # With a rule.
    "Nadam": (("Nadam", {}), ("NAdam", {})),
    "SGD": (("SGD", {"momentum": 0.9}),) * 2,
    "RMSprop": (("RMSprop", {}), ("RMSprop", {"alpha": 0.9})),
    "RMSprop-centered": (("RMSprop", CENTERED), ("RMSprop", {"alpha": 0.9, **CENTERED})),
}
# Nadam's schedule changed within Keras 2. PyTorch has the earlier one, and Keras 3 the later.
OTHER_FORMULA = {("legacy.Nadam", "eager"), ("keras2.Nadam", "torch")}


def imported(case, folder, **options):
    for name, data in CASES[case]["files"].items():
        (folder / name).write_bytes(bytes.fromhex(data))
    if case in ("v1.Momentum short", "legacy.SGD short"):
        options = {"optimizer": case.split()[0].split(".")[1], **options}
    return gp.Table.from_tfra(folder, CASES[case]["name"], 2, 3, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("case", "front"),
    [(c, f) for c in CASES for f in ("eager", "torch") if (c.split()[0], f) not in OTHER_FORMULA],
)
def test_training_goes_on_as_in_tfra(case, front, tmp_path):
    kind = case.split()[0].split(".")[1].replace("Prop", "prop").replace("Momentum", "SGD")
    rule = gp.rules.Ftrl(0.1) if (kind, front) == ("Ftrl", "torch") else None
    imported(case, tmp_path, rule=rule).save(tmp_path / "saved")
    name, options = OPTIMIZERS[kind][front == "torch"]
    rig = make(front, [], {"t": gp.Table.load(tmp_path / "saved")}, name, 0.1, **options)
    for grad in GRADS:
        rig.step(t=(IDS, grad))
    close(rig.rows("t", IDS), CASES[case]["rows"], atol=3e-6)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("v1")])
def test_and_in_graph_mode(case, tmp_path):
    kind = case.split()[0].removeprefix("v1.")
    options = {"Momentum": {"momentum": 0.9}, "RMSProp-centered": CENTERED}.get(kind, {})
    options = {**options, "epsilon": 1e-7} if kind.startswith(("RMS", "Adam", "Adad")) else options
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layer = v1.DynamicEmbedding(2, table=imported(case, tmp_path))
        inner = getattr(tf.compat.v1.train, kind.split("-")[0] + "Optimizer")(0.1, **options)
        given = tf.compat.v1.placeholder(tf.float32, [3, 2])
        loss = tf.reduce_sum(layer(tf.constant(IDS)) * given)
        step = v1.DynamicEmbeddingOptimizer(inner).minimize(loss)
        session.run(tf.compat.v1.global_variables_initializer())
        for grad in GRADS:
            session.run(step, {given: grad})
    close(layer.table.lookup(IDS), CASES[case]["rows"], atol=3e-6)


def test_a_momentum_of_unknown_sign_is_refused(tmp_path):
    with pytest.raises(ValueError, match='optimizer="Momentum"'):
        imported("v1.Momentum short", tmp_path, optimizer=None)


@pytest.mark.parametrize("source", ["legacy.SGD", "keras2.Adam", "SGD", "RMSprop"])
def test_state_of_another_meaning_is_never_taken_by_its_name(source, tmp_path):
    def rig(name, table):
        return make(
            "eager", [], {"t": table}, name, 0.1, **{"momentum": 0.9} if name == "SGD" else {}
        )

    table = imported(source, tmp_path) if source in CASES else zeros_table(2)
    if source not in CASES:
        rig(source, table).step(t=(IDS, GRADS[0]))
    fresh, name = zeros_table(2), "SGD" if source == "RMSprop" else "RMSprop"
    fresh.upsert(IDS, table.lookup(IDS))
    imports = pytest.warns(UserWarning, match="another optimizer's state")
    with imports if source in CASES else contextlib.nullcontext():  # A new one starts afresh.
        rig(name, table).step(t=(IDS, GRADS[1]))
    rig(name, fresh).step(t=(IDS, GRADS[1]))
    same(table.lookup(IDS), fresh.lookup(IDS))


def test_tfra_files_load_exactly_and_train_on(framework, tmp_path):
    expected = json.loads((DATA / "tfra" / "expected.json").read_text())
    keys, (rows, m, v) = expected["keys"], (np.float32(expected[k]) for k in ("rows", "m", "v"))
    options = ["--name", "users-parameter", "--dim", "4", "--steps", "6"]
    assert main(["import-tfra", str(DATA / "tfra"), str(tmp_path), *options]) == 0
    table = gp.Table.load(tmp_path)
    same(table.keys(), keys)
    same({"rows": table.lookup(keys), **table.state(keys)}, {"rows": rows, "m": m, "v": v})
    make(framework, [], {"t": table}, "Adam", 0.01).step(t=(keys, np.full((len(keys), 4), 2)))
    m, v = 0.9 * m + 0.1 * 2, 0.999 * v + 0.001 * 4
    close(table.lookup(keys), rows - 0.01 * m / (1 - 0.9**7) / np.sqrt(v / (1 - 0.999**7)))


def test_bad_tfra_files_are_refused(tmp_path):
    folder = shutil.copytree(DATA / "tfra", tmp_path / "tfra")
    with pytest.raises(ValueError, match="Pass dim=4"):
        gp.Table.from_tfra(folder, "users-parameter", 8)
    with pytest.raises(ValueError, match=r"Tables there: users-parameter\."):
        gp.Table.from_tfra(folder, "users", 4)
    for file in folder.glob("*shadow_v_mht_2of2*"):
        file.unlink()
    with pytest.raises(ValueError, match=r"shadow_v_mht_2of2_rank0_size1-keys is missing"):
        gp.Table.from_tfra(folder, "users-parameter", 4)


def test_a_tfra_table_does_not_take_the_slots_of_one_with_a_longer_name(tmp_path):
    for file in (DATA / "tfra").glob("users*"):
        shutil.copy(file, tmp_path / file.name.replace("users-parameter", "users_1"))
        if "shadow" not in file.name:
            shutil.copy(file, tmp_path / file.name.replace("users-parameter", "users"))
    assert list(gp.Table.from_tfra(tmp_path, "users", 4).state([0])) == []
    assert list(gp.Table.from_tfra(tmp_path, "users_1", 4, 3).state([0])) == ["m", "v"]


def test_adams_moments_are_refused_without_a_step_count():
    with pytest.raises(ValueError, match="Pass the optimizer's count as steps"):
        gp.Table.from_tfra(DATA / "tfra", "users-parameter", 4)
