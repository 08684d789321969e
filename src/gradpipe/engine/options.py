"""A table's settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from numpy import ndarray
from numpy.typing import ArrayLike

from gradpipe.common import checks
from gradpipe.common.config import to_config
from gradpipe.common.saved import Json
from gradpipe.ids.keys import KINDS
from gradpipe.init import Normal, Uniform
from gradpipe.optim.history import check_closed_form
from gradpipe.optim.slots import Slots
from gradpipe.rules import Rule, any_formula_of, slots_of

from .initializers import converted

Initializer = float | str | Normal | Uniform | Callable[[ndarray], ArrayLike]
DEFAULT_INITIALIZER = Normal(0.05)
DEFAULT_SKETCH_SIZE = 2**20


@dataclass(frozen=True)
class OnDisk:
    """A table's ``storage``, if it is larger than memory: records live in a file.

    Training gives the same bits as in memory. The file is working space, which has no name and
    goes when the table does; only checkpoints last.

    Args:
        folder: Where the file is, best on a local SSD. Tables and processes may share it.
        cache_bytes: For each table, the most bytes of rows and state that stay in memory.

    Example:
        >>> table = gp.Table(64, storage=gp.OnDisk("scratch", cache_bytes=2**30))
        >>> table.upsert([7], np.ones((1, 64)))
        >>> len(table)
        1
    """

    folder: str | os.PathLike[str]
    cache_bytes: int

    def __post_init__(self) -> None:
        checks.integer("OnDisk's cache_bytes", self.cache_bytes, 0, 2**62)
        if os.name != "posix":
            raise OSError("OnDisk needs the memory mapping of Linux or macOS. Use storage='host'.")
        object.__setattr__(self, "folder", str(checks.local_path(self.folder).absolute()))
        object.__setattr__(self, "cache_bytes", int(self.cache_bytes))


Storage = Literal["host", "device"] | OnDisk


@dataclass(frozen=True)
class Options:
    """The arguments of `gradpipe.Table`, but for the seed, which is part of its contents."""

    dim: int
    initializer: Initializer = DEFAULT_INITIALIZER
    rule: Rule | None = None
    min_count: int = 1
    max_rows: int | None = None
    eviction: str = "lru"
    ttl: int | None = None
    sketch_size: int = DEFAULT_SKETCH_SIZE
    catch_up: bool = False
    row_dtype: str = "float32"
    storage: Storage = "host"
    kind: str | None = None

    def __post_init__(self) -> None:
        checks.integer("dim", self.dim, 1, 2**20)
        checks.integer("min_count", self.min_count, 1, 255)
        checks.integer("sketch_size", self.sketch_size, 4, 2**30)
        checks.choice("kind", self.kind, (None, *KINDS))
        checks.choice("eviction", self.eviction, ("lru", "lfu"))
        checks.choice("row_dtype", self.row_dtype, ("float32", "bfloat16"))
        if not isinstance(self.storage, OnDisk):
            checks.choice("storage, if not gp.OnDisk(...),", self.storage, ("host", "device"))
        if self.max_rows is not None:
            checks.integer("max_rows", self.max_rows, 1, 2**62)
        if self.ttl is not None:
            checks.integer("ttl", self.ttl, 1, 2**62)
        for name in ("dim", "min_count", "sketch_size", "max_rows", "ttl"):
            if getattr(self, name) is not None:  # It may be one of NumPy's integers.
                object.__setattr__(self, name, int(getattr(self, name)))
        object.__setattr__(self, "initializer", converted(self.initializer, self.dim))
        if not (callable(self.initializer) or isinstance(self.initializer, Normal | Uniform)):
            checks.number(
                "initializer (or gp.init.Normal, Uniform or a function)", self.initializer
            )
        if self.rule is not None and not isinstance(self.rule, Rule):
            raise TypeError(
                f"rule is {self.rule!r}, which is not a row rule. Pass one from gradpipe.rules, "
                "such as gp.rules.RowwiseAdagrad(0.05)."
            )
        if not isinstance(self.catch_up, bool):
            raise TypeError(f"catch_up is {self.catch_up!r}. Pass True or False.")
        if self.catch_up and self.rule is not None:
            check_closed_form(any_formula_of(self.rule))

    @property
    def half(self) -> bool:
        """Whether rows are kept in two bytes for each number."""
        return self.row_dtype == "bfloat16"

    @property
    def slots(self) -> Slots:
        """The state that a new table starts with."""
        return () if self.rule is None else slots_of(self.rule)

    def to_config(self, prefix: str = "") -> Json:
        return {name: to_config(getattr(self, name), prefix + name) for name in SAVED}


# The storage is left out, since it is a matter of the machine.
SAVED = [field.name for field in fields(Options) if field.name != "storage"]


@dataclass(frozen=True)
class TableSettings(Options, Mapping[str, Any]):
    """What `gradpipe.Table.options` gives: the table's arguments, as attributes and by name."""

    seed: int | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def checked_seed(seed: int | None) -> int | None:
    """Accept any 64 bits as a seed, and return them as int64."""
    if seed is None:
        return None
    checks.integer("seed", seed, -(2**63), 2**64 - 1)
    return (int(seed) + 2**63) % 2**64 - 2**63
