"""Reading and checking all of a version before any of it replaces what a model has."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.common.signals import deliver
from gradpipe.engine.contents import Contents
from gradpipe.engine.snapshots import snapshot
from gradpipe.kernels.head import Head

from . import dense
from . import table_reading as checkpoint
from .places import Place

_SLICE = 4096  # The rows that change while lookups wait.
Change = Callable[[], None]


class Followed(NamedTuple):
    """The version whose rows a table had, and how to tell that it still has."""

    save_id: str
    head: Head
    revision: int


def whole_table(
    chunks: Place, source: str, parts: list[Json], table: Contents, cursor: str, state: bool
) -> Change:
    loaded = checkpoint.load(chunks, source, parts, table.blank(), cursor, state)

    def replace() -> None:
        with table.lock:
            table.adopt(loaded)

    return replace


def _since(part: Json, save_id: str) -> list[Json] | None:
    """The chunks that lead from that save to this part, unless reading all of it costs less."""
    starts = [save["after"] for save in part["recent"]]
    if save_id not in starts:
        return None
    chunks = [c for save in part["recent"][starts.index(save_id) :] for c in save["chunks"]]
    sizes = (sum(chunk["bytes"] for chunk in own) for own in (chunks, part["chunks"]))
    return chunks if next(sizes) <= next(sizes) else None


def changed_rows(
    chunks: Place, source: str, parts: list[Json], table: Contents, save_id: str
) -> Change | None:
    """What brings the rows of that save up to date, if the version lists it."""
    parts, same_split = checkpoint.parts_for(table, parts)
    with reading(source):
        headers = [snapshot.without_state(part["header"]) for part in parts]
        listed = [_since(part, save_id) for part in parts]
        if None in listed:
            return None
        snapshot.begin(table.blank(), headers, same_split)
    past, shrink = checkpoint.read_history(chunks, source, parts[0]), 1.0
    if past:
        if (factor := table.reference and past.shrink_since(table.reference)) is None:
            return None
        shrink = factor
    staged: list[tuple[Arrays, int]] = []
    for header, own in zip(headers, listed, strict=True):
        for chunk, arrays in checkpoint.read_chunks(chunks, own or []):
            deliver()
            with reading(chunks / chunk["file"]):
                if chunk["content"] == "rows":
                    arrays = snapshot.checked_rows(arrays, header, None, past)
                else:
                    arrays = {"keys": snapshot.keys_of(arrays, header["kind"])}
            for at in range(0, len(arrays["keys"]), _SLICE):  # Copies, which leave the state out.
                part = {name: array[at : at + _SLICE].copy() for name, array in arrays.items()}
                staged.append((part, header["floor"]))
    staged = _only_the_last(staged) if past else staged
    rows = sum(header["rows"] for header in headers) // (1 if same_split else _shards(table))
    with table.lock:
        table.reserve(max(rows - table.head.count, 0), queues=False)

    def apply() -> None:
        with table.lock:
            table.before_changing_all()
            table.head.revision += 1
            snapshot.take_counters(table, headers, same_split)
            snapshot.take_history(table, past, False)
        if shrink != 1:
            _shrink_others(table, [arrays["keys"] for arrays, _ in staged], shrink)
        for arrays, floor in staged:
            with table.lock:
                if "rows" in arrays:
                    snapshot.put_rows(table, arrays, floor)
                else:
                    snapshot.drop_rows(table, arrays["keys"])
            _let_lookups_in()

    return apply


def _let_lookups_in() -> None:
    time.sleep(1e-5)  # A lock does not go to the thread that has waited longest.


def _only_the_last(staged: list[tuple[Arrays, int]]) -> list[tuple[Arrays, int]]:
    """Of each id. An earlier record that has been brought up to date is a row that never was."""
    if not (staged := [own for own in staged if len(own[0]["keys"])]):
        return []
    keys = np.concatenate([arrays["keys"] for arrays, _ in staged])
    last = np.zeros(len(keys), bool)
    last[len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]] = True
    ends = np.cumsum([len(arrays["keys"]) for arrays, _ in staged])
    return [
        ({name: array[own[: len(array)]] for name, array in arrays.items()}, floor)
        for (arrays, floor), own in zip(staged, np.split(last, ends[:-1]), strict=True)
    ]


def _shrink_others(table: Contents, keys: list[ndarray], factor: float) -> None:
    """Apply the trainer's weight decay to the rows that it has not sent."""
    others = np.ones(table.head.extent, bool)
    for own in keys:
        with table.lock:
            positions = table.index.find(table.space.handles(own))
        others[positions[positions >= 0]] = False
    for at in range(0, len(others), _SLICE):
        positions = (at + np.flatnonzero(others[at : at + _SLICE])).astype(np.int32)
        with table.lock:
            rows = table.rows.read(positions, np.empty((len(positions), table.dim), np.float32))
            table.rows.write(positions, table.as_updated(positions, rows * np.float64(factor)))
        _let_lookups_in()


def _shards(table: Contents) -> int:
    return (table.shard or (0, 1))[1]


def dense_state(chunks: Place, entries: list[Json], present: Arrays) -> Arrays | None:
    """Those files' arrays, or None if the model has them. Only what it lacks is read."""
    known = dict(dense.in_files(present))
    if known.keys() == {entry["sha256"] for entry in entries}:
        return None
    arrays: Arrays = {}
    for entry in entries:
        arrays |= known.get(entry["sha256"], {})
    for _, read in checkpoint.read_chunks(chunks, [e for e in entries if e["sha256"] not in known]):
        deliver()
        arrays |= read
    return arrays
