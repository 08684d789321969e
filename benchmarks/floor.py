"""A step against its floor: the memory traffic that no step can avoid.

The floor reads each id's row by its number into the output, and then adds the output's gradient
to that row, on all threads and with prefetching. It has no index, merging, state or checks.
"""

import contestants as c
import numba
import numpy as np
import torch
from embeddings import ROUNDS, steps_for
from measure import THREADS, cycle, ms, race, show, spread
from workloads import WORKLOADS

from gradpipe.kernels.runtime.machine import prefetch

AHEAD = 16  # Rows.


@numba.njit(inline="always")
def _prefetch_row(matrix, row):
    for offset in range(0, matrix.strides[0], 64):
        prefetch(np.int64(matrix.ctypes.data) + row * matrix.strides[0] + offset)


@numba.njit(parallel=True, fastmath=True)
def _step(matrix, rows, sums, gradient):
    bag_size = len(rows) // len(sums)
    for bag in numba.prange(len(sums)):
        for column in range(matrix.shape[1]):
            sums[bag, column] = 0
        for place in range(bag * bag_size, (bag + 1) * bag_size):
            _prefetch_row(matrix, rows[min(np.int64(place + AHEAD), len(rows) - 1)])
            row = rows[place]
            for column in range(matrix.shape[1]):
                sums[bag, column] += matrix[row, column]
    for bag in numba.prange(len(sums)):
        for place in range(bag * bag_size, (bag + 1) * bag_size):
            _prefetch_row(matrix, rows[min(np.int64(place + AHEAD), len(rows) - 1)])
            row = rows[place]
            for column in range(matrix.shape[1]):
                matrix[row, column] += gradient[bag, column]


def floor(workload, batches):
    matrix = torch.zeros(workload.rows, workload.dim).numpy()  # Aligned, and on huge pages.
    gradient = workload.gradient()
    sums = torch.zeros(gradient.shape).numpy()
    return cycle(lambda rows: _step(matrix, rows.ravel(), sums, gradient), batches)


def against_the_floor():
    numba.set_num_threads(THREADS)

    def rows():
        for name, aim in (("sequence", 1.5), ("bags", 2.4), ("small", 4)):
            workload = WORKLOADS[name]
            batches = workload.batches()
            both = {"ours": c.rowwise(workload, batches), "floor": floor(workload, batches)}
            t = race(both, ROUNDS, steps_for(workload))
            yield [f"`{name}`", ms(t["ours"]), ms(t["floor"]), spread(t["ours"] / t["floor"]), aim]

    show(["Row-wise Adagrad", "gradpipe", "the floor", "times as long", "aim"], rows())
