"""Checks that each rank runs, of the tools that save and shard models."""

import copy
import functools
import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rig import close, contents, same
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch_models import BATCHES, Model
from torch_worker import finish, start  # noqa: F401
from worker_cases import RANK, SIZE

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, Optimizer, ShardedTable
from gradpipe.torch.saving import table_state

TABLES = {
    "plain": gp.Table,
    "sharded": ShardedTable,
    "parts": functools.partial(ShardedTable, gather=False),
}
WORDS = np.arange(40).astype(str)


class Towers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.a = DynamicEmbedding(2, table=kind(2, seed=1, min_count=2, sketch_size=1024))
        self.b = DynamicEmbedding(2, table=self.a.table)
        self.head = nn.Linear(2, 1)

    def forward(self, words):
        return self.head(self.a(words) + self.b(words).square()).sum()


def job(kind, window=1, alone=False):
    """With ``alone``, the same job on this rank by itself."""
    model, group = Towers(kind), dist.new_subgroups(1)[0] if alone else None
    processors = [gp.Accumulate(window, "sum"), gp.AllReduce("sum"), gp.AutoClip(50)]
    inner = torch.optim.Adam(model.parameters(), 0.1)
    return model, Optimizer(inner, processors, model=model, process_group=group)


def train(model, optimizer, steps, alone=False):
    for step in steps:
        words = np.random.default_rng(step).choice(WORDS, 24)
        model(words if alone else words[RANK::SIZE]).backward()
        optimizer.step()
        optimizer.zero_grad()


def both(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder):
    dcp.load(state := both(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def resume_and_save(folder):
    """Each launch goes on from the last, and each kind of table from what another kind saved."""
    warnings.filterwarnings("error", ".*table")
    done = len(list(folder.glob("sharded-*")))
    expected = job(gp.Table, alone=True)
    train(*expected, range(3 * done + 3), alone=True)
    for number, (name, kind) in enumerate(TABLES.items()):
        model, optimizer = job(kind)
        if done:
            resume(model, optimizer, folder / f"{[*TABLES][(number + done - 1) % 3]}-{done - 1}")
        train(model, optimizer, range(3 * done, 3 * done + 3))
        close(model.a.table.lookup(WORDS), expected[0].a.table.lookup(WORDS), 1e-3, 1e-5)
        assert optimizer.updates == 3 * done + 3
        saving = dcp.async_save(both(model, optimizer), checkpoint_id=folder / f"{name}-{done}")
        saving.result()


def distributed_checkpoint_in_a_window(folder):
    for name, kind in TABLES.items():
        first, second, third = (job(kind, 2) for _ in range(3))
        train(*first, range(5))
        dcp.save(both(*first), checkpoint_id=folder / name)
        dcp.save(dict(zip("mo", first, strict=True)), checkpoint_id=folder / "objects")
        resume(*second, folder / name)
        train(*third, range(4))  # So that Adam has a state to load into.
        dcp.load(
            {"m": third[0].state_dict(), "o": third[1].state_dict()},
            checkpoint_id=folder / "objects",
        )
        for each in (first, second, third):
            train(*each, range(5, 8))
            same(contents(each[0].a.table), contents(first[0].a.table))
        sizes = dcp.FileSystemReader(folder / name).read_metadata().state_dict_metadata
        assert sizes["model.a._extra_state"].size[0] == SIZE
        assert sizes["model.b._extra_state"].size == (0, 0)


def a_state_is_whole_on_every_rank_or_refused(folder):
    model, optimizer = job(ShardedTable)
    train(model, optimizer, range(4))
    rows, table_state.MEETING_SECONDS = model.a.table.lookup(WORDS), 0.5
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"only this rank's part.*did not call it"):
            model.state_dict()
    dist.barrier()
    table_state.MEETING_SECONDS = 60
    for state in (model.state_dict(), copy.deepcopy(model).state_dict()):
        (whole := Towers(gp.Table)).load_state_dict(state)
        same(whole.a.table.lookup(WORDS), rows)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    state, wrapped = get_model_state_dict(model, options=options), Towers(ShardedTable)
    set_model_state_dict(nn.parallel.DistributedDataParallel(wrapped), state, options=options)
    same(contents(wrapped.a.table), contents(model.a.table))


def beside_fsdp2(folder):
    from torch.distributed.fsdp import fully_shard

    for kind in (gp.Table, ShardedTable):
        model, dense = Model(), Model(dynamic=False)
        rows, model.rows = model.rows.table.lookup(range(6)), DynamicEmbedding(4, table=kind(4))
        model.rows.table.upsert(range(6), rows)
        mesh = dist.init_device_mesh("cpu", (SIZE,))
        fully_shard(model, mesh=mesh, ignored_params={model.rows.weight})
        sparse = torch.optim.SGD(model.rows.parameters(), 0.1)
        optimizers = (
            Optimizer(sparse, [gp.AllReduce()], model=model),
            torch.optim.SGD(model.head.parameters(), 0.1),
            torch.optim.SGD(dense.parameters(), 0.1),
        )
        for first in (0, 2, 1):
            model(BATCHES[first + RANK]).backward()
            dense(torch.cat(BATCHES[first : first + SIZE])).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        dcp.save(state := get_model_state_dict(model), checkpoint_id=folder / "fsdp")
        model.rows.reset_parameters()
        dcp.load(state := get_model_state_dict(model), checkpoint_id=folder / "fsdp")
        set_model_state_dict(model, state)
        head = model.head.weight.full_tensor().detach()
        close(np.vstack([model.rows.table.lookup(range(6)), head]), dense.numbers())
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(Model(), mesh=mesh)(BATCHES[0])


def lightning_and_accelerate_save_all_shards(folder):
    os.environ.update(LOCAL_RANK=str(RANK), MASTER_ADDR="127.0.0.1", MASTER_PORT="29400")
    import accelerate
    import lightning

    class Module(Towers, lightning.LightningModule):
        def training_step(self, words):
            return self(words)

        def configure_optimizers(self):
            return Optimizer(torch.optim.Adam(self.parameters()), model=self.trainer.model)

    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=SIZE, strategy="ddp", max_steps=3, **options
    )
    batches = iter([WORDS[RANK::SIZE].tolist()] * 3)
    trainer.fit(model := Module(ShardedTable), batches)
    trainer.save_checkpoint(folder / "lightning.ckpt")
    whole = Module.load_from_checkpoint(folder / "lightning.ckpt", kind=gp.Table)
    assert len(whole.a.table) == 40
    same(whole.a.table.lookup(WORDS), model.a.table.lookup(WORDS))

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*job(ShardedTable))
    train(model, optimizer, range(3))
    before = contents(model.module.a.table)
    accelerator.save_state(folder / "accelerate")
    train(model, optimizer, range(3))
    accelerator.load_state(folder / "accelerate")
    same(contents(model.module.a.table), before)
