"""Layers of many named fields."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Unpack, cast

import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradpipe.ids.frames import ColumnName, check_matrix_shape
from gradpipe.ids.keys import Id, Ids, naming
from gradpipe.layers.fields import (
    Defaults,
    Field,
    place_of_field,
    resolve_collection,
    resolve_features,
)
from gradpipe.layers.layer import LayerInput, Output
from gradpipe.layers.schema import column_slices, schema_of_fields
from gradpipe.saving.names import field_label
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import AnyTable, Table
from gradpipe.torch.older import uncompiled
from gradpipe.torch.saving.table_state import EXTRA, check_schema

from . import inputs
from .id_layer import IdLayer, expect_graph_break, schema_with_kind
from .layers import DynamicEmbedding, DynamicEmbeddingBag


@functools.lru_cache(256)
def _labels(fields: tuple[ColumnName, ...]) -> list[str]:
    return [field_label(name) for name in fields]


@torch.compiler.assume_constant_result
def _labels_in_graph(fields: tuple[ColumnName, ...]) -> list[str]:
    return _labels(fields)


class FieldLayers(IdLayer, Generic[AnyTable]):
    """Each field is a layer of its own, which holds its table and its settings."""

    fields: tuple[ColumnName, ...]

    def _add_fields(self, layers: Mapping[str, IdLayer]) -> None:
        self._no_settings += "padding_id", "max_norm", "default_row"  # Each field has its own.
        self.fields = tuple(layers)
        for name, layer in layers.items():
            self._modules[field_label(name)] = layer  # Not add_module: it may be called "type".

    def __setattr__(self, name: str, value: Any) -> None:
        """Let a field have the name of an attribute, such as ``dim`` or ``training``."""
        if name in vars(self).get("fields", ()) and not isinstance(value, nn.Module):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _layers(self) -> list[Any]:
        if torch.compiler.is_compiling():
            return [self._modules[label] for label in _labels_in_graph(self.fields)]
        return list(map(self._modules.__getitem__, _labels(self.fields)))

    def field_layers(self) -> dict[ColumnName, Any]:
        """Give each field's layer by its name.

        :meta private:
        """
        return dict(zip(self.fields, self._layers(), strict=True))

    @property
    def tables(self) -> Mapping[ColumnName, AnyTable | Table]:
        """Each field's table."""
        layers = zip(self.fields, self._layers(), strict=True)
        return MappingProxyType({name: layer.table for name, layer in layers})

    def all_rows(self, field: str) -> tuple[Tensor | ndarray, Tensor]:
        """`DynamicEmbedding.all_rows`, of one field."""
        return self._layer_of(field).all_rows()

    def top_k(
        self, field: str, queries: ArrayLike, k: int, *, exclude: Ids | None = None
    ) -> tuple[Tensor, Tensor | ndarray]:
        """`DynamicEmbedding.top_k`, of one field."""
        return self._layer_of(field).top_k(queries, k, exclude=exclude)

    def sample(self, field: str, n: int, *, by: str = "uniform") -> Tensor | ndarray:
        """`DynamicEmbedding.sample`, of one field."""
        return self._layer_of(field).sample(n, by=by)

    def _layer_of(self, field: str) -> Any:
        return self._layers()[place_of_field(field, self.fields)]

    def _fields(self) -> tuple[Sequence[str], Sequence[Any], Output]:
        return self.fields, self._layers(), vars(self).get("output", "stack")

    def saved_schema(self) -> Schema:
        """Describe the fields by name.

        :meta private:
        """
        layers = self._layers()
        settings = {
            name: layer.saved_schema()[""] for name, layer in zip(self.fields, layers, strict=True)
        }
        output = vars(self).get("output", "stack")
        weighted = vars(self).get("weighted_by", ())
        return schema_of_fields(settings, [layer.table for layer in layers], output, weighted)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Tell each field what to note with its table: the records of all fields that use it."""
        by_table: dict[int, Schema] = {}
        for layer, (name, record) in zip(self._layers(), self.saved_schema().items(), strict=True):
            records = by_table.setdefault(id(layer.table), {})
            records[name] = record
            layer.note_for_next_save(prefix, records)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Check all fields before any is loaded."""
        saved: Schema = {}
        present = self.saved_schema()
        for name, layer in zip(present, self._layers(), strict=True):
            candidates = layer.noted_schemas(state, f"{prefix}{name}.", prefix)
            saved |= next((records for records in candidates if name in records), {})
        if saved:
            saved_names = {key[len(prefix) :].partition(".")[0] for key in state if EXTRA in key}
            checksums = {record["fields_crc32"] for record in [*saved.values(), *present.values()]}
            if len(checksums) == 1:  # safetensors leaves out a table that another layer has too.
                saved_names |= present.keys()
            unchecked = {name: present.get(name, {}) for name in saved_names - saved.keys()}
            check_schema([saved | unchecked], present, prefix or type(self).__name__)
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
        fields: Sequence[ColumnName],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **table_options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        options: Any = {"padding_id": padding_id, "max_norm": max_norm, "default_row": default_row}
        layers = {}
        for name, table in resolve_collection(fields, dim, tables, table_options).items():
            layers[name] = DynamicEmbedding(dim, table=table, **options)
        self._add_fields(layers)
        self.dim = dim

    def forward(self, ids: Ids | Mapping[str, Ids]) -> Tensor:
        if self._is_for_graph(ids):
            check_matrix_shape(cast(Tensor, ids).shape, self.fields)
            return self._look_up_in_graph(LayerInput(ids, {}, {}))
        return self._look_up(ids)

    @uncompiled
    def _look_up(self, ids: Ids | Mapping[str, Ids]) -> Tensor:
        wiring = self._wired(ids)
        kinds = wiring.layer.kinds
        return wiring.look_up(inputs.for_collection(ids, self.fields, kinds, type(self).__name__))


class DynamicFeatures(FieldLayers[Table]):
    """Maps a data frame to its fields' rows: any mix of widths, kinds of id, bags and tables.

    Columns are found by name in a dict, a list of records, a pandas or polars frame, an Arrow table
    or batch, or a ``KeyedJaggedTensor``. Others are ignored, and missing values read as zeros.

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
        fields: Mapping[ColumnName, Field | int],
        *,
        output: str = "concat",
        **defaults: Unpack[Defaults],
    ) -> None:
        super().__init__()
        layers: dict[str, Any] = {}
        self.weighted_by: dict[str, str] = {}
        for name, field in resolve_features(fields, output, defaults).items():
            options = {"table": field.table, **field.layer_options}
            if field.combiner is None:
                layers[name] = DynamicEmbedding(field.table.dim, **options)
            else:
                layers[name] = DynamicEmbeddingBag(
                    field.table.dim, combiner=field.combiner, **options
                )
            layers[name].separator = field.separator
            layers[name].max_len = field.max_len
            if field.weights is not None:
                self.weighted_by[name] = field.weights
        self._add_fields(layers)
        self.output = cast(Output, output)
        self.dim = sum(layer.dim for layer in layers.values())

    @property
    def slices(self) -> dict[str, slice]:
        """Each field's columns in the output."""
        return column_slices({name: table.dim for name, table in self.tables.items()})

    @uncompiled
    def masks(self, frame: Any) -> dict[ColumnName, Tensor]:
        """For each field with a ``max_len``, ``[batch, max_len]`` flags that mark the real ids."""
        layers = self.field_layers()
        fields = [schema_with_kind(name, layer) for name, layer in layers.items() if layer.max_len]
        columns = inputs.frame_columns(frame, fields, {}, type(self).__name__)
        masks = {}
        for field in fields:
            with naming(field.name):
                found = inputs.field_input(columns[field.name], None, field, True)
            masks[field.name] = inputs.mask_of(found.ids).to(layers[field.name].weight.device)
        return masks

    def forward(self, frame: Any) -> Any:
        expect_graph_break()
        return self._look_up(frame)

    @uncompiled
    def _look_up(self, frame: Any) -> Any:
        wiring = self._wired(frame)
        name = type(self).__name__
        return wiring.look_up(inputs.for_features(frame, wiring.layer, self.weighted_by, name))
