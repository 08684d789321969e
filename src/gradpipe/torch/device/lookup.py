"""Reading the distinct ids of a batch from tables on a device, and their gradient."""

from __future__ import annotations

from typing import cast

import numpy as np
from numpy import ndarray
from torch import Tensor

from gradpipe.engine.contents import Contents
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import Plan, StoreGroup
from gradpipe.torch.training.backend import THREADS

from . import transfer
from .records import Records


def rows_of(group: StoreGroup, plan: Plan) -> Tensor:
    """A row for each id of a plan that `StoreGroup.locate` made, under the group's locks."""
    batch, first = plan.batch, None
    tables = [cast(Contents, store.contents) for store in group.stores]
    positions = np.split(plan.positions, batch.bounds()[1:-1])
    if batch.training and (plan.positions < 0).any():
        pairs = enumerate(zip(tables, positions, strict=True))
        first = np.concatenate(
            [
                table.first_rows(batch.keys(n, own < 0)) * batch.learns(n)
                for n, (table, own) in pairs
            ]
        )
    return Records(tables, positions, first).weights


def gradients(
    group: StoreGroup, plan: Plan, grads: Tensor, fields: tuple[int, ...] | None
) -> RowGradients:
    """`StoreGroup.gradients`, from that of `rows_of`. It stays on the device."""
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
