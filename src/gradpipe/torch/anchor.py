"""The one-element parameter that stands for a table in ``model.parameters()``."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..stores.group import StoreGroup
from ..table import BaseTable, store_of
from ..update.gradients import RowGradients, is_worth_merging, merge
from .backend import THREADS

WRAPPERS: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

_NATIVE_GRAD: Any = Tensor.grad
_AT_THE_END = torch.autograd.Variable._execution_engine.queue_callback
_DISTRIBUTED = dist.is_available()
_ZERO = torch.zeros(1, device="cpu")
_VALUE = 2.0**-14  # Not 0, so that a regulariser that reaches it shows in its gradient.
_WRAPPER, _HOOKED = operator.attrgetter("wrapper"), operator.attrgetter("hooked")
_anchors: weakref.WeakValueDictionary[int, TableParameter] = weakref.WeakValueDictionary()
_exhaust = collections.deque[object](maxlen=0).extend


def _distributed() -> bool:
    return _DISTRIBUTED and dist.is_initialized()


def several_ranks() -> bool:
    return _distributed() and dist.get_world_size() > 1


@dataclass(eq=False, slots=True)
class Delivery:
    """The gradients of one layer call. It lies in the inbox of each of its tables."""

    group: StoreGroup
    gradients: RowGradients


@dataclass(eq=False, slots=True)
class _Shown:
    """The ``grad`` that was handed out, and the norm that it held then. It ends an inbox."""

    tensor: Tensor
    norm: float


Inbox = list[Delivery | _Shown]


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
        self.table, self.store = table, store_of(table)
        self.group = StoreGroup([self.store])
        self.inbox: Inbox = []
        self.wrapper: Callable[[], object] = type(None)  # A weak reference, once one is found.
        self._unmerged = 0
        self._staged: tuple[int, list[Delivery]] | None = None
        self.hooked = False  # By a user.
        self.requires_grad_(requires_grad)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> TableParameter:
        """Layers that share a table share its parameter, as tied weights do."""
        known = _anchors.get(id(table))
        return cls(table) if known is None else known

    def __deepcopy__(self, memo: dict[int, object]) -> TableParameter:
        table = copy.deepcopy(self.table, memo)
        return TableParameter(table, self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return TableParameter, (self.table, self.data, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableParameter({self.table!r})"

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        self.hooked = True
        return super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        self.hooked = True
        return super().register_post_accumulate_grad_hook(hook)

    @property
    def _shown(self) -> _Shown | None:
        last = self.inbox[-1] if self.inbox else None
        return last if isinstance(last, _Shown) else None

    @property
    def grad(self) -> Tensor | None:
        native = _NATIVE_GRAD.__get__(self)
        if native is None and not self.inbox:
            return None
        if (shown := self._shown) is not None:
            return shown.tensor
        if native is not None and several_ranks():
            norm = float(native)  # DDP has averaged it, so all ranks see the same.
        elif (pending := self._merged()) is not None:
            norm = float(pending.norms[0])
        else:
            return None
        if math.isfinite(norm):  # Never 0, which is how a cleared gradient is known.
            limits = torch.finfo(self.dtype)
            norm = min(max(norm, limits.tiny**0.6), limits.max)
        tensor = torch.full((1,), norm, dtype=self.dtype, device=self.device)
        self.inbox.append(_Shown(tensor, float(tensor)))
        return tensor

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            clear_gradients([self], [self.inbox])
        elif self.grad is not None and (shown := self._shown) is not None:
            shown.tensor = value

    def _own(self, delivery: Delivery) -> list[RowGradients]:
        return [delivery.gradients.field(n) for n in delivery.group.fields_of[self.store]]

    def _merged(self) -> RowGradients | None:
        deliveries = [item for item in self.inbox if isinstance(item, Delivery)]
        parts = [part for delivery in deliveries for part in self._own(delivery)]
        if len(parts) > 1:
            ids, rows = ([getattr(part, name) for part in parts] for name in ("ids", "rows"))
            parts = [merge(np.concatenate(ids), np.concatenate(rows), THREADS)]
            self.inbox[: len(deliveries)] = [Delivery(self.group, parts[0])]
        return parts[0] if parts else None

    def gradient(self) -> tuple[RowGradients, float] | None:
        """The merged gradient, and the factor that stock tools have applied to it."""
        pending, shown = self._merged(), self._shown
        if pending is None or shown is None:
            return None if pending is None else (pending, 1.0)
        if (value := float(shown.tensor)) == 0:
            return None
        factor = value / shown.norm if math.isfinite(shown.norm) else 1.0
        if several_ranks() and math.frexp(factor)[0] != 0.5:
            warnings.warn(
                "A table's gradient was rescaled before the workers' gradients were combined, so "
                "clip_grad_norm_ did not see its true norm. List gp.GlobalNormClip after "
                "gp.AllReduce instead.",
                stacklevel=2,
            )
        return pending, factor

    def receive(self, delivery: Delivery) -> None:
        """Add to the gradient that is there. Merging waits, or many passes would cost n**2."""
        self._require_wrapper()
        if self._shown is not None:
            earlier, native = self.gradient(), _NATIVE_GRAD.__get__(self)
            self.inbox.clear()
            if earlier is not None:
                held, factor = earlier
                held = replace(held, values=held.values * factor, norms=held.norms * abs(factor))
                self.inbox.append(Delivery(self.group, held))
            elif native is not None:  # It was cleared by zeroing.
                native.zero_()
        self.inbox.append(delivery)
        before = self._unmerged if len(self.inbox) > 2 else 0
        self._unmerged = before + sum(len(part.ids) for part in self._own(delivery))
        first = self.inbox[0]
        assert isinstance(first, Delivery)
        if is_worth_merging(self._unmerged, len(self._own(first)[0].ids)):
            self._merged()

    def stage(self, delivery: Delivery) -> None:
        """Keep a gradient that counts only if autograd goes on to accumulate into this."""
        task = torch._C._current_graph_task_id()
        if self._staged is None:
            super().register_post_accumulate_grad_hook(TableParameter._accumulated)
        earlier = self._staged[1] if self._staged and self._staged[0] == task else []
        self._staged = task, [*earlier, delivery]

    def _accumulated(self) -> None:
        if self._staged and self._staged[0] == torch._C._current_graph_task_id():
            staged, self._staged = self._staged[1], (-1, [])
            for delivery in staged:
                self.receive(delivery)

    def _require_wrapper(self) -> None:
        if self.wrapper() is not None:
            return
        for wrapper in WRAPPERS:
            if any(p is self for group in wrapper.param_groups for p in group["params"]):
                self.wrapper = weakref.ref(wrapper)
                return
        raise RuntimeError(
            f"{self.table!r} got a gradient, but no gradpipe optimizer has its parameter, so it "
            "would never be trained. Before backward(), create gradpipe.torch.Optimizer(optimizer, "
            "model=model) over all of model.parameters(), or freeze it with requires_grad_(False)."
        )

    def native_gradient(self, norm: float) -> Tensor:
        """What autograd, and so DDP, sees. It carries an overflow to the other ranks."""
        if not several_ranks():
            return _ZERO if self.is_cpu else self.new_zeros(1)
        return self.new_full((1,), min(norm, torch.finfo(self.dtype).max / 2) + 0 * norm)


def warn_of_regularisers(anchors: Sequence[TableParameter]) -> None:
    """On one rank, lookups give a placeholder only zeros. Anything else came from its value."""
    natives = list(map(_NATIVE_GRAD.__get__, anchors))
    if natives.count(None) < len(natives) and not several_ranks():
        for anchor, native in zip(anchors, natives, strict=True):
            if native is not None and float(native) != 0:
                native.zero_()
                warnings.warn(
                    f"The loss uses the placeholder parameter of {anchor.table!r}, probably in a "
                    "regulariser, which does not reach the rows. Use weight_decay, or penalise "
                    "the layer's output.",
                    stacklevel=2,
                )


def clear_gradients(anchors: Iterable[TableParameter], inboxes: Iterable[Inbox]) -> None:
    _exhaust(map(list.clear, inboxes))
    _exhaust(map(_NATIVE_GRAD.__set__, anchors, itertools.repeat(None)))


class Anchors:
    """The parameters of a layer's fields. In the usual step, no Python runs for each of them."""

    def __init__(self, parameters: Sequence[TableParameter]) -> None:
        self.parameters = tuple(parameters)
        alone = len(parameters) == 1
        self.group = parameters[0].group if alone else StoreGroup([p.store for p in parameters])
        self._inboxes = [parameter.inbox for parameter in parameters]
        self._distinct = len(self.group.fields_of) == len(parameters)

    def are(self, parameters: Iterable[object]) -> bool:
        return all(map(operator.is_, self.parameters, parameters))

    def deliver(
        self, gradients: RowGradients, fields: tuple[int, ...] | None
    ) -> list[Tensor | None]:
        """In a backward pass, hand the tables their gradients. Returns what autograd passes on.

        That is nothing, unless something is waiting for it: DDP, a hook, or ``autograd.grad``.
        """
        anchors = self.parameters
        delivery = Delivery(self.group if fields is None else self.group.subset(fields), gradients)
        accumulates = torch.autograd._is_checkpoint_valid()  # Into every parameter, that is.
        usual = accumulates and fields is None and self._distinct and not any(self._inboxes)
        numbers = range(len(anchors)) if fields is None else fields
        if usual and None not in map(operator.call, map(_WRAPPER, anchors)):
            _exhaust(map(list.append, self._inboxes, itertools.repeat(delivery)))
        else:
            for anchor in {id(anchors[n]): anchors[n] for n in numbers}.values():
                (anchor.receive if accumulates else anchor.stage)(delivery)
        if accumulates:
            _AT_THE_END(functools.partial(warn_of_regularisers, anchors))
        natives: list[Tensor | None] = [None] * len(anchors)
        if not accumulates or _distributed() or any(map(_HOOKED, anchors)):
            for number, norm in zip(numbers, gradients.norms.tolist(), strict=True):
                natives[number] = anchors[number].native_gradient(norm)
        return natives
