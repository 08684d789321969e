"""How earlier releases put a table in a PyTorch ``state_dict``."""

from __future__ import annotations

import zlib
from typing import Any

from gradpipe.common.saved import Json
from gradpipe.engine.snapshots.snapshot import NAMES


def take_separate_entries(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Take a table out of a state that has an entry ``table.<name>`` for each of its arrays."""
    keys = {name: f"{prefix}table.{name}" for name in NAMES}
    return {name: state.pop(key) for name, key in keys.items() if key in state}


def stamp_of(header: Json) -> float:
    """Return the ``weight`` that was saved beside a table whose entry does not note it."""
    marks = [header.get("clock", 0), 0 if header.get("shard") else header.get("rows", 0)]
    code = 1 + zlib.crc32(str(marks).encode()) % 1023 if any(marks) else 0
    return (128 + code % 128) * 2.0 ** (code // 128 - 20)
