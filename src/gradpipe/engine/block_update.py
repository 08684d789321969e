"""An update by an optimizer without a kernel, on the records of many tables at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.kernels import update as update_kernels
from gradpipe.kernels.flat import records as kernels
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.kernels.widths import widths_of
from gradpipe.optim.gradients import RowGradients
from gradpipe.optim.plan import Transaction
from gradpipe.optim.slots import Slots, shapes

from .field_tables import FieldTables
from .local_update import Computed, LocalUpdate, Method, UpdateRequest


class Block(NamedTuple):
    """Copies of all records of one width, for an optimizer to change in place.

    Attributes:
        state: For each slot, ``[rows, width]`` or ``[rows]``.
        started: So many first rows have been stepped before, by the mark in their last slot.
    """

    rows: ndarray
    grads: ndarray
    state: list[ndarray]
    started: int


def can_update_in_blocks(fields: FieldTables, slots: Slots, optimizer_class: str) -> bool:
    """Say whether this optimizer has left all tables at one step, and kernels can do the rest."""
    if fields.on_disk or fields.catching_up or fields.with_initializer_function or fields.devices():
        return False
    steps = fields.tables[0].head.steps
    scalars = fields.tables[0].scalars
    if list(scalars) != [optimizer_class] or scalars[optimizer_class] is None:
        return False
    for table in fields.tables:
        has_slots = table.rows.slots == slots or shapes(table.rows.slots) == shapes(slots)
        is_at_that_step = table.head.steps == steps and table.scalars == scalars
        if not (has_slots and is_at_that_step) or table.state_is_foreign:
            return False
    return not fields.have_collisions()


class BlockUpdate(LocalUpdate):
    """Making one fetches the records. Their tables must pass `can_update_in_blocks`.

    Attributes:
        blocks: One for each width.
        scalars: What the optimizer has left in the tables beside its slots, by its class.
    """

    def __init__(
        self,
        fields: FieldTables,
        gradients: RowGradients,
        scales: ndarray,
        slots: Slots,
        threads: Threads,
    ) -> None:
        self.steps = fields.tables[0].head.steps
        self.scalars = fields.tables[0].scalars
        self.blocks: list[Block] = []
        self._slots = slots
        self._copies: list[kernels.Block] = []
        method = Method.without_kernel(slots)
        request = UpdateRequest(gradients, method, threads, scales, computed=Computed(None, {}))
        fields.locks.run(self._prepare_and_fetch, fields, request)

    def _prepare_and_fetch(self, fields: FieldTables, request: UpdateRequest) -> None:
        super().__init__(fields, request)
        gradients = self._gradients
        dims = widths_of(gradients.dims).dim_array
        counts = gradients.starts[0, 1:] - gradients.starts[0, :-1]
        places = memory.empty(gradients.ids.shape, np.int32)
        per_element = sum(slot.per_element for slot in self._slots)
        for dim in dict.fromkeys(gradients.dims):
            count = int(counts[dims == dim].sum())
            planes = memory.empty((kernels.FIRST_STATE + per_element, count, dim))
            numbers = memory.empty((len(self._slots) - per_element, count))
            copy = kernels.Block(places, planes, numbers)
            started = kernels.place(fields.cells, gradients.starts, gradients.positions, copy)
            self._copy(copy, write=False)
            self._copies.append(copy)
            matrices = iter(planes[kernels.FIRST_STATE :])
            vectors = iter(numbers)
            state = [next(matrices if slot.per_element else vectors) for slot in self._slots]
            self.blocks.append(
                Block(planes[kernels.ROWS], planes[kernels.GRADIENTS], state, started)
            )

    def _copy(self, block: kernels.Block, write: bool) -> None:
        gradients = self._gradients
        kernels.copy(
            self._request.threads.team(2 * block.planes.size),
            self._fields.cells,
            gradients.starts,
            widths_of(gradients.dims).dim_array,
            gradients.ids,
            gradients.positions,
            gradients.values,
            self._request.scales,
            block,
            write,
        )

    def transaction(self, scalars: Json) -> Transaction:
        """Finish preparing, once the blocks have been stepped."""
        self._request = self._request._replace(computed=Computed(None, scalars))
        return Transaction(self.commit)

    def _make_change(self) -> bool:
        if not self._run(update_kernels.ADMIT | update_kernels.STEP):
            return False
        for block in self._copies:
            self._copy(block, write=True)
        self._run(update_kernels.FINISH)
        return True
