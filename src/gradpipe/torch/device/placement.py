"""Moving a table with its layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.common.signals import held
from gradpipe.engine.contents import Contents
from gradpipe.engine.options import Options
from gradpipe.engine.storage.devices import Device
from gradpipe.engine.storage.rows import HostRows
from gradpipe.optim.gradients import Floats
from gradpipe.optim.slots import Slots
from gradpipe.tables.stores.protocol import Store

from . import transfer
from .records import Records
from .rows import DeviceRows
from .update import DeviceUpdate


@dataclass(frozen=True)
class OnDevice(Device):
    device: torch.device
    update = DeviceUpdate

    def __call__(self, options: Options, slots: Slots) -> DeviceRows:
        return DeviceRows(options, slots, self.device)

    def join(self, vectors: Sequence[Floats]) -> Tensor:
        return torch.cat(list(map(functools.partial(transfer.placed, device=self.device), vectors)))

    def fetch(self, table: Contents, positions: ndarray, first: ndarray, slots: Slots) -> Tensor:
        records = Records([table], [positions], first, slots)
        return torch.cat([records.weights, *records.columns], 1)


def follow(store: Store, device: torch.device) -> None:
    """Move the records of a table whose ``storage`` is the device. The CPU is the host."""
    if store.options.storage == "device" and store.contents is not None:
        with held, store.lock:
            store.contents.move(HostRows if device.type == "cpu" else OnDevice(device))
