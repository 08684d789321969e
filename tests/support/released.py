"""Jobs that the first release saved in the middle of a window, and how each goes on.

Run with that release, this wrote tests/data/version1/frameworks: what each job saved, and the
values that it reached afterwards. Never write those files again.

    released.py FOLDER REDIS_URL
"""

import json
import sys
from pathlib import Path

import numpy as np
from rig import close

import gradpipe as gp

SAVED_AT, LAST = 5, 10
POLICY = {"min_count": 2, "max_rows": 7, "eviction": "lfu", "ttl": 3, "sketch_size": 4}
KEYS = np.arange(-3, 7) * 2**59
WORDS = np.array([f"é{n}" for n in range(10)], object)


def batch(number, keys=KEYS):
    return keys[(np.arange(12).reshape(6, 2) ** 2 * (number + 1) + number) % 23 % 10]


def processors():
    return [gp.Accumulate(2), gp.SkipNonFinite(), gp.SummaryGradient(), gp.AutoClip(50, 3)]


def described(table):
    keys = table.keys()
    state = {name: values.tolist() for name, values in table.state(keys).items()}
    return {"keys": keys.tolist(), "rows": table.lookup(keys).tolist(), **state}


def agree(actual, expected):
    """Compare nested values with those that were recorded."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            agree(actual[name], value)
        elif name == "keys":
            assert actual[name] == value
        else:
            close(actual[name], value, rtol=1e-4)


class InTorch:
    def __init__(self, optimizer="AdamW"):
        import torch

        import gradpipe.torch as gt

        torch.manual_seed(0)
        rule = gp.rules.RowwiseAdagrad(0.1)
        parts = {
            "fields": gt.DynamicEmbeddingCollection(["a", "b"], 3, **POLICY),
            "words": gt.DynamicEmbeddingBag(3, rule=rule, padding_id="é0"),
            "stock": torch.nn.Embedding(6, 3, sparse=True),
            "head": torch.nn.Linear(3, 1),
        }
        parts["shared"] = gt.DynamicEmbedding(3, table=parts["fields"].tables["a"], max_norm=0.1)
        self.model = torch.nn.ModuleDict(parts)
        inner = getattr(torch.optim, optimizer)(self.model.parameters(), lr=0.1)
        self.optimizer = gt.Optimizer(inner, processors(), model=self.model)

    def train(self, numbers):
        import torch

        model = self.model
        for number in numbers:
            rows = model.fields(batch(number)).prod(1) + model.words(batch(number, WORDS))
            model.shared.max_norm = None  # That release differentiated the limit, as is done here.
            shared = model.shared(batch(number + 1)[:, 0])
            rows = rows + shared * (0.1 / shared.norm(dim=-1, keepdim=True).clamp(min=0.1))
            rows = rows + model.stock(torch.arange(6) * number % 6)
            (model.head(rows) - 1).square().mean().backward()
            self.optimizer.step(weight=1 + number)
            self.optimizer.zero_grad()
        return self

    def values(self):
        model = self.model
        tables = {**model.fields.tables, "words": model.words.table}
        return {
            **{name: described(table) for name, table in tables.items()},
            "stock": model.stock.weight.tolist(),
            "head": model.head.weight.tolist(),
            "updates": self.optimizer.updates,
        }


class InKeras:
    def __init__(self, optimizer="Adam"):
        import keras

        import gradpipe.tensorflow as gk

        keras.utils.set_random_seed(0)
        ids, words = keras.Input((2,), dtype="int64"), keras.Input((2,), dtype="string")
        if optimizer == "Adam":
            fields = gk.DynamicEmbeddingCollection(["a", "b"], 3, name="fields", **POLICY)
        else:  # That release left a collection's tables out of a tf.train.Checkpoint.
            fields = gk.DynamicEmbedding(3, name="fields", **POLICY)
        bags = gk.DynamicEmbeddingBag(3, name="words", rule=gp.rules.Ftrl(0.1), padding_id="é0")
        rows = keras.ops.sum(fields(ids), 1) + bags(words)
        self.model = keras.Model([ids, words], keras.layers.Dense(1, name="head")(rows))
        inner = getattr(keras.optimizers, optimizer)(0.1)
        self.model.compile(gk.Optimizer(inner, processors(), model=self.model), "mse")

    def train(self, numbers):
        import tensorflow as tf

        for number in numbers:
            inputs = [batch(number), tf.constant(batch(number, WORDS))]
            self.model.train_on_batch(inputs, np.ones(6))
        return self

    def values(self):
        layer = self.model.get_layer
        fields = getattr(layer("fields"), "tables", None) or {"a": layer("fields").table}
        tables = {**fields, "words": layer("words").table}
        return {
            **{name: described(table) for name, table in tables.items()},
            "head": layer("head").get_weights()[0].tolist(),
            "updates": self.model.optimizer.updates,
        }


def in_a_graph(folder, resume):
    """A Saver holds the variables and the window, and the table saves itself."""
    import tensorflow.compat.v1 as tf

    from gradpipe.tensorflow import v1

    with tf.Graph().as_default():
        ids = tf.placeholder(tf.int64, [None, 2])
        layer, head = v1.DynamicEmbedding(3, seed=1, name="rows"), tf.Variable([1.0, 2, 3])
        adam = v1.DynamicEmbeddingOptimizer(tf.train.AdamOptimizer(0.1))
        optimizer = v1.apply_grad_processors(adam, [gp.Accumulate(2), gp.GlobalNormClip(1.0)])
        train = optimizer.minimize(tf.reduce_mean(tf.square(layer(ids) * head - 1)))
        saver, path = tf.train.Saver(), str(folder / "graph" / "model")
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            if resume:
                dense, _ = v1.trainable_wrapper_filter(tf.global_variables())
                tf.train.Saver(dense).restore(session, path)
                layer.table.restore(folder / "graph" / "table")
            for number in range(SAVED_AT * resume, LAST):
                if number == SAVED_AT and not resume:
                    layer.table.save(folder / "graph" / "table")
                    saver.save(session, path, write_meta_graph=False, write_state=False)
                session.run(train, {ids: batch(number)})
            return {"rows": described(layer.table), "head": session.run(head).tolist()}


def on_redis(url, numbers):
    import torch

    import gradpipe.torch as gt

    layer = gt.DynamicEmbedding(3, table=gp.RedisTable(url, "released", 3, seed=1))
    optimizer = gt.Optimizer(torch.optim.Adam(layer.parameters(), 0.1), model=layer)
    for number in numbers:
        (layer(batch(number, WORDS)[: number + 1]) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return described(layer.table)


def write(folder, url):
    import redis
    import tensorflow as tf
    import torch

    values = {"graph": in_a_graph(folder, resume=False)}
    for kind in ("AdamW", "RMSprop"):
        job = InTorch(kind).train(range(SAVED_AT))
        torch.save([job.model.state_dict(), job.optimizer.state_dict()], folder / f"{kind}.pt")
        torch.save([job.model, job.optimizer], folder / f"{kind}-pickled.pt")
        values[f"torch {kind}"] = job.train(range(SAVED_AT, LAST)).values()
    for kind in ("Adam", "Nadam"):
        job = InKeras(kind).train(range(SAVED_AT))
        job.model.save(folder / f"{kind}.keras")
        job.model.save_weights(folder / f"{kind}.weights.h5")
        if kind == "Nadam":
            tf.train.Checkpoint(model=job.model).write(folder / f"{kind}-checkpoint")
        values[f"keras {kind}"] = job.train(range(SAVED_AT, LAST)).values()
    on_redis(url, range(2))
    client = redis.Redis.from_url(url)
    hashes = {
        key: {name.hex(): value.hex() for name, value in client.hgetall(key).items()}
        for key in ("gradpipe:{released}:rows", "gradpipe:{released}:meta")
    }
    (folder / "redis.json").write_text(json.dumps(hashes))
    values["redis"] = on_redis(url, range(2, 5))
    (folder / "values.json").write_text(json.dumps(values))


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
