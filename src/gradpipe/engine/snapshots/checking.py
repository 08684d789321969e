"""Checking what was saved of a table. Kernels trust their input, so it all comes through here.

Each function raises ValueError, or another error that `gradpipe.common.saved.reading` explains.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, Json
from gradpipe.engine.members.index import MAX_ROWS
from gradpipe.engine.storage import rounding
from gradpipe.ids.keys import KINDS, TEXT_KINDS, split_strings
from gradpipe.kernels.history import FIELDS
from gradpipe.optim.history import History
from gradpipe.optim.slots import Slot, Slots

from .arrays import COUNTERS

_MOST_SLOTS = 64


class SavedRows(NamedTuple):
    """The checked arrays of a chunk of rows.

    Attributes:
        scores: LFU's. It is empty if none were saved.
        stamps: The step of the saved history that each record is at. With None, all are up to date.
    """

    keys: ndarray
    rows: ndarray
    state: ndarray
    used: ndarray
    scores: ndarray
    stamps: ndarray | None

    def select(self, chosen: ndarray | slice) -> SavedRows:
        return SavedRows(
            self.keys[chosen],
            self.rows[chosen],
            self.state[chosen],
            self.used[chosen],
            self.scores[chosen] if len(self.scores) else self.scores,
            None if self.stamps is None else self.stamps[chosen],
        )

    def caught_up(self, history: History | None) -> SavedRows:
        """Return the records as of the last step of the history that they were saved with."""
        if history is None or self.stamps is None:
            return self
        dim = self.rows.shape[1]
        records = np.hstack([self.rows, self.state])
        history.catch_up_copies(records, self.stamps, dim)
        return self._replace(rows=records[:, :dim], state=records[:, dim:], stamps=None)

    def without_state(self) -> SavedRows:
        """Return a copy of the rows that keeps no array with their state alive."""
        no_state = np.empty((len(self.keys), 0), np.float32)
        return SavedRows(
            self.keys.copy(), self.rows.copy(), no_state, self.used.copy(), self.scores.copy(), None
        )


def checked_array(
    arrays: Arrays, name: str, dtype: DTypeLike, shape: tuple[int | None, ...]
) -> ndarray:
    """Return an array that has this type and shape, in which None stands for any size."""
    array = np.asarray(arrays[name])
    fits = array.dtype == dtype and array.ndim == len(shape)
    if not fits or any(size not in (array.shape[axis], None) for axis, size in enumerate(shape)):
        raise ValueError(
            f"its array {name!r} is {array.dtype} of shape {array.shape}, "
            f"not {np.dtype(dtype)} of shape {shape}"
        )
    return np.require(array, requirements=["C", "A"])


def checked_keys(arrays: Arrays, kind: str | None) -> ndarray:
    ids = checked_array(arrays, "ids", np.int64, (None,))
    if kind is None and len(ids):
        raise ValueError("it has ids, but no kind of id")
    if kind not in TEXT_KINDS:
        return ids
    return split_strings(checked_array(arrays, "text", np.uint8, (None,)), ids)


def checked_rows(
    arrays: Arrays, header: Json, state_width: int | None, history: History | None
) -> SavedRows:
    """Check a chunk of rows against its table's header. A ``state_width`` of None fits any."""
    keys = checked_keys(arrays, header["kind"])
    count = len(keys)
    dim = header["dim"]
    if np.asarray(arrays["rows"]).dtype == np.uint16:
        rows = rounding.from_bits(checked_array(arrays, "rows", np.uint16, (count, dim)))
    else:
        rows = checked_array(arrays, "rows", np.float32, (count, dim))
    state = checked_array(arrays, "state", np.float32, (count, state_width))
    used = checked_array(arrays, "used", np.int64, (count,))
    scores = checked_array(arrays, "scores", np.int64, (count if len(arrays["scores"]) else 0,))
    if count and (used.min() < 0 or used.max() > header["clock"] or (scores >> 61).any()):
        raise ValueError("its rows' ages or scores are out of range")
    stamps = None
    if history is not None:
        stamps = checked_array(arrays, "stamps", np.int64, (count,))
        lacks_moments = state.shape[1] < history.form * dim
        if lacks_moments or (stamps < 0).any() or (stamps > history.now).any():
            raise ValueError("its rows do not fit its history")
    return SavedRows(keys, rows, state, used, scores, stamps)


def checked_slots(header: Json) -> Slots:
    slots = tuple(
        Slot(str(slot["name"]), float(slot["first"]), bool(slot["wide"]), bool(slot["additive"]))
        for slot in header["slots"]
    )
    if len(slots) > _MOST_SLOTS or len({slot.name for slot in slots}) < len(slots):
        raise ValueError("its list of optimizer slots is not valid")
    return slots


def checked_history(header: Json, arrays: Arrays) -> History | None:
    """Return the history of a table that was saved with ``catch_up``."""
    if "history" not in header:
        return None
    spans = checked_array(arrays, "history", np.float64, (None, FIELDS))
    history = History.loaded(header["history"], spans)
    moments = list(itertools.takewhile(lambda slot: slot.per_element, checked_slots(header)))
    if history.form > len(moments):
        raise ValueError("its history needs optimizer state that it lacks")
    return history


def checked_generation(header: Json) -> int:
    """Return the generation that the exact counts had reached, or 0 if there were none."""
    generation = (header["sketch"] or {}).get("generation", 0)
    checks.integer("its counts' generation", generation, 0, 2**48)
    return generation


def joined_header(headers: Sequence[Json], dim: int) -> Json:
    """Check the headers of some shards, and return that of the table which they make together."""
    header = dict(headers[0])
    header["floor"] = max(shard["floor"] for shard in headers)
    header["kind"] = next((shard["kind"] for shard in headers if shard["kind"]), None)
    for name in ("rows", "admissions", "evictions"):
        header[name] = sum(shard[name] for shard in headers)
    if header["dim"] != dim:
        raise ValueError(
            f"its rows have dim {header['dim']}, but this table has dim {dim}. "
            "Load it into a table of the same dim"
        )
    checks.choice("its kind of id", header["kind"], (None, *KINDS))
    for shard in headers:
        checks.integer("its row count", shard["rows"], 0, MAX_ROWS)
    checks.integer("its count of edits", header["edits"], 0, 2**61)
    if header["seed"] is not None:
        checks.integer("its seed", header["seed"], -(2**63), 2**63 - 1)
    for name in COUNTERS:
        checks.integer(f"its {name}", header[name], 0, 2**61)
    checked_generation(header)
    header["scalars"] = dict(header["scalars"])
    if any(shard.get("history") != header.get("history") for shard in headers):
        raise ValueError("its shards have had different updates")
    return header
