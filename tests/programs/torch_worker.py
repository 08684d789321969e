"""Checks that each torch.distributed rank runs."""

import datetime
import functools
import itertools
import os
import signal
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import rig
import torch
import torch.distributed as dist
import versioned_jobs as versions
import worker_cases
from rig import close, contents, same, zeros_table
from torch.nn.parallel import DistributedDataParallel
from torch_models import BATCHES, Model
from worker_cases import RANK, SIZE, own

import gradpipe as gp
import gradpipe.torch.distributed.ddp
from gradpipe.torch import (
    DynamicEmbedding,
    DynamicEmbeddingCollection,
    DynamicFeatures,
    Optimizer,
    ShardedTable,
)

make = functools.partial(rig.make, "torch")
for case in worker_cases.CASES:
    globals()[case.__name__] = lambda folder, case=case: case(make)


def start(folder):
    store, limit = f"file://{folder}/store-{os.getppid()}", datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", store, rank=RANK, world_size=SIZE, timeout=limit)


def finish():
    dist.barrier()
    dist.destroy_process_group()


def everyones(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    return values


def workers_start_alike_and_drift_raises(folder):
    torch.manual_seed(RANK)
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2), DynamicEmbedding(2)])
    model[1].table.upsert([f"from {RANK}"], [[1, 2]])
    optimizer = Optimizer(torch.optim.SGD(model.parameters(), 1), [gp.AllReduce()], model=model)
    states = everyones({name: value.numpy() for name, value in model.state_dict().items()})
    same(states[RANK], states[0])
    assert model[1].table.keys().tolist() == ["from 0"]
    model[1].table.upsert(["a"], [[RANK, 0]])
    with pytest.raises(RuntimeError, match=r"copies of 1\.weight differ"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"drift apart. List gp.AllReduce\(\)"):
        make([], {"t": zeros_table()}).step(t=([1], [1]))


def only_distinct_rows_are_sent_once_a_window(folder):
    sent = []
    for steps, ids in (
        (1, [0, 1, 2]),
        (1, np.arange(10_000) % 3),
        (4, [0, 1, 2]),
        (1, [0, 1, 2, 3]),
    ):
        job = make([gp.Accumulate(steps), gp.AllReduce()], {"t": zeros_table(64)})
        before = job.optimizer._workers.bytes_sent
        for _ in range(steps):
            job.step(t=(ids, np.ones((len(ids), 64))))
        sent.append(job.optimizer._workers.bytes_sent - before)
    assert sent[0] == sent[1] == sent[2] == sent[3] - (8 + 4 * 64) * (SIZE - 1)


def beside_ddp(folder):
    for sharded in (False, True):
        model, dense = Model(), Model(dynamic=False)
        if sharded:
            rows = model.rows.table.lookup(range(6))
            model.rows = DynamicEmbedding(4, table=ShardedTable(4))
            model.rows.table.upsert(range(6), rows)
        ddp = DistributedDataParallel(model)
        processors = [gp.AllReduce()] * (not sharded) + [
            gp.GlobalNormClip(0.2),
            gp.TrainOnly(["rows", "head"]),
        ]
        optimizer = Optimizer(torch.optim.SGD(ddp.parameters(), 0.1), processors, model=ddp)
        reference, scaler = torch.optim.SGD(dense.parameters(), 0.1), torch.amp.GradScaler("cpu", 8)
        for number in range(3):
            if number == 1:  # An overflow in one rank's rows alone.
                hook = model.rows.register_forward_hook(
                    lambda *a: (a[2].register_hook(lambda g: g / own(0, rest=1)), a[2])[1]
                )
            scaler.scale(ddp(BATCHES[RANK])).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if number == 1:
                hook.remove()
                assert (optimizer.last_step.reason, scaler.get_scale()) == ("overflow", 4)
                continue
            dense(torch.cat(BATCHES[:SIZE])).backward()
            torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.2)
            reference.step()
            reference.zero_grad()
        close(model.numbers(), dense.numbers())
    wide = DistributedDataParallel(torch.nn.Linear(100, 100))
    optimizer = Optimizer(torch.optim.SGD(wide.parameters(), 1), [gp.AllReduce()], model=wide)
    before = optimizer._workers.bytes_sent
    wide(torch.ones(100)).sum().backward()
    optimizer.step()
    assert optimizer._workers.bytes_sent - before < 200  # Nothing is reduced twice.
    with pytest.raises(ValueError, match="different weights"):
        optimizer.step(weight=1 + RANK)
    with wide.no_sync():
        wide(torch.ones(100)).sum().backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()


def stock_clipping_under_ddp(folder):
    """The model is wrapped after the optimizer is made, as Accelerate does it."""
    clips = torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_
    for kind, clip in itertools.product((gp.Table, ShardedTable), clips):
        model, dense = Model(), Model(dynamic=False)
        rows, model.rows = model.rows.table.lookup(range(6)), DynamicEmbedding(4, table=kind(4))
        model.rows.table.upsert(range(6), rows)
        optimizer = Optimizer(torch.optim.SGD(model.parameters(), 1), [gp.AllReduce()], model=model)
        wrapped, reference = DistributedDataParallel(model), torch.optim.SGD(dense.parameters(), 1)
        for first in (0, 1):
            wrapped(BATCHES[first + RANK]).backward()
            dense(torch.cat(BATCHES[first : first + SIZE])).backward()
            for each, stepper in ((model, optimizer), (dense, reference)):
                clip(each.parameters(), 0.02)
                stepper.step()
            close(model.rows.weight.grad.norm(), dense.rows.weight.grad.norm())
            model.zero_grad(), dense.zero_grad()
        close(model.numbers(), dense.numbers())
    wrapped(BATCHES[RANK]).backward()
    if RANK == 0:
        hurried = mock.patch.object(gradpipe.torch.distributed.ddp, "MEETING_SECONDS", 0.1)
        with hurried, pytest.raises(RuntimeError, match="on all ranks together"):
            model.rows.weight.grad.norm()
        with pytest.raises(RuntimeError, match="other ranks hold some of its rows"):
            model.rows.weight.detach().norm()
    dist.barrier()


for case in worker_cases.SHARDED:
    globals()[case.__name__] = lambda folder, case=case: case(make, ShardedTable)


def shards_and_copies_in_every_storage(folder):
    rig.start_lazy()
    storages = {"disk": gp.OnDisk(folder, 64), "device": "device", "host": "host"}
    parts = {
        f"{kind.__name__} {name}": kind(3, seed=RANK, row_dtype="bfloat16", storage=storage)
        for kind in (ShardedTable, gp.Table)
        for name, storage in storages.items()
    }
    for table in parts.values():
        table.upsert([0], [[1, 2, 3]])
    job = rig.make("lazy", [gp.AllReduce(), gp.GlobalNormClip(1)], parts, "Adam", 0.1)
    for step in range(2):
        ids = np.arange(6) * (RANK + step)
        job.step(**dict.fromkeys(parts, (ids, np.sin(ids[:, None] + [0, 1, 2]))))
    *rows, expected = (table.lookup(range(20)) for table in parts.values())
    close(rows, [expected] * 5, 2**-7)


def an_idle_rank_rounds_as_the_others(folder):
    rig.start_lazy()
    parts = {"t": gp.Table(16, seed=1, storage="device")}
    job = rig.make("lazy", [gp.AllReduce(), gp.GlobalNormClip(1)], parts)
    if RANK == 0:
        job.backward({"t": (range(50), np.random.default_rng(0).normal(size=(50, 16)))})
    job.optimizer.step(weight=int(RANK == 0))
    assert len(set(everyones(job.optimizer.last_step.global_norm))) == 1


def shards_catch_up(folder):
    """With one id a step, most steps leave a shard untouched."""
    options = {"seed": 1, "catch_up": True}
    sharded, ids = ShardedTable(4, **options), np.arange(30)
    parts = {"t": sharded, "copied": gp.Table(4, **options)}
    rig = make([gp.AllReduce("sum")], parts, "AdamW", 0.02, weight_decay=0.3)
    dense = torch.nn.Parameter(torch.tensor(sharded.lookup(ids, training=True)))
    stock, rng = torch.optim.AdamW([dense], 0.02, weight_decay=0.3), np.random.default_rng(0)
    served = gp.Table(4)
    saver = rig.checkpoints(folder / "late")
    for step in range(60):
        id, grads = rng.integers(25), rng.standard_normal((SIZE, 4), np.float32)
        rig.step(t=([id], grads[RANK]), copied=([id], grads[RANK]))
        dense.grad = torch.zeros_like(dense)
        dense.grad[id] = torch.tensor(grads.sum(0))
        stock.step()
        if step % 20 == 19:
            saver.save(step)
            if step == 19:
                follower = make([], {"t": served}).checkpoints(folder / "late", serving=True)
            follower.restore(partial=True)
            close(served.lookup(served.keys()), dense.detach()[served.keys()], 0, 1e-5)
    sharded.save(folder / "late table")
    for table in (*parts.values(), gp.Table.load(folder / "late table")):
        close(table.lookup(ids, training=True), dense.detach(), 0, 1e-5)


def sharded_fields_travel_together(folder):
    calls = []
    for count, max_norm in ((1, None), (26, None), (26, 99.0)):
        tables = {f"f{i}": ShardedTable(3, initializer=0.0) for i in range(count)}
        layer = DynamicEmbeddingCollection(tables, 3, tables=tables, max_norm=max_norm)
        optimizer = Optimizer(torch.optim.SGD(layer.parameters(), 1), [gp.AllReduce()], model=layer)
        ids = torch.arange(8)[:, None] + torch.arange(count)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            (layer(ids) * ids[..., None]).sum().backward()
            optimizer.step()
        calls.append(spy.call_count)
        close(layer(ids).detach(), -ids[..., None].expand(-1, -1, 3))
    assert calls == [5, 5, 5]  # Sizes and ids, then rows; sizes, and then ids with gradients.


def sharded_features_equal_one_process(folder):
    import feature_models as features  # It loads TensorFlow, which the other jobs can do without.

    def sharded(table):
        return ShardedTable(**{**table.options, "max_rows": None})

    whole = features.tables()
    whole["year"] = gp.Table(1, seed=4)  # A shard evicts by its own share of max_rows.
    shards = {table: sharded(table) for table in whole.values()}
    layer = DynamicFeatures(features.fields({name: shards[own] for name, own in whole.items()}))
    sgd, rng = torch.optim.SGD(layer.parameters(), 1), np.random.default_rng(0)
    optimizer, alone = Optimizer(sgd, [gp.AllReduce("sum")], model=layer), features.Separate(whole)
    group = [dist.new_group([rank]) for rank in range(SIZE)][RANK]
    reference = Optimizer(torch.optim.SGD(alone.parameters(), 1), model=alone, process_group=group)
    for _ in range(5):
        frame = features.random_frame(rng)
        frame["hash"] = np.ma.masked_equal(np.uint64([id or 3 for id in frame["hash"]]), 3)
        upstream = torch.tensor(rng.normal(size=(features.EXAMPLES, features.WIDTH)) / 10).float()
        rows, expected = layer({name: c[RANK::SIZE] for name, c in frame.items()}), alone(frame)
        close(rows.detach(), expected.detach()[RANK::SIZE], 1e-4, 1e-5)
        rows.backward(upstream[RANK::SIZE])
        expected.backward(upstream)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert len(layer.tables["tags"].all_shards) == len(whole["tags"])


def a_wait_for_a_rank_can_be_interrupted(folder):
    """The first rank's handler runs while it waits, and the last rank comes only after that."""
    job, flag = make([gp.AllReduce()], {"w": [0], "t": zeros_table()}), folder / "handled"
    signal.signal(signal.SIGUSR1, lambda *_: flag.write_text(str(job["w"].item())))
    if RANK == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    for _ in range(300 * (RANK == SIZE - 1)):
        time.sleep(0 if flag.exists() else 0.1)
    job.step(w=[1], t=([1], [1]))
    assert (flag.read_text(), job["w"]) == ("0.0", -1)


def another_ranks_state_raises(folder):
    job = make([gp.Accumulate(2), gp.AllReduce()], {"t": ShardedTable(1, initializer=0.0)}, "Adam")
    for _ in range(3):
        job.step(t=([RANK], [1]))
    (mine := folder / f"rank{RANK}").mkdir(exist_ok=True)
    job.save(mine)
    job.step(t=([RANK], [2]))
    whole = contents(job["t"])
    state = everyones(torch.load(mine / "state.pt")[1])[RANK - 1]
    part = everyones(DynamicEmbedding(1, table=ShardedTable(1, gather=False)).state_dict())[
        RANK - 1
    ]
    with pytest.raises(RuntimeError, match="each rank's own state"):
        job.model.t.load_state_dict(part)
    with pytest.raises(ValueError, match="half-filled window of rank"):
        job.optimizer.load_state_dict(state)
    job.load(mine)
    job.step(t=([RANK], [2]))
    same(contents(job["t"]), whole)


def shards_follow_the_optimizers_group(folder):
    members = [list(range(SIZE - 1)), [SIZE - 1]]
    group = [dist.new_group(ranks) for ranks in members][RANK == SIZE - 1]
    for how in ("empty", "filled", "named"):
        table = ShardedTable(1, initializer=0.0, process_group=group if how == "named" else None)
        if how != "empty":
            table.upsert(range(16), np.full((16, 1), 5))
        layer = DynamicEmbedding(1, table=table)
        sgd = torch.optim.SGD(layer.parameters(), 1)
        optimizer = Optimizer(sgd, [gp.AllReduce("sum")], model=layer, process_group=group)
        layer(torch.arange(16)).sum().backward()
        optimizer.step()
        same(table.lookup(range(16)), np.full((16, 1), 5 * (how != "empty") - group.size()))
    with pytest.raises(ValueError, match="the same process_group"):
        Optimizer(sgd, [gp.AllReduce()], model=layer)


def a_group_can_be_destroyed_right_after_a_step(folder):
    """On PyTorch 2.6 this deadlocks within a few rounds, unless the last transfers are kept."""

    def step(group):
        model = torch.nn.Linear(1, 1)
        sgd = torch.optim.SGD(model.parameters(), 1)
        optimizer = Optimizer(sgd, [gp.AllReduce()], model=model, process_group=group)
        model(torch.ones(1)).backward()
        optimizer.step()

    for _ in range(40):
        freed = weakref.ref(group := dist.new_group())
        step(group)
        dist.destroy_process_group(group)
        del group
        assert freed() is None


def adam_job(table):
    return make([gp.AllReduce("sum")], {"t": table}, "Adam", 0.1)


def train_from(job, steps):
    """Each step's ids are divided among however many ranks there are."""
    for step in steps:
        ids = np.random.default_rng(step).integers(50, size=30)[RANK::SIZE]
        job.step(t=(ids, np.sin(ids[:, None] + [0, 1])))


def one_rank_dies(folder):
    table = ShardedTable(2, seed=1, min_count=2)
    job = adam_job(table)
    for steps in (range(2), range(2, 4)):
        train_from(job, steps)
        table.save(folder / "table", incremental=True)
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    train_from(job, range(4, 6))


def resume(folder):
    table = ShardedTable.load(folder / "table")
    train_from(adam_job(table), range(4, 8))
    table.save(folder / "table", incremental=True)


def versions_resume_in_a_window(folder):
    share = slice(RANK, None, SIZE)
    for kind in (gp.Table, ShardedTable):
        job, path = versions.job(kind=kind), folder / kind.__name__
        job.model.register_buffer("own", torch.full((70_000,), RANK))
        checkpoints = job.checkpoints(path)
        for step in range(5):
            versions.train(job, [step], share)
            checkpoints.save(step, wait=False)
        versions.train(job, range(5, 8), share)
        checkpoints.wait()
        other = versions.job(kind=kind)
        other.model.register_buffer("own", torch.full((70_000,), -1))
        assert other.checkpoints(path).restore() == 4
        same(versions.whole(versions.train(other, range(5, 8), share)), versions.whole(job))
        assert other.model.own[0] == RANK
        with pytest.raises(ValueError, match="differ in the step"):
            checkpoints.save(RANK)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            versions.job(kind=kind).checkpoints(path).save(1)
        other.checkpoints(path).save(8)


def one_ranks_full_disk_fails_the_save_on_all(folder):
    job = versions.train(versions.job(kind=ShardedTable), range(2), slice(RANK, None, SIZE))
    (checkpoints := job.checkpoints(folder / "full")).save(1)
    for victim, wait in itertools.product(range(SIZE), (True, False)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
            job["large"].upsert(range(30), np.full((30, 3), victim))
            versions.full_after(patch, 100 if victim == RANK else 10**9)
            checkpoints.save(2, wait=wait)
            checkpoints.wait()
        assert checkpoints.steps == [1]
    checkpoints.save(3)
    (other := versions.job(kind=ShardedTable)).checkpoints(folder / "full").restore()
    same(versions.whole(other), versions.whole(job))


def resume_a_version(folder):
    """It trains four more steps, beside a sharded server."""
    job, server = (
        make(
            [gp.AllReduce("sum")],
            {"w": [0], "t": ShardedTable(2, seed=1, min_count=2)},
            "Adam",
            0.1,
        )
        for _ in range(2)
    )
    checkpoints, live = job.checkpoints(folder / "run"), server.checkpoints(folder / "run", True)
    start = checkpoints.restore() or 0
    for step in range(start, start + 4):
        ids = np.random.default_rng(step).integers(50, size=30)[RANK::SIZE]
        job.step(w=[ids.sum()], t=(ids, np.sin(ids[:, None] + [0, 1])))
        checkpoints.save(step + 1)
        assert live.restore() == step + 1
        same(server["t"].lookup(range(50)), job["t"].lookup(range(50)))
