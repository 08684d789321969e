"""The ids of one layer call: columns in, one jagged batch out."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.kernels import bags as bag_kernels
from gradpipe.kernels import merge as kernels
from gradpipe.kernels.bags import COMBINERS
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads

from .column import Column, checked_offsets
from .keys import NO_IDS, NO_POSITIONS, UNEVEN, Id, check_kind, naming
from .reading import column_of, padding_key
from .space import IdSpace
from .strings import MISSING, Strings

T = TypeVar("T")

NO_OFFSETS = NO_IDS
NO_FACTORS = np.empty(0, np.float32)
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
        kept: If padding or missing values were taken out, which of the given ids remain.
        strings: For a field of strings, those by their numbers.
        present: For a field with missing values, which of its given ids are not.
        frozen: The fields that cannot learn. Their ids without a row read as zeros in training too.
    """

    ids: ndarray
    fields: int
    bags: int
    shape: tuple[int, ...]
    training: bool
    offsets: ndarray
    factors: ndarray
    kept: ndarray | None = None
    strings: dict[int, Strings] = field(default_factory=dict)
    present: dict[int, ndarray] = field(default_factory=dict)
    frozen: Sequence[int] = ()

    def learns(self, number: int) -> bool:
        """Whether a field's ids without a row read as their first values."""
        return self.training and number not in self.frozen

    def span(self, number: int) -> slice:
        """Where a field is in ``ids``."""
        start, stop = number * self.bags, (number + 1) * self.bags
        return slice(*self.offsets[[start, stop]]) if len(self.offsets) else slice(start, stop)

    def bounds(self) -> list[int]:
        """Where each field starts in ``ids``, and then the end of the last."""
        firsts = np.arange(self.fields + 1) * self.bags
        return (self.offsets[firsts] if len(self.offsets) else firsts).tolist()

    def keep_only(self, kept: ndarray) -> None:
        if not kept.all():
            offsets = memory.empty((self.fields * self.bags + 1,), np.int64)
            count = bag_kernels.compact(self.ids, kept, self.offsets, offsets)
            self.ids, self.offsets, self.kept = self.ids[:count], offsets, kept

    def weigh(self, combiners: Sequence[str], weights: ndarray | None) -> None:
        """Set each id's share of its bag, by each field's combiner and the given ids' weights."""
        if weights is not None:
            weights = np.array(weights, np.float32).reshape(-1)
            self.factors = weights if self.kept is None else weights[self.kept]
        if set(combiners) != {"sum"}:
            self.factors = np.ones(len(self.ids), np.float32) if weights is None else self.factors
            codes = np.array(list(map(COMBINERS.index, combiners)))
            bag_kernels.weigh(self.offsets, self.bags, codes, self.factors)

    def distinct_ids(self, threads: Threads) -> tuple[ndarray, ndarray, ndarray]:
        """Each field's distinct ids, where each field starts among them, and where each id is."""
        for number, strings in self.strings.items():
            strings.unify(self.ids[self.span(number)])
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
        """Its distinct ids, and where each id is among those. One field's are a bag each."""
        ids, starts, inverse = self.distinct_ids(threads)
        bags, offsets = (len(ids), NO_OFFSETS) if self.fields == 1 else (1, starts)
        own = Batch(ids, self.fields, bags, (bags,), self.training, offsets, NO_FACTORS)
        own.strings, own.frozen = self.strings, self.frozen
        return own, inverse

    def keys(self, number: int, which: ndarray | slice = slice(None)) -> ndarray:
        """Of one field's ids."""
        ids = self.ids[self.span(number)][which]
        return self.strings[number][ids].keys() if number in self.strings else ids

    def select(self, fields: Sequence[int]) -> Batch:
        """Some of its fields, once they have been weighed."""
        spans = list(map(self.span, fields))
        ids, factors = (np.concatenate([a[own] for own in spans]) for a in (self.ids, self.factors))
        own = replace(self, ids=ids, fields=len(fields), factors=factors, kept=None)
        if len(self.offsets):
            sizes = np.diff(self.offsets).reshape(self.fields, self.bags)[list(fields)]
            own.offsets = np.append(0, sizes.cumsum())
        own.strings, own.present = (
            renumbered(self.strings, fields),
            renumbered(self.present, fields),
        )
        own.frozen = [new for new, old in enumerate(fields) if old in self.frozen]
        return own


def renumbered(by_field: Mapping[int, T], fields: Sequence[int]) -> dict[int, T]:
    """What these fields have, by their numbers among themselves."""
    return {new: by_field[old] for new, old in enumerate(fields) if old in by_field}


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
    *,
    named: bool = False,
) -> Batch:
    """`joined`, for fields whose ids all have one shape. They may be one array, fields first.

    ``offsets`` divide each field into bags.
    """
    names = names or [f"field {number}" for number in range(len(spaces))]
    if len(columns) == 1 and type(columns[0]) is ndarray:
        columns = columns[0][None]
    elif type(columns) is list and set(map(type, columns)) == {ndarray}:
        alike = len(set(map(_FORM, columns))) == 1 and columns[0].dtype.kind == "i"
        columns = np.array(columns) if alike else columns
    if type(columns) is not ndarray or not _are_int64(columns, spaces, training):
        read = []
        for name, given in zip(names, columns, strict=True):
            with naming(name):
                read.append(column := column_of(given, named=named))
                if offsets is not None:
                    column.offsets = checked_offsets(offsets, len(column.values))
                elif column.offsets is not None:
                    raise ValueError(UNEVEN)
        if len({column.shape for column in read}) > 1:
            listed = {name: column.shape for name, column in zip(names, read, strict=True)}
            raise ValueError(f"The fields' ids have shapes {listed}. Give them all the same.")
        return joined(spaces, read, training, [padding_id] * len(read), names)
    ids, fields = _room_for(columns.size), len(spaces)
    ids.reshape(columns.shape)[...] = columns
    size = len(ids) // fields
    batch = Batch(ids, fields, size, columns.shape[1:], training, NO_OFFSETS, NO_FACTORS)
    if offsets is not None:
        with naming(names[0]):
            batch.offsets, batch.bags = checked_offsets(offsets, size), len(offsets) - 1
        if fields > 1:
            batch.offsets = np.append(batch.offsets[:-1] + size * np.c_[:fields], len(ids))
    if padding_id is not None:
        batch.keep_only(ids != padding_key(padding_id, "int64"))
    return batch


def joined(
    spaces: Sequence[IdSpace],
    columns: Sequence[Column],
    training: bool,
    paddings: Sequence[Id | None],
    names: Sequence[str],
) -> Batch:
    """Check each field's ids against its table's kind, and take out what is missing or padding.

    A column's lists are bags, and else each id is one. In ``training``, a table's first ids fix
    its kind.
    """
    counts = [len(c.values if c.offsets is None else c.offsets[1:]) for c in columns]
    check_examples(dict(zip(names, counts, strict=True)))
    firsts = [0, *itertools.accumulate(len(column.values) for column in columns)]
    ids = np.concatenate([column.values for column in columns], out=_room_for(firsts[-1]))
    batch = Batch(ids, len(columns), counts[0], columns[0].shape, training, NO_OFFSETS, NO_FACTORS)
    kinds: dict[IdSpace, str | None] = {}
    kept = None
    for number, (space, column, padding) in enumerate(zip(spaces, columns, paddings, strict=True)):
        own, kind = slice(*firsts[number : number + 2]), space.kind or kinds.get(space)
        if column.kind != kind or padding is not None:
            with naming(names[number]):
                check_kind(column.values, column.kind, kind)
                kinds[space] = kind = kind or column.kind
                if padding is not None and column.kind is not None:
                    kept = np.ones(len(ids), bool) if kept is None else kept
                    kept[own] = ~is_padding(column, padding_key(padding, kind))
        if column.strings is not None:
            batch.strings[number] = column.strings
        if column.present is not None:
            kept = np.ones(len(ids), bool) if kept is None else kept
            kept[own] &= column.present
            batch.present[number] = column.present
    if any(column.offsets is not None for column in columns):
        batch.offsets = memory.empty((batch.fields * batch.bags + 1,), np.int64)
        batch.offsets[-1], each = len(ids), np.arange(batch.bags)
        rows = batch.offsets[:-1].reshape(batch.fields, batch.bags)
        for column, first, row in zip(columns, firsts, rows, strict=False):
            np.add(each if column.offsets is None else column.offsets[:-1], first, out=row)
    if kept is not None:
        batch.keep_only(kept)
    for space, kind in kinds.items() if training else ():
        space.kind = space.kind or kind
    return batch


def joined_weights(columns: Sequence[Column], weights: Sequence[ndarray | None]) -> ndarray | None:
    """For `Batch.weigh`, from those of the fields that have any."""
    if all(own is None for own in weights):
        return None
    pairs = zip(columns, weights, strict=True)
    return np.concatenate(
        [np.ones(len(c.values), np.float32) if w is None else w for c, w in pairs]
    )


def check_examples(counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        raise ValueError(f"The fields have {counts} examples. Give them all the same number.")


def is_padding(column: Column, key: ndarray) -> ndarray:
    """Which ids are. Strings that are will not be looked up."""
    if column.strings is None:
        return column.values == key
    equal = column.strings.equal(key[0])
    column.strings.lengths[equal] = MISSING
    return equal[column.values]


def _room_for(count: int) -> ndarray:
    if count > MAX_IDS:
        raise ValueError(f"A batch has {count:,} ids; the most is 2**30 - 1. Split it.")
    return memory.empty((count,), np.int64)


def _are_int64(columns: ndarray, spaces: Sequence[IdSpace], training: bool) -> bool:
    """Whether all fields can be taken at once, as int64 ids for tables of those."""
    if columns.dtype.kind != "i" or len(columns) != len(spaces):
        return False
    kinds = set(map(_KIND, spaces))
    return kinds == _INT64 or (not training and kinds <= {"int64", None})
