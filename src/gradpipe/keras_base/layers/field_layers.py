"""What the Keras layers of many named fields share: their fields' layers, and loading those."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Generic

import keras

from gradpipe.common.saved import Json, decode_json, encode_json
from gradpipe.ids.frames import ColumnName, are_records, joined_records
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.table_layer import STOCK_SETTINGS, BaseIdLayer
from gradpipe.keras_base.saving.links import SCHEMA, BaseLink, check_schema
from gradpipe.layers.fields import place_of_field
from gradpipe.layers.layer import Output
from gradpipe.layers.schema import schema_of_fields
from gradpipe.saving.schema import Schema
from gradpipe.tables.table import AnyTable, Table

SETTINGS = "padding_id", "max_norm", "default_row", "mask_padding"
# Each table asks for its records by itself, so a layer of many works them out only once.
_records_by_link: weakref.WeakKeyDictionary[Any, dict[int, list[Json]]] = (
    weakref.WeakKeyDictionary()
)


def _refuse_load(message: str, store: object) -> None:
    raise ValueError(message)


class BaseFieldLayers(BaseIdLayer, Generic[AnyTable]):
    """Each field is a layer of its own, which holds its table and its settings."""

    embedding_class: ClassVar[Any]
    bag_class: ClassVar[Any]
    _no_settings = (*STOCK_SETTINGS, *SETTINGS)
    _refused_file: Callable[[], object] | None = None
    _refusal = ""
    _weighted_by: tuple[tuple[str, str], ...] = ()
    field_layers: list[Any]

    def _hold(self, by_name: Mapping[ColumnName, Any], output: Output) -> None:
        """Take the fields' layers, each of which is named by its field's label."""
        for name, layer in by_name.items():
            layer.column = name
        layers = list(by_name.values())
        self.field_layers = layers
        self._connect(layers)
        self._output = output
        for layer in layers:
            del layer.embeddings.link.readers[layer]
            layer.embeddings.link.readers[self] = None

    @property
    def fields(self) -> tuple[ColumnName, ...]:
        """The fields' names, in the order of the output."""
        return tuple(layer.column for layer in self.field_layers)

    @property
    def tables(self) -> Mapping[ColumnName, AnyTable | Table]:
        """Each field's table."""
        return MappingProxyType({layer.column: layer.table for layer in self.field_layers})

    def _layer_of(self, field: str) -> Any:
        return self.field_layers[place_of_field(field, self.fields)]

    def _links(self) -> list[Json]:
        return [f.embeddings.link.serialized(f"{self.name}.{f.name}") for f in self.field_layers]

    def saved_schema(self) -> Schema:
        """Describe the fields by name.

        :meta private:
        """
        settings = {layer.column: layer.saved_schema()[""] for layer in self.field_layers}
        tables = [layer.table for layer in self.field_layers]
        return schema_of_fields(settings, tables, self._output, dict(self._weighted_by))

    def records_of(self, link: BaseLink) -> Schema:
        """Return the records of the fields that use one table.

        :meta private:
        """
        by_link = _records_by_link.get(self)
        if by_link is None:
            by_link = _records_by_link[self] = {}
            for layer, record in zip(self.field_layers, self.saved_schema().values(), strict=True):
                by_link.setdefault(layer.embeddings.link.token, []).append(record)
        # A field's settings can be assigned, but its place cannot.
        return {
            record["field"]: record | self.field_layers[record["place"]].saved_schema()[""]
            for record in by_link[link.token]
        }

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["fields"] = encode_json([layer.name for layer in self.field_layers])
        store[SCHEMA] = encode_json(self.saved_schema())

    def _saved_schema_in(self, entries: dict[str, Any]) -> Schema:
        """Take the saved schema out of a file's entries. An older file lists only the fields."""
        if SCHEMA in entries:
            del entries["fields"]
            return decode_json(entries.pop(SCHEMA))
        present = self.saved_schema()
        names = decode_json(entries.pop("fields")) if "fields" in entries else list(present)
        return {name: {**present.get(name, {}), "place": place} for place, name in enumerate(names)}

    def load_own_variables(self, store: Any) -> None:
        """Tell each field whose rows it will get, since Keras goes on to load them by position.

        It does so after an error too. Then it tries this layer under its other paths, where the
        file has nothing, and forgets the error unless it is raised again.
        """
        entries = {name: store[name] for name in list(store.keys())}
        was_refused = self._refused_file is not None and self._refused_file() is store
        try:
            if was_refused and not entries:
                raise ValueError(self._refusal)
            saved = self._saved_schema_in(entries)
            check_schema(saved, self.saved_schema(), self.name)
        except ValueError as error:
            self._refusal = str(error)
            self._refused_file = None if isinstance(store, dict) else weakref.ref(store)
            for layer in self.field_layers:
                layer.loads_into = partial(_refuse_load, str(error))
            raise
        super().load_own_variables(entries)
        by_name = {layer.name: layer for layer in self.field_layers}
        waiting = [by_name[name] for name in sorted(saved, key=lambda name: saved[name]["place"])]
        for layer in self.field_layers:  # Each class has its own positions.
            target = next(other for other in waiting if type(other) is type(layer))
            waiting.remove(target)
            layer.loads_into = target.load_now

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Hide a dict from Keras, which would walk through its lists and refuse a mix of types."""
        if arguments and are_records(arguments[0]):
            arguments = joined_records(arguments[0]), *arguments[1:]
        if arguments and isinstance(arguments[0], dict):
            columns = arguments[0].values()
            if not all(keras.ops.is_tensor(c) or isinstance(c, keras.KerasTensor) for c in columns):
                arguments = MappingProxyType(arguments[0]), *arguments[1:]
        return super().__call__(*arguments, **options)

    def all_rows(self, field: str) -> tuple[Tensor, Tensor]:
        """`DynamicEmbedding.all_rows`, of one field."""
        ids, rows = self._layer_of(field).all_rows()
        return ids, keras.ops.cast(rows, self.compute_dtype)

    def top_k(
        self, field: str, queries: Tensor, k: int, *, exclude: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """`DynamicEmbedding.top_k`, of one field."""
        scores, ids = self._layer_of(field).top_k(queries, k, exclude=exclude)
        return keras.ops.cast(scores, self.compute_dtype), ids

    def sample(self, field: str, n: Tensor, *, by: str = "uniform") -> Tensor:
        """`DynamicEmbedding.sample`, of one field."""
        return self._layer_of(field).sample(n, by=by)
