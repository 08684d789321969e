"""Layers whose tables are frozen into stock tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, naming, objects, refusal
from gradpipe.ids.reading import column_of, columns_of, named_columns, parse
from gradpipe.layers import static
from gradpipe.layers.fields import not_one_id
from gradpipe.torch.embeddings import features, inputs, pooling
from gradpipe.torch.embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag
from gradpipe.torch.embeddings.table_layer import default_rows
from gradpipe.torch.quirks import is_onnx_export
from gradpipe.torch.training.backend import dtype_name

from .static_rows import StaticRows, json_tensor

_PADDING = "padding_string"


def _is_plain(ids: object) -> bool:
    return isinstance(ids, Tensor) and not ids.is_nested


def _text(key: bytes) -> str | None:
    with contextlib.suppress(UnicodeDecodeError):
        return key.decode()
    return None


class StaticEmbedding(nn.Module):
    """A `DynamicEmbedding` in evaluation, frozen."""

    padding_id: Id | None = None
    _padded: tuple[object, dict[Any, int]] | None = None  # The table's vocabulary, and this one.

    def __init__(self, layer: DynamicEmbedding | DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__()
        self.table, self.max_norm = table, layer.max_norm
        self.dim = self.embedding_dim = layer.dim
        self.padding_id = layer.padding_id
        self.padding: int | None = None
        if isinstance(layer.padding_id, str | bytes):
            self.padding = -2
        elif layer.padding_id is not None:
            self.padding = int(parse(layer.padding_id)[0][0])
        for row in default_rows([layer]).values():
            self.register_buffer("default_row", row.detach().clone())
        self._record_padding()

    def _record_padding(self) -> None:
        if isinstance(self.padding_id, str | bytes):
            self.register_buffer(_PADDING, json_tensor(self.padding_id).to(self.table.ids.device))

    @property
    def vocabulary(self) -> dict[Any, int] | None:
        """For a table of strings, each string's number; otherwise None.

        For export, look strings up in it first, with -1 for an unknown one. The padding string
        is -2.
        """
        known = self.table.vocabulary
        if not isinstance(self.padding_id, str | bytes):
            return known
        if self._padded is None or self._padded[0] is not known:
            self._padded = known, {**(known or {}), self.padding_id: -2}
        return self._padded[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_padded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier pickles have a vocabulary of their own, and the first have no padding_id."""
        earlier = state.pop("vocabulary", None) or {}
        super().__setstate__(state)
        if earlier:
            self.padding_id = next((s for s, n in earlier.items() if n == -2), self.padding_id)
            self._record_padding()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The padding is a setting. It is saved only for those who serve without gradpipe."""
        if _PADDING in self._buffers:
            state[prefix + _PADDING] = self._buffers[_PADDING]
        super()._load_from_state_dict(state, prefix, *rest)

    def all_rows(self) -> tuple[Tensor | ndarray, Tensor]:
        """As `DynamicEmbedding.all_rows`."""
        table, kind = self.table, self.table.kind
        if table.vocabulary is not None:
            ids = objects(text for text in table.vocabulary if self._number(text) != self.padding)
            places = torch.tensor([table.vocabulary[text] for text in ids], dtype=torch.int64)
            return ids, self._limited(places)
        order = static.public_order(table.ids[:-1].numpy(force=True), kind, self.padding_id)
        places = torch.from_numpy(order)
        numbers = table.ids[places].view(torch.uint64 if kind == "uint64" else torch.int64)
        return numbers, self._limited(places)

    def _limited(self, places: Tensor) -> Tensor:
        return pooling.limit_norm(self.table.read(places.to(self.table.ids.device)), self.max_norm)

    def _number(self, text: str | bytes) -> int:
        key, known = text.encode() if isinstance(text, str) else text, self.vocabulary or {}
        return known.get(key, known.get(_text(key), -1))

    def _integers(self, ids: Any) -> tuple[Tensor, Tensor | None]:
        """int64 ids, and which are present if any is not."""
        if isinstance(ids, Tensor):
            if ids.is_floating_point():
                raise refusal(dtype_name(ids.dtype))
            viewed = ids.dtype == torch.uint64 and not is_onnx_export()
            return ids.view(torch.int64) if viewed else ids.long(), None
        column, device = column_of(ids), self.table.ids.device
        values = column.values
        if column.strings is not None:
            values = np.zeros_like(values)
            values[column.mask] = list(map(self._number, column.keys()))
        numbers = torch.tensor(values, device=device).reshape(column.shape)
        if column.present is None:
            return numbers, None
        return numbers, torch.tensor(column.present, device=device).reshape(column.shape)

    def _rows(self, ids: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each id's row, and which count in a bag if any may not."""
        positions, last = self.table.positions(ids), len(self.table.ids) - 1
        counted = None if self.padding is None else ids != self.padding
        if present is not None:
            positions = torch.where(present, positions, last)
            counted = None if counted is None else counted | ~present
        unmatched = positions == last
        if counted is not None:
            positions, unmatched = torch.where(counted, positions, last), unmatched & counted
        rows = self.table.read(positions)
        if (default := self._buffers.get("default_row")) is not None:
            rows = torch.where(unmatched[..., None], default, rows)
        elif present is not None:
            counted = present if counted is None else counted & present
        return pooling.limit_norm(rows, self.max_norm), counted

    def forward(self, ids: Tensor) -> Tensor:
        given: Any = ids if _is_plain(ids) else column_of(inputs.ids_of(ids))
        if isinstance(given, Column) and given.offsets is not None:
            return inputs.jagged(self._rows(*self._integers(given.flat()))[0], given, ids)
        return self._rows(*self._integers(given))[0]


class StaticEmbeddingBag(StaticEmbedding):
    """A `DynamicEmbeddingBag` in evaluation, frozen. It takes ``[bags, n]``, or ids and offsets."""

    def __init__(self, layer: DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__(layer, table)
        self.combiner, self.include_last_offset = layer.combiner, layer.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        given: Any = input
        weights, closed = per_sample_weights, self.include_last_offset
        if not _is_plain(input):
            given, bounds, weights = inputs.as_bags(input, offsets, weights, closed)
            offsets, closed = torch.tensor(bounds, device=self.table.ids.device), True
        ids, present = self._integers(given)
        rows, counted = self._rows(
            ids.reshape(-1), None if present is None else present.reshape(-1)
        )
        weights = None if weights is None else weights.reshape(-1).to(rows)
        if counted is not None:
            weights = counted * (1.0 if weights is None else weights)
        if offsets is not None:
            starts = (offsets[:-1] if closed else offsets).long()
        elif is_onnx_export():
            return pooling.pool_evenly(rows, ids.shape, weights, self.combiner)
        else:
            starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
        if is_onnx_export():
            return pooling.pool_by_scatter(rows, starts, weights, self.combiner)
        index = torch.arange(rows.shape[0], device=ids.device)
        return pooling.pool(rows, index, starts, weights, self.combiner)


class _StaticFields(nn.Module):
    def __init__(self, layer: Any, layers: dict[str, Any]) -> None:
        super().__init__()
        self.fields, self.layers = tuple(layers), nn.ModuleList(layers.values())
        self.dim = self.embedding_dim = layer.dim

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("fields", ()) and name != "layers":
            return self.layers[self.fields.index(name)]
        return super().__getattr__(name)

    @property
    def vocabularies(self) -> dict[str, dict[Any, int] | None]:
        """Each field's `StaticEmbedding.vocabulary`."""
        return {name: layer.vocabulary for name, layer in self._by_name().items()}

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(self.fields, self.layers, strict=True))

    def all_rows(self, field: str) -> tuple[Tensor | ndarray, Tensor]:
        return self._by_name()[field].all_rows()


class StaticEmbeddingCollection(_StaticFields):
    """A `DynamicEmbeddingCollection` in evaluation, frozen."""

    def forward(self, ids: Tensor | Mapping[str, Tensor]) -> Tensor:
        given = inputs.singles(ids) if inputs.is_keyed(ids) else ids
        if isinstance(given, Tensor):
            columns: Any = given.unbind(-1)
        elif (columns := named_columns(given, self.fields)) is None:
            columns = columns_of(given, self.fields)
        else:
            columns = [c if _is_plain(c) else column_of(c, named=True) for c in columns]
        return torch.stack([layer(c) for layer, c in zip(self.layers, columns, strict=True)], -2)


class StaticFeatures(_StaticFields):
    """A `DynamicFeatures` in evaluation, frozen. For export, it takes a dict of tensors."""

    def __init__(self, layer: features.DynamicFeatures, layers: dict[str, Any]) -> None:
        super().__init__(layer, layers)
        self.output, self.weighted_by = layer.output, dict(layer.weighted_by)

    def forward(self, frame: Any) -> Any:
        layers, results = self._by_name(), {}
        given = features.columns_for(self, layers, frame)
        for name, layer in layers.items():
            pooled, ids = hasattr(layer, "combiner"), given[name]
            weighted_by, sequences = self.weighted_by.get(name), self.output == "dict"
            with naming(name):
                if not _is_plain(ids):
                    own = inputs.field_input(given, name, pooled, weighted_by, sequences)
                    results[name] = features.read_alone(layer, *own, ids)
                elif pooled:
                    weights = None if weighted_by is None else torch.as_tensor(given[weighted_by])
                    results[name] = layer(ids[:, None] if ids.dim() == 1 else ids, None, weights)
                elif sequences or ids.dim() == 1:
                    results[name] = layer(ids)
                elif ids.shape[1:] == (1,):
                    results[name] = layer(ids[:, 0])
                else:
                    raise not_one_id(f"shape {tuple(ids.shape)}")
        return features.assembled(results, self.output)
