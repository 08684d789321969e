"""Processors as an Optax transformation, whose state is all in its pytree."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Arrays
from gradpipe.jax.trees import PyTree, describe, kept_where
from gradpipe.pipeline.backend import Parameter, sum_type
from gradpipe.pipeline.entries import apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.history import Trace
from gradpipe.pipeline.host.backend import HostBackend, dense_entries, dense_entry
from gradpipe.pipeline.memory import DictMemory
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.pipeline.stages import check_processors
from gradpipe.processors.monitoring import SummaryGradient
from gradpipe.saving.format.packing import pack, unpack

_SPARE_BYTES = 4096  # For the counts, and for the names of each processor's and weight's state.


class TransformState(NamedTuple):
    """The processors' state is the first ``size`` of the ``data``, which are bytes."""

    data: Any
    size: Any
    inner: optax.OptState


def transform(
    processors: Iterable[GradientProcessor], *, inner: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """An Optax transformation that runs ``processors``, for a model without tables.

    It works under ``jit``, from which it calls NumPy, and its ``update`` takes a ``weight=``. A
    gradient that is held, skipped or dropped comes out as zeros.

    Args:
        processors: They run in this order.
        inner: A transformation to run after them. It then sees no held or skipped step, and does
            not move a dropped weight. Prefer this to ``optax.chain`` for momentum or decay.

    Example:
        >>> clip = gj.transform([gp.GlobalNormClip(2.5)], inner=optax.sgd(1.0))
        >>> grads = {"w": jnp.array([3.0, 4.0])}
        >>> updates, state = jax.jit(clip.update)(grads, clip.init(grads))
        >>> updates["w"].tolist()
        [-1.5, -2.0]
    """
    listed = check_processors(processors)
    after = optax.with_extra_args_support(inner or optax.identity())

    def init(params: PyTree) -> TransformState:
        parameters = describe(params)
        pipeline = _pipeline(listed, parameters, {})
        return TransformState(
            jnp.zeros(_room(pipeline), jnp.uint8), jnp.int32(0), after.init(params)
        )

    def update(
        grads: PyTree,
        state: TransformState,
        params: PyTree = None,
        *,
        weight: Any = 1,
        **extra: Any,
    ) -> tuple[PyTree, TransformState]:
        leaves, structure = jax.tree.flatten(grads)
        parameters = describe(grads)
        inputs = leaves, state.data, state.size, jax.tree.leaves(params), weight
        step = partial(_step, listed, parameters)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
            results = leaves, jnp.zeros(1 + len(leaves), bool), state.data, state.size
            specs = jax.eval_shape(lambda given: given, results)
            processed, flags, data, size = jax.pure_callback(
                step, specs, *inputs, vmap_method="sequential"
            )
        else:  # So that an error keeps its type.
            processed, flags, data, size = jax.tree.map(jnp.asarray, step(*inputs))
        updates, stepped = after.update(
            structure.unflatten(processed), state.inner, params, **extra
        )
        updates = kept_where(flags[1:], grads, updates, jax.tree.map(jnp.zeros_like, updates))
        stepped = kept_where(flags[1:], grads, stepped, state.inner)
        stepped = jax.tree.map(partial(jnp.where, flags[0]), stepped, state.inner)
        return updates, TransformState(data, size, stepped)

    return optax.GradientTransformationExtraArgs(init, update)


def _pipeline(
    processors: list[GradientProcessor], parameters: list[Parameter], saved: Arrays
) -> Pipeline:
    memory = DictMemory()
    pipeline = Pipeline(processors, memory)
    pipeline.bind(parameters, [parameter.name for parameter in parameters])
    memory.values = pipeline.load_host_state({key: array[()] for key, array in saved.items()})
    return pipeline


def _room(pipeline: Pipeline) -> int:
    """Give the most bytes that the state can take: a traced function's shapes cannot change."""
    parameters = pipeline.parameters
    sums = sum(math.prod(p.shape) * np.dtype(sum_type(p.dtype)).itemsize for p in parameters)
    room = _SPARE_BYTES + 64 * len(parameters)
    for stage in pipeline.stages:
        room += _SPARE_BYTES + sum(value.nbytes for value in stage.declared.values())
        if stage.processor.role == "window":
            room += sums + 1024 * len(parameters)
        elif not stage.builtin or isinstance(stage.processor, SummaryGradient):
            room += (Trace().data.nbytes + 512) * len(parameters)
    return room


def _step(
    processors: list[GradientProcessor],
    parameters: list[Parameter],
    grads: Sequence[Any],
    data: Any,
    size: Any,
    weights: Sequence[Any],
    weight: Any,
) -> tuple[list[ndarray], ndarray, ndarray, ndarray]:
    """Give the gradients, flags for the step and for each, and the next state."""

    def read_weight(parameter: Parameter) -> ndarray:
        if not weights:
            raise ValueError(
                f"A processor needs the weights of {parameter.name}. Pass params to update()."
            )
        return np.asarray(weights[parameter.index])

    weight = np.asarray(weight).item()
    checks.number("weight", weight, 0)
    saved = unpack(np.array(np.asarray(data)[: int(size)])) if int(size) else {}
    pipeline = _pipeline(processors, parameters, saved)
    ops = HostBackend(read_weight)
    results = [np.zeros(parameter.shape, parameter.dtype) for parameter in parameters]
    flags = np.zeros(1 + len(parameters), bool)

    def apply(processed: Gradients) -> None:
        entries = dense_entries(processed.parts, ops)
        apply_factors(entries, ops)
        flags[0] = True
        for entry in entries:
            results[entry.parameter.index][...] = entry.value
            flags[1 + entry.parameter.index] = True

    entries = [dense_entry(p, np.asarray(grad)) for p, grad in zip(parameters, grads, strict=True)]
    Run(pipeline, ops, ALONE, apply).step([MicroBatch(Gradients(entries, [], ops), float(weight))])
    packed = pack({key: np.asarray(value) for key, value in pipeline.state(ops, ALONE).items()})
    if len(packed) > len(data):
        raise RuntimeError(
            "The processors' state has outgrown its room. Call init() with the same processors."
        )
    return (
        results,
        flags,
        np.pad(packed, (0, len(data) - len(packed))),
        np.array(len(packed), np.int32),
    )
