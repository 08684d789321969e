"""Kill one of a job's ranks at each file operation of a save in turn, with a server beside it.

kill_versions.py PATH RANKS SCRATCH
"""

import datetime
import functools
import itertools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from rig import same
from versioned_jobs import job, served, train

from gradpipe.saving import places
from gradpipe.saving.format import chunks
from gradpipe.saving.writer import writing
from gradpipe.torch import ShardedTable

path, size, scratch = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
chunks.CHUNK_BYTES = 2048
writing._DENSE_SECONDS = 0.5  # For so long a rank waits for the first, though that may be dead.
torch.set_num_threads(1)


def die_at(point):
    operations = itertools.count()

    def fatal(function):
        def call(*arguments):
            if next(operations) == point:
                if function.__name__ == "write_file":
                    function(arguments[0], arguments[1][:1])  # Half a file.
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    places.write_file, places.Remote.write = fatal(places.write_file), fatal(places.Remote.write)
    os.replace, os.unlink = fatal(os.replace), fatal(os.unlink)
    for kind in (places.Local, places.Remote):
        kind.delete = fatal(kind.delete)


def run_rank(rank, trial, victim, point):
    """It saves one version whole, so that the next is incremental and an old one expires."""
    if size > 1:
        store, limit = f"file://{scratch}/store-{trial}", datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store, rank=rank, world_size=size, timeout=limit)
    rig = job(kind=ShardedTable)
    checkpoints = rig.checkpoints(path, keep=2)
    checkpoints.restore()
    for step in (2 * trial, 2 * trial + 1):
        train(rig, [2 * step, 2 * step + 1], slice(rank, None, size))
        torch.save(served(rig), scratch / f"{step}-{rank}.pt")
        if step % 2 and rank == victim:
            die_at(point)
        checkpoints.save(step, wait=trial % 2 == 0)
        checkpoints.wait()
        (scratch / f"confirmed-{step}").touch()


@functools.cache
def expected(step):
    parts = [torch.load(scratch / f"{step}-{r}.pt", weights_only=False) for r in range(size)]
    for name, own in parts[0].items():
        if isinstance(own, dict):
            ids, rows = (np.concatenate([p[name][key] for p in parts]) for key in ("ids", "rows"))
            own.update(ids=np.sort(ids), rows=rows[np.argsort(ids)])
    return parts[0]


def check(server, checkpoints, step=None):
    if (step := checkpoints.restore(step, missing_ok=True)) is not None:
        same(served(server), expected(step))
    return step


train(job(), range(2))  # Compiles the kernels once, for all children.
server, trials, outcomes = job(), itertools.count(), []
live = server.checkpoints(path, serving=True)
for victim in range(size):
    for point in itertools.count(victim, 2 if "://" in path else 1):
        trial, ranks, codes = next(trials), [], []
        for rank in range(size):
            if (child := os.fork()) == 0:
                try:
                    run_rank(rank, trial, victim, point)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            ranks.append(child)
        for child in ranks:
            while not (ended := os.waitpid(child, os.WNOHANG))[0]:
                check(server, live)
                time.sleep(0.02)
            codes.append(os.waitstatus_to_exitcode(ended[1]))
        newest, steps = check(server, live), live.steps
        assert newest >= max(int(file.name[10:]) for file in scratch.glob("confirmed-*"))
        assert 2 * trial in steps
        for step in steps:
            check(fresh := job(), fresh.checkpoints(path), step)
        outcomes.append((codes[victim], newest % 2))
        if not any(codes):
            break
        assert codes[victim] == -signal.SIGKILL
print(json.dumps({"outcomes": outcomes, "files": len((places.place_of(path) / "chunks").sizes())}))
