"""The public face of a store."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy import ndarray

from . import _checks
from ._config import from_config
from .ids.keys import convert, parse, string_hash
from .io import checkpoint, tfra
from .kernels.threads import DEFAULT_POOL
from .rules import _Rule
from .stores import snapshot
from .stores.local import LocalStore
from .stores.options import DEFAULT_INITIALIZER, DEFAULT_SKETCH_SIZE, Initializer, Options
from .stores.protocol import Store
from .update import formulas as fused
from .update.gradients import Grouping


@dataclass(frozen=True)
class Stats:
    """What `Table.stats` reports. Hits and misses are of this process's lookups."""

    rows: int
    bytes: int
    updates: int
    hits: int
    misses: int
    hit_rate: float
    admissions: int
    evictions: int


class BaseTable:
    """What every kind of table offers."""

    _store: Store

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._store.dim

    def lookup(self, ids: Any) -> ndarray:
        """A copy of the rows, as float32 ``[*ids.shape, dim]``. An absent id gives zeros."""
        keys, shape = self._store.ids.accept(ids, settle=False)
        return self._store.read(keys, False, DEFAULT_POOL).reshape(*shape, self.dim)

    def keys(self) -> ndarray:
        """The ids that have rows, sorted: int64, uint64, or an object array of strings."""
        keys, space = self._store.all_keys(), self._store.ids
        return space.public(np.sort(keys)) if keys.dtype == object else np.sort(space.public(keys))

    def _rows_to_set(self, ids: Any, rows: Any) -> tuple[ndarray, ndarray, str | None]:
        """Distinct keys with their rows, and their kind. The last row of a repeated id counts."""
        keys, kind, shape = parse(ids)
        convert(keys, kind, self._store.ids.kind)
        values = np.asarray(rows)
        if values.dtype.kind not in "fiu":
            raise TypeError(f"rows are {values.dtype}, which is not a real number. Pass floats.")
        if values.shape != (*shape, self.dim) and (len(keys) or values.size):
            raise ValueError(
                f"rows have shape {values.shape}, but ids of shape {shape} in a table of dim "
                f"{self.dim} need {(*shape, self.dim)}. Pass one row for each id."
            )
        values = np.ascontiguousarray(values, np.float32).reshape(len(keys), self.dim)
        if keys.dtype == object or len(Grouping(keys).ids) < len(keys):
            last = list({key: i for i, key in enumerate(keys.tolist())}.values())
            keys, values = keys[last], values[last]
        return keys, values, kind

    def _slot_arrays(
        self, records: ndarray, slots: tuple[fused.Slot, ...], shape: tuple[int, ...]
    ) -> dict[str, ndarray]:
        columns = fused.columns(slots, self.dim)
        return {
            slot.name: records[:, columns[slot.name]].reshape(shape + (self.dim,) * slot.wide)
            for slot in slots
        }

    def _one_key(self, id: Any) -> ndarray:
        keys, shape = self._store.ids.accept(id, settle=False)
        if shape:
            raise TypeError("`in` takes one id, not several. Use numpy.isin with keys().")
        return keys


class Table(BaseTable):
    """A growing map from ids to rows, each with its optimizer state beside it.

    Args:
        dim: The width of a row.
        initializer: A number, `gradpipe.init.Normal`, `gradpipe.init.Uniform`, or a function from
            an array of ids to ``[len(ids), dim]`` values.
        seed: With the id, it decides a row's first value. By default a layer draws one.
        rule: One of `gradpipe.rules`, used in place of the wrapped optimizer.
        min_count: An id gets a row in the ``min_count``-th update that it appears in.
        max_rows: The most rows that remain after an update.
        eviction: Which rows leave first: ``"lru"`` or ``"lfu"``.
        ttl: A row leaves when it has been in none of the table's last ``ttl`` updates.
        sketch_size: How many sightings ``min_count`` remembers at least; 32 bytes each.
    """

    _store: LocalStore

    def __init__(
        self,
        dim: int,
        *,
        initializer: Initializer = DEFAULT_INITIALIZER,
        seed: int | None = None,
        rule: _Rule | None = None,
        min_count: int = 1,
        max_rows: int | None = None,
        eviction: str = "lru",
        ttl: int | None = None,
        sketch_size: int = DEFAULT_SKETCH_SIZE,
    ) -> None:
        options = Options(dim, initializer, rule, min_count, max_rows, eviction, ttl, sketch_size)
        self._store = self._make_store(options, seed)

    def _make_store(self, options: Options, seed: int | None) -> LocalStore:
        return LocalStore(options, seed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim}, rows={len(self):,})"

    def __len__(self) -> int:
        return self._store.index.count

    def __contains__(self, id: Any) -> bool:
        return bool(LocalStore.present(self._store, self._one_key(id))[0])

    def state(self, ids: Any) -> dict[str, ndarray]:
        """A copy of the optimizer's slots by name. An absent id gives the slots' first values."""
        store = self._store
        keys, shape = store.ids.accept(ids, settle=False)
        with store.lock:
            slots = store.records.slots
            records = np.zeros((len(keys), store.records.width), np.float32)
            records[:, self.dim :] = fused.fresh_state(slots, self.dim)
            store.records.read(store.index.find(store.ids.handles(keys)), 0, records)
        return self._slot_arrays(records, slots, shape)

    def upsert(self, ids: Any, rows: Any) -> None:
        """Set rows. New ids get fresh optimizer state, and existing ones keep theirs.

        ``min_count`` does not apply, and ``max_rows`` is enforced by the next update.
        """
        keys, values, kind = self._rows_to_set(ids, rows)
        store = self._store
        with store.lock:
            store.reserve(len(keys))
            store.ids.kind = store.ids.kind or kind
            mine = store.owns(keys)
            store.upsert(keys[mine], values[mine])

    def remove(self, ids: Any) -> int:
        """Remove rows with their optimizer state, and return how many there were."""
        return self._store.remove(self._store.ids.accept(ids, settle=False)[0])

    def restrict(self, n: int) -> int:
        """Evict now until at most ``n`` rows remain, and return how many left."""
        _checks.integer("restrict's n", n, 0)
        return self._store.restrict(int(n))

    def stats(self) -> Stats:
        """Rows, bytes, hit rate, admissions and evictions."""
        store = self._store
        with store.lock:
            return Stats(
                rows=store.index.count,
                bytes=store.bytes,
                updates=store.clock,
                hits=store.hits,
                misses=store.misses,
                hit_rate=store.hits / max(store.hits + store.misses, 1),
                admissions=store.admissions,
                evictions=store.evictions,
            )

    def save(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Save to a folder, atomically.

        ``incremental`` writes only what changed since this table last saved or loaded the
        checkpoint that is there. If it holds any other, or none, the save is a full one.
        """
        checkpoint.save(self._store, path, incremental)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace this table's contents with a checkpoint's. It keeps its own settings."""
        folder, store = Path(path), self._store
        manifest = checkpoint.read_manifest(folder)
        store.adopt(checkpoint.load(folder, manifest, store.options, *store.shard or (0, 1)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Open a checkpoint. ``options`` replace saved settings, and supply functions again."""
        folder = Path(path)
        saved = checkpoint.read_manifest(folder)["options"]

        def missing(argument: str) -> None:
            raise ValueError(
                f"its {argument} was a function, and functions are not saved. "
                f"Pass {argument.split('.')[0]}= to load()"
            )

        with snapshot.reading(folder / checkpoint.MANIFEST):
            names = [field.name for field in fields(Options) if field.name not in options]
            settings = {name: from_config(saved[name], missing) for name in names}
            if not options:
                Options(**settings)
        table = cls(**settings, **options)
        table.restore(folder)
        return table

    @classmethod
    def from_tfra(
        cls, path: str | os.PathLike[str], name: str, dim: int, steps: int = 0, **options: Any
    ) -> Self:
        """Read the table ``name``, with its optimizer slots, from TFRA's folder of shards.

        The files hold no step count: pass the optimizer's as ``steps``, so that Adam's bias
        correction goes on where it stopped. ``options`` are `Table`'s other arguments.
        """
        _checks.integer("steps", steps, 0)
        table = cls(dim, **options)
        tfra.read(table._store, Path(path), name, int(steps))
        return table


def resolve(dim: int, table: BaseTable | None, options: dict[str, Any]) -> BaseTable:
    """A layer's table: the one given, or a new one with ``options``."""
    known = ["seed", *(field.name for field in fields(Options) if field.name != "dim")]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{', '.join(unknown)} is not an argument of the layer or of its table, which takes "
            f"{', '.join(known)}. A table needs no vocabulary size."
        )
    if table is None:
        return Table(dim, **options)
    if not isinstance(table, BaseTable):
        raise TypeError(
            f"table is a {type(table).__name__}. Pass a Table, ShardedTable or RedisTable; "
            "to share another layer's rows, pass its .table."
        )
    if options:
        raise ValueError(
            f"{', '.join(options)} cannot be combined with table=, which has its own settings. "
            "Pass them when you create the table."
        )
    if table.dim != dim:
        raise ValueError(f"dim is {dim}, but the table has dim {table.dim}. Use the same in both.")
    return table


def resolve_fields(
    names: Any, dim: int, tables: dict[str, BaseTable] | None, options: dict[str, Any]
) -> dict[str, BaseTable]:
    """A collection's tables. With a seed, each field gets another, so that they differ."""
    listed = [] if isinstance(names, str | int) else list(names)
    if (
        not listed
        or not all(isinstance(n, str) and n for n in listed)
        or len(set(listed)) < len(listed)
    ):
        raise ValueError(f"fields is {names!r}. Pass a list of distinct names.")
    if any("." in name or "/" in name for name in listed):
        raise ValueError("A field's name has '.' or '/', which separate name parts. Rename it.")
    if unknown := set(tables or ()) - set(listed):
        raise ValueError(f"tables has {sorted(unknown)}, which are not fields. Use {listed}.")
    result = {}
    for name in listed:
        own = dict(options)
        if own.get("seed") is not None:
            _checks.integer("seed", own["seed"], -(2**63), 2**64 - 1)
            own["seed"] = string_hash(f"{own['seed']}/{name}".encode())
        given = (tables or {}).get(name)
        result[name] = resolve(dim, given, own if given is None else {})
    return result
