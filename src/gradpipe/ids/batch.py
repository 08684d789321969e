"""The ids of one layer call: columns in, one jagged batch out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _checks
from ..kernels import memory
from ..kernels import merge as kernels
from ..kernels.threads import DEFAULT_THREADS, Threads
from .keys import NO_IDS, Id, naming, objects, padding_key, parse
from .space import IdSpace

NO_OFFSETS = NO_IDS
NO_FACTORS = np.empty(0, np.float32)
NO_POSITIONS = np.empty(0, np.int32)
MAX_IDS = 2**30 - 1
_KIND = operator.attrgetter("kind")
_FORM = operator.attrgetter("dtype", "shape")
_INT64 = {"int64"}


@dataclass(eq=False, slots=True)
class Batch:
    """The same number of bags for each of some fields, one field after another.

    Attributes:
        ids: int64, in an array of the batch's own. A field's strings are numbered.
        shape: Of one field's ids as they were given.
        offsets: Each bag's start, and then the end of the last. Empty if each id is a bag.
        factors: Each id's share of its bag. Empty if all are 1.
        kept: If padding was taken out, which of the given ids remain.
        strings: For a field of strings, its distinct keys by their numbers.
    """

    ids: ndarray
    fields: int
    bags: int
    shape: tuple[int, ...]
    training: bool
    offsets: ndarray
    factors: ndarray
    kept: ndarray | None = None
    strings: dict[int, ndarray] = field(default_factory=dict)

    def span(self, number: int) -> slice:
        """Where a field is in ``ids``."""
        start, stop = number * self.bags, (number + 1) * self.bags
        return slice(*self.offsets[[start, stop]]) if len(self.offsets) else slice(start, stop)

    def weigh(self, combiner: str, weights: ndarray | None) -> None:
        """Set each id's share of its bag. A bag whose divisor is 0 gives zeros."""
        if weights is not None:
            weights = np.array(weights, np.float32).reshape(-1)
            weights = weights if self.kept is None else weights[self.kept]
        if combiner == "sum":
            self.factors = NO_FACTORS if weights is None else weights
            return
        sizes = np.diff(self.offsets)
        totals: ndarray = sizes.astype(np.float64)
        if weights is not None:
            bags = np.repeat(np.arange(len(sizes)), sizes)
            totals = np.bincount(bags, weights if combiner == "mean" else weights**2, len(sizes))
        divisors = totals if combiner == "mean" else np.sqrt(totals)
        shares = np.divide(1, divisors, out=np.zeros(len(sizes)), where=divisors != 0)
        self.factors = np.repeat(shares.astype(np.float32), sizes)
        if weights is not None:
            self.factors *= weights

    def distinct_ids(self, threads: Threads) -> tuple[ndarray, ndarray, ndarray]:
        """Each field's distinct ids, where each field starts among them, and where each id is."""
        count, every = len(self.ids), np.arange(self.fields)
        ids, inverse = memory.empty((count,), np.int64), memory.empty((count,), np.int32)
        scratch = memory.empty((kernels.scratch_size(count, self.fields),), np.int64)
        starts, team = np.empty((2, self.fields + 1), np.int64), threads.team(16 * count)
        kernels.merge(
            team,
            every,
            np.zeros(self.fields + 1, np.int64),
            every,
            self.ids,
            self.offsets,
            NO_FACTORS,
            NO_POSITIONS,
            self.bags,
            0,
            kernels.SALT,
            False,
            False,
            scratch,
            starts,
            ids,
            inverse,
            NO_FACTORS,
            np.empty(0),
        )
        return ids[: starts[0, -1]], starts[0], inverse

    def distinct(self, threads: Threads) -> tuple[Batch, ndarray]:
        """A batch with a bag for each distinct id, and each id's place in ``[bags, fields]``."""
        ids, starts, inverse = self.distinct_ids(threads)
        counts = np.diff(starts)
        bags, fields = int(counts.max()), np.repeat(np.arange(self.fields), counts)
        offsets = starts[:-1, None] + np.minimum(np.arange(bags), counts[:, None])
        plain = replace(self, ids=ids, bags=bags, shape=(bags,), factors=NO_FACTORS, kept=None)
        plain.offsets = np.append(offsets, len(ids)) if self.fields > 1 else NO_OFFSETS
        return plain, ((np.arange(len(ids)) - starts[fields]) * self.fields + fields)[inverse]


def has_repeats(ids: ndarray) -> bool:
    batch = batch_of([IdSpace()], [ids], False)
    return len(batch.distinct_ids(DEFAULT_THREADS)[0]) < len(ids)


def batch_of(
    spaces: Sequence[IdSpace],
    columns: Sequence[object] | ndarray,
    training: bool,
    padding_id: Id | None = None,
    offsets: ndarray | None = None,
    names: Sequence[str] = (),
) -> Batch:
    """Check each field's ids against its table's kind, and take out the padding.

    ``columns`` has each field's ids, which all have one shape. It may be one array, fields first.
    ``offsets`` divide each field into bags. In ``training``, a table's first ids fix its kind.
    """
    strings: dict[int, ndarray] = {}
    if len(columns) == 1 and type(columns[0]) is ndarray:
        columns = columns[0][None]
    elif type(columns) is list and set(map(type, columns)) == {ndarray}:
        alike = len(set(map(_FORM, columns))) == 1 and columns[0].dtype.kind == "i"
        columns = np.array(columns) if alike else columns
    if type(columns) is ndarray and _are_int64(columns, spaces, training):
        ids, shape = memory.empty(columns.shape, np.int64), columns.shape[1:]
        ids[...] = columns
        ids = ids.reshape(-1)
        kept = None if padding_id is None else ids != padding_key(padding_id, "int64")
    else:
        parts, masks, shapes = [], [], []
        for number, (space, column) in enumerate(zip(spaces, columns, strict=True)):
            with naming(names[number] if names else "the layer"):
                keys, shape = space.accept(column, fix_kind=training)
                if padding_id is not None and len(keys):
                    masks.append(keys != padding_key(padding_id, space.kind or parse(column)[1]))
            if keys.dtype == object:
                keys, strings[number] = _numbered(keys)
            parts.append(keys)
            shapes.append(shape)
        if len(set(shapes)) > 1:
            listed = dict(zip(names, shapes, strict=True))
            raise ValueError(f"The fields' ids have shapes {listed}. Give them all the same.")
        ids, kept = np.concatenate(parts), np.concatenate(masks) if masks else None
    if len(ids) > MAX_IDS:
        raise ValueError(f"A batch has {len(ids):,} ids; the most is 2**30 - 1. Split it.")
    fields, size = len(spaces), len(ids) // len(spaces)
    batch = Batch(ids, fields, size, shape, training, NO_OFFSETS, NO_FACTORS, None, strings)
    if offsets is not None:
        with naming(names[0] if names else "the layer"):
            batch.offsets, batch.bags = _checked_offsets(offsets, size), len(offsets) - 1
        if fields > 1:
            batch.offsets = np.append(batch.offsets[:-1] + size * np.c_[:fields], len(ids))
    if kept is not None and not kept.all():
        before = np.concatenate([[0], np.cumsum(kept)])
        batch.offsets = before if offsets is None else before[batch.offsets]
        batch.ids, batch.kept = ids[kept], kept
    return batch


def _are_int64(columns: ndarray, spaces: Sequence[IdSpace], training: bool) -> bool:
    """Whether all fields can be taken at once, as int64 ids for tables of those."""
    if columns.dtype.kind != "i" or len(columns) != len(spaces):
        return False
    kinds = set(map(_KIND, spaces))
    return kinds == _INT64 or (not training and kinds <= {"int64", None})


def _numbered(keys: ndarray) -> tuple[ndarray, ndarray]:
    numbers: dict[bytes, int] = {}
    ids = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    return ids, objects(numbers)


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


def named_columns(inputs: Any, names: Sequence[str]) -> list[Any] | None:
    """The fields' columns of a mapping, frame, Arrow table, record array or named tuple.

    None if the input has no names, or is a frame that has none of these: then order counts.
    """
    given: Collection[object]
    column: Callable[[str], object]
    if isinstance(inputs, Mapping):
        given, column = inputs.keys(), inputs.__getitem__
    elif isinstance(inputs, tuple) and hasattr(inputs, "_fields"):
        given, column = inputs._fields, inputs.__getattribute__
    elif isinstance(inputs, ndarray):
        given, column = inputs.dtype.names or (), inputs.__getitem__
    else:
        given = getattr(inputs, "column_names", getattr(inputs, "columns", ()))
        column = lambda name: np.asarray(inputs[name])  # noqa: E731
    if all(map(given.__contains__, names)):
        return list(map(column, names))
    missing = [name for name in names if name not in given]
    if len(missing) == len(names) and not isinstance(inputs, Mapping):
        return None
    raise ValueError(f"The input lacks {missing}. Pass ids for each of {list(names)}.")


def columns_of(matrix: object, names: Sequence[str]) -> ndarray:
    """``[..., fields]`` with the fields first."""
    array = matrix if isinstance(matrix, ndarray) else np.array(matrix, object)
    check_columns(array.shape, names)
    return array.T if array.ndim == 2 else np.moveaxis(array, -1, 0)


def check_columns(shape: Sequence[int | None], names: Sequence[str]) -> None:
    if len(shape) < 2 or shape[-1] not in (len(names), None):
        raise ValueError(
            f"ids have shape {tuple(shape)}, but there are {len(names)} fields. "
            f"Pass [batch, {len(names)}], or a dict by field name."
        )


def check_layer(padding_id: Id | None, max_norm: float | None, combiner: str = "sum") -> None:
    """The settings that both frameworks' layers have."""
    if padding_id is not None:
        padding_key(padding_id, None)
    if max_norm is not None:
        _checks.number("max_norm", max_norm, 0, above=True)
    _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))
