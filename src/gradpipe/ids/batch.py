"""The ids that the kernels read in one call: columns in, one jagged batch out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.kernels import bags as bag_kernels
from gradpipe.kernels import merge as kernels
from gradpipe.kernels.bags import COMBINERS
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads

from .arena import Arena, StringBatch
from .column import Column, checked_offsets, offsets_for
from .keys import NO_IDS, NO_POSITIONS, UNEVEN, Id, check_kind, naming
from .reading import column_of, padding_key
from .space import IdSpace
from .strings import MISSING, NO_STRINGS, FieldStrings
from .table_kind import MOST_BYTES_OF_NEW_ID
from .together import TextColumns, read_together

T = TypeVar("T")
# A column for each field, or signed integers of shape ``[fields, ...]`` that stand for those.
Columns = Sequence[Column] | ndarray

NO_OFFSETS = NO_IDS
NO_FACTORS = np.empty(0, np.float32)
MAX_IDS = 2**30 - 1
_CAN_BE_UNSIGNED = operator.attrgetter("can_be_unsigned")
_WORK_PER_ID = 16  # Of finding the distinct ones, in the unit by which threads are counted.


class DistinctIds(NamedTuple):
    """Each field's distinct ids, one field after another.

    Attributes:
        starts: Where each field starts among them, and then where the last one ends.
        places: For each id of the batch, its place among them.
    """

    ids: ndarray
    starts: ndarray
    places: ndarray


@dataclass(eq=False, slots=True)
class Batch:
    """The same number of bags for each of some fields, one field after another.

    Attributes:
        ids: int64, in an array that nothing else holds. A field's strings are numbered.
        shape: The shape of one field's ids, as they were given.
        offsets: Each bag's start, and then the end of the last. Empty if each id is a bag.
        factors: Each id's share of its bag. Empty if all are 1.
        kept: If padding or missing values were taken out, which of the given ids remain.
        strings: For each field of strings, the strings that its numbers stand for.
        present: If any value was missing, which of the given ids were not.
        given_offsets: If any value was missing, the ``offsets`` of the given ids.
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
    strings: FieldStrings = field(default_factory=lambda: NO_STRINGS)
    present: ndarray | None = None
    given_offsets: ndarray | None = None
    frozen: Sequence[int] = ()

    @classmethod
    def of_counts(cls, counts: ndarray, ids: ndarray, training: bool) -> Batch:
        """Make a batch in which each field is one bag of so many ids."""
        return cls(ids, len(counts), 1, (1,), training, offsets_for(counts), NO_FACTORS)

    def note_negative_ids(self, spaces: Sequence[IdSpace]) -> None:
        """Keep tables from turning unsigned while a negative id may be on its way to a row."""
        if self.training and any(map(_CAN_BE_UNSIGNED, spaces)) and self.ids.min(initial=0) < 0:
            for number, space in enumerate(spaces):
                if space.can_be_unsigned:
                    space.note(self.ids[self.span(number)])

    def learns(self, number: int) -> bool:
        """Say whether a field's ids without a row read as their first values."""
        return self.training and number not in self.frozen

    def span(self, number: int) -> slice:
        """Give the part of ``ids`` that a field has."""
        first_bag, end_bag = number * self.bags, (number + 1) * self.bags
        if len(self.offsets):
            return slice(self.offsets[first_bag], self.offsets[end_bag])
        return slice(first_bag, end_bag)

    def bounds(self) -> list[int]:
        """Give where each field starts in ``ids``, and then where the last one ends."""
        first_bags = np.arange(self.fields + 1) * self.bags
        bounds = self.offsets[first_bags] if len(self.offsets) else first_bags
        return bounds.tolist()

    def keys(self, number: int, which: ndarray | slice = slice(None)) -> ndarray:
        """Give the keys of one field's ids, or of some of them."""
        ids = self.ids[self.span(number)][which]
        return self.strings[number][ids].keys() if number in self.strings else ids

    def with_arenas(
        self, spaces: Sequence[IdSpace], chosen: Container[int] | None = None
    ) -> StringBatch:
        """Pair its fields of strings, or the ``chosen`` among those, with their tables' arenas."""
        arenas: list[Arena | None] = [None] * self.fields
        for number in self.strings:
            if chosen is None or number in chosen:
                arenas[number] = spaces[number].arena
        return StringBatch(arenas, self.strings, self.ids, self.offsets, self.bags)

    def keep_only(self, kept: ndarray) -> None:
        """Take the ids that are not ``kept`` out of their bags."""
        if kept.all():
            return
        new_offsets = memory.empty((self.fields * self.bags + 1,), np.int64)
        count = bag_kernels.compact(self.ids, kept, self.offsets, new_offsets)
        self.ids = self.ids[:count]
        self.offsets = new_offsets
        self.kept = kept

    def weigh(self, combiners: Sequence[str], weights: ndarray | None) -> None:
        """Set each id's share of its bag, by each field's combiner and the given ids' weights."""
        if weights is not None:
            weights = np.array(weights, np.float32).reshape(-1)
            self.factors = weights if self.kept is None else weights[self.kept]
        if combiners.count("sum") == len(combiners):
            return
        if weights is None:
            self.factors = np.ones(len(self.ids), np.float32)
        codes = np.array([COMBINERS.index(combiner) for combiner in combiners])
        bag_kernels.weigh(self.offsets, self.bags, codes, self.factors)

    def distinct_ids(self, threads: Threads) -> DistinctIds:
        """Find each field's distinct ids, by merging a gradient that has no columns."""
        for number, strings in self.strings.items():
            strings.unify(self.ids[self.span(number)])
        count = len(self.ids)
        all_fields = np.arange(self.fields)
        source = kernels.Source(
            ids=self.ids,
            offsets=self.offsets,
            factors=NO_FACTORS,
            positions=NO_POSITIONS,
            bags=self.bags,
            columns=np.zeros(self.fields + 1, np.int64),
            grads=0,
            skip_absent=False,
        )
        result = kernels.Result(
            ids=memory.empty((count,), np.int64),
            positions=memory.empty((count,), np.int32),
            values=NO_FACTORS,
            starts=np.empty((2, self.fields + 1), np.int64),
            norms=np.empty(0),
        )
        scratch = memory.empty((kernels.scratch_size(count, self.fields),), np.int64)
        team = threads.team(_WORK_PER_ID * count)
        summers = all_fields  # Without a gradient, none of them is called.
        kernels.merge(team, summers, source, all_fields, False, kernels.SALT, scratch, result)
        starts = result.starts[0]
        return DistinctIds(result.ids[: starts[-1]], starts, result.positions)

    def of_distinct(self, distinct: DistinctIds) -> Batch:
        """Make a batch of its distinct ids. Each is a bag; of several fields, each field is one."""
        if self.fields == 1:
            bags = len(distinct.ids)
            offsets = NO_OFFSETS
        else:
            bags = 1
            offsets = distinct.starts
        batch = Batch(distinct.ids, self.fields, bags, (bags,), self.training, offsets, NO_FACTORS)
        batch.strings = self.strings
        batch.frozen = self.frozen
        return batch

    def select(self, fields: Sequence[int]) -> Batch:
        """Make a batch of some of its fields, after they have been weighed, to read their rows."""
        spans = [self.span(number) for number in fields]
        batch = replace(
            self,
            ids=np.concatenate([self.ids[span] for span in spans]),
            fields=len(fields),
            factors=np.concatenate([self.factors[span] for span in spans]),
            kept=None,
            strings=self.strings.select(fields),
            present=None,
            frozen=[place for place, number in enumerate(fields) if number in self.frozen],
        )
        if len(self.offsets):
            sizes = np.diff(self.offsets).reshape(self.fields, self.bags)[list(fields)]
            batch.offsets = np.append(0, sizes.cumsum())
        return batch


def renumbered(by_field: Mapping[int, T], fields: Sequence[int]) -> dict[int, T]:
    """Keep the entries of these fields, and key them by the fields' places in that list."""
    return {place: by_field[number] for place, number in enumerate(fields) if number in by_field}


def has_repeats(ids: ndarray) -> bool:
    batch = batch_of([IdSpace()], [ids], False)
    return len(batch.distinct_ids(DEFAULT_THREADS).ids) < len(ids)


def batch_of(
    spaces: Sequence[IdSpace],
    given: Sequence[object] | ndarray,
    training: bool,
    padding_id: Id | None = None,
    offsets: ndarray | None = None,
    names: Sequence[str] = (),
) -> Batch:
    """Read a container of ids for each table, and build their batch.

    All must have one shape. ``offsets`` divide each of them into bags.
    """
    names = names or [f"field {number}" for number in range(len(spaces))]
    columns = even_columns(given, names, kinds=[space.declared_kind for space in spaces])
    if offsets is not None:
        columns = [column_of(column) for column in columns]
        offsets = checked_offsets(offsets, len(columns[0].values))
        columns = [column.in_bags(offsets) for column in columns]
    return build_batch(spaces, columns, training, [padding_id] * len(spaces), names)


def even_columns(
    given: Sequence[object] | ndarray,
    names: Sequence[str],
    *,
    of_frame: bool = False,
    kinds: Sequence[str | None] = (),
) -> Columns:
    """Read a container of ids for each field. All must have one shape, with no lists."""
    together = read_together(given)
    if together is not None and len(together) == len(names):
        return together
    columns = []
    for name, ids, kind in zip(names, given, kinds or [None] * len(names), strict=True):
        with naming(name):
            column = column_of(ids, of_frame=of_frame, kind=kind)
            if column.offsets is not None:
                raise ValueError(UNEVEN)
        columns.append(column)
    if len({column.shape for column in columns}) > 1:
        shapes = {name: column.shape for name, column in zip(names, columns, strict=True)}
        raise ValueError(f"The fields' ids have shapes {shapes}. Give them all the same.")
    return columns


def check_examples(names: Sequence[str], counts: Sequence[int]) -> None:
    """Raise unless all fields have the same number of examples."""
    if counts.count(counts[0]) != len(counts):
        by_name = dict(zip(names, counts, strict=True))
        raise ValueError(f"The fields have {by_name} examples. Give them all the same number.")


def build_batch(
    spaces: Sequence[IdSpace],
    columns: Columns,
    training: bool,
    paddings: Sequence[Id | None],
    names: Sequence[str],
) -> Batch:
    """Join the fields' columns, without what is missing or padding.

    A column's lists are its bags, and without lists each id is one. The ids are checked against
    their table's kind. In ``training``, a table's first ids fix that kind.
    """
    if isinstance(columns, ndarray):
        if paddings.count(paddings[0]) == len(paddings) and _take_int64(spaces, training):
            batch = _batch_of_matrix(columns, training, paddings[0])
            batch.note_negative_ids(spaces)
            return batch
        columns = [column_of(np.asarray(ids)) for ids in columns]
    elif isinstance(columns, TextColumns) and _take_text(spaces, columns, training, paddings):
        return _batch_of_text(columns, training)
    columns = list(columns)
    new_kinds: dict[IdSpace, str | None] = {}  # Nothing is fixed until every field has passed.
    for number, space in enumerate(spaces):
        if columns[number].kind not in (space.kind, None):
            with naming(names[number]):
                column = columns[number] = space.converted(columns[number])
            kind = new_kinds.get(space, space.kind)
            if kind is None or space.widens(column.values, column.kind, kind):
                new_kinds[space] = column.kind
    batch = _batch_of_columns(columns, training, names)
    strings = {}
    present = {}
    masks: dict[int, ndarray] = {}
    for number, column in enumerate(columns):
        space = spaces[number]
        if column.strings is not None:
            strings[number] = column.strings
            if training and column.strings.lengths.max(initial=0) > MOST_BYTES_OF_NEW_ID:
                with naming(names[number]):
                    space.check_sizes(column.keys())
        if column.present is not None:
            present[number] = masks[number] = column.present
        kind = new_kinds.get(space, space.kind)
        if column.kind is None or (column.kind == kind and paddings[number] is None):
            continue
        with naming(names[number]):
            check_kind(column.values, column.kind, kind)
            if paddings[number] is not None:
                masks[number] = _mask_without(column, paddings[number], kind)
    batch.strings = FieldStrings.of(strings, len(columns))
    if present:
        batch.present = joined_per_id(columns, present, bool)
        batch.given_offsets = batch.offsets
    if masks:
        batch.keep_only(joined_per_id(columns, masks, bool))
    if training:
        for space, kind in new_kinds.items():
            space.kind = kind
    batch.note_negative_ids(spaces)
    return batch


def joined_per_id(
    columns: Sequence[Column], by_field: Mapping[int, ndarray], dtype: type
) -> ndarray:
    """Join the vectors that some fields have for their ids. The other fields get ones."""
    if len(columns) == 1:
        return by_field[0]
    vectors = [
        by_field[number] if number in by_field else np.ones(len(column.values), dtype)
        for number, column in enumerate(columns)
    ]
    return np.concatenate(vectors)


def _take_int64(spaces: Sequence[IdSpace], training: bool) -> bool:
    """Say whether all of these tables take int64 ids with no check, and no kind to be fixed."""
    kinds = {space.kind for space in spaces}
    return kinds == {"int64"} or (not training and kinds <= {"int64", None})


def _take_text(
    spaces: Sequence[IdSpace], columns: TextColumns, training: bool, paddings: Sequence[Id | None]
) -> bool:
    """Say whether all of these tables take the strings as they are, with no check."""
    if paddings.count(None) < len(paddings) or {space.kind for space in spaces} != {"string"}:
        return False
    return not training or columns.strings.lengths.max() <= MOST_BYTES_OF_NEW_ID


def _batch_of_text(columns: TextColumns, training: bool) -> Batch:
    """Take all fields at once, with no Python for each."""
    fields = len(columns)
    bags = columns.examples
    ids = _room_for(fields * bags)
    ids.reshape(fields, bags)[...] = np.arange(bags)
    strings = FieldStrings(columns.strings, _even_spans(fields, bags), range(fields))
    batch = Batch(ids, fields, bags, (bags,), training, NO_OFFSETS, NO_FACTORS, None, strings)
    if columns.present is not None:
        batch.present = columns.present
        batch.given_offsets = NO_OFFSETS
        batch.keep_only(columns.present)
    return batch


@functools.lru_cache(256)
def _even_spans(fields: int, size: int) -> ndarray:
    return size * (np.arange(fields)[:, None] + np.arange(2))


def _batch_of_matrix(matrix: ndarray, training: bool, padding_id: Id | None) -> Batch:
    """Copy all fields at once, with no Python for each."""
    ids = _room_for(matrix.size)
    ids.reshape(matrix.shape)[...] = matrix
    fields = len(matrix)
    bags = len(ids) // fields
    batch = Batch(ids, fields, bags, matrix.shape[1:], training, NO_OFFSETS, NO_FACTORS)
    if padding_id is not None:
        batch.keep_only(ids != padding_key(padding_id, "int64"))
    return batch


def _batch_of_columns(columns: Sequence[Column], training: bool, names: Sequence[str]) -> Batch:
    """Copy the columns' values and offsets, one field after another."""
    first = columns[0]
    if len(columns) == 1:
        ids = _room_for(len(first.values))
        ids[...] = first.values
        offsets = NO_OFFSETS if first.offsets is None else first.offsets
        return Batch(ids, 1, _bag_count(first), first.shape, training, offsets, NO_FACTORS)
    bag_counts = [_bag_count(column) for column in columns]
    check_examples(names, bag_counts)
    values = [column.values for column in columns]
    ids = np.concatenate(values, out=_room_for(sum(map(len, values))))
    offsets = _joined_offsets(columns, bag_counts[0])
    return Batch(ids, len(columns), bag_counts[0], first.shape, training, offsets, NO_FACTORS)


def _bag_count(column: Column) -> int:
    return len(column.values) if column.offsets is None else len(column.offsets) - 1


def _joined_offsets(columns: Sequence[Column], bags: int) -> ndarray:
    if all(column.offsets is None for column in columns):
        return NO_OFFSETS
    offsets = memory.empty((len(columns) * bags + 1,), np.int64)
    starts_by_field = offsets[:-1].reshape(len(columns), bags)
    starts_of_single_ids = np.arange(bags)
    first_id = 0
    for column, field_starts in zip(columns, starts_by_field, strict=True):
        starts = starts_of_single_ids if column.offsets is None else column.offsets[:-1]
        np.add(starts, first_id, out=field_starts)
        first_id += len(column.values)
    offsets[-1] = first_id
    return offsets


def _mask_without(column: Column, padding_id: Id | None, kind: str | None) -> ndarray:
    """Say which ids are present and are not the padding. Strings that are will not be hashed."""
    assert padding_id is not None
    key = padding_key(padding_id, kind)
    if column.strings is None:
        mask = column.values != key
    else:
        is_padding = column.strings.equal(key[0])
        column.strings.lengths[is_padding] = MISSING
        mask = ~is_padding[column.values]
    return mask if column.present is None else mask & column.present


def _room_for(count: int) -> ndarray:
    if count > MAX_IDS:
        raise ValueError(f"A batch has {count:,} ids; the most is 2**30 - 1. Split it.")
    return memory.empty((count,), np.int64)
