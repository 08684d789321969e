"""The processors' state in the optimizer's ``state_dict``."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.common import saved
from gradpipe.pipeline.backend import Workers
from gradpipe.saving.format.packing import pack
from gradpipe.torch.saving.entries import parts_in

from .backend import as_numpy, dtype_name, on_host

KEY = "gradpipe"
TABLE_STEPS = "table steps"  # A key among the processors' values: see `table_steps.py`.
LAYOUT = "layout"  # And another: see `layout.py`.
_SOURCE = "the optimizer's state"
State = dict[str, Any]


def packed(values: Mapping[str, Any]) -> Tensor:
    """Pack this rank's values in a row of bytes. NumPy lacks some tensors' types."""
    arrays = {}
    forms = {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            forms[key] = dtype_name(value.dtype), value.shape, value.device.type
            arrays[key] = as_numpy(value.contiguous().reshape(-1).view(torch.uint8))
        else:
            arrays[key] = np.asarray(value)
    arrays["header"] = saved.encode_json({"version": saved.VERSION, "tensors": forms})
    return torch.from_numpy(pack(arrays))[None]


def unpacked(entry: Any, workers: Workers, device: torch.device) -> dict[str, Any]:
    """Unpack this rank's values. Those that were on a device of that type go to ``device``."""
    if entry is None:
        return {}
    if isinstance(entry, Mapping):
        return _values_of_version_1(entry)
    parts = parts_in(entry, _SOURCE)
    with saved.reading(_SOURCE):
        arrays = parts[workers.rank if len(parts) == workers.size else 0]
        header = saved.decode_json(arrays.pop("header"))
        saved.check_version(header["version"])
        values: dict[str, Any] = {key: array.copy()[()] for key, array in arrays.items()}
        for key, (dtype, shape, device_type) in header["tensors"].items():
            tensor = _tensor_from_bytes(key, values[key], getattr(torch, dtype), shape)
            values[key] = tensor.to(device if device_type == device.type else "cpu")
    return values


def _values_of_version_1(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Read the first format, which was a dict of tensors."""
    with saved.reading(_SOURCE):
        saved.check_version(entry["version"])
        values = {key: on_host(value).copy()[()] for key, value in entry["host"].items()}
        return values | {key: value.clone() for key, value in entry["tensors"].items()}


def _tensor_from_bytes(key: str, data: np.ndarray, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if data.size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{key} is cut short or damaged")
    if not all(shape):  # PyTorch cannot view no bytes as another type.
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).reshape(shape)


def checked_counts(counts: Any, tables: int) -> list[int] | None:
    """Check the tables' step counts that `unpacked` gave. Older states have none."""
    with saved.reading(_SOURCE):
        if counts is not None and (counts.dtype != np.int64 or counts.shape != (tables,)):
            raise ValueError(
                f"it is of an optimizer with {counts.size} tables, but this one has {tables}. "
                "Load it into an optimizer of the same parameters"
            )
    return None if counts is None else counts.tolist()


def for_distributed_checkpoint(state: State, entry: Tensor, tables: Container[int]) -> State:
    """Reshape a ``state_dict`` so that it survives ``torch.distributed.checkpoint``.

    That keeps only the groups and the parameters' states, so the processors' ``entry`` goes into
    the first group. It wants a state for every parameter if any has one. The keys must not depend
    on what was trained, so the ``tables`` have their step counts in ``entry`` alone.
    """
    groups = state["param_groups"]
    states = {number: value for number, value in state["state"].items() if number not in tables}
    if states:
        numbers = [number for group in groups for number in group["params"]]
        states = {number: states.get(number, {}) for number in numbers}
    return {**state, "state": states, "param_groups": [{**groups[0], KEY: entry}, *groups[1:]]}


def split(state: State, tables: Container[int]) -> tuple[State, Any]:
    """Take a wrapper's ``state_dict`` apart: the wrapped optimizer's, and the processors' entry."""
    inner = {key: value for key, value in state.items() if key != KEY}
    groups = state.get("param_groups") or [{}]
    if KEY in groups[0]:  # Undo `for_distributed_checkpoint`.
        inner["param_groups"] = [{**groups[0], KEY: None}, *groups[1:]]
        keys = [key for group in groups for key in group["params"]]
        stock = {key for number, key in enumerate(keys) if number not in tables}
        entries = state.get("state", {}).items()
        inner["state"] = {key: entry for key, entry in entries if entry and key in stock}
    return inner, state.get(KEY, groups[0].get(KEY))
