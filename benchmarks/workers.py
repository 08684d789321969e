"""AllReduce against DistributedDataParallel, on two gloo ranks of one thread each."""

import datetime
import os
import sys
import tempfile

import contestants as c
import torch
import torch.distributed as dist
from measure import cycle, extra, ms, race, show
from workloads import WORKLOADS, keys_of

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, Optimizer, ShardedTable


def sent_by(optimizer, step):
    stores = [p.store for p in optimizer.param_groups[0]["params"] if hasattr(p, "table")]
    senders = [optimizer._workers, *(store.peers for store in stores if store.peers)]
    before = sum(sender.bytes_sent for sender in senders)
    step()
    return f"{(sum(sender.bytes_sent for sender in senders) - before) / 1e6:.2f} MB"


def dense(compression=None, ddp=False):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(10)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if ddp:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = Optimizer(optimizer, [gp.AllReduce(compression=compression)], model=model)

    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, cycle(step, [torch.randn(64, 1024)])


def sparse(kind):
    workload = WORKLOADS["sequence"]
    layer = DynamicEmbedding(workload.dim, table=kind(workload.dim))
    optimizer = Optimizer(torch.optim.Adagrad(layer.parameters()), [gp.AllReduce()], model=layer)
    batches = keys_of(workload.batches(16))[dist.get_rank() :: 2]
    step = cycle(c.stepper(layer, optimizer, workload), batches)
    for _ in batches:  # Create the rows.
        step()
    return optimizer, step


def _rank_main(rank, folder, work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=limit
    )
    work(rank)
    dist.destroy_process_group()


def on_two_ranks(work):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (folder, work), 2)


def _against_ddp(rank):
    jobs = {
        "10.5 million dense parameters, DDP": dense(ddp=True),
        "the same, `AllReduce()`": dense(),
        'the same, `compression="bf16"`': dense("bf16"),
        "`sequence`, copied `Table`": sparse(gp.Table),
        "`sequence`, `ShardedTable`": sparse(ShardedTable),
    }
    t = race({name: step for name, (_, step) in jobs.items()})
    ddp, *_ = t.values()
    rows = [
        [
            name,
            ms(t[name]),
            extra(t[name], ddp) if "the same" in name else "",
            "" if "DDP" in name else sent_by(*job),
        ]
        for name, job in jobs.items()
    ]
    if rank == 0:
        show(["two ranks", "step", "against DDP", "payload per rank and step"], rows)


def all_reduce():
    on_two_ranks(_against_ddp)
