"""A version gives the predictions that it was saved with, or refuses a model's order of fields."""

import json

import keras
import numpy as np
import pytest
import torch
from rig import same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.saving.format.manifest import checksum

FRONTS = pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
SAVED = ["user", "item", "city"]


def features(front, order, **options):
    """The field "seen" shares the items' table."""
    fields = {name: gp.Field(share="item") if name == "seen" else 1 for name in order}
    return front.DynamicFeatures(fields, **options)


def collection(front, order):
    return front.DynamicEmbeddingCollection(order, 1)


def inside_a_model(front, order):
    if front is gt:
        return torch.nn.ModuleDict({"body": features(gt, order)})
    model = keras.Model()
    model.body, model.built = features(gk, order), True
    return model


def tables(model):
    return getattr(model, "body", model).tables


def save(front, model, folder, lists_fields=True):
    for number, name in enumerate(SAVED):
        tables(model)[name].upsert([1], [[number + 1]])
    front.Checkpoints(folder, model).save(1)
    if not lists_fields:  # As release 0.1.0 wrote it.
        (file,) = (folder / "versions").iterdir()
        manifest = json.loads(file.read_text())
        del manifest["schema"]
        file.write_text(json.dumps({**manifest, "crc32": checksum(manifest)}))


def check_refused(front, model, folder):
    with pytest.raises(ValueError, match=r"in the order \['(body.)?user.*but the model has"):
        front.Checkpoints(folder, model).restore(partial=True)
    assert not any(map(len, tables(model).values()))


@FRONTS
@pytest.mark.parametrize("build", [features, collection, inside_a_model])
@pytest.mark.parametrize("lists_fields", [True, False])
def test_another_order_is_refused(front, build, lists_fields, tmp_path):
    save(front, build(front, SAVED), tmp_path, lists_fields)
    for order in (["item", "user", "city"], ["user", "city", "item"], ["city", "user"]):
        check_refused(front, build(front, order), tmp_path)
    for order in (SAVED, ["user", "city"]):
        front.Checkpoints(tmp_path, served := build(front, order)).restore(partial=True)
        same(tables(served)["city"].lookup([1]), [[3]])


@FRONTS
@pytest.mark.parametrize("lists_fields", [True, False])
def test_the_order_of_fields_that_share_a_table(front, lists_fields, tmp_path):
    save(front, features(front, [*SAVED, "seen"]), tmp_path, lists_fields)
    check_refused(front, features(front, ["seen", *SAVED]), tmp_path)
    if lists_fields:
        check_refused(front, features(front, ["user", "seen", "city", "item"]), tmp_path)
    assert front.Checkpoints(tmp_path, features(front, [*SAVED, "seen"])).restore() == 1


@FRONTS
def test_a_layer_that_gives_a_dict_takes_any_order(front, tmp_path):
    save(front, features(front, SAVED, output="dict"), tmp_path)
    served = features(front, SAVED[::-1], output="dict")
    front.Checkpoints(tmp_path, served).restore()
    rows = served({name: np.array([1]) for name in SAVED})
    assert [rows[name][0, 0] for name in SAVED] == [1, 2, 3]


def test_a_follower_refuses_a_new_run_with_another_order(tmp_path):
    save(gt, features(gt, SAVED[::-1]), tmp_path)
    follower = gt.Checkpoints(tmp_path, served := features(gt, SAVED[::-1]))
    follower.restore()
    gt.Checkpoints(tmp_path, features(gt, SAVED), overwrite=True).save(2)
    with pytest.raises(ValueError, match="in the order"):
        follower.restore()
    same(served(dict.fromkeys(SAVED, (1,))).detach(), [[3, 2, 1]])


def test_a_static_copy_refuses_another_order(tmp_path):
    saved, other = (features(gt, order, output="dict") for order in (SAVED, SAVED[::-1]))
    gt.Checkpoints(tmp_path, gt.to_static(saved)).save(1)
    with pytest.raises(ValueError, match="in the order"):
        gt.Checkpoints(tmp_path, gt.to_static(other)).restore()
