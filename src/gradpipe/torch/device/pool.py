"""Device memory that tables of one layout share, so that one operation serves them all.

A pool grows by *chunks*, which never move, and lends them out in *pages*. A record's *place* is
its chunk's number times 2**32, plus its row there.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from . import transfer

_PAGE_FLOATS, _FEWEST_PAGES = 2**16, 64
_GROWTH = 0.5  # A new chunk is this share of the others, so that their number stays small.


class Layout(NamedTuple):
    device: torch.device
    dim: int
    half: bool
    state: int  # Its floats.


class Chunk:
    """It lives as long as a table has one of its pages."""

    def __init__(self, layout: Layout, number: int, pages: int, shift: int) -> None:
        dtype, rows = torch.bfloat16 if layout.half else torch.float32, pages << shift
        with torch.inference_mode(False):
            self.weights = torch.empty((rows, layout.dim), dtype=dtype, device=layout.device)
            self.state = torch.empty(
                (rows, layout.state), dtype=torch.float32, device=layout.device
            )
        self.pages = pages
        self.free = [number << 32 | page << shift for page in reversed(range(pages))]


class Pool:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.device = layout, layout.device
        self.shift = max((_PAGE_FLOATS // layout.dim).bit_length() - 1, 0)
        self.chunks: weakref.WeakValueDictionary[int, Chunk] = weakref.WeakValueDictionary()
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._recent: collections.deque[Route] = collections.deque(maxlen=4)

    def take(self, count: int) -> list[tuple[Chunk, int]]:
        """So many pages, each by its first place, or none. Append one to ``free`` to return it."""
        with self._lock:
            chunks = list(self.chunks.values())
            if (lacking := count - sum(len(chunk.free) for chunk in chunks)) > 0:
                chunks.append(self._grow(lacking, int(_GROWTH * sum(c.pages for c in chunks))))
            owners = (chunk for chunk in chunks for _ in range(len(chunk.free)))
            return [(chunk, chunk.free.pop()) for chunk in itertools.islice(owners, count)]

    def _grow(self, needed: int, wanted: int) -> Chunk:
        pages, number = max(needed, wanted, _FEWEST_PAGES), next(self._numbers)
        while True:
            try:
                self.chunks[number] = chunk = Chunk(self.layout, number, pages, self.shift)
                return chunk
            except torch.OutOfMemoryError:
                if pages == needed:
                    break
                pages = max(pages // 2, needed)
        raise MemoryError(f"{self.device} is out of memory")

    def route(self, places: ndarray) -> Route:
        """An update mostly has the places of a lookup before it, which need not cross again."""
        for route in list(self._recent):
            if np.array_equal(route.places, places):
                return route
        self._recent.append(route := Route(self, places))
        return route


_pools: weakref.WeakValueDictionary[Layout, Pool] = weakref.WeakValueDictionary()


def pool_for(layout: Layout) -> Pool:
    return _pools.setdefault(layout, Pool(layout))


class Route:
    """Places, sorted by chunk on the host and sent to the device. Those of -1 are *absent*.

    Args:
        room: int64 ``[2, len(places)]`` on the device, so that nothing is allocated there.
    """

    def __init__(self, pool: Pool, places: ndarray, room: Tensor | None = None) -> None:
        self.places, self._chunks = places, pool.chunks
        numbers, first = np.where(places < 0, 2**31, places >> 32), places[:1] >> 32
        order, self._order = None, None
        if (numbers != first).any() and (np.diff(numbers) < 0).any():
            order = np.argsort(numbers, kind="stable")
            numbers, places = numbers[order], places[order]
        self.present = int(numbers.searchsorted(2**31))
        starts = np.flatnonzero(np.diff(numbers[: self.present], prepend=-1))
        self._numbers, self._sizes = (
            numbers[starts].tolist(),
            np.diff([*starts, self.present]).tolist(),
        )
        arrays = [places & 2**31 - 1] + ([] if order is None else [order])
        if room is None:
            sent = [own.long() for own in transfer.send(pool.device, *arrays)]
        else:
            host = transfer.staged(tuple(room.shape), room.dtype, pool.device)
            host.numpy()[: len(arrays)] = arrays
            room.copy_(host, non_blocking=True)
            sent = [room[0], room[1]]
        self._rows, self._order = sent[0][: self.present], None if order is None else sent[1]

    def _each(self, name: str, columns: slice | None) -> list[tuple[Tensor, Tensor]]:
        """Each chunk's ``weights`` or ``state``, and the rows that are meant there."""
        tensors = [getattr(self._chunks[number], name) for number in self._numbers]
        tensors = tensors if columns is None else [tensor[:, columns] for tensor in tensors]
        return list(
            zip(tensors, transfer.split(self._rows, self._sizes) if tensors else (), strict=True)
        )

    def read(self, name: str, absent: Tensor, columns: slice | None = None) -> Tensor:
        """float32 in the places' order, with the rows of ``absent`` for those that are."""
        parts = [t.index_select(0, rows).float() for t, rows in self._each(name, columns)]
        parts += [absent] if len(absent) or not parts else []
        joined = parts[0] if len(parts) == 1 and self.present else torch.cat(parts)
        if self._order is None:
            return joined
        return torch.empty_like(joined).index_copy_(0, self._order, joined)

    def arranged(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """From the places' order to that of `write`, with the absent ones' last."""
        return (
            values if self._order is None else torch.index_select(values, 0, self._order, out=out)
        )

    def write(self, name: str, arranged: Tensor, columns: slice | None = None) -> None:
        """It allocates nothing, so ``arranged`` has the chunks' type already."""
        if self.present and arranged.shape[1]:
            parts = transfer.split(arranged[: self.present], self._sizes)
            for (tensor, rows), part in zip(self._each(name, columns), parts, strict=True):
                tensor.index_copy_(0, rows, part)
