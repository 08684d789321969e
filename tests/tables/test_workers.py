"""Several workers, as real processes. The checks themselves are in programs/."""

import functools
import json
import signal

import numpy as np
import pytest
from processes import PROGRAMS, python
from rig import close, make, same

import gradpipe as gp

pytestmark = pytest.mark.slow

SHARED = (
    "known_answers",
    "one_workers_fault_stops_all",
    "unused_parameters_and_empty_batches",
    "compression",
    "a_subclass_of_all_reduce_runs_and_reduces_once",
    "pieces_equal_the_whole",
    "sharded_pieces_equal_the_whole",
    "sharded_policies_and_strings",
    "shards_keep_the_stores_contract",
    "all_shards_answer_as_one_table",
    "edits_reach_all_shards",
)
TORCH = (
    *SHARED,
    "workers_start_alike_and_drift_raises",
    "only_distinct_rows_are_sent_once_a_window",
    "beside_ddp",
    "stock_clipping_under_ddp",
    "an_idle_rank_rounds_as_the_others",
    "shards_catch_up",
    "shards_and_copies_in_every_storage",
    "sharded_fields_travel_together",
    "sharded_features_equal_one_process",
    "a_wait_for_a_rank_can_be_interrupted",
    "another_ranks_state_raises",
    "shards_follow_the_optimizers_group",
    "a_group_can_be_destroyed_right_after_a_step",
    "versions_resume_in_a_window",
    "one_ranks_full_disk_fails_the_save_on_all",
)
TOOLS = (
    "a_state_is_whole_on_every_rank_or_refused",
    "distributed_checkpoint_in_a_window",
    "lightning_and_accelerate_save_all_shards",
    "beside_fsdp2",
)
JOBS = {
    ("torch_worker", 2): TORCH,
    ("torch_worker", 3): TORCH,
    ("torch_tools", 2): TOOLS,
    ("tf_worker", 2): (
        *SHARED,
        "eager_loop",
        "versions_resume_in_a_window",
        "workers_start_alike_and_reduce_before_a_clip",
        "two_workers_equal_one_and_any_file_opens_anywhere",
        "long_and_uneven_messages_arrive_whole",
        "what_would_lose_a_shard_raises",
    ),
    ("mirrored", 1): ("fit_equals_one_replica", "zoo_averages_before_the_inner_optimizer"),
}


def launch(module, count, folder, *checks):
    return python(
        PROGRAMS / "ranks.py", module, count, folder, *checks, isolated=module != "torch_worker"
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Each job runs once, with all its checks."""

    @functools.cache
    def run(module, count):
        folder = tmp_path_factory.mktemp(module)
        return folder, launch(module, count, folder, *JOBS[module, count]).stderr

    return run


@pytest.mark.parametrize(
    ("module", "count", "check"), [(*key, c) for key, cs in JOBS.items() for c in cs]
)
def test_on_every_worker(job, module, count, check):
    folder, errors = job(module, count)
    if len(list(folder.glob(f"{check}-*.passed"))) != count:
        pytest.fail(errors[-8000:], pytrace=False)


def test_a_killed_rank_fails_the_others_and_the_job_resumes_on_other_ranks(tmp_path):
    killed = launch("torch_worker", 3, tmp_path, "one_rank_dies")
    codes = json.loads(killed.stdout)
    assert codes[1] == -signal.SIGKILL
    assert all(codes)
    resumed = launch("torch_worker", 2, tmp_path, "resume")
    assert json.loads(resumed.stdout) == [0, 0], resumed.stderr
    alone = make("torch", [], {"t": gp.Table(2, seed=1, min_count=2)}, "Adam", 0.1)
    for step in range(8):
        ids = np.random.default_rng(step).integers(50, size=30)
        alone.step(t=(ids, np.sin(ids[:, None] + [0, 1])))
    table = gp.Table.load(tmp_path / "table")
    same(table.keys(), alone["t"].keys())
    close(table.lookup(range(50)), alone.rows("t", range(50)))


def test_a_version_resumes_on_other_ranks(tmp_path):
    for count in (2, 3, 1):
        done = launch("torch_worker", count, tmp_path, "resume_a_version")
        assert json.loads(done.stdout) == [0] * count, done.stderr[-6000:]
    alone, saved = (
        make("torch", [], {"w": [0], "t": gp.Table(2, seed=1, min_count=2)}, "Adam", 0.1)
        for _ in range(2)
    )
    for step in range(12):
        ids = np.random.default_rng(step).integers(50, size=30)
        alone.step(w=[ids.sum()], t=(ids, np.sin(ids[:, None] + [0, 1])))
    assert saved.checkpoints(tmp_path / "run").restore() == 12
    close(saved["w"], alone["w"])
    close(saved.rows("t", range(50)), alone.rows("t", range(50)), 1e-4)


def test_distributed_checkpoint_resumes_on_other_ranks(tmp_path):
    for count in (2, 3, 1, 2):
        done = launch("torch_tools", count, tmp_path, "resume_and_save")
        assert json.loads(done.stdout) == [0] * count, done.stderr[-6000:]
    assert len(list(tmp_path.glob("sharded-*"))) == 4


@pytest.mark.parametrize(
    ("backends", "device"),
    [("cuda:nccl", "cuda:3"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_host_data_travels_on_a_device_that_the_group_serves(monkeypatch, backends, device):
    """With no backend named and a GPU, PyTorch configures ``cuda:nccl`` alone."""
    import torch
    import torch.distributed as dist

    from gradpipe.torch.distributed.workers import TorchWorkers

    for name, value in {"backend_config": backends, "rank": 0, "world_size": 2}.items():
        monkeypatch.setattr(dist, f"get_{name}", lambda group, value=value: value)
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: [0, 1])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert TorchWorkers().device == torch.device(device)
    assert str(dist.BackendConfig("nccl" if "cpu" not in backends else backends)) == backends


def test_all_reduce_on_one_process_does_nothing(front):
    rig = make(front, [gp.AllReduce("sum", "bf16")])
    rig.step(3, w=[1.001])
    same(rig["w"], np.float32([-1.001]))
