"""Checks that each MultiWorkerMirroredStrategy worker runs."""

import json
import os

import keras
import rig
import tensorflow as tf
import test_versions as versions
import worker_cases
from rig import close, same
from worker_cases import RANK, SIZE

import gradpipe as gp
from gradpipe.tensorflow import DynamicEmbedding

strategy = None


def start(folder):
    global strategy
    cluster = {"worker": [f"127.0.0.1:{23450 + rank}" for rank in range(SIZE)]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": RANK}}
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy()


def finish():
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None)


def make(*arguments, front="traced", **options):
    with strategy.scope():
        job = rig.make(front, *arguments, **options)
    train = job.train
    job.train = lambda *inputs: strategy.run(train, inputs)
    return job


for case in worker_cases.CASES:
    globals()[case.__name__] = lambda folder, case=case: case(make)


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
