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

from gradpipe.common.saved import reading
from gradpipe.engine import edits
from gradpipe.engine.contents import Contents
from gradpipe.engine.owners.inheritance import FROM_TFRA
from gradpipe.ids.batch import has_repeats
from gradpipe.optim.slots import Slot

_SHARD = re.compile(r"(.+)_mht_(\d+)of(\d+)_rank(\d+)_size(\d+)-(?:keys|values)")
_BLOCK_BYTES = 16 << 20

# The slots of each optimizer that TFRA runs, as its three generations of them call those, and the
# names that a table gives them.
_OPTIMIZERS = [
    *({"m": "m", second: "v"} for second in ("v", "u")),
    {"m": "m", "v": "v", "vhat": "v_max"},
    *({name: "velocity"} for name in ("momentum", "m")),
    {"accumulator": "accumulator"},
    *({name: "accumulator", "linear": "linear"} for name in ("accumulator", "accum")),
    *(
        dict(zip(names, ("accum_grad", "accum_var"), strict=True))
        for names in (
            ("accum", "accum_update"),
            ("accum_grad", "accum_var"),
            ("accumulated_grad", "accumulated_delta_var"),
        )
    ),
    *(
        {squares: "rms", **momentum, **mean}
        for squares, mean_name in (("rms", "mg"), ("velocity", "average_gradient"))
        for momentum in ({}, {"momentum": "momentum"})
        for mean in ({}, {mean_name: "mg"})
    ),
]
_SLOT = re.compile(f"(?:(.+?)_)??({'|'.join(sorted(set().union(*_OPTIMIZERS)))})")
_OTHER_SLOT = re.compile(r"(.*shadow|[A-Z][A-Za-z]*)_(.+)")
_SUMS = {"accumulator": 0.1, "linear": 0.0}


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


def _slot_tables(name: str, tables: set[str], optimizer: str | None) -> dict[Slot, str]:
    """A slot is saved as ``<name>_<owner>_<slot>``, where the owner is an optimizer or a layer.
    With ``short_file_name=True`` there is none."""
    longer = {t: t.removeprefix(name + "_") for t in sorted(tables) if t.startswith(name + "_")}
    matches = {t: _SLOT.fullmatch(r) or _OTHER_SLOT.fullmatch(r) for t, r in longer.items()}
    others = tuple(table + "_" for table, match in matches.items() if not match)  # Like <name>_1.
    owners: dict[str, dict[str, str]] = {}
    for table, match in matches.items():
        if match and not table.startswith(others):
            owners.setdefault(match[1] or "", {})[match[2]] = table
    found = []
    for owner, by_slot in owners.items():
        names = next((names for names in _OPTIMIZERS if names.keys() == by_slot.keys()), None)
        if names or _OTHER_SLOT.fullmatch(owner + "_slot"):  # Or it is a table, <name>_linear.
            found.append((owner, by_slot, dict(names or zip(by_slot, by_slot, strict=True))))
    if len(found) > 1:
        listed = " and ".join(repr(owner) for owner, *_ in found)
        raise ValueError(f"both {listed} have slots for it. Keep only one optimizer's files")
    if not found:
        return {}
    ((owner, by_slot, names),) = found
    if list(names) == ["momentum"]:
        if not (owner or optimizer):
            raise ValueError(
                'its files do not say whose momentum they hold. Pass optimizer="SGD" for that of '
                'Keras, or optimizer="Momentum" for that of tf.train.MomentumOptimizer, which has '
                "the other sign"
            )
        names["momentum"] = "momentum" if (optimizer or owner) == "Momentum" else "velocity"
    return {
        Slot(ours, _SUMS.get(ours, 0.0), additive=ours in _SUMS): by_slot[theirs]
        for theirs, ours in names.items()
    }


def read(table: Contents, folder: Path, name: str, steps: int, optimizer: str | None) -> None:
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
            for slot, slot_table in _slot_tables(name, tables, optimizer).items()
        }
        table.space.kind = "int64"
        table.use_slots(tuple(slots))
        for ids, values in _blocks(rows, table.dim):
            if has_repeats(ids):
                raise ValueError("a shard lists an id twice, so it is damaged")
            edits.upsert(table, ids, "int64", values)
        for slot, files in slots.items():
            for ids, values in _blocks(files, table.dim):
                table.rows.write(table.index.find(ids), values, slot.name)
        table.head.steps, table.scalars = steps, {FROM_TFRA: {}} if slots else {}
