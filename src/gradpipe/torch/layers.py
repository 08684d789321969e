"""Embedding layers whose rows are in a table."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Unpack

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor

from ..ids.batch import Batch, batch_of, check_layer
from ..ids.keys import Id, Ids, naming, refusal
from ..ids.reading import columns_of, named_columns
from ..table import AnyTable, Table, TableOptions, resolve_fields
from .anchor import Anchors
from .backend import as_numpy, dtype_name, on_host
from .lookup import look_up
from .table_layer import IdLayer, TableLayer

_SETTINGS = operator.attrgetter("training", "padding_id", "max_norm")
_FORM = operator.attrgetter("dtype", "shape", "device")
_uncompiled = torch.compiler.disable(
    reason="A table is read through Python. To export the model, use gradpipe.torch.to_static."
)


def _ids(ids: Any) -> Any:
    if not isinstance(ids, Tensor):
        return ids
    if ids.is_floating_point():
        raise refusal(dtype_name(ids.dtype))
    return as_numpy(ids)


def _columns(given: list[Any]) -> list[Any] | ndarray:
    if set(map(type, given)) == {Tensor} and len(set(map(_FORM, given))) == 1:
        return _ids(torch.stack(given))
    return list(map(_ids, given))


class _TableLayer(TableLayer[AnyTable]):
    def _batch(self, ids: Ids, offsets: ndarray | None = None) -> tuple[Anchors, Batch]:
        anchors, name = self._anchors((self,)), type(self).__name__
        with naming(name):
            columns = [_ids(ids)]
        spaces = anchors.group.spaces
        return anchors, batch_of(spaces, columns, self.training, self.padding_id, offsets, (name,))


class DynamicEmbedding(_TableLayer[AnyTable]):
    """Maps ids of any shape to ``[..., dim]``, with no vocabulary size.

    Ids are an integer tensor, or a NumPy array or nested list of integers or strings. In
    ``eval()``, an id without a row reads as zeros.

    Args:
        dim: The width of a row.
        table: The table to use, which other layers may share. By default, a new `gradpipe.Table`.
        padding_id: An id that reads as zeros and never gets a row.
        max_norm: Scale what is read to at most this L2 norm. The stored row does not change.
        **table_options: Arguments for the new `gradpipe.Table`.
    """

    @_uncompiled
    def forward(self, ids: Ids) -> Tensor:
        self._check_live(ids)
        anchors, batch = self._batch(ids)
        return look_up(anchors, batch, (*batch.shape, self.dim), self.max_norm)


class DynamicEmbeddingBag(_TableLayer[AnyTable]):
    """Pools bags of ids into ``[bags, dim]``, and is called like ``nn.EmbeddingBag``.

    ``"sum"`` gives ``sum(w * row)``; ``"mean"`` divides that by ``sum(w)``, and ``"sqrtn"`` by
    ``sqrt(sum(w * w))``. Padding is not counted, and an empty bag gives zeros.
    With ``include_last_offset``, offsets end with the number of ids. The other arguments are those
    of `DynamicEmbedding`.
    """

    def __init__(
        self,
        dim: int,
        *,
        combiner: str = "mean",
        include_last_offset: bool = False,
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        check_layer(None, None, combiner)
        super().__init__(dim, table=table, padding_id=padding_id, max_norm=max_norm, **options)
        self.combiner, self.include_last_offset = combiner, include_last_offset

    @_uncompiled
    def forward(
        self,
        input: Ids,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
    ) -> Tensor:
        """``input`` is ``[bags, n]``, flat with ``offsets``, jagged, or a list of lists."""
        self._check_live(input)
        with naming(type(self).__name__):
            ids, bounds, weights = as_bags(
                input, offsets, per_sample_weights, self.include_last_offset
            )
        anchors, batch = self._batch(ids, bounds)
        shape = batch.bags, self.dim
        return look_up(anchors, batch, shape, self.max_norm, self.combiner, weights)


def as_bags(
    ids: Any, offsets: Any, weights: Any, closed: bool
) -> tuple[Any, ndarray, Tensor | None]:
    """Ids, each bag's start followed by the last one's end, and weights of the ids' shape."""
    if offsets is None and isinstance(ids, Tensor) and ids.is_nested:
        jagged: Any = ids
        if jagged.layout != torch.jagged or not jagged.is_contiguous():
            raise ValueError("a nested tensor must be contiguous. Use layout=torch.jagged.")
        ids, bounds = jagged.values(), on_host(jagged.offsets())
        weights = weights.values() if getattr(weights, "is_nested", False) else weights
    elif offsets is None and isinstance(ids, list | tuple):
        if not all(hasattr(bag, "__len__") and not isinstance(bag, str | bytes) for bag in ids):
            raise ValueError("flat ids need offsets. Pass them, or a list of lists.")
        sizes = [len(bag) for bag in ids]
        ids, bounds = [i for bag in ids for i in _ids(bag)], np.cumsum([0, *sizes])
        if isinstance(weights, list | tuple):
            if [len(bag) for bag in weights] != sizes:
                raise ValueError("weights differ from ids in shape. Pass one weight for each id.")
            weights = torch.cat([torch.zeros(0), *map(torch.as_tensor, weights)])
        elif weights is not None and tuple(weights.shape) == (len(sizes), *set(sizes)):
            weights = weights.reshape(-1)
    elif offsets is None and len(np.shape(ids)) == 2:
        bounds = np.arange(len(ids) + 1) * ids.shape[1]
    elif offsets is not None and len(np.shape(ids)) == 1:
        bounds = on_host(offsets) if len(offsets) else np.empty(0, np.int64)
        bounds = bounds if closed or bounds.ndim != 1 else np.append(bounds, len(ids))
    else:
        raise ValueError(
            f"ids have shape {tuple(np.shape(ids))}. Pass [bags, n] without offsets, or flat ids "
            "with offsets."
        )
    if weights is not None:
        weights, shape = torch.as_tensor(weights), tuple(getattr(ids, "shape", (len(ids),)))
        if tuple(weights.shape) != shape:
            raise ValueError(
                f"weights have shape {tuple(weights.shape)}, but ids have {shape}. "
                "Pass one weight for each id."
            )
    return ids, bounds, weights


class DynamicEmbeddingCollection(IdLayer, Generic[AnyTable]):
    """Many named fields, each with a table of its own, in one call.

    It maps ``[batch, fields]``, or a dict or data frame of ``[batch]`` ids by name, to
    ``[batch, fields, dim]``. Each field is a parameter, ``<layer>.<field>.weight``. ``tables``
    gives some or all fields existing tables. The other arguments are those of `DynamicEmbedding`,
    and apply to each field.
    """

    def __init__(
        self,
        fields: Sequence[str],
        dim: int,
        *,
        tables: Mapping[str, AnyTable] | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        **table_options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        resolved = resolve_fields(fields, dim, tables, table_options)
        self._no_settings += "padding_id", "max_norm"  # Each field has its own.
        self.fields, self.dim = tuple(resolved), dim
        for name, table in resolved.items():  # Not add_module: a field may be called "type".
            layer = DynamicEmbedding(dim, table=table, padding_id=padding_id, max_norm=max_norm)
            self._modules[name] = layer

    def _layers(self) -> list[Any]:
        return list(map(self._modules.__getitem__, self.fields))

    @property
    def tables(self) -> Mapping[str, AnyTable | Table]:
        """Each field's table."""
        layers = zip(self.fields, self._layers(), strict=True)
        return MappingProxyType({name: layer.table for name, layer in layers})

    @_uncompiled
    def forward(self, ids: Ids | Mapping[str, Ids]) -> Tensor:
        self._check_live(ids)
        layers, names = self._layers(), self.fields
        with naming(type(self).__name__):
            if type(ids) is not Tensor and (named := named_columns(ids, names)) is not None:
                columns = _columns(named)
            else:
                columns = columns_of(_ids(ids), names)
        (training, padding_id, max_norm), *others = set(map(_SETTINGS, layers))
        if others:  # Some fields have been given settings of their own.
            return torch.stack([layer(c) for layer, c in zip(layers, columns, strict=True)], -2)
        anchors = self._anchors(layers)
        batch = batch_of(anchors.group.spaces, columns, training, padding_id, None, names)
        return look_up(anchors, batch, (*batch.shape, len(names), self.dim), max_norm)
