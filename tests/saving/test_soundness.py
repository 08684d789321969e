"""Saves that meet damage, a second saver, a fork or a dead rank, and what saves must not leak."""

import errno
import json
import os
import random
import tempfile
import traceback
import tracemalloc
import uuid

import numpy as np
import pytest
import torch
from bare import train
from fsspec.implementations.memory import MemoryFileSystem
from processes import PROGRAMS, python
from rig import contents, make, same

import gradpipe as gp
import gradpipe.torch as gt
from gradpipe._command import main
from gradpipe.engine.members import index
from gradpipe.kernels.runtime import memory
from gradpipe.saving.format import chunks
from gradpipe.saving.format.manifest import checksum


def filled(rows=5000, **options):
    layer = gt.DynamicEmbedding(4, **options)
    layer.table.upsert(np.arange(rows), np.ones((rows, 4)))
    return layer


def opens(path, step=None):
    gt.Checkpoints(path, layer := gt.DynamicEmbedding(4)).restore(step)
    return len(layer.table)


def damage(folder, unseen):
    """Flip a byte. ``unseen`` leaves the file's time as it was, as a failing disk would."""
    file = max(folder.glob("chunks/*"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    if unseen:
        os.utime(file, (0, 0))


@pytest.mark.parametrize(("unseen", "wait"), [(False, False), (False, True), (True, True)])
def test_the_next_save_after_damage_opens(tmp_path, unseen, wait):
    checkpoints = gt.Checkpoints(tmp_path, filled())
    checkpoints.save(1)
    damage(tmp_path, unseen)
    checkpoints.save(2, wait=wait), checkpoints.wait()
    assert opens(tmp_path) == 5000


def test_unseen_damage_in_a_long_chain_is_found_in_turn(tmp_path, small_chunks):
    checkpoints = gt.Checkpoints(tmp_path, filled(500))
    checkpoints.save(0)
    stretches = len(list(tmp_path.glob("chunks/*")))
    damage(tmp_path, unseen=True)
    with pytest.warns(UserWarning, match="damaged"):
        for step in range(1, stretches + 2):
            checkpoints.save(step, wait=False), checkpoints.wait()
    assert opens(tmp_path) == 500


def test_a_tables_own_save_after_damage_opens(tmp_path):
    (table := filled().table).save(tmp_path)
    damage(tmp_path, unseen=True)
    table.save(tmp_path, incremental=True)
    assert len(gp.Table.load(tmp_path)) == 5000


def before_upload(monkeypatch, ending, action):
    upload = MemoryFileSystem.pipe_file

    def intercepted(system, path, *arguments, **options):
        if path.endswith(ending):
            monkeypatch.setattr(MemoryFileSystem, "pipe_file", upload)
            action(lambda data: upload(system, path, data))
        return upload(system, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", intercepted)


def test_a_second_saver_on_an_object_store_is_refused(monkeypatch):
    url = f"memory://{uuid.uuid4().hex}"
    mine, other = (gt.Checkpoints(url, filled(n), overwrite=True) for n in (10, 20))
    mine.save(99), other.save(1), other.save(2)
    before_upload(monkeypatch, "step-100.json", lambda _: other.save(3))
    with pytest.raises(OSError, match="another job"):
        mine.save(100)
    assert [(step, opens(url, step)) for step in mine.steps] == [(1, 20), (2, 20), (3, 20)]


def test_a_half_written_manifest_is_no_version(monkeypatch):
    def write_half(upload):
        upload(b'{"format": ')
        raise OSError("the connection was lost")

    url = f"memory://{uuid.uuid4().hex}"
    checkpoints = gt.Checkpoints(url, filled(10), keep=1)
    checkpoints.save(1)
    before_upload(monkeypatch, "step-2.json", write_half)
    with pytest.raises(OSError, match="connection was lost"):
        checkpoints.save(2)
    assert (checkpoints.steps, opens(url)) == ([1], 10)
    checkpoints.save(3), checkpoints.save(4)
    assert len(MemoryFileSystem().ls(f"{url}/versions")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["a_child_restores", "a_child_keeps_no_lock", "a_child_fails", "a_rank_dies"]
)
def test_beside_other_processes(case, tmp_path):
    python(PROGRAMS / "saves_and_processes.py", case, tmp_path, timeout=90)


@pytest.mark.parametrize("strings", [False, True])
@pytest.mark.parametrize("fate", ["row", "evicted", "counted"])
def test_a_removed_id_leaves_the_disk(framework, tmp_path, strings, fate):
    secret = "ann@example.com" if strings else 0x1122334455667788
    trace = secret.encode() if strings else secret.to_bytes(8, "little")
    others = [str(n) if strings else n for n in range(3000)]
    rig = make(framework, [], {"t": gp.Table(4, min_count=2)})
    for _ in range(1 if fate == "counted" else 2):
        rig.step(t=([secret], np.ones(4)))
    rig.step(t=(others[:1], np.ones(4)))
    rig["t"].upsert(others, np.ones((3000, 4)))
    checkpoints = rig.checkpoints(tmp_path / "run", keep=2)

    def save(step):
        checkpoints.save(step)
        rig["t"].save(tmp_path / "table", incremental=True)
        return any(trace in file.read_bytes() for file in tmp_path.glob("*/*/*"))

    assert save(0) == (fate != "counted" or not strings)
    if fate == "evicted":
        rig["t"].restrict(3000)
        assert secret not in rig["t"]
        rig.step(t=(others[:1], np.ones(4)))
        assert save(1)
    rig["t"].remove([secret])
    save(2)
    assert not save(3)


@pytest.mark.parametrize(
    "url",
    [
        "memory://user:SECRET@store/ctr",
        "memory://store/ctr?sig=SECRET&x=1",
        "memory://key:ab/SECRET@store/ctr",
        "memory://store:80/ctr?sig=a@SECRET",
        "nothing://key:SECRET@store/ctr",
    ],
)
def test_a_secret_in_a_url_is_never_shown(url, monkeypatch):
    def denied(system, path, *arguments, **options):
        raise PermissionError(f"no access to {path}")

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", denied)
    texts = []
    for call in (repr, lambda c: c.restore(), lambda c: c.restore(5), lambda c: c.save(1)):
        try:
            texts.append(call(gt.Checkpoints(url, filled(1))))
        except (OSError, ValueError) as error:
            texts.append("".join(traceback.format_exception(error)))
    assert "://" in texts[0]
    assert "SECRET" not in "".join(texts)


def test_a_redis_password_with_a_slash_is_refused_unseen():
    with pytest.raises(ValueError, match="quote") as caught:
        gp.RedisTable("redis://user:SEC/RET@127.0.0.1:1/0", "t", 1)
    assert "SEC" not in str(caught.value)


def test_files_keep_their_mode(tmp_path):
    (table := filled(3).table).save(tmp_path / "t")
    (out := tmp_path / "out.npz").touch()
    for file in (out, *tmp_path.glob("t/*/*")):
        file.chmod(0o600)
    table.save(tmp_path / "t")
    assert main(["export", str(tmp_path / "t"), str(out)]) == 0
    assert {file.stat().st_mode & 0o777 for file in (out, *tmp_path.glob("t/*/*"))} == {0o600}


def test_a_chunk_is_limited_whatever_the_ids_length(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 20_000)
    ids = [*map(str, range(20_000)), *(f"{n}{'x' * 1000}" for n in range(300))]
    (table := gp.Table(1)).upsert(ids, np.ones((len(ids), 1)))
    table.save(tmp_path)
    assert max(file.stat().st_size for file in tmp_path.glob("chunks/*")) < 22_000
    same(contents(gp.Table.load(tmp_path)), contents(table))
    assert main(["export", str(tmp_path), str(tmp_path / "out.npz")]) == 1
    assert "would pad all others" in capsys.readouterr().err


def test_a_table_on_disk_is_not_copied_to_memory_for_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 18)
    table = gp.Table(256, storage=gp.OnDisk(tmp_path, 1 << 20))
    rig = make("torch", [], {"t": table}, "Adagrad")
    table.upsert(np.arange(60_000), np.ones((60_000, 256), np.float32))
    make("torch", [], {"t": gp.Table(256)}, "Adagrad").step(t=([1], np.ones(256)))  # It compiles.
    checkpoints = rig.checkpoints(tmp_path / "run")
    tracemalloc.start()
    checkpoints.save(0, wait=False)
    rig.step(t=([1], np.ones(256)))  # The first gives every record room for its state.
    checkpoints.wait()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 << 20
    assert (gp.Table.load(tmp_path / "run").lookup(np.arange(60_000)) == 1).all()


@pytest.mark.parametrize("strings", [False, True])
def test_a_table_changes_while_a_save_lists_its_ids(tmp_path, monkeypatch, strings, small_chunks):
    monkeypatch.setattr(index, "_BUCKETS_AT_ONCE", 8)
    layer = gt.DynamicEmbedding(4, max_rows=2500, seed=1)
    rng = np.random.default_rng(0)

    def change(count):
        ids = rng.integers(6000, size=count)
        train(layer.table, ids.astype(str) if strings else ids)

    change(1000)
    checkpoints = gt.Checkpoints(tmp_path, layer)
    for step in range(3):
        keys = layer.table.keys()
        rows = layer.table.lookup(keys)
        checkpoints.save(step, wait=False)
        for _ in range(10):  # It grows, rehashes and evicts.
            change(400)
        checkpoints.wait()
        saved = gp.Table.load(tmp_path)
        same(saved.keys(), keys), same(saved.lookup(keys), rows)


@pytest.mark.parametrize(
    ("key", "value"), [("sha256", []), ("names", 3), ("time", 1e30), ("bytes", 10**30)]
)
def test_a_malformed_manifest_is_refused_with_the_cause(tmp_path, key, value, capsys):
    gt.Checkpoints(tmp_path, filled(3)).save(1)
    (file,) = tmp_path.glob("versions/*")
    manifest = json.loads(file.read_text())
    owners = {"names": manifest["tables"]["table"], "time": manifest}
    owners.get(key, manifest["dense"][0][0])[key] = value
    file.write_text(json.dumps({**manifest, "crc32": checksum(manifest)}))
    with pytest.raises(ValueError, match="size" if key == "bytes" else key):
        opens(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 1
    assert file.name in capsys.readouterr().err


def test_plain_values_and_generators_are_restored_in_place(framework, tmp_path):
    def others():
        generators = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        return {"place": {"stale": 1}, **{str(n): each for n, each in enumerate(generators)}}

    saved, new = others(), others()
    saved["place"] = {"file": "b.csv", "row": 2**70, 3: [np.float32(1), (None, b"\0")]}
    make(framework).checkpoints(tmp_path, others=saved).save(1)
    make(framework).checkpoints(tmp_path, others=new).restore()
    assert new["place"] == saved["place"]
    assert [new[name].random() for name in "012"] == [saved[name].random() for name in "012"]
    with pytest.raises(TypeError, match=r"others\['epoch'\] is a int.*a dict that holds it"):
        make(framework).checkpoints(tmp_path, others={"epoch": 3})
    saved["place"]["itself"] = saved["place"]
    with pytest.raises(ValueError, match="holds itself"):
        make(framework).checkpoints(tmp_path / "other", others=saved).save(1)


def test_others_that_do_not_fit_change_nothing(tmp_path):
    (saved := make("torch")).step(w=[1])
    saved.checkpoints(tmp_path, others={"place": {"row": 5}, "ema": torch.nn.Linear(1, 1)}).save(1)
    rig, others = make("torch"), {"place": {"row": 0}, "ema": torch.nn.Linear(1, 2)}
    with pytest.raises(ValueError, match=r"others\['ema'\] does not fit"):
        rig.checkpoints(tmp_path, others=others).restore()
    assert (others["place"], rig.optimizer.updates, rig["w"]) == ({"row": 0}, 0, 0)


def test_errors_at_a_limit_name_a_remedy_that_works(tmp_path, monkeypatch):
    def refuse(error):
        def call(*arguments, **options):
            raise error

        return call

    table = filled(10).table
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse(OSError(errno.EMFILE, "Too many")))
    with pytest.raises(OSError, match="ulimit -n"):
        gp.Table(1, storage=gp.OnDisk(tmp_path, 0))
    monkeypatch.setattr(memory, "require", refuse(MemoryError("none is left")))
    with pytest.raises(MemoryError, match=r"rank its rows.*remove\(\) some"):
        table.restrict(5)
    assert table.remove([0]) == 1
