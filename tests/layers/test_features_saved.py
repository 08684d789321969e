"""DynamicFeatures in whole models: fitting, saving and exporting."""

import copy
import io
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from feature_models import EXAMPLES, WIDTH, evaluate, fields, names, random_frame, tables, trainer
from processes import WITHOUT_GRADPIPE, python
from rig import close, contents, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

FRAMES = [random_frame(np.random.default_rng(seed)) for seed in range(6)]
for frame in FRAMES:
    frame["hash"] = pd.Series(frame["hash"], dtype="UInt64")
UPSTREAM = np.random.default_rng(0).normal(size=(EXAMPLES, WIDTH)) / 10


def trained(front):
    layer = names(front).DynamicFeatures(fields(tables()))
    step = trainer(front, layer)
    for frame in FRAMES[:3]:
        step(frame, UPSTREAM)
    return layer


def functional(layer):
    inputs = layer.inputs(FRAMES[0])
    return keras.Model(inputs, layer(inputs))


def through_bytes(value, **options):
    torch.save(value, data := io.BytesIO())
    return torch.load(io.BytesIO(data.getvalue()), **options)


def by_state_dict(layer, folder):
    other = gt.DynamicFeatures(fields(tables()))
    other.load_state_dict(through_bytes(layer.state_dict()))
    return other


def by_keras_file(layer, folder):
    functional(layer).save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras").layers[-1]


def by_weights_file(layer, folder):
    functional(layer).save_weights(folder / "model.weights.h5")
    functional(other := gk.DynamicFeatures(fields(tables()))).load_weights(
        folder / "model.weights.h5"
    )
    return other


def by_checkpoint(layer, folder):
    path = tf.train.Checkpoint(layer=layer).save(folder / "checkpoint")
    tf.train.Checkpoint(layer=(other := gk.DynamicFeatures(fields(tables())))).restore(path)
    return other


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front", "reopen"),
    [
        ("torch", by_state_dict),
        ("torch", lambda layer, _: copy.deepcopy(layer)),
        ("torch", lambda layer, _: through_bytes(layer, weights_only=False)),
        *(("eager", way) for way in (by_keras_file, by_weights_file, by_checkpoint)),
    ],
)
def test_a_saved_layer_resumes(front, reopen, tmp_path):
    other, layer = reopen(trained(front), tmp_path), trained(front)
    assert other.tables["history"] is other.tables["item"]
    steps = trainer(front, other), trainer(front, layer)
    for frame in FRAMES[3:]:
        same(steps[0](frame, UPSTREAM), steps[1](frame, UPSTREAM))
    for name, table in layer.tables.items():
        same(contents(other.tables[name]), contents(table))


def test_keras_loads_fields_by_name(tmp_path):
    def model(order):
        given = {"a": 1, "b": gp.Field(1, combiner="sum"), "c": 1, "d": gp.Field(1, combiner="sum")}
        result = keras.Model()
        ordered = {name: given[name] for name in order}
        result.features = gk.DynamicFeatures(ordered, output="dict", default_row=True)
        result.built = True
        return result

    saved, loaded = model("abcd"), model("dcba")
    for number, layer in enumerate(saved.features.field_layers):
        layer.table.upsert([1], [[number]])
        layer.default_row.assign([-number])
    saved.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    rows = loaded.features(dict.fromkeys("abcd", np.array([1, 2])), training=False)
    same(np.hstack([rows[name] for name in "dcba"]), [[3, 2, 1, 0], [-3, -2, -1, 0]])


@pytest.mark.parametrize("front", ["torch", "eager"])
def test_a_static_copy_reads_the_same_frames(front):
    layer = trained(front)
    static = names(front).to_static(layer)
    for frame in FRAMES:
        close(evaluate(static, frame), evaluate(layer, frame))


@pytest.mark.slow
def test_a_saved_model_serves_without_gradpipe(tmp_path):
    given = {"site": gp.Field(2, default_row=True), "year": 3, "tags": gp.Field(2, combiner="mean")}
    layer = gk.DynamicFeatures(given)
    frame = {"site": ["a", "b"], "year": [1, 2], "tags": np.array([[1, 2], [2, 3]])}
    trainer("eager", layer)({**frame, "site": ["a", None]}, np.ones((2, 7)))
    inputs = {name: own for name, own in layer.inputs(frame).items() if name in frame}
    gk.to_static(keras.Model(inputs, layer(inputs))).export(tmp_path, verbose=False)
    serve = """import tensorflow as tf
ids = {"site": tf.constant(["a", "b"]), "year": tf.constant([1, 2], "int64")}
ids["tags"] = tf.constant([[1, 2], [2, 3]], "int64")
model = tf.saved_model.load(sys.argv[1])
print(model.serve(ids).numpy().tolist())"""
    served = json.loads(python("-c", WITHOUT_GRADPIPE + serve, tmp_path).stdout)
    close(served, evaluate(layer, frame))
    assert served[1][:2] == [-2, -2]  # Trained by the blank, and by the first sighting of a.


def test_torch_exports_a_dict_of_tensors():
    given = {"item": gp.Field(2, default_row=True), "seen": gp.Field(share="item", combiner="mean")}
    layer = gt.DynamicFeatures({**given, "year": 3}, padding_id=0)
    ids = torch.tensor([[1, 2, 0], [2, 9, 3], [4, 0, 0]])
    frame = {"item": ids[:, 0], "seen": ids, "year": ids[:, 1]}
    first = {name: own[:2].clone() for name, own in frame.items()}
    trainer("torch", layer)(first, np.ones((2, 7)))
    batch = {name: {0: torch.export.Dim.DYNAMIC} for name in frame}
    program = torch.export.export(
        gt.to_static(layer), (first,), dynamic_shapes=[batch], strict=False
    )
    close(program.module()(frame), evaluate(layer, frame))


@pytest.mark.slow
@pytest.mark.parametrize("as_dataset", [False, True])
def test_fit_takes_a_frames_tensors(as_dataset):
    def loss(upstream, rows):
        return keras.ops.sum(upstream * rows)

    layer, reference = (gk.DynamicFeatures(fields(tables())) for _ in range(2))
    model, step = functional(layer), trainer("eager", reference)
    model.compile(gk.Optimizer(keras.optimizers.SGD(1.0)), loss)
    data = layer.tensors(FRAMES[2]), np.float32(UPSTREAM)
    if as_dataset:
        model.fit(tf.data.Dataset.from_tensor_slices(data).batch(6), epochs=2, verbose=0)
    else:
        model.fit(*data, batch_size=6, epochs=2, shuffle=False, verbose=0)
    for half in [slice(6), slice(6, 12)] * 2:
        step({name: own[half] for name, own in FRAMES[2].items()}, UPSTREAM[half])
    predicted = model.predict(layer.tensors(FRAMES[3]), verbose=0)
    close(predicted, evaluate(reference, FRAMES[3]), 1e-4, 1e-5)


def test_padding_masks_later_layers(tmp_path):
    layer = gk.DynamicEmbedding.from_pretrained([[1.0], [3.0]], ["a", "b"], padding_id="")
    masking = gk.DynamicEmbedding(1, table=layer.table, padding_id="", mask_padding=True)
    given = {"words": gp.Field(table=layer.table, padding_id="")}
    features = gk.DynamicFeatures(given, output="dict", mask_padding=True)
    words, mean = keras.Input((3,), dtype="string"), keras.layers.GlobalAveragePooling1D
    rows = layer(words), masking(words), features({"words": words})["words"]
    model = keras.Model(words, keras.ops.concatenate([mean()(own) for own in rows], 1))
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras"), gk.to_static(model)):
        close(each(tf.constant([["a", "b", ""]])), [[4 / 3, 2, 2]])
    with pytest.raises(ValueError, match="no padding_id"):
        gk.DynamicEmbedding(1, mask_padding=True)
