"""The wrapper and the checkpoints, on whichever back end Keras has."""

import click_model
import keras
import numpy as np
import pytest
from keras import ops
from rig import Stock, close, make, same, zeros_table

import gradpipe as gp
import gradpipe.keras as gk

BACKEND = keras.backend.backend()
OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True, "global_clipnorm": 1.0}),
    ("Nadam", {}),
    ("RMSprop", {"centered": True}),
    ("SparseAdam", {"bias_correction": "per_row"}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_tables_train_as_dense_matrices_do(keras_front, kind, options):
    """Lazily, if the batch lacks some rows. With all rows, as under the stock optimizer."""
    rng = np.random.default_rng(0)
    start = rng.normal(size=(4, 2)).astype("f4")
    table = gp.Table(2)
    table.upsert(range(4), start)
    rig = make(keras_front, [], {"t": table, "e": Stock(start)}, kind, 0.1, **options)
    stock = getattr(keras.optimizers, kind.removeprefix("Sparse"))(
        0.1, **options if kind != "SparseAdam" else {}
    )
    matrices = [keras.Variable(start), keras.Variable(start)]
    for grad in rng.normal(size=(3, 4, 2)).astype("f4"):
        rig.step(t=(range(4), grad), e=(range(4), grad))
        stock.apply([ops.convert_to_tensor(grad)] * 2, matrices)
    close(rig.rows("t", range(4)), matrices[0].numpy(), atol=1e-5)
    for ids in ([0, 1], [3]):
        given = ids, rng.normal(size=(len(ids), 2))
        rig.step(t=given, e=given)
    close(rig.rows("t", range(4)), rig["e"], atol=1e-5)
    close(rig["e"][2], matrices[1].numpy()[2], atol=1e-5)


def test_a_table_can_be_excluded_from_weight_decay(keras_front):
    layers = [gk.DynamicEmbedding(1, initializer=1.0) for _ in range(2)]
    inputs = layers[0].inputs([7])
    model = keras.Model(inputs, keras.layers.Add()([layer(inputs) for layer in layers]))
    inner = keras.optimizers.SGD(0.1, weight_decay=0.5)
    inner.exclude_from_weight_decay(var_list=[layers[0].embeddings])
    model.compile(gk.Optimizer(inner), "mse")
    model.train_on_batch(layers[0].tensors([7]), np.array([[2.0]]))
    close([layer.table.lookup(7)[0] for layer in layers], [1, 0.95])


def test_a_dropped_weight_keeps_its_state(keras_front):
    parts = {"w": [1.0], "v": [1.0], "t": zeros_table()}
    rig = make(keras_front, [gp.Freeze("v")], parts, "AdamW", 0.1, weight_decay=0.5)
    rig.step(w=[1], v=[1], t=([1], [1]))
    assert rig["v"] == 1 and rig["w"] < 1 and len(rig["t"]) == 1


@pytest.mark.slow
def test_the_callback_resumes_bit_for_bit(keras_front, tmp_path):
    if keras_front == "eager":
        pytest.skip("fit is traced")

    def fit(folder, epochs):
        model, tensors = click_model.build()
        callback = gk.CheckpointCallback(tmp_path / folder, every=5)
        model.fit(tensors, click_model.LABELS, 10, epochs, 0, [callback], shuffle=False)
        return model, tensors

    whole, tensors = fit("whole", 2)
    served, _ = click_model.build()
    gk.Checkpoints(tmp_path / "whole", served).restore(5)
    halfway, _ = fit("cut", 1)
    same(served.predict(tensors, 48, 0), halfway.predict(tensors, 48, 0))
    same(fit("cut", 2)[0].predict(tensors, 48, 0), whole.predict(tensors, 48, 0))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its gradients hold their rows")
def test_a_tables_gradient_may_be_summed_and_scaled_and_nothing_else(keras_front):
    layer = gk.DynamicEmbedding(1, initializer=0.0)
    weight = layer.embeddings
    optimizer = gk.Optimizer(keras.optimizers.SGD(1.0))

    def gradient(ids):
        if BACKEND == "torch":
            import torch

            return torch.autograd.grad(layer(ids).sum(), weight.value)[0]
        import jax

        return jax.grad(lambda value: layer.stateless_call([value], [], ids)[0].sum())(weight.value)

    first, second, _ = gradient(["a", "a"]), gradient(["a", "b"]), gradient(["never applied"])
    close(float(ops.norm(first)), 2)
    for changed in (ops.clip(first, -1, 1), first + weight.value):
        with pytest.raises(RuntimeError, match="list a processor"):
            optimizer.apply([changed], [weight])
    optimizer.apply([first * 0.25 + second], [weight])
    close(layer.table.lookup(layer.table.keys()), [[-1.5], [-1]])
    with pytest.raises(RuntimeError, match="applied once"):
        optimizer.apply([first], [weight])
    with pytest.raises(RuntimeError, match="Wrap the optimizer"):
        keras.optimizers.SGD().apply([gradient(["a"])], [weight])


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX has a distribution for one process")
def test_several_devices_are_refused(keras_front):
    with keras.distribution.DataParallel().scope(), pytest.raises(RuntimeError, match="one device"):
        gk.Optimizer(keras.optimizers.SGD())
