"""A ``state_dict`` of any nesting as named arrays, with no pickle."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.common.saved import Arrays, decode_json, encode_json
from gradpipe.torch.training.backend import as_numpy, dtype_name

_LAYOUT = ""  # The array that holds all but the tensors, as JSON.
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_LISTS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def flattened(tree: object) -> Arrays:
    """Copy a tree. Tensors go as bytes, since NumPy lacks some of their types."""
    arrays: Arrays = {}

    def keep(path: str, array: np.ndarray) -> str:
        while path in arrays or path == _LAYOUT:
            path += "'"
        arrays[path] = array
        return path

    def describe(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            name = "array" if isinstance(value, np.ndarray) else "scalar"
            return {name: keep(path, np.array(value))}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and value.is_sparse:
            parts = value._indices(), value._values(), list(value.shape)
            return {"sparse": describe(parts, path)}
        if isinstance(value, Tensor) and _is_plain(value):
            copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            data = keep(path, as_numpy(copy.reshape(-1).view(torch.uint8)))
            return {"tensor": [data, dtype_name(value.dtype), list(value.shape)]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                pairs = value.items()
                return {name: [[describe(k, path), describe(v, f"{path}/{k}")] for k, v in pairs]}
        for name, kind in _LISTS.items():
            if isinstance(value, kind):
                return {name: [describe(item, f"{path}/{n}") for n, item in enumerate(value)]}
        raise TypeError(
            f"{path[1:]} is a {type(value).__name__}, and Checkpoints saves only plain tensors, "
            "numbers, strings, lists and dicts, since it never pickles. Leave it out of the "
            "state_dict. For weights that FSDP shards, use torch.distributed.checkpoint."
        )

    layout = encode_json(describe(tree, ""))
    return {_LAYOUT: layout, **arrays}


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not unusual and not hasattr(tensor, "device_mesh")


def rebuilt(arrays: Arrays) -> Any:
    """Undo `flattened`. Tensors come on the host."""

    def build(layout: Any) -> Any:
        if not isinstance(layout, dict):
            return layout
        ((kind, content),) = layout.items()
        if kind == "tensor":
            return _tensor(arrays[content[0]], *content[1:])
        if kind == "sparse":
            indices, values, shape = build(content)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        if kind in ("array", "scalar"):
            return arrays[content].copy() if kind == "array" else arrays[content][()]
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({build(key): build(value) for key, value in content})
        return _LISTS[kind](map(build, content))

    try:
        return build(decode_json(arrays[_LAYOUT]))
    except RuntimeError as error:
        raise ValueError(f"a tensor is damaged ({error})") from None


def _tensor(data: np.ndarray, dtype: str, shape: list[int]) -> Tensor:
    if not isinstance(kind := getattr(torch, dtype), torch.dtype):
        raise ValueError(f"{dtype} is no type of tensor")
    if not data.size:
        return torch.empty(0, dtype=kind, device="cpu").reshape(shape)
    return torch.from_numpy(data.copy()).view(kind).reshape(shape)
