"""Running any element-wise optimizer, unmodified, on gathered rows and their gathered state."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor, optim

from gradpipe.engine import edits
from gradpipe.optim import slots as slot_module
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slot
from gradpipe.tables.stores.protocol import Fetched, Store
from gradpipe.torch.device import transfer
from gradpipe.torch.embeddings.pooling import limit_in_place
from gradpipe.torch.weights.stand_in import StandIn

from .backend import OPS, dtype_name, on_host
from .formulas import STATE_KEYS, Group

State = dict[str, Any]
Action = Callable[[optim.Optimizer], object]
_STARTED = "gradpipe_started"
_PROBE_ROWS, _PROBE_DIM = 7, 5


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
    """A copy of what was fetched, with views of its state. ``new`` rows have none yet."""

    fetched: Fetched
    records: Tensor
    state: State
    new: Tensor
    scalars: State


def _per_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _host_by_default() -> contextlib.AbstractContextManager[object]:
    """For the scalars that an optimizer makes. Setting a default slows every operation down."""
    cpu = torch.device("cpu")
    return contextlib.nullcontext() if torch.get_default_device() == cpu else cpu


def _plain_step(optimizer: optim.Optimizer) -> None:
    type(optimizer).step(optimizer)


def _trial_step(optimizer: optim.Optimizer) -> None:
    if callable(train := getattr(optimizer, "train", None)):  # A schedule-free one insists.
        train()
    _plain_step(optimizer)


def _where(mask: Tensor, device: torch.device) -> Tensor:
    """An index that picks those rows. A mask on the host gets there without a wait."""
    return transfer.send(device, on_host(mask).nonzero()[0])[0].long() if mask.is_cpu else mask


def first_state_in(state: State) -> State:
    """Reduce the state that a constructor made for a table's placeholder to that of a new row."""
    if not any(map(_per_row, state.values())):
        return {}
    first_state = {
        key: _Filled(_number_in(value)) if _per_row(value) else value
        for key, value in state.items()
    }
    return first_state | {key: torch.zeros((), device="cpu") for key in state.keys() & {"step"}}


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

    Attributes:
        shapes: For each per-row state, its shape after the rows' axis, with -1 for the width.
        scalars: Examples of the state that it keeps beside those.
        refusal: Why the optimizer cannot work on rows, if it cannot.
    """

    def __init__(self, optimizer: optim.Optimizer, group: Group, first_state: State | None) -> None:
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

    def _probe(self, group: Group) -> None:
        """Take a few steps twice, with all rows but the first different, and compare that one."""
        results = []
        for others in (1.0, -7.0):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                scale = torch.tensor([1.0] + [others] * (_PROBE_ROWS - 1))[:, None]
                rows, state = torch.randn(_PROBE_ROWS, _PROBE_DIM) * scale, None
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

    def takes_sparse(self, group: Group) -> bool:
        """Try whether the optimizer itself can step by a sparse gradient."""
        state, grads = None, torch.eye(_PROBE_ROWS, _PROBE_DIM, device="cpu").to_sparse(1)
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
        group: Group,
        rows: Tensor,
        grads: Tensor,
        state: State | None,
        scalars: State,
        action: Action = _plain_step,
    ) -> State:
        """One step on ``rows``, in place, by a stand-in that shares the optimizer's settings."""
        start: Any = state
        if state is None:
            start = _FirstState(copy.deepcopy(scalars))
            for key, value in self._template.items():
                filled = isinstance(value, _Filled)
                start[key] = torch.full_like(rows, value.number) if filled else copy.deepcopy(value)
        param = torch.nn.Parameter(rows)
        param.grad = grads.to(rows.dtype)
        if isinstance(self.optimizer, optim.SparseAdam) and not grads.is_sparse:
            every = torch.arange(len(rows), device=rows.device)[None]
            param.grad = torch.sparse_coo_tensor(every, param.grad, check_invariants=False)
        own = {**group, "params": [param]}
        if (rows.is_cpu or self._of_table) and own.get("capturable"):  # Its scalars are the host's.
            own["capturable"] = False
        if not rows.is_cpu and self._of_table and own.get("fused"):
            own["fused"] = False
        stand_in = object.__new__(type(self.optimizer))
        vars(stand_in).update(
            vars(self.optimizer),
            param_groups=[own],
            state=defaultdict(dict, {param: start}),
            _optimizer_step_pre_hooks=OrderedDict(),
            _optimizer_step_post_hooks=OrderedDict(),
        )
        action(stand_in)
        rows.copy_(param.detach())
        return dict(stand_in.state[param])

    def step(
        self, group: Group, rows: Tensor, grads: Tensor, state: State, new: Tensor, scalars: State
    ) -> State:
        """Update ``rows`` and their ``state`` in place, and return the new scalars."""
        parts = [(chosen, fresh) for chosen, fresh in ((new, True), (~new, False)) if chosen.any()]
        for mask, fresh in parts:
            chosen = _where(mask, rows.device)
            part = rows[chosen]
            held = {
                **copy.deepcopy(scalars),
                **{key: value[chosen] for key, value in state.items()},
            }
            after = self._step(group, part, grads[chosen], None if fresh else held, scalars)
            rows[chosen] = part
            for key, value in state.items():
                value[chosen] = after[key].to(value.dtype)
        if not parts:  # An empty gradient still advances the clock.
            spare = rows.new_zeros((1, rows.shape[1]))
            after = self._step(group, spare, spare.clone(), None, scalars)
        return {key: value for key, value in after.items() if not _per_row(value)}

    def _scalars_after(self, group: Group, steps: int) -> State:
        """For rows whose state came without them. NAdam's product is 0 after the trial steps."""
        rows, state = torch.zeros(1, _PROBE_DIM), None
        for _ in range(min(max(steps, 1), 200)):
            state = self._step(group, rows, torch.zeros_like(rows), state, {})
        scalars = {key: value for key, value in (state or {}).items() if not _per_row(value)}
        return scalars | {key: scalars[key] * 0 + steps for key in scalars.keys() & {"step"}}

    def _fetch(self, group: Group, store: Store, ids: ndarray) -> _Records:
        kind = type(self.optimizer).__name__
        is_adam = isinstance(self.optimizer, optim.Adam | optim.AdamW)
        known = {v: k for k, v in STATE_KEYS.items()} if is_adam else {}
        slots = [
            Slot(known.get(key, key), per_element=shape == (-1,))
            for key, shape in self.shapes.items()
        ]
        slots += [Slot(f"{kind}_started", per_element=False)] if slots else []
        store.inherit(tuple(slots), kind, float(group.get("lr", 0)))
        fetched = store.fetch(ids, tuple(slots))
        records = OPS.from_host(fetched.records).clone()
        columns = [
            records[:, span] for span in slot_module.columns(tuple(slots), store.dim).values()
        ]
        state = {
            key: column if shape else column[:, 0]
            for (key, shape), column in zip(self.shapes.items(), columns, strict=False)
        }
        new = (columns[-1][:, 0] == 0).cpu() if slots else torch.ones(len(ids), dtype=torch.bool)
        saved = fetched.scalars.get(kind)
        scalars = {
            k: v if t is None else torch.tensor(v, dtype=getattr(torch, t))
            for k, (v, t) in (saved or {}).items()
        }
        if saved is None and not new.all():
            scalars = self._scalars_after(group, fetched.steps)
        return _Records(fetched, records, state, new, scalars)

    def run_on_table(self, group: Group, store: Store, action: Action) -> None:
        """Let a method other than ``step`` change the rows that have state."""
        if (contents := store.contents) is None:
            raise RuntimeError(
                f"{type(self.optimizer).__name__} cannot switch the rows of a RedisTable, which "
                "other workers are training. Give the table its own rule."
            )
        with store.lock, _host_by_default():
            every = contents.index.items()[0]
            for at in range(0, len(every), 65536):
                fetched, records, state, new, scalars = self._fetch(
                    group, store, every[at : at + 65536]
                )
                started = _where(~new, records.device)
                rows = records[started, : store.dim]
                before, held = rows.clone(), {key: value[started] for key, value in state.items()}
                self._step(group, rows, torch.zeros_like(rows), scalars | held, {}, action)
                if not torch.equal(rows, before):
                    edits.rewrite(contents, fetched.handles[on_host(~new)], on_host(rows))

    def prepare_table(
        self, group: Group, store: Store, ids: ndarray, grads: Tensor, max_norms: ndarray | None
    ) -> Transaction:
        with _host_by_default():
            fetched, records, state, new, scalars = self._fetch(group, store, ids)
            rows, grads = records[:, : store.dim], grads.to(records.device)
            if max_norms is not None:
                limit_in_place(rows, max_norms)
            scalars = self.step(group, rows, grads, state, new, scalars)
        if fetched.slots:
            records[:, -1] = 1
        saved = {
            key: [value.item(), dtype_name(value.dtype)]
            if isinstance(value, Tensor)
            else [value, None]
            for key, value in scalars.items()
        }
        return store.prepare_write(
            fetched,
            on_host(records) if records.is_cpu else records,
            {type(self.optimizer).__name__: saved},
        )

    def update_embedding(self, group: Group, param: Tensor, ids: Tensor, grads: Tensor) -> None:
        """A stock embedding, whose full-size state stays where the optimizer keeps it."""
        full = self.optimizer.state[param]
        if any(full.get(key) is None for key in self.shapes):
            full[_STARTED] = param.new_zeros(len(param))
            for key, shape in self.shapes.items():
                full[key] = param.new_zeros(param.shape if shape == (-1,) else (len(param), *shape))
        if _STARTED in full:
            new = full[_STARTED][ids] == 0
        else:
            new = torch.full(ids.shape, not self.shapes, device=ids.device)
        rows, state = param[ids], {key: full[key][ids] for key in self.shapes}
        scalars = {key: value for key, value in full.items() if not _per_row(value)}
        full.update(self.step(group, rows, grads, state, new, scalars))
        param[ids] = rows
        for key, value in state.items():
            full[key][ids] = value
        if _STARTED in full:
            full[_STARTED][ids] = 1
