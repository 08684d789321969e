"""Which stored rows an update limits, for layers with ``max_norm``.

``nn.Embedding`` scales the stored rows that it looks up. A table's lookup changes nothing, so the
update scales them just before it steps. If the layers that share a table differ in ``max_norm``,
that concerns only the ids that a layer with one has read, which the table's parameter notes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import reading
from gradpipe.engine.local_update import NormLimits
from gradpipe.pipeline.entries import Entry
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.training.backend import several_ranks
from gradpipe.torch.training.parameters import Parameters

from .ops import limit_norm

_MAX_NORM = operator.attrgetter("max_norm")
_SAVED = "max_norm/"  # Among the optimizer's saved values, before a table's number and a limit.

Noted = dict[float, ndarray]  # For each limit, the handles of the ids that were read with it.


def limits_of(parameters: Parameters) -> dict[Store, NormLimits]:
    """Find the limits of each table that a layer with ``max_norm`` reads."""
    limits: dict[Store, NormLimits] = {}
    any_limit = any(map(_MAX_NORM, parameters.view.table_layers))
    for parameter in parameters.tables if any_limit else parameters.unnamed_tables:
        anchor = parameter.native
        settings = set(map(_MAX_NORM, parameters.view.layers_of.get(id(anchor), ())))
        anchor.notes_limits = len(settings) != 1
        if settings == {None} or not (settings or anchor.limited_ids):
            continue
        if len(settings) == 1:
            limits[anchor.store] = functools.partial(_one_for_all, settings.pop())
        elif several_ranks():
            raise RuntimeError(
                f"The layers that read the table {parameter.name} differ in max_norm, or are not "
                "part of the optimizer's model. A rank cannot tell which rows the others have "
                "limited. Give them all the same max_norm, and pass the model that holds them."
            )
        else:
            limits[anchor.store] = functools.partial(_as_noted, anchor.limited_ids)
    return limits


def _one_for_all(limit: float, handles: ndarray) -> ndarray:
    return np.full(len(handles), limit)


def _as_noted(noted: Noted, handles: ndarray) -> ndarray:
    limits = np.full(len(handles), np.inf)
    for limit in sorted(noted, reverse=True):
        limits[np.isin(handles, noted[limit])] = limit
    return limits


def limit_default_rows(parameters: Parameters, entries: Sequence[Entry]) -> None:
    """Scale those that are about to be stepped, as the table's own rows are."""
    trained = {id(entry.parameter.native) for entry in entries}
    for layer in parameters.view.table_layers:
        if layer.max_norm and id(layer.default_row) in trained:
            layer.default_row.copy_(limit_norm(layer.default_row.detach(), layer.max_norm))


def forget_noted(parameters: Parameters) -> None:
    for parameter in parameters.tables:
        parameter.native.limited_ids = {}


def noted_values(parameters: Parameters) -> dict[str, ndarray]:
    """Give the noted ids as values to save, since a partly filled window still needs them."""
    return {
        f"{_SAVED}{number}/{limit!r}": handles
        for number, parameter in enumerate(parameters.tables)
        for limit, handles in parameter.native.limited_ids.items()
    }


def take_noted(values: dict[str, Any], tables: int) -> list[Noted]:
    """Take what `noted_values` gave out of an optimizer's saved values."""
    noted: list[Noted] = [{} for _ in range(tables)]
    with reading("the optimizer's state"):
        for key in [key for key in values if key.startswith(_SAVED)]:
            _, number, limit = key.split("/")
            noted[int(number)][float(limit)] = np.asarray(values.pop(key), np.int64).ravel()
    return noted


def set_noted(parameters: Parameters, noted: Sequence[Mapping[float, ndarray]]) -> None:
    for parameter, by_limit in zip(parameters.tables, noted, strict=True):
        parameter.native.limited_ids = dict(by_limit)
