"""A table on a Redis or Valkey server, for workers that do not wait for each other.

On the server, ``gradpipe:{name}:rows`` maps each id to its record (little-endian float32), and
``gradpipe:{name}:meta`` holds the dim, the kind of id, the seed, the slots and the step count.
"""

from __future__ import annotations

import json
import os
import secrets
import urllib.parse
from collections.abc import Callable
from importlib import resources
from typing import TypeVar

import numpy as np
from numpy import ndarray

from .. import _checks
from .._saved import VERSION, Arrays, Json, decode_json, encode_json, reading
from .._signals import held, patiently
from ..ids.keys import check_kind, objects
from ..ids.space import IdSpace
from ..kernels.threads import Threads
from ..update.plan import Transaction
from ..update.slots import Slot, Slots, fresh_state
from .locks import new_lock
from .options import Options, checked_seed
from .protocol import Fetched, Found, Placement, Store, checked_records

T = TypeVar("T")

_FORMAT = 1
_BATCH_BYTES = 1 << 20  # A script blocks the server, so each call is kept short.
_BATCH_IDS = 4096
_MAX_SEEN = 1 << 22


class RedisStore(Store):
    placement = Placement.REMOTE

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
        self.options, self.space, self.lock = options, IdSpace(), new_lock()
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
        self._writing = new_lock()
        self._claimed: dict[str, str] = {}
        for key, value in (("format", _FORMAT), ("dim", self.dim), ("seed", checked_seed(seed))):
            found = int(self._claim(key, secrets.randbits(63) if value is None else value))
            if value is not None and found != value:
                raise ValueError(
                    f"The table {name!r} on {self.address} has {key} {found}, not {value}. "
                    "Use the same in every worker, or another name."
                )
        self._seed = found
        self._sync()

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def address(self) -> str:
        """The URL without its credentials or options."""
        parts = urllib.parse.urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def _call(self, function: Callable[[], T]) -> T:
        errors = self._redis.exceptions
        try:
            return patiently(function)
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

    def _claim(self, key: str, value: object) -> str:
        """Set a field of the metadata unless a worker has, and return what it holds."""
        if key not in self._claimed:
            calls = self._client.pipeline(transaction=False).hsetnx(self._meta, key, value)
            self._claimed[key] = self._call(calls.hget(self._meta, key).execute)[1].decode()
        return self._claimed[key]

    def _sync(self) -> tuple[Slots, int, Json]:
        """Take the kind of id from the server, and return its slots, step count and scalars."""
        names = "dim", "kind", "steps", "scalars", "slots"
        dim, kind, steps, scalars, slots = self._call(lambda: self._client.hmget(self._meta, names))
        if dim is None:
            raise RuntimeError(
                f"The table {self.name!r} is gone from {self.address}: the server was emptied, or "
                "restarted without persistence. Restore its data, or create the table again."
            )
        found = {"kind": kind, "slots": slots}
        self._claimed = {key: value.decode() for key, value in found.items() if value is not None}
        if kind is not None:
            self.space.kind = kind.decode()
        return _slots_from(slots or "[]"), int(steps or 0), json.loads(scalars or "{}")

    def _claim_kind(self, keys: ndarray, kind: str | None) -> None:
        if len(keys):
            fixed = self._claim("kind", kind)
            check_kind(keys, kind, fixed)
            self.space.kind = fixed

    def _check_slots(self, held_there: Slots, slots: Slots) -> None:
        names = [[slot.name for slot in side] for side in (held_there, slots)]
        if slots and held_there and names[0] != names[1]:
            raise ValueError(
                f"The table {self.name!r} holds the optimizer state {names[0]}, but this worker's "
                f"optimizer keeps {names[1]}. Use one kind of optimizer in all workers, or give "
                "the table a rule=."
            )

    def _records(self, keys: ndarray, slots: Slots, training: bool) -> Found:
        """Where the server has none: zeros, or first values in training, and fresh state."""
        fields, calls = _hash_fields(keys), self._client.pipeline(transaction=False)
        for at in range(0, len(fields), _BATCH_IDS):
            calls.hmget(self._rows, fields[at : at + _BATCH_IDS])
        values = [value for reply in self._call(calls.execute) for value in reply]
        blank = bytes(4 * self.dim) + fresh_state(slots, self.dim).tobytes()
        size = len(blank)
        data = bytearray().join((v[:size] + blank[len(v) :]) if v else blank for v in values)
        records = np.frombuffer(data, "<f4").reshape(len(keys), size // 4)
        present = np.array([bool(value) for value in values], bool)
        if training:
            first = self.options.first_rows(keys[~present], self.space, self.seed)
            records[~present, : self.dim] = first
        return Found(records, present)

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        found = self._records(keys, (), training)
        if training:
            with self.lock:
                if len(self._seen) > _MAX_SEEN:  # Lookups that no update follows.
                    self._seen.clear()
                for field, present in zip(_hash_fields(keys), found.present.tolist(), strict=True):
                    (self._seen.add if present else self._seen.discard)(field)
        return found

    def count(self) -> int:
        return self._call(lambda: self._client.hlen(self._rows))

    def keys(self) -> ndarray:
        self._sync()
        fields = self._call(lambda: {f for f, _ in self._client.hscan_iter(self._rows, count=4096)})
        if self.space.kind == "string":
            return objects(fields)
        return np.frombuffer(bytearray().join(fields), "<i8")

    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        slots = self._sync()[0]
        return self._records(keys, slots, False), slots

    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        with held:
            self._sync()
            self._claim_kind(keys, kind)
            self._write("upsert", _hash_fields(keys), rows, rows)

    def remove(self, keys: ndarray) -> int:
        fields, calls = _hash_fields(keys), self._client.pipeline(transaction=False)
        for at in range(0, len(fields), _BATCH_IDS):
            calls.hdel(self._rows, *fields[at : at + _BATCH_IDS])
        with held:
            return sum(self._call(calls.execute))

    def steps_for(self, slots: Slots) -> int:
        return self._sync()[1]

    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        keys, kind = self.space.keys(handles), self.space.kind
        held_there, steps, scalars = self._sync()
        if len(keys):
            check_kind(keys, kind, self.space.kind)
        self._check_slots(held_there, slots)
        records, present = self._records(keys, slots, True)
        return Fetched(handles, slots, records, present, steps, scalars)

    def prepare_write(
        self, fetched: Fetched, records: ndarray, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        records, slots = checked_records(fetched, records), fetched.slots
        keys, before = self.space.keys(fetched.handles), fetched.records
        fields, present = _hash_fields(keys), fetched.present.tolist()
        existed = bytes(p or field in self._seen for p, field in zip(present, fields, strict=True))
        mask = bytes([1] * self.dim)
        mask += bytes(s.additive for s in slots for _ in range(self.dim if s.per_element else 1))

        def commit() -> None:
            with held:
                self._claim_kind(keys, self.space.kind)
                if slots:
                    self._check_slots(_slots_from(self._claim("slots", json.dumps(slots))), slots)
                mode = write_back or self.write_back
                self._write(mode, fields, records, before, existed, mask, json.dumps(scalars))
                with self.lock:
                    self._seen.clear()
                    self.space.tick()

        return Transaction(commit, remote=True)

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
        writer = f"gradpipe:{{{self.name}}}:writer:{self._writer}-{os.getpid()}"

        def write() -> None:
            with self._writing:
                for at in range(0, max(len(fields), 1), size):
                    part = slice(at, at + size)
                    self._calls += 1
                    old = before[part].tobytes() if mode == "delta" else b""
                    arguments = [self._calls, mode, "" if at else scalars, mask, existed[part]]
                    arguments += [records[part].tobytes(), old, *fields[part]]
                    self._script([self._rows, self._meta, writer], arguments)

        self._call(write)

    def snapshot(self) -> Arrays:
        """Only the name: the rows stay on the server."""
        return {"header": encode_json({"version": VERSION, "redis": self.name})}

    def restore(self, arrays: Arrays) -> None:
        with reading("a table's saved state"):
            if decode_json(arrays["header"]).get("redis") != self.name:
                raise ValueError(
                    f"it is not that of the RedisTable {self.name!r}, whose rows stay on its "
                    "server. Copy rows there with upsert()"
                )

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self.url, self.name, self.options, self.write_back, self.seed, self.timeout
        return type(self), arguments


def _hash_fields(keys: ndarray) -> list[bytes]:
    return keys.tolist() if keys.dtype == object else keys.astype("<i8").view("V8").tolist()


def _slots_from(text: str | bytes) -> Slots:
    return tuple(Slot(*slot) for slot in json.loads(text))
