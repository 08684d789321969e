"""The wrapped optimizer's part of what the wrapper saves, and how it meets the present weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from gradpipe.common import saved as _saved
from gradpipe.common.saved import Json
from gradpipe.keras_base import quirks
from gradpipe.keras_base.common import outside
from gradpipe.keras_base.placeholder import readable
from gradpipe.pipeline.backend import Parameter


class SavedOptimizer(NamedTuple):
    """A wrapper's saved state, taken apart.

    Attributes:
        processors: The pipeline's state.
        values: Those of the wrapped optimizer's variables.
        tables: The `table_keys` of its parameters.
        table_steps: By the same names, each table's step count. Older files have none.
        kind: What `kind_of` gave. Older files have none.
        optional: Whether it is left out if it does not fit, as in Keras's own files.
    """

    processors: Json
    values: list[np.ndarray]
    tables: dict[str, str]
    table_steps: dict[str, int] | None
    kind: str | None
    optional: bool = False

    @classmethod
    def from_arrays(cls, arrays: Json, optional: bool) -> SavedOptimizer:
        state = dict(arrays)
        with _saved.reading("the optimizer's state"):
            _saved.check_version(int(state.pop("version")))
            count = sum(key.startswith("inner/") for key in state)
            values = [state.pop(f"inner/{number}") for number in range(count)]
            tables = _saved.decode_json(state.pop("tables")) if "tables" in state else {}
            steps = None
            if "table_steps" in state:
                counts = _saved.decode_json(state.pop("table_steps"))
                steps = {name: int(counts[name]) for name in tables}
            kind = str(_saved.decode_json(state.pop("kind"))) if "kind" in state else None
        return cls(state, values, tables, steps, kind, optional)

    def arrays(self) -> Json:
        arrays = {"version": np.array(_saved.VERSION), "tables": _saved.encode_json(self.tables)}
        if self.table_steps:
            arrays["table_steps"] = _saved.encode_json(self.table_steps)
        if self.kind is not None:
            arrays["kind"] = _saved.encode_json(self.kind)
        inner = {f"inner/{number}": np.asarray(value) for number, value in enumerate(self.values)}
        return {**arrays, **self.processors, **inner}

    def moves(self, parameters: Sequence[Parameter]) -> dict[str, str]:
        """Map a table's saved key to its present one, if only the fields' order has changed."""
        now = table_keys(parameters)
        if now.keys() != self.tables.keys() or sorted(now.values()) != sorted(self.tables.values()):
            return {}
        return {self.tables[name]: key for name, key in now.items()}

    def steps_by_key(self, parameters: Sequence[Parameter]) -> dict[str, int]:
        """Give the step counts that are known, by the keys of these parameters."""
        moves = self.moves(parameters)
        keys = {name: moves.get(key, key) for name, key in self.tables.items()}
        return {keys[name]: count for name, count in (self.table_steps or {}).items()}

    def misfit(self, optimizer: keras.optimizers.Optimizer) -> str | None:
        """Say why the values are not those of this built optimizer, if they are not."""
        if self.kind not in (None, kind_of(optimizer)):
            return other_kind(str(self.kind), kind_of(optimizer))
        saved = [tuple(value.shape) for value in self.values]
        present = [tuple(variable.shape) for variable in optimizer.variables]
        if saved == present:
            return None
        was_unbuilt = len(saved) <= 2 and saved == present[: len(saved)]  # A count and a rate.
        before_first_step = was_unbuilt and not (self.values and int(self.values[0]))
        if before_first_step and not (self.optional and iterations_of(optimizer)):
            return None
        return (
            f"The saved optimizer's {len(saved)} variables do not fit this one's {len(present)}. "
            "To resume, use the same optimizer and the same trainable weights."
        )

    def assign(self, optimizer: keras.optimizers.Optimizer, weights: Sequence[Any]) -> None:
        """Set the variables. Those that had not been made yet get their first values."""
        values = self.values
        variables = optimizer.variables
        if iterations_of(optimizer) and len(values) < len(variables):
            fresh = type(optimizer).from_config(optimizer.get_config())
            with readable():
                fresh.build(list(weights))
            values = [*values, *(variable.numpy() for variable in fresh.variables[len(values) :])]

        def assign_all() -> None:
            for variable, value in zip(variables, values, strict=False):
                variable.assign(value)

        outside(assign_all)


def kind_of(optimizer: Any) -> str:
    """Name an optimizer's class, or that of the one which it wraps."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return type(optimizer).__name__ if inner is None else kind_of(inner)


def other_kind(saved: str, present: str) -> str:
    return f"The saved optimizer is {saved}, but this one is {present}. To resume, use the same."


def iterations_of(optimizer: keras.optimizers.Optimizer) -> int:
    """Read the optimizer's count of steps now, also while a function is traced."""
    return outside(lambda: int(quirks.call_counter(optimizer).numpy()))


def table_keys(parameters: Sequence[Parameter]) -> dict[str, str]:
    """List the tables' keys by the name of their layer or field, and their number among those."""
    keys = {}
    counts: Counter[str] = Counter()
    for parameter in parameters:
        if parameter.store is not None:
            name = "/".join(parameter.name.split("/")[-2:])
            keys[f"{name}#{counts[name]}"] = parameter.key
            counts[name] += 1
    return keys


def moved(state: Json, moves: dict[str, str]) -> Json:
    """Rename the processors' state, which is kept by the parameters' keys."""
    result = {}
    for key, value in state.items():
        stem, _, last = key.rpartition("/")
        is_of_a_parameter = "/" in stem
        result[f"{stem}/{moves.get(last, last)}" if is_of_a_parameter else key] = value
    return result
