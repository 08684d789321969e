"""An optimizer that meets state which another has left in a table.

TFRA's state is translated for the first optimizer that trains on it, since each framework has its
own names and conventions. Its files do not say which optimizer wrote them.
"""

from __future__ import annotations

import re

import numpy as np

from gradpipe.engine.contents import Contents
from gradpipe.optim.slots import Slots

from .ownership import unknown_optimizer

FROM_TFRA = "tfra"  # A key of a table's scalars, until that has happened.
_BLOCK = 65536
_AMBIGUOUS = "velocity", "momentum"  # SGD's fused slots. RMSprop's have another meaning.

# The slots of an imported table, and what the optimizers that keep the same state call them.
_NAMES: dict[tuple[str, ...], list[tuple[str, ...]]] = {
    ("m", "v"): [
        *(("m", "v"), ("exp_avg", "exp_avg_sq"), ("momentum", "velocity")),  # Adam and Nadam
        *(("momentum", "norm"), ("exp_avg", "exp_inf")),  # Adamax
    ],
    ("velocity",): [("velocity",), ("momentum",), ("momentum_buffer",)],
    ("momentum",): [("velocity",), ("momentum",), ("momentum_buffer",)],
    ("accumulator",): [("sum",)],
    ("accumulator", "linear"): [("accum", "linear")],
    ("accum_grad", "accum_var"): [
        ("accumulated_grad", "accumulated_delta_var"),
        ("square_avg", "acc_delta"),
        ("accum", "accum_update"),
    ],
}
_RMSPROP = {
    **dict.fromkeys(("rms", "velocity", "square_avg"), "rms"),
    **dict.fromkeys(("momentum", "momentum_buffer"), "momentum"),
    **dict.fromkeys(("mg", "average_gradient", "grad_avg"), "mg"),
}


def _sources(held: tuple[str, ...], wanted: tuple[str, ...], kind: str | None) -> dict[str, str]:
    """For each wanted slot, the one that holds its state. Empty if it is another kind of state."""
    if "rms" in held:
        sources = {name: _RMSPROP.get(name, "") for name in wanted}
        return sources if "rms" in sources.values() and all(sources.values()) else {}
    if held[0] in _AMBIGUOUS and not re.search("SGD|Momentum", kind or "SGD"):
        return {}
    if wanted == held or wanted in _NAMES.get(held, ()):
        return dict(zip(wanted, held, strict=True))
    return {}


def _factor(held: tuple[str, ...], source: str, name: str, rate: float | None) -> float:
    """Keras's momentum sums steps, where PyTorch's and graph mode's sums gradients."""
    if not rate or "m" in held:
        return 1.0
    if "rms" in held:
        return 1 / rate if name == "momentum_buffer" else 1.0
    if (source == "velocity") == (name == "velocity"):
        return 1.0
    return -1 / rate if source == "velocity" else -rate


def _translate(table: Contents, slots: Slots, kind: str | None, rate: float | None) -> None:
    held = tuple(slot.name for slot in table.rows.slots)
    sources = _sources(held, tuple(slot.name for slot in slots if slot.per_element), kind)
    if not sources:
        return
    factors = {name: _factor(held, source, name, rate) for name, source in sources.items()}
    table.before_changing_all()
    table.rows.rename({source: name for name, source in sources.items()})
    try:
        table.use_slots(slots)
    except MemoryError:
        table.rows.rename(sources)
        raise
    table.scalars = {} if kind is None else {kind: None}
    every = table.index.items()[1]
    for at in range(0, len(every), _BLOCK):
        positions = every[at : at + _BLOCK]
        values = np.empty((len(positions), table.dim), np.float32)
        for slot in slots:
            if slot.name.endswith("_started"):
                table.rows.write(positions, np.ones((len(positions), 1), np.float32), slot.name)
            elif (factor := factors.get(slot.name, 1)) != 1:
                scaled = table.rows.read(positions, values, slot.name) * np.float32(factor)
                table.rows.write(positions, scaled, slot.name)


def inherit(table: Contents, slots: Slots, kind: str | None, rate: float | None) -> None:
    """Get a table's state ready for an optimizer: a fused one, or that of the class ``kind``.

    No row changes, and the optimizer that left the state can still go on with it.
    """
    if table.state_is_foreign:
        return
    if FROM_TFRA in table.scalars and slots:
        _translate(table, slots, kind, rate)
    owner = next(iter(table.scalars), None)
    for name in _AMBIGUOUS:
        names = [slot.name for slot in table.rows.slots]
        if name in (slot.name for slot in slots):
            if owner != FROM_TFRA and (owner is None) == (kind is None):
                old, new = f"former {name}", name
            else:
                old, new = name, f"former {name}"
            if old in names:
                table.before_changing_all()
                table.rows.rename({old: new})
                table.set_rows(table.rows)


def carry_state(table: Contents, source: Contents) -> None:
    """Give the table's rows the optimizer state that their ids have in another, or else fresh."""
    slots, owner = source.rows.slots, table.owner
    table.owner, table.claimant = unknown_optimizer, source.owner
    try:
        table.use_slots(slots, table.storage_for(slots))
    finally:
        table.owner, table.claimant = owner, None
    handles, positions = table.index.items()
    for start in range(0, len(handles), _BLOCK):
        block = slice(start, start + _BLOCK)
        keys = table.space.keys(handles[block])
        records = source.records(source.index.find(source.space.handles(keys)), slots)
        table.write_state(positions[block], slots, records[:, table.dim :])
    table.head.steps, table.scalars = source.head.steps, source.scalars


def is_ambiguous(slots: Slots) -> bool:
    """Whether a kernel could take these slots of an optimizer without one for its own."""
    return any(slot.name in _AMBIGUOUS for slot in slots)
