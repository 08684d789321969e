"""What Keras layers with a table share: settings, saving, and the stock methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, Unpack, cast

import keras
import numpy as np
from numpy.typing import ArrayLike

from gradpipe.common.saved import Json, decode_json, encode_json
from gradpipe.ids.frames import ColumnName
from gradpipe.ids.keys import Id, Ids
from gradpipe.ids.reading import padding_of_kind
from gradpipe.keras_base.anchor import BaseAnchor
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.saving.links import SCHEMA, BaseLink, check_schema, table_for
from gradpipe.layers.fields import check_combiner, check_layer, pretrained, resolve_table
from gradpipe.layers.layer import FieldSchema
from gradpipe.layers.schema import settings_of
from gradpipe.layers.stock import explaining_stock_arguments
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import BaseTable, TableOptions, check_setting, no_such_setting
from gradpipe.tables.table import AnyTable

_LAYER_ARGUMENTS = ("name", "dtype", "trainable", "activity_regularizer", "autocast")
STOCK_SETTINGS = (
    *("input_dim", "mask_zero", "enable_lora", "lora_rank"),
    *("embeddings_initializer", "embeddings_regularizer", "embeddings_constraint"),
)
_FIXED = "dim", "output_dim", "embeddings", "default_row"


class LayerOptions(TableOptions, total=False):
    """A table's arguments, and those of any Keras layer."""

    name: str | None
    dtype: str | keras.DTypePolicy | None
    trainable: bool
    activity_regularizer: str | keras.Regularizer | None
    autocast: bool


class FloatIds(TypeError, NotImplementedError):
    """Ids are floats, as a ``Sequential`` with no ``Input`` guesses.

    The second base makes it give up building a graph, and call its layers on its real input.
    """


def plain(padding_id: Id | None) -> Id | None:
    """Return a padding id as a config can hold it."""
    return padding_id.item() if isinstance(padding_id, np.generic) else padding_id


class BaseIdLayer(keras.layers.Layer):
    """A layer that takes ids as they come, and has nothing to build."""

    _no_settings: tuple[str, ...] = STOCK_SETTINGS

    def __init__(self, options: LayerOptions) -> None:
        """Take Keras's own arguments out of ``options``."""
        given = cast(dict[str, object], options)
        super().__init__(**{name: given.pop(name) for name in _LAYER_ARGUMENTS if name in given})
        self.supports_jit = False
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        check_setting(self, name, self._no_settings)
        if name in _FIXED and getattr(self, name, value) is not value:
            raise AttributeError(
                f"{name} is fixed when {self.name} is created, so assigning it would change "
                "nothing. Make a new layer. To share a table, pass it table=other.table."
            )
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in STOCK_SETTINGS:
            raise no_such_setting(self, name)
        if name == "output_dim":
            return self.dim
        find: Any = getattr(super(), "__getattr__", super().__getattribute__)  # PyTorch has one.
        return find(name)

    def count_params(self) -> int:
        """Count the parameters, with the rows that its tables have now."""
        count = super().count_params()
        for anchor in self.weights:
            if isinstance(anchor, BaseAnchor):
                count += anchor.store.count() * anchor.store.dim - math.prod(anchor.shape)
        return count

    def get_config(self) -> Json:
        """Return Keras's own settings, without the constructor's arguments that it would add."""
        dtype = keras.dtype_policies.serialize(self.dtype_policy)
        config = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        if self.activity_regularizer is not None:
            config["activity_regularizer"] = keras.regularizers.serialize(self.activity_regularizer)
        return config

    def saved_schema(self) -> Schema:
        """Describe the layer's fields by name.

        :meta private:
        """
        raise NotImplementedError

    def records_of(self, link: BaseLink) -> Schema:
        """Return the part of `saved_schema` that is about one table.

        :meta private:
        """
        return self.saved_schema()

    def _connect(self, fields: Sequence[Any]) -> None:
        """Get ready to read the tables of these layers."""
        raise NotImplementedError


class BaseTableLayer(BaseIdLayer, Generic[AnyTable]):
    combiner: str | None = None
    separator: str | None = None
    max_len: int | None = None
    column: ColumnName = None  # Its name as a field, of which its own is the label.
    keeps_padding_row = False  # Whether the padding has a row, as in a stock layer.

    @explaining_stock_arguments
    def __init__(
        self,
        dim: int,
        *,
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        mask_padding: bool = False,
        **table_options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(table_options)
        check_layer(padding_id, max_norm, default_row)
        if mask_padding and padding_id is None:
            raise ValueError("mask_padding has no padding_id to mask. Pass one, such as 0 or ''.")
        resolved = resolve_table(dim, table, table_options)
        if resolved.store.options.storage == "device":
            raise ValueError(
                "storage='device' is for PyTorch. In Keras, rows are on the 'host' or gp.OnDisk."
            )
        self.dim = resolved.dim
        self.padding_id = padding_of_kind(padding_id, resolved.store.options.kind)
        self.max_norm = max_norm
        with keras.name_scope(self.name):
            anchor = self._anchor_for(resolved)
        trainable = anchor.trainable
        anchor.trainable = True  # Keras could never unfreeze a weight that it was given frozen.
        self.embeddings = anchor
        anchor.trainable = trainable and self.trainable
        self.mask_padding = bool(mask_padding)
        row = None
        if default_row:
            row = self.add_weight(
                shape=(dim,),
                initializer="zeros",
                dtype="float32",
                autocast=False,
                name="default_row",
            )
        self.default_row = row
        self.loads_into: Callable[[Any], None] | None = None  # Set by its parent, for one load.
        self.static_rows: Any = None  # Set by to_static.
        anchor.link.readers[self] = None
        self._connect([self])

    def _anchor_for(self, table: BaseTable) -> Any:
        """Give a table a seed if it has none, and return its weight."""
        raise NotImplementedError

    @property
    def table(self) -> AnyTable:
        """The store of rows: a `Table`, `ShardedTable` or `RedisTable`."""
        return cast(AnyTable, self.embeddings.link.table)

    @classmethod
    def from_pretrained(
        cls, matrix: ArrayLike, ids: Ids | None = None, *, freeze: bool = True, **options: Any
    ) -> Self:
        """A layer that starts with these rows, for ``ids`` or else for 0, 1, 2 and so on.

        It does not train unless ``freeze`` is false. ``options`` are the layer's other arguments.
        """
        return pretrained(cls, matrix, ids, {"trainable": not freeze, **options})

    def schema(self) -> FieldSchema:
        options = self.combiner, None if self.keeps_padding_row else self.padding_id, self.max_norm
        has_default_row = self.default_row is not None
        kind = self.embeddings.store.options.kind
        name = self.name if self.column is None else self.column
        lists = self.separator, self.max_len
        return FieldSchema(name, self.dim, *options, has_default_row, kind, *lists)

    def saved_schema(self) -> Schema:
        """Describe the layer as one field, called ``""``.

        :meta private:
        """
        return {"": {**settings_of(self.schema()), "mask_padding": self.mask_padding}}

    def get_config(self) -> Json:
        if self.static_rows is not None:
            raise ValueError(
                "A static model is for export(). Save the model that it was made from instead."
            )
        return {
            **super().get_config(),
            "dim": self.dim,
            "table": self.embeddings.link.serialized(self.name),
            "padding_id": plain(self.padding_id),
            "max_norm": self.max_norm,
            "default_row": self.default_row is not None,
            "mask_padding": self.mask_padding,
        }

    @classmethod
    def from_config(cls, config: Json) -> Any:
        load = keras.saving.deserialize_keras_object
        table = table_for(config["table"], config["name"])
        return cls(**{**config, "table": table, "padding_id": load(config["padding_id"])})

    def _added_weights(self) -> dict[str, keras.Variable]:
        """Return the default row and a subclass's weights, by the names that Keras would use."""
        variables = [*self._trainable_variables, *self._non_trainable_variables]
        added = [variable for variable in variables if variable is not self.embeddings]
        return {str(number): variable for number, variable in enumerate(added)}

    def save_own_variables(self, store: Any) -> None:
        self.embeddings.link.save(store)
        store[SCHEMA] = encode_json(self.saved_schema())
        for name, variable in self._added_weights().items():
            store[name] = variable

    def load_own_variables(self, store: Any) -> None:
        load = self.loads_into or self.load_now
        self.loads_into = None
        load(store)

    def load_now(self, store: Any) -> None:
        names = list(store.keys())
        if SCHEMA in names:
            check_schema(decode_json(store[SCHEMA]), self.saved_schema(), self.name)
        elif "header" in names and sum(map(str.isdigit, names)) != len(self._added_weights()):
            raise ValueError(
                f"{self.name} was saved with another default_row, or with other weights of its "
                "own. Build the layer that was saved."
            )
        self.embeddings.link.load(store)
        for name, variable in self._added_weights().items():
            if name in names:
                variable.assign(store[name])

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        """Also takes a stock ``Embedding``'s matrix, as the rows of the ids 0, 1, 2 and so on."""
        if len(weights) == len(self.weights) == 1:
            self.embeddings.assign(weights[0])
        else:
            super().set_weights(weights)

    def quantize(self, *_: object, **__: object) -> None:
        raise NotImplementedError(
            f"{self.name} keeps its rows in a table. Leave it out, with filters=."
        )


class BaseBag(BaseTableLayer[AnyTable]):
    @explaining_stock_arguments
    def __init__(
        self,
        dim: int,
        *,
        combiner: str = "mean",
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        check_combiner(combiner)
        super().__init__(
            dim,
            table=table,
            padding_id=padding_id,
            max_norm=max_norm,
            default_row=default_row,
            **options,
        )
        self.combiner = combiner

    def get_config(self) -> Json:
        config = {**super().get_config(), "combiner": self.combiner}
        del config["mask_padding"]
        return config
