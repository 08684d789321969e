"""The one comparison of what was saved with the model that it is to be loaded into.

A *schema* has a record for each field, and for each layer of a single table: all that its output
depends on beside its numbers. A field's record also has its ``field`` name, its ``place`` in the
layer, and a checksum of the layer's fields. So a table that is loaded by itself can be checked
with its own records alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradpipe.common.saved import Json

Schema = dict[str, Json]

_SETTINGS = (
    *("dim", "combiner", "padding_id", "max_norm", "default_row"),
    *("mask_padding", "separator", "max_len", "weighted", "output"),
)
_MOST_LISTED = 10


def differences(saved: Schema, present: Schema, partial: bool = False) -> list[str]:
    """List how two schemas differ. With ``partial``, the present one may lack some records."""
    found = [f"{_label(name)} is new" for name in present if name not in saved]
    if not partial:
        found += [f"{_label(name)} is missing" for name in saved if name not in present]
    common = [name for name in present if name in saved]
    for name in common:
        found += _setting_differences(name, saved[name], present[name], partial)
    fields = [name for name in common if "field" in saved[name] and "field" in present[name]]
    found += _order_differences(fields, saved, present)
    if not found and not partial:
        for name in fields:
            if saved[name]["fields_crc32"] != present[name]["fields_crc32"]:
                found.append(f"{name!r} was saved beside other fields, or in another order")
    return found


def _label(name: str) -> str:
    return repr(name) if name else "the layer"


def _setting_differences(name: str, saved: Json, present: Json, partial: bool) -> list[str]:
    found = []
    for setting in _SETTINGS:
        if setting in saved and setting in present and saved[setting] != present[setting]:
            found.append(
                f"{_label(name)} was saved with {setting}={saved[setting]!r}, but has "
                f"{present[setting]!r}"
            )
    can_tell = "shared_as" in saved and "shared_as" in present and not partial
    if can_tell and saved["shared_as"] != present["shared_as"]:
        found.append(f"{name!r} does not share its table with the fields that it did")
    return found


def _order_differences(fields: Sequence[str], saved: Schema, present: Schema) -> list[str]:
    """Compare the order within each layer for which it counts."""
    by_layer: dict[str, list[str]] = {}
    for name in fields:
        if present[name]["ordered"]:
            by_layer.setdefault(name.removesuffix(present[name]["field"]), []).append(name)
    found = []
    for names in by_layer.values():
        saved_order = sorted(names, key=lambda name: saved[name]["place"])
        present_order = sorted(names, key=lambda name: present[name]["place"])
        if saved_order != present_order:
            found.append(other_order(saved_order, present_order))
    return found


def other_order(saved: Sequence[str], present: Sequence[str]) -> str:
    return f"fields were saved in the order {list(saved)}, but the model has {list(present)}"


def refuse(found: Sequence[str]) -> None:
    """Raise if any differences were found."""
    if not found:
        return
    listed = "; ".join(found[:_MOST_LISTED])
    if len(found) > _MOST_LISTED:
        listed += f"; and {len(found) - _MOST_LISTED} more"
    raise ValueError(
        f"what was saved does not fit the model: {listed}. Build the model that was saved, or "
        "take what fits with Checkpoints.warm_start()"
    )
