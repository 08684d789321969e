"""Checkpoints with processes that are killed, and on a real object store."""

import json
import shutil
import signal

import pytest
from processes import PROGRAMS, ROOT, python, require

pytestmark = pytest.mark.slow


def beside_minio(folder, *arguments):
    minio = shutil.which("minio", path=ROOT / ".venv-minio" / "bin") or shutil.which("minio")
    require(minio, "MinIO (make minio)")
    return python(PROGRAMS / "with_minio.py", minio, folder, *arguments, isolated=True)


@pytest.mark.parametrize(("store", "ranks"), [("local", 1), ("local", 2), ("s3", 2)])
def test_every_confirmed_version_opens_whole_after_a_kill(tmp_path, store, ranks):
    program = PROGRAMS / "kill_versions.py"
    if store == "s3":
        done = beside_minio(tmp_path, program, "s3://runs/killed", ranks, tmp_path)
    else:
        done = python(program, tmp_path / "run", ranks, tmp_path, isolated=ranks > 1)
    result = json.loads(done.stdout)
    killed = [appeared for code, appeared in result["outcomes"] if code == -signal.SIGKILL]
    assert killed.count(0) > 8
    assert killed.count(1) > 0
    assert result["files"] < 90 * ranks  # What the killed saves left has been cleared away.


def test_on_an_object_store(tmp_path):
    tests = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/saving/test_checkpoints.py",
    ]
    assert "6 passed" in beside_minio(tmp_path, *tests, "-k", "s3 and not traced").stdout
