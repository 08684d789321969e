"""What every kind of table offers: the public face of a store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypedDict, cast

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.common.tracing import is_tracing
from gradpipe.engine.options import Initializer, Storage, TableSettings
from gradpipe.engine.plan import Plan
from gradpipe.ids.batch import MAX_IDS, batch_of, has_repeats
from gradpipe.ids.keys import Id, Ids
from gradpipe.ids.reading import column_of
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.optim import slots as slot_module
from gradpipe.optim.plan import run_update
from gradpipe.rules import Rule
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Placement, Store


class TableOptions(TypedDict, total=False):
    """`Table`'s keyword arguments, which layers take too."""

    initializer: Initializer
    seed: int | None
    rule: Rule | None
    min_count: int
    max_rows: int | None
    eviction: str
    ttl: int | None
    sketch_size: int
    catch_up: bool
    row_dtype: str
    storage: Storage
    kind: str | None


class BaseTable:
    """What every kind of table offers."""

    _store: Store
    _given_once: tuple[str, ...] = ()  # Its arguments besides `TableOptions`.

    def __setattr__(self, name: str, value: object) -> None:
        check_setting(self, name)
        if name in self._given_once and _is_built_in(self):
            raise AttributeError(
                f"{name} is fixed when a {type(self).__name__} is created. Create another with "
                f"{name}=..."
            )
        super().__setattr__(name, value)

    @property
    def store(self) -> Store:
        """What layers and optimizers work with.

        :meta private:
        """
        return self._store

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._store.dim

    def __len__(self) -> int:
        return self._store.count()

    def __contains__(self, id: Id) -> bool:
        keys, shape = self._store.space.accept(id)
        check_one_id(shape)
        return bool(self._store.get(keys)[0].present[0])

    @property
    def options(self) -> TableSettings:
        """The settings, read-only: ``table.options.max_rows``, or ``Table(**table.options)``."""
        return TableSettings(**vars(self._store.options), seed=self._store.seed)

    def _planned(self, ids: Ids, training: bool) -> tuple[StoreGroup, Plan]:
        group = StoreGroup([self._store])
        batch = batch_of(group.spaces, [ids], training, names=[type(self).__name__])
        return group, group.plan(batch, DEFAULT_THREADS)

    def lookup(self, ids: Ids, *, training: bool = False) -> ndarray:
        """A copy of the rows, as float32 ``[*ids.shape, dim]``.

        An id without a row gives zeros, or in ``training`` its first value. A missing value gives
        zeros.
        """
        group, plan = self._planned(ids, training)
        return group.gather(plan, DEFAULT_THREADS).reshape(*plan.batch.shape, self.dim)

    def apply_gradients(self, ids: Ids, grads: ArrayLike) -> None:
        """Make one update by the table's ``rule``, from the gradient of what `lookup` gave.

        Repeated ids are summed first. Admission and eviction apply, as with a layer.

        Example:
            >>> table = gp.Table(2, initializer=0.0, rule=gp.rules.SGD(0.5))
            >>> table.apply_gradients(["a", "a"], np.ones((2, 2)))
            >>> table.lookup("a")
            array([-1., -1.], dtype=float32)
        """
        if self._store.options.rule is None:
            raise ValueError(
                "This table has no rule to apply gradients by. Create it with one, such as "
                "rule=gp.rules.Adam(1e-3), or open it with Table.load(path, rule=...)."
            )
        if self._store.placement is Placement.SHARDED:
            raise TypeError(
                "A ShardedTable's gradients must be combined across ranks first. Train it through "
                "a layer, with gp.AllReduce()."
            )
        column = column_of(ids, kind=self._store.options.kind)
        values = self._one_for_each("grads", grads, column.shape)
        group, plan = self._planned(cast(Ids, column), True)
        gradients = group.gradients(plan, values, DEFAULT_THREADS)
        run_update(group.prepare(gradients, [None], np.ones(1), DEFAULT_THREADS))

    def sample(self, n: int, seed: int | None = None) -> ndarray:
        """``n`` of the ids that have rows, drawn uniformly with replacement, as for negatives.

        The cost follows ``n``, once a first call has put the index in order. With a ``seed``, the
        same table gives the same ids, also after it has been saved and loaded.
        """
        check_sample(n, seed)
        keys = self._store.sample(int(n), seed)
        if len(keys) < n:
            raise nothing_to_sample()
        return self._store.space.public(keys)

    def _one_for_each(self, name: str, rows: ArrayLike, shape: tuple[int, ...]) -> ndarray:
        values = np.asarray(rows)
        count = math.prod(shape)
        if values.dtype.kind not in "fiu":
            raise TypeError(f"{name} are {values.dtype}, which is not a real number. Pass floats.")
        if values.shape != (*shape, self.dim) and (count or values.size):
            raise ValueError(
                f"{name} have shape {values.shape}, but ids of shape {shape} in a table of dim "
                f"{self.dim} need {(*shape, self.dim)}. Pass one row for each id."
            )
        return np.ascontiguousarray(values, np.float32).reshape(count, self.dim)

    def keys(self) -> ndarray:
        """The ids that have rows, sorted: int64, uint64, or an object array of strings or UUIDs."""
        return self._store.space.sorted_ids(self._store.keys())

    def state(self, ids: Ids) -> dict[str, ndarray]:
        """A copy of the optimizer's slots by name. An absent id gives the slots' first values."""
        keys, shape = self._store.space.accept(ids)
        (records, _), slots = self._store.get(keys)
        columns = slot_module.columns(slots, self.dim)
        state = {}
        for slot in slots:
            slot_shape = (*shape, self.dim) if slot.per_element else shape
            state[slot.name] = records[:, columns[slot.name]].reshape(slot_shape)
        return state

    def upsert(self, ids: Ids, rows: ArrayLike) -> None:
        """Set rows. New ids get fresh optimizer state, and existing ones keep theirs.

        The last row of a repeated id counts. ``min_count`` does not apply, and ``max_rows`` is
        enforced by the next update.
        """
        keys, kind, shape = self._store.space.parse(ids)
        self._store.space.kind_with(keys, kind)  # It raises if the ids do not fit.
        self._store.space.check_sizes(keys)
        values = self._one_for_each("rows", rows, shape)
        if keys.dtype == object or has_repeats(keys):
            last = list({key: i for i, key in enumerate(keys.tolist())}.values())
            keys = keys[last]
            values = values[last]
        self._put(keys, kind, values)

    def _put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        self._store.put(keys, kind, rows)

    def remove(self, ids: Ids) -> int:
        """Remove rows with their optimizer state, and return how many there were."""
        return self._store.remove(self._store.space.accept(ids)[0])


def check_one_id(shape: tuple[int, ...]) -> None:
    if shape:
        raise TypeError("`in` takes one id, not several. Use numpy.isin with keys().")


def check_sample(n: int, seed: int | None) -> None:
    if is_tracing():
        raise RuntimeError(
            "table.sample was called while a graph is traced, which would keep this one draw for "
            "good. Call layer.sample(n), which draws anew in every step."
        )
    checks.integer("sample's n", n, 0, MAX_IDS)
    if seed is not None:
        checks.integer("seed", seed, 0, 2**64 - 1)


def nothing_to_sample() -> ValueError:
    return ValueError(
        "The table has no rows to sample yet. Take the first step's negatives from its batch, or "
        "give the ids rows first: table.upsert(ids, table.lookup(ids, training=True))."
    )


def _is_built_in(owner: object) -> bool:
    """Tell gradpipe's classes from a user's, which may have another use for a setting's name."""
    return type(owner).__module__.startswith("gradpipe.")


def check_setting(owner: object, name: str, others: Sequence[str] = ()) -> None:
    """Refuse to assign a table's option, or one of ``others``, since that would change nothing."""
    if not _is_built_in(owner):
        return
    if name in TableOptions.__annotations__:
        raise AttributeError(
            f"{name} is fixed when a table is created. To change it, save the table, and open it "
            f"with Table.load(path, {name}=...). To evict rows now, call table.restrict(n)."
        )
    if name in others:
        raise no_such_setting(owner, name)


def no_such_setting(owner: object, name: str) -> AttributeError:
    return AttributeError(
        f"A {type(owner).__name__} has no {name} to read or set. A table grows by itself, and "
        "len(table) counts its rows. Pass its other settings, such as padding_id and combiner, "
        "when you create it."
    )
