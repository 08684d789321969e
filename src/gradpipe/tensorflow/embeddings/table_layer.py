"""What Keras layers with a table share: ids as they come, saving, and the stock methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, Unpack, cast

import keras
import tensorflow as tf
from numpy.typing import ArrayLike

from gradpipe.common.saved import Json, decode_json, encode_json
from gradpipe.ids import keys
from gradpipe.ids.frames import ColumnName
from gradpipe.ids.keys import Id
from gradpipe.ids.reading import padding_of_kind
from gradpipe.layers.fields import check_layer, pretrained, resolve_table
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output, Source
from gradpipe.layers.schema import settings_of
from gradpipe.layers.static import StaticSource
from gradpipe.layers.stock import explaining_stock_arguments
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import TableOptions, check_setting, no_such_setting
from gradpipe.tables.table import AnyTable
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.distributed.peers import StrategyPeers
from gradpipe.tensorflow.graph import Tensor, plain_python
from gradpipe.tensorflow.saving.keras_files import SCHEMA, TableLink, check_schema, table_for
from gradpipe.tensorflow.weights.anchor import Anchor, draw_seed

from . import inputs, retrieval
from .inputs import GivenIds
from .lookup import LiveSource, LiveTables, no_export
from .ops import TensorFlowOps
from .reading import FieldReader, SymbolicInput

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


class IdLayer(keras.layers.Layer):
    """A layer that takes ids as they come, and has nothing to build."""

    _no_settings: tuple[str, ...] = STOCK_SETTINGS
    live_tables: LiveTables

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
        return object.__getattribute__(self, "dim" if name == "output_dim" else name)

    def count_params(self) -> int:
        """Count the parameters, with the rows that its tables have now."""
        tables = [w.store for w in self.weights if isinstance(w, Anchor)]
        return super().count_params() + sum(store.count() * store.dim for store in tables)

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

    def records_of(self, link: TableLink) -> Schema:
        """Return the part of `saved_schema` that is about one table.

        :meta private:
        """
        return self.saved_schema()

    def _look_up(
        self, fields: Sequence[TableLayer], output: Output, given: LayerInput, training: bool | None
    ) -> Any:
        """Run the one layer on the tables of these ``fields``, or on their static copies."""
        ops = TensorFlowOps()
        default_rows = [field.default_row for field in fields]
        source: Source
        if fields[0].static_rows is None:
            source = LiveSource(self.live_tables, default_rows, training)
        else:
            source = StaticSource([field.static_rows for field in fields], default_rows, ops)
        result = Layer([field.schema() for field in fields], output).look_up(given, source, ops)
        if output == "dict":
            return {name: tf.cast(rows, self.compute_dtype) for name, rows in result.items()}
        return tf.cast(result, self.compute_dtype)


class TableLayer(IdLayer, Generic[AnyTable]):
    combiner: str | None = None
    separator: str | None = None
    max_len: int | None = None
    column: ColumnName = None  # Its name as a field, of which its own is the label.
    keeps_padding_row = False  # Whether the padding has a row, as in a stock layer.
    _symbolic_input = SymbolicInput()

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
        if not isinstance(resolved.store.peers, StrategyPeers | None):
            raise TypeError("That ShardedTable is PyTorch's. Use gradpipe.tensorflow.ShardedTable.")
        if resolved.store.options.storage == "device":
            raise ValueError(
                "storage='device' is for PyTorch. In Keras, rows are on the 'host' or gp.OnDisk."
            )
        resolved.store.ensure_seed(draw_seed)
        self.dim = resolved.dim
        self.padding_id = padding_of_kind(padding_id, resolved.store.options.kind)
        self.max_norm = max_norm
        with keras.name_scope(self.name):
            anchor = Anchor.of(resolved)
        trainable = anchor.trainable
        anchor.trainable = True  # Keras could never unfreeze a weight that it was given frozen.
        self.embeddings = anchor
        anchor.trainable = trainable and self.trainable
        self.table_state = anchor.link.state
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
        self.live_tables = LiveTables([anchor])
        self.static_rows: Any = None  # Set by to_static.
        anchor.link.readers[self] = None

    @property
    def table(self) -> AnyTable:
        """The store of rows: a `Table`, `ShardedTable` or `RedisTable`."""
        return cast(AnyTable, self.embeddings.link.table)

    @classmethod
    def from_pretrained(
        cls, matrix: ArrayLike, ids: keys.Ids | None = None, *, freeze: bool = True, **options: Any
    ) -> Self:
        """A layer that starts with these rows, for ``ids`` or else for 0, 1, 2 and so on.

        It does not train unless ``freeze`` is false. ``options`` are the layer's other arguments.
        """
        return pretrained(cls, matrix, ids, {"trainable": not freeze, **options})

    @plain_python
    def all_rows(self) -> tuple[Tensor, Tensor]:
        """``table.keys()``, and what the layer reads for them: its weight as a matrix.

        The rows carry a gradient, at a cost that follows the table's size. A graph reads them
        whenever it runs. The padding is left out, unless `convert` made the layer.

        Example:
            >>> layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [9, 4])
            >>> ids, rows = layer.all_rows()
            >>> ids.numpy().tolist(), rows.numpy().tolist()
            ([4, 9], [[2.0], [1.0]])
        """
        ids, rows = (self.static_rows or retrieval).all_rows(self)
        return ids, tf.cast(rows, self.compute_dtype)

    @plain_python
    def top_k(self, queries: Tensor, k: int, *, exclude: Tensor = None) -> tuple[Tensor, Tensor]:
        """The ``k`` highest dot products of each query with a row, and those rows' ids.

        The table is not copied. The scores carry a gradient, to the queries and the rows.

        Args:
            queries: ``[..., dim]``. Both results are ``[..., k]``, the best first.
            k: If the table has fewer rows, it is their number.
            exclude: Ids that score minus infinity: flat for all queries, or a list for each.

        Example:
            >>> layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0], [3.0]], [7, 8, 9])
            >>> scores, ids = layer.top_k([[10.0]], 2, exclude=[[8]])
            >>> scores.numpy().tolist(), ids.numpy().tolist()
            ([[30.0, 10.0]], [[9, 7]])
        """
        retrieval.refuse_symbolic(self.name, queries, exclude)
        queries = tf.convert_to_tensor(queries)
        matrix = retrieval.as_matrix(queries, self.dim, k)
        scores, ids = (self.static_rows or retrieval).top_k(self, matrix, int(k), exclude)
        scores = tf.cast(retrieval.like_queries(scores, queries), self.compute_dtype)
        return scores, retrieval.like_queries(ids, queries)

    @plain_python
    def sample(self, n: Tensor, *, by: str = "uniform") -> Tensor:
        """``n`` of the ids that have rows, drawn with replacement, and anew in each run of a graph.

        It follows ``keras.utils.set_random_seed``. ``by="frequency"`` draws by the scores of
        ``eviction="lfu"``, at a cost that follows the table's size. The padding is never drawn.

        Example:
            >>> gk.DynamicEmbedding.from_pretrained([[1.0]], [7]).sample(3).numpy().tolist()
            [7, 7, 7]
        """
        if self.static_rows is not None:
            raise RuntimeError("A static layer is for serving. Draw negatives from the live layer.")
        return retrieval.sample(self, n, by)

    # For the layers that have this one as a field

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

    def ids_in(self, given: Any, *, of_frame: bool = False, lists: bool = False) -> GivenIds:
        """Convert a container of this table's ids: see `FieldReader.ids`.

        :meta private:
        """
        return self.reader().ids(given, of_frame=of_frame, lists=lists)

    def reader(self) -> FieldReader:
        """:meta private:"""
        return FieldReader(self.schema(), self.embeddings.store.space, self._symbolic_input)

    def note_symbolic(self, ids: keras.KerasTensor, *, of_frame: bool = False) -> None:
        """Check the ids of a functional model, and note their form for its later calls.

        :meta private:
        """
        inputs.check_symbolic(self.name, ids.dtype, of_frame=of_frame)
        self._symbolic_input = SymbolicInput(quirks.is_model_input(ids), ids.ragged)

    # Keras's own

    def get_config(self) -> Json:
        if self.static_rows is not None:
            raise ValueError(
                "A static model is for export(). Save the model that it was made from instead."
            )
        return {
            **super().get_config(),
            "dim": self.dim,
            "table": self.embeddings.link.serialized(self.name),
            "padding_id": inputs.plain(self.padding_id),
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

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        if save_type != "savedmodel":
            return super()._trackable_children(save_type, **kwargs)
        if self.static_rows is None:
            raise no_export(self.name)
        children = {"static_rows": self.static_rows}
        if self.default_row is not None:
            children["default_row"] = self.default_row
        return children
