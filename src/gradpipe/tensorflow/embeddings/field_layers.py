"""What the Keras layers of many named fields share: their fields' layers, and loading those."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Generic

import keras
import tensorflow as tf

from gradpipe.common.saved import Json, decode_json, encode_json
from gradpipe.tables.table import AnyTable, Table
from gradpipe.tensorflow.graph import Tensor, plain_python
from gradpipe.tensorflow.saving.keras_files import check_field_order

from .lookup import LiveTables
from .table_layer import STOCK_SETTINGS, IdLayer, TableLayer

SETTINGS = "padding_id", "max_norm", "default_row", "mask_padding"


def _refuse_load(message: str, store: object) -> None:
    raise ValueError(message)


class FieldLayers(IdLayer, Generic[AnyTable]):
    """Each field is a layer of its own, which holds its table and its settings."""

    _no_settings = (*STOCK_SETTINGS, *SETTINGS)
    _refused_file: Callable[[], object] | None = None
    _refused_fields: tuple[str, ...] = ()
    field_layers: list[TableLayer]

    def _hold(self, layers: list[TableLayer], *, order_matters: bool) -> None:
        """Take the fields' layers. The order matters if the output has the fields side by side."""
        self.field_layers = layers
        self.live_tables = LiveTables([layer.embeddings for layer in layers])
        self._order_matters = order_matters
        fields = self.fields
        for layer in layers:
            orders = layer.embeddings.link.field_orders
            orders[fields] = order_matters or orders.get(fields, False)

    @plain_python
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Hide a dict from Keras, which would walk through its lists and refuse a mix of types."""
        if arguments and isinstance(arguments[0], dict):
            columns = arguments[0].values()
            if not all(tf.is_tensor(c) or isinstance(c, keras.KerasTensor) for c in columns):
                arguments = MappingProxyType(arguments[0]), *arguments[1:]
        return super().__call__(*arguments, **options)

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields' names, in the order of the output."""
        return tuple(layer.name for layer in self.field_layers)

    @property
    def tables(self) -> Mapping[str, AnyTable | Table]:
        """Each field's table."""
        return MappingProxyType({layer.name: layer.table for layer in self.field_layers})

    def all_rows(self, field: str) -> tuple[Tensor, Tensor]:
        """`DynamicEmbedding.all_rows`, of one field."""
        ids, rows = {layer.name: layer for layer in self.field_layers}[field].all_rows()
        return ids, tf.cast(rows, self.compute_dtype)

    def _links(self) -> list[Json]:
        return [f.embeddings.link.serialized(f"{self.name}.{f.name}") for f in self.field_layers]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["fields"] = encode_json(self.fields)

    def _check_saved_fields(self, saved: Sequence[str]) -> None:
        if sorted(saved) != sorted(self.fields):
            raise ValueError(
                f"The saved tables are those of the fields {saved}, but {self.name} has "
                f"{list(self.fields)}. Load them into a layer with those fields, and pass its "
                "tables on with tables=."
            )
        if self._order_matters:
            check_field_order([saved], [self.fields])

    def load_own_variables(self, store: Any) -> None:
        """Tell each field whose rows it will get, since Keras goes on to load them by position.

        It does so after an error too. Then it tries this layer under its other paths, where the
        file has nothing, and forgets the error unless it is raised again.
        """
        entries = {name: store[name] for name in list(store.keys())}
        saved: Sequence[str] = self.fields
        if "fields" in entries:
            saved = list(decode_json(entries.pop("fields")))
        elif self._refused_file is not None and self._refused_file() is store:
            saved = list(self._refused_fields)
        try:
            self._check_saved_fields(saved)
        except ValueError as error:
            self._refused_fields = tuple(saved)
            self._refused_file = None if isinstance(store, dict) else weakref.ref(store)
            for layer in self.field_layers:
                layer.loads_into = partial(_refuse_load, str(error))
            raise
        super().load_own_variables(entries)
        waiting = [self.field_layers[self.fields.index(name)] for name in saved]
        for layer in self.field_layers:  # Each class has its own positions.
            target = next(other for other in waiting if type(other) is type(layer))
            waiting.remove(target)
            layer.loads_into = target.load_now

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        """Show the fields to ``tf.train.Checkpoint``, which does not look into a layer's lists."""
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "savedmodel":
            children |= {f"field_{layer.name}": layer for layer in self.field_layers}
        return children
