"""What is not in a table, as chunks that are known by their content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from gradpipe.common.saved import Arrays, Json
from gradpipe.saving.places import Place

from . import chunks
from .packing import in_pieces

_ALONE_FROM = 256 << 10  # So that frozen weights lie apart from those that change.


def in_chunks(arrays: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Give each chunk's digest and arrays. Small ones share a chunk."""
    small: Arrays = {}
    size = 0
    for name, array in arrays.items():
        if array.nbytes >= _ALONE_FROM:
            yield _with_digest({name: array})
            continue
        small[name] = array
        size += array.nbytes
        if size >= chunks.CHUNK_BYTES:
            yield _with_digest(small)
            small = {}
            size = 0
    if small:
        yield _with_digest(small)


def _with_digest(arrays: Arrays) -> tuple[str, Arrays]:
    digest = hashlib.sha256()
    for piece in in_pieces(arrays):
        digest.update(piece.data)
    return digest.hexdigest(), arrays


def read(place: Place, entries: list[Json], present: Arrays) -> Arrays | None:
    """Return these chunks' arrays, or None if they are ``present``. Only the others are read."""
    at_hand = dict(in_chunks(present))
    if at_hand.keys() == {entry["sha256"] for entry in entries}:
        return None
    arrays: Arrays = {}
    lacking = []
    for entry in entries:
        if entry["sha256"] in at_hand:
            arrays |= at_hand[entry["sha256"]]
        else:
            lacking.append(entry)
    for _, chunk_arrays in chunks.read_in_order(place, lacking):
        arrays |= chunk_arrays
    return arrays
