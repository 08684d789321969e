"""What a back end must supply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy import ndarray

from gradpipe.keras_base.common import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class HostLookup(Protocol):
    """A read of some tables, with the way back for its gradient.

    Attributes:
        specs: Those of what `forward` gives. Only the first has a gradient.
    """

    specs: list[Spec]

    def forward(self, has_gradient: bool, *ids: ndarray) -> list[ndarray]: ...

    def backward(self, upstream: ndarray, *results_and_ids: ndarray) -> ndarray:
        """Take the other results and the ids, and give a row of gradient for each placeholder."""


class Adapter(Protocol):
    """A module with these names. ``can_compile`` says whether a model with tables may be."""

    can_compile: bool

    def is_traced(self, tensors: Any) -> bool:
        """Say whether any of a nest of tensors has no value yet."""

    def to_numpy(self, tensor: Tensor) -> ndarray: ...

    def look_up(
        self, lookup: HostLookup, placeholders: Sequence[Tensor], ids: Sequence[Tensor]
    ) -> list[Tensor]:
        """Run a lookup, after whatever made these values of its tables' placeholders."""

    def call(self, function: Callable[[Any], Any], specs: Any, tensors: Any) -> Any:
        """Have a traced function call Python on a nest of tensors, for a nest of results."""

    def finish(self) -> None:
        """Wait until all such calls that have been started have been made."""

    def copy_of(self, thing: object) -> Any:
        """Copy a variable's value. Give None for anything that is no such tensor."""

    def holds_state(self, thing: object) -> bool:
        """Say whether it is one of the back end's objects that a copied model must not share."""

    def check_one_device(self) -> None:
        """Refuse to train in several processes."""


def several_devices() -> RuntimeError:
    return RuntimeError(
        "On JAX and PyTorch, gradpipe.keras trains on one device in one process, since it has no "
        "way to combine tables' gradients there. Use Keras on TensorFlow, or gradpipe.torch."
    )
