"""A whole model of Criteo's shape on generated data: 26 id fields, 13 numbers and an MLP."""

import numpy as np
from measure import THREADS, cycle, ms, race, show, spread
from workloads import WORKLOADS, fill, keys_of, strings_of

FIELDS = WORKLOADS["fields"]
NAMES = [f"f{i}" for i in range(FIELDS.tables)]
ROWS = FIELDS.batches()
NUMBERS = np.random.default_rng(0).standard_normal((len(ROWS[0]), 13), np.float32)
LABELS = (NUMBERS[:, :1] > 0).astype(np.float32)
HIDDEN = (256, 128)


def in_torch():
    import contestants
    import torch
    from torch import nn

    def build(dynamic):
        mlp = nn.Sequential(
            *(nn.Linear(len(NAMES) * FIELDS.dim + 13, HIDDEN[0]), nn.ReLU()),
            *(nn.Linear(*HIDDEN), nn.ReLU(), nn.Linear(HIDDEN[1], 1)),
        )
        if dynamic:
            model = nn.ModuleList([embed := contestants.layer_for(FIELDS), mlp])
            optimizers = [contestants.Optimizer(torch.optim.Adam(model.parameters()), model=model)]
        else:
            layers = nn.ModuleList(
                nn.Embedding(FIELDS.rows, FIELDS.dim, sparse=True) for _ in NAMES
            )
            optimizers = [
                torch.optim.SparseAdam(layers.parameters()),
                torch.optim.Adam(mlp.parameters()),
            ]

            def embed(ids):
                return torch.cat([layer(ids[:, i]) for i, layer in enumerate(layers)], 1)

        def step(ids):
            logits = mlp(torch.cat([embed(ids).flatten(1), torch.from_numpy(NUMBERS)], 1))
            nn.functional.binary_cross_entropy_with_logits(
                logits, torch.from_numpy(LABELS)
            ).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        return cycle(step, torch.from_numpy(keys_of(ROWS) if dynamic else ROWS))

    return race({"ours": build(True), "stock": build(False)})


def keras_model(inputs, parts):
    import keras

    x = keras.layers.Concatenate()(parts)
    for size in HIDDEN:
        x = keras.layers.Dense(size, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(1)(x))


def in_keras():
    import keras
    import tensorflow as tf

    from gradpipe.tensorflow import DynamicEmbeddingCollection, Optimizer

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)

    def build(dynamic):
        ids, numbers = keras.Input((len(NAMES),), dtype="int64"), keras.Input((13,))
        if dynamic:
            fields = DynamicEmbeddingCollection(NAMES, FIELDS.dim)
            for table in fields.tables.values():
                fill(table, FIELDS.rows)
            rows = [keras.layers.Flatten()(fields(ids))]
        else:
            rows = [
                keras.layers.Embedding(FIELDS.rows, FIELDS.dim)(ids[:, i])
                for i in range(len(NAMES))
            ]
        model, adam = keras_model([ids, numbers], [*rows, numbers]), keras.optimizers.Adam()
        model.compile(Optimizer(adam) if dynamic else adam, keras.losses.BinaryCrossentropy(True))
        batches = keys_of(ROWS) if dynamic else ROWS
        return cycle(lambda batch: model.train_on_batch([batch, NUMBERS], LABELS), batches)

    return race({"ours": build(True), "stock": build(False)})


def whole_model():
    results = {"PyTorch (`SparseAdam` and Adam)": in_torch(), "Keras (Adam)": in_keras()}
    show(
        ["whole model, batch 4,096", "gradpipe", "stock", "times as fast"],
        (
            [n, ms(t["ours"]), ms(t["stock"]), spread(t["stock"] / t["ours"], "{:.1f}")]
            for n, t in results.items()
        ),
    )


def strings_in_keras():
    """Keras's Adam steps every row of an Embedding. Its SGD steps the batch's, and is its fastest.

    The vocabularies are made beforehand. XLA cannot compile a model on strings.
    """
    import keras
    import tensorflow as tf

    from gradpipe.tensorflow import DynamicFeatures, Optimizer

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    words = strings_of(np.arange(FIELDS.rows))

    def build(dynamic, optimizer, size):
        inputs = {name: keras.Input((), dtype="string") for name in NAMES}
        numbers = keras.Input((13,))
        if dynamic:
            features = DynamicFeatures(dict.fromkeys(NAMES, FIELDS.dim))
            for table in features.tables.values():
                fill(table, FIELDS.rows, words.__getitem__)
            rows = [features(inputs)]
        else:
            vocabulary = tf.constant(words)
            found = [keras.layers.StringLookup(vocabulary=vocabulary)(x) for x in inputs.values()]
            rows = [keras.layers.Embedding(FIELDS.rows + 1, FIELDS.dim)(x) for x in found]
        model = keras_model([inputs, numbers], [*rows, numbers])
        loss = keras.losses.BinaryCrossentropy(True)
        model.compile(Optimizer(optimizer()) if dynamic else optimizer(), loss)
        model.train_on_batch(
            [dict(zip(NAMES, tf.constant(words[ROWS[0].T]), strict=True)), NUMBERS], LABELS
        )
        step, rest = tf.function(model.train_step), (NUMBERS[:size], LABELS[:size])
        numbers, labels = map(tf.constant, rest)
        batches = [
            ([dict(zip(NAMES, tf.constant(words[batch.T]), strict=True)), numbers], labels)
            for batch in ROWS.reshape(-1, size, len(NAMES))
        ]
        return cycle(step, batches)

    def rows():
        for optimizer in (keras.optimizers.SGD, keras.optimizers.Adam):
            for size in (256, 4096):
                t = race({n: build(n == "ours", optimizer, size) for n in ("ours", "stock")})
                ratio = spread(t["stock"] / t["ours"], "{:.1f}")
                yield [
                    f"{optimizer.__name__}, batch {size:,}",
                    ms(t["ours"]),
                    ms(t["stock"]),
                    ratio,
                ]

    header = ["whole model on `tf.string`", "gradpipe", "`StringLookup` and `Embedding`"]
    show([*header, "times as fast"], rows())
