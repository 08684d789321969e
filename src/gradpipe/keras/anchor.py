"""The weight that stands for a table on JAX and PyTorch, and what stands for its gradient.

A table's gradient has no fixed shape, so it waits here, in one of some *slots*. The weight's own
gradient is a *code*, with two numbers for each slot. For the slot that a lookup has filled, they
make a vector as long as the rows' norm, in a direction that names this use of the slot. So sums,
factors and norms of gradients work on the code, and anything else shows, and is refused.
"""

from __future__ import annotations

import itertools
import math
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy import ndarray

from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras_base.anchor import BaseAnchor
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.placeholder import Refused, TableCopy, cannot_read, refuse
from gradpipe.keras_base.saving.links import BaseLink
from gradpipe.pipeline.entries import TableGradients
from gradpipe.tables.base_table import BaseTable

_SLOTS = 64
SHAPE = (2 * _SLOTS,)
_DIRECTIONS = 32
_LENGTHS = 1e-12, 1e12  # Their squares stay within float32.
_anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()


class _Waiting(NamedTuple):
    call: TableGradients
    pair: ndarray


class Slots:
    """A table's gradients that have not been applied. A new one takes the place of the oldest."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._waiting: dict[int, _Waiting] = {}

    def keep(self, call: TableGradients, norm: float) -> ndarray:
        """Keep a layer call's gradients, and return the code for this table's part of them."""
        lap, slot = divmod(next(self._serials), _SLOTS)
        angle = 0.1 + 0.6 * (lap % _DIRECTIONS) / _DIRECTIONS
        length = np.clip(norm, *_LENGTHS) if math.isfinite(norm) else 1.0
        code = np.zeros((_SLOTS, 2), np.float32)
        code[slot] = length * math.cos(angle), length * math.sin(angle)
        self._waiting[slot] = _Waiting(call, code[slot].astype(np.float64))
        return code.reshape(SHAPE)

    def take(self, code: ndarray, name: str) -> list[tuple[TableGradients, float]]:
        """Give up the gradients that a code names, each with its factor."""
        if code.shape != SHAPE:
            raise _changed(name)
        pairs = code.astype(np.float64).reshape(_SLOTS, 2)
        factors = {}
        for slot in np.flatnonzero(pairs.any(axis=1)).tolist():
            if slot not in self._waiting:
                raise _changed(name)
            first = self._waiting[slot].pair
            factor = pairs[slot] @ first / (first @ first)
            if not np.allclose(pairs[slot], factor * first, rtol=1e-4, atol=0):
                raise _changed(name)
            factors[slot] = float(factor)
        return [(self._waiting.pop(slot).call, factor) for slot, factor in factors.items()]


def _changed(name: str) -> Refused:
    return Refused(
        f"The gradient of the table {name} no longer stands for its rows. It may be scaled, "
        f"summed over up to {_SLOTS} lookups, and applied once. To clip or change it, list a "
        "processor. Leave the weight out of penalties, and in PyTorch call model.zero_grad()."
    )


class Anchor(BaseAnchor):
    """Its values are NaN, so that nothing that takes it for the matrix goes unseen."""

    def __init__(self, table: BaseTable) -> None:
        self.link = BaseLink(table)
        self.store = table.store
        self.slots = Slots()
        nothing = keras.initializers.Constant(math.nan)
        super().__init__(nothing, SHAPE, "float32", autocast=False, name="embeddings")
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> Anchor:
        existing = _anchors.get(id(table))
        return cls(table) if existing is None else existing

    def _is_traced(self, value: Tensor) -> bool:
        return BACKEND.is_traced(value)

    def numpy(self) -> TableCopy:
        BACKEND.finish()
        return super().numpy()

    def assign(self, value: Tensor) -> Any:
        if keras.ops.is_tensor(value) and tuple(value.shape) == SHAPE:  # As fit does on JAX.
            return keras.Variable.assign(self, value)
        BACKEND.finish()
        return super().assign(value)


refuse(Anchor, ("__jax_array__",), lambda anchor: cannot_read(anchor.path))
