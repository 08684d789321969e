"""Processors with tensorpack's calling convention, over the pipeline's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import gradpipe as core

from ...pipeline.context import Context, shared_of
from ...pipeline.gradients import Gradients, entries_of
from ...pipeline.history import DECAY
from ...processors.patterns import EVERYTHING, RegexProcessor
from ..backend import widened
from ..memory import VariableMemory
from ..pairs import Pair, process_pairs, to_gradients, to_pairs


class GradientProcessor:
    """Maps a list of ``(gradient, variable)`` to another. A subclass overrides `_process`."""

    def process(self, grads: Iterable[Pair]) -> list[Pair]:
        """The processed pairs."""
        with tf.name_scope(type(self).__name__.lstrip("_")):
            return list(self._process(list(grads)))

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        raise NotImplementedError(f"{type(self).__name__} must define _process(grads_and_vars).")


class _Builtin(GradientProcessor):
    _processor: core.GradientProcessor

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        step = tf.compat.v1.train.get_global_step()
        return process_pairs(
            grads, [self._processor], 0 if step is None else tf.convert_to_tensor(step)
        )


class FilterNoneGrad(_Builtin):
    """Remove the pairs without a gradient, with a warning that names them if ``verbose``."""

    def __init__(self, verbose: bool = True) -> None:
        self._processor = core.FilterNoneGrad(verbose)


class GlobalNormClip(_Builtin):
    """Limit the joint L2 norm of all gradients."""

    def __init__(self, global_norm: float) -> None:
        self._processor = core.GlobalNormClip(global_norm)


class MapGradient(_Builtin):
    """Apply ``func(grad)`` or ``func(grad, var)`` to matching gradients. None removes the pair."""

    def __init__(self, func: Callable[..., Any], regex: str = EVERYTHING) -> None:
        self._processor = core.MapGradient(func, regex)


class ScaleGradient(_Builtin):
    """Multiply by the factor of the first ``(regex, factor)`` that matches. 0 removes the pair."""

    def __init__(self, multipliers: Any, verbose: bool = True) -> None:
        self._processor = core.ScaleGradient(multipliers, verbose)


class CheckGradient(_Builtin):
    """Fail the run on a NaN or an infinity, naming the variable, before any gradient is used."""

    def __init__(self) -> None:
        self._processor = core.CheckGradient()


class PrintGradient(_Builtin):
    """Print each matching gradient's shape, mean, RMS and first 20 values."""

    def __init__(self, regex: str = EVERYTHING) -> None:
        self._processor = core.PrintGradient(regex)


class SummaryGradient(_Builtin):
    """Add graph summaries to ``collections`` (by default, those that ``merge_all`` finds).

    For each matching gradient: the histogram ``<name>/gradient``, and ``<name>/gradient_rms``, a
    debiased moving average with decay 0.95.
    """

    def __init__(self, regex: str = EVERYTHING, collections: Sequence[str] | None = None) -> None:
        self._processor = _GraphSummaries(regex, collections)


@dataclass(frozen=True)
class _GraphSummaries(RegexProcessor):
    regex: str
    collections: Sequence[str] | None

    def process(self, grads: Gradients, context: Context) -> Gradients:
        chosen, memory, summary = self._chosen(grads), VariableMemory(), tf.compat.v1.summary
        memory.effects = shared_of(context).ops.effects  # type: ignore[attr-defined]
        for name, value in zip(chosen.names, map(widened, chosen.values), strict=True):
            key = f"{name}/moving_rms"
            size = context.ops.norms([value])[0] / tf.sqrt(tf.cast(tf.size(value), tf.float64))
            before = memory.read(key, np.zeros(2))
            after = DECAY * before + (1 - DECAY) * tf.stack([size, 1])
            after = tf.where(tf.math.is_finite(size), after, before)
            memory.write(key, after)
            with tf.name_scope(""), tf.compat.v1.name_scope(None):
                finite = tf.boolean_mask(
                    tf.reshape(value, [-1]), tf.reshape(tf.math.is_finite(value), [-1])
                )
                summary.histogram(f"{name}/gradient", finite, self.collections)
                summary.scalar(
                    f"{name}/gradient_rms",
                    tf.math.divide_no_nan(after[0], after[1]),
                    self.collections,
                )
        return grads


@dataclass(frozen=True)
class OnPairs(core.GradientProcessor):
    """One of these processors as a stage of the pipeline."""

    processor: GradientProcessor

    def process(self, grads: Gradients, context: Context) -> Gradients:
        parameters = {id(p.native): p for p in shared_of(context).parameters}
        present = {entry.parameter: entry.present for entry in entries_of(grads)}
        pairs = self.processor.process(to_pairs(grads))
        result = to_gradients(
            [g for g, _ in pairs], [parameters[id(v)] for _, v in pairs], shared_of(context).ops
        )
        for entry in entries_of(result):
            entry.present = present.get(entry.parameter, True)
        return result
