"""Seeded random pipelines, with batches for them."""

import numpy as np
from rig import Stock

import gradpipe as gp

ROWS, DIM = 12, 3
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, ROWS)


def random_processors(rng):
    """Processors, and the same on a dict of dense gradients."""

    def shrink(limit, norm):
        return np.minimum(1, limit / np.maximum(norm, 1e-300))

    def total(grads):
        return np.sqrt(sum((g**2).sum() for g in grads.values()))

    def each(function, names="wet"):
        return lambda gs, ws: {n: function(g, ws[n]) if n in names else g for n, g in gs.items()}

    def together(limit):
        return lambda gs, ws: {n: g * shrink(limit(gs), total(gs)) for n, g in gs.items()}

    def percentile(grads, seen=[]):  # noqa: B006
        seen.append(total(grads))
        return np.percentile(seen[-3:], 40)

    def auto(gs, ws):
        return together(lambda _, limit=percentile(gs): limit)(gs, ws)  # noqa: B008

    def adaptive(g, w):
        limit = x * np.maximum(np.linalg.norm(w, axis=-1, keepdims=True), 1e-3)
        return g * shrink(limit, np.linalg.norm(g, axis=-1, keepdims=True))

    x, part = rng.uniform(0.2, 2), rng.choice(list("wet"))
    choices = [
        (gp.ValueClip(x), each(lambda g, w: g.clip(-x, x))),
        (gp.ValueClip(x / 2, f"{part}.*"), each(lambda g, w: g.clip(-x / 2, x / 2), part)),
        (gp.NormClip(x), each(lambda g, w: g * shrink(x, np.linalg.norm(g)))),
        (gp.GlobalNormClip(x), together(lambda gs: x)),
        (gp.AutoClip(40, 3), auto),
        (gp.AdaptiveClip(x), each(adaptive)),
        (gp.ScaleGradient((f"{part}.*", -x)), each(lambda g, w: -x * g, part)),
        (gp.MapGradient(lambda g: g * abs(g)), each(lambda g, w: g * abs(g))),
        (gp.Freeze(str(part)), each(lambda g, w: 0 * g, part)),
    ]
    return zip(*(choices[i] for i in rng.permutation(len(choices))[:4]), strict=True)


def random_parts(rng, **options):
    start = {"w": rng.normal(size=4), "e": rng.normal(size=(ROWS, DIM))}
    table = gp.Table(DIM, initializer=gp.init.Normal(1.0), seed=1, **options)
    return {"w": start["w"], "e": Stock(start["e"]), "t": table}


def random_batch(rng, keys=KEYS):
    """The rig's gradients, and the same densified."""
    given, dense = {"w": rng.normal(size=4)}, {}
    dense["w"] = given["w"]
    for name in "et":
        ids = rng.integers(ROWS, size=rng.integers(1, 9))
        rows = rng.normal(size=(len(ids), DIM))
        given[name] = (keys[ids] if name == "t" else ids, rows)
        np.add.at(dense.setdefault(name, np.zeros((ROWS, DIM))), ids, rows)
    return given, dense


def weights_of(rig):
    return {"w": rig["w"], "e": rig["e"], "t": rig.read("t", KEYS, training=True)}
