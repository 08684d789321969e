"""A RedisTable has the rows that a program asks for, or it raises: states, copies and losses."""

import copy
import pickle
import urllib.parse

import keras
import numpy as np
import pytest
import redis
import torch
from bare import train
from processes import redis_server
from rig import close, make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

CHANGES = {
    "update": lambda table: train(table, [1]),
    "upsert": lambda table: table.upsert([1], [[9]]),
    "new row": lambda table: table.upsert([2], [[9]]),
    "remove": lambda table: table.remove([1]),
}


@pytest.fixture
def url(tmp_path):
    """Each test has a server of its own, since some empty it."""
    with redis_server(tmp_path) as (own_url, _):
        yield own_url


@pytest.fixture
def connect(url):
    """Each call gives another worker's table. At first, the id 1 has the row 5."""

    def table(**options):
        return gp.RedisTable(url, "users", 1, initializer=0.0, seed=1, **options)

    table().upsert([1], [[5]])
    return table


def keras_model(table):
    layer = gk.DynamicEmbedding(1, table=table, name="rows")
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def by_state_dict(table, folder):
    state = copy.deepcopy(gt.DynamicEmbedding(1, table=table).state_dict())
    return lambda other: gt.DynamicEmbedding(1, table=other).load_state_dict(state)


def by_get_weights(table, folder):
    weights = keras_model(table).get_weights()
    return lambda other: keras_model(other).set_weights(weights)


def by_weights_file(table, folder):
    keras_model(table).save_weights(folder / "saved.weights.h5")
    return lambda other: keras_model(other).load_weights(folder / "saved.weights.h5")


@pytest.fixture(params=[by_state_dict, by_get_weights, by_weights_file])
def save(request, tmp_path):
    """Saves the model of a table, and returns a function that loads it into that of another."""
    return lambda table: request.param(table, tmp_path)


def refused(cause):
    return pytest.raises((ValueError, RuntimeError), match=cause)


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_older_than_the_tables_own_changes_is_refused(connect, save, change):
    table = connect()
    load = save(table)
    CHANGES[change](table)
    with refused("cannot go back"):
        load(table)
    save(table)(table)


def test_a_state_loads_beside_other_workers_changes(connect, save):
    table = connect()
    train(table, [1])
    load = save(table)
    train(connect(), [1])
    for worker in (table, connect(), pickle.loads(pickle.dumps(table))):
        load(worker)
        assert worker.lookup(1) == 3


def test_an_edit_that_changes_nothing_does_not_outdate_a_state(connect):
    state = gt.DynamicEmbedding(1, table=connect()).state_dict()
    layer = gt.DynamicEmbedding.from_pretrained([[5.0]], [1], table=connect())
    layer.table.remove([2])
    layer.load_state_dict(state)


def test_keras_cannot_restore_the_best_weights(connect):
    model = keras_model(connect())
    model.compile(gk.Optimizer(keras.optimizers.SGD(2.0)), "mse")  # Each step makes it worse.
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    with refused("cannot go back"):
        model.fit(np.array([1]), np.zeros(1), epochs=3, callbacks=[stop], verbose=0)


def test_a_state_of_a_table_that_was_made_again_is_refused(url, connect, save):
    table = connect()
    load, pickled = save(table), pickle.dumps(table)
    redis.Redis.from_url(url).flushall()
    with refused("created after this state was saved"):
        load(connect())
    with refused("created after this state was saved"):
        pickle.loads(pickled)
    load(connect(check_saved=False))


def test_a_restart_from_older_data_is_noticed_however_far_others_have_come(tmp_path):
    with redis_server(tmp_path) as (address, _):
        trainer = gp.RedisTable(address, "t", 1, initializer=0.0)
        train(trainer, [1])
        idle, earlier = gp.RedisTable(address, "t", 1), by_state_dict(trainer, tmp_path)
        reader = gp.RedisTable(address, "t", 1)
        redis.Redis.from_url(address).save()
        train(trainer, [1])
        later, pickled = by_state_dict(trainer, tmp_path), pickle.dumps(trainer)
        assert reader.lookup(1) == -2
    with redis_server(tmp_path, urllib.parse.urlsplit(address).port):
        for updates in range(3):
            for table in (trainer, reader):
                for call in (*CHANGES.values(), len, lambda table: table.lookup(1)):
                    with pytest.raises(RuntimeError, match="restarted from older data"):
                        call(table)
            with refused("gone back to older data"):
                later(gp.RedisTable(address, "t", 1))
            with refused("gone back to older data"):
                pickle.loads(pickled)
            earlier(gp.RedisTable(address, "t", 1))
            later(gp.RedisTable(address, "t", 1, check_saved=False))
            assert idle.lookup(1) == -1 - updates
            train(idle, [1])


def test_a_copy_is_refused_and_a_static_one_keeps_its_rows(connect):
    table = connect()
    model = make("torch", [], {"t": table}).model
    for make_copy in (copy.deepcopy, torch.optim.swa_utils.AveragedModel):
        with pytest.raises(TypeError, match=r"cannot be copied.*to_static"):
            make_copy(model)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(table)
    static = gt.to_static(model)
    train(table, [1])
    same(static.t(torch.tensor([1])), [[5]])


def test_only_a_table_that_is_new_can_be_reset(url, connect):
    gt.DynamicEmbedding(1, table=gp.RedisTable(url, "unused", 1)).reset_parameters()
    layer = gt.DynamicEmbedding(1, table=connect())
    with pytest.raises(RuntimeError, match=r"cannot be reset.*another name"):
        layer.reset_parameters()
    assert layer.table.lookup(1) == 5
    train(layer.table, [1])
    layer.table.remove([1])  # Its step count stays.
    with pytest.raises(RuntimeError, match="cannot be reset"):
        layer.reset_parameters()


# What gradpipe 0.1 wrote after Adagrad(1.0) had applied the gradient 3 to the id 7.
RELEASED_META = {
    "birth": "925a3083eae43ef8",
    "format": "1",
    "dim": "1",
    "seed": "1",
    "kind": "int64",
    "slots": '[["accumulator", 0.0, true, true]]',
    "steps": "1",
    "filled": "1",
}
RELEASED_ROWS = {b"\x07\x00\x00\x00\x00\x00\x00\x00": b"\x00\x00\x80\xbf\x00\x00\x10A"}
RELEASED_STATE = (
    b'@\x00\x00\x00\x00\x00\x00\x00{"header":{"dtype":"U8","shape":[64],"data_offsets":[0,64]}}    '
    b'{"birth": "925a3083eae43ef8", "redis": "released", "version": 1}'
)


def test_what_version_0_1_wrote_resumes(url):
    client = redis.Redis.from_url(url)
    client.hset("gradpipe:{released}:meta", mapping=RELEASED_META)
    client.hset("gradpipe:{released}:rows", mapping=RELEASED_ROWS)
    table = gp.RedisTable(url, "released", 1, rule=gp.rules.Adagrad(1.0))
    layer = gt.DynamicEmbedding(1, table=table)
    state = {
        "weight": torch.tensor([2.0**-13]),
        "_extra_state": torch.tensor([list(RELEASED_STATE)], dtype=torch.uint8),
    }
    layer.load_state_dict(state)
    table._store.__setstate__(RELEASED_META["birth"])  # A pickle's state was the birth alone.
    table.apply_gradients([7], [[4.0]])
    close(table.lookup([7]), [[-1 - 4 / 5]])
    with refused("cannot go back"):
        layer.load_state_dict(state)
