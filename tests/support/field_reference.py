"""Fields of every kind, and what plain Python makes of them."""

import uuid

import numpy as np

import gradpipe as gp

A, B = uuid.UUID(int=1), uuid.UUID(int=2**100)
FRAME = {
    "user": ["ann", None, "new", "é" * 20],
    "item": [5, 2**40 + 5, -1, 0],
    "hash": np.uint64([2**63 + 1, 1, 7, 1]),
    "device": [A, B, None, A],
    "tags": [["a", "b", "a"], [], ["pad", "b"], [None]],
    "scores": [[1.0, 2.0, 0.5], [], [9.0, 3.0], [1.0]],
    "recent": [[5, 0, 2**40 + 5], [-1], [], [77, None]],
}
KNOWN = {
    "user": ["ann", "é" * 20],
    "item": [5, 2**40 + 5, -1],
    "hash": np.uint64([2**63 + 1, 1]),
    "device": [A],
    "tags": ["a", "b"],
    "recent": [5, -1, 2**40 + 5],
}
SETTINGS = {
    "user": {"default_row": True},
    "item": {"padding_id": 0},
    "hash": {"max_norm": 1.0},
    "device": {},
    "tags": {"combiner": "sqrtn", "padding_id": "pad", "weights": "scores"},
    "recent": {"combiner": "mean", "padding_id": 0, "default_row": True},
}
DEFAULT = 0.25


def fields():
    rng = np.random.default_rng(0)
    made = {}
    for name, ids in KNOWN.items():
        table = gp.Table(2)
        table.upsert(ids, 2 * rng.normal(size=(len(ids), 2)))
        made[name] = gp.Field(table=table, **SETTINGS[name])
    return made


def expected(tables):
    """The output in evaluation, with every default row at `DEFAULT`."""
    columns = []
    for name, settings in SETTINGS.items():
        ids = tables[name].keys()
        known = dict(zip(ids.tolist(), tables[name].lookup(ids), strict=True))
        examples = FRAME[name] if "combiner" in settings else [[id] for id in FRAME[name]]
        weights = FRAME.get(settings.get("weights"), [[1] * len(bag) for bag in examples])
        columns.append(
            [_pooled(*pair, known, settings) for pair in zip(examples, weights, strict=True)]
        )
    return np.hstack(columns)


def _pooled(ids, weights, known, settings):
    has_default = settings.get("default_row", False)
    total, shares = np.zeros(2), []
    for id, weight in zip(ids, weights, strict=True):
        if id == settings.get("padding_id", object()) or (id is None and not has_default):
            continue
        row = known.get(id, np.full(2, DEFAULT * has_default))
        total += weight * row / max(np.linalg.norm(row) / settings.get("max_norm", np.inf), 1)
        shares.append(weight)
    divisor = np.linalg.norm(shares) if settings.get("combiner") == "sqrtn" else sum(shares)
    return total / (divisor or 1)


def numerical_gradients(tables, upstream):
    """For each table, that of `sum(expected * upstream)` by its rows."""
    gradients = {}
    for name, table in tables.items():
        ids = table.keys()
        rows = table.lookup(ids)
        gradients[name] = np.zeros_like(rows)
        for place in np.ndindex(rows.shape):
            for sign in (1, -1):
                moved = rows.copy()
                moved[place] += sign * 0.01
                table.upsert(ids, moved)
                gradients[name][place] += sign * (expected(tables) * upstream).sum() / 0.02
        table.upsert(ids, rows)
    return gradients
