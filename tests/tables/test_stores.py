"""The stores' contract, and what the local store adds. test_workers.py runs it on shards."""

import itertools

import numpy as np
import pytest
import store_contract
from bare import look_up, on, prepare, train
from processes import redis_server
from rig import close, contents, make, same, zeros_table

import gradpipe as gp
from gradpipe.engine.storage import disk
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim import formulas
from gradpipe.optim.plan import run_update

NAMES = map("table {}".format, itertools.count())


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as (address, _):
        yield address


@pytest.fixture(params=["local", "bounded", "bfloat16", "disk", "redis"])
def new(request, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_BLOCK_BYTES", 1)

    def table(**options):
        options = {"initializer": 0.0, **options}
        if request.param == "redis":
            return gp.RedisTable(request.getfixturevalue("url"), next(NAMES), 2, **options)
        if request.param == "bfloat16":
            options["row_dtype"] = "bfloat16"
        if request.param == "disk":
            options["storage"] = gp.OnDisk(tmp_path, 32)
        limits = {"max_rows": 6, "ttl": 5, "eviction": "lfu"} if request.param == "bounded" else {}
        return gp.Table(2, **options, **limits)

    return table


EACH_KIND = pytest.mark.parametrize(
    "ids", [store_contract.INTEGERS, store_contract.STRINGS], ids=["int", "str"]
)


@pytest.mark.slow
@EACH_KIND
@pytest.mark.parametrize("check", store_contract.CHECKS)
def test_the_contract(new, check, ids):
    check(new, ids)


@EACH_KIND
@pytest.mark.parametrize("row_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("check", store_contract.CHECKS)
def test_the_contract_on_a_device(device, check, row_dtype, ids):
    settings = {"initializer": 0.0, "row_dtype": row_dtype, "storage": "device"}
    check(lambda **options: on(device, gp.Table(2, **settings | options)), ids)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_one_batch_of_mixed_widths_rules_and_limits_equals_each_table_alone(threads):
    def tables():
        return [
            gp.Table(8, seed=1, rule=gp.rules.RowwiseAdagrad(0.1), max_rows=3000),
            gp.Table(33, seed=2, min_count=2, sketch_size=9000),
            gp.Table(64, seed=3, rule=gp.rules.Ftrl(0.1), ttl=2, max_rows=4000, eviction="lfu"),
        ]

    rng, together, alone = np.random.default_rng(0), tables(), tables()
    adam, team = formulas.adam(0.1, 0.9, 0.99, eps=1e-8), Threads(lambda: threads)
    for _ in range(4):
        ids, grads = rng.zipf(1.1, (3, 20_000)) % 30_000, rng.normal(size=(20_000, 105))
        rows, transactions = prepare(together, ids, grads, adam, team)
        run_update(transactions)
        parts = zip(alone, ids, np.split(grads, [8, 41], axis=1), strict=True)
        same(rows, np.hstack([train(table, own, part, adam) for table, own, part in parts]))
    for ours, theirs in zip(together, alone, strict=True):
        same(contents(ours), contents(theirs))


@pytest.mark.parametrize("change", ["remove", "restore", "grow"])
def test_a_plan_that_the_table_has_outlived_is_made_again(change, tmp_path):
    table = zeros_table()
    table.upsert([2, 1], [[20], [10]])
    table.save(tmp_path)
    group, plan, _ = look_up([table], [np.array([1, 2, 3])])
    gradients = group.gradients(plan, np.float32([[1], [2], [3]]), DEFAULT_THREADS)
    if change == "remove":  # Id 3 takes over the position of id 1.
        table.remove([1])
        table.upsert([3], [[30]])
    elif change == "restore":  # Loading orders the rows by id.
        table.restore(tmp_path)
    else:
        table.upsert(np.arange(3, 50_000), np.full((49_997, 1), 30))
    before = table.lookup([1, 2, 3])
    same(group.gather(plan, DEFAULT_THREADS), before)
    run_update(group.prepare(gradients, [formulas.sgd(1.0)], np.ones(1), DEFAULT_THREADS))
    same(table.lookup([1, 2, 3]), before - [[1], [2], [3]])


def test_a_failed_step_keeps_the_state_of_the_optimizer_before(front):
    def rate(updates):
        return 1 if updates == 0 else -1

    parts = {"t": zeros_table(), "u": zeros_table(rule=gp.rules.SGD(rate))}
    grads = dict.fromkeys(parts, ([1], [1]))
    make(front, [], parts, "Adam").step(**grads)
    before, rig = contents(parts["t"]), make(front, [], parts, "Adagrad")
    with pytest.raises((ValueError, *rig.errors), match="lr at update 1 is -1"):
        rig.step(**grads)
    same(contents(parts["t"]), before)
    assert list(parts["t"].state([1])) == ["m", "v"]


@pytest.mark.slow
@pytest.mark.parametrize("why", ["frozen", "frozen in a window", "skipped", "cleared"])
def test_strings_that_never_get_a_row_are_forgotten(framework, why):
    if why == "cleared" and framework != "torch":
        pytest.skip("Only PyTorch has zero_grad")
    processors = {
        "frozen": [gp.Freeze("t")],
        "frozen in a window": [gp.Accumulate(3), gp.Freeze("t")],
        "skipped": [gp.SkipNonFinite()],
    }
    rig, sizes = make(framework, processors.get(why, []), {"w": [0], "t": zeros_table()}), []
    for start in range(0, 300_000, 5000):
        grads = {"t": ([str(i) for i in range(start, start + 5000)], np.ones(5000))}
        if why == "cleared":
            rig.backward(grads)
            rig.optimizer.zero_grad()
        else:
            rig.step(w=[np.nan if why == "skipped" else 1], **grads)
        sizes.append(rig["t"].stats().bytes)
    assert len(rig["t"]) == 0
    assert max(sizes[30:]) < 1.05 * max(sizes[:15])


def test_a_long_window_keeps_all_its_strings(framework):
    rig = make(framework, [gp.Accumulate(12, "sum")], {"t": zeros_table()})
    for start in range(0, 60_000, 5000):
        rig.step(t=([str(i) for i in range(start, start + 5000)], np.ones(5000)))
    close(rig.rows("t", ["0", "59999"]), [[-1], [-1]])


def test_each_folder_has_its_own_cursor(tmp_path):
    table = gp.Table(16, seed=1)
    train(table, np.arange(5000))
    for number in range(6):
        folder = tmp_path / "ab"[number % 2]
        old = set(folder.rglob("*.safetensors"))
        table.save(folder, incremental=True)
        added = sum(file.stat().st_size for file in set(folder.rglob("*.safetensors")) - old)
        assert (added < 5000) == (number >= 2)
        same(contents(gp.Table.load(folder)), contents(table))
        table.restrict(len(table) - 1)
        train(table, [100 + number])
