"""Gathering the records of several tables of one `Contents.kind`, on their device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.contents import Contents
from gradpipe.engine.storage.rows import Rows
from gradpipe.optim.history import ORIGIN_STAMP
from gradpipe.optim.slots import Slot, Slots, shapes

from . import arithmetic, transfer
from .pool import Route
from .rows import DeviceRows, state_columns


def places_of(storages: Sequence[Rows], positions: Sequence[ndarray]) -> ndarray:
    pairs = zip(storages, positions, strict=True)
    return np.concatenate([cast(DeviceRows, rows).places(own) for rows, own in pairs])


def _fresh(slot: Slot, count: int, like: Tensor) -> Tensor:
    return like.new_full((count, like.shape[1] if slot.per_element else 1), slot.initial)


def joined(columns: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(columns), 1) if columns else like.new_empty((len(like), 0))


class Records:
    """Their rows and state as they are now, field after field, in new float32 tensors.

    Args:
        positions: For each table. Those of -1 get the rows ``first``, or else zeros.
        slots: The state that is wanted. What the tables lack of it is fresh.
    """

    def __init__(
        self,
        tables: Sequence[Contents],
        positions: Sequence[ndarray],
        first: ndarray | None,
        slots: Slots = (),
    ) -> None:
        rows, history = cast(DeviceRows, tables[0].rows), tables[0].history
        route = rows.pool.route(places_of([table.rows for table in tables], positions))
        shape = len(route.places) - route.present, rows.dim
        if first is None or not shape[0]:
            absent = torch.zeros(shape, dtype=torch.float32, device=rows.device)
        else:
            absent = transfer.placed(first, rows.device)
        self.weights = route.read("weights", absent)
        wanted = {slot[:1] + slot[2:3]: slot for slot in slots}
        held = tuple(
            wanted.get(key, slot) for key, slot in zip(shapes(rows.slots), rows.slots, strict=True)
        )
        state = self._state(route, held if slots or (history and history.form) else (), absent)
        if history:
            self._catch_up(tables, positions, history.form, state)
        spans, count = state_columns(held, rows.dim), len(self.weights)
        held = () if tables[0].state_is_foreign else held
        self.columns = [
            state[:, spans[slot.name]] if slot in held else _fresh(slot, count, absent)
            for slot in slots
        ]
        self._whole = state if held and slots == held else None

    @property
    def state(self) -> Tensor:
        """The ``columns``, one for each slot, side by side."""
        return joined(self.columns, self.weights) if self._whole is None else self._whole

    def _state(self, route: Route, slots: Slots, absent: Tensor) -> Tensor:
        if not slots:
            return joined([], self.weights)
        return route.read("state", joined([_fresh(s, len(absent), absent) for s in slots], absent))

    def _catch_up(
        self, tables: Sequence[Contents], positions: Sequence[ndarray], form: int, state: Tensor
    ) -> None:
        spans: list[ndarray] = []
        choices = []
        for table, own in zip(tables, positions, strict=True):
            assert table.history is not None
            stamps = np.full(len(own), ORIGIN_STAMP)
            stamps[own >= 0] = table.rows.stamps[own[own >= 0]]
            coefficients, which = table.history.coefficients(stamps)
            choices.append(which + sum(map(len, spans)))
            spans.append(coefficients)
        every, chosen = transfer.send(state.device, np.concatenate(spans), np.concatenate(choices))
        arithmetic.catch_up(form, self.weights, state, every.index_select(0, chosen))
