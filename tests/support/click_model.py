"""One Keras model with strings, bags, large ids, a window and a clip, for every back end."""

import keras
import numpy as np

import gradpipe as gp
import gradpipe.keras as gk

RNG = np.random.default_rng(0)
FRAME = {
    "user": [None if n % 7 == 0 else f"é {n % 11}" * (1 + n % 3) for n in range(48)],
    "item": 5 + 2**32 * RNG.integers(9, size=48),  # They are all 5 in 32 bits.
    "tags": [[f"t{tag}" for tag in RNG.integers(6, size=n % 4)] for n in range(48)],
}
LABELS = RNG.normal(size=(48, 1)).astype("f4")


def build():
    user = gp.Field(3, seed=1, default_row=True)
    fields = {
        "user": user,
        "item": gp.Field(2, seed=2),
        "tags": gp.Field(4, seed=3, combiner="mean"),
    }
    features = gk.DynamicFeatures(fields, name="features")
    inputs = features.inputs(FRAME)
    top = keras.layers.Dense(1, name="top")
    model = keras.Model(inputs, top(keras.ops.tanh(features(inputs))))
    top.kernel.assign(np.linspace(-1, 1, 9)[:, None])
    processors = [gp.Accumulate(2), gp.GlobalNormClip(0.2)]
    model.compile(gk.Optimizer(keras.optimizers.Adam(0.05), processors), "mse")
    return model, features.tensors(FRAME)


def epoch(model, tensors):
    """It has five batches, of which the last is short, so it ends in the middle of a window."""
    model.fit(tensors, LABELS, batch_size=10, shuffle=False, verbose=0)
    return model.predict(tensors, 48, verbose=0)
