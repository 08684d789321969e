"""The one-element parameter that stands for a table in ``model.parameters()``."""

from __future__ import annotations

import copy
import math
import warnings
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..table import BaseTable
from ..update import gradients as grouping
from ..update.gradients import RowGradient
from .backend import POOL

WRAPPERS: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

_NATIVE_GRAD: Any = Tensor.grad
_DISTRIBUTED = dist.is_available()
_ZERO = torch.zeros(1, device="cpu")
_VALUE = 2.0**-14  # Not 0, so that a regulariser that reaches it shows in its gradient.
_anchors: weakref.WeakValueDictionary[int, TableParameter] = weakref.WeakValueDictionary()


def several_ranks() -> bool:
    return _DISTRIBUTED and dist.is_initialized() and dist.get_world_size() > 1


class TableParameter(nn.Parameter):
    """Gives a table a parameter group, ``requires_grad`` and ``zero_grad``, and holds its gradient.

    Its ``grad`` is the norm of the table's gradient. Stock tools that scale gradients
    (``clip_grad_norm_``, ``GradScaler``) therefore count the table, and whatever they multiply
    ``grad`` by is applied to the rows.
    """

    table: BaseTable

    def __new__(
        cls, table: BaseTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> Any:
        return super().__new__(cls, torch.full((1,), _VALUE) if data is None else data, True)

    def __init__(
        self, table: BaseTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> None:
        self.table = table
        self.staged: list[RowGradient] = []  # From the backward pass that is under way.
        self._arrived: list[RowGradient] = []
        self._pending: RowGradient | None = None
        self._shown: Tensor | None = None
        self._shown_norm = 0.0
        self._wrapper: weakref.ref[Any] | None = None
        # Both hooks run in backward(); torch.autograd.grad() runs only the first.
        this = weakref.ref(self)
        self.register_hook(torch.utils.hooks.unserializable_hook(lambda g: _arrive(this(), g)))
        self.register_post_accumulate_grad_hook(TableParameter._accumulate)
        self.requires_grad_(requires_grad)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> TableParameter:
        """Layers that share a table share its parameter, as tied weights do."""
        known = _anchors.get(id(table))
        return cls(table) if known is None else known

    def __deepcopy__(self, memo: dict[int, Any]) -> TableParameter:
        return TableParameter(
            copy.deepcopy(self.table, memo), self.data.clone(), self.requires_grad
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return TableParameter, (self.table, self.data, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableParameter({self.table!r})"

    @property
    def grad(self) -> Tensor | None:
        if self._shown is None:
            native = _NATIVE_GRAD.__get__(self)
            if native is not None and several_ranks():
                norm = float(native)  # DDP has averaged it, so all ranks see the same.
            elif self._pending is not None:
                norm = self._pending.norm
            else:
                return None
            if math.isfinite(norm):  # Never 0, which is how a cleared gradient is known.
                limits = torch.finfo(self.dtype)
                norm = min(max(norm, limits.tiny**0.6), limits.max)
            self._shown = torch.full((1,), norm, dtype=self.dtype, device=self.device)
            self._shown_norm = float(self._shown)
        return self._shown

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self._pending = None
            self.staged.clear()
            _NATIVE_GRAD.__set__(self, None)
        elif self.grad is None:
            return
        self._shown = value

    def gradient(self) -> tuple[RowGradient, float] | None:
        """The merged gradient, and the factor that stock tools have applied to it."""
        if self._pending is None or self._shown is None:
            return None if self._pending is None else (self._pending, 1.0)
        shown = float(self._shown)
        if shown == 0:
            return None
        factor = shown / self._shown_norm if math.isfinite(self._shown_norm) else 1.0
        if several_ranks() and math.frexp(factor)[0] != 0.5:
            warnings.warn(
                "A table's gradient was rescaled before the workers' gradients were combined, so "
                "clip_grad_norm_ did not see its true norm. List gp.GlobalNormClip after "
                "gp.AllReduce instead.",
                stacklevel=2,
            )
        return self._pending, factor

    def _accumulate(self) -> None:
        parts, self._arrived = self._arrived, []
        if not parts:
            return
        self._require_wrapper()
        if earlier := self.gradient():
            held, factor = earlier
            parts.insert(0, held if factor == 1 else held._replace(values=held.values * factor))
        elif self._shown is not None and several_ranks():  # It was cleared by zeroing.
            _NATIVE_GRAD.__get__(self).fill_(sum(part.norm for part in parts))
        if len(parts) > 1:
            ids, values = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
            parts = [grouping.merge(ids, values, POOL)]
        self._pending, self._shown = parts[0], None

    def _require_wrapper(self) -> None:
        if self._wrapper is not None and self._wrapper() is not None:
            return
        for wrapper in WRAPPERS:
            if any(p is self for group in wrapper.param_groups for p in group["params"]):
                self._wrapper = weakref.ref(wrapper)
                return
        raise RuntimeError(
            f"{self.table!r} got a gradient, but no gradpipe optimizer has its parameter, so it "
            "would never be trained. Before backward(), create gradpipe.torch.Optimizer(optimizer, "
            "model=model) over all of model.parameters(), or freeze it with requires_grad_(False)."
        )

    def native_gradient(self, gradient: RowGradient) -> Tensor:
        """What autograd, and so DDP, sees. It carries an overflow to the other ranks."""
        if not several_ranks():
            return _ZERO if self.is_cpu else self.new_zeros(1)
        largest = torch.finfo(self.dtype).max / 2
        return self.new_full((1,), min(gradient.norm, largest) + 0 * gradient.norm)


def _arrive(anchor: TableParameter | None, grad: Tensor | None) -> None:
    if anchor is not None:
        anchor._arrived, anchor.staged = anchor.staged, []
        if grad is not None and not several_ranks() and float(grad) != 0:
            warnings.warn(
                f"The loss uses the placeholder parameter of {anchor.table!r}, probably in a "
                "regulariser, which does not reach the rows. Use weight_decay, or penalise the "
                "layer's output.",
                stacklevel=2,
            )
