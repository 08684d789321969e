"""One layer call, from ids to rows and from the rows' gradient back to ids, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from .. import _checks
from ..ids.keys import convert, objects, parse
from ..kernels import memory
from ..kernels import rows as row_kernels
from ..kernels.threads import Pool
from ..update.gradients import NO_FACTORS, NO_OFFSETS, Grouping, RowGradient, merge
from .local import LocalStore
from .options import ZEROS
from .protocol import Commit, Store
from .rows import addressed

T = TypeVar("T")


class named:
    """A context that says which layer or field an error about its input belongs to."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self._name}: {error}") from None


class Field:
    """The ids that one call reads from one store, as bags. A plain lookup has bags of one.

    ``offsets`` has each bag's start and then the end of the last. Padding is taken out here, and
    ``kept`` tells which positions remain. Strings are numbered by first appearance.
    """

    def __init__(
        self,
        store: Store,
        ids: Any,
        training: bool,
        padding_id: Any = None,
        offsets: ndarray | None = None,
    ) -> None:
        self.store, self.training = store, training
        keys, self.shape = store.ids.accept(ids, settle=training)
        self.offsets = NO_OFFSETS if offsets is None else _checked_offsets(offsets, len(keys))
        self.bags = len(keys) if offsets is None else len(offsets) - 1
        self.factors = NO_FACTORS
        self.kept: ndarray | None = None
        if padding_id is not None and len(keys):
            kept = keys != padding_key(padding_id, store.ids.kind or parse(ids)[1])
            if not kept.all():
                before = np.concatenate([[0], np.cumsum(kept)])
                self.offsets = before if offsets is None else before[self.offsets]
                self.kept, keys = kept, keys[kept]
        self._strings: ndarray | None = None
        if keys.dtype == object:
            numbers: dict[bytes, int] = {}
            keys = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
            self._strings = objects(numbers)
        self._ids = keys
        self._present: ndarray | None = None
        self._grouping: Grouping | None = None

    def weigh(self, combiner: str, weights: ndarray | None) -> None:
        """Set each position's share of its bag. A bag whose divisor is 0 gives zeros."""
        if weights is not None:
            weights = np.ascontiguousarray(weights, np.float32).reshape(-1)
            weights = weights.copy() if self.kept is None else weights[self.kept]
        if combiner == "sum":
            self.factors = NO_FACTORS if weights is None else weights
            return
        sizes = np.diff(self.offsets)
        totals: ndarray = sizes.astype(np.float64)
        if weights is not None:
            bags = np.repeat(np.arange(self.bags), sizes)
            totals = np.bincount(bags, weights if combiner == "mean" else weights**2, self.bags)
        divisors = totals if combiner == "mean" else np.sqrt(totals)
        shares = np.divide(1, divisors, out=np.zeros(self.bags), where=divisors != 0)
        self.factors = np.repeat(shares.astype(np.float32), sizes)
        if weights is not None:
            self.factors *= weights

    def grouping(self) -> Grouping:
        if self._grouping is None:
            self._grouping = Grouping(self._ids, self.offsets, self.factors)
        return self._grouping

    def distinct(self) -> Field:
        """A plain lookup of this one's distinct ids, which `grouping().inverse` expands."""
        field = object.__new__(Field)
        vars(field).update(vars(self), offsets=NO_OFFSETS, factors=NO_FACTORS, _grouping=None)
        field._ids = self.grouping().ids
        field.bags, field.shape = len(field._ids), field._ids.shape
        return field

    def _keys(self, ids: ndarray) -> ndarray:
        return ids if self._strings is None else self._strings[ids]

    @property
    def work(self) -> int:
        return len(self._ids) * self.store.dim

    def read(self, out: ndarray, column: int, track: bool, pool: Pool) -> None:
        """Fill ``out[:, column:column + dim]``. With ``track``, get ready for a gradient."""
        store, ids = self.store, self._ids
        bags = self.offsets, self.factors, out, column
        if track and not self.training:
            self._learnable()
        direct = self._strings is None and not callable(store.options.initializer)
        if direct and isinstance(store, LocalStore) and not store.sharded:
            if track and self._grouping is None and pool.threads(self.work) == 1:
                self._grouping = store.merge_and_pool(ids, *bags, self.training)
            else:
                store.pool_into(ids, *bags, self.training, pool, self.grouping if track else None)
            return
        grouping = self.grouping()
        rows = store.read(self._keys(grouping.ids), self.training, pool)
        task = partial(
            row_kernels.pool, *addressed(rows, store.dim), grouping.inverse, ids, ZEROS, 0, *bags
        )
        pool.over(task, self.bags, self.work)

    def _learnable(self) -> ndarray:
        """In evaluation, which distinct ids have a row. The others get no gradient."""
        if self._present is None:
            self._present = self.store.present(self._keys(self.grouping().ids))
        return self._present

    def gradient(self, grads: ndarray, column: int, pool: Pool) -> RowGradient:
        merged = self.grouping().sum(grads, column, self.store.dim, pool)
        if not self.training and not (learnable := self._learnable()).all():
            merged = merge(merged.ids[learnable], merged.values[learnable], pool)
        if self._strings is None:
            return merged
        return merged._replace(ids=self.store.remember(self._keys(merged.ids)))


def padding_key(padding_id: Any, kind: str | None) -> Any:
    """``padding_id`` as a key of a table of ``kind`` ids."""
    keys, padding_kind, shape = parse(padding_id)
    if shape:
        raise ValueError(f"padding_id is {padding_id!r}, which is not one id. Pass a single id.")
    if kind is not None:
        with named(f"padding_id {padding_id!r}"):
            convert(keys, padding_kind, kind)
    return keys[:1]


def _checked_offsets(offsets: ndarray, count: int) -> ndarray:
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu":
        raise TypeError(
            f"offsets are {offsets.dtype} of shape {offsets.shape}. Pass a vector of integers."
        )
    offsets = offsets.astype(np.int64)
    if not len(offsets) or offsets[0] or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"offsets do not divide {count} ids into bags. They must start at 0, never fall, and "
            "stay within the ids."
        )
    return offsets


def _run_tasks(tasks: Sequence[Callable[[], T]], work: int, pool: Pool) -> list[T]:
    """One task for each store. Many small ones run side by side; a large one uses the threads."""
    if len(tasks) < 2 * pool.threads(work):
        return [task() for task in tasks]
    return pool.run(tasks, work)


def _run_for(fields: Sequence[Field], tasks: Sequence[Callable[[], T]], pool: Pool) -> list[T]:
    """Stores that are not copies talk to peers, so their tasks keep a fixed order."""
    spread = len(tasks) > 1 and all(field.store.copied for field in fields)
    return _run_tasks(tasks, sum(field.work for field in fields) if spread else 0, pool)


def read(fields: Sequence[Field], track: bool, pool: Pool) -> ndarray:
    """The fields' rows side by side, as a new float32 ``[bags, fields * dim]``."""
    bags, dim = fields[0].bags, fields[0].store.dim
    if any(field.bags != bags for field in fields):
        sizes = sorted({field.bags for field in fields})
        raise ValueError(f"The fields have {sizes} ids. Give every field one id for each example.")
    out = memory.empty((bags, len(fields) * dim))
    tasks = [partial(f.read, out, i * dim, track, pool) for i, f in enumerate(fields)]
    _run_for(fields, tasks, pool)
    return out


def gradients(
    fields: Sequence[Field], wanted: Sequence[int], grads: ndarray, pool: Pool
) -> list[RowGradient]:
    """The merged gradients of the fields at ``wanted``, from that of what `read` returned."""
    bags, dim = fields[0].bags, fields[0].store.dim
    grads = np.ascontiguousarray(grads, np.float32).reshape(bags, len(fields) * dim)
    tasks = [partial(fields[i].gradient, grads, i * dim, pool) for i in wanted]
    return _run_for(fields, tasks, pool)


def split_fields(inputs: Any, names: Sequence[str]) -> list[Any]:
    """A collection's input, a dict or an array ``[..., fields]``, as one array for each field."""
    if isinstance(inputs, Mapping):
        if missing := [name for name in names if name not in inputs]:
            raise ValueError(f"The input lacks {missing}. Pass ids for each of {list(names)}.")
        return [inputs[name] for name in names]
    array = inputs if isinstance(inputs, ndarray) else np.array(inputs, object)
    check_columns(array.shape, names)
    return list(np.ascontiguousarray(np.moveaxis(array, -1, 0)))


def check_columns(shape: Sequence[int | None], names: Sequence[str]) -> None:
    if len(shape) < 2 or shape[-1] not in (len(names), None):
        raise ValueError(
            f"ids have shape {tuple(shape)}, but there are {len(names)} fields. "
            f"Pass [batch, {len(names)}], or a dict by field name."
        )


def check_layer(padding_id: Any, max_norm: float | None, combiner: str = "sum") -> None:
    """The settings that both frameworks' layers have."""
    if padding_id is not None:
        padding_key(padding_id, None)
    if max_norm is not None:
        _checks.number("max_norm", max_norm, 0, above=True)
    _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))


def update_all(commits: Sequence[Commit], stores: Sequence[Store], work: int, pool: Pool) -> None:
    """Finish prepared updates. Those on a server go first, since only they can still fail."""
    local = []
    for commit, store in zip(commits, stores, strict=True):
        if isinstance(store, LocalStore):
            local.append(commit)
        else:
            commit()
    _run_tasks(local, work, pool)
