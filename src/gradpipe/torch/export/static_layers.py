"""The static copies of the public layers: the one layer, on rows that are stock tensors.

Plain tensors of ids stay tensors, so that exporters can follow them. Other inputs are read as a
live layer reads them, and then become tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from gradpipe.ids import frames
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, naming, refusal
from gradpipe.ids.reading import column_of, parse
from gradpipe.layers.fields import place_of_field
from gradpipe.layers.inputs import TensorIds, check_dense_shape
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output
from gradpipe.layers.ops import Bags, Barred
from gradpipe.layers.retrieval import check_top_k
from gradpipe.layers.schema import column_slices, schema_of_fields, settings_of
from gradpipe.layers.static import StaticSource
from gradpipe.saving.schema import Schema
from gradpipe.torch.embeddings import inputs
from gradpipe.torch.embeddings.features import DynamicFeatures
from gradpipe.torch.embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag
from gradpipe.torch.embeddings.ops import OPS, TorchOps, limit_norm
from gradpipe.torch.embeddings.retrieval import exclusions_of
from gradpipe.torch.older import is_exporting
from gradpipe.torch.quirks import is_onnx_export
from gradpipe.torch.training.backend import dtype_name

from .scripting import flat_bags, scriptable
from .serving import Served, holds_tensors, is_traced, settings_of_static
from .static_rows import StaticRows, json_tensor
from .static_schema import StaticLayer

_PADDING = "padding_string"
_UNKNOWN_STRING = -1
_PADDING_STRING = -2
torch.fx.wrap("flat_bags")  # It asks which arguments are given, which a proxy cannot say.


def _is_plain(ids: object) -> bool:
    return isinstance(ids, Proxy) or (isinstance(ids, Tensor) and not ids.is_nested)


def _is_recorded() -> bool:
    return is_exporting() or torch.jit.is_tracing()


def _checked(ids: Tensor) -> Tensor:
    if not isinstance(ids, Proxy) and ids.is_floating_point():
        raise refusal(dtype_name(ids.dtype))
    return ids


def _rows_as_bags(ids: Tensor) -> TensorIds:
    return TensorIds(_checked(ids).reshape(-1), None, Bags(None, ids.shape))


def _look_up(
    schemas: Sequence[FieldSchema], fields: Sequence[Any], output: Output, given: LayerInput
) -> Any:
    ops = TorchOps(is_onnx_export())
    tables = [field.table for field in fields]
    default_rows = [field._buffers.get("default_row") for field in fields]
    return Layer(schemas, output).look_up(given, StaticSource(tables, default_rows, ops), ops)


class StaticEmbedding(StaticLayer):
    """A `DynamicEmbedding` in evaluation, frozen.

    Attributes:
        padding: The int64 that stands for ``padding_id`` among ids that are tensors.
    """

    combiner: str | None = None
    padding_id: Id | None = None
    kind: str | None = None  # The declared one.
    separator: str | None = None
    max_len: int | None = None
    keeps_padding_row = False
    _padded: tuple[object, dict[Any, int]] | None = None  # The table's vocabulary, and this one.

    def __init__(self, layer: DynamicEmbedding | DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__()
        self.table = table
        self.kind = layer.table.store.options.kind
        self.separator = layer.separator
        self.max_len = layer.max_len
        self.max_norm = layer.max_norm
        self.dim = self.embedding_dim = layer.dim
        self.padding_id = layer.skipped_id
        self.keeps_padding_row = layer.keeps_padding_row
        if layer.keeps_padding_row:  # A converted model's code may ask for these.
            self.padding_idx = layer.padding_id
            self.num_embeddings = layer.num_embeddings
        self.padding: int | None = None
        if isinstance(self.padding_id, str | bytes):
            self.padding = _PADDING_STRING
        elif self.padding_id is not None:
            self.padding = int(parse(self.padding_id).keys[0])
        default_row = layer._parameters.get("default_row")
        if default_row is not None:
            self.register_buffer("default_row", default_row.detach().clone())
        self._record_padding()

    @property
    def unranked_id(self) -> Id | None:
        return self.padding_idx if self.keeps_padding_row else self.padding_id

    def __prepare_scriptable__(self) -> nn.Module:
        return scriptable(self, "ids" if self.combiner is None else "bags")

    def _record_padding(self) -> None:
        if isinstance(self.padding_id, str | bytes):
            self.register_buffer(_PADDING, json_tensor(self.padding_id).to(self.table.ids.device))

    @property
    def vocabulary(self) -> dict[Any, int] | None:
        """For a table of strings, each string's number; otherwise None.

        For export, look strings up in it first, with -1 for an unknown one. The padding string
        is -2.
        """
        of_table = self.table.vocabulary
        if not isinstance(self.padding_id, str | bytes):
            return of_table
        if self._padded is None or self._padded[0] is not of_table:
            self._padded = of_table, {**(of_table or {}), self.padding_id: _PADDING_STRING}
        return self._padded[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_padded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take a pickle. Earlier ones have a vocabulary here, and the first have no padding_id."""
        earlier = state.pop("vocabulary", None) or {}
        super().__setstate__(state)
        for text, number in earlier.items():
            if number == _PADDING_STRING:
                self.padding_id = text
                self._record_padding()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Keep the padding, which is a setting. It is saved only for serving without gradpipe."""
        if _PADDING in self._buffers:
            state[prefix + _PADDING] = self._buffers[_PADDING]
        super()._load_from_state_dict(state, prefix, *rest)

    def all_rows(self) -> tuple[Tensor | ndarray, Tensor]:
        """As `DynamicEmbedding.all_rows`. An exported model gives the numbers of strings."""
        table = self.table
        spans = table.listed_spans(None if self.keeps_padding_row else self.unranked_id)
        positions = torch.cat([torch.arange(*span, device=table.ids.device) for span in spans])
        return self._ids_at(positions), limit_norm(table.rows_at(positions, OPS), self.max_norm)

    def top_k(self, queries: Any, k: int, *, exclude: Any = None) -> tuple[Tensor, Any]:
        """As `DynamicEmbedding.top_k`. An exported model gives the numbers of strings."""
        table = self.table
        ops = TorchOps(is_onnx_export())
        rows = limit_norm(table.matrix(ops), self.max_norm)
        queries = (queries if _is_plain(queries) else torch.as_tensor(queries)).to(rows)
        if not isinstance(queries, Proxy):
            check_top_k(queries.shape, self.dim, k)
        scores = queries.reshape(-1, self.dim) @ rows.T
        barred = [] if exclude is None else [self._barred(exclude, scores.shape[0], ops)]
        padding = table.position_of(self.unranked_id)
        if padding is not None:
            barred.append(Barred(torch.arange(padding, padding + 1, device=rows.device)))
        k = min(k, table.count - (padding is not None))
        scores, positions = ops.top_k(scores, k, barred)
        shape = queries.shape[:-1] + (k,)  # noqa: RUF005
        return scores.reshape(shape), self._ids_at(positions.reshape(shape))

    def _barred(self, exclude: Any, queries: int, ops: TorchOps) -> Barred:
        table = self.table
        device = table.ids.device
        if _is_plain(exclude):
            columns = table.find(_checked(exclude), ops)
            if not isinstance(exclude, Proxy) and exclude.dim() < 2:
                return Barred(columns.reshape(-1))
            rows = torch.arange(queries, device=device).unsqueeze(1)
            return Barred(columns.reshape(queries, columns.shape[-1]), rows)
        column, query_numbers = exclusions_of(exclude, queries, self.kind)
        ids = self.as_tensors(column)
        columns = table.find(ids.values, ops)
        if ids.present is not None:
            columns = torch.where(ids.present, columns, table.count)
        if query_numbers is None:
            return Barred(columns)
        return Barred(columns, torch.from_numpy(query_numbers).to(device))

    def _ids_at(self, positions: Tensor) -> Tensor | ndarray:
        table = self.table
        if table.vocabulary is None or isinstance(positions, Proxy) or _is_recorded():
            ids = OPS.take(table.ids, positions.reshape(-1)).reshape(positions.shape)
            return ids.view(torch.uint64) if table.kind == "uint64" else ids
        return table.strings_at(positions)

    def sample(self, n: int, *, by: str = "uniform") -> NoReturn:
        raise RuntimeError("A static layer is for serving. Draw negatives from the live layer.")

    def _number(self, text: str | bytes) -> int:
        """Find a string's number. The vocabulary has it as text, or as bytes if it was given so."""
        vocabulary = self.vocabulary or {}
        key = text.encode() if isinstance(text, str) else text
        if key in vocabulary:
            return vocabulary[key]
        with contextlib.suppress(UnicodeDecodeError):
            return vocabulary.get(key.decode(), _UNKNOWN_STRING)
        return _UNKNOWN_STRING

    def schema(self, name: str) -> FieldSchema:
        has_default_row = "default_row" in self._buffers
        return FieldSchema(
            name,
            self.dim,
            self.combiner,
            self.padding,
            self.max_norm,
            has_default_row,
            self.kind,
            self.separator,
            self.max_len,
        )

    def saved_schema(self) -> Schema:
        return {"": settings_of(self.schema("")._replace(padding_id=self.padding_id))}

    def as_tensors(self, column: Column) -> TensorIds:
        """Turn what a live layer would take into tensors, with numbers for strings."""
        device = self.table.ids.device
        column = self.table.converted(column, self.kind)
        values = column.values
        if column.strings is not None:
            values = np.zeros_like(values)
            values[column.mask] = [self._number(key) for key in column.keys()]  # noqa: SIM118
        ids = torch.tensor(values, device=device).reshape(column.shape)
        if column.kind == "uint64":
            ids = ids.view(torch.uint64)
        present = None
        if column.present is not None:
            present = torch.tensor(column.present, device=device).reshape(column.shape)
        if column.offsets is None:
            return TensorIds(ids, present)
        return TensorIds(ids, present, Bags(torch.tensor(column.offsets[:-1], device=device)))

    def _look_up(self, given: LayerInput) -> Tensor:
        return _look_up([self.schema(type(self).__name__)], [self], "concat", given)

    def _look_up_columns(self, given: LayerInput) -> Tensor:
        return self._look_up(given._replace(ids=[self.as_tensors(column_of(given.ids[0]))]))

    def forward(self, ids: Tensor) -> Tensor:
        if _is_plain(ids):
            return self._look_up(LayerInput([TensorIds(_checked(ids))], {}, {}))
        return self._look_up_columns(inputs.for_embedding(ids, self.kind))


class StaticEmbeddingBag(StaticEmbedding):
    """A `DynamicEmbeddingBag` in evaluation, frozen. It takes ``[bags, n]``, or ids and offsets."""

    def __init__(self, layer: DynamicEmbeddingBag, table: StaticRows) -> None:
        super().__init__(layer, table)
        self.combiner = layer.combiner
        self.include_last_offset = layer.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not _is_plain(input):
            given = inputs.for_bag(
                input, offsets, per_sample_weights, self.include_last_offset, self.kind
            )
            return self._look_up_columns(given)
        if isinstance(input, Proxy):
            flat = flat_bags(input, offsets, per_sample_weights, self.include_last_offset)
            ids = TensorIds(flat[0], None, Bags(flat[1]))
            per_sample_weights = flat[2]
        elif offsets is None:
            ids = _rows_as_bags(input)
        else:
            starts = offsets[:-1] if self.include_last_offset else offsets
            ids = TensorIds(_checked(input).reshape(-1), None, Bags(starts.long()))
        weights = {} if per_sample_weights is None else {0: per_sample_weights.reshape(-1)}
        return self._look_up(LayerInput([ids], weights, {}))


class _StaticFields(StaticLayer):
    _serving: tuple[object, Served | None] | None = None  # With the settings that it was made for.

    def __init__(self, layer: Any, layers: dict[str, Any]) -> None:
        super().__init__()
        self.fields = tuple(layers)
        self.layers = nn.ModuleList(layers.values())
        self.dim = self.embedding_dim = layer.dim

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("fields", ()) and name != "layers":
            return self.layers[self.fields.index(name)]
        return super().__getattr__(name)

    @property
    def vocabularies(self) -> dict[str, dict[Any, int] | None]:
        """Each field's `StaticEmbedding.vocabulary`."""
        return {name: layer.vocabulary for name, layer in self._by_name().items()}

    def _served(self, columns: Iterable[object], output: Output) -> Served | None:
        """Give what reads these columns by the kernels, unless they need stock operations."""
        if is_traced() or any(map(holds_tensors, set(map(type, columns)))):
            return None
        layers = list(self._modules["layers"]._modules.values())  # type: ignore[union-attr]
        settings = output, settings_of_static(layers)
        if self._serving is None or self._serving[0] != settings:
            self._serving = settings, Served.of(self.fields, layers, output)
        return self._serving[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_serving": None}

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(self.fields, self.layers, strict=True))

    def _schemas(self) -> list[FieldSchema]:
        return [layer.schema(name) for name, layer in self._by_name().items()]

    def saved_schema(self) -> Schema:
        layers = self._by_name()
        settings = {name: layer.saved_schema()[""] for name, layer in layers.items()}
        tables = [layer.table for layer in layers.values()]
        output = vars(self).get("output", "stack")
        weighted = vars(self).get("weighted_by", ())
        return schema_of_fields(settings, tables, output, weighted, saved_by_place=True)

    def all_rows(self, field: str) -> tuple[Tensor | ndarray, Tensor]:
        return self._layer_of(field).all_rows()

    def top_k(self, field: str, queries: Any, k: int, *, exclude: Any = None) -> Any:
        return self._layer_of(field).top_k(queries, k, exclude=exclude)

    def sample(self, field: str, n: int, *, by: str = "uniform") -> Any:
        return self._layer_of(field).sample(n, by=by)

    def _layer_of(self, field: str) -> Any:
        return self.layers[place_of_field(field, self.fields)]


class StaticEmbeddingCollection(_StaticFields):
    """A `DynamicEmbeddingCollection` in evaluation, frozen."""

    def __prepare_scriptable__(self) -> nn.Module:
        return scriptable(self, "ids")

    def forward(self, ids: Tensor | Mapping[str, Tensor]) -> Tensor:
        is_matrix = isinstance(ids, (Tensor, Proxy))  # PyTorch 2.6 cannot compile a union.
        named = None if is_matrix else inputs.named_columns(ids, self.fields)
        if named is not None and (served := self._served(named, "stack")):
            name = type(self).__name__
            return served.look_up(inputs.for_collection(ids, self.fields, served.layer.kinds, name))
        layers: list[Any] = list(self.layers)
        columns: Any = named
        if isinstance(ids, Proxy):
            matrix = ids.unflatten(-1, (len(layers), 1))  # It fails for another number of columns.
            columns = [matrix.select(-2, number).squeeze(-1) for number in range(len(layers))]
        elif isinstance(ids, Tensor):
            frames.check_matrix_shape(ids.shape, self.fields)
            columns = ids.unbind(-1)
        elif named is None:
            columns = frames.fields_first(ids, self.fields)
        by_field = []
        for layer, column in zip(layers, columns, strict=True):
            if _is_plain(column):
                by_field.append(TensorIds(_checked(column)))
            else:
                by_field.append(
                    layer.as_tensors(column_of(column, of_frame=named is not None, kind=layer.kind))
                )
        return _look_up(self._schemas(), layers, "stack", LayerInput(by_field, {}, {}))


class StaticFeatures(_StaticFields):
    """A `DynamicFeatures` in evaluation, frozen. For export, it takes a dict of tensors."""

    def __init__(self, layer: DynamicFeatures, layers: dict[str, Any]) -> None:
        super().__init__(layer, layers)
        self.output = layer.output
        self.weighted_by = dict(layer.weighted_by)

    def __prepare_scriptable__(self) -> nn.Module:
        return scriptable(self, "frame")

    def _columns(
        self, frame: Any, schemas: Sequence[FieldSchema], weighted: Mapping[str, str]
    ) -> Any:
        names = [*(field.name for field in schemas), *weighted.values()]
        is_plain_dict = type(frame) is dict and all(_is_plain(frame.get(name)) for name in names)
        if is_plain_dict or isinstance(frame, Proxy):
            return {name: frame[name] for name in names}
        return inputs.frame_columns(frame, schemas, weighted, type(self).__name__)

    @property
    def slices(self) -> dict[str, slice]:
        return column_slices({name: layer.dim for name, layer in self._by_name().items()})

    def masks(self, frame: Any) -> dict[str, Tensor]:
        """As `DynamicFeatures.masks`."""
        layers = {name: layer for name, layer in self._by_name().items() if layer.max_len}
        schemas = [layer.schema(name) for name, layer in layers.items()]
        columns = self._columns(frame, schemas, {})
        masks = {}
        for name, layer in layers.items():
            with naming(name):
                masks[name] = _mask_of(self._read(layer, name, columns[name], None).ids)
        return masks

    def _read(self, layer: StaticEmbedding, name: str, column: Any, weights: Any) -> _FieldTensors:
        field = layer.schema(name)
        as_dict = self.output == "dict"
        if _is_plain(column):
            if weights is not None:
                weights = (weights if _is_plain(weights) else torch.as_tensor(weights)).reshape(-1)
            return _FieldTensors(_fitted_tensor(column, field, as_dict), weights, None)
        field = field._replace(padding_id=layer.padding_id)
        found = inputs.field_input(column, weights, field, as_dict)
        return _FieldTensors(layer.as_tensors(found.ids), found.weights, found.offsets)

    def forward(self, frame: Any) -> Any:
        columns = frame.values() if isinstance(frame, Mapping) else [frame]
        if served := self._served(columns, self.output):
            name = type(self).__name__
            return served.look_up(inputs.for_features(frame, served.layer, self.weighted_by, name))
        return self._by_stock_operations(frame)

    def _by_stock_operations(self, frame: Any) -> Any:
        layers: list[Any] = list(self.layers)
        schemas = self._schemas()
        columns = self._columns(frame, schemas, self.weighted_by)
        ids = []
        weights_by_field = {}
        sequences = {}
        masks = {}
        for number, field in enumerate(schemas):
            name = field.name
            weights = columns[self.weighted_by[name]] if name in self.weighted_by else None
            with naming(name):
                found = self._read(layers[number], name, columns[name], weights)
            ids.append(found.ids)
            if found.weights is not None:
                weights_by_field[number] = found.weights
            if found.offsets is not None:
                sequences[number] = found.offsets
            if field.max_len is not None and field.has_default_row:
                masks[number] = _mask_of(found.ids)
        given = LayerInput(ids, weights_by_field, inputs.with_shared_offsets(sequences), masks)
        return _look_up(schemas, layers, self.output, given)


class _FieldTensors(NamedTuple):
    """One field of a frame. It has ``offsets`` if it is a jagged sequence."""

    ids: TensorIds
    weights: Tensor | None
    offsets: Tensor | None


def _mask_of(ids: TensorIds) -> Tensor:
    return torch.ones_like(ids.values, dtype=torch.bool) if ids.present is None else ids.present


def _last_ids(ids: Tensor, field: FieldSchema, count: int) -> TensorIds:
    """Do to ``[batch, n]`` ids what `Column.last_of_each` does to lists."""
    ops = TorchOps(is_onnx_export())
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if field.padding_id is not None:
        is_real = ~ops.is_padding(ids, field.padding_id)
    is_real = torch.cat([is_real, is_real.new_zeros((ids.shape[0], count))], 1)
    places_after = torch.arange(is_real.shape[1], device=ids.device) + 1
    ends = (places_after * is_real).amax(1, keepdim=True)
    places = (ends - count).clamp(min=0) + torch.arange(count, device=ids.device)
    values = functional.pad(ops.as_int64(ids), (0, count)).gather(1, places)
    return TensorIds(values.to(ids.dtype), is_real.gather(1, places))


def _fitted_tensor(ids: Tensor, field: FieldSchema, as_dict: bool) -> TensorIds:
    """Do to a tensor what `gradpipe.layers.inputs.fitted` does to a column."""
    if not isinstance(ids, Proxy):
        check_dense_shape(ids.shape, field, as_dict)
    matrix = _checked(ids).unsqueeze(-1).flatten(1)  # A proxy's rank is not known.
    if field.max_len is not None:
        return _last_ids(matrix, field, field.max_len)
    if field.combiner is not None:
        return _rows_as_bags(matrix)
    return TensorIds(ids if as_dict else ids.reshape(ids.shape[0]))
