"""The parameters of all the tables that one layer reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gradpipe.ids.keys import NO_IDS
from gradpipe.optim.gradients import RowGradients
from gradpipe.pipeline.entries import TableGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.torch import quirks
from gradpipe.torch.training.backend import is_distributed

from .anchor import NATIVE_GRAD, TableParameter
from .stand_in import unobserved


def clear_gradients(anchors: Iterable[TableParameter]) -> None:
    with unobserved():
        for anchor in anchors:
            anchor.inbox.clear()
            NATIVE_GRAD.__set__(anchor, None)


class Anchors:
    """The parameters of a layer's fields, to which its backward pass hands their gradients.

    Attributes:
        group: The fields' tables.
        max_norms: Each field's ``max_norm``, or nothing if no field has one.
    """

    def __init__(
        self, parameters: Sequence[TableParameter], max_norms: Sequence[float | None] = ()
    ) -> None:
        self.parameters = tuple(parameters)
        if len(parameters) == 1:
            self.group = parameters[0].group
        else:
            self.group = StoreGroup([parameter.store for parameter in parameters])
        self.max_norms = max_norms if any(max_norms) else ()
        self._subsets: dict[tuple[int, ...], Anchors] = {}

    def subset(self, fields: tuple[int, ...]) -> Anchors:
        if fields not in self._subsets:
            parameters = [self.parameters[number] for number in fields]
            max_norms = [self.max_norms[number] for number in fields] if self.max_norms else ()
            self._subsets[fields] = Anchors(parameters, max_norms)
        return self._subsets[fields]

    def frozen_fields(self) -> Sequence[int]:
        """Return the numbers of the fields that need no gradient. Call it under `unobserved`."""
        return [n for n, parameter in enumerate(self.parameters) if not parameter.requires_grad]

    def note_ddp(self) -> None:
        """In a forward pass of DDP, note whether that will combine the dense gradients."""
        combines = quirks.ddp_will_combine()
        if combines is not None:
            for parameter in self.parameters:
                parameter.under_ddp = combines

    def deliver(
        self, rows: RowGradients, fields: tuple[int, ...] | None, untaught: Sequence[int]
    ) -> list[Tensor | None]:
        """In a backward pass, hand the tables the gradients of these ``fields``, or of all.

        Returns what autograd passes on for each parameter. That is None, unless something is
        waiting for it: DDP, a hook, or ``autograd.grad``.
        """
        numbers = range(len(self.parameters)) if fields is None else fields
        group = self.group if fields is None else self.group.subset(fields)
        gradients = TableGradients(group, rows, [self.parameters[n].store for n in untaught])
        if self.max_norms:
            self._note_limited_ids(rows, numbers)

        is_plain_backward = torch.autograd._is_checkpoint_valid()  # Not `autograd.grad`, that is.
        unwatched = is_plain_backward and not any(anchor.hooked for anchor in self.parameters)
        for places in group.fields_of.values():  # A shared table gets them once.
            anchor = self.parameters[numbers[places[0]]]
            if not unwatched:
                anchor.stage(gradients)
            elif anchor.inbox or anchor.wrapper() is None:
                anchor.receive(gradients)
            else:  # All that `receive` would do with a step's first gradient.
                anchor.inbox.append(gradients)

        passed_on: list[Tensor | None] = [None] * len(self.parameters)
        if not unwatched or is_distributed():
            with unobserved():
                for number in numbers:
                    passed_on[number] = torch.empty_like(self.parameters[number])
        return passed_on

    def _note_limited_ids(self, rows: RowGradients, numbers: Iterable[int]) -> None:
        """Let each table note the ids that were read with a ``max_norm``."""
        for place, number in enumerate(numbers):
            parameter = self.parameters[number]
            limit = self.max_norms[number]
            if limit is not None and parameter.notes_limits:
                earlier = parameter.limited_ids.get(float(limit), NO_IDS)
                parameter.limited_ids[float(limit)] = np.union1d(earlier, rows.field(place).ids)
