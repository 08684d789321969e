"""What the pipeline needs from a framework.

A *value* is a gradient, as a native tensor. Statistics and processor state are float64: NumPy in
PyTorch, tensors in TensorFlow. Both kinds take Python's operators and the operations of `Ops`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from numpy import ndarray

from gradpipe.tables.stores.protocol import Store

Tensor = Any  # Of whichever framework runs, or a number.
F = TypeVar("F", bound=Callable[..., list[Tensor]])


def one_or_many(method: F) -> F:
    """Let an operation on a list of values take a single one too."""

    @functools.wraps(method)
    def call(self: object, values: Tensor, *arguments: object, **options: object) -> Tensor:
        if hasattr(values, "shape"):
            return method(self, [values], *arguments, **options)[0]
        return method(self, values, *arguments, **options)

    return cast(F, call)


@dataclass(eq=False)
class Parameter:
    """What the pipeline knows of a weight or a table."""

    name: str
    key: str  # Unique, and the same after loading: state is kept under it.
    index: int
    native: Tensor
    shape: tuple[int, ...]  # A table's first size means nothing.
    dtype: str
    store: Store | None = None
    units_first: bool = True  # Whether output units, or embedding rows, lie along the first axis.
    reduced: bool = False  # Something else has already averaged its gradient across workers.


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
        self, values: Sequence[Tensor], factors: Tensor, *, overwrite: bool = False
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

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """``a`` where the condition holds, and ``b`` elsewhere."""

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        """The smaller of each pair of elements."""

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        """The larger of each pair of elements."""

    def sqrt(self, x: Tensor) -> Tensor:
        """Each element's square root."""

    def isfinite(self, x: Tensor) -> Tensor:
        """Whether each element is neither NaN nor infinite."""

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """Convert to the type of that name, such as ``"float32"``."""

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        """Scalars as a float64 vector."""

    def sort(self, x: Tensor) -> Tensor:
        """A vector of statistics in rising order."""

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """``x[positions]``."""

    def known(self, predicate: Tensor) -> bool | None:
        """A predicate's value, or None if it depends on a graph's input."""


class Backend(Ops, Protocol):
    """The rest, for gradpipe's own use."""

    traced: bool  # A graph is being built, so no tensor has a value yet.
    fixed_shapes: bool  # XLA: state cannot change shape, and nothing can call back or raise.

    def branch(self, predicate: Tensor, yes: Callable[[], None], no: Callable[[], None]) -> None:
        """Run one of two functions for their effects."""

    def host(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], *dtypes: str
    ) -> list[Tensor]:
        """Call a NumPy function, which returns a vector of each of ``dtypes``."""

    def check(
        self, failed: Tensor, error: type[Exception], messages: list[str], which: Tensor
    ) -> None:
        """Raise ``messages[which]`` if ``failed``."""

    def would_wait(self, scalars: Sequence[Tensor]) -> bool:
        """Whether `stack` would have to wait for a device."""

    def hypot(self, scalars: Sequence[Tensor]) -> Tensor:
        """The L2 norm of scalars, in float64."""

    def add_scaled(
        self, totals: Sequence[Tensor], values: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> list[Tensor]:
        """``total + factor * value``, in at least float32. Overwrites totals; None is zero."""

    def discard(
        self, predicate: Tensor, values: Sequence[Tensor], sparse: Sequence[bool]
    ) -> list[Tensor]:
        """If ``predicate``: no rows for sparse ones (ids too), and zeros for the others."""

    def merge(
        self, ids: Tensor, rows: Tensor, table: bool, ordered: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Distinct ids, their summed rows, and the norm of those if it came for free.

        ``ordered`` ids come in an order that merging some of them beforehand would not change.
        """

    def from_host(self, array: ndarray) -> Tensor:
        """A value that shares the array's memory."""

    def densify(self, ids: Tensor, rows: Tensor, count: int) -> Tensor: ...

    def zeros(self, parameter: Parameter, sparse: bool) -> tuple[Tensor, Tensor]:
        """The ids (None if dense) and value of a gradient that adds nothing."""

    def weights(self, parameter: Parameter, ids: Tensor, owned: bool) -> Tensor:
        """A parameter's present value, or its rows at ``ids``."""

    def adopt(self, value: Tensor, like: Tensor) -> Tensor:
        """A user's result as a tensor of ``like``'s type that the pipeline may overwrite."""

    def concat(self, tensors: Sequence[Tensor]) -> Tensor: ...
    def length(self, x: Tensor) -> Tensor: ...
    def argmax(self, x: Tensor) -> Tensor: ...
    def nonzero(self, x: Tensor) -> Tensor: ...


class WithoutDevices:
    """The operations that are special only where a wait for a device, or float64 on it, costs."""

    def exceed(self: Ops, values: Sequence[Tensor], limit: float) -> list[Tensor]:
        flags = self.peaks(values) > limit
        return [flags[number] for number in range(len(values))]

    def widen(self: Ops, x: Tensor) -> Tensor:
        return self.cast(x, "float64")

    def unit_norms(self: Ops, x: Tensor, axes: Sequence[int] | None) -> Tensor:
        return self.sqrt(self.sum(self.widen(x) ** 2, axes))

    def would_wait(self, scalars: Sequence[Tensor]) -> bool:
        return False


class Memory(Protocol):
    """The pipeline's state, kept by the front end so that ordinary checkpoints cover it."""

    keeps_piles: bool  # Whether it has `pile` and `push`.

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, initial: Tensor) -> Tensor:
        """The value last written, or ``initial``, a NumPy value. A first size of 0 can grow."""

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        """The same for a value that starts as zeros, which the front end may give as None."""

    def pile(self, key: str, shape: tuple[int, ...], dtype: str) -> list[Tensor]:
        """All that has been pushed since the key was cleared, in order."""

    def push(self, key: str, value: Tensor) -> None:
        """Add to a pile, at a cost that does not depend on its size."""

    def write(self, key: str, value: Tensor) -> None:
        """Set a key that has been read."""

    def clear(self, key: str) -> None:
        """Go back to the initial value."""

    def peek(self, key: str, default: Tensor) -> Tensor:
        """The present value in NumPy, from outside a step."""

    def save(self) -> dict[str, Tensor]:
        """Every value, from outside a step. A pile is a list."""


class Workers:
    """The other processes. This base class is a process on its own."""

    size = 1
    rank = 0
    loss_divisor = 1  # What the framework has divided each replica's loss by.

    def agree(self, row: ndarray) -> ndarray:
        """Every worker's int64 vector, as a matrix. It is exchanged now, also while tracing."""
        return row[None]

    def total(self, statistics: Tensor) -> Tensor:
        """The sum of a float64 vector over the workers."""
        return statistics

    def highest(self, statistic: Tensor) -> Tensor:
        """The maximum of a float64 scalar over the workers."""
        return statistic

    def sum(
        self, values: list[Tensor], factors: list[Tensor], compression: str | None
    ) -> list[Tensor]:
        """The sum of ``factor * value`` over the workers, for each value."""
        raise NotImplementedError

    def gather(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor joined along its first axis, in the order of the workers."""
        raise NotImplementedError

    def to_owners(
        self, stores: Sequence[Store], ids: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Send sharded tables' gradients to the rows' owners, and return what arrives."""
        raise NotImplementedError
