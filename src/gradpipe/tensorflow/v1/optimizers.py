"""Graph-mode optimizers that process or accumulate gradients."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ... import _checks
from ...pipeline.backend import Tensor
from ...pipeline.gradients import ALONE, Gradients, entries_of, rebuilt
from ...pipeline.pipeline import Pipeline
from ...pipeline.reduction import combine_towers
from ...pipeline.runner import MicroBatch, Run
from ...pipeline.stages import check_processors
from ...pipeline.window import Window
from ...processors.checks import FilterNoneGrad
from ...processors.clipping import ValueClip
from ..backend import TensorFlowBackend, raw
from ..graph import GraphOptimizer, Variable
from ..memory import VariableMemory
from ..pairs import Pair, average_gradients, from_pairs, native, process_pairs, to_pairs
from .processors import GradientProcessor, OnPairs


class Proxy(tf.compat.v1.train.Optimizer):
    """Passes everything on to an object that has ``compute_gradients`` and ``apply_gradients``."""

    def __init__(self, optimizer: GraphOptimizer, name: str | None = None) -> None:
        methods = ("compute_gradients", "apply_gradients")
        if lacking := [m for m in methods if not callable(getattr(optimizer, m, None))]:
            raise TypeError(
                f"{type(optimizer).__name__} has no {' or '.join(lacking)}. Pass a "
                "tf.compat.v1.train.Optimizer; for a Keras one, use gradpipe.tensorflow.Optimizer."
            )
        super().__init__(False, name or type(self).__name__.lstrip("_"))
        self._inner = optimizer
        self._memories: list[VariableMemory] = []

    def _new_memory(self, ops: TensorFlowBackend) -> VariableMemory:
        self._memories.append(VariableMemory())
        self._memories[-1].effects = ops.effects
        return self._memories[-1]

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Pair]:
        return list(self._inner.compute_gradients(*args, **kwargs))

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        given = {"global_step": global_step, "name": name}
        return self._inner.apply_gradients(
            list(grads_and_vars), **{k: v for k, v in given.items() if v is not None}
        )

    def minimize(
        self,
        loss: Tensor,
        global_step: Variable = None,
        var_list: Sequence[Variable] | None = None,
        **kwargs: Any,
    ) -> Any:
        name = kwargs.pop("name", None)
        kwargs |= {} if var_list is None else {"var_list": var_list}
        return self.apply_gradients(self.compute_gradients(loss, **kwargs), global_step, name)

    def get_slot(self, var: Variable, name: str) -> Any:
        return self._inner.get_slot(var, name) if hasattr(self._inner, "get_slot") else None

    def get_slot_names(self) -> list[str]:
        return list(getattr(self._inner, "get_slot_names", list)())

    def variables(self) -> list[Any]:
        own = [variable for memory in self._memories for variable in memory.variables.values()]
        return [*getattr(self._inner, "variables", list)(), *own]


def inner_of(proxy: Proxy) -> GraphOptimizer:
    return proxy._inner


def around(proxy: Proxy, optimizer: GraphOptimizer) -> Proxy:
    """A copy of a wrapper, around another optimizer."""
    twin = copy.copy(proxy)
    twin._inner, twin._memories = optimizer, list(proxy._memories)
    return twin


class _Processed(Proxy):
    def __init__(self, optimizer: GraphOptimizer, processors: Iterable[Any]) -> None:
        super().__init__(optimizer)
        given = processors if isinstance(processors, Iterable) else [processors]
        adapted = [OnPairs(p) if isinstance(p, GradientProcessor) else p for p in given]
        self._stages = tuple(check_processors(adapted))

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        ops = TensorFlowBackend()
        pipeline = Pipeline(self._stages, self._new_memory(ops))
        reduces = any(processor.role == "reduce" for processor in self._stages)
        if reduces and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "In graph mode AllReduce does not see the replicas. Leave it out, and wrap this "
                "optimizer in ZooOptimizer."
            )
        grads, parameters = from_pairs(list(grads_and_vars), ops)
        pipeline.bind(parameters, [parameter.name for parameter in parameters])

        def apply(result: Gradients) -> None:
            # One graph adds to these buffers, so what it lacks is missing in every piece.
            pairs = to_pairs(rebuilt(result, [e for e in entries_of(result) if e.present is True]))
            ops.effects.add(lambda: as_op(Proxy.apply_gradients(self, pairs, global_step)))

        with _branches_for([parameter.native for parameter in parameters] + [global_step]):
            Run(pipeline, ops, ALONE, apply).step([MicroBatch(grads, 1.0)])
        return tf.group(ops.effects.pending, name=name)


@contextlib.contextmanager
def _branches_for(variables: Sequence[Variable]) -> Iterator[None]:
    """Only the old kind of ``cond`` can update reference variables."""
    references = any(isinstance(v, tf.Variable) and not hasattr(v, "handle") for v in variables)
    switch = references and tf.compat.v1.control_flow_v2_enabled()
    if switch:
        tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        if switch:
            tf.compat.v1.enable_control_flow_v2()


def as_op(result: Any) -> Any:
    return None if result is None else tf.group(result)


def apply_grad_processors(optimizer: GraphOptimizer, processors: Iterable[Any]) -> Any:
    """An optimizer that runs ``processors`` inside ``apply_gradients``.

    They may be any of gradpipe's, this module's, or subclasses of either. ``global_step`` counts
    applied updates.
    """
    return _Processed(optimizer, processors)


def _build(optimizer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not callable(optimizer):
        raise TypeError(
            f"Got a {type(optimizer).__name__} object. Pass an optimizer's class, or a function "
            "that builds one, followed by its arguments."
        )
    return optimizer(*args, **kwargs)


class ClipOptimizer(Proxy):
    """Builds ``optimizer_class(*args, **kwargs)``, and limits what it trains and by how much.

    Args:
        clip: Clip gradients to [-1, 1], and drop the missing ones.
        trainable_names: One scope or a list, matched by prefix as ``get_collection`` does.

    Attributes:
        var_list: The variables of the last `compute_gradients`.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        clip: bool = True,
        trainable_names: str | Sequence[str] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        super().__init__(_build(optimizer_class, args, kwargs))
        self.clip, self.trainable_names = clip, trainable_names
        self.var_list: list[Variable] | None = None

    def compute_gradients(
        self,
        loss: Tensor,
        var_list: Sequence[Variable] | None = None,
        *args: object,
        **kwargs: object,
    ) -> list[Pair]:
        trainable = tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES
        chosen = tf.compat.v1.trainable_variables() if var_list is None else list(var_list)
        if self.trainable_names is not None:
            scopes = (
                [self.trainable_names]
                if isinstance(self.trainable_names, str)
                else self.trainable_names
            )
            kept = set()
            for scope in scopes:
                if not (found := tf.compat.v1.get_collection(trainable, scope)):
                    names = ", ".join(v.name for v in tf.compat.v1.trainable_variables()[:5])
                    raise ValueError(
                        f"trainable_names has {scope!r}, which starts no trainable variable's "
                        f"name. Use the start of one, such as: {names}."
                    )
                kept |= set(map(id, found))
            chosen = [variable for variable in chosen if id(raw(variable)) in kept]
        self.var_list = chosen
        arguments = ((chosen, *args), kwargs) if args else ((), {"var_list": chosen, **kwargs})
        pairs = super().compute_gradients(loss, *arguments[0], **arguments[1])
        return process_pairs(pairs, [FilterNoneGrad(False), ValueClip(1.0)]) if self.clip else pairs


class MinibatchOptimizer(Proxy):
    """Builds ``optimizer(*args, **kwargs)``, and applies the mean gradient of several minibatches.

    Attributes:
        var_list: The variables of the last `compute_gradients`.
    """

    def __init__(self, optimizer: Callable[..., Any], *args: object, **kwargs: object) -> None:
        super().__init__(_build(optimizer, args, kwargs))
        self.var_list: list[Variable] | None = getattr(self._inner, "var_list", None)
        self._clear: Callable[[], Any] | None = None

    @classmethod
    def aggregate_gradients(cls, towers: Any, method: str = "average") -> list[Pair]:
        """Combine the towers' lists of pairs. ``"average"`` is the one method."""
        _checks.choice("method", method, ("average",))
        return cls.average_gradients(towers)

    @classmethod
    def average_gradients(cls, towers: Any) -> list[Pair]:
        """See `gradpipe.tensorflow.average_gradients`."""
        return average_gradients(towers)

    def compute_gradients(self, *args: object, **kwargs: object) -> list[Pair]:
        pairs = super().compute_gradients(*args, **kwargs)
        self.var_list = getattr(self._inner, "var_list", None) or [v for _, v in pairs]
        return pairs

    def accumulate_gradients(
        self, grads_and_vars: Iterable[Pair], num_minibatches: int = 1
    ) -> tuple[Any, list[Pair]]:
        """An operation for every minibatch but the last, and the pairs to apply on the last.

        The pairs are the mean of this minibatch and of those that the operation has added.
        Missing gradients are dropped.
        """
        _checks.integer("num_minibatches", num_minibatches)
        pairs = [(grad, variable) for grad, variable in grads_and_vars if grad is not None]
        if num_minibatches == 1:
            self._clear = None
            return tf.no_op(), pairs
        ops = TensorFlowBackend()
        memory, (grads, parameters) = self._new_memory(ops), from_pairs(pairs, ops)
        window = Window(memory, "minibatch/", ops)
        window.add(entries_of(grads), 1.0)
        memory.write("minibatch/count", memory.read("minibatch/count", np.float64(0)) + 1)
        accumulate, ops.effects.pending = tf.group(ops.effects.pending), []

        count = memory.read("minibatch/count", np.float64(0)) + 1
        means = combine_towers(
            [window.sums(parameters, entries_of(grads)), entries_of(grads)], 1 / count, ops
        )

        def clear() -> Any:
            ops.effects.pending = []
            window.clear(parameters)
            memory.clear("minibatch/count")
            return tf.group(ops.effects.pending)

        self._clear = clear
        return accumulate, [(native(mean), mean.parameter.native) for mean in means]

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        """Run ``UPDATE_OPS``, apply the pairs, and then clear the buffers."""
        pairs = [(grad, variable) for grad, variable in grads_and_vars if grad is not None]
        updates = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
        with tf.control_dependencies(updates):
            applied = tf.group(super().apply_gradients(pairs, global_step), *updates, name=name)
        with tf.control_dependencies([applied]):
            return applied if self._clear is None else self._clear()
