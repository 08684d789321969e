"""Plain values of any nesting as named arrays, with no pickle."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from gradpipe.common.saved import Arrays, Json, decode_json, encode_json

_LAYOUT = ""  # The array that holds all but the arrays, as JSON.
_DEEPEST = 32
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_LISTS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class Tree:
    """Turns values into arrays and back. A front end's subclass adds its tensors."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self._depth = 0

    @classmethod
    def flattened(cls, value: object) -> Arrays:
        """Copy a value."""
        tree = cls({})
        layout = encode_json(tree.describe(value, ""))
        return {_LAYOUT: layout, **tree.arrays}

    @classmethod
    def rebuilt(cls, arrays: Arrays) -> Any:
        """Undo `flattened`."""
        return cls(arrays).build(decode_json(arrays[_LAYOUT]))

    def keep(self, path: str, array: np.ndarray) -> str:
        """Add an array, and return the name that it was given."""
        while path in self.arrays or path == _LAYOUT:
            path += "'"
        self.arrays[path] = array
        return path

    def describe(self, value: Any, path: str) -> Any:
        """Return a value's layout, and keep its arrays."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            name = "array" if isinstance(value, np.ndarray) else "scalar"
            return {name: self.keep(path, np.array(value))}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if self._depth == _DEEPEST:
            raise ValueError(
                f"{path[1:60]}... is nested over {_DEEPEST} deep, or holds itself. Flatten it."
            )
        self._depth += 1
        layout = self._describe_container(value, path)
        self._depth -= 1
        return layout

    def _describe_container(self, value: Any, path: str) -> Json:
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                pairs = []
                for key, item in value.items():
                    pairs.append([self.describe(key, path), self.describe(item, f"{path}/{key}")])
                return {name: pairs}
        for name, kind in _LISTS.items():
            if isinstance(value, kind):
                return {name: [self.describe(item, f"{path}/{n}") for n, item in enumerate(value)]}
        raise TypeError(
            f"{path[1:]} is a {type(value).__name__}, and Checkpoints saves only plain tensors, "
            "numbers, strings, lists and dicts, since it never pickles. Leave it out of the "
            "state. For weights that FSDP shards, use torch.distributed.checkpoint."
        )

    def build(self, layout: Any) -> Any:
        """Undo `describe`."""
        if not isinstance(layout, dict):
            return layout
        ((kind, content),) = layout.items()
        if kind == "array":
            return self.arrays[content].copy()
        if kind == "scalar":
            return self.arrays[content][()]
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.build(key): self.build(item) for key, item in content})
        return _LISTS[kind](map(self.build, content))
