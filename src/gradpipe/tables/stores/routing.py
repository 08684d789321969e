"""Bringing the ids of many sharded tables to their owners, and rows back, in one exchange each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from gradpipe.engine.records import Found
from gradpipe.engine.shards import owners_of
from gradpipe.ids.batch import Batch
from gradpipe.ids.space import IdSpace
from gradpipe.ids.strings import Strings

from .messages import OutgoingIds, Unpacked, unpack
from .peers import Peers


class Route:
    """Which of a batch's ids each worker owns. A row of each field has its ``row_bytes``."""

    def __init__(
        self, peers: Peers, spaces: Sequence[IdSpace], batch: Batch, row_bytes: ndarray
    ) -> None:
        self._peers = peers
        self._spaces = spaces
        self._training = batch.training
        self._ids = OutgoingIds(spaces, batch)
        self._sizes = row_bytes[self._ids.fields]
        owners = owners_of(self._ids.hashes(), peers.size)
        self._order = np.argsort(owners.astype(np.min_scalar_type(peers.size)), kind="stable")
        ends = np.bincount(owners, minlength=peers.size).cumsum()
        self._by_owner = np.split(self._order, ends[:-1])

    def send(self, rows: ndarray | None = None) -> list[Unpacked]:
        """Send the ids, each with its bytes of ``rows``. Returns what each worker has sent here."""
        messages = [self._ids.message(chosen).view(np.uint8) for chosen in self._by_owner]
        if rows is not None:
            each_row = Strings.from_lengths(rows, self._sizes)
            for rank, chosen in enumerate(self._by_owner):
                messages[rank] = np.concatenate([messages[rank], each_row[chosen].packed()])
        arrived = self._peers.exchange(messages)
        return [unpack(self._spaces, message, self._training) for message in arrived]

    def ask(self, answer: Callable[[Batch], Found]) -> Found:
        """Have each owner ``answer`` for its ids, and return all rows in the batch's order."""
        replies = []
        for batch, _ in self.send():
            found = answer(batch)
            replies.append(np.concatenate([part.view(np.uint8) for part in found]))
        sizes = [self._sizes[chosen] for chosen in self._by_owner]
        row_bytes = [int(of_owner.sum()) for of_owner in sizes]
        expected = [total + len(of_owner) for total, of_owner in zip(row_bytes, sizes, strict=True)]
        arrived = self._peers.exchange(replies, expected)

        each_row = Strings.empty(len(self._order), arrived)
        present = np.empty(len(self._order), bool)
        for rank, chosen in enumerate(self._by_owner):
            rows = Strings.from_lengths(arrived[rank][: row_bytes[rank]], sizes[rank])
            each_row.starts[chosen] = rows.starts
            present[chosen] = arrived[rank][row_bytes[rank] :]
        each_row.lengths = self._sizes
        return Found(each_row.packed().view(np.float32), present)
