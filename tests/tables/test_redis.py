"""RedisTable, on a real server."""

import io
import pickle
import signal
import subprocess
import sys
import threading
import time
import urllib.parse
from multiprocessing.reduction import ForkingPickler

import keras
import numpy as np
import pytest
import redis
import torch
from bare import first_values, train
from processes import SUPPORT, python, redis_server
from rig import close, make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim import formulas
from gradpipe.optim.gradients import merge
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.redis.server import without_password
from gradpipe.tensorflow import v1

SGD = formulas.sgd(1.0)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as (address, _):
        yield address


@pytest.fixture
def connect(url, request):
    return lambda dim=1, *more, **options: gp.RedisTable(
        url, request.node.name, dim, *more, **{"initializer": 0.0, **options}
    )


def begin(table, ids, grads, formula=SGD):
    """An update that has read the server, and will write when it is called."""
    grads = np.float32(grads).reshape(len(ids), table.dim)
    gradients = merge(table.store.space.accept(ids, fix_kind=True)[0], grads, DEFAULT_THREADS)
    group = StoreGroup([table.store])
    (transaction,) = group.prepare(gradients, [formula], np.ones(1), DEFAULT_THREADS)
    return transaction.commit


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop"])
@pytest.mark.parametrize("ids", [[-(2**63), 7, 7], ["", "é", "é"]])
def test_one_worker_trains_as_on_a_local_table(framework, connect, optimizer, ids):
    options = {"initializer": gp.init.Normal(), "seed": 3}
    parts = {"far": connect(3, **options), "near": gp.Table(3, **options)}
    rig = make(framework, [gp.Accumulate(2), gp.GlobalNormClip(1)], parts, optimizer, 0.1)
    for grads in np.random.default_rng(0).normal(size=(6, 3, 3)):
        rig.step(far=(ids, grads), near=(ids, grads))
    other = connect(3)
    same(other.keys(), rig["near"].keys())
    same(other.lookup(ids), rig.rows("near", ids))
    same(other.state(ids), rig["near"].state(ids))
    assert (len(other), ids[0] in other) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("write_back", ["delta", "overwrite"])
def test_two_processes_on_one_row(url, connect, write_back, request):
    program = f"""
import sys, gradpipe as gp, rig
table = gp.RedisTable({url!r}, {request.node.name!r}, 1, {write_back!r}, initializer=0.0)
job = rig.make(sys.argv[1], [], {{"t": table}})
job.step(t=([2], [1]))
print(flush=True); input()
for _ in range(400):
    job.step(t=([1], [1]))
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": SUPPORT}
    workers = [
        subprocess.Popen([sys.executable, "-c", program, f], **options) for f in ("torch", "traced")
    ]
    try:
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.write(b"\n")
            worker.stdin.close()
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    total = connect().lookup([1]).item()
    assert total == -800 if write_back == "delta" else -800 < total < 0


@pytest.mark.parametrize(("write_back", "row", "sums"), [("delta", 3, 25), ("overwrite", 4, 16)])
def test_two_workers_create_the_same_id(connect, write_back, row, sums):
    adagrad = formulas.adagrad(1.0, initial=0.0)
    workers = [connect(600, write_back, initializer=5.0) for _ in range(2)]
    for commit in [begin(w, [1], [g] * 600, adagrad) for w, g in zip(workers, (3, 4), strict=True)]:
        commit()
    same(workers[0].lookup([1]), np.full((1, 600), row))
    same(workers[0].state([1])["accumulator"], np.full((1, 600), sums))


def test_a_row_removed_meanwhile_stays_removed(connect):
    worker, admin = connect(), connect()
    admin.upsert([1, 2, 3], [[1], [2], [3]])
    first_values(worker, [1, 2, 3, 4])
    admin.remove([1])  # After the lookup.
    commit = begin(worker, [1, 2, 3, 4], [1] * 4)
    admin.remove([2])  # After the update has read it.
    commit()
    same(admin.keys(), [3, 4])
    train(worker, [1])
    assert 1 in admin


@pytest.mark.slow
def test_adam_is_stable_with_24_equally_stale_workers(connect):
    workers, adam = (
        [connect(4, initializer=1.0) for _ in range(24)],
        formulas.adam(0.002, 0.9, 0.999, eps=1e-8),
    )
    for _ in range(150):
        for commit in [begin(w, [1], first_values(w, [1]), adam) for w in workers]:
            commit()
    state = workers[0].state([1])
    assert np.abs(workers[0].lookup([1])).max() < 0.1
    assert np.abs(state["m"]).max() < 1
    assert (state["v"] > 0).all()


def lose_the_next_reply(monkeypatch):
    """Returns a list, which gets the result of the script whose reply is lost."""
    read, lost = redis.Connection.read_response, []

    def lose_first_reply(connection, *arguments, **options):
        reply = read(connection, *arguments, **options)
        if not lost:
            lost.append(reply[0])
            raise redis.TimeoutError
        return reply

    monkeypatch.setattr(redis.Connection, "read_response", lose_first_reply)
    return lost


def test_a_retry_after_a_lost_reply_applies_once(connect, monkeypatch):
    table = connect()
    train(table, [1])
    commit = begin(table, [1], [1])
    lost = lose_the_next_reply(monkeypatch)
    commit()
    assert (lost, table.lookup([1]), connect()._store.steps_for(())) == ([1], -2, 2)


def test_a_retry_after_a_lost_reply_counts_the_removed_rows(connect, monkeypatch):
    table = connect()
    train(table, [1, 2, 3])
    table.remove([3])  # The server now knows the script.
    lost = lose_the_next_reply(monkeypatch)
    assert (table.remove([1, 2, 3]), lost) == (2, [2])


@pytest.mark.parametrize(("stored", "asked"), [(7, "7"), ("7", 7)])
def test_a_reader_that_came_first_learns_the_kind_of_id(connect, stored, asked):
    readers = connect(), connect()
    connect().upsert([stored], [[1]])
    for question in (readers[0].lookup, readers[1].__contains__):
        with pytest.raises(TypeError, match="Convert them"):
            question(asked)


def test_a_large_batch_is_split(connect):
    table, ids = connect(64), np.arange(10_000)
    train(table, ids, ids[:, None].astype(np.float32))
    same(table.lookup(ids)[:, -1], -ids)
    assert connect(64)._store.steps_for(()) == 1


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["hung", "dead"])
def test_a_lost_server(tmp_path, fate):
    with redis_server(tmp_path) as (address, server):
        table = gp.RedisTable(address, "t", 1, timeout=0.3)
        server.send_signal(fate)
        time.sleep(0.1)
        with pytest.raises(ConnectionError, match=f"cannot reach {address}.*Check the server"):
            table.lookup([1])


@pytest.mark.parametrize("loss", ["rows", "meta", "all", "all, and made again"])
def test_every_call_notices_a_loss(url, connect, loss):
    table, client = connect(), redis.Redis.from_url(url)
    train(table, [1, 2])
    commit, saved = begin(table, [1], [1]), table._store.snapshot()
    for key in ("rows", "meta") if "all" in loss else (loss,):
        client.delete(f"gradpipe:{{{table._store.name}}}:{key}")
    if "again" in loss:
        (other := connect()).upsert([1], [[5]])
        with pytest.raises(ValueError, match="created after this state was saved"):
            other._store.restore(saved)
    for call in (
        *(commit, table.keys, table.__len__, table._store.snapshot),
        *(lambda f=f: f(1) for f in (table.lookup, table.state, table.remove, table.__contains__)),
        *(
            lambda: table.upsert(1, [1]),
            lambda: train(table, [1]),
            lambda: first_values(table, [1]),
        ),
        *[connect] * ("all" not in loss),
    ):
        with pytest.raises(RuntimeError, match=r"is gone from.*noeviction"):
            call()
    assert "again" not in loss or other.lookup(1) == 5


def test_a_real_eviction_raises_and_removing_every_row_does_not(tmp_path):
    with redis_server(tmp_path) as (address, _):
        table, client = gp.RedisTable(address, "t", 256), redis.Redis.from_url(address)
        table.upsert([1], np.ones((1, 256)))
        assert (table.remove([1]), len(table), table.lookup(1).any()) == (1, 0, False)
        client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "4mb")
        with pytest.raises(RuntimeError, match="evicted it"):
            for ids in np.arange(10_000).reshape(-1, 100):
                table.upsert(ids, np.ones((100, 256)))


def test_a_step_outlasts_a_restart(tmp_path):
    with redis_server(tmp_path) as (address, server):
        table = gp.RedisTable(address, "t", 1, initializer=0.0, timeout=30)
        train(table, [1])
        redis.Redis.from_url(address).save()
        server.kill()
    (step := threading.Thread(target=train, args=(table, [1]))).start()
    step.join(1.5)
    with redis_server(tmp_path, urllib.parse.urlsplit(address).port):
        step.join()
        assert table.lookup(1) == -2


@pytest.mark.slow
def test_a_password_is_never_saved(tmp_path):
    with redis_server(tmp_path) as (address, _):
        redis.Redis.from_url(address).config_set("requirepass", "s3cr@t")
        table = gp.RedisTable(address.replace("//", "//:s3cr%40t@"), "t", 1)
        table.upsert([1], [[5]])
        torch.save(make("torch", [], {"t": table}).model, file := io.BytesIO())
        assert b"s3cr" not in file.getvalue()
        assert pickle.loads(pickle.dumps(table)).lookup(1) == 5
        (tmp_path / "saved").write_bytes(pickle.dumps(table))
        (tmp_path / "sent").write_bytes(ForkingPickler.dumps(table))
        load = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).lookup(1))"
        assert python("-c", load, tmp_path / "sent").stdout == "[5.]\n"
        assert (
            "GRADPIPE_REDIS_PASSWORD" in python("-c", load, tmp_path / "saved", check=False).stderr
        )
        given = {"GRADPIPE_REDIS_PASSWORD": "s3cr@t"}
        assert python("-c", load, tmp_path / "saved", env=given).stdout == "[5.]\n"


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("redis://127.0.0.1:1/0", "redis://127.0.0.1:1/0"),
        ("redis://me:a:b@c@127.0.0.1:1/2", "redis://me@127.0.0.1:1/2"),
        ("rediss://127.0.0.1?password=a&db=2&ssl_password=b", "rediss://127.0.0.1?db=2"),
        ("unix://:a@/redis.sock?password=b", "unix:///redis.sock"),
    ],
)
def test_a_url_loses_only_its_passwords(given, saved):
    assert without_password(given) == saved


def test_workers_must_agree(connect):
    train(connect(seed=1), [1], formula=formulas.adagrad(1.0, initial=0.0))
    with pytest.raises(ValueError, match="has dim 1, not 2"):
        connect(2)
    with pytest.raises(ValueError, match="has seed 1, not 2"):
        connect(seed=2)
    with pytest.raises(TypeError, match="table of int64 ids"):
        connect().lookup(["a"])
    with pytest.raises(ValueError, match="one kind of optimizer"):
        train(connect(), [1], formula=formulas.adam(1.0, 0.9, 0.9))


def test_models_save_only_the_name(connect, tmp_path):
    table = connect()
    table.upsert([1], [[5]])
    model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(1, table=table)])
    model.save(tmp_path / "model.keras")
    static = gk.to_static(model)
    table.upsert([1], [[6]])
    same(keras.saving.load_model(tmp_path / "model.keras")(np.array([1])), [[6]])
    same(static(np.array([1])), [[5]])


@pytest.mark.parametrize(
    ("own", "bp_v2", "row"), [("overwrite", True, -11), ("delta", False, -1), ("delta", None, -11)]
)
def test_bp_v2_chooses_the_write_back(connect, monkeypatch, own, bp_v2, row):
    table, other = connect(1, own), connect()
    rig, fetch = make("eager", [], {"t": table}), table._store.fetch
    rig.optimizer = v1.DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0), bp_v2)
    monkeypatch.setattr(table._store, "fetch", lambda *a: (fetch(*a), train(other, [1], 10.0))[0])
    rig.step(t=([1], [1]))
    close(other.lookup([1]), [[row]])
    assert table._store.write_back == own


def test_a_version_leaves_the_rows_on_the_server(framework, connect, tmp_path):
    rig = make(framework, [], {"w": [0], "t": connect(), "local": gp.Table(1, initializer=0.0)})
    checkpoints = rig.checkpoints(tmp_path)
    for step in (1, 2):
        rig.step(w=[1], t=([7], [1]), local=([7], [1]))
        checkpoints.save(step)
    train(connect(), [7])
    again = make(framework, [], {"w": [0], "t": connect(), "local": gp.Table(1, initializer=0.0)})
    again.checkpoints(tmp_path).restore()
    same([again["w"], again.rows("t", [7])[0], again.rows("local", [7])[0]], [[-2], [-3], [-2]])
