"""The `gradpipe.keras.backends.adapter.Adapter` for JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from gradpipe.keras.backends.adapter import HostLookup, Spec, several_devices
from gradpipe.keras_base.common import Tensor

can_compile = True
to_numpy = np.asarray


def is_traced(tensors: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tensors))


def _structs(specs: Any) -> Any:
    def is_spec(node: object) -> bool:
        return isinstance(node, Spec)

    return jax.tree.map(lambda spec: jax.ShapeDtypeStruct(*spec), specs, is_leaf=is_spec)


def _on_host(function: Callable[..., Any], specs: Any, after: Any, *tensors: Tensor) -> Any:
    """Call a function of arrays. Outside a trace that is done now, so errors keep their type."""

    def run(_: object, *arrays: Tensor) -> Any:
        return function(*map(np.asarray, arrays))

    if not is_traced([after, tensors]):
        return jax.tree.map(jnp.asarray, run(jax.block_until_ready(after), *tensors))
    return jax.pure_callback(run, _structs(specs), after, *tensors)


def look_up(
    lookup: HostLookup, placeholders: Sequence[Tensor], ids: Sequence[Tensor]
) -> list[Tensor]:
    def read(has_gradient: bool, placeholders: list[Tensor], ids: list[Tensor]) -> list[Tensor]:
        after = jnp.stack(placeholders)
        return _on_host(partial(lookup.forward, has_gradient), list(lookup.specs), after, *ids)

    def forward(placeholders: list[Tensor], ids: list[Tensor]) -> tuple[list[Tensor], Any]:
        results = read(True, placeholders, ids)
        return results, [*results[1:], *ids]

    def backward(kept: list[Tensor], upstream: list[Tensor]) -> tuple[list[Tensor], None]:
        return list(_on_host(lookup.backward, codes, (), upstream[0], *kept)), None

    codes = Spec((len(placeholders), *placeholders[0].shape), "float32")
    differentiable = jax.custom_vjp(lambda placeholders, ids: read(False, placeholders, ids))
    differentiable.defvjp(forward, backward)
    return differentiable(list(placeholders), list(ids))


def call(function: Callable[[Any], Any], specs: Any, tensors: Any) -> Any:
    return io_callback(function, _structs(specs), tensors)


def finish() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its results raise that error.
        jax.effects_barrier()


def copy_of(thing: object) -> Any:
    """A compiled step may take over the memory of the weights that it is given."""
    return jnp.array(thing) if isinstance(thing, jax.Array) else None


def holds_state(thing: object) -> bool:
    return False


def check_one_device() -> None:
    if jax.process_count() > 1:
        raise several_devices()
