"""A run that has not restored from a folder cannot push another run's versions out of it."""

import gc

import keras
import lightning
import numpy as np
import pytest
import torch
from rig import make, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.saving.writer import familiar
from gradpipe.torch.lightning import CheckpointCallback

REFUSED = {"expected_exception": FileExistsError, "match": "overwrite=True"}


def job(front="torch", dim=2):
    return make(front, [], {"w": [0.0], "t": gp.Table(dim, seed=1)}, "Adam")


def earlier_run(front, folder):
    """Saves the steps 10, 20 and 30, and returns the folder's files."""
    checkpoints = job(front).checkpoints(folder)
    for step in (10, 20, 30):
        checkpoints.save(step)
    return files(folder)


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("step", [1, 30, 40])
def test_a_run_that_did_not_restore_is_refused(framework, tmp_path, step, wait):
    before, checkpoints = earlier_run(framework, tmp_path), job(framework).checkpoints(tmp_path)
    assert checkpoints.steps == [10, 20, 30]  # Listing them is not restoring.
    with pytest.raises(**REFUSED):
        checkpoints.save(step, wait=wait)
    assert files(tmp_path) == before
    checkpoints.restore(10)
    checkpoints.save(11, wait=wait)
    checkpoints.wait()
    assert checkpoints.steps == [20, 30, 11]


def test_overwrite_pushes_the_old_versions_out(framework, tmp_path):
    earlier_run(framework, tmp_path)
    checkpoints = job(framework).checkpoints(tmp_path, overwrite=True)
    for step in (1, 2):
        checkpoints.save(step)
    assert checkpoints.steps == [30, 1, 2]


def test_a_failed_restore_does_not_count(tmp_path):
    earlier_run("torch", tmp_path)
    checkpoints = job(dim=3).checkpoints(tmp_path)
    with pytest.raises(ValueError, match="dim"):
        checkpoints.restore()
    with pytest.raises(**REFUSED):
        checkpoints.save(1)


def test_of_two_jobs_in_one_folder_the_second_to_save_is_refused(tmp_path):
    for folder in (tmp_path, f"memory://{tmp_path.name}"):
        first, second = job().checkpoints(folder), job().checkpoints(folder)
        assert first.restore() is second.restore() is None
        first.save(1)
        with pytest.raises(**REFUSED):
            second.save(1)
        first.save(2)


def test_it_is_the_model_that_knows_its_versions(framework, tmp_path):
    earlier_run(framework, folder := tmp_path / "run")
    (link := tmp_path / "link").symlink_to(folder)
    rig = job(framework)
    rig.checkpoints(folder, serving=True).restore()
    for step in range(31, 37):
        checkpoints = rig.checkpoints(link if step % 2 else folder)
        checkpoints.save(step, wait=step > 32)
    assert checkpoints.steps == [34, 35, 36]


def test_a_wrapped_model_is_the_same_model_and_is_not_kept_alive(tmp_path):
    model = gt.DynamicEmbedding(2)
    gt.Checkpoints(tmp_path, torch.nn.DataParallel(model)).save(1)
    gt.Checkpoints(tmp_path, model).save(2)
    key = id(model)
    del model
    gt.Checkpoints(tmp_path / "other", gt.DynamicEmbedding(2)).save(1)
    gc.collect()
    assert key not in familiar._by_model


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.rows = gt.DynamicEmbedding(1, initializer=0.0)

    def training_step(self, ids):
        return self.rows(ids).sum()

    def configure_optimizers(self):
        return gt.Optimizer(torch.optim.SGD(self.parameters(), 1.0), model=self)


def fit_lightning(model, *callbacks, epochs=1, ckpt_path=None):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=list(callbacks), **quiet)
    trainer.fit(model, torch.utils.data.DataLoader([7, 7]), ckpt_path=ckpt_path)
    return trainer


def keras_model():
    rows = gk.DynamicEmbedding(1, initializer=0.0)
    model = keras.Sequential([keras.Input((), dtype="int64"), rows])
    model.compile(gk.Optimizer(keras.optimizers.SGD(1.0)), "mse", run_eagerly=True)
    model.rows = rows
    return model


def fit_keras(model, callback):
    model.fit(np.array([7, 7]), np.ones(2), batch_size=1, callbacks=[callback], verbose=0)


@pytest.mark.parametrize(
    ("build", "fit", "callback"),
    [(Module, fit_lightning, CheckpointCallback), (keras_model, fit_keras, gk.CheckpointCallback)],
)
def test_a_callback_refuses_before_it_trains(build, fit, callback, tmp_path):
    def steps():
        return job().checkpoints(tmp_path).steps

    model, used = build(), callback(tmp_path, resume=False)
    for each in (used, used, callback(tmp_path, resume=False)):
        fit(model, each)
    assert steps() == [2, 4, 6]
    for each in (used, callback(tmp_path, resume=False)):
        with pytest.raises(**REFUSED):
            fit(restarted := build(), each)
        assert (len(restarted.rows.table), steps()) == (0, [2, 4, 6])
    fit(build(), callback(tmp_path, resume_epoch=False))
    fit(build(), callback(tmp_path, resume=False, overwrite=True))
    assert steps() == [6, 8, 10]


def test_lightnings_own_checkpoint_resumes_only_the_run_that_saved_there(tmp_path):
    folder, other, file = tmp_path / "run", tmp_path / "other", tmp_path / "run.ckpt"
    fit_lightning(Module(), CheckpointCallback(other))
    fit_lightning(first := Module(), CheckpointCallback(folder)).save_checkpoint(file)
    again = CheckpointCallback(folder, resume_epoch=False)
    fit_lightning(first, again)  # A version that is newer than the file.
    with pytest.raises(**REFUSED):
        fit_lightning(Module(), CheckpointCallback(other), epochs=2, ckpt_path=file)
    fit_lightning(resumed := Module(), CheckpointCallback(folder), epochs=2, ckpt_path=file)
    same(resumed.rows.table.lookup([7]), [[-4]])
    assert gt.Checkpoints(folder, resumed).steps == [2, 4, 6]
