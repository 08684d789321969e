"""A table on a Redis or Valkey server, for workers that do not wait for each other.

On the server, ``gradpipe:{name}:rows`` maps each id to its record (little-endian float32), and
``gradpipe:{name}:meta`` holds the dim, the kind of id, the seed, the slots, the step count,
and two marks by which a loss shows (see ``redis_check.lua``).
"""

from __future__ import annotations

import functools
import json
import os
import secrets
from collections.abc import Callable, Iterable
from importlib import resources
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _checks
from .._callers import warn
from .._saved import VERSION, Arrays, Json, decode_json, encode_json, reading
from .._signals import held
from ..ids.keys import check_kind, objects
from ..ids.space import IdSpace
from ..kernels.threads import Threads
from ..update.plan import Transaction
from ..update.slots import Slot, Slots, fresh_state
from .locks import new_lock
from .options import Options, checked_seed
from .protocol import Fetched, Found, Placement, Store, checked_records
from .redis_server import Server, with_password, without_password

_FORMAT = 1
_BATCH_BYTES = 1 << 20  # A script blocks the server, so each call is kept short.
_BATCH_IDS = 4096
_MAX_SEEN = 1 << 22
_CHECK, _OPEN, _WRITE = (
    resources.files(__package__).joinpath(f"redis_{name}.lua").read_text()
    for name in ("check", "open", "write")
)
_REMOVE = """
local count = redis.call("HDEL", rows, unpack(ARGV, 2))
if redis.call("EXISTS", rows) == 0 then redis.call("HDEL", meta, "filled") end
return count"""
_CLAIM = """
redis.call("HSETNX", meta, ARGV[2], ARGV[3])
return redis.call("HGET", meta, ARGV[2])"""
_COUNT = 'return redis.call("HLEN", rows)'
_DESCRIBE = 'return redis.call("HMGET", meta, "kind", "steps", "scalars", "slots")'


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
        self._server = Server(url, name, timeout)
        self._client, self.address = self._server.client, self._server.address
        self._rows, self._meta = f"gradpipe:{{{name}}}:rows", f"gradpipe:{{{name}}}:meta"
        self._writer, self._calls = secrets.token_hex(8), 0
        self._seen: set[bytes] = set()  # Ids that had a row when they were read for training.
        self._writing = new_lock()
        self._claimed: dict[str, str] = {}
        self._steps, seed = 0, checked_seed(seed)
        new = (
            secrets.token_hex(8),
            _FORMAT,
            self.dim,
            secrets.randbits(63) if seed is None else seed,
        )
        birth, *held_there = self._server.call(
            lambda: self._client.eval(_OPEN, 2, self._rows, self._meta, *new)
        )
        wanted = {"format": _FORMAT, "dim": self.dim, "seed": seed}
        for (key, value), found in zip(wanted.items(), map(int, held_there), strict=True):
            if value is not None and found != value:
                raise ValueError(
                    f"The table {name!r} on {self.address} has {key} {found}, not {value}. "
                    "Use the same in every worker, or another name."
                )
        self._birth, self._seed = birth.decode(), found
        self._sync()

    @property
    def seed(self) -> int:
        return self._seed

    def _request(self, script: str, *arguments: object) -> Callable[[], Any]:
        """A script that runs only on the whole table."""
        run = self._client.register_script(_CHECK + script)
        writer = f"gradpipe:{{{self.name}}}:writer:{self._writer}-{os.getpid()}"
        return functools.partial(run, [self._rows, self._meta, writer], [self._birth, *arguments])

    def _run(self, script: str, *arguments: object) -> Any:
        return self._server.call(self._request(script, *arguments))

    def _claim(self, key: str, value: object) -> str:
        """Set a field of the metadata unless a worker has, and return what it holds."""
        if key not in self._claimed:
            self._claimed[key] = self._run(_CLAIM, key, value).decode()
        return self._claimed[key]

    def _sync(self) -> tuple[Slots, int, Json]:
        """Take the kind of id from the server, and return its slots, step count and scalars."""
        known = self._steps
        kind, steps, scalars, slots = self._run(_DESCRIBE)
        self._steps = steps = int(steps or 0)
        if steps < known:
            warn(
                f"The table {self.name!r} has gone back from update {known:,} to {steps:,}: "
                f"{self.address} restarted from older data. Turn on its appendonly setting."
            )
        found = {"kind": kind, "slots": slots}
        self._claimed = {key: value.decode() for key, value in found.items() if value is not None}
        if kind is not None:
            self.space.kind = kind.decode()
        return _slots_from(slots or "[]"), steps, json.loads(scalars or "{}")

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
        fields = _hash_fields(keys)

        def request() -> list[list[bytes | None]]:
            calls = self._client.pipeline(transaction=False)
            for at in range(0, len(fields), _BATCH_IDS):
                calls.hmget(self._rows, fields[at : at + _BATCH_IDS])
            return calls.eval(_CHECK, 2, self._rows, self._meta, self._birth).execute()[:-1]

        values = [value for reply in self._server.call(request) for value in reply]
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
        return self._run(_COUNT)

    def keys(self) -> ndarray:
        scan = functools.partial(self._client.hscan_iter, self._rows, count=_BATCH_IDS)
        return self._keys_of(self._server.call(lambda: {field for field, _ in scan()}))

    def sample(self, count: int, seed: int | None) -> ndarray:
        if seed is None:
            return self._keys_of(self._server.call(lambda: self._draw(count)))
        keys = np.sort(self.keys())  # The server's draws cannot be seeded.
        return np.random.default_rng(seed).choice(keys, count) if len(keys) else keys

    def _draw(self, count: int) -> Any:
        return self._client.hrandfield(self._rows, -count)

    def _keys_of(self, fields: Iterable[bytes]) -> ndarray:
        self._sync()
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
        fields = _hash_fields(keys)
        parts = (fields[at : at + _BATCH_IDS] for at in range(0, len(fields), _BATCH_IDS))
        with held:
            return sum(self._run(_REMOVE, *part) for part in parts)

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

        def write() -> None:
            with self._writing:
                for at in range(0, max(len(fields), 1), size):
                    part = slice(at, at + size)
                    self._calls += 1
                    old = before[part].tobytes() if mode == "delta" else b""
                    arguments = [self._calls, mode, "" if at else scalars, mask, existed[part]]
                    arguments += [records[part].tobytes(), old, *fields[part]]
                    self._server.retried(self._request(_WRITE, *arguments))

        self._server.run(write)

    def snapshot(self) -> Arrays:
        """Only which table it is: the rows stay on the server."""
        self._sync()
        header = {"version": VERSION, "redis": self.name, "birth": self._birth}
        return {"header": encode_json(header)}

    def restore(self, *parts: Arrays) -> None:
        with reading("a table's saved state"):
            header = decode_json(parts[0]["header"])
            if header.get("redis") != self.name:
                raise ValueError(
                    f"it is not that of the RedisTable {self.name!r}, whose rows stay on its "
                    "server. Copy rows there with upsert()"
                )
        self.__setstate__(header.get("birth", self._birth))

    def _recipe(self, url: str) -> tuple[Any, ...]:
        arguments = url, self.name, self.options, self.write_back, self.seed, self.timeout
        return _reopen, arguments, self._birth

    def __reduce__(self) -> tuple[object, ...]:
        return self._recipe(without_password(self.url))

    def __setstate__(self, birth: str) -> None:
        if birth != self._birth:
            warn(
                f"The table {self.name!r} on {self.address} is not the one that this model was "
                "saved with: it was created since. Restore the server's data, unless you have "
                "copied the rows there."
            )


def _reopen(url: str, *arguments: Any) -> RedisStore:
    return RedisStore(with_password(url), *arguments)


# What goes to a child process goes through no file.
ForkingPickler.register(RedisStore, lambda store: store._recipe(store.url))


def _hash_fields(keys: ndarray) -> list[bytes]:
    return keys.tolist() if keys.dtype == object else keys.astype("<i8").view("V8").tolist()


def _slots_from(text: str | bytes) -> Slots:
    return tuple(Slot(*slot) for slot in json.loads(text))
