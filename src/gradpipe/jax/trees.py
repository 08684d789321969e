"""Pytrees as the pipeline and the checkpoints see them: named leaves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradpipe.common import tracing
from gradpipe.pipeline.backend import Parameter

PyTree: TypeAlias = Any


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


tracing.checks.append(is_tracing)


def refuse_trace(what: str, tree: PyTree = None) -> None:
    if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise RuntimeError(
            f"{what} works on the host, so it cannot be under jit, grad or vmap. Look rows up "
            "first, pass them to the compiled function, and step with the gradients that it gives."
        )


def name_of(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    leaves = {name_of(path): leaf for path, leaf in pairs}
    if len(leaves) < len(pairs):
        raise ValueError(
            "Two leaves of the pytree have one name, since a key has a '/'. Rename it."
        )
    return leaves


def describe(params: PyTree) -> list[Parameter]:
    """Describe dense weights. Flax keeps a layer's units last, but for an embedding's rows."""
    parameters = []
    for index, (name, leaf) in enumerate(named_leaves(params).items()):
        form = np.shape(leaf), jnp.result_type(leaf).name
        is_embedding = "embedding" in name.split("/")[-2:]
        parameters.append(Parameter(name, str(index), index, None, *form, None, is_embedding))
    return parameters


def check_one_device(tree: PyTree) -> None:
    spread = (
        len(leaf.devices()) > 1 for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)
    )
    if jax.process_count() > 1 or any(spread):
        raise RuntimeError(
            "gradpipe.jax trains on one device in one process, since it has no way to combine "
            "tables' gradients there. Keep the arrays on one device, or use gradpipe.torch."
        )


def kept_where(present: Any, params: PyTree, new: PyTree, old: PyTree) -> PyTree:
    """Take the old value of each leaf that belongs to a weight which is not ``present``.

    Optax keeps a weight's state under a path that ends with the weight's own.
    """
    numbers = {path: number for number, (path, _) in enumerate(jax.tree.leaves_with_path(params))}

    def choose(path: tuple[Any, ...], new_leaf: Any, old_leaf: Any) -> Any:
        endings = (path[start:] for start in range(len(path) + 1))
        number = next((numbers[ending] for ending in endings if ending in numbers), None)
        return new_leaf if number is None else jnp.where(present[number], new_leaf, old_leaf)

    return jax.tree.map_with_path(choose, new, old)
