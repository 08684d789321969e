"""The compiled kernels on disk, which processes share."""

from concurrent.futures import ThreadPoolExecutor

from processes import python

# Saving the index is slowed, so that without a lock both give their code the same file's name.
PROGRAM = """
import pytest
import sys, time
import numpy as np
from numba.core.caching import IndexDataCacheFile as Index
from gradpipe.kernels.runtime.jit import kernel

save = Index._save_index
Index._save_index = lambda *arguments: (time.sleep(1.5), save(*arguments))

@kernel
def first(values):
    return values[0]

print([first(np.array([7], kind)) for kind in sys.argv[1:]], len(first.stats.cache_misses))
"""


def test_cold_processes_compile_at_once_and_a_damaged_cache_mends(tmp_path):
    def run(*kinds):
        cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return python(tmp_path / "program.py", *kinds, env=cache).stdout.strip()

    (tmp_path / "program.py").write_text(PROGRAM)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, ["int8", "float64"])) == ["[7] 1", "[7.0] 1"]
    assert run("int8", "float64") == "[7, 7.0] 0"
    for file in tmp_path.rglob("*.nb[ic]"):
        file.write_bytes(file.read_bytes()[:40])
    assert [run("int8"), run("int8")] == ["[7] 1", "[7] 0"]
