"""What is special to `gp.OnDisk`. test_storages.py compares its training with that in memory."""

import errno
import gc
import os

import numpy as np
import pytest
from bare import look_up, train
from processes import python
from rig import contents, make, same

import gradpipe as gp
from gradpipe.engine.storage import disk, record_file
from gradpipe.optim import formulas


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Or these tables would fit in the buffer of what is read and set by hand."""
    monkeypatch.setattr(disk, "_BLOCK_BYTES", 640)


def on_disk(folder, records=20, **options):
    return gp.Table(4, seed=1, storage=gp.OnDisk(folder, 16 * records), **options)


def test_one_table_in_several_fields_is_read_whole(tmp_path):
    table, rows = on_disk(tmp_path), np.arange(400, dtype=np.float32).reshape(100, 4)
    table.upsert(range(100), rows)
    for start in (0, 40, 10):
        columns = [np.arange(start, start + 15), np.arange(start + 15, start + 30)]
        same(look_up([table, table], columns)[2], np.hstack([rows[own] for own in columns]))


def test_the_rows_in_use_stay_in_the_cache_through_a_save(tmp_path, monkeypatch):
    table, rng, hot = on_disk(tmp_path, 200), np.random.default_rng(0), np.arange(50)
    train(table, np.arange(5000))
    for _ in range(60):
        train(table, np.append(hot, rng.integers(5000, size=30)))
    table.save(tmp_path / "saved")
    read, counts = record_file.RecordFile.read, []
    monkeypatch.setattr(
        record_file.RecordFile, "read", lambda *given: (counts.append(len(given[1])), read(*given))
    )
    train(table, hot)
    assert counts == []
    train(table, np.arange(1000, 1100))
    assert len(counts) == 1  # The misses came together.
    assert counts[0] > 90


def test_a_cold_file_is_asked_for_all_misses_at_once(tmp_path, monkeypatch):
    table, rows = on_disk(tmp_path), np.random.default_rng(0).random((3000, 4), np.float32)
    table.upsert(range(3000), rows)
    table.upsert([-1], rows[:1])
    pages, asked = iter(range(0, 10**9, 1000)), []
    advise = record_file.RecordFile._advise
    monkeypatch.setattr(record_file, "_disk_reads", lambda: next(pages))
    monkeypatch.setattr(
        record_file.RecordFile, "_advise", lambda *given: (asked.append(given[1]), advise(*given))
    )
    same(table.lookup(range(3000)), rows)
    assert asked.count(record_file.mmap.MADV_WILLNEED) >= 3000 - 64 - 40


@pytest.mark.slow
def test_the_folder_is_made_and_the_file_goes_with_the_table(tmp_path):
    table = on_disk(tmp_path / "a" / "b")
    train(table, np.arange(1000))
    descriptor = table.store.local._contents.rows._file.descriptor
    assert os.fstat(descriptor).st_size >= 1000 * 16
    assert os.listdir(tmp_path / "a" / "b") == []
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    del table
    gc.collect()
    assert len(os.listdir("/dev/fd")) < before


FULL = """
import os, subprocess, sys
import numpy as np, pytest
from bare import train
from rig import contents, same
import gradpipe as gp

folder = sys.argv[1]
def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
mount("size=1m")
table, plain = (gp.Table(16, seed=1, storage=s) for s in (gp.OnDisk(folder, 9000), "host"))
with pytest.raises(OSError, match="No space left.*It is unchanged"):
    for start in range(0, 10**5, 500):
        for own in (table, plain):
            train(own, np.arange(start, start + 600))
assert start > 5000
with pytest.raises(OSError, match="No space left"):
    table.upsert(-np.arange(9000), np.ones((9000, 16)))
for own in (table, plain):  # It goes on within what it has.
    train(own, np.arange(start))
same(contents(table), contents(plain))
mount("remount,size=9m")
for own in (table, plain):
    train(own, np.arange(20_000))
same(contents(table), contents(plain))
"""


def test_a_full_disk_raises_and_loses_nothing(tmp_path):
    python("-c", FULL, tmp_path, isolated=True)


@pytest.mark.parametrize("failing", ["_read", "_prepare_write"])
def test_a_failing_disk_costs_only_the_step(tmp_path, monkeypatch, failing):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    rigs = [
        make("torch", [], {"w": [0], "t": table}, "Adam")
        for table in (on_disk(tmp_path, 90), gp.Table(4, seed=1))
    ]
    for step in range(12):
        grads = {"w": [1], "t": (np.arange(25) + 25 * (step % 6), np.ones((25, 4)))}
        if step == 8:
            rigs[0].backward(grads)
            for rig in rigs * 9:  # Changed records take the place of the step's.
                train(rig["t"], np.arange(200, 230), formula=formulas.adam(1, 0.9, 0.9))
            with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
                patch.setattr(record_file.RecordFile, failing, fail)
                rigs[0].optimizer.step()
        for rig in rigs:
            rig.step(**grads)
    same(rigs[0].everything(), rigs[1].everything())


def test_a_file_that_was_cut_short_raises(tmp_path):
    table = on_disk(tmp_path)
    for start in (0, 100):
        train(table, np.arange(start, start + 100))
    table.lookup([0]), table.lookup(range(20, 40))  # Nothing is left to write.
    os.ftruncate(table.store.local._contents.rows._file.descriptor, 0)
    with pytest.raises(OSError, match="cut short"):
        table.lookup(range(50, 60))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_and_changes_nothing(tmp_path):
    table = on_disk(tmp_path)
    train(table, np.arange(100))
    before = contents(table)
    if not (child := os.fork()):
        try:
            table.lookup(range(100))
        except RuntimeError as error:
            os._exit("forked process" in str(error))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    same(contents(table), before)


def test_bad_settings_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="give OnDisk another folder"):
        on_disk(tmp_path / "file")
    with pytest.raises(ValueError, match="local folders only"):
        gp.OnDisk("s3://bucket/rows", 1)
    with pytest.raises((TypeError, ValueError), match="cache_bytes"):
        gp.OnDisk(tmp_path, "1GB")
    with pytest.raises(ValueError, match=r"gp\.OnDisk"):
        gp.Table(2, storage="disk")
