"""Between TensorFlow's ``(gradient, variable)`` pairs and the pipeline's gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradpipe.pipeline.backend import Parameter, Tensor, Workers
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients, entries_of, missing_of
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import check_towers, combine_towers
from gradpipe.pipeline.standalone import process_without_state
from gradpipe.tensorflow.graph import Variable, plain_python
from gradpipe.tensorflow.weights.anchor import store_behind
from gradpipe.tensorflow.weights.placeholder import Refused
from gradpipe.tensorflow.weights.table_gradient import MADE_DENSE, refuse_untaught

from .backend import (
    Distinct,
    TensorFlowBackend,
    distinct_slices,
    known_distinct,
    merge_natively,
    merge_on_host,
    raw,
    widened,
)

Pair = tuple[Any, Any]


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def is_embedding(variable: Variable) -> bool:
    return path_of(variable).rsplit("/", 1)[-1] == "embeddings"


def describe(variables: Sequence[Variable], names: Sequence[str] | None = None) -> list[Parameter]:
    """Parameters, keyed by position, since paths can repeat."""
    return [
        Parameter(
            names[index] if names else path_of(variable),
            str(index),
            index,
            variable,
            tuple(raw(variable).shape.as_list()),
            tf.as_dtype(variable.dtype).base_dtype.name,
            store_behind(variable),
            units_first=is_embedding(variable),
        )
        for index, variable in enumerate(variables)
    ]


def to_gradients(
    grads: Sequence[Tensor],
    parameters: Sequence[Parameter],
    ops: TensorFlowBackend,
    workers: Workers = ALONE,
) -> Gradients:
    """Check the gradients, and sum repeated ids."""
    entries, unmerged, absent = [], [], []
    for grad, parameter in zip(grads, parameters, strict=True):
        if grad is None:
            absent.append(parameter)
            continue
        sparse = isinstance(grad, tf.IndexedSlices)
        if parameter.store is not None and not sparse:
            raise Refused(f"The gradient of the table {parameter.name} {MADE_DENSE}")
        value = tf.convert_to_tensor(grad.values if sparse else grad, dtype_hint=parameter.dtype)
        shape = (None, *parameter.shape[1:]) if sparse else parameter.shape
        if not value.shape.is_compatible_with(shape):
            raise ValueError(
                f"The gradient of {parameter.name} has shape {value.shape}, not {shape}. "
                "Pass gradients and variables in the same order."
            )
        known = known_distinct(grad) if sparse else None
        value.set_shape(shape)
        if not sparse:
            entries.append(Entry(parameter, value))
        elif known is not None:
            _check_origin(known.origin, parameter)
            entries.append(Entry(parameter, widened(value), grad.indices, known.norm))
            entries[-1].origin = known.origin
        elif parameter.store is not None:
            entries.append(Entry(parameter, value, tf.convert_to_tensor(grad.indices)))
            unmerged.append(entries[-1])
        else:
            ids, rows = merge_natively(grad.indices, value)
            rows.set_shape(shape)
            entries.append(Entry(parameter, rows, ids))
    if unmerged:
        _merge_tables(unmerged, ops)
    return Gradients(entries, absent, ops, workers)


def _merge_tables(entries: Sequence[Entry], ops: TensorFlowBackend) -> None:
    """Check and sum the gradients that are not those of one lookup in training."""
    learning = [
        e for e in entries if e.parameter.store and not e.parameter.store.freezing.is_frozen
    ]
    if learning:
        refuse_untaught([e.parameter.name for e in learning], [e.ids for e in learning], ops)
    with tf.control_dependencies(ops.effects.pending):
        merged = merge_on_host([(entry.ids, entry.value) for entry in entries])
    for entry, result in zip(entries, merged, strict=True):
        entry.ids, entry.value, entry.norm = result


def _check_origin(origin: Any, parameter: Parameter) -> None:
    """A gradient names strings by numbers that only the table of its lookup knows."""
    source = None if origin is None else origin.joint.group.stores[origin.field]
    if source is None or source is parameter.store:
        return
    if source.space.kind == "string" or source.space.expects_strings:
        raise Refused(
            f"{parameter.name} was given the gradient of another table, whose ids are strings. "
            "Pass gradients and variables in the same order."
        )


def from_pairs(pairs: Sequence[Pair], ops: TensorFlowBackend) -> tuple[Gradients, list[Parameter]]:
    parameters = describe([variable for _, variable in pairs])
    return to_gradients([grad for grad, _ in pairs], parameters, ops), parameters


def native(entry: Entry) -> Any:
    """A gradient whose factor has been applied, as optimizers take it."""
    value = tf.cast(entry.value, entry.parameter.dtype)
    if entry.ids is None:
        return value
    return distinct_slices(entry.ids, Distinct(value, None, entry.origin), entry.parameter.shape)


def to_pairs(grads: Gradients) -> list[Pair]:
    """In the parameters' order. A missing gradient is None, and a dropped one is left out."""
    apply_factors(entries := entries_of(grads), TensorFlowBackend())
    found = {entry.parameter: native(entry) for entry in entries}
    missing = missing_of(grads)
    return [(found.get(p), p.native) for p in sorted({*found, *missing}, key=lambda p: p.index)]


def process_pairs(
    pairs: Sequence[Pair], processors: Iterable[GradientProcessor], update: Any = 0
) -> list[Pair]:
    """Run processors that keep no state and never skip a step."""
    ops = TensorFlowBackend()
    grads, parameters = from_pairs(pairs, ops)
    for processor in processors:
        grads = process_without_state(processor, grads, parameters, ops, update)
    if ops.effects.pending:  # A Session runs only what the gradients depend on.
        with tf.control_dependencies(ops.effects.pending):
            grads = grads.with_values(map(tf.identity, grads.values))
    return to_pairs(grads)


@plain_python
def average_gradients(towers: Iterable[Iterable[Pair]]) -> list[Pair]:
    """The mean of lists of ``(gradient, variable)``, with the first list's variables.

    A gradient that is None in some lists counts as zero, and stays None if it is in all. One that
    is sparse in all lists stays sparse, with repeated ids summed.

    Args:
        towers: One list for each copy of the model, with the variables in the same order.

    Example:
        >>> weight = tf.Variable([0.0])
        >>> towers = [[(tf.constant([4.0]), weight)], [(None, weight)]]
        >>> gk.average_gradients(towers)[0][0].numpy()
        array([2.], dtype=float32)
    """
    lists = [list(tower) for tower in towers]
    check_towers(lists)
    ops, parameters = TensorFlowBackend(), describe([variable for _, variable in lists[0]])
    entries = [entries_of(to_gradients([g for g, _ in tower], parameters, ops)) for tower in lists]
    means = {e.parameter: native(e) for e in combine_towers(entries, 1 / len(lists), ops)}
    return [(means.get(parameter), parameter.native) for parameter in parameters]
