"""Tables' gradients beside ``DistributedDataParallel``, which combines only dense ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradpipe.torch.training.backend import merged_gradient, on_host
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.values import TableValue

from .workers import TorchWorkers

MEETING_SECONDS = 20.0


def combine_gradients(anchors: Sequence[TableParameter], ranks: TorchWorkers) -> None:
    """Give every rank the mean of the tables' gradients, because stock code is about to read one.

    The step combines the ranks' gradients again, and gets the same from these equal ones.
    """
    if not ranks.meet(MEETING_SECONDS):
        raise RuntimeError(
            "Under DDP, reading a table's gradient needs the other ranks' shares, and they did not "
            "read theirs. Read it on all ranks together, or use optimizer.last_step.global_norm."
        )
    values = [anchor.gradient_value() for anchor in anchors]
    sent = []
    for value in values:
        keys, rows, _ = value.read()
        sent += [torch.from_numpy(value.store.space.pack(keys)), rows.float().cpu()]
    received = ranks.gather(sent)
    for value, message, rows in zip(values, received[::2], received[1::2], strict=True):
        handles = value.store.receive(on_host(message))
        if len(handles):
            mean = merged_gradient(handles, rows / ranks.size)
            value.become(TableValue.of_gradients(value.store, mean, value.sources.untaught))
        value.combine = None


def share_overflow(anchors: Sequence[TableParameter], ranks: TorchWorkers, found: bool) -> bool:
    """Let every rank's ``GradScaler`` see an overflow in one rank's rows, so that scales agree."""
    if not ranks.highest(float(found)):
        return False
    for anchor in anchors:
        if (flag := anchor.overflow_flag()) is not None:
            flag.fill_(1)
    return True
