"""Rows in bfloat16 and on disk, each against float32 rows in memory."""

import dataclasses
import os
import re
import tempfile
from pathlib import Path

import contestants as c
import numpy as np
import torch
from measure import cycle, ms, race, show, spread
from workloads import WORKLOADS, keys_of

import gradpipe as gp


def half_rows():
    def rows():
        rules = {"Adam": gp.rules.Adam(0.01), "row-wise Adagrad": gp.rules.RowwiseAdagrad(0.01)}
        for name in ("sequence", "bags", "fields", "small"):
            workload, cells = WORKLOADS[name], []
            batches = workload.batches()
            for rule in rules.values():
                contestants = {
                    kind: c.gradpipe(workload, batches, torch.optim.SGD, rule=rule, row_dtype=kind)
                    for kind in ("float32", "bfloat16")
                }
                t = race(contestants, 21, 100 if name == "small" else 5)
                cells += [ms(t["float32"]), spread(t["bfloat16"] / t["float32"])]
            yield [f"`{name}`", *cells]

    relative = "bfloat16's time"
    show(["Rows in bfloat16", "Adam", relative, "row-wise Adagrad", relative], rows())


def _megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def _chilled(step, table):
    """Before each step, the file leaves the operating system's cache."""
    descriptor = table.store.local._contents.rows._file.descriptor

    def run():
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return step()

    return run


def on_disk():
    """No batch comes twice. The first steps fill the cache, and touch the file's spare slots."""
    workload, rule = WORKLOADS["sequence"], gp.rules.Adam(0.01)
    size = workload.rows * workload.dim * 12
    batches = torch.from_numpy(keys_of(workload.batches(360)))

    def trainer(workload, batches, storage):
        layer = c.layer_for(workload, rule=rule, storage=storage)
        return layer.table, cycle(c.gradpipe_step(workload, layer, torch.optim.SGD), batches)

    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:  # /tmp may be memory.
        storage = gp.OnDisk(folder, size // 4)
        tiny = dataclasses.replace(workload, shape=(1000,), rows=1000)  # It loads the kernels.
        trainer(tiny, batches[:, :1000], storage)[1]()
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        before = _megabytes("VmRSS")
        table, disk = trainer(workload, batches, storage)
        first = np.median([disk() for _ in range(240)])
        peak, contents = _megabytes("VmHWM") - before, table.store.local._contents
        index = (contents.index.bytes + contents.rows.memory_for(len(table))) / 1e6
        memory = trainer(workload, batches.flip(0), "host")[1]
        warm = race({"memory": memory, "disk": disk})
        cold = race({"memory": memory, "disk": _chilled(disk, table)}, 5, 3)
    cache = storage.cache_bytes / 1e6
    show(
        [f"{size / 1e6:,.0f} MB of Adam records on disk", ""],
        [
            ["a step in memory", ms(warm["memory"])],
            ["times as long, in the first 240 steps", f"{first / np.median(warm['memory']):.1f}"],
            [
                "after those, with the file in the system's cache",
                spread(warm["disk"] / warm["memory"], "{:.1f}"),
            ],
            [
                "after those, with the file cold in every step",
                spread(cold["disk"] / np.median(warm["memory"]), "{:.0f}"),
            ],
            ["the process's peak growth", f"{peak:.0f} MB"],
            [
                "of which the cache, the index and buffers",
                f"{cache:.0f}, {index:.0f} and {peak - cache - index:.0f} MB",
            ],
        ],
    )
