"""Combining gradients: across workers, across one process's replicas, and across towers."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradpipe.optim import flat
from gradpipe.tables.stores.protocol import Placement

from .backend import Backend, Parameter, Workers, sum_type
from .entries import Entry, TableGradients, apply_factors
from .gradients import Gradients
from .joined.host_tables import HostTables, separate
from .tensors import Flag, Native, Scalar, Tensor

COMPRESSED = {"fp16": "float16", "bf16": "bfloat16"}
BUCKET_BYTES = 16 << 20
_NONE, _SPARSE, _DENSE = range(3)  # A gradient's form. Among the workers, the highest wins.


class MicroBatch(NamedTuple):
    """Gradients with any loss scale undone, and how many examples or tokens they stand for."""

    grads: Gradients
    weight: Scalar


def buckets(kinds: Sequence[object], sizes: Sequence[int]) -> list[list[int]]:
    """Group tensors' numbers in runs of one kind, each of about `BUCKET_BYTES`."""
    runs: list[list[int]] = []
    filled = 0
    for number, size in enumerate(sizes):
        if not runs or kinds[number] != kinds[number - 1] or filled >= BUCKET_BYTES:
            runs.append([])
            filled = 0
        runs[-1].append(number)
        filled += size
    return runs


def add_entries(entries: Sequence[Entry], ops: Backend) -> Entry:
    """Sum one parameter's gradients. The sum is sparse if they all are."""
    if len(entries) == 1:
        return entries[0]
    parameter = entries[0].parameter
    factors = [entry.factor_or_one for entry in entries]
    if all(entry.ids is not None for entry in entries):
        rows = ops.add_scaled([None] * len(entries), [entry.value for entry in entries], factors)
        ids = ops.concat([entry.sparse_ids for entry in entries])
        merged = ops.merge(ids, ops.concat(rows), parameter.store is not None)
        return Entry.of_merged(parameter, merged)
    (total,) = ops.add_scaled([None], [entries[0].dense_value(ops)], factors[:1])
    for entry, factor in zip(entries[1:], factors[1:], strict=True):
        (total,) = ops.add_scaled([total], [entry.dense_value(ops)], [factor])
    return Entry(parameter, total)


def _by_parameter(towers: Sequence[Sequence[Entry]]) -> dict[Parameter, list[Entry]]:
    found: dict[Parameter, list[Entry]] = {}
    for entries in towers:
        for entry in entries:
            if entry.present is not False:
                found.setdefault(entry.parameter, []).append(entry)
    return found


def combine_towers(towers: Sequence[Sequence[Entry]], factor: float, ops: Backend) -> list[Entry]:
    """Return ``factor`` times the sum over towers, in new tensors. A missing gradient is zero."""
    result = []
    for entries in _by_parameter(towers).values():
        total = add_entries(entries, ops)
        (value,) = ops.add_scaled([None], [total.value], [factor])
        result.append(total.with_value(ops.cast(value, total.parameter.dtype)))
    return result


def check_towers(towers: Sequence[Sequence[tuple[Native, Native]]]) -> None:
    """Require lists of ``(gradient, parameter)`` that match one another."""
    if not towers or any(len(tower) != len(towers[0]) for tower in towers):
        raise ValueError(
            f"The towers have {[len(tower) for tower in towers]} pairs. Pass one or more lists of "
            "(gradient, parameter), with the same parameters in the same order."
        )
    for position, pairs in enumerate(zip(*towers, strict=True)):
        shapes = [parameter.shape for _, parameter in pairs]
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                f"The towers' parameters at position {position} have different shapes. "
                "List the parameters in the same order in every tower."
            )


def _with_results(
    grads: Gradients, results: dict[Parameter, Entry], parameters: Sequence[Parameter]
) -> Gradients:
    """Replace the gradients by combined ones, in the order of ``parameters``."""
    certain = {parameter for parameter, entry in results.items() if entry.present is True}
    absent = [parameter for parameter in grads.absent if parameter not in certain]
    entries = [results[parameter] for parameter in parameters if parameter in results]
    return grads.with_parts(entries, absent)


def _count_present(entries: Sequence[Entry], ops: Backend) -> Scalar:
    """Count the gradients that turn out to be there when the step runs."""
    return sum(ops.cast(entry.present, "float64") for entry in entries)


def across_replicas(
    replicas: Sequence[MicroBatch], summed: bool, parameters: Sequence[Parameter], ops: Backend
) -> MicroBatch:
    """Return the sum or the weighted mean of this process's gradients, with their total weight."""
    total = ops.stack([sum(weight for _, weight in replicas)])[0]
    divisor = ops.where(total > 0, total, 1.0)
    shares = [grads if summed else grads.scaled(weight / divisor) for grads, weight in replicas]
    results = {}
    for parameter, entries in _by_parameter([share.entries() for share in shares]).items():
        certain = any(entry.present is True for entry in entries)
        present = True if certain else _count_present(entries, ops) > 0
        results[parameter] = add_entries(entries, ops)
        results[parameter].present = present
    return MicroBatch(_with_results(replicas[0][0], results, parameters), total)


class _Agreement(NamedTuple):
    """Which gradients the workers have between them.

    Attributes:
        forms: For each parameter that has one on any worker, `_SPARSE` or `_DENSE`.
        uncertain: Those for which only the run of a graph can tell whether there is one.
        weight: The sum of their weights, outside a graph.
    """

    forms: dict[Parameter, int]
    uncertain: list[Parameter]
    weight: np.float64


@dataclass(frozen=True)
class Reduction:
    """One way to combine the workers' gradients.

    Attributes:
        tables: Those whose gradients travel together.
        op: As for `AllReduce`.
        compression: As for `AllReduce`.
        only_tables: Whether to combine only the tables that are not replicated. That is for use
            beside DDP, which has done the rest.
    """

    ops: Backend
    workers: Workers
    tables: HostTables | None
    op: str | None = None
    compression: str | None = None
    only_tables: bool = False

    def _covers(self, parameter: Parameter) -> bool:
        if self.only_tables:
            return parameter.store is not None and not parameter.store.replicated
        return not parameter.reduced

    def across_workers(
        self, grads: Gradients, weight: Scalar, parameters: Sequence[Parameter]
    ) -> MicroBatch:
        """Turn this process's gradients and weight into everyone's."""
        ops = self.ops
        workers = self.workers
        # With no op given, the framework's own division of the loss is undone.
        loss_divisor = 1 if self.op else workers.loss_divisor
        if workers.size == 1:
            return MicroBatch(grads if loss_divisor == 1 else grads.scaled(loss_divisor), weight)

        whole, entries = separate(grads, self.tables)
        local = {entry.parameter: entry for entry in entries if entry.present is not False}
        of_whole = {parameter for part in whole for parameter in part.parameters}
        known_weight = 0.0 if ops.traced else float(weight)
        agreement = _agree(parameters, local, of_whole, known_weight, workers)
        total_weight: Scalar = agreement.weight
        present: dict[Parameter, Flag] = {}
        if ops.traced or agreement.uncertain:
            total_weight, present = self._sum_weights(weight, local, agreement.uncertain)
        factor: Scalar = 1.0
        if self.op != "sum":
            factor = weight / (ops.where(total_weight > 0, total_weight, 1.0) / loss_divisor)

        results = {}
        for parameter, entry in local.items():
            if not self._covers(parameter):  # It is the workers' mean already.
                results[parameter] = entry.times(workers.size) if self.op == "sum" else entry
        together = {} if self.tables is None else self.tables.places
        shares = [
            self._share(parameter, form, local.get(parameter), factor)
            for parameter, form in agreement.forms.items()
            if self._covers(parameter) and parameter not in together
        ]
        for entry in self._exchange(shares):
            entry.present = present.get(entry.parameter, True)
            results[entry.parameter] = entry
        combined = _with_results(grads, results, parameters)
        agreed = [parameter for parameter in agreement.forms if parameter in together]
        if agreed:
            sums = self._sum_tables(whole, agreed, factor)
            absent = [p for p in combined.absent if not (p in together and p in agreement.forms)]
            combined = combined.with_parts([*combined.parts, *sums], absent)
        return MicroBatch(combined, total_weight)

    def _sum_tables(
        self, local: Sequence[TableGradients], agreed: Sequence[Parameter], factor: Scalar
    ) -> list[TableGradients]:
        """Sum the tables that any worker has a gradient of: the copied ones, and the sharded."""
        tables = self.tables
        assert tables is not None
        terms = [tables.term(part, factor) for part in local]
        results = []
        for is_copied in (False, True):
            parameters = [p for p in agreed if p.table.replicated == is_copied]
            if not parameters:
                continue
            if not self._covers(parameters[0]):
                for part in local:
                    runs = part.runs([store.replicated for store in part.group.stores])
                    results += [run for is_replicated, run in runs if is_replicated]
                continue
            group = tables.group_of(parameters)
            arrived = self.workers.share_rows(
                group, tables.stack(terms, parameters), self.compression
            )
            addends = [flat.Addend(rows, group.widths.fields) for rows in arrived]
            rows = flat.total(addends, group.widths.dims, self.ops.threads)
            results.append(TableGradients(group, rows, (), parameters, partial=not is_copied))
        return results

    def _sum_weights(
        self, weight: Scalar, local: dict[Parameter, Entry], uncertain: Sequence[Parameter]
    ) -> tuple[Tensor, dict[Parameter, Flag]]:
        """Sum the weights, and in the same message learn which uncertain gradients are there."""
        counts = [
            _count_present([local[parameter]], self.ops) if parameter in local else 0
            for parameter in uncertain
        ]
        sums = self.workers.total(self.ops.stack([weight, *counts]))
        return sums[0], {parameter: sums[n] > 0 for n, parameter in enumerate(uncertain, 1)}

    def _share(self, parameter: Parameter, form: int, entry: Entry | None, factor: Scalar) -> Entry:
        """Return this worker's term of a sum, in the form that all have agreed on."""
        if entry is None:
            ids, zeros = self.ops.zeros(parameter, form == _SPARSE)
            return Entry(parameter, zeros, ids)
        entry = entry.times(factor)
        if form == _DENSE and entry.ids is not None:
            return Entry(parameter, entry.dense_value(self.ops), factor=entry.factor)
        return entry

    def _exchange(self, shares: list[Entry]) -> list[Entry]:
        """Sum the workers' shares, each in the way that suits where its parameter lives."""
        results = self._sum_dense([entry for entry in shares if entry.ids is None])
        sparse = [entry for entry in shares if entry.ids is not None]
        apply_factors(sparse, self.ops)
        placed: dict[Placement, list[Entry]] = {placement: [] for placement in Placement}
        for entry in sparse:
            store = entry.parameter.store
            placed[Placement.REPLICATED if store is None else store.placement].append(entry)
        for entry in placed[Placement.REMOTE]:  # Each worker adds its own share on the server.
            rows = self._rows_to_send(entry)
            results.append(self._merged(entry.parameter, entry.sparse_ids, rows, partial=True))
        results += self._send_to_owners(placed[Placement.SHARDED])
        results += self._send_to_all(placed[Placement.REPLICATED])
        return results

    def _sum_dense(self, entries: list[Entry]) -> list[Entry]:
        values = [entry.value for entry in entries]
        factors = [entry.factor_or_one for entry in entries]
        sums = self.workers.sum(values, factors, self.compression)
        return [Entry(entry.parameter, total) for entry, total in zip(entries, sums, strict=True)]

    def _send_to_owners(self, entries: list[Entry]) -> list[Entry]:
        """Give each worker the summed rows of the ids in its shards."""
        if not entries:
            return []
        arrived = self.workers.to_owners(
            [entry.parameter.table for entry in entries],
            [entry.sparse_ids for entry in entries],
            [self._rows_to_send(entry) for entry in entries],
        )
        return [
            self._merged(entry.parameter, ids, rows, partial=True)
            for entry, (ids, rows) in zip(entries, arrived, strict=True)
        ]

    def _send_to_all(self, entries: list[Entry]) -> list[Entry]:
        """Give every worker all summed rows. A table's ids travel as keys, not as handles."""
        if not entries:
            return []
        messages = []
        for entry in entries:
            ids = entry.sparse_ids
            if entry.parameter.store is not None:
                (ids,) = self.ops.host(entry.parameter.store.send, [ids], "int64")
            messages += [ids, self._rows_to_send(entry)]
        gathered = self.workers.gather(messages)
        results = []
        for entry, ids, rows in zip(entries, gathered[::2], gathered[1::2], strict=True):
            if entry.parameter.store is not None:
                (ids,) = self.ops.host(entry.parameter.store.receive, [ids], "int64")
            results.append(self._merged(entry.parameter, ids, rows, partial=False))
        return results

    def _rows_to_send(self, entry: Entry) -> Tensor:
        if self.compression is not None:
            return self.ops.cast(entry.value, COMPRESSED[self.compression])
        return self.ops.cast(entry.value, sum_type(entry.parameter.dtype))

    def _merged(self, parameter: Parameter, ids: Tensor, rows: Tensor, *, partial: bool) -> Entry:
        rows = self.ops.cast(rows, sum_type(parameter.dtype))
        entry = Entry.of_merged(parameter, self.ops.merge(ids, rows, parameter.store is not None))
        entry.partial = partial
        return entry


def _agree(
    parameters: Sequence[Parameter],
    local: dict[Parameter, Entry],
    of_whole_tables: Container[Parameter],
    weight: float,
    workers: Workers,
) -> _Agreement:
    """Tell the workers which gradients this one has, and check that their tables are alike."""
    message = np.zeros((3, len(parameters)), np.int64)
    forms, certain, fingerprints = message
    for number, parameter in enumerate(parameters):
        if parameter in local:
            forms[number] = _DENSE if local[parameter].ids is None else _SPARSE
            certain[number] = local[parameter].present is True
        elif parameter in of_whole_tables:
            forms[number] = _SPARSE
            certain[number] = True
        if parameter.store is not None:
            fingerprints[number] = parameter.store.fingerprint()

    words = workers.agree(np.append(message, np.float64(weight).view(np.int64)))
    messages = words[:, :-1].reshape(workers.size, *message.shape)
    forms, certain, fingerprints = messages.swapaxes(0, 1)  # Each has a row for every worker.
    differing = np.flatnonzero((fingerprints != fingerprints[0]).any(axis=0))
    if len(differing):
        raise RuntimeError(
            f"The workers' copies of {parameters[differing[0]].name} differ: it was changed, "
            "seeded or loaded on only some. Make the same calls to the table on every worker."
        )
    agreement = _Agreement({}, [], words[:, -1].view(np.float64).sum())
    highest_forms = forms.max(axis=0).tolist()
    for parameter, form, sure in zip(parameters, highest_forms, certain.any(axis=0), strict=True):
        if form != _NONE:
            agreement.forms[parameter] = form
            if not sure:
                agreement.uncertain.append(parameter)
    return agreement
