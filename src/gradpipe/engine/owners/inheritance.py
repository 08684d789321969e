"""An optimizer that meets state which another has left in a table.

TFRA's state is translated for the first optimizer that trains on it, since each framework has its
own names and conventions. Its files do not say which optimizer wrote them.
"""

from __future__ import annotations

import re

import numpy as np

from gradpipe.engine.contents import Contents
from gradpipe.engine.storage.rows import blocks
from gradpipe.optim.slots import Slots

from .ownership import unknown_optimizer

FROM_TFRA = "tfra"  # A key of a table's scalars, until that has happened.
_BLOCK = 65536
_AMBIGUOUS = "velocity", "momentum"  # SGD's fused slots. RMSprop's have another meaning.

# The slots of an imported table, and what the optimizers that keep the same state call them.
_NAMES: dict[tuple[str, ...], list[tuple[str, ...]]] = {
    ("m", "v"): [
        # Adam and Nadam:
        ("m", "v"),
        ("exp_avg", "exp_avg_sq"),
        ("momentum", "velocity"),
        # Adamax:
        ("momentum", "norm"),
        ("exp_avg", "exp_inf"),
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
# What RMSprop's slots are called in any framework, and in an imported table.
_RMSPROP = {
    "rms": "rms",
    "velocity": "rms",
    "square_avg": "rms",
    "momentum": "momentum",
    "momentum_buffer": "momentum",
    "mg": "mg",
    "average_gradient": "mg",
    "grad_avg": "mg",
}


def _sources(
    stored: tuple[str, ...], wanted: tuple[str, ...], optimizer_class: str | None
) -> dict[str, str]:
    """Map each wanted slot to the stored one with its state, or none if that is another kind."""
    if "rms" in stored:
        sources = {name: _RMSPROP.get(name, "") for name in wanted}
        return sources if "rms" in sources.values() and all(sources.values()) else {}
    if stored[0] in _AMBIGUOUS and not re.search("SGD|Momentum", optimizer_class or "SGD"):
        return {}
    if wanted == stored or wanted in _NAMES.get(stored, ()):
        return dict(zip(wanted, stored, strict=True))
    return {}


def _factor(stored: tuple[str, ...], source: str, target: str, rate: float | None) -> float:
    """Return the factor that turns the stored slot ``source`` into the slot ``target``.

    Keras's momentum sums steps, where PyTorch's and graph mode's sums gradients.
    """
    if not rate or "m" in stored:
        return 1.0
    if "rms" in stored:
        return 1 / rate if target == "momentum_buffer" else 1.0
    if (source == "velocity") == (target == "velocity"):
        return 1.0
    return -1 / rate if source == "velocity" else -rate


def _translate_tfra_state(
    table: Contents, slots: Slots, optimizer_class: str | None, rate: float | None
) -> None:
    """Rename and rescale imported state, if it is of the kind that ``slots`` hold."""
    stored = tuple(slot.name for slot in table.rows.slots)
    wanted = tuple(slot.name for slot in slots if slot.per_element)
    sources = _sources(stored, wanted, optimizer_class)
    if not sources:
        return
    factors = {name: _factor(stored, source, name, rate) for name, source in sources.items()}
    table.before_changing_all()
    table.rows.rename({source: name for name, source in sources.items()})
    try:
        table.use_slots(slots)
    except MemoryError:
        table.rows.rename(sources)
        raise
    table.scalars = {} if optimizer_class is None else {optimizer_class: None}
    all_positions = table.index.members().positions
    for block in blocks(len(all_positions), _BLOCK):
        positions = all_positions[block]
        values = np.empty((len(positions), table.dim), np.float32)
        for slot in slots:
            factor = factors.get(slot.name, 1)
            if slot.name.endswith("_started"):
                table.rows.write(positions, np.ones((len(positions), 1), np.float32), slot.name)
            elif factor != 1:
                scaled = table.rows.read(positions, values, slot.name) * np.float32(factor)
                table.rows.write(positions, scaled, slot.name)


def inherit(table: Contents, slots: Slots, optimizer_class: str | None, rate: float | None) -> None:
    """Get a table's state ready for an optimizer. Its class is None if it runs as a kernel.

    No row changes, and the optimizer that left the state can still go on with it.
    """
    if table.state_is_foreign:
        return
    if FROM_TFRA in table.scalars and slots:
        _translate_tfra_state(table, slots, optimizer_class, rate)
    last_class = next(iter(table.scalars), None)
    same_meaning = last_class != FROM_TFRA and (last_class is None) == (optimizer_class is None)
    wanted = [slot.name for slot in slots]
    for name in _AMBIGUOUS:
        if name not in wanted:
            continue
        if same_meaning:
            _rename_slot(table, f"former {name}", name)
        else:
            _rename_slot(table, name, f"former {name}")


def _rename_slot(table: Contents, old: str, new: str) -> None:
    if any(slot.name == old for slot in table.rows.slots):
        table.before_changing_all()
        table.rows.rename({old: new})
        table.set_rows(table.rows)


def carry_state(table: Contents, source: Contents) -> None:
    """Give the table's rows the optimizer state that their ids have in another, or else fresh."""
    slots = source.rows.slots
    owner = table.owner
    table.owner = unknown_optimizer  # So that none of the present state is kept.
    table.set_claimant(source.owner)
    try:
        table.use_slots(slots, table.storage_for(slots))
    finally:
        table.owner = owner
        table.set_claimant(None)
    handles, positions = table.index.members()
    for block in blocks(len(handles), _BLOCK):
        keys = table.space.keys(handles[block])
        records = source.records(source.positions_of(keys), slots)
        table.write_state(positions[block], slots, records[:, table.dim :])
    table.head.steps = source.head.steps
    table.scalars = source.scalars


def is_ambiguous(slots: Slots) -> bool:
    """Say whether a kernel could take these slots of an optimizer without one for its own."""
    return any(slot.name in _AMBIGUOUS for slot in slots)
