"""What TensorFlow's layers with a table share: ids as they come, retrieval, and checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.keras_base.layers.table_layer import BaseIdLayer, BaseTableLayer
from gradpipe.layers.layer import Layer, LayerInput, Output, Source
from gradpipe.layers.static import StaticSource
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.table import AnyTable
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.distributed.peers import StrategyPeers
from gradpipe.tensorflow.graph import Tensor, plain_python
from gradpipe.tensorflow.weights.anchor import Anchor, draw_seed

from . import inputs, retrieval
from .inputs import GivenIds
from .lookup import LiveSource, LiveTables, no_export
from .ops import TensorFlowOps
from .reading import FieldReader, SymbolicInput


class IdLayer(BaseIdLayer):
    live_tables: LiveTables

    def _connect(self, fields: Sequence[Any]) -> None:
        self.live_tables = LiveTables([field.embeddings for field in fields])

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


class TableLayer(IdLayer, BaseTableLayer[AnyTable]):
    _symbolic_input = SymbolicInput()

    def _anchor_for(self, table: BaseTable) -> Anchor:
        if not isinstance(table.store.peers, StrategyPeers | None):
            raise TypeError("That ShardedTable is PyTorch's. Use gradpipe.tensorflow.ShardedTable.")
        table.store.ensure_seed(draw_seed)
        return Anchor.of(table)

    def _connect(self, fields: Sequence[Any]) -> None:
        super()._connect(fields)
        self.table_state = self.embeddings.link.state

    def tensors(self, ids: Any) -> Tensor:
        """Ids as a tensor for ``fit``. On JAX and PyTorch, only these reach the layer whole."""
        given = self.ids_in(ids, lists=True)
        if given.present is not None:
            raise ValueError(f"{self.name}: a tensor has no missing values. Use DynamicFeatures.")
        return given.tensor

    def inputs(self, ids: Any) -> keras.KerasTensor:
        """A ``keras.Input`` for what `tensors` gives."""
        return inputs.declared(self.tensors(ids))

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

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        if save_type != "savedmodel":
            return super()._trackable_children(save_type, **kwargs)
        if self.static_rows is None:
            raise no_export(self.name)
        children = {"static_rows": self.static_rows}
        if self.default_row is not None:
            children["default_row"] = self.default_row
        return children
