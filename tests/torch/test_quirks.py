"""The quirks that no test of a feature would miss."""

import pickle
import types

import pytest
import torch
import torch.distributed as dist

from gradpipe.torch import quirks


def test_a_state_can_tell_that_it_is_sent_to_a_process():
    executor = pytest.importorskip("torch.distributed.checkpoint._async_process_executor")
    answers = []

    class Asking:
        def __reduce__(self):
            answers.append(quirks.checkpoint_is_sent_to_a_process())
            return int, ()

    process = types.SimpleNamespace(_process_pipe=types.SimpleNamespace(send=pickle.dumps))
    pickle.dumps(Asking())
    executor._AsyncCheckpointProcess._send(process, Asking())
    assert answers == [False, True]


def test_ddp_tells_whether_it_will_combine(tmp_path, monkeypatch):
    answers = []

    class Asking(torch.nn.Linear):
        def forward(self, x):
            answers.append(quirks.ddp_will_combine())
            return super().forward(x)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Asking(1, 1))
        model.module(torch.ones(1))
        model(torch.ones(1)).sum().backward()
        with model.no_sync():
            model(torch.ones(1)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert answers == [None, True, False]
