"""Running processors with no optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from gradpipe.common import checks

from .backend import Backend, Parameter
from .context import Context, StepState
from .entries import Entry
from .gradients import ALONE, Gradients
from .memory import DictMemory
from .numpy_backend import NUMPY
from .pipeline import Pipeline
from .processor import GradientProcessor
from .reduction import MicroBatch
from .runner import Run, raise_for
from .tensors import Native, Scalar

Gradient = ndarray | tuple[ndarray, ndarray]
_PARAMETERS = "parameters"  # In the caller's state: each name's shape and type, in order.


def _floats(name: str, value: object) -> ndarray:
    """Copy a user's numbers into an array of floats."""
    array = np.array(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(
            f"{name} is {array.dtype}, which is not a real number. Pass an array of floats, "
            "(ids, rows) for a sparse gradient, or None for a missing one."
        )
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _ids_and_value(
    name: str, gradient: ArrayLike | tuple[ArrayLike, ArrayLike]
) -> tuple[Native, Native]:
    """Return a gradient's distinct ids, or None if it is dense, and a copy of its value."""
    if not (isinstance(gradient, tuple) and len(gradient) == 2 and np.ndim(gradient[0])):
        return None, _floats(name, gradient)
    ids = np.asarray(gradient[0])
    rows = _floats(name, gradient[1])
    if (ids.size and ids.dtype.kind not in "iu") or rows.ndim < 2 or ids.shape != rows.shape[:1]:
        raise ValueError(
            f"{name} has {ids.dtype} ids of shape {ids.shape} and rows of shape {rows.shape}. "
            "Pass a vector of integers, and a matrix with a row for each."
        )
    merged = NUMPY.merge(ids.astype(np.int64), rows, table=False, ordered=True)
    return merged.ids, merged.rows


def process(
    processors: Iterable[GradientProcessor],
    grads: Mapping[str, ArrayLike | tuple[ArrayLike, ArrayLike] | None],
    *,
    weights: Mapping[str, ArrayLike] | None = None,
    weight: float = 1,
    state: dict[str, object] | None = None,
) -> dict[str, Gradient]:
    """Run processors on NumPy arrays, as an optimizer would, so that they can be tested alone.

    Args:
        processors: They run in this order.
        grads: By name: an array, ``(ids, rows)`` for a sparse gradient, or None for a missing one.
            They are not changed.
        weights: By name, the parameters' values, for processors that need them.
        weight: How many examples or tokens the gradients stand for.
        state: Pass one dict, empty at first, to calls that are steps of one run.

    Returns:
        The gradients that would be applied, sparse ones with their repeated ids summed. Dropped
        ones are left out, and so are all if the step is held or skipped.

    Example:
        >>> gp.process([gp.NormClip(1.0)], {"w": np.array([3.0, 4.0])})
        {'w': array([0.6, 0.8])}
    """
    checks.number("weight", weight, 0)
    memory = DictMemory(state)
    forms = memory.values.setdefault(_PARAMETERS, {})
    natives = {name: _floats(name, value) for name, value in (weights or {}).items()}
    given = {name: _ids_and_value(name, grad) for name, grad in grads.items() if grad is not None}
    for name in grads:
        forms.setdefault(name, ((), "float64"))
    for name, (ids, value) in given.items():
        shape = value.shape if ids is None else (len(natives.get(name, ())), *value.shape[1:])
        forms[name] = shape, value.dtype.name

    parameters = []
    entries = []
    absent = []
    for index, (name, (shape, dtype)) in enumerate(forms.items()):
        parameter = Parameter(name, name, index, natives.get(name), shape, dtype)
        parameters.append(parameter)
        if name in given:
            ids, value = given[name]
            entries.append(Entry(parameter, value, ids))
        elif name in grads:
            absent.append(parameter)
    result: dict[str, Gradient] = {}

    def apply(processed: Gradients) -> None:
        for entry, value in zip(processed.entries(), processed.values, strict=True):
            if entry.present is False:
                continue
            array = np.asarray(value)
            result[entry.parameter.name] = (
                array if entry.ids is None else (np.asarray(entry.ids), array)
            )

    pipeline = Pipeline(processors, memory)
    pipeline.bind(parameters, list(forms))
    batch = MicroBatch(Gradients(entries, absent, NUMPY), float(weight))
    Run(pipeline, NUMPY, ALONE, apply).step([batch])
    return result


def process_without_state(
    processor: GradientProcessor,
    grads: Gradients,
    parameters: Sequence[Parameter],
    ops: Backend,
    update: Scalar,
) -> Gradients:
    """Run one processor that keeps no state and never skips a step, though it may raise."""
    step = StepState(ops, ALONE, DictMemory({"updates": update}), parameters, {}, set())
    context = Context(step, f"{type(processor).__name__}#1/", {}, 1.0)
    processor.check_names([parameter.name for parameter in parameters])
    result = processor.process(grads, context)
    for gate in context.gates:
        assert gate.blame is not None
        raise_for(gate, gate.predicate, gate.blame(), parameters, ops)
    return result
