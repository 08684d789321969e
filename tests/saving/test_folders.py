"""Where checkpoints go: paths, file systems, and several users of one folder."""

import errno
import json
import os
import stat
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from bare import shard_store, train
from busy_tables import advance, busy_table
from processes import PROGRAMS, python
from rig import contents, make, same

import gradpipe as gp
from gradpipe._command import main
from gradpipe.common.file_locks import locked
from gradpipe.engine.options import Options
from gradpipe.saving.format import chunks
from gradpipe.saving.format.manifest import entries_in
from gradpipe.saving.format.packing import pack, unpack

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.slow
@pytest.mark.parametrize("locks", ["locks", "no locks"])
def test_savers_and_readers_share_a_folder(tmp_path, locks):
    done = python(PROGRAMS / "share_folder.py", tmp_path, locks)
    outcome = json.loads(done.stdout)
    assert outcome["codes"] == [0] * 5, done.stderr
    assert outcome["last"] in ([224], [324], [424])
    assert outcome["seen"] > 1


def test_a_slow_reader_gets_a_whole_version_and_leaves_nothing(tmp_path, monkeypatch):
    table, read, versions = busy_table(), chunks.read_in_order, []
    table.save(tmp_path)

    def overtaken(*arguments):
        while len(versions) < 3:
            versions.append(contents(table))
            advance(table)
            table.save(tmp_path)
        return read(*arguments)

    monkeypatch.setattr(chunks, "read_in_order", overtaken)
    same(contents(gp.Table.load(tmp_path)), versions[0])
    table.save(tmp_path)
    (manifest,) = (tmp_path / "versions").iterdir()
    listed = {entry["file"] for entry in entries_in(json.loads(manifest.read_text()))}
    assert set(os.listdir(tmp_path / "chunks")) == listed


def test_a_table_is_usable_while_its_save_waits_for_another(tmp_path):
    table = busy_table()
    saver = threading.Thread(target=table.save, args=(tmp_path,))
    with locked(tmp_path / ".gradpipe.lock"):
        saver.start()
        saver.join(0.2)
        advance(table)
        assert saver.is_alive()
    saver.join()
    same(contents(gp.Table.load(tmp_path)), contents(table))


def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    table, code = busy_table(), errno.EINVAL
    table.save(tmp_path)
    same(contents(gp.Table.load(tmp_path)), contents(table))
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output error"):
        table.save(tmp_path)


def test_saving_at_exit(tmp_path):
    program = """import atexit, sys, gradpipe as gp
table = gp.Table(1)
atexit.register(table.save, sys.argv[1])
table.upsert([1], [[2]])"""
    python("-c", program, tmp_path)
    same(gp.Table.load(tmp_path).lookup([1]), [[2]])


def test_the_home_folder_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "my home"))
    monkeypatch.chdir(tmp_path)
    table = busy_table()
    table.save("~/t")
    for path in (Path("~/t"), home / "t", (home / "t").as_uri()):
        same(contents(gp.Table.load(path)), contents(table))
    assert main(["export", "~/t", "~/t.npz"]) == 0
    make("torch", [gp.SummaryGradient(logdir="~/logs")]).step(w=[1])
    assert (os.listdir(), sorted(os.listdir(home))) == (["my home"], ["logs", "t", "t.npz"])


@pytest.mark.parametrize(
    "path", ["memory://b/t", Path("memory://b/t"), "cache::memory://t", "~-/t"]
)
def test_other_urls_never_become_folders(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for use in (
        lambda path: gp.Table.from_tfra(path, "t", 1),
        lambda path: gp.SummaryGradient(logdir=path),
    ):
        with pytest.raises(ValueError, match=r"local folders only|home folder"):
            use(path)
    assert main(["inspect", str(path)]) == 1
    assert os.listdir() == []


def test_sightings_count_once_however_often_the_shards_change():
    table = gp.Table(1, seed=0, min_count=4, sketch_size=4096)
    train(table, np.arange(300))
    for _ in range(3):
        shards = [shard_store(table._store.options, None, rank, 3) for rank in range(3)]
        for shard in shards:
            shard.restore(contents(table))
        table._store.restore(*(shard.snapshot() for shard in shards))
    assert table.store.local._contents.head.sightings == 300
    for rows in (0, 0, 300):
        train(table, np.arange(300))
        assert len(table) == rows


def test_lfu_scores_keep_their_height_above_the_floor_when_shards_are_joined():
    """Only one shard has evicted, so its floor is the higher, and the joined table takes that."""
    options = Options(1, rule=gp.rules.SGD(1.0), eviction="lfu")
    shards = [gp.Table(1), gp.Table(1)]
    for rank, shard in enumerate(shards):
        shard._store = shard_store(options, 0, rank, 2)
        shard.upsert(range(20), np.zeros((20, 1)))  # It takes the ids that it owns.
    busy, quiet = shards
    for _ in range(5):
        busy.apply_gradients(busy.keys(), np.ones((len(busy), 1)))
        quiet.apply_gradients([], [])
    busy.restrict(len(busy) - 1)
    floor = 6  # The evicted row's score: 1 when it was set, and 5 updates.
    joined = gp.Table(**vars(options))
    joined._store.restore(*map(contents, shards))
    same(joined.usage(busy.keys())["score"], busy.usage(busy.keys())["score"])
    same(joined.usage(quiet.keys())["score"], quiet.usage(quiet.keys())["score"] + floor)


def test_a_part_of_a_table_is_not_taken_for_the_whole():
    parts = [shard_store(Options(1), 0, rank, 3).snapshot() for rank in range(3)]
    for given in (parts[:1], parts[1:], [parts[0]] * 3):
        with pytest.raises(ValueError, match="part of 3"):
            gp.Table(1)._store.restore(*given)


def test_packed_arrays_are_safetensors():
    arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in "?bBhiqQefd"}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    same(safetensors.numpy.load(pack(dict(arrays)).tobytes()), arrays)
    arrays["half"] = np.ones(3, ml_dtypes.bfloat16)
    for data in (pack(dict(arrays)), np.frombuffer(safetensors.numpy.save(arrays), np.uint8)):
        found = unpack(data)
        same(found, arrays)
        assert all(found[name].dtype == array.dtype for name, array in arrays.items())
        for end in range(0, len(data) - 8, 7):
            with pytest.raises(ValueError, match=r"cut short|not those of"):
                unpack(data[:end])
