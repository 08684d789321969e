"""Reading any library's Arrow array as a `Column`. No string is copied.

nanoarrow imports the array through Arrow's C interface, and releases it. The buffers are read by
their addresses and checked here, since nanoarrow's own views refuse polars's columns of nulls and
cannot read list views. Arrow's "Columnar Format" describes each layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import nanoarrow
import numpy as np
from numpy import ndarray

from gradpipe.kernels import text as kernels

from .column import Column, offsets_for
from .conversion import as_uuids
from .keys import NESTED, objects, refusal
from .strings import MISSING, Strings

Selection = slice | ndarray  # Some of an array's elements: a range of them, or their numbers.

_BYTE = np.dtype(np.uint8)
_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)

# Arrow's format strings, with the type of their values or of their offsets.
_NUMBERS: dict[str, np.dtype] = {
    "c": np.dtype(np.int8),
    "C": np.dtype(np.uint8),
    "s": np.dtype(np.int16),
    "S": np.dtype(np.uint16),
    "i": np.dtype(np.int32),
    "I": np.dtype(np.uint32),
    "l": np.dtype(np.int64),
    "L": np.dtype(np.uint64),
    "e": np.dtype(np.float16),
    "f": np.dtype(np.float32),
    "g": np.dtype(np.float64),
}
_DATES = {"tdD": "D", "tdm": "ms", "tss:": "s", "tsm:": "ms", "tsu:": "us", "tsn:": "ns"}  # Units.
_BOOLEANS = "b"
_DECIMALS = "d:"  # The precision and the scale follow, and perhaps the bits.
_STRINGS: dict[str, np.dtype] = {"u": _INT32, "z": _INT32, "U": _INT64, "Z": _INT64}
_LISTS: dict[str, np.dtype] = {"+l": _INT32, "+L": _INT64}
_LIST_VIEWS: dict[str, np.dtype] = {"+vl": _INT32, "+vL": _INT64}
_STRING_VIEWS = "vu", "vz"
_NULLS = "n"
_FIXED_STRINGS = "w:"  # The size follows.
_FIXED_LISTS = "+w:"
_EXTENSION = b"ARROW:extension:name"  # A key of the metadata.
_UUIDS = b"arrow.uuid"
_NAMES_OF_REFUSED = {
    "t": "times",
    "+s": "structs",
    "+m": "maps",
    "+u": "unions",
    "+r": "run-end encoded",
}

_VIEW_BYTES = 16
_LONGEST_INLINE = 12  # A view holds a string of up to so many bytes itself, after its length.


@dataclass(slots=True)
class ImportedColumn:
    """One column of an imported table, which is yet to be read."""

    chunks: list[Any]


def is_arrow(given: object) -> bool:
    return hasattr(given, "__arrow_c_array__") or hasattr(given, "__arrow_c_stream__")


def read(given: Any) -> Column:
    """Read an Arrow array, a chunked one or an `ImportedColumn`."""
    chunks = given.chunks if type(given) is ImportedColumn else _import(given)
    columns = []
    for chunk in chunks:
        array = _Array(chunk)
        columns.append(array.read(slice(0, array.length)))
    return Column.joined(columns)


def columns_of(table: Any, count: int) -> list[ImportedColumn]:
    """Import a table of ``count`` columns at once, which costs much less than each by itself."""
    batches = _import(table)
    return [ImportedColumn([batch.child(number) for batch in batches]) for number in range(count)]


def text_of_all(columns: Sequence[ImportedColumn]) -> tuple[Strings, ndarray | None] | None:
    """Give the strings of all columns, and which are present, if each is one chunk of text."""
    described: list[int] = []
    arrays = []
    for column in columns:
        if len(column.chunks) != 1:
            return None
        array = column.chunks[0]
        offsets_type = _STRINGS.get(array.schema.format)
        if offsets_type is None or not array.length:
            return None
        bits, offsets, text = array.buffers
        described += bits if array.null_count else 0, offsets, text, array.offset
        described.append(offsets_type.itemsize)
        arrays.append(array)
    lengths = {array.length for array in arrays}
    if len(lengths) > 1:
        return None
    strings = Strings.empty(len(arrays) * lengths.pop(), arrays)
    matrix = np.array(described).reshape(len(arrays), -1)
    nulls = kernels.from_arrow(matrix, strings.starts, strings.lengths)
    if nulls < 0:
        return None
    return strings, strings.lengths != MISSING if nulls else None


def _import(given: Any) -> list[Any]:
    """Give the chunks of an array or a table, as nanoarrow's arrays."""
    if hasattr(given, "__arrow_c_array__"):
        # c_array_stream takes this too, but can crash on string views.
        return [nanoarrow.c_array(given)]
    stream = nanoarrow.c_array_stream(given)
    try:
        return list(stream)
    except RuntimeError as error:
        raise ValueError(f"its Arrow stream failed: {error}") from error


def _damaged(what: str) -> ValueError:
    return ValueError(f"its Arrow {what} are out of range, so it is damaged. Read it again.")


def _refusal_of(format_string: str) -> TypeError:
    for prefix, name in _NAMES_OF_REFUSED.items():
        if format_string.startswith(prefix):
            return refusal(name)
    return refusal(format_string)


class _Memory:
    """Lets NumPy read a vector at an address, which ``owner`` keeps alive."""

    __slots__ = "__array_interface__", "owner"

    def __init__(self, address: int, dtype: np.dtype, count: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (count,),
            "typestr": dtype.str,
            "version": 3,
        }


class _Array:
    """One chunk of a column, or the child of one. It may start anywhere in its buffers."""

    def __init__(self, imported: Any) -> None:
        self._imported = imported  # The buffers live as long as this does.
        self._addresses: tuple[int, ...] = imported.buffers  # An absent buffer has 0.
        self._format: str = imported.schema.format
        self._first: int = imported.offset
        self.length: int = imported.length

    def read(self, selection: Selection) -> Column:
        """Read some of the elements."""
        if self._format == _NULLS:
            return Column.missing(len(self._places(selection)))
        if self._format in _NUMBERS:
            return self._read_numbers(selection)
        if self._format == _BOOLEANS:
            return Column.of(self._bits(1, selection), self._present(selection))
        if self._format in _DATES:
            counts = self._values(1, _INT32 if self._format == "tdD" else _INT64)[selection]
            dates = counts.astype(f"datetime64[{_DATES[self._format]}]")
            return Column.of(dates, self._present(selection))
        if self._format.startswith(_DECIMALS):
            return self._read_decimals(selection)
        if self._format in _LISTS or self._format in _LIST_VIEWS:
            return self._read_lists(selection)
        if self._format.startswith(_FIXED_LISTS):
            return self._read_lists(selection)
        return self._read_strings(selection)

    # Buffers

    def _buffer(self, number: int, dtype: np.dtype, count: int, skipped: int = 0) -> ndarray:
        """View ``count`` values of a buffer, after the ``skipped`` ones."""
        address = self._addresses[number]
        if not address:
            return np.zeros(count, dtype)
        start = address + skipped * dtype.itemsize
        return np.asarray(_Memory(start, dtype, count, self._imported))

    def _values(self, number: int, dtype: np.dtype) -> ndarray:
        """View a buffer that has one value for each element."""
        return self._buffer(number, dtype, self.length, self._first)

    def _offsets(self, dtype: np.dtype) -> ndarray:
        """View where each string or list starts, and then where the last one ends."""
        if not self.length:  # Its buffer may have no bytes.
            return np.zeros(1, dtype)
        return self._buffer(1, dtype, self.length + 1, self._first)

    def _places(self, selection: Selection) -> ndarray:
        """Give the selected elements' places, counted from the start of the buffers."""
        if isinstance(selection, slice):
            return np.arange(selection.start, selection.stop) + self._first
        return selection + self._first

    def _present(self, selection: Selection) -> ndarray | None:
        """Say which of the selected elements are not null, or give None if the array has none."""
        if not self._imported.null_count or not self._addresses[0]:
            return None
        return self._bits(0, selection)

    def _bits(self, number: int, selection: Selection) -> ndarray:
        """Read a buffer that has one bit for each element."""
        bits = self._buffer(number, _BYTE, (self._first + self.length + 7) // 8)
        if isinstance(selection, slice):
            first_byte, first_bit = divmod(self._first + selection.start, 8)
            count = first_bit + selection.stop - selection.start
            flags = np.unpackbits(bits[first_byte:], count=count, bitorder="little")
            return flags[first_bit:].view(bool)
        places = self._places(selection)
        flags = (bits[places >> 3] >> (places & 7)) & 1
        return flags.astype(bool)

    # Numbers and dictionaries

    def _read_numbers(self, selection: Selection) -> Column:
        values = self._values(1, _NUMBERS[self._format])[selection]
        present = self._present(selection)
        dictionary = self._imported.dictionary
        if dictionary is None:
            return Column.of(values.copy(), present)
        return _Array(dictionary)._decode(values.astype(np.int64), present)

    def _read_decimals(self, selection: Selection) -> Column:
        _, scale, *bits = map(int, self._format.removeprefix(_DECIMALS).split(","))
        size = bits[0] // 8 if bits else 16
        data = self._buffer(1, _BYTE, size * self.length, size * self._first).reshape(-1, size)
        digits = [int.from_bytes(row.tobytes(), "little", signed=True) for row in data[selection]]
        decimals = objects(Decimal(f"{number}e{-scale}") for number in digits)
        return Column.of(decimals, self._present(selection))

    def _decode(self, codes: ndarray, present: ndarray | None) -> Column:
        """Read this dictionary's entries for ``codes``, at the cost of the shorter of the two."""
        used_codes = codes if present is None else codes[present]
        if len(used_codes) and used_codes.view(np.uint64).max() >= self.length:
            raise _damaged("dictionary's indices")
        reads_all = self.length <= len(used_codes)
        entries = self.read(slice(0, self.length) if reads_all else used_codes)
        if entries.offsets is not None:
            raise refusal("a dictionary of lists")
        if reads_all:
            return entries.take(codes, present)
        return entries if present is None else entries.spread(present)

    # Strings

    def _read_strings(self, selection: Selection) -> Column:
        if self._format in _STRINGS:
            strings = self._strings_by_offsets(selection)
            present = self._present(selection)
        elif self._format in _STRING_VIEWS:
            present = self._present(selection)
            strings = self._strings_by_views(selection, present)
        elif self._format.startswith(_FIXED_STRINGS):
            strings = self._strings_of_fixed_size(selection)
            present = self._present(selection)
            if dict(self._imported.schema.metadata or {}).get(_EXTENSION) == _UUIDS:
                return as_uuids(Column.of(strings, present))
        else:
            raise _refusal_of(self._format)
        if present is not None:
            strings.lengths[~present] = MISSING
        return Column.of(strings, present)

    def _strings_by_offsets(self, selection: Selection) -> Strings:
        offsets = self._offsets(_STRINGS[self._format])
        text_address = self._addresses[2]
        text_size = offsets[-1]
        if isinstance(selection, slice):
            if offsets[selection.stop] > text_size:
                raise _damaged("offsets")
            selected = offsets[selection.start : selection.stop + 1]
            return Strings.from_offsets(selected, text_address, self._imported)
        starts = offsets[selection].astype(np.int64)
        stops = offsets[selection + 1].astype(np.int64)
        if ((starts < 0) | (stops < starts) | (stops > text_size)).any():
            raise _damaged("offsets")
        return Strings(text_address + starts, stops - starts, self._imported)

    def _strings_of_fixed_size(self, selection: Selection) -> Strings:
        size = int(self._format.removeprefix(_FIXED_STRINGS))
        places = self._places(selection)
        starts = self._addresses[1] + size * places
        return Strings(starts, np.full(len(places), size), self._imported)

    def _strings_by_views(self, selection: Selection, present: ndarray | None) -> Strings:
        """Read views, which are four int32: length, prefix, buffer and offset in that buffer."""
        views = self._buffer(1, _INT32, 4 * self.length, 4 * self._first).reshape(-1, 4)[selection]
        lengths = views[:, 0].astype(np.int64)
        if present is not None:
            lengths *= present  # A null's view may hold anything.
        starts = self._addresses[1] + _VIEW_BYTES * self._places(selection) + _INT32.itemsize
        long = np.flatnonzero(lengths.view(np.uint64) > _LONGEST_INLINE)  # Negative ones too.
        if len(long):
            buffers, offsets = views[long, 2:].T.astype(np.int64)
            starts[long] = self._addresses_in_text(buffers, offsets, lengths[long])
        return Strings(starts, lengths, self._imported)

    def _addresses_in_text(self, buffers: ndarray, offsets: ndarray, lengths: ndarray) -> ndarray:
        """Locate long strings in the buffers of text, whose sizes are in the array's last one."""
        text_addresses = np.array(self._addresses[2:-1], np.int64)
        text_sizes = self._buffer(-1, _INT64, len(text_addresses))
        if (buffers | offsets | lengths).min() < 0 or buffers.max() >= len(text_addresses):
            raise _damaged("views")
        if (offsets + lengths > text_sizes[buffers]).any():
            raise _damaged("views")
        return text_addresses[buffers] + offsets

    # Lists

    def _read_lists(self, selection: Selection) -> Column:
        """Read lists, of which a missing one becomes a list of one missing element."""
        elements = _Array(self._imported.child(0))
        present = self._present(selection)
        if self._format in _LISTS and present is None and isinstance(selection, slice):
            offsets = self._offsets(_LISTS[self._format])[selection.start : selection.stop + 1]
            return elements._in_adjacent_lists(offsets.astype(np.int64))
        starts, sizes = self._starts_and_sizes(selection)
        if present is None:
            return elements._in_lists(starts, sizes)
        column = elements._in_lists(starts * present, sizes * present)
        return column.spread_lists(present)

    def _starts_and_sizes(self, selection: Selection) -> tuple[ndarray, ndarray]:
        """Say where each of the selected lists starts among the elements, and how long it is."""
        if self._format in _LISTS:
            offsets = self._offsets(_LISTS[self._format])
            starts = offsets[:-1][selection].astype(np.int64)
            return starts, offsets[1:][selection] - starts
        if self._format in _LIST_VIEWS:
            dtype = _LIST_VIEWS[self._format]
            starts = self._values(1, dtype)[selection].astype(np.int64)
            return starts, self._values(2, dtype)[selection].astype(np.int64)
        size = int(self._format.removeprefix(_FIXED_LISTS))
        starts = size * self._places(selection)
        return starts, np.full(len(starts), size)

    def _in_adjacent_lists(self, offsets: ndarray) -> Column:
        """Read these elements as lists, each of which starts where the one before it ends."""
        first, last = int(offsets[0]), int(offsets[-1])
        if first < 0 or last > self.length or np.count_nonzero(offsets[1:] < offsets[:-1]):
            raise _damaged("lists")
        return self._as_lists(slice(first, last), offsets - first if first else offsets)

    def _in_lists(self, starts: ndarray, sizes: ndarray) -> Column:
        """Read these elements as lists, which may lie anywhere among them."""
        if len(starts) and ((starts | sizes).min() < 0 or (sizes > self.length - starts).any()):
            raise _damaged("lists")
        offsets = offsets_for(sizes)
        shifts = starts - offsets[:-1]
        if len(starts) and (shifts == shifts[0]).all():  # They are adjacent after all.
            first = int(shifts[0])
            return self._as_lists(slice(first, first + int(offsets[-1])), offsets)
        return self._as_lists(np.repeat(shifts, sizes) + np.arange(offsets[-1]), offsets)

    def _as_lists(self, selection: Selection, offsets: ndarray) -> Column:
        column = self.read(selection)
        if column.offsets is not None:
            raise ValueError(NESTED)
        column.offsets = offsets
        return column
