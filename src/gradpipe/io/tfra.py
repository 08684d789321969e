"""Reading the shard files that TensorFlow Recommenders Addons saves.

A shard is two files without a header: ``<name>_mht_<i>of<n>_rank<r>_size<s>-keys`` (int64) and
``-values`` (float32, row by row). Each optimizer slot is a table of its own, with a longer name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from .._saved import reading
from ..ids.batch import has_repeats
from ..stores.contents import Contents
from ..update.slots import Slot

_SHARD = re.compile(r"(.+)_mht_(\d+)of(\d+)_rank(\d+)_size(\d+)-(?:keys|values)")
_BLOCK_BYTES = 16 << 20

# TFRA's slot names, as gradpipe's fused rules know them and in their order.
_KNOWN_SLOTS = {
    "m": Slot("m"),
    "v": Slot("v"),
    "vhat": Slot("v_max"),
    "momentum": Slot("velocity"),
    "accumulator": Slot("accumulator", 0.1, additive=True),
    "linear": Slot("linear", additive=True),
}


def _shards(folder: Path, name: str, found: list[re.Match[str]], dim: int) -> list[Path]:
    """The key files of one table, after checking that all are there and have the right size."""
    splits = {(int(match[3]), int(match[5])) for match in found if match[1] == name}
    if len(splits) != 1:
        raise ValueError(f"{name!r} has files of several saves. Keep only one save's in the folder")
    ((shards, ranks),) = splits
    files = []
    for rank in range(max(ranks, 1)):
        for shard in range(1, max(shards, 1) + 1):
            keys = folder / f"{name}_mht_{shard}of{shards}_rank{rank}_size{ranks}-keys"
            for file in (keys, _values(keys)):
                if not file.is_file():
                    raise ValueError(f"the shard {file.name} is missing. Copy every rank's files")
            count, extra = divmod(keys.stat().st_size, 8)
            size = _values(keys).stat().st_size
            if extra:
                raise ValueError(f"{keys.name} is cut short, or its ids are not int64")
            if size != 4 * dim * count:
                fits = count and size and size % (4 * count) == 0
                hint = f"Pass dim={size // (4 * count)}" if fits else "It may be cut short"
                raise ValueError(
                    f"{_values(keys).name} has {size:,} bytes, but {count:,} float32 rows of dim "
                    f"{dim} take {4 * dim * count:,}. {hint}"
                )
            files.append(keys)
    return files


def _values(keys: Path) -> Path:
    return keys.with_name(keys.name.removesuffix("keys") + "values")


def _blocks(files: list[Path], dim: int) -> Iterator[tuple[ndarray, ndarray]]:
    size = max(_BLOCK_BYTES // (4 * dim), 1)
    for file in files:
        with open(file, "rb") as keys, open(_values(file), "rb") as values:
            while len(ids := np.fromfile(keys, "<i8", size)):
                yield ids, np.fromfile(values, "<f4", len(ids) * dim).reshape(len(ids), dim)


def _slot_tables(name: str, tables: set[str]) -> dict[Slot, str]:
    """A slot is saved as ``<name>_<layer>-shadow_<slot>`` or ``<name>_<optimizer>_<slot>``."""
    longer = {t: t.removeprefix(name + "_") for t in sorted(tables) if t.startswith(name + "_")}
    slotted = {t: r for t, r in longer.items() if "shadow_" in r or re.match(r"[A-Z][A-Za-z]*_", r)}
    others = tuple(table + "_" for table in longer if table not in slotted)  # Such as <name>_1.
    by_slot: dict[str, str] = {}
    for table, rest in slotted.items():
        if not table.startswith(others):
            slot = rest.split("shadow_")[-1] if "shadow_" in rest else rest.split("_", 1)[1]
            if slot in by_slot:
                raise ValueError(f"both {by_slot[slot]!r} and {table!r} hold its slot {slot!r}")
            by_slot[slot] = table
    order = [slot for slot in _KNOWN_SLOTS if slot in by_slot]
    order += [slot for slot in by_slot if slot not in _KNOWN_SLOTS]
    return {_KNOWN_SLOTS.get(slot, Slot(slot)): by_slot[slot] for slot in order}


def read(table: Contents, folder: Path, name: str, steps: int) -> None:
    """Fill an empty table."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the one that holds TFRA's shards.")
    found = [match for file in folder.iterdir() if (match := _SHARD.fullmatch(file.name))]
    tables = {match[1] for match in found}
    with reading(f"the TFRA table {name!r} from {folder}"):
        if name not in tables:
            present = ", ".join(sorted(table for table in tables if "shadow_" not in table))
            raise ValueError(f"no shard has that name. Tables there: {present or 'none'}")
        rows = _shards(folder, name, found, table.dim)
        slots = {
            slot: _shards(folder, slot_table, found, table.dim)
            for slot, slot_table in _slot_tables(name, tables).items()
        }
        table.space.kind = "int64"
        table.use_slots(tuple(slots))
        for ids, values in _blocks(rows, table.dim):
            if has_repeats(ids):
                raise ValueError("a shard lists an id twice, so it is damaged")
            table.upsert(ids, "int64", values)
        for slot, files in slots.items():
            for ids, values in _blocks(files, table.dim):
                table.rows.write(table.index.find(ids), values, slot.name)
        table.head.steps = steps
