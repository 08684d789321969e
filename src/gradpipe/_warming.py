"""Filling the kernel cache ahead of time, by taking small steps of every kind."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from gradpipe import rules
from gradpipe.common import checks
from gradpipe.ids import conversion
from gradpipe.ids.batch import batch_of
from gradpipe.ids.reading import column_of
from gradpipe.kernels import bags, text, widths
from gradpipe.kernels.runtime import jit
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim import flat
from gradpipe.optim.slots import Slot
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.table import Table

_UNUSUAL_WIDTH = 3
_RULES = [
    rules.SGD(0.1),
    rules.SGD(0.1, momentum=0.9),
    rules.Adagrad(0.1),
    rules.RowwiseAdagrad(0.1),
    rules.Adam(0.1),
    rules.Adam(0.1, amsgrad=True),
    rules.Ftrl(0.1),
]


def fill_cache(dims: Sequence[int] | None, catch_up: bool, bfloat16: bool) -> None:
    for dim in dims or ():
        checks.integer("--dim", dim, 1, 2**20)
    if jit.cache_folder() is None:
        raise OSError("No folder for the kernel cache can be written. Set NUMBA_CACHE_DIR to one.")
    _use_shared_kernels()
    row_dtypes = ["float32", "bfloat16"] if bfloat16 else ["float32"]
    cases = list(itertools.product([*(dims or widths.USUAL), _UNUSUAL_WIDTH], _RULES, row_dtypes))
    for dim, rule, row_dtype in tqdm(cases, "Compiling", disable=None, leave=False):
        is_named = dims is not None and dim in dims
        count = widths.LARGE_BATCH // dim + 1 if is_named else 2
        _step(Table(dim, rule=rule, row_dtype=row_dtype), np.arange(count))
        if catch_up and not isinstance(rule, rules.Ftrl):
            _step(Table(dim, rule=rule, row_dtype=row_dtype, catch_up=True), np.arange(count))
    print(
        f"The kernels are compiled for this kind of processor, and cached in {jit.cache_folder()}"
    )


def _step(table: Table, ids: Sequence[object] | np.ndarray) -> None:
    for some_ids in (ids, ids[:1], ids):
        table.apply_gradients(some_ids, table.lookup(some_ids, training=True))


def _use_shared_kernels() -> None:
    """Call the kernels that serve every width and every rule."""
    Threads(lambda: 2).team(2**30)
    words = ["a", "b", None, "c"]
    table = Table(_UNUSUAL_WIDTH, rule=_RULES[0], min_count=2, max_rows=2, eviction="lfu", ttl=9)
    _step(table, words)
    table.upsert(["d"], np.zeros((1, table.dim)))
    table.remove(["d"])
    table.restrict(1)
    table.sample(1)
    local = table.store.local
    assert local is not None
    local.products(
        local.listing(), slice(1), np.ones((1, table.dim), np.float32), 0, DEFAULT_THREADS
    )
    with tempfile.TemporaryDirectory() as folder:
        table.save(folder)
        Table.load(folder)
    _read_columns()
    _process_gradients()


def _read_columns() -> None:
    conversion.as_kind(conversion.split(column_of(["1 2"]), " "), "int64")
    strings = conversion.as_kind(column_of([1]), "string").strings
    assert strings is not None
    strings.equal(b"1")
    strings.hashes()
    strings.unify(np.zeros(1, np.int64))
    offsets = np.zeros(2, np.int64)
    empty_string = np.array([[0, offsets.ctypes.data, 0, 0, offsets.itemsize]])
    text.from_arrow(empty_string, strings.starts, strings.lengths)


def _process_gradients() -> None:
    """Do what bags, default rows, clips, windows and optimizers without a kernel do."""
    threads = DEFAULT_THREADS
    store = Table(_UNUSUAL_WIDTH, seed=0).store
    group = StoreGroup([store])
    batch = batch_of(group.spaces, [np.arange(3)], True, 0, np.array([0, 3]))
    batch.weigh(["mean"], None)
    plan = group.plan(batch, threads)
    sums = group.gather(plan, threads)
    where = group.widths.columns, group.widths.fields, np.ascontiguousarray(plan.unmatched([0]))
    bags.put_defaults(sums, *where, sums[0].copy())
    bags.take_defaults(sums, *where, np.zeros(store.dim))
    gradients = group.gradients(plan, sums, threads)
    flat.clamp(gradients, 1.0, threads)
    gradients.with_values(gradients.values).measure(threads)
    flat.total([flat.Addend(gradients, group.widths.fields)], gradients.dims, threads)
    group.weights(gradients, threads, False)
    flat.scaled_rows(gradients, flat.row_norms(gradients, gradients.values, threads), threads)
    slots = (Slot("state"),)
    fetched = store.fetch(gradients.ids, slots)
    store.prepare_write(fetched, fetched.records, {"optimizer": []}).commit()
    group.fetch_blocks(gradients, np.ones(1), slots, "optimizer", threads)
