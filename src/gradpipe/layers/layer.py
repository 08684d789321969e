"""The one embedding layer, with no framework in it.

A layer is a set of fields. For a call, it picks each field's `Route`, asks a `Source` for the
rows, and finishes them with a front end's `TensorOps`:

    route -> read -> default rows -> norm limits -> pooling -> one output

The public layers only translate their arguments into a `LayerInput`. A live layer and its static
copy differ only in their source.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from gradpipe.ids.frames import ColumnName
from gradpipe.ids.keys import Id

from .ops import Bags, Tensor, TensorOps
from .pooling import pool

# The fields side by side as [..., total width], stacked as [..., fields, dim], or by name.
Output = Literal["concat", "stack", "dict"]


class FieldSchema(NamedTuple):
    """All that a field's output depends on, beside its ids and its rows."""

    name: ColumnName
    dim: int
    combiner: str | None
    padding_id: Id | None
    max_norm: float | None
    has_default_row: bool
    kind: str | None = None
    separator: str | None = None
    max_len: int | None = None

    @property
    def takes_lists(self) -> bool:
        """Whether the field itself declares that each example is a list."""
        return (self.combiner, self.separator, self.max_len) != (None, None, None)


class LayerInput(NamedTuple):
    """The arguments of one call. Fields go by their numbers.

    Attributes:
        ids: Each field's ids, in the form that the source takes.
        weights: For each field whose bags have weights, a vector of those.
        sequences: The fields that give a row for each of an example's ids. Each has the structure
            that `TensorOps.unflatten` gives back to its rows.
        masks: For each field with a ``max_len`` and a default row, which of its ids are real.
    """

    ids: Any
    weights: Mapping[int, Tensor]
    sequences: Mapping[int, Any]
    masks: Mapping[int, Tensor] = {}


class Route(enum.Enum):
    KERNELS = "The kernels gather the rows and pool any bags, for many fields at once."
    STOCK = "The source gives the rows of one field's ids, and stock operations pool any bags."


class Rows(NamedTuple):
    """What a source has read for a `Part`.

    Attributes:
        values: ``[..., *part.row_shape]``. Padding and missing values read as zeros.
        unmatched: Which of the values a default row replaces, if that is still to be done.
        bags: How to pool the values, if that is still to be done.
    """

    values: Tensor
    unmatched: Tensor = None
    bags: Bags | None = None


class Part:
    """Some fields of a layer that are read together. Within a part, each field has a *place*.

    Attributes:
        numbers: Each field's number in the layer.
        combiners: What the kernels do with each field's bags. A single id is a bag to sum.
        defaulted: The places of the fields that have a default row.
        is_output: Whether its rows become the layer's whole output, without being split.
        row_shape: The shape of what is read for one example.
    """

    def __init__(self, layer: Layer, numbers: tuple[int, ...], route: Route) -> None:
        fields = [layer.fields[number] for number in numbers]
        self.numbers = numbers
        self.route = route
        self.fields = fields
        self.names = [field.name for field in fields]
        self.dims = [field.dim for field in fields]
        self.paddings = [field.padding_id for field in fields]
        self.defaulted = [place for place, field in enumerate(fields) if field.has_default_row]
        pooled = [field.combiner if route is Route.KERNELS else None for field in fields]
        self.combiners = [combiner or "sum" for combiner in pooled]
        self.pools_in_kernels = any(combiner is not None for combiner in pooled)
        self.has_all_fields = len(fields) == len(layer.fields)
        self.is_output = self.has_all_fields and self._stays_whole(layer.output)
        if self.is_output and layer.output == "stack":
            self.row_shape: tuple[int, ...] = len(fields), fields[0].dim
        else:
            self.row_shape = (sum(self.dims),)

    def _stays_whole(self, output: Output) -> bool:
        """Say whether this output can be had without a look at each field's columns."""
        limits = [field.max_norm for field in self.fields]
        if output == "stack":
            return self.route is Route.KERNELS and all(limit == limits[0] for limit in limits)
        return output == "concat" and (len(limits) == 1 or all(limit is None for limit in limits))


class Source(Protocol):
    """Where a layer's rows come from: its live tables, or static copies of them.

    Attributes:
        has_kernels: Whether it can take `Route.KERNELS`.
    """

    has_kernels: bool

    def conditions(self) -> tuple[Hashable, ...] | None:
        """Give a key for each field, if not all can be read together. Those with equal keys can."""

    def kernels_take(self, weights: Tensor) -> bool:
        """Say whether the kernels can apply these weights, to which they give no gradient."""

    def read(self, part: Part, given: LayerInput) -> Rows:
        """Read the rows of a part's fields."""

    def default_row(self, number: int) -> Tensor:
        """Give a field's default row."""


class Layer:
    """A set of fields, and the way in which their rows make one output."""

    def __init__(self, fields: Sequence[FieldSchema], output: Output) -> None:
        self.fields = tuple(fields)
        self.names = [field.name for field in fields]
        self.kinds = [field.kind for field in fields]
        self.takes_lists = any(field.takes_lists for field in fields)
        self.output = output
        self._parts_by_case: dict[Hashable, list[Part]] = {}

    def look_up(self, given: LayerInput, source: Source, ops: TensorOps) -> Any:
        """Give the layer's output: a tensor, or a dict of them by field."""
        parts = self.parts(given, source)
        outputs = [None] * len(self.fields)
        for part in parts:
            rows = source.read(part, given)
            values = rows.values
            if rows.unmatched is not None:
                values = _with_default_rows(part, rows, source, ops)
            if part.is_output:
                return self._finish(0, values, rows.bags, given, ops)
            pieces = [values] if len(part.dims) == 1 else ops.split(values, part.dims)
            for number, piece in zip(part.numbers, pieces, strict=True):
                outputs[number] = self._finish(number, piece, rows.bags, given, ops)
        if self.output == "dict":
            return {field.name: rows for field, rows in zip(self.fields, outputs, strict=True)}
        return ops.stack(outputs, -2) if self.output == "stack" else ops.concat(outputs, -1)

    def parts(self, given: LayerInput, source: Source) -> list[Part]:
        """Divide the fields into parts. That is remembered, so a call runs no Python for each."""
        if not source.has_kernels:
            return [Part(self, (number,), Route.STOCK) for number in range(len(self.fields))]
        with_stock_weights = []
        for number, weights in given.weights.items():
            if not source.kernels_take(weights):
                with_stock_weights.append(number)
        conditions = source.conditions()
        case = tuple(with_stock_weights), tuple(given.sequences), conditions
        if case not in self._parts_by_case:
            self._parts_by_case[case] = self._divide(
                with_stock_weights, given.sequences, conditions
            )
        return self._parts_by_case[case]

    def _divide(
        self,
        with_stock_weights: Container[int],
        sequences: Container[int],
        conditions: Sequence[Hashable] | None,
    ) -> list[Part]:
        """Pick each field's route, and put together all that one call of the kernels can read."""
        single_parts = []
        together: dict[Hashable, list[int]] = {}
        for number, field in enumerate(self.fields):
            # A limit and a default row change an id's row, which must come before the pooling.
            changes_rows = field.max_norm is not None or field.has_default_row
            if field.combiner is not None and (changes_rows or number in with_stock_weights):
                single_parts.append(Part(self, (number,), Route.STOCK))
            elif number in sequences:  # It has another number of rows than the other fields.
                single_parts.append(Part(self, (number,), Route.KERNELS))
            else:
                together.setdefault(conditions and conditions[number], []).append(number)
        joint_parts = [Part(self, tuple(numbers), Route.KERNELS) for numbers in together.values()]
        return sorted(single_parts + joint_parts, key=lambda part: part.numbers)

    def _finish(
        self, number: int, rows: Tensor, bags: Bags | None, given: LayerInput, ops: TensorOps
    ) -> Tensor:
        """Make a field's output from its rows."""
        field = self.fields[number]
        if field.max_norm is not None:
            rows = ops.limit_norm(rows, field.max_norm)
        if bags is not None and field.combiner is not None:
            return pool(ops, rows, bags, field.combiner)
        if number in given.sequences:
            rows = ops.unflatten(rows, given.sequences[number])
        if number in given.masks:
            rows = ops.where(given.masks[number][..., None], rows, 0.0)
        return rows


def _with_default_rows(part: Part, rows: Rows, source: Source, ops: TensorOps) -> Tensor:
    """Give the values that were read, with each field's default row where it is unmatched."""
    if len(part.dims) == 1:
        defaults = source.default_row(part.numbers[0])
    else:
        by_field = list(ops.split(ops.zeros(sum(part.dims), rows.values), part.dims))
        for place in part.defaulted:
            by_field[place] = source.default_row(part.numbers[place])
        defaults = ops.reshape(ops.concat(by_field, 0), part.row_shape)
    return ops.where(rows.unmatched, ops.cast(defaults, rows.values), rows.values)
