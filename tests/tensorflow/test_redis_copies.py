"""A Keras model with a RedisTable can be sent to a worker, but not copied."""

import copy
import pickle

import keras
import numpy as np
import pytest
from processes import redis_server
from rig import same

import gradpipe as gp
import gradpipe.tensorflow as gk

LAYERS = {
    "embedding": lambda table: gk.DynamicEmbedding(1, table=table),
    "collection": lambda table: gk.DynamicEmbeddingCollection(["a"], 1, tables={"a": table}),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_copy_is_refused_and_a_pickle_shares_the_rows(kind, tmp_path):
    with redis_server(tmp_path) as (url, _):
        table = gp.RedisTable(url, "users", 1)
        model = keras.Sequential([keras.Input((1,), dtype="int64"), LAYERS[kind](table)])
        for make_copy in (copy.deepcopy, keras.models.clone_model):
            with pytest.raises(TypeError, match=r"cannot be copied.*to_static"):
                make_copy(model)
        sent = pickle.loads(pickle.dumps(model))
        table.upsert([7], [[5]])
        same(sent(np.array([[7]])), [[[5]]])
