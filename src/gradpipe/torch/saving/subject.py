"""A PyTorch model and its optimizer, as `Checkpoints` sees them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn, optim

from gradpipe.common.saved import Arrays
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.saving.loader.gate import Gate
from gradpipe.saving.names import Shape, Shapes
from gradpipe.saving.older import states as older_states
from gradpipe.saving.others import Stateful, stateful
from gradpipe.saving.schema import Schema
from gradpipe.saving.subject import Subject, Weights
from gradpipe.tables.stores.peers import Peers
from gradpipe.tables.stores.protocol import Store
from gradpipe.torch import quirks
from gradpipe.torch.distributed.workers import ranks_of
from gradpipe.torch.embeddings.id_layer import IdLayer
from gradpipe.torch.embeddings.table_layer import TableLayer
from gradpipe.torch.export.static_schema import SCHEMA, StaticLayer
from gradpipe.torch.training import layout
from gradpipe.torch.training.backend import several_ranks
from gradpipe.torch.training.model import ModelView, plain_prefixes
from gradpipe.torch.training.optimizer import Optimizer
from gradpipe.torch.training.optimizer_state import KEY

from . import table_state
from .entries import parts_in
from .trees import TorchTree

_LAYOUT = "gradpipe layout"  # A key beside those of the optimizer's state.


class TorchSubject(Subject):
    tree = TorchTree

    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer | None, others: Mapping[str, Any]
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        adapted = {name: _stateful(name, other) for name, other in others.items()}
        super().__init__(_unwrapped(model), optimizer is not None, adapted)

    def _named_parts(self) -> list[tuple[str, nn.Module]]:
        """List all modules, parents first, by the names that they have without wrappers."""
        plain = plain_prefixes(self._model)
        modules = self._model.named_modules(remove_duplicate=False)
        return [(plain[name], module) for name, module in modules]

    def stores(self) -> dict[str, Store]:
        stores = {}
        for name, module in self._named_parts():
            if isinstance(module, TableLayer) and module.table.store.local is not None:
                stores[name or "table"] = module.table.store
        return stores

    def schema(self) -> Schema:
        schema: Schema = {}
        for name, module in self._named_parts():
            if isinstance(module, IdLayer | StaticLayer):
                for field, record in module.saved_schema().items():
                    path = ".".join(part for part in (name, field) if part) or "table"
                    schema.setdefault(path, record)  # A field's own layer knows less.
        return schema

    def peers(self) -> Peers | None:
        if self._optimizer is not None and several_ranks():
            wrapper = self._wrapper()
            ranks = ranks_of(None if wrapper is None else wrapper.process_group)
            return ranks if ranks.size > 1 else None
        return next((store.peers for store in self.stores().values() if store.peers), None)

    def guard_calls(self, gate: Gate) -> None:
        for model in (self._model, self.model):
            quirks.guard_forward(model, gate)

    # The weights

    def _state(self) -> tuple[Any, dict[str, str]]:
        """Return the model's state, and its keys by the names that they have without wrappers."""
        with table_state.left_out():
            state = self._model.state_dict()
        plain = plain_prefixes(self._model)
        keys = {}
        for key in state:
            module, dot, last = key.rpartition(".")
            if last == SCHEMA:  # The manifest has it.
                continue
            while module not in plain:
                module, dot, _ = module.rpartition(".")
            keys[f"{plain[module]}.{key[len(module + dot) :]}".lstrip(".")] = key
        return state, keys

    def weight_arrays(self) -> Arrays:
        state, keys = self._state()
        return TorchTree.flattened({name: state[key] for name, key in keys.items()})

    def weights_in(self, arrays: Arrays) -> Weights:
        return TorchTree.rebuilt(arrays)

    def shape_of(self, name: str, weight: Any) -> Shape:
        is_free = not isinstance(weight, torch.Tensor) or name.endswith(table_state.EXTRA)
        return None if is_free or nn.parameter.is_lazy(weight) else tuple(weight.shape)

    def shapes(self) -> Shapes:
        state, keys = self._state()
        return {name: self.shape_of(name, state[key]) for name, key in keys.items()}

    def load_weights(self, weights: Weights) -> None:
        state, keys = self._state()
        loaded: Any = OrderedDict((keys[name], weight) for name, weight in weights.items())
        loaded._metadata = getattr(state, "_metadata", None)
        with table_state.left_out():
            self._model.load_state_dict(loaded, strict=False)

    def remote_snapshots(self, weights: Weights) -> dict[Store, Arrays]:
        snapshots: dict[Store, Arrays] = {}
        for name, module in self._named_parts():
            if isinstance(module, TableLayer) and module.table.store.local is None:
                snapshot = _snapshot_in(weights, f"{name}.".lstrip("."))
                if snapshot is not None:
                    snapshots.setdefault(module.table.store, snapshot)
        return snapshots

    # The optimizer

    def _nested_optimizers(self) -> list[Any]:
        """List the optimizer and those inside it. Accelerate and Lightning wrap it in theirs."""
        found: list[Any] = []
        optimizer: Any = self._optimizer
        while hasattr(optimizer, "param_groups") and optimizer not in found:
            found.append(optimizer)
            is_ours = isinstance(optimizer, Optimizer)
            optimizer = getattr(optimizer, "inner_optimizer" if is_ours else "optimizer", None)
        return found

    def _wrapper(self) -> Optimizer | None:
        return next((o for o in self._nested_optimizers() if isinstance(o, Optimizer)), None)

    def is_holding(self) -> bool:
        wrapper = self._wrapper()
        return wrapper is not None and wrapper.is_holding

    def _layout(self) -> Any:
        return layout.layout_of(self._nested_optimizers()[-1], ModelView(self._model).names)

    def optimizer_arrays(self) -> Arrays:
        assert self._optimizer is not None
        return TorchTree.flattened({**self._optimizer.state_dict(), _LAYOUT: self._layout()})

    def stage_optimizer(self, arrays: Arrays, weight_names: Sequence[str]) -> Change:
        assert self._optimizer is not None
        state = TorchTree.rebuilt(arrays)
        if _LAYOUT in state:
            places = layout.saved_places(state.pop(_LAYOUT), self._layout())
            if self._wrapper() is None or KEY not in state:  # Otherwise the wrapper does this.
                state = layout.reordered(state, places)
        else:
            layout.check_settings(state, self._nested_optimizers()[-1])
            if list(weight_names) != list(self.shapes()):
                raise ValueError(
                    "its optimizer's state has no names, and the model has its layers in another "
                    "order. Build them in the order in which they were saved"
                )
        return functools.partial(self._optimizer.load_state_dict, state)


def _stateful(name: str, other: Any) -> Stateful:
    if isinstance(other, torch.Generator):
        return Stateful(other.get_state, other.set_state)
    return stateful(name, other)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside wrappers such as DDP and ``torch.compile``."""
    names = [name for name, plain in plain_prefixes(model).items() if not plain]
    return model.get_submodule(names[-1])


def _snapshot_in(state: Weights, prefix: str) -> Arrays | None:
    """Read a table's entry. A subclass with extra state of its own saves it under another name."""
    if older_entries := older_states.take_separate_entries(dict(state), prefix):
        return {"header": older_entries["header"].numpy()}
    entry = state.get(f"{prefix}table", state.get(prefix + table_state.EXTRA))
    return None if entry is None else parts_in(entry, "a table's saved state")[0]
