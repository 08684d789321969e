"""Looking a frame's rows up, and taking their gradient back to the tables."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np

from gradpipe.engine.plan import Plan
from gradpipe.ids import encoded
from gradpipe.ids.batch import check_examples, renumbered
from gradpipe.ids.frames import ColumnName, columns_by_name
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import column_of, padding_of_kind, weights_of
from gradpipe.ids.together import read_together
from gradpipe.jax.trees import PyTree, refuse_trace
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.layers import live
from gradpipe.layers.array_ops import ArrayOps
from gradpipe.layers.fields import Defaults, Field, check_layer, resolve_features
from gradpipe.layers.inputs import field_column, fitted
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output, Part, Route, Rows
from gradpipe.layers.ops import Bags
from gradpipe.layers.schema import column_slices, schema_of_fields, settings_of
from gradpipe.optim.gradients import RowGradients
from gradpipe.pipeline.entries import TableGradients
from gradpipe.pipeline.host import tables as host_tables
from gradpipe.saving.loader.gate import Gate
from gradpipe.saving.names import field_label
from gradpipe.saving.schema import Schema
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.table import Table

_OPS: Any = ArrayOps(jnp, jnp.astype)
_DEFAULT_ID = np.zeros(1, np.int64)


class _Read(NamedTuple):
    """One part of a lookup. ``rows`` are what the kernels gave."""

    part: Part
    group: StoreGroup
    plan: Plan
    rows: Rows


class Lookup:
    """What `DynamicFeatures.lookup` has read. It names the rows' gradient for `Optimizer.step`.

    Example:
        >>> features = gj.DynamicFeatures({"user": 2})
        >>> x, lookup = features.lookup({"user": ["ann"]})
        >>> table_grads = {lookup: jnp.ones_like(x)}
    """

    def __init__(
        self,
        _reads: Sequence[_Read],
        _defaults: Sequence[Table],
        _output: PyTree,
        _pull_back: Callable[[PyTree], Any],
    ) -> None:
        self._reads = _reads
        self._defaults = _defaults
        self._shapes = jax.tree.map(jnp.shape, _output)
        self._pull_back = _pull_back

    def shares(self, gradient: PyTree) -> list[host_tables.Share]:
        """Sum the gradient of the lookup's output by table and id.

        :meta private:
        """
        shapes = jax.tree.map(jnp.shape, gradient)
        if shapes != self._shapes:
            raise ValueError(
                f"A lookup's gradient has shape {shapes}, but its rows had {self._shapes}. Pass "
                "the gradient with respect to those."
            )
        of_reads, of_defaults = self._pull_back(gradient)
        calls = []
        for (part, group, plan, _), upstream in zip(self._reads, of_reads, strict=True):
            fields = tuple(range(len(part.numbers)))
            calls.append(host_tables.call_gradients(group, plan, upstream, fields, part.defaulted))
        for table, row in zip(self._defaults, of_defaults, strict=True):
            rows = RowGradients.joined((table.dim,), [1], _DEFAULT_ID, np.array(row))
            calls.append(TableGradients(StoreGroup([table.store]), rows))
        return [host_tables.Share(call, np.ones(len(call.group.stores))) for call in calls]


class _Replay:
    """A `gradpipe.layers.layer.Source` of rows that have been read, for JAX to differentiate."""

    has_kernels = True

    def __init__(self, rows: Mapping[Part, Rows], default_rows: Mapping[int, Any]) -> None:
        self._rows = rows
        self._default_rows = default_rows

    def conditions(self) -> None:
        return None

    def kernels_take(self, weights: object) -> bool:
        return True

    def default_row(self, number: int) -> Any:
        return self._default_rows[number]

    def read(self, part: Part, given: LayerInput) -> Rows:
        return self._rows[part]


class DynamicFeatures:
    """Maps a data frame to its fields' rows: any mix of widths, kinds of id, bags and tables.

    Columns are found by name in a dict, a list of records, a pandas or polars frame, or an Arrow
    table or batch. Others are ignored, and missing values read as zeros.

    Args:
        fields: For each column a `gradpipe.Field`, or a width.
        output: ``"concat"`` gives ``[batch, dim]``, the fields in order. ``"dict"`` gives them by
            name, and lets a field without a combiner hold a sequence, filled up with zeros.
        **defaults: A ``dim``, and a layer's and a table's options, for fields that lack their own.

    Example:
        >>> features = gj.DynamicFeatures({"user": 8, "tags": gp.Field(4, combiner="mean")})
        >>> x, lookup = features.lookup({"user": [7, None], "tags": [["jazz", "live"], []]})
        >>> x.shape
        (2, 12)
    """

    def __init__(
        self,
        fields: Mapping[ColumnName, Field | int],
        *,
        output: str = "concat",
        **defaults: Unpack[Defaults],
    ) -> None:
        resolved = resolve_features(fields, output, defaults)
        self._tables = {name: field.table for name, field in resolved.items()}
        self._weighted_by = {
            name: f.weights for name, f in resolved.items() if f.weights is not None
        }
        self._layer = Layer([_schema(*pair) for pair in resolved.items()], cast(Output, output))
        self._group = StoreGroup([table.store for table in self._tables.values()])
        self._defaults: dict[int, Table] = {}  # A default row trains as a table's only row.
        for number, (field, store) in enumerate(
            zip(self._layer.fields, self._group.stores, strict=True)
        ):
            store.ensure_seed(partial(random.getrandbits, 62))
            if field.has_default_row:
                self._defaults[number] = Table(
                    field.dim, initializer=0.0, seed=0, rule=store.options.rule
                )
        self.dim = sum(field.dim for field in self._layer.fields)
        self.gate: Gate | None = None  # A follower's, which each lookup holds open.

    @property
    def tables(self) -> Mapping[ColumnName, Table]:
        """Each field's table."""
        return MappingProxyType(cast(dict[ColumnName, Table], self._tables))

    @property
    def slices(self) -> dict[str, slice]:
        """Each field's columns in the output."""
        return column_slices({field.name: field.dim for field in self._layer.fields})

    def named_stores(self) -> dict[str, Store]:
        """Give the tables, and those of the default rows, by their parameters' names.

        :meta private:
        """
        labels = [field_label(name) for name in self._tables]
        stores = dict(zip(labels, self._group.stores, strict=True))
        return stores | {f"{labels[n]}/default_row": t.store for n, t in self._defaults.items()}

    def saved_schema(self) -> Schema:
        """:meta private:"""
        settings = {field.name: settings_of(field) for field in self._layer.fields}
        tables = list(self._tables.values())
        return schema_of_fields(settings, tables, self._layer.output, self._weighted_by)

    def masks(self, frame: Any) -> dict[ColumnName, jax.Array]:
        """For each field with a ``max_len``, ``[batch, max_len]`` flags that mark the real ids."""
        fields = [field for field in self._layer.fields if field.max_len is not None]
        columns = columns_by_name(frame, [field.name for field in fields])
        masks = {}
        for field in fields:
            with naming(field.name):
                column = fitted(field_column(_on_host(columns[field.name]), field), field, True)
            masks[field.name] = jnp.asarray(column.mask.reshape(column.shape))
        return masks

    def lookup(self, frame: Any, *, training: bool = True) -> tuple[PyTree, Lookup]:
        """The frame's rows as float32, and the `Lookup` under which their gradient is applied.

        Call it outside ``jit``. An id without a row reads as its first value in ``training``, and
        otherwise as zeros.
        """
        refuse_trace("lookup")
        layer = self._layer
        given = self._read_frame(frame)
        parts = layer.parts(given, _Replay({}, {}))
        with self.gate.held_open() if self.gate else contextlib.nullcontext():
            reads = [self._read(part, given, training) for part in parts]
            default_rows = [table.lookup(_DEFAULT_ID)[0] for table in self._defaults.values()]

        def finish(values: Sequence[Any], default_rows: Sequence[Any]) -> PyTree:
            rows = {r.part: r.rows._replace(values=x) for r, x in zip(reads, values, strict=True)}
            source = _Replay(rows, dict(zip(self._defaults, default_rows, strict=True)))
            return layer.look_up(given, source, _OPS)

        values = [jnp.asarray(read.rows.values) for read in reads]
        is_plain = reads[0].part.is_output and not any(f.max_norm for f in layer.fields)
        if is_plain and not default_rows:
            return values[0], Lookup(reads, [], values[0], lambda gradient: ([gradient], []))
        output, pull_back = jax.vjp(finish, values, default_rows)
        return output, Lookup(reads, list(self._defaults.values()), output, pull_back)

    def _read_frame(self, frame: Any) -> LayerInput:
        layer = self._layer
        columns = columns_by_name(frame, [*layer.names, *self._weighted_by.values()])
        together = None if layer.takes_lists else read_together([columns[n] for n in layer.names])
        if together is not None and getattr(together, "ndim", 2) == 2:
            return LayerInput(together, {}, {})
        ids = []
        weights = {}
        sequences = {}
        masks = {}
        for number, field in enumerate(layer.fields):
            with naming(field.name):
                column = field_column(_on_host(columns[field.name]), field)
                if field.name in self._weighted_by:
                    weights[number] = weights_of(
                        _on_host(columns[self._weighted_by[field.name]]), column
                    )
                column = fitted(column, field, layer.output == "dict")
            if field.combiner is not None:
                column = column.rows_as_bags() if column.offsets is None else column
            elif column.offsets is not None or len(column.shape) > 1:
                column, is_element = encoded.padded(column, round_up=False)
                sequences[number] = column.shape
                if field.has_default_row:
                    masks[number] = (column.mask if field.max_len else is_element).reshape(
                        column.shape
                    )
            ids.append(column)
        check_examples(layer.names, [column.examples for column in ids])
        return LayerInput(ids, weights, sequences, masks)

    def _read(self, part: Part, given: LayerInput, training: bool) -> _Read:
        group = self._group.subset(part.numbers)
        columns = (
            given.ids if part.has_all_fields else [column_of(given.ids[n]) for n in part.numbers]
        )
        weights = renumbered(given.weights, part.numbers)
        if part.route is Route.KERNELS:
            batch = live.batch_for(part, group.spaces, columns, weights, training)
            bags = None
        else:  # Its lists are filled up, so that JAX compiles for few shapes.
            ids = encoded.padded(columns[0], round_up=True)
            batch = live.batch_for(part, group.spaces, [ids.column], {}, training)
            counts = np.ones_like(ids.is_element) if batch.kept is None else batch.kept
            if part.defaulted:
                counts = counts | (ids.is_element & ~ids.column.mask)
            factors = encoded.padded_like(weights[0], ids).reshape(-1) if weights else np.float32(1)
            bags = Bags(None, ids.column.shape, factors * counts)
        plan = group.plan(batch, DEFAULT_THREADS)
        values = group.gather(plan, DEFAULT_THREADS)
        unmatched = (
            plan.unmatched(part.defaulted).T.repeat(part.dims, 1) if part.defaulted else None
        )
        return _Read(part, group, plan, Rows(values, unmatched, bags))


def _schema(name: ColumnName, field: Any) -> FieldSchema:
    options = field.layer_options
    if options.get("mask_padding"):
        raise TypeError(
            f"{name}: mask_padding is for Keras. Give the field a max_len, and use masks()."
        )
    padding_id = options.get("padding_id")
    max_norm = options.get("max_norm")
    has_default_row = options.get("default_row", False)
    check_layer(padding_id, max_norm, has_default_row)
    kind = field.table.store.options.kind
    settings = padding_of_kind(padding_id, kind), max_norm, has_default_row, kind
    return FieldSchema(
        name, field.table.dim, field.combiner, *settings, field.separator, field.max_len
    )


def _on_host(column: Any) -> Any:
    """Refuse ids that JAX may have narrowed: without ``jax_enable_x64``, it keeps 32 bits."""
    if not isinstance(column, jax.Array):
        return column
    if column.dtype.kind in "iu" and not jax.config.jax_enable_x64:
        raise TypeError(
            "ids came as a JAX array, which has only 32 bits, so different ids may have become "
            "one. Pass the NumPy array or the frame that it was made from."
        )
    return np.asarray(column)


def stores_of(features: DynamicFeatures | Sequence[DynamicFeatures] | None) -> dict[str, Store]:
    """Name the tables of one or several sets of features."""
    stores: dict[str, Store] = {}
    for each in listed_features(features):
        for name, store in each.named_stores().items():
            if stores.setdefault(name, store) is not store:
                raise ValueError(f"Two fields are named {name!r}, but have two tables. Rename one.")
    return stores


def listed_features(
    features: DynamicFeatures | Sequence[DynamicFeatures] | None,
) -> list[DynamicFeatures]:
    listed = (
        list(features)
        if isinstance(features, list | tuple)
        else [features] * (features is not None)
    )
    if not all(isinstance(each, DynamicFeatures) for each in listed):
        raise TypeError(f"features is {features!r}. Pass a DynamicFeatures, or a list of them.")
    return cast(list[DynamicFeatures], listed)
