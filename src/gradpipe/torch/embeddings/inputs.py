"""PyTorch's and TorchRec's containers of ids, in the terms of `gradpipe.ids`."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.ids.column import Column, checked_offsets, offsets_for
from gradpipe.ids.keys import naming, refusal
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.layers.fields import fitted
from gradpipe.torch.training.backend import OPS, as_numpy, dtype_name, on_host

_FORM = operator.attrgetter("dtype", "shape", "device")
_NESTED = operator.attrgetter("is_nested")


def _is_torchrecs(given: object) -> bool:
    return hasattr(given, "weights_or_none")


def is_keyed(given: object) -> bool:
    """Whether it is a ``KeyedJaggedTensor``."""
    return _is_torchrecs(given) and hasattr(given, "to_dict")


def ids_of(given: Any) -> Any:
    """Tensors as NumPy, jagged ones as a `Column`, and anything else as it is."""
    if isinstance(given, Tensor):
        if given.is_floating_point():
            raise refusal(dtype_name(given.dtype))
        if not given.is_nested:
            return as_numpy(given)
        if given.layout != torch.jagged or not given.is_contiguous():
            raise ValueError("a nested tensor must be contiguous. Use layout=torch.jagged.")
        offsets = on_host(given.offsets())  # type: ignore[attr-defined]
    elif _is_torchrecs(given):
        if is_keyed(given):
            raise TypeError("a KeyedJaggedTensor has several fields. Pass one, as batch[name].")
        offsets = offsets_for(on_host(given.lengths()))
    elif isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
        return [ids_of(item) for item in given]
    else:
        return given
    column = column_of(ids_of(given.values()))
    if len(column.shape) != 1:
        raise ValueError(f"jagged ids have values of shape {column.shape}. Pass lists of ids.")
    column.offsets = checked_offsets(offsets, len(column.values))
    return column


def stacked(given: list[Any], names: tuple[str, ...]) -> list[Any] | ndarray:
    """Fields' ids, as one array if they can be."""
    plain = set(map(type, given)) == {Tensor} and not any(map(_NESTED, given))
    if plain and len(set(map(_FORM, given))) == 1:
        return ids_of(torch.stack(given))
    columns = []
    for name, own in zip(names, given, strict=True):
        with naming(name):
            columns.append(ids_of(own))
    return columns


def singles(batch: Any, but: Container[str] = ()) -> dict[str, Any]:
    """A ``KeyedJaggedTensor``'s fields. Those with at most one id in each example are no lists."""
    fields = batch.to_dict().items()
    return {name: own if name in but else ids_of(own).single() or own for name, own in fields}


def as_bags(
    given: Any, offsets: Any, weights: Any, closed: bool
) -> tuple[Column | ndarray, ndarray, Tensor | None]:
    """Ids, each bag's start followed by the last one's end, and a weight for each id."""
    ids = ids_of(given)
    ids = ids if type(ids) is ndarray and ids.dtype.kind == "i" else column_of(ids, lists=True)
    lists, shape = getattr(ids, "offsets", None), ids.shape
    blank = isinstance(ids, Column) and ids.kind is None
    if offsets is not None and lists is None and len(shape) == 1:
        bounds = on_host(offsets) if len(offsets) else np.empty(0, np.int64)
        bounds = bounds if closed or bounds.ndim != 1 else np.append(bounds, shape[0])
    elif offsets is None and lists is not None:
        bounds = lists
    elif offsets is None and len(shape) == 2:
        bounds = np.arange(shape[0] + 1) * shape[1]
    elif offsets is None and len(shape) == 1 and (isinstance(given, Column) or blank):
        bounds = np.arange(shape[0] + 1)  # A field's single ids, or lists that are all missing.
    else:
        raise ValueError(
            f"ids have shape {shape}. Pass [bags, n] or lists without offsets; flat ids need "
            "offsets."
        )
    if weights is None and _is_torchrecs(given):
        weights = given.weights_or_none()
    return ids, bounds, None if weights is None else weights_for(weights, column_of(ids))


def weights_for(given: Any, ids: Column) -> Tensor:
    """A vector, which keeps the gradient of any tensors that it comes from."""
    if _is_torchrecs(given) or (isinstance(given, Tensor) and given.is_nested):
        given = given.values()
    elif isinstance(given, list | tuple) and any(isinstance(bag, Tensor) for bag in given):
        sizes = ids.sizes.tolist() if ids.offsets is not None else [ids.shape[-1]] * ids.shape[0]
        if [len(bag) for bag in given] != sizes:
            raise ValueError("weights differ from ids in shape. Pass one weight for each id.")
        given = OPS.concat([torch.zeros(0, device="cpu"), *map(torch.as_tensor, given)])
    if not isinstance(given, Tensor):
        return torch.from_numpy(weights_of(given, ids))
    if tuple(given.shape) not in (ids.shape, ids.values.shape):
        raise ValueError(
            f"weights have shape {tuple(given.shape)}, but ids have {ids.shape}. "
            "Pass one weight for each id."
        )
    return given.reshape(-1)


def field_input(
    inputs: Mapping[str, Any], name: str, pooled: bool, weighted_by: str | None, sequences: bool
) -> tuple[Column, Tensor | None]:
    """One field of `DynamicFeatures`: its ids, and the weights of its bags if it has any."""
    given = inputs[name]
    column, weights = column_of(ids_of(given), named=True, lists=True), None
    if weighted_by is not None:
        weights = weights_for(inputs[weighted_by], column)
    elif pooled and _is_torchrecs(given) and given.weights_or_none() is not None:
        weights = weights_for(given.weights_or_none(), column)
    return fitted(column, pooled, sequences), weights


def jagged(rows: Tensor, column: Column, given: Any) -> Tensor:
    """A row for each element of the lists. It shares a given tensor's ragged dimension."""
    assert column.offsets is not None
    offsets = given.offsets() if hasattr(given, "is_nested") else torch.from_numpy(column.offsets)
    return torch.nested.nested_tensor_from_jagged(rows, offsets.to(rows.device))
