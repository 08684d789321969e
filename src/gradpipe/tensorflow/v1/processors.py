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
from gradpipe.pipeline.backend import Tensor
from gradpipe.pipeline.context import Context, shared_of
from gradpipe.pipeline.gradients import Gradients, entries_of
from gradpipe.pipeline.history import DECAY
from gradpipe.processors.patterns import EVERYTHING, RegexProcessor
from gradpipe.processors.selection import takes_two
from gradpipe.tensorflow.graph import Variable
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
        """The processed pairs."""
        with tf.name_scope(type(self).__name__.lstrip("_")):
            return list(self._process(list(grads)))

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        raise NotImplementedError(f"{type(self).__name__} must define _process(grads_and_vars).")


class _Builtin(GradientProcessor):
    _processor: core.GradientProcessor

    def _pipeline(self) -> list[core.GradientProcessor]:
        return [self._processor]

    def _process(self, grads: list[Pair]) -> Iterable[Pair]:
        step = tf.compat.v1.train.get_global_step()
        return process_pairs(
            grads, self._pipeline(), 0 if step is None else tf.convert_to_tensor(step)
        )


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
        core.MapGradient(func, regex)  # It checks them.
        self.func = func if takes_two(func) else lambda grad, var: func(grad)
        self.regex = regex if regex.endswith("$") else regex + "$"

    def _stages(self, regex: str) -> list[core.GradientProcessor]:
        return [_WarnsOfNoMatch(_Map(regex, self.func), "MapGradient", (regex,))]

    def _pipeline(self) -> list[core.GradientProcessor]:
        return self._stages(re.sub(r"(?<!\\)\$$", "", self.regex))


class _Together(MapGradient):
    """One that sees all pairs at once, unless its ``func`` is replaced."""

    def __init__(self, regex: str = EVERYTHING) -> None:
        super().__init__(self._mapper, regex)

    def _all(self, regex: str) -> list[core.GradientProcessor]:
        raise NotImplementedError

    def _mapper(self, grad: Tensor, var: Variable) -> Tensor:
        pairs = process_pairs([(grad, var)], self._all(EVERYTHING))
        return pairs[0][0] if pairs else None

    def _stages(self, regex: str) -> list[core.GradientProcessor]:
        own = getattr(self.func, "__func__", None) is _Together._mapper
        return self._all(regex) if own else super()._stages(regex)


class ScaleGradient(_Together):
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
        one = (
            isinstance(multipliers, list | tuple)
            and multipliers
            and isinstance(multipliers[0], str)
        )
        self.multipliers, self._verbose = [tuple(multipliers)] if one else multipliers, verbose
        self._all(EVERYTHING)  # It checks them.

    def _all(self, regex: str) -> list[core.GradientProcessor]:
        numbers = tf.nest.map_structure(lambda x: 1 if tf.is_tensor(x) else x, self.multipliers)
        by_numbers = core.ScaleGradient(numbers, self._verbose)
        patterns = tuple(pattern for pattern, _ in self.multipliers)
        return [
            _WarnsOfNoMatch(by_numbers, "ScaleGradient", patterns),
            _ByTensors(self.multipliers),
        ]


class CheckGradient(_Together):
    """Fail the run on a NaN or an infinity, naming the variable, before any gradient is used.

    Example:
        >>> v1.CheckGradient().process([(tf.constant(np.nan), tf.Variable(0.0, name="bias"))])
        Traceback (most recent call last):
        FloatingPointError: The gradient of bias has a NaN or an infinity, ...
    """

    def __init__(self) -> None:
        super().__init__()

    def _all(self, regex: str) -> list[core.GradientProcessor]:
        return [core.CheckGradient()]


class PrintGradient(_Together):
    """Print each matching gradient's shape, mean, RMS and first 20 values.

    Args:
        regex: The variables to print, by whole name.

    Example:
        >>> pairs = [(tf.constant([1.0, 7.0]), tf.Variable([0.0, 0.0], name="w"))]
        >>> _ = v1.PrintGradient().process(pairs)
        update 0 w: shape (2,), mean 4, rms 5, [1 7]
    """

    def _all(self, regex: str) -> list[core.GradientProcessor]:
        return [_WarnsOfNoMatch(core.PrintGradient(regex), "PrintGradient", (regex,))]


class SummaryGradient(_Together):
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

    def _all(self, regex: str) -> list[core.GradientProcessor]:
        summaries = _GraphSummaries(regex, self._collections)
        return [_WarnsOfNoMatch(summaries, "SummaryGradient", (regex,))]


@dataclass(frozen=True)
class _WarnsOfNoMatch(core.GradientProcessor):
    """Runs a processor whose patterns may match nothing, which tensorpack only warns of."""

    processor: core.GradientProcessor
    owner: str
    patterns: tuple[str, ...]

    def check_names(self, names: Sequence[str]) -> None:
        unmatched = [
            pattern
            for pattern in self.patterns
            if pattern != EVERYTHING and not any(re.fullmatch(pattern, name) for name in names)
        ]
        for pattern in unmatched:
            warn(
                f'{self.owner}("{pattern}") matches no parameter, so it does nothing. A regex must '
                f"match a whole name, such as: {', '.join(names[:3])}."
            )
        if not unmatched:
            self.processor.check_names(names)

    def freezes(self, name: str) -> bool:
        return self.processor.freezes(name)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        return self.processor.process(grads, context)


@dataclass(frozen=True)
class _Map(RegexProcessor):
    regex: str
    func: Callable[..., Tensor]

    def process(self, grads: Gradients, context: Context) -> Gradients:
        chosen, ops, results = self._chosen(grads), shared_of(context).ops, []
        for value, entry in zip(chosen.values, entries_of(chosen), strict=True):
            variable, rows = (
                entry.parameter.native,
                partial(ops.weights, entry.parameter, entry.ids, False),
            )
            sparse = entry.ids is not None
            results.append(
                call_on_sparse(self.func, value, variable, rows)
                if sparse
                else self.func(value, variable)
            )
        return grads.update(chosen.with_values(results), replacing=chosen)


@dataclass(frozen=True)
class _ByTensors(core.GradientProcessor):
    multipliers: Sequence[tuple[str, Tensor]]

    def process(self, grads: Gradients, context: Context) -> Gradients:
        firsts = (
            next((f for p, f in self.multipliers if re.fullmatch(p, n)), 1) for n in grads.names
        )
        return grads.scaled([tf.cast(f, tf.float64) if tf.is_tensor(f) else 1 for f in firsts])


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
    """Any object with ``process(pairs)``, as a stage of the pipeline."""

    processor: GradientProcessor

    def freezes(self, name: str) -> bool:
        stages = self.processor._pipeline() if isinstance(self.processor, _Builtin) else []
        return any(stage.freezes(name) for stage in stages)

    def process(self, grads: Gradients, context: Context) -> Gradients:
        parameters = {id(p.native): p for p in shared_of(context).parameters}
        present = {entry.parameter: entry.present for entry in entries_of(grads)}
        ops = cast(TensorFlowBackend, shared_of(context).ops)
        pairs = list(self.processor.process(to_pairs(grads)))
        result = to_gradients([g for g, _ in pairs], [parameters[id(v)] for _, v in pairs], ops)
        for entry in entries_of(result):
            entry.present = present.get(entry.parameter, True)
        return result
