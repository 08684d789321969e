"""A table's place in an ``nn.Module``: what the module's own methods do with it."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, Unpack, cast

import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradpipe.engine.snapshots import snapshot
from gradpipe.ids.keys import Id, Ids
from gradpipe.layers import static
from gradpipe.layers.fields import check_layer, pretrained, resolve
from gradpipe.tables.base_table import TableOptions, check_setting, no_such_setting
from gradpipe.tables.table import AnyTable
from gradpipe.torch import quirks
from gradpipe.torch.older import is_exporting
from gradpipe.torch.saving import table_state
from gradpipe.torch.saving.table_state import EXTRA
from gradpipe.torch.training.backend import on_host, several_ranks
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.anchors import Anchors
from gradpipe.torch.weights.stand_in import StandIn

from . import pooling

_PARAMETERS, _WEIGHT = operator.attrgetter("_parameters"), operator.itemgetter("weight")
_STOCK_SETTINGS = (
    "num_embeddings",
    "padding_idx",
    "norm_type",
    "scale_grad_by_freq",
    "sparse",
    "mode",
)
_MAX_NORM = operator.attrgetter("max_norm")
_LOADED = object()
_DEFAULT_ROW = operator.methodcaller("get", "default_row")


def default_rows(layers: Sequence[nn.Module]) -> dict[int, Tensor]:
    """Those that the layers have, by their numbers."""
    rows = list(map(_DEFAULT_ROW, map(_PARAMETERS, layers)))
    if set(map(type, rows)) == {type(None)}:
        return {}
    return {number: row for number, row in enumerate(rows) if row is not None}


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def refuse_tracing(layer: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"A {type(layer).__name__} reads its table through Python, so a traced, scripted or "
        "exported model would ignore its ids. Give that tool gradpipe.torch.to_static(model)."
    )


class IdLayer(nn.Module):
    _known: Anchors | None = None
    _no_settings: tuple[str, ...] = _STOCK_SETTINGS

    def _anchors(self, layers: Sequence[nn.Module]) -> Anchors:
        """The parameters that these layers have now."""
        weights = list(map(_WEIGHT, map(_PARAMETERS, layers)))
        if self._known is None or not self._known.are(weights):
            self._known = Anchors(list(map(_anchor_of, layers)))
        max_norms = list(map(_MAX_NORM, layers))
        self._known.max_norms = max_norms if any(max_norms) else ()
        return self._known

    def _check_live(self, ids: object) -> None:
        traced = torch._C._get_tracing_state() or is_exporting()
        if traced or type(ids).__name__ in ("Proxy", "Attribute", "FakeTensor", "FunctionalTensor"):
            raise refuse_tracing(self)

    def __prepare_scriptable__(self) -> None:
        raise refuse_tracing(self)

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            f"nn.DataParallel cannot copy a {type(self).__name__}'s table to other devices. Run a "
            "process for each device and list gp.AllReduce(), or keep the layer outside of it."
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_known"}

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor | nn.Module):
            check_setting(self, name, self._no_settings)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "embedding_dim":
                return self.dim
            if name in _STOCK_SETTINGS:
                raise no_such_setting(self, name) from None
            raise


def _anchor_of(layer: nn.Module) -> TableParameter:
    anchor = _PARAMETERS(layer).get("weight")
    if not isinstance(anchor, TableParameter):
        raise _replaced(layer)
    return anchor


def _replaced(layer: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"The weight of a {type(layer).__name__} was replaced, which cuts it off from its table. "
        "To set rows, use layer.table.upsert(). Leave the layer out of parametrizations, pruning "
        "and functional_call, and give FSDP ignored_params={layer.weight}."
    )


class TableLayer(IdLayer, Generic[AnyTable]):
    weight: TableParameter
    default_row: nn.Parameter | None
    _drawn = False  # Whether the layer drew its table's seed.
    # In a layer that joins its fields: the number of each one that uses this table.
    field_places: Mapping[str, int] | None = None
    # Lets transformers save a shared table once.
    _tied_weights_keys: ClassVar[dict[str, str]] = {"weight": "weight", EXTRA: EXTRA}

    def __init__(
        self,
        dim: int,
        *,
        table: AnyTable | None = None,
        padding_id: Id | None = None,
        max_norm: float | None = None,
        default_row: bool = False,
        **table_options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        check_layer(padding_id, max_norm, default_row)
        own = resolve(dim, table, table_options)
        self._drawn = own.store.seed is None
        own.store.ensure_seed(draw_seed)
        self.dim, self.padding_id, self.max_norm = own.dim, padding_id, max_norm
        self._parameters["weight"] = TableParameter.of(own)
        self._parameters["default_row"] = nn.Parameter(torch.zeros(dim)) if default_row else None

    @classmethod
    def from_pretrained(
        cls, matrix: ArrayLike, ids: Ids | None = None, *, freeze: bool = True, **options: Any
    ) -> Self:
        """A layer that starts with these rows, for ``ids`` or else for 0, 1, 2 and so on.

        As with ``nn.Embedding``, it does not train unless ``freeze`` is false. ``options`` are the
        layer's other arguments.
        """
        return pretrained(cls, on_host(matrix), ids, options).requires_grad_(not freeze)

    @property
    def table(self) -> AnyTable:
        """The store of rows: a `Table`, `ShardedTable` or `RedisTable`."""
        return cast(AnyTable, _anchor_of(self).table)

    def all_rows(self) -> tuple[Tensor | ndarray, Tensor]:
        """``table.keys()``, and a copy of what the layer reads for them, to score every item.

        The rows have no gradient. The ids are a tensor too, but for strings, a NumPy array.
        """
        anchor = _anchor_of(self)
        ids, rows = static.all_rows(anchor.store, self.padding_id)
        like = anchor.element()
        limited = pooling.limit_norm(torch.from_numpy(rows).to(like), self.max_norm)
        return ids if ids.dtype == object else torch.from_numpy(ids).to(like.device), limited

    def reset_parameters(self) -> None:
        """Empty the table. Unless it was given a seed, its first values are drawn anew."""
        anchor = _anchor_of(self)
        anchor.store.reset(draw_seed() if self._drawn and not several_ranks() else None)
        anchor.grad = None
        for row in default_rows([self]).values():
            nn.init.zeros_(row)

    def extra_repr(self) -> str:
        options = {
            name: getattr(self, name, None) for name in ("combiner", "padding_id", "max_norm")
        }
        return ", ".join(
            [repr(self.table), *(f"{k}={v!r}" for k, v in options.items() if v is not None)]
        )

    # Moving and replacing the parameter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        anchor = _anchor_of(self)
        like = fn(anchor.element().new_zeros(1))
        if like.is_cpu and like.is_shared() and anchor.requires_grad and anchor.store.local:
            raise RuntimeError(
                "share_memory() cannot reach a table's rows, so what one process trains would be "
                "lost to the others. Use a gp.RedisTable or gp.AllReduce, or freeze the layer."
            )
        moved, self._parameters["weight"] = anchor.moved(like), None
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = moved
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and not isinstance(param, TableParameter):
            anchor = _anchor_of(self)
            if param is None or isinstance(param, StandIn) or hasattr(param, "device_mesh"):
                raise _replaced(self)
            if getattr(param, "_is_hf_initialized", False) and anchor.loaded_stamp is None:
                raise RuntimeError(
                    f"The files have a table's weight, but not its {EXTRA}. If an earlier gradpipe "
                    "wrote them, build the model and call load_state_dict() on their tensors."
                )
            # Loaders assign a saved stamp, or for a missing one an empty tensor like the weight.
            if param.shape != (0, self.dim) and not table_state.is_loaded_stamp(anchor, param):
                raise _replaced(self)
            param = anchor.moved(param)
        elif name == "weight" and isinstance(param, TableParameter):
            resolve(self.dim, param.table, {})
        super().register_parameter(name, param)

    # Saving

    def get_extra_state(self) -> Any:
        """The table, as bytes."""
        return table_state.entries(_anchor_of(self), EXTRA, {})[0]

    def set_extra_state(self, state: Any) -> None:
        if state is not _LOADED:
            table_state.load(_anchor_of(self), state)

    def _has_own_extra_state(self) -> bool:
        return type(self).get_extra_state is not TableLayer.get_extra_state

    def _table_entry(self) -> str:
        """Name the entry with the table. A subclass may have taken the usual one for itself."""
        return "table" if self._has_own_extra_state() else EXTRA

    def saved_places(self, state: Mapping[str, Any], prefix: str, load: object) -> dict[str, int]:
        """Find the `field_places` in a state, unless this ``load`` has taken the table already."""
        entry = state.get(prefix + self._table_entry())
        taken = _anchor_of(self).loaded_by[0] is load
        return {} if entry is None or taken else table_state.places_in(entry)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        anchor = _anchor_of(self)
        own: dict[str, Any]
        if table_state.is_left_out(anchor):
            own = {EXTRA: self.get_extra_state()} if self._has_own_extra_state() else {}
        else:
            name = self._table_entry()
            entries = table_state.entries(anchor, prefix + name, destination, self.field_places)
            own = dict(zip((name, "weight"), entries, strict=True))
            own |= {EXTRA: self.get_extra_state()} if self._has_own_extra_state() else {}
        own |= {"weight": anchor} if keep_vars else {}
        lasting = {
            k: v for k, v in self._buffers.items() if k not in self._non_persistent_buffers_set
        }
        for name, tensor in (self._parameters | lasting).items():  # A subclass's.
            if tensor is not None and name != "weight":
                own[name] = tensor if keep_vars else tensor.detach()
        destination.update((prefix + name, entry) for name, entry in own.items())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing_keys, _, errors = rest
        anchor, hooks = _anchor_of(self), self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, prefix, *rest)
        weight = state_dict.pop(prefix + "weight", None)
        try:
            self._load_table(state_dict, prefix, weight, missing_keys)
        except ValueError as error:
            errors.append(f"{prefix}table: {error}")
        self._parameters["weight"], self._load_state_dict_pre_hooks = (
            None,
            collections.OrderedDict(),
        )
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            assigns = weight is not None and metadata.get("assign_to_params_buffers")
            self._parameters["weight"] = anchor.moved(weight) if assigns else anchor
            self._load_state_dict_pre_hooks = hooks

    def _load_table(
        self, state: dict[str, Any], prefix: str, weight: Tensor | None, missing: list[str]
    ) -> None:
        """Takes the table's entries out of ``state``. ``missing`` is the same for a whole load."""
        anchor, key = _anchor_of(self), prefix + EXTRA
        if table_state.is_left_out(anchor):
            state.setdefault(key, _LOADED)
            return
        keys = {name: f"{prefix}table.{name}" for name in snapshot.NAMES}
        arrays = {name: on_host(state.pop(key)) for name, key in keys.items() if key in state}
        entry = state.pop(prefix + "table", None) if self._has_own_extra_state() else state.get(key)
        # safetensors saved a shared table's weight once, and expects its other keys to be missing.
        tied = weight is None and (
            entry is None and (not arrays or quirks.safetensors_is_loading())
        )
        if tied:
            missing.append(prefix + "weight")
        elif not self._has_own_extra_state() and (arrays or entry is not None):
            state[key] = _LOADED
        if weight is not None and weight.shape != (1,) and not isinstance(weight, StandIn):
            raise ValueError(
                "its weight is a matrix, but the layer keeps its rows in a table. Take it out of "
                "the state, and call layer.table.upsert(range(len(matrix)), matrix)."
            )
        if arrays:
            anchor.store.restore(arrays)
        elif entry is not None:
            call, address = anchor.loaded_by
            again = (
                call is missing and isinstance(entry, Tensor) and entry.data_ptr() in (address, 0)
            )
            if not again:
                table_state.load(anchor, entry, weight)
                anchor.loaded_by = missing, entry.data_ptr()
        elif weight is not None:
            raise ValueError(
                f"the state has {prefix}weight but not {prefix}{self._table_entry()}, which holds "
                "the table's rows. Load both, whatever their shapes, or neither."
            )
