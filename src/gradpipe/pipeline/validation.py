"""Checking a loaded state against the parameters, before a kernel can see any of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gradpipe.common.saved import reading
from gradpipe.ids.batch import has_repeats

from .backend import Parameter
from .context import TRACES
from .history import Trace
from .numpy_backend import NumpyBackend
from .stages import Stage
from .tensors import Native


def check_state(
    state: Mapping[str, Native],
    parameters: Sequence[Parameter],
    stages: Sequence[Stage],
    ops: NumpyBackend,
) -> None:
    """Raise ValueError unless the saved state fits these parameters and stages."""
    declared = {stage.prefix + name for stage in stages for name in stage.declared}
    windows: dict[tuple[str, str], dict[str, Native]] = {}  # By stage and parameter, then by part.
    with reading("the optimizer's state"):
        for key, value in state.items():
            if key.startswith(TRACES):
                _require_shape(key, value, Trace().data.shape)
            elif key == "updates" or (key in declared and key.endswith("/count")):
                _require_shape(key, value, ())
            elif key not in declared and key.count("/") > 1:
                stage_name, part, parameter_key = key.split("/", 2)
                if part.startswith("new_"):
                    raise ValueError(f"{key} is not something that is ever saved")
                windows.setdefault((stage_name, parameter_key), {})[part] = value

        by_key = {parameter.key: parameter for parameter in parameters}
        lost = []
        for (_, parameter_key), parts in windows.items():
            if parameter_key in by_key:
                _check_window(parts, by_key[parameter_key], ops)
            elif parts.get("seen", 0) > 0:
                lost.append(parameter_key)
        if lost and parameters:
            raise ValueError(
                f"it holds gradients for {', '.join(lost[:3])}, which this optimizer does not "
                "train, so they would be lost. Give the parameters the names that they had, or "
                "save after an applied update or after flush()"
            )


def _check_window(parts: Mapping[str, Native], parameter: Parameter, ops: NumpyBackend) -> None:
    """Check what one window holds for one parameter: see `Window` for the parts.

    A traced window keeps its buffers when it is empty. Those need not fit, and start afresh.
    """
    name = f"the held gradient of {parameter.name}"
    for part, shape in (("sum", parameter.shape), ("marks", parameter.shape[:1])):
        if part in parts and parts[part].any():
            if parameter.store is not None:
                raise ValueError(f"{name} is a matrix, but the parameter is a table")
            _require_shape(name, parts[part], shape)
    if "ids" not in parts and "rows" not in parts:
        return
    ids = ops.to_host(parts["ids"])
    if ids.dtype != np.int64 or ids.ndim != 1 or has_repeats(np.ascontiguousarray(ids)):
        raise ValueError(f"{name} does not have distinct int64 ids")
    if len(ids) or len(parts["rows"]):
        _require_shape(name, parts["rows"], (len(ids), *parameter.shape[1:]))
    numbers_rows = len(ids) and parameter.store is None
    if numbers_rows and not 0 <= ids.min() <= ids.max() < parameter.shape[0]:
        raise ValueError(
            f"{name} has rows from {ids.min():,} to {ids.max():,}, but the parameter has "
            f"{parameter.shape[0]:,}. Load it into the model that saved it"
        )


def _require_shape(key: str, value: Native, shape: Sequence[int]) -> None:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(
            f"{key} has shape {tuple(value.shape)}, where this model needs {tuple(shape)}. Load it "
            "into the model that saved it, or save after an applied update or after flush()"
        )
