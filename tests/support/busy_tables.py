"""A table that uses every part of the saved format, and a way to train it."""

import numpy as np
from bare import train

import gradpipe as gp
from gradpipe.optim import formulas

ADAM = formulas.adam(0.1, 0.9, 0.99, eps=1e-8)


def busy_table(strings=False, steps=6):
    table = gp.Table(4, seed=5, min_count=2, max_rows=60, eviction="lfu", ttl=9, sketch_size=256)
    advance(table, strings, steps)
    return table


def advance(table, strings=False, steps=2):
    for _ in range(steps):
        ids = np.random.default_rng(table.stats().updates).integers(120, size=70)
        train(table, ids.astype(str) if strings else ids, formula=ADAM)
