"""The value that a row starts with, which depends only on the table's seed and on its id."""

import ctypes

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import hashes
from gradpipe.ids.space import IdSpace
from gradpipe.init import Normal, TruncatedNormal, Uniform
from gradpipe.kernels import rows as kernels
from gradpipe.kernels.head import Head

from .options import Options


def describe_initializer(options: Options, head: Head) -> None:
    """Tell the kernels the width and the initializer. A function's values are filled in later."""
    initializer = options.initializer
    head.dim = options.dim
    if isinstance(initializer, Normal):
        is_truncated = isinstance(initializer, TruncatedNormal)
        head.first_kind = kernels.TRUNCATED if is_truncated else kernels.NORMAL
        head.first_a = initializer.mean
        head.first_b = initializer.std
    elif isinstance(initializer, Uniform):
        head.first_kind = kernels.UNIFORM
        head.first_a = (initializer.low + initializer.high) / 2
        head.first_b = (initializer.high - initializer.low) / 2
    else:
        head.first_kind = kernels.CONSTANT
        head.first_a = 0 if callable(initializer) else float(initializer)


def first_rows(options: Options, keys: ndarray, space: IdSpace, seed: int) -> ndarray:
    """Return the first value of each key's row, as float32."""
    rows = np.empty((len(keys), options.dim), np.float32)
    if not len(keys):
        return rows
    if callable(options.initializer):
        made = np.asarray(options.initializer(space.public(keys.copy())))
        if made.shape != rows.shape or made.dtype.kind not in "fiu":
            raise ValueError(
                f"The initializer returned {made.dtype} of shape {made.shape} for {len(keys)} "
                f"ids. Return numbers of shape {rows.shape}."
            )
        rows[:] = made
    else:
        head = Head(seed=seed)
        describe_initializer(options, head)
        kernels.first_rows(ctypes.addressof(head), hashes(keys), rows)
    return rows
