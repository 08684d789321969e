"""Static copies give the live model's outputs where gradpipe cannot be imported."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from processes import python
from rig import close, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

KNOWN = [0, 5, -(2**63), 2**53 + 1]
IDS = np.array([[5, 2**53 + 1], [2**63 - 1, 0], [-(2**63), 2**53]])
WORDS = [["a", "?"], ["", "é"], ["", ""]]
WITHOUT_GRADPIPE = "import sys, json; sys.modules['gradpipe'] = None\n"


def table(keys):
    result = gp.Table(2)
    result.upsert(keys, np.arange(1, 2 * len(keys) + 1).reshape(-1, 2))
    return result


def embeddings(module):
    shared = table(KNOWN)
    return [
        module.DynamicEmbedding(2, table=shared, max_norm=5, padding_id=0),
        module.DynamicEmbeddingCollection(["x", "empty"], 2, tables={"x": shared}),
        module.DynamicEmbeddingBag(2, table=table(["a", "é"]), combiner="sqrtn", padding_id=""),
    ]


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.fields, self.words = embeddings(gt)
        self.head = torch.nn.Linear(2, 1)

    def forward(self, ids, words):
        return self.head(self.rows(ids) + self.fields(ids) + self.words(words)[:, None])


class KerasModel(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.rows, self.fields, self.words = embeddings(gk)
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        ids, words = inputs
        return self.head(self.rows(ids) + self.fields(ids) + self.words(words)[:, None])


def test_torch_export(tmp_path):
    model = TorchModel()
    static = gt.to_static(model)
    assert model.training
    expected = model.eval()(torch.tensor(IDS), WORDS).detach()
    words = torch.tensor([[static.words.vocabulary.get(w, -1) for w in bag] for bag in WORDS])
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        static, (torch.tensor(IDS[:2]), words[:2]), dynamic_shapes=[batch] * 2
    )
    torch.export.save(program, tmp_path / "model.pt2")
    serve = f"""import torch
model = torch.export.load(sys.argv[1]).module()
print(model(torch.tensor({IDS.tolist()}), torch.tensor({words.tolist()})).tolist())"""
    close(
        json.loads(python("-c", WITHOUT_GRADPIPE + serve, tmp_path / "model.pt2").stdout), expected
    )


def test_a_static_torch_model_keeps_hooks_subclasses_and_inputs():
    class Scaled(gt.DynamicEmbeddingBag):
        def __init__(self):
            super().__init__(2, table=table(KNOWN))
            self.factor = torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, ids):
            return super().forward(ids) * self.factor / self.dim

    class Model(TorchModel):
        def forward(self, ids, words):
            self.kept = self.scaled(ids) + self.fields.x(ids)[:, 0] * self.rows.embedding_dim
            return super().forward(ids, words) + self.kept[..., None]

    model = Model().eval()
    model.scaled = Scaled()
    model.rows.register_forward_hook(lambda layer, ids, rows: -rows)
    model.optimizer = gt.Optimizer(torch.optim.SGD(model.parameters()), model=model)
    expected = model.eval()(torch.tensor(IDS), WORDS).detach()
    static = gt.to_static(model)
    model.scaled.factor.data += 1
    for ids, words in ((torch.tensor(IDS), WORDS), (IDS.tolist(), np.array(WORDS)), (IDS, WORDS)):
        close(static(ids, words).detach(), expected)
    program = torch.export.export(static.scaled, (torch.tensor(IDS),))
    close(
        program.module()(torch.tensor(IDS[::-1].copy())).detach().flip(0),
        static.scaled(IDS).detach(),
    )
    static.load_state_dict(static.state_dict())


@pytest.mark.parametrize("kind", ["functional", "subclass"])
def test_saved_model(tmp_path, kind):
    inputs, model = [tf.constant(IDS), tf.constant(WORDS)], KerasModel()
    if kind == "functional":
        symbols = [keras.Input((2,), dtype="int64"), keras.Input((2,), dtype="string")]
        model = keras.Model(symbols, model.call(symbols))
    expected = model(inputs, training=False)
    if kind == "subclass":  # Keras rebuilds it on float32 input.
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras", {"KerasModel": KerasModel})
    signature = [[tf.TensorSpec([None, 2], x.dtype) for x in inputs]]
    with pytest.raises(ValueError, match="to_static"):
        model.export(tmp_path / "live", input_signature=signature, verbose=False)
    gk.to_static(model).export(tmp_path / "static", input_signature=signature, verbose=False)
    same(model(inputs, training=False), expected)
    serve = f"""import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
print(model.serve([tf.constant({IDS.tolist()}), tf.constant({WORDS})]).numpy().tolist())"""
    close(json.loads(python("-c", WITHOUT_GRADPIPE + serve, tmp_path / "static").stdout), expected)


@pytest.mark.parametrize("kind", ["functional", "subclass"])
def test_a_static_keras_model_has_all_its_other_layers_state(tmp_path, kind):
    class Ranker(keras.Model):
        def __init__(self, unsaved):
            super().__init__()
            layers, offset = keras.layers, keras.Variable(2.0)
            self.rows, self.temperature = gk.DynamicEmbedding(2, table=table(KNOWN)), 1.0
            self.parts = {
                "norm": layers.Normalization(),
                "buckets": layers.Discretization(num_bins=3),
            }
            self.words, self.batch_norm = layers.StringLookup(), layers.BatchNormalization()
            self.shift, self.offset = layers.Lambda(lambda x: x + unsaved * offset), offset
            for layer in self.parts.values():
                layer.adapt(np.array([[90.0], [100], [110]]))
            self.words.adapt(["a", "é"])

        def call(self, inputs, training=None):
            numbers = [self.parts["norm"](inputs["price"]), self.parts["buckets"](inputs["price"])]
            numbers.append(self.words(inputs["words"]))
            rows = self.batch_norm(self.rows(inputs["ids"])[:, 0], training=training)
            return (
                self.shift(rows + sum(keras.ops.cast(x, "float32") for x in numbers))
                / self.temperature
            )

    inputs = {"ids": IDS, "price": np.float32([[110], [95], [3]]), "words": WORDS}
    inputs = {name: tf.constant(value) for name, value in inputs.items()}
    model = ranker = Ranker(3.0)
    ranker.temperature = 0.5
    if kind == "functional":
        symbols = {
            n: keras.Input(x.shape[1:], dtype=x.dtype.name, name=n) for n, x in inputs.items()
        }
        rows = ranker.call(symbols)
        for _ in range(400):  # Deeper than a recursive copy could go.
            rows = rows + 0.0
        model = keras.Model(symbols, rows)
        model.offset = ranker.offset
    model.compile(gk.Optimizer(keras.optimizers.SGD(1e-3)), "mse")
    model.train_on_batch(inputs, np.ones((3, 2)))
    expected, static = model.predict_on_batch(inputs), gk.to_static(model)
    model.train_on_batch(inputs, np.ones((3, 2)))
    assert not np.allclose(model.predict_on_batch(inputs), expected)
    close(static.predict_on_batch(inputs), expected)
    signature = [{n: tf.TensorSpec([None, *x.shape[1:]], x.dtype) for n, x in inputs.items()}]
    static.export(tmp_path, input_signature=signature, verbose=False)
    served = tf.saved_model.load(tmp_path)
    close(served.serve(inputs), expected)
