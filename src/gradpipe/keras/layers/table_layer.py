"""What the layers with a table share on JAX and PyTorch."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops
from numpy import ndarray

from gradpipe.ids import encoded
from gradpipe.ids.column import Column
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import column_of
from gradpipe.keras.anchor import Anchor
from gradpipe.keras.backends.adapter import several_devices
from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras.layers.lookup import OPS, LiveSource, LiveTables
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.table_layer import BaseIdLayer, BaseTableLayer
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.layers import retrieval
from gradpipe.layers.inputs import TensorIds
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output, Source
from gradpipe.layers.ops import Bags
from gradpipe.layers.retrieval import Catalog
from gradpipe.layers.static import StaticSource
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.table import AnyTable


class IdLayer(BaseIdLayer):
    def _connect(self, fields: Sequence[Any]) -> None:
        self.supports_jit = BACKEND.can_compile
        self.live_tables = LiveTables([field.embeddings for field in fields])

    def _look_up(
        self,
        fields: Sequence[Any],
        output: Output,
        ids: Sequence[Tensor],
        weights: Mapping[int, Tensor],
        training: bool | None,
    ) -> Any:
        """Run the one layer on encoded ids, of which a bag field has ``[bags, n, bytes]``."""
        schemas = [field.schema() for field in fields]
        default_rows = [field.default_row for field in fields]
        source: Source
        if fields[0].static_rows is None:
            source = LiveSource(self.live_tables, default_rows, training)
        else:
            source = StaticSource([field.static_rows for field in fields], default_rows, OPS)
        result = Layer(schemas, output).look_up(_as_input(schemas, ids, weights), source, OPS)
        if output == "dict":
            return {name: ops.cast(rows, self.compute_dtype) for name, rows in result.items()}
        return ops.cast(result, self.compute_dtype)


def _as_input(
    fields: Sequence[FieldSchema], all_ids: Sequence[Tensor], given_weights: Mapping[int, Tensor]
) -> LayerInput:
    by_field = []
    weights = {}
    sequences = {}
    masks = {}
    for number, (field, given) in enumerate(zip(fields, all_ids, strict=True)):
        ids = ops.convert_to_tensor(given)
        shape = tuple(ids.shape[:-1])
        flat = ops.reshape(ids, (math.prod(shape), ids.shape[-1]))
        bags = None if field.combiner is None else Bags(None, shape)
        by_field.append(TensorIds(flat, id_bytes.is_present(flat), bags))
        if number in given_weights:
            weights[number] = _flat_weights(field.name, given_weights[number], shape)
        if bags is not None and field.has_default_row:  # Its missing values count.
            weights[number] = weights.get(number, 1.0) * ops.cast(
                id_bytes.is_element(flat), "float32"
            )
        if bags is None and len(shape) != 1:
            sequences[number] = shape
        if bags is None and len(shape) > 1 and field.has_default_row:
            masks[number] = (id_bytes.is_present if field.max_len else id_bytes.is_element)(ids)
    return LayerInput(by_field, weights, sequences, masks)


def _flat_weights(name: str, given: Tensor, shape: tuple[int, ...]) -> Tensor:
    weights = ops.cast(given, "float32")
    if math.prod(weights.shape) != math.prod(shape):
        raise ValueError(
            f"{name}: weights have shape {tuple(weights.shape)}, but ids have {shape}. Pass one "
            "weight for each id."
        )
    return ops.reshape(weights, (math.prod(shape),))


class TableLayer(IdLayer, BaseTableLayer[AnyTable]):
    def _anchor_for(self, table: BaseTable) -> Anchor:
        if table.store.peers is not None:
            raise several_devices()
        table.store.ensure_seed(partial(random.getrandbits, 62))
        return Anchor.of(table)

    @property
    def table(self) -> AnyTable:
        """The store of rows: a `Table` or a `RedisTable`."""
        BACKEND.finish()
        return super().table

    def read_column(self, given: Any) -> Column:
        """:meta private:"""
        store = self.embeddings.store
        id_bytes.refuse_plain_tensor(given)
        column = column_of(given, allow_lists=True, kind=store.options.kind)
        return id_bytes.in_tables_kind(column, store.space)

    def tensors(self, ids: Any) -> Tensor:
        """Ids as bytes that Keras cannot change, for ``fit``. Lists are filled up to one length."""
        if id_bytes.is_encoded(ids):
            return ids
        with naming(self.name):
            column = self.read_column(ids)
        return encoded.encode(encoded.padded(column, round_up=self.combiner is not None))

    def inputs(self, ids: Any) -> keras.KerasTensor:
        """A ``keras.Input`` for what `tensors` gives."""
        array = self.tensors(ids)
        sizes = (None,) * (array.ndim - 1) if self.combiner else (*array.shape[1:-1], None)
        return keras.Input(sizes, dtype="uint8")

    # Retrieval. Its results have shapes that follow the table, so no graph can hold it.

    def _catalog(self, method: str) -> Catalog:
        if self.static_rows is not None or BACKEND.is_traced(
            [self.embeddings.value, ops.zeros(())]
        ):
            raise RuntimeError(
                f"On {keras.backend.backend()}, {method} works only on a live layer, outside of "
                "compiled functions. Call it there, and pass its ids in through layer.tensors()."
            )
        return Catalog(self.table.store, self.padding_id, self.max_norm)

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Read a row for each encoded id, whatever the layer does with bags and padding."""
        field = FieldSchema(self.name, self.dim, None, None, self.max_norm, False)
        source: Source = LiveSource(self.live_tables, [None], None)
        if self.static_rows is not None:
            source = StaticSource([self.static_rows], [None], OPS)
        rows = Layer([field], "concat").look_up(_as_input([field], [ids], {}), source, OPS)
        return ops.cast(rows, self.compute_dtype)

    def _public(self, keys: ndarray) -> ndarray:
        return self.embeddings.store.space.public(keys.reshape(-1)).reshape(keys.shape)

    def all_rows(self) -> tuple[Tensor, Tensor]:
        """``table.keys()`` in NumPy, and what the layer reads for them, with a gradient."""
        ids = self._public(retrieval.sorted_keys(self._catalog("all_rows")))
        return ids, self._rows_of(self.tensors(ids))

    def top_k(self, queries: Tensor, k: int, *, exclude: Any = None) -> tuple[Tensor, ndarray]:
        """The ``k`` highest dot products of each query with a row, and their ids in NumPy."""
        catalog = self._catalog("top_k")
        queries = ops.cast(queries, "float32")
        retrieval.check_top_k(queries.shape, self.dim, k)
        matrix = BACKEND.to_numpy(ops.stop_gradient(queries)).reshape(-1, self.dim)
        exclusions = None
        if exclude is not None:
            with naming("exclude"):
                exclusions = retrieval.exclusions_of(self.read_column(exclude), len(matrix))
        best = retrieval.top_k(catalog, matrix, k, exclusions, retrieval.product, DEFAULT_THREADS)
        shape = *queries.shape[:-1], best.scores.shape[1]
        ids = self._public(best.keys.reshape(shape))
        scores = ops.convert_to_tensor(best.scores.reshape(shape))
        products = ops.sum(self._rows_of(self.tensors(ids)) * queries[..., None, :], -1)
        change = ops.where(ops.isfinite(scores), products - ops.stop_gradient(products), 0.0)
        return ops.cast(scores + change, self.compute_dtype), ids

    def sample(self, n: int, *, by: str = "uniform") -> ndarray:
        """``n`` of the ids that have rows, in NumPy, under ``keras.utils.set_random_seed``."""
        catalog = self._catalog("sample")
        retrieval.check_sample(catalog, n, by)
        return self._public(retrieval.sample(catalog, int(n), by, random.getrandbits(62)))
