"""The one loader: it fills an empty table from saved chunks, wherever those come from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.admission import NO_COUNTERS
from gradpipe.engine.owners.ownership import unknown_optimizer
from gradpipe.engine.shards import UNSPLIT, Shard
from gradpipe.engine.storage.rows import state_columns
from gradpipe.ids.batch import has_repeats
from gradpipe.ids.keys import NO_IDS, split_strings
from gradpipe.kernels.admission import GENERATION_UPDATES
from gradpipe.optim import slots as slot_module
from gradpipe.optim.history import History

from . import checking, differences
from .arrays import COUNTERS
from .checking import SavedRows, checked_array
from .chunks import COUNTS, HISTORY, REMOVED, ROWS, SEEN, Chunk, SavedPart, SavedParts

OWNED = "owned"  # In a header: only an optimizer that is loaded too goes on with the state.
_NO_COUNTS: Arrays = {
    "sketch": NO_COUNTERS,
    "waiting_lengths": NO_IDS,
    "waiting_text": np.empty(0, np.uint8),
}


class Share(NamedTuple):
    """The saved parts in which one table finds its rows.

    Attributes:
        header: The checked header of those parts together.
        same_split: Whether it is the one part that this very shard saved.
    """

    parts: list[SavedPart]
    header: Json
    same_split: bool

    def expected_rows(self, shard: Shard | None) -> int:
        """Estimate how many of the rows belong to the table."""
        return self.header["rows"] // (1 if self.same_split else (shard or UNSPLIT).shards)


def load(
    table: Contents,
    saved: SavedParts,
    with_state: bool,
    cursor: str | None = None,
    *,
    widen: bool = False,
) -> None:
    """Fill an empty table with the rows that it owns, however many shards saved them.

    Args:
        with_state: Whether to take the optimizer's state and the counts of sightings too.
        cursor: The name under which to note the moment, if later saves can build on this one.
        widen: Whether the saved rows may be narrower. The other columns get their first values.
    """
    with reading(saved.source):
        share = share_of(table, saved.parts, with_state, widen)
        take_header(table, share.header)
        table.set_rows(table.new_rows(checking.checked_slots(share.header)))
    table.reserve(share.expected_rows(table.shard), queues=False)
    for part in share.parts:
        _load_part(table, share, part, saved.source, with_state)
    header = share.header
    if table.shard is not None and not share.same_split:
        table.head.sightings //= table.shard.shards
    elif table.head.count != header["rows"]:
        with reading(saved.source):
            raise wrong_row_count(header["rows"], table.head.count)
    table.owner = unknown_optimizer if header.get(OWNED) else None
    same_catch_up = ("history" in header) == table.options.catch_up
    table.has_other_catch_up = with_state and bool(header.get(OWNED)) and not same_catch_up
    same_precision = ("row_dtype" in header) == table.options.half
    same_form = same_precision and same_catch_up and header["dim"] == table.dim
    if cursor is not None and share.same_split and with_state and same_form:
        differences.add_cursor(table, cursor)


def wrong_row_count(listed: int, found: int) -> ValueError:
    return ValueError(f"it lists {listed:,} rows, but its chunks hold {found:,}")


def share_of(
    table: Contents, parts: list[SavedPart], with_state: bool, widen: bool = False
) -> Share:
    """Choose the table's own part if the split is as it was, and otherwise all of them."""
    shards = [part.shard for part in parts]
    wanted = table.shard or UNSPLIT
    same_split = wanted in shards
    if same_split:
        parts = [parts[shards.index(wanted)]]
    elif shards != [Shard(number, len(parts)) for number in range(len(parts))]:
        raise ValueError(
            f"it holds only rank {shards[0].number}'s part of {shards[0].shards}. Load each "
            "rank's own state, or save one that is whole: with gather=True, on all ranks together"
        )
    headers = [part.header for part in parts]
    if not with_state:
        no_state = {"slots": [], "scalars": {}, "steps": 0, "sketch": None}
        headers = [header | no_state for header in headers]
    header = checking.joined_header(
        headers, min(headers[0]["dim"], table.dim) if widen else table.dim
    )
    declared = table.options.kind
    if None not in (declared, header["kind"]) and declared != header["kind"]:
        raise ValueError(
            f"it has {header['kind']} ids, but this table has kind={declared!r}. Declare the kind "
            "that was saved"
        )
    if not same_split and wanted.number:  # So that they count once in all of the new shards.
        header["admissions"] = header["evictions"] = 0
    return Share(parts, header, same_split)


def take_header(table: Contents, header: Json) -> None:
    """Give the table the saved counters, seed and kind of id."""
    for name in COUNTERS:
        setattr(table.head, name, header[name])
    table.head.generation = checking.checked_generation(header)
    table.space.kind = header["kind"] or table.options.kind
    table.scalars = header["scalars"]
    table.edits = header["edits"]
    table.set_seed(header["seed"])


def _load_part(
    table: Contents, share: Share, part: SavedPart, source: object, with_state: bool
) -> None:
    history = read_history(part, source)
    _take_history(table, history, with_state and share.header["dim"] == table.dim)
    counts = Chunk(COUNTS, _NO_COUNTS, source)  # One that would be empty is not written.
    for chunk in part.read((ROWS, REMOVED, SEEN, COUNTS) if with_state else (ROWS, REMOVED)):
        with reading(chunk.source):
            if chunk.content == ROWS:
                rows = _rows_for(table, chunk.arrays, share.header, history, with_state)
                put_rows(table, rows, part.header["floor"])
            elif chunk.content == REMOVED:
                drop_rows(table, checking.checked_keys(chunk.arrays, table.space.kind))
            elif chunk.content == SEEN:
                _add_seen(table, part.header, chunk.arrays)
            else:
                counts = chunk
    if with_state:
        with reading(counts.source):
            _add_counts(table, part.header, counts.arrays)


def read_history(part: SavedPart, source: object) -> History | None:
    arrays: Arrays = {}
    for chunk in part.read([HISTORY]):
        arrays = chunk.arrays
    with reading(source):
        return checking.checked_history(part.header, arrays)


def _take_history(table: Contents, history: History | None, with_state: bool) -> None:
    """Let a table go on with a saved history, if it catches up and takes the state too."""
    table.reference = history.reference() if history and not with_state else None
    if table.history and history:
        if with_state:
            table.set_history(history)
        else:
            table.history.restart(table.history.form, history.kept)


def _rows_for(
    table: Contents, arrays: Arrays, header: Json, history: History | None, with_state: bool
) -> SavedRows:
    """Check a chunk of rows, and bring them up to date unless the table has taken their history."""
    state_width = slot_module.width(table.rows.slots, header["dim"]) if with_state else None
    rows = checking.checked_rows(arrays, header, state_width, history)
    if history is not table.history:
        rows = rows.caught_up(history)
    if not with_state:
        rows = rows._replace(state=rows.state[:, :0])
    return rows if header["dim"] == table.dim else _widened(table, rows)


def _widened(table: Contents, saved: SavedRows) -> SavedRows:
    """Fill narrower records up with first values and fresh state."""
    slots = table.rows.slots
    saved_dim = saved.rows.shape[1]
    rows = table.unseen_rows(saved.keys)
    rows[:, :saved_dim] = saved.rows
    state = np.tile(slot_module.fresh_state(slots, table.dim), (len(rows), 1))
    columns = state_columns(slots, table.dim)
    for name, saved_columns in state_columns(slots, saved_dim).items():
        values = saved.state[:, saved_columns]
        state[:, columns[name]][:, : values.shape[1]] = values
    return saved._replace(rows=rows, state=state)


def put_rows(table: Contents, saved: SavedRows, saved_floor: int) -> None:
    """Add or replace those of the rows that the table owns."""
    saved = saved.select(table.owned(saved.keys))
    table.space.note(saved.keys)
    handles = table.space.handles(saved.keys, remember=True)
    if has_repeats(handles):
        raise ValueError("it lists an id twice")
    table.reserve(len(handles), queues=False)
    positions = table.index.add(handles)
    table.rows.write(positions, saved.rows)
    table.write_state(positions, table.rows.slots, saved.state)
    table.rows.used[positions] = saved.used % 2**32
    if saved.stamps is None:
        table.stamp(positions)
    else:
        table.rows.stamps[positions] = saved.stamps % 2**32
    if table.eviction.lfu and len(saved.scores):
        # Shards have floors of their own, and each score keeps its height above its floor.
        table.eviction.scores[positions] = saved.scores + (table.head.floor - saved_floor)
    elif table.eviction.lfu:
        table.eviction.scores[positions] = table.head.floor + 1


def drop_rows(table: Contents, keys: ndarray) -> None:
    table.index.remove(table.space.handles(keys))
    table.space.forget(table.index.take_departures())


def _add_counts(table: Contents, header: Json, arrays: Arrays) -> None:
    """Take in a shard's sketch, and its strings that have a held gradient but no row."""
    counters = checked_array(arrays, "sketch", np.uint8, (2, None))
    sketch = header["sketch"]
    if table.sightings is not None and sketch is not None:
        checks.integer("its sketch's sightings", sketch["sightings"], 0, 2**48)
        checks.integer("its sketch's updates", sketch["updates"], 0, GENERATION_UPDATES)
        table.sightings.add_sketch(counters, sketch["sightings"], sketch["updates"])
    text = checked_array(arrays, "waiting_text", np.uint8, (None,))
    lengths = checked_array(arrays, "waiting_lengths", np.int64, (None,))
    table.space.handles(split_strings(text, lengths), remember=True)


def _add_seen(table: Contents, header: Json, arrays: Arrays) -> None:
    """Take in those of a shard's exact counts that the table owns and that have not aged out."""
    ids = checked_array(arrays, "seen", np.int64, (None,))
    counts = checked_array(arrays, "seen_counts", np.uint8, ids.shape)
    generations, sizes = checked_array(arrays, "seen_runs", np.int64, (2, 2)).T.tolist()
    if min(sizes) < 0 or sum(sizes) != len(ids) or not counts.all():
        raise ValueError("its counts of sightings are not valid")
    if table.sightings is None:
        return
    runs = slice(0, sizes[0]), slice(sizes[0], None)
    for generation, run in zip(generations, runs, strict=True):
        age = checking.checked_generation(header) - generation
        if age in (0, 1):
            owned = table.owned(ids[run])
            table.sightings.add_tallied(age, ids[run][owned], counts[run][owned])
