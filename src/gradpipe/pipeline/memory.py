"""The pipeline's state where there is no graph."""

from __future__ import annotations

from .tensors import Native


class DictMemory:
    """A `Memory` in a plain dict. A buffer takes no room until it is written, or once cleared."""

    keeps_piles = True

    def __init__(self, values: dict[str, Native] | None = None) -> None:
        self.values = {} if values is None else values

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def read(self, key: str, initial: Native) -> Native:
        if key not in self.values:
            self.values[key] = initial.copy()
        return self.values[key]

    def buffer(self, key: str, shape: tuple[int, ...], dtype: str) -> Native:
        return self.values.get(key)

    def pile(self, key: str, shape: tuple[int, ...], dtype: str) -> list[Native]:
        return self.values.get(key, [])

    def push(self, key: str, value: Native) -> None:
        self.values.setdefault(key, []).append(value)

    def write(self, key: str, value: Native) -> None:
        self.values[key] = value

    def clear(self, key: str) -> None:
        self.values.pop(key, None)

    def peek(self, key: str, default: Native) -> Native:
        return self.values.get(key, default)

    def save(self) -> dict[str, Native]:
        return dict(self.values)
