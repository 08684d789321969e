"""One way to drive every front end, so that a test is written once.

A rig is a model of named parts: a NumPy array is a dense weight, `Stock(matrix)` a stock embedding
with sparse gradients, and a table a DynamicEmbedding. `step` runs a real backward pass through a
loss whose gradients are the ones given.
"""

import functools
import io
import sys
from typing import NamedTuple

import numpy as np

import gradpipe as gp


class Stock(NamedTuple):
    matrix: object


def zeros_table(dim=1, **options):
    return gp.Table(dim, initializer=0.0, **options)


def floats(values):
    return np.array(values, np.float32)


def close(actual, expected, rtol=1e-5, atol=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def same(actual, expected):
    """Bit for bit, through dicts."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            same(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(actual, expected)


def contents(table):
    """All that a table holds, counts and ages included."""
    return {name: array.copy() for name, array in table.store.snapshot().items()}


def make(front, processors=(), parts=None, optimizer="SGD", lr=1.0, **options):
    """``optimizer`` is a class's name, or a function of the framework's arguments."""
    kinds = dict.fromkeys(["torch", "cpu", "lazy", "cuda"], TorchRig) | {"jax": JaxRig}
    kind = kinds.get(front, OtherKerasRig if front.startswith("keras ") else KerasRig)
    return kind(front, list(processors), parts or {"w": [0.0]}, optimizer, lr, **options)


@functools.cache
def start_lazy():
    """PyTorch's `lazy` device computes on the CPU, but is as strict as any other device."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def end_step(device):
    if device == "lazy":
        sys.modules["torch._lazy"].mark_step()


class Rig:
    def __getitem__(self, name):
        return self.parts[name] if self.is_table(name) else self.value(name)

    def is_table(self, name):
        return hasattr(self.parts[name], "upsert")

    def rows(self, name, ids):
        return self[name].lookup(ids) if self.is_table(name) else self[name][ids]

    def everything(self):
        """Weights, rows, counts and the wrapped optimizer's state."""
        parts = {n: contents(self[n]) if self.is_table(n) else self[n] for n in self.parts}
        return {**parts, "optimizer": self.optimizer_state()}

    @property
    def last(self):
        return self.optimizer.last_step

    def flush(self):
        self.optimizer.flush()

    def checkpoints(self, path, serving=False, **options):
        optimizer = None if serving else self.optimizer
        return self.module.Checkpoints(path, self.model, optimizer, **options)

    def _calls(self, name, given):
        """A sparse gradient is (ids, rows), or a list of those for several calls of the layer."""
        part = self.parts[name]
        dim = part.dim if self.is_table(name) else np.shape(part.matrix)[1]
        calls = given if isinstance(given, list) else [given]
        return [(self._ids(ids), floats(rows).reshape(len(ids), dim)) for ids, rows in calls]

    @staticmethod
    def _ids(ids):
        strings = len(ids) and isinstance(ids[0], str)
        return np.array(ids, object) if strings else np.asarray(ids, getattr(ids, "dtype", "int64"))

    def _dense(self, name):
        return not (self.is_table(name) or isinstance(self.parts[name], Stock))


class TorchRig(Rig):
    errors = ()

    def __init__(self, front, processors, parts, optimizer, lr, loss_scale=None, **options):
        import torch

        import gradpipe.torch as gt

        self.torch, self.module, self.parts, self.model = torch, gt, parts, torch.nn.Module()
        for name, part in parts.items():
            if self.is_table(name):
                layer = gt.DynamicEmbedding(part.dim, table=part)
            elif isinstance(part, Stock):
                matrix = torch.tensor(floats(part.matrix))
                layer = torch.nn.Embedding.from_pretrained(matrix, freeze=False, sparse=True)
            else:
                layer = torch.nn.ParameterDict({"weight": torch.tensor(floats(part))})
            self.model.add_module(name, layer)
        self.device = "cpu" if front == "torch" else front
        self.model.to(self.device)
        if isinstance(optimizer, str):
            optimizer = getattr(gt if optimizer == "SparseAdam" else torch.optim, optimizer)
        inner = optimizer(self.model.parameters(), lr=lr, **options)
        self.optimizer = gt.Optimizer(inner, processors, model=self.model)
        self.scaler = torch.amp.GradScaler("cpu", loss_scale or 1, enabled=bool(loss_scale))
        self.unscale_first = False

    def name(self, part):
        return f"{part}.weight"

    def backward(self, grads):
        torch, loss = self.torch, 0
        for name, given in grads.items():
            layer = getattr(self.model, name)
            if self._dense(name):
                loss = loss + (layer.weight * torch.tensor(floats(given)).to(self.device)).sum()
                continue
            for ids, rows in self._calls(name, given):
                ids = ids if ids.dtype == object else torch.tensor(ids)
                loss = loss + (layer(ids) * torch.tensor(rows).to(self.device)).sum()
        if grads:
            self.scaler.scale(loss).backward()

    def step(self, weight=1, **grads):
        self.optimizer.zero_grad()
        self.backward(grads)
        if self.unscale_first:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer, weight=weight)
        self.scaler.update()
        end_step(self.device)
        return self.last

    def read(self, name, ids, training):
        layer = getattr(self.model, name).train(training)
        rows = layer(self._ids(ids)).numpy(force=True)
        layer.train()
        return rows

    def value(self, name):
        return getattr(self.model, name).weight.numpy(force=True).copy()

    def optimizer_state(self):
        state = self.optimizer.inner_optimizer.state_dict()["state"]
        return {(i, k): np.array(v) for i, slots in state.items() for k, v in slots.items()}

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate

    def loss_scale(self):
        return self.scaler.get_scale()

    def save(self, folder):
        state = [part.state_dict() for part in (self.model, self.optimizer, self.scaler)]
        self.torch.save(state, folder / "state.pt")

    def load(self, folder):
        data = io.BytesIO((folder / "state.pt").read_bytes())
        model, optimizer, scaler = self.torch.load(data, weights_only=True)
        self.optimizer.load_state_dict(optimizer)
        self.model.load_state_dict(model)
        self.scaler.load_state_dict(scaler)


class KerasRig(Rig):
    @property
    def tf(self):
        return sys.modules["tensorflow"]

    @property
    def errors(self):
        return (self.tf.errors.OpError,) if self.front == "traced" else ()

    def __init__(
        self, front, processors, parts, optimizer, lr, loss_scale=None, lazy=True, **options
    ):
        import keras

        import gradpipe.keras as gk

        self.front, self.parts, self.layers = front, parts, {}
        self.module = gk
        for name, part in parts.items():
            if self.is_table(name):
                layer = gk.DynamicEmbedding(part.dim, table=part, name=name)
            elif isinstance(part, Stock):
                layer = keras.layers.Embedding(*np.shape(part.matrix), name=name)
                layer.build()
                layer.embeddings.assign(floats(part.matrix))
            else:
                layer = keras.layers.Layer(name=name)
                layer.add_weight(shape=np.shape(part), name="weight").assign(floats(part))
            self.layers[name] = layer
        self.model = keras.Model()
        self.model.parts = list(self.layers.values())
        self.model.built = True
        if isinstance(optimizer, str):
            optimizer = getattr(gk if optimizer == "SparseAdam" else keras.optimizers, optimizer)
        inner = optimizer(learning_rate=lr, **options)
        if loss_scale:
            inner = keras.optimizers.LossScaleOptimizer(inner, initial_scale=float(loss_scale))
        self.optimizer = gk.Optimizer(inner, processors, model=self.model, lazy=lazy)
        self.model.optimizer = self.optimizer
        self.functions = {}

    def name(self, part):
        return f"{part}/{'weight' if self._dense(part) else 'embeddings'}"

    def inputs(self, grads):
        tf = self.tf
        return {
            name: tf.constant(floats(given))
            if self._dense(name)
            else [(tf.constant(ids), tf.constant(rows)) for ids, rows in self._calls(name, given)]
            for name, given in grads.items()
        }

    def train(self, inputs, weight=1):
        tf = self.tf
        with tf.GradientTape() as tape:
            loss = tf.zeros([])
            for name, given in inputs.items():
                layer = self.layers[name]
                if self._dense(name):
                    loss += tf.reduce_sum(layer.weights[0] * given)
                else:
                    loss += sum(tf.reduce_sum(layer(ids) * rows) for ids, rows in given)
            loss = self.optimizer.scale_loss(loss)
        variables = self.model.trainable_variables
        self.optimizer.apply(tape.gradient(loss, variables), variables, weight=weight)

    def step(self, weight=None, **grads):
        tf = self.tf
        arguments = [self.inputs(grads)] + ([] if weight is None else [tf.constant(float(weight))])
        function = self.train
        if self.front != "eager":  # One trace, whatever the number of rows.
            signature = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]][: x.shape.rank], x.dtype), arguments
            )
            key = repr((signature, self.optimizer.processors))
            if key not in self.functions:
                xla = self.front == "xla"
                self.functions[key] = tf.function(
                    self.train, input_signature=signature, jit_compile=xla
                )
            function = self.functions[key]
        function(*arguments)
        return self.last

    def read(self, name, ids, training):
        return self.layers[name](self._ids(ids), training=training).numpy()

    def value(self, name):
        return self.layers[name].weights[0].numpy()

    def optimizer_state(self):
        return dict(enumerate(variable.numpy() for variable in self.optimizer.variables))

    def set_rate(self, rate):
        self.optimizer.learning_rate = rate

    def loss_scale(self):
        return float(self.optimizer.dynamic_scale)

    def save(self, folder):
        self.model.save_weights(folder / "state.weights.h5")

    def load(self, folder):
        self.model.load_weights(folder / "state.weights.h5")


class OtherKerasRig(KerasRig):
    """Keras on JAX, under jit, or on PyTorch."""

    @property
    def errors(self):
        return (sys.modules["jax"].errors.JaxRuntimeError,) if self.front == "keras jit" else ()

    def inputs(self, grads):
        """A call is filled up to a few sizes with missing ids, so that JAX compiles seldom."""
        inputs = {}
        for name, given in grads.items():
            if self._dense(name):
                inputs[name] = floats(given)
                continue
            inputs[name] = []
            for ids, rows in self._calls(name, given):
                spare = -len(ids) % 16
                if self.is_table(name):
                    ids = self.layers[name].tensors([*ids.tolist(), *[None] * spare])
                    ids = np.pad(ids, [(0, 0), (0, -ids.shape[1] % 32)])
                else:
                    ids = np.pad(ids, (0, spare))
                inputs[name].append((ids, np.pad(rows, [(0, spare), (0, 0)])))
        return inputs

    def loss(self, inputs):
        from keras import ops

        loss = ops.zeros(())
        for name, given in inputs.items():
            layer = self.layers[name]
            if self._dense(name):
                loss += ops.sum(ops.multiply(layer.weights[0], given))
            else:
                loss += sum(ops.sum(ops.multiply(layer(ids), rows)) for ids, rows in given)
        return self.optimizer.scale_loss(loss)

    def step(self, weight=1, **grads):
        weights = self.model.trainable_variables
        self.optimizer.build(weights)
        if self.front == "keras torch":
            self.model.zero_grad()
            if grads:
                self.loss(self.inputs(grads)).backward()
            self.optimizer.apply([w.value.grad for w in weights], weights, weight=weight)
            return self.last
        import jax

        variables = [*weights, *self.optimizer.variables]
        step = self.functions.setdefault("step", jax.jit(self._stateless_step))
        values = step([v.value for v in variables], self.inputs(grads), np.float32(weight))
        for variable, value in zip(variables, jax.block_until_ready(values), strict=True):
            variable.assign(value)
        return self.last

    def _stateless_step(self, values, inputs, weight):
        import jax
        import keras

        weights = self.model.trainable_variables
        trained, state = values[: len(weights)], values[len(weights) :]

        def loss(trained):
            pairs = zip([*weights, *self.optimizer.variables], [*trained, *state], strict=True)
            with keras.StatelessScope(list(pairs)):
                return self.loss(inputs)

        used = {id(w) for name in inputs for w in self.layers[name].weights}
        grads = [
            g if id(w) in used else None
            for g, w in zip(jax.grad(loss)(trained), weights, strict=True)
        ]
        trained, state = self.optimizer.stateless_apply(state, grads, trained, weight=weight)
        return [*trained, *state]

    def read(self, name, ids, training):
        from keras import ops

        return ops.convert_to_numpy(self.layers[name](self._ids(ids), training=training))


class JaxRig(Rig):
    """JAX has no sparse gradients of its own, so a stock embedding's is dense."""

    errors = ()

    def __init__(self, front, processors, parts, optimizer, lr, loss_scale=None, **options):
        import optax

        import gradpipe.jax as gj

        self.module, self.parts = gj, parts
        tables = {name: part for name, part in parts.items() if self.is_table(name)}
        self.features = {n: gj.DynamicFeatures({n: gp.Field(table=t)}) for n, t in tables.items()}
        self.params = {
            self.name(n): floats(getattr(p, "matrix", p))
            for n, p in parts.items()
            if n not in tables
        }
        inner = getattr(optax, optimizer.lower().removeprefix("sparse"))(lr, **options)
        self.optimizer = gj.Optimizer(inner, processors, features=list(self.features.values()))
        self.state = self.optimizer.init(self.params)

    def name(self, part):
        return f"{part}/embedding" if isinstance(self.parts[part], Stock) else part

    def step(self, weight=1, **grads):
        dense = dict.fromkeys(part for part in self.parts if not self.is_table(part))
        of_tables = {}
        for name, given in grads.items():
            if self._dense(name):
                dense[name] = floats(given)
                continue
            for ids, rows in self._calls(name, given):
                if self.is_table(name):
                    of_tables[self.features[name].lookup({name: ids})[1]] = rows
                    continue
                dense[name] = (
                    np.zeros_like(self.value(name)) if dense[name] is None else dense[name]
                )
                np.add.at(dense[name], ids, rows)
        dense = {self.name(part): grad for part, grad in dense.items()}
        step = self.optimizer.step(self.params, self.state, dense, of_tables, weight=weight)
        self.params, self.state = step
        return self.last

    def flush(self):
        self.params, self.state = self.optimizer.flush(self.params, self.state)

    def read(self, name, ids, training):
        return np.array(self.features[name].lookup({name: self._ids(ids)}, training=training)[0])

    def value(self, name):
        return np.array(self.params[self.name(name)])

    def optimizer_state(self):
        return dict(enumerate(map(np.array, sys.modules["jax"].tree.leaves(self.state))))

    def checkpoints(self, path):
        return self.module.Checkpoints(path, list(self.features.values()), self.optimizer)

    def save(self, folder):
        self.checkpoints(folder).save(1, [self.params, self.state])

    def load(self, folder):
        _, (self.params, self.state) = self.checkpoints(folder).restore([self.params, self.state])
