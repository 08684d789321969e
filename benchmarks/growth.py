"""Memory and time as a table grows, streams, saves and starts."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import contestants as c
import numpy as np
import psutil
import torch
from measure import cycle, ms, race, show, spread, timed
from workloads import WORKLOADS, Workload, keys_of

import gradpipe as gp
from gradpipe.kernels.runtime import memory

SEQUENCE = WORKLOADS["sequence"]
BATCH = SEQUENCE.shape[0]


def resident():
    return psutil.Process().memory_info().rss


def new_ids(start, stop):
    """Batches in which every id is new."""
    return (
        torch.from_numpy(keys_of(np.arange(at, at + BATCH))) for at in range(start, stop, BATCH)
    )


def warmed_up(workload, **options):
    """An empty layer and its Adam step, once kernels are compiled and step buffers allocated."""
    spare = c.gradpipe_step(
        workload, c.layer_for(workload, False, max_rows=BATCH), torch.optim.Adam
    )
    for ids in new_ids(0, 3 * BATCH):
        spare(ids)
    layer = c.layer_for(workload, False, **options)
    return layer, c.gradpipe_step(workload, layer, torch.optim.Adam), spare


def growing():
    layer, step, _spare = warmed_up(SEQUENCE)
    before, new, old = resident(), [], []
    for ids in new_ids(0, 2_000_000):
        new.append(timed(lambda ids=ids: step(ids)))
        known = keys_of(
            np.random.default_rng(len(new)).choice(len(layer.table), BATCH, replace=False)
        )
        old.append(timed(lambda known=known: step(known)))
    peak = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / len(layer.table)
    pages = memory.zeros((BATCH, 3 * 64), np.float32)
    show(
        ["growing to 2 million Adam rows of width 64", ""],
        [
            ["peak bytes per id (the payload is 768)", f"{peak:.0f}"],
            ["step of 106,496 distinct known ids", ms(old)],
            [
                "step of 106,496 new ids",
                f"{ms(new)}, {spread(np.divide(new, old), '{:.1f}')} times as long",
            ],
            [
                "first touch of that much new memory, on one thread",
                ms(timed(lambda: pages.fill(1))),
            ],
            ["worst step", ms(max(new))],
        ],
    )


def large():
    contestants, sizes = {}, {}
    for rows in (2_000_000, 20_000_000):
        workload = Workload(SEQUENCE.shape, rows=rows, dim=16)
        batches = torch.from_numpy(keys_of(workload.batches()))
        layer, step, _spare = warmed_up(workload)
        before = resident()
        for ids in new_ids(0, rows):
            step(ids)
        sizes[rows], contestants[rows] = (
            (resident() - before) / len(layer.table),
            cycle(step, batches),
        )
    t = race(contestants, 15)
    show(
        [
            "Adam rows of width 16",
            "bytes per id (the payload is 192)",
            "`sequence` step",
            "relative",
        ],
        (
            [f"{rows:,}", f"{sizes[rows]:.0f}", ms(t[rows]), spread(t[rows] / t[2_000_000])]
            for rows in t
        ),
    )


def stream():
    workload = Workload(SEQUENCE.shape, dim=16)
    layer, step, _spare = warmed_up(workload, max_rows=1_000_000)

    def rows():
        for start in range(0, 50_000_000, 10_000_000):
            times = [
                timed(lambda ids=ids: step(ids)) for ids in new_ids(start * 2, start * 2 + 10**7)
            ]
            sizes = (f"{size / 1e6:.0f} MB" for size in (layer.table.stats().bytes, resident()))
            yield [
                f"{layer.table.stats().admissions:,}",
                f"{len(layer.table):,}",
                *sizes,
                ms(times),
            ]

    show(["distinct ids so far", "rows", "table", "process", "step of 106,496 new ids"], rows())


def checkpoints():
    layer, step, _spare = warmed_up(SEQUENCE)
    for ids in new_ids(0, 1_000_000):
        step(ids)
    table, block = layer.table, os.urandom(16 << 20)
    with tempfile.TemporaryDirectory() as scratch:
        folder, plain = Path(scratch, "table"), Path(scratch, "plain")

        def size():
            return sum(file.stat().st_size for file in folder.glob("*/*"))

        def write():
            with open(plain, "wb") as file:
                for _ in range(round(full / len(block))):
                    file.write(block)
                os.fsync(file.fileno())

        table.save(folder)
        full = size()
        actions = {
            "save": lambda: table.save(folder),
            "write": write,
            "load": lambda: gp.Table.load(folder),
            "read": plain.read_bytes,
        }
        t = {name: [] for name in actions}
        for _ in range(5):
            for name, action in actions.items():
                t[name].append(timed(action))
        changed = np.random.default_rng(0).choice(table.keys(), len(table) // 100, replace=False)
        step(np.resize(changed, BATCH))
        seconds = timed(lambda: table.save(folder, incremental=True))
        added = size() / full - 1
    speeds = {name: f"{full / np.median(times) / 1e6:.0f} MB/s" for name, times in t.items()}
    show(
        [f"{full / 1e6:.0f} MB checkpoint", "gradpipe", "a plain file", "times as long"],
        [
            [
                "save, synced",
                speeds["save"],
                speeds["write"],
                spread(np.divide(t["save"], t["write"])),
            ],
            [
                "load, from the page cache",
                speeds["load"],
                speeds["read"],
                spread(np.divide(t["load"], t["read"])),
            ],
            [
                "incremental save, 1% of rows changed",
                f"{added:.1%} of the size, {ms(seconds)}",
                "",
                "",
            ],
        ],
    )


def startup():
    """The model has strings, bags and limits. Each run is a new process."""
    program = """
import time
start = time.perf_counter()
import torch
imported = time.perf_counter() - start
import gradpipe as gp, gradpipe.torch as gt
tags = gp.Field(8, combiner="mean")
layer = gt.DynamicFeatures({"user": gp.Field(32, min_count=2, max_rows=2), "tags": tags})
processors = [gp.SkipNonFinite(), gp.GlobalNormClip(1.0)]
optimizer = gt.Optimizer(torch.optim.AdamW(layer.parameters()), processors, model=layer)
start = time.perf_counter()
for step in range(5):
    layer({"user": ["a", f"u{step // 2}", None], "tags": [["a", "b"], [], ["c"]]}).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(imported, time.perf_counter() - start)
"""

    def rows(cache):
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        for name, aim in (("no kernel cache", 3), ("with it", "")):
            printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
            imported, steps = map(float, printed.split())
            yield [name, f"{steps:.1f} s", f"{imported:.1f} s", f"{steps / imported:.1f}", aim]

    with tempfile.TemporaryDirectory() as cache:
        show(
            ["A new process", "five steps", "importing PyTorch", "times as long", "aim"],
            rows(cache),
        )
