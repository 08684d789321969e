"""Other machines' rules, imposed on mocks: MPS, CUDA's streams and memory, and NCCL."""

import contextlib
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rig import close, same
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import gradpipe as gp
import gradpipe.torch as gt
from gradpipe.kernels.history import ERA
from gradpipe.saving.writer import writing
from gradpipe.torch.device import placement, transfer
from gradpipe.torch.distributed.workers import ranks_of
from gradpipe.torch.training import amp


@pytest.fixture
def on_a_device(monkeypatch):
    """The CPU gets an accelerator's code."""
    monkeypatch.setattr(placement, "device_for", placement.TorchDevice)


def test_a_copy_to_mps_does_not_outlive_its_source():
    mps, waits = torch.device("mps"), []

    class Mps(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[1] == mps:
                waits.append(not kwargs.get("non_blocking"))
                return args[0].clone()
            return func(*args, **(kwargs or {}))

    with Mps():
        transfer.along(torch.ones(4, 8), mps, np.arange(4))
    assert waits == [True]


@pytest.mark.parametrize(("device", "folded"), [("cpu", 0.5), ("cuda", 0.5), ("mps", None)])
def test_a_clip_is_left_to_fused_adam_only_where_that_applies_it(device, folded):
    weight = types.SimpleNamespace(dtype=torch.float32, device=torch.device(device))
    entry = types.SimpleNamespace(factor=0.5, parameter=types.SimpleNamespace(native=weight))
    adam = torch.optim.Adam([nn.Parameter(torch.ones(1))], fused=True)
    assert amp.foldable_factor(adam, [entry]) == folded


class Allocations(TorchDispatchMode):
    """Lists the operations that allocate, while it is ``on``."""

    def __init__(self):
        super().__init__()
        self.on, self.names = False, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            self.on
            and not (func.is_view or func._schema.is_mutable)
            and getattr(result, "nbytes", 0)
        ):
            self.names.append(str(func))
        return result


@pytest.mark.parametrize("during", ["a save", "a sweep"])
def test_committing_allocates_nothing(on_a_device, during, monkeypatch, tmp_path):
    def build(storage):
        layer = gt.DynamicFeatures({"a": 2, "b": 3}, storage=storage, seed=1, catch_up=True)
        inner = torch.optim.AdamW(layer.parameters(), 0.01)
        return layer, inner, gt.Optimizer(inner, model=layer)

    def step(ids, watched=True):
        for layer, _, optimizer in models:
            optimizer.zero_grad()
            layer({"a": ids, "b": ids}).sin().sum().backward()
            with allocations if watched and layer is models[0][0] else contextlib.nullcontext():
                optimizer.step()
                allocations.on = False

    def staged_on_the_host(*arguments, staged=transfer.staged):
        with _disable_current_modes():
            return staged(*arguments)

    monkeypatch.setattr(transfer, "staged", staged_on_the_host)
    models, allocations = [build("device"), build("host")], Allocations()
    layer, inner, optimizer = models[0]
    step([1, 2, 3])
    before = layer.tables["a"].lookup([1, 2, 3])
    inner.register_step_post_hook(lambda *_: setattr(allocations, "on", True))
    if during == "a save":
        gate, run = threading.Event(), writing.Save._run
        monkeypatch.setattr(writing.Save, "_run", lambda save: (gate.wait(60), run(save)))
        checkpoints = gt.Checkpoints(tmp_path, layer, optimizer)
        checkpoints.save(1, wait=False)
        step([1, 2, 4])
        gate.set()
        checkpoints.wait()
        same(gp.Table.load(tmp_path, "a").lookup([1, 2, 3]), before)
    else:
        for _ in range(2 * ERA - 2):  # These are not watched, which would be slow.
            step([1], watched=False)
        step([1]), step([1])
        assert layer.tables["a"].store.local._contents.rows.stamps[1] > 1
    assert not allocations.names
    close(*(layer.tables["b"].lookup([1, 2, 3, 4]) for layer, *_ in models), 1e-3, 1e-4)


def test_work_on_another_stream_waits_for_the_last(on_a_device, monkeypatch):
    class Stream:
        def wait_stream(self, other):
            events.append((self, other))

    training, serving, events, recorded = Stream(), Stream(), [], set()
    current = [training]
    monkeypatch.setattr(transfer, "current_stream", lambda device: current[0])
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.add(stream))
    layer = gt.DynamicEmbedding(37, storage="device")
    layer.table.upsert([1], np.ones((1, 37)))
    layer([1])
    assert not events
    for current[0] in (serving, serving, training):
        same(layer([1]).detach(), np.ones((1, 37)))
    assert events == [(serving, training), (training, serving)] and recorded == {serving}


def test_learned_bag_weights_are_not_summed_in_bfloat16():
    class Cuda(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "per_sample_weights_backward" not in str(func) or args[0].dtype != torch.bfloat16
            return func(*args, **(kwargs or {}))

    bag = gt.DynamicEmbeddingBag(2, initializer=1.0, combiner="sum").bfloat16()
    _optimizer = gt.Optimizer(torch.optim.SGD(bag.parameters()), model=bag)
    weights = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    with Cuda():
        pooled = bag(torch.tensor([[1, 2]]), per_sample_weights=weights)
        pooled.sum().backward()
    assert pooled.dtype == torch.bfloat16 and weights.grad.tolist() == [[2, 2]]


def test_nccl_sends_on_the_ranks_own_gpu(monkeypatch):
    current = [0]
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        monkeypatch.setattr(dist, "get_backend_config", lambda group=None: "cuda:nccl")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
        workers = ranks_of(None)
        current[0] = 2
        assert workers.device == torch.device("cuda", 2)
        dist.group.WORLD.bound_device_id = torch.device("cuda", 1)
        assert workers.device == torch.device("cuda", 1)
    finally:
        dist.destroy_process_group()
