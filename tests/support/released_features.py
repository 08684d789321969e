"""Tables and feature models that release 0.1.0 saved, and how each goes on.

Run with that release, this wrote tests/data/version4: what each job saved, what it predicted then,
and the values that it reached afterwards. Never write those files again.

    released_features.py FOLDER
"""

import json
import os
import sys
from pathlib import Path

import keras
import safetensors.torch
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp
from released import KEYS, WORDS, batch, described
from torch.distributed.checkpoint.state_dict import get_state_dict

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

# A window has two steps, so the second of these saves is in the middle of one.
WHOLE_WINDOW, MID_WINDOW, LAST = 4, 5, 10
TABLES = {
    "format2": (WORDS, {"min_count": 2, "max_rows": 7, "eviction": "lfu"}),
    "format3": (KEYS, {"catch_up": True, "max_rows": 7}),
    "format4": (KEYS, {"row_dtype": "bfloat16", "ttl": 3}),
}


def train_table(table, keys, numbers):
    for number in numbers:
        ids = batch(number, keys)[:2].ravel()
        table.apply_gradients(ids, table.lookup(ids, training=True) - 1)
    return table


def fields():
    return {
        "user": gp.Field(3, min_count=2, default_row=True),
        "item": gp.Field(2, max_rows=8),
        "history": gp.Field(share="item", combiner="mean"),
        "tags": gp.Field(2, combiner="sum"),
    }


def frame(number):
    users, items = batch(number, WORDS)[:, 0].tolist(), batch(number).tolist()
    users[number % 6] = None
    tags = [[f"tag {(number + n) % 7}" for n in range(row % 3)] for row in range(6)]
    history = [items[row - 1][: (row + number) % 3] for row in range(6)]
    return {"user": users, "item": [ids[0] for ids in items], "history": history, "tags": tags}


def pairs(number):
    """The input of a collection of two fields."""
    return batch(number + 3)


def processors():
    return [gp.Accumulate(2), gp.GlobalNormClip(1.0)]


def torch_layers():
    return torch.nn.ModuleDict(
        {
            "features": gt.DynamicFeatures(fields()),
            "pairs": gt.DynamicEmbeddingCollection(["left", "right"], 2),
            "head": torch.nn.Linear(13, 1),
        }
    )


def torch_output(model, number):
    rows = [model.features(frame(number)), model.pairs(pairs(number)).flatten(1)]
    return model.head(torch.cat(rows, 1))


def torch_predictions(model):
    """The batch has known ids, unknown ones and a blank."""
    was_training = model.training
    with torch.no_grad():
        predictions = torch_output(model.eval(), LAST).tolist()
    model.train(was_training)
    return predictions


def pretrained_class():
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "features"

    class Pretrained(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            for name, layer in torch_layers().items():
                self.add_module(name, layer)
            self.post_init()

        def _init_weights(self, module):
            pass

    return Pretrained


class Counting(gt.DynamicEmbedding):
    """A user's layer that has extra state of its own."""

    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def train_counting(layer, optimizer, numbers):
    for number in numbers:
        (layer(batch(number, WORDS)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        layer.calls += 1
    return {"table": described(layer.table), "calls": layer.calls}


def counting_job():
    layer = Counting(2, seed=1)
    return layer, gt.Optimizer(torch.optim.Adam(layer.parameters(), 0.1), model=layer)


class InTorch:
    def __init__(self, model=None):
        self.model = torch_layers() if model is None else model
        inner = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.optimizer = gt.Optimizer(inner, processors(), model=self.model)

    def train(self, numbers):
        for number in numbers:
            (torch_output(self.model, number) - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def predictions(self):
        return torch_predictions(self.model)

    def values(self):
        tables = {**self.model.features.tables, **self.model.pairs.tables}
        return {
            **{name: described(table) for name, table in tables.items()},
            "predictions": self.predictions(),
            "updates": self.optimizer.updates,
        }


class InKeras:
    def __init__(self):
        features = gk.DynamicFeatures(fields(), name="features")
        collection = gk.DynamicEmbeddingCollection(["left", "right"], 2, name="pairs")
        inputs = features.inputs(frame(0))
        ids = keras.Input((2,), dtype="int64", name="ids")
        rows = [features(inputs), keras.layers.Flatten()(collection(ids))]
        output = keras.layers.Dense(1, name="head")(keras.layers.Concatenate()(rows))
        self.model = keras.Model({**inputs, "ids": ids}, output)
        optimizer = gk.Optimizer(keras.optimizers.Adam(0.1), processors(), model=self.model)
        self.model.compile(optimizer, "mse", run_eagerly=True)

    @property
    def optimizer(self):
        return self.model.optimizer

    def inputs(self, number):
        tensors = self.model.get_layer("features").tensors(frame(number))
        return {**tensors, "ids": tf.constant(pairs(number))}

    def train(self, numbers):
        for number in numbers:
            self.model.train_step((self.inputs(number), tf.ones(6)))
        return self

    def predictions(self):
        return self.model(self.inputs(LAST), training=False).numpy().tolist()

    def values(self):
        tables = {**self.model.get_layer("features").tables, **self.model.get_layer("pairs").tables}
        return {
            **{name: described(table) for name, table in tables.items()},
            "predictions": self.predictions(),
            "updates": self.optimizer.updates,
        }


def write_tables():
    values = {}
    for name, (keys, options) in TABLES.items():
        table = gp.Table(3, seed=1, rule=gp.rules.Adam(0.1), **options)
        train_table(table, keys, range(WHOLE_WINDOW)).save(name)
        train_table(table, keys, [WHOLE_WINDOW]).remove(table.keys()[:1])
        table.save(name, incremental=True)
        saved = described(table)
        train_table(table, keys, range(MID_WINDOW, LAST))
        values[name] = {"saved": saved, "resumed": described(table)}
    return values


def write_versions(job, checkpoints):
    """Train up to the middle of a window, and return the predictions at each saved step."""
    predictions, done = {}, 0
    for step in (WHOLE_WINDOW, MID_WINDOW):
        job.train(range(done, step))
        checkpoints.save(step)
        predictions[step] = job.predictions()
        done = step
    return predictions


def write_torch():
    torch.manual_seed(0)
    job = InTorch()
    model, optimizer = job.model, job.optimizer
    predictions = write_versions(job, gt.Checkpoints("torch/versions", model, optimizer))
    torch.save(model.state_dict(), "torch/model.pt")
    torch.save(optimizer.state_dict(), "torch/optimizer.pt")
    torch.save([model, optimizer], "torch/pickled.pt")
    safetensors.torch.save_model(model, "torch/model.safetensors")
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id="torch/dcp")
    kind = pretrained_class()
    pretrained = kind(kind.config_class())
    pretrained.load_state_dict(model.state_dict())
    pretrained.save_pretrained("torch/pretrained")
    static = gt.to_static(model)
    torch.save(static.state_dict(), "torch/static.pt")
    torch.save(static, "torch/static-pickled.pt")
    return {"predictions": predictions, "resumed": job.train(range(MID_WINDOW, LAST)).values()}


def write_subclass():
    layer, optimizer = counting_job()
    saved = train_counting(layer, optimizer, range(MID_WINDOW))
    torch.save([layer.state_dict(), optimizer.state_dict()], "torch/subclass.pt")
    gt.Checkpoints("torch/subclass", layer, optimizer).save(MID_WINDOW)
    return {"saved": saved, "resumed": train_counting(layer, optimizer, range(MID_WINDOW, LAST))}


def write_keras():
    keras.utils.set_random_seed(0)
    job = InKeras()
    predictions = write_versions(job, gk.Checkpoints("keras/versions", job.model, job.optimizer))
    job.model.save("keras/model.keras")
    job.model.save_weights("keras/model.weights.h5")
    tf.train.Checkpoint(model=job.model).write("keras/checkpoint")
    return {"predictions": predictions, "resumed": job.train(range(MID_WINDOW, LAST)).values()}


if __name__ == "__main__":
    os.chdir(sys.argv[1])  # Some tools record the path that they are given.
    values = write_tables()
    values |= {"torch": write_torch(), "subclass": write_subclass(), "keras": write_keras()}
    Path("values.json").write_text(json.dumps(values))
