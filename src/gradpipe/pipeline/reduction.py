"""Combining gradients: across workers, across one process's replicas, and across towers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradpipe.tables.stores.protocol import Placement

from .backend import Backend, Parameter, Tensor, Workers
from .entries import Entry, apply_factors, dense_value, wide
from .gradients import Gradients, absent_of, entries_of, rebuilt

COMPRESSED = {"fp16": "float16", "bf16": "bfloat16"}
BUCKET_BYTES = 16 << 20
_NONE, _SPARSE, _DENSE = range(3)


def buckets(kinds: Sequence[object], sizes: Sequence[int]) -> list[list[int]]:
    """Runs of tensors of one kind that together are about `BUCKET_BYTES`, by position."""
    runs: list[list[int]] = []
    filled = 0
    for i, size in enumerate(sizes):
        if not runs or kinds[i] != kinds[i - 1] or filled >= BUCKET_BYTES:
            runs.append([])
            filled = 0
        runs[-1].append(i)
        filled += size
    return runs


def add_entries(entries: Sequence[Entry], ops: Backend) -> Entry:
    """The sum of one parameter's gradients, which is sparse if they all are."""
    if len(entries) == 1:
        return entries[0]
    parameter = entries[0].parameter
    factors = [1.0 if entry.factor is None else entry.factor for entry in entries]
    if all(entry.ids is not None for entry in entries):
        rows = ops.add_scaled([None] * len(entries), [e.value for e in entries], factors)
        joined = ops.concat([entry.ids for entry in entries]), ops.concat(rows)
        ids, value, norm = ops.merge(*joined, parameter.store is not None)
        return Entry(parameter, value, ids, norm)
    total = None
    for entry, factor in zip(entries, factors, strict=True):
        (total,) = ops.add_scaled([total], [dense_value(entry, ops)], [factor])
    return Entry(parameter, total)


def by_parameter(towers: Sequence[Sequence[Entry]]) -> dict[Parameter, list[Entry]]:
    found: dict[Parameter, list[Entry]] = {}
    for entries in towers:
        for entry in entries:
            if entry.present is not False:
                found.setdefault(entry.parameter, []).append(entry)
    return found


def combine_towers(towers: Sequence[Sequence[Entry]], factor: float, ops: Backend) -> list[Entry]:
    """``factor`` times the sum over towers, in new tensors. A missing gradient counts as zero."""
    result = []
    for entries in by_parameter(towers).values():
        total = add_entries(entries, ops)
        (value,) = ops.add_scaled([None], [total.value], [factor])
        result.append(total.with_value(ops.cast(value, total.parameter.dtype)))
    return result


def check_towers(towers: Sequence[Sequence[tuple[Tensor, Tensor]]]) -> None:
    if not towers or any(len(tower) != len(towers[0]) for tower in towers):
        raise ValueError(
            f"The towers have {[len(tower) for tower in towers]} pairs. Pass one or more lists of "
            "(gradient, parameter), with the same parameters in the same order."
        )
    for position, pairs in enumerate(zip(*towers, strict=True)):
        if any(parameter.shape != pairs[0][1].shape for _, parameter in pairs):
            raise ValueError(
                f"The towers' parameters at position {position} have different shapes. "
                "List the parameters in the same order in every tower."
            )


def _with_results(
    grads: Gradients, results: dict[Parameter, Entry], parameters: Sequence[Parameter]
) -> Gradients:
    absent = [p for p in absent_of(grads) if p not in results or results[p].present is not True]
    return rebuilt(grads, [results[p] for p in parameters if p in results], absent)


def _presence(entries: Sequence[Entry], ops: Backend) -> Tensor:
    """How many of the gradients turn out to be there."""
    return sum(ops.cast(entry.present, "float64") for entry in entries)


def across_replicas(
    replicas: Sequence[tuple[Gradients, Tensor]],
    summed: bool,
    parameters: Sequence[Parameter],
    ops: Backend,
) -> tuple[Gradients, Tensor]:
    """The sum or the weighted mean of this process's gradients, and their total weight."""
    total = ops.stack([sum(weight for _, weight in replicas)])[0]
    divisor = ops.where(total > 0, total, 1.0)
    shares = [entries_of(g if summed else g.scaled(weight / divisor)) for g, weight in replicas]
    results = {}
    for parameter, entries in by_parameter(shares).items():
        sure = any(entry.present is True for entry in entries)
        present = True if sure else _presence(entries, ops) > 0
        results[parameter] = add_entries(entries, ops)
        results[parameter].present = present
    return _with_results(replicas[0][0], results, parameters), total


@dataclass(frozen=True)
class Reduction:
    """``op`` and ``compression`` are `AllReduce`'s. ``only_tables`` that are not replicated are
    reduced beside DDP, which has done the rest."""

    ops: Backend
    workers: Workers
    op: str | None = None
    compression: str | None = None
    only_tables: bool = False

    def _covers(self, parameter: Parameter) -> bool:
        if self.only_tables:
            return parameter.store is not None and not parameter.store.replicated
        return not parameter.reduced

    def across_workers(
        self, grads: Gradients, weight: Tensor, parameters: Sequence[Parameter]
    ) -> tuple[Gradients, Tensor]:
        """This process's gradients and weight, to everyone's."""
        ops, workers = self.ops, self.workers
        undo = 1 if self.op else workers.loss_divisor
        if workers.size == 1:
            return grads if undo == 1 else grads.scaled(undo), weight
        found = {e.parameter: e for e in entries_of(grads) if e.present is not False}
        kinds, unsure = _agree(parameters, found, workers)
        flags = [_presence([found[p]] if p in found else [], ops) for p in unsure]
        sums = workers.total(ops.stack([weight, *flags]))
        total, present = sums[0], {p: sums[i] > 0 for i, p in enumerate(unsure, 1)}
        factor = 1.0 if self.op == "sum" else weight / (ops.where(total > 0, total, 1.0) / undo)

        results = {
            parameter: entry.times(workers.size) if self.op == "sum" else entry
            for parameter, entry in found.items()
            if not self._covers(parameter)
        }
        outgoing = []
        for parameter in filter(self._covers, kinds):
            sparse = kinds[parameter] == _SPARSE
            if parameter in found:
                entry = found[parameter].times(factor)
            else:
                ids, value = ops.zeros(parameter, sparse)
                entry = Entry(parameter, value, ids)
            if not sparse and entry.ids is not None:
                entry = Entry(parameter, dense_value(entry, ops), factor=entry.factor)
            outgoing.append(entry)
        for entry in self._exchange(outgoing):
            entry.present = present.get(entry.parameter, True)
            results[entry.parameter] = entry
        return _with_results(grads, results, parameters), total

    def _exchange(self, entries: list[Entry]) -> list[Entry]:
        ops, workers = self.ops, self.workers
        dense = [entry for entry in entries if entry.ids is None]
        factors = [1.0 if entry.factor is None else entry.factor for entry in dense]
        sums = workers.sum([entry.value for entry in dense], factors, self.compression)
        result = [Entry(entry.parameter, value) for entry, value in zip(dense, sums, strict=True)]

        sparse = [entry for entry in entries if entry.ids is not None]
        apply_factors(sparse, ops)
        copied, messages, sharded = [], [], []
        for entry in sparse:
            parameter, store = entry.parameter, entry.parameter.store
            rows = ops.cast(
                entry.value, COMPRESSED.get(self.compression or "", wide(parameter.dtype))
            )
            if store is not None and store.placement is Placement.SHARDED:
                sharded.append((parameter, store, entry.ids, rows))
                continue
            if store is not None and not store.replicated:  # Each worker adds its own share.
                result.append(_merged(parameter, entry.ids, rows, ops))
                result[-1].partial = True
                continue
            ids = entry.ids if store is None else ops.host(store.send, [entry.ids], "int64")[0]
            copied.append(parameter)
            messages += [ids, rows]
        if sharded:
            parameters, *sent = zip(*sharded, strict=True)
            for parameter, arrived in zip(parameters, workers.to_owners(*sent), strict=True):
                result.append(_merged(parameter, *arrived, ops))
                result[-1].partial = True
        gathered = workers.gather(messages) if messages else []
        for parameter, ids, rows in zip(copied, gathered[::2], gathered[1::2], strict=True):
            if parameter.store is not None:
                (ids,) = ops.host(parameter.store.receive, [ids], "int64")
            result.append(_merged(parameter, ids, rows, ops))
        return result


def _merged(parameter: Parameter, ids: Tensor, rows: Tensor, ops: Backend) -> Entry:
    ids, rows, norm = ops.merge(
        ids, ops.cast(rows, wide(parameter.dtype)), parameter.store is not None
    )
    return Entry(parameter, rows, ids, norm)


def _agree(
    parameters: Sequence[Parameter], found: dict[Parameter, Entry], workers: Workers
) -> tuple[dict[Parameter, int], list[Parameter]]:
    """The kind of each gradient that any worker has, and those that only a run can confirm."""
    row = np.zeros((3, len(parameters)), np.int64)
    for i, parameter in enumerate(parameters):
        if (entry := found.get(parameter)) is not None:
            row[:2, i] = _DENSE if entry.ids is None else _SPARSE, entry.present is True
        if parameter.store is not None:
            row[2, i] = parameter.store.fingerprint()
    rows = workers.agree(row.reshape(-1)).reshape(workers.size, *row.shape)
    if differing := np.flatnonzero((rows[:, 2] != rows[0, 2]).any(axis=0)).tolist():
        raise RuntimeError(
            f"The workers' copies of {parameters[differing[0]].name} differ: it was changed, "
            "seeded or loaded on only some. Make the same calls to the table on every worker."
        )
    kinds, sure = rows[:, 0].max(axis=0), rows[:, 1].max(axis=0)
    result = {p: int(kind) for p, kind in zip(parameters, kinds, strict=True) if kind != _NONE}
    return result, [p for p, s in zip(parameters, sure, strict=True) if p in result and not s]
