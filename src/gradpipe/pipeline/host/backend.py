"""The pipeline's operations for a front end that hands its gradients over as NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy import ndarray

from gradpipe.optim import gradients as row_gradients
from gradpipe.pipeline.backend import Backend, Parameter, sum_type
from gradpipe.pipeline.entries import Entry, Part
from gradpipe.pipeline.numpy_backend import NumpyBackend
from gradpipe.pipeline.tensors import Native


class HostBackend(NumpyBackend):
    """``read_weight`` gives a dense parameter's present value. Few processors ask for one."""

    keeps_tables_whole = True

    def __init__(self, read_weight: Callable[[Parameter], ndarray]) -> None:
        self._read_weight = read_weight

    def norms(self, values: Sequence[Native]) -> Native:
        if not all(value.dtype == np.float32 and value.flags.c_contiguous for value in values):
            return super().norms(values)
        return row_gradients.norms([(v.ctypes.data, v.size) for v in values], self.threads)

    def weights(self, parameter: Parameter, ids: Native, owned: bool) -> Native:
        if parameter.store is not None:
            return parameter.store.weights(ids, self.threads, owned=owned)
        weights = self._read_weight(parameter)
        return weights if ids is None else weights[ids]


def dense_entry(parameter: Parameter, gradient: ndarray) -> Entry:
    if gradient.shape != parameter.shape:
        raise ValueError(
            f"The gradient of {parameter.name} has shape {gradient.shape}, not {parameter.shape}. "
            "Pass gradients and weights in the same order."
        )
    value: Native = np.asarray(gradient, sum_type(parameter.dtype))
    return Entry(parameter, value)


def dense_entries(parts: Iterable[Part], ops: Backend) -> list[Entry]:
    """Pick the gradients that are not of tables, each in its parameter's whole shape."""
    entries = []
    for part in parts:
        if isinstance(part, Entry) and part.parameter.store is None and part.present is not False:
            entries.append(Entry(part.parameter, part.dense_value(ops), factor=part.factor))
    return entries
