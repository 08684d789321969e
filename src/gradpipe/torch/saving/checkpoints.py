"""Versions of a PyTorch model."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim

from gradpipe.common.saved import Arrays
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.saving.checkpoints import BaseCheckpoints, check_fit
from gradpipe.saving.manifest import MODEL, OPTIMIZER, OTHERS
from gradpipe.saving.older import states as older_states
from gradpipe.tables.stores.peers import Peers
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch.distributed.workers import ranks_of
from gradpipe.torch.embeddings.features import DynamicFeatures, FieldLayers
from gradpipe.torch.embeddings.table_layer import TableLayer
from gradpipe.torch.export.static_layers import StaticEmbeddingCollection, StaticFeatures
from gradpipe.torch.training.backend import several_ranks
from gradpipe.torch.training.model import plain_prefixes
from gradpipe.torch.training.optimizer import Optimizer

from . import table_state, trees
from .entries import parts_in


class Checkpoints(BaseCheckpoints):
    """Numbered versions of a model's weights and tables, and of its optimizer.

    A version appears whole or not at all, and shares what has not changed with those before it.
    With an optimizer or a `ShardedTable`, all ranks make each call together.

    Args:
        path: A folder, or a URL that fsspec can write to.
        model: The module to save, or to restore into.
        optimizer: Without one, `restore` takes only what a server needs, and follows the saver.
        keep: How many versions stay. With None, all do.
        overwrite: Whether new versions may push out those of another run. Otherwise `save` refuses
            a folder with versions that this model has neither saved nor found at a `restore`.
        others: More to save, by name: a scheduler, a ``GradScaler``, a ``torch.Generator``, or
            anything else with ``state_dict`` and ``load_state_dict``.
        storage_options: For fsspec's client, such as an endpoint and keys.

    Example:
        >>> model, served = gt.DynamicEmbedding(2), gt.DynamicEmbedding(2).eval()
        >>> checkpoints = gt.Checkpoints("runs/ctr", model)
        >>> model.table.upsert(["ann"], [[1.0, 2.0]])
        >>> checkpoints.save(1)
        >>> gt.Checkpoints("runs/ctr", served).restore()
        1
        >>> served(["ann"]).tolist()
        [[1.0, 2.0]]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        optimizer: optim.Optimizer | None = None,
        *,
        keep: int | None = 3,
        overwrite: bool = False,
        others: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass the torch.nn.Module itself.")
        self._model = model
        self._optimizer = optimizer
        self._others = dict(others or {})
        given = self._others | ({} if optimizer is None else {"optimizer": optimizer})
        for name, other in given.items():
            if not (hasattr(other, "load_state_dict") or isinstance(other, torch.Generator)):
                raise TypeError(
                    f"{name} is a {type(other).__name__}, which has no state_dict. Pass the "
                    "object itself, and not its state."
                )
        sections = [MODEL]
        if optimizer is not None:
            sections.append(OPTIMIZER)
        if others:
            sections.append(OTHERS)
        super().__init__(path, _unwrapped(model), keep, overwrite, storage_options, sections)

    def _wrapper(self) -> Optimizer | None:
        """Find gradpipe's optimizer, around which Accelerate and Lightning put theirs."""
        optimizer: Any = self._optimizer
        for _ in range(4):
            if isinstance(optimizer, Optimizer):
                return optimizer
            optimizer = getattr(optimizer, "optimizer", None)
        return None

    def _stores(self) -> dict[str, Store]:
        plain = plain_prefixes(self._model)
        stores = {}
        for name, module in self._model.named_modules(remove_duplicate=False):
            if isinstance(module, TableLayer) and module.table.store.local is not None:
                stores[plain[name] or "table"] = module.table.store
        return stores

    def _layers_of_fields(self) -> dict[str, Any]:
        plain = plain_prefixes(self._model)
        return {
            f"{plain[name]}.".lstrip("."): module
            for name, module in self._model.named_modules(remove_duplicate=False)
            if isinstance(module, FieldLayers | StaticFeatures | StaticEmbeddingCollection)
        }

    def _fields_by_layer(self) -> dict[str, list[str]]:
        return {prefix: list(layer.fields) for prefix, layer in self._layers_of_fields().items()}

    def _gives_fields_by_name(self, prefix: str) -> bool:
        layer = self._layers_of_fields()[prefix]  # A static copy's rows are saved by their place.
        return isinstance(layer, DynamicFeatures) and layer.output == "dict"

    def _remote_snapshots(self, arrays: Arrays) -> dict[Store, Arrays]:
        prefixes = plain_prefixes(self._model)
        remote = {
            module.table.store: f"{prefixes[name]}.".lstrip(".")
            for name, module in reversed(list(self._model.named_modules()))  # A shared one's first.
            if isinstance(module, TableLayer) and module.table.store.local is None
        }
        saved = trees.rebuilt(arrays) if remote else {}
        return {store: _snapshot_in(saved, prefix) for store, prefix in remote.items()}

    def _peers(self) -> Peers | None:
        if self._optimizer is not None and several_ranks():
            ranks = ranks_of(
                None if (wrapper := self._wrapper()) is None else wrapper.process_group
            )
            return ranks if ranks.size > 1 else None
        return next((store.peers for store in self._stores().values() if store.peers), None)

    def _holding(self) -> bool:
        return (wrapper := self._wrapper()) is not None and wrapper.is_holding

    def _weights(self) -> tuple[Any, dict[str, str]]:
        """Return the model's state, and its keys by the names that they have without wrappers."""
        with table_state.left_out():
            state = self._model.state_dict()
        plain = plain_prefixes(self._model)
        keys = {}
        for key in state:
            module, dot, _ = key.rpartition(".")
            while module not in plain:
                module, dot, _ = module.rpartition(".")
            keys[f"{plain[module]}.{key[len(module + dot) :]}".lstrip(".")] = key
        return state, keys

    def _state(self, section: str) -> Arrays:
        if section == OPTIMIZER:
            assert self._optimizer is not None
            return trees.flattened(self._optimizer.state_dict())
        if section == OTHERS:
            return trees.flattened({name: _state_of(other) for name, other in self._others.items()})
        state, keys = self._weights()
        return trees.flattened({name: state[key] for name, key in keys.items()})

    def _staged(self, section: str, arrays: Arrays) -> Change:
        saved = trees.rebuilt(arrays)
        optimizer = self._optimizer
        if section == OPTIMIZER:
            assert optimizer is not None
            return lambda: optimizer.load_state_dict(saved)
        if section == OTHERS:
            check_fit(dict.fromkeys(saved), dict.fromkeys(self._others), False)
            return lambda: self._load_others(saved)
        state, keys = self._weights()
        wanted = {name: _shape(name, state[key]) for name, key in keys.items()}
        saved_shapes = {name: _shape(name, value) for name, value in saved.items()}
        check_fit(saved_shapes, wanted, whole=optimizer is not None)
        loaded: Any = OrderedDict((key, saved[name]) for name, key in keys.items())
        loaded._metadata = getattr(state, "_metadata", None)

        def load() -> None:
            with table_state.left_out():
                self._model.load_state_dict(loaded)

        return load

    def _load_others(self, saved: Mapping[str, Any]) -> None:
        for name, other in self._others.items():
            if isinstance(other, torch.Generator):
                other.set_state(saved[name])
            else:
                other.load_state_dict(saved[name])


def _state_of(other: Any) -> Any:
    return other.get_state() if isinstance(other, torch.Generator) else other.state_dict()


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside wrappers such as DDP and ``torch.compile``."""
    names = [name for name, plain in plain_prefixes(model).items() if not plain]
    return model.get_submodule(names[-1])


def _snapshot_in(state: Mapping[str, Any], prefix: str) -> Arrays:
    """Read a table's entry. A subclass with extra state of its own saves it under another name."""
    if older_entries := older_states.take_separate_entries(dict(state), prefix):
        return {"header": older_entries["header"].numpy()}
    name = "table" if f"{prefix}table" in state else table_state.EXTRA
    return parts_in(state[prefix + name], "a table's saved state")[0]


def _shape(name: str, value: Any) -> torch.Size | None:
    free = not isinstance(value, torch.Tensor) or name.endswith(table_state.EXTRA)
    return None if free or nn.parameter.is_lazy(value) else value.shape
