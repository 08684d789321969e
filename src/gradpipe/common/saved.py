"""What all saved state shares: its format version, JSON in arrays, and one kind of error."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from . import checks

VERSION = 1
WITH_TALLIES = 2  # Only a table that counts sightings exactly needs this one.
WITH_HISTORY = 3  # Only one that catches up this one.
WITH_HALVES = NEWEST = 4  # And only one of bfloat16 rows this one.
Arrays = dict[str, ndarray]
Json = dict[str, Any]


def encode_json(data: object) -> ndarray:
    return np.frombuffer(bytearray(json.dumps(data, sort_keys=True).encode()), np.uint8)


def decode_json(array: ndarray) -> Json:
    return json.loads(np.asarray(array, np.uint8).tobytes())


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn whatever malformed content raises into one clear error."""
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot load {source}: {cause}. Nothing was changed.") from error


def check_version(version: int) -> None:
    checks.integer("its format version", version)
    if version > NEWEST:
        raise ValueError(
            f"it has format version {version}, and this gradpipe reads up to {NEWEST}. "
            "Upgrade gradpipe"
        )
