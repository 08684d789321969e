"""An id without a row reads as its first value only where its table can learn."""

import numpy as np
import pytest
import torch
from rig import close, end_step, make, same, start_lazy
from torch import nn

import gradpipe as gp
import gradpipe.torch as gt

ONES = {"initializer": 1.0}
FRAME = {"a": [1, 2], "b": ["x", "y"], "c": [[1, 2], [2]]}


def features(device="cpu", **options):
    """Each field has a row of 5 for its first id."""
    fields = {"a": 1, "b": 1, "c": gp.Field(1, combiner="sum")}
    layer = gt.DynamicFeatures(fields, **ONES | options)
    for table, first in zip(layer.tables.values(), (1, "x", 1), strict=True):
        table.upsert([first], [[5]])
    return layer.to(device)


def sgd(model, processors=()):
    return gt.Optimizer(torch.optim.SGD(model.parameters(), 1), processors, model=model)


def check_frozen_fields(frozen, device="cpu", **options):
    layer = features(device, **options)
    for name in frozen:
        getattr(layer, name).requires_grad_(False)
    a, b, c = (name not in frozen for name in "abc")
    same(layer(FRAME).numpy(force=True), [[5, 5, 5 + c], [a, b, c]])
    end_step(device)


@pytest.mark.parametrize("frozen", ["", "a", "bc", "abc"])
@pytest.mark.parametrize(
    "options", [{}, {"max_norm": 9}, {"initializer": lambda ids: np.ones((len(ids), 1))}]
)
def test_a_frozen_field_reads_zeros_in_training(frozen, options):
    check_frozen_fields(frozen, **options)


def test_a_frozen_field_reads_zeros_on_a_device(device):
    check_frozen_fields("ac", device, storage="device")


@pytest.mark.parametrize(
    "processor", [gp.Freeze("t"), gp.TrainOnly("w"), gp.ScaleGradient(("t.*", 0), False)]
)
def test_a_table_that_a_processor_freezes_reads_zeros(front, processor):
    rig = make(front, [processor], {"w": [0], "t": gp.Table(1, **ONES)})
    rig.step(w=[1], t=([7], [1]))
    same(rig.read("t", [7], True), [[0]])
    rig.optimizer.processors.clear()
    same(rig.read("t", [7], True), [[1]])
    rig.step(w=[1], t=([7], [3]))
    same(rig.read("t", [7], False), [[-2]])


def test_a_table_learns_if_one_of_two_optimizers_trains_it():
    layer = gt.DynamicEmbedding(1, **ONES)
    optimizers = [sgd(layer), sgd(layer, [gp.Freeze("weight")])]
    assert layer([7]).item() == 1
    layer([7]).sum().backward()
    optimizers[0].step()
    optimizers.append(sgd(layer, [gp.Freeze("weight")]))
    assert layer([8]).item() == 0


@pytest.mark.parametrize("options", [{}, {"default_row": True}, {"max_norm": 9}])
@pytest.mark.parametrize("how", ["plain", "twice", "clipped", "assigned", "window", "device"])
def test_a_step_that_cannot_teach_a_new_id_is_refused(options, how):
    if how == "device":
        start_lazy()
        options = options | {"storage": "device"}
    layer = features("lazy" if how == "device" else "cpu", **options).eval()
    optimizer = sgd(layer, [gp.Accumulate(2)] * (how == "window"))
    loss, parameters = layer(FRAME).sum(), list(layer.parameters())
    if how == "assigned":
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = grad + grad
    else:
        loss.backward()
    if how == "twice":
        layer.train()(FRAME).sum().backward()
    if how == "clipped":
        nn.utils.clip_grad_value_(parameters, 0.5)
    with pytest.raises(RuntimeError, match=r"read in evaluation mode.*model\.train\(\)"):
        optimizer.step()
    same([table.lookup(table.keys()) for table in layer.tables.values()], [[[5]]] * 3)
    optimizer.zero_grad()
    layer.train()(FRAME).sum().backward()
    optimizer.step()


def test_evaluation_mode_trains_the_ids_that_have_rows():
    layer = features().eval()
    optimizer = sgd(layer)
    torch.autograd.grad(layer(FRAME).sum(), layer.a.weight)  # No step uses it.
    layer(FRAME)[0, :2].sum().backward()  # The ids without a row get no gradient.
    optimizer.step()
    same(layer(FRAME).detach(), [[4, 4, 5], [0, 0, 0]])


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_first_sighting_trains_the_default_row(min_count):
    layer = gt.DynamicEmbedding(1, default_row=True, min_count=min_count, **ONES)
    optimizer = gt.Optimizer(torch.optim.SGD(layer.parameters(), 0.25), model=layer)
    for number in range(3):
        optimizer.zero_grad()
        (layer([number]) - 8).square().sum().backward()
        optimizer.step()
    close(layer.eval()([0, 99]).detach(), [[1 if min_count == 1 else 7], [7]])
