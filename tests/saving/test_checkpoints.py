"""Checkpoints in both front ends: resuming, rolling back, following and failing."""

import errno
import json
import os
import shutil
import threading
import uuid

import numpy as np
import pytest
from bare import inside
from processes import python
from rig import contents, make, same
from versioned_jobs import full_after, job, served, train, whole

import gradpipe as gp
from gradpipe._command import main
from gradpipe.saving import places
from gradpipe.saving import progress as _progress
from gradpipe.saving.format import chunks

S3 = ["s3"] * ("MINIO_FOR_TESTS" in os.environ)  # See test_checkpoints_apart.py.


@pytest.fixture(params=["local", "memory", *S3])
def path(request, tmp_path):
    return tmp_path if request.param == "local" else f"{request.param}://runs/{uuid.uuid4().hex}"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1024)


def files(folder):
    return {file.name: file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def test_resuming_from_any_version_equals_not_stopping(framework, path, small_chunks):
    rig = job(framework)
    checkpoints = rig.checkpoints(path)
    assert checkpoints.restore() is None
    for step in range(1, 8):
        train(rig, [step])
        checkpoints.save(step, wait=step % 2 == 0)
    train(rig, range(8, 12))
    checkpoints.wait()
    assert checkpoints.steps == [5, 6, 7]
    for step in (None, 6, 5):  # 5 and 7 are in the middle of a window.
        start = (other := job(framework)).checkpoints(path).restore(step)
        assert start == (step or 7)
        same(whole(train(other, range(start + 1, 12))), whole(rig))


def test_rolling_back_starts_a_new_line(framework, path):
    rig, server = job(framework), job(framework)
    checkpoints, live = rig.checkpoints(path), server.checkpoints(path, serving=True)
    for step in (10, 20, 30):
        train(rig, range(step - 10, step))
        checkpoints.save(step)
    assert (live.restore(), checkpoints.restore(10)) == (30, 10)
    for step in (15, 20):
        train(rig, range(100 + step, 104 + step))
        checkpoints.save(step)
        assert live.restore() == step
        same(served(server), served(rig))
    assert checkpoints.steps == [30, 15, 20]
    with pytest.raises(FileNotFoundError, match=r"no step 10. Pass one of \[30, 15, 20\]"):
        checkpoints.restore(10)
    assert live.restore(30) == 30
    same(served(server), served(train(job(framework), range(30))))


def large(front="torch"):
    parts = {"frozen": np.ones(100_000), "w": [0.0], "t": gp.Table(32, seed=0)}
    rig = make(front, [], parts, "Adam")
    rig.step(t=(np.arange(20_000), np.ones((20_000, 32))))
    return rig


def change(rig, start):
    rig.step(w=[1], t=(np.arange(start, 20_000, 100), np.ones((200, 32))))


def test_only_what_changed_is_written_to_each_of_two_places(framework, tmp_path):
    rig = large(framework)
    both = {folder: rig.checkpoints(folder) for folder in (tmp_path / "a", tmp_path / "b")}
    for step in range(4):
        for folder, checkpoints in both.items():
            before = files(folder)
            change(rig, step)
            checkpoints.save(step)
            new = sum(size for name, size in files(folder).items() if name not in before)
            if step:  # The other place's save has also changed 1%, of the same rows or others.
                assert 80_000 < new < 180_000
    (other := large(framework)).checkpoints(tmp_path / "b").restore()
    same(whole(other), whole(rig))


def test_the_folder_stays_bounded_and_a_follower_never_reloads(tmp_path):
    rig, server, sizes = large(), large(), []
    checkpoints, live = (
        rig.checkpoints(tmp_path, keep=2),
        server.checkpoints(tmp_path, serving=True),
    )
    checkpoints.save(0)
    live.restore()
    head = (table := inside(server["t"])).head
    for step in range(1, 40):
        ids = np.random.default_rng(step).integers(21_000, size=2000)
        rig.step(t=(ids, np.ones((2000, 32))))
        rig["t"].restrict(len(rig["t"]) - 50)
        checkpoints.save(step, wait=False)
        checkpoints.wait()
        sizes.append(sum(files(tmp_path).values()))
        if step % 2:
            assert live.restore() == step
            same(server["t"].keys(), ids := rig["t"].keys())
            same(server["t"].lookup(ids), rig["t"].lookup(ids))
    assert table.head is head
    assert server["t"].state([1]) == {}
    assert max(sizes) < 3.3 * sizes[0]
    assert 2 <= sum(np.diff(sizes) < -sizes[0] / 2) <= 4


def test_following(framework, path, small_chunks):
    rig, server = job(framework), job(framework)
    checkpoints, live = rig.checkpoints(path), server.checkpoints(path, serving=True)
    for step in range(1, 16):
        train(rig, [2 * step, 2 * step + 1])
        rig["large"].upsert([1000 + step], np.full((1, 3), step))
        rig["large"].restrict(299)
        if step % 6 == 0:
            rig["large"].remove([step, 999 + step])
        checkpoints.save(step)
        if step == 5:  # What the server changes itself is undone.
            server["large"].remove([299])
        if step not in (3, 7, 8, 9, 10):  # It falls behind `keep` too.
            assert live.restore() == live.restore() == step
            same(served(server), served(rig))
            assert server["items"].state([1]) == {}


def test_lookups_beside_a_follower_see_whole_rows(tmp_path):
    rig, server = (make("torch", [], {"t": gp.Table(64, initializer=0.0)}) for _ in range(2))
    rig["t"].upsert(range(60_000), np.zeros((60_000, 64)))
    checkpoints, live = rig.checkpoints(tmp_path), server.checkpoints(tmp_path, serving=True)
    checkpoints.save(0)
    live.restore()
    seen, stop, ids = [], threading.Event(), np.arange(0, 20_000, 50)

    def look():
        while not stop.is_set():
            rows = server["t"].lookup(ids)
            seen.append((np.ptp(rows, axis=1).max(), rows.min(), rows.max()))

    (thread := threading.Thread(target=look)).start()
    for step in range(1, 12):
        rig["t"].restrict(50_000)  # Those that are read are back before the save.
        rig["t"].upsert(range(20_000), np.full((20_000, 64), step))
        checkpoints.save(step)
        live.restore()
    stop.set()
    thread.join()
    torn, lowest, highest = np.transpose(seen)
    assert not torn.any()
    assert (np.diff(lowest) >= 0).all()
    same(lowest, highest)
    assert len(set(lowest)) > 3


@pytest.mark.parametrize("seed", range(3))
def test_a_version_holds_the_state_at_the_call(tmp_path, monkeypatch, request, small_chunks, seed):
    """The writer may take one step between any two changes, and the table must not wait for it."""
    rig, rng, turns = (
        train(job(window=1), range(6)),
        np.random.default_rng(seed),
        threading.Semaphore(0),
    )
    checkpoints, write = rig.checkpoints(tmp_path), places.write_file
    monkeypatch.setattr(places, "write_file", lambda *a: (turns.acquire(), write(*a)))
    request.addfinalizer(lambda: turns.release(10_000))
    monkeypatch.setattr("gradpipe.engine.snapshots.frozen_rows._LONGEST_WAIT", 0)
    edits = [
        lambda: train(rig, [int(rng.integers(999))]),
        lambda: train(rig, [int(rng.integers(999))]),
        lambda: rig["words"].remove(rig["words"].keys()[::3]),
        lambda: rig["words"].upsert(
            [f"new {n}" for n in rng.integers(999, size=50)], np.ones((50, 2))
        ),
        lambda: rig["large"].upsert(rng.integers(400, size=40), rng.random((40, 3))),
        lambda: rig["large"].restrict(len(rig["large"]) - 10),
    ]
    for step in range(6):
        expected = whole(rig)
        checkpoints.save(step, wait=False)
        for edit in rng.choice(edits, 15):
            edit()
            turns.release(1) if rng.random() < 0.5 else None
        if step == 4:
            rig.model.large.reset_parameters()
            rig["large"].upsert(range(300), np.ones((300, 3)))
        turns.release(10_000)
        checkpoints.wait()
        while turns.acquire(False):
            pass
        (other := job(window=1)).checkpoints(tmp_path).restore()
        same(whole(other), expected)


def test_a_background_save_makes_no_copy_of_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 40_000)
    rig, backlogs, write = large(), [], places.write_file
    watched, table = gp.engine.contents.WATCHED, inside(rig["t"])
    monkeypatch.setattr(places, "write_file", lambda *a: (threading.Event().wait(0.02), write(*a)))
    expected, checkpoints = contents(rig["t"]), rig.checkpoints(tmp_path)
    checkpoints.save(1, wait=False)
    for start in range(100):
        change(rig, start)
        backlogs += [capture.backlog for capture in watched.get(table, ())]
    checkpoints.restore()
    assert 200 <= max(backlogs) <= 600
    same(contents(rig["t"]), expected)
    assert not watched


@pytest.mark.parametrize("wait", [True, False])
def test_a_full_disk_costs_only_that_version(tmp_path, monkeypatch, small_chunks, wait):
    rig = train(job(), range(4))
    (checkpoints := rig.checkpoints(tmp_path, keep=1)).save(4)
    saved, before = served(rig), files(tmp_path)
    for room in range(0, 10**6, 1500):
        train(rig, [room])
        full_after(monkeypatch, room)
        try:
            checkpoints.save(5, wait=wait)
            checkpoints.restore()
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC
            assert "Cannot save step 5" in str(error)
        server = job()
        assert server.checkpoints(tmp_path, serving=True).restore() == 4
        same(served(server), saved)
        assert {n: s for n, s in files(tmp_path).items() if n in before} == before
    assert room > 10_000
    steps = [*range(4), *range(0, room + 1, 1500)]
    same(whole(rig), whole(train(job(), steps)))


@pytest.mark.parametrize("fails", [False, True])
def test_the_last_save_ends_at_exit(tmp_path, fails):
    program = f"""import sys, time, versioned_jobs as t
write = t.places.write_file
t.places.write_file = lambda *a: (time.sleep(0.3), write(*a) if {not fails} else open("/", "w"))
t.job().checkpoints(sys.argv[1]).save(1, wait=False)"""
    done = python("-c", program, tmp_path, check=False)
    assert (done.returncode, "Cannot save step 1" in done.stderr) == (fails, fails), done.stderr
    assert job().checkpoints(tmp_path).steps == [1] * (not fails)


@pytest.mark.parametrize("serving", [False, True])
def test_damage_is_refused_by_name_and_changes_nothing(tmp_path, serving):
    rig, other, folder = train(job(), range(5)), job(), tmp_path / "run"
    (checkpoints := rig.checkpoints(folder)).save(5)
    (reader := other.checkpoints(folder, serving=serving)).restore()
    before, known = whole(other), files(folder)
    train(rig, range(5, 7))
    checkpoints.save(7)
    refused = 0
    for file in [file for file in folder.rglob("*.*") if file.name not in known]:
        data = file.read_bytes()
        for damage in (data[:-3], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], None):
            if damage is None and file.suffix == ".json":
                continue
            file.unlink() if damage is None else file.write_bytes(damage)
            try:
                reader.restore()
                assert serving  # It has no use for the optimizer's state, or for counts.
                same(served(other), served(rig))
                reader.restore(5)
            except ValueError as error:
                assert "Step 7" in str(error)
                assert file.name in str(error)
                refused += 1
            same(whole(other), before)
        file.write_bytes(data)
    assert refused >= 14
    assert reader.restore() == 7


def test_a_save_over_lost_chunks_writes_them_again(tmp_path):
    rig = train(job(), range(5))
    (checkpoints := rig.checkpoints(tmp_path)).save(5)
    shutil.rmtree(tmp_path / "chunks")
    checkpoints.save(6)
    (other := job()).checkpoints(tmp_path).restore()
    same(whole(other), whole(rig))


@pytest.mark.parametrize("unreadable", [1, 2])
def test_a_version_whose_manifest_cannot_be_read_keeps_its_chunks(tmp_path, unreadable):
    """The manifest may yet be mended, or be of a later release."""
    rig, states = job(), {}
    checkpoints = rig.checkpoints(tmp_path)
    for step in (1, 2):
        states[step] = whole(train(rig, range(4 * step, 4 * step + 4)))
        checkpoints.save(step)
    (manifest,) = (tmp_path / "versions").glob(f"*-step-{unreadable}.json")
    text = manifest.read_bytes()
    manifest.write_bytes(text[:-5])
    job().checkpoints(tmp_path, overwrite=True).save(3)
    manifest.write_bytes(text)
    for step, state in states.items():
        restored = job()
        restored.checkpoints(tmp_path).restore(step)
        same(whole(restored), state)


def test_a_slow_reader_gets_a_whole_version(path, monkeypatch):
    rig, server, states = job(), job(), {}
    checkpoints = rig.checkpoints(path, keep=1)
    kind = places.Remote if isinstance(path, str) else places.Local
    read = kind.read

    def save(step):
        train(rig, [2 * step, 2 * step + 1])
        states[step] = served(rig)
        checkpoints.save(step)

    def overtaken(place, name):
        if name.endswith("safetensors") and len(states) == 1:
            saver.append(threading.Thread(target=lambda: [save(2), save(3)]))
            saver[0].start()
            saver[0].join()
        return read(place, name)

    save(1)
    saver = []
    monkeypatch.setattr(kind, "read", overtaken)
    step = server.checkpoints(path, serving=True).restore()
    assert step == (3 if isinstance(path, str) else 1)  # Without locks, it starts again.
    same(served(server), states[step])
    save(4)
    assert len((places.place_of(path) / "versions").sizes()) == 1


def test_a_model_that_does_not_fit_is_refused_whole(framework, tmp_path):
    def model(**parts):
        rig = make(framework, [], parts, "Adam")
        rig["t"].upsert([1], np.ones((1, rig["t"].dim)))
        return rig

    saved = model(w=[1.0], t=gp.Table(2), u=gp.Table(2))
    saved.step(w=[1], t=([5], [1, 1]))
    saved.checkpoints(tmp_path).save(1)
    shared = gp.Table(2)
    for message, parts in {
        "with shape": {"w": [0.0, 0.0], "t": gp.Table(2), "u": gp.Table(2)},
        "dim=2": {"w": [0.0], "t": gp.Table(2), "u": gp.Table(3)},
        "'v' is new": {"w": [0.0], "t": gp.Table(2), "u": gp.Table(2), "v": gp.Table(2)},
        "'u' is missing": {"w": [0.0], "t": gp.Table(2)},
        "tables of their own": {"w": [0.0], "t": shared, "u": shared},
    }.items():
        before = (rig := model(**parts)).everything()
        with pytest.raises(ValueError, match=message):
            rig.checkpoints(tmp_path).restore()
        same(rig.everything(), before)
    tower = model(t=gp.Table(2))  # A server may have only a part.
    tower.checkpoints(tmp_path, serving=True).restore(partial=True)
    same(tower["t"].keys(), [1, 5])


def test_a_version_without_an_optimizer_cannot_be_resumed(framework, tmp_path):
    saved, rig = train(job(framework), range(4)), train(job(framework), [9])
    saved.checkpoints(tmp_path, serving=True).save(4)
    before = rig.everything()
    with pytest.raises(ValueError, match="saved without optimizer="):
        rig.checkpoints(tmp_path).restore()
    same(rig.everything(), before)
    rig.checkpoints(tmp_path, serving=True).restore()
    same(served(rig), served(saved))
    rig.checkpoints(tmp_path).save(5)


def test_a_held_gradient_is_never_dropped(framework, tmp_path):
    saved = make(framework, [gp.Accumulate(2)], {"w": [0.0], "old": [0.0]})
    other = make(framework, [gp.Accumulate(2)], {"w": [0.0]})
    for _ in range(2):
        other.step(w=[1])
    saved.step(w=[1], old=[1])
    with pytest.raises(ValueError, match=r"holds gradients for|'old.weight' is missing"):
        if framework == "torch":
            other.optimizer.load_state_dict(saved.optimizer.state_dict())
        else:
            other.optimizer.saved_state.load(saved.optimizer.saved_state.save())
    assert other.optimizer.updates == 1


def test_wrong_arguments(tmp_path):
    rig = job()
    for step in (-1, 1.5, "3", True):
        with pytest.raises((ValueError, TypeError), match="step"):
            rig.checkpoints(tmp_path).save(step)
    with pytest.raises(ValueError, match="keep"):
        rig.checkpoints(tmp_path, keep=0)
    with pytest.raises(ValueError, match="nowhere"):
        rig.checkpoints("nowhere://run")
    rig.checkpoints(tmp_path / "rows", serving=True).save(np.int64(3))
    rig["items"].save(tmp_path / "table")
    with pytest.raises(ValueError, match=r"Table\.load"):
        rig.checkpoints(tmp_path / "table").restore()


def test_the_command(path, tmp_path, capsys, monkeypatch):
    rig = job()
    checkpoints, out = rig.checkpoints(path), str(tmp_path / "rows.npz")
    for step in (4, 8):
        train(rig, range(step - 4, step))
        checkpoints.save(step)
    monkeypatch.setattr(_progress, "DELAY", 0)
    assert main(["inspect", str(path)]) == 0
    shown = capsys.readouterr()
    lines = [line.split() for line in shown.out.splitlines()]
    assert [(line[0], line[-1]) for line in lines[1:3]] == [("4", "verified"), ("8", "verified")]
    assert ["words", str(len(rig["words"])), "2", "string", "m,", "v", "1"] in [
        x[:7] for x in lines
    ]
    assert "Verifying: " in shown.err
    assert main(["export", str(path), out]) == 1
    assert "Name one of them, with table= or --table" in capsys.readouterr().err
    assert main(["export", str(path), out, "--table", "items", "--step", "8"]) == 0
    same(dict(np.load(out)), served(rig)["items"])
    chunks = places.place_of(path) / "chunks"
    chunks.delete([lost := max(chunks.sizes())])
    assert main(["inspect", str(path)]) == 1
    shown = capsys.readouterr()
    assert (shown.out.count("DAMAGED"), lost in shown.err) == (1, True)


if S3:

    def test_s3_with_options_wrong_keys_and_at_exit():
        options, rig = json.loads(os.environ["FSSPEC_S3"]), job()
        for url, own, error in (
            ("s3://runs/refused", {**options, "secret": "wrong"}, PermissionError),
            ("s3://absent/run", options, OSError),
        ):
            with pytest.raises(error):
                rig.checkpoints(url, storage_options=own).save(1)
        program = (
            "import versioned_jobs as t; t.job().checkpoints('s3://runs/a').save(1, wait=False)"
        )
        python("-c", program)
        assert rig.checkpoints("s3://runs/a", storage_options=options).restore() == 1
