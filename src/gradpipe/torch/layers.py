"""Embedding layers whose rows are in a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from ..ids.keys import refusal
from ..stores import lookup, snapshot
from ..stores.lookup import Field
from ..table import BaseTable, resolve, resolve_fields
from . import pooling
from .anchor import TableParameter
from .backend import POOL, dtype_name, on_host


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _ids(ids: Any) -> Any:
    if not isinstance(ids, Tensor):
        return ids
    if ids.is_floating_point():
        raise refusal(dtype_name(ids.dtype))
    return ids.numpy(force=True)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: list[Field], shape: tuple[int, ...], *anchors: Tensor) -> Tensor:
        ctx.fields, ctx.anchors = fields, anchors
        return torch.from_numpy(lookup.read(fields, True, POOL).reshape(shape))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        merged = lookup.gradients(ctx.fields, wanted, on_host(grads[0]), POOL)
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for i, gradient in zip(wanted, merged, strict=True):
            ctx.anchors[i].staged.append(gradient)
            results[2 + i] = ctx.anchors[i].native_gradient(gradient)
        return tuple(results)


def _read(fields: list[Field], anchors: list[TableParameter], shape: tuple[int, ...]) -> Tensor:
    """The fused lookup, on the anchors' device and of their type."""
    if torch.is_grad_enabled() and any(anchor.requires_grad for anchor in anchors):
        rows = _Lookup.apply(fields, shape, *anchors)
    else:
        rows = torch.from_numpy(lookup.read(fields, False, POOL).reshape(shape))
    like = anchors[0]
    return rows if like.is_cpu and like.dtype == torch.float32 else rows.to(like.device, like.dtype)


class _TableLayer(nn.Module):
    weight: TableParameter

    def __init__(
        self,
        dim: int,
        *,
        table: BaseTable | None = None,
        padding_id: int | str | bytes | None = None,
        max_norm: float | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        lookup.check_layer(padding_id, max_norm)
        table = resolve(dim, table, table_options)
        table._store.settle_seed(draw_seed)
        self.dim, self.padding_id, self.max_norm = table.dim, padding_id, max_norm
        self.weight = TableParameter.of(table)

    @property
    def table(self) -> Any:
        """The store of rows: a `Table`, `ShardedTable` or `RedisTable`."""
        return self._anchor().table

    def _anchor(self) -> TableParameter:
        anchor = self._parameters["weight"]
        if not isinstance(anchor, TableParameter):
            raise RuntimeError(
                f"The weight of a {type(self).__name__} was replaced, as FSDP and the meta device "
                "do, which cuts it off from its table. Leave the layer out of such conversions; "
                "to set rows, use layer.table.upsert()."
            )
        return anchor

    def extra_repr(self) -> str:
        options = {
            name: getattr(self, name, None) for name in ("combiner", "padding_id", "max_norm")
        }
        return ", ".join(
            [repr(self.table), *(f"{k}={v!r}" for k, v in options.items() if v is not None)]
        )

    def _field(self, ids: Any, offsets: ndarray | None = None) -> Field:
        store = self._anchor().table._store
        return Field(store, _ids(ids), self.training, self.padding_id, offsets)

    def _fusable(self) -> bool:
        return self.max_norm is None and self._anchor().is_cpu

    def _pooled(
        self,
        field: Field,
        shape: tuple[int, ...],
        combiner: str = "sum",
        weights: Tensor | None = None,
    ) -> Tensor:
        anchor = self._anchor()
        learned = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        if self._fusable() and not learned:
            if combiner != "sum" or weights is not None:
                field.weigh(combiner, None if weights is None else on_host(weights))
            return _read([field], [anchor], shape)
        # Only the distinct rows go to the device, and stock operations do the rest.
        distinct = field.distinct()
        rows = _read([distinct], [anchor], (distinct.bags, self.dim))
        rows = pooling.limit_norm(rows, self.max_norm)
        index = torch.from_numpy(field.grouping().inverse.astype(np.int64)).to(rows.device)
        if not len(field.offsets):
            return nn.functional.embedding(index, rows).reshape(shape)
        if weights is not None:
            weights = weights.reshape(-1)
            weights = weights if field.kept is None else weights[torch.from_numpy(field.kept)]
        starts = torch.from_numpy(field.offsets[:-1]).to(rows.device)
        return pooling.pool(rows, index, starts, weights, combiner).reshape(shape)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, array in self.table._store.snapshot().items():
            destination[f"{prefix}table.{name}"] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {
            key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)
        }
        known = {f"table.{name}": name for name in snapshot.NAMES}
        unexpected_keys += [prefix + key for key in own if key not in known and key != "weight"]
        if "weight" in own and own["weight"].shape != (1,):
            error_msgs.append(
                f"{prefix}weight is a matrix, but the layer keeps its rows in a table. Take it "
                "out of the state, and call layer.table.upsert(range(len(matrix)), matrix)."
            )
        elif "table.header" not in own:
            missing_keys.append(f"{prefix}table.header")
        else:
            try:
                arrays = {known[key]: on_host(value) for key, value in own.items() if key in known}
                self.table._store.restore(arrays)
            except ValueError as error:
                error_msgs.append(f"{prefix}table: {error}")


class DynamicEmbedding(_TableLayer):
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

    @torch.compiler.disable
    def forward(self, ids: Any) -> Tensor:
        with lookup.named(type(self).__name__):
            field = self._field(ids)
        return self._pooled(field, (*field.shape, self.dim))


class DynamicEmbeddingBag(_TableLayer):
    """Pools bags of ids into ``[bags, dim]``, and is called like ``nn.EmbeddingBag``.

    ``"sum"`` gives ``sum(w * row)``; ``"mean"`` divides that by ``sum(w)``, and ``"sqrtn"`` by
    ``sqrt(sum(w * w))``. Padding is not counted, and an empty bag gives zeros.
    With ``include_last_offset``, offsets end with the number of ids. The other arguments are those
    of `DynamicEmbedding`.
    """

    def __init__(
        self, dim: int, *, combiner: str = "mean", include_last_offset: bool = False, **options: Any
    ) -> None:
        lookup.check_layer(None, None, combiner)
        super().__init__(dim, **options)
        self.combiner, self.include_last_offset = combiner, include_last_offset

    @torch.compiler.disable
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """``input`` is ``[bags, n]``, flat with ``offsets``, jagged, or a list of lists."""
        with lookup.named(type(self).__name__):
            ids, bounds, weights = as_bags(
                input, offsets, per_sample_weights, self.include_last_offset
            )
            field = self._field(ids, bounds)
        return self._pooled(field, (field.bags, self.dim), self.combiner, weights)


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


class DynamicEmbeddingCollection(nn.Module):
    """Many named fields, each with a table of its own, in one call.

    It maps ``[batch, fields]``, or a dict of ``[batch]`` ids, to ``[batch, fields, dim]``. Each
    field is a parameter, ``<layer>.<field>.weight``. ``tables`` gives some or all fields existing
    tables. The other arguments are those of `DynamicEmbedding`, and apply to each field.
    """

    def __init__(
        self,
        fields: Sequence[str],
        dim: int,
        *,
        tables: dict[str, BaseTable] | None = None,
        padding_id: int | str | bytes | None = None,
        max_norm: float | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        resolved = resolve_fields(fields, dim, tables, table_options)
        self.fields, self.dim = tuple(resolved), dim
        for name, table in resolved.items():  # Not add_module: a field may be called "type".
            layer = DynamicEmbedding(dim, table=table, padding_id=padding_id, max_norm=max_norm)
            self._modules[name] = layer

    def _layers(self) -> list[Any]:
        return [self._modules[name] for name in self.fields]

    @property
    def tables(self) -> Mapping[str, Any]:
        """Each field's table."""
        layers = zip(self.fields, self._layers(), strict=True)
        return MappingProxyType({name: layer.table for name, layer in layers})

    @torch.compiler.disable
    def forward(self, ids: Any) -> Tensor:
        layers, fields = self._layers(), []
        with lookup.named(type(self).__name__):
            columns = lookup.split_fields(_ids(ids), self.fields)
        for name, layer, column in zip(self.fields, layers, columns, strict=True):
            with lookup.named(name):
                fields.append(layer._field(column))
        shape = fields[0].shape
        if any(field.shape != shape for field in fields):
            shapes = {name: field.shape for name, field in zip(self.fields, fields, strict=True)}
            raise ValueError(f"The fields' ids have shapes {shapes}. Give them all the same.")
        if layers[0]._fusable():
            anchors = [layer._anchor() for layer in layers]
            return _read(fields, anchors, (*shape, len(fields), self.dim))
        pairs = zip(layers, fields, strict=True)
        return torch.stack([layer._pooled(field, (*shape, self.dim)) for layer, field in pairs], -2)
