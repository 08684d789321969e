"""What a layer's arguments mean, in any framework: its fields, and the tables behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.ids.frames import ColumnName
from gradpipe.ids.keys import Id, Ids, naming, string_hash
from gradpipe.ids.reading import padding_key
from gradpipe.kernels.bags import COMBINERS
from gradpipe.saving.names import field_label
from gradpipe.tables.base_table import BaseTable, TableOptions
from gradpipe.tables.table import Table

AnyLayer = TypeVar("AnyLayer")
_TABLE_OPTIONS = list(TableOptions.__annotations__)


class FieldOptions(TableOptions, total=False):
    """A table's keyword arguments, and a layer's."""

    padding_id: Id | None
    max_norm: float | None
    default_row: bool
    mask_padding: bool


class Defaults(FieldOptions, total=False):
    """What ``DynamicFeatures`` takes for the fields that do not say otherwise."""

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
        separator: Split each example's text at this, into a bag or a sequence. Spaces around an id
            are dropped, and empty text is an empty list.
        max_len: Each example is a sequence, of which the last ``max_len`` ids are read, as
            ``[batch, max_len, dim]``. Zeros fill it up at the end; ``masks`` marks the real ids.
        **options: A layer's (``padding_id``, ``max_norm``, ``default_row``, and in Keras
            ``mask_padding``) and a `Table`'s. They replace the defaults of ``DynamicFeatures``.

    Example:
        >>> gp.Field(share="item", combiner="mean", padding_id=0)
        Field(combiner='mean', share='item', padding_id=0)
    """

    dim: int | None
    combiner: str | None
    share: ColumnName | None
    table: BaseTable | None
    weights: ColumnName | None
    _options: FieldOptions
    separator: str | None = None
    max_len: int | None = None

    def __init__(
        self,
        dim: int | None = None,
        *,
        combiner: str | None = None,
        share: ColumnName | None = None,
        table: BaseTable | None = None,
        weights: ColumnName | None = None,
        separator: str | None = None,
        max_len: int | None = None,
        **options: Unpack[FieldOptions],
    ) -> None:
        _check_option_names(options, FieldOptions)
        if dim is not None:
            checks.integer("dim", dim, 1, 2**20)
        checks.choice("combiner", combiner, (None, *COMBINERS))
        if weights is not None and not (isinstance(weights, str | int) and combiner):
            raise ValueError(
                "weights names the column of a bag's weights. Pass it with a combiner."
            )
        if separator is not None and not (isinstance(separator, str) and separator):
            raise ValueError(f"separator is {separator!r}. Pass the text between ids, such as '|'.")
        if max_len is not None:
            checks.integer("max_len", max_len, 1, 2**20)
            if combiner is not None:
                raise ValueError("max_len makes a sequence, and a combiner a bag. Pass only one.")
            max_len = int(max_len)
        if share is not None and (table is not None or set(options) & set(_TABLE_OPTIONS)):
            raise ValueError(
                f"A field with share={share!r} uses that field's table, so it takes no table or "
                "table's settings. Give them to that field."
            )
        vars(self).update(  # The class is frozen, so its attributes cannot be assigned.
            dim=dim, combiner=combiner, share=share, table=table, weights=weights, _options=options
        )
        vars(self).update(separator=separator, max_len=max_len)

    @property
    def options(self) -> Mapping[str, Any]:
        """The other keyword arguments that it was given."""
        return MappingProxyType(self._options)

    def __repr__(self) -> str:
        arguments = {name: value for name, value in vars(self).items() if value is not None}
        arguments.update(arguments.pop("_options"))
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"Field({listed})"


class ResolvedField(NamedTuple):
    """A field with its table found or made.

    Attributes:
        weights: The name of the column that has its bags' weights.
        layer_options: The arguments for the field's layer, beside its table and its combiner.
    """

    table: BaseTable
    combiner: str | None
    weights: ColumnName | None
    separator: str | None
    max_len: int | None
    layer_options: dict[str, Any]


def _check_option_names(options: Mapping[str, object], allowed: type) -> None:
    """Raise unless each option is a key of the ``allowed`` typed dict."""
    unknown = [name for name in options if name not in allowed.__annotations__]
    if unknown:
        raise TypeError(
            f"{', '.join(unknown)} is not an argument of the layer or of its table, which takes "
            f"{', '.join(allowed.__annotations__)}. A table needs no vocabulary size."
        )


def check_layer(padding_id: Id | None, max_norm: float | None, default_row: bool = False) -> None:
    """Check the settings that every layer has."""
    if padding_id is not None:
        padding_key(padding_id, None)
    if max_norm is not None:
        checks.number("max_norm", max_norm, 0, above=True)
    checks.choice("default_row", default_row, (False, True))


def check_combiner(combiner: str) -> None:
    checks.choice("combiner", combiner, COMBINERS)


def resolve_table(dim: int, table: BaseTable | None, options: TableOptions) -> BaseTable:
    """Check the table that a layer was given, or else make a new one with ``options``."""
    _check_option_names(options, TableOptions)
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
    layer_class: Callable[..., AnyLayer],
    matrix: ArrayLike,
    ids: Ids | None,
    options: Mapping[str, Any],
) -> AnyLayer:
    """Make a layer whose table has these rows, for ``ids`` or else for 0, 1, 2 and so on."""
    rows = np.asarray(matrix)
    if rows.ndim != 2:
        raise ValueError(f"matrix has shape {rows.shape}. Pass one row for each id.")
    layer = layer_class(rows.shape[1], **options)
    cast(Any, layer).table.upsert(np.arange(len(rows)) if ids is None else ids, rows)
    return layer


def place_of_field(field: ColumnName, fields: Sequence[ColumnName]) -> int:
    if field not in fields:
        raise KeyError(f"The layer has no field {field!r}. Name one of {list(fields)} first.")
    return fields.index(field)


def _checked_field_names(names: Iterable[ColumnName]) -> list[ColumnName]:
    given = [] if isinstance(names, str | int) else names
    listed = [name.item() if isinstance(name, np.generic) else name for name in given]
    are_names = all(isinstance(name, str | int) for name in listed)
    if not listed or not are_names or len(set(map(field_label, listed))) < len(listed):
        raise ValueError(f"fields is {names!r}. Pass a list of distinct names.")
    return listed


def _with_seed_for(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a layer's options for one field. Each gets another seed, so that their rows differ."""
    seed = options.get("seed")
    if seed is None:
        return dict(options)
    checks.integer("seed", seed, -(2**63), 2**64 - 1)
    return {**options, "seed": string_hash(f"{seed}/{name}".encode())}


def resolve_collection(
    names: Iterable[str], dim: int, tables: Mapping[str, BaseTable] | None, options: TableOptions
) -> dict[str, BaseTable]:
    """Give each field of a collection its table: one of ``tables``, or a new one."""
    names = _checked_field_names(names)
    tables = tables or {}
    unknown = set(tables) - set(names)
    if unknown:
        raise ValueError(f"tables has {sorted(unknown)}, which are not fields. Use {names}.")
    resolved = {}
    for name in names:
        table = tables.get(name)
        new_table_options = _with_seed_for(name, options) if table is None else {}
        resolved[name] = resolve_table(dim, table, cast(TableOptions, new_table_options))
    return resolved


def resolve_features(
    fields: Mapping[ColumnName, Field | int], output: str, defaults: Mapping[str, Any]
) -> dict[str, ResolvedField]:
    """Check the arguments of ``DynamicFeatures``, and give each field its table and options."""
    checks.choice("output", output, ("concat", "dict"))
    _check_option_names(defaults, Defaults)
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields is {fields!r}. Pass a dict from names to gp.Field, or to widths.")
    declared: dict[str, Field] = {}
    tables: dict[str, BaseTable] = {}
    for name in _checked_field_names(fields):
        with naming(name):
            field_or_dim = fields[name]
            field = field_or_dim if isinstance(field_or_dim, Field) else Field(field_or_dim)
            declared[name] = field
            if field.max_len is not None and output != "dict":
                raise ValueError("max_len makes a sequence. Give the layer output='dict'.")
            if field.separator is not None and field.combiner is None and output != "dict":
                raise ValueError("a separator makes lists. Add a combiner, or output='dict'.")
            if field.share is None:
                tables[name] = _table_for(name, field, defaults)
    resolved = {}
    for name, field in declared.items():
        with naming(name):
            table = tables[_owner_of_table(name, declared)]
            resolved[name] = _resolve_field(field, table, defaults)
    return resolved


def _table_for(name: str, field: Field, defaults: Mapping[str, Any]) -> BaseTable:
    """Check or make the table of a field that shares none. Only a new one takes the defaults."""
    options = _with_seed_for(name, defaults) if field.table is None else {}
    options.update(field.options)
    dim = field.dim or getattr(field.table, "dim", defaults.get("dim"))
    if dim is None and field.table is None:
        raise ValueError("the field has no width. Give it a dim, a table, or a field to share.")
    table_options = {key: value for key, value in options.items() if key in _TABLE_OPTIONS}
    return resolve_table(cast(int, dim), field.table, cast(TableOptions, table_options))


def _owner_of_table(name: str, fields: Mapping[str, Field]) -> str:
    """Follow a field's ``share`` to the field that has the table."""
    for _ in fields:  # A longer chain has a circle.
        share = fields[name].share
        if share is None:
            return name
        if share not in fields:
            raise ValueError(
                f"share is {share!r}, which is not a field. Use one of {list(fields)}."
            )
        name = share
    raise ValueError("its share leads in a circle. Give one of those fields a dim instead.")


def _resolve_field(field: Field, table: BaseTable, defaults: Mapping[str, Any]) -> ResolvedField:
    options = {**defaults, **field.options}
    for name in ("dim", *_TABLE_OPTIONS):
        options.pop(name, None)
    check_layer(options.get("padding_id"), options.get("max_norm"))
    resolve_table(field.dim or table.dim, table, {})  # A shared table must have the field's width.
    return ResolvedField(
        table, field.combiner, field.weights, field.separator, field.max_len, options
    )
