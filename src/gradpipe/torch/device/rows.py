"""Row storage on a device."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine import rounding
from gradpipe.engine.options import Options
from gradpipe.engine.storage.rows import Rows
from gradpipe.kernels import rows as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory
from gradpipe.optim.history import History
from gradpipe.optim.slots import Slot, Slots, columns

from . import arithmetic, transfer
from .pool import Chunk, Layout, Route, pool_for


def state_columns(slots: Slots, dim: int) -> dict[str, slice]:
    """Where each slot is in a chunk's state."""
    return {n: slice(own.start - dim, own.stop - dim) for n, own in columns(slots, dim).items()}


def _give_back(pages: list[tuple[Chunk, int]]) -> None:
    while pages:
        chunk, place = pages.pop()
        chunk.free.append(place)


class DeviceRows(Rows):
    """Pages of a pool. What is read or set by hand crosses in blocks; a step goes by `places`."""

    device: torch.device

    def __init__(self, options: Options, slots: Slots, device: torch.device) -> None:
        super().__init__(options, slots)
        self.device = device
        self.pool = pool_for(Layout(device, self.dim, self.half, self.width - self.dim))
        self._pages: list[tuple[Chunk, int]] = []
        self._firsts = np.empty(0, np.int64)  # Each page's first place.
        weakref.finalize(self, _give_back, self._pages)

    @property
    def capacity(self) -> int:
        return min(len(self._pages) << self.pool.shift, len(self._small))

    def reserve(self, count: int, in_use: int) -> None:
        have, needed = len(self._pages), -(-count >> self.pool.shift)
        small = memory.grown(self._small, count, in_use)
        if needed > have:
            firsts, pages = memory.grown(self._firsts, needed, have), self.pool.take(needed - have)
            firsts[have:needed] = [place for _, place in pages]
            self._firsts = firsts
            self._pages += pages
        self._small = small

    def places(self, positions: ndarray) -> ndarray:
        """Position -1 stays -1."""
        places = np.empty(len(positions), np.int64)
        kernels.locate(self._firsts, self.pool.shift, memory.plain(positions, np.int32), places)
        return places

    def _routes(self, positions: ndarray) -> Iterator[tuple[ndarray, Route]]:
        """To those that are not -1, with their numbers."""
        found = np.flatnonzero(positions >= 0)
        for start in range(0, len(found), self.block):
            own = found[start : start + self.block]
            yield own, Route(self.pool, self.places(positions[own]))

    def _where(self, slot: str | None) -> tuple[str, slice | None]:
        return (
            ("weights", None)
            if slot is None
            else ("state", state_columns(self.slots, self.dim)[slot])
        )

    def _get(self, route: Route, name: str, span: slice | None = None) -> Tensor:
        return route.read(name, torch.empty(0, device=self.device), span)

    def _set(self, route: Route, values: Tensor, name: str, span: slice | None = None) -> None:
        values = values.bfloat16() if self.half and name == "weights" else values
        route.write(name, route.arranged(values), span)

    def read(self, positions: ndarray, out: ndarray, slot: str | None = None) -> ndarray:
        for own, route in self._routes(positions):
            out[own] = transfer.receive(self._get(route, *self._where(slot))).numpy()
        return out

    def write(self, positions: ndarray, values: ndarray, slot: str | None = None) -> None:
        for own, route in self._routes(positions):
            self._set(route, transfer.placed(values[own], self.device), *self._where(slot))

    def _fill(self, positions: ndarray, slot: Slot) -> None:
        for own, route in self._routes(positions):
            shape = len(own), self.dim if slot.per_element else 1
            fresh = torch.full(shape, slot.initial, dtype=torch.float32, device=self.device)
            self._set(route, fresh, *self._where(slot.name))

    def _copy_column(self, other: Rows, positions: ndarray, slot: str | None) -> None:
        if not isinstance(other, DeviceRows) or other.device != self.device:
            super()._copy_column(other, positions, slot)
            return
        for (_, source), (_, target) in zip(
            self._routes(positions), other._routes(positions), strict=True
        ):
            other._set(target, self._get(source, *self._where(slot)), *other._where(slot))

    def settle(self, head: Head, history: History, positions: ndarray) -> None:
        for own, route in self._routes(positions):
            spans, which = history.coefficients(self.stamps[positions[own]])
            keys = rounding.keys_for(head, positions[own] * 0)
            spans_there, which_there, keys_there = transfer.send(self.device, spans, which, keys)
            weights, state = self._get(route, "weights"), self._get(route, "state")
            arithmetic.catch_up(
                history.form, weights, state, spans_there.index_select(0, which_there)
            )
            self._set(
                route, arithmetic.rounded(weights, keys_there) if self.half else weights, "weights"
            )
            self._set(route, state, "state")
