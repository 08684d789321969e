"""Moving a table with its layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradpipe.engine.options import Options
from gradpipe.engine.storage.devices import Device, Gathering
from gradpipe.optim.gradients import Floats
from gradpipe.optim.slots import Slots
from gradpipe.tables.stores.protocol import Store

from . import transfer
from .records import GatheredRecords
from .rows import PagedRows


@dataclass(frozen=True)
class TorchDevice(Device):
    device: torch.device

    def new_rows(self, options: Options, slots: Slots) -> PagedRows:
        return PagedRows(options, slots, self.device)

    def join(self, vectors: Sequence[Floats]) -> Tensor:
        return torch.cat([transfer.placed(vector, self.device) for vector in vectors])

    def gather(self, request: Gathering) -> GatheredRecords:
        return GatheredRecords(request)


def device_for(device: torch.device) -> TorchDevice | None:
    """Return the place for a table's records. The CPU is the host, which needs none."""
    return None if device.type == "cpu" else TorchDevice(device)


def follow(store: Store, device: torch.device) -> None:
    """Move the records of a table whose ``storage`` is the device."""
    if store.options.storage == "device" and store.local is not None:
        store.local.move_to(device_for(device))
