"""A ``state_dict`` of any nesting as named arrays, with no pickle."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.saving.format.trees import Tree
from gradpipe.torch.training.backend import as_numpy, dtype_name


class TorchTree(Tree):
    """Tensors go as bytes, since NumPy lacks some of their types. They come back on the host."""

    def describe(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor) and value.is_sparse:
            parts = value._indices(), value._values(), list(value.shape)
            return {"sparse": self.describe(parts, path)}
        if isinstance(value, Tensor) and _is_plain(value):
            copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            data = self.keep(path, as_numpy(copy.reshape(-1).view(torch.uint8)))
            return {"tensor": [data, dtype_name(value.dtype), list(value.shape)]}
        return super().describe(value, path)

    def build(self, layout: Any) -> Any:
        try:
            if isinstance(layout, dict) and "tensor" in layout:
                name, dtype, shape = layout["tensor"]
                return _tensor(self.arrays[name], dtype, shape)
            if isinstance(layout, dict) and "sparse" in layout:
                indices, values, shape = self.build(layout["sparse"])
                return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        except RuntimeError as error:
            raise ValueError(f"a tensor is damaged ({error})") from None
        return super().build(layout)


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not unusual and not hasattr(tensor, "device_mesh")


def _tensor(data: np.ndarray, dtype: str, shape: list[int]) -> Tensor:
    if not isinstance(kind := getattr(torch, dtype), torch.dtype):
        raise ValueError(f"{dtype} is no type of tensor")
    if not data.size:
        return torch.empty(0, dtype=kind, device="cpu").reshape(shape)
    return torch.from_numpy(data.copy()).view(kind).reshape(shape)
