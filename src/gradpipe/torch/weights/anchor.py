"""The parameter of no elements that stands for a table in ``model.parameters()``."""

from __future__ import annotations

import collections
import copy
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradpipe.optim.gradients import RowGradients, is_worth_merging
from gradpipe.tables.base_table import BaseTable, store_of
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.device.placement import follow
from gradpipe.torch.training.backend import OPS, merged_gradient, several_ranks

from . import operations
from .stand_in import StandIn, gradient_for, observed, unobserved
from .values import Value

WRAPPERS: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
NATIVE_GRAD: Any = Tensor.grad
_anchors: weakref.WeakValueDictionary[int, TableParameter] = weakref.WeakValueDictionary()


@dataclass(eq=False, slots=True)
class Delivery:
    """The gradients of one layer call. It lies in the inbox of each of its tables.

    Attributes:
        untaught: The tables whose gradients lack some ids: see `StoreGroup.untaught`.
        factors: Once a step has used it, what the processors multiplied each field by.
    """

    group: StoreGroup
    gradients: RowGradients
    untaught: Container[Store] = ()
    factors: ndarray | None = None


@dataclass(eq=False, slots=True)
class _Shown:
    """The ``grad`` that was handed out. It has taken the place of the deliveries.

    Attributes:
        stepped: Its rows, as a step was last given them.
    """

    tensor: StandIn
    stepped: RowGradients | None = None

    @property
    def value(self) -> Value:
        assert self.tensor.value is not None
        return self.tensor.value


class GradientOwner(Protocol):
    """What a table's parameter needs of the wrapper that steps it."""

    def window_is_open(self) -> bool:
        """Say whether a partly filled window holds gradients."""

    def ranks(self) -> Any:
        """Give the ranks that step together, or None for one process."""

    def combine_gradients(self) -> None:
        """See `gradpipe.torch.distributed.ddp.combine_gradients`."""


class TableGradient(NamedTuple):
    """A table's merged gradient, and the factor that stock tools have applied to it."""

    rows: RowGradients
    factor: float
    untaught: bool


Inbox = list[Delivery | _Shown]


class TableParameter(StandIn, nn.Parameter):
    """Gives a table a parameter group, ``requires_grad`` and ``zero_grad``, and holds its gradient.

    `stand_in.py` says what stock code may do with it and with its ``grad``. Even a
    look at its ``dtype`` goes through there, so a step does that under `unobserved`.
    """

    table: BaseTable
    __hash__ = object.__hash__  # Tensor's is written in Python, and a step looks up every table.

    def __new__(
        cls, table: BaseTable, data: Tensor | None = None, requires_grad: bool = True, **_: object
    ) -> Any:
        if not isinstance(table, BaseTable):
            raise TypeError(
                "A table's parameter cannot be made from a tensor, as offloading does. Load the "
                "model with load_state_dict(), and leave the layer out of the device map."
            )
        like = torch.empty(0) if data is None else data
        data = _no_rows(table, like)
        return Tensor._make_subclass(cls, data, True)

    def __init__(
        self, table: BaseTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> None:
        self.table, self.store = table, store_of(table)
        self.value, self.group = Value(self.store), StoreGroup([self.store])
        self.inbox: Inbox = []
        self.wrapper: Callable[[], object] = type(None)  # A weak reference, once one is found.
        self.hooked = False  # By a user.
        self.under_ddp = False  # Whether that has combined the last pass's dense gradients.
        self.notes_limits = True  # With the ids that follow: see `embeddings/max_norm.py`.
        self.limited_ids: dict[float, ndarray] = {}
        self.loaded_by: tuple[object, int] = None, 0  # The last load: its call, and its entry.
        self.owner: Callable[[], GradientOwner | None] = type(None)  # A weak reference too.
        self.loaded_stamp: float | None = None
        self._hooks: dict[int, Callable[[Tensor], Tensor | None]] = collections.OrderedDict()
        self._unmerged = 0
        self._staged: tuple[int, list[Delivery]] | None = None
        self.requires_grad_(requires_grad)
        follow(self.store, self.element().device)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> TableParameter:
        """Layers that share a table share its parameter, as tied weights do."""
        known = _anchors.get(id(table))
        return cls(table) if known is None else known

    def element(self) -> Tensor:
        """A plain tensor of its type and on its device."""
        with unobserved():
            return self.data

    def moved(self, like: Tensor) -> TableParameter:
        """Itself with another type or device, or its successor where PyTorch cannot do that."""
        current = _anchors.get(id(self.table), self)  # Another layer may have moved it already.
        with unobserved():
            data = _no_rows(self.table, like)
            if not torch._has_compatible_shallow_copy_type(current, data):
                successor = TableParameter(self.table, data, self.requires_grad)
                successor.inbox.extend(current.inbox)
                return successor
            if (current.dtype, current.device) != (data.dtype, data.device):
                follow(self.store, data.device)
                NATIVE_GRAD.__set__(current, None)
                current.data = data
        return current

    def __deepcopy__(self, memo: dict[int, object]) -> TableParameter:
        table = copy.deepcopy(self.table, memo)
        return TableParameter(table, self.element().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return TableParameter, (self.table, self.element(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableParameter({self.table!r})"

    # The gradient

    def _shown(self) -> _Shown | None:
        """Find the ``grad`` that was handed out. What a step has used becomes one."""
        first = self.inbox[0] if self.inbox else None
        if isinstance(first, Delivery) and first.factors is not None:
            (field,) = first.group.fields_of[self.store]
            value = Value.of_gradients(self.store, first.gradients.field(field), False)
            value.factor, value.origin, value.known_norm = first.factors[field].item(), None, None
            value.edited = True
            self.inbox[0] = first = _Shown(gradient_for(self._as_share(value), self))
        return first if isinstance(first, _Shown) else None

    def _native_grad(self) -> Tensor | None:
        with unobserved():
            return NATIVE_GRAD.__get__(self)

    @property
    @torch.compiler.disable
    def grad(self) -> Tensor | None:
        if not self.inbox and not (several_ranks() and self._native_grad() is not None):
            return None
        return self._show().tensor

    @grad.setter
    @torch.compiler.disable
    def grad(self, given: Tensor | None) -> None:
        if given is None:
            owner = self.owner() if self.inbox and self.store.space.kind == "string" else None
            if owner is not None and not owner.window_is_open():
                self.store.forget_unused()
            self.inbox.clear()
            with unobserved():
                NATIVE_GRAD.__set__(self, None)
        elif (shown := self._shown()) is None or given is not shown.tensor:
            value = self._assigned(given)
            if value.rows is not None and len(value.rows.keys):
                self._require_wrapper()
            self.inbox[:] = [_Shown(gradient_for(value, self))]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]  # It is PyTorch's own second name for it.

    def _show(self) -> _Shown:
        if (shown := self._shown()) is None:
            if found := self.gradient():
                value = Value.of_gradients(self.store, found.rows, found.untaught)
            else:  # Another rank has one.
                value = Value.zeros(self.store)
            self.inbox[:] = [shown := _Shown(gradient_for(self._as_share(value), self))]
        return shown

    def gradient_value(self) -> Value:
        """Give what ``grad`` stands for, which is zeros if there is none."""
        return self._show().value

    def _as_share(self, value: Value) -> Value:
        """Mark a gradient that is only this rank's, where the dense ones are all ranks' mean."""
        if self.under_ddp and several_ranks() and (owner := self.owner()) is not None:
            value.combine = owner.combine_gradients
        return value

    def _assigned(self, given: Tensor) -> Value:
        """Take the gradient that a user or a hook gives."""
        store, value = self.store, getattr(given, "value", None)
        if isinstance(value, Value) and value.store.dim == store.dim:
            if value.store is store and value.gradient:
                return value
            if value.rows is not None and not value.rows.base:
                store.space.kind = store.space.kind or value.store.space.kind
                return replace(value.copy(), store=store, gradient=True)
        try:
            with unobserved():
                return operations.value_of_matrix(Value.zeros(store), given)
        except operations.Refusal as refusal:
            raise RuntimeError(
                f"The gradient given to {self.table!r} has none of the table's rows: "
                f"{refusal.why}. Compute it from the table's own gradients, by sums, factors and "
                "clamps. Or list a processor, such as gp.MapGradient."
            ) from None

    def _fields_in(self, delivery: Delivery) -> list[RowGradients]:
        return [delivery.gradients.field(n) for n in delivery.group.fields_of[self.store]]

    def _sum(self, deliveries: Sequence[Delivery]) -> Delivery:
        parts = [part for delivery in deliveries for part in self._fields_in(delivery)]
        total = parts[0]
        if len(parts) > 1:
            rows = OPS.concat([OPS.from_host(part.rows) for part in parts])
            total = merged_gradient(np.concatenate([part.ids for part in parts]), rows)
        untaught = any(self.store in delivery.untaught for delivery in deliveries)
        return Delivery(self.group, total, [self.store] * untaught)

    def _value_of(self, deliveries: Sequence[Delivery]) -> Value:
        total = self._sum(deliveries)
        return Value.of_gradients(self.store, total.gradients, self.store in total.untaught)

    def gradient(self) -> TableGradient | None:
        if (shown := self._shown()) is not None:
            value = shown.value
            shown.stepped = rows = value.for_update()
            return (
                None if rows is None else TableGradient(rows, value.factor, value.sources.untaught)
            )
        if not self.inbox:
            return None
        total = self._sum([item for item in self.inbox if isinstance(item, Delivery)])
        self.inbox[:] = [total]
        return TableGradient(total.gradients, 1.0, self.store in total.untaught)

    def note_step(self, factor: float) -> None:
        """Let the gradient show what a step has done to it in place, as a dense one does."""
        first = self.inbox[0] if self.inbox else None
        if isinstance(first, _Shown):
            value = first.value
            value.factor, value.origin, value.known_norm = factor, None, None
        elif first is not None and first.factors is not None:
            first.factors[first.group.fields_of[self.store][0]] = factor

    def holds(self, rows: Tensor) -> bool:
        """Say whether these rows of a step are still the memory of the gradient itself."""
        first = self.inbox[0] if self.inbox else None
        if first is None:
            return False
        held = self._fields_in(first)[0] if isinstance(first, Delivery) else first.stepped
        return held is not None and OPS.from_host(held.values).data_ptr() == rows.data_ptr()

    def overflow_flag(self) -> Tensor | None:
        """Find the tensor by which a ``GradScaler`` will decide whether to lower its scale."""
        first = self.inbox[0] if self.inbox else None
        return first.value.overflow_flag if isinstance(first, _Shown) else None

    def _as_delivery(self, value: Value) -> list[Delivery]:
        if (rows := value.for_update()) is None:
            return []
        if value.factor != 1:
            factor = value.factor
            rows = replace(rows, values=rows.values * factor, norms=rows.norms * abs(factor))
        return [Delivery(self.group, rows, [self.store] * value.sources.untaught)]

    def receive(self, delivery: Delivery) -> None:
        """Add to the gradient that is there. Merging waits, or many passes would cost n**2."""
        self._require_wrapper()
        if (shown := self._shown()) is not None:  # Whoever holds that ``grad`` sees the sum.
            total = self._value_of([*self._as_delivery(shown.value), delivery])
            shown.value.become(self._as_share(total))
            return
        self.inbox.append(delivery)
        before = self._unmerged if len(self.inbox) > 2 else 0
        self._unmerged = before + sum(len(part.ids) for part in self._fields_in(delivery))
        first = self.inbox[0]
        assert isinstance(first, Delivery)
        if is_worth_merging(self._unmerged, len(self._fields_in(first)[0].ids)):
            self.gradient()

    def _require_wrapper(self) -> None:
        if self.wrapper() is not None:
            return
        for wrapper in WRAPPERS:
            if any(p is self for group in wrapper.param_groups for p in group["params"]):
                self.wrapper = weakref.ref(wrapper)
                return
        raise self.not_trained("no gradpipe optimizer has its parameter")

    def not_trained(self, why: str) -> RuntimeError:
        return RuntimeError(
            f"{self.table!r} got a gradient, but {why}, so the table would never be trained. "
            "Before backward(), create gradpipe.torch.Optimizer(optimizer, model=model) over all "
            "of model.parameters() and step that, or freeze the layer with requires_grad_(False)."
        )

    # Hooks, and autograd.grad

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        self.hooked, handle = True, RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        self.hooked = True
        self._follow_autograd()
        with unobserved():
            return Tensor.register_post_accumulate_grad_hook(self, hook)

    def _follow_autograd(self) -> None:
        if self._staged is None:
            self._staged, method = (-1, []), weakref.WeakMethod(self._arrived)
            with unobserved():
                Tensor.register_hook(self, lambda grad: (arrived := method()) and arrived(grad))
                Tensor.register_post_accumulate_grad_hook(self, TableParameter._accumulated)

    def _staged_now(self) -> list[Delivery]:
        if self._staged is None or self._staged[0] != torch._C._current_graph_task_id():
            self._staged = torch._C._current_graph_task_id(), []
        return self._staged[1]

    def stage(self, delivery: Delivery) -> None:
        """Keep a gradient that hooks see first, and that counts only if autograd accumulates it."""
        self._follow_autograd()
        self._staged_now().append(delivery)

    def _arrived(self, native: Tensor) -> Tensor | None:
        """The whole of this pass's gradient, which is also what ``autograd.grad`` returns."""
        staged = self._staged_now()
        if not staged:
            return None
        value = self._value_of(staged)
        for hook in list(self._hooks.values()):
            with observed():
                changed = hook(gradient_for(value, self))
            value = value if changed is None else self._assigned(changed)
        staged[:] = self._as_delivery(value)
        return gradient_for(value, self)

    def _accumulated(self) -> None:
        staged = self._staged_now()
        while staged:
            self.receive(staged.pop())


def _no_rows(table: BaseTable, like: Tensor) -> Tensor:
    """A table is never on the meta device, and its placeholder takes no room."""
    device = "cpu" if like.is_meta else like.device
    return torch.empty((0, table.dim), dtype=like.dtype, device=device)
