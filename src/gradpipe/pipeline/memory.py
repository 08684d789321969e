"""The pipeline's state where there is no graph."""

from __future__ import annotations

from .backend import Tensor


class DictMemory:
    """A cleared buffer is freed."""

    keeps_piles = True

    def __init__(self, values: dict[str, Tensor] | None = None) -> None:
        self.values = {} if values is None else values

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def read(self, key: str, initial: Tensor) -> Tensor:
        if key not in self.values:
            self.values[key] = initial.copy()
        return self.values[key]

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.values.get(key)

    def pile(self, key: str, shape: tuple[int, ...], dtype: str) -> list[Tensor]:
        return self.values.get(key, [])

    def push(self, key: str, value: Tensor) -> None:
        self.values.setdefault(key, []).append(value)

    def write(self, key: str, value: Tensor) -> None:
        self.values[key] = value

    def clear(self, key: str) -> None:
        self.values.pop(key, None)

    def peek(self, key: str, default: Tensor) -> Tensor:
        return self.values.get(key, default)

    def save(self) -> dict[str, Tensor]:
        return dict(self.values)
