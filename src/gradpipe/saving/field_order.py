"""Whether a model lists its fields in the order in which a version's weights learned them.

A layer is known here by the prefix of its fields' names, such as ``"features."``.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradpipe.common.saved import Json


def reordered(manifest: Json, prefix: str, fields: Sequence[str]) -> list[str] | None:
    """Return the saved order of a layer's fields, if those that both have are in another."""
    if "fields" in manifest:
        saved = list(manifest["fields"].get(prefix, ()))
        fits = [name for name in saved if name in fields] == [n for n in fields if n in saved]
        return None if fits else saved
    return _reordered_tables(manifest["tables"], prefix, fields)


def _reordered_tables(tables: Json, prefix: str, fields: Sequence[str]) -> list[str] | None:
    """Check a version that lists no fields. Its tables are in the order of their first use.

    That says nothing of a shared table's later fields, or of one that another layer uses too.
    """
    place_of = {prefix + name: place for place, name in enumerate(fields)}
    saved = []
    first_uses = []
    for table in tables.values():
        if all(name in place_of for name in table["names"]):
            saved.append(" or ".join(name.removeprefix(prefix) for name in table["names"]))
            first_uses.append(min(place_of[name] for name in table["names"]))
    return None if first_uses == sorted(first_uses) else saved


def wrong_order(prefix: str, saved: Sequence[str], fields: Sequence[str]) -> ValueError:
    return ValueError(
        f"it has the fields of {prefix[:-1] or 'the layer'} in the order {list(saved)}, but the "
        f"model has {list(fields)}, so the weights after them would get each other's columns. "
        "List the fields in the saved order"
    )
