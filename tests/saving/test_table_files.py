"""gradpipe's own format, and the command."""

import errno
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
from bare import first_values, train
from busy_tables import ADAM, advance, busy_table
from processes import DATA, PROGRAMS, python
from rig import close, contents, make, same, zeros_table

import gradpipe as gp
from gradpipe._command import main
from gradpipe.saving import places
from gradpipe.saving.format import chunks
from gradpipe.saving.format.manifest import checksum

pytestmark = pytest.mark.usefixtures("small_chunks")


def options(manifest):
    return manifest["tables"]["table"]["options"]


def part(manifest):
    return manifest["tables"]["table"]["parts"][0]


def size(folder):
    return sum(file.stat().st_size for file in files_in(folder))


def files_in(folder):
    """Its chunks, and last its manifest."""
    return sorted(folder.glob("*/*"))


@pytest.mark.parametrize("strings", [False, True])
def test_incremental_saves_load_as_the_table_was(tmp_path, strings):
    table = busy_table(strings)
    for number in range(5):
        table.save(tmp_path, incremental=True)
        loaded = gp.Table.load(tmp_path)
        same(contents(loaded), contents(table))
        table = loaded if number % 2 else table
        before = table.keys()
        table.restrict(len(table) - 5)
        gone = np.setdiff1d(before, table.keys())
        table.upsert(gone[:2], np.ones((2, 4)))
        advance(table, strings)
    grown = size(tmp_path)
    table.save(tmp_path)
    assert size(tmp_path) < grown / 2
    same(contents(gp.Table.load(tmp_path)), contents(table))


def test_an_incremental_save_writes_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 20)
    table = gp.Table(32, seed=1)
    train(table, np.arange(20_000), formula=ADAM)
    table.save(tmp_path)
    full = size(tmp_path)
    train(table, np.arange(0, 20_000, 100), formula=ADAM)
    table.save(tmp_path, incremental=True)
    assert 0.01 < size(tmp_path) / full - 1 < 0.012


def test_an_incremental_save_over_another_checkpoint_is_a_full_one(tmp_path):
    table = busy_table()
    table.save(tmp_path / "a")
    advance(table)
    table.save(tmp_path / "b")
    table.save(tmp_path / "a", incremental=True)
    same(contents(gp.Table.load(tmp_path / "a")), contents(table))


def test_evaluation_changes_nothing(front):
    rig = make(front, [], {"t": gp.Table(2, max_rows=2)})
    rig.step(t=([1, 2], np.ones((2, 2))))
    before = contents(rig["t"])
    same(rig.read("t", [3, 4, 1], training=False), [[0, 0], [0, 0], rig.rows("t", [1])[0]])
    same(contents(rig["t"]), before)


def test_lfu_survives_saving_and_a_returning_id_is_fresh(front, tmp_path):
    rig = make(front, [], {"t": zeros_table(eviction="lfu")}, "Adam", 0.1)
    for ids in ([1], [1], [1, 2], [1, 2], [1, 2, 3]):
        rig.step(t=(ids, np.ones(len(ids))))
    rig["t"].save(tmp_path)
    table = gp.Table.load(tmp_path)
    assert table.restrict(2) == 1
    same(table.keys(), [1, 2])
    make(front, [], {"t": table}, "Adam", 0.0).step(t=([3], [2]))
    same(table.lookup([3]), [[0]])
    close(table.state([3])["m"], [[0.2]])


@pytest.mark.slow
@pytest.mark.parametrize("resumer", ["torch", "traced"])
def test_resuming_in_a_new_process_and_in_the_other_framework(framework, resumer, tmp_path):
    rig = make(framework, [], {"t": gp.Table(2, seed=1)}, "Adam", 0.1)
    for number in range(5):
        if number == 3:
            rig["t"].save(tmp_path)
        rig.step(t=([number, 0], np.ones((2, 2))))
    program = f"""
import sys, gradpipe as gp, rig
resumed = rig.make({resumer!r}, [], {{"t": gp.Table.load(sys.argv[1])}}, "Adam", 0.1)
for number in (3, 4):
    resumed.step(t=([number, 0], [[1, 1], [1, 1]]))
resumed["t"].save(sys.argv[1], incremental=True)
"""
    python("-c", program, tmp_path)
    if resumer == framework:
        same(contents(gp.Table.load(tmp_path)), contents(rig["t"]))
    close(gp.Table.load(tmp_path).lookup(range(5)), rig.rows("t", range(5)), rtol=1e-4)


@pytest.mark.slow
def test_a_killed_save_leaves_the_last_checkpoint_whole(tmp_path):
    outcomes = json.loads(python(PROGRAMS / "kill_saves.py", tmp_path).stdout)
    for kind in ("full", "incremental"):
        states = [state for _, state in outcomes[kind]]
        assert [code for code, _ in outcomes[kind]] == [-signal.SIGKILL] * (len(states) - 1) + [0]
        assert states == ["old"] * states.count("old") + ["new"] * states.count("new")
        assert states.count("old") > 10
        assert states.count("new") > 1


@pytest.mark.parametrize("incremental", [False, True])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch, incremental):
    table = busy_table()
    table.save(tmp_path)
    saved, files, write = contents(table), files_in(tmp_path), places.write_file
    advance(table)
    for room in range(0, 10**6, 700):
        left = [room]

        def limited(path, data, left=left):
            data = np.concatenate(data)
            write(path, [data[: max(left[0], 0)]])
            left[0] -= len(data)
            if left[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(places, "write_file", limited)
        try:
            table.save(tmp_path, incremental)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC
            assert "earlier versions are intact" in str(error)
        assert files_in(tmp_path) == files
        same(contents(gp.Table.load(tmp_path)), saved)
    assert room > 7000
    same(contents(gp.Table.load(tmp_path)), contents(table))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_damage_always_gives_a_clear_error(tmp_path, seed):
    rng, table = np.random.default_rng(seed), busy_table(strings=seed % 2)
    table.save(tmp_path)
    advance(table, strings=seed % 2)
    table.save(tmp_path, incremental=True)
    before, files = contents(table), files_in(tmp_path)
    for _ in range(100):
        file = files[-1] if rng.random() < 0.4 else files[rng.integers(len(files))]
        good = file.read_bytes()
        bad, at = bytearray(good), rng.integers(len(good))
        bad[at] ^= 1 << rng.integers(8)
        file.write_bytes([bad, good[:at], good + b"x", rng.bytes(len(good))][rng.integers(4)])
        if rng.random() < 0.1:
            file.unlink()
        cause = file.name if file.exists() or file != files[-1] else "no saved version"
        with pytest.raises((ValueError, FileNotFoundError), match=f"Cannot load .*{cause}"):
            table.restore(tmp_path)
        file.write_bytes(good)
    same(contents(table), before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=5), "Upgrade gradpipe"),
        (lambda m: m.update(format="other"), "not the manifest of a gradpipe checkpoint"),
        (lambda m: m["tables"]["table"].update(parts=7), "step-.*json"),
        (lambda m: options(m).update(dim=10**12), "dim is"),
        (lambda m: options(m).update(sketch_size=2**30), "sketch_size"),
        (
            lambda m: options(m).update(rule={"type": "os.system", "settings": {}}),
            "registered",
        ),
        (lambda m: part(m)["header"].update(rows=10**9), "more than its chunks hold"),
        (lambda m: part(m)["header"].update(rows=3), "its chunks hold 60"),
        (lambda m: part(m)["header"].update(slots=[]), "array 'state'"),
        (lambda m: part(m)["header"].update(clock=-1), "clock"),
        (lambda m: part(m)["chunks"][0].update(bytes=10**15), "out of range"),
        (lambda m: part(m)["chunks"][0].update(bytes=10**6), "cut short"),
        (lambda m: part(m)["chunks"][0].update(file="../other.safetensors"), "in its folder"),
    ],
)
def test_a_well_formed_but_wrong_manifest_is_refused(tmp_path, edit, message):
    busy_table().save(tmp_path)
    file = files_in(tmp_path)[-1]
    manifest = json.loads(file.read_text())
    edit(manifest)
    manifest["crc32"] = checksum(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        gp.Table.load(tmp_path)


def test_another_dim_is_refused(tmp_path):
    busy_table().save(tmp_path)
    table = zeros_table(3)
    table.upsert([1], [[1, 2, 3]])
    with pytest.raises(ValueError, match=r"\.json: its rows have dim 4, but this table has dim 3"):
        table.restore(tmp_path)
    same(table.lookup([1]), [[1, 2, 3]])


def test_saving_leaves_other_files_alone(tmp_path):
    (tmp_path / "chunks").mkdir()
    mine = [tmp_path / name for name in ("model.safetensors", "manifest.json", "chunks/1.txt")]
    for file in mine:
        file.write_text("mine")
    for _ in range(2):
        busy_table().save(tmp_path)
    assert [file.read_text() for file in mine] == ["mine"] * 3
    same(contents(gp.Table.load(tmp_path)), contents(busy_table()))


def test_a_save_replaces_a_folder_of_release_0_1(tmp_path):
    folder = shutil.copytree(DATA / "version1" / "integers", tmp_path / "table")
    table = gp.Table.load(folder)
    table.remove(table.keys()[:1])
    table.save(folder, incremental=True)
    same(contents(gp.Table.load(folder)), contents(table))
    assert sorted(os.listdir(folder)) == [".gradpipe.lock", "chunks", "versions"]


def test_any_table_of_any_version_of_a_model_loads(framework, tmp_path):
    rig = make(framework, [], {"t": gp.Table(2, seed=1, max_rows=9), "u": gp.Table(3)}, "Adam", 0.1)
    checkpoints, saved = rig.checkpoints(tmp_path), []
    for step in range(2):
        rig.step(t=([step, 7], np.ones((2, 2))), u=([1], np.ones((1, 3))))
        checkpoints.save(step)
        saved.append(contents(rig["t"]))
    with pytest.raises(ValueError, match="has the tables") as refusal:
        gp.Table.load(tmp_path)
    name, _ = re.findall(r"'(.*?)'", str(refusal.value))
    same(contents(gp.Table.load(tmp_path, name)), saved[1])
    same(contents(gp.Table.load(tmp_path, name, step=0)), saved[0])
    assert gp.Table.load(tmp_path, name).options.max_rows == 9
    with pytest.raises(FileExistsError, match="versions of a Checkpoints"):
        rig["t"].save(tmp_path)
    assert checkpoints.steps == [0, 1]


def test_a_table_is_saved_to_a_url(tmp_path):
    table, url = busy_table(), f"memory://{tmp_path.name}/table"
    for _ in range(2):
        advance(table)
        table.save(url, incremental=True)
        same(contents(gp.Table.load(url)), contents(table))


def test_functions_are_not_saved(tmp_path):
    gp.Table(2, rule=gp.rules.SGD(lambda updates: 1)).save(tmp_path)
    with pytest.raises(ValueError, match=r"rule.lr was a function.* Pass rule="):
        gp.Table.load(tmp_path)
    assert gp.Table.load(tmp_path, rule=gp.rules.SGD(1)).dim == 2


@pytest.mark.parametrize("kind", ["integers", "strings"])
def test_version_1_opens_for_good(kind):
    """The folders hold a full save and an incremental one. Never write them again."""
    expected = json.loads((DATA / "version1" / f"{kind}.json").read_text())
    table = gp.Table.load(DATA / "version1" / kind)
    assert table.keys().tolist() == expected["keys"]
    same(table.lookup(expected["keys"]), np.float32(expected["rows"]))
    same(table.state(expected["keys"]), {name: np.float32(expected[name]) for name in "mv"})
    same(first_values(table, expected["absent"]), np.float32(expected["first values"]))
    train(table, expected["absent"], formula=ADAM)  # One of them has been seen once before.
    assert table.keys().tolist() == expected["keys afterwards"]


def test_inspect_and_export(tmp_path, capsys):
    table = busy_table(strings=True)
    table.save(tmp_path / "table")
    assert main(["inspect", str(tmp_path / "table")]) == 0
    facts = {line[:16].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["rows"], facts["ids"], facts["optimizer state"]) == ("60", "string", "m, v")
    assert main(["export", str(tmp_path / "table"), str(tmp_path / "out.npz")]) == 0
    with np.load(tmp_path / "out.npz") as exported:
        same(exported["ids"], table.keys())
        same(exported["rows"], table.lookup(table.keys()))
    chunk = next((tmp_path / "table").glob("chunks/*-0.safetensors"))
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert main(["inspect", str(tmp_path / "table")]) == 1
    assert f"{chunk.name}: its checksum is wrong" in capsys.readouterr().err


@pytest.mark.slow
def test_a_chain_of_increments_compacts_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16 << 20)
    table, rng, sizes = gp.Table(20, seed=1), np.random.default_rng(0), []
    train(table, np.arange(4000), formula=ADAM)
    for count in [1] * 60 + [300] * 60:
        train(table, rng.integers(4000, size=count), formula=ADAM)
        table.save(tmp_path, incremental=True)
        sizes.append(size(tmp_path))
        assert len(files_in(tmp_path)) < 24
    assert max(sizes) < 2.1 * sizes[0]
    assert sum(np.diff(sizes) < 0) < 10
    same(contents(gp.Table.load(tmp_path)), contents(table))


def test_loading_only_the_rows(tmp_path):
    table = gp.Table(4, rule=gp.rules.Adam(lambda step: 0.1))
    table.apply_gradients(["a", "b"], np.ones((2, 4)))
    table.save(tmp_path)
    rows = gp.Table.load(tmp_path, state=False)
    same(rows.lookup(["a", "b"]), table.lookup(["a", "b"]))
    assert rows.state(["a"]) == {}
    rows.save(tmp_path, incremental=True)  # It cannot build on chunks that have state.
    assert gp.Table.load(tmp_path).state(["a"]) == {}
