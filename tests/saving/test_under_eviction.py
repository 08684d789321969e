"""Tables that lose most of their rows between saves: every save opens, and equals the trainer."""

import numpy as np
import pytest
from rig import contents, make, same

import gradpipe as gp

ROWS, BATCH = 300, 250
POLICIES = {
    "lru": {"max_rows": ROWS},
    "lfu": {"max_rows": ROWS, "eviction": "lfu"},
    "ttl": {"ttl": 2},
    "catch_up": {"max_rows": ROWS, "catch_up": True},
    "min_count": {"max_rows": ROWS, "min_count": 2},
}
KINDS = pytest.mark.parametrize("strings", [False, True])


def ids_of(step, strings):
    """New ids, those of the last step, and a few that come back after any time."""
    old = np.random.default_rng(step).integers(BATCH * step, size=20)
    ids = np.append(np.arange(BATCH * (step - 1), BATCH * (step + 1)), old)
    return [f"id {number}" for number in ids] if strings else ids


def gradient(step, ids):
    return np.random.default_rng(step).normal(size=(len(ids), 2))


def saved_part(table):
    """Strings that have no row are saved only while a window needs them."""
    return {name: array for name, array in contents(table).items() if "waiting" not in name}


def gaps(seed):
    """A save gives up listing removals after about 19 steps, so gaps lie on both sides of that."""
    return np.random.default_rng(seed).integers(1, 15, size=14)


def check_versions(front, policy, strings, folder):
    def job():
        return make(front, [], {"t": gp.Table(2, seed=1, **POLICIES[policy])}, "Adam", 0.1)

    trainer, step, rng = job(), 0, np.random.default_rng(1)
    places = [(folder / name, job()) for name in ("a", "b")]
    savers = [trainer.checkpoints(path) for path, _ in places]
    followers = [server.checkpoints(path, serving=True) for path, server in places]
    for number, gap in enumerate(gaps(len(policy) + strings)):
        for _ in range(gap):
            step += 1
            ids = ids_of(step, strings)
            trainer.step(t=(ids, gradient(step, ids)))
        turn = number % 2
        (path, server), resumed = places[turn], job()
        savers[turn].save(step, wait=bool(rng.integers(2)))
        savers[turn].wait()
        assert resumed.checkpoints(path).restore() == step
        same(saved_part(resumed["t"]), saved_part(trainer["t"]))
        if rng.random() < 0.8:
            assert followers[turn].restore() == step
            same(server["t"].keys(), keys := trainer["t"].keys())
            np.testing.assert_allclose(server["t"].lookup(keys), trainer["t"].lookup(keys), 1e-5)
    assert trainer["t"].stats().evictions > 20 * ROWS


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("policy", POLICIES)
def test_every_version_at_two_paths_opens_and_is_followed(policy, strings, tmp_path):
    check_versions("torch", policy, strings, tmp_path)


def test_every_version_of_a_keras_model_opens_and_is_followed(tmp_path):
    check_versions("eager", "lru", False, tmp_path)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("policy", POLICIES)
def test_every_incremental_save_at_two_paths_opens(policy, strings, tmp_path):
    table, step = gp.Table(2, seed=1, rule=gp.rules.Adam(0.1), **POLICIES[policy]), 0
    for number, gap in enumerate(gaps(len(policy) + strings)):
        for _ in range(gap):
            step += 1
            ids = ids_of(step, strings)
            table.apply_gradients(ids, gradient(step, ids))
        table.save(path := tmp_path / str(number % 2), incremental=True)
        same(saved_part(gp.Table.load(path)), saved_part(table))
