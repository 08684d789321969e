"""A local store as named arrays. Framework checkpoints and gradpipe's own format both use these.

`docs/checkpoints.md` describes the arrays. Everything read here is checked before a kernel sees it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from .. import _checks
from ..ids.keys import KINDS, NO_IDS, join_strings, split_strings
from ..update import formulas as fused
from ..update.formulas import Slot
from ..update.gradients import Grouping
from .index import MAX_ROWS
from .rows import Records

if TYPE_CHECKING:
    from .local import LocalStore

VERSION = 1
Arrays = dict[str, ndarray]
NAMES = (
    *("header", "ids", "text", "rows", "state", "used", "scores"),
    *("sketch", "waiting_lengths", "waiting_text"),
)
_COUNTS = ("steps", "clock", "edits", "admissions", "evictions")


class Journal:
    """What an incremental save needs besides the index's changed rows: its base, and removals."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.start(None)

    def start(self, save_id: str | None) -> None:
        self.save_id = save_id
        self.removals: list[ndarray] = []
        self._count = 0

    def removed(self, keys: ndarray, rows_left: int) -> None:
        if self.save_id is not None:
            self.removals.append(keys)
            self._count += len(keys)
            if self._count > 2 * rows_left + 4096:  # A full save is now the cheaper one.
                self.forget()


def encode_json(data: Any) -> ndarray:
    return np.frombuffer(bytearray(json.dumps(data, sort_keys=True).encode()), np.uint8)


def decode_json(array: ndarray) -> Any:
    return json.loads(np.asarray(array, np.uint8).tobytes())


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn whatever malformed content raises into one clear error."""
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot load {source}: {cause}. Nothing was changed.") from error


def check_version(version: Any) -> None:
    _checks.integer("its format version", version)
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this gradpipe reads up to {VERSION}. "
            "Upgrade gradpipe"
        )


def header(store: LocalStore) -> dict[str, Any]:
    """All of a store that is not an array."""
    sketch = store.sketch
    return {
        "version": VERSION,
        "dim": store.dim,
        "kind": store.ids.kind,
        "seed": store.seed,
        "rows": store.index.count,
        "slots": [{**slot._asdict(), "first": float(slot.first)} for slot in store.records.slots],
        "scalars": store.scalars,
        "floor": store.eviction.floor,
        "sketch": sketch and {"sightings": sketch.sightings, "updates": sketch.updates},
        **{name: getattr(store, name) for name in _COUNTS},
    }


def key_arrays(keys: ndarray) -> Arrays:
    """``ids`` holds the integers, or else the lengths of the strings in ``text``."""
    text, ids = join_strings(keys) if keys.dtype == object else (np.empty(0, np.uint8), keys)
    return {"ids": ids, "text": text}


def keys_of(arrays: Arrays, kind: str | None) -> ndarray:
    ids = _array(arrays, "ids", np.int64, (None,))
    if kind is None and len(ids):
        raise ValueError("it has ids, but no kind of id")
    return (
        split_strings(_array(arrays, "text", np.uint8, (None,)), ids) if kind == "string" else ids
    )


def row_arrays(store: LocalStore, handles: ndarray) -> Arrays:
    slots, count, eviction = store.index.find(handles), len(handles), store.eviction
    state = np.empty((count, store.records.width - store.dim), np.float32)
    return {
        **key_arrays(store.ids.keys(handles)),
        "rows": store.records.read(slots, 0, np.empty((count, store.dim), np.float32)),
        "state": store.records.read(slots, store.dim, state),
        "used": store.index.last_used(handles, store.clock),
        "scores": eviction.scores[slots] if eviction.lfu else NO_IDS.copy(),
    }


def count_arrays(store: LocalStore) -> Arrays:
    """What the store knows of ids that have no row."""
    sketch = store.sketch
    text, lengths = join_strings(store.ids.waiting())
    counters = np.stack([sketch.current, sketch.previous]) if sketch else np.empty((2, 0), np.uint8)
    return {"sketch": counters, "waiting_lengths": lengths, "waiting_text": text}


def take(store: LocalStore) -> Arrays:
    rows = row_arrays(store, store.sorted_handles())
    return {
        "header": encode_json({**header(store), "shard": store.shard}),
        **rows,
        **count_arrays(store),
    }


def fill(store: LocalStore, arrays: Arrays, shard: list[int] | None) -> None:
    """Fill an empty store from what `take` returned."""
    with reading("a table's saved state"):
        saved = decode_json(arrays["header"])
        check_version(saved["version"])
        if "redis" in saved:
            raise ValueError("it belongs to a RedisTable, whose rows are on its server")
        if saved.get("shard") != shard:
            raise ValueError(
                f"it is {_shard_name(saved.get('shard'))}, not {_shard_name(shard)}. Load each "
                "rank's own state, or use the table's save() and restore() to change the ranks"
            )
        begin(store, saved)
        add_rows(store, arrays)
        add_counts(store, saved, arrays)
        if store.index.count != saved["rows"]:
            raise ValueError(f"it should have {saved['rows']} rows, but has {store.index.count}")


def _shard_name(shard: list[int] | None) -> str:
    return "a whole table" if shard is None else f"rank {shard[0]}'s part of {shard[1]}"


def begin(store: LocalStore, saved: dict[str, Any]) -> None:
    """Give an empty store a header's contents."""
    if saved["dim"] != store.dim:
        raise ValueError(
            f"its rows have dim {saved['dim']}, but this table has dim {store.dim}. "
            "Load it into a table of the same dim"
        )
    _checks.choice("its kind of id", saved["kind"], (None, *KINDS))
    _checks.integer("its row count", saved["rows"], 0, MAX_ROWS)
    _checks.integer("its floor", saved["floor"], 0, 2**61)
    if saved["seed"] is not None:
        _checks.integer("its seed", saved["seed"], -(2**63), 2**63 - 1)
    for name in _COUNTS:
        _checks.integer(f"its count of {name}", saved[name], 0, 2**61)
        setattr(store, name, saved[name])
    slots = tuple(
        Slot(str(slot["name"]), float(slot["first"]), bool(slot["wide"]), bool(slot["additive"]))
        for slot in saved["slots"]
    )
    if len(slots) > 64 or len({slot.name for slot in slots}) < len(slots):
        raise ValueError("its list of optimizer slots is not valid")
    store.seed, store.ids.kind, store.scalars = saved["seed"], saved["kind"], dict(saved["scalars"])
    store.records = Records(store.dim, slots)
    store.eviction.floor = saved["floor"]


def add_rows(store: LocalStore, arrays: Arrays, floor: int | None = None) -> None:
    """Add or replace the rows that the store owns. ``floor`` is their scores' floor."""
    keys = keys_of(arrays, store.ids.kind)
    count = len(keys)
    rows = _array(arrays, "rows", np.float32, (count, store.dim))
    state = _array(
        arrays, "state", np.float32, (count, fused.width(store.records.slots, store.dim))
    )
    used = _array(arrays, "used", np.int64, (count,))
    scores = _array(arrays, "scores", np.int64, (count if len(arrays["scores"]) else 0,))
    if count and (used.min() < 0 or used.max() > store.clock or (scores >> 61).any()):
        raise ValueError("its rows' ages or scores are out of range")
    mine = store.owns(keys)
    keys, rows, state, used = keys[mine], rows[mine], state[mine], used[mine]
    scores = scores[mine] if len(scores) else scores
    handles = store.ids.handles(keys, remember=True)
    if len(Grouping(handles).ids) < len(handles):
        raise ValueError("it lists an id twice")
    store.index.remove(handles)
    store.records.reserve(max(store.index.extent, store.index.count + len(handles)))
    store.index.reserve(len(handles))
    slots = store.index.add(handles, used)
    store.ids.keep(handles)
    store.records.write(slots, 0, rows)
    store.records.write(slots, store.dim, state)
    store.eviction.loaded(slots, store.index.extent, scores, floor)


def add_counts(store: LocalStore, saved: dict[str, Any], arrays: Arrays) -> None:
    counters = _array(arrays, "sketch", np.uint8, (2, None))
    if store.sketch is not None and counters.size:
        if counters.shape[1] != len(store.sketch.current):
            raise ValueError("it has another sketch_size. Build the table with the same one")
        for name in ("sightings", "updates"):
            _checks.integer(f"its sketch's {name}", saved["sketch"][name], 0)
        store.sketch.absorb(counters, saved["sketch"]["sightings"], saved["sketch"]["updates"])
    text = _array(arrays, "waiting_text", np.uint8, (None,))
    waiting = split_strings(text, _array(arrays, "waiting_lengths", np.int64, (None,)))
    store.ids.handles(waiting, remember=True)


def _array(arrays: Arrays, name: str, dtype: Any, shape: tuple[int | None, ...]) -> ndarray:
    array = np.asarray(arrays[name])
    sizes = zip(array.shape, shape, strict=False)
    if (
        array.dtype != dtype
        or array.ndim != len(shape)
        or any(b not in (a, None) for a, b in sizes)
    ):
        raise ValueError(
            f"its array {name!r} is {array.dtype} of shape {array.shape}, "
            f"not {np.dtype(dtype)} of shape {shape}"
        )
    return np.require(array, requirements=["C", "A"])
