"""An optimizer's ``get_slot``, for the tables that it trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gradpipe.common.callers import called_from
from gradpipe.pipeline.backend import Tensor
from gradpipe.tables.table import Table
from gradpipe.tensorflow.graph import Variable
from gradpipe.tensorflow.training.tables import MakeFormula
from gradpipe.tensorflow.weights.anchor import link_of

from . import variable as tfra

_KNOWN_AS = {"velocity": "momentum", "v_max": "vhat"}  # Fused slots, by the frameworks' names.


class TableSlots:
    def __init__(self) -> None:
        self._slots: dict[tuple[object, str], tfra.Slot] = {}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self._slots))

    def _add(self, placeholder: Variable, name: str, stored_as: str, first: Tensor) -> None:
        link = link_of(placeholder)
        if link is not None and isinstance(link.table, Table):
            self._slots[link, name] = tfra.Slot(link.table, stored_as, first)

    def by_formula(self, placeholder: Variable, formula: MakeFormula | None, settings: int) -> None:
        """A table with a rule of its own has none of the optimizer's."""
        link = link_of(placeholder)
        if formula is not None and link is not None and link.store.options.rule is None:
            for slot in formula(*[0.5] * settings).slots:
                self._add(placeholder, _KNOWN_AS.get(slot.name, slot.name), slot.name, slot.initial)

    def by_steps(self, placeholder: Variable, firsts: Mapping[str, Tensor]) -> None:
        for name, first in firsts.items():
            self._add(placeholder, name, name, 0.0 if first is None else first)

    def find(self, var: Variable, name: str, otherwise: Callable[..., Tensor] | None) -> Tensor:
        """Of a table, by its `Variable` or its placeholder; of any other, ``otherwise``."""
        link = link_of(var.layer.embeddings if isinstance(var, tfra.Variable) else var)
        if link is not None:  # A checkpoint asks too, and has them with the table.
            return None if called_from("checkpoint.util", 6) else self._slots.get((link, name))
        return None if otherwise is None else otherwise(var, name)
