"""A table in this process, with its eviction and its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex, TypeVar, Unpack

from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.config import from_config
from gradpipe.common.saved import Json, reading
from gradpipe.common.signals import held
from gradpipe.engine.initializers import seed_of
from gradpipe.engine.options import (
    DEFAULT_INITIALIZER,
    DEFAULT_SKETCH_SIZE,
    SAVED,
    Initializer,
    Options,
    Storage,
)
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.ids.keys import Ids
from gradpipe.rules import Rule
from gradpipe.saving import one_table, tfra
from gradpipe.saving.catalog import OpenVersion
from gradpipe.saving.checkpoints import checked_step
from gradpipe.saving.places import place_of
from gradpipe.tables.stores.local import LocalStore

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
        kind: ``"int64"``, ``"uint64"``, ``"string"`` or ``"uuid"``. Other ids are converted to it,
            so that 7, 7.0 and ``"7"`` are one. By default the first ids fix it, and others raise.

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

    _store: LocalStore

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
        kind: str | None = None,
    ) -> None:
        limits = min_count, max_rows, eviction, ttl, sketch_size
        options = Options(dim, initializer, rule, *limits, catch_up, row_dtype, storage, kind)
        self._store = LocalStore(options, seed_of(initializer) if seed is None else seed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim}, rows={len(self):,})"

    def restrict(self, n: int) -> int:
        """Evict now until at most ``n`` rows remain, and return how many left."""
        checks.integer("restrict's n", n, 0)
        return self._store.local.restrict(int(n))

    def usage(self, ids: Ids) -> dict[str, ndarray]:
        """What eviction goes by, as int64 in the shape of ``ids``; -1 for an id without a row.

        ``"last_update"`` counts as ``stats().updates`` does. ``"score"`` is there with
        ``eviction="lfu"``.
        """
        keys, shape = self._store.space.accept(ids)
        usage = self._store.local.usage(keys)
        return {name: values.reshape(shape) for name, values in usage.items()}

    def stats(self) -> Stats:
        """Rows, bytes, hit rate, admissions and evictions."""
        counters = self._store.local.counters()
        hit_rate = counters.hits / max(counters.hits + counters.misses, 1)
        return Stats(**counters._asdict(), bytes=self._store.local.bytes(), hit_rate=hit_rate)

    def save(
        self,
        path: str | os.PathLike[str],
        incremental: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Save atomically, in place of any table that is there.

        Args:
            path: A folder, or a URL that fsspec can write to.
            incremental: Whether to write only what changed since this table saved or loaded the
                checkpoint that is there. If it holds any other, or none, the save is a full one.
            storage_options: For fsspec's client, such as an endpoint and keys.
        """
        one_table.save(self._store, place_of(path, storage_options), incremental)

    def restore(
        self,
        path: str | os.PathLike[str],
        table: str | None = None,
        *,
        step: SupportsIndex | None = None,
        state: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace this table's contents with a checkpoint's. It keeps its own settings.

        The arguments are those of `load`.
        """
        place = place_of(path, storage_options)
        number = None if step is None else checked_step(step)

        def stage(opened: OpenVersion, saved: Json) -> Change:
            return one_table.stage(self._store, opened, saved, state)

        with held:
            replace_contents = one_table.read(place, table, number, self._store.peers, stage)
            replace_contents()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        table: str | None = None,
        *,
        step: SupportsIndex | None = None,
        state: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Open what `save` has written, or one table of a ``Checkpoints``.

        Args:
            path: A folder, or a URL that fsspec can read.
            table: Its name, as ``gradpipe inspect`` shows it, if the model has several.
            step: Which version of a ``Checkpoints``. By default, it is the newest.
            state: Without it the table has rows but no optimizer's state, and needs no ``rule``.
            storage_options: For fsspec's client, such as an endpoint and keys.
            **options: They replace saved settings, and supply functions again.
        """
        given: dict[str, Any] = {**options} if state else {"rule": None, **options}
        place = place_of(path, storage_options)
        number = None if step is None else checked_step(step)

        def read_settings(opened: OpenVersion, saved: Json) -> dict[str, Any]:
            with reading(opened.source):
                names = [name for name in SAVED if name not in given]
                config = {"kind": None, **saved["options"]}  # Release 0.1 had no such option.
                settings = {name: from_config(config[name], _not_saved) for name in names}
                if not given:  # Otherwise, what is wrong may not be the file's fault.
                    Options(**settings)
            return settings

        loaded = cls(**one_table.read(place, table, number, None, read_settings), **given)
        loaded.restore(path, table, step=step, state=state, storage_options=storage_options)
        return loaded

    @classmethod
    def from_tfra(
        cls,
        path: str | os.PathLike[str],
        name: str,
        dim: int,
        steps: int | None = None,
        *,
        optimizer: str | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Read the table ``name``, with its optimizer slots, from TFRA's folder of shards.

        The files hold no step count: pass the optimizer's as ``steps``, without which Adam's
        moments are refused. Short file names do not say whether a momentum is that
        of Keras's ``"SGD"`` or of graph mode's ``"Momentum"``: pass that as ``optimizer``.
        ``options`` are `Table`'s other arguments.
        """
        table = cls(dim, **options)
        tfra.read(table._store.local, checks.local_path(path), name, steps, optimizer)
        return table


def _not_saved(argument: str) -> NoReturn:
    raise ValueError(
        f"its {argument} was a function, and functions are not saved. "
        f"Pass {argument.split('.')[0]}= to load()"
    )


if TYPE_CHECKING:
    import typing_extensions

    AnyTable = typing_extensions.TypeVar("AnyTable", bound=BaseTable, default=Table)
else:
    AnyTable = TypeVar("AnyTable", bound=BaseTable)
