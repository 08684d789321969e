"""A stock optimizer's share of its tables' state: the count of its steps on each.

The moments lie in the table, and are saved with the model. The count lies in ``optimizer.state``,
so it is saved, loaded, copied and cleared as stock state is. It tells the optimizer whether the
moments that it finds in a table are its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.trainers import Trainer
from gradpipe.torch.weights.anchor import TableParameter

State = dict[str, Any]


def tables_of(optimizer: optim.Optimizer) -> dict[int, TableParameter]:
    """Find an optimizer's tables, by their numbers in its ``state_dict``."""
    parameters = (param for group in optimizer.param_groups for param in group["params"])
    return {n: param for n, param in enumerate(parameters) if isinstance(param, TableParameter)}


class TableSteps:
    """Keeps an optimizer's ``state`` and its `Trainer` in agreement.

    Attributes:
        scalars: What else the optimizer's class expects in any state that it loads.
    """

    def __init__(self) -> None:
        self.trainer = Trainer()
        self.scalars: State = {}
        self._tables: list[TableParameter] = []
        self._entries: list[State | None] = []  # What `optimizer.state` last had for each.
        self._outdated = False  # Whether `optimizer.state` lacks a count after this update.

    def follow(self, optimizer: optim.Optimizer) -> None:
        """Take up the counts of the tables that are new, or whose state has been replaced."""
        earlier = dict(zip(self._tables, self._entries, strict=True))
        for table in tables_of(optimizer).values():
            entry = optimizer.state.get(table)
            if table not in earlier or entry is not earlier[table]:
                self.trainer.resume([table.store], [int((entry or {}).get("step", 0))])
        self._remember(optimizer)

    def _remember(self, optimizer: optim.Optimizer) -> None:
        self._tables = list(tables_of(optimizer).values())
        self._entries = [optimizer.state.get(table) for table in self._tables]

    def counts(self, optimizer: optim.Optimizer) -> list[int]:
        """Return how many steps the optimizer has taken on each of its tables."""
        self.follow(optimizer)
        return [self.trainer.steps_on(table.store) for table in self._tables]

    def resume(self, optimizer: optim.Optimizer, counts: Sequence[int] | None) -> None:
        """Go on from what `counts` gave, or with None from whatever state the tables have."""
        self.trainer.resume([table.store for table in tables_of(optimizer).values()], counts)
        self._show_counts(optimizer)

    def before_update(self, optimizer: optim.Optimizer) -> None:
        """Notice if the user has replaced or cleared a table's state since the last update."""
        for table, entry in zip(self._tables, self._entries, strict=True):
            if optimizer.state.get(table) is not entry:
                self.follow(optimizer)
                return

    def claim(self, stores: Sequence[Store]) -> None:
        """Get ready to update these tables, or raise if the optimizer's state in one is lost."""
        self._outdated |= self.trainer.claim(stores)

    def after_update(self, optimizer: optim.Optimizer) -> None:
        if self._outdated:
            self._outdated = False
            self._show_counts(optimizer)

    def _show_counts(self, optimizer: optim.Optimizer) -> None:
        """Put each count in the state, as a view of the table's own where the two agree."""
        for table in tables_of(optimizer).values():
            count = self.trainer.steps_on(table.store)
            if table.store.local is not None and count:
                live = torch.from_numpy(table.store.local.step_counter())
                step = live if live.item() == count else _as_tensor(count)
                optimizer.state[table] = self._entry(optimizer.state.get(table, {}), step)
        self._remember(optimizer)

    def _entry(self, entry: Mapping[str, Any], step: Tensor) -> State:
        return {**self.scalars, **entry, "step": step}

    def write_counts(self, optimizer: optim.Optimizer, saved: State) -> None:
        """Give a ``state_dict`` the present counts, which later steps must not change."""
        for number, count in zip(tables_of(optimizer), self.counts(optimizer), strict=True):
            if count or number in saved["state"]:
                entry = saved["state"].get(number, {})
                saved["state"][number] = self._entry(entry, _as_tensor(count))


def _as_tensor(count: int) -> Tensor:
    return torch.tensor(count, device="cpu")


_steps_by_optimizer: weakref.WeakKeyDictionary[optim.Optimizer, TableSteps] = (
    weakref.WeakKeyDictionary()
)


def table_steps_of(optimizer: optim.Optimizer) -> TableSteps:
    """Return the one object that all wrappers of this optimizer share, as they do its state."""
    if optimizer not in _steps_by_optimizer:
        steps = TableSteps()
        _steps_by_optimizer[optimizer] = steps
        optimizer.register_state_dict_post_hook(steps.write_counts)
        optimizer.register_load_state_dict_post_hook(steps.follow)
    return _steps_by_optimizer[optimizer]
