"""What the pipeline needs from a framework.

A *value* is a gradient, as a native tensor. Statistics and processor state are float64: NumPy in
PyTorch, tensors in TensorFlow. Both kinds take Python's operators and the operations of `Ops`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.threads import Threads
from gradpipe.optim.gradients import RowGradients
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store

from .tensors import Flag, Native, Operand, Scalar, Tensor

Method = TypeVar("Method", bound=Callable[..., list[Any]])


def one_or_many(method: Method) -> Method:
    """Let an operation on a list of values take a single one too."""

    @functools.wraps(method)
    def call(self: object, values: Native, *arguments: object, **options: object) -> Native:
        if hasattr(values, "shape"):
            return method(self, [values], *arguments, **options)[0]
        return method(self, values, *arguments, **options)

    return cast(Method, call)


def one_factor_each(factors: Native, count: int) -> Sequence[Native]:
    """Turn the argument of `Ops.scale`, which may be one factor for all values, into a list."""
    return factors if isinstance(factors, list | tuple) else [factors] * count


def sum_type(dtype: str) -> str:
    """Name the type in which sums of ``dtype`` are kept."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


@dataclass(eq=False)
class Parameter:
    """What the pipeline knows of a weight or a table."""

    name: str
    key: str  # Unique, and the same after loading: state is kept under it.
    index: int
    native: Native
    shape: tuple[int, ...]  # A table's first size means nothing.
    dtype: str
    store: Store | None = None  # Only a table has one.
    units_first: bool = True  # Whether output units, or embedding rows, lie along the first axis.
    reduced: bool = False  # Something else has already averaged its gradient across workers.

    @property
    def table(self) -> Store:
        """The ``store``, for code that has only tables to deal with."""
        assert self.store is not None
        return self.store


class MergedRows(NamedTuple):
    """Distinct ids and their summed rows, with the L2 norm of those if it came for free."""

    ids: Tensor
    rows: Tensor
    norm: Scalar | None = None


class Ops(Protocol):
    """The operations that a processor may use, as ``context.ops``.

    They take PyTorch's, TensorFlow's and NumPy's tensors alike. A *value* is a gradient, and a
    *statistic* is a float64 number or vector, such as a norm. Both also take Python's operators.

    Example:
        >>> class Centre(gp.GradientProcessor):
        ...     def process(self, grads, context):
        ...         return grads.with_values(g - context.ops.mean(g) for g in grads.values)
        >>> gp.process([Centre()], {"w": [1.0, 3.0]})
        {'w': array([-1.,  1.])}
    """

    def norms(self, values: Sequence[Tensor]) -> Tensor:
        """Each value's L2 norm, as a float64 vector. Large finite float32 does not overflow."""

    def peaks(self, values: Sequence[Tensor]) -> Tensor:
        """Each value's largest magnitude, as a float64 vector."""

    def exceed(self, values: Sequence[Tensor], limit: float) -> list[Tensor]:
        """For each value, whether a magnitude is above the limit. The flags stay on its device."""

    def scale(
        self,
        values: Sequence[Tensor],
        factors: Scalar | Sequence[Scalar],
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        """Multiply by one scalar, or by a list with one for each value.

        With ``overwrite``, the values may be changed in place. Use the result either way.
        """

    def clamp(
        self, values: Sequence[Tensor], low: float, high: float, *, overwrite: bool = False
    ) -> list[Tensor]:
        """Limit every element; NaN stays NaN. ``overwrite`` is as for `scale`."""

    def widen(self, x: Tensor) -> Tensor:
        """A value in float64, or on PyTorch's accelerators, which may lack that, in float32."""

    def unit_norms(self, x: Tensor, axes: Sequence[int] | None) -> Tensor:
        """L2 norms along axes, as for `sum`, in `widen`'s type. Large finite ones stay finite."""

    def sum(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        """The sum of all elements, or along ``axes``, which are kept with size 1."""

    def mean(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        """The mean of all elements, or along ``axes``, which are kept with size 1."""

    def any(self, x: Tensor) -> Tensor:
        """Whether any element is true."""

    def where(self, condition: Operand, a: Operand, b: Operand) -> Tensor:
        """``a`` where the condition holds, and ``b`` elsewhere."""

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        """The smaller of each pair of elements."""

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        """The larger of each pair of elements."""

    def sqrt(self, x: Tensor) -> Tensor:
        """Each element's square root."""

    def isfinite(self, x: Operand) -> Tensor:
        """Whether each element is neither NaN nor infinite."""

    def cast(self, x: Operand, dtype: str) -> Tensor:
        """Convert to the type of that name, such as ``"float32"``."""

    def stack(self, scalars: Sequence[Operand]) -> Tensor:
        """Scalars as a float64 vector."""

    def sort(self, x: Tensor) -> Tensor:
        """A vector of statistics in rising order."""

    def take(self, x: Tensor, positions: Operand) -> Tensor:
        """``x[positions]``."""

    def known(self, predicate: Operand) -> bool | None:
        """A predicate's value, or None if it depends on a graph's input."""


class Backend(Ops, Protocol):
    """The operations that only gradpipe itself uses."""

    traced: bool  # A graph is being built, so no tensor has a value yet.
    threads: Threads  # For the kernels.
    keeps_tables_whole: bool  # Whether a step takes `TableGradients`, and not only entries.
    fixed_shapes: bool  # XLA: state cannot change shape, and nothing can call back or raise.

    def branch(self, predicate: Flag, yes: Callable[[], None], no: Callable[[], None]) -> None:
        """Run one of two functions for their effects."""

    def host(
        self, function: Callable[..., Any], inputs: Sequence[Operand], *dtypes: str
    ) -> list[Tensor]:
        """Call a NumPy function, which returns a vector of each of ``dtypes``."""

    def check(
        self, failed: Flag, error: type[Exception], messages: list[str], which: Scalar
    ) -> None:
        """Raise ``messages[which]`` if ``failed``."""

    def would_wait(self, scalars: Sequence[Operand]) -> bool:
        """Say whether `stack` would have to wait for a device."""

    def hypot(self, scalars: Sequence[Scalar]) -> Tensor:
        """Return the L2 norm of scalars, in float64."""

    def add_scaled(
        self, totals: Sequence[Tensor | None], values: Sequence[Tensor], factors: Sequence[Scalar]
    ) -> list[Tensor]:
        """Return each ``total + factor * value``, in at least float32.

        The totals may be overwritten. A total of None is zero.
        """

    def discard(
        self, predicate: Flag, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        """If ``predicate`` holds, empty the tensors that are ``sparse`` and zero the others."""

    def merge(self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False) -> MergedRows:
        """Sum the rows that have the same id. ``table`` says whether they are a table's.

        ``ordered`` ids come in an order that merging some of them beforehand would not change.
        """

    def to_host(self, value: Operand) -> ndarray:
        """Give a value in NumPy, outside a graph."""

    def from_host(self, array: ndarray) -> Tensor:
        """Return a value that shares the array's memory."""

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor:
        """Return ``count`` rows of zeros, with ``rows`` at the distinct ``ids``."""

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor | None, Tensor]:
        """Return the ids (None if dense) and the value of a gradient that adds nothing."""

    def weights(self, parameter: Parameter, ids: Tensor | None, owned: bool) -> Tensor:
        """Return a parameter's present value, or its rows at ``ids``.

        ``owned`` says that the ids are in this worker's shard of a table.
        """

    def adopt(self, value: Operand, model: Tensor) -> Tensor:
        """Copy a value into a tensor of ``model``'s type, which the pipeline may overwrite."""

    def concat(self, tensors: Sequence[Operand]) -> Tensor: ...
    def length(self, x: Tensor) -> Scalar: ...
    def argmax(self, x: Tensor) -> Tensor: ...
    def nonzero(self, x: Tensor) -> Tensor: ...


class WithoutDevices:
    """Plain forms of the operations that are special only where a device makes them costly."""

    def exceed(self: Ops, values: Sequence[Native], limit: float) -> list[Native]:
        flags = self.peaks(values) > limit
        return [flags[number] for number in range(len(values))]

    def widen(self: Ops, x: Native) -> Native:
        return self.cast(x, "float64")

    def unit_norms(self: Ops, x: Native, axes: Sequence[int] | None) -> Native:
        return self.sqrt(self.sum(self.widen(x) ** 2, axes))

    def would_wait(self, scalars: Sequence[Native]) -> bool:
        return False


class Memory(Protocol):
    """The pipeline's state, kept by the front end so that ordinary checkpoints cover it.

    A *pile* is a list of tensors under one key, to which adding costs the same at any length.
    """

    keeps_piles: bool  # Whether it has `pile` and `push`.

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, initial: ndarray | np.generic) -> Tensor:
        """Return the value last written, or else ``initial``. A first size of 0 can grow."""

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Tensor | None:
        """Read a value that starts as zeros, which the front end may give as None."""

    def pile(self, key: str, shape: tuple[int, ...], dtype: str) -> list[Tensor]:
        """Return all that has been pushed since the key was cleared, in order."""

    def push(self, key: str, value: Tensor) -> None:
        """Add a tensor to a pile."""

    def write(self, key: str, value: Operand) -> None:
        """Set a key that has been read."""

    def clear(self, key: str) -> None:
        """Go back to the initial value."""

    def peek(self, key: str, default: object) -> Any:
        """Return the present value in NumPy, from outside a step."""

    def save(self) -> dict[str, Any]:
        """Return every value, from outside a step. A pile is a list."""


class Workers:
    """The other processes. This base class is a process on its own."""

    size = 1
    rank = 0
    loss_divisor = 1  # What the framework has divided each replica's loss by.

    def agree(self, row: ndarray) -> ndarray:
        """Return every worker's int64 vector, as a matrix. It is sent now, also while tracing."""
        return row[None]

    def total(self, statistics: Tensor) -> Tensor:
        """Sum a float64 vector over the workers."""
        return statistics

    def highest(self, statistic: Tensor) -> Tensor:
        """Return the maximum of a float64 scalar over the workers."""
        return statistic

    def sum(
        self, values: Sequence[Tensor], factors: Sequence[Scalar], compression: str | None
    ) -> list[Tensor]:
        """Sum ``factor * value`` over the workers, for each value."""
        raise NotImplementedError

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Join each tensor along its first axis, in the order of the workers."""
        raise NotImplementedError

    def to_owners(
        self, stores: Sequence[Store], ids: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Send sharded tables' gradients to the rows' owners, and return what arrives."""
        raise NotImplementedError

    def share_rows(
        self, group: StoreGroup, rows: RowGradients, compression: str | None
    ) -> list[RowGradients]:
        """Send whole gradients to all workers, or shards' to the owners. Returns each sender's."""
        raise NotImplementedError
