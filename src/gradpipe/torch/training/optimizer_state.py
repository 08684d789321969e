"""The processors' state in the optimizer's ``state_dict``."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.common import saved as _saved
from gradpipe.pipeline.backend import Workers
from gradpipe.saving.packing import pack
from gradpipe.torch.saving.entries import parts_in

from .backend import as_numpy, dtype_name, on_host

KEY = "gradpipe"
TABLE_STEPS = (
    "table steps"  # Among the processors' values: see `gradpipe.torch.training.table_steps`.
)
_SOURCE = "the optimizer's state"
State = dict[str, Any]


def packed(values: Mapping[str, Any]) -> Tensor:
    """One part of a `Parts`. Tensors go as bytes, since NumPy lacks some of their types."""
    arrays, forms = {}, {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            forms[key] = dtype_name(value.dtype), value.shape, value.device.type
            arrays[key] = as_numpy(value.contiguous().reshape(-1).view(torch.uint8))
        else:
            arrays[key] = np.asarray(value)
    arrays["header"] = _saved.encode_json({"version": _saved.VERSION, "tensors": forms})
    return torch.from_numpy(pack(arrays))[None]


def unpacked(entry: Any, workers: Workers, device: torch.device) -> dict[str, Any]:
    """This rank's values. Those that were on a device of that type go to ``device``."""
    values: dict[str, Any]
    if entry is None:
        return {}
    if isinstance(entry, Mapping):  # The first release's.
        with _saved.reading(_SOURCE):
            _saved.check_version(entry["version"])
            values = {key: on_host(value).copy()[()] for key, value in entry["host"].items()}
            return values | {key: value.clone() for key, value in entry["tensors"].items()}
    parts = parts_in(entry, _SOURCE)
    with _saved.reading(_SOURCE):
        arrays = parts[workers.rank if len(parts) == workers.size else 0]
        header = _saved.decode_json(arrays.pop("header"))
        _saved.check_version(header["version"])
        values = {key: array.copy()[()] for key, array in arrays.items()}
        for key, (name, shape, kind) in header["tensors"].items():
            tensor = torch.empty(0, dtype=getattr(torch, name), device="cpu")
            if values[key].size != np.prod(shape, dtype=object) * tensor.itemsize:
                raise ValueError(f"{key} is cut short or damaged")
            tensor = torch.from_numpy(values[key]).view(tensor.dtype) if all(shape) else tensor
            values[key] = tensor.reshape(shape).to(device if kind == device.type else "cpu")
    return values


def checked_counts(counts: Any, tables: int) -> list[int] | None:
    """Check the tables' step counts that `unpacked` gave. Older states have none."""
    with _saved.reading(_SOURCE):
        if counts is not None and (counts.dtype != np.int64 or counts.shape != (tables,)):
            raise ValueError(
                f"it is of an optimizer with {counts.size} tables, but this one has {tables}. "
                "Load it into an optimizer of the same parameters"
            )
    return None if counts is None else counts.tolist()


def for_distributed_checkpoint(state: State, entry: Tensor, tables: Container[int]) -> State:
    """``get_optimizer_state_dict`` keeps only the groups and the parameters' states, and
    ``set_optimizer_state_dict`` wants a state for every parameter if any has one.

    The keys must not depend on what was trained, so the ``tables`` have theirs in ``entry`` alone.
    """
    first, *others = groups = state["param_groups"]
    every = {number: {} for group in groups for number in group["params"]}  # type: ignore[var-annotated]
    stock = {number: own for number, own in state["state"].items() if number not in tables}
    own = every | stock if stock else {}
    return {**state, "state": own, "param_groups": [{**first, KEY: entry}, *others]}


def split(state: State, tables: Container[int]) -> tuple[State, Any]:
    """The wrapped optimizer's state, and the processors'."""
    inner = {key: value for key, value in state.items() if key != KEY}
    groups = state.get("param_groups") or [{}]
    if KEY in groups[0]:
        inner["param_groups"] = [{**groups[0], KEY: None}, *groups[1:]]
        keys = [key for group in groups for key in group["params"]]
        stock = {key for number, key in enumerate(keys) if number not in tables}
        entries = state.get("state", {}).items()
        inner["state"] = {key: entry for key, entry in entries if entry and key in stock}
    return inner, state.get(KEY, groups[0].get(KEY))
