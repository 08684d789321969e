"""Where to find the classes that ``torch.save(model)`` recorded under their earlier paths."""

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
    "pipeline.plan": ["pipeline.stages"],
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> type:
        for module in _MODULES[self.__name__.removeprefix("gradpipe.")]:
            found = getattr(importlib.import_module(f"gradpipe.{module}"), name, None)
            if isinstance(found, type):
                return found
        raise AttributeError(name)


def register_earlier_paths() -> None:
    for module in _MODULES:
        sys.modules[f"gradpipe.{module}"] = _Moved(f"gradpipe.{module}")
