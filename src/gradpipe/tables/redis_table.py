"""The public face of a table on a Redis or Valkey server."""

from __future__ import annotations

from gradpipe.common.saved import Json
from gradpipe.engine.options import DEFAULT_INITIALIZER, Initializer, Options
from gradpipe.rules import Rule
from gradpipe.tables.stores.redis.store import RedisStore

from .base_table import BaseTable


class RedisTable(BaseTable):
    """Rows on a Redis or Valkey server, shared by workers of any framework.

    A model's saved state holds none of the rows, so they cannot be rolled back, copied or reset,
    and each of those raises. A pickled table refers to the same rows. A password is never saved:
    another process finds it in ``GRADPIPE_REDIS_PASSWORD``.

    Args:
        url: Such as ``redis://127.0.0.1:6379/0``.
        name: Workers that use one name share one table.
        dim: The width of a row.
        write_back: ``"delta"`` atomically adds each worker's change to the row and to additive
            state, so that no update is lost. ``"overwrite"`` lets the last writer win.
        initializer, seed, rule, kind: As for `Table`. The server keeps the first worker's seed.
        timeout: Seconds for each call. One that fails is tried again for as long, and at least
            twice, so that a step outlasts a restart of the server.
        catch_up: Refused, since the workers' updates have no one order.
        check_saved: Whether loading a model's state raises if the server has lost the rows that it
            was saved with, or if it would take them back. Otherwise the model's other weights are
            loaded beside the rows as they are. This setting is not saved or pickled.

    Example:
        With a server at ``url``:

        >>> table = gp.RedisTable(url, "users", 2)
        >>> table.upsert([7], [[1.0, 2.0]])
        >>> gp.RedisTable(url, "users", 2).lookup([7])  # As another worker would.
        array([[1., 2.]], dtype=float32)
    """

    _store: RedisStore
    _given_once = "url", "name", "write_back", "timeout", "check_saved"

    def __init__(
        self,
        url: str,
        name: str,
        dim: int,
        write_back: str = "delta",
        *,
        initializer: Initializer = DEFAULT_INITIALIZER,
        seed: int | None = None,
        rule: Rule | None = None,
        kind: str | None = None,
        timeout: float = 10.0,
        catch_up: bool = False,
        check_saved: bool = True,
    ) -> None:
        if catch_up:
            raise ValueError(
                "A RedisTable cannot have catch_up=True: its workers do not wait for each other, "
                "so no one order of updates exists to catch up with. Use a Table or a ShardedTable."
            )
        options = Options(dim, initializer, rule, kind=kind)
        self._store = RedisStore(url, name, options, write_back, seed, timeout, check_saved)

    def __repr__(self) -> str:
        return f"RedisTable({self._store.address!r}, {self._store.name!r}, {self.dim})"


def connection_of(table: RedisTable, argument: str) -> Json:
    """Return the arguments that say where a table is, but for a URL that has a password."""
    store = table._store
    url = store.url if store.url == store.address else {"supply": f"{argument}.url"}
    return {
        "url": url,
        "name": store.name,
        "write_back": store.write_back,
        "timeout": store.timeout,
    }
