"""The four promises, over seeded random pipelines, against dense NumPy."""

import numpy as np
import pytest
from random_jobs import DIM, KEYS, ROWS, random_batch, random_parts, random_processors, weights_of
from rig import close, make, same

import gradpipe as gp

SEEDS = range(8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_equals_dense_and_pieces_equal_the_whole(every_front, seed):
    rng = np.random.default_rng(seed)
    pieces = seed % 4  # With 0 there is no Accumulate, which is promise 1 alone.
    processors, references = random_processors(rng)
    head = [gp.Accumulate(pieces)] if pieces else []
    rig = make(every_front, [*head, gp.SkipNonFinite(), *processors], random_parts(rng), lr=0.5)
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


def loss_scale(front, seed):
    return 0 if front == "jax" else 8 * (seed % 2)


def stateful_rig(front, seed):
    rng = np.random.default_rng(seed)
    processors, _ = random_processors(rng)
    policy = {"min_count": 2, "max_rows": 5, "ttl": 4, "sketch_size": 16}
    parts = random_parts(rng, eviction=("lru", "lfu")[seed % 2], **policy)
    optimizer = ("AdamW", "Adagrad", "RMSprop", "SparseAdam")[seed % 4]
    kept = [p for p in processors if not isinstance(p, gp.Freeze)]
    head = [gp.Accumulate(3), gp.SkipNonFinite(), gp.SummaryGradient()]
    return make(front, head + kept, parts, optimizer, 0.1, loss_scale=loss_scale(front, seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_resumed_equals_uninterrupted(every_front, seed, tmp_path):
    rng = np.random.default_rng(seed)
    keys = np.array([f"id {key}" for key in KEYS], object) if seed >= 2 else KEYS
    batches = [(rng.integers(1, 5), random_batch(rng, keys)[0]) for _ in range(27)]
    whole, resumed = stateful_rig(every_front, seed), stateful_rig(every_front, seed)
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_all_or_nothing(every_front, seed):
    rng, rig = np.random.default_rng(seed), stateful_rig(every_front, seed)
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
    assert reasons == {
        None,
        "accumulating",
        "overflow" if loss_scale(every_front, seed) else "non-finite",
    }


@pytest.mark.slow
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
