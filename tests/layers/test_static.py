"""Static copies give the live model's outputs where gradpipe cannot be imported."""

import io
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from processes import WITHOUT_GRADPIPE, python
from rig import close, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

KNOWN = [0, 5, -(2**63), 2**53 + 1]
IDS = np.array([[5, 2**53 + 1], [2**63 - 1, 0], [-(2**63), 2**53]])
WORDS = [["a", "?"], ["", "é"], ["", ""]]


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


@pytest.mark.slow
def test_torch_export(tmp_path):
    model = TorchModel()
    static = gt.to_static(model)
    assert model.training
    expected = model.eval()(torch.tensor(IDS), WORDS).detach()
    words = torch.tensor([[static.words.vocabulary.get(w, -1) for w in bag] for bag in WORDS])
    batch = {0: torch.export.Dim("batch", max=2**31)}
    program = torch.export.export(
        static, (torch.tensor(IDS[:2]), words[:2]), dynamic_shapes=[batch] * 2, strict=False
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


@pytest.mark.slow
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


@pytest.mark.slow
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


# Narrow rows

BOTH = pytest.mark.parametrize("module", [gt, gk], ids=["torch", "keras"])


def layer_of(module, rows, ids=None, **options):
    return module.DynamicEmbedding.from_pretrained(np.float32(rows), ids, **options)


@BOTH
@pytest.mark.parametrize("row_dtype", ["float16", "int8"])
def test_narrow_rows_are_the_nearest_that_the_type_has(module, row_dtype):
    rng = np.random.default_rng(0)
    rows = np.float32(rng.normal(size=(70_000, 3)) * 10 ** rng.uniform(-3, 3, (70_000, 1)))
    rows[1] = 0
    static = module.to_static(layer_of(module, rows), row_dtype=row_dtype)
    read = np.asarray(static(np.arange(-1, len(rows))))
    assert read.dtype == np.float32
    same(read[[0, 2]], 0)
    if row_dtype == "float16":
        same(read[1:], rows.astype(np.float16))
    else:
        steps = np.abs(rows).max(1, keepdims=True) / 127
        assert (np.abs(read[1:] - rows) <= steps * 0.5001).all()
        levels = read[3:] / steps[2:]
        close(levels, np.rint(levels), atol=1e-4)
    ids, listed = static.all_rows()
    same(ids, np.arange(len(rows)))
    same(listed, read[1:])


@pytest.mark.parametrize("row_dtype", ["float16", "int8"])
def test_narrow_rows_keep_the_models_dtype(row_dtype):
    rows, ids = [[1e-3, 2.5e-4], [254, -100]], np.array([0, 1])
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        before = gt.to_static(layer_of(gt, rows).to(dtype), row_dtype=row_dtype)
        after = gt.to_static(layer_of(gt, rows), row_dtype=row_dtype).to(dtype)
        for read in (before(ids), before.all_rows()[1], after(ids)):
            assert read.dtype == dtype
            close(read.float(), rows, rtol=0.02)
    read = gk.to_static(layer_of(gk, rows, dtype="mixed_bfloat16"), row_dtype=row_dtype)(ids)
    assert read.dtype == tf.bfloat16
    close(tf.cast(read, tf.float32), rows, rtol=0.02)


@BOTH
@pytest.mark.parametrize("row_dtype", ["float16", "int8"])
def test_every_layer_takes_narrow_rows(module, row_dtype):
    model = TorchModel().eval() if module is gt else KerasModel()
    options = {} if module is gt else {"training": False}
    static = module.to_static(model, row_dtype=row_dtype)
    for name, given in (("rows", IDS), ("fields", IDS), ("words", np.array(WORDS))):
        with torch.no_grad():
            expected = getattr(model, name)(given, **options)
        close(getattr(static, name)(given), expected, atol=8 / 254)
    close(static.words.all_rows()[1], [[1, 2], [3, 4]], atol=4 / 254)
    assert tuple(static.fields.all_rows("empty")[1].shape) == (0, 2)
    with pytest.raises(ValueError, match="static already"):
        module.to_static(static, row_dtype=row_dtype)


@BOTH
def test_what_narrow_rows_cannot_hold(module):
    def freeze(value, row_dtype):
        layer = layer_of(module, [[1, 2], [0, value]], ["a", "b"])
        return np.asarray(module.to_static(layer, row_dtype=row_dtype)(np.array(["b"])))[0, 1]

    for row_dtype in ("int4", "float32", np.int8, torch.float16, 8, ""):
        with pytest.raises(ValueError, match="Pass the string 'float16' or 'int8'"):
            freeze(1, row_dtype)
    with pytest.raises(ValueError, match=r"id 'b' .* 65520.*row_dtype='int8'"):
        freeze(-65520, "float16")
    for value in (np.nan, -np.inf):
        for row_dtype in ("float16", "int8"):
            with pytest.raises(ValueError, match=r"id 'b' .* (nan|inf).*SkipNonFinite"):
                freeze(value, row_dtype)
    assert freeze(-65519, "float16") == -65504
    close(freeze(3e38, "int8"), 3e38)
    assert abs(freeze(1e-44, "int8")) <= 1e-44


@BOTH
def test_exported_files_are_smaller(tmp_path, module):
    rows = np.random.default_rng(0).uniform(-1, 1, (10_000, 64))
    first, ids = layer_of(module, rows), np.array([[3, -1], [9999, 0]])
    second = module.DynamicEmbeddingBag(64, table=first.table, combiner="sum")

    class Both(torch.nn.ModuleList):
        def forward(self, ids):
            return self[0](ids)[:, 0] + self[1](ids)

    for row_dtype, row_bytes in ((None, 256), ("float16", 128), ("int8", 68)):
        (folder := tmp_path / str(row_dtype)).mkdir()
        if module is gt:
            static = gt.to_static(Both([first, second]), row_dtype=row_dtype)
            torch.export.save(torch.export.export(static, (torch.tensor(ids),)), folder / "m.pt2")
            served = torch.export.load(folder / "m.pt2").module()(torch.tensor(ids))
        else:
            symbol = keras.Input((2,), dtype="int64")
            model = keras.Model(symbol, first(symbol)[:, 0] + second(symbol))
            gk.to_static(model, row_dtype=row_dtype).export(folder, verbose=False)
            loaded = tf.saved_model.load(folder)
            served = loaded.serve(ids)
        close(served, [2 * rows[3], 2 * rows[9999] + rows[0]], atol=3 / 254)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        assert 0 < size - len(rows) * (8 + row_bytes) < 120_000


# Vocabularies

STRINGS = ["", "a", 'q"\\udc80\n\0', "é😀", b"\xff\xc3"]


def with_strings(strings):
    fields = {
        "word": gp.Field(table=table(strings)),
        "bag": gp.Field(share="word", combiner="sum", padding_id="-"),
    }
    return gt.DynamicFeatures(fields)


def through_a_file(thing, weights_only=True):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def has_the_strings(static):
    numbers = {text: number for number, text in enumerate(STRINGS)}
    assert static.vocabularies == {"word": numbers, "bag": {**numbers, "-": -2}}
    assert static.word.vocabulary == numbers
    given = {"word": ["é😀", "?"], "bag": [["a", "-", ""], [b"\xff\xc3"]]}
    close(static(given), [[7, 8, 4, 6], [0, 0, 9, 10]], atol=0.04)
    assert list(static.all_rows("bag")[0]) == STRINGS


@pytest.mark.parametrize("row_dtype", [None, "int8"])
@pytest.mark.parametrize("before", [[], [*"vwxyz"], ["z"], [1, 2, 3, 4, 5]], ids=str)
def test_a_state_dict_brings_its_vocabulary(before, row_dtype):
    state = gt.to_static(with_strings(STRINGS), row_dtype=row_dtype).state_dict()
    static = gt.to_static(with_strings(before), row_dtype=row_dtype)
    assert "a" not in static.vocabularies["bag"]
    static.load_state_dict(through_a_file(state))
    has_the_strings(static)
    has_the_strings(through_a_file(static, weights_only=False))
    same(static.state_dict(), state)


def test_a_state_dict_brings_its_kind_of_integer():
    static = gt.to_static(gt.DynamicEmbedding(2))
    for ids in (np.uint64([1, 2**64 - 1]), np.int64([-1, 1]), np.arange(4)):
        static.load_state_dict(gt.to_static(gt.DynamicEmbedding(2, table=table(ids))).state_dict())
        assert static.all_rows()[0].tolist() == ids.tolist()


def test_a_state_dict_that_does_not_fit_changes_nothing():
    static = gt.to_static(layer_of(gt, [[1, 127]], ["a"]), row_dtype="int8")
    for message, rows, ids, row_dtype in (
        (r"to_static\(model, row_dtype=None\)", [[3, 4]], ["b"], None),
        (r"to_static\(model, row_dtype='float16'\)", [[3, 4]], ["b"], "float16"),
        ("saved with dim=3", [[3, 4, 5]], ["b"], "int8"),
        ("without strings", [[3, 4]], [7], "int8"),
        ("without strings", [[3, 4]], [0], "int8"),
    ):
        other = gt.to_static(layer_of(gt, rows, ids), row_dtype=row_dtype)
        with pytest.raises(RuntimeError, match=message):
            static.load_state_dict(other.state_dict(), strict=False)
        same(static(["a"]), [[1, 127]])


def test_what_was_saved_before_vocabularies_were_buffers():
    static = gt.to_static(with_strings(STRINGS))
    state = {k: x.clone() for k, x in static.state_dict().items() if k.endswith(("ids", "rows"))}
    with pytest.raises(RuntimeError, match="without strings"):
        gt.to_static(with_strings([])).load_state_dict(state)
    static.word.table.rows.zero_()
    static.load_state_dict(state)
    has_the_strings(static)

    expected = static.state_dict()
    for layer in static.layers:
        vars(layer)["vocabulary"] = layer.vocabulary
        del layer.padding_id  # The first release had none.
    del static.bag.padding_string, static.word.table.strings, static.word.table.row_dtype
    loaded = through_a_file(static, weights_only=False)
    has_the_strings(loaded)
    same(loaded.state_dict(), expected)


@pytest.mark.slow
def test_an_exported_program_has_its_vocabulary(tmp_path):
    example = {"word": torch.tensor([0, 1]), "bag": torch.tensor([[0, 1], [2, 3]])}
    program = torch.export.export(gt.to_static(with_strings(STRINGS)), (example,), strict=False)
    torch.export.save(program, tmp_path / "model.pt2")
    serve = """import torch
state = torch.export.load(sys.argv[1]).state_dict
names = "layers.1.table.strings", "layers.1.padding_string"
print(json.dumps([json.loads(state[name].numpy().tobytes()) for name in names]))"""
    out = python("-c", WITHOUT_GRADPIPE + serve, tmp_path / "model.pt2").stdout
    assert json.loads(out) == [[*STRINGS[:-1], "\udcff\udcc3"], "-"]
