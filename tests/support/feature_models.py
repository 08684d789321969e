"""Fields of every kind, random frames for them, and a way to train them in either framework."""

import keras
import numpy as np
import tensorflow as tf
import torch
from containers import random_ids

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

EXAMPLES = 12
KINDS = {"user": "string", "item": "int64", "hash": "uint64", "year": "small"}
KINDS |= {"history": "int64", "tags": "string", "clipped": "small", "fallback": "string"}
SETTINGS = {
    "user": {"default_row": True},
    "item": {"padding_id": 0},
    "hash": {"max_norm": 0.05},
    "year": {},
    "history": {"combiner": "mean", "padding_id": 7},
    "tags": {"combiner": "sqrtn", "padding_id": "a"},
    "clipped": {"combiner": "sum", "max_norm": 0.05},
    "fallback": {"combiner": "mean", "default_row": True},
}
WIDTH = 5 + 3 + 16 + 1 + 3 + 9 + 2 + 5


def names(front):
    return gt if front == "torch" else gk


def tables():
    own = {"user": gp.Table(5, seed=1, min_count=2), "item": gp.Table(3, seed=2)}
    own |= {"hash": gp.Table(16, seed=3), "year": gp.Table(1, seed=4, max_rows=4)}
    own |= {"tags": gp.Table(9, seed=5), "clipped": gp.Table(2, seed=6)}
    return {**own, "history": own["item"], "fallback": own["user"]}


def fields(own):
    where = {name: {"table": own[name]} for name in KINDS}
    where |= {"history": {"share": "item"}, "fallback": {"share": "user"}}
    where["tags"]["weights"] = "relevance"
    return {name: gp.Field(**where[name], **SETTINGS[name]) for name in KINDS}


class Separate(torch.nn.Module):
    def __init__(self, own):
        super().__init__()
        for name, settings in SETTINGS.items():
            kind = gt.DynamicEmbeddingBag if "combiner" in settings else gt.DynamicEmbedding
            self.add_module(name, kind(own[name].dim, table=own[name], **settings))

    def forward(self, frame):
        weights = {"tags": (None, frame["relevance"])}
        return torch.cat([f(frame[n], *weights.get(n, ())) for n, f in self.named_children()], 1)


class SeparateInKeras:
    """The frameworks differ in what `max_norm` does to a gradient and to the stored row."""

    def __init__(self, own):
        self.layers = {}
        for name, settings in SETTINGS.items():
            kind = gk.DynamicEmbeddingBag if "combiner" in settings else gk.DynamicEmbedding
            self.layers[name] = kind(own[name].dim, table=own[name], **settings)
        variables = [v for layer in self.layers.values() for v in layer.trainable_variables]
        self.trainable_variables = list({id(v): v for v in variables}.values())

    def __call__(self, frame, training):
        rows = []
        for name, layer in self.layers.items():
            weights = [frame["relevance"]] if name == "tags" else []
            rows.append(layer.call(frame[name], *weights, training=training))
        return tf.concat(rows, 1)


def random_frame(rng):
    frame, blanks = {}, rng.choice([0, 0.3])
    for name, kind in KINDS.items():
        if "combiner" in SETTINGS[name]:
            frame[name] = [random_ids(rng, kind, n, blanks) for n in rng.integers(4, size=EXAMPLES)]
        else:
            frame[name] = random_ids(rng, kind, EXAMPLES, blanks)
    return {**frame, "relevance": [rng.random(len(bag)).tolist() for bag in frame["tags"]]}


def trainer(front, layer):
    """A function that takes a step of SGD on ``sum(layer(frame) * upstream)``, and returns rows."""
    if front == "torch":
        optimizer = gt.Optimizer(torch.optim.SGD(layer.parameters(), lr=1), model=layer)

        def torch_step(frame, upstream):
            (out := layer(frame)).backward(torch.tensor(np.float32(upstream)))
            optimizer.step()
            optimizer.zero_grad()
            return out.detach().numpy()

        return torch_step
    optimizer = gk.Optimizer(keras.optimizers.SGD(1.0))

    def step(frame, upstream):
        with tf.GradientTape() as tape:
            out = layer(frame, training=True)
            loss = tf.reduce_sum(out * upstream)
        optimizer.apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)
        return out

    if front == "eager":
        return lambda frame, upstream: step(frame, np.float32(upstream)).numpy()
    traced, as_tensors = tf.function(step, reduce_retracing=True), getattr(layer, "tensors", None)
    return lambda frame, upstream: traced(
        as_tensors(frame) if as_tensors else frame, np.float32(upstream)
    ).numpy()


def evaluate(layer, frame):
    if not isinstance(layer, torch.nn.Module):
        return tf.nest.map_structure(np.array, layer(frame, training=False))
    with torch.no_grad():
        rows = layer.eval()(frame)
    layer.train()
    return tf.nest.map_structure(np.array, rows)
