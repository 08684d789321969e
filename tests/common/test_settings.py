"""Assigning a setting that would change nothing raises."""

import pytest
from processes import redis_server

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt


@pytest.mark.parametrize(
    ("make_layer", "name"),
    [
        (lambda: gt.DynamicEmbedding(2), "padding_idx"),
        (lambda: gt.DynamicEmbeddingBag(2), "mode"),
        (lambda: gt.DynamicEmbeddingCollection(["a"], 2), "padding_id"),
        (lambda: gk.DynamicEmbedding(2), "mask_zero"),
        (lambda: gk.DynamicEmbeddingCollection(["a"], 2), "max_norm"),
    ],
)
def test_a_layer_refuses_a_setting_that_it_would_ignore(make_layer, name):
    layer = make_layer()
    with pytest.raises(AttributeError, match=f"has no {name} to read or set"):
        setattr(layer, name, 1)


def test_a_redis_table_cannot_be_pointed_elsewhere(tmp_path):
    with redis_server(tmp_path) as (url, _):
        table = gp.RedisTable(url, "users", 2)
    for name in ("url", "name", "write_back", "timeout", "check_saved"):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(table, name, "other")


def test_a_subclass_may_use_a_settings_name():
    class Padded(gt.DynamicEmbedding):
        pass

    layer = Padded(2)
    layer.padding_idx = 0
    assert layer.padding_idx == 0
