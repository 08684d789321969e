"""Running processors with no optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from gradpipe.common import checks

from .backend import Backend, Parameter, Tensor
from .context import Context, Shared, gates_of
from .entries import Entry
from .gradients import ALONE, Gradients, entries_of
from .memory import DictMemory
from .numpy_backend import NUMPY
from .pipeline import Pipeline
from .processor import GradientProcessor
from .runner import MicroBatch, Run, raise_for

Gradient = ndarray | tuple[ndarray, ndarray]
_PARAMETERS = "parameters"  # In the caller's state: each name's shape and type, in order.


def _floats(name: str, value: object) -> ndarray:
    array = np.array(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(
            f"{name} is {array.dtype}, which is not a real number. Pass an array of floats, "
            "(ids, rows) for a sparse gradient, or None for a missing one."
        )
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _given(name: str, gradient: ArrayLike | tuple[ArrayLike, ArrayLike]) -> tuple[Tensor, ndarray]:
    """Distinct ids or None, and a copy of the values."""
    if not (isinstance(gradient, tuple) and len(gradient) == 2 and np.ndim(gradient[0])):
        return None, _floats(name, gradient)
    ids, rows = np.asarray(gradient[0]), _floats(name, gradient[1])
    if (ids.size and ids.dtype.kind not in "iu") or rows.ndim < 2 or ids.shape != rows.shape[:1]:
        raise ValueError(
            f"{name} has {ids.dtype} ids of shape {ids.shape} and rows of shape {rows.shape}. "
            "Pass a vector of integers, and a matrix with a row for each."
        )
    return NUMPY.merge(ids.astype(np.int64), rows, False, ordered=True)[:2]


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
    known = memory.values.setdefault(_PARAMETERS, {})
    natives = {name: _floats(name, value) for name, value in (weights or {}).items()}
    given = {name: _given(name, grad) for name, grad in grads.items() if grad is not None}
    for name in grads:
        known.setdefault(name, ((), "float64"))
    for name, (ids, value) in given.items():
        rows = () if ids is None else (len(natives.get(name, ())),)
        known[name] = (*rows, *value.shape[len(rows) :]), value.dtype.name
    parameters = [
        Parameter(name, name, index, natives.get(name), *form)
        for index, (name, form) in enumerate(known.items())
    ]
    entries = [Entry(p, *given[p.name][::-1]) for p in parameters if p.name in given]
    absent = [p for p in parameters if p.name in grads and p.name not in given]
    result: dict[str, Gradient] = {}

    def apply(processed: Gradients) -> None:
        for entry, value in zip(entries_of(processed), processed.values, strict=True):
            if entry.present is not False:
                value = np.asarray(value)
                result[entry.parameter.name] = value if entry.ids is None else (entry.ids, value)

    pipeline = Pipeline(processors, memory)
    pipeline.bind(parameters, list(known))
    batch = MicroBatch(Gradients(entries, absent, NUMPY), float(weight))
    Run(pipeline, NUMPY, ALONE, apply).step([batch])
    return result


def process_without_state(
    processor: GradientProcessor,
    grads: Gradients,
    parameters: Sequence[Parameter],
    ops: Backend,
    update: Tensor,
) -> Gradients:
    """One processor that keeps no state and never skips a step, though it may raise."""
    shared = Shared(ops, ALONE, DictMemory({"updates": update}), parameters, {}, set())
    context = Context(shared, f"{type(processor).__name__}#1/", {}, 1.0)
    processor.check_names([parameter.name for parameter in parameters])
    result = processor.process(grads, context)
    for gate in gates_of(context):
        assert gate.blame is not None
        raise_for(gate, gate.predicate, gate.blame(), parameters, ops)
    return result
