"""Checkpoints: saving and following a small change, at two sizes of table."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import contestants as c
import numpy as np
import psutil
import torch
from measure import ms, show, spread, timed
from workloads import fill, keys_of

from gradpipe.torch import Checkpoints, DynamicEmbedding

CHANGED, ROUNDS = 20_000, 9


def follow(folder, dim):
    """In a process of its own: for each line, the seconds of a restore and the memory gained."""
    with tempfile.TemporaryDirectory() as scratch:  # So that the kernels are loaded.
        fill((spare := DynamicEmbedding(dim)).table, 10)
        Checkpoints(scratch, spare).save(0)
        Checkpoints(scratch, spare).restore()
    before, live = psutil.Process().memory_info().rss, Checkpoints(folder, DynamicEmbedding(dim))
    for _ in sys.stdin:
        print(timed(live.restore), psutil.Process().memory_info().rss - before, flush=True)


def write_plain(file, size):
    block = os.urandom(16 << 20)

    def write():
        with open(file, "wb") as opened:
            for _ in range(round(size / len(block))):
                opened.write(block)
            os.fsync(opened.fileno())

    seconds = timed(write)
    file.unlink()
    return seconds


def measured(rows, dim, full_rounds):
    layer, rng = DynamicEmbedding(dim), np.random.default_rng(0)
    optimizer = c.Optimizer(torch.optim.Adam(layer.parameters()), model=layer)

    def step():
        layer(keys_of(rng.choice(rows, CHANGED, replace=False))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    fill(layer.table, rows)
    t = {name: [] for name in ("full", "plain", "save", "held", "follow", "step", "beside")}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        for _ in range(full_rounds):
            shutil.rmtree(folder, ignore_errors=True)
            checkpoints = Checkpoints(folder, layer, optimizer)
            t["full"].append(timed(lambda: checkpoints.save(0)))  # noqa: B023
            size = sum(file.stat().st_size for file in folder.rglob("*"))
            t["plain"].append(write_plain(Path(scratch, "plain"), size))
        shutil.rmtree(folder)
        t["held for all"] = timed(lambda: checkpoints.save(0, wait=False))
        checkpoints.wait()
        program = f"import serving; serving.follow({str(folder)!r}, {dim})"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", program], **pipes) as server:

            def restore():
                print(file=server.stdin, flush=True)
                return map(float, server.stdout.readline().split())

            t["load"], memory = restore()
            for number in range(ROUNDS):
                t["step"].append(timed(step))
                t["save"].append(timed(lambda: checkpoints.save(2 * number + 1)))  # noqa: B023
                seconds, now = restore()
                t["follow"].append(seconds)
                memory = max(memory, now)
                step()
                t["held"].append(timed(lambda: checkpoints.save(2 * number + 2, wait=False)))  # noqa: B023
                t["beside"].append(timed(step))
                checkpoints.save(2 * number + 2)
                restore()
    full, follow = np.median(t["full"]), np.median(t["follow"])
    return {
        "full save": f"{full:.2f} s for {size / 1e6:,.0f} MB",
        "times a plain synced write": spread(np.divide(t["full"], t["plain"])),
        "save of the change": f"{ms(t['save'])}, {np.median(t['save']) / full:.1%} of a full one",
        "`wait=False` holds training for": f"{ms(t['held'])}; at worst {ms(max(t['held']))}",
        "the same, for a full save": ms(t["held for all"]),
        "the next step, and one without a save": f"{ms(t['beside'])}, {ms(t['step'])}",
        "a follower's first `restore`": f"{t['load']:.2f} s",
        "following the change": f"{ms(follow)}, {follow / t['load']:.1%} of the first",
        "the follower's memory, times its rows": f"{memory / (4 * dim * rows):.2f}",
    }


def versions():
    """Twenty million Adam rows of width 64 would not fit beside their follower."""
    sizes = {
        "2 million of width 64": (2_000_000, 64, 3),
        "2 million of width 16": (2_000_000, 16, 3),
    }
    sizes["20 million of width 16"] = 20_000_000, 16, 1
    results = [measured(*size) for size in sizes.values()]
    rows = ([name, *(own[name] for own in results)] for name in results[0])
    show([f"`Checkpoints`, with {CHANGED:,} Adam rows changed of", *sizes], rows)
