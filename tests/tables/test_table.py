"""The table on its own, against a plain dict."""

import copy
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from bare import first_values, train
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from processes import ROOT, python
from rig import close, contents, same, zeros_table

import gradpipe as gp
from gradpipe.ids import arena
from gradpipe.ids import keys as id_module
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim import formulas


def tie_break(key):
    """SplitMix64's finaliser, as a signed number."""
    x = (id_module.string_hash(key.encode()) if isinstance(key, str) else key) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return ((x ^ x >> 31) + 2**63) % 2**64 - 2**63


NUMBERS = st.lists(st.integers(-40, 40) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=40)


class TableAgainstDict(RuleBasedStateMachine):
    """Rows are [value, momentum, last update, score]."""

    @initialize(
        strings=st.booleans(),
        eviction=st.sampled_from(["lru", "lfu"]),
        max_rows=st.none() | st.integers(1, 30),
        ttl=st.none() | st.integers(1, 5),
    )
    def create(self, strings, **options):
        self.table, self.options = zeros_table(17, **options), options
        self.rows, self.clock, self.floor = {}, 0, 0
        self.keys = lambda numbers: [f"é{n}\0" for n in numbers] if strings else numbers

    def evict(self, limit):
        by = 3 if self.options["eviction"] == "lfu" else 2
        order = sorted(self.rows, key=lambda key: (self.rows[key][by], tie_break(key)))
        for key in order[: max(len(order) - limit, 0)]:
            self.floor = max(self.floor, self.rows.pop(key)[3])

    @rule(numbers=NUMBERS, value=st.integers(-9, 9))
    def upsert(self, numbers, value):
        self.table.upsert(self.keys(numbers), np.full((len(numbers), 17), value))
        for key in self.keys(numbers):
            row = self.rows.setdefault(key, [0, 0, 0, self.floor + 1])
            row[0], row[2] = value, self.clock

    @rule(numbers=NUMBERS)
    def update(self, numbers):
        keys = self.keys(numbers)
        train(self.table, keys, formula=formulas.sgd(1.0, momentum=1.0))
        self.clock += 1
        for key in set(keys):
            value, momentum, _, score = self.rows.get(key, [0, 0, 0, self.floor])
            momentum += keys.count(key)
            self.rows[key] = [value - momentum, momentum, self.clock, score + 1]
        ttl = self.options["ttl"] or np.inf
        self.rows = {key: row for key, row in self.rows.items() if self.clock - row[2] < ttl}
        self.evict(self.options["max_rows"] or len(self.rows))

    @rule(numbers=NUMBERS)
    def remove(self, numbers):
        removed = [self.rows.pop(key) for key in self.keys(numbers) if key in self.rows]
        assert self.table.remove(self.keys(numbers)) == len(removed)

    @rule(limit=st.integers(0, 30))
    def restrict(self, limit):
        self.table.restrict(limit)
        self.evict(limit)

    @rule()
    def duplicate(self):
        self.table = copy.deepcopy(self.table)

    @invariant()
    def agrees(self):
        keys = sorted(self.rows)
        assert self.table.keys().tolist() == keys
        assert len(self.table) == len(keys)
        probes = self.keys(list(range(-41, 42, 3)))
        assert [key in self.table for key in probes] == [key in self.rows for key in probes]
        expected = np.array([self.rows.get(key, [0] * 4) for key in keys + probes])
        same(self.table.lookup(keys + probes), expected[:, :1].repeat(17, 1))
        same(self.table.state(keys + probes).get("momentum", 0), expected[:, 1:2].repeat(17, 1))


TestTableAgainstDict = TableAgainstDict.TestCase
TestTableAgainstDict.settings = settings(max_examples=60, stateful_step_count=30)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 8, 17, 64, 250])
def test_kernels_match_numpy_on_any_number_of_threads(dim):
    rng = np.random.default_rng(dim)
    count = 2_000_000 // (dim + 16)
    ids = rng.zipf(1.1, count) % 50_000
    offsets = np.sort(np.r_[0, rng.integers(count, size=count // 3), count])
    grads = rng.normal(size=(len(offsets) - 1, dim)).astype(np.float32)
    results = []
    for threads in (1, 2, 5):
        table, team = gp.Table(dim, seed=1, min_count=1), Threads(lambda n=threads: n)
        start = first_values(table, np.arange(50_000))
        read = train(table, ids, grads, threads=team, offsets=offsets)
        after = first_values(table, np.arange(50_000))
        train(table, ids[::-1], grads * 1e9, formulas.adam(0.1, 0.9, 0.99, eps=1e-8), team, offsets)
        results.append({"read": read, "after": after, **contents(table)})
    bags = np.repeat(np.arange(len(grads)), np.diff(offsets))
    sums, expected = np.zeros(grads.shape), start.astype(np.float64)
    np.add.at(sums, bags, start[ids])
    np.subtract.at(expected, ids, grads[bags])
    close(results[0]["read"], sums)
    close(results[0]["after"], expected, rtol=1e-4, atol=2e-3)
    same(results[1], results[0])
    same(results[2], results[0])


@pytest.mark.parametrize("dim", range(1, 34))
def test_rows_that_end_inside_a_vector_match_numpy(dim):
    rng = np.random.default_rng(dim)
    table, rows = gp.Table(dim), rng.normal(size=(300, dim)).astype(np.float32)
    table.upsert(np.arange(300), rows)
    rows, squares = rows.astype(np.float64), np.full(rows.shape, 0.5)
    for _ in range(2):
        ids, grads = rng.integers(300, size=400), rng.normal(size=(400, dim)).astype(np.float32)
        close(train(table, ids, grads, formulas.adagrad(0.1, initial=0.5)), rows[ids])
        sums = np.zeros(rows.shape)
        np.add.at(sums, ids, grads)
        squares += sums**2
        rows -= 0.1 * sums / np.sqrt(squares)
    close(first_values(table, np.arange(300)), rows)


def test_callers_that_find_the_threads_busy_work_alone():
    team, ids = Threads(lambda: 4), np.arange(30_000)

    def job(value):
        table = zeros_table(32)
        for _ in range(10):
            train(table, ids, value, threads=team)
        return (table.lookup(ids) == -10 * value).all()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(job, range(8)))


@pytest.mark.slow
def test_the_kernels_with_bounds_checks_on():
    chosen = "AgainstDict or match_numpy or admission or first_values or test_strings"
    files = [__file__, ROOT / "tests/ids/test_strings.py", ROOT / "tests/engine/test_admission.py"]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    arguments += ["-W", "error::pytest.PytestUnraisableExceptionWarning"]  # From a C function.
    assert "passed" in python(*arguments, env={"NUMBA_BOUNDSCHECK": "1"}).stdout


def test_first_values_depend_only_on_seed_and_id():
    ids = np.arange(20_000)
    normal = first_values(gp.Table(20, seed=3, initializer=gp.init.Normal(2, 1)), ids)
    same(
        first_values(gp.Table(20, seed=3, initializer=gp.init.Normal(2, 1)), ids[::-1])[::-1],
        normal,
    )
    other = first_values(gp.Table(20, seed=4, initializer=gp.init.Normal(2, 1)), ids)
    close(np.quantile(normal, [0.0013499, 0.158655, 0.5, 0.97725]), [-5, -1, 1, 5], atol=0.06)
    columns = np.hstack([normal, other, np.roll(normal, 1, axis=0)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(60)).max() < 0.035
    uniform = first_values(gp.Table(20, seed=3, initializer=gp.init.Uniform(2, 4)), ids)
    close(np.quantile(uniform, [0, 0.25, 1]), [2, 2.5, 4], atol=0.01)


def test_a_function_as_initializer_gets_the_users_ids():
    table = gp.Table(1, initializer=lambda ids: [[len(text)] for text in ids])
    train(table, ["a", "été", "a"])
    same(table.lookup(["a", "été"]), [[-1], [2]])
    broken = gp.Table(2, initializer=lambda ids: np.zeros(len(ids)))
    with pytest.raises(ValueError, match=r"Return numbers of shape \(1, 2\)"):
        train(broken, [1])


def test_strings_whose_hashes_collide_stay_apart(monkeypatch):
    monkeypatch.setattr(arena, "HANDLE_BITS", 0)
    table = zeros_table()
    train(table, ["a", "b", "b", "c", "c", "c"])
    table.remove(["a"])
    for _ in range(3):
        train(table, ["c"])
    same(table.lookup(["a", "b", "c", "d"])[:, 0], [0, -2, -6, 0])


def test_the_first_ids_fix_the_kind():
    table = zeros_table()
    table.upsert([2**64 - 1, 5], [[1], [2]])
    assert table.keys().dtype == np.uint64
    same(table.lookup(np.array([5], np.int8)), [[2]])
    with pytest.raises(ValueError, match="do not fit uint64"):
        table.lookup([-1])
    with pytest.raises(TypeError, match="table of uint64 ids"):
        table.lookup(["5"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.upsert([1.0], [[1, 1]]), "ids are float"),
        (lambda t: t.lookup(np.ones(2, np.float32)), "ids are float32"),
        (lambda t: t.lookup([1j]), "ids are complex"),
        (lambda t: t.lookup([1, "a"]), "int and str"),
        (lambda t: t.lookup([[1], [1, 2]]), "different lengths"),
        (lambda t: t.lookup([-1, 2**63]), "neither int64 nor uint64"),
        (lambda t: t.upsert([1, 2], [[1, 1, 1]] * 2), "need (2, 2)"),
        (lambda t: t.upsert([1], [["a", "b"]]), "not a real number"),
        (lambda t: t.restrict(-1), "n is -1"),
        (lambda t: [1] in t, "one id"),
        (lambda t: gp.Table(0), "dim is 0"),
        (lambda t: gp.Table(2, max_rows=-5), "max_rows is -5"),
        (lambda t: gp.Table(2, eviction="fifo"), "'lru', 'lfu'"),
        (lambda t: gp.Table(2, initializer="gaussian"), "gp.init.Normal"),
        (lambda t: gp.Table(2, rule="adam"), "not a row rule"),
        (lambda t: gp.rules.Adam(0.1, betas=(1, 0.9)), "betas"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(call, message):
    table = gp.Table(2)
    table.upsert([1], [[3, 4]])
    before = contents(table)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call(table)
    same(contents(table), before)


def test_admission():
    table = zeros_table(min_count=3)
    for number in range(3):
        assert len(table) == 0
        train(table, [1, 1, 1, 100 + number])  # Repeats within an update count once.
    same(table.keys(), [1])
    same(table.lookup([1]), [[-3]])  # The first two gradients were discarded.


def test_the_admission_sketch_forgets_and_does_not_fill_up():
    table = zeros_table(min_count=2, sketch_size=10_000)
    for start in range(0, 1_000_000, 1000):
        train(table, np.arange(start, start + 1000))
    assert len(table) < 30_000  # Each id came once, so these were all admitted early.
    recent, old = np.arange(995_000, 996_000), np.arange(1000)
    table.remove(table.keys())
    train(table, np.r_[recent, old])
    assert np.isin(recent, table.keys()).all()
    assert np.isin(old, table.keys()).mean() < 0.1


def test_old_popularity_fades_under_lfu():
    table = zeros_table(max_rows=2, eviction="lfu")
    for ids in [[1, 2]] * 3000 + [[3]] * 10:
        train(table, ids)
    same(table.keys(), [1, 2])
    for _ in range(1000):
        train(table, [3])
    assert 3 in table


def test_evicted_space_is_used_again():
    table, sizes = zeros_table(8, max_rows=1000, min_count=1), []
    for start in range(0, 100_000, 500):
        train(table, [str(i) for i in range(start, start + 500)])
        sizes.append(table.stats().bytes)
    stats = table.stats()
    assert (stats.rows, stats.admissions, stats.evictions, stats.hit_rate) == (
        1000,
        100_000,
        99_000,
        0,
    )
    assert max(sizes[20:]) < 1.02 * sizes[20]


def test_lookups_from_threads_during_growth():
    table = zeros_table(32)
    table.upsert(range(20_000), np.arange(20_000)[:, None].repeat(32, 1))

    def read(seed):
        ids = np.random.default_rng(seed).integers(20_000, size=15_000)
        return (table.lookup(ids) == ids[:, None]).all()

    with ThreadPoolExecutor(4) as threads:
        results = threads.map(read, range(60))
        for start in range(20_000, 400_000, 20_000):
            train(table, np.arange(start, start + 20_000))
        assert all(results)


def test_no_memory_left_to_grow():
    program = """
import resource, numpy as np, psutil, gradpipe as gp
table, ids, rows = gp.Table(256), np.arange(5000), np.ones((5000, 256), np.float32)
table.upsert(ids, rows); table.upsert(ids + 5000, rows); table.lookup([1])
limit = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    for count in range(10_000, 10**6, 5000):
        table.upsert(ids + count, rows)
except MemoryError as error:
    print(error, len(table) == count, table.lookup([0, count - 1]).all(), count not in table)
"""
    assert re.search(r"cannot grow .* Set max_rows.* True True True", python("-c", program).stdout)


def test_growing_holds_one_copy_of_the_rows():
    program = """
import resource, numpy as np, gradpipe as gp
table, ids, rows = gp.Table(256), np.arange(5000), np.ones((5000, 256), np.float32)
table.upsert(ids, rows); table.upsert(ids + 5000, rows)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for count in range(10_000, 410_000, 5000):
    table.upsert(ids + count, rows)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 400_000)
"""
    assert float(python("-c", program).stdout) < 1.15  # KiB for each row of 1 KiB.


@pytest.mark.slow
def test_an_install_with_nowhere_to_cache_still_works(tmp_path):
    package = tmp_path / "gradpipe"
    shutil.copytree(Path(gp.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("kernels", "kernels/runtime"):
        blocked = package / folder / "__pycache__"
        blocked.touch()  # A file in its place stops root too.
    program = "import gradpipe as gp; print(gp.__file__, gp.Table(2).lookup([1]))"
    environment = {name: str(blocked) for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    out = python("-c", program, env={**environment, "PYTHONPATH": str(tmp_path)}).stdout
    assert out == f"{package / '__init__.py'} [[0. 0.]]\n"


def test_importing_gradpipe_loads_no_framework_and_front_ends_name_their_extra():
    program = """
import sys, gradpipe
print(sorted({"torch", "tensorflow", "keras", "redis"} & set(sys.modules)))
sys.modules.update(torch=None, tensorflow=None)
for name in ("torch", "tensorflow"):
    try:
        __import__("gradpipe." + name)
    except ImportError as error:
        print(error)
"""
    loaded, torch, tensorflow = python("-c", program).stdout.splitlines()
    assert loaded == "[]"
    assert "gradpipe[torch]" in torch
    assert "gradpipe[tensorflow]" in tensorflow


def test_many_rows_expire_at_once():
    table = zeros_table(ttl=1)
    for count in (2**17, 150_000):
        train(table, np.arange(count))
        train(table, [-1])
        same(table.keys(), [-1])


def test_a_queue_does_not_keep_rows_that_expired():
    table = zeros_table(max_rows=500, eviction="lfu", ttl=2)
    train(table, np.arange(600))  # The limit binds once, and then never again.
    for start in range(1000, 200_000, 100):
        train(table, np.arange(start, start + 100))
    assert len(table) == 200
    assert table.stats().bytes < 200_000


@pytest.mark.parametrize("dim", [64, 72])
def test_an_output_larger_than_the_cache(dim):
    table, ids = gp.Table(dim), np.random.default_rng(0).integers(1200, size=70_000)
    rows = np.random.default_rng(1).normal(size=(1200, dim)).astype(np.float32)
    table.upsert(range(1000), rows[:1000])
    same(table.lookup(ids), rows[ids] * (ids < 1000)[:, None])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(("zeros", 0.0), ("Ones", 1.0), ("uniform", gp.init.Uniform(-0.05, 0.05))),
        ("glorot_uniform", gp.init.Uniform(-0.5, 0.5)),
        ("HeNormal", gp.init.TruncatedNormal((2 / 12) ** 0.5 / 0.8796256610342398)),
    ],
)
def test_initializers_by_name_need_no_framework(name, expected, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras", raising=False)
    tables = (gp.Table(12, initializer=given, seed=0) for given in (name, expected))
    close(*(table.lookup(range(9), training=True) for table in tables))
    with pytest.raises(TypeError, match="not a known name"):
        gp.Table(12, initializer=name + "s?")
