"""What is not in a table, as files that are known by their content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from gradpipe.common.saved import Arrays

from . import chains
from .packing import in_pieces

_ALONE_FROM = 256 << 10  # So that frozen weights lie apart from those that change.


def in_files(arrays: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Each file's digest and arrays. Small ones share a file."""
    small: Arrays = {}
    size = 0
    for name, array in arrays.items():
        if array.nbytes >= _ALONE_FROM:
            yield _with_digest({name: array})
            continue
        small[name], size = array, size + array.nbytes
        if size >= chains.CHUNK_BYTES:
            yield _with_digest(small)
            small, size = {}, 0
    if small:
        yield _with_digest(small)


def _with_digest(arrays: Arrays) -> tuple[str, Arrays]:
    digest = hashlib.sha256()
    for piece in in_pieces(arrays):
        digest.update(piece.data)
    return digest.hexdigest(), arrays
