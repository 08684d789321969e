"""What the plain step is compared with: processors, other optimizers, and a second rank."""

import contestants as c
import torch
from measure import cycle, ms, race, show, spread
from workers import on_two_ranks
from workloads import Workload, fill, keys_of

import gradpipe as gp
from gradpipe.torch import DynamicEmbeddingCollection, Optimizer, ShardedTable

CLICKS = Workload((512, 25), tables=25, rows=50_000, dim=16)
NAMES = [f"f{i}" for i in range(CLICKS.tables)]
# Every limit binds in every step.
PROCESSORS = {
    "`ValueClip`": gp.ValueClip(1.0),
    "`NormClip`": gp.NormClip(1.0),
    "`GlobalNormClip`": gp.GlobalNormClip(1.0),
    "`AdaptiveClip`": gp.AdaptiveClip(0.1),
    "`AutoClip`": gp.AutoClip(),
    "`ScaleGradient` of 11 fields": gp.ScaleGradient((".*f1.*", 0.5)),
    "`Accumulate(4)`": gp.Accumulate(4),
}


def mean_of_four(step):
    """A window's calls differ, so a contestant's time is the mean over a whole window."""
    return lambda: sum(step() for _ in range(4)) / 4


def against_plain(plain, others, most):
    def rows():
        for name, make in others.items():
            t = race({"plain": mean_of_four(plain), "other": mean_of_four(make())}, 9, 8)
            yield [name, ms(t["other"]), ms(t["plain"]), spread(t["other"] / t["plain"]), most]

    show(["25 fields, batch of 512", "step", "plain Adam", "times as long", "aim"], rows())


def processors():
    batches = CLICKS.batches()

    def contestant(*arguments, **options):
        return lambda: c.gradpipe(CLICKS, batches, *arguments, **options)

    others = {name: contestant(torch.optim.Adam, [item]) for name, item in PROCESSORS.items()}
    others["`default_row=True`"] = contestant(torch.optim.Adam, default_row=True)
    against_plain(c.gradpipe(CLICKS, batches, torch.optim.Adam), others, 1.4)


def without_a_kernel():
    batches = CLICKS.batches()
    kinds = torch.optim.RMSprop, torch.optim.Adamax, torch.optim.NAdam
    others = {f"`{k.__name__}`": lambda k=k: c.gradpipe(CLICKS, batches, k) for k in kinds}
    against_plain(c.gradpipe(CLICKS, batches, torch.optim.Adam), others, 3)


def _on_a_rank(rank):
    batches = torch.from_numpy(keys_of(CLICKS.batches()))[rank::2]
    own_group = torch.distributed.new_subgroups(1)[0]

    def contestant(kind, group=None):
        tables = {name: kind(CLICKS.dim) for name in NAMES}
        layer = DynamicEmbeddingCollection(NAMES, CLICKS.dim, tables=tables)
        for table in tables.values():
            fill(table, CLICKS.rows)
        adam = torch.optim.Adam(layer.parameters())
        listed = [] if group else [gp.AllReduce()]
        optimizer = Optimizer(adam, listed, model=layer, process_group=group)
        return cycle(c.stepper(layer, optimizer, CLICKS), batches)

    contestants = {"alone": contestant(gp.Table, own_group)}
    contestants |= {"copied": contestant(gp.Table), "sharded": contestant(ShardedTable)}
    t = race(contestants, 9, 20)
    rows = [
        [name, ms(t[name]), ms(t["alone"]), spread(t[name] / t["alone"]), 3.5]
        for name in ("copied", "sharded")
    ]
    if rank == 0:
        show(["25 fields on two ranks", "step", "one rank alone", "times as long", "aim"], rows)


def two_ranks():
    on_two_ranks(_on_a_rank)


def few_ids():
    def rows():
        for count in (16, 300):
            workload = Workload((count,), rows=100_000, dim=32)
            batches = workload.batches(2000)
            stock = torch.nn.Embedding(workload.rows, workload.dim, sparse=True)
            step = c.stepper(stock, torch.optim.SGD(stock.parameters(), 0.01), workload)
            ours = c.gradpipe(workload, batches, torch.optim.SGD)
            t = race({"ours": ours, "peer": cycle(step, torch.from_numpy(batches))}, 15, 100)
            yield [count, ms(t["ours"]), ms(t["peer"]), spread(t["ours"] / t["peer"])]

    show(["ids in a step", "gradpipe", "stock sparse SGD", "times as long (aim: 1)"], rows())
