"""Describing a layer for the schema that is saved with it (see `gradpipe.saving.schema`)."""

from __future__ import annotations

import json
import zlib
from collections.abc import Container, Mapping, Sequence

from gradpipe.common.saved import Json
from gradpipe.ids.reading import parse
from gradpipe.saving.names import field_label
from gradpipe.saving.schema import Schema

from .layer import FieldSchema, Output


def settings_of(field: FieldSchema) -> Json:
    """Describe one field, or a layer that has only one."""
    padding_id = None
    if field.padding_id is not None:
        (key,) = parse(field.padding_id).keys.tolist()
        padding_id = key.decode(errors="backslashreplace") if isinstance(key, bytes) else key
    return {
        "dim": int(field.dim),
        "combiner": field.combiner,
        "padding_id": padding_id,
        "max_norm": None if field.max_norm is None else float(field.max_norm),
        "default_row": field.has_default_row,
        "separator": field.separator,
        "max_len": field.max_len,
    }


def schema_of_fields(
    settings: Mapping[str, Json],
    tables: Sequence[object],
    output: Output,
    weighted: Container[str],
    *,
    saved_by_place: bool = False,
) -> Schema:
    """Describe a layer of several fields by their labels, from their `settings_of` and tables.

    Their order counts unless the output is a dict, and the rows are saved by name too.
    """
    names = [field_label(name) for name in settings]
    ordered = saved_by_place or output != "dict"
    checksum = zlib.crc32(json.dumps(names if ordered else sorted(names)).encode())
    users: dict[int, list[str]] = {}
    for name, table in zip(names, tables, strict=True):
        users.setdefault(id(table), []).append(name)
    first_users = {key: min(sharing) for key, sharing in users.items() if len(sharing) > 1}
    schema = {}
    for place, (column, name, table) in enumerate(zip(settings, names, tables, strict=True)):
        schema[name] = {
            **settings[column],
            "weighted": column in weighted,
            "output": output,
            "shared_as": first_users.get(id(table)),
            "field": name,
            "place": place,
            "ordered": ordered,
            "fields_crc32": checksum,
        }
    return schema


def column_slices(dims: Mapping[str, int]) -> dict[str, slice]:
    """Say where each field's columns are, when all lie side by side."""
    slices = {}
    start = 0
    for name, dim in dims.items():
        slices[name] = slice(start, start + dim)
        start += dim
    return slices
