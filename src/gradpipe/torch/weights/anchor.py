"""The parameter of no elements that stands for a table in ``model.parameters()``."""

from __future__ import annotations

import collections
import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradpipe.optim.gradients import RowGradients, is_worth_merging
from gradpipe.pipeline.entries import TableGradients
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.torch.device.placement import follow
from gradpipe.torch.training.backend import OPS, merged_gradient, several_ranks

from . import operations
from .stand_in import StandIn, gradient_for, observed, unobserved
from .values import TableValue

WRAPPERS: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
NATIVE_GRAD: Any = Tensor.grad
_anchors: weakref.WeakValueDictionary[int, TableParameter] = weakref.WeakValueDictionary()


@dataclass(eq=False, slots=True)
class _Shown:
    """The ``grad`` that was handed out. It has taken the place of the layer calls' gradients.

    Attributes:
        stepped: Its rows, as a step was last given them.
    """

    tensor: StandIn
    stepped: RowGradients | None = None

    @property
    def value(self) -> TableValue:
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


# A table's gradient: that of each layer call since it was cleared, or else the one `_Shown`.
Inbox = list[TableGradients | _Shown]


class TableParameter(StandIn, nn.Parameter):
    """Gives a table a parameter group, ``requires_grad`` and ``zero_grad``, and holds its gradient.

    `stand_in.py` says what stock code may do with it and with its ``grad``. Even a
    look at its ``dtype`` goes through there, so a step does that under `unobserved`.

    Attributes:
        wrapper: A weak reference to a wrapper that has this parameter, once one is found.
        owner: A weak reference to what answers for the wrapper that steps it.
        hooked: Whether a user has registered a hook.
        under_ddp: Whether DDP has combined the last pass's dense gradients.
        notes_limits: Whether it keeps ``limited_ids``: see `embeddings/max_norm.py`.
        loaded_by: The call that last loaded it, and the ``id`` of the entry that it was given.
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
        data = _no_rows(table, torch.empty(0) if data is None else data)
        return Tensor._make_subclass(cls, data, True)

    def __init__(
        self, table: BaseTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> None:
        self.table = table
        self.store = table.store
        self.value = TableValue(self.store)
        self.group = StoreGroup([self.store])
        self.inbox: Inbox = []
        self.wrapper: Callable[[], object] = _nothing
        self.hooked = False
        self.under_ddp = False
        self.notes_limits = True
        self.limited_ids: dict[float, ndarray] = {}
        self.loaded_by: tuple[object, int] = None, 0
        self.owner: Callable[[], GradientOwner | None] = _nothing
        self.loaded_stamp: float | None = None
        self._hooks: dict[int, Callable[[Tensor], Tensor | None]] = collections.OrderedDict()
        self._unmerged_ids = 0  # In the inbox, after its first item.
        self._follows_autograd = False
        self._staged: list[TableGradients] = []
        self._staged_pass = -1  # The id of the backward pass that ``_staged`` is from.
        self.requires_grad_(requires_grad)
        follow(self.store, self.element().device)
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> TableParameter:
        """Return a table's parameter. Layers that share a table share it, as tied weights do."""
        existing = _anchors.get(id(table))
        return cls(table) if existing is None else existing

    def element(self) -> Tensor:
        """Return a plain tensor of its type and on its device."""
        with unobserved():
            return self.data

    def moved(self, model: Tensor) -> TableParameter:
        """Take ``model``'s type and device. Where PyTorch cannot do that, return a successor."""
        current = _anchors.get(id(self.table), self)  # Another layer may have moved it already.
        with unobserved():
            data = _no_rows(self.table, model)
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
        """Find the ``grad`` that was handed out. A gradient that a step has used becomes one."""
        first = self.inbox[0] if self.inbox else None
        if isinstance(first, TableGradients) and first.stepped_factors is not None:
            (field,) = first.group.fields_of[self.store]
            value = TableValue.of_gradients(self.store, first.rows.field(field), untaught=False)
            value.note_step(first.stepped_factors[field].item())
            value.edited = True
            first = _Shown(gradient_for(self._as_share(value), self))
            self.inbox[0] = first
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
            owner = self.owner() if self.inbox and self.store.space.has_strings else None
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
        """Replace all in the inbox by one tensor that stock code can be handed."""
        shown = self._shown()
        if shown is None:
            # With nothing in the inbox, it is another rank that has a gradient.
            value = self._value_of(self._calls()) if self.inbox else TableValue.zeros(self.store)
            shown = _Shown(gradient_for(self._as_share(value), self))
            self.inbox[:] = [shown]
        return shown

    def gradient_value(self) -> TableValue:
        """Give what ``grad`` stands for, which is zeros if there is none."""
        return self._show().value

    def _as_share(self, value: TableValue) -> TableValue:
        """Mark a gradient that is only this rank's, where the dense ones are all ranks' mean."""
        if self.under_ddp and several_ranks() and (owner := self.owner()) is not None:
            value.combine = owner.combine_gradients
        return value

    def _assigned(self, given: Tensor) -> TableValue:
        """Take the gradient that a user or a hook gives."""
        store = self.store
        value = getattr(given, "value", None)
        if isinstance(value, TableValue) and value.store.dim == store.dim:
            if value.store is store and value.gradient:
                return value
            if value.rows is not None and not value.rows.base:
                store.space.kind = store.space.kind or value.store.space.kind
                return replace(value.copy(), store=store, gradient=True)
        try:
            with unobserved():
                return operations.value_of_matrix(TableValue.zeros(store), given)
        except operations.Refusal as refusal:
            raise RuntimeError(
                f"The gradient given to {self.table!r} has none of the table's rows: "
                f"{refusal.why}. Compute it from the table's own gradients, by sums, factors and "
                "clamps. Or list a processor, such as gp.MapGradient."
            ) from None

    def _calls(self) -> list[TableGradients]:
        return [item for item in self.inbox if isinstance(item, TableGradients)]

    def _fields_in(self, call: TableGradients) -> list[RowGradients]:
        """Return the fields of a layer call that read this table."""
        return [call.rows.field(number) for number in call.group.fields_of[self.store]]

    def _alone(self, rows: RowGradients, untaught: bool) -> TableGradients:
        """Make a gradient that is of this table only."""
        return TableGradients(self.group, rows, [self.store] if untaught else [])

    def _sum(self, calls: Sequence[TableGradients]) -> TableGradients:
        """Sum this table's fields in all the calls by id."""
        fields = [field for call in calls for field in self._fields_in(call)]
        total = fields[0]
        if len(fields) > 1:
            rows = OPS.concat([OPS.from_host(field.rows) for field in fields])
            total = merged_gradient(np.concatenate([field.ids for field in fields]), rows)
        return self._alone(total, any(self.store in call.untaught for call in calls))

    def _value_of(self, calls: Sequence[TableGradients]) -> TableValue:
        total = self._sum(calls)
        return TableValue.of_gradients(self.store, total.rows, bool(total.untaught))

    def gradient(self) -> TableGradients | None:
        """Return the table's whole gradient, with the factor that stock code has applied."""
        shown = self._shown()
        if shown is not None:
            shown.stepped = shown.value.for_update()
            if shown.stepped is None:
                return None
            total = self._alone(shown.stepped, shown.value.sources.untaught)
            return total if shown.value.factor == 1 else total.times(shown.value.factor)
        if not self.inbox:
            return None
        total = self._sum(self._calls())
        self.inbox[:] = [total]
        return total

    def note_step(self, factor: float) -> None:
        """Let the gradient show what a step has done to it in place, as a dense one does."""
        first = self.inbox[0] if self.inbox else None
        if isinstance(first, _Shown):
            first.value.note_step(factor)
        elif first is not None and first.stepped_factors is not None:
            first.stepped_factors[first.group.fields_of[self.store][0]] = factor

    def holds(self, rows: Tensor) -> bool:
        """Say whether these rows of a step are still the memory of the gradient itself."""
        if not self.inbox:
            return False
        first = self.inbox[0]
        held = self._fields_in(first)[0] if isinstance(first, TableGradients) else first.stepped
        return held is not None and OPS.from_host(held.values).data_ptr() == rows.data_ptr()

    def overflow_flag(self) -> Tensor | None:
        """Find the tensor by which a ``GradScaler`` will decide whether to lower its scale."""
        first = self.inbox[0] if self.inbox else None
        return first.value.overflow_flag if isinstance(first, _Shown) else None

    def _as_calls(self, value: TableValue) -> list[TableGradients]:
        """Turn what stock code was handed back into one call's gradient, or none if cleared."""
        rows = value.for_update()
        if rows is None:
            return []
        if value.factor != 1:
            factor = value.factor
            rows = replace(rows, values=rows.values * factor, norms=rows.norms * abs(factor))
        return [self._alone(rows, value.sources.untaught)]

    def receive(self, call: TableGradients) -> None:
        """Add to the gradient that is there. Merging waits, or many passes would cost n**2."""
        self._require_wrapper()
        shown = self._shown()
        if shown is not None:  # Whoever holds that ``grad`` sees the sum.
            total = self._value_of([*self._as_calls(shown.value), call])
            shown.value.become(self._as_share(total))
            return
        if len(self.inbox) <= 1:
            self._unmerged_ids = 0
        self.inbox.append(call)
        self._unmerged_ids += sum(len(field.ids) for field in self._fields_in(call))
        first = self.inbox[0]
        assert isinstance(first, TableGradients)
        if is_worth_merging(self._unmerged_ids, len(self._fields_in(first)[0].ids)):
            self.gradient()

    def _require_wrapper(self) -> None:
        """Refuse a gradient that no wrapper could ever apply."""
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
        self.hooked = True
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        self.hooked = True
        self._follow_autograd()
        with unobserved():
            return Tensor.register_post_accumulate_grad_hook(self, hook)

    def _follow_autograd(self) -> None:
        """Have autograd say when a pass's gradient is whole, and when it is accumulated."""
        if self._follows_autograd:
            return
        self._follows_autograd = True
        weak_method = weakref.WeakMethod(self._run_hooks)  # The hook must not keep it alive.

        def run_hooks(grad: Tensor) -> Tensor | None:
            method = weak_method()
            return None if method is None else method()

        with unobserved():
            Tensor.register_hook(self, run_hooks)
            Tensor.register_post_accumulate_grad_hook(self, TableParameter._receive_staged)

    def _staged_now(self) -> list[TableGradients]:
        """Return what the running backward pass has staged. An earlier pass's is dropped."""
        this_pass = torch._C._current_graph_task_id()
        if self._staged_pass != this_pass:
            self._staged_pass = this_pass
            self._staged = []
        return self._staged

    def stage(self, call: TableGradients) -> None:
        """Keep a gradient that hooks see first, and that counts only if autograd accumulates it."""
        self._follow_autograd()
        self._staged_now().append(call)

    def _run_hooks(self) -> Tensor | None:
        """Pass this pass's whole gradient through the hooks. ``autograd.grad`` gets the result."""
        staged = self._staged_now()
        if not staged:
            return None
        value = self._value_of(staged)
        for hook in list(self._hooks.values()):
            with observed():
                changed = hook(gradient_for(value, self))
            if changed is not None:
                value = self._assigned(changed)
        staged[:] = self._as_calls(value)
        return gradient_for(value, self)

    def _receive_staged(self) -> None:
        staged = self._staged_now()
        while staged:
            self.receive(staged.pop())


def _nothing() -> None:
    """Stand for a weak reference that is not set."""


def _no_rows(table: BaseTable, model: Tensor) -> Tensor:
    """Make a placeholder of ``model``'s type and device. A table is never on the meta device."""
    device = "cpu" if model.is_meta else model.device
    return torch.empty((0, table.dim), dtype=model.dtype, device=device)
