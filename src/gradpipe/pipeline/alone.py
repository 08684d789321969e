"""Running one processor outside an optimizer, where there is no state and no step to skip."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from .backend import Parameter
from .gradients import Gradients
from .processor import Context, GradientProcessor
from .runner import raise_for


def process_alone(
    processor: GradientProcessor, grads: Gradients, parameters: Sequence[Parameter], update: Any
) -> Gradients:
    run = SimpleNamespace(
        ops=grads._ops,
        clips=[],
        global_norm=None,
        memory=SimpleNamespace(read=lambda key, initial: update),
        pipeline=SimpleNamespace(warn_once=warnings.warn),
    )
    context = Context(run, None, 1.0)  # type: ignore[arg-type]
    processor._bind([parameter.name for parameter in parameters])
    result = processor.process(grads, context)
    for gate in context._gates:
        assert gate.blame is not None
        raise_for(gate, gate.predicate, gate.blame(), parameters, grads._ops)
    return result
