"""What the kernels assume of the compiler."""

import numba
import numpy as np
from rig import same

from gradpipe.kernels.runtime import vector
from gradpipe.kernels.runtime.jit import inline


@inline
def copy(first, second, target, count):
    source = first + second
    if count:  # The sum is then made again beside the load, from a pointer and an offset.
        vector.store(target, count, vector.load(source, count))


@numba.njit
def copy_from_either_term(source, target):
    copy(0, source, target, 16)
    copy(source, 0, target + 64, 16)


def test_either_term_of_an_address_may_be_zero():
    source, target = np.arange(16, dtype=np.float32), np.zeros((2, 16), np.float32)
    copy_from_either_term(source.ctypes.data, target.ctypes.data)
    same(target, [source, source])
