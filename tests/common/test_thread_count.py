"""The number of kernel threads, on a host that seems to have 192 cores."""

import builtins
import io
import os

import joblib  # noqa: F401  It must be loaded before the host is mocked.
import pytest

import gradpipe as gp
from gradpipe.common.thread_count import thread_count
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS

QUOTA = "/sys/fs/cgroup/cpu.max"


@pytest.fixture
def host(monkeypatch):
    def set_up(quota="max", **variables):
        exists, real_open = os.path.exists, open
        monkeypatch.setattr(os, "cpu_count", lambda: 192)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(192), raising=False)
        monkeypatch.setattr(
            os.path,
            "exists",
            lambda path: path == QUOTA or ("cgroup" not in str(path) and exists(path)),
        )
        monkeypatch.setattr(
            builtins,
            "open",
            lambda path, *a, **k: (
                io.StringIO(f"{quota} 100000") if path == QUOTA else real_open(path, *a, **k)
            ),
        )
        for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        gp.set_num_threads(None)

    yield set_up
    gp.set_num_threads(None)


@pytest.mark.skipif(os.name != "posix", reason="Windows has other limits")
@pytest.mark.parametrize(
    ("limits", "alone", "beside_eight"),
    [
        ({}, 192, 8),
        ({"quota": 200_000}, 2, 2),
        ({"OMP_NUM_THREADS": " 4,2"}, 4, 8),
        ({"NUMBA_NUM_THREADS": "3"}, 3, 3),
        ({"OMP_NUM_THREADS": "", "NUMBA_NUM_THREADS": "0"}, 192, 8),
    ],
)
def test_the_default_respects_every_limit(host, limits, alone, beside_eight):
    host(**limits)
    assert (thread_count(), thread_count(8)) == (alone, beside_eight)


def test_the_setting_goes_before_all_else(host):
    host(OMP_NUM_THREADS="2")
    gp.set_num_threads(1)
    assert thread_count(8) == 1
    assert DEFAULT_THREADS.team(2**30) is DEFAULT_THREADS.team(0)
    with pytest.raises(ValueError, match="count"):
        gp.set_num_threads(0)
