"""A *snapshot*: all of a table's chunks and its header in one set of arrays.

That is what the frameworks' own checkpoints, copies and pickles carry.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from gradpipe.common.saved import Arrays, check_version, decode_json, encode_json, reading
from gradpipe.engine.contents import Contents
from gradpipe.engine.members.index import Members
from gradpipe.engine.owners.inheritance import carry_state
from gradpipe.engine.shards import UNSPLIT, Shard

from . import arrays as saved_arrays
from . import loading
from .chunks import COUNTS, HISTORY, ROWS, SEEN, Chunk, SavedPart, SavedParts

NAMES = (
    "header",
    *("ids", "text", "rows", "state", "used", "scores", "stamps"),
    *("sketch", "waiting_lengths", "waiting_text"),
    *("seen", "seen_counts", "seen_runs"),
    "history",
)
SOURCE = "a table's saved state"


def take(table: Contents, owned: bool) -> Arrays:
    """Copy the table, with the state of the optimizer that owns it.

    If that state is ``owned``, only an optimizer that is loaded too will go on with it.
    """
    owner = table.living_owner()
    displaced = owner and owner.displaced(table)
    if displaced:  # The table has taken only weights since, so its owner's state lies there.
        merged = table.blank()
        loading.load(merged, parts_of([_arrays_of(table, owned=True)]), with_state=True)
        carry_state(merged, displaced)
        table = merged
    return _arrays_of(table, owned)


def _arrays_of(table: Contents, owned: bool) -> Arrays:
    header = saved_arrays.header_of(table) | {"shard": table.shard, loading.OWNED: owned}
    return {
        "header": encode_json(header),
        **saved_arrays.row_arrays(table, _members_by_key(table)),
        **saved_arrays.count_arrays(table),
        **saved_arrays.seen_arrays(table),
        **saved_arrays.history_arrays(table),
    }


def _members_by_key(table: Contents) -> Members:
    """List all ids in the order of their keys, so that equal tables give equal snapshots."""
    handles = table.index.members().handles
    if table.space.has_strings:
        handles = handles[np.argsort(table.space.keys(handles))]
    else:
        handles.view(table.space.kind or "int64").sort()
    return Members(handles, table.index.find(handles))


def parts_of(snapshots: Sequence[Arrays]) -> SavedParts:
    """Present the snapshots of one shard, or of all, as the loader takes them."""
    with reading(SOURCE):
        return SavedParts([_part_of(arrays) for arrays in snapshots], SOURCE)


def _part_of(arrays: Arrays) -> SavedPart:
    header = decode_json(arrays["header"])
    check_version(header["version"])
    if "redis" in header:
        raise ValueError("it belongs to a RedisTable, whose rows are on its server")
    if header["rows"] > len(arrays["ids"]):  # The loader would reserve room for them all.
        raise loading.wrong_row_count(header["rows"], len(arrays["ids"]))
    contents = [ROWS, COUNTS, HISTORY]
    if "generation" in (header["sketch"] or ()):
        contents.append(SEEN)
    chunks = [Chunk(content, arrays, SOURCE) for content in contents]
    shard = Shard(*header.get("shard") or UNSPLIT)
    return SavedPart(shard, header, functools.partial(_chunks_with, chunks))


def _chunks_with(chunks: list[Chunk], contents: Collection[str]) -> list[Chunk]:
    return [chunk for chunk in chunks if chunk.content in contents]
