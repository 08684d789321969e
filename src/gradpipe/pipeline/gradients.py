"""The gradients of one step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .backend import Backend, Parameter, Tensor, Workers

ALONE = Workers()


@dataclass(eq=False, slots=True)
class Entry:
    """One parameter's gradient: ``factor * value``. Scaling waits, so that it is done once."""

    parameter: Parameter
    value: Tensor
    ids: Tensor = None  # Distinct rows, if it is sparse.
    norm: Tensor = None  # Of `value`, if it is known.
    factor: Any = None
    present: Any = True  # In a graph, a predicate where only the run can tell if there is one.
    partial: bool = False  # These are one shard's rows, and other workers have the rest.
    origin: Any = None  # The front end's note of the lookup, while `ids` are still that one's.

    def with_value(self, value: Tensor) -> Entry:
        own = self.present, self.partial, self.origin
        return Entry(self.parameter, value, self.ids, None, None, *own)

    def times(self, factor: Any) -> Entry:
        factor = factor if self.factor is None else self.factor * factor
        own = self.present, self.partial, self.origin
        return Entry(self.parameter, self.value, self.ids, self.norm, factor, *own)


def settle(entries: Sequence[Entry], ops: Backend) -> None:
    """Apply the waiting factors."""
    waiting = [entry for entry in entries if entry.factor is not None]
    if waiting:
        scaled = ops.scale([e.value for e in waiting], [e.factor for e in waiting])
        for entry, value in zip(waiting, scaled, strict=True):
            entry.value, entry.factor, entry.norm = value, None, None


def wide(dtype: str) -> str:
    """The type that sums of ``dtype`` are kept in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


class Gradients:
    """Named gradients: dense, sparse and of tables alike. Methods return a new `Gradients`.

    A sparse gradient is a value with one row for each of its distinct `ids`, so most processors
    need not tell the kinds apart.
    """

    def __init__(
        self,
        entries: list[Entry],
        absent: list[Parameter],
        ops: Backend,
        workers: Workers = ALONE,
        report_missing: bool = True,
    ) -> None:
        self._entries = entries
        self._absent = absent
        self._ops = ops
        self._workers = workers
        self._report_missing = report_missing

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Gradients({self.names})"

    @property
    def names(self) -> list[str]:
        """The names of the parameters that have a gradient."""
        return [entry.parameter.name for entry in self._entries]

    @property
    def values(self) -> list[Any]:
        """The gradients as native tensors; for a sparse one, its rows with repeated ids summed."""
        settle(self._entries, self._ops)
        for entry in self._entries:
            entry.norm = None  # The caller may change the value in place.
        return [entry.value for entry in self._entries]

    @property
    def ids(self) -> list[Any]:
        """None for a dense gradient; for a sparse one, its distinct int64 ids (strings hashed)."""
        for entry in self._entries:
            entry.origin = None  # The caller may change them in place.
        return [entry.ids for entry in self._entries]

    @property
    def params(self) -> list[Any]:
        """The native parameters. A table's is a placeholder: see `weights`."""
        return [entry.parameter.native for entry in self._entries]

    @property
    def weights(self) -> list[Any]:
        """The weights that each value belongs to: the parameter, or its rows at `ids`."""
        return [self._ops.weights(e.parameter, e.ids, e.partial) for e in self._entries]

    @property
    def missing(self) -> list[str]:
        """The names of trainable parameters that got no gradient, and were not dropped."""
        return [parameter.name for parameter in self._absent] if self._report_missing else []

    def norms(self) -> Any:
        """Each gradient's L2 norm, as a float64 vector. A sharded table's covers all shards."""
        return self._ops.stack(self._each_norm())

    def _each_norm(self) -> list[Tensor]:
        ops, entries = self._ops, self._entries
        unknown = [entry for entry in entries if entry.norm is None]
        if unknown:
            found = ops.norms([entry.value for entry in unknown])
            for number, entry in enumerate(unknown):
                entry.norm = found[number]
        norms = [e.norm if e.factor is None else e.norm * abs(e.factor) for e in entries]
        if self._workers.size > 1 and any(entry.partial for entry in entries):
            whole = ops.sqrt(self._workers.total(ops.stack(norms) ** 2))
            norms = [whole[i] if entry.partial else norms[i] for i, entry in enumerate(entries)]
        return norms

    def with_values(self, values: Iterable[Any]) -> Gradients:
        """The same gradients with new values, of the same shapes. A None drops its gradient."""
        values = list(values)
        if len(values) != len(self):
            raise ValueError(
                f"with_values got {len(values)} values for {len(self)} gradients. "
                "Pass one for each, with None to drop one."
            )
        entries = []
        for entry, value in zip(self._entries, values, strict=True):
            if value is not None:
                value = value if value is entry.value else self._ops.adopt(value, entry.value)
                _check_shape(entry, value)
                entries.append(entry.with_value(value))
        return self._with(entries)

    def select(self, which: str | Iterable[str]) -> Gradients:
        """Only the gradients whose whole name matches a regex, or is in a list."""
        return self._filter(_matcher(which))

    def drop(self, which: str | Iterable[str]) -> Gradients:
        """All but those. A dropped gradient is not a zero: its parameter does not change."""
        matches = _matcher(which)
        return self._filter(lambda name: not matches(name))

    def update(self, changed: Gradients) -> Gradients:
        """These gradients, with those in ``changed``, which came from `select`, replaced."""
        new = {entry.parameter: entry for entry in changed._entries}
        return self._with([new.get(entry.parameter, entry) for entry in self._entries])

    def _with(self, entries: list[Entry], absent: list[Parameter] | None = None) -> Gradients:
        absent = self._absent if absent is None else absent
        return Gradients(entries, absent, self._ops, self._workers, self._report_missing)

    def _filter(self, keep: Callable[[str], object]) -> Gradients:
        return self._with(
            [entry for entry in self._entries if keep(entry.parameter.name)],
            [parameter for parameter in self._absent if keep(parameter.name)],
        )

    def _times(self, factor: Any) -> Gradients:
        return self._with([entry.times(factor) for entry in self._entries])


def _matcher(which: str | Iterable[str]) -> Callable[[str], object]:
    return re.compile(which).fullmatch if isinstance(which, str) else set(which).__contains__


def _check_shape(entry: Entry, value: Tensor) -> None:
    old, new = entry.value.shape, value.shape
    if getattr(old, "rank", 0) is None or getattr(new, "rank", 0) is None:
        return
    sizes = zip(old, new, strict=False)
    if len(old) != len(new) or any(None not in (a, b) and a != b for a, b in sizes):
        raise ValueError(
            f"A processor changed the gradient of {entry.parameter.name} from shape {tuple(old)} "
            f"to {tuple(new)}. Keep the shape, or return None to drop the gradient."
        )
