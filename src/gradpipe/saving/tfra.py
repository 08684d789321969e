"""Reading the shard files that TensorFlow Recommenders Addons saves.

A shard is two files without a header: ``<name>_mht_<i>of<n>_rank<r>_size<s>-keys`` (int64) and
``-values`` (float32, row by row). Each optimizer slot is a table of its own, with a longer name.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gradpipe.common import checks
from gradpipe.common.saved import reading
from gradpipe.engine.table import ImportedBlock, LocalTable
from gradpipe.ids.batch import has_repeats
from gradpipe.optim.slots import Slot

from .loader.reading import Advance

_SHARD = re.compile(r"(.+)_mht_(\d+)of(\d+)_rank(\d+)_size(\d+)-(?:keys|values)")
_BLOCK_BYTES = 16 << 20

# The slots of each optimizer that TFRA runs, as its three generations of them call those, and the
# names that a table gives them.
_OPTIMIZERS = [
    # Adam, Adamax and AMSGrad
    {"m": "m", "v": "v"},
    {"m": "m", "u": "v"},
    {"m": "m", "v": "v", "vhat": "v_max"},
    # Momentum
    {"momentum": "velocity"},
    {"m": "velocity"},
    # Adagrad and FTRL
    {"accumulator": "accumulator"},
    {"accumulator": "accumulator", "linear": "linear"},
    {"accum": "accumulator", "linear": "linear"},
    # Adadelta
    {"accum": "accum_grad", "accum_update": "accum_var"},
    {"accum_grad": "accum_grad", "accum_var": "accum_var"},
    {"accumulated_grad": "accum_grad", "accumulated_delta_var": "accum_var"},
    # RMSprop, with or without momentum, and centred or not
    {"rms": "rms"},
    {"rms": "rms", "mg": "mg"},
    {"rms": "rms", "momentum": "momentum"},
    {"rms": "rms", "momentum": "momentum", "mg": "mg"},
    {"velocity": "rms"},
    {"velocity": "rms", "average_gradient": "mg"},
    {"velocity": "rms", "momentum": "momentum"},
    {"velocity": "rms", "momentum": "momentum", "average_gradient": "mg"},
]
_SLOT = re.compile(f"(?:(.+?)_)??({'|'.join(sorted(set().union(*_OPTIMIZERS)))})")
_OTHER_SLOT = re.compile(r"(.*shadow|[A-Z][A-Za-z]*)_(.+)")
_SUMS = {"accumulator": 0.1, "linear": 0.0}


def _shards(folder: Path, name: str, found: list[re.Match[str]], dim: int) -> list[Path]:
    """List one table's key files, after checking that all are there and have the right size."""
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


def _blocks(files: list[Path], dim: int, advance: Advance | None) -> Iterator[ImportedBlock]:
    size = max(_BLOCK_BYTES // (4 * dim), 1)
    for file in files:
        with open(file, "rb") as key_file, open(_values(file), "rb") as value_file:
            while len(ids := np.fromfile(key_file, "<i8", size)):
                if has_repeats(ids):
                    raise ValueError("a shard lists an id twice, so it is damaged")
                values = np.fromfile(value_file, "<f4", len(ids) * dim).reshape(len(ids), dim)
                if advance is not None:
                    advance(ids.nbytes + values.nbytes)
                yield ImportedBlock(ids, values)


def _slot_tables_by_owner(name: str, tables: set[str]) -> dict[str, dict[str, str]]:
    """Find the tables that may be slots of ``name``, by their owner and their slot.

    A slot is saved as ``<name>_<owner>_<slot>``, where the owner is an optimizer or a layer. With
    ``short_file_name=True`` there is none.
    """
    by_owner: dict[str, dict[str, str]] = {}
    other_tables: list[str] = []  # Such as <name>_1, whose own slots begin with that.
    for table in sorted(tables):
        if not table.startswith(name + "_") or table.startswith(tuple(other_tables)):
            continue
        suffix = table.removeprefix(name + "_")
        match = _SLOT.fullmatch(suffix) or _OTHER_SLOT.fullmatch(suffix)
        if match:
            by_owner.setdefault(match[1] or "", {})[match[2]] = table
        else:
            other_tables.append(table + "_")
    return by_owner


def slot_tables(name: str, tables: set[str], optimizer: str | None) -> dict[Slot, str]:
    """Find the table in which each slot of the optimizer of ``name`` was saved."""
    found = []
    for owner, by_slot in _slot_tables_by_owner(name, tables).items():
        names = next((names for names in _OPTIMIZERS if names.keys() == by_slot.keys()), None)
        if names is not None:
            found.append((owner, by_slot, dict(names)))
        elif _OTHER_SLOT.fullmatch(
            owner + "_slot"
        ):  # Or else it is a table, such as <name>_linear.
            found.append((owner, by_slot, {slot: slot for slot in by_slot}))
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


def needed_steps(steps: int | None, slots: Iterable[Slot]) -> int:
    """Refuse to guess the step count where the next update depends on it."""
    if steps is None and any(slot.name == "v" for slot in slots):
        raise ValueError(
            "it has Adam's moments but no count of steps, so the next updates would have the wrong "
            "size. Pass the optimizer's count as steps"
        )
    return int(steps or 0)


def read(
    table: LocalTable,
    folder: Path,
    name: str,
    steps: int | None,
    optimizer: str | None,
    advance: Advance | None = None,
) -> None:
    """Fill a table with TFRA's of this name. ``advance`` is told the bytes that have been read."""
    if steps is not None:
        checks.integer("steps", steps, 0)
    checks.choice("optimizer", optimizer, (None, "SGD", "Momentum"))
    dim = table.options.dim
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the one that holds TFRA's shards.")
    found = [match for file in folder.iterdir() if (match := _SHARD.fullmatch(file.name))]
    tables = {match[1] for match in found}
    with reading(f"the TFRA table {name!r} from {folder}"):
        if name not in tables:
            present = ", ".join(sorted(table for table in tables if "shadow_" not in table))
            raise ValueError(f"no shard has that name. Tables there: {present or 'none'}")
        rows = _blocks(_shards(folder, name, found, dim), dim, advance)
        state = {}
        for slot, slot_table in slot_tables(name, tables, optimizer).items():
            state[slot] = _blocks(_shards(folder, slot_table, found, dim), dim, advance)
        table.import_tfra(rows, state, needed_steps(steps, state))
