"""The phases of a step on tables alone, with no framework."""

import json

import numpy as np

from gradpipe.engine.shards import Shard
from gradpipe.ids.batch import batch_of
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim import formulas
from gradpipe.optim.plan import run_update
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.local import LocalStore

SGD = formulas.sgd(1.0)


def look_up(tables, columns, training=True, threads=DEFAULT_THREADS, offsets=None):
    """The tables' group, the plan, and the fields' rows side by side."""
    group = StoreGroup([table.store for table in tables])
    plan = group.plan(batch_of(group.spaces, columns, training, None, offsets), threads)
    return group, plan, group.gather(plan, threads)


def prepare(tables, columns, grads=1.0, formula=SGD, threads=DEFAULT_THREADS, offsets=None):
    """What was read, and the transactions. A gradient's norm is limited to 1e9."""
    group, plan, rows = look_up(tables, columns, True, threads, offsets)
    merged = group.gradients(plan, np.broadcast_to(grads, rows.shape), threads)
    scales = 1 / np.maximum(merged.norms, 1e9) * 1e9
    return rows, list(group.prepare(merged, [formula], scales, threads))


def train(table, ids, *arguments, **options):
    """One update; by default, SGD at rate 1. Returns what was read."""
    rows, transactions = prepare([table], [ids], *arguments, **options)
    run_update(transactions)
    return rows


def first_values(table, ids):
    return look_up([table], [ids])[2]


def on(device, table):
    """The table, with its records moved there as a layer would."""
    import torch

    from gradpipe.torch.device.placement import follow

    follow(table.store, torch.device(device))
    return table


def manifest_of(folder):
    """The newest version's."""
    return json.loads(max((folder / "versions").glob("*.json")).read_text())


def inside(table):
    """What only the engine may see."""
    return table.store.local._contents


def shard_store(options, seed, rank, ranks):
    """One rank's part of a table, with no other rank to talk to."""
    store = LocalStore(options, seed)
    store.local.become_shard(Shard(rank, ranks), options, [])
    return store
