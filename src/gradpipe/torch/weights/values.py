"""A table's weight or gradient as a matrix: some ids' rows, and a rule for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.ids.keys import NO_IDS, check_kind
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.training.backend import OPS, merged_gradient, on_host, take_norms


class KeyedRows(NamedTuple):
    """Distinct keys and their rows.

    Any other id has ``base`` times its first value: 0 in a gradient, 1 in a table, and NaN after
    arithmetic that does not keep that form. In a comparison of gradients, it has ``base`` itself.
    """

    keys: ndarray
    values: Tensor
    base: float = 0.0

    @classmethod
    def of_matrix(cls, matrix: Tensor, base: float) -> KeyedRows:
        """Take a stock embedding's weight or gradient, whose ids are its rows' numbers."""
        dense = matrix.detach().to_dense().to("cpu", torch.float32, copy=True)
        numbers = torch.arange(len(dense), device="cpu") if base else dense.any(1).nonzero()[:, 0]
        return cls(numbers.numpy(), dense[numbers], base)


class Sources(NamedTuple):
    """What has gone into a value, as far as that limits its use.

    Attributes:
        gradient: A gradient has, so it may have ids that no table has admitted.
        untaught: A gradient that lacks some ids has: see `StoreGroup.untaught`.
        one_shard: The weight of a table has, of which other ranks hold the rest.
    """

    gradient: bool = False
    untaught: bool = False
    one_shard: bool = False

    @classmethod
    def of_all(cls, values: Sequence[TableValue]) -> Sources:
        each = [value.sources for value in values]
        return cls(
            gradient=any(sources.gradient for sources in each),
            untaught=any(sources.untaught for sources in each),
            one_shard=any(sources.one_shard for sources in each),
        )


@dataclass(eq=False, slots=True)
class TableValue:
    """``factor * rows``, or the table itself if there are no ``rows``. Aliases share one of these.

    Attributes:
        gradient: Whether ids outside ``rows`` count as zero, whatever their first values.
        lookup_gradient: The lookups' gradient, while ``rows`` are still its own.
        known_norm: The norm of ``rows``, once it has been taken.
        edited: Whether it counts as a gradient even if it has no rows.
        overflow_flag: The tensor in which a ``GradScaler`` has noted whether it is finite.
        combine: Under DDP, while it is only this rank's share, what to call before reading it.
    """

    store: Store
    rows: KeyedRows | None = None
    gradient: bool = False
    factor: float = 1.0
    lookup_gradient: RowGradients | None = None
    known_norm: float | None = None
    edited: bool = False
    made_from: Sources = Sources()  # noqa: RUF009
    overflow_flag: Tensor | None = None
    combine: Callable[[], None] | None = None

    @classmethod
    def zeros(cls, store: Store) -> TableValue:
        return cls(store, KeyedRows(NO_IDS, torch.zeros((0, store.dim), device="cpu")), True)

    @classmethod
    def of_gradients(cls, store: Store, gradients: RowGradients, untaught: bool) -> TableValue:
        """Wrap a table's gradient, by keys: a table forgets the handles of cleared ones."""
        rows = KeyedRows(store.space.keys(gradients.ids), OPS.from_host(gradients.rows))
        take_norms(gradients)
        value = cls(
            store, rows, True, lookup_gradient=gradients, known_norm=float(gradients.norms[0])
        )
        value.made_from = Sources(gradient=True, untaught=untaught)
        return value

    @property
    def sources(self) -> Sources:
        return Sources(one_shard=is_split(self.store)) if self.rows is None else self.made_from

    def read(self) -> KeyedRows:
        """Make a copy, with the factor applied."""
        if self.rows is None:
            with self.store.lock:
                keys = self.store.keys()
                records = self.store.get(keys)[0].rows
            return KeyedRows(keys, torch.from_numpy(records[:, : self.store.dim].copy()), 1.0)
        keys, values, base = self.rows
        return KeyedRows(keys, values.clone() if self.factor == 1 else values * self.factor, base)

    def make_whole(self) -> None:
        """If this is only one rank's share of a gradient, combine it with the others'."""
        if self.combine is not None:
            self.combine()

    def copy(self) -> TableValue:
        self.make_whole()
        return replace(
            self,
            rows=self.read(),
            factor=1.0,
            lookup_gradient=None,
            known_norm=None,
            made_from=self.sources,
        )

    def why_not_write(self, other: TableValue) -> str | None:
        """Say why this cannot become the other exactly, if it cannot."""
        assert other.rows is not None
        if self.rows is not None:
            spoils = self.gradient and other.rows.base
            return "every id would have a gradient" if spoils else None
        options = self.store.options
        sources = other.sources
        if not abs(other.rows.base - 1) < 1e-5:
            return "the ids that have no row yet would have to change too"
        if options.max_rows is not None or options.ttl is not None:
            return "all rows would count as just used, and max_rows or ttl would evict others"
        if sources.gradient and (options.min_count > 1 or is_split(self.store)):
            return "only an optimizer's step can admit a gradient's ids, or send them to a shard"
        if sources.one_shard and not is_split(self.store):
            return "other ranks hold some of the rows"
        return None

    def write(self, other: TableValue) -> None:
        """Take the other's rows, which `why_not_write` has allowed. A table keeps its state."""
        assert other.rows is not None
        keys, values, _ = other.rows
        if self.rows is not None:
            gradient = self.gradient or other.gradient
            self.become(replace(other, store=self.store, gradient=gradient, edited=True))
        elif len(keys):
            kind = other.store.space.kind or "int64"
            check_kind(keys, kind, self.store.space.kind)
            self.store.put(keys, kind, np.ascontiguousarray(on_host(values.float())))

    def become(self, other: TableValue) -> None:
        """Take the other's place in this object, so that every alias sees the change."""
        flag = self.overflow_flag
        for field in fields(self):
            setattr(self, field.name, getattr(other, field.name))
        self.overflow_flag = flag

    def note_step(self, factor: float) -> None:
        """Show that a step has multiplied the gradient, and may have changed its rows in place."""
        self.factor = factor
        self.lookup_gradient = None
        self.known_norm = None

    def clear(self) -> None:
        """Become zeros. With ``catch_up``, an optimizer moves the rows by those too."""
        self.become(TableValue.zeros(self.store))
        self.edited = self.store.options.catch_up

    @property
    def norm(self) -> float:
        """The L2 norm of a gradient."""
        assert self.rows is not None
        if self.known_norm is None:
            (self.known_norm,) = OPS.norms([self.rows.values.float().contiguous()])
        return float(self.known_norm) * abs(self.factor)

    def for_update(self) -> RowGradients | None:
        """Give a gradient's rows without the ``factor``, or None if it has been cleared."""
        assert self.rows is not None
        keys, values, _ = self.rows
        if self.lookup_gradient is not None and keys.dtype != object:
            return self.lookup_gradient
        if not (len(keys) or self.edited):
            return None
        return merged_gradient(self.store.remember(keys), values.float())


def is_split(store: Store) -> bool:
    """Say whether other ranks hold some of the table's rows."""
    return store.peers is not None and store.peers.size > 1


class Aligned(NamedTuple):
    """Some values as matrices over the same ids.

    Each matrix ends with two rows that stand for all other ids, whose first values are taken to be
    1 and -2. What an operation makes of them shows what it does to those ids: see `unaligned`.
    """

    keys: ndarray
    matrices: list[Tensor]


def align(values: Sequence[TableValue]) -> Aligned | None:
    """Put the values on all their keys, or return None if a row that this needs is not known."""
    parts = [value.read() for value in values]
    keys = parts[0].keys
    places = [np.arange(len(keys))] * len(parts)  # Of each part's rows among ``keys``.
    if not all(np.array_equal(part.keys, keys) for part in parts):
        filled = [part.keys for part in parts if len(part.keys)]
        if len({some_keys.dtype for some_keys in filled}) > 1:
            return None
        keys, inverse = np.unique(np.concatenate(filled), return_inverse=True)
        places = np.split(inverse, np.cumsum([len(part.keys) for part in parts])[:-1])
    matrices = []
    for value, part, numbers in zip(values, parts, places, strict=True):
        shape = len(keys) + 2, value.store.dim
        rest = part.base if value.gradient else 0
        matrix = torch.full(shape, rest, dtype=part.values.dtype, device="cpu")
        matrix[torch.from_numpy(numbers)] = part.values.cpu()
        if part.base and not value.gradient:
            absent = np.setdiff1d(np.arange(len(keys)), numbers, assume_unique=True)
            if len(absent) and math.isnan(part.base):
                return None
            assert value.store.local is not None
            first = torch.from_numpy(value.store.local.unseen_rows(keys[absent]))
            matrix[torch.from_numpy(absent)] = (first * part.base).to(matrix.dtype)
            matrix[-2] = part.base
            matrix[-1] = -2 * part.base
        matrices.append(matrix)
    return Aligned(keys, matrices)


def unaligned(
    values: Sequence[TableValue], keys: ndarray, matrix: Tensor, linear: bool
) -> TableValue:
    """Make a value of what an operation gave for aligned ones. Sums and factors are ``linear``."""
    from_one, from_minus_two = matrix[-2:, 0].double().tolist()
    unknown = any(value.rows is not None and math.isnan(value.rows.base) for value in values)
    if all(value.gradient for value in values):
        # A factor that has overflowed turns zeros into NaN, but that is seen in the rows too.
        overflowed = math.isnan(from_one) and linear and not matrix[:-2].isfinite().any()
        base = 0.0 if overflowed else from_one
        gradient = True
    elif linear and not unknown and math.isclose(from_minus_two, -2 * from_one, rel_tol=1e-5):
        base = from_one
        gradient = not base and any(value.gradient for value in values)
    else:
        base = math.nan
        gradient = False
    with_ids = [value.store for value in values if value.store.space.kind is not None]
    store = with_ids[0] if with_ids else values[0].store
    return TableValue(
        store, KeyedRows(keys, matrix[:-2], base), gradient, made_from=Sources.of_all(values)
    )
