"""A follower's calls see one version, and a restore that fails leaves it as it was."""

import copy
import gc
import pickle
import threading
import weakref

import keras
import numpy as np
import pytest
import torch
from bare import inside
from rig import close, contents, make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.engine.snapshots import loading

FRONTS = pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
ONE = np.array([1])


class TorchModel(torch.nn.Module):
    """It gives two rows and a dense weight, and calls `between` after the first."""

    def __init__(self):
        super().__init__()
        self.a, self.b = gt.DynamicEmbedding(1), gt.DynamicEmbedding(1)
        self.w = torch.nn.Parameter(torch.zeros(1, 1))

    def between(self):
        pass

    def forward(self, ids):
        first = self.a(ids)
        self.between()
        return torch.cat([first, self.b(ids), self.w], 1).detach()


class KerasModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b = gk.DynamicEmbedding(1), gk.DynamicEmbedding(1)
        self.w = self.add_weight(shape=(1, 1), initializer="zeros")
        self.built = True

    def between(self):
        pass

    def call(self, ids):
        first = self.a(ids)
        self.between()
        return keras.ops.concatenate([first, self.b(ids), self.w], 1)


def pair(front, folder):
    """A function that saves version n, whose numbers are all n; a server; and its Checkpoints."""
    kind = TorchModel if front is gt else KerasModel
    trainer, server = kind(), kind()
    saver = front.Checkpoints(folder, trainer)
    for layer in (trainer.a, trainer.b):
        layer.table.upsert(range(1000), np.zeros((1000, 1)))

    def save(number):
        for layer in (trainer.a, trainer.b):
            layer.table.upsert([1, 1000 + number], np.full((2, 1), number))
        trainer.w.data.fill_(number) if front is gt else trainer.w.assign([[number]])
        saver.save(number)

    save(1)
    live = front.Checkpoints(folder, server)
    live.restore()
    return save, server, live


@FRONTS
def test_each_call_sees_one_version(front, tmp_path):
    save, server, live = pair(front, tmp_path)
    save(2)
    restoring = threading.Thread(target=live.restore)
    vars(server)["between"] = lambda: (restoring.start(), restoring.join(0.5))
    same(server(ONE), [[1, 1, 1]])
    restoring.join()
    del vars(server)["between"]
    same(server(ONE), [[2, 2, 2]])


@pytest.mark.slow
def test_keras_predictions_beside_a_follower(tmp_path):
    save, server, live = pair(gk, tmp_path)
    answers, stop = [server.predict_on_batch(ONE)], threading.Event()

    def serve():
        while not stop.is_set():
            answers.append(server.predict_on_batch(ONE))

    (thread := threading.Thread(target=serve)).start()
    for number in range(2, 30):
        save(number)
        live.restore()
    stop.set()
    thread.join()
    assert not np.ptp(np.vstack(answers), axis=1).any()
    assert len(np.unique(answers)) > 5


@FRONTS
def test_no_version_is_applied_inside_hold_and_other_calls_go_on(front, tmp_path):
    save, server, live = pair(front, tmp_path)
    save(2)
    answers = []
    with live.hold():
        with pytest.raises(RuntimeError, match="inside hold"):
            live.restore()
        (restoring := threading.Thread(target=live.restore)).start()
        restoring.join(0.2)
        (other := threading.Thread(target=lambda: answers.append(server(ONE)))).start()
        other.join(10)
        answers.append(server(ONE))
    restoring.join()
    same(answers, np.ones((2, 1, 3)))
    same(server(ONE), [[2, 2, 2]])


def test_an_interrupted_call_holds_nothing(tmp_path):
    save, server, live = pair(gt, tmp_path)

    def interrupt():
        raise KeyboardInterrupt

    server.between = interrupt
    with pytest.raises(KeyboardInterrupt):
        server(ONE)
    save(2)
    assert live.restore() == 2


@FRONTS
def test_copies_of_a_follower_are_its_own(front, tmp_path):
    save, server, live = pair(front, tmp_path)
    copies = [front.to_static(server)]
    if front is gt:
        copies += [copy.deepcopy(server), pickle.loads(pickle.dumps(server))]
        copies.append(torch.export.export(copies[0], (torch.tensor([1]),)).module())
        compiled = torch.compile(server, backend="eager")
    save(2)
    live.restore()
    for each in copies:
        same(each(torch.tensor([1]) if front is gt else ONE), [[1, 1, 1]])
    if front is gt:
        same(compiled(torch.tensor([1])), [[2, 2, 2]])


def test_a_follower_is_freed_without_the_collector(tmp_path):
    gc.disable()
    try:
        reference = weakref.ref(pair(gt, tmp_path)[1])
        assert reference() is None
    finally:
        gc.enable()


@FRONTS
def test_a_restore_that_fails_partway_changes_nothing(front, tmp_path, monkeypatch):
    save, server, live = pair(front, tmp_path)
    before = {name: contents(getattr(server, name).table) for name in "ab"}
    save(2)
    put_rows, calls = loading.put_rows, []

    def fail_once(*arguments):
        put_rows(*arguments)
        calls.append(arguments)
        if len(calls) == 2:
            raise MemoryError

    monkeypatch.setattr(loading, "put_rows", fail_once)
    with pytest.raises(MemoryError):
        live.restore()
    same({name: contents(getattr(server, name).table) for name in "ab"}, before)
    same(server(ONE), [[1, 1, 1]])
    assert live.restore() == 2
    same(server(ONE), [[2, 2, 2]])


@pytest.mark.parametrize("kind", [int, str])
def test_changes_keep_an_index_up_to_date(framework, kind, tmp_path):
    rig, server = (make(framework, [], {"t": zeros_table(8, max_rows=300)}) for _ in range(2))
    saver, live = rig.checkpoints(tmp_path), server.checkpoints(tmp_path, serving=True)
    index, sizes, rng = {}, [], np.random.default_rng(0)
    for step in range(12):
        ids = [kind(id) for id in rng.integers(600, size=30 if step else 500)]
        rig.step(t=(ids, np.ones((len(ids), 8))))
        if step == 6:
            rig["t"].remove(ids[:5])
        saver.save(step)
        if step % 4 == 3:
            continue
        live.restore()
        changed, removed = live.changes["t"]
        for id in removed.tolist():
            del index[id]
        index |= zip(changed.tolist(), server["t"].lookup(changed)[:, 0], strict=True)
        keys = rig["t"].keys()
        assert index == dict(zip(keys.tolist(), rig["t"].lookup(keys)[:, 0], strict=True))
        sizes.append(len(changed))
    assert (sizes[0], np.median(sizes) <= 30) == (300, True)
    live.restore(), live.restore()
    assert [len(ids) for ids in live.changes["t"]] == [0, 0]


@pytest.mark.parametrize("server_catches_up", [True, False])
def test_idle_bfloat16_rows_do_not_drift(tmp_path, server_catches_up):
    rule = gp.rules.Adam(1e-3, weight_decay=0.1)
    trainer = gt.DynamicEmbedding(4, catch_up=True, row_dtype="bfloat16", rule=rule)
    server = gt.DynamicEmbedding(4, catch_up=server_catches_up, row_dtype="bfloat16")
    ids = np.arange(2000)
    trainer.table.upsert(ids, np.random.default_rng(0).uniform(0.5, 1, (len(ids), 4)))
    saver, live = gt.Checkpoints(tmp_path, trainer), gt.Checkpoints(tmp_path, server)
    heads = []
    for version in range(30):
        for _ in range(20):
            trainer.table.apply_gradients([-1], np.ones((1, 4)))
        saver.save(version), live.restore()
        heads.append(inside(server.table).head)
    close(server.table.lookup(ids), trainer.table.lookup(ids), rtol=2**-8)
    assert (heads[0] is heads[-1]) == server_catches_up
    assert len(live.changes["table"].changed) == len(ids) + 1
