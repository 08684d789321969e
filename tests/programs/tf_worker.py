"""Checks that each MultiWorkerMirroredStrategy worker runs."""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import rig
import tensorflow as tf
import versioned_jobs as versions
import worker_cases
from rig import close, same
from worker_cases import RANK, SIZE

import gradpipe as gp
import gradpipe.tensorflow as gk
from gradpipe.tensorflow import DynamicEmbedding
from gradpipe.tensorflow.distributed import peers, sharded

strategy = None


def start(folder):
    global strategy
    cluster = {"worker": [f"127.0.0.1:{23450 + rank}" for rank in range(SIZE)]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": RANK}}
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy()


def finish():
    """The last check ends all collectives. A worker that leaves takes the others with it."""
    folder, last_check = Path(sys.argv[3]), sys.argv[-1]
    for _ in range(300):
        time.sleep(0 if len(list(folder.glob(f"{last_check}-*.passed"))) == SIZE else 0.1)
    os._exit(0)


def make(*arguments, front="traced", **options):
    with strategy.scope():
        job = rig.make(front, *arguments, **options)
    train = job.train
    job.train = lambda *inputs: strategy.run(train, inputs)
    return job


for case in worker_cases.CASES:
    globals()[case.__name__] = lambda folder, case=case: case(make)


def sharded_table(*arguments, **options):
    with strategy.scope():
        return gk.ShardedTable(*arguments, **options)


for case in worker_cases.SHARDED:
    globals()[case.__name__] = lambda folder, case=case: case(make, sharded_table)


def eager_loop(folder):
    worker_cases.known_answers(lambda *arguments: make(*arguments, front="eager"))


def workers_start_alike_and_reduce_before_a_clip(folder):
    keras.utils.set_random_seed(RANK)
    with strategy.scope():
        row = DynamicEmbedding(4)([1])
    rows = strategy.gather(strategy.run(lambda: row), 0)
    same(rows[0], rows[1])
    job = make([gp.ValueClip(3)], {"w": [0]})
    job.step(w=[worker_cases.own(10, -8)])  # As Keras gives them: already divided by the replicas.
    close(job["w"], [-2])


def versions_resume_in_a_window(folder):
    def job():
        parts = {"w": [0.0], "t": gp.Table(1, seed=1)}
        return make([gp.Accumulate(2), gp.AllReduce()], parts, "Adam", 0.1)

    def train(job, steps):
        for step in steps:
            job.step(w=[step + RANK], t=([f"{step} of {RANK}", "both"], [step, RANK]))
        return versions.whole(job)

    first, second = job(), job()
    checkpoints = first.checkpoints(folder / "run")
    for step in range(3):
        train(first, [step])
        checkpoints.save(step, wait=False)
    checkpoints.wait()
    assert second.checkpoints(folder / "run").restore() == 2
    same(train(second, range(3, 6)), train(first, range(3, 6)))


def recommender(table):
    keras.utils.set_random_seed(0)
    fields = {
        "user": gp.Field(table=table(4, seed=1, min_count=2, catch_up=True)),
        "item": gp.Field(table=table(3, seed=2, rule=gp.rules.RowwiseAdagrad(0.1))),
        "seen": gp.Field(share="item", combiner="mean", padding_id=0),
    }
    forms = {"user": ((), "string"), "item": ((), "int64"), "seen": ((3,), "int64")}
    inputs = {n: keras.Input(shape, dtype=dtype, name=n) for n, (shape, dtype) in forms.items()}
    rows = gk.DynamicFeatures(fields, name="features")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(rows))
    processors = [gp.SkipNonFinite(), gp.GlobalNormClip(0.5)]
    model.compile(gk.Optimizer(keras.optimizers.Adam(0.1), processors))
    return model


def batch(step, share=slice(None)):
    ids = tf.constant(np.random.default_rng(step).integers(12, size=(8, 5))[share])
    return {"user": tf.strings.as_string(ids[:, 0]), "item": ids[:, 1], "seen": ids[:, 2:]}


def trainer(model):
    def step(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(inputs, training=True) - 1) ** 2) / 8
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    return step


def two_workers_equal_one_and_any_file_opens_anywhere(folder):
    def train(model, steps):
        step = tf.function(lambda inputs: strategy.run(trainer(model), (inputs,)))
        for number in steps:
            step(batch(number, slice(RANK, None, SIZE)))

    def scores(model):
        return model(batch(99), training=False)

    alone = recommender(gp.Table)
    for number in range(6):
        trainer(alone)(batch(number))
    with strategy.scope():
        model, resumed = recommender(gk.ShardedTable), recommender(gk.ShardedTable)
    train(model, range(3))
    gk.Checkpoints(folder / "sharded", model, model.optimizer).save(3)
    gk.Checkpoints(folder / "sharded", resumed, resumed.optimizer).restore()
    train(model, range(3, 6)), train(resumed, range(3, 6))
    close(scores(model), scores(alone), 1e-4, 1e-5)
    same(scores(resumed), scores(model))
    items = model.get_layer("features").tables["item"]
    assert 0 < len(items.local_shard) < len(alone.get_layer("features").tables["item"])

    model.save(file := folder / f"{RANK}.keras")
    same(scores(keras.saving.load_model(file)), scores(model))  # In one process.
    with strategy.scope():
        again = keras.saving.load_model(file)
    same(rig.contents(again.get_layer("features").tables["item"]), rig.contents(items))
    prefix = tf.train.Checkpoint(model.get_layer("features")).write(folder / f"{RANK}" / "tf")
    whole = recommender(gp.Table).get_layer("features")
    tf.train.Checkpoint(whole).read(prefix)
    same(whole.tables["item"].lookup(range(12)), items.lookup(range(12)))
    gk.Checkpoints(folder / "rows", model).save(6)
    gk.Checkpoints(folder / "rows", alone).restore()
    same(scores(alone), scores(model))
    items.save(folder / "items")
    same(gp.Table.load(folder / "items").lookup(range(12)), items.lookup(range(12)))


def long_and_uneven_messages_arrive_whole(folder):
    def message(sender, receiver):
        return np.arange([[0, 3], [2500, 1000]][sender][receiver]).astype(np.uint8)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "_BLOCK_BYTES", 1000)
        arrived = peers.peers_of(strategy).exchange([message(RANK, to) for to in range(SIZE)])
    for sender, own in enumerate(arrived):
        same(own, message(sender, RANK))


def what_would_lose_a_shard_raises(folder):
    with pytest.raises(RuntimeError, match=r"under strategy\.scope"):
        gk.ShardedTable(2)
    part, whole, plain = (
        tf.train.Checkpoint(DynamicEmbedding(1, table=table))
        for table in (sharded_table(1, gather=False), sharded_table(1), gp.Table(1))
    )
    part.read(prefix := part.write(folder / f"part {RANK}"))
    with pytest.raises(ValueError, match=f"only rank {RANK}'s part of 2"):
        plain.read(prefix)
    sharded._PATIENCE, done = 1, folder / "refused"
    if RANK == 0:
        with pytest.raises(RuntimeError, match="on only some workers"):
            whole.write(folder / "chief")
        done.touch()
    for _ in range(300):
        time.sleep(0 if done.exists() else 0.1)
