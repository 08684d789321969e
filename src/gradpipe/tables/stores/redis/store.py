"""A table on a Redis or Valkey server, for workers that do not wait for each other.

On the server, ``gradpipe:{name}:rows`` maps each id to its record (little-endian float32), and
``gradpipe:{name}:meta`` holds the dim, the kind of id, the seed, the slots, the step count,
and the marks by which a loss shows (see ``check.lua``).
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import secrets
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import VERSION, Arrays, Json, decode_json, encode_json, reading
from gradpipe.common.signals import held
from gradpipe.engine.first_values import first_rows
from gradpipe.engine.locks import new_lock
from gradpipe.engine.options import Options, checked_seed
from gradpipe.engine.records import Fetched, Found
from gradpipe.ids.keys import check_kind, objects
from gradpipe.ids.space import IdSpace
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slot, Slots, fresh_state
from gradpipe.tables.stores.protocol import Placement, Store, checked_records

from . import scripts
from .marks import Mark, lane_of, saved_mark
from .server import Server, with_password, without_password

_FORMAT = 1
_BATCH_BYTES = 1 << 20  # A script blocks the server, so each call is kept short.
_BATCH_IDS = 4096
_KEYS_TO_NOTE = 32  # They tell whether the table has UUIDs as bytes.
_MAX_SEEN = 1 << 22
_ANY_ROWS = "To load it beside the rows as they are, create the RedisTable with check_saved=False"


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
        check_saved: bool = True,
    ) -> None:
        checks.choice("check_saved", check_saved, (False, True))
        checks.choice("write_back", write_back, ("delta", "overwrite"))
        checks.number("timeout", timeout, 0, above=True)
        if not isinstance(name, str) or not name:
            raise ValueError(f"name is {name!r}. Pass a string that names the table on the server.")
        self.options = options
        self.space = IdSpace(declared_kind=options.kind)
        self.lock = new_lock()
        self.url = url
        self.name = name
        self.write_back = write_back
        self.timeout = timeout
        self._server = Server(url, name, timeout)
        self._client = self._server.client
        self.address = self._server.address
        self._rows = f"gradpipe:{{{name}}}:rows"
        self._meta = f"gradpipe:{{{name}}}:meta"
        self._writer = secrets.token_hex(8)
        self._calls = 0
        self._seen: set[bytes] = set()  # Ids that had a row when they were read for training.
        self._writing = new_lock()
        self._claimed: dict[str, str] = {}
        self._check_saved = check_saved
        self._latest = Mark()  # The last change that this object has seen, whoever made it.
        self._own_revision = 0  # That of the last change that this object has made.
        self._open(checked_seed(seed))
        self._sync()
        if self.space.kind == "string":
            self.space.note(self._server.call(self._some_keys))

    def _some_keys(self) -> ndarray:
        records = self._client.hscan_iter(self._rows, count=_KEYS_TO_NOTE)
        return objects(field for field, _ in itertools.islice(records, _KEYS_TO_NOTE))

    def _open(self, seed: int | None) -> None:
        """Create the table on the server, or check that the one there has these settings."""
        first_seed = secrets.randbits(63) if seed is None else seed
        if_new = secrets.token_hex(8), _FORMAT, self.dim, first_seed
        birth, *settings = self._server.call(
            lambda: self._client.eval(scripts.OPEN, 2, self._rows, self._meta, *if_new)
        )
        wanted = {"format": _FORMAT, "dim": self.dim, "seed": seed}
        found = dict(zip(wanted, map(int, settings), strict=True))
        for key, value in wanted.items():
            if value not in (None, found[key]):
                raise ValueError(
                    f"The table {self.name!r} on {self.address} has {key} {found[key]}, not "
                    f"{value}. Use the same in every worker, or another name."
                )
        self._birth = birth.decode()
        self._seed = found["seed"]

    @property
    def seed(self) -> int:
        return self._seed

    def _writer_key(self) -> str:
        return f"gradpipe:{{{self.name}}}:writer:{self._writer}-{os.getpid()}"

    def _expected(self) -> str:
        """Return the argument of ``check.lua``."""
        revision, lane = self._latest
        return f"{self._birth} {revision} {lane} {lane_of(self._writer_key())}"

    def _send(self, script: str, *arguments: object) -> Any:
        """Run a script if the table is intact, and note the table's last change."""
        run = self._client.register_script(script)
        keys = [self._rows, self._meta, self._writer_key()]
        reply = self._server.retried(lambda: run(keys, [self._expected(), *arguments]))
        result, last_change = reply
        self._note(last_change)
        return result

    def _note(self, last_change: list[bytes | None]) -> None:
        revision, lane = last_change
        self._latest = max(self._latest, Mark(int(revision or 0), int(lane or 0)))

    def _run(self, script: str, *arguments: object) -> Any:
        return self._server.run(lambda: self._send(script, *arguments))

    def _send_change(self, script: str, *arguments: object) -> int:
        """Number the call, so that the server can tell a retry from a new one."""
        with self._writing:
            self._calls += 1
            result = self._send(script, self._calls, *arguments)
            if result:
                self._own_revision = self._latest.revision
        return result

    def _claim(self, key: str, value: object) -> str:
        """Set a field of the metadata unless a worker has, and return what it holds."""
        if key not in self._claimed:
            self._claimed[key] = self._run(scripts.CLAIM, key, value).decode()
        return self._claimed[key]

    def _sync(self) -> tuple[Slots, int, Json]:
        """Take the kind of id from the server, and return its slots, step count and scalars."""
        kind, steps, scalars, slots = self._run(scripts.DESCRIBE)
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

    def _check_text_or_numbers(self, keys: ndarray) -> None:
        strings = keys.dtype == object
        if len(keys) and strings != self.space.has_strings:
            check_kind(keys, "string" if strings else "int64", self.space.kind)

    def _check_slots(self, held_there: Slots, slots: Slots) -> None:
        names = [[slot.name for slot in side] for side in (held_there, slots)]
        if slots and held_there and names[0] != names[1]:
            raise ValueError(
                f"The table {self.name!r} holds the optimizer state {names[0]}, but this worker's "
                f"optimizer keeps {names[1]}. Use one kind of optimizer in all workers, or give "
                "the table a rule=."
            )

    def _records(self, keys: ndarray, slots: Slots, training: bool) -> Found:
        """Read records. An absent id has zeros, or in training its first value, and fresh state."""
        fields = _hash_fields(keys)

        def request() -> list[list[bytes | None]]:
            calls = self._client.pipeline(transaction=False)
            for at in range(0, len(fields), _BATCH_IDS):
                calls.hmget(self._rows, fields[at : at + _BATCH_IDS])
            calls.eval(scripts.CHECK, 2, self._rows, self._meta, self._expected())
            *replies, (_, last_change) = calls.execute()
            self._note(last_change)
            return replies

        values = [value for reply in self._server.call(request) for value in reply]
        blank = bytes(4 * self.dim) + fresh_state(slots, self.dim).tobytes()
        size = len(blank)
        data = bytearray()
        for value in values:  # A record may have more state than is wanted, or less.
            data += value[:size] + blank[len(value) :] if value else blank
        records = np.frombuffer(data, "<f4").reshape(len(keys), size // 4)
        present = np.array([bool(value) for value in values], bool)
        if training:
            first = first_rows(self.options, keys[~present], self.space, self.seed)
            records[~present, : self.dim] = first
        return Found(records, present)

    def read(self, keys: ndarray, training: bool, threads: Threads) -> Found:
        if "kind" not in self._claimed:  # Another worker may have fixed it meanwhile.
            self._sync()
            self._check_text_or_numbers(keys)
        found = self._records(keys, (), training)
        if training:
            with self.lock:
                if len(self._seen) > _MAX_SEEN:  # Lookups that no update follows.
                    self._seen.clear()
                for field, present in zip(_hash_fields(keys), found.present.tolist(), strict=True):
                    if present:
                        self._seen.add(field)
                    else:
                        self._seen.discard(field)
        return found

    def count(self) -> int:
        return self._run(scripts.COUNT)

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
        if self.space.has_strings:
            return objects(fields)
        return np.frombuffer(bytearray().join(fields), "<i8")

    def get(self, keys: ndarray) -> tuple[Found, Slots]:
        slots = self._sync()[0]
        self._check_text_or_numbers(keys)
        return self._records(keys, slots, False), slots

    def put(self, keys: ndarray, kind: str | None, rows: ndarray) -> None:
        with held:
            self._sync()
            self._claim_kind(keys, kind)
            self._write("upsert", _hash_fields(keys), rows, rows)

    def remove(self, keys: ndarray) -> int:
        fields = _hash_fields(keys)
        parts = (fields[at : at + _BATCH_IDS] for at in range(0, len(fields), _BATCH_IDS))
        counts = (self._send_change(scripts.REMOVE, *part) for part in parts)
        with held:
            return self._server.run(lambda: sum(counts))

    def reset(self, seed: int | None) -> None:
        """Refuse, unless the table has had no row and no update, and so is new already."""
        if self.count() or self.steps_for(()):
            raise RuntimeError(
                f"The RedisTable {self.name!r} cannot be reset, since other workers may be using "
                "its rows. To start afresh, create a RedisTable with another name."
            )

    def steps_for(self, slots: Slots) -> int:
        return self._sync()[1]

    def fetch(self, handles: ndarray, slots: Slots) -> Fetched:
        keys = self.space.keys(handles)
        kind = self.space.kind
        held_there, steps, scalars = self._sync()
        if len(keys):
            check_kind(keys, kind, self.space.kind)
        self._check_slots(held_there, slots)
        records, present = self._records(keys, slots, True)
        return Fetched(handles, slots, records, present, steps, scalars)

    def prepare_write(
        self, fetched: Fetched, records: ndarray, scalars: Json, write_back: str | None = None
    ) -> Transaction:
        records = checked_records(fetched, records)
        slots = fetched.slots
        keys = self.space.keys(fetched.handles)
        fields = _hash_fields(keys)
        was_seen = np.array([field in self._seen for field in fields], bool)
        existed = (fetched.present | was_seen).tobytes()
        is_additive = bytes([True]) * self.dim  # For each float of a record.
        for slot in slots:
            is_additive += bytes([slot.additive]) * slot.size(self.dim)

        def commit() -> None:
            with held:
                self._claim_kind(keys, self.space.kind)
                if slots:
                    self._check_slots(_slots_from(self._claim("slots", json.dumps(slots))), slots)
                mode = write_back or self.write_back
                text = json.dumps(scalars)
                self._write(mode, fields, records, fetched.records, existed, is_additive, text)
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
        is_additive: bytes = b"",
        scalars: str = "",
    ) -> None:
        """Send the records in batches, none of which blocks the server for long."""
        size = min(max(_BATCH_BYTES // (4 * records.shape[1]), 1), _BATCH_IDS)

        def write() -> None:
            with self._writing:
                for at in range(0, max(len(fields), 1), size):
                    part = slice(at, at + size)
                    old = before[part].tobytes() if mode == "delta" else b""
                    arguments = [mode, "" if at else scalars, is_additive, existed[part]]
                    arguments += [records[part].tobytes(), old, *fields[part]]
                    self._send_change(scripts.WRITE, *arguments)

        self._server.run(write)

    def _header(self) -> Json:
        return {"version": VERSION, "redis": self.name, "birth": self._birth, "mark": self._latest}

    def snapshot(self) -> Arrays:
        """Say only which table the rows are in, and as of when. They stay on the server."""
        self._sync()
        return {"header": encode_json(self._header())}

    def restore(self, *parts: Arrays) -> None:
        self.check_snapshot(parts[0])

    def check_snapshot(self, arrays: Arrays, *, exactly: bool = False) -> None:
        with reading("a table's saved state"):
            header = decode_json(arrays["header"])
            if header.get("redis") != self.name:
                raise ValueError(
                    f"it is not that of the RedisTable {self.name!r}, whose rows stay on its "
                    "server. Copy rows there with upsert()"
                )
            if self._check_saved:
                self._check_nothing_is_lost(header)
                self._check_no_rollback(saved_mark(header), exactly)

    def _check_nothing_is_lost(self, header: Json) -> None:
        revision, lane = saved_mark(header) or Mark()
        reached = int(self._run(scripts.REVISION_OF_LANE, lane) or 0)
        if header.get("birth", self._birth) != self._birth:
            cause = "was created after this state was saved, so it has other rows"
        elif reached < revision:
            cause = "has gone back to older data than this state was saved with"
        else:
            return
        raise ValueError(
            f"the RedisTable {self.name!r} on {self.address} {cause}. Restore the server's data. "
            + _ANY_ROWS
        )

    def _check_no_rollback(self, saved: Mark | None, exactly: bool) -> None:
        before_own_changes = (saved or Mark()).revision < self._own_revision
        if before_own_changes or (exactly and saved != self._latest):
            raise ValueError(
                f"the RedisTable {self.name!r} has changed since this state was saved, and cannot "
                "go back, since a state holds none of its rows. Load the newest state. To keep "
                "earlier rows, use a gp.Table, or save a to_static() copy of the model. "
                + _ANY_ROWS
            )

    def __deepcopy__(self, memo: dict[int, object]) -> NoReturn:
        raise cannot_copy(self.name)

    def _recipe(self, url: str) -> tuple[Any, ...]:
        arguments = url, self.name, self.options, self.write_back, self.seed, self.timeout
        return _reopen, arguments, self._header()

    def __reduce__(self) -> tuple[object, ...]:
        return self._recipe(without_password(self.url))

    def __setstate__(self, state: Json | str) -> None:
        header = {"birth": state} if isinstance(state, str) else state  # As gradpipe 0.1 saved it.
        with reading("a pickled RedisTable"):
            self._check_nothing_is_lost(header)


def cannot_copy(name: str) -> TypeError:
    return TypeError(
        f"The RedisTable {name!r} cannot be copied: its rows are on the server, so the copy would "
        "change with the original. For a frozen copy of a model, use to_static(model). To share "
        "the rows, build the other model with table=layer.table."
    )


def _reopen(url: str, *arguments: Any) -> RedisStore:
    return RedisStore(with_password(url), *arguments)


# What goes to a child process goes through no file.
ForkingPickler.register(RedisStore, lambda store: store._recipe(store.url))


def _hash_fields(keys: ndarray) -> list[bytes]:
    return keys.tolist() if keys.dtype == object else keys.astype("<i8").view("V8").tolist()


def _slots_from(text: str | bytes) -> Slots:
    return tuple(Slot(*slot) for slot in json.loads(text))
