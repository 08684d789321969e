"""Steps in tf.function: against TFRA, and at two table sizes."""

import contextlib
import subprocess
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from measure import THREADS, cycle, ms, race, show, spread
from workloads import WORKLOADS, Workload, fill, keys_of

from gradpipe.tensorflow import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    DynamicEmbeddingCollection,
    Optimizer,
    SparseAdam,
)

tf.config.threading.set_intra_op_parallelism_threads(THREADS)
HERE = Path(__file__).parent
TFRA_PYTHON = HERE.parent / ".venv-tfra" / "bin" / "python"


def contestant(layer, optimizer, workload, batches):
    @tf.function
    def step(ids, gradient):
        with tf.GradientTape() as tape:
            rows = layer(ids)
        variables = layer.trainable_variables
        optimizer.apply(tape.gradient(rows, variables, gradient), variables)

    gradient = tf.constant(workload.gradient())
    return cycle(lambda ids: step(ids, gradient), [tf.constant(ids) for ids in batches])


def dynamic(workload):
    layer = (
        DynamicEmbeddingBag(workload.dim, combiner="sum")
        if workload.pooled
        else DynamicEmbedding(workload.dim)
    )
    fill(layer.table, workload.rows)
    return contestant(
        layer, Optimizer(keras.optimizers.Adam(0.01)), workload, keys_of(workload.batches())
    )


@contextlib.contextmanager
def tfra(name):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([TFRA_PYTHON, HERE / "tfra_peer.py", name], text=True, **pipes) as peer:

        def step():
            print(file=peer.stdin, flush=True)
            return next(
                float(line.split()[1]) for line in peer.stdout if line.startswith("seconds")
            )

        yield step


def against_tfra():
    def rows():
        for name in ("sequence", "bags", "small"):
            ours, steps = {"ours": dynamic(WORKLOADS[name])}, 60 if name == "small" else 5
            if not TFRA_PYTHON.exists():
                yield [
                    f"`{name}`",
                    ms(race(ours, steps=steps)["ours"]),
                    "run `make tfra` first",
                    "",
                ]
                continue
            with tfra(name) as peer:
                t = race({**ours, "tfra": peer}, steps=steps)
            yield [
                f"`{name}`",
                ms(t["ours"]),
                ms(t["tfra"]),
                spread(t["tfra"] / t["ours"], "{:.1f}"),
            ]

    show(["Keras Adam", "gradpipe", "TFRA 0.8.1", "times as fast"], rows())


def processors_in_keras():
    from beside_the_path import CLICKS, NAMES, PROCESSORS, against_plain

    batches = keys_of(CLICKS.batches(40))

    def make(optimizer=keras.optimizers.Adam, processors=(), **options):
        layer = DynamicEmbeddingCollection(NAMES, CLICKS.dim, **options)
        for table in layer.tables.values():
            fill(table, CLICKS.rows)
        return contestant(layer, Optimizer(optimizer(0.01), processors), CLICKS, batches)

    others = {name: partial(make, processors=[item]) for name, item in PROCESSORS.items()}
    others["`default_row=True`"] = partial(make, default_row=True)
    against_plain(make(), others, 1.4)
    kinds = keras.optimizers.RMSprop, keras.optimizers.Adamax
    against_plain(make(), {f"`{kind.__name__}`": partial(make, kind) for kind in kinds}, 3)


def table_size():
    import contestants as c
    import torch

    def stock_keras(optimizer):
        def build(workload):
            layer = keras.layers.Embedding(workload.rows, workload.dim)
            layer.build()
            return contestant(layer, optimizer(), workload, workload.batches())

        return build

    def stock_torch(workload):
        layer = torch.nn.Embedding(workload.rows, workload.dim, sparse=True)
        return cycle(
            c.gradpipe_step(workload, layer, torch.optim.Adam), torch.from_numpy(workload.batches())
        )

    builders = {
        "PyTorch, table": lambda workload: c.gradpipe(
            workload, workload.batches(), torch.optim.Adam
        ),
        "PyTorch, `nn.Embedding(sparse=True)`": stock_torch,
        "Keras, table": dynamic,
        "Keras, `Embedding` with `SparseAdam`": stock_keras(SparseAdam),
        "Keras, `Embedding` with `lazy=True`": stock_keras(
            lambda: Optimizer(keras.optimizers.Adam(), lazy=True)
        ),
    }

    def rows():
        for name, build in builders.items():
            t = race({n: build(Workload((100,), rows=n, dim=16)) for n in (10**4, 10**7)}, steps=20)
            yield [name, *map(ms, t.values()), spread(np.divide(t[10**7], t[10**4]))]

    show(["Adam step of 100 ids, width 16", "10 thousand rows", "10 million rows", "ratio"], rows())
