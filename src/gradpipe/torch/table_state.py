"""A table in its layer's ``state_dict``.

``_extra_state`` holds it whole. ``weight`` holds a stamp of it, by which a load sees that the two
come from different states, as when only entries of matching shape were taken.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._callers import warn
from .._saved import Arrays, decode_json, reading
from ..io.packing import pack
from ..kernels import memory
from ..stores.sharded import ShardedStore
from .anchor import TableParameter
from .backend import several_ranks
from .saved import Entry, Origin, Parts, parts_in
from .stand_in import StandIn
from .workers import TorchWorkers

EXTRA = "_extra_state"
MEETING_SECONDS = 20.0
_ALONE = "the other ranks did not call it"
_REMEDY = (
    "Call state_dict() on all ranks together, or use torch.distributed.checkpoint or table.save(). "
    "If each rank saves its own part, create the table with gather=False."
)


_left_out = contextvars.ContextVar("left_out", default=False)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Meanwhile, a model's state is saved and loaded without the rows that this process holds."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


def is_left_out(anchor: TableParameter) -> bool:
    return _left_out.get() and anchor.store.contents is not None


def _stamp(header: Mapping[str, Any]) -> float:
    """A number that bfloat16 and float16 both hold, and that all shards agree on."""
    marks = [header.get("clock", 0), 0 if header.get("shard") else header.get("rows", 0)]
    code = 1 + zlib.crc32(str(marks).encode()) % 1023 if any(marks) else 0
    return (128 + code % 128) * 2.0 ** (code // 128 - 20)


def gathered(ranks: TorchWorkers, own: Tensor) -> Tensor | str:
    """All shards' parts, or why they cannot be had."""
    if not ranks.meet(MEETING_SECONDS):
        return _ALONE
    length, neighbours = int(ranks.highest(own.shape[1])), os.environ.get("LOCAL_WORLD_SIZE")
    try:
        memory.require(length * ranks.size * int(neighbours or ranks.size))
        short = False
    except MemoryError:
        short = True
    return (
        "the whole does not fit in memory" if ranks.highest(short) else ranks.stack(own[0], length)
    )


def _window_ranks(anchor: TableParameter) -> TorchWorkers | None:
    method = anchor.window_ranks()
    return None if method is None else method()


def entries(anchor: TableParameter, key: str, state: Mapping[str, object]) -> tuple[Parts, Entry]:
    """Both entries. Layers that share a table get the same ones, as tied weights do."""
    others = [entry for entry in state.values() if isinstance(entry, Parts)]
    for entry in others:
        if entry.origin.owner() is anchor and key not in entry.origin.keys:
            entry.origin.keys.append(key)
            return entry, entry.stamp
    store, arrays = anchor.store, anchor.store.snapshot()
    stamp = anchor.element().new_full((1,), _stamp(decode_json(arrays["header"])))
    content = torch.from_numpy(pack(arrays))[None]
    origin = Origin(weakref.ref(anchor), load, keys=[key])
    if isinstance(store, ShardedStore) and store.peers.size > 1:
        assert isinstance(store.peers, TorchWorkers)
        origin.ranks, origin.partial = store.peers, True
        if store.gathers:
            alone = any(entry.origin.alone for entry in others)  # One wait is enough.
            whole = _ALONE if alone else gathered(store.peers, content)
            if isinstance(whole, str):
                origin.alone = whole == _ALONE
                warn(f"state_dict() has only this rank's part of a table, since {whole}. {_REMEDY}")
            else:
                content, origin.partial = whole, False
    elif store.replicated and store.space.kind == "string" and (ranks := _window_ranks(anchor)):
        # Each knows the strings in its own window.
        origin.ranks, origin.partial, origin.copies = ranks, True, True
    parts = Parts.of(content, origin)
    parts.stamp = Entry.of(stamp, Origin(weakref.ref(anchor), _check_copied_stamp))
    return parts, parts.stamp


def _check_copied_stamp(anchor: TableParameter, weight: Tensor) -> None:
    if anchor.loaded_stamp is None or not _agrees(weight, anchor.loaded_stamp):
        warn(
            f"Copying into the weight of {anchor.table!r} does not reach the table's rows, which "
            f"are in the entry {EXTRA}. Use load_state_dict()."
        )


def _agrees(weight: Tensor, stamp: float) -> bool:
    return weight.shape == (1,) and bool(weight == weight.new_tensor(stamp))


def load(anchor: TableParameter, entry: object, weight: Tensor | None = None) -> None:
    parts: list[Arrays] = parts_in(entry, "a table's saved state")
    with reading("a table's saved state"):
        if not parts:
            raise ValueError("it was saved under the name of another layer, which shared the table")
        header = decode_json(parts[0]["header"])
        if not header.get("shard") and several_ranks():  # Each rank's copy, or one for all.
            parts = [parts[dist.get_rank() % len(parts)]]
        stamp = _stamp(header)
        if not (weight is None or isinstance(weight, StandIn) or _agrees(weight, stamp)):
            raise ValueError(
                f"its weight and its {EXTRA}, which has the table's rows, come from different "
                "states. Take both from one, whatever their shapes, and change neither"
            )
    anchor.store.restore(*parts)
    anchor.loaded_stamp = stamp


def as_separate_arrays(anchor: TableParameter) -> dict[str, Tensor]:
    """The first release's entries."""
    arrays = anchor.store.snapshot()
    return {f"table.{name}": torch.from_numpy(np.asarray(a)) for name, a in arrays.items()}
