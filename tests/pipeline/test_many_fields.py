"""A layer's fields go through a step together, and end as dense matrices do."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from rig import close, contents, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

DIMS = {"a": 3, "b": 8, "c": 3, "d": 3}
ROWS = 6
PROCESSORS = {
    "value": [gp.ValueClip(0.5)],
    "norm": [gp.NormClip(1.0)],
    "adaptive": [gp.AdaptiveClip(0.3)],
    "auto": [gp.AutoClip()],
    "scaled and clipped": [gp.ScaleGradient((r"[bd]\..*", 0.25)), gp.ValueClip(0.5)],
    "frozen in the middle": [gp.Freeze(r"c\..*"), gp.GlobalNormClip(1.0)],
    "window": [gp.NormClip(2.0), gp.Accumulate(3), gp.AdaptiveClip(0.3)],
}


def first_rows():
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(ROWS, dim)).astype("f4") for name, dim in DIMS.items()}


def features_of(module):
    layer = module.DynamicFeatures(DIMS)
    for name, rows in first_rows().items():
        layer.tables[name].upsert(range(ROWS), rows)
    return layer


class Matrices(torch.nn.ModuleDict):
    def __init__(self):
        make = torch.nn.Embedding.from_pretrained
        super().__init__({n: make(torch.tensor(x), False) for n, x in first_rows().items()})

    def forward(self, frame):
        return torch.cat([layer(torch.tensor(frame[name])) for name, layer in self.items()], 1)


def batches(count, all_rows=False):
    rng = np.random.default_rng(1)
    for _ in range(count):
        some = {name: rng.integers(ROWS, size=4) for name in DIMS}
        frame = {n: np.r_[ids, :ROWS] for n, ids in some.items()} if all_rows else some
        yield frame, rng.normal(size=(len(frame["a"]), sum(DIMS.values()))).astype("f4")


def train(model, optimizer, steps):
    for frame, upstream in steps:
        model(frame).backward(torch.tensor(upstream))
        optimizer.step()
        optimizer.zero_grad()


def wrapped(model, processors, kind=torch.optim.SGD):
    return gt.Optimizer(kind(model.parameters(), lr=0.1), processors, model=model)


@pytest.mark.parametrize("name", PROCESSORS)
def test_processors(name):
    models = features_of(gt), Matrices()
    optimizers = [wrapped(model, PROCESSORS[name]) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, batches(9))
    for field, table in models[0].tables.items():
        close(table.lookup(range(ROWS)), models[1][field].weight.detach(), 1e-4, 1e-5)
    close(optimizers[0].last_step.global_norm or 0, optimizers[1].last_step.global_norm or 0, 1e-4)


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_window_of_many_fields_resumes_bit_for_bit(stop):
    steps = list(batches(6))
    whole, first, second = (features_of(gt) for _ in range(3))
    optimizers = [wrapped(m, [gp.Accumulate(3)], torch.optim.Adam) for m in (whole, first, second)]
    train(whole, optimizers[0], steps)
    train(first, optimizers[1], steps[:stop])
    second.load_state_dict(first.state_dict())
    optimizers[2].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    train(second, optimizers[2], steps[stop:])
    for name, table in whole.tables.items():
        same(second.tables[name].lookup(range(ROWS)), table.lookup(range(ROWS)))
        same(second.tables[name].state(range(ROWS)), table.state(range(ROWS)))


@pytest.mark.parametrize("kind", ["RMSprop", "Adamax", "NAdam", "Rprop"])
def test_an_optimizer_without_a_kernel_in_pytorch(kind):
    """One field misses a step, after which its count differs from the others'."""
    models = features_of(gt), Matrices()
    for model in models:
        optimizer = wrapped(model, [], getattr(torch.optim, kind))
        for number, step in enumerate(batches(6, all_rows=True)):
            model.c.requires_grad_(number != 3)
            train(model, optimizer, [step])
    for field, table in models[0].tables.items():
        close(table.lookup(range(ROWS)), models[1][field].weight.detach(), 1e-4, 1e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", ["RMSprop", "Adamax", "Nadam"])
def test_an_optimizer_without_a_kernel_in_keras(kind, traced):
    layer = features_of(gk)
    ours = gk.Optimizer(getattr(keras.optimizers, kind)(0.1))
    stock = getattr(keras.optimizers, kind)(0.1)
    matrices = [keras.Variable(rows) for rows in first_rows().values()]

    def step(frame, upstream):
        with tf.GradientTape() as tape:
            rows = layer(frame, training=True)
        ours.apply(tape.gradient(rows, layer.weights, upstream), layer.weights)

    step = tf.function(step) if traced else step
    for frame, upstream in batches(4, all_rows=True):
        step(layer.tensors(frame), tf.constant(upstream))
        grads = [
            tf.math.unsorted_segment_sum(upstream[:, columns], frame[name], ROWS)
            for name, columns in layer.slices.items()
        ]
        stock.apply(grads, matrices)
    for table, matrix in zip(layer.tables.values(), matrices, strict=True):
        close(table.lookup(range(ROWS)), matrix.numpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("kind", ["RMSprop", "NAdam"])
def test_new_ids_get_fresh_state_among_old_ones(kind):
    """Each table that trains by itself is the reference, with limits and strings."""
    options = {"min_count": 2, "max_rows": 5, "seed": 0}
    together = gt.DynamicFeatures({name: gp.Field(dim, **options) for name, dim in DIMS.items()})
    alone = {name: gt.DynamicEmbedding(dim, **options) for name, dim in DIMS.items()}
    optimizer = wrapped(together, [], getattr(torch.optim, kind))
    optimizers = {name: wrapped(m, [], getattr(torch.optim, kind)) for name, m in alone.items()}
    for frame, upstream in batches(8):
        frame["a"] = frame["a"].astype(str)
        train(together, optimizer, [(frame, upstream)])
        for name, columns in together.slices.items():
            train(alone[name], optimizers[name], [(frame[name], upstream[:, columns])])
    for name, table in together.tables.items():
        assert contents(table).keys() == contents(alone[name].table).keys()
        same(table.keys(), alone[name].table.keys())
        close(table.lookup(table.keys()), alone[name].table.lookup(table.keys()))
