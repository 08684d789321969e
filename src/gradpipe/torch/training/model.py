"""What the optimizer needs to know of a model: its parameters' names, and its wrappers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradpipe.torch.embeddings.table_layer import TableLayer

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # By torch.compile, and by checkpointing.


def _is_wrapped_by(module: nn.Module, child: str) -> bool:
    """Say whether a module only wraps its child, whose name then is no part of a parameter's."""
    return child in _WRAPPED or isinstance(module, DistributedDataParallel | nn.DataParallel)


def plain_prefixes(model: nn.Module) -> dict[str, str]:
    """Map each module's name to what it would be without wrappers such as DDP."""
    modules = dict(model.named_modules(remove_duplicate=False))
    plain = {"": ""}
    for name in list(modules)[1:]:
        parent, _, child = name.rpartition(".")
        if _is_wrapped_by(modules[parent], child):
            plain[name] = plain[parent]
        else:
            plain[name] = f"{plain[parent]}.{child}".lstrip(".")
    return plain


def sharded_error(name: str) -> TypeError:
    return TypeError(
        f"{name} is sharded by FSDP or DTensor, so its norm here would be one shard's. Use a stock "
        "optimizer for those parameters, or keep them whole and list gp.AllReduce()."
    )


class ModelView:
    """What a model says of its parameters, which are known here by their ``id``.

    Attributes:
        names: Their names, without the prefixes of wrappers.
        meant_sparse: The weights of stock embeddings with ``sparse=True``.
        layers_of: For each table, the layers that read it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names: dict[int, str] = {}
        self.under_ddp: set[int] = set()
        self.meant_sparse: set[int] = set()
        self.layers_of: dict[int, list[Any]] = {}
        self._visit(model, "", under_ddp=False)
        self.table_layers = [layer for layers in self.layers_of.values() for layer in layers]

    def _visit(self, module: nn.Module, prefix: str, under_ddp: bool) -> None:
        if "FullyShardedDataParallel" in {kind.__name__ for kind in type(module).__mro__}:
            raise sharded_error(prefix or "the model")
        for name, param in module.named_parameters(recurse=False):
            self.names.setdefault(id(param), prefix + name)
            if under_ddp:
                self.under_ddp.add(id(param))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.meant_sparse.add(id(param))
            if isinstance(module, TableLayer) and param is module.weight:
                self.layers_of.setdefault(id(param), []).append(module)
        under_ddp = under_ddp or isinstance(module, DistributedDataParallel)
        for name, child in module.named_children():
            self._visit(
                child, prefix if _is_wrapped_by(module, name) else f"{prefix}{name}.", under_ddp
            )


class SyncWatch:
    """A forward hook that notes whether DDP's last training pass was under ``no_sync``."""

    def __init__(self) -> None:
        self.synced = True

    def __call__(self, module: Any, *_: Any) -> None:
        if torch.is_grad_enabled():
            self.synced = module.require_backward_grad_sync
