"""A table on a Redis or Valkey server, for workers that do not wait for each other.

On the server, ``gradpipe:{name}:rows`` maps each id to its record (little-endian float32), and
``gradpipe:{name}:meta`` holds the dim, the kind of id, the seed, the slots and the step count.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import urllib.parse
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _checks
from ..ids.keys import convert, objects
from ..kernels.threads import Pool
from ..update import formulas as fused
from ..update.formulas import Formula, Slot
from . import snapshot
from .options import Options
from .protocol import Commit, Scalars, Store

_FORMAT = 1
_BATCH_BYTES = 1 << 20  # A script blocks the server, so each call is kept short.
_MAX_SEEN = 1 << 22


class RedisStore(Store):
    def __init__(
        self,
        url: str,
        name: str,
        options: Options,
        write_back: str,
        seed: int | None,
        timeout: float,
    ) -> None:
        _checks.choice("write_back", write_back, ("delta", "overwrite"))
        _checks.number("timeout", timeout, 0, above=True)
        if not isinstance(name, str) or not name:
            raise ValueError(f"name is {name!r}. Pass a string that names the table on the server.")
        super().__init__(options, seed)
        self.url, self.name, self.write_back, self.timeout = url, name, write_back, timeout
        self._redis = redis = _checks.optional_import("redis", "redis", "RedisTable")
        retry = redis.retry.Retry(redis.backoff.ExponentialBackoff(0.5, 0.05), 2)
        self._client = redis.Redis.from_url(
            url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=retry
        )
        script = resources.files(__package__).joinpath("redis_write.lua").read_text()
        self._script = self._client.register_script(script)
        self._rows, self._meta = f"gradpipe:{{{name}}}:rows", f"gradpipe:{{{name}}}:meta"
        self._writer, self._calls = secrets.token_hex(8), 0
        self._seen: set[bytes] = set()  # Ids that had a row when they were read for training.
        self._fetched: tuple[ndarray, list[bool]] | None = None
        for key, value in (("format", _FORMAT), ("dim", self.dim), ("seed", self.seed)):
            found = int(self._claim(key, secrets.randbits(63) if value is None else value))
            if value is not None and found != value:
                raise ValueError(
                    f"The table {name!r} on {self.address} has {key} {found}, not {value}. "
                    "Use the same in every worker, or another name."
                )
        self.seed = found
        self._sync()

    @property
    def address(self) -> str:
        """The URL without its credentials or options."""
        parts = urllib.parse.urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @contextlib.contextmanager
    def server(self) -> Iterator[Any]:
        errors = self._redis.exceptions
        try:
            yield self._client
        except (errors.ConnectionError, errors.TimeoutError) as error:
            raise ConnectionError(
                f"RedisTable {self.name!r} cannot reach {self.address} (3 tries, each limited to "
                f"{self.timeout:g} s): {error} Check the server and the URL. An update under way "
                "was applied to each row once or not at all."
            ) from error
        except errors.RedisError as error:
            raise RuntimeError(
                f"RedisTable {self.name!r}: {self.address} refused a call: {error} "
                "Check its memory limit and permissions."
            ) from error

    def _claim(self, key: str, value: Any) -> str:
        """Set a field of the metadata unless a worker has, and return what it holds."""
        with self.server() as client:
            calls = client.pipeline(transaction=False).hsetnx(self._meta, key, value)
            return calls.hget(self._meta, key).execute()[1].decode()

    def _sync(self) -> tuple[Slot, ...]:
        """Take the kind, step count and scalars from the server, and return its slots."""
        with self.server() as client:
            dim, kind, steps, scalars, slots = client.hmget(
                self._meta, "dim", "kind", "steps", "scalars", "slots"
            )
        if dim is None:
            raise RuntimeError(
                f"The table {self.name!r} is gone from {self.address}: the server was emptied, or "
                "restarted without persistence. Restore its data, or create the table again."
            )
        if kind is not None:
            self.ids.kind = kind.decode()
        self.steps, self.scalars = int(steps or 0), json.loads(scalars or "{}")
        return tuple(Slot(*slot) for slot in json.loads(slots or "[]"))

    def _claim_kind(self, keys: ndarray, kind: str | None) -> None:
        if len(keys):
            settled = self._claim("kind", kind)
            convert(keys, kind, settled)
            self.ids.kind = settled

    @staticmethod
    def _fields(keys: ndarray) -> list[bytes]:
        return keys.tolist() if keys.dtype == object else keys.astype("<i8").view("V8").tolist()

    def records(self, keys: ndarray, slots: tuple[Slot, ...]) -> tuple[ndarray, list[bool]]:
        """Records, with zeros and fresh state where the server has none, and which it has."""
        fields = self._fields(keys)
        with self.server() as client:
            calls = client.pipeline(transaction=False)
            for at in range(0, len(fields), 4096):
                calls.hmget(self._rows, fields[at : at + 4096])
            values = [value for reply in calls.execute() for value in reply]
        blank = bytes(4 * self.dim) + fused.fresh_state(slots, self.dim).tobytes()
        size = len(blank)
        data = bytearray().join((v[:size] + blank[len(v) :]) if v else blank for v in values)
        return np.frombuffer(data, "<f4").reshape(len(keys), size // 4), [bool(v) for v in values]

    def _with_first_rows(
        self, keys: ndarray, slots: tuple[Slot, ...]
    ) -> tuple[ndarray, list[bool]]:
        records, found = self.records(keys, slots)
        absent = ~np.array(found, bool)
        records[absent, : self.dim] = self.first_rows(keys[absent])
        return records, found

    def read(self, keys: ndarray, training: bool, pool: Pool) -> ndarray:
        if not training:
            return self.records(keys, ())[0]
        rows, found = self._with_first_rows(keys, ())
        with self.lock:
            if len(self._seen) > _MAX_SEEN:  # Lookups that no update follows.
                self._seen.clear()
            for field, present in zip(self._fields(keys), found, strict=True):
                (self._seen.add if present else self._seen.discard)(field)
        return rows

    def present(self, keys: ndarray) -> ndarray:
        return np.array(self.records(keys, ())[1], bool)

    def fetch(self, handles: ndarray, slots: tuple[Slot, ...]) -> ndarray:
        keys = self.ids.keys(handles)
        self._claim_kind(keys, self.ids.kind)
        if slots:
            self._claim("slots", json.dumps(slots))
        held = self._sync()
        if slots and [slot.name for slot in held] != [slot.name for slot in slots]:
            raise ValueError(
                f"The table {self.name!r} holds the optimizer state {[s.name for s in held]}, but "
                f"this worker's optimizer keeps {[s.name for s in slots]}. Use one kind of "
                "optimizer in all workers, or give the table a rule=."
            )
        records, found = self._with_first_rows(keys, slots)
        self._fetched = records.copy(), found
        return records

    def own_formula(self) -> Formula | None:
        if self.options.rule is not None and callable(self.options.rule.lr):
            self._sync()
        return super().own_formula()

    def prepare_write(
        self, handles: ndarray, slots: tuple[Slot, ...], records: ndarray, scalars: Scalars
    ) -> Commit:
        self.check_gradient(handles, records, self.dim + fused.width(slots, self.dim))
        assert self._fetched is not None
        (before, found), self._fetched = self._fetched, None
        fields = self._fields(self.ids.keys(handles))
        existed = bytes(f or field in self._seen for f, field in zip(found, fields, strict=True))
        mask = bytes([1] * self.dim)
        mask += bytes(s.additive for s in slots for _ in range(self.dim if s.wide else 1))

        def commit() -> None:
            self._write(
                self.write_back, fields, records, before, existed, mask, json.dumps(scalars)
            )
            with self.lock:
                self._seen.clear()
                self.ids.tick()
            self.steps += 1

        return commit

    def _write(
        self,
        mode: str,
        fields: list[bytes],
        records: ndarray,
        before: ndarray,
        existed: bytes = b"",
        mask: bytes = b"",
        scalars: str = "",
    ) -> None:
        """Numbered calls, so that the server can tell a retry from a new one."""
        size = max(_BATCH_BYTES // (4 * records.shape[1]), 1)
        with self.lock, self.server():
            writer = f"gradpipe:{{{self.name}}}:writer:{self._writer}-{os.getpid()}"
            for at in range(0, max(len(fields), 1), size):
                part = slice(at, at + size)
                self._calls += 1
                old = before[part].tobytes() if mode == "delta" else b""
                arguments = [self._calls, mode, "" if at else scalars, mask, existed[part]]
                arguments += [records[part].tobytes(), old, *fields[part]]
                self._script([self._rows, self._meta, writer], arguments)

    def upsert(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        self._claim_kind(keys, kind)
        self._write("upsert", self._fields(keys), rows, rows)

    def remove(self, keys: ndarray) -> int:
        fields = self._fields(keys)
        with self.server() as client:
            spans = range(0, len(fields), 4096)
            return sum(client.hdel(self._rows, *fields[at : at + 4096]) for at in spans)

    def count(self) -> int:
        with self.server() as client:
            return client.hlen(self._rows)

    def all_keys(self) -> ndarray:
        self._sync()
        with self.server() as client:
            fields = {field for field, _ in client.hscan_iter(self._rows, count=4096)}
        if self.ids.kind == "string":
            return objects(fields)
        return np.frombuffer(bytearray().join(fields), "<i8")

    def snapshot(self) -> dict[str, ndarray]:
        """Only the name: the rows stay on the server."""
        return {"header": snapshot.encode_json({"version": snapshot.VERSION, "redis": self.name})}

    def restore(self, arrays: dict[str, ndarray]) -> None:
        with snapshot.reading("a table's saved state"):
            if snapshot.decode_json(arrays["header"]).get("redis") != self.name:
                raise ValueError(
                    f"it is not that of the RedisTable {self.name!r}, whose rows stay on its "
                    "server. Copy rows there with upsert()"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.url, self.name, self.options, self.write_back, self.seed, self.timeout
        return type(self), arguments
