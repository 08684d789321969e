"""A table's contents as named arrays. Framework checkpoints and gradpipe's format both use these.

`docs/checkpoints.md` describes the arrays. Everything read here is checked before a kernel sees it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from gradpipe.common import checks
from gradpipe.common.saved import (
    VERSION,
    WITH_HALVES,
    WITH_HISTORY,
    WITH_TALLIES,
    Arrays,
    Json,
    check_version,
    decode_json,
    encode_json,
    reading,
)
from gradpipe.engine import rounding
from gradpipe.engine.admission import NO_COUNTERS, Moment, Sightings
from gradpipe.engine.contents import Contents
from gradpipe.engine.index import MAX_ROWS
from gradpipe.engine.owners.inheritance import carry_state
from gradpipe.engine.owners.ownership import unknown_optimizer
from gradpipe.ids.batch import has_repeats
from gradpipe.ids.keys import KINDS, NO_IDS, join_strings, split_strings
from gradpipe.kernels.admission import GENERATION_UPDATES
from gradpipe.kernels.history import FIELDS
from gradpipe.optim.history import History
from gradpipe.optim.slots import Slot, Slots

NAMES = (
    *("header", "ids", "text", "rows", "state", "used", "scores"),
    *("sketch", "waiting_lengths", "waiting_text", "seen", "seen_counts", "seen_runs"),
    *("stamps", "history"),
)
_COUNTS = ("steps", "clock", "admissions", "evictions", "floor")
_OWNED = "owned"  # In a header: only an optimizer that is loaded too goes on with the state.


def _tallies(table: Contents) -> Sightings | None:
    return table.sightings if table.sightings and table.sightings.exact else None


def header(table: Contents) -> Json:
    """All of a table that is not an array."""
    head = table.head
    counted = {"sightings": head.sightings, "updates": head.sketch_updates}
    counted |= {"generation": head.generation} if _tallies(table) else {}
    needs = {WITH_TALLIES: _tallies(table), WITH_HISTORY: table.history, WITH_HALVES: head.half}
    return {
        "version": max(filter(needs.get, needs), default=VERSION),
        **({"row_dtype": "bfloat16"} if head.half else {}),
        **({"history": table.history.header()} if table.history else {}),
        "dim": table.dim,
        "kind": table.space.kind,
        "seed": table.seed,
        "rows": head.count,
        "slots": [
            {"name": name, "first": float(initial), "wide": per_element, "additive": additive}
            for name, initial, per_element, additive in table.rows.slots
        ],
        "scalars": table.scalars,
        "edits": table.edits,
        "sketch": table.sightings and counted,
        **{name: getattr(head, name) for name in _COUNTS},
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


def row_arrays(table: Contents, handles: ndarray, positions: ndarray | None = None) -> Arrays:
    positions = table.index.find(handles) if positions is None else positions
    count, eviction = len(handles), table.eviction
    state = np.empty((count, table.rows.width - table.dim), np.float32)
    rows = table.rows.read(positions, np.empty((count, table.dim), np.float32))
    return {
        **key_arrays(table.space.keys(handles)),
        "rows": rounding.as_bits(rows) if table.options.half else rows,
        "state": table.read_state(positions, table.rows.slots, state),
        "used": table.last_used(positions),
        "scores": eviction.scores[positions] if eviction.lfu else NO_IDS.copy(),
        **({"stamps": table.stamps_of(positions)} if table.history else {}),
    }


def history_arrays(table: Contents) -> Arrays:
    return {"history": table.history.saved()} if table.history else {}


def count_arrays(table: Contents, waiting: bool = True) -> Arrays:
    """What the table knows of ids that have no row."""
    text, lengths = join_strings(table.space.waiting() if waiting else [])
    counters = (table.sightings.counters if table.sightings else NO_COUNTERS).copy()
    return {"sketch": counters, "waiting_lengths": lengths, "waiting_text": text}


def seen_arrays(table: Contents, since: Moment = (-1, 0)) -> Arrays:
    """The tallies' entries that have changed. A run is a generation and its number of them."""
    if (sightings := _tallies(table)) is None:
        return {}
    ids, counts = zip(*(sightings.tallied(age, since) for age in (1, 0)), strict=True)
    runs = [(table.head.generation - age, len(own)) for age, own in zip((1, 0), ids, strict=True)]
    return {
        "seen": np.concatenate(ids),
        "seen_counts": np.concatenate(counts),
        "seen_runs": np.array(runs),
    }


def take(table: Contents) -> Arrays:
    """Copy the table as part of a model's weights, with the state of the optimizer that owns it."""
    owner = table.living_owner()
    displaced = owner and owner.displaced(table)
    if not displaced:
        return _arrays_of(table)
    merged = table.blank()
    fill(merged, [_arrays_of(table)])
    carry_state(merged, displaced)
    return _arrays_of(merged)


def for_a_copy(arrays: Arrays, table: Contents | None) -> Arrays:
    """Mark what `take` gave, so that any optimizer may go on with the state if any may now."""
    if table is None or table.owner is not None:
        return arrays
    return {**arrays, "header": encode_json({**decode_json(arrays["header"]), _OWNED: False})}


def _arrays_of(table: Contents) -> Arrays:
    return {
        "header": encode_json({**header(table), "shard": table.shard, _OWNED: True}),
        **row_arrays(table, table.sorted_handles()),
        **count_arrays(table),
        **seen_arrays(table),
        **history_arrays(table),
    }


def fill(table: Contents, parts: Sequence[Arrays]) -> None:
    """Fill an empty table from what `take` returned: for its own shard, or for all that saved."""
    with reading("a table's saved state"):
        headers = [decode_json(arrays["header"]) for arrays in parts]
        for saved in headers:
            check_version(saved["version"])
            if "redis" in saved:
                raise ValueError("it belongs to a RedisTable, whose rows are on its server")
        shards = [tuple(saved.get("shard") or (0, 1)) for saved in headers]
        if same_split := (own := table.shard or (0, 1)) in shards:
            parts, headers = [parts[shards.index(own)]], [headers[shards.index(own)]]
        elif shards != [(number, len(parts)) for number in range(len(parts))]:
            raise ValueError(
                f"it holds only rank {shards[0][0]}'s part of {shards[0][1]}. Load each rank's own "
                "state, or save one that is whole: with gather=True, on all ranks together"
            )
        rows = begin(table, headers, same_split)
        for saved, arrays in zip(headers, parts, strict=True):
            past = history_of(saved, arrays)
            take_history(table, past, True)
            add_rows(table, arrays, saved["floor"], past)
            add_counts(table, saved, arrays)
            if "generation" in (saved["sketch"] or ()):
                add_seen(table, saved, arrays)
        end(table, rows, same_split)
        table.owner = unknown_optimizer if headers[0].get(_OWNED) else None


def take_counters(table: Contents, headers: Sequence[Json], same_split: bool) -> None:
    """What the saved shards have in common, but for their slots."""
    saved = {**headers[0], "floor": max(header["floor"] for header in headers)}
    saved["kind"] = next((header["kind"] for header in headers if header["kind"]), None)
    counts_here = same_split or table.shard is None or table.shard[0] == 0
    for name in ("admissions", "evictions"):
        saved[name] = sum(header[name] for header in headers) * counts_here
    if saved["dim"] != table.dim:
        raise ValueError(
            f"its rows have dim {saved['dim']}, but this table has dim {table.dim}. "
            "Load it into a table of the same dim"
        )
    checks.choice("its kind of id", saved["kind"], (None, *KINDS))
    checks.integer("its row count", saved["rows"], 0, MAX_ROWS)
    checks.integer("its count of edits", saved["edits"], 0, 2**61)
    if saved["seed"] is not None:
        checks.integer("its seed", saved["seed"], -(2**63), 2**63 - 1)
    for name in _COUNTS:
        checks.integer(f"its {name}", saved[name], 0, 2**61)
        setattr(table.head, name, saved[name])
    table.space.kind, table.scalars = saved["kind"], dict(saved["scalars"])
    table.edits, table.head.generation = saved["edits"], _generation(saved)
    table.set_seed(saved["seed"])


def begin(table: Contents, headers: Sequence[Json], same_split: bool) -> int:
    """Get an empty table ready for the saved shards' rows, and return their number."""
    take_counters(table, headers, same_split)
    if any(header.get("history") != headers[0].get("history") for header in headers):
        raise ValueError("its shards have had different updates")
    table.set_rows(table.new_rows(_slots(headers[0])))
    return sum(header["rows"] for header in headers)


def _slots(saved: Json) -> Slots:
    slots = tuple(
        Slot(str(slot["name"]), float(slot["first"]), bool(slot["wide"]), bool(slot["additive"]))
        for slot in saved["slots"]
    )
    if len(slots) > 64 or len({slot.name for slot in slots}) < len(slots):
        raise ValueError("its list of optimizer slots is not valid")
    return slots


def history_of(saved: Json, arrays: Arrays) -> History | None:
    """That of a table which caught up."""
    if "history" not in saved:
        return None
    past = History.loaded(saved["history"], _array(arrays, "history", np.float64, (None, FIELDS)))
    if past.form > len(list(itertools.takewhile(lambda slot: slot.per_element, _slots(saved)))):
        raise ValueError("its history needs optimizer state that it lacks")
    return past


def take_history(table: Contents, past: History | None, state: bool) -> None:
    """A table goes on with it only if it catches up, and takes the optimizer's state too."""
    table.reference = past.reference() if past and not state else None
    if table.history and past and state:
        table.set_history(past)
    elif table.history and past:
        table.history.restart(table.history.form, past.kept)


def _generation(saved: Json) -> int:
    generation = (saved["sketch"] or {}).get("generation", 0)
    checks.integer("its counts' generation", generation, 0, 2**48)
    return generation


def end(table: Contents, rows: int, same_split: bool) -> None:
    """After the last of the ``rows`` that `begin` announced."""
    if same_split or table.shard is None:
        if table.head.count != rows:
            raise ValueError(f"it lists {rows:,} rows, but its chunks hold {table.head.count:,}")
    else:
        table.head.sightings //= table.shard[1]


def without_state(saved: Json) -> Json:
    """The header of a table that takes only the rows."""
    return {**saved, "slots": [], "scalars": {}, "steps": 0, "sketch": None}


def checked_rows(
    arrays: Arrays, saved: Json, width: int | None, past: History | None, settle: bool = True
) -> Arrays:
    """A chunk's arrays, with its ``keys``. Its state has ``width`` columns, or is left out.

    If it was saved with a ``past``, its records are brought up to date, or keep their ``stamps``.
    """
    keys = keys_of(arrays, saved["kind"])
    count = len(keys)
    half = np.asarray(arrays["rows"]).dtype == np.uint16
    rows = _array(arrays, "rows", np.uint16 if half else np.float32, (count, saved["dim"]))
    rows = rounding.from_bits(rows) if half else rows
    state = _array(arrays, "state", np.float32, (count, width))
    used = _array(arrays, "used", np.int64, (count,))
    scores = _array(arrays, "scores", np.int64, (count if len(arrays["scores"]) else 0,))
    if count and (used.min() < 0 or used.max() > saved["clock"] or (scores >> 61).any()):
        raise ValueError("its rows' ages or scores are out of range")
    checked = {"used": used, "scores": scores}
    if past:
        stamps, dim = _array(arrays, "stamps", np.int64, (count,)), saved["dim"]
        if (stamps < 0).any() or (stamps > past.now).any() or state.shape[1] < past.form * dim:
            raise ValueError("its rows do not fit its history")
        if settle:
            past.settle(records := np.hstack([rows, state]), stamps, dim)
            rows, state = records[:, :dim], records[:, dim:]
        else:
            checked["stamps"] = stamps
    return {**checked, "keys": keys, "rows": rows, "state": state[:, : width or 0]}


def add_rows(
    table: Contents, arrays: Arrays, floor: int, past: History | None, state: bool = True
) -> None:
    """Add or replace the rows that the table owns. ``floor`` is their scores' floor."""
    saved = {"kind": table.space.kind, "dim": table.dim, "clock": table.head.clock}
    width = table.rows.width - table.dim if state else None
    put_rows(table, checked_rows(arrays, saved, width, past, past is not table.history), floor)


def put_rows(table: Contents, checked: Arrays, floor: int) -> None:
    keys, scores = checked["keys"], checked["scores"]
    mine, head = table.owns(keys), table.head
    handles = table.space.handles(keys[mine], remember=True)
    if has_repeats(handles):
        raise ValueError("it lists an id twice")
    table.reserve(len(handles), queues=False)
    positions = table.index.add(handles)
    table.rows.write(positions, checked["rows"][mine])
    table.write_state(positions, table.rows.slots, checked["state"][mine])
    table.rows.used[positions] = checked["used"][mine] % 2**32
    if "stamps" in checked:
        table.rows.stamps[positions] = checked["stamps"][mine] % 2**32
    else:
        table.stamp(positions)
    if table.eviction.lfu:
        raised = head.floor - floor
        table.eviction.scores[positions] = scores[mine] + raised if len(scores) else head.floor + 1


def drop_rows(table: Contents, keys: ndarray) -> None:
    table.index.remove(table.space.handles(keys))
    table.space.forget(table.index.take_departures())


def add_counts(table: Contents, saved: Json, arrays: Arrays | None) -> None:
    """A chunk that would be empty may have been left out."""
    nothing: Arrays = {"waiting_lengths": NO_IDS, "waiting_text": np.empty(0, np.uint8)}
    arrays = {"sketch": NO_COUNTERS, **nothing} if arrays is None else arrays
    counters = _array(arrays, "sketch", np.uint8, (2, None))
    if table.sightings is not None and saved["sketch"] is not None:
        for name in ("sightings", "updates"):
            most = GENERATION_UPDATES if name == "updates" else 2**48
            checks.integer(f"its sketch's {name}", saved["sketch"][name], 0, most)
        table.sightings.absorb(counters, saved["sketch"]["sightings"], saved["sketch"]["updates"])
    text = _array(arrays, "waiting_text", np.uint8, (None,))
    waiting = split_strings(text, _array(arrays, "waiting_lengths", np.int64, (None,)))
    table.space.handles(waiting, remember=True)


def add_seen(table: Contents, saved: Json, arrays: Arrays) -> None:
    ids = _array(arrays, "seen", np.int64, (None,))
    counts = _array(arrays, "seen_counts", np.uint8, ids.shape)
    generations, sizes = _array(arrays, "seen_runs", np.int64, (2, 2)).T.tolist()
    if min(sizes) < 0 or sum(sizes) != len(ids) or not counts.all():
        raise ValueError("its counts of sightings are not valid")
    for generation, run in zip(generations, (slice(sizes[0]), slice(sizes[0], None)), strict=True):
        if table.sightings is not None and (age := _generation(saved) - generation) in (0, 1):
            mine = table.owns(ids[run])
            table.sightings.add(age, ids[run][mine], counts[run][mine])


def _array(arrays: Arrays, name: str, dtype: DTypeLike, shape: tuple[int | None, ...]) -> ndarray:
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
