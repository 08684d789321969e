"""An id means the same in every type and file format that it can come in."""

import datetime
import io
import json
from decimal import Decimal

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import pytest
import tensorflow as tf
import torch
from rig import close, contents, make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe._command import main
from gradpipe.ids.reading import column_of

FRONTS = pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
DAY = datetime.date(1970, 1, 8)


def numbers(result):
    return np.asarray(result.detach() if isinstance(result, torch.Tensor) else result)


@pytest.mark.parametrize("kind", ["int64", "uint64", "string"])
def test_a_declared_kind_takes_numbers_and_their_text(kind, tmp_path):
    table = gp.Table(1, kind=kind)
    table.upsert([7.0, "8"], [[1.0], [2.0]])
    table.save(tmp_path)
    for ids in ([7, 8], ["7", "8"], [7.0, "8"], np.array([7, 8], "uint64"), pa.array(["7", "8"])):
        same(gp.Table.load(tmp_path).lookup(ids), [[1], [2]])
    assert list(map(str, table.keys())) == ["7", "8"]
    assert ("7" in table, table.remove([7]), table.remove(["8"])) == (True, 1, 1)
    with pytest.raises(ValueError, match="kind that was saved"):
        gp.Table(1, kind="int64" if kind == "string" else "string").restore(tmp_path)


@pytest.mark.parametrize("kind", ["int64", "uint64"])
def test_spelling_agrees_with_python(kind):
    limits = np.iinfo(kind)
    rng = np.random.default_rng(0)
    ids = rng.integers(limits.min, limits.max, 500, kind) >> rng.integers(64, size=500).astype(kind)
    ids = np.append(ids, np.array([0, limits.min, limits.max], kind))
    texts = [str(id) for id in ids.tolist()]
    assert [key.decode() for key in column_of(ids, kind="string").keys()] == texts  # noqa: SIM118
    same(column_of(texts, kind=kind).values.view(kind), ids)
    wrong = ["007", "+7", "-0", " 7", "7.0", "-", "1e3", "٧", str(limits.max + 1)]  # noqa: RUF001
    for text in [*wrong, str(limits.min - 1)]:
        with pytest.raises(ValueError, match="decimal spelling"):
            column_of(["1", text], kind=kind)


def test_without_a_kind_the_error_names_it():
    (table := gp.Table(1)).upsert([-7], [[1.0]])
    for ids in (["7"], [7, "7"], [2**63]):
        with pytest.raises((TypeError, ValueError), match="kind="):
            table.lookup(ids)


@pytest.mark.parametrize("front", ["torch", "eager", "traced"])
def test_a_table_without_negative_ids_takes_those_above_int64(front, tmp_path):
    large = np.array([2**64 - 1], np.uint64)
    rig = make(front, parts={"t": zeros_table()})
    rig.step(t=([5], [1]))
    rig.checkpoints(tmp_path / "run").save(1)
    for table in (rig["t"], gp.Table.load(tmp_path / "run")):
        same(table.lookup(large), [[0]])
        assert table.keys().dtype == np.int64  # A lookup changes nothing.
    rig.step(t=(large, [1]))
    assert rig["t"].keys().tolist() == [5, 2**64 - 1]
    with pytest.raises(ValueError, match="do not fit uint64"):
        rig["t"].lookup([-1])


def test_a_negative_id_that_has_no_row_yet_keeps_a_table_signed():
    rig = make("torch", [gp.Accumulate(3)], {"t": zeros_table()})
    rig.step(t=([5], [1]))
    rig.step(t=([-1], [1]))
    with pytest.raises(ValueError, match="kind='uint64'"):
        rig.step(t=(np.array([2**64 - 1], np.uint64), [1]))


@FRONTS
@pytest.mark.parametrize(("kept", "asked"), [(-1, 2**64 - 1), (2**64 - 1, -1)])
def test_a_static_copy_tells_tensors_of_equal_bits_apart(front, kept, asked):
    static = front.to_static(front.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [kept, 7]))
    as_tensor = torch.tensor if front is gt else tf.constant
    for id, row in ((kept, 1), (asked, 0)):
        same(
            numbers(static(as_tensor(np.array([id, 7], "int64" if id < 0 else "uint64")))),
            [[row], [2]],
        )


def test_a_new_id_may_have_one_mebibyte(tmp_path, monkeypatch):
    longest, too_long = "a" * 2**20, "b" * (2**20 + 1)
    table = gp.Table(1, rule=gp.rules.SGD(1.0), initializer=0.0)
    table.apply_gradients([longest], [[1.0]])
    for add in (table.upsert, table.apply_gradients):
        with pytest.raises(ValueError, match="most is 1 MiB"):
            add(["c", too_long], [[1.0], [1.0]])
    assert len(table) == 1
    same(table.lookup([too_long]), [[0]])
    with monkeypatch.context() as patch:  # Release 0.1 had no such limit.
        patch.setattr(type(table.store.space), "check_sizes", lambda *_: None)
        table.upsert([too_long], [[5.0]])
    table.save(tmp_path)
    loaded = gp.Table.load(tmp_path)
    loaded.apply_gradients([too_long], [[1.0]])
    same(loaded.lookup([too_long]), [[4]])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([True, None, False], [1, None, 0]),
        (np.array([True, False]), [1, 0]),
        (pd.Series([True, None], dtype="boolean"), [1, None]),
        (pa.array([False, True, None])[1:], [1, None]),
        ([DAY, None], [7, None]),
        (pa.array([DAY, None]), [7, None]),
        (pa.array([DAY], pa.date64()), [7]),
        (pl.Series([DAY]).cast(pl.Datetime), [7]),
        (pd.Series(pd.to_datetime([DAY, None])), [7, None]),
        ([Decimal("7.00"), None], [7, None]),
        (
            pa.chunked_array([[Decimal(7), None], [Decimal(2**63)]], pa.decimal128(30, 2)),
            [7, None, 2**63],
        ),
        (pl.Series([5, None, 2**64 - 1], dtype=pl.Int128), [5, None, 2**64 - 1]),
        ([np.ma.array([1, 2], mask=[False, True]), np.ma.array([3, 4])], [1, None, 3, 4]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_more_types(given, expected):
    column = column_of(given, allow_lists=True)
    values = column.values.view(column.kind).tolist()
    assert [v if there else None for v, there in zip(values, column.mask, strict=True)] == expected


def test_what_would_lose_something_is_refused():
    noon = datetime.datetime(2020, 1, 1, 12)
    for given in ([noon], pa.array([noon]), [Decimal("7.5")], [Decimal("1e999999")]):
        with pytest.raises((TypeError, ValueError), match=r"times of day|no whole number"):
            column_of(given)


def test_odd_containers():
    assert column_of([bytearray(b"ab"), bytearray(b"cd")]).keys().tolist() == [b"ab", b"cd"]
    none = pa.allocate_buffer(0)
    empty = pa.Array.from_buffers(pa.string(), 0, [None, none, none])
    assert column_of(pa.chunked_array([pa.array(["a"]), empty])).keys().tolist() == [b"a"]
    itself, deep = [], [1]
    itself += [itself, itself]
    for _ in range(5000):
        deep = [deep]
    for given in (itself, deep, [None, itself]):
        with pytest.raises(ValueError, match=r"32 deep|list of lists"):
            column_of(given, allow_lists=True)


def served_fields(front):
    fields = {
        "user": gp.Field(1, kind="string", padding_id=0),
        "item": gp.Field(1, kind="int64"),
        "seen": gp.Field(share="item", combiner="sum", separator="|"),
    }
    features = front.DynamicFeatures(fields)
    features.tables["user"].upsert([0, 1, 10], [[9.0], [1.0], [10.0]])
    features.tables["item"].upsert([7, 8], [[7.0], [8.0]])
    return features.eval() if front is gt else features


@FRONTS
def test_live_and_static_layers_answer_requests_alike(front):
    live = served_fields(front)
    requests = [
        ({"user": 1, "item": "7", "seen": "7| 8|"}, [1, 7, 15]),
        ({"user": "10", "item": 8.0, "seen": 8}, [10, 8, 8]),
        ({"user": "0", "item": "", "seen": ""}, [0, 0, 0]),
        ({"user": None, "item": None, "seen": None}, [0, 0, 0]),
    ]
    for layer in (live, front.to_static(live)):
        for request, expected in requests:
            same(numbers(layer([request])), [expected])
        same(numbers(layer([pair[0] for pair in requests])), [pair[1] for pair in requests])
        with pytest.raises(ValueError, match=r"item: .*'007'"):
            layer([{"user": 1, "item": "007", "seen": ""}])
        with pytest.raises(ValueError, match="written as text"):
            layer([{"user": 1, "item": 7, "seen": "[7, 8]"}])


def test_a_graph_converts_and_splits_tensors():
    live = served_fields(gk)
    frame = {"user": [1, 0], "item": ["7", ""], "seen": ["7| 8|", ""]}
    frame = {name: tf.constant(column) for name, column in frame.items()}
    for layer in (live, gk.to_static(live), type(live).from_config(live.get_config())):
        for name, table in layer.tables.items():
            if not len(table) and layer.field_layers[0].static_rows is None:
                table.upsert(keys := live.tables[name].keys(), live.tables[name].lookup(keys))
        call = tf.function(lambda frame, layer=layer: layer(frame))
        same(call(frame), [[1, 7, 15], [0, 0, 0]])
        with pytest.raises(tf.errors.InvalidArgumentError, match="decimal spelling"):
            call({**frame, "item": tf.constant(["007", "1"])})


def test_a_static_copy_refuses_what_the_live_layer_does():
    for keys, asked in ((["1", "10"], [1]), ([-1, 7], ["7"]), ([-1, 7], [2**64 - 1])):
        features = gt.DynamicFeatures({"user": 1})
        features.tables["user"].upsert(keys, [[1.0], [2.0]])
        for layer in (features, gt.to_static(features)):
            with pytest.raises((TypeError, ValueError), match="kind="):
                layer({"user": asked})


@FRONTS
def test_text_in_a_bag_needs_a_separator(front):
    with pytest.raises(ValueError, match="separator="):
        front.DynamicFeatures({"seen": gp.Field(1, combiner="sum")})({"seen": ["[8, 9]"]})
    with pytest.raises(ValueError, match="a separator makes lists"):
        front.DynamicFeatures({"seen": gp.Field(1, separator=",")})


def clicks(rng):
    def blanked(values):
        return [None if rng.random() < 0.3 else value for value in values]

    seen = ["|".join(map(str, rng.integers(9, size=rng.integers(1, 3)))) for _ in range(24)]
    users = [str(n) if n < 7 else f"u{n}" for n in rng.integers(1, 9, size=24)]
    items = pd.array(blanked(rng.integers(9, size=24).tolist()), "Int64")
    return pd.DataFrame({"user": users, "item": items, "seen": blanked(seen)})


def read_back(part):
    """The same rows as each library reads them from each format."""
    csv = part.to_csv(index=False).encode()
    lines = part.to_json(orient="records", lines=True).encode()
    parquet = part.to_parquet(index=False)
    for data, readers in (
        (csv, (pd.read_csv, pl.read_csv, pyarrow.csv.read_csv)),
        (parquet, (pd.read_parquet, pl.read_parquet, pyarrow.parquet.read_table)),
        (lines, (lambda f: pd.read_json(f, lines=True), pl.read_ndjson, pyarrow.json.read_json)),
    ):
        yield from (reader(io.BytesIO(data)) for reader in readers)
    yield [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize("seed", range(3))
def test_every_way_to_read_a_log_trains_the_same_rows(seed):
    def job():
        fields = {"user": gp.Field(2, kind="string"), "item": gp.Field(2, kind="int64")}
        fields["seen"] = gp.Field(share="item", combiner="mean", separator="|")
        layer = gt.DynamicFeatures(fields, seed=1)
        return layer, gt.Optimizer(torch.optim.Adam(layer.parameters()), model=layer)

    rng = np.random.default_rng(seed)
    frame, jobs = clicks(rng), [job() for _ in range(10)]
    cuts = [0, *np.sort(rng.choice(np.arange(1, 24), 9, replace=False)), 24]
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        for (layer, optimizer), chunk in zip(jobs, read_back(frame[start:stop]), strict=True):
            layer(chunk).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
    first = jobs[0][0].eval()
    assert set(first.tables["user"].keys()) == set(frame.user)
    for layer, _ in jobs[1:]:
        for name, table in layer.tables.items():
            same(contents(table), contents(first.tables[name]))
    *_, requests = read_back(frame)
    static = gt.to_static(first)
    close(np.vstack([numbers(static([request])) for request in requests]), numbers(first(frame)))


def test_keras_inputs_follow_the_fields():
    blank = pd.DataFrame({"coupon": [np.nan] * 2, "seen": [np.nan] * 2})
    with pytest.raises(ValueError, match=r"coupon: .*kind="):
        gk.DynamicFeatures({"coupon": 1}).inputs(blank)
    fields = {"coupon": gp.Field(1), "seen": gp.Field(1, combiner="sum", separator=" ")}
    features = gk.DynamicFeatures(fields, kind="string")
    inputs = features.inputs(blank)
    model = keras.Model(inputs, features(inputs))
    model.compile(gk.Optimizer(keras.optimizers.SGD()), "mse")
    for frame in (
        blank,
        {"coupon": [7, 8], "seen": [1, 2]},
        {"coupon": ["x", 7], "seen": ["1 b", None]},
    ):
        model.train_on_batch(features.tensors(frame), np.ones((2, 2)))
    assert [list(table.keys()) for table in features.tables.values()] == [["7", "8", "x"], [*"12b"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user;item\n1;2\n", "separator ';'"),
        ("user\titem\n1\t2\n", r"separator '\\t'"),
        ("User,Item\n1,2\n", "only in case"),
        ("user, item\n1, 2\n", "' item' differs"),
        ("Clicks of May,\nuser,item\n1,2\n", "title row"),
        ("users,item\n1,2\n", "nearest to 'user' is 'users'"),
    ],
)
def test_a_column_that_is_not_found_gets_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        gt.DynamicFeatures({"user": 1, "item": 1})(pd.read_csv(io.StringIO(text)))


@pytest.mark.parametrize("bags", [[[1, 2], [30, 40]], [["1", "2"], ["30", "40"], ["1", "40"]]])
def test_a_loader_needs_collate_for_lists(bags):
    features = gt.DynamicFeatures({"seen": gp.Field(1, combiner="sum", kind="int64")}).eval()
    features.tables["seen"].upsert([1, 2, 30, 40], [[1.0], [2.0], [30.0], [40.0]])
    records = [{"seen": bag, "label": 0.5} for bag in bags]
    (batch,) = torch.utils.data.DataLoader(records, len(bags))
    with pytest.raises(ValueError, match="collate_fn"):
        features(batch)
    (batch,) = torch.utils.data.DataLoader(records, len(bags), collate_fn=gt.collate)
    assert features(batch)[:, 0].tolist() == [sum(map(int, bag)) for bag in bags]
    assert batch["label"].tolist() == [0.5] * len(bags)


NAMES = ["output", "dim", "training", "a:text", "b\x1b[2J", "a.b", "a/b", 0, "", "price (€)"]


@pytest.mark.parametrize("name", NAMES)
def test_a_field_may_have_an_awkward_name(name, tmp_path, capsys):
    def job():
        model = gt.DynamicFeatures({"a": 1, name: 1}, initializer=0.0)
        sgd = torch.optim.SGD(model.parameters(), 1.0)
        return model, gt.Optimizer(sgd, [gp.Accumulate(2, "sum")], model=model)

    model, optimizer = job()
    model({"a": ["ann"], name: ["bo"]}).sum().backward(), optimizer.step()
    gt.Checkpoints(tmp_path, model, optimizer).save(1)
    model, optimizer = job()
    gt.Checkpoints(tmp_path, model, optimizer).restore()
    optimizer.flush()
    assert model.eval()({"a": ["ann"], name: ["bo"]}).tolist() == [[-1, -1]]
    assert main(["inspect", str(tmp_path)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    loaded = job()[0]
    loaded.load_state_dict(model.state_dict())
    for layer in (loaded.eval(), gt.to_static(model)):
        assert layer(pd.DataFrame({name: ["bo"], "a": ["cy"]})).tolist() == [[0, -1]]
    renamed = gt.DynamicFeatures({"c.d": 1})
    gt.Checkpoints(tmp_path / "trained", model).save(1)
    gt.Checkpoints(tmp_path / "trained", renamed).warm_start(rename={name: "c.d"})
    same(renamed.tables["c.d"].lookup(["bo"]), [[-1]])


def test_keras_takes_awkward_names_too(tmp_path):
    def job():
        features = gk.DynamicFeatures(dict.fromkeys(["a", *NAMES], 1), initializer=0.0)
        inputs = features.inputs(frame)
        model = keras.Model(inputs, features(inputs))
        model.compile(gk.Optimizer(keras.optimizers.SGD(1.0)), lambda _, y: -keras.ops.sum(y))
        return features, model

    frame = pd.DataFrame({name: [f"id {n}"] for n, name in enumerate(["a", *NAMES])})
    features, model = job()
    model.fit(features.tensors(frame), np.zeros(1), verbose=0)
    assert features.tables[0].keys().tolist() == frame[0].tolist()
    model.save(tmp_path / "model.keras")
    gk.Checkpoints(tmp_path / "run", model).save(1)
    gk.Checkpoints(tmp_path / "run", restored := job()[1]).restore()
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    gk.to_static(model).export(tmp_path / "out", verbose=False)
    served = tf.saved_model.load(tmp_path / "out")
    for each in (
        restored,
        loaded,
        gk.to_static(model),
        served.serve,
    ):
        same(each(features.tensors(frame)), np.ones((1, len(NAMES) + 1)))


def test_an_error_shows_a_name_as_text():
    with pytest.raises(TypeError, match=r"'b.x1b.2J': ids are"):
        gt.DynamicFeatures({"b\x1b[2J": 1})({"b\x1b[2J": [1.5j]})
