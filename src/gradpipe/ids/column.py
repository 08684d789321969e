"""One field's input, whatever held it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from .strings import Strings


@dataclass(eq=False, slots=True)
class Column:
    """Attributes:
    values: A vector: ids as int64 once they are checked, or the numbers of ``strings``.
    shape: As it was given. That of lists is their elements'.
    present: If some are missing, which are not. The others' values mean nothing.
    offsets: If each example is a list, its start, and then the end of the last.
    kind: Of its ids; None if it has none.
    """

    values: ndarray
    shape: tuple[int, ...]
    strings: Strings | None = None
    present: ndarray | None = None
    offsets: ndarray | None = None
    kind: str | None = None

    @classmethod
    def of(cls, values: ndarray | Strings, present: ndarray | None = None) -> Column:
        present = None if present is None or present.all() else present.reshape(-1)
        if isinstance(values, Strings):
            return cls(np.arange(len(values)), (len(values),), values, present)
        return cls(values.reshape(-1), values.shape, None, present)

    @classmethod
    def missing(cls, count: int) -> Column:
        return cls.of(np.zeros(count, np.int64), np.zeros(count, bool))

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Column:
        """Vectors of one type, or lists of it, one after another."""
        if len(parts) < 2:
            return parts[0] if parts else cls.missing(0)
        values = [part.values for part in parts]
        strings: list[Strings] = []
        for number, part in enumerate(parts):
            if part.strings is not None:
                values[number] = part.values + sum(map(len, strings))
                strings.append(part.strings)
        dtype = next((part.values.dtype for part in parts if part.mask.any()), np.int64)
        whole = cls.of(
            np.concatenate(values, dtype=dtype, casting="unsafe"),
            np.concatenate([part.mask for part in parts]),
        )
        whole.strings = Strings.joined(strings) if strings else None
        if parts[0].offsets is not None:
            whole.offsets = offsets_for(np.concatenate([part.sizes for part in parts]))
        return whole

    @property
    def mask(self) -> ndarray:
        return np.ones(len(self.values), bool) if self.present is None else self.present

    @property
    def sizes(self) -> ndarray:
        """Of its lists."""
        assert self.offsets is not None
        return np.diff(self.offsets)

    @property
    def examples(self) -> int:
        return self.shape[0] if self.offsets is None else len(self.offsets) - 1

    def take(self, places: ndarray, present: ndarray | None = None) -> Column:
        """The values at ``places``, which mean nothing where they are not ``present``."""
        if present is not None and not present.all():
            if not present.any():
                return Column.missing(len(places))
            places = np.where(present, places, places[present.argmax()])
        if self.present is not None:
            present = self.present[places] if present is None else self.present[places] & present
        return replace(
            Column.of(self.values[places], present), strings=self.strings, kind=self.kind
        )

    def spread(self, present: ndarray) -> Column:
        """A column in which these values stand where ``present``."""
        return self.take(np.cumsum(present) - 1, present)

    def flat(self) -> Column:
        return replace(self, shape=self.values.shape, offsets=None)

    def single(self) -> Column | None:
        """One id for each example, missing where its list is empty. None if any has several."""
        if self.offsets is None:
            return self.flat() if self.shape[1:] == (1,) else None
        sizes = self.sizes
        return self.flat().spread(sizes == 1) if sizes.max(initial=0) <= 1 else None

    def keys(self) -> ndarray:
        """Of the ids that are present: see `gradpipe.ids.keys`."""
        values = self.values if self.present is None else self.values[self.present]
        return values if self.strings is None else self.strings[values].keys()


def offsets_for(sizes: ndarray) -> ndarray:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def checked_offsets(offsets: ndarray, count: int) -> ndarray:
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
