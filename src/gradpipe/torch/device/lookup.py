"""Reading the distinct ids of a batch from tables on a device, and their gradient."""

from __future__ import annotations

import numpy as np
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.plan import Plan
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.torch.training.backend import THREADS

from . import transfer


def gradients(
    group: StoreGroup, plan: Plan, grads: Tensor, fields: tuple[int, ...] | None
) -> RowGradients:
    """`StoreGroup.gradients`, from that of `read_on_device`. It stays on the device."""
    batch, ids, positions = plan.batch, group.handles(plan, THREADS, fields), plan.positions
    counts, chosen = np.diff(batch.bounds()), list(fields or range(batch.fields))
    if fields is not None or not batch.training:
        owners = np.repeat(np.arange(batch.fields), counts)
        kept: ndarray = np.flatnonzero(
            np.isin(owners, chosen) & (batch.training | (positions >= 0))
        )
        grads = grads.index_select(0, *transfer.send(grads.device, kept))
        ids, positions = ids[kept], positions[kept]
        counts = np.bincount(owners[kept], minlength=batch.fields)[chosen]
    dims = group.widths.dims[: len(chosen)]
    return RowGradients.joined(dims, counts, ids, grads, (positions, plan.epochs[chosen]))
