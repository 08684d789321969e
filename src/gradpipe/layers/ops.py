"""The tensor operations that a front end supplies, so that the layer is written only once.

Beside these, the layer uses what every framework's tensors have: arithmetic, ``<``, ``&``, ``|``,
``~`` and slices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from gradpipe.ids.keys import Id

Tensor = Any  # One of the front end's tensors, which only its `TensorOps` look into.


class Bags(NamedTuple):
    """How flat ids are divided into bags: by ``offsets``, or else evenly by ``shape``.

    Attributes:
        offsets: Where the bags start, in the form that the framework's own operations take.
        shape: The number of bags, and the number of ids in each.
        weights: Each id's weight. None stands for ones.
        row_numbers: Each id's row, if there is not a row for each id in order.
    """

    offsets: Tensor = None
    shape: Sequence[Any] | None = None
    weights: Tensor = None
    row_numbers: Tensor = None

    def with_weights(self, weights: Tensor) -> Bags:
        return Bags(self.offsets, self.shape, weights, self.row_numbers)


class Barred(NamedTuple):
    """Places in a matrix of scores: these columns, each in its row, or with None in all rows."""

    columns: Tensor
    rows: Tensor = None


class TensorOps(Protocol):
    """Stock operations, which can be differentiated and exported.

    Those without a docstring mean what they do in NumPy.

    Attributes:
        for_onnx: Whether they are being traced for ONNX, which lacks `search_sorted`.
    """

    for_onnx: bool

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def stack(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor: ...

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor: ...

    def equal(self, left: Tensor, right: Tensor) -> Tensor: ...

    def sqrt(self, tensor: Tensor) -> Tensor: ...

    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    def ones_like(self, tensor: Tensor) -> Tensor: ...

    def search_sorted(self, sorted_ids: Tensor, ids: Tensor) -> Tensor: ...

    def zeros(self, size: int, template: Tensor) -> Tensor:
        """Make a vector with the template's type, on its device."""

    def cast(self, tensor: Tensor, template: Tensor) -> Tensor:
        """Give a tensor the template's type, on its device."""

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Divide the last axis."""

    def take(self, tensor: Tensor, positions: Tensor) -> Tensor:
        """Gather along the first axis."""

    def as_int64(self, ids: Tensor) -> Tensor:
        """Convert integers of any type. Those of uint64 keep their bits."""

    def is_unsigned(self, ids: Tensor) -> bool:
        """Say whether they are uint64."""

    def is_padding(self, ids: Tensor, padding_id: Id) -> Tensor:
        """Say which of the ids equal this one."""

    def top_k(self, scores: Tensor, k: int, barred: Sequence[Barred]) -> tuple[Tensor, Tensor]:
        """Give each row's highest scores and their columns. Those that are barred are -inf.

        The last column, which is of a static table's row of zeros, is left out.
        """

    def limit_norm(self, rows: Tensor, max_norm: float) -> Tensor:
        """Scale rows down to an L2 norm, with the gradient that the framework's users expect."""

    def sum_bags(self, rows: Tensor, bags: Bags) -> Tensor:
        """Give each bag's weighted sum of rows, in their type or a wider one."""

    def unflatten(self, rows: Tensor, structure: Any) -> Tensor:
        """Give the rows of flat ids the structure that those ids came in."""
