"""An optimizer's ``get_slot``, for the tables that it trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gradpipe.keras_base.anchor import link_of
from gradpipe.keras_base.training.formulas import MakeFormula
from gradpipe.tables.table import Table
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, Variable

from .readers import SlotReader
from .variable import Variable as TableVariable

_FRAMEWORK_NAMES = {"velocity": "momentum", "v_max": "vhat"}  # Where the kernels' names differ.
_ANY_SETTING = 0.5  # It serves as a rate, a momentum or a beta.


class TableSlots:
    """The slots that one optimizer keeps in tables, under the names that its framework uses."""

    def __init__(self) -> None:
        self._readers: dict[tuple[object, str], SlotReader] = {}  # By table's link, and name.

    @property
    def names(self) -> list[str]:
        """The slots' distinct names, in the order in which they were added."""
        return list(dict.fromkeys(name for _, name in self._readers))

    def _add(self, placeholder: Variable, name: str, stored_as: str, first_value: Tensor) -> None:
        link = link_of(placeholder)
        if link is not None and isinstance(link.table, Table):
            self._readers[link, name] = SlotReader(link.table, stored_as, first_value)

    def add_kernel_slots(
        self, placeholder: Variable, make_formula: MakeFormula | None, setting_count: int
    ) -> None:
        """Note the slots of a table that a kernel trains by the optimizer's formula.

        A table with a rule of its own has none of the optimizer's slots.
        """
        link = link_of(placeholder)
        if make_formula is None or link is None or link.store.options.rule is not None:
            return
        # The real settings may be tensors that only a run can tell.
        formula = make_formula(*[_ANY_SETTING] * setting_count)
        for slot in formula.slots:
            name = _FRAMEWORK_NAMES.get(slot.name, slot.name)
            self._add(placeholder, name, slot.name, slot.initial)

    def add_stepped_slots(self, placeholder: Variable, first_values: Mapping[str, Tensor]) -> None:
        """Note the slots of a table on whose rows the optimizer itself runs."""
        for name, first_value in first_values.items():
            self._add(placeholder, name, name, 0.0 if first_value is None else first_value)

    def find(
        self, variable: Variable, name: str, get_dense_slot: Callable[..., Tensor] | None
    ) -> Tensor:
        """Return a slot of a table, given by its `Variable` or its placeholder, or else None.

        For any other variable, ``get_dense_slot`` answers.
        """
        if isinstance(variable, TableVariable):
            variable = variable.layer.embeddings
        link = link_of(variable)
        if link is None:
            return None if get_dense_slot is None else get_dense_slot(variable, name)
        if quirks.checkpoint_is_collecting_slots():  # It saves a table's slots with the table.
            return None
        return self._readers.get((link, name))
