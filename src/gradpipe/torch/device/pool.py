"""Device memory that tables of one layout share, so that one operation serves them all.

A pool grows by *slabs*, which never move, and lends them out in *pages*. A record's *address* is
its slab's number times 2**32, plus its row there. An address of -1 is *absent*.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from . import transfer

_PAGE_FLOATS = 2**16
_FEWEST_PAGES = 64
_GROWTH = 0.5  # A new slab is this share of the others, so that their number stays small.
_NO_SLAB = 2**31  # In place of a slab's number, it sorts the absent addresses last.


class Layout(NamedTuple):
    device: torch.device
    dim: int
    half: bool
    state_floats: int


class Columns(NamedTuple):
    """A part of every record: a slab's ``"rows"``, or its ``"state"`` or a ``span`` of that."""

    name: str
    span: slice | None = None


ROWS = Columns("rows")
STATE = Columns("state")


class Slab:
    """Two tensors, which live as long as a table has one of their pages."""

    def __init__(self, layout: Layout, number: int, pages: int, shift: int) -> None:
        count = pages << shift
        row_type = torch.bfloat16 if layout.half else torch.float32
        with torch.inference_mode(False):
            self.rows = torch.empty((count, layout.dim), dtype=row_type, device=layout.device)
            self.state = self.rows.new_empty((count, layout.state_floats), dtype=torch.float32)
        self._streams = {transfer.current_stream(layout.device)}
        self.pages = pages
        self.free = [(number << 32) + (page << shift) for page in reversed(range(pages))]

    def use_on(self, stream: Any) -> None:
        """Keep its memory from being lent out again while that stream may still be using it."""
        if stream not in self._streams:
            self._streams.add(stream)
            self.rows.record_stream(stream)
            self.state.record_stream(stream)

    def tensor(self, columns: Columns) -> Tensor:
        whole = self.rows if columns.name == "rows" else self.state
        return whole if columns.span is None else whole[:, columns.span]


class Page(NamedTuple):
    slab: Slab
    first_address: int

    def give_back(self) -> None:
        self.slab.free.append(self.first_address)


class Pool:
    """The slabs of one layout. A page has ``2**shift`` records."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.device = layout.device
        self.shift = max((_PAGE_FLOATS // layout.dim).bit_length() - 1, 0)
        self.slabs: weakref.WeakValueDictionary[int, Slab] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._recent: collections.deque[Access] = collections.deque(maxlen=4)
        self._last_stream = transfer.current_stream(self.device)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Queue work on the slabs behind all such work so far, whatever streams that was on."""
        with self._lock:
            stream = transfer.current_stream(self.device)
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            for slab in list(self.slabs.values()):
                slab.use_on(stream)
            yield

    def take(self, count: int) -> list[Page]:
        """Lend out so many pages, or raise MemoryError and lend none."""
        with self._lock:
            slabs = list(self.slabs.values())
            lacking = count - sum(len(slab.free) for slab in slabs)
            if lacking > 0:
                slabs.append(self._grow(lacking, int(_GROWTH * sum(slab.pages for slab in slabs))))
            pages: list[Page] = []
            for slab in slabs:
                while slab.free and len(pages) < count:
                    pages.append(Page(slab, slab.free.pop()))
            return pages

    def _grow(self, needed: int, wanted: int) -> Slab:
        """Add a slab of the ``wanted`` pages, or else of as many as fit, down to the ``needed``."""
        number = next(self._numbers)
        pages = max(needed, wanted, _FEWEST_PAGES)
        while True:
            try:
                slab = Slab(self.layout, number, pages, self.shift)
                self.slabs[number] = slab
                return slab
            except torch.OutOfMemoryError:
                if pages == needed:
                    break
                pages = max(pages // 2, needed)
        raise MemoryError(f"{self.device} is out of memory")

    def access(self, addresses: ndarray) -> Access:
        """Make an access, or use a recent one: an update mostly has its lookup's addresses."""
        stream = transfer.current_stream(self.device)
        for access in list(self._recent):
            if access.stream == stream and np.array_equal(access.addresses, addresses):
                return access
        access = Access(self, addresses)
        self._recent.append(access)
        return access


_pools: weakref.WeakValueDictionary[Layout, Pool] = weakref.WeakValueDictionary()


def pool_for(layout: Layout) -> Pool:
    return _pools.setdefault(layout, Pool(layout))


class Access:
    """Addresses that have been sorted by slab on the host, and sent to the device.

    Args:
        room: int64 ``[2, len(addresses)]`` on the device, so that nothing is allocated there.

    Attributes:
        present: How many of them are not absent.
        stream: That on which they were sent.
    """

    def __init__(self, pool: Pool, addresses: ndarray, room: Tensor | None = None) -> None:
        self.addresses = addresses
        self.stream = transfer.current_stream(pool.device)
        self._pool = weakref.proxy(pool)  # The pool keeps recent accesses.
        self._slabs = pool.slabs
        numbers = np.where(addresses < 0, _NO_SLAB, addresses >> 32)
        rows = addresses & (2**31 - 1)
        arrays = [rows]
        if (numbers[1:] < numbers[:-1]).any():
            order = np.argsort(numbers, kind="stable")
            numbers = numbers[order]
            arrays = [rows[order], order]
        self.present = int(numbers.searchsorted(_NO_SLAB))
        starts = np.flatnonzero(np.diff(numbers[: self.present], prepend=-1))
        self._slab_numbers = numbers[starts].tolist()
        self._counts = np.diff([*starts, self.present]).tolist()
        if room is None:
            sent = [tensor.long() for tensor in transfer.send(pool.device, *arrays)]
        else:
            staged = transfer.staged(tuple(room.shape), room.dtype, pool.device)
            staged.numpy()[: len(arrays)] = arrays
            room.copy_(staged, non_blocking=transfer.need_not_wait(pool.device))
            sent = [room[0], room[1]]
        self._rows = sent[0][: self.present]
        self._order = sent[1] if len(arrays) > 1 else None

    def _by_slab(self, columns: Columns) -> list[tuple[Tensor, Tensor]]:
        """Return these columns of each slab, with the rows that are meant there."""
        if not self.present:
            return []
        tensors = [self._slabs[number].tensor(columns) for number in self._slab_numbers]
        return list(zip(tensors, transfer.split(self._rows, self._counts), strict=True))

    def read(self, columns: Columns, absent: Tensor) -> Tensor:
        """Return float32 in the addresses' order, with ``absent`` for those that are."""
        with self._pool.in_order():
            parts = [slab.index_select(0, rows).float() for slab, rows in self._by_slab(columns)]
        if len(absent) or not parts:
            parts.append(absent)
        joined = parts[0] if len(parts) == 1 and self.present else torch.cat(parts)
        if self._order is None:
            return joined
        return torch.empty_like(joined).index_copy_(0, self._order, joined)

    def arranged(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """Put values in the order that `write` takes, with those of the absent addresses last."""
        if self._order is None:
            return values
        return torch.index_select(values, 0, self._order, out=out)

    def write(self, columns: Columns, arranged: Tensor) -> None:
        """Store values that have the slabs' type already. This allocates nothing."""
        if self.present and arranged.shape[1]:
            parts = transfer.split(arranged[: self.present], self._counts)
            with self._pool.in_order():
                for (tensor, rows), part in zip(self._by_slab(columns), parts, strict=True):
                    tensor.index_copy_(0, rows, part)
