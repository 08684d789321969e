"""Which ids a table takes, and in which form. A live table and its static copy agree on that."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from . import uuids
from .column import Column
from .conversion import as_kind, uuids_as_bytes, with_kind
from .keys import TEXT_KINDS, check_kind, string_hash
from .reading import ParsedIds, column_of, parsed

MOST_BYTES_OF_NEW_ID = 2**20


class TableKind:
    """A table's kind of id, and what else its ids so far decide about later ones.

    Attributes:
        declared_kind: The kind that the table was made with, to which other ids are converted.
        kind: The table's kind of id, or None until the first ids have fixed it.
        can_be_unsigned: Whether it is known to have had no negative id, and so can turn from int64
            to uint64. That is not known of a table that has rows in other processes.
        has_uuid_bytes: Whether each of its strings has 16 bytes, which is how release 0.1 kept
            UUIDs. None while it has had no string.
    """

    def __init__(self, declared_kind: str | None = None, *, is_whole: bool = True) -> None:
        self.declared_kind = declared_kind
        self.kind = declared_kind
        self.can_be_unsigned = is_whole and declared_kind is None
        self.has_uuid_bytes: bool | None = None
        self._hashes_of_long_ids: set[int] = set()

    @property
    def has_strings(self) -> bool:
        """Whether its keys are bytes, and not integers."""
        return self.kind in TEXT_KINDS

    def take_kind_of(self, other: TableKind) -> None:
        """Take the same ids as another table that has the same declared kind."""
        self.kind = other.kind
        self.can_be_unsigned = other.can_be_unsigned
        self.has_uuid_bytes = other.has_uuid_bytes

    def converted(self, column: Column) -> Column:
        """Give a checked column's ids in the table's form, if there is one for them."""
        if column.kind == self.kind:
            return column
        if (column.kind, self.kind) == ("uuid", "string"):
            if self.has_uuid_bytes:
                return uuids_as_bytes(column)
            return with_kind(column, "string") if self.declared_kind else column
        if (column.kind, self.kind) == ("string", "uuid"):
            return as_kind(column, "uuid")
        return as_kind(column, self.declared_kind)

    def parse(self, ids: object) -> ParsedIds:
        """Read ids for a call on the table, which takes neither lists nor missing values."""
        return parsed(self.converted(column_of(ids, kind=self.declared_kind)))

    def widens(self, keys: ndarray, kind: str | None, table_kind: str | None) -> bool:
        """Say whether these keys turn the table from ``table_kind``, int64, to uint64."""
        if (table_kind, kind) != ("int64", "uint64") or not self.can_be_unsigned:
            return False
        return keys.min(initial=0) < 0

    def kind_with(self, keys: ndarray, kind: str | None) -> str | None:
        """Give the table's kind once it has taken these keys, or raise if it cannot take them."""
        if self.widens(keys, kind, self.kind):
            return kind
        check_kind(keys, kind, self.kind)
        return self.kind or kind

    def note(self, keys: ndarray) -> None:
        """Note keys that get rows, or may get them."""
        if not len(keys):
            return
        if keys.dtype != object:
            self.can_be_unsigned = self.can_be_unsigned and bool(keys.min() >= 0)
            return
        lengths = np.fromiter(map(len, keys), np.int64, len(keys))
        if self.has_uuid_bytes is not False:
            self.has_uuid_bytes = bool((lengths == uuids.BYTES).all())
        self._hashes_of_long_ids.update(map(string_hash, keys[lengths > MOST_BYTES_OF_NEW_ID]))

    def check_sizes(self, keys: ndarray) -> None:
        """Refuse strings that are too long, unless the table was saved with them."""
        if keys.dtype != object or max(map(len, keys), default=0) <= MOST_BYTES_OF_NEW_ID:
            return
        for key in keys:
            if len(key) > MOST_BYTES_OF_NEW_ID and string_hash(key) not in self._hashes_of_long_ids:
                raise ValueError(
                    f"an id has {len(key):,} bytes, and the most is 1 MiB. Is a quote in the file "
                    "not closed? If the id is meant, pass a hash of it."
                )
