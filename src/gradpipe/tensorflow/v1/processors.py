"""Processors with tensorpack's calling convention, over the pipeline's own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import tensorflow as tf

import gradpipe as core
from gradpipe.common.callers import warn
from gradpipe.pipeline.context import Context
from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.history import DECAY
from gradpipe.processors.patterns import EVERYTHING, RegexProcessor
from gradpipe.processors.selection import first_factor, is_one_multiplier, takes_two
from gradpipe.tensorflow.graph import Tensor, Variable
from gradpipe.tensorflow.training.backend import TensorFlowBackend, widened
from gradpipe.tensorflow.training.memory import VariableMemory
from gradpipe.tensorflow.training.pairs import Pair, process_pairs, to_gradients, to_pairs

from .mapping import call_on_sparse


class GradientProcessor:
    """Maps a list of ``(gradient, variable)`` to another. A subclass overrides ``_process``.

    Example:
        >>> class Negate(v1.GradientProcessor):
        ...     def _process(self, grads):
        ...         return [(-grad, var) for grad, var in grads]
        >>> float(Negate().process([(tf.constant(2.0), tf.Variable(0.0))])[0][0])
        -2.0
    """

    def process(self, grads: Iterable[Pair]) -> list[Pair]:
        """Return the processed pairs."""
        with tf.name_scope(type(self).__name__.lstrip("_")):
            return list(self._process(list(grads)))

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        raise NotImplementedError(f"{type(self).__name__} must define _process(grads_and_vars).")


class _Builtin(GradientProcessor):
    """A processor of pairs that does its work by running some of the pipeline's processors."""

    _processor: core.GradientProcessor

    def _stages(self) -> list[core.GradientProcessor]:
        """List the pipeline's processors that do this one's work."""
        return [self._processor]

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        global_step = tf.compat.v1.train.get_global_step()
        update_count = 0 if global_step is None else tf.convert_to_tensor(global_step)
        return process_pairs(grads, self._stages(), update_count)


class FilterNoneGrad(_Builtin):
    """Remove the pairs without a gradient.

    Args:
        verbose: Whether to warn, with their names.

    Example:
        >>> v1.FilterNoneGrad(verbose=False).process([(None, tf.Variable(0.0))])
        []
    """

    def __init__(self, verbose: bool = True) -> None:
        self._processor = core.FilterNoneGrad(verbose)


class GlobalNormClip(_Builtin):
    """Limit the L2 norm of all gradients together: ``g * min(1, global_norm / norm(all))``.

    Args:
        global_norm: The largest joint norm that passes unchanged.

    Example:
        >>> pairs = [(tf.constant([3.0, 4.0]), tf.Variable([0.0, 0.0]))]
        >>> v1.GlobalNormClip(2.5).process(pairs)[0][0].numpy()
        array([1.5, 2. ], dtype=float32)
    """

    def __init__(self, global_norm: float) -> None:
        self._processor = core.GlobalNormClip(global_norm)


class MapGradient(_Builtin):
    """Apply ``func(grad)`` or ``func(grad, var)`` to matching gradients. None removes the pair.

    A sparse gradient is its touched rows. ``var`` is the variable; in arithmetic, its same rows.

    Attributes:
        func: It takes ``(grad, var)``.
        regex: It must match a whole name, and so ends with ``$``.

    Example:
        >>> decay = v1.MapGradient(lambda grad, var: grad + 0.1 * var)
        >>> float(decay.process([(tf.constant(1.0), tf.Variable(5.0))])[0][0])
        1.5
    """

    def __init__(self, func: Callable[..., Any], regex: str = EVERYTHING) -> None:
        core.MapGradient(func, regex)  # Building one checks the arguments.
        self.func = func if takes_two(func) else lambda grad, var: func(grad)
        self.regex = regex if regex.endswith("$") else regex + "$"

    def _stages_for(self, regex: str) -> list[core.GradientProcessor]:
        return [_WarnsOfNoMatch(_Map(regex, self.func), "MapGradient", (regex,))]

    def _stages(self) -> list[core.GradientProcessor]:
        regex = re.sub(
            r"(?<!\\)\$$", "", self.regex
        )  # Without its final $, unless that is escaped.
        return self._stages_for(regex)


class _BuiltinMap(MapGradient):
    """A processor that tensorpack derives from `MapGradient`, so programs may use its ``func``.

    It processes all pairs at once, by `_core_stages`. Only if ``func`` is replaced, or a subclass
    overrides ``_mapper``, is that called for each pair instead.
    """

    def __init__(self, regex: str = EVERYTHING) -> None:
        super().__init__(self._mapper, regex)

    def _core_stages(self, regex: str) -> list[core.GradientProcessor]:
        """List the pipeline's processors that do this one's work on the matching pairs."""
        raise NotImplementedError

    def _mapper(self, grad: Tensor, var: Variable) -> Tensor:
        """Process one pair, and return its gradient, or None if it was dropped."""
        pairs = process_pairs([(grad, var)], self._core_stages(EVERYTHING))
        if not pairs:
            return None
        result, _ = pairs[0]
        return result

    def _stages_for(self, regex: str) -> list[core.GradientProcessor]:
        has_stock_func = getattr(self.func, "__func__", None) is _BuiltinMap._mapper
        return self._core_stages(regex) if has_stock_func else super()._stages_for(regex)


class ScaleGradient(_BuiltinMap):
    """Multiply each gradient by the factor of the first pattern that matches its whole name.

    Args:
        multipliers: One ``(regex, factor)``, or a list, which is kept as an attribute. A factor may
            be a tensor or a variable. The number 0 removes the pair.
        verbose: Whether to log the matches.

    Attributes:
        multipliers: The list of those pairs.

    Example:
        >>> scale = v1.ScaleGradient([("bias", tf.Variable(0.5))])
        >>> float(scale.process([(tf.constant(3.0), tf.Variable(0.0, name="bias"))])[0][0])
        1.5
    """

    def __init__(self, multipliers: Any, verbose: bool = True) -> None:
        super().__init__()
        self.multipliers = [tuple(multipliers)] if is_one_multiplier(multipliers) else multipliers
        self._verbose = verbose
        self._core_stages(EVERYTHING)  # Building them checks the multipliers.

    def _core_stages(self, regex: str) -> list[core.GradientProcessor]:
        # The pipeline's processor takes only numbers, so the tensors are applied after it.
        numbers = tf.nest.map_structure(
            lambda value: 1 if tf.is_tensor(value) else value, self.multipliers
        )
        by_numbers = core.ScaleGradient(numbers, self._verbose)
        patterns = tuple(pattern for pattern, _ in self.multipliers)
        return [
            _WarnsOfNoMatch(by_numbers, "ScaleGradient", patterns),
            _ScaleByTensors(self.multipliers),
        ]


class CheckGradient(_BuiltinMap):
    """Fail the run on a NaN or an infinity, naming the variable, before any gradient is used.

    Example:
        >>> v1.CheckGradient().process([(tf.constant(np.nan), tf.Variable(0.0, name="bias"))])
        Traceback (most recent call last):
        FloatingPointError: The gradient of bias has a NaN or an infinity, ...
    """

    def __init__(self) -> None:
        super().__init__()

    def _core_stages(self, regex: str) -> list[core.GradientProcessor]:
        return [core.CheckGradient()]


class PrintGradient(_BuiltinMap):
    """Print each matching gradient's shape, mean, RMS and first 20 values.

    Args:
        regex: The variables to print, by whole name.

    Example:
        >>> pairs = [(tf.constant([1.0, 7.0]), tf.Variable([0.0, 0.0], name="w"))]
        >>> _ = v1.PrintGradient().process(pairs)
        update 0 w: shape (2,), mean 4, rms 5, [1 7]
    """

    def _core_stages(self, regex: str) -> list[core.GradientProcessor]:
        return [_WarnsOfNoMatch(core.PrintGradient(regex), "PrintGradient", (regex,))]


class SummaryGradient(_BuiltinMap):
    """Add graph summaries of gradients.

    For each: the histogram ``<name>/gradient``, and ``<name>/gradient_rms``, a debiased moving
    average with decay 0.95.

    Args:
        regex: The variables to record, by whole name.
        collections: Where the summaries go. By default, where ``merge_all`` finds them.

    Example:
        >>> with tf.Graph().as_default():
        ...     _ = v1.SummaryGradient().process([(tf.ones(2), tf.Variable([0.0, 0.0], name="w"))])
        ...     print([summary.op.name for summary in tf.compat.v1.get_collection("summaries")])
        ['w/gradient', 'w/gradient_rms']
    """

    def __init__(self, regex: str = EVERYTHING, collections: Sequence[str] | None = None) -> None:
        super().__init__(regex)
        self._collections = collections

    def _core_stages(self, regex: str) -> list[core.GradientProcessor]:
        summaries = _GraphSummaries(regex, self._collections)
        return [_WarnsOfNoMatch(summaries, "SummaryGradient", (regex,))]


@dataclass(frozen=True)
class _WarnsOfNoMatch(core.GradientProcessor):
    """Runs a processor whose patterns may match nothing, which tensorpack only warns of."""

    processor: core.GradientProcessor
    processor_name: str
    patterns: tuple[str, ...]

    def check_names(self, names: Sequence[str]) -> None:
        unmatched = [
            pattern
            for pattern in self.patterns
            if pattern != EVERYTHING and not any(re.fullmatch(pattern, name) for name in names)
        ]
        for pattern in unmatched:
            warn(
                f'{self.processor_name}("{pattern}") matches no parameter, so it does nothing. A '
                f"regex must match a whole name, such as: {', '.join(names[:3])}."
            )
        if not unmatched:
            self.processor.check_names(names)

    def freezes(self, name: str) -> bool:
        return self.processor.freezes(name)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return self.processor.process(grads, context)


@dataclass(frozen=True)
class _Map(RegexProcessor):
    """Calls ``func(grad, var)`` with the variable itself, where the pipeline gives its value."""

    regex: str
    func: Callable[..., Tensor]

    def process(self, grads: Gradients, context: Context) -> Gradients:
        ops = context.step.ops
        chosen = self._chosen(grads)
        results = []
        for grad, entry in zip(chosen.values, chosen.entries(), strict=True):
            variable = entry.parameter.native
            if entry.ids is None:
                results.append(self.func(grad, variable))
            else:
                read_rows = partial(ops.weights, entry.parameter, entry.ids, False)
                results.append(call_on_sparse(self.func, grad, variable, read_rows))
        return grads.update(chosen.with_values(results), replacing=chosen)


@dataclass(frozen=True)
class _ScaleByTensors(core.GradientProcessor):
    """Applies those factors of a `ScaleGradient` that are tensors, and passes over the numbers."""

    multipliers: Sequence[tuple[str, Tensor]]

    def process(self, grads: Gradients, context: Context) -> Gradients:
        factors = []
        for name in grads.names:
            factor = first_factor(self.multipliers, name)
            factors.append(tf.cast(factor, tf.float64) if tf.is_tensor(factor) else 1)
        return grads.scaled(factors)


def _moving_rms(grad: Tensor, key: str, memory: VariableMemory, context: Context) -> Tensor:
    """Add a finite gradient's RMS to the moving average under ``key``, and return that average."""
    rms = context.ops.norms([grad])[0] / tf.sqrt(tf.cast(tf.size(grad), tf.float64))
    # The second average is that of a constant 1. Dividing by it removes the bias towards zero.
    before = memory.read(key, np.zeros(2))
    after = DECAY * before + (1 - DECAY) * tf.stack([rms, 1])
    after = tf.where(tf.math.is_finite(rms), after, before)
    memory.write(key, after)
    return tf.math.divide_no_nan(after[0], after[1])


@dataclass(frozen=True)
class _GraphSummaries(RegexProcessor):
    """Adds the two summaries of `SummaryGradient` to the graph, for each matching gradient."""

    regex: str
    collections: Sequence[str] | None

    def process(self, grads: Gradients, context: Context) -> Gradients:
        chosen = self._chosen(grads)
        memory = VariableMemory()
        memory.effects = cast(TensorFlowBackend, context.step.ops).effects
        for name, grad in zip(chosen.names, chosen.values, strict=True):
            grad = widened(grad)
            rms = _moving_rms(grad, f"{name}/moving_rms", memory, context)
            values = tf.reshape(grad, [-1])
            finite_values = tf.boolean_mask(values, tf.math.is_finite(values))
            with tf.name_scope(""), tf.compat.v1.name_scope(None):  # So the tags get no prefix.
                tf.compat.v1.summary.histogram(f"{name}/gradient", finite_values, self.collections)
                tf.compat.v1.summary.scalar(f"{name}/gradient_rms", rms, self.collections)
        return grads


@dataclass(frozen=True)
class OnPairs(core.GradientProcessor):
    """Runs any object that has ``process(pairs)`` as a stage of the pipeline."""

    processor: GradientProcessor

    def freezes(self, name: str) -> bool:
        stages = self.processor._stages() if isinstance(self.processor, _Builtin) else []
        return any(stage.freezes(name) for stage in stages)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        ops = cast(TensorFlowBackend, context.step.ops)
        by_identity = {id(parameter.native): parameter for parameter in context.step.parameters}
        # Pairs cannot say that a gradient is present only in some runs, so that is put back after.
        presence = {entry.parameter: entry.present for entry in grads.entries()}

        pairs = list(self.processor.process(to_pairs(grads)))
        parameters = [by_identity[id(variable)] for _, variable in pairs]
        result = to_gradients([grad for grad, _ in pairs], parameters, ops)
        for entry in result.entries():
            entry.present = presence.get(entry.parameter, True)
        return result
