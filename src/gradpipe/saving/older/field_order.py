"""The order of fields in a version of release 0.1, which has no schema.

Its tables are in the order of their first use. That says nothing of a shared table's later fields,
or of one that another layer uses too.
"""

from __future__ import annotations

from gradpipe.common.saved import Json
from gradpipe.saving.schema import Schema, other_order


def order_differences(tables: Json, present: Schema) -> list[str]:
    """Compare a manifest's ``tables`` with each layer that has its fields side by side."""
    layers: dict[str, dict[str, int]] = {}
    for name, record in present.items():
        if record.get("ordered"):
            layers.setdefault(name.removesuffix(record["field"]), {})[name] = record["place"]
    found = []
    for places in layers.values():
        saved = []
        first_uses = []
        for table in tables.values():
            if all(name in places for name in table["names"]):
                saved.append(" or ".join(table["names"]))
                first_uses.append(min(places[name] for name in table["names"]))
        if first_uses != sorted(first_uses):
            found.append(other_order(saved, list(places)))
    return found
