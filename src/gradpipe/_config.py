"""Settings as JSON: processors, rules and initializers, without pickle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=type)
FindFunction = Callable[[str], Any]

_CLASSES: dict[str, type] = {}


def _label(cls: type) -> str:
    if cls.__module__.startswith("gradpipe."):
        return f"gradpipe.{cls.__name__}"
    return cls.__name__


def register(cls: T) -> T:
    """Class decorator that lets a saved Keras model load a processor of your own.

    The class must be a dataclass, or take no arguments. Its fields are what is saved.
    """
    _CLASSES[_label(cls)] = cls
    return cls


def to_config(value: Any, argument: str) -> Any:
    """``value`` as JSON data. A function is replaced by the name of its ``argument``."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [to_config(item, f"{argument}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {"mapping": {key: to_config(v, f"{argument}.{key}") for key, v in value.items()}}
    if dataclasses.is_dataclass(value) and not callable(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        settings = {name: to_config(getattr(value, name), f"{argument}.{name}") for name in names}
        return {"type": _label(type(value)), "settings": settings}
    if not callable(value) and _label(type(value)) in _CLASSES and not vars(value):
        return {"type": _label(type(value)), "settings": {}}
    return {"supply": argument}


def from_config(config: Any, find: FindFunction) -> Any:
    """Undo `to_config`. ``find(argument)`` supplies what was not saved, or raises."""
    if isinstance(config, list | tuple):
        return tuple(from_config(item, find) for item in config)
    if not isinstance(config, dict):
        return config
    if "supply" in config:
        return find(config["supply"])
    if "mapping" in config:
        return {key: from_config(item, find) for key, item in config["mapping"].items()}
    if config["type"] not in _CLASSES:
        raise ValueError(
            f"Cannot load {config['type']}: no class of that name is registered. "
            "Decorate it with @gradpipe.register, and import it before loading."
        )
    settings = {name: from_config(item, find) for name, item in config["settings"].items()}
    return _CLASSES[config["type"]](**settings)
