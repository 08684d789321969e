"""What counts as an id.

Users' ids become *keys*: a flat int64 array (uint64 keeps its bits), or an object array of UTF-8
bytes. Kernels and gradients use int64 *handles*. An integer is its own handle; a string's is its
hash, moved on to the next free value if another string has that one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

KINDS = ("int64", "uint64", "string")
NO_IDS = np.empty(0, np.int64)


def objects(items: Iterable[Any], count: int = -1) -> ndarray:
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


def parse(ids: Any) -> tuple[ndarray, str | None, tuple[int, ...]]:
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


def convert(keys: ndarray, kind: str | None, target: str | None) -> None:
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


class IdSpace:
    """One table's kind of id, and the strings behind its handles. The store's lock guards it."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self._handles: dict[bytes, int] = {}
        self._strings: dict[int, bytes] = {}
        # Strings that have a gradient but no row: since the last update, and in the one before.
        self._waiting: tuple[set[int], set[int]] = (set(), set())

    def accept(self, ids: Any, *, settle: bool) -> tuple[ndarray, tuple[int, ...]]:
        """Keys and shape. With ``settle``, the first ids fix the kind."""
        keys, kind, shape = parse(ids)
        convert(keys, kind, self.kind)
        if settle and self.kind is None:
            self.kind = kind
        return keys, shape

    def handles(self, keys: ndarray, *, remember: bool = False) -> ndarray:
        """Handles. With ``remember``, new strings keep theirs until an update has passed."""
        if keys.dtype != object:
            return keys
        found = list(map(self._handles.get, keys))
        for i, handle in enumerate(found):
            if handle is None and (handle := self._handles.get(keys[i])) is None:
                handle = string_hash(keys[i])
                while handle in self._strings:
                    handle = (handle + 1) % 2**63
                if remember:
                    self._handles[keys[i]], self._strings[handle] = handle, keys[i]
                    self._waiting[0].add(handle)
            found[i] = handle
        if remember:
            self._waiting[0].update(self._waiting[1].intersection(found))
        return np.array(found, np.int64)

    def keys(self, handles: ndarray) -> ndarray:
        if self.kind != "string":
            return handles
        try:
            return objects(map(self._strings.__getitem__, handles.tolist()), len(handles))
        except KeyError:
            raise RuntimeError(
                "A gradient refers to strings that this table no longer knows: it is more than "
                "an update old, or its model was not loaded with its optimizer. Compute it again."
            ) from None

    def public(self, keys: ndarray) -> ndarray:
        """Keys as users see them. Bytes that are not UTF-8 stay bytes."""
        if self.kind == "string":
            return objects(map(_decoded, keys), len(keys))
        return keys.view(np.uint64) if self.kind == "uint64" else keys

    def keep(self, handles: ndarray) -> None:
        """These ids now have rows."""
        if self.kind == "string":
            for waiting in self._waiting:
                waiting.difference_update(handles.tolist())

    def release(self, handles: ndarray) -> None:
        """These ids lost their rows. A held gradient may still refer to them."""
        if self.kind == "string":
            self._waiting[0].update(handles.tolist())

    def waiting(self) -> list[bytes]:
        """The strings without rows that a gradient held for the next update may refer to."""
        return sorted(self._strings[handle] for handle in self._waiting[0])

    def tick(self) -> None:
        """An update has passed: forget strings that have had no row or gradient for two."""
        if self.kind == "string":
            recent, older = self._waiting
            self.forget(np.array(list(older - recent), np.int64))
            self._waiting = (set(), recent)

    def forget(self, handles: ndarray) -> None:
        for handle in handles.tolist() if self.kind == "string" else ():
            del self._handles[self._strings.pop(handle)]

    @property
    def bytes(self) -> int:
        """An estimate of the strings' memory, from the length of a few."""
        sample = [len(text) for text, _ in zip(self._handles, range(100), strict=False)]
        return len(self._handles) * (180 + sum(sample) // max(len(sample), 1))

    def pack(self, handles: ndarray) -> ndarray:
        """Ids as an int64 message that means the same in another process."""
        code = -1 if self.kind is None else KINDS.index(self.kind)
        return pack_keys(self.keys(handles), code)

    def unpack(self, messages: ndarray) -> ndarray:
        """The keys in messages that follow one another."""
        parts, at = [], 0
        while at < len(messages):
            code, count, size = messages[at : at + 3].tolist()
            keys = messages[at + 3 : at + 3 + count]
            at += 3 + count + -(-size // 8)
            if count:
                if KINDS[code] == "string":
                    data = messages[at - -(-size // 8) : at].view(np.uint8)[:size]
                    keys = split_strings(data, keys)
                convert(keys, KINDS[code], self.kind)
                self.kind = self.kind or KINDS[code]
                parts.append(keys)
        return np.concatenate(parts) if parts else NO_IDS


def pack_keys(keys: ndarray, code: int) -> ndarray:
    """Kind, count and text size; the ids or the strings' lengths; the text, padded to 8 bytes."""
    if keys.dtype != object:
        return np.concatenate([[code, len(keys), 0], keys])
    data, lengths = join_strings(keys)
    text = np.pad(data, (0, -len(data) % 8)).view(np.int64)
    return np.concatenate([[code, len(keys), len(data)], lengths, text])


def _decoded(text: bytes) -> str | bytes:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text
