"""Static copies give the live model's outputs in ONNX Runtime, from both frameworks."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
import torch
from rig import close, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.layers import static as arrays

pytestmark = pytest.mark.slow

KNOWN = [0, 5, 7, -3, -(2**63), 2**53 + 1, 2**63 - 1]
UNKNOWN = [6, 1 - 2**63, 2**53, 2**53 + 2, 2**63 - 2, 2**32 + 5]
IDS = np.array([*KNOWN, *UNKNOWN, 5, 0, 0, 0, 0, 6, 6, 6]).reshape(-1, 3)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, IDS.shape).astype(np.float32)
WEIGHTS[0] = [3, 1, -1]  # Without the padding, they sum to zero.
COMBINERS = "sum", "mean", "sqrtn"
BATCH = {0: torch.export.Dim.DYNAMIC}


def table(keys, dim=2):
    result = gp.Table(dim)
    result.upsert(keys, np.random.default_rng(len(keys)).normal(size=(len(keys), dim)))
    return result


def fill_default_rows(model):
    if isinstance(model, torch.nn.Module):
        for name, row in model.named_parameters():
            if name.endswith("default_row"):
                row.data += torch.tensor([3.0, -1.0])
    else:
        for row in model.weights:
            if row.name == "default_row":
                row.assign([3.0, -1.0])


def layers(module):
    """Every layer and option, each with what it is called on."""
    shared = table(KNOWN)
    options = {"padding_id": 0, "max_norm": 0.8, "default_row": True}
    fields = {
        "one": gp.Field(table=shared, default_row=True),
        "bag": gp.Field(share="one", combiner="mean", weights="weights", padding_id=0),
        "empty": 3,
    }
    return [
        (module.DynamicEmbedding(2, table=shared), "ids"),
        (module.DynamicEmbedding(2, table=shared, **options), "ids"),
        (module.DynamicEmbedding(2, table=table([5, 7])), "ids"),
        (module.DynamicEmbedding(2, table=table([5])), "ids"),
        (module.DynamicEmbedding(2, default_row=True), "ids"),
        (module.DynamicEmbeddingBag(2), "ids"),
        *[(module.DynamicEmbeddingBag(2, table=shared, combiner=c), "ids") for c in COMBINERS],
        *[
            (module.DynamicEmbeddingBag(2, table=shared, combiner=c, **options), "weighted")
            for c in COMBINERS
        ],
        (module.DynamicEmbeddingCollection([*"abc"], 2, tables=dict.fromkeys("ac", shared)), "ids"),
        (module.DynamicFeatures(fields), "frame"),
    ]


def frame(ids, weights):
    return {"one": ids[:, 1], "bag": ids, "weights": weights, "empty": ids[:, 0]}


class Each(torch.nn.Module):
    """Calls ``call(layer, how, *inputs)`` for each layer."""

    def __init__(self, pairs, call):
        super().__init__()
        self.parts = torch.nn.ModuleList(layer for layer, _ in pairs)
        self.hows, self.call = [how for _, how in pairs], call
        fill_default_rows(self.eval())

    def forward(self, *inputs):
        return [self.call(*pair, *inputs) for pair in zip(self.parts, self.hows, strict=True)]


def from_torch(static, example, path):
    shapes = torch.export.ShapesCollection()
    inputs = tuple(map(torch.tensor, example))
    for tensor in inputs:
        shapes[tensor] = BATCH
    torch.onnx.export(
        static,
        inputs,
        path,
        dynamic_shapes=shapes.dynamic_shapes(static, inputs),
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    return path


def from_keras(static, path, signature=None):
    if signature is None:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in static.inputs]
        signature = specs if len(specs) == 1 else [specs]
    static.export(path, format="onnx", input_signature=signature, verbose=False)
    return path


def run(path, *inputs):
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: v for x, v in zip(session.get_inputs(), inputs, strict=True)})


def agree(path, model, *inputs, tolerance=1e-6):
    if isinstance(model, torch.nn.Module):
        with torch.no_grad():
            expected = model(*map(torch.tensor, inputs))
    else:
        tensors = list(map(tf.constant, inputs))
        expected = model(tensors if len(tensors) > 1 else tensors[0], training=False)
    expected = expected if isinstance(expected, list) else [expected]
    for actual, own in zip(run(path, *inputs), map(np.asarray, expected), strict=True):
        assert (actual.dtype, actual.shape) == (own.dtype, own.shape)
        close(actual, own, atol=tolerance)


@pytest.mark.parametrize("count", [*range(1, 18), 1000])
def test_the_strides_find_every_id(count):
    sought, found = np.arange(count), np.zeros(count, int)
    for stride in arrays.strides(count):
        found += stride * (np.arange(count)[found + stride] <= sought)
    same(found, sought)
    assert len(arrays.strides(count)) == np.ceil(np.log2(count))


def test_every_torch_layer(tmp_path):
    def call(layer, how, ids, weights):
        given = {"ids": [ids], "weighted": [ids, None, weights], "frame": [frame(ids, weights)]}
        return layer(*given[how])

    model = Each(layers(gt), call)
    path = from_torch(gt.to_static(model), (IDS[:2], WEIGHTS[:2]), tmp_path / "model.onnx")
    for count in (len(IDS), 1, 0):
        agree(path, model, IDS[:count], WEIGHTS[:count])
    assert run(path, IDS, WEIGHTS)[0].any(-1).ravel().tolist() == [i in KNOWN for i in IDS.flat]


def test_torch_bags_with_offsets(tmp_path):
    def call(layer, how, ids, offsets, weights):
        offsets = offsets if layer.include_last_offset else offsets[:-1]
        return layer(ids, offsets, weights if how == "weighted" else None)

    bags = [pair for pair in layers(gt) if isinstance(pair[0], gt.DynamicEmbeddingBag)]
    bags.append((gt.DynamicEmbeddingBag(2, table=table(KNOWN), include_last_offset=True), "ids"))
    model, ids, weights = Each(bags, call), IDS.ravel(), WEIGHTS.ravel()
    example = ids[:5], np.array([0, 1, 2, 5]), weights[:5]
    path = from_torch(gt.to_static(model), example, tmp_path / "model.onnx")
    for offsets in ([0, 0, 3, 4, 4, 4, 14, 18, 21, 21], [0, 21], [0, 0, 0], [0]):
        agree(path, model, ids[: offsets[-1]], np.array(offsets), weights[: offsets[-1]])
    assert "Loop" not in {node.op_type for node in onnx.load(path).graph.node}


def test_every_keras_layer(tmp_path):
    ids, weights = keras.Input((3,), dtype="int64"), keras.Input((3,))
    given = {"ids": [ids], "weighted": [ids, weights], "frame": [frame(ids, weights)]}
    model = keras.Model([ids, weights], [layer(*given[how]) for layer, how in layers(gk)])
    fill_default_rows(model)
    path = from_keras(gk.to_static(model), tmp_path / "model.onnx")
    for count in (len(IDS), 1, 0):
        agree(path, model, IDS[:count], WEIGHTS[:count])
    assert run(path, IDS, WEIGHTS)[0].any(-1).ravel().tolist() == [i in KNOWN for i in IDS.flat]


def test_keras_bags_with_offsets(tmp_path):
    class Bags(keras.Model):
        def __init__(self):
            super().__init__()
            self.bags = [own for own, _ in layers(gk) if isinstance(own, gk.DynamicEmbeddingBag)]

        def call(self, inputs):
            offsets = tf.cast(inputs[1], tf.int64)  # Keras also traces this on float32.
            ids, weights = (
                tf.RaggedTensor.from_row_splits(x, offsets, validate=False) for x in inputs[::2]
            )
            return [bag(ids, weights) for bag in self.bags]

    model, ids, weights = Bags(), IDS.ravel(), WEIGHTS.ravel()
    model([tf.constant(x) for x in (ids, np.array([0, 21]), weights)], training=False)
    fill_default_rows(model)
    signature = [[tf.TensorSpec([None], dtype) for dtype in ("int64", "int64", "float32")]]
    path = from_keras(gk.to_static(model), tmp_path / "model.onnx", signature)
    for offsets in ([0, 0, 3, 4, 4, 4, 14, 18, 21, 21], [0, 21], [0, 0, 0], [0]):
        agree(path, model, ids[: offsets[-1]], np.array(offsets), weights[: offsets[-1]])


def test_keras_features_with_missing_values(tmp_path):
    features = gk.DynamicFeatures(
        {
            "one": gp.Field(table=table(KNOWN), default_row=True, padding_id=0),
            "bag": gp.Field(share="one", combiner="mean", padding_id=0),
        }
    )
    bag = np.ma.masked_equal(IDS, 5)
    given = {"one": [5, None, 0, 6, 7, None, -3], "bag": bag}
    inputs, tensors = features.inputs(given), features.tensors(given)
    model = keras.Model(inputs, features(inputs))
    fill_default_rows(model)
    model(tensors)  # Then Keras needs no signature.
    gk.to_static(model).export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {name: x.numpy() for name, x in tensors.items()})
    close(actual, features(given, training=False))


@pytest.mark.parametrize("dtype", ["uint64", "int32"])
@pytest.mark.parametrize("module", [gt, gk], ids=["torch", "keras"])
def test_other_integers(tmp_path, module, dtype):
    top = np.iinfo(dtype).max
    ids = np.array([[1, top], [top - 1, top // 2 + 1], [2, top - 2]], dtype)
    layer = module.DynamicEmbedding(2, table=table(ids[:2].ravel()), padding_id=ids[1, 0])
    if module is gt:
        model, path = layer.eval(), from_torch(gt.to_static(layer), [ids], tmp_path / "m.onnx")
    else:
        model = keras.Sequential([keras.Input((2,), dtype=dtype), layer])
        path = from_keras(gk.to_static(model), tmp_path / "m.onnx")
    agree(path, model, ids)
    assert run(path, ids)[0].any(-1).tolist() == [[True, True], [False, True], [False, False]]


def test_keras_strings(tmp_path):
    words, shared = keras.Input((3,), dtype="string"), table(["a", "é", "7", "pad"])
    masking = gk.DynamicEmbedding(2, table=shared, padding_id="pad", mask_padding=True)
    outputs = [
        gk.DynamicEmbedding(2, table=shared)(words),
        gk.DynamicEmbeddingBag(2, table=shared, padding_id="", default_row=True)(words),
        gk.DynamicEmbeddingBag(2, padding_id="", default_row=True)(words),
        gk.DynamicEmbeddingCollection([*"xyz"], 2, tables={"y": table(["?"])})(words),
        keras.layers.GlobalAveragePooling1D()(masking(words)),
    ]
    model, path = keras.Model(words, outputs), tmp_path / "model.onnx"
    fill_default_rows(model)
    static = gk.to_static(model)
    with pytest.raises(ValueError, match=r"tf2onnx\.convert\.from_keras"):
        from_keras(static, path)
    assert not path.exists()
    tf2onnx.convert.from_keras(static, [tf.TensorSpec([None, 3], tf.string)], output_path=path)
    given = np.array([["a", "?", "pad"], ["", "é", "7"], ["", "", ""], ["07", "A", "a"]], object)
    agree(path, model, given)
    agree(path, model, given[:1])


@pytest.mark.parametrize("kind", ["sequential", "dict"])
def test_keras_strings_in_other_models(tmp_path, kind):
    words, path = keras.Input((), dtype="string"), tmp_path / "model.onnx"
    layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0]], ["a", "b"])
    if kind == "sequential":
        model = keras.Sequential([words, layer])
    else:
        features = gk.DynamicFeatures({"word": gp.Field(table=layer.table)}, output="dict")
        model = keras.Model(words, features({"word": words}))
    signature = [tf.TensorSpec([None], tf.string)]
    tf2onnx.convert.from_keras(gk.to_static(model), signature, output_path=path)
    same(run(path, ["b", "?", "a"]), [[[2], [0], [1]]])


@pytest.mark.parametrize(
    ("count", "row_dtype", "row_bytes"),  # Exporters fold small constants more readily.
    [(3000, None, 256), (3000, "float16", 128), (3000, "int8", 68), (100, "int8", 68)],
)
@pytest.mark.parametrize("module", [gt, gk], ids=["torch", "keras"])
def test_a_shared_table_is_stored_once_and_narrow(tmp_path, count, module, row_dtype, row_bytes):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, count)
    shared, ids = table(keys, 64), np.stack([keys, keys + 1], 1)
    pair = module.DynamicEmbedding(64, table=shared), module.DynamicEmbeddingBag(64, table=shared)
    if module is gt:
        model = Each([(layer, None) for layer in pair], lambda layer, _, ids: layer(ids))
        path = from_torch(gt.to_static(model, row_dtype=row_dtype), [ids[:3]], tmp_path / "m.onnx")
    else:
        symbol = keras.Input((2,), dtype="int64")
        model = keras.Model(symbol, [layer(symbol) for layer in pair])
        path = from_keras(gk.to_static(model, row_dtype=row_dtype), tmp_path / "m.onnx")
    peak = np.abs(shared.lookup(keys)).max()
    tolerance = {None: 1e-6, "float16": peak / 2048, "int8": peak / 254}[row_dtype]
    agree(path, model, ids, tolerance=tolerance)
    stored = sum(tensor.ByteSize() for tensor in onnx.load(path).graph.initializer)
    assert 0 < stored - count * (8 + row_bytes) < 3000
    assert path.stat().st_size < stored + 250_000
