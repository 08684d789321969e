"""A table's place in an ``nn.Module``: what the module's own methods do with it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, Unpack, cast

import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradpipe.ids.keys import Id, Ids
from gradpipe.ids.reading import padding_of_kind
from gradpipe.layers.fields import check_layer, pretrained, resolve_table
from gradpipe.layers.stock import explaining_stock_arguments
from gradpipe.saving.older import states as older_states
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import TableOptions
from gradpipe.tables.table import AnyTable
from gradpipe.torch import quirks
from gradpipe.torch.older import uncompiled
from gradpipe.torch.saving import table_state
from gradpipe.torch.saving.table_state import EXTRA
from gradpipe.torch.training.backend import on_host, several_ranks
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.stand_in import StandIn

from . import retrieval
from .id_layer import IdLayer, anchor_of, weight_was_replaced

_LOADED = object()  # In a state, it stands for an entry that has been taken already.


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class TableLayer(IdLayer, Generic[AnyTable]):
    weight: TableParameter
    default_row: nn.Parameter | None
    combiner: str | None = None
    separator: str | None = None
    max_len: int | None = None
    keeps_padding_row = False  # Whether the padding has a row, as in a stock layer.
    _drawn = False  # Whether the layer drew its table's seed.
    # As a field, while its layer is saved: that one's prefix, and the records of this table.
    _note: tuple[str, Schema] | None = None
    # Lets transformers save a shared table once.
    _tied_weights_keys: ClassVar[dict[str, str]] = {"weight": "weight", EXTRA: EXTRA}

    @explaining_stock_arguments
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
        resolved = resolve_table(dim, table, table_options)
        self._drawn = resolved.store.seed is None
        resolved.store.ensure_seed(draw_seed)
        self.dim = resolved.dim
        self.padding_id = padding_of_kind(padding_id, resolved.store.options.kind)
        self.max_norm = max_norm
        self._parameters["weight"] = TableParameter.of(resolved)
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
        return cast(AnyTable, anchor_of(self).table)

    @property
    def skipped_id(self) -> Id | None:
        """The id that a lookup does not read.

        :meta private:
        """
        return None if self.keeps_padding_row and self.combiner is None else self.padding_id

    @uncompiled
    def all_rows(self) -> tuple[Tensor | ndarray, Tensor]:
        """``table.keys()``, and what the layer reads for them: its weight as a matrix.

        The rows carry a gradient, at a cost that follows the table's size. The ids are a tensor,
        but for strings a NumPy array. The padding is left out, unless `convert` made the layer.

        Example:
            >>> layer = gt.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [9, 4])
            >>> ids, rows = layer.all_rows()
            >>> ids.tolist(), rows.tolist()
            ([4, 9], [[2.0], [1.0]])
        """
        return retrieval.all_rows(self)

    @uncompiled
    def top_k(
        self, queries: ArrayLike, k: int, *, exclude: Ids | None = None
    ) -> tuple[Tensor, Tensor | ndarray]:
        """The ``k`` highest dot products of each query with a row, and those rows' ids.

        The table is not copied. The scores carry a gradient, to the queries and the rows.

        Args:
            queries: ``[..., dim]``. Both results are ``[..., k]``, the best first.
            k: If the table has fewer rows, it is their number.
            exclude: Ids that score minus infinity: flat for all queries, or a list for each.

        Example:
            >>> layer = gt.DynamicEmbedding.from_pretrained([[1.0], [2.0], [3.0]], [7, 8, 9])
            >>> scores, ids = layer.top_k([[10.0]], 2, exclude=[[8]])
            >>> scores.tolist(), ids.tolist()
            ([[30.0, 10.0]], [[9, 7]])
        """
        return retrieval.top_k(self, queries, k, exclude)

    @uncompiled
    def sample(self, n: int, *, by: str = "uniform") -> Tensor | ndarray:
        """``n`` of the ids that have rows, drawn with replacement under ``torch.manual_seed``.

        ``by="frequency"`` draws by the scores of ``eviction="lfu"``, at a cost that follows the
        table's size. The padding is never drawn.

        Example:
            >>> gt.DynamicEmbedding.from_pretrained([[1.0]], [7]).sample(3).tolist()
            [7, 7, 7]
        """
        return retrieval.sample(self, n, by, draw_seed())

    def reset_parameters(self) -> None:
        """Empty the table. Unless it was given a seed, its first values are drawn anew."""
        anchor = anchor_of(self)
        anchor.store.reset(draw_seed() if self._drawn and not several_ranks() else None)
        anchor.grad = None
        default_row = self._parameters.get("default_row")
        if default_row is not None:
            nn.init.zeros_(default_row)

    def extra_repr(self) -> str:
        parts = [repr(self.table)]
        for name in ("combiner", "padding_id", "max_norm"):
            if getattr(self, name) is not None:
                parts.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(parts)

    # Moving and replacing the parameter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        anchor = anchor_of(self)
        template = fn(anchor.element().new_zeros(1))
        if template.is_cpu and template.is_shared() and anchor.requires_grad and anchor.store.local:
            raise RuntimeError(
                "share_memory() cannot reach a table's rows, so what one process trains would be "
                "lost to the others. Use a gp.RedisTable or gp.AllReduce, or freeze the layer."
            )
        moved = anchor.moved(template)
        self._parameters["weight"] = None  # Or the stock method would convert it as a matrix.
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = moved
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and not isinstance(param, TableParameter):
            anchor = anchor_of(self)
            if param is None or isinstance(param, StandIn) or hasattr(param, "device_mesh"):
                raise weight_was_replaced(self)
            if getattr(param, "_is_hf_initialized", False) and anchor.loaded_stamp is None:
                raise RuntimeError(
                    f"The files have a table's weight, but not its {EXTRA}. If an earlier gradpipe "
                    "wrote them, build the model and call load_state_dict() on their tensors."
                )
            # Loaders assign a saved stamp, or for a missing one an empty tensor like the weight.
            if param.shape != (0, self.dim) and not table_state.is_loaded_stamp(anchor, param):
                raise weight_was_replaced(self)
            param = anchor.moved(param)
        elif name == "weight" and isinstance(param, TableParameter):
            resolve_table(self.dim, param.table, {})
        super().register_parameter(name, param)

    # Saving

    def get_extra_state(self) -> Any:
        """Return the table as bytes."""
        return table_state.entries(anchor_of(self), EXTRA, {}, {"": self.saved_schema()})[0]

    def set_extra_state(self, state: Any) -> None:
        if state is not _LOADED:
            self._check_settings(table_state.noted_schemas(state, None), type(self).__name__)
            table_state.load(anchor_of(self), state)

    def _check_settings(self, candidates: list[Schema], name: str) -> None:
        """Refuse a table unless it was saved by some layer or field with this one's settings."""
        records = [{"": record} for schema in candidates for record in schema.values()]
        table_state.check_schema(records, self.saved_schema(), name)

    def _has_own_extra_state(self) -> bool:
        return type(self).get_extra_state is not TableLayer.get_extra_state

    def _table_entry(self) -> str:
        """Name the entry with the table. A subclass may have taken the usual one for itself."""
        return "table" if self._has_own_extra_state() else EXTRA

    def note_for_next_save(self, prefix: str, records: Schema) -> None:
        """Save these records of the layer that has this one as a field, in place of its own.

        :meta private:
        """
        self._note = prefix, records

    def noted_schemas(
        self, state: Mapping[str, Any], prefix: str, layer_prefix: str
    ) -> list[Schema]:
        """Find what the table's entry in a state may note of the layer that has ``layer_prefix``.

        :meta private:
        """
        return table_state.noted_schemas(state.get(prefix + self._table_entry()), layer_prefix)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        anchor = anchor_of(self)
        entries: dict[str, Any] = {}
        layer_prefix, records = self._note or (prefix, self.saved_schema())
        self._note = None
        if not table_state.is_left_out(anchor):
            name = self._table_entry()
            made = table_state.entries(anchor, prefix + name, destination, {layer_prefix: records})
            entries[name], entries["weight"] = made
        if self._has_own_extra_state():
            entries[EXTRA] = self.get_extra_state()
        if keep_vars:
            entries["weight"] = anchor
        for name, tensor in (self._parameters | self._buffers).items():  # A subclass may have more.
            is_saved = name != "weight" and name not in self._non_persistent_buffers_set
            if tensor is not None and is_saved:
                entries[name] = tensor if keep_vars else tensor.detach()
        for name, entry in entries.items():
            destination[prefix + name] = entry

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing_keys, _, errors = rest
        anchor = anchor_of(self)
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, prefix, *rest)
        self._check_settings(self.noted_schemas(state_dict, prefix, prefix), prefix or "the layer")
        weight = state_dict.pop(prefix + "weight", None)
        try:
            self._load_table(state_dict, prefix, weight, missing_keys)
        except ValueError as error:
            errors.append(f"{prefix}table: {error}")
        # The stock method loads all else. It must not see the weight, nor run the hooks again.
        self._parameters["weight"] = None
        self._load_state_dict_pre_hooks = collections.OrderedDict()
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            assigns = weight is not None and metadata.get("assign_to_params_buffers")
            self._parameters["weight"] = anchor.moved(weight) if assigns else anchor
            self._load_state_dict_pre_hooks = hooks

    def _load_matrix(self, matrix: Tensor) -> None:
        raise ValueError(
            "its weight is a matrix, but the layer keeps its rows in a table. Load it into the "
            "stock model and convert that, or call layer.table.upsert(range(len(matrix)), matrix)."
        )

    def _load_table(
        self, state: dict[str, Any], prefix: str, weight: Tensor | None, missing: list[str]
    ) -> None:
        """Take the table's entries out of ``state``. ``missing`` is the same for a whole load."""
        anchor = anchor_of(self)
        key = prefix + EXTRA
        if table_state.is_left_out(anchor):
            state.setdefault(key, _LOADED)
            return
        older_entries = older_states.take_separate_entries(state, prefix)
        arrays = {name: on_host(tensor) for name, tensor in older_entries.items()}
        entry = state.pop(prefix + "table", None) if self._has_own_extra_state() else state.get(key)
        # safetensors saved a shared table's weight once, and expects its other keys to be missing.
        if weight is None and entry is None and (not arrays or quirks.safetensors_is_loading()):
            missing.append(prefix + "weight")
        elif not self._has_own_extra_state() and (arrays or entry is not None):
            state[key] = _LOADED
        if weight is not None and weight.shape != (1,) and not isinstance(weight, StandIn):
            self._load_matrix(weight)
            if not self._has_own_extra_state():
                state[key] = _LOADED
            return
        if arrays:
            anchor.store.restore(arrays)
        elif entry is not None:
            last_load, last_address = anchor.loaded_by
            is_same_entry = isinstance(entry, Tensor) and entry.data_ptr() in (last_address, 0)
            if last_load is missing and not (is_same_entry or table_state.is_loaded(anchor, entry)):
                raise ValueError(
                    "it was saved with a table of its own, but shares one here. Do not share it."
                )
            if last_load is not missing:  # A shared table is loaded once.
                table_state.load(anchor, entry, weight)
                anchor.loaded_by = missing, entry.data_ptr()
        elif weight is not None:
            raise ValueError(
                f"the state has {prefix}weight but not {prefix}{self._table_entry()}, which holds "
                "the table's rows. Load both, whatever their shapes, or neither."
            )
