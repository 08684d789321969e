"""A table in its layer's ``state_dict``.

``_extra_state`` holds it whole. ``weight`` holds a stamp of it, by which a load sees that the two
come from different states, as when only entries of matching shape were taken, or that the
floating entries were averaged.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradpipe.common.saved import Arrays, Json, decode_json, encode_json, reading
from gradpipe.kernels.runtime import memory
from gradpipe.saving.format.packing import pack
from gradpipe.saving.older import states as older_states
from gradpipe.saving.schema import Schema, differences, refuse
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.torch.distributed.workers import TorchWorkers
from gradpipe.torch.training.backend import several_ranks
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.stand_in import STAMP_SHAPE, StandIn, unobserved

from .entries import Parts, Provenance, Stamp, parts_in

EXTRA = "_extra_state"
MEETING_SECONDS = 20.0
_SOURCE = "a table's saved state"
_ALONE = "the other ranks did not call it"
_NOTES = "entry"  # The array, beside the table's, that has the stamp and the layers' schemas.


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
    return _left_out.get() and anchor.store.local is not None


def _stamp(clock: int, checksum: int) -> float:
    """Make a number that differs between states, and is in float16's range."""
    code = zlib.crc32(str([clock, checksum]).encode()) % 2**26
    return (1 + code % 2**23 / 2**23) * 2.0 ** (code // 2**23 - 13)


def gathered(ranks: TorchWorkers, part: Tensor) -> Tensor | str:
    """Return all shards' parts, or why they cannot be had."""
    return _stacked(ranks, part) if ranks.meet(MEETING_SECONDS) else _ALONE


def _stacked(ranks: TorchWorkers, part: Tensor) -> Tensor | str:
    length = int(ranks.highest(part.shape[1]))
    ranks_on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE") or ranks.size)
    lacks_memory = False
    try:
        memory.require(length * ranks.size * ranks_on_this_machine)
    except MemoryError:
        lacks_memory = True
    if ranks.highest(lacks_memory):
        return "the whole does not fit in memory"
    return ranks.stack(part[0], length)


def _not_whole(why: str) -> RuntimeError:
    return RuntimeError(
        f"state_dict() would have only this rank's part of a table, since {why}. Call it on all "
        "ranks together, or use table.save(). For torch.distributed.checkpoint, or if each rank "
        "saves its own part, create the table with gather=False."
    )


def _window_ranks(anchor: TableParameter) -> TorchWorkers | None:
    owner = anchor.owner()
    return owner.ranks() if owner is not None and owner.window_is_open() else None


def entries(
    anchor: TableParameter,
    key: str,
    state: Mapping[str, object],
    layers: Mapping[str, Schema],
) -> tuple[Parts, Stamp]:
    """Make both entries. Layers that share a table get the same ones, as tied weights do.

    ``layers`` has the records to note, by the prefix of their layer.
    """
    for entry in (entry for entry in state.values() if isinstance(entry, Parts)):
        if entry.provenance.owner() is anchor and key not in entry.provenance.keys:
            entry.provenance.keys.append(key)
            _note_more(entry, layers)
            return entry, entry.stamp
    store = anchor.store
    arrays = store.snapshot()
    provenance = Provenance(weakref.ref(anchor), _load_in_place, keys=[key], layers=dict(layers))
    checksum = zlib.crc32(arrays["rows"].ravel().data) if "rows" in arrays else 0
    gathers = False
    if isinstance(store, ShardedStore) and store.peers.size > 1:
        assert isinstance(store.peers, TorchWorkers)
        gathers = store.gathers
        provenance.ranks = store.peers
        provenance.partial = not gathers
        if gathers and not store.peers.meet(MEETING_SECONDS):
            raise _not_whole(_ALONE)
        checksum = int(store.peers.total(np.array([checksum]))[0]) if gathers else 0  # One for all.
    elif store.replicated and store.space.has_strings and (ranks := _window_ranks(anchor)):
        # Each knows the strings in its own window.
        provenance.ranks = ranks
        provenance.partial = True
        provenance.copies = True
    stamp = _stamp(decode_json(arrays["header"]).get("clock", 0), checksum)
    notes = encode_json({"stamp": stamp, "layers": layers})
    arrays[_NOTES] = notes
    content = torch.from_numpy(pack(arrays))[None]
    if gathers and provenance.ranks is not None:
        if isinstance(whole := _stacked(provenance.ranks, content), str):
            raise _not_whole(whole)
        content = whole
    parts = Parts.of(content, provenance)
    weight = anchor.element().new_full(STAMP_SHAPE, stamp)
    parts.stamp = Stamp.of(weight, Provenance(weakref.ref(anchor), _check_copied_stamp))
    return parts, parts.stamp


def _note_more(entry: Parts, layers: Mapping[str, Schema]) -> None:
    """Add the records of another layer that shares the table."""
    noted = entry.provenance.layers
    if layers.keys() <= noted.keys():
        return
    noted.update(layers)
    rows = []
    for arrays in parts_in(entry.plain(), _SOURCE):
        arrays[_NOTES] = encode_json({**decode_json(arrays[_NOTES]), "layers": noted})
        rows.append(torch.from_numpy(pack(arrays)))
    with unobserved():
        entry.data = rows[0][None] if len(rows) == 1 else pad_sequence(rows, batch_first=True)


def is_loaded_stamp(anchor: TableParameter, weight: Tensor) -> bool:
    return anchor.loaded_stamp is not None and _agrees(weight, anchor.loaded_stamp)


def _check_copied_stamp(anchor: TableParameter, weight: Tensor, _: Provenance) -> None:
    if not is_loaded_stamp(anchor, weight):
        raise RuntimeError(
            f"Copying into the weight of {anchor.table!r} does not reach the table's rows, which "
            f"are in the entry {EXTRA}. Use load_state_dict()."
        )


def _agrees(weight: Tensor, stamp: float) -> bool:
    """Say whether it is the stamp, which a cast of the whole state may have rounded."""
    with unobserved():
        if weight.shape != STAMP_SHAPE:
            return False
        exact = torch.tensor(stamp, dtype=torch.float32, device="cpu")
        casts = [exact, exact.half(), exact.bfloat16()]
        return any(float(weight) == float(cast.to(weight.dtype)) for cast in casts)


def _notes_in(entry: object) -> Json:
    """Read an entry's notes. Older ones have none, and what is wrong with one, `load` will say."""
    try:
        with reading(_SOURCE):
            return dict(decode_json(parts_in(entry, _SOURCE)[0][_NOTES]))
    except ValueError:
        return {}


def is_loaded(anchor: TableParameter, entry: object) -> bool:
    """Say whether an entry is a copy of the one that the table has taken, as far as it tells."""
    return _notes_in(entry).get("stamp") in (None, anchor.loaded_stamp)


def noted_schemas(entry: object, prefix: str | None) -> list[Schema]:
    """Return the records of the layer with this prefix, or else of all that had the table.

    A state's keys may have gained or lost a common prefix since, such as ``module.``.
    """
    layers = _notes_in(entry).get("layers", {})
    if prefix is None:
        return list(layers.values())
    if prefix in layers:
        return [layers[prefix]]
    alike = [name for name in layers if name.endswith(f".{prefix}") or prefix.endswith(f".{name}")]
    return [layers[name] for name in alike or layers]


def check_schema(candidates: Sequence[Schema], present: Schema, name: str) -> None:
    """Refuse a load at once, as PyTorch would at its end, unless one of the candidates fits."""
    try:
        with reading(name.rstrip(".")):
            refuse(min((differences(saved, present) for saved in candidates), key=len, default=[]))
    except ValueError as error:
        raise RuntimeError(str(error).removesuffix(" Nothing was changed.")) from None


def _load_in_place(anchor: TableParameter, entry: Tensor, provenance: Provenance) -> None:
    """Load what has been copied into a table's entry, as by ``torch.distributed.checkpoint``."""
    for prefix, records in provenance.layers.items():
        check_schema(noted_schemas(entry, prefix), records, prefix or "the layer")
    load(anchor, entry)


def load(anchor: TableParameter, entry: object, weight: Tensor | None = None) -> None:
    parts: list[Arrays] = parts_in(entry, _SOURCE)
    with reading(_SOURCE):
        if not parts:
            raise ValueError("it was saved under the name of another layer, which shared the table")
        header = decode_json(parts[0]["header"])
        if not header.get("shard") and several_ranks():  # Each rank's copy, or one for all.
            parts = [parts[dist.get_rank() % len(parts)]]
        notes = [part.pop(_NOTES) for part in parts if _NOTES in part]
        stamp = float(decode_json(notes[0])["stamp"]) if notes else older_states.stamp_of(header)
        if not (weight is None or isinstance(weight, StandIn) or _agrees(weight, stamp)):
            raise ValueError(
                f"its weight and its {EXTRA}, which has the table's rows, come from different "
                "states, or the weight was averaged. Take both from one state, whatever their "
                "shapes. To average models, use lerp_() on their parameters"
            )
    anchor.store.restore(*parts)
    anchor.loaded_stamp = stamp
