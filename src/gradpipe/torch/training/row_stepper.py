"""Running any element-wise optimizer, unmodified, on gathered rows and their gathered state."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, optim

from gradpipe.engine.block_update import Block
from gradpipe.engine.records import Fetched
from gradpipe.optim import slots as slot_module
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slot
from gradpipe.pipeline.entries import TableGradients
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.device import transfer
from gradpipe.torch.device.arithmetic import limit_in_place
from gradpipe.torch.weights.stand_in import StandIn

from .backend import OPS, THREADS, dtype_name, on_host
from .formulas import STATE_KEYS, ParamGroup

State = dict[str, Any]
Action = Callable[[optim.Optimizer], object]
_STARTED = "gradpipe_started"  # In a stock embedding's state: 1 for each row that has some.
_BLOCK_ROWS = 65536
_PROBE_ROWS = 7
_PROBE_DIM = 5


class _FirstState(UserDict[str, Any]):
    """The empty state of new rows. Scalars that the optimizer sets up, such as its step count,
    take the values that the older rows have reached."""

    def __init__(self, scalars: State) -> None:
        self._scalars = dict(scalars)
        super().__init__()

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._scalars.pop(key, value))

    def get(self, key: str, default: Any = None) -> Any:
        if default is not None and key in self._scalars:
            return self._scalars.pop(key)
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class _Records(NamedTuple):
    """A table's records, ready for the optimizer.

    Attributes:
        records: A copy of the fetched ones, each a row and then its state.
        state: Views of the records' columns, under the optimizer's own keys.
        new: Which rows the optimizer has not stepped yet, so that their state means nothing.
        scalars: The optimizer's state that is not for each row, such as its step count.
    """

    fetched: Fetched
    records: Tensor
    state: State
    new: Tensor
    scalars: State


def _per_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _scalars_in(state: State) -> State:
    return {key: value for key, value in state.items() if not _per_row(value)}


def _scalars_to_json(scalars: State) -> State:
    """Write each scalar as its number and, if it is a tensor, the name of its type."""
    return {
        key: [value.item(), dtype_name(value.dtype)] if isinstance(value, Tensor) else [value, None]
        for key, value in scalars.items()
    }


def _scalars_from_json(saved: State) -> State:
    return {
        key: number if dtype is None else torch.tensor(number, dtype=getattr(torch, dtype))
        for key, (number, dtype) in saved.items()
    }


def _host_by_default() -> contextlib.AbstractContextManager[object]:
    """Keep the scalars that an optimizer makes on the host.

    A default device slows every operation down, so one is set only against the user's own.
    """
    cpu = torch.device("cpu")
    return contextlib.nullcontext() if torch.get_default_device() == cpu else cpu


def _plain_step(optimizer: optim.Optimizer) -> None:
    """Call the class's ``step``, and not one that a scheduler has set on the object."""
    type(optimizer).step(optimizer)


def _trial_step(optimizer: optim.Optimizer) -> None:
    if callable(train := getattr(optimizer, "train", None)):  # A schedule-free one insists.
        train()
    _plain_step(optimizer)


def _where(mask: Tensor, device: torch.device) -> Tensor:
    """Make an index for the masked rows. A mask on the host gets there without a wait."""
    if not mask.is_cpu:
        return mask
    (numbers,) = transfer.send(device, np.flatnonzero(on_host(mask)))
    return numbers.long()


def first_state_in(state: State) -> State:
    """Reduce the state that a constructor made for a table's placeholder to that of a new row."""
    if not any(map(_per_row, state.values())):
        return {}
    first_state = {
        key: _Filled(_number_in(value)) if _per_row(value) else value
        for key, value in state.items()
    }
    if "step" in state:
        first_state["step"] = torch.zeros((), device="cpu")
    return first_state


def _number_in(state: Tensor) -> float:
    """Find what ``full_like`` or ``zeros_like`` filled a placeholder's state with."""
    if isinstance(state, StandIn):
        return 0.0
    return float(state) if state.numel() == 1 else getattr(state, "filled_with", 0.0)


class _Filled(NamedTuple):
    """Stands for a matrix of any size with this number in every place."""

    number: float


class RowStepper:
    """One optimizer on the rows of one parameter.

    It first tries the optimizer on a small matrix, to learn what state that keeps. ``first_state``
    is None for a stock embedding, and for a table what `first_state_in` has found.

    Attributes:
        shapes: For each per-row state, its shape after the rows' axis, with -1 for the width.
        scalars: Examples of the state that it keeps beside those.
        refusal: Why the optimizer cannot work on rows, if it cannot.
    """

    def __init__(
        self, optimizer: optim.Optimizer, group: ParamGroup, first_state: State | None
    ) -> None:
        self.optimizer = optimizer
        self._template = first_state or {}
        self.scalars: State = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.refusal: str | None = None
        self._of_table = first_state is not None
        try:
            with _host_by_default():
                self._probe(group)
        except Exception as error:
            self.refusal = f"it cannot take a plain step on a matrix ({error})"

    def _probe(self, group: ParamGroup) -> None:
        """Take a few steps twice, with all rows but the first different, and compare that one."""
        results = []
        for others in (1.0, -7.0):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                scale = torch.tensor([1.0] + [others] * (_PROBE_ROWS - 1))[:, None]
                rows = torch.randn(_PROBE_ROWS, _PROBE_DIM) * scale
                state = None
                for _ in range(3):
                    grads = torch.randn_like(rows) * scale
                    state = self._step({**group, "lr": 0.1}, rows, grads, state, {}, _trial_step)
                results.append(rows[0])
        for key, value in (state or {}).items():
            if _per_row(value) and value.shape in ((_PROBE_ROWS,), (_PROBE_ROWS, 1), rows.shape):
                self.shapes[key] = (-1,) if value.shape == rows.shape else tuple(value.shape[1:])
            elif _per_row(value) or not isinstance(value, Tensor | int | float | None):
                self.refusal = f"its state {key!r} is neither a number nor kept for each row"
            else:
                self.scalars[key] = value
        if not torch.allclose(results[0], results[1], rtol=1e-6, atol=1e-8):
            self.refusal = "its update of one row depends on the other rows"

    def takes_sparse(self, group: ParamGroup) -> bool:
        """Try whether the optimizer itself can step by a sparse gradient."""
        state = None
        grads = torch.eye(_PROBE_ROWS, _PROBE_DIM, device="cpu").to_sparse(1)
        try:
            with _host_by_default(), torch.random.fork_rng([]):
                for _ in range(2):
                    rows = torch.ones(grads.shape)
                    state = self._step(group, rows, grads.clone(), state, {}, _trial_step)
        except Exception:
            return False
        return True

    def _step(
        self,
        group: ParamGroup,
        rows: Tensor,
        grads: Tensor,
        state: State | None,
        scalars: State,
        action: Action = _plain_step,
    ) -> State:
        """Step ``rows`` in place, by a copy of the optimizer, and return their new state.

        With no ``state`` the rows are new, and start from the older rows' ``scalars``.
        """
        param = torch.nn.Parameter(rows)
        param.grad = grads.to(rows.dtype)
        if isinstance(self.optimizer, optim.SparseAdam) and not grads.is_sparse:
            every_row = torch.arange(len(rows), device=rows.device)[None]
            param.grad = torch.sparse_coo_tensor(every_row, param.grad, check_invariants=False)
        start = self._state_of_new_rows(rows, scalars) if state is None else state
        optimizer = self._optimizer_for(param, group, start)
        action(optimizer)
        if not rows.is_cpu or param.data_ptr() != rows.data_ptr():  # Its data may be other.
            rows.copy_(param.detach())
        return dict(optimizer.state[param])

    def _state_of_new_rows(self, rows: Tensor, scalars: State) -> _FirstState:
        state = _FirstState(copy.deepcopy(scalars))
        for key, value in self._template.items():
            if isinstance(value, _Filled):
                state[key] = torch.full_like(rows, value.number)
            else:
                state[key] = copy.deepcopy(value)
        return state

    def _optimizer_for(self, param: Tensor, group: ParamGroup, state: object) -> optim.Optimizer:
        """Make a shallow copy of the optimizer that has only this parameter, and no hooks."""
        group = {**group, "params": [param]}
        # Both options want the scalars on the parameter's device, but they are on the host.
        if (param.is_cpu or self._of_table) and group.get("capturable"):
            group["capturable"] = False
        if not param.is_cpu and self._of_table and group.get("fused"):
            group["fused"] = False
        optimizer = object.__new__(type(self.optimizer))
        vars(optimizer).update(
            vars(self.optimizer),
            param_groups=[group],
            state=defaultdict(dict, {param: state}),
            _optimizer_step_pre_hooks=OrderedDict(),
            _optimizer_step_post_hooks=OrderedDict(),
        )
        return optimizer

    def step(
        self,
        group: ParamGroup,
        rows: Tensor,
        grads: Tensor,
        state: State,
        new: Tensor,
        scalars: State,
    ) -> State:
        """Update ``rows`` and their ``state`` in place, and return the new scalars.

        The ``new`` rows take a step of their own, in which the optimizer makes their state.
        """
        if not len(rows):  # An empty gradient still advances the step count.
            spare = rows.new_zeros((1, rows.shape[1]))
            return _scalars_in(self._step(group, spare, spare.clone(), None, scalars))
        for mask in (new, ~new):
            if not mask.any():
                continue
            chosen = _where(mask, rows.device)
            chosen_rows = rows[chosen]
            before = None
            if mask is not new:
                before = copy.deepcopy(scalars) | {key: state[key][chosen] for key in state}
            after = self._step(group, chosen_rows, grads[chosen], before, scalars)
            rows[chosen] = chosen_rows
            for key, value in state.items():
                value[chosen] = after[key].to(value.dtype)
        return _scalars_in(after)

    def _scalars_after(self, group: ParamGroup, steps: int) -> State:
        """Work out the scalars for rows whose state came without them, by stepping on zeros.

        Beside the count, only NAdam's product changes, and that is 0 after 200 steps.
        """
        rows = torch.zeros(1, _PROBE_DIM)
        state = None
        for _ in range(min(max(steps, 1), 200)):
            state = self._step(group, rows, torch.zeros_like(rows), state, {})
        scalars = _scalars_in(state or {})
        if "step" in scalars:
            scalars["step"] = scalars["step"] * 0 + steps  # It keeps its type.
        return scalars

    def _slots(self) -> tuple[Slot, ...]:
        """List what a table keeps for each row: the optimizer's state, and a mark that it has any.

        Adam's subclasses use the kernel's names, so that either can go on from the other's state.
        """
        is_adam = isinstance(self.optimizer, optim.Adam | optim.AdamW)
        names = {key: name for name, key in STATE_KEYS.items()} if is_adam else {}
        slots = [
            Slot(names.get(key, key), per_element=shape == (-1,))
            for key, shape in self.shapes.items()
        ]
        if slots:
            slots.append(Slot(f"{type(self.optimizer).__name__}_started", per_element=False))
        return tuple(slots)

    def _fetch(self, group: ParamGroup, store: Store, ids: ndarray) -> _Records:
        kind = type(self.optimizer).__name__
        slots = self._slots()
        store.inherit(slots, kind, float(group.get("lr", 0)))
        fetched = store.fetch(ids, slots)
        records = OPS.from_host(fetched.records).clone()
        columns = [records[:, span] for span in slot_module.columns(slots, store.dim).values()]
        state = {
            key: column if shape else column[:, 0]
            for (key, shape), column in zip(self.shapes.items(), columns, strict=False)
        }
        new = (records[:, -1] == 0).cpu() if slots else torch.ones(len(ids), dtype=torch.bool)
        if fetched.scalars.get(kind) is not None:  # State from TFRA's files has none.
            scalars = _scalars_from_json(fetched.scalars[kind])
        else:
            scalars = {} if new.all() else self._scalars_after(group, fetched.steps)
        return _Records(fetched, records, state, new, scalars)

    def run_on_table(self, group: ParamGroup, store: Store, action: Action) -> None:
        """Let a method other than ``step`` change the rows that have state."""
        if store.local is None:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} cannot switch the rows of a RedisTable, which "
                "other workers are training. Give the table its own rule."
            )
        with store.lock, _host_by_default():
            handles = store.local.handles()
            for start in range(0, len(handles), _BLOCK_ROWS):
                block = self._fetch(group, store, handles[start : start + _BLOCK_ROWS])
                started = _where(~block.new, block.records.device)
                rows = block.records[started, : store.dim]
                before = rows.clone()
                state = {key: value[started] for key, value in block.state.items()}
                self._step(group, rows, torch.zeros_like(rows), block.scalars | state, {}, action)
                if not torch.equal(rows, before):
                    changed = block.fetched.handles[on_host(~block.new)]
                    store.local.overwrite(changed, on_host(rows))

    def prepare_blocks(self, group: ParamGroup, gradients: TableGradients) -> Transaction | None:
        """Do as `prepare_table` does for many tables at once, or give None if each needs that."""
        kind = type(self.optimizer).__name__
        slots = self._slots()
        update = gradients.group.fetch_blocks(
            gradients.rows, gradients.factors, slots, kind, THREADS
        )
        if update is None:
            return None
        with _host_by_default():
            for block in update.blocks:
                scalars = self._step_block(group, block, update.scalars[kind])
        return update.transaction({kind: _scalars_to_json(scalars)})

    def _step_block(self, group: ParamGroup, block: Block, saved_scalars: State) -> State:
        """Do as `step` does, on rows of which the new ones come last."""
        count = len(block.rows)
        if not count:
            spare = torch.zeros(1, block.rows.shape[1])
            scalars = _scalars_from_json(saved_scalars)
            return _scalars_in(self._step(group, spare, spare.clone(), None, scalars))
        for span, are_new in (slice(block.started, count), True), (slice(block.started), False):
            rows = torch.from_numpy(block.rows[span])
            if not len(rows):
                continue
            state = {}
            for (key, shape), values in zip(self.shapes.items(), block.state, strict=False):
                state[key] = torch.from_numpy(values[span, None] if shape == (1,) else values[span])
            scalars = _scalars_from_json(saved_scalars)
            before = None if are_new else scalars | state
            after = self._step(group, rows, torch.from_numpy(block.grads[span]), before, scalars)
            for key, value in state.items():
                if after[key] is not value:
                    value.copy_(after[key])
        if block.state:
            block.state[-1][block.started :] = 1  # The mark of a row that has state.
        return _scalars_in(after)

    def prepare_table(
        self,
        group: ParamGroup,
        store: Store,
        ids: ndarray,
        grads: Tensor,
        max_norms: ndarray | None,
    ) -> Transaction:
        """Step copies of a table's records, and return the transaction that writes them back."""
        with _host_by_default():
            fetched, records, state, new, scalars = self._fetch(group, store, ids)
            rows = records[:, : store.dim]
            if max_norms is not None:
                limit_in_place(rows, max_norms)
            scalars = self.step(group, rows, grads.to(records.device), state, new, scalars)
        if fetched.slots:
            records[:, -1] = 1  # The mark of a row that has state.
        return store.prepare_write(
            fetched,
            on_host(records) if records.is_cpu else records,
            {type(self.optimizer).__name__: _scalars_to_json(scalars)},
        )

    def update_embedding(
        self, group: ParamGroup, param: Tensor, ids: Tensor, grads: Tensor
    ) -> None:
        """Step some rows of a stock embedding, whose full-size state stays in the optimizer."""
        full = self.optimizer.state[param]
        if any(full.get(key) is None for key in self.shapes):
            full[_STARTED] = param.new_zeros(len(param))
            for key, shape in self.shapes.items():
                full[key] = param.new_zeros(param.shape if shape == (-1,) else (len(param), *shape))
        if _STARTED in full:
            new = full[_STARTED][ids] == 0
        else:
            new = torch.full(ids.shape, not self.shapes, device=ids.device)
        rows = param[ids]
        state = {key: full[key][ids] for key in self.shapes}
        full.update(self.step(group, rows, grads, state, new, _scalars_in(full)))
        param[ids] = rows
        for key, value in state.items():
            full[key][ids] = value
        if _STARTED in full:
            full[_STARTED][ids] = 1
