"""Where to find the classes that ``torch.save`` recorded under their earlier paths."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

# An earlier module, and the present ones that hold its classes.
_MODULES = {
    "table.local": ["stores.local"],
    "table.options": ["stores.options"],
    "table.redis": ["stores.redis", "redis_table"],
    "table.table": ["table"],
    "pipeline.plan": [],
    "pipeline.events": [],
    **{
        f"pipeline.{name}": [f"processors.{name}"]
        for name in ("accumulate", "allreduce", "checks", "clipping", "monitoring", "selection")
    },
}
_REBUILT = ("Stage", "OverflowGate", "_WeightGate", "ShardExchange", "EventFile")


class _Unused:
    """Stands for what was saved with an optimizer, and is now made afresh after loading."""

    def __new__(cls, *_: object) -> _Unused:
        return super().__new__(cls)


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name in _REBUILT:
            return _Unused
        for module in _MODULES[self.__name__.removeprefix("gradpipe.")]:
            found = getattr(importlib.import_module(f"gradpipe.{module}"), name, None)
            if isinstance(found, type):
                return found
        raise AttributeError(name)


def register_earlier_paths() -> None:
    for module in _MODULES:
        sys.modules[f"gradpipe.{module}"] = _Moved(f"gradpipe.{module}")
