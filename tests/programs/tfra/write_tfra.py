"""Write tests/data/tfra_optimizers.json with TFRA 0.8.1. Run it in the environment of `make tfra`.

Each case trains for three steps, saves, and records the rows after three more. Files are in hex.
"""

import itertools
import json
import os
import tempfile
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding as de

IDS = [-5, 3, 2**40]
v1, legacy, new = tf.compat.v1.train, tf.keras.optimizers.legacy, tf.keras.optimizers
CASES = {
    "v1.Adam": lambda: v1.AdamOptimizer(0.1, epsilon=1e-7),
    "v1.Adagrad": lambda: v1.AdagradOptimizer(0.1),
    "v1.Adadelta": lambda: v1.AdadeltaOptimizer(0.1, epsilon=1e-7),
    "v1.Ftrl": lambda: v1.FtrlOptimizer(0.1),
    "v1.Momentum": lambda: v1.MomentumOptimizer(0.1, 0.9),
    "v1.RMSProp": lambda: v1.RMSPropOptimizer(0.1, epsilon=1e-7),
    "v1.RMSProp-centered": lambda: v1.RMSPropOptimizer(0.1, 0.9, 0.5, 1e-7, centered=True),
}
for family, module in (("legacy", legacy), ("keras2", new)):
    for kind in ("Adam", "Adagrad", "Adadelta", "Adamax", "Ftrl", "Nadam", "RMSprop"):
        CASES[f"{family}.{kind}"] = lambda m=module, kind=kind: getattr(m, kind)(0.1)
    CASES[f"{family}.Adam-amsgrad"] = lambda m=module: m.Adam(0.1, amsgrad=True)
    CASES[f"{family}.SGD"] = lambda m=module: m.SGD(0.1, 0.9)
    CASES[f"{family}.RMSprop-centered"] = lambda m=module: m.RMSprop(0.1, 0.9, 0.5, centered=True)


def run(case, short, folder):
    tf.keras.backend.clear_session()
    name = "".join(filter(str.isalnum, case)).lower() + "s" * short
    layer, ids = de.keras.layers.Embedding(2, name=name, short_file_name=short), tf.constant(IDS)
    rows, *grads = np.random.default_rng(0).normal(size=(7, 3, 2)).astype(np.float32)
    layer.params.upsert(ids, tf.constant(rows))
    optimizer = de.DynamicEmbeddingOptimizer(CASES[case]())
    for step, grad in enumerate(grads):
        if step == 3:
            for table in (layer.params, *layer.shadow._optimizer_vars.value):
                table.save_to_file_system(folder)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) * grad)
        variables = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    files = {file.name: file.read_bytes().hex() for file in sorted(Path(folder).iterdir())}
    return {
        "name": layer.params.name,
        "files": files,
        "rows": layer.params.lookup(ids).numpy().tolist(),
    }


results = {}
for case, short in itertools.product(CASES, (False, True)):
    with tempfile.TemporaryDirectory() as folder:
        results[case + " short" * short] = run(case, short, folder)
lines = (f"{json.dumps(case)}: {json.dumps(result)}" for case, result in results.items())
Path(__file__).parents[2].joinpath("data", "tfra_optimizers.json").write_text(
    "{\n" + ",\n".join(lines) + "\n}\n"
)
