"""Running programs and servers for tests: on the loopback interface only, and with time limits."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
SUPPORT = ROOT / "tests" / "support"
DATA = ROOT / "tests" / "data"
# The first line of a program that must run where gradpipe cannot be imported.
WITHOUT_GRADPIPE = "import sys, json; sys.modules['gradpipe'] = None\n"


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def python(*arguments, timeout=300, env=None, isolated=False, check=True, cwd=None):
    """Run Python, and end all that it started. ``isolated`` gives it only a loopback interface,
    and mounts of its own."""
    command = [sys.executable, *map(str, arguments)]
    if isolated:
        unshare = ["unshare", "-nm" if os.geteuid() == 0 else "-rnm"]
        works = shutil.which("unshare") and subprocess.run([*unshare, "true"]).returncode == 0
        require(works, "A network namespace (unshare -n)")
        command = [*unshare, sys.executable, str(PROGRAMS / "loopback.py"), *command]
    paths = os.pathsep.join([str(ROOT / "src"), str(SUPPORT)])
    environment = {**os.environ, "PYTHONPATH": paths, **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=environment, cwd=cwd, start_new_session=True, **pipes
    ) as child:
        try:
            out, err = child.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    assert not check or child.returncode == 0, out[-3000:] + err[-6000:]
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def redis_server(folder, port=None, more=()):
    """Yields the URL and the process."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    require(program, "redis-server")
    port = port or free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(folder)]
    with subprocess.Popen([program, *options, *more], stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                time.sleep(0.05)
            yield f"redis://127.0.0.1:{port}/0", server
        finally:
            server.kill()
