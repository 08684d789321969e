"""What counts as an id.

Users' ids become *keys*: a flat int64 array (uint64 keeps its bits), or an object array of UTF-8
bytes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

KINDS = ("int64", "uint64", "string")
NO_IDS = np.empty(0, np.int64)

Id = int | str | bytes | np.integer
Ids = ArrayLike | Sequence[object]  # One id, or any nesting of lists, arrays and tensors.


def objects(items: Iterable[object], count: int = -1) -> ndarray:
    return np.fromiter(items, object, count)


def string_hash(text: bytes) -> int:
    """First values and shards derive from this, so saved tables rely on it staying the same."""
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def hashes(keys: ndarray) -> ndarray:
    """For each key, a number that depends on nothing else."""
    if keys.dtype != object:
        return keys
    return np.fromiter(map(string_hash, keys), np.int64, len(keys))


def join_strings(keys: Iterable[bytes]) -> tuple[ndarray, ndarray]:
    """All the bytes as uint8, and each string's length."""
    listed = list(keys)
    lengths = np.fromiter(map(len, listed), np.int64, len(listed))
    return np.frombuffer(bytearray().join(listed), np.uint8), lengths


def split_strings(data: ndarray, lengths: ndarray) -> ndarray:
    if (lengths < 0).any() or (lengths > len(data)).any() or lengths.sum() != len(data):
        raise ValueError("the strings' lengths do not add up")
    raw, ends = data.tobytes(), np.cumsum(lengths).tolist()
    return objects(raw[end - size : end] for end, size in zip(ends, lengths.tolist(), strict=True))


def _from_objects(array: ndarray) -> tuple[ndarray, str]:
    items = array.ravel().tolist()
    found = set(map(type, items))
    if all(issubclass(kind, str | bytes) for kind in found):
        encoded = (item.encode() if isinstance(item, str) else bytes(item) for item in items)
        return objects(encoded, len(items)), "string"
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in found):
        items = list(map(int, items))
        if min(items) >= -(2**63) and max(items) < 2**63:
            return np.array(items, np.int64), "uint64" if found == {np.uint64} else "int64"
        if min(items) >= 0 and max(items) < 2**64:
            return np.array(items, np.uint64).view(np.int64), "uint64"
        raise ValueError(
            f"ids run from {min(items)} to {max(items)}, which fits neither int64 nor uint64. "
            "Pass them as strings."
        )
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in found):
        raise ValueError("ids are lists of different lengths. Pad them, or use a bag layer.")
    raise refusal(" and ".join(sorted(kind.__name__ for kind in found)))


def refusal(dtype: str) -> TypeError:
    """The error for ids of an unusable type."""
    why = "cannot hold every large integer exactly" if "float" in dtype else "is no kind of id"
    return TypeError(f"ids are {dtype}, which {why}. Pass int64, uint64 or strings, of one kind.")


def parse(ids: object) -> tuple[ndarray, str | None, tuple[int, ...]]:
    """Keys, their kind and their shape. An empty list has no kind."""
    if type(ids) is ndarray and ids.dtype == NO_IDS.dtype and ids.size:
        return ids.ravel(), "int64", ids.shape
    # Lists go through objects: NumPy would turn mixed values into floats or strings.
    array = np.asarray(ids) if hasattr(ids, "__array__") else np.array(ids, object)
    if array.size == 0:
        return NO_IDS, None, array.shape
    if array.dtype.kind in "iu":
        unsigned = array.dtype.kind == "u" and array.dtype.itemsize == 8
        keys = np.ascontiguousarray(array, np.uint64 if unsigned else np.int64).reshape(-1)
        return (
            (keys.view(np.int64), "uint64", array.shape)
            if unsigned
            else (keys, "int64", array.shape)
        )
    if array.dtype.kind in "OUST":
        return *_from_objects(array), array.shape
    raise refusal(array.dtype.name)


def check_kind(keys: ndarray, kind: str | None, target: str | None) -> None:
    """Raise unless keys of ``kind`` mean the same in a table of ``target`` ids."""
    if kind is None or target is None or kind == target:
        return
    if "string" in (kind, target):
        raise TypeError(
            f"ids are of kind {kind}, but the table's first ids made it a table of {target} ids. "
            "Convert them, or use another table."
        )
    if keys.min() < 0:
        raise ValueError(
            f"some {kind} ids do not fit {target}, the kind that the table's first ids fixed. "
            "Use one integer type throughout."
        )


class naming:
    """A context that says which layer or field an error about its input belongs to."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self._name}: {error}") from None


def padding_key(padding_id: Id, kind: str | None) -> ndarray:
    """``padding_id`` as one key of a table of ``kind`` ids."""
    keys, padding_kind, shape = parse(padding_id)
    if shape:
        raise ValueError(f"padding_id is {padding_id!r}, which is not one id. Pass a single id.")
    with naming(f"padding_id {padding_id!r}"):
        check_kind(keys, padding_kind, kind)
    return keys[:1]
