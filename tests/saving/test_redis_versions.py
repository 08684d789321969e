"""Which versions of a model with a RedisTable can be restored."""

import pytest
from bare import train
from processes import redis_server
from rig import make, same

import gradpipe as gp


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as (address, _):
        yield address


@pytest.fixture
def worker(framework, url, request):
    def start(**options):
        table = gp.RedisTable(url, request.node.name, 1, initializer=0.0, **options)
        return make(framework, [], {"w": [0], "t": table}, momentum=0.5)

    return start


def trained(rig, folder, ids):
    """Saves the versions 1 and 2, after as many steps."""
    checkpoints = rig.checkpoints(folder)
    for step in (1, 2):
        rig.step(w=[1], **({"t": (ids, [1])} if ids else {}))
        checkpoints.save(step)
    return checkpoints


def test_an_earlier_step_is_refused_and_changes_nothing(worker, tmp_path):
    trainer, resumed, server = worker(), worker(), worker()
    for rig, checkpoints in (
        (trainer, trained(trainer, tmp_path, [7])),
        (resumed, resumed.checkpoints(tmp_path)),
        (server, server.checkpoints(tmp_path, serving=True)),
    ):
        before = rig.everything()
        with pytest.raises(ValueError, match="cannot go back"):
            checkpoints.restore(1)
        same(rig.everything(), before)
        assert checkpoints.restore(2) == 2
    unchecked = worker(check_saved=False)
    unchecked.checkpoints(tmp_path).restore(1)
    same([unchecked["w"], unchecked.rows("t", [7])[0]], [[-1], [-2.5]])


def test_an_earlier_step_with_the_same_rows_is_restored(worker, tmp_path):
    rig = worker()
    rig["t"].upsert([7], [[5]])
    trained(rig, tmp_path, []).restore(1)
    same([rig["w"], rig.rows("t", [7])[0]], [[-1], [5]])


def test_the_newest_version_is_refused_only_after_the_tables_own_updates(worker, tmp_path):
    trainer, server = worker(), worker()
    checkpoints, follower = trained(trainer, tmp_path, [7]), server.checkpoints(tmp_path, True)
    train(worker()["t"], [8])
    assert (checkpoints.restore(), follower.restore()) == (2, 2)
    trainer.step(w=[1], t=([7], [1]))
    before = trainer.everything()
    with pytest.raises(ValueError, match="cannot go back"):
        checkpoints.restore()
    same(trainer.everything(), before)
    checkpoints.save(3)
    trainer.step(w=[1], t=([7], [1]))
    assert follower.restore() == 3
