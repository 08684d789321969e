"""An optimizer that offers all that another one does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import optim

from . import amp

_MODES = "train", "eval"  # A schedule-free optimizer moves the weights in these.


class Wrapper(amp.SeesOverflows):
    """Passes the public attributes that it lacks on to ``inner_optimizer``."""

    inner_optimizer: optim.Optimizer

    def _lends(self, name: str) -> bool:
        """Say whether this is a public attribute of the wrapped optimizer."""
        inner = vars(self).get("inner_optimizer")
        return not name.startswith("_") and name not in amp.SCALERS and hasattr(inner, name)

    def __getattr__(self, name: str) -> Any:
        if not self._lends(name):
            raise AttributeError(f"Neither the Optimizer nor the one that it wraps has {name!r}.")
        found = getattr(self.inner_optimizer, name)
        if name in _MODES and callable(found):
            return functools.partial(self._switch, name)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if self._lends(name) and name not in vars(self) and not hasattr(type(self), name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _switch(self, mode: str, *arguments: object) -> object:
        """Call the wrapped optimizer's ``train`` or ``eval``."""
        method: Callable[..., object] = getattr(self.inner_optimizer, mode)
        return method(*arguments)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner_optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.inner_optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.inner_optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.inner_optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.inner_optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.inner_optimizer.defaults = defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner_optimizer.add_param_group(param_group)
