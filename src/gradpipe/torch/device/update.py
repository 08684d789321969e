"""One update of tables on a device. The kernels admit, mark and evict; tensors do the rest."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.engine import rounding
from gradpipe.engine.local_update import LocalUpdate
from gradpipe.kernels import update as kernels
from gradpipe.optim.slots import columns
from gradpipe.torch.embeddings.pooling import limit_in_place

from . import arithmetic, transfer
from .pool import Route
from .records import Records, places_of
from .rows import DeviceRows

_PARTS = "weights", "state"


class DeviceUpdate(LocalUpdate):
    """Preparing computes the new records, and takes all the memory that writing them needs."""

    def _by_field(self, array: ndarray) -> list[ndarray]:
        return np.split(array, self._gradients.starts[0, 1:-1])

    def _prepare(self) -> None:
        super()._prepare()
        tables, gradients = self._local.tables, self._gradients
        for number, storage in self._storages.items():
            tables[number].get_ready_for(self._slots[0], storage)
        targets = [self._storages.get(n) or table.rows for n, table in enumerate(tables)]
        self._revisions = [table.head.revision for table in tables]
        self._pool = pool = cast(DeviceRows, targets[0]).pool
        with torch.no_grad():
            records = self._computed(cast(DeviceRows, targets[0]))
            weights = records.weights
            if pool.layout.half:
                pairs = zip(tables, self._by_field(gradients.ids), strict=True)
                keys = np.concatenate([rounding.keys_for(table.head, ids) for table, ids in pairs])
                weights = arithmetic.rounded(weights, *transfer.send(pool.device, keys))
            self._route = route = pool.route(
                places_of(targets, self._by_field(gradients.positions))
            )
            self._arranged = [route.arranged(values) for values in (weights, records.state)]
            new = [values[route.present :] for values in self._arranged]
            self._new = [(values, torch.empty_like(values)) for values in new]
            self._room = torch.empty((2, len(new[0])), dtype=torch.int64, device=pool.device)

    def _computed(self, target: DeviceRows) -> Records:
        tables, gradients, slots = self._local.tables, self._gradients, self._slots[0]
        positions, first = self._by_field(gradients.positions), None
        if absent := np.flatnonzero(self._notes[kernels.ABSENT, :-1]).tolist():
            first = np.concatenate(list(map(self._first_rows_of, absent)))
        records = Records(tables, positions, first, slots + target.slots[len(slots) :])
        if self._written:
            written = transfer.placed(self._written[0], target.device)
            spans = slice(target.dim), *columns(slots, target.dim).values()
            for column, span in zip((records.weights, *records.columns), spans, strict=False):
                column.copy_(written[:, span])
            return records
        if self._max_norms is not None:
            limit_in_place(records.weights, self._max_norms)
        formula, state = self._method.formulas[0], records.columns[: len(slots)]
        steps = 0 if tables[0].starts_afresh(slots) else tables[0].head.steps
        if tables[0].history and formula.settings.counts_steps:  # A dense row has had them all.
            state[-1].fill_(steps)
        arithmetic.step(formula, steps, records.weights, state, self._scaled(target.device))
        return records

    def _scaled(self, device: torch.device) -> Tensor:
        grads, scales = transfer.placed(self._gradients.rows, device), self._scales
        if (scales == scales[0]).all():
            return grads if scales[0] == 1 else grads * float(scales[0])
        return grads * transfer.placed(
            np.repeat(scales, np.diff(self._gradients.starts[0]))[:, None], device
        )

    def _make_change(self) -> bool:
        tables, positions = self._local.tables, self._gradients.positions
        new = positions < 0
        unchanged = self._revisions == [table.head.revision for table in tables]
        if not (unchanged and self._run(kernels.ADMIT | kernels.STEP | kernels.FINISH)):
            return False
        with torch.no_grad():
            for name, values in zip(_PARTS, self._arranged, strict=True):
                self._route.write(name, values)
            if new.any():
                places = places_of([table.rows for table in tables], self._by_field(positions))
                route = Route(self._pool, places[new], self._room)
                for name, (values, spare) in zip(_PARTS, self._new, strict=True):
                    route.write(name, route.arranged(values, spare))
        for table, own in zip(tables, self._by_field(positions), strict=True):
            table.stamp(own[own >= 0])
        return True
