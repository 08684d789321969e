"""Savers and readers, all at once on one folder. Every row of a version has the same value."""

import collections
import errno
import fcntl
import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np

import gradpipe as gp
from gradpipe.saving.format import chunks

chunks.CHUNK_BYTES = 2048
FOLDER, IDS = Path(sys.argv[1]), np.arange(400)


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def save(worker, times=25):
    table = gp.Table(2, seed=0)
    for number in range(times):
        table.upsert(IDS, np.full((len(IDS), 2), 100 * worker + number))
        table.save(FOLDER, incremental=number % 3 > 0)


def read(done, seen):
    values = collections.Counter()
    while not done.is_set():
        (value,) = np.unique(gp.Table.load(FOLDER).lookup(IDS))
        values[int(value)] += 1
    seen.put(len(values))


if sys.argv[2] == "no locks":
    fcntl.flock = no_locks
save(1, 2)
gp.Table.load(FOLDER).lookup(IDS)  # So that all is compiled.
context = multiprocessing.get_context("fork")
done, seen = context.Event(), context.Queue()
readers = [context.Process(target=read, args=(done, seen)) for _ in range(2)]
savers = [context.Process(target=save, args=(worker,)) for worker in (2, 3, 4)]
for process in readers + savers:
    process.start()
for process in savers:
    process.join()
done.set()
for process in readers:
    process.join()
codes = [process.exitcode for process in readers + savers]
last = np.unique(gp.Table.load(FOLDER).lookup(IDS)).tolist()
print(json.dumps({"codes": codes, "last": last, "seen": 0 if any(codes) else seen.get()}))
