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
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16)},
    **{
        f"{k}{bits}": f"{k[0].upper()}{bits}" for k in ("int", "uint", "float") for bits in (32, 64)
    },
    "bool": "BOOL",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "C128",
}
_TYPES = {code: name for name, code in _CODES.items()}


def _layout(arrays: Arrays) -> tuple[ndarray, list[str]]:
    """The bytes that come first, and the order of the arrays after them."""
    header, end = {}, 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):
        array = arrays[name]
        span = end, (end := end + array.nbytes)
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), list(header)


def in_pieces(arrays: Arrays) -> list[ndarray]:
    """uint8 vectors that follow one another in a file. Contiguous arrays are not copied."""
    first, names = _layout(arrays)
    return [first, *(arrays[name].ravel().view(np.uint8) for name in names)]


def pack(arrays: Arrays) -> ndarray:
    """A uint8 vector. ``arrays`` is emptied as it is copied."""
    first, _ = _layout(arrays)
    data = np.zeros(len(first) + sum(array.nbytes for array in arrays.values()), np.uint8)
    data[: len(first)] = first
    for name, view in unpack(data).items():
        view[...] = arrays.pop(name)
    return data


def unpack(data: ndarray) -> Arrays:
    """Views of a uint8 vector, which may go on after the last of them."""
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
        dtype, shape = np.dtype(_TYPES[entry["dtype"]]), entry["shape"]
        begin, end = (start + offset for offset in entry["data_offsets"])
        fits = start <= begin <= end <= len(data) and min(shape, default=0) >= 0
        if not fits or end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its array {name!r} is cut short or damaged")
        arrays[name] = data[begin:end].view(dtype).reshape(shape)
    return arrays
