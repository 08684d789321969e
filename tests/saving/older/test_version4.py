"""The tables, versions and frameworks' files of release 0.1.0 open, and training goes on."""

import json
import os
import shutil

import keras
import pytest
import released_features as jobs
import safetensors.torch
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp
from processes import DATA
from released import agree, described
from released_features import LAST, MID_WINDOW, WHOLE_WINDOW, InKeras, InTorch
from rig import close
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

os.environ["HF_HUB_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FILES = DATA / "version4"
VALUES = json.loads((FILES / "values.json").read_text())
FRONTS = {"torch": (InTorch, gt.Checkpoints), "keras": (InKeras, gk.Checkpoints)}


def check_predictions(predictions, front, step=MID_WINDOW):
    close(predictions, VALUES[front]["predictions"][str(step)], rtol=1e-4)


def check_resumes(job, front, step=MID_WINDOW):
    check_predictions(job.predictions(), front, step)
    agree(job.train(range(step, LAST)).values(), VALUES[front]["resumed"])


def torch_file(name):
    return torch.load(FILES / "torch" / name, weights_only="pickled" not in name)


@pytest.mark.parametrize("name", jobs.TABLES)
def test_a_table_resumes_and_adds_to_its_folder(name, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert f"format{manifest['version']}" == name
    assert "removed" in [chunk["content"] for chunk in manifest["parts"][0]["chunks"]]
    table = gp.Table.load(folder)
    agree(described(table), VALUES[name]["saved"])
    jobs.train_table(table, jobs.TABLES[name][0], range(MID_WINDOW, LAST))
    table.save(folder, incremental=True)
    for resumed in (table, gp.Table.load(folder)):
        agree(described(resumed), VALUES[name]["resumed"])


@pytest.mark.slow
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("step", [WHOLE_WINDOW, MID_WINDOW])
def test_a_version_resumes_and_a_server_follows(front, step, tmp_path):
    folder = shutil.copytree(FILES / front / "versions", tmp_path / "versions")
    build, open_folder = FRONTS[front]
    job, server = build(), build()
    follower = open_folder(folder, server.model)
    for followed in (WHOLE_WINDOW, MID_WINDOW):
        follower.restore(followed)
        check_predictions(server.predictions(), front, followed)
    checkpoints = open_folder(folder, job.model, job.optimizer)
    assert checkpoints.restore(step) == step
    check_resumes(job, front, step)
    checkpoints.save(LAST)
    assert follower.restore() == LAST
    close(server.predictions(), VALUES[front]["resumed"]["predictions"], rtol=1e-4)


@pytest.mark.parametrize("tool", ["state_dict", "safetensors", "transformers"])
def test_a_pytorch_model_and_its_optimizer_resume(tool):
    if tool == "transformers":
        folder = FILES / "torch" / "pretrained"
        job = InTorch(jobs.pretrained_class().from_pretrained(folder, use_kernels=False).train())
    elif tool == "safetensors":
        job = InTorch()
        safetensors.torch.load_model(job.model, FILES / "torch" / "model.safetensors")
    else:
        job = InTorch()
        job.model.load_state_dict(torch_file("model.pt"))
    job.optimizer.load_state_dict(torch_file("optimizer.pt"))
    check_resumes(job, "torch")


def test_pickled_objects_resume():
    job = InTorch()
    job.model, job.optimizer = torch_file("pickled.pt")
    check_resumes(job, "torch")
    assert job.model.features.tables["history"] is job.model.features.tables["item"]


def test_a_distributed_checkpoint_resumes_in_a_window():
    job = InTorch()
    model_state, optimizer_state = get_state_dict(job.model, job.optimizer)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=FILES / "torch" / "dcp")
    set_state_dict(
        job.model, job.optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state
    )
    check_resumes(job, "torch")


def test_a_static_copy_predicts():
    check_predictions(jobs.torch_predictions(torch_file("static-pickled.pt")), "torch")
    static = gt.to_static(InTorch().train(range(2)).model)
    static.load_state_dict(torch_file("static.pt"))
    check_predictions(jobs.torch_predictions(static), "torch")


@pytest.mark.parametrize("tool", ["state_dict", "Checkpoints"])
def test_a_subclass_with_extra_state_resumes(tool):
    layer, optimizer = jobs.counting_job()
    if tool == "state_dict":
        layer_state, optimizer_state = torch_file("subclass.pt")
        layer.load_state_dict(layer_state)
        optimizer.load_state_dict(optimizer_state)
    else:
        gt.Checkpoints(FILES / "torch" / "subclass", layer, optimizer).restore()
    agree(jobs.train_counting(layer, optimizer, []), VALUES["subclass"]["saved"])
    resumed = jobs.train_counting(layer, optimizer, range(MID_WINDOW, LAST))
    agree(resumed, VALUES["subclass"]["resumed"])


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5", "checkpoint"])
def test_keras_resumes(file):
    job, path = InKeras(), FILES / "keras" / file
    if file == "model.keras":
        job.model = keras.saving.load_model(path)
    elif file == "model.weights.h5":
        job.model.load_weights(path)
    else:
        tf.train.Checkpoint(model=job.model).read(path).expect_partial()
    check_resumes(job, "keras")
