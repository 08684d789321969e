"""The compiled kernels on disk, which processes share."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import python

# Saving the index is slowed, so that without a lock both give their code the same file's name.
PROGRAM = """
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


NOTICE = """
import io, sys, numpy as np
from gradpipe.kernels.runtime.jit import kernel

class Terminal(io.StringIO):
    def isatty(self):
        return sys.argv[1] == "terminal"

@kernel
def first(values):
    return values[0]

sys.stderr = Terminal()
first(np.zeros(1)), first(np.zeros(1, int))
print(sys.stderr.getvalue().count("gradpipe warm"))
"""


@pytest.mark.slow
def test_only_a_terminal_is_told_of_a_compilation_and_only_once(tmp_path):
    def notices(cache, stream):
        env = {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        return int(python(tmp_path / "program.py", stream, env=env).stdout)

    (tmp_path / "program.py").write_text(NOTICE)
    assert [notices("a", "terminal"), notices("a", "terminal"), notices("b", "file")] == [1, 0, 0]


AFTER_WARMING = """
import sys, numba, pyarrow, torch, gradpipe as gp, gradpipe.torch as gt
from gradpipe._command import main
from gradpipe.kernels.runtime import jit

def in_use():
    modules = [module for name, module in sys.modules.items() if name.startswith("gradpipe.")]
    values = [value for module in modules for value in vars(module).values()]
    kernels = [value for value in values if isinstance(value, numba.core.dispatcher.Dispatcher)]
    called = [k for k in kernels if k.targetoptions.get("nogil")]
    return {(k, s) for k in called for s in k.signatures} | set(jit._natives)

assert main(["warm", "--dim", "8"]) == 0
warm = in_use()
tags = gp.Field(8, combiner="mean", separator=" ")
user = gp.Field(5, min_count=2, max_rows=2, default_row=True)
for kind in (torch.optim.AdamW, torch.optim.RMSprop):
    layer = gt.DynamicFeatures({"user": user, "tags": tags, "item": gp.Field(8, padding_id=0)})
    processors = [gp.ValueClip(0.1), gp.Accumulate(2), gp.AdaptiveClip(0.1), gp.GlobalNormClip(1)]
    optimizer = gt.Optimizer(kind(layer.parameters()), processors, model=layer)
    for step in range(8):
        frame = {"user": ["a", f"u{step // 4}", None], "tags": ["a b", "", "c"], "item": [0, 1, 2]}
        layer(pyarrow.table(frame) if step % 2 else frame).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
assert in_use() == warm, in_use() - warm
"""


@pytest.mark.slow
def test_after_warming_a_model_needs_no_further_kernel():
    assert "cached in" in python("-c", AFTER_WARMING).stdout
