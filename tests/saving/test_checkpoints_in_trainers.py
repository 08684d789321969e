"""Checkpoints with whole models, and from Keras's and Lightning's training loops."""

import contextlib
import os
import signal
import time

import keras
import lightning
import numpy as np
import pytest
import tensorflow as tf
import torch
from processes import python
from rig import same
from versioned_jobs import job, served, train

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.saving import places
from gradpipe.saving.format import chunks
from gradpipe.torch.lightning import CheckpointCallback

IDS = np.random.default_rng(0).integers(30, size=24)
LABELS = np.float32(np.sin(IDS))


def keras_model(seed, order=("user", "item")):
    """Each build has other first values, and other names for its unnamed layers."""
    keras.utils.set_random_seed(seed)
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
    fields = {name: gp.Field(2, default_row=True, min_count=2) for name in order}
    rows = gk.DynamicFeatures(fields, output="dict")(inputs)
    x = keras.layers.Concatenate()(
        [rows["user"], rows["item"], gk.DynamicEmbedding(2)(inputs["item"])]
    )
    scale = keras.layers.Normalization()
    scale.adapt(np.random.default_rng(seed).random((4, 6)))
    for layer in (scale, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)):
        x = layer(x)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(3)(x)))
    model.compile(gk.Optimizer(keras.optimizers.Adam(0.1), [gp.GlobalNormClip(1)]), "mse")
    return model


@pytest.mark.slow
def test_keras_fit_resumes_and_is_followed(tmp_path):
    def fit(model, epochs, *callbacks):
        options = {"batch_size": 8, "shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
        model.fit(data, LABELS, epochs=epochs, **options)
        return model(data, training=False)

    data = {"user": IDS, "item": IDS[::-1] % 7}
    fit(first := keras_model(0), 2, gk.CheckpointCallback(tmp_path, every=4))
    live = gk.Checkpoints(tmp_path, server := keras_model(2, ("item", "user")))
    assert (live.steps, live.restore()) == ([4, 6], 6)
    expected = fit(first, 2)
    same(fit(keras_model(1), 4, gk.CheckpointCallback(tmp_path)), expected)
    assert (live.steps, live.restore()) == ([6, 9, 12], 12)
    same(server(data, training=False), expected)


def test_a_stock_keras_optimizer_and_an_unbuilt_model(tmp_path):
    def model(*layers):
        result = keras.Sequential([*layers, keras.layers.Dense(1)])
        result.compile(keras.optimizers.Adam(0.1), "mse")
        return result

    first, second = model(keras.Input((1,))), model(keras.Input((1,)))
    first.train_on_batch(IDS, LABELS)
    gk.Checkpoints(tmp_path, first, first.optimizer).save(first.optimizer.iterations)
    assert gk.Checkpoints(tmp_path, second, second.optimizer).restore() == 1
    for each in (first, second):
        each.train_on_batch(IDS, LABELS)
    same(second(IDS), first(IDS))
    with pytest.raises(ValueError, match="not built"):
        gk.Checkpoints(tmp_path, model()).restore()


def test_keras_vocabularies_and_bfloat16(tmp_path):
    def model(words):
        (lookup := keras.layers.StringLookup()).adapt(words)
        stock = keras.layers.Embedding(3, 2, dtype="bfloat16")
        return keras.Sequential([keras.Input((), dtype="string"), lookup, stock])

    saved, other, words = model(["a", "b", "b"]), model(["c", "a"]), tf.constant(["a", "b", "c"])
    gk.Checkpoints(tmp_path, saved).save(1)
    other.predict(words, verbose=0)
    gk.Checkpoints(tmp_path, other).restore()
    same(*(np.float32(each.predict(words, verbose=0)) for each in (other, saved)))
    inspect = "import sys, gradpipe._command as c; sys.exit(c.main())"  # It knows no bfloat16.
    assert "verified" in python("-c", inspect, "inspect", tmp_path).stdout


class Model(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.rows, self.norm = gt.DynamicEmbedding(2, default_row=True), torch.nn.BatchNorm1d(2)
        self.head = torch.nn.Linear(2, 1).bfloat16()

    def forward(self, ids):
        return self.head(self.norm(self.rows(ids)).bfloat16()).float()[:, 0]

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        optimizer = gt.Optimizer(torch.optim.Adam(self.parameters(), 0.1), model=self)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]


@pytest.mark.parametrize("every", [None, 3])
def test_lightning_resumes(tmp_path, every):
    def fit(model, epochs, *callbacks):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=list(callbacks), **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(list(zip(IDS, LABELS, strict=True)), 8))
        return model.eval()(IDS).detach()

    fit(Model(0), 2, CheckpointCallback(tmp_path, every=every))
    same(fit(Model(1), 4, CheckpointCallback(tmp_path, every=every)), expected := fit(Model(0), 4))
    live = gt.Checkpoints(tmp_path, torch.compile(server := Model(2).eval()))
    assert (live.steps, live.restore()) == ([6, 9, 12], 12)
    same(server(IDS).detach(), expected)


def test_schedulers_generators_and_sparse_momentum(tmp_path):
    def run(seed, steps):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(30, 2, sparse=True), torch.nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        others = {"schedule": schedule, "random": torch.default_generator}
        checkpoints = gt.Checkpoints(tmp_path / str(steps), model, optimizer, others=others)
        for step in range(checkpoints.restore(None if seed == 0 else 3) or 0, steps):
            model(torch.randint(30, (8,))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step(step)
            checkpoints.save(step + 1)
        return model[0].weight.detach()

    same(run(0, 5), run(1, 5))


def test_state_that_would_need_pickle_is_refused(tmp_path):
    class Odd(torch.nn.Module):
        def get_extra_state(self):
            return {"when": object()}

    with pytest.raises(TypeError, match=r"_extra_state/when is a object.*never pickles"):
        gt.Checkpoints(tmp_path, Odd()).save(1)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("saves", [False, True])
def test_a_signal_during_a_save(tmp_path, monkeypatch, saves):
    """Its handler trains and saves, or is a Ctrl-C."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 512)
    rig, write, written = train(job(), range(4)), places.write_file, []
    checkpoints, first = rig.checkpoints(tmp_path), served(rig)

    def handler(*_):
        if not saves:
            raise KeyboardInterrupt
        train(rig, range(4, 6))
        checkpoints.save(6)

    def signalling(*arguments):
        written.append(arguments)
        if len(written) == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)
        write(*arguments)

    monkeypatch.setattr(places, "write_file", signalling)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with contextlib.nullcontext() if saves else pytest.raises(KeyboardInterrupt):
            checkpoints.save(4)
    finally:
        signal.signal(signal.SIGUSR1, before)
    if not saves:
        assert (checkpoints.steps, os.listdir(tmp_path / "chunks")) == ([], [])
        checkpoints.save(4)
    live = (server := job()).checkpoints(tmp_path, serving=True)
    for step, expected in ((4, first), (None, served(rig))):
        live.restore(step)
        same(served(server), expected)


def test_keras_runs_the_epochs_that_are_left(tmp_path):
    def fit(epochs, **options):
        model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(1)])
        model.compile(gk.Optimizer(keras.optimizers.SGD()), "mse", run_eagerly=True)
        callbacks = [gk.CheckpointCallback(tmp_path, **options)]
        ran = model.fit(IDS, LABELS, 12, epochs, 0, callbacks).epoch
        return model, ran

    fit(3, every=5)
    model, ran = fit(4)
    assert (ran, model.optimizer.updates) == ([3], 8)
    assert model.fit(IDS, LABELS, epochs=1, verbose=0).epoch == [0]
    with pytest.raises(ValueError, match=r"had 4 epochs.*resume_epoch=False"):
        fit(4)
    model, ran = fit(2, resume_epoch=False)
    assert (ran, model.optimizer.updates) == ([0, 1], 12)
    gk.Checkpoints(tmp_path, model, model.optimizer).save(13)  # It notes no epoch.
    assert fit(1)[1] == [0]


def test_lightning_runs_the_epochs_that_are_left(tmp_path):
    def fit(resume_epoch=True, **limits):
        callbacks = [CheckpointCallback(tmp_path, resume_epoch=resume_epoch)]
        trainer = lightning.Trainer(callbacks=callbacks, barebones=True, **limits)
        data = torch.utils.data.DataLoader(list(zip(IDS, LABELS, strict=True)), 12)
        trainer.fit(Model(0), data)
        return trainer.optimizers[0].updates

    assert [fit(max_epochs=3), fit(max_epochs=4), fit(max_steps=10)] == [6, 8, 10]
    for limits in ({"max_epochs": 5}, {"max_steps": 10}):
        with pytest.raises(ValueError, match="resume_epoch=False"):
            fit(**limits)
    assert fit(resume_epoch=False, max_epochs=1) == 12
