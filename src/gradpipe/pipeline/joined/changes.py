"""Clamping and scaling by unit: by kernels on whole tables' gradients, and else by `Ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradpipe.optim import flat
from gradpipe.pipeline.backend import Backend
from gradpipe.pipeline.entries import Entry, Part, TableGradients, apply_factors
from gradpipe.pipeline.tensors import Tensor

FactorsFor = Callable[[Tensor, Tensor], Tensor]


class ChangedPart(NamedTuple):
    """New gradients, with a flag for each parameter that says whether its own has changed."""

    part: Part
    flags: Sequence[Any]


def _entries_of(part: Part, ops: Backend) -> list[Entry]:
    return part.split(ops) if isinstance(part, TableGradients) else [part]


def clamp(parts: Sequence[Part], limit: float, ops: Backend) -> list[ChangedPart]:
    results = []
    entries = []
    for part in parts:
        if isinstance(part, Entry) or part.rows.on_device:
            entries += _entries_of(part, ops)
            continue
        if part.factor is not None:
            part = part.with_rows(flat.scaled(part.rows, part.factors, ops.threads))
        results.append(ChangedPart(part, flat.clamp(part.rows, limit, ops.threads).tolist()))
    if entries:
        apply_factors(entries, ops, overwrite=False)
        values = [entry.value for entry in entries]
        flags = ops.exceed(values, limit)
        clamped = ops.clamp(values, -limit, limit, overwrite=True)
        for entry, value, flag in zip(entries, clamped, flags, strict=True):
            entry.norm = None  # Its value may have been changed in place.
            results.append(ChangedPart(entry.with_value(value), [flag]))
    return results


def scale_units(parts: Sequence[Part], factors_for: FactorsFor, ops: Backend) -> list[ChangedPart]:
    results = []
    entries = []
    for part in parts:
        if isinstance(part, TableGradients) and (result := _scale_rows(part, factors_for, ops)):
            results.append(result)
        else:
            entries += _entries_of(part, ops)
    apply_factors(entries, ops, overwrite=False)
    for entry in entries:
        grad = ops.widen(entry.value)
        weights = ops.weights(entry.parameter, entry.ids, entry.partial)
        axes = entry.unit_axes
        factors = ops.widen(factors_for(ops.unit_norms(grad, axes), ops.unit_norms(weights, axes)))
        value = ops.adopt(grad * factors, entry.value)
        results.append(ChangedPart(entry.with_value(value), [ops.any(abs(factors - 1) > 0)]))
    return results


def _scale_rows(part: TableGradients, factors_for: FactorsFor, ops: Backend) -> ChangedPart | None:
    """Give None unless kernels can read both the gradients and the weights."""
    rows = part.rows
    weights = None if rows.on_device else part.group.weights(rows, ops.threads, part.partial)
    if weights is None:
        return None
    if part.factor is not None:
        rows = flat.scaled(rows, part.factors, ops.threads)
    grad_norms: Any = flat.row_norms(rows, rows.values, ops.threads)
    weight_norms: Any = flat.row_norms(rows, weights, ops.threads)
    with np.errstate(invalid="ignore", over="ignore"):
        factors = ops.to_host(factors_for(grad_norms, weight_norms))
    changed_before = np.searchsorted(np.flatnonzero(factors != 1), rows.starts[0])
    flags = (np.diff(changed_before) > 0).tolist()
    return ChangedPart(part.with_rows(flat.scaled_rows(rows, factors, ops.threads)), flags)
