"""Settings as JSON: processors, rules and initializers, without pickle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=type)
FindFunction = Callable[[str], object]

_CLASSES: dict[str, dict[str, type]] = {}  # By label, and then by `_path`.


def _label(cls: type) -> str:
    if cls.__module__.startswith("gradpipe."):
        return f"gradpipe.{cls.__name__}"
    return cls.__name__


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _identity(cls: type) -> dict[str, str]:
    """Name a class. Its label finds it if it moves, and its path tells two of one label apart."""
    is_ours = cls.__module__.startswith("gradpipe.")
    return {"type": _label(cls)} if is_ours else {"type": _label(cls), "path": _path(cls)}


def _find_class(label: str, path: str | None) -> type:
    candidates = _CLASSES.get(label, {})
    if path in candidates:
        return candidates[path]
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    if not candidates:
        raise ValueError(
            f"Cannot load {label}: no class of that name is registered. "
            "Decorate it with @gradpipe.register, and import it before loading."
        )
    raise ValueError(
        f"Cannot load {path or label}: it could be any of {', '.join(candidates)}. "
        "Register only the one that was saved."
    )


def register(cls: T) -> T:
    """Class decorator that lets a saved Keras model load a processor of your own.

    Args:
        cls: A dataclass, whose fields are what is saved, or a class that takes no arguments.

    Example:
        >>> from dataclasses import dataclass
        >>> @gp.register
        ... @dataclass(frozen=True)
        ... class Times(gp.GradientProcessor):
        ...     factor: float
        ...     def process(self, grads, context):
        ...         return grads.scaled(self.factor)
        >>> config = gk.Optimizer(keras.optimizers.SGD(), [Times(0.5)]).get_config()
        >>> gk.Optimizer.from_config(config).processors
        [Times(factor=0.5)]
    """
    _CLASSES.setdefault(_label(cls), {})[_path(cls)] = cls
    return cls


def to_config(value: object, argument: str) -> Any:
    """Return ``value`` as JSON data. A function is replaced by the name of its ``argument``."""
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
        return {**_identity(type(value)), "settings": settings}
    if not callable(value) and _label(type(value)) in _CLASSES and not vars(value):
        return {**_identity(type(value)), "settings": {}}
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
    cls = _find_class(config["type"], config.get("path"))
    settings = {name: from_config(item, find) for name, item in config["settings"].items()}
    return cls(**settings)
