"""A job that is saved as versions, and what a server makes of them."""

import errno
import os

import numpy as np
from rig import Stock, make

import gradpipe as gp
from gradpipe.saving import places


def job(front="torch", window=2, kind=gp.Table):
    parts = {
        "w": [0.0, 1.0],
        "stock": Stock(np.ones((5, 1))),
        "items": kind(4, seed=1, min_count=2, max_rows=60, eviction="lfu"),
        "words": kind(2, seed=2, ttl=3),
        "large": kind(3, seed=3, min_count=2, sketch_size=256),
    }
    parts["large"].upsert(range(300), np.ones((300, 3)))
    parts["again"] = parts["items"]
    return make(
        front, [gp.Accumulate(window), gp.AllReduce("sum"), gp.AutoClip()], parts, "Adam", 0.1
    )


def train(rig, steps, share=slice(None)):
    for step in steps:
        ids = np.random.default_rng(step).integers(120, size=40)
        ids, words = ids[share], [f"word {id}" for id in ids[share]]
        grads = {"items": ids, "again": ids + 1, "words": words, "large": 3 * ids[ids < 30]}
        rig.step(
            w=np.sin([step, 1]) * len(ids),
            stock=(ids % 5, np.ones(len(ids))),
            **{n: (own, np.full((len(own), rig[n].dim), np.cos(step))) for n, own in grads.items()},
        )
    return rig


def served(rig):
    """What a server must have. Of a sharded table, that is this rank's part."""
    rows = {}
    for name in filter(rig.is_table, rig.parts):
        ids = getattr(rig[name], "local_shard", rig[name]).keys()
        rows[name] = {"ids": ids, "rows": rig[name].lookup(ids)}
    return {**rows, "w": rig["w"], "stock": rig["stock"]}


def whole(rig):
    """But for strings without rows, which a version has only while a window may need them."""
    state = rig.everything()
    for name in filter(rig.is_table, rig.parts):
        del state[name]["waiting_text"], state[name]["waiting_lengths"]
    return state


def full_after(monkeypatch, room, write=places.write_file):
    left = [room]

    def limited(path, pieces):
        data = np.concatenate(pieces)
        write(path, [data[: max(left[0], 0)]])
        left[0] -= len(data)
        if left[0] < 0 and len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(places, "write_file", limited)
