"""Reading any library's Arrow array, through the C data interface. No string is copied."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from .column import Column, offsets_for
from .keys import NESTED, refusal
from .strings import MISSING, Strings

Pick = slice | ndarray  # Some of an array's elements.

_NUMBERS = dict(zip("cCsSiIlLefg", map(np.dtype, "bBhHiIqQefd"), strict=True))
_OFFSETS = {"u": "i", "z": "i", "+l": "i", "+vl": "i", "U": "q", "Z": "q", "+L": "q", "+vL": "q"}
_OTHERS = {
    "b": "bool",
    "d": "decimal",
    "t": "dates or times",
    "+s": "structs",
    "+m": "maps",
    "+u": "unions",
    "+r": "run-end encoded",
}
_INLINE = 12  # A view holds a string of up to so many bytes itself.
_MEMORY: Any = ctypes.c_char * (sys.maxsize >> 8)
_RELEASE = CFUNCTYPE(None, c_void_p)
_in_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Owned(ctypes.Structure):
    def __del__(self) -> None:
        if self._b_needsfree_ and self.release:  # A capsule's, or a child, is not this one's.
            self.release(ctypes.addressof(self))


class _Schema(_Owned):
    pass


class _Array(_Owned):
    pass


def _ending(kind: type[_Owned]) -> list[tuple[str, Any]]:
    links = [("children", POINTER(POINTER(kind))), ("dictionary", POINTER(kind))]
    return [*links, ("release", _RELEASE), ("private_data", c_void_p)]


_Schema._fields_ = [
    *(("format", c_char_p), ("name", c_void_p), ("metadata", c_void_p)),
    *(("flags", c_int64), ("n_children", c_int64), *_ending(_Schema)),
]
_Array._fields_ = [
    *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    *(("buffers", POINTER(c_void_p)), *_ending(_Array)),
]


class _Stream(ctypes.Structure):
    _fields_ = (
        ("get_schema", CFUNCTYPE(c_int, c_void_p, POINTER(_Schema))),
        ("get_next", CFUNCTYPE(c_int, c_void_p, POINTER(_Array))),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
    )


def is_arrow(given: object) -> bool:
    return hasattr(given, "__arrow_c_array__") or hasattr(given, "__arrow_c_stream__")


def read(given: Any) -> Column:
    chunks = given.chunks if type(given) is Exported else _chunks(given)
    return Column.joined([chunk.read(slice(0, chunk.length)) for chunk in chunks])


@dataclass(slots=True)
class Exported:
    """A table's column that is yet to be read."""

    chunks: list[_Chunk]


def columns_of(table: Any, count: int) -> list[Exported]:
    """One export for a whole table costs much less than one for each column."""
    batches = list(_chunks(table))
    return [Exported([batch.child(number) for batch in batches]) for number in range(count)]


def _chunks(given: Any) -> Iterator[_Chunk]:
    if hasattr(given, "__arrow_c_array__"):
        schema, array = capsules = given.__arrow_c_array__()
        yield _Chunk(
            _Schema.from_address(_in_capsule(schema, b"arrow_schema")),
            _Array.from_address(_in_capsule(array, b"arrow_array")),
            capsules,
        )
        return
    capsule = given.__arrow_c_stream__()
    address, schema = _in_capsule(capsule, b"arrow_array_stream"), _Schema()
    stream = _Stream.from_address(address)
    failed = stream.get_schema(address, schema)
    while not (failed := failed or stream.get_next(address, array := _Array())) and array.release:
        yield _Chunk(schema, array, array)
    if failed:
        raise ValueError(f"its Arrow stream failed: {stream.get_last_error(address)!r}.")


def _damaged(what: str) -> ValueError:
    return ValueError(f"its Arrow {what} are out of range, so it is damaged. Read it again.")


class _Chunk:
    """An array, whose buffers live as long as ``owner`` does."""

    def __init__(self, schema: _Schema, array: _Array, owner: object) -> None:
        self._schema, self._array, self._owner = schema, array, owner
        self._first, self.length = array.offset, array.length

    def child(self, number: int) -> _Chunk:
        schema, array = self._schema.children[number][0], self._array.children[number][0]
        return _Chunk(schema, array, (self._owner, self._schema))

    def _buffer(self, number: int, dtype: DTypeLike, count: int, skipped: int = 0) -> ndarray:
        if not (address := self._array.buffers[number]):
            return np.zeros(count, dtype)
        return np.frombuffer(_MEMORY.from_address(address), dtype, skipped + count)[skipped:]

    def _elements(self, number: int, dtype: DTypeLike, extra: int = 0) -> ndarray:
        return self._buffer(number, dtype, self.length + extra, self._first)

    def _places(self, pick: Pick) -> ndarray:
        places = np.arange(pick.start, pick.stop) if isinstance(pick, slice) else pick
        return places + self._first

    def _present(self, pick: Pick) -> ndarray | None:
        if not (self._array.null_count and self._array.buffers[0]):
            return None
        bits = self._buffer(0, np.uint8, -(-(self._first + self.length) // 8))
        if isinstance(pick, slice):
            start, count = self._first + pick.start, pick.stop - pick.start
            return np.unpackbits(bits[start // 8 :], None, start % 8 + count, "little")[
                start % 8 :
            ].view(bool)
        places = self._places(pick)
        return (bits[places >> 3] >> (places & 7) & 1).astype(bool)

    def read(self, pick: Pick) -> Column:
        code = self._schema.format.decode()
        if code == "n":
            return Column.missing(len(self._places(pick)))
        if code in _NUMBERS:
            values, present = self._elements(1, _NUMBERS[code])[pick], self._present(pick)
            if self._schema.dictionary:
                return self._decoded(values.astype(np.int64), present)
            return Column.of(values.copy(), present)
        if code in ("+l", "+L", "+vl", "+vL") or code.startswith("+w:"):
            return self._lists(code, pick, self._present(pick))
        if code not in ("u", "U", "z", "Z", "vu", "vz") and not code.startswith("w:"):
            raise refusal(next((v for k, v in _OTHERS.items() if code.startswith(k)), code))
        present = self._present(pick)
        strings = self._views(pick, present) if code[0] == "v" else self._strings(code, pick)
        if present is not None:
            strings.lengths[~present] = MISSING
        return Column.of(strings, present)

    def _decoded(self, codes: ndarray, present: ndarray | None) -> Column:
        """It costs the dictionary's size or the codes', whichever is less."""
        words = _Chunk(self._schema.dictionary[0], self._array.dictionary[0], self._owner)
        used = codes if present is None else codes[present]
        if len(used) and used.view(np.uint64).max() >= words.length:
            raise _damaged("dictionary's indices")
        every = words.length <= len(used)
        column = words.read(slice(0, words.length) if every else used)
        if column.offsets is not None:
            raise refusal("a dictionary of lists")
        if every:
            return column.take(codes, present)
        return column if present is None else column.spread(present)

    def _strings(self, code: str, pick: Pick) -> Strings:
        if code[0] == "w":
            width, places = int(code[2:]), self._places(pick)
            starts = (self._array.buffers[1] or 0) + width * places
            return Strings(starts, np.full(len(places), width), self._owner)
        offsets, data = self._elements(1, _OFFSETS[code], 1), self._array.buffers[2] or 0
        if isinstance(pick, slice):
            if offsets[pick.stop] > offsets[-1]:
                raise _damaged("offsets")
            return Strings.from_offsets(offsets[pick.start : pick.stop + 1], data, self._owner)
        starts, stops = offsets[pick].astype(np.int64), offsets[pick + 1].astype(np.int64)
        if ((starts < 0) | (stops < starts) | (stops > offsets[-1])).any():
            raise _damaged("offsets")
        return Strings(data + starts, stops - starts, self._owner)

    def _views(self, pick: Pick, present: ndarray | None) -> Strings:
        views = self._buffer(1, np.int32, 4 * self.length, 4 * self._first).reshape(-1, 4)[pick]
        lengths = views[:, 0].astype(np.int64) * (1 if present is None else present)
        starts = (self._array.buffers[1] or 0) + 4 + 16 * self._places(pick)
        if len(apart := np.flatnonzero(lengths.view(np.uint64) > _INLINE)):
            count, (buffers, offsets) = (
                self._array.n_buffers - 3,
                views[apart, 2:].T.astype(np.int64),
            )
            sizes = self._buffer(count + 2, np.int64, count)
            inside = (buffers | offsets | lengths[apart]).min() >= 0 and buffers.max() < count
            if not inside or (offsets + lengths[apart] > sizes[buffers]).any():
                raise _damaged("views")
            addresses = np.array([at or 0 for at in self._array.buffers[2 : 2 + count]])
            starts[apart] = addresses[buffers] + offsets
        return Strings(starts, lengths, self._owner)

    def divided(self, bounds: ndarray) -> Column:
        """Lists of its elements that follow one another."""
        first, last = int(bounds[0]), int(bounds[-1])
        if first < 0 or last > self.length or np.count_nonzero(bounds[1:] < bounds[:-1]):
            raise _damaged("lists")
        if (column := self.read(slice(first, last))).offsets is not None:
            raise ValueError(NESTED)
        column.offsets = bounds - first if first else bounds
        return column

    def _lists(self, code: str, pick: Pick, present: ndarray | None) -> Column:
        """A missing list is one missing element."""
        child = self.child(0)
        if code[1] == "w":
            starts = int(code[3:]) * self._places(pick)
            sizes = np.full(len(starts), int(code[3:]))
        elif code[1] == "v":
            starts, sizes = (
                self._elements(n, _OFFSETS[code])[pick].astype(np.int64) for n in (1, 2)
            )
        else:
            bounds = self._elements(1, _OFFSETS[code], 1)
            if present is None and isinstance(pick, slice):
                return child.divided(bounds[pick.start : pick.stop + 1].astype(np.int64))
            starts = bounds[:-1][pick].astype(np.int64)
            sizes = bounds[1:][pick] - starts
        if present is not None:
            starts, sizes = starts * present, sizes * present
        if len(starts) and ((starts | sizes).min() < 0 or (starts + sizes).max() > child.length):
            raise _damaged("lists")
        offsets = offsets_for(sizes)
        shifts = starts - offsets[:-1]
        if len(starts) and (shifts == shifts[0]).all():
            column = child.read(slice(int(shifts[0]), int(shifts[0] + offsets[-1])))
        else:
            column = child.read(np.repeat(shifts, sizes) + np.arange(offsets[-1]))
        if column.offsets is not None:
            raise ValueError(NESTED)
        if present is not None:
            column = column.spread(np.repeat(present, sizes + ~present))
            offsets = offsets_for(sizes + ~present)
        column.offsets = offsets
        return column
