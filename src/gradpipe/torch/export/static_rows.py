"""A table frozen into stock tensors, and its saved state."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, objects
from gradpipe.ids.space import IdSpace
from gradpipe.ids.table_kind import TableKind
from gradpipe.layers import frozen, static
from gradpipe.layers.ops import TensorOps
from gradpipe.torch.embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag
from gradpipe.torch.older import uncompiled

_STRINGS_TO_NOTE = 32  # They tell whether the table has UUIDs as bytes.
_KINDS = {
    "strings": "string",
    "unsigned": "uint64",
    "uuids": "uuid",
}  # The buffers that record them.


def json_tensor(value: object) -> Tensor:
    """Encode JSON as uint8, since ``torch.export`` saves tensors alone.

    Bytes that are not UTF-8 are written as Python's ``surrogateescape`` reads them.
    """
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_escaped)
    return torch.from_numpy(np.frombuffer(text.encode(errors="backslashreplace"), np.uint8).copy())


def _escaped(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def _unescaped(text: str) -> str | bytes:
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")
    return text


class StaticRows(nn.Module):
    """Sorted ids and their rows, with a last row of zeros for all other ids.

    Some tables have more buffers: ``scales`` for int8 rows; ``strings``, a JSON list, whose ids
    are their places in it; and ``unsigned`` or ``uuids``, which mark those kinds of id.
    """

    ids: Tensor
    rows: Tensor
    scales: Tensor
    like_output: Tensor  # An empty buffer, so that the output's dtype follows ``to()``.
    kind: str | None = None
    row_dtype: str | None = None
    _last_load: object = None
    changes = 0  # It counts the moves and loads, after which what was derived from it is outdated.
    _version = 2  # State dicts of version 1 have no strings.

    def __init__(
        self, layer: DynamicEmbedding | DynamicEmbeddingBag, row_dtype: str | None = None
    ) -> None:
        super().__init__()
        store = layer.table.store
        device = layer.weight.device
        dtype = layer.weight.dtype
        keys, rows, scales = frozen.freeze(store, row_dtype)
        self.kind = store.space.kind
        self.row_dtype = row_dtype
        self.vocabulary: dict[Any, int] | None = None
        if keys.dtype == object:
            texts = map(bytes.decode, keys) if self.kind == "uuid" else store.space.public(keys)
            self.vocabulary = {text: number for number, text in enumerate(texts)}
            keys = np.arange(len(keys))
        stored = torch.from_numpy(rows).to(device, None if row_dtype else dtype)
        self.register_buffer("ids", torch.from_numpy(np.append(keys, static.LAST_ID)).to(device))
        self.register_buffer("rows", stored)
        if scales is not None:
            self.register_buffer("scales", torch.from_numpy(scales).to(device))
        if row_dtype:
            self.register_buffer("like_output", stored.new_empty(0, dtype=dtype))
        self._record_kind()
        self._note_keys()

    def _record_kind(self) -> None:
        if self.vocabulary is not None and "strings" not in self._buffers:
            self.register_buffer("strings", json_tensor(list(self.vocabulary)).to(self.ids.device))
        if self.kind == "uint64":
            self.register_buffer("unsigned", self.ids.new_ones((), dtype=torch.bool))
        if self.kind == "uuid":
            self.register_buffer("uuids", self.ids.new_ones((), dtype=torch.bool))

    def converted(self, column: Column, declared_kind: str | None) -> Column:
        """Convert and check a column's ids as the live table would."""
        if column.kind in (self.kind, None):
            return column
        table = TableKind(declared_kind)
        table.kind = self.kind
        table.note(self.ids[:1].numpy(force=True))  # The lowest.
        some_strings = itertools.islice(self.vocabulary or (), _STRINGS_TO_NOTE)
        table.note(objects(s.encode() if isinstance(s, str) else s for s in some_strings))
        column = table.converted(column)
        table.kind_with(column.values, column.kind)
        return column

    @property
    def count(self) -> int:
        return len(self.ids) - 1

    def matrix(self, ops: TensorOps) -> Tensor:
        """Give all rows in the type of the layer's output, if possible with no copy."""
        if self.row_dtype is None:
            return self.rows
        return self.rows_at(torch.arange(self.count + 1, device=self.rows.device), ops)

    @torch.compiler.assume_constant_result
    def listed_spans(self, padding_id: Id | None) -> list[tuple[int, int]]:
        return frozen.listed_spans(self._sorted_keys, self.kind, padding_id)

    @torch.compiler.assume_constant_result
    def position_of(self, id: Id | None) -> int | None:
        return frozen.position_of(self._sorted_keys, self.kind, id)

    @uncompiled
    def strings_at(self, positions: Tensor) -> ndarray:
        space = IdSpace()
        space.kind = self.kind
        keys = self._sorted_keys[positions.numpy(force=True).reshape(-1)]
        return space.public(keys).reshape(positions.shape)

    def _note_keys(self) -> None:
        """Keep integer keys in NumPy, since an exporter's tensors have no values."""
        self._keys = self.keys() if self.vocabulary is None else None

    @property
    def _sorted_keys(self) -> ndarray:
        if self._keys is None:
            self._keys = self.keys()
        return self._keys

    def find(self, ids: Tensor, ops: TensorOps) -> Tensor:
        if isinstance(ids, torch.fx.Proxy):  # It has no type, and floats fail on the |.
            found = static.find_integers(ops, self.ids, self.count, "int64", ids.reshape(-1) | 0)
            return found.reshape(ids.shape)
        positions = static.find_integers(ops, self.ids, self.count, self.kind, ids.reshape(-1))
        return positions.reshape(ids.shape)

    def rows_at(self, positions: Tensor, ops: TensorOps) -> Tensor:
        rows = static.gather_rows(ops, self.rows, self._buffers.get("scales"), positions)
        return rows.to(self.like_output.dtype) if self.row_dtype else rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.changes += 1
        return super()._apply(fn, recurse)

    def keys(self) -> ndarray:
        """Give each row's key, but for the last row."""
        if self.vocabulary is None:
            return self.ids[:-1].numpy(force=True)
        return objects(text.encode() if isinstance(text, str) else text for text in self.vocabulary)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record_kind()  # Earlier pickles have the vocabulary alone.
        self._note_keys()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_keys": None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take on the saved table's size and kind of id."""
        self.changes += 1
        saved = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        if "ids" in saved and "rows" in saved:
            metadata, _, missing_keys, _, errors = rest
            earlier = metadata.get("version", 1) < 2 and not _KINDS.keys() & saved
            if problem := self._misfit(saved, earlier) or self._clash(saved, missing_keys):
                errors.append(f"{prefix}rows: {problem}")
                return
            if earlier and saved["ids"].shape == self.ids.shape:
                # Earlier state dicts do not say their kind, and fit only a table of their size.
                for name in _KINDS.keys() & self._buffers:
                    state[prefix + name] = self._buffers[name]
            else:
                self._take_kind(saved)
            for name in {"ids", "rows", "scales"} & set(saved) & set(self._buffers):
                buffer = self.get_buffer(name)
                if buffer.shape != saved[name].shape:
                    self._buffers[name] = buffer.new_empty(saved[name].shape)
        super()._load_from_state_dict(state, prefix, *rest)
        self._note_keys()

    def _clash(self, saved: dict[str, Tensor], load: object) -> str | None:
        """Say if this ``load`` has given the table other rows, through a layer that shares it."""
        is_repeat = self._last_load is load
        self._last_load = load
        if is_repeat and not torch.equal(saved["rows"].to(self.rows), self.rows):
            return "they were saved as a table of their own. Do not share one here."
        return None

    def _misfit(self, saved: dict[str, Tensor], earlier: bool) -> str | None:
        """Say why saved rows cannot be loaded, if they cannot."""
        ids = saved["ids"]
        rows = saved["rows"]
        row_dtype = "int8" if "scales" in saved else "float16" if "like_output" in saved else None
        if row_dtype != self.row_dtype:
            return (
                f"they were saved with row_dtype={row_dtype!r}, but this model has "
                f"{self.row_dtype!r}. Load them into to_static(model, row_dtype={row_dtype!r})."
            )
        if rows.shape != (len(ids), self.rows.shape[1]):
            return (
                f"they have shape {tuple(rows.shape)}, but {len(ids)} ids in this layer need "
                f"{(len(ids), self.rows.shape[1])}. Load them into the model that they came from."
            )
        fits = ids.shape == self.ids.shape
        numbered = len(ids) > 1 and torch.equal(
            ids[:-1].cpu(), torch.arange(len(ids) - 1, device="cpu")
        )
        if self.vocabulary:
            lost = "strings" not in saved and not (earlier and numbered and fits)
        else:
            lost = earlier and numbered and not fits  # They may be the numbers of strings.
        if lost:
            return (
                "they were saved without strings, and are not of this layer's table. Load them "
                "into a static copy of the table that they came from."
            )
        return None

    def _take_kind(self, saved: dict[str, Tensor]) -> None:
        self.kind = "int64" if len(saved["ids"]) > 1 else None
        self.vocabulary = None
        for name, kind in _KINDS.items():
            self._buffers.pop(name, None)
            if name in saved:
                self.kind = kind
                self.register_buffer(name, torch.empty_like(saved[name], device=self.ids.device))
        if "strings" in saved:
            strings = json.loads(saved["strings"].numpy(force=True).tobytes())
            self.vocabulary = {_unescaped(text): i for i, text in enumerate(strings)}
