"""Saving under Windows's rules: there are no locks, and an open file cannot be moved or deleted."""

import os
import sys

import numpy as np
import psutil
import pytest
from rig import make, same

import gradpipe as gp
from gradpipe.common import file_locks
from gradpipe.saving import one_table
from gradpipe.saving.catalog import Catalog
from gradpipe.saving.places import Local


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    def unless_open(change):
        def checked(*paths, **options):
            opened = {file.path for file in psutil.Process().open_files()}
            if opened & {os.path.realpath(path) for path in paths}:
                raise PermissionError(13, "The file is being used by another process")
            return change(*paths, **options)

        return checked

    if sys.platform != "win32":
        monkeypatch.setattr(file_locks, "try_lock", lambda descriptor, shared=False: None)
        monkeypatch.setattr(os, "replace", unless_open(os.replace))
        monkeypatch.setattr(os, "unlink", unless_open(os.unlink))


def test_a_table_is_saved_again_and_its_old_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(one_table, "_GRACE_SECONDS", 0)  # Without locks, readers get an hour.
    table, counts = gp.Table(2), []
    for value in range(24):
        table.upsert([1], np.full((1, 2), value))
        table.save(tmp_path)
        counts.append(len(list(tmp_path.rglob("*"))))
    same(gp.Table.load(tmp_path).lookup([1]), [[23, 23]])
    assert max(counts[12:]) <= max(counts[:12])


def test_keep_deletes_all_but_a_version_that_is_being_read(tmp_path):
    job = make("torch", [], {"t": gp.Table(2)})
    checkpoints = job.checkpoints(tmp_path, keep=2)

    def save(step):
        job.step(t=([1], np.ones((1, 2))))
        checkpoints.save(step)

    for step in range(5):
        save(step)
    assert checkpoints.steps == [3, 4]
    catalog = Catalog(Local(tmp_path))
    with catalog.manifests.pinned(catalog.versions()[0].file):
        save(5)
        assert len(gp.Table.load(tmp_path, "t", step=3)) == 1
    save(6)
    assert checkpoints.steps == [5, 6]
