"""A static layer's rows for ids that come as lists or frames, which no exporter has to follow.

The kernels read the layer's own float32 buffers. Only an index is made, at the first such call.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradpipe.engine.matrix import IndexedMatrices, IndexedMatrix
from gradpipe.ids.batch import renumbered
from gradpipe.ids.reading import column_of
from gradpipe.layers import live
from gradpipe.layers.layer import Layer, LayerInput, Output, Part, Rows
from gradpipe.torch.embeddings.default_rows import with_default_rows
from gradpipe.torch.embeddings.ops import OPS
from gradpipe.torch.older import is_exporting
from gradpipe.torch.training.backend import THREADS, fits_kernels, on_host

_OPTIONS_OF = operator.attrgetter("padding_id", "max_norm", "combiner")


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_exporting() or bool(torch._C._get_tracing_state())


def holds_tensors(container: type) -> bool:
    """Say whether its ids may be the numbers of strings, or its weights need a gradient."""
    is_record_of_columns = issubclass(container, tuple) and hasattr(container, "_fields")
    is_torchrecs = hasattr(container, "weights_or_none")
    return issubclass(container, Tensor | torch.fx.Proxy) or is_torchrecs or is_record_of_columns


def settings_of_static(fields: Sequence[Any]) -> object:
    """List all that can change in the static copies of a layer's fields, and in their tables."""
    tables = [field._modules["table"] for field in fields]
    versions = [(table.changes, id(table._buffers["rows"])) for table in tables]
    return tables, versions, list(map(_OPTIONS_OF, fields))


class Served:
    """A layer, and the `gradpipe.layers.layer.Source` that gives it rows by the kernels."""

    has_kernels = True

    def __init__(self, layer: Layer, fields: Sequence[Any]) -> None:
        self.layer = layer
        self._fields = fields
        by_table: dict[Any, IndexedMatrix] = {}
        for field in fields:
            table = field.table
            if table not in by_table:
                by_table[table] = IndexedMatrix(on_host(table.rows), table.keys(), field.kind)
                by_table[table].space.kind = table.kind
        self._buffers = [table.rows for table in by_table]  # So that no other gets their ids.
        self._matrices = [by_table[field.table] for field in fields]
        self._by_part: dict[tuple[int, ...], IndexedMatrices] = {}

    @classmethod
    def of(cls, names: Sequence[Any], fields: Sequence[Any], output: Output) -> Served | None:
        """Give None unless the kernels can read every field."""
        schemas = []
        for name, field in zip(names, fields, strict=True):
            schema = field.schema(name)._replace(padding_id=field.padding_id)
            changes_rows = schema.max_norm is not None or schema.has_default_row
            if not fits_kernels(field.table.rows) or field.table.row_dtype is not None:
                return None
            if schema.combiner is not None and changes_rows:
                return None
            schemas.append(schema)
        return cls(Layer(schemas, output), fields)

    def look_up(self, given: LayerInput) -> Any:
        return self.layer.look_up(given, self, OPS)

    def conditions(self) -> None:
        return None

    def kernels_take(self, weights: Tensor) -> bool:
        return True

    def default_row(self, number: int) -> Tensor | None:
        return self._fields[number]._buffers.get("default_row")

    def read(self, part: Part, given: LayerInput) -> Rows:
        if part.numbers not in self._by_part:
            self._by_part[part.numbers] = IndexedMatrices([self._matrices[n] for n in part.numbers])
        matrices = self._by_part[part.numbers]
        columns = given.ids
        if not part.has_all_fields:
            columns = [column_of(columns[number]) for number in part.numbers]
        weights = renumbered(given.weights, part.numbers) if given.weights else {}
        on_the_host = {place: on_host(vector) for place, vector in weights.items()}
        batch = live.batch_for(part, matrices.spaces, columns, on_the_host, False)
        sums, plan = matrices.read(batch, THREADS)
        examples = (batch.bags,) if part.pools_in_kernels else batch.shape
        rows = torch.from_numpy(sums.reshape(*examples, *part.row_shape))
        if part.defaulted:
            default_rows = [self.default_row(number) for number in range(len(self._fields))]
            rows = with_default_rows(rows, part, plan, matrices.widths, default_rows)
        return Rows(rows)
