"""Generated ids. One step is a lookup, a backward pass from a given gradient, and an update."""

import functools
from dataclasses import dataclass

import numpy as np


@functools.cache
def _universe(rows, skew):
    rng = np.random.default_rng(0)
    shares = np.cumsum(np.arange(1.0, rows + 1) ** -skew)
    return shares / shares[-1], rng.permutation(rows)


def keys_of(rows):
    """Hash tables get 64-bit ids that look random; fixed-size peers get the row numbers."""
    mixed = np.asarray(rows).astype(np.uint64) * np.uint64(0xD1342543DE82EF95)
    return (mixed ^ (mixed >> np.uint64(29))).view(np.int64)


def strings_of(rows):
    """Ten hexadecimal digits for each row number, as an array of Python's strings."""
    words = [f"{key:010x}" for key in (keys_of(np.arange(np.max(rows) + 1)) % 16**10).tolist()]
    return np.array(words, object)[rows]


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    pooled: bool = False
    tables: int = 1
    rows: int = 2_000_000
    dim: int = 64
    skew: float = 1.05

    def batches(self, count=None, rows=None):
        """Row numbers with Zipf's law; by default, enough that their rows overflow any cache."""
        shares, order = _universe(rows or self.rows, self.skew)
        count = count or max(2_000_000 // int(np.prod(self.shape)), 16)
        draws = np.random.default_rng(1).random((count, *self.shape))
        return order[np.searchsorted(shares, draws)]

    def gradient(self):
        shape = self.shape[:1] if self.pooled else self.shape
        return np.random.default_rng(2).standard_normal((*shape, self.dim), np.float32)

    def batches_with_new_ids(self, count):
        """A tenth of the positions hold ids that no earlier batch had, from ``rows`` upwards."""
        batches = self.batches(count)
        new = np.random.default_rng(4).random(batches.shape) < 0.1
        batches[new] = self.rows + np.random.default_rng(5).permutation(new.sum())
        return batches


WORKLOADS = {
    "sequence": Workload((106_496,)),
    "bags": Workload((4096, 40), pooled=True),
    "fields": Workload((4096, 26), tables=26, rows=100_000, dim=16),
    "small": Workload((2048,)),
    "few examples": Workload((256, 26), tables=26, rows=100_000, dim=16),
}


def fill(table, rows, ids_of=keys_of):
    block = np.random.default_rng(3).standard_normal((20_000, table.dim), np.float32) * 0.05
    for ids in np.split(ids_of(np.arange(rows)), range(len(block), rows, len(block))):
        table.upsert(ids, block[: len(ids)])
