"""One parameter's gradient statistics over time, in a fixed amount of memory."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

DECAY = 0.95
COLUMNS = 256
_HEAD = 6


def rms(array: ndarray) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64) / max(flat.size, 1))


class Trace:
    """Moving averages, and the whole run in `COLUMNS` columns that widen as it goes on.

    All of it is one vector, ``data``, which is what is saved.
    """

    def __init__(self, data: ndarray | None = None) -> None:
        self.data = np.zeros(_HEAD + 2 * COLUMNS) if data is None else np.array(data, np.float64)

    @property
    def columns(self) -> ndarray:
        """The sum of the RMS in each column, and the number of samples there."""
        return self.data[_HEAD:].reshape(2, COLUMNS)

    @property
    def width(self) -> int:
        """The updates in one column."""
        return 1 << int(self.data[5])

    @property
    def first_rms(self) -> float:
        return float(self.data[4])

    def record(self, update: int, gradient: ndarray, weights: ndarray) -> None:
        size = rms(gradient)
        if not math.isfinite(size):
            return
        zeros = 1 - np.count_nonzero(gradient) / gradient.size
        self.data[:4] = DECAY * self.data[:4] + (1 - DECAY) * np.array(
            [size, rms(weights), zeros, 1]
        )
        self.data[4] = self.data[4] or size
        while update >= COLUMNS * self.width:
            self.widen()
        self.columns[:, update // self.width] += size, 1

    def widen(self) -> None:
        columns = self.columns
        columns[:, : COLUMNS // 2] = columns.reshape(2, -1, 2).sum(axis=2)
        columns[:, COLUMNS // 2 :] = 0
        self.data[5] += 1

    def averages(self) -> tuple[float, float, float]:
        """The debiased moving averages of gradient RMS, weight RMS and the share of zeros."""
        size, weights, zeros, mass = self.data[:4].tolist()
        return (size / mass, weights / mass, zeros / mass) if mass else (math.nan,) * 3

    def series(self, width: int) -> ndarray:
        """The mean RMS in columns of ``width`` updates; NaN where nothing was recorded."""
        copy = Trace(self.data)
        while copy.width < width:
            copy.widen()
        sums, counts = copy.columns
        return np.divide(sums, counts, out=np.full(COLUMNS, np.nan), where=counts > 0)
