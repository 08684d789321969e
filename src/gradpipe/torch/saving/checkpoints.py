"""Versions of a PyTorch model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import nn, optim

from gradpipe.saving.checkpoints import BaseCheckpoints

from .subject import TorchSubject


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
        others: More to save, by name: a dict of plain values, a random generator of PyTorch, NumPy
            or Python, or anything with ``state_dict`` and ``load_state_dict``, such as a scheduler.
            `restore` changes each in place.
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
        if not (optimizer is None or hasattr(optimizer, "param_groups")):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}. Pass the object itself, and not its "
                "state."
            )
        subject = TorchSubject(model, optimizer, others or {})
        super().__init__(path, subject, keep, overwrite, storage_options)
