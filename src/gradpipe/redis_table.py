"""The public face of a table on a Redis or Valkey server."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from .rules import _Rule
from .stores.options import DEFAULT_INITIALIZER, Initializer, Options
from .stores.redis import RedisStore
from .table import BaseTable


class RedisTable(BaseTable):
    """Rows on a Redis or Valkey server, shared by workers of either framework.

    Args:
        url: Such as ``redis://127.0.0.1:6379/0``.
        name: Workers that use one name share one table.
        dim: The width of a row.
        write_back: ``"delta"`` atomically adds each worker's change to the row and to additive
            state, so that no update is lost. ``"overwrite"`` lets the last writer win.
        initializer, seed, rule: As for `Table`. The first worker's seed is kept on the server.
        timeout: Seconds for each call, which is tried three times.

    A copy of this object refers to the same rows, and a model's checkpoint holds only the name.
    """

    _store: RedisStore

    def __init__(
        self,
        url: str,
        name: str,
        dim: int,
        write_back: str = "delta",
        *,
        initializer: Initializer = DEFAULT_INITIALIZER,
        seed: int | None = None,
        rule: _Rule | None = None,
        timeout: float = 10.0,
    ) -> None:
        self._store = RedisStore(
            url, name, Options(dim, initializer, rule), write_back, seed, timeout
        )

    def __repr__(self) -> str:
        return f"RedisTable({self._store.address!r}, {self._store.name!r}, {self.dim})"

    def __len__(self) -> int:
        return self._store.count()

    def __contains__(self, id: Any) -> bool:
        return bool(self._store.present(self._one_key(id))[0])

    def state(self, ids: Any) -> dict[str, ndarray]:
        """A copy of the optimizer's slots by name. An absent id gives the slots' first values."""
        slots = self._store._sync()
        keys, shape = self._store.ids.accept(ids, settle=False)
        return self._slot_arrays(self._store.records(keys, slots)[0], slots, shape)

    def upsert(self, ids: Any, rows: Any) -> None:
        """Set rows. New ids get fresh optimizer state, and existing ones keep theirs."""
        keys, values, kind = self._rows_to_set(ids, rows)
        self._store.upsert(keys, kind, values)

    def remove(self, ids: Any) -> int:
        """Remove rows, and return how many there were. Updates under way do not bring them back."""
        return self._store.remove(self._store.ids.accept(ids, settle=False)[0])
