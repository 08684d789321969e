"""What the optimizer needs to know of a model: its parameters' names, and its wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradpipe.torch.embeddings.table_layer import TableLayer

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def _walk(
    module: nn.Module, prefix: str, under_ddp: bool
) -> Iterator[tuple[str, Tensor, nn.Module, bool]]:
    if "FullyShardedDataParallel" in {kind.__name__ for kind in type(module).__mro__}:
        raise sharded_error(prefix or "the model")
    for name, param in module.named_parameters(recurse=False):
        yield prefix + name, param, module, under_ddp
    ddp = isinstance(module, DistributedDataParallel)
    for name, child in module.named_children():
        yield from _walk(
            child, prefix if _hides(module, name) else f"{prefix}{name}.", under_ddp or ddp
        )


def _hides(module: nn.Module, child: str) -> bool:
    return child in _WRAPPED or isinstance(module, DistributedDataParallel | nn.DataParallel)


def plain_prefixes(model: nn.Module) -> dict[str, str]:
    """Each module's name, and what it would be without wrappers such as DDP."""
    modules, plain = dict(model.named_modules(remove_duplicate=False)), {"": ""}
    for name in list(modules)[1:]:
        parent, _, child = name.rpartition(".")
        own = plain[parent] if _hides(modules[parent], child) else f"{plain[parent]}.{child}"
        plain[name] = own.lstrip(".")
    return plain


def sharded_error(name: str) -> TypeError:
    return TypeError(
        f"{name} is sharded by FSDP or DTensor, so its norm here would be one shard's. Use a stock "
        "optimizer for those parameters, or keep them whole and list gp.AllReduce()."
    )


class ModelView:
    """Parameters by id: their names without wrappers' prefixes, and what else the model says."""

    def __init__(self, model: nn.Module) -> None:
        self.names: dict[int, str] = {}
        self.under_ddp: set[int] = set()
        self.meant_sparse: set[int] = set()
        self.layers_of: dict[int, list[Any]] = {}  # For each table.
        for name, param, module, under_ddp in _walk(model, "", False):
            self.names.setdefault(id(param), name)
            if under_ddp:
                self.under_ddp.add(id(param))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.meant_sparse.add(id(param))
            if isinstance(module, TableLayer) and param is module.weight:
                self.layers_of.setdefault(id(param), []).append(module)
        self.table_layers = [layer for layers in self.layers_of.values() for layer in layers]


class SyncWatch:
    """A forward hook that notes whether DDP's last training pass was under ``no_sync``."""

    def __init__(self) -> None:
        self.synced = True

    def __call__(self, module: Any, *_: Any) -> None:
        if torch.is_grad_enabled():
            self.synced = module.require_backward_grad_sync
