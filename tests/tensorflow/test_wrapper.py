"""The wrapper keeps the stock optimizer's settings, and refuses those that it cannot follow."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from rig import close

import gradpipe as gp
import gradpipe.tensorflow as gk

START = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
EVERY = np.arange(5)
FIT = {"shuffle": False, "verbose": 0}


def build(optimizer, table=False, eager=True):
    if table:
        rows = gk.DynamicEmbedding.from_pretrained(START, freeze=False)
    else:
        rows = layers.Embedding(5, 2, weights=START)
    head = layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((), dtype="int64"), rows, head])
    model.compile(optimizer, "mse", run_eagerly=eager)
    return model


def trained(model, ids=EVERY, batch_size=5, epochs=3):
    model.fit(ids, 3 * np.sin(ids), batch_size, epochs, **FIT)
    return model(EVERY, training=False)


CLIPS = [{"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"clipvalue": 0.2}]
OTHERS = [
    {"gradient_accumulation_steps": 2},
    {"use_ema": True, "ema_momentum": 0.5},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    {"weight_decay": 0.3},
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", CLIPS + OTHERS, ids=str)
def test_stock_weights_follow_the_stock_optimizers_settings(settings):
    ours, stock = (optimizers.SGD(0.1, momentum=0.9, **settings) for _ in range(2))
    eager = "gradient_accumulation_steps" not in settings
    results = [trained(build(o, eager=eager), batch_size=2) for o in (gk.Optimizer(ours), stock)]
    close(*results, atol=1e-5)
    assert int(ours.iterations) == int(stock.iterations)


def test_a_dense_weight_follows_a_loss_scale_factor():
    weight, optimizer = keras.Variable(0.0), gk.Optimizer(optimizers.SGD(1.0, loss_scale_factor=8))
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(3 * weight)
    (gradient,) = tape.gradient(loss, [weight])
    optimizer.apply([gradient], [weight])
    assert (float(gradient), float(weight)) == (24, -3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", CLIPS, ids=str)
@pytest.mark.parametrize(
    ("kind", "rows", "eager"),
    [("SGD", "table", False), ("RMSprop", "table", True), ("SGD", "lazy", True)],
)
def test_the_stock_clips_cover_tables_and_lazy_rows(settings, kind, rows, eager):
    ours, stock = (getattr(optimizers, kind)(0.1, **settings) for _ in range(2))
    model = build(gk.Optimizer(ours, lazy=rows == "lazy"), rows == "table", eager)
    close(trained(model), trained(build(stock)), atol=1e-5)
    assert {name: getattr(ours, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"gradient_accumulation_steps": 2}, r"Accumulate\(2\)"),
        ({"loss_scale_factor": 8.0}, "True"),
    ],
)
def test_what_only_whole_weights_can_follow_is_refused(settings, remedy):
    with pytest.raises(RuntimeError, match=f"processors.*{remedy}"):
        gk.Optimizer(optimizers.SGD(**settings), [gp.NormClip(1.0)])
    with pytest.raises(RuntimeError, match=f"the table.*{remedy}"):
        trained(build(gk.Optimizer(optimizers.SGD(**settings)), table=True))
    with pytest.raises(RuntimeError, match=f"lazy=True.*{remedy}"):
        trained(build(gk.Optimizer(optimizers.SGD(**settings), lazy=True)))


def test_an_average_of_lazy_rows_alone_is_refused():
    rows = keras.Variable(START, name="embeddings")
    optimizer = gk.Optimizer(optimizers.SGD(use_ema=True), lazy=True)
    with pytest.raises(RuntimeError, match="use_ema"):
        optimizer.apply([tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0]))], [rows])


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("RMSprop", "rho", 0.1), ("Adam", "beta_1", 0.1), ("SGD", "clipvalue", 0.01)],
)
def test_a_setting_that_is_assigned_later_reaches_the_table(kind, name, value):
    ours = build(gk.Optimizer(getattr(optimizers, kind)(0.1)), table=True)
    stock = build(getattr(optimizers, kind)(0.1))
    for model in (ours, stock):
        trained(model, epochs=1)
        setattr(model.optimizer, name, value)
    close(trained(ours), trained(stock), atol=1e-5)


def test_a_setting_that_would_be_ignored_cannot_be_assigned():
    optimizer, layer = gk.Optimizer(optimizers.SGD()), gk.DynamicEmbedding(2, default_row=True)
    for owner, name, value in [
        *((optimizer, name, True) for name in ("lazy", "loss_scaling", "initial_scale", "model")),
        (layer, "embeddings", gk.DynamicEmbedding(2).embeddings),
        *((layer, name, None) for name in ("default_row", "dim", "output_dim", "mask_zero")),
    ]:
        with pytest.raises(AttributeError, match=name):
            setattr(owner, name, value)


def test_a_multi_optimizers_weight_decay_cannot_be_assigned():
    several = gk.Optimizer(optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD())))
    with pytest.raises(AttributeError, match="weight_decay"):
        several.weight_decay = 0.1


def test_a_partial_window_waits_for_the_next_fit_as_keras_own_does():
    ours = build(gk.Optimizer(optimizers.SGD(0.1), [gp.Accumulate(2)]), table=True)
    stock = build(optimizers.SGD(0.1, gradient_accumulation_steps=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            close(trained(ours), trained(stock), atol=1e-5)
