"""What a table knows of the optimizer that owns its state."""

from collections.abc import Callable
from typing import Any, Protocol


class Owner(Protocol):
    """An optimizer, as a table's contents see it. `state_keeper.StateKeeper` explains each call."""

    def note_rival(self, table: Any) -> None: ...

    def note_claim_lost(self) -> None: ...

    def note_load(self, table: Any, before: Any) -> None: ...

    def displaced(self, table: Any) -> Any: ...

    def put_state_back(self, table: Any) -> None: ...


OwnerReference = Callable[[], Owner | None]  # It is weak, so the optimizer may be gone.


def unknown_optimizer() -> None:
    """Refer to the owner of state that came with a model's weights, from wherever they did."""
