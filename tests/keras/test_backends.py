"""Keras has one back end in a process, so each of the others gets a process of its own."""

import json

import click_model
import pytest
from processes import ROOT, python
from rig import close

import gradpipe.keras as gk
import gradpipe.tensorflow

pytestmark = pytest.mark.slow
SUITES = (
    "processors/test_contract",
    "pipeline/test_promises",
    "keras/test_layers",
    "keras/test_training",
)
PROGRAM = """
import json, sys, click_model, gradpipe.keras as gk
model, tensors = click_model.build()
first = click_model.epoch(model, tensors)
gk.Checkpoints(sys.argv[2], model, model.optimizer).save(1)
model, tensors = click_model.build()
gk.Checkpoints(sys.argv[1], model, model.optimizer).restore()
print(json.dumps([first.tolist(), click_model.epoch(model, tensors).tolist()]))
"""


def test_on_tensorflow_the_names_are_the_same_objects():
    assert set(gk.__all__) == set(gradpipe.tensorflow.__all__) - {"ShardedTable"}
    assert all(getattr(gk, name) is getattr(gradpipe.tensorflow, name) for name in gk.__all__)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_shared_suites(backend):
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/{s}.py" for s in SUITES)
    assert (
        " passed"
        in python(*arguments, env={"KERAS_BACKEND": backend}, cwd=ROOT, timeout=390).stdout
    )


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_model_trains_alike_and_resumes_on_another_back_end(backend, tmp_path):
    model, tensors = click_model.build()
    first = click_model.epoch(model, tensors)
    gk.Checkpoints(tmp_path / "here", model, model.optimizer).save(1)
    second = click_model.epoch(model, tensors)
    assert abs(second - first).max() > 0.05
    assert len(model.get_layer("features").tables["item"]) == 9
    folders = tmp_path / "here", tmp_path / "there"
    printed = python("-c", PROGRAM, *folders, env={"KERAS_BACKEND": backend}).stdout
    close(json.loads(printed), [first, second], atol=1e-4)
    model, tensors = click_model.build()
    gk.Checkpoints(tmp_path / "there", model, model.optimizer).restore()
    close(click_model.epoch(model, tensors), second, atol=1e-4)
