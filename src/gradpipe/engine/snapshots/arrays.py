"""The header and the arrays that every kind of save holds of a table (`docs/checkpoints.md`)."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import VERSION, WITH_HALVES, WITH_HISTORY, WITH_TALLIES, Arrays, Json
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.admission import BEGINNING, NO_COUNTERS, Moment
from gradpipe.engine.members.index import Members
from gradpipe.engine.storage import rounding
from gradpipe.ids.keys import NO_IDS, join_strings

COUNTERS = "steps", "clock", "admissions", "evictions", "floor"  # In the header and in the head.


def _has_tallies(table: Contents) -> bool:
    return table.sightings is not None and table.sightings.exact


def _format_version(table: Contents) -> int:
    """Return the oldest version of the format that can hold the table."""
    if table.options.half:
        return WITH_HALVES
    if table.history:
        return WITH_HISTORY
    return WITH_TALLIES if _has_tallies(table) else VERSION


def header_of(table: Contents) -> Json:
    """Return all of a table that is not an array."""
    head = table.head
    header: Json = {
        "version": _format_version(table),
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
        "sketch": None,
    }
    for name in COUNTERS:
        header[name] = getattr(head, name)
    if table.sightings is not None:
        header["sketch"] = {"sightings": head.sightings, "updates": head.sketch_updates}
    if _has_tallies(table):
        header["sketch"]["generation"] = head.generation
    if table.options.half:
        header["row_dtype"] = "bfloat16"
    if table.history:
        header["history"] = table.history.header()
    return header


def key_arrays(keys: ndarray) -> Arrays:
    """Put integers in ``ids``, or else the lengths of the strings that ``text`` holds."""
    if keys.dtype != object:
        return {"ids": keys, "text": np.empty(0, np.uint8)}
    text, lengths = join_strings(keys)
    return {"ids": lengths, "text": text}


def row_arrays(table: Contents, members: Members) -> Arrays:
    """Copy these ids with their records, as those are stored."""
    positions = members.positions
    rows = table.rows.read_rows(positions)
    state = np.empty((len(positions), table.rows.width - table.dim), np.float32)
    arrays = key_arrays(table.space.keys(members.handles))
    arrays["rows"] = rounding.as_bits(rows) if table.options.half else rows
    arrays["state"] = table.read_state(positions, table.rows.slots, state)
    arrays["used"] = table.last_used(positions)
    arrays["scores"] = table.eviction.scores[positions] if table.eviction.lfu else NO_IDS.copy()
    if table.history:
        arrays["stamps"] = table.stamps_of(positions)
    return arrays


def history_arrays(table: Contents) -> Arrays:
    return {"history": table.history.saved()} if table.history else {}


def count_arrays(table: Contents, with_waiting_strings: bool = True) -> Arrays:
    """Copy the sketch, and the strings that have a held gradient but no row."""
    text, lengths = join_strings(table.space.waiting() if with_waiting_strings else [])
    counters = NO_COUNTERS if table.sightings is None else table.sightings.counters
    return {"sketch": counters.copy(), "waiting_lengths": lengths, "waiting_text": text}


def seen_arrays(table: Contents, since: Moment = BEGINNING) -> Arrays:
    """Copy the exact counts that have changed. A *run* is a generation and its number of them."""
    if table.sightings is None or not table.sightings.exact:
        return {}
    generation = table.head.generation
    previous = table.sightings.tallied(generation - 1, since)
    current = table.sightings.tallied(generation, since)
    runs = [(generation - 1, len(previous.ids)), (generation, len(current.ids))]
    return {
        "seen": np.concatenate([previous.ids, current.ids]),
        "seen_counts": np.concatenate([previous.counts, current.counts]),
        "seen_runs": np.array(runs),
    }
