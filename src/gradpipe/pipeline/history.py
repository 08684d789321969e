"""One parameter's gradient statistics over time, in a fixed amount of memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

DECAY = 0.95
COLUMNS = 256

# The layout of `Trace.data`.
_AVERAGES = slice(0, 4)  # Of the three in `Averages`, and of the constant 1, which debiases them.
_FIRST_RMS = 4
_DOUBLINGS = 5  # How often the columns have been widened.
_COLUMNS_START = 6


class Averages(NamedTuple):
    gradient_rms: float
    weight_rms: float
    share_of_zeros: float


def rms(array: ndarray) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64) / max(flat.size, 1))


class Trace:
    """Moving averages, and the whole run in `COLUMNS` columns that widen as it goes on.

    All of it is one vector, ``data``, which is what is saved.
    """

    def __init__(self, data: ndarray | None = None) -> None:
        if data is None:
            data = np.zeros(_COLUMNS_START + 2 * COLUMNS)
        self.data = np.array(data, np.float64)

    @property
    def columns(self) -> ndarray:
        """The sum of the RMS in each column, and below it the number of samples there."""
        return self.data[_COLUMNS_START:].reshape(2, COLUMNS)

    @property
    def width(self) -> int:
        """The number of updates in one column."""
        return 1 << int(self.data[_DOUBLINGS])

    @property
    def first_rms(self) -> float:
        """The RMS of the first gradient that was not all zeros."""
        return float(self.data[_FIRST_RMS])

    def record(self, update: int, gradient: ndarray, weights: ndarray) -> None:
        """Add the gradient of one update, unless it is not finite."""
        gradient_rms = rms(gradient)
        if not math.isfinite(gradient_rms):
            return
        share_of_zeros = 1 - np.count_nonzero(gradient) / gradient.size
        sample = np.array([gradient_rms, rms(weights), share_of_zeros, 1])
        self.data[_AVERAGES] = DECAY * self.data[_AVERAGES] + (1 - DECAY) * sample
        if not self.first_rms:
            self.data[_FIRST_RMS] = gradient_rms
        while update >= COLUMNS * self.width:
            self.widen()
        self.columns[:, update // self.width] += gradient_rms, 1

    def widen(self) -> None:
        """Join the columns in pairs, which frees the second half of them."""
        columns = self.columns
        columns[:, : COLUMNS // 2] = columns.reshape(2, -1, 2).sum(axis=2)
        columns[:, COLUMNS // 2 :] = 0
        self.data[_DOUBLINGS] += 1

    def averages(self) -> Averages:
        """Return the debiased moving averages, which are NaN before the first sample."""
        *sums, mass = self.data[_AVERAGES].tolist()
        return Averages(*(total / mass if mass else math.nan for total in sums))

    def series(self, width: int) -> ndarray:
        """Return the mean RMS in columns of ``width`` updates, or NaN where none was recorded."""
        copy = Trace(self.data)
        while copy.width < width:
            copy.widen()
        sums, counts = copy.columns
        return np.divide(sums, counts, out=np.full(COLUMNS, np.nan), where=counts > 0)
