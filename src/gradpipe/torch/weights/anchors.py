"""The parameters of many tables at once, so that a usual step runs no Python for each."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gradpipe.ids.keys import NO_IDS
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.torch import quirks
from gradpipe.torch.training.backend import is_distributed

from .anchor import NATIVE_GRAD, Delivery, Inbox, TableParameter
from .stand_in import unobserved

_WRAPPER, _HOOKED = operator.attrgetter("wrapper"), operator.attrgetter("hooked")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_exhaust = collections.deque[object](maxlen=0).extend


def clear_gradients(anchors: Iterable[TableParameter], inboxes: Iterable[Inbox]) -> None:
    _exhaust(map(list.clear, inboxes))
    with unobserved():
        _exhaust(map(NATIVE_GRAD.__set__, anchors, itertools.repeat(None)))


def restore_gradients(inboxes: Sequence[Inbox], contents: Sequence[Inbox]) -> None:
    _exhaust(map(list.clear, inboxes))
    _exhaust(map(list.extend, inboxes, contents))


class Anchors:
    """The parameters of a layer's fields. In the usual step, no Python runs for each of them."""

    def __init__(self, parameters: Sequence[TableParameter]) -> None:
        self.parameters = tuple(parameters)
        alone = len(parameters) == 1
        self.group = parameters[0].group if alone else StoreGroup([p.store for p in parameters])
        self.max_norms: Sequence[float | None] = ()  # Of the fields' layers, if any has one.
        self._inboxes = [parameter.inbox for parameter in parameters]
        self._subsets: dict[tuple[int, ...], Anchors] = {}
        self._distinct = len(self.group.fields_of) == len(parameters)

    def subset(self, fields: tuple[int, ...]) -> Anchors:
        if fields not in self._subsets:
            self._subsets[fields] = Anchors([self.parameters[number] for number in fields])
        subset = self._subsets[fields]
        subset.max_norms = [self.max_norms[number] for number in fields] if self.max_norms else ()
        return subset

    def are(self, parameters: Sequence[object]) -> bool:
        same = all(map(operator.is_, self.parameters, parameters))
        return same and len(parameters) == len(self.parameters)

    def frozen_fields(self) -> Sequence[int]:
        """Give the numbers of those that need no gradient. Call it under `unobserved`."""
        if all(map(_REQUIRES_GRAD, self.parameters)):
            return ()
        return [n for n, parameter in enumerate(self.parameters) if not parameter.requires_grad]

    def _note_limited(self, gradients: RowGradients, numbers: Iterable[int]) -> None:
        for place, number in enumerate(numbers):
            parameter, limit = self.parameters[number], self.max_norms[number]
            if limit is not None and parameter.notes_limits:
                earlier = parameter.limited_ids.get(float(limit), NO_IDS)
                parameter.limited_ids[float(limit)] = np.union1d(
                    earlier, gradients.field(place).ids
                )

    def note_ddp(self) -> None:
        if (combines := quirks.ddp_will_combine()) is not None:
            for parameter in self.parameters:
                parameter.under_ddp = combines

    def deliver(
        self, gradients: RowGradients, fields: tuple[int, ...] | None, untaught: Sequence[int]
    ) -> list[Tensor | None]:
        """In a backward pass, hand the tables their gradients. Returns what autograd passes on.

        That is nothing, unless something is waiting for it: DDP, a hook, or ``autograd.grad``.
        """
        anchors = self.parameters
        group = self.group if fields is None else self.group.subset(fields)
        delivery = Delivery(group, gradients, [anchors[number].store for number in untaught])
        accumulates = torch.autograd._is_checkpoint_valid()  # Into every parameter, that is.
        direct = accumulates and not any(map(_HOOKED, anchors))
        usual = direct and fields is None and self._distinct and not any(self._inboxes)
        numbers = range(len(anchors)) if fields is None else fields
        if self.max_norms:
            self._note_limited(gradients, numbers)
        if usual and None not in map(operator.call, map(_WRAPPER, anchors)):
            _exhaust(map(list.append, self._inboxes, itertools.repeat(delivery)))
        else:
            for anchor in {id(anchors[n]): anchors[n] for n in numbers}.values():
                (anchor.receive if direct else anchor.stage)(delivery)
        natives: list[Tensor | None] = [None] * len(anchors)
        if not direct or is_distributed():
            with unobserved():
                for number in numbers:
                    natives[number] = torch.empty_like(anchors[number])
        return natives
