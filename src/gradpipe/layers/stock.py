"""What the frameworks' own embedding layers are given, and what a table takes in its place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec

import numpy as np
from numpy import ndarray

from gradpipe.tables.base_table import BaseTable, TableOptions

P = ParamSpec("P")

_NO_SIZE = "A table grows by itself, so it takes no vocabulary size. Pass only the width, dim"
_FROM_MATRIX = "Use from_pretrained(matrix)"
_COUNTERPARTS = {
    "num_embeddings": _NO_SIZE,
    "input_dim": _NO_SIZE,
    "embedding_dim": "Pass the width as dim",
    "output_dim": "Pass the width as dim",
    "padding_idx": "Pass padding_id instead",
    "mode": "Pass combiner='sum' or 'mean' to a DynamicEmbeddingBag",
    "sparse": "A table's gradient is always sparse. For sparse=False, pass catch_up=True",
    "norm_type": "max_norm is always of the L2 norm",
    "scale_grad_by_freq": "Scale the loss of each example instead",
    "_weight": _FROM_MATRIX,
    "weights": _FROM_MATRIX,
    "_freeze": "Call requires_grad_(False) on the layer",
    "device": "Call to(device) on the layer, and pass storage='device' to keep its rows there",
    "mask_zero": "Pass padding_id=0 and mask_padding=True",
    "embeddings_initializer": "Pass initializer instead",
    "embeddings_regularizer": (
        "Use the optimizer's weight_decay or an activity_regularizer, or add a loss on all_rows()"
    ),
    "embeddings_constraint": "Pass max_norm instead",
}


def explaining_stock_arguments(initialize: Callable[P, None]) -> Callable[P, None]:
    """Let a layer's ``__init__`` name the counterpart of an argument that a stock layer takes."""

    @functools.wraps(initialize)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        name = type(arguments[0]).__name__
        whole = "To move a whole model over, use convert(model)."
        if len(arguments) > 2:  # The layer and its width.
            raise TypeError(f"{name} got {len(arguments) - 1} sizes. {_NO_SIZE}. {whole}")
        for option in options:
            if option in _COUNTERPARTS:
                raise TypeError(f"{name} has no {option}. {_COUNTERPARTS[option]}. {whole}")
        initialize(*arguments, **options)

    checked.__signature__ = inspect.signature(initialize)  # type: ignore[attr-defined]
    return checked


def check_conversion(
    options: Mapping[str, Any], skip: Iterable[str], names: Collection[str]
) -> None:
    """Check the arguments of ``convert``, for a model whose embeddings have these ``names``."""
    for option in options.keys() - TableOptions.__annotations__.keys():
        raise TypeError(
            f"convert has no option {option}. It takes a layer's settings from the stock layer, "
            f"and these for its table: {', '.join(TableOptions.__annotations__)}."
        )
    if isinstance(skip, str):
        raise TypeError(f"skip is one text. Pass a list of names: skip=[{skip!r}].")
    for name in skip:
        if name not in names:
            raise ValueError(f"skip names {name!r}, but the stock embeddings are {list(names)}.")


def cannot_convert(name: str, why: str, remedy: str) -> ValueError:
    return ValueError(
        f"convert cannot carry over the layer {name!r}: {why}. {remedy}, or leave it as it is with "
        f"skip=[{name!r}]. The model is unchanged."
    )


def check_saved_matrix(shape: Iterable[int], rows: int, dim: int) -> None:
    if tuple(shape) != (rows, dim):
        raise ValueError(
            f"the saved matrix has shape {tuple(shape)}, but the layer was converted from one of "
            f"{(rows, dim)}. Load it into the model that it came from."
        )


def set_rows(table: BaseTable, matrix: ndarray) -> None:
    """Make a table hold a stock layer's matrix, and nothing else."""
    ids = np.arange(len(matrix))
    table.upsert(ids, matrix)
    if len(table) > len(matrix):
        numbered = table.store.space.public(table.store.space.accept(ids)[0])
        table.remove(np.setdiff1d(table.keys(), numbered))
