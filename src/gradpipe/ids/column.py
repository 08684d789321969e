"""One field's input, whatever container held it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from .strings import Strings


@dataclass(eq=False, slots=True)
class Column:
    """The ids or weights of one field, as a flat vector with its structure beside it.

    Attributes:
        values: The vector. Once checked, it holds int64 ids, or the numbers of ``strings``.
        shape: The shape that was given. For lists, that of all their elements.
        present: Which values are not missing, if any is. A missing one's value means nothing.
        offsets: If each example is a list, where each starts, and then where the last one ends.
        kind: The kind of its ids, once checked; UUIDs have theirs at once. None if it has no ids.
    """

    values: ndarray
    shape: tuple[int, ...]
    strings: Strings | None = None
    present: ndarray | None = None
    offsets: ndarray | None = None
    kind: str | None = None

    @classmethod
    def of(cls, values: ndarray | Strings, present: ndarray | None = None) -> Column:
        """Make a column of numbers of any shape, or of strings."""
        if present is not None:
            present = None if present.all() else present.reshape(-1)
        if isinstance(values, Strings):
            count = len(values)
            return cls(np.arange(count), (count,), values, present)
        return cls(values.reshape(-1), values.shape, None, present)

    @classmethod
    def missing(cls, count: int) -> Column:
        """Make a column in which every value is missing."""
        return cls.of(np.zeros(count, np.int64), np.zeros(count, bool))

    @classmethod
    def joined(cls, chunks: Sequence[Column]) -> Column:
        """Put the chunks of one column one after another."""
        if not chunks:
            return cls.missing(0)
        if len(chunks) == 1:
            return chunks[0]
        values = []
        strings = []
        string_count = 0
        for chunk in chunks:
            if chunk.strings is None:
                values.append(chunk.values)
            else:
                values.append(chunk.values + string_count)
                strings.append(chunk.strings)
                string_count += len(chunk.strings)
        # The type of a chunk that has only missing values means nothing.
        dtype = next((chunk.values.dtype for chunk in chunks if chunk.mask.any()), np.int64)
        present = np.concatenate([chunk.mask for chunk in chunks])
        column = cls.of(np.concatenate(values, dtype=dtype, casting="unsafe"), present)
        if strings:
            column.strings = Strings.joined(strings)
            column.kind = next(filter(None, (chunk.kind for chunk in chunks)), None)
        if chunks[0].offsets is not None:
            column.offsets = offsets_for(np.concatenate([chunk.sizes for chunk in chunks]))
        return column

    @property
    def mask(self) -> ndarray:
        """Which values are present, also if all are."""
        return np.ones(len(self.values), bool) if self.present is None else self.present

    @property
    def sizes(self) -> ndarray:
        """The length of each list."""
        assert self.offsets is not None
        return np.diff(self.offsets)

    @property
    def examples(self) -> int:
        """The number of lists, or else the length of the first axis."""
        return self.shape[0] if self.offsets is None else len(self.offsets) - 1

    def take(self, places: ndarray, present: ndarray | None = None) -> Column:
        """Make a column of the values at ``places``, which are missing where not ``present``."""
        if present is not None and not present.all():
            if not present.any():
                return Column.missing(len(places))
            valid_place = places[present.argmax()]
            places = np.where(present, places, valid_place)
        if self.present is not None:
            present = self.present[places] if present is None else self.present[places] & present
        column = Column.of(self.values[places], present)
        column.strings = self.strings
        column.kind = self.kind
        return column

    def spread(self, present: ndarray) -> Column:
        """Make a longer column, which has these values in order where ``present`` is true."""
        return self.take(np.cumsum(present) - 1, present)

    def spread_lists(self, present: ndarray) -> Column:
        """Give one missing element to each list that is not ``present``, and so far is empty."""
        sizes = self.sizes + ~present
        column = self.spread(np.repeat(present, sizes))
        column.offsets = offsets_for(sizes)
        return column

    def flat(self) -> Column:
        """Give the same values as one vector, with no lists."""
        return replace(self, shape=self.values.shape, offsets=None)

    def in_bags(self, offsets: ndarray) -> Column:
        """Give the same values as lists with these offsets."""
        return Column(
            self.values, self.values.shape, self.strings, self.present, offsets, self.kind
        )

    def rows_as_bags(self) -> Column:
        """Give each row of a matrix as a list, or each value of a vector as a list of one."""
        bag_size = self.shape[1] if len(self.shape) > 1 else 1
        return self.in_bags(np.arange(self.shape[0] + 1) * bag_size)

    def single(self) -> Column | None:
        """Give one id for each example, missing where its list is empty. None if any has more."""
        if self.offsets is None:
            return self.flat() if self.shape[1:] == (1,) else None
        sizes = self.sizes
        return self.flat().spread(sizes == 1) if sizes.max(initial=0) <= 1 else None

    def last_of_each(self, count: int, is_padding: ndarray) -> Column:
        """Give each list's last ``count`` values in a row, which missing values fill up.

        Padding at a list's end is dropped first, and other padding becomes missing.
        """
        assert self.offsets is not None
        places_after = np.arange(1, len(self.values) + 1)
        after_last_id = np.maximum.accumulate(np.where(is_padding, 0, places_after))
        ends = np.append(0, after_last_id)[self.offsets[1:]]
        starts = np.maximum(self.offsets[:-1], ends - count)
        places = starts[:, None] + np.arange(count)
        present = places < ends[:, None]
        present[present] = ~is_padding[places[present]]
        column = self.take(places.reshape(-1), present.reshape(-1))
        column.shape = places.shape
        return column

    def keys(self) -> ndarray:
        """Give the keys of the ids that are present: see `gradpipe.ids.keys`."""
        values = self.values if self.present is None else self.values[self.present]
        return values if self.strings is None else self.strings[values].keys()


def offsets_for(sizes: ndarray) -> ndarray:
    """Give where each of some adjacent lists starts, and then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def checked_offsets(offsets: ndarray, count: int) -> ndarray:
    """Give a user's offsets as int64, or raise unless they divide ``count`` ids into bags."""
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu":
        raise TypeError(
            f"offsets are {offsets.dtype} of shape {offsets.shape}. Pass a vector of integers."
        )
    offsets = offsets.astype(np.int64)
    spans_all = len(offsets) and offsets[0] == 0 and offsets[-1] == count
    if not spans_all or np.count_nonzero(offsets[1:] < offsets[:-1]):
        raise ValueError(
            f"offsets do not divide {count} ids into bags. They must start at 0, never fall, and "
            "stay within the ids."
        )
    return offsets
