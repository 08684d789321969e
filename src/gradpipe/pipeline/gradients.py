"""The gradients of one step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .backend import Backend, Parameter, Workers
from .entries import Entry, Part, TableGradients, apply_factors
from .joined import changes
from .tensors import Native, Scalar, Tensor

T = TypeVar("T")

ALONE = Workers()
NOBODY = -1.0  # What a blame gives in place of a parameter's index if none is at fault.


class Changed(NamedTuple):
    """New gradients, and for ``context.record_clip`` whether each differs from the old one."""

    grads: Gradients
    flags: list[Tensor]


class Gradients:
    """Named gradients: dense, sparse and of tables alike. Methods return a new `Gradients`.

    A sparse gradient is a value with one row for each of its distinct `ids`, so most processors
    need not tell the kinds apart.

    Example:
        >>> class Halve(gp.GradientProcessor):
        ...     def process(self, grads, context):
        ...         return grads.update(grads.select("users").scaled(0.5))
        >>> sparse = [7, 7], [[1.0], [3.0]]  # Ids, and a row for each.
        >>> gp.process([Halve()], {"users": sparse, "bias": [1.0]})
        {'users': (array([7]), array([[2.]])), 'bias': array([1.])}
    """

    def __init__(
        self,
        parts: Sequence[Part],
        absent: list[Parameter],
        ops: Backend,
        workers: Workers = ALONE,
        report_missing: bool = True,
    ) -> None:
        self.parts = parts
        self.absent = absent  # The trainable parameters without a gradient, `missing` or not.
        self._ops = ops
        self._workers = workers
        self._report_missing = report_missing

    def __len__(self) -> int:
        return sum(len(part.parameters) for part in self.parts)

    def __repr__(self) -> str:
        return f"Gradients({self.names})"

    @property
    def names(self) -> list[str]:
        """The names of the parameters that have a gradient."""
        return [parameter.name for parameter in self.parameters()]

    @property
    def values(self) -> list[Tensor]:
        """The gradients as native tensors; for a sparse one, its rows with repeated ids summed."""
        entries = self.entries()
        apply_factors(entries, self._ops, overwrite=False)
        for entry in entries:
            entry.norm = None  # The caller may change the value in place.
        return [entry.value for entry in entries]

    @property
    def ids(self) -> list[Tensor | None]:
        """None for a dense gradient; for a sparse one, its distinct int64 ids (strings hashed)."""
        entries = self.entries()
        for entry in entries:
            entry.lookup = None  # The caller may change them in place.
        return [entry.ids for entry in entries]

    @property
    def params(self) -> list[Native]:
        """The native parameters. A table's is a placeholder: see `weights`."""
        return [parameter.native for parameter in self.parameters()]

    @property
    def weights(self) -> list[Tensor]:
        """The weights that each value belongs to: the parameter, or its rows at `ids`."""
        return [
            self._ops.weights(entry.parameter, entry.ids, entry.partial) for entry in self.entries()
        ]

    @property
    def unit_axes(self) -> list[tuple[int, ...] | None]:
        """For each value, the axes along which one output unit or embedding row lies.

        A vector is one unit, which None stands for.
        """
        return [entry.unit_axes for entry in self.entries()]

    @property
    def missing(self) -> list[str]:
        """The names of trainable parameters that got no gradient, and were not dropped."""
        return [parameter.name for parameter in self.missing_parameters()]

    def norms(self) -> Tensor:
        """Each gradient's L2 norm, as a float64 vector. A sharded table's covers all shards."""
        return self._ops.stack(self._norms())

    def global_norm(self) -> Tensor:
        """The L2 norm of all together, in float64. It is finite exactly if every element is."""
        return self._ops.hypot(self._norms())

    def _norms(self) -> list[Scalar]:
        """Return each gradient's norm, with its factor, and over all workers for a shard's rows."""
        _measure(self.parts, self._ops)
        norms: list[Scalar] = []
        for part in self.parts:
            if isinstance(part, TableGradients):
                norms += part.norms()
            else:
                assert part.norm is not None
                factor = cast(Tensor, part.factor)
                norms.append(part.norm if factor is None else part.norm * abs(factor))
        norms = self._in_order(norms)
        if self._workers.size > 1 and any(part.partial for part in self.parts):
            over_workers = self._ops.sqrt(self._workers.total(self._ops.stack(norms) ** 2))
            are_shards = [part.partial for part in self.parts for _ in part.parameters]
            for number, is_shard in enumerate(self._in_order(are_shards)):
                if is_shard:
                    norms[number] = over_workers[number]
        return norms

    def blame_non_finite(self) -> Tensor:
        """For ``blame=``: the last parameter whose gradient has a NaN or an infinity.

        The backward pass spreads a fault towards the first.
        """
        ops = self._ops
        indices = ops.stack([parameter.index for parameter in self.parameters()])
        faulty = ops.where(ops.isfinite(self.norms()), NOBODY, indices)
        candidates = ops.concat([ops.stack([NOBODY]), faulty])
        return ops.take(candidates, ops.argmax(candidates))

    def blame_missing(self) -> Tensor:
        """For ``blame=``: the first parameter that is `missing`."""
        missing = self.missing_parameters()
        return self._ops.stack([missing[0].index if missing else NOBODY])[0]

    def with_values(self, values: Iterable[Tensor | None]) -> Gradients:
        """The same gradients with new values, of the same shapes. A None drops its gradient."""
        entries = []
        for entry, value in zip(self.entries(), self._one_each("with_values", values), strict=True):
            if value is None:
                continue
            if value is not entry.value:
                value = self._ops.adopt(value, entry.value)
            _check_shape(entry, value)
            entries.append(entry.with_value(value))
        return self.with_parts(entries)

    def scaled(self, factors: Scalar | Sequence[Scalar]) -> Gradients:
        """These times one scalar, or times a list with one for each. It costs nothing by itself."""
        if not isinstance(factors, Sequence):
            return self.with_parts([part.times(factors) for part in self.parts])
        by_parameter = dict(zip(self.parameters(), self._one_each("scaled", factors), strict=True))
        parts: list[Part] = []
        for part in self.parts:
            own = [by_parameter[parameter] for parameter in part.parameters]
            if all(isinstance(factor, float | int) and factor == 1 for factor in own):
                parts.append(part)
            elif isinstance(part, TableGradients):
                parts.append(part.times(np.asarray(self._ops.stack(own))))
            else:
                parts.append(part.times(own[0]))
        return self.with_parts(parts)

    def clamped(self, limit: float) -> Changed:
        """These with no magnitude above ``limit``. They may be changed in place; NaN stays NaN."""
        return self._changed(changes.clamp(self.parts, limit, self._ops))

    def scaled_by_unit(self, factors_for: Callable[[Tensor, Tensor], Tensor]) -> Changed:
        """These with each unit (see `unit_axes`) times a factor of its own.

        ``factors_for`` gets the L2 norms of many units' gradients and of their weights, and gives
        their factors in the same shape.
        """
        return self._changed(changes.scale_units(self.parts, factors_for, self._ops))

    def _changed(self, results: Sequence[changes.ChangedPart]) -> Changed:
        grads = self.with_parts([part for part, _ in results])
        return Changed(grads, grads._in_order([flag for _, flags in results for flag in flags]))

    def _one_each(self, method: str, items: Iterable[T]) -> list[T]:
        """List a method's argument, and require one item in it for each gradient."""
        items = list(items)
        if len(items) != len(self):
            raise ValueError(
                f"{method} got {len(items)} values for {len(self)} gradients. Pass one for each."
            )
        return items

    def select(self, which: str | Iterable[str]) -> Gradients:
        """Only the gradients whose whole name matches a regex, or is in a list."""
        return self._filter(_matcher(which))

    def drop(self, which: str | Iterable[str]) -> Gradients:
        """All but those. A dropped gradient is not a zero: its parameter does not change."""
        matches = _matcher(which)
        return self._filter(lambda name: not matches(name))

    def drop_missing(self) -> Gradients:
        """The same, with nothing `missing`."""
        return Gradients(self.parts, self.absent, self._ops, self._workers, report_missing=False)

    def update(self, changed: Gradients, *, replacing: Gradients | None = None) -> Gradients:
        """These gradients, with those in ``changed``, which came from `select`, replaced.

        Those of the selection ``replacing`` that ``changed`` has dropped are dropped here too.
        """
        sources: dict[Parameter, Part | None] = {}  # None stands for a dropped gradient.
        if replacing is not None:
            sources = dict.fromkeys(replacing.parameters())
        for part in changed.parts:
            sources.update(dict.fromkeys(part.parameters, part))
        parts: list[Part] = []
        for part in self.parts:
            own = [sources.get(parameter, part) for parameter in part.parameters]
            for source, run in part.runs(own):
                if source is part:
                    parts.append(run)
                elif source is not None:
                    parts.append(_of_parameters(source, run.parameters))
        return self.with_parts(parts)

    def _filter(self, keep: Callable[[str], object]) -> Gradients:
        """Keep the gradients whose names pass."""
        parts: list[Part] = []
        for part in self.parts:
            verdicts = [bool(keep(parameter.name)) for parameter in part.parameters]
            parts += [run for is_kept, run in part.runs(verdicts) if is_kept]
        absent = [parameter for parameter in self.absent if keep(parameter.name)]
        return self.with_parts(parts, absent)

    def _in_order(self, items: list[T]) -> list[T]:
        """Put one item for each of the parts' parameters in the optimizer's order.

        Other parameters may lie between those of whole tables, as default rows do.
        """
        if not self._ops.keeps_tables_whole or len(self.parts) == 1:
            return items
        indices = [parameter.index for part in self.parts for parameter in part.parameters]
        return [items[number] for number in sorted(range(len(items)), key=indices.__getitem__)]

    # For the pipeline and the front ends. A processor needs none of these.

    def entries(self) -> list[Entry]:
        """Return an entry for each parameter.

        Whole tables' gradients are split for good, so that changes to the entries are not lost.

        :meta private:
        """
        entries: list[Entry] = []
        for part in self.parts:
            entries += part.split(self._ops) if isinstance(part, TableGradients) else [part]
        entries = self._in_order(entries)
        self.parts = entries
        return entries

    def parameters(self) -> list[Parameter]:
        """Return the parameters that have a gradient.

        :meta private:
        """
        parameters: list[Parameter] = []
        for part in self.parts:
            parameters += part.parameters
        return self._in_order(parameters)

    def missing_parameters(self) -> list[Parameter]:
        """Return the parameters that `missing` names.

        :meta private:
        """
        return self.absent if self._report_missing else []

    def with_parts(self, parts: Sequence[Part], absent: list[Parameter] | None = None) -> Gradients:
        """Return other gradients of the same step.

        :meta private:
        """
        absent = self.absent if absent is None else absent
        return Gradients(parts, absent, self._ops, self._workers, self._report_missing)


def _measure(parts: Sequence[Part], ops: Backend) -> None:
    """Take the norms that the parts lack, in one call, which is one wait for a device."""
    entries = []
    device_rows = []
    for part in parts:
        if isinstance(part, Entry):
            if part.norm is None:
                entries.append(part)
        elif fields := part.rows.unmeasured():
            device_rows.append((part.rows, fields))
        else:
            part.rows.measure(ops.threads)
    values = [entry.value for entry in entries]
    for _, fields in device_rows:
        values += fields
    if not values:
        return
    norms = ops.norms(values)
    for number, entry in enumerate(entries):
        entry.norm = norms[number]
    start = len(entries)
    for rows, fields in device_rows:
        rows.norms[:] = norms[start : start + len(fields)]
        start += len(fields)


def _of_parameters(part: Part, parameters: Sequence[Parameter]) -> Part:
    """Give the gradients of a run of a part's parameters."""
    if isinstance(part, Entry):
        return part
    start = part.parameters.index(parameters[0])
    return part.fields(start, start + len(parameters))


def _matcher(which: str | Iterable[str]) -> Callable[[str], object]:
    """Make a test of a parameter's name from a regex or a list of names."""
    if isinstance(which, str):
        return re.compile(which).fullmatch
    names = set(which)
    return lambda name: name in names


def _check_shape(entry: Entry, value: Tensor) -> None:
    """Refuse a new value of another shape. A graph may not know a size, or even the rank."""
    old, new = entry.value.shape, value.shape
    if getattr(old, "rank", 0) is None or getattr(new, "rank", 0) is None:
        return
    sizes = zip(old, new, strict=False)
    if len(old) != len(new) or any(None not in (a, b) and a != b for a, b in sizes):
        raise ValueError(
            f"A processor changed the gradient of {entry.parameter.name} from shape {tuple(old)} "
            f"to {tuple(new)}. Keep the shape, or return None to drop the gradient."
        )
