"""Layers of many named fields."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Unpack

import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.ids.batch import batch_of, check_examples, joined, joined_weights
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, Ids, naming
from gradpipe.ids.reading import columns_of, named_columns
from gradpipe.layers.fields import (
    Defaults,
    Field,
    columns_by_name,
    resolve_features,
    resolve_fields,
)
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import AnyTable, Table
from gradpipe.torch.device import transfer
from gradpipe.torch.older import uncompiled
from gradpipe.torch.training.backend import on_host

from . import inputs, pooling
from .layers import DynamicEmbedding, DynamicEmbeddingBag
from .lookup import look_up, needs_stock_pooling
from .table_layer import IdLayer, default_rows

_SETTINGS = operator.attrgetter("training", "padding_id", "max_norm")


class FieldLayers(IdLayer, Generic[AnyTable]):
    """Each field is a layer of its own, which holds its table and its settings."""

    fields: tuple[str, ...]

    def _add_fields(self, layers: Mapping[str, IdLayer]) -> None:
        self._no_settings += "padding_id", "max_norm", "default_row"  # Each field has its own.
        self.fields = tuple(layers)
        self._modules.update(layers)  # Not add_module: a field may be called "type".

    def _layers(self) -> list[Any]:
        return list(map(self._modules.__getitem__, self.fields))

    @property
    def tables(self) -> Mapping[str, AnyTable | Table]:
        """Each field's table."""
        layers = zip(self.fields, self._layers(), strict=True)
        return MappingProxyType({name: layer.table for name, layer in layers})

    def all_rows(self, field: str) -> tuple[Tensor | ndarray, Tensor]:
        """`DynamicEmbedding.all_rows`, of one field."""
        return dict(zip(self.fields, self._layers(), strict=True))[field].all_rows()

    def _joins_fields(self) -> bool:
        return vars(self).get("output") != "dict"

    def _save_to_state_dict(self, *arguments: Any) -> None:
        places: dict[int, dict[str, int]] = {}
        for number, (name, layer) in enumerate(zip(self.fields, self._layers(), strict=True)):
            layer.field_places = places.setdefault(id(layer.table), {})
            if self._joins_fields():
                layer.field_places[name] = number
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse fields in another order, whose columns the next layer would take for others."""
        _, _, missing_keys, *_ = rest  # One list serves a whole load.
        places: dict[str, int] = {}
        for name, layer in zip(self.fields, self._layers(), strict=True):
            places |= layer.saved_places(state, f"{prefix}{name}.", missing_keys)
        listed = [name for name in self.fields if name in places]
        saved = sorted(listed, key=places.__getitem__)
        if self._joins_fields() and listed != saved:
            raise RuntimeError(
                f"Cannot load {prefix[:-1] or type(self).__name__}: its fields were saved in the "
                f"order {saved}, but this layer has {listed}, so its output's columns would be "
                "swapped. List the fields in the saved order."
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def reset_parameters(self) -> None:
        """Empty every field's table."""
        for layer in self._layers():
            layer.reset_parameters()


class DynamicEmbeddingCollection(FieldLayers[AnyTable]):
    """Many named fields of one width, each with a table of its own, in one call.

    It maps ``[batch, fields]``, or a dict or data frame of ``[batch]`` ids by name, to
    ``[batch, fields, dim]``. The other arguments are those of `DynamicEmbedding`, and apply to each
    field. For bags or mixed widths, use `DynamicFeatures`.

    Args:
        fields: Their names. Each is a parameter, ``<layer>.<field>.weight``.
        tables: Existing tables for some or all fields, by name.

    Example:
        >>> layer = gt.DynamicEmbeddingCollection(["user", "item"], 8)
        >>> layer({"user": ["ann", "bo", "cy"], "item": [7, 8, 7]}).shape
        torch.Size([3, 2, 8])
    """

    def __init__(
        self,
        fields: Sequence[str],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **table_options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        own: Any = {"padding_id": padding_id, "max_norm": max_norm, "default_row": default_row}
        resolved = resolve_fields(fields, dim, tables, table_options)
        self._add_fields({n: DynamicEmbedding(dim, table=t, **own) for n, t in resolved.items()})
        self.dim = dim

    @uncompiled
    def forward(self, ids: Ids | Mapping[str, Ids]) -> Tensor:
        self._check_live(ids)
        layers, names, named = self._layers(), self.fields, None
        with naming(type(self).__name__):
            if type(ids) is not Tensor:
                named = named_columns(inputs.singles(ids) if inputs.is_keyed(ids) else ids, names)
            given = columns_of(inputs.ids_of(ids), names) if named is None else named
        columns = given if named is None else inputs.stacked(named, names)
        (training, padding_id, max_norm), *others = set(map(_SETTINGS, layers))
        if others:  # Some fields have been given settings of their own.
            return torch.stack([layer(c) for layer, c in zip(layers, columns, strict=True)], -2)
        anchors, by_name = self._anchors(layers), named is not None
        batch = batch_of(
            anchors.group.spaces, columns, training, padding_id, None, names, named=by_name
        )
        shape = *batch.shape, len(names), self.dim
        return pooling.limit_norm(look_up(anchors, batch, shape, default_rows(layers)), max_norm)


class DynamicFeatures(FieldLayers[Table]):
    """Maps a data frame to its fields' rows: any mix of widths, kinds of id, bags and tables.

    Columns are found by name in a dict, a pandas or polars frame, an Arrow table or batch, or a
    ``KeyedJaggedTensor``. Other columns are ignored, and missing values read as zeros.

    Args:
        fields: For each column a `gradpipe.Field`, or a width.
        output: ``"concat"`` gives ``[batch, dim]``, the fields in order. ``"dict"`` gives them by
            name, and lets a field without a combiner hold a sequence.
        **defaults: A ``dim``, and a layer's and a table's options, for fields that lack their own.

    Example:
        >>> features = gt.DynamicFeatures({"user": 8, "tags": gp.Field(4, combiner="mean")})
        >>> features({"user": [7, None], "tags": [["jazz", "live"], []]}).shape
        torch.Size([2, 12])
    """

    def __init__(
        self,
        fields: Mapping[str, Field | int],
        *,
        output: str = "concat",
        **defaults: Unpack[Defaults],
    ) -> None:
        super().__init__()
        resolved, layers = resolve_features(fields, output, defaults), {}
        for name, (table, combiner, _, options) in resolved.items():
            kind: Any = DynamicEmbeddingBag if combiner else DynamicEmbedding
            own = {**options, "combiner": combiner} if combiner else options
            layers[name] = kind(table.dim, table=table, **own)
        self._add_fields(layers)
        self.output, self.dim = output, sum(layer.dim for layer in layers.values())
        self.weighted_by = {
            name: field.weights for name, field in resolved.items() if field.weights
        }

    @uncompiled
    def forward(self, frame: Any) -> Any:
        self._check_live(frame)
        layers = dict(zip(self.fields, self._layers(), strict=True))
        given, results = columns_for(self, layers, frame), dict.fromkeys(layers)
        read, together = {}, {}
        for name, layer in layers.items():
            pooled, weighted_by = isinstance(layer, DynamicEmbeddingBag), self.weighted_by.get(name)
            with naming(name):
                own = inputs.field_input(given, name, pooled, weighted_by, self.output == "dict")
            read[name] = own
            if _fits_kernels(layer, pooled, *own) and layer.training == self.training:
                together[name] = own
        check_examples({name: column.examples for name, (column, _) in read.items()})
        for name in layers if len(together) < len(layers) else ():
            if name not in together:
                with naming(name):
                    results[name] = read_alone(layers[name], *read[name], given[name])
        if together:
            chosen = [layers[name] for name in together]
            rows = self._read_together(chosen, together)
            limits = [layer.max_norm for layer in chosen]
            if self.output == "concat" and len(together) == len(layers) and not any(limits):
                return rows
            parts = transfer.split(rows, [layer.dim for layer in chosen], 1)
            results.update(zip(together, map(pooling.limit_norm, parts, limits), strict=True))
        return assembled(results, self.output)

    def _read_together(
        self, layers: list[Any], fields: Mapping[str, tuple[Column, Tensor | None]]
    ) -> Tensor:
        anchors, (columns, weights) = self._anchors(layers), zip(*fields.values(), strict=True)
        paddings = [layer.padding_id for layer in layers]
        batch = joined(anchors.group.spaces, columns, self.training, paddings, list(fields))
        factors = joined_weights(columns, [w if w is None else on_host(w) for w in weights])
        batch.weigh([vars(layer).get("combiner", "sum") for layer in layers], factors)
        return look_up(
            anchors, batch, (batch.bags, anchors.group.widths.total), default_rows(layers)
        )


def _fits_kernels(layer: Any, pooled: bool, column: Column, weights: Tensor | None) -> bool:
    """The others are read id by id, and stock operations do the rest."""
    if not pooled:
        return column.offsets is None and len(column.shape) == 1
    return not needs_stock_pooling(weights, layer.max_norm) and layer.default_row is None


def columns_for(layer: Any, layers: Mapping[str, Any], frame: Any) -> dict[str, Any]:
    """Those that a `DynamicFeatures`, or its static copy, reads."""
    if inputs.is_keyed(frame):
        bags = {name for name, own in layers.items() if hasattr(own, "combiner")}
        frame = inputs.singles(frame, but=bags)
    with naming(type(layer).__name__):
        return columns_by_name(frame, [*layer.fields, *layer.weighted_by.values()])


def read_alone(layer: Any, column: Column, weights: Tensor | None, given: Any) -> Tensor:
    if hasattr(layer, "combiner"):
        return layer(column, None, weights)
    return layer(given if hasattr(given, "is_nested") and column.offsets is not None else column)


def assembled(results: dict[str, Any], output: str) -> Any:
    return results if output == "dict" else torch.cat(list(results.values()), 1)
