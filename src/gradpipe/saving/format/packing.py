"""Named arrays as one run of bytes, in safetensors' layout.

That library copies twice in each direction, which a whole table cannot afford, and cannot read
bfloat16 into NumPy.
"""

from __future__ import annotations

import json
import math

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays

_CODES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "C128",
}
_TYPES = {code: name for name, code in _CODES.items()}


def _layout(arrays: Arrays) -> tuple[ndarray, list[str]]:
    """Return the bytes that come first, and the order of the arrays after them."""
    header = {}
    start = 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):
        array = arrays[name]
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (start, start + array.nbytes),
        }
        start += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), list(header)


def in_pieces(arrays: Arrays) -> list[ndarray]:
    """Return uint8 vectors that follow one another in a file. No contiguous array is copied."""
    first, names = _layout(arrays)
    return [first, *(arrays[name].ravel().view(np.uint8) for name in names)]


def pack(arrays: Arrays) -> ndarray:
    """Return one uint8 vector. ``arrays`` is emptied as it is copied."""
    first, _ = _layout(arrays)
    data = np.zeros(len(first) + sum(array.nbytes for array in arrays.values()), np.uint8)
    data[: len(first)] = first
    for name, view in unpack(data).items():
        view[...] = arrays.pop(name)
    return data


def unpack(data: ndarray) -> Arrays:
    """Return views of a uint8 vector, which may go on after the last of them."""
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if data.dtype != np.uint8 or data.ndim != 1 or start > len(data):
        raise ValueError("its bytes are cut short, or are not those of saved arrays")
    try:
        header = json.loads(data[8:start].tobytes())
    except ValueError:
        raise ValueError("its bytes are not those of saved arrays") from None
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        dtype = np.dtype(_TYPES[entry["dtype"]])
        shape = entry["shape"]
        begin, end = (start + offset for offset in entry["data_offsets"])
        fits = start <= begin <= end <= len(data) and min(shape, default=0) >= 0
        if not fits or end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its array {name!r} is cut short or damaged")
        arrays[name] = data[begin:end].view(dtype).reshape(shape)
    return arrays
