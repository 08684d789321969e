"""What counts as an id.

Users' ids become *keys*: a flat int64 array (uint64 keeps its bits), or an object array of UTF-8
bytes.
"""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Iterable, Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .strings import Strings

KINDS = ("int64", "uint64", "string", "uuid")
TEXT_KINDS = ("string", "uuid")
NO_IDS = np.empty(0, np.int64)
NO_POSITIONS = np.empty(0, np.int32)
UNEVEN = "ids are lists of different lengths. Pad them, or use a bag layer."
NESTED = "each example is a list of lists. Flatten those, so that it is one list of ids."

Id = int | str | bytes | np.integer | uuid.UUID
Ids = ArrayLike | Id | Sequence[object]  # One id, or any nesting of lists, arrays and tensors.


def objects(items: Iterable[object], count: int = -1) -> ndarray:
    """Make a vector of objects, without NumPy looking into them."""
    return np.fromiter(items, object, count)


def string_hash(text: bytes) -> int:
    """Hash a string. First values and shards derive from this, so saved tables rely on it."""
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def hashes(keys: ndarray) -> ndarray:
    """Give each key an int64 that depends on nothing but the key."""
    return Strings.from_bytes(keys).hashes() if keys.dtype == object else keys


def join_strings(keys: Sequence[bytes] | ndarray) -> tuple[ndarray, ndarray]:
    """Give all the strings' bytes as one uint8 vector, and each string's length."""
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    return np.frombuffer(bytearray().join(keys), np.uint8), lengths


def split_strings(data: ndarray, lengths: ndarray) -> ndarray:
    """Undo `join_strings`, whose result may have come from a damaged file."""
    if (lengths < 0).any() or (lengths > len(data)).any():
        raise ValueError("the strings' lengths do not add up")
    return Strings.from_lengths(np.ascontiguousarray(data), lengths).keys()


def refusal(dtype: str) -> TypeError:
    """Make the error for ids of an unusable type."""
    why = "cannot hold every large integer exactly" if "float" in dtype else "is no kind of id"
    return TypeError(f"ids are {dtype}, which {why}. Pass int64, uint64 or strings, of one kind.")


class MixedIds(TypeError):
    """Some ids are text and others numbers or UUIDs, which only a declared kind can reconcile."""


def check_kind(keys: ndarray, kind: str | None, target: str | None) -> None:
    """Raise unless keys of ``kind`` mean the same in a table of ``target`` ids."""
    if kind is None or target is None or kind == target:
        return
    if kind in TEXT_KINDS or target in TEXT_KINDS:
        raise TypeError(
            f"ids are of kind {kind}, but the table's first ids made it a table of {target} ids. "
            "Convert them, or declare kind= for the table, which then takes both."
        )
    if keys.min(initial=0) < 0:
        raise ValueError(
            f"some {kind} ids do not fit {target}, the kind that the table's first ids fixed. "
            "Declare kind='uint64' for the table, or kind='string' if some ids are negative."
        )


class naming:
    """A context that says which layer or field an error about its input belongs to."""

    def __init__(self, name: object) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            raise named_error(self._name, error) from None


def named_error(name: object, error: TypeError | ValueError) -> Exception:
    """Make an error like this one, which says the layer or field that it belongs to."""
    error_type = TypeError if isinstance(error, TypeError) else ValueError
    shown = name if str(name).isprintable() else repr(name)
    return error_type(f"{shown}: {error}")
