"""Embedding steps in PyTorch, against FBGEMM and torch.optim.SparseAdam."""

import dataclasses

import contestants as c
import numpy as np
import torch
from measure import extra, ms, race, show, spread, timed
from workloads import WORKLOADS

import gradpipe as gp


def bandwidth():
    """Bytes read and written in a second, by a copy far larger than the cache."""
    source, target = torch.ones(1 << 27), torch.ones(1 << 27)
    return 2 * source.nbytes / min(timed(lambda: target.copy_(source)) for _ in range(5))


def steps_for(workload):
    return 5 if np.prod(workload.shape) > 10_000 else 60


def against_peers(workload):
    batches = workload.batches()
    contestants = {
        "adagrad": c.gradpipe(workload, batches),
        "fbgemm": c.fbgemm(workload, batches),
        "adam": c.gradpipe(workload, batches, torch.optim.Adam),
        "sparse_adam": c.sparse_adam(workload, batches),
    }
    t = race(contestants, steps=steps_for(workload))
    adagrad = ms(t["adagrad"]), ms(t["fbgemm"]), spread(t["fbgemm"] / t["adagrad"], "{:.1f}")
    adam = ms(t["adam"]), ms(t["sparse_adam"]), spread(t["sparse_adam"] / t["adam"], "{:.1f}")
    return [*adagrad, *adam], np.median(t["adagrad"])


PEER_COLUMNS = ["Adagrad", "FBGEMM", "times as fast", "Adam", "`SparseAdam`", "times as fast"]


def peers():
    limit = bandwidth()
    print(f"A copy moves {limit / 1e9:.0f} GB/s.\n")

    def rows():
        for name, workload in WORKLOADS.items():
            cells, seconds = against_peers(workload)
            yield [f"`{name}`", *cells, f"{workload.adagrad_bytes() / limit / seconds:.0%}"]

    show(["workload", *PEER_COLUMNS, "Adagrad's share of the memory limit"], rows())


def shapes():
    changes = [{"dim": 8}, {"dim": 256, "rows": 500_000}, {"skew": 0.0}, {"skew": 1.2}]
    show(
        ["`sequence` with", *PEER_COLUMNS],
        (
            [
                ", ".join(f"{key} {value:,}" for key, value in change.items()),
                *against_peers(dataclasses.replace(WORKLOADS["sequence"], **change))[0],
            ]
            for change in changes
        ),
    )


def overheads():
    """Eviction needs new ids: there, they come from twice as many as the table starts with."""

    def rows():
        for name, workload in WORKLOADS.items():
            steps = steps_for(workload)
            known, mixed = workload.batches(), workload.batches(16 * (steps + 1), 2 * workload.rows)
            layer = c.layer_for(workload)
            ids = torch.from_numpy(c.keys_of(known))
            checked = [gp.SkipNonFinite(), gp.GlobalNormClip(1)]
            contestants = {
                "plain": c.cycle(c.gradpipe_step(workload, layer), ids),
                "checked": c.cycle(
                    c.gradpipe_step(workload, layer, processors=checked), ids.flip(0)
                ),
                "full": c.gradpipe(workload, known, max_rows=workload.rows),
            }
            t = race(contestants, 15, steps)
            del contestants, layer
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
        return contestant(c.Optimizer(inner, processors, model=model).step)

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
