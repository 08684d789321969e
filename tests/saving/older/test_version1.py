"""The frameworks' files of format version 1 open, and training goes on."""

import itertools
import json

import keras
import pytest
import redis
import released
import tensorflow as tf
import torch
from processes import DATA, redis_server
from released import LAST, SAVED_AT, InKeras, InTorch, agree

FILES = DATA / "version1" / "frameworks"
VALUES = json.loads((FILES / "values.json").read_text())


@pytest.mark.parametrize("kind", ["AdamW", "RMSprop"])
@pytest.mark.parametrize("how", ["state_dict", "whole objects"])
def test_pytorch_resumes(kind, how):
    job = InTorch(kind)
    if how == "state_dict":
        model, optimizer = torch.load(FILES / f"{kind}.pt", weights_only=True)
        job.model.load_state_dict(model)
        job.optimizer.load_state_dict(optimizer)
    else:
        job.model, job.optimizer = torch.load(FILES / f"{kind}-pickled.pt", weights_only=False)
    agree(job.train(range(SAVED_AT, LAST)).values(), VALUES[f"torch {kind}"])
    assert job.model.shared.table is job.model.fields.tables["a"]
    assert job.optimizer.health()["head.weight"].rms > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *itertools.product(["Adam", "Nadam"], [".keras", ".weights.h5"]),
        ("Nadam", "tf.train.Checkpoint"),
    ],
)
def test_keras_resumes(kind, how):
    job = InKeras(kind)
    if how == ".keras":
        job.model = keras.saving.load_model(FILES / f"{kind}.keras")
    elif how == ".weights.h5":
        job.model.load_weights(FILES / f"{kind}.weights.h5")
    else:
        tf.train.Checkpoint(model=job.model).read(FILES / f"{kind}-checkpoint").expect_partial()
    agree(job.train(range(SAVED_AT, LAST)).values(), VALUES[f"keras {kind}"])


def test_graph_mode_resumes():
    agree(released.in_a_graph(FILES, resume=True), VALUES["graph"])


def test_a_redis_table_resumes(tmp_path):
    with redis_server(tmp_path) as (url, _):
        client = redis.Redis.from_url(url)
        for key, fields in json.loads((FILES / "redis.json").read_text()).items():
            client.hset(
                key, mapping={bytes.fromhex(k): bytes.fromhex(v) for k, v in fields.items()}
            )
        agree(released.on_redis(url, range(2, 5)), VALUES["redis"])
