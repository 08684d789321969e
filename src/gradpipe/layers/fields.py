"""What a layer's arguments mean, in either framework: its fields, and the tables behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, Ids, naming, string_hash
from gradpipe.ids.reading import named_columns, padding_key
from gradpipe.kernels.bags import COMBINERS
from gradpipe.tables.base_table import BaseTable, TableOptions
from gradpipe.tables.table import Table

Layer = TypeVar("Layer")
_TABLE_OPTIONS = list(TableOptions.__annotations__)


class FieldOptions(TableOptions, total=False):
    """A table's keyword arguments, and a layer's."""

    padding_id: Id | None
    max_norm: float | None
    default_row: bool
    mask_padding: bool


class Defaults(FieldOptions, total=False):
    dim: int


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One input column of a ``DynamicFeatures`` layer.

    Args:
        dim: The width of a row. A field that shares a table has that table's.
        combiner: ``"sum"``, ``"mean"`` or ``"sqrtn"``. Each example is then a bag of ids.
        share: The name of the field whose table this one uses.
        table: An existing table to use.
        weights: The name of the column that has a weight for each id of the bags.
        **options: A layer's (``padding_id``, ``max_norm``, ``default_row``, and in Keras
            ``mask_padding``) and a `Table`'s. They replace the defaults of ``DynamicFeatures``.

    Example:
        >>> gp.Field(share="item", combiner="mean", padding_id=0)
        Field(combiner='mean', share='item', padding_id=0)
    """

    dim: int | None
    combiner: str | None
    share: str | None
    table: BaseTable | None
    weights: str | None
    _options: FieldOptions

    def __init__(
        self,
        dim: int | None = None,
        *,
        combiner: str | None = None,
        share: str | None = None,
        table: BaseTable | None = None,
        weights: str | None = None,
        **options: Unpack[FieldOptions],
    ) -> None:
        _check_names(options, FieldOptions)
        if dim is not None:
            checks.integer("dim", dim, 1, 2**20)
        checks.choice("combiner", combiner, (None, *COMBINERS))
        if weights is not None and not (isinstance(weights, str) and combiner):
            raise ValueError(
                "weights names the column of a bag's weights. Pass it with a combiner."
            )
        if share is not None and (table is not None or set(options) & set(_TABLE_OPTIONS)):
            raise ValueError(
                f"A field with share={share!r} uses that field's table, so it takes no table or "
                "table's settings. Give them to that field."
            )
        named = {"dim": dim, "combiner": combiner, "share": share, "table": table}
        vars(self).update(named, weights=weights, _options=options)

    @property
    def options(self) -> Mapping[str, Any]:
        """The other keyword arguments that it was given."""
        return MappingProxyType(self._options)

    def __repr__(self) -> str:
        named = {k: v for k, v in vars(self).items() if v is not None and k != "_options"}
        return f"Field({', '.join(f'{k}={v!r}' for k, v in {**named, **self._options}.items())})"


class Resolved(NamedTuple):
    """A field with its table, and the other arguments for its own layer."""

    table: BaseTable
    combiner: str | None
    weights: str | None
    options: dict[str, Any]


def _check_names(options: Mapping[str, object], kind: type) -> None:
    if unknown := [name for name in options if name not in kind.__annotations__]:
        raise TypeError(
            f"{', '.join(unknown)} is not an argument of the layer or of its table, which takes "
            f"{', '.join(kind.__annotations__)}. A table needs no vocabulary size."
        )


def check_layer(padding_id: Id | None, max_norm: float | None, default_row: bool = False) -> None:
    """The settings that both frameworks' layers have."""
    if padding_id is not None:
        padding_key(padding_id, None)
    if max_norm is not None:
        checks.number("max_norm", max_norm, 0, above=True)
    checks.choice("default_row", default_row, (False, True))


def check_combiner(combiner: str) -> None:
    checks.choice("combiner", combiner, COMBINERS)


def resolve(dim: int, table: BaseTable | None, options: TableOptions) -> BaseTable:
    """A layer's table: the one given, or a new one with ``options``."""
    _check_names(options, TableOptions)
    if table is None:
        return Table(dim, **options)
    if not isinstance(table, BaseTable):
        raise TypeError(
            f"table is a {type(table).__name__}. Pass a Table, ShardedTable or RedisTable; "
            "to share another layer's rows, pass its .table."
        )
    if options:
        raise ValueError(
            f"{', '.join(options)} cannot be combined with table=, which has its own settings. "
            "Pass them when you create the table."
        )
    if table.dim != dim:
        raise ValueError(f"dim is {dim}, but the table has dim {table.dim}. Use the same in both.")
    return table


def pretrained(
    kind: Callable[..., Layer], matrix: ArrayLike, ids: Ids | None, options: Mapping[str, Any]
) -> Layer:
    rows = np.asarray(matrix)
    if rows.ndim != 2:
        raise ValueError(f"matrix has shape {rows.shape}. Pass one row for each id.")
    layer = kind(rows.shape[1], **options)
    cast(Any, layer).table.upsert(np.arange(len(rows)) if ids is None else ids, rows)
    return layer


def _checked_names(names: Iterable[str]) -> list[str]:
    listed = [] if isinstance(names, str | int) else list(names)
    if (
        not listed
        or not all(isinstance(n, str) and n for n in listed)
        or len(set(listed)) < len(listed)
    ):
        raise ValueError(f"fields is {names!r}. Pass a list of distinct names.")
    if any("." in name or "/" in name for name in listed):
        raise ValueError("A field's name has '.' or '/', which separate name parts. Rename it.")
    return listed


def _for_field(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """With a seed, each field gets another, so that they differ."""
    if (seed := options.get("seed")) is None:
        return dict(options)
    checks.integer("seed", seed, -(2**63), 2**64 - 1)
    return {**options, "seed": string_hash(f"{seed}/{name}".encode())}


def resolve_fields(
    names: Iterable[str], dim: int, tables: Mapping[str, BaseTable] | None, options: TableOptions
) -> dict[str, BaseTable]:
    """A collection's tables."""
    listed, given = _checked_names(names), tables or {}
    if unknown := set(given) - set(listed):
        raise ValueError(f"tables has {sorted(unknown)}, which are not fields. Use {listed}.")
    return {
        name: resolve(dim, given[name], {})
        if given.get(name) is not None
        else resolve(dim, None, cast(TableOptions, _for_field(name, options)))
        for name in listed
    }


def resolve_features(
    fields: Mapping[str, Field | int], output: str, defaults: Mapping[str, Any]
) -> dict[str, Resolved]:
    checks.choice("output", output, ("concat", "dict"))
    _check_names(defaults, Defaults)
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields is {fields!r}. Pass a dict from names to gp.Field, or to widths.")
    given: dict[str, Field] = {}
    tables: dict[str, BaseTable] = {}
    for name in _checked_names(fields):
        with naming(name):
            own = fields[name]
            given[name] = field = own if isinstance(own, Field) else Field(own)
            if field.share is None:
                tables[name] = _table_for(name, field, defaults)
    result = {}
    for name, field in given.items():
        with naming(name):
            table = tables[_owner(name, given)]
            options = {**defaults, **field.options}
            options = {k: v for k, v in options.items() if k not in ("dim", *_TABLE_OPTIONS)}
            check_layer(options.get("padding_id"), options.get("max_norm"))
            table = resolve(field.dim or table.dim, table, {})
        result[name] = Resolved(table, field.combiner, field.weights, options)
    return result


def _table_for(name: str, field: Field, defaults: Mapping[str, Any]) -> BaseTable:
    options = {**({} if field.table is not None else _for_field(name, defaults)), **field.options}
    dim = field.dim or getattr(field.table, "dim", defaults.get("dim"))
    if dim is None and field.table is None:
        raise ValueError("the field has no width. Give it a dim, a table, or a field to share.")
    own = {key: value for key, value in options.items() if key in _TABLE_OPTIONS}
    return resolve(cast(int, dim), field.table, cast(TableOptions, own))


def _owner(name: str, fields: Mapping[str, Field]) -> str:
    for _ in fields:
        if (share := fields[name].share) is None:
            return name
        if share not in fields:
            raise ValueError(
                f"share is {share!r}, which is not a field. Use one of {list(fields)}."
            )
        name = share
    raise ValueError("its share leads in a circle. Give one of those fields a dim instead.")


def columns_by_name(inputs: object, names: list[str]) -> dict[str, Any]:
    if (columns := named_columns(inputs, names)) is None:
        raise ValueError(
            f"The input, a {type(inputs).__name__}, has no columns named {names}. Pass a dict, a "
            "data frame or an Arrow table that has them."
        )
    return dict(zip(names, columns, strict=True))


def not_one_id(shape: object) -> ValueError:
    return ValueError(
        f"the column has {shape}, which is more than one id for each example. Give the field a "
        "combiner, or the layer output='dict'."
    )


def fitted(column: Column, pooled: bool, sequences: bool) -> Column:
    """A field's column as bags or as single ids, or as it is if it may be one of ``sequences``."""
    if not column.shape:
        raise ValueError("the column is one id. Pass one for each example.")
    if column.offsets is None and len(column.shape) == 1:
        return column
    if pooled and column.offsets is None:
        if len(column.shape) > 2:
            raise ValueError(f"the column has shape {column.shape}. Pass [batch, n], or lists.")
        offsets = np.arange(column.shape[0] + 1) * column.shape[1]
        return replace(column.flat(), offsets=offsets)
    if pooled or sequences:
        return column
    if (single := column.single()) is None:
        raise not_one_id(f"shape {column.shape}" if column.offsets is None else "lists")
    return single
