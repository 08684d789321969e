"""The four promises, over seeded random pipelines, against dense NumPy."""

import numpy as np
import pytest
from rig import Stock, close, make, same

import gradpipe as gp

ROWS, DIM = 12, 3
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, ROWS)
SEEDS = range(8)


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


@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_equals_dense_and_pieces_equal_the_whole(front, seed):
    rng = np.random.default_rng(seed)
    pieces = seed % 4  # With 0 there is no Accumulate, which is promise 1 alone.
    processors, references = random_processors(rng)
    head = [gp.Accumulate(pieces)] if pieces else []
    rig = make(front, [*head, gp.SkipNonFinite(), *processors], random_parts(rng), lr=0.5)
    expected = weights_of(rig)
    for _ in range(4):
        counts = rng.integers(1, 9, max(pieces, 1))
        joined = dict.fromkeys("wet", 0)
        for count in counts:
            given, dense = random_batch(rng)
            rig.step(count, **given)
            joined = {name: joined[name] + dense[name] * count / counts.sum() for name in joined}
        for reference in references:
            joined = reference(joined, expected)
        expected = {name: expected[name] - 0.5 * joined[name] for name in expected}
        for name, actual in weights_of(rig).items():
            close(actual, expected[name], rtol=1e-4, atol=1e-5)


def stateful_rig(front, seed):
    rng = np.random.default_rng(seed)
    processors, _ = random_processors(rng)
    policy = {"min_count": 2, "max_rows": 5, "ttl": 4, "sketch_size": 16}
    parts = random_parts(rng, eviction=("lru", "lfu")[seed % 2], **policy)
    optimizer = ("AdamW", "Adagrad", "RMSprop", "SparseAdam")[seed % 4]
    kept = [p for p in processors if not isinstance(p, gp.Freeze)]
    head = [gp.Accumulate(3), gp.SkipNonFinite(), gp.SummaryGradient()]
    return make(front, head + kept, parts, optimizer, 0.1, loss_scale=8 * (seed % 2))


@pytest.mark.parametrize("seed", range(4))
def test_resumed_equals_uninterrupted(front, seed, tmp_path):
    rng = np.random.default_rng(seed)
    keys = np.array([f"id {key}" for key in KEYS], object) if seed >= 2 else KEYS
    batches = [(rng.integers(1, 5), random_batch(rng, keys)[0]) for _ in range(27)]
    whole, resumed = stateful_rig(front, seed), stateful_rig(front, seed)
    stop = 12 + seed
    for number, (weight, given) in enumerate(batches):
        if number == stop:
            whole.save(tmp_path)
        whole.step(weight, **given)
    resumed.load(tmp_path)
    for weight, given in batches[stop:]:
        resumed.step(weight, **given)
    assert whole["t"].stats().evictions > 0
    same(resumed.everything(), whole.everything())
    assert repr(resumed.optimizer.health()) == repr(whole.optimizer.health())


@pytest.mark.parametrize("seed", range(4))
def test_all_or_nothing(front, seed):
    rng, rig = np.random.default_rng(seed), stateful_rig(front, seed)
    reasons = set()
    for _ in range(3):
        rig.step(1, **random_batch(rng)[0])
    for number in range(27):
        before, (given, _) = rig.everything(), random_batch(rng)
        for training in (True, False):
            rig.read("t", rng.integers(100, size=5), training)
        with pytest.raises((ValueError, *rig.errors), match="weight is"):
            rig.step(-1, **given)
        same(rig.everything(), before)
        if number % 10 == 4:
            given[rng.choice(["e", "t"])][1][0, 0] = np.inf
        step = rig.step(1, **given)
        reasons.add(step.reason)
        if step.applied:
            assert rig["t"].stats().updates == rig.optimizer.updates
        else:
            same(rig.everything(), before)
    assert reasons == {None, "accumulating", "overflow" if seed % 2 else "non-finite"}


@pytest.mark.parametrize("seed", range(4))
def test_the_keras_pipeline_gives_the_same_under_xla(seed):
    rigs = []
    for front in ("eager", "xla"):
        rng = np.random.default_rng(seed)
        processors, _ = random_processors(rng)
        parts = {name: part for name, part in random_parts(rng).items() if name != "t"}
        kept = [
            p for p in processors if "t" not in getattr(p, "scopes", "") and "t.*" not in repr(p)
        ]
        head = [gp.Accumulate(2)] * (seed > 0) + [gp.SkipNonFinite()]
        optimizer = "SparseAdam" if seed == 3 else "Adam"
        rigs.append(
            make(front, head + kept, parts, optimizer, 0.1, lazy=seed == 2, loss_scale=seed)
        )
        for number in range(8):
            ids, rows = rng.integers(ROWS, size=5), rng.normal(size=(5, DIM))
            rigs[-1].step(
                1 + number % 3, w=rng.normal(size=4) / (number != 3 or np.nan), e=(ids, rows)
            )
    assert rigs[0].optimizer.updates == rigs[1].optimizer.updates == (3 if seed else 7)
    for name in "we":
        close(rigs[1][name], rigs[0][name], rtol=1e-4)
