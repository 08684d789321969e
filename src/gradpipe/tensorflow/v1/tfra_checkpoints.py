"""Loading a `Variable` from a checkpoint that TFRA wrote, with its slots and its status."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common.saved import reading
from gradpipe.engine.table import ImportedBlock
from gradpipe.saving import tfra

from .policies import ByUsage

# A shard's key, as a Saver and as tf.train.Checkpoint write it.
_SAVER_SHARD = re.compile(r"(?:.*/)?([^/]+)_mht_\d+of\d+(?:_\d+)?-keys")
_OBJECT_SHARD = re.compile(r"(?:.*/)?tables_of_([^/]+)/\d+/\.ATTRIBUTES/table-keys")
_ITERATIONS = re.compile(r"(.*/)?(iter|_iterations|iteration)(/\.ATTRIBUTES/VARIABLE_VALUE)?")
_LONG_AGO = 10**6  # A count of steps after which Adam corrects nothing any more.


def _shards_by_table(keys: list[str]) -> dict[str, list[str]]:
    """Group the keys of ids by their table's name, spelled as in TFRA's files."""
    tables: dict[str, list[str]] = {}
    for key in keys:
        if match := _SAVER_SHARD.fullmatch(key) or _OBJECT_SHARD.fullmatch(key):
            name = match[1].replace(".S", "_").replace("..", ".")
            tables.setdefault(name, []).append(key)
    return tables


def _steps(reader: Any, keys: list[str], beta2: float | None) -> int | None:
    """Find the optimizer's count. Graph mode's Adam keeps only a power of its ``beta2``."""
    if beta2 and "beta2_power" in keys:
        power = float(reader.get_tensor("beta2_power"))
        return round(math.log(power) / math.log(beta2)) - 1 if power > 1e-30 else _LONG_AGO
    counts = list(filter(_ITERATIONS.fullmatch, keys)) or [k for k in keys if k == "global_step"]
    return int(reader.get_tensor(counts[0])) if len(counts) == 1 else None


def load(variable: Any, prefix: str, with_slots: bool, name: str | None = None) -> bool:
    """Load the table of this name, by default the variable's. Say whether the checkpoint has it."""
    reader = tf.train.load_checkpoint(prefix)
    keys = list(reader.get_variable_to_dtype_map())
    name = (name or variable.name).replace("/", "_")
    tables = _shards_by_table(keys)
    steps = _steps(reader, keys, variable.adam_beta2)
    store = variable.table.store
    if name not in tables:
        folder = Path(prefix).parent / "TFRADynamicEmbedding"  # A FileSystemSaver's.
        if not any(folder.glob("*_mht_*")):
            return False
        tfra.read(store.local, folder, name, steps, None)
        return True

    def read(table: str) -> tuple[ndarray, ndarray]:
        ids = [reader.get_tensor(key) for key in tables[table]]
        values = [reader.get_tensor(key.removesuffix("keys") + "values") for key in tables[table]]
        return np.concatenate(ids), np.concatenate(values)

    def blocks(table: str) -> list[ImportedBlock]:
        ids, values = read(table)
        if values.shape[1:] != (variable.dim,):
            raise ValueError(f"it has dim {values.shape[-1]}. Make the table with that")
        parsed = store.space.parse(ids)
        store.space.kind_with(parsed.keys, parsed.kind)
        return [ImportedBlock(parsed.keys, variable.stored(values))]

    with reading(f"the TFRA table {name!r} from {prefix}"):
        slots = tfra.slot_tables(name, set(tables), None) if with_slots else {}
        state = {slot: blocks(table) for slot, table in slots.items()}
        steps = tfra.needed_steps(steps, slots)
        store.local.import_tfra(blocks(name), state, steps, store.space.kind)
        policy = variable.restrict_policy
        if isinstance(policy, ByUsage):
            ending = f"_{name}_{'frequency' if policy.measure == 'score' else 'timestamp'}"
            for table in tables:
                if table.endswith(ending):
                    ids, values = read(table)
                    policy.load_status(ids, values[:, 0])
    return True
