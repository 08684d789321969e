"""Checking a loaded state against the parameters, before a kernel can see any of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gradpipe.common.saved import reading
from gradpipe.ids.batch import has_repeats

from .backend import Parameter, Tensor
from .context import TRACES
from .history import Trace
from .numpy_backend import NumpyBackend
from .stages import Stage


def _require(key: str, value: Tensor, shape: Sequence[int]) -> None:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(
            f"{key} has shape {tuple(value.shape)}, where this model needs {tuple(shape)}. Load it "
            "into the model that saved it, or save after an applied update or after flush()"
        )


def _check_window(own: Mapping[str, Tensor], parameter: Parameter, ops: NumpyBackend) -> None:
    """A traced window keeps its buffers when it is empty, and those start afresh if need be."""
    name = f"the held gradient of {parameter.name}"
    for part, shape in (("sum", parameter.shape), ("marks", parameter.shape[:1])):
        if part in own and own[part].any():
            if parameter.store is not None:
                raise ValueError(f"{name} is a matrix, but the parameter is a table")
            _require(name, own[part], shape)
    if "ids" in own or "rows" in own:
        ids = ops.to_host(own["ids"])
        if ids.dtype != np.int64 or ids.ndim != 1 or has_repeats(np.ascontiguousarray(ids)):
            raise ValueError(f"{name} does not have distinct int64 ids")
        if len(ids) or len(own["rows"]):
            _require(name, own["rows"], (len(ids), *parameter.shape[1:]))
        if (
            len(ids)
            and parameter.store is None
            and not 0 <= ids.min() <= ids.max() < parameter.shape[0]
        ):
            raise ValueError(
                f"{name} has rows from {ids.min():,} to {ids.max():,}, but the parameter has "
                f"{parameter.shape[0]:,}. Load it into the model that saved it"
            )


def check_state(
    state: Mapping[str, Tensor],
    parameters: Sequence[Parameter],
    stages: Sequence[Stage],
    ops: NumpyBackend,
) -> None:
    declared = {stage.prefix + n: v for stage in stages for n, v in stage.declared.items()}
    windows: dict[tuple[str, str], dict[str, Tensor]] = {}
    with reading("the optimizer's state"):
        for key, value in state.items():
            if key.startswith(TRACES):
                _require(key, value, Trace().data.shape)
            elif key == "updates" or (key in declared and key.endswith("/count")):
                _require(key, value, ())
            elif key not in declared and key.count("/") > 1:
                stage, part, name = key.split("/", 2)
                if part.startswith("new_"):
                    raise ValueError(f"{key} is not something that is ever saved")
                windows.setdefault((stage, name), {})[part] = value
        known = {parameter.key: parameter for parameter in parameters}
        for (_, name), own in windows.items():
            if name in known:
                _check_window(own, known[name], ops)
        lost = [
            name
            for (_, name), own in windows.items()
            if name not in known and own.get("seen", 0) > 0
        ]
        if lost and parameters:
            raise ValueError(
                f"it holds gradients for {', '.join(lost[:3])}, which this optimizer does not "
                "train, so they would be lost. Give the parameters the names that they had, or "
                "save after an applied update or after flush()"
            )
