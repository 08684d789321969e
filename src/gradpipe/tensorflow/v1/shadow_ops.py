"""TFRA's lookups for eager execution. The usual ones work there too, so these are thin."""

from __future__ import annotations

from typing import Any

from gradpipe.tensorflow.graph import Tensor

from . import lookups
from .absent import IN_SHADOW_OPS, no_such
from .variable import Variable


def ShadowVariable(
    params: Variable,
    name: str = "ShadowVariable",
    max_norm: float | None = None,
    trainable: bool = True,
    distribute_strategy: object = None,
    **ignored: object,
) -> Tensor:
    """Give a table's one placeholder. A ``tf.train.Checkpoint`` that reaches it saves the table."""
    if max_norm is not None or (params.trainable and not trainable):
        raise ValueError(
            "All lookups of a table share one placeholder, so it takes neither max_norm nor "
            "trainable=False. Use embedding_lookup(params, ids, max_norm=...), or params.lookup."
        )
    params.saveable._track_trackable(params, "params", overwrite=True)
    params.trainable_store[name] = params.saveable
    return params.saveable


def embedding_lookup(
    shadow: Tensor,
    ids: Tensor,
    partition_strategy: str | None = None,
    name: str | None = None,
    validate_indices: bool | None = None,
) -> Tensor:
    """As `gradpipe.tensorflow.v1.embedding_lookup`."""
    return lookups.embedding_lookup(shadow, ids, name=name)


def embedding_lookup_unique(
    shadow: Tensor,
    ids: Tensor,
    embedding_size: int,
    with_unique: bool = True,
    name: str | None = None,
) -> Tensor:
    """The same, since repeated ids are always merged."""
    return lookups.embedding_lookup(shadow, ids, name=name)


def __getattr__(name: str) -> Any:
    raise no_such(__name__, name, IN_SHADOW_OPS)
