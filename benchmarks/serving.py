"""Checkpoints: saving and following a small change, at two sizes of table."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import contestants as c
import numpy as np
import psutil
import torch
from measure import ms, race, show, spread, timed
from workloads import fill, keys_of

from gradpipe.torch import Checkpoints, DynamicEmbedding, DynamicFeatures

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


def requests_beside_a_follower(rows=2_000_000, dim=64, rounds=15):
    """A request reads one changed id in two tables, each of which has half of the rows."""
    trainer, server = (DynamicFeatures({"a": dim, "b": dim}).eval() for _ in range(2))
    ids = keys_of(np.arange(0, rows // 2, 100))
    waits, mixed, stop = [], [], threading.Event()

    def serve():
        while not stop.is_set():
            start = time.perf_counter()
            with torch.no_grad():
                answer = server({"a": ids[:32], "b": ids[-32:]})
            waits.append(time.perf_counter() - start)
            mixed.append(bool(answer.min() != answer.max()))

    with tempfile.TemporaryDirectory() as folder:
        saver, live = Checkpoints(folder, trainer, keep=None), Checkpoints(folder, server)
        for number in range(rounds + 2):
            for table in trainer.tables.values():
                if not number:
                    fill(table, rows // 2)
                table.upsert(ids, np.full((len(ids), dim), number))
            saver.save(number)
        live.restore(0), live.restore(1), server({"a": ids[:32], "b": ids[-32:]})
        (thread := threading.Thread(target=serve)).start()
        for number in range(2, rounds + 2):
            live.restore(number)
        stop.set()
        thread.join()
    return f"{ms(waits)}; at worst {ms(max(waits))}; {sum(mixed)} of {len(mixed):,} mixed versions"


def restoring_fields():
    def restorer(count, folder):
        def build():
            return DynamicFeatures({f"f{n}": 8 for n in range(count)})

        for table in (model := build()).tables.values():
            fill(table, 100)
        Checkpoints(folder, model).save(0)
        return lambda: timed(Checkpoints(folder, build()).restore)

    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        times = race({"few": restorer(100, few), "many": restorer(1000, many)}, rounds=3, steps=1)
    return f"{ms(times['many'])}, {spread(times['many'] / times['few'])} times as long as 100"


def largest_chunk():
    layer = DynamicEmbedding(4)
    layer.table.upsert([f"{n:01000}" for n in range(100_000)], np.ones((100_000, 4)))
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(folder, layer).save(0)
        return f"{max(file.stat().st_size for file in Path(folder).rglob('*')) / 1e6:.1f} MB"


def many_versions(count=800):
    fill((layer := DynamicEmbedding(16)).table, 1000)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints, times = Checkpoints(folder, layer, keep=None), []
        for step in range(count):
            layer.table.upsert([step], np.ones((1, 16)))
            times.append(timed(functools.partial(checkpoints.save, step)))
    return f"{ms(times[-50:])}, against {ms(times[:50])} for the first"


def following():
    cases = {
        "a request, while a follower applies 1% of 2 million rows": requests_beside_a_follower,
        "restoring 1,000 fields": restoring_fields,
        "the largest chunk, with ids of 1 kB": largest_chunk,
        "a small save beside 800 versions": many_versions,
    }
    show(["`Checkpoints`", "result"], ([name, case()] for name, case in cases.items()))
