"""bfloat16, which NumPy lacks: float32 that has its values, and uint16 that has its bits."""

import ctypes

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.kernels import rows as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory


def keys_for(head: Head, handles: ndarray) -> ndarray:
    """Return the int32 by which the table's coming update rounds each of these ids' rows."""
    keys = np.empty(len(handles), np.int32)
    kernels.rounding_keys(ctypes.addressof(head), memory.plain(handles, np.int64), keys)
    return keys


def rounded(rows: ndarray, keys: ndarray = NO_POSITIONS) -> ndarray:
    """Copy rows with the nearest values, or with ``keys``, those that an update would store."""
    assert len(keys) in (0, len(rows))
    copy = np.array(rows, np.float32, order="C")
    kernels.round_rows(copy, keys)
    return copy


def as_bits(rows: ndarray) -> ndarray:
    """Return the upper halves of float32 rows that have been `rounded`."""
    return (rows.view(np.uint32) >> 16).astype(np.uint16)


def from_bits(bits: ndarray) -> ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
