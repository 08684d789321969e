"""A changed model takes what fits from a version."""

import keras
import numpy as np
import pytest
import torch
from bare import first_values
from rig import close, make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

IDS = ["a", "b", "c"]


def table(dim, **options):
    return gp.Table(dim, seed=5, **options)


def day_one(framework, folder, **options):
    parts = {"w": [0.0], "head": [0.0, 0.0]}
    parts |= {name: table(2, **options) for name in ("user", "item", "city", "old")}
    rig = make(framework, [], parts, "Adam", 0.1)
    for ids in (IDS, IDS[:1]):
        grads = {name: (ids, np.full((len(ids), 2), len(name))) for name in list(parts)[2:]}
        rig.step(w=[1], head=[1, 2], **grads)
    rig.checkpoints(folder).save(7)
    return rig


def layers(names):
    return [name.replace(":", ".").partition(".")[0] for name in names]


@pytest.mark.parametrize("options", [{}, {"catch_up": True}, {"row_dtype": "bfloat16"}], ids=str)
def test_added_dropped_renamed_and_widened(framework, options, tmp_path):
    saved = day_one(framework, tmp_path, **options)
    dims = {"user": 2, "item": 5, "town": 2, "new": 2}
    parts = {"w": [0.0], "head": [0.0] * 3} | {n: table(d, **options) for n, d in dims.items()}
    rig = make(framework, [], parts, "Adam", 0.1)
    checkpoints = rig.checkpoints(tmp_path)
    report = checkpoints.warm_start(rename={"city": "town"})
    assert report.step == 7
    assert layers(report.loaded) == ["user", "item", "town", "w"]
    assert layers(report.fresh) == ["new", "head"]
    assert layers(report.unused) == ["old", "head"]
    assert "fresh: 'new'" in str(report)
    same(rig["w"], saved["w"])
    same(rig["town"].lookup(IDS), saved["city"].lookup(IDS))
    same(rig["user"].state(IDS), saved["user"].state(IDS))
    close(rig["item"].lookup(IDS)[:, :2], saved["item"].lookup(IDS))
    same(rig["item"].lookup(IDS)[:, 2:], first_values(table(5, **options), IDS)[:, 2:])
    close(rig["item"].state(IDS)["m"], np.pad(saved["item"].state(IDS)["m"], [(0, 0), (0, 3)]))
    assert (len(rig["new"]), rig.optimizer.updates) == (0, 0)

    rig.step(user=(IDS, np.ones((3, 2))), item=(IDS, np.ones((3, 5))))  # The moments go on.
    saved.step(user=(IDS, np.ones((3, 2))), item=(IDS, np.ones((3, 2))))
    same(rig["user"].lookup(IDS), saved["user"].lookup(IDS))
    close(rig["item"].lookup(IDS)[:, :2], saved["item"].lookup(IDS))
    checkpoints.save(8)  # The folder is this model's now.
    assert checkpoints.restore() == 8


def test_a_narrower_table_stays_fresh_and_names_can_be_swapped(framework, tmp_path):
    saved = day_one(framework, tmp_path)
    rig = make(framework, [], {"user": table(2), "old": table(2), "item": table(1)})
    report = rig.checkpoints(tmp_path).warm_start(rename={"user": "old", "old": "user"})
    assert (report.loaded, report.fresh) == (["user", "old"], ["item"])
    same(rig["user"].lookup(IDS), saved["old"].lookup(IDS))
    same(rig["old"].lookup(IDS), saved["user"].lookup(IDS))


def test_what_is_refused(framework, tmp_path):
    rig = make(framework, [], {"user": table(2)})
    with pytest.raises(FileNotFoundError, match="no version"):
        rig.checkpoints(tmp_path).warm_start()
    day_one(framework, tmp_path)
    with pytest.raises(ValueError, match=r"rename has \['usr'\]"):
        rig.checkpoints(tmp_path).warm_start(rename={"usr": "user"})
    with pytest.raises(TypeError, match="old names to new"):
        rig.checkpoints(tmp_path).warm_start(rename={"user": None})
    assert len(rig["user"]) == 0


@pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
def test_a_field_and_its_layer_are_renamed(front, tmp_path):
    def model(layer, fields):
        result = torch.nn.Module() if front is gt else keras.Model()
        setattr(result, layer, front.DynamicFeatures(dict.fromkeys(fields, 1), default_row=True))
        result.built = True
        return result

    saved = model("body", ["top 1", "top 2", "x"])
    for number, each in enumerate(saved.body.tables.values()):
        each.upsert([1], [[number + 1]])
    front.Checkpoints(tmp_path, saved).save(1)
    new = model("features", ["y", "top 1"])
    report = front.Checkpoints(tmp_path, new).warm_start(rename={"body": "features", "x": "y"})
    assert report.fresh == []
    assert [each.lookup([1]).item() for each in new.features.tables.values()] == [3, 1]
