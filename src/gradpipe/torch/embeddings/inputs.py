"""The arguments of each public layer's call, as the `LayerInput` of the one layer."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.ids import frames
from gradpipe.ids.batch import check_examples, even_columns
from gradpipe.ids.column import Column, checked_offsets, offsets_for
from gradpipe.ids.keys import naming, refusal
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.ids.together import TextColumns, read_together
from gradpipe.layers.inputs import TensorIds, field_column, fitted
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput
from gradpipe.layers.ops import Bags
from gradpipe.torch.training.backend import OPS, as_numpy, dtype_name, on_host

from .records import check_not_transposed


def for_embedding(given: Any, kind: str | None) -> LayerInput:
    """Read ids of any shape, or lists of them."""
    ids = ids_of(given)
    if type(ids) is ndarray and ids.dtype.kind == "i":
        return LayerInput(ids[None], {}, {})
    column = column_of(ids, kind=kind)
    if column.offsets is None:
        return LayerInput([column], {}, {})
    return LayerInput([column.flat()], {}, {0: _jagged_offsets(column, given)})


def for_bag(
    given: Any, offsets: Any, weights: Any, include_last_offset: bool, kind: str | None
) -> LayerInput:
    """Read the arguments of ``nn.EmbeddingBag``, or lists."""
    column = column_of(ids_of(given), allow_lists=True, kind=kind)
    bags = _in_bags(column, offsets, include_last_offset)
    if weights is None and _is_torchrecs(given):
        weights = given.weights_or_none()
    return LayerInput([bags], {} if weights is None else {0: _weights_for(weights, column)}, {})


def tensors_for_bag(
    ids: Any, offsets: Any, weights: Any, include_last_offset: bool
) -> LayerInput | None:
    """Do as `for_bag` does, but keep tensors. Give None for what only that can explain."""
    if ids.dim() != (2 if offsets is None else 1):
        return None
    if weights is not None and weights.shape != ids.shape:
        return None
    if offsets is None:
        starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
    elif include_last_offset:
        starts = offsets[:-1].long()
        torch._assert_async(offsets[-1] == ids.shape[0], "The last offset must be len(input).")
    else:
        starts = offsets.long()
    bags = TensorIds(ids.reshape(-1), None, Bags(starts))
    return LayerInput([bags], {} if weights is None else {0: weights.reshape(-1)}, {})


def _in_bags(column: Column, offsets: Any, include_last_offset: bool) -> Column:
    rank = len(column.shape)
    if offsets is not None and column.offsets is None and rank == 1:
        bounds = on_host(offsets) if len(offsets) else np.empty(0, np.int64)
        if not include_last_offset and bounds.ndim == 1:
            bounds = np.append(bounds, len(column.values))
        return column.in_bags(checked_offsets(bounds, len(column.values)))
    if offsets is None and column.offsets is not None:
        return column
    all_lists_are_missing = rank == 1 and column.kind is None
    if offsets is None and (rank == 2 or all_lists_are_missing):
        return column.rows_as_bags()
    raise ValueError(
        f"ids have shape {column.shape}. Pass [bags, n] or lists without offsets; flat ids need "
        "offsets."
    )


def for_collection(
    given: Any, names: Sequence[str], kinds: Sequence[str | None], layer_name: str
) -> LayerInput:
    """Read ``[..., fields]`` ids, or a column of one shape for each field."""
    with naming(layer_name):
        named = named_columns(given, names)
        if named is None:
            columns: Any = frames.fields_first(ids_of(given), names)
    if named is not None:
        columns = _stacked(named, names)
    return LayerInput(even_columns(columns, names, of_frame=named is not None, kinds=kinds), {}, {})


def named_columns(given: Any, names: Sequence[str]) -> list[Any] | None:
    """Find a collection's columns, unless it was given a matrix."""
    if type(given) is Tensor:
        return None
    return frames.named_columns(_keyed_columns(given) if _is_keyed(given) else given, names)


def _stacked(columns: list[Any], names: Sequence[str]) -> Any:
    """Read the fields' columns: all at once, and with one wait for a device, if they are alike."""
    if (together := read_together(columns)) is not None:
        return together
    if all(type(column) is Tensor and not column.is_nested for column in columns):
        forms = {(column.dtype, column.shape, column.device) for column in columns}
        if len(forms) == 1:
            return ids_of(torch.stack(columns))
    converted = []
    for name, column in zip(names, columns, strict=True):
        with naming(name):
            converted.append(ids_of(column))
    return converted


class FieldInput(NamedTuple):
    """One field of a frame.

    Attributes:
        is_sequence: Whether it gives a row for each of an example's ids.
        offsets: Those of a sequence that is jagged.
    """

    ids: Column
    weights: Tensor | None
    examples: int
    is_sequence: bool = False
    offsets: Tensor | None = None


def for_features(
    frame: Any, layer: Layer, weighted_by: Mapping[str, str], layer_name: str
) -> LayerInput:
    """Read a frame: in one pass if its columns are alike, and else one column at a time."""
    fields = layer.fields
    as_dict = layer.output == "dict"
    if frames.are_records(frame):
        frame = frames.joined_records(frame)
    columns = frame
    if type(frame) is not dict:
        columns = frame_columns(frame, fields, weighted_by, layer_name)
    if not layer.takes_lists:
        together = read_together(list(map(columns.get, layer.names)))
        if isinstance(together, TextColumns) or (together is not None and together.ndim == 2):
            return LayerInput(together, {}, {})
    if columns is frame:
        columns = frame_columns(frame, fields, weighted_by, layer_name)
    inputs = []
    for field in fields:
        weights = columns[weighted_by[field.name]] if field.name in weighted_by else None
        with naming(field.name):
            inputs.append(field_input(columns[field.name], weights, field, as_dict))
    check_examples([field.name for field in fields], [found.examples for found in inputs])
    ids = []
    weights_by_field = {}
    sequences = {}
    masks = {}
    for number, (field, found) in enumerate(zip(fields, inputs, strict=True)):
        ids.append(found.ids)
        if found.weights is not None:
            weights_by_field[number] = found.weights
        if found.is_sequence:
            sequences[number] = found.offsets
        if field.max_len is not None and field.has_default_row:
            masks[number] = mask_of(found.ids)
    return LayerInput(ids, weights_by_field, with_shared_offsets(sequences), masks)


def mask_of(column: Column) -> Tensor:
    return torch.from_numpy(column.mask.reshape(column.shape))


def with_shared_offsets(sequences: Mapping[int, Tensor | None]) -> dict[int, Tensor | None]:
    """Give sequences of equal lengths one tensor of offsets, or PyTorch could not join them."""
    shared = dict(sequences)
    by_content: dict[bytes, Tensor] = {}
    for number, offsets in sequences.items():
        if offsets is not None and len(sequences) > 1:
            shared[number] = by_content.setdefault(on_host(offsets).tobytes(), offsets)
    return shared


def frame_columns(
    frame: Any, fields: Sequence[FieldSchema], weighted_by: Mapping[str, str], layer_name: str
) -> dict[str, Any]:
    """Find the columns of the fields and of their weights."""
    if _is_keyed(frame):
        frame = _keyed_columns(frame, bags={field.name for field in fields if field.takes_lists})
    with naming(layer_name):
        names = [field.name for field in fields]
        columns = frames.columns_by_name(frame, [*names, *weighted_by.values()])
    for name, column in columns.items():
        if type(column) is list:
            with naming(name):
                check_not_transposed(column, frame)
    return columns


def field_input(given: Any, weights: Any, field: FieldSchema, as_dict: bool) -> FieldInput:
    if isinstance(given, Tensor) and given.dtype == torch.float64 and not given.is_nested:
        given = as_numpy(given)  # As a loader collates a column that has had blanks.
    column = field_column(ids_of(given), field)
    if weights is None and field.combiner and _is_torchrecs(given):
        weights = given.weights_or_none()
    if weights is not None:
        weights = _weights_for(weights, column)
    column = fitted(column, field, as_dict)
    examples = column.examples
    if field.combiner is not None:
        bags = column.rows_as_bags() if column.offsets is None else column
        return FieldInput(bags, weights, examples)
    if column.offsets is None:
        return FieldInput(column, None, examples, is_sequence=len(column.shape) > 1)
    return FieldInput(column.flat(), None, examples, True, _jagged_offsets(column, given))


def _jagged_offsets(column: Column, given: Any) -> Tensor:
    """Return the offsets for the rows of lists. They share a given tensor's ragged dimension."""
    return given.offsets() if hasattr(given, "is_nested") else torch.from_numpy(column.offsets)


# PyTorch's and TorchRec's containers


def _is_torchrecs(given: object) -> bool:
    return hasattr(given, "weights_or_none")


def _is_keyed(given: object) -> bool:
    """Say whether it is a ``KeyedJaggedTensor``."""
    return _is_torchrecs(given) and hasattr(given, "to_dict")


def _keyed_columns(batch: Any, bags: Container[str] = ()) -> dict[str, Any]:
    """Take a ``KeyedJaggedTensor`` apart. Lists of at most one id become ids, but for ``bags``."""
    columns = {}
    for name, lists in batch.to_dict().items():
        single_ids = None if name in bags else ids_of(lists).single()
        columns[name] = lists if single_ids is None else single_ids
    return columns


def ids_of(given: Any) -> Any:
    """Return tensors as NumPy, jagged ones as a `Column`, and anything else as it is."""
    if isinstance(given, Tensor):
        if given.is_floating_point():
            raise refusal(dtype_name(given.dtype))
        if not given.is_nested:
            return as_numpy(given)
        if given.layout != torch.jagged or not given.is_contiguous():
            raise ValueError("a nested tensor must be contiguous. Use layout=torch.jagged.")
        offsets = on_host(given.offsets())  # type: ignore[attr-defined]
    elif _is_torchrecs(given):
        if _is_keyed(given):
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


def _weights_for(given: Any, ids: Column) -> Tensor:
    """Return a vector of weights, which keeps the gradient of any tensors that it comes from."""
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
