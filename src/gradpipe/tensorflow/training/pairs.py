"""Between TensorFlow's ``(gradient, variable)`` pairs and the pipeline's gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradpipe.keras_base.anchor import store_behind
from gradpipe.keras_base.common import is_embedding, path_of
from gradpipe.keras_base.placeholder import Refused
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import check_towers, combine_towers
from gradpipe.pipeline.standalone import process_without_state
from gradpipe.tensorflow.graph import Tensor, Variable, plain_python
from gradpipe.tensorflow.weights.table_gradient import MADE_DENSE, refuse_untaught

from .backend import TensorFlowBackend, merge_natively, merge_on_host, widened
from .slices import Distinct, FieldOfLookup, distinct_slices, known_distinct
from .variables import raw

Pair = tuple[Any, Any]


def describe(variables: Sequence[Variable], names: Sequence[str] | None = None) -> list[Parameter]:
    """Describe variables for the pipeline. They are keyed by position, since paths can repeat."""
    return [
        Parameter(
            name=names[index] if names else path_of(variable),
            key=str(index),
            index=index,
            native=variable,
            shape=tuple(raw(variable).shape.as_list()),
            dtype=tf.as_dtype(variable.dtype).base_dtype.name,
            store=store_behind(variable),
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
    entries = []
    absent = []
    unmerged = []  # Those of tables, which one callback merges.
    for grad, parameter in zip(grads, parameters, strict=True):
        if grad is None:
            absent.append(parameter)
        elif not isinstance(grad, tf.IndexedSlices):
            if parameter.store is not None:
                raise Refused(f"The gradient of the table {parameter.name} {MADE_DENSE}")
            entries.append(Entry(parameter, _checked(grad, parameter, parameter.shape)))
        elif parameter.store is not None and known_distinct(grad) is None:
            rows = _checked(grad.values, parameter, (None, *parameter.shape[1:]))
            entries.append(Entry(parameter, rows, tf.convert_to_tensor(grad.indices)))
            unmerged.append(entries[-1])
        else:
            entries.append(_merged_entry(grad, parameter))
    if unmerged:
        _merge_tables(unmerged, ops)
    return Gradients(entries, absent, ops, workers)


def _checked(value: Tensor, parameter: Parameter, shape: tuple[int | None, ...]) -> Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=parameter.dtype)
    if not tensor.shape.is_compatible_with(shape):
        raise ValueError(
            f"The gradient of {parameter.name} has shape {tensor.shape}, not {shape}. "
            "Pass gradients and variables in the same order."
        )
    tensor.set_shape(shape)
    return tensor


def _merged_entry(slices: tf.IndexedSlices, parameter: Parameter) -> Entry:
    """Take slices whose ids are known to be distinct, or else merge those of a stock weight."""
    shape = (None, *parameter.shape[1:])
    facts = known_distinct(slices)
    rows = _checked(slices.values, parameter, shape)
    if facts is None:
        merged = merge_natively(slices.indices, rows)
        merged.rows.set_shape(shape)
        return Entry(parameter, merged.rows, merged.ids)
    if facts.lookup is not None:
        _check_same_table(facts.lookup, parameter)
    return Entry(parameter, widened(rows), slices.indices, facts.norm, lookup=facts.lookup)


def _merge_tables(entries: Sequence[Entry], ops: TensorFlowBackend) -> None:
    """Check and sum the gradients that are not those of one lookup in training."""
    learning = [entry for entry in entries if not entry.parameter.table.freezing.is_frozen]
    if learning:
        names = [entry.parameter.name for entry in learning]
        refuse_untaught(names, [entry.ids for entry in learning], ops)
    with tf.control_dependencies(ops.effects.pending):
        results = merge_on_host([(entry.ids, entry.value) for entry in entries])
    for entry, merged in zip(entries, results, strict=True):
        entry.ids, entry.value, entry.norm = merged


def _check_same_table(lookup: FieldOfLookup, parameter: Parameter) -> None:
    """Refuse another table's gradient if it names strings, by numbers that only that one knows."""
    source = lookup.whole.group.stores[lookup.field]
    has_strings = source.space.has_strings or source.space.expects_strings
    if source is not parameter.store and has_strings:
        raise Refused(
            f"{parameter.name} was given the gradient of another table, whose ids are strings. "
            "Pass gradients and variables in the same order."
        )


def from_pairs(pairs: Sequence[Pair], ops: TensorFlowBackend) -> tuple[Gradients, list[Parameter]]:
    parameters = describe([variable for _, variable in pairs])
    return to_gradients([grad for grad, _ in pairs], parameters, ops), parameters


def native(entry: Entry) -> Any:
    """Return a gradient whose factor has been applied, as optimizers take it."""
    value = tf.cast(entry.value, entry.parameter.dtype)
    if entry.ids is None:
        return value
    return distinct_slices(entry.ids, Distinct(value, None, entry.lookup), entry.parameter.shape)


def to_pairs(grads: Gradients) -> list[Pair]:
    """List pairs in the parameters' order, with None for a missing gradient and no dropped one."""
    entries = grads.entries()
    apply_factors(entries, TensorFlowBackend())
    by_parameter = {entry.parameter: native(entry) for entry in entries}
    parameters = sorted({*by_parameter, *grads.missing_parameters()}, key=lambda p: p.index)
    return [(by_parameter.get(parameter), parameter.native) for parameter in parameters]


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
            grads = grads.with_values([tf.identity(value) for value in grads.values])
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
    ops = TensorFlowBackend()
    parameters = describe([variable for _, variable in lists[0]])
    entries = []
    for tower in lists:
        entries.append(to_gradients([grad for grad, _ in tower], parameters, ops).entries())
    means = combine_towers(entries, 1 / len(lists), ops)
    by_parameter = {entry.parameter: native(entry) for entry in means}
    return [(by_parameter.get(parameter), parameter.native) for parameter in parameters]
