"""Joining a ``DataLoader``'s records, and recognising what its own collate has made of lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.ids import frames


def collate(records: Sequence[Any]) -> Any:
    """Join records into a frame, as the ``collate_fn`` of a ``DataLoader``.

    Dicts become a dict of columns, and tuples a tuple. A column of numbers, or of float arrays of
    one shape, becomes a tensor. One with text, blanks or lists of ids stays a list.

    Example:
        >>> gt.collate([{"user": 7, "tags": ["jazz"]}, {"user": 8, "tags": []}])
        {'user': tensor([7, 8]), 'tags': [['jazz'], []]}
    """
    if frames.are_records(records):
        return {name: _column(values) for name, values in frames.joined_records(records).items()}
    if records and all(isinstance(record, tuple) for record in records):
        return tuple(collate(part) for part in zip(*records, strict=True))
    return _column(records)


def _column(values: Sequence[Any]) -> Any:
    are_floats = all(_is_float_array(value) for value in values)
    if are_floats and len({value.shape for value in values}) == 1:
        return torch.stack([torch.as_tensor(value) for value in values])
    plain = [
        value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
        for value in values
    ]
    plain = [list(value) if isinstance(value, tuple) else value for value in plain]
    if plain and all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in plain):
        return torch.tensor(plain)
    if plain and all(isinstance(value, float) for value in plain):
        return torch.tensor(plain, dtype=torch.float64)  # As the stock collate, and so exact.
    return plain


def _is_float_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def check_not_transposed(column: Any, frame: Any) -> None:
    """Refuse what the stock collate makes of lists: one item for each place, with all examples'."""
    if not (type(column) is list and column and isinstance(column[0], Tensor | tuple)):
        return
    sizes = {len(item) if _is_vector(item) else None for item in column}
    others = frame.values() if isinstance(frame, Mapping) else ()
    batch_sizes = {len(other) for other in others if isinstance(other, Tensor) and other.dim()}
    if len(sizes) == 1 and sizes <= batch_sizes:
        raise ValueError(
            "the column may be lists that a DataLoader's default collate has turned on their "
            "side, since each of its items is as long as the batch. Give the loader "
            "collate_fn=gradpipe.torch.collate, or pass plain lists."
        )


def _is_vector(item: object) -> bool:
    return isinstance(item, tuple) or (isinstance(item, Tensor) and item.dim() == 1)
