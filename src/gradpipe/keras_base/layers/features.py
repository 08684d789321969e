"""Making the Keras layers of many named fields, from arguments and from configs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

import keras

from gradpipe.common.saved import Json
from gradpipe.ids.frames import ColumnName, columns_by_name
from gradpipe.ids.keys import Id, naming
from gradpipe.keras_base.layers.field_layers import SETTINGS, BaseFieldLayers
from gradpipe.keras_base.layers.table_layer import LayerOptions
from gradpipe.keras_base.saving.links import table_for
from gradpipe.layers.fields import Defaults, Field, resolve_collection, resolve_features
from gradpipe.layers.layer import Output
from gradpipe.layers.schema import column_slices
from gradpipe.saving.names import field_label
from gradpipe.tables.table import AnyTable, Table


class FeatureOptions(LayerOptions, Defaults, total=False):
    """The fields' defaults, and the arguments of any Keras layer."""


class BaseCollection(BaseFieldLayers[AnyTable]):
    def __init__(
        self,
        fields: Sequence[ColumnName],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        mask_padding: bool = False,
        **table_options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(table_options)
        resolved = resolve_collection(fields, dim, tables, table_options)
        values = padding_id, max_norm, default_row, mask_padding
        shared: Json = dict(zip(SETTINGS, values, strict=True), trainable=self.trainable)
        with keras.name_scope(self.name):
            layers: dict[ColumnName, Any] = {
                name: self.embedding_class(
                    dim, table=cast(Table, table), name=field_label(name), **shared
                )
                for name, table in resolved.items()
            }
        self._hold(layers, "stack")
        self.dim = dim

    def get_config(self) -> Json:
        first = self.field_layers[0].get_config()
        return {
            **super().get_config(),
            **{key: first[key] for key in ("dim", *SETTINGS)},
            "fields": list(self.fields),
            "tables": self._links(),
        }

    @classmethod
    def from_config(cls, config: Json) -> Any:
        load = keras.saving.deserialize_keras_object
        links = zip(config["fields"], config["tables"], strict=True)
        tables = {
            name: table_for(link, f"{config['name']}.{field_label(name)}") for name, link in links
        }
        return cls(**{**config, "tables": tables, "padding_id": load(config["padding_id"])})


class BaseFeatures(BaseFieldLayers[Table]):
    def __init__(
        self,
        fields: Mapping[ColumnName, Field | int],
        *,
        output: str = "concat",
        **defaults: Unpack[FeatureOptions],
    ) -> None:
        super().__init__(defaults)
        resolved = resolve_features(fields, output, defaults)
        layers: dict[ColumnName, Any] = {}
        with keras.name_scope(self.name):
            for name, field in resolved.items():
                options = {**field.layer_options, "table": field.table, "name": field_label(name)}
                options |= {"trainable": self.trainable, "dtype": self.dtype_policy}
                if field.combiner or options.get("padding_id") is None:
                    options.pop("mask_padding", None)  # A default is for the fields that it fits.
                dim = field.table.dim
                if field.combiner is None:
                    layers[name] = self.embedding_class(dim, **options)
                else:
                    layers[name] = self.bag_class(dim, combiner=field.combiner, **options)
                layers[name].separator = field.separator
                layers[name].max_len = field.max_len
        self._hold(layers, cast(Output, output))
        self._as_dict = output == "dict"
        self.dim = sum(layer.dim for layer in layers.values())
        self._weighted_by = tuple(
            (name, field.weights) for name, field in resolved.items() if field.weights is not None
        )

    @property
    def slices(self) -> dict[str, slice]:
        """Each field's columns in the output."""
        return column_slices({layer.column: layer.dim for layer in self.field_layers})

    def _columns(self, frame: Any, layers: Sequence[Any]) -> dict[ColumnName, Any]:
        """Find these fields' columns and their weights. `tensors` has given them by labels."""
        weighted_by = dict(self._weighted_by)
        names = [layer.column for layer in layers]
        names += [weighted_by[name] for name in names if name in weighted_by]
        keys = names
        if isinstance(frame, Mapping):
            keys = [field_label(name) if field_label(name) in frame else name for name in names]
        with naming(self.name):
            found = columns_by_name(frame, keys)
        return {name: found[key] for name, key in zip(names, keys, strict=True)}

    def get_config(self) -> Json:
        weighted_by = dict(self._weighted_by)
        fields = []
        for layer, link in zip(self.field_layers, self._links(), strict=True):
            config = layer.get_config()
            field = {key: config[key] for key in ("combiner", *SETTINGS) if key in config}
            field |= {"name": layer.column, "weights": weighted_by.get(layer.column)}
            field |= {"separator": layer.separator, "max_len": layer.max_len}
            fields.append({**field, "table": link})
        output = "dict" if self._as_dict else "concat"
        return {**super().get_config(), "fields": fields, "output": output}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        fields = {}
        for saved in config["fields"]:
            field = dict(saved)
            name = field.pop("name")
            field["table"] = table_for(field["table"], f"{config['name']}.{field_label(name)}")
            field["padding_id"] = keras.saving.deserialize_keras_object(field["padding_id"])
            fields[name] = Field(**field)
        return cls(**{**config, "fields": fields})
