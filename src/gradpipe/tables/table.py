"""A table in this process, with its eviction and its checkpoints."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.config import from_config
from gradpipe.common.saved import Json, reading
from gradpipe.common.signals import held
from gradpipe.engine import edits
from gradpipe.engine.contents import Contents
from gradpipe.engine.initializers import seed_of
from gradpipe.engine.options import (
    DEFAULT_INITIALIZER,
    DEFAULT_SKETCH_SIZE,
    SAVED,
    Initializer,
    Options,
    Storage,
)
from gradpipe.ids.keys import Ids
from gradpipe.rules import Rule
from gradpipe.saving import table_reading as checkpoint
from gradpipe.saving import table_writing as saving
from gradpipe.saving import tfra
from gradpipe.saving.manifest import MANIFEST, read_manifest
from gradpipe.saving.places import Local
from gradpipe.tables.stores.local import LocalStore
from gradpipe.tables.stores.sharded import ShardedStore

from .base_table import BaseTable, TableOptions


@dataclass(frozen=True)
class Stats:
    """What `Table.stats` reports.

    Attributes:
        rows: How many ids have a row.
        bytes: The memory that the table takes, with its index and its optimizer state.
        updates: How many updates it has had.
        hits: How many of the ids that this process looked up had a row.
        misses: How many had none.
        hit_rate: ``hits / (hits + misses)``.
        admissions: How many rows its updates have created.
        evictions: How many rows have left by ``max_rows``, ``ttl`` or `Table.restrict`.

    Example:
        >>> table = gp.Table(4, rule=gp.rules.SGD(0.1), max_rows=2)
        >>> table.apply_gradients([1, 2, 3], np.ones((3, 4)))
        >>> stats = table.stats()
        >>> stats.rows, stats.admissions, stats.evictions
        (2, 3, 1)
    """

    rows: int
    bytes: int
    updates: int
    hits: int
    misses: int
    hit_rate: float
    admissions: int
    evictions: int


class Table(BaseTable):
    """A growing map from ids to rows, each with its optimizer state beside it.

    Ids are 64-bit integers or strings, and no two share a row. A row is created by an update or by
    `upsert`, never by a lookup. Every layer has a table, and a table also works alone, on NumPy.

    Args:
        dim: The width of a row.
        initializer: A number, one of `gradpipe.init`, one of Keras's or TensorFlow's by name or
            instance, or a function from an array of ids to ``[len(ids), dim]`` values.
        seed: With the id, it decides a row's first value. By default a layer draws one.
        rule: One of `gradpipe.rules`, used in place of the wrapped optimizer.
        min_count: An id gets a row in the ``min_count``-th update that it appears in.
        max_rows: The most rows that remain after an update.
        eviction: Which rows leave first: ``"lru"`` or ``"lfu"``.
        ttl: A row leaves when it has been in none of the table's last ``ttl`` updates.
        sketch_size: How many sightings ``min_count`` remembers at least.
        catch_up: Whether it trains as a dense matrix would: momentum keeps moving an absent row,
            and weight decay keeps shrinking it. A step's cost still follows the batch.
        row_dtype: ``"bfloat16"`` keeps rows in half the bytes. Updates are rounded up or down at
            random, so that small ones count on average. Arithmetic and state stay float32.
        storage: Where rows and state live: ``"host"`` memory, `OnDisk`, or in PyTorch the
            ``"device"`` that the layer is on. Checkpoints do not depend on it.

    Example:
        >>> table = gp.Table(2)
        >>> table.upsert(["jazz", "folk"], [[1.0, 2.0], [3.0, 4.0]])
        >>> table.lookup(["folk", "polka"])
        array([[3., 4.],
               [0., 0.]], dtype=float32)
        >>> table.save("genres")
        >>> gp.Table.load("genres")
        Table(dim=2, rows=2)
    """

    _store: LocalStore | ShardedStore

    def __init__(
        self,
        dim: int,
        *,
        initializer: Initializer = DEFAULT_INITIALIZER,
        seed: int | None = None,
        rule: Rule | None = None,
        min_count: int = 1,
        max_rows: int | None = None,
        eviction: str = "lru",
        ttl: int | None = None,
        sketch_size: int = DEFAULT_SKETCH_SIZE,
        catch_up: bool = False,
        row_dtype: str = "float32",
        storage: Storage = "host",
    ) -> None:
        limits = min_count, max_rows, eviction, ttl, sketch_size
        options = Options(dim, initializer, rule, *limits, catch_up, row_dtype, storage)
        self._store = LocalStore(options, seed_of(initializer) if seed is None else seed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim}, rows={len(self):,})"

    def restrict(self, n: int) -> int:
        """Evict now until at most ``n`` rows remain, and return how many left."""
        checks.integer("restrict's n", n, 0)
        with held, self._store.lock:
            return edits.restrict(self._store.contents, int(n))

    def usage(self, ids: Ids) -> dict[str, ndarray]:
        """What eviction goes by, as int64 in the shape of ``ids``; -1 for an id without a row.

        ``"last_update"`` counts as ``stats().updates`` does. ``"score"`` is there with
        ``eviction="lfu"``.
        """
        keys, shape = self._store.space.accept(ids)
        with held, self._store.lock:
            contents = self._store.contents
            positions = contents.index.find(contents.space.handles(keys))
            found = positions[positions >= 0]
            known = {"last_update": contents.last_used(found)}
            known |= {"score": contents.eviction.scores[found]} if contents.eviction.lfu else {}
        usage = {name: np.full(shape, -1) for name in known}
        for name, values in known.items():
            usage[name][positions.reshape(shape) >= 0] = values
        return usage

    def stats(self) -> Stats:
        """Rows, bytes, hit rate, admissions and evictions."""
        with held, self._store.lock:
            head = self._store.contents.head
            return Stats(
                rows=head.count,
                bytes=self._store.contents.bytes,
                updates=head.clock,
                hits=head.hits,
                misses=head.misses,
                hit_rate=head.hits / max(head.hits + head.misses, 1),
                admissions=head.admissions,
                evictions=head.evictions,
            )

    def save(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Save to a folder, atomically.

        ``incremental`` writes only what changed since this table saved or loaded the
        checkpoint that is there. If it holds any other, or none, the save is a full one.
        """
        store = self._store
        saving.save(
            store.contents, store.options, store.peers, checks.local_path(path), incremental
        )

    def restore(self, path: str | os.PathLike[str], *, state: bool = True) -> None:
        """Replace this table's contents with a checkpoint's. It keeps its own settings.

        Without ``state`` it takes only the rows, as a server needs.
        """
        own, folder = self._store.contents, checks.local_path(path)

        def load(manifest: Json) -> Contents:
            parts, name, empty = manifest["parts"], manifest["save_id"], own.blank()
            return checkpoint.load(Local(folder), folder / MANIFEST, parts, empty, name, state)

        loaded = checkpoint.with_version(folder, self._store.peers, load)
        with held, own.lock:
            own.adopt(loaded)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, state: bool = True, **options: Unpack[TableOptions]
    ) -> Self:
        """Open a checkpoint. ``options`` replace saved settings, and supply functions again.

        Without ``state`` it has the rows but no optimizer's state, and so needs no ``rule``.
        """
        folder = checks.local_path(path)
        saved = read_manifest(folder)["options"]
        options = options if state else {"rule": None, **options}

        def missing(argument: str) -> None:
            raise ValueError(
                f"its {argument} was a function, and functions are not saved. "
                f"Pass {argument.split('.')[0]}= to load()"
            )

        with reading(folder / MANIFEST):
            saved = {"catch_up": False, "row_dtype": "float32", **saved}
            names = [name for name in SAVED if name not in options]
            settings = {name: from_config(saved[name], missing) for name in names}
            if not options:
                Options(**settings)
        table = cls(**settings, **options)
        table.restore(folder, state=state)
        return table

    @classmethod
    def from_tfra(
        cls,
        path: str | os.PathLike[str],
        name: str,
        dim: int,
        steps: int = 0,
        *,
        optimizer: str | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Read the table ``name``, with its optimizer slots, from TFRA's folder of shards.

        The files hold no step count: pass the optimizer's as ``steps``, so that Adam's bias
        correction goes on where it stopped. Short file names do not say whether a momentum is that
        of Keras's ``"SGD"`` or of graph mode's ``"Momentum"``: pass that as ``optimizer``.
        ``options`` are `Table`'s other arguments.
        """
        checks.integer("steps", steps, 0)
        checks.choice("optimizer", optimizer, (None, "SGD", "Momentum"))
        table = cls(dim, **options)
        tfra.read(table._store.contents, checks.local_path(path), name, int(steps), optimizer)
        return table


if TYPE_CHECKING:
    import typing_extensions

    AnyTable = typing_extensions.TypeVar("AnyTable", bound=BaseTable, default=Table)
else:
    AnyTable = TypeVar("AnyTable", bound=BaseTable)
