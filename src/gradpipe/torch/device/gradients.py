"""The gradient of rows that were read on a device."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from gradpipe.engine.plan import Plan
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.torch.training.backend import THREADS

from . import transfer


def by_field(
    group: StoreGroup, plan: Plan, grads: Tensor, fields: tuple[int, ...] | None
) -> RowGradients:
    """Do what `StoreGroup.gradients` does, for distinct ids. The rows stay on the device."""
    batch = plan.batch
    ids = group.handles(plan, THREADS, fields)
    positions = plan.positions
    counts = np.diff(batch.bounds())
    chosen = list(fields or range(batch.fields))
    if fields is not None or not batch.training:
        field_of_each_id = np.repeat(np.arange(batch.fields), counts)
        can_learn = batch.training | (positions >= 0)
        kept = np.flatnonzero(np.isin(field_of_each_id, chosen) & can_learn)
        grads = grads.index_select(0, *transfer.send(grads.device, kept))
        ids = ids[kept]
        positions = positions[kept]
        counts = np.bincount(field_of_each_id[kept], minlength=batch.fields)[chosen]
    dims = group.widths.dims[: len(chosen)]
    return RowGradients.joined(dims, counts, ids, grads, (positions, plan.epochs[chosen]))
