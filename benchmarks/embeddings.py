"""Embedding steps in PyTorch, against FBGEMM and torch.optim.SparseAdam."""

import dataclasses

import contestants as c
import numpy as np
import torch
from measure import THREADS, extra, ms, race, show, spread, timed
from workloads import WORKLOADS

import gradpipe as gp
from gradpipe.kernels.history import ERA
from gradpipe.torch import Optimizer

ROUNDS = 9


def steps_for(workload):
    return 5 if np.prod(workload.shape) > 10_000 else 60


def pair(workload, ours, peer):
    """Both times, and how many times as fast gradpipe is."""
    t = race({"ours": ours, "peer": peer}, ROUNDS, steps_for(workload))
    return ms(t["ours"]), ms(t["peer"]), spread(t["peer"] / t["ours"], "{:.1f}")


def rowwise_pair(workload, batches):
    """FBGEMM's table cannot grow, so there a new id takes one of the rows that it has."""
    return pair(workload, c.rowwise(workload, batches), c.fbgemm(workload, batches % workload.rows))


def adam_pair(workload):
    batches = workload.batches()
    ours = c.gradpipe(workload, batches, torch.optim.Adam)
    return pair(workload, ours, c.sparse_adam(workload, batches))


def against_fbgemm():
    def rows():
        for name, workload in WORKLOADS.items():
            usual = rowwise_pair(workload, workload.batches())
            growing = workload.batches_with_new_ids(3 + ROUNDS * (steps_for(workload) + 1))
            with_new_ids = rowwise_pair(workload, growing)[2]
            torch.set_num_threads(1)
            alone = rowwise_pair(workload, workload.batches())[2]
            torch.set_num_threads(THREADS)
            yield [f"`{name}`", *usual, alone, with_new_ids]

    header = ["Row-wise Adagrad", "gradpipe", "FBGEMM", "times as fast"]
    show([*header, "on one thread", "with a tenth of the ids new"], rows())


def against_sparse_adam():
    show(
        ["Adam", "gradpipe", "`torch.optim.SparseAdam`", "times as fast"],
        ([f"`{name}`", *adam_pair(workload)] for name, workload in WORKLOADS.items()),
    )


def shapes():
    changes = [
        ("sequence", {"dim": 8}),
        ("sequence", {"dim": 36}),
        ("sequence", {"dim": 256, "rows": 500_000}),
        ("sequence", {"skew": 0.0}),
        ("sequence", {"skew": 1.5}),
        ("bags", {"dim": 16}),
        ("bags", {"dim": 128, "rows": 1_000_000}),
        ("bags", {"skew": 0.0}),
        ("fields", {"dim": 64}),
        ("fields", {"rows": 1000}),
    ]

    def rows():
        for name, change in changes:
            workload = dataclasses.replace(WORKLOADS[name], **change)
            label = ", ".join(f"{key} {value:,}" for key, value in change.items())
            yield [f"`{name}` with {label}", *rowwise_pair(workload, workload.batches())]

    show(["Other shapes", "gradpipe", "FBGEMM", "times as fast"], rows())


def catching_up():
    def contestant(workload, batches, catch_up):
        return c.gradpipe(workload, batches, torch.optim.AdamW, catch_up=catch_up)

    def rows():
        for name, workload in WORKLOADS.items():
            batches = workload.batches()
            both = {late: contestant(workload, batches, late) for late in (False, True)}
            t = race(both, ROUNDS, steps_for(workload))
            yield [f"`{name}`", ms(t[False]), ms(t[True]), spread(t[True] / t[False])]

    show(["AdamW", "lazy", "`catch_up=True`", "times as long"], rows())

    few = dataclasses.replace(WORKLOADS["small"], shape=(100,), dim=16)
    sizes = {rows: dataclasses.replace(few, rows=rows) for rows in (10**4, 10**7)}

    def beside_dense():
        for label, workload in [
            ("`sequence`", WORKLOADS["sequence"]),
            ("100 ids of 10 thousand rows", sizes[10**4]),
            ("100 ids of 10 million rows", sizes[10**7]),
        ]:
            batches = workload.batches()
            ours, peer = contestant(workload, batches, True), c.dense_adamw(workload, batches)
            t = race({"ours": ours, "peer": peer}, 5, 5)
            yield [label, ms(t["ours"]), ms(t["peer"]), spread(t["peer"] / t["ours"], "{:.1f}")]

    show(["The dense result", "`catch_up=True`", "dense, fused", "times as fast"], beside_dense())

    def mean_of_an_era(step):
        return lambda: np.mean([step() for _ in range(ERA)])

    t = race({n: mean_of_an_era(contestant(w, w.batches(), True)) for n, w in sizes.items()}, 7, 1)
    show(
        ["100 ids, width 16", "10 thousand rows", "10 million rows", "ratio"],
        [["mean of 1,024 steps", *map(ms, t.values()), spread(t[10**7] / t[10**4])]],
    )


def plain_and_checked(workload, batches):
    """Two contestants on one table and optimizer, so that both use the same memory."""
    layer = c.layer_for(workload)
    optimizer = Optimizer(torch.optim.Adagrad(layer.parameters(), lr=0.01), model=layer)
    step = c.cycle(c.stepper(layer, optimizer, workload), torch.from_numpy(c.keys_of(batches)))

    def contestant(processors):
        def run():
            if optimizer.processors != processors:  # In a turn's first step, which is not timed.
                optimizer.processors = processors
            return step()

        return run

    checked = [gp.SkipNonFinite(), gp.GlobalNormClip(1)]
    return {"plain": contestant([]), "checked": contestant(checked)}


def overheads():
    """Eviction needs new ids: there, they come from twice as many as the table starts with."""

    def rows():
        for name, workload in WORKLOADS.items():
            steps = steps_for(workload)
            known, mixed = workload.batches(), workload.batches(16 * (steps + 1), 2 * workload.rows)
            contestants = plain_and_checked(workload, known)
            contestants["full"] = c.gradpipe(workload, known, max_rows=workload.rows)
            t = race(contestants, 15, steps)
            del contestants
            limits = {"growing": None, "evicting": workload.rows}
            u = race(
                {k: c.gradpipe(workload, mixed, max_rows=v) for k, v in limits.items()}, 15, steps
            )
            yield [
                f"`{name}`",
                ms(t["plain"]),
                extra(t["checked"], t["plain"]),
                extra(t["full"], t["plain"]),
                ms(u["growing"]),
                extra(u["evicting"], u["growing"]),
            ]

    header = ["workload", "Adagrad step", "with check and clip", "with `max_rows`, no new ids"]
    show([*header, "step with new ids", "with `max_rows`, evicting"], rows())


def dense():
    """The gradients are over the limit in every step, so both sides scale them."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(20)))
    grads = [torch.randn_like(p) for p in model.parameters()]
    work = [grad.clone() for grad in grads]
    stock = torch.optim.AdamW(model.parameters(), fused=True)

    def contestant(step):
        def run():
            for param, grad, fresh in zip(model.parameters(), work, grads, strict=True):
                param.grad = grad.copy_(fresh)
            return timed(step)

        return run

    def wrapped(*processors):
        inner = torch.optim.AdamW(model.parameters(), fused=True)
        inner.state = stock.state  # The same memory, so that only the pipeline differs.
        return contestant(Optimizer(inner, processors, model=model).step)

    t = race(
        {
            "stock": contestant(stock.step),
            "empty": wrapped(),
            "clip": contestant(
                lambda: (torch.nn.utils.clip_grad_norm_(model.parameters(), 1), stock.step())
            ),
            "checked": wrapped(gp.SkipNonFinite(), gp.GlobalNormClip(1)),
        },
        301,
        1,
    )
    show(
        ["21 million dense parameters, fused AdamW", "gradpipe", "stock", "difference"],
        [
            [
                "no processors",
                ms(t["empty"]),
                ms(t["stock"]),
                spread(t["empty"] / t["stock"] - 1, "{:+.1%}"),
            ],
            [
                "check and clip, against `clip_grad_norm_`",
                ms(t["checked"]),
                ms(t["clip"]),
                extra(t["checked"], t["clip"]),
            ],
        ],
    )
