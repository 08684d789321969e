"""Averaging several lists of gradients in one process."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry
from gradpipe.pipeline.reduction import check_towers, combine_towers
from gradpipe.torch.training.backend import OPS, as_torch, describe, entry_of, sparse_tensor
from gradpipe.torch.weights.anchor import TableParameter

Pair = tuple[Tensor | None, Tensor]


@torch.no_grad()
def average_gradients(towers: Iterable[Iterable[Pair]]) -> list[Pair]:
    """The mean of lists of ``(gradient, parameter)``, with the first list's parameters.

    A gradient that is None in some lists counts as zero, and stays None if it is in all. One that
    is sparse in all lists stays sparse. The result is on the first parameters' devices.

    Args:
        towers: One list for each copy of the model, with the parameters in the same order.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> towers = [[(torch.tensor([4.0]), weight)], [(None, weight)]]
        >>> gt.average_gradients(towers)[0][0]
        tensor([2.])
    """
    lists = [list(tower) for tower in towers]
    check_towers(lists)
    if any(isinstance(p, TableParameter) and g is not None for tower in lists for g, p in tower):
        raise TypeError(
            "A table's .grad has its rows outside the tensor, so it cannot be averaged here. Call "
            "backward() on each tower's share of the loss, or list gp.Accumulate()."
        )
    parameters = [describe(f"parameter {i}", i, p) for i, (_, p) in enumerate(lists[0])]
    entries = []
    for tower in lists:
        given = zip(parameters, tower, strict=True)
        entries.append(
            [_entry(parameter, grad) for parameter, (grad, _) in given if grad is not None]
        )
    means = {}
    for entry in combine_towers(entries, 1 / len(lists), OPS):
        means[entry.parameter] = (
            as_torch(entry.value) if entry.ids is None else sparse_tensor(entry)
        )
    return [(means.get(parameter), parameter.native) for parameter in parameters]


def _entry(parameter: Parameter, grad: Tensor) -> Entry:
    return entry_of(parameter, grad.to(parameter.native.device))
