"""The base of graph mode's wrappers, and tensorpack's optimizers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradpipe.keras_base.anchor import link_of
from gradpipe.keras_base.placeholder import NotAMatrix
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.pipeline.stages import check_processors
from gradpipe.processors.accumulate import Accumulate
from gradpipe.tensorflow.graph import GraphOptimizer, Tensor, Variable, in_session_graph
from gradpipe.tensorflow.saving.keras_files import Saved
from gradpipe.tensorflow.saving.saveables import OlderKey
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.memory import VariableMemory
from gradpipe.tensorflow.training.pairs import Pair, describe, to_gradients, to_pairs
from gradpipe.tensorflow.training.variables import raw

from .processors import OnPairs

_PIPELINES = ("gradpipe_pipelines",)  # A tuple, so that a MetaGraph leaves it out.
LOAD_NOTICE_NAME = "gradpipe_tables"  # Where a checkpoint has an optimizer's `load_notice`.


class Proxy(tf.compat.v1.train.Optimizer):
    """Passes everything on to an object that has ``compute_gradients`` and ``apply_gradients``."""

    def __init__(self, optimizer: GraphOptimizer, name: str | None = None) -> None:
        methods = "compute_gradients", "apply_gradients"
        lacking = [method for method in methods if not callable(getattr(optimizer, method, None))]
        if lacking:
            raise TypeError(
                f"{type(optimizer).__name__} has no {' or '.join(lacking)}. Pass a "
                "tf.compat.v1.train.Optimizer; for a Keras one, use gradpipe.tensorflow.Optimizer."
            )
        super().__init__(use_locking=False, name=name or type(self).__name__.lstrip("_"))
        self._inner = optimizer
        self._memories: dict[object, VariableMemory] = {}
        self.track_load_notice(optimizer.load_notice if isinstance(optimizer, Proxy) else None)

    def track_load_notice(self, load_notice: Saved | None) -> None:
        """Add an empty object to this optimizer's checkpoints, which hears when they are loaded.

        Its tables then know that their optimizer was restored along with them.
        """
        self.load_notice = load_notice
        if load_notice is not None:
            self._track_trackable(load_notice, LOAD_NOTICE_NAME, overwrite=True)

    def _memory_for(self, pairs: Sequence[Pair], ops: TensorFlowBackend) -> VariableMemory:
        """Return the variables in which a call for these pairs keeps its state between steps.

        In a session's graph, a call builds an operation that runs many times, so it gets its own.
        Elsewhere each call is one step, and goes on from the last call for the same variables.
        """
        variables = tuple(id(raw(variable)) for _, variable in pairs)
        key = object() if in_session_graph() else variables
        memory = self._memories.setdefault(key, VariableMemory())
        memory.effects = ops.effects
        return memory

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Pair]:
        return list(self._inner.compute_gradients(*args, **kwargs))

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        options = {}  # Only those that were given, since a user's optimizer may not take them.
        if global_step is not None:
            options["global_step"] = global_step
        if name is not None:
            options["name"] = name
        return self._inner.apply_gradients(list(grads_and_vars), **options)

    def minimize(
        self,
        loss: Tensor,
        global_step: Variable = None,
        var_list: Sequence[Variable] | None = None,
        **kwargs: Any,
    ) -> Any:
        name = kwargs.pop("name", None)
        if var_list is not None:
            kwargs["var_list"] = var_list
        return self.apply_gradients(self.compute_gradients(loss, **kwargs), global_step, name)

    @property
    def _optimizer(self) -> GraphOptimizer:
        """The wrapped optimizer, under tfutils' name for it."""
        return self._inner

    def get_slot(self, var: Variable, name: str) -> Any:
        return self._inner.get_slot(var, name) if hasattr(self._inner, "get_slot") else None

    def get_slot_names(self) -> list[str]:
        return list(self._inner.get_slot_names()) if hasattr(self._inner, "get_slot_names") else []

    def variables(self) -> list[Any]:
        variables = list(self._inner.variables()) if hasattr(self._inner, "variables") else []
        for memory in self._memories.values():
            variables.extend(memory.variables.values())
        return variables


def inner_of(proxy: Proxy) -> GraphOptimizer:
    return proxy._inner


def with_inner(proxy: Proxy, optimizer: GraphOptimizer) -> Proxy:
    """Copy a wrapper, and put another optimizer inside the copy."""
    twin = copy.copy(proxy)
    twin._inner = optimizer
    twin._memories = dict(proxy._memories)
    twin.track_load_notice(optimizer.load_notice if isinstance(optimizer, Proxy) else None)
    return twin


def _takes_pairs(processor: object) -> bool:
    """Tell whether a processor has tensorpack's ``process(pairs)``, and not the pipeline's."""
    return hasattr(processor, "process") and not isinstance(processor, GradientProcessor | type)


class _Processed(Proxy):
    """Runs a pipeline of processors on the gradients before the wrapped optimizer gets them."""

    def __init__(self, optimizer: GraphOptimizer, processors: Iterable[Any]) -> None:
        super().__init__(optimizer)
        if not isinstance(processors, Iterable):
            processors = [processors]
        stages = [OnPairs(given) if _takes_pairs(given) else given for given in processors]
        self._stages = tuple(check_processors(stages))
        self._pipeline: Pipeline | None = None

    def _older_keys(self, variables: Sequence[Variable]) -> dict[str, OlderKey]:
        return {}

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Any:
        ops = TensorFlowBackend()
        pairs = list(grads_and_vars)
        memory = self._memory_for(pairs, ops)
        if in_session_graph():
            memory.older_keys = self._older_keys([raw(variable) for _, variable in pairs])
        pipeline = Pipeline(self._stages, memory)
        reduces = any(processor.role == "reduce" for processor in self._stages)
        if reduces and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "In graph mode AllReduce does not see the replicas. Leave it out, and wrap this "
                "optimizer in ZooOptimizer."
            )
        parameters = describe([variable for _, variable in pairs])
        pipeline.bind(parameters, [parameter.name for parameter in parameters])
        # A table is frozen only while the pipeline lives, and a session outlives this optimizer.
        self._pipeline = pipeline
        if in_session_graph():
            tf.compat.v1.add_to_collection(_PIPELINES, pipeline)
        grads = to_gradients([grad for grad, _ in pairs], parameters, ops)

        def apply(processed: Gradients) -> None:
            # Every micro-batch comes from this one graph. So a gradient that is not sure to be
            # present is one that the graph lacks, and it is missing from the whole window.
            present = [entry for entry in processed.entries() if entry.present is True]
            results = to_pairs(processed.with_parts(present))
            ops.effects.add(lambda: as_op(Proxy.apply_gradients(self, results, global_step)))

        variables = [parameter.native for parameter in parameters]
        with _cond_that_can_update([*variables, global_step]):
            Run(pipeline, ops, ALONE, apply).step([MicroBatch(grads, 1.0)])
        return tf.group(ops.effects.pending, name=name)


@contextlib.contextmanager
def _cond_that_can_update(variables: Sequence[Variable]) -> Iterator[None]:
    """Switch to TensorFlow 1's ``cond`` if there are reference variables: no other updates them."""
    has_references = any(
        isinstance(variable, tf.Variable) and not hasattr(variable, "handle")
        for variable in variables
    )
    if not (has_references and tf.compat.v1.control_flow_v2_enabled()):
        yield
        return
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def as_op(result: Any) -> Any:
    """Turn what an optimizer's ``apply_gradients`` returned into an operation, or None."""
    return None if result is None else tf.group(result)


def apply_grad_processors(opt: GraphOptimizer, gradprocs: Iterable[Any]) -> Any:
    """An optimizer that runs processors inside ``apply_gradients``.

    ``global_step`` counts applied updates.

    Args:
        opt: The graph-mode optimizer to wrap.
        gradprocs: Any of gradpipe's processors, or any objects with ``process(pairs)``.

    Example:
        >>> sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        >>> optimizer, w = v1.apply_grad_processors(sgd, [gp.ValueClip(1.0)]), tf.Variable(0.0)
        >>> _ = optimizer.minimize(lambda: 5 * w, var_list=[w])
        >>> float(w)
        -1.0
    """
    return _Processed(opt, gradprocs)


class AccumGradOptimizer(_Processed):
    """Applies the sum of every ``niter`` gradients. ``global_step`` counts every call.

    Args:
        opt: The graph-mode optimizer to wrap.
        niter: The calls for each update.

    Example:
        >>> sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        >>> optimizer, w = v1.AccumGradOptimizer(sgd, niter=2), tf.Variable(0.0)
        >>> for _ in range(2):
        ...     _ = optimizer.minimize(lambda: 5 * w, var_list=[w])
        ...     print(float(w))
        0.0
        -10.0
    """

    def __init__(self, opt: GraphOptimizer, niter: int) -> None:
        super().__init__(opt, [Accumulate(niter, "sum")])
        self._niter = niter

    def _older_keys(self, variables: Sequence[Variable]) -> dict[str, OlderKey]:
        """Name the window that tensorpack saves. Its counter runs on, over all windows."""
        held = OlderKey("AccumGrad/counter", tf.int32, lambda calls: calls % self._niter)
        keys = {"count": held, "weight": held}
        for number, variable in enumerate(variables):
            slot = f"{variable.op.name}/AccumGrad"
            keys[f"seen/{number}"] = held
            keys[f"sum/{number}"] = OlderKey(slot, variable.dtype.base_dtype, tf.identity)
        return {f"Accumulate#1/{part}": older for part, older in keys.items()}

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Tensor:
        with tf.control_dependencies([super().apply_gradients(grads_and_vars)]):
            counted = [] if global_step is None else [tf.compat.v1.assign_add(global_step, 1)]
            return tf.group(counted, tf.no_op(), name=name)


class PostProcessOptimizer(Proxy):
    """After each update, runs an operation of yours for each variable.

    Args:
        opt: The graph-mode optimizer to wrap.
        func: ``func(variable)`` returns the operation, or None.
        colocate: Whether it is placed with the variable.

    Example:
        >>> sgd, w = tf.compat.v1.train.GradientDescentOptimizer(1.0), tf.Variable(0.0)
        >>> optimizer = v1.PostProcessOptimizer(sgd, lambda var: var.assign_add(1.0))
        >>> _ = optimizer.minimize(lambda: 5 * w, var_list=[w])
        >>> float(w)
        -4.0
    """

    def __init__(
        self, opt: GraphOptimizer, func: Callable[..., Tensor], colocate: bool = True
    ) -> None:
        super().__init__(opt)
        self._func = func
        self._colocate = colocate

    def _operation(self, variable: Variable, result: Tensor) -> Tensor:
        """Turn what ``func`` returned for a variable into the operation to run."""
        return result

    def apply_gradients(
        self, grads_and_vars: Iterable[Pair], global_step: Variable = None, name: str | None = None
    ) -> Tensor:
        pairs = list(grads_and_vars)
        update = tf.group(super().apply_gradients(pairs, global_step))
        operations = [update]
        for _, variable in pairs:
            placement = contextlib.nullcontext()
            if self._colocate:
                placement = tf.compat.v1.colocate_with(variable)
            with tf.control_dependencies([update]), placement:
                result = self._func(variable)
                if result is None:
                    continue
                if link_of(variable) is not None:
                    raise NotAMatrix(
                        f"{variable.name} is the placeholder for a table, so func cannot reach its "
                        "rows. Return None for it, and use max_norm or upsert."
                    )
                operations.append(self._operation(variable, result))
        return tf.group(operations, name=name)


class VariableAssignmentOptimizer(PostProcessOptimizer):
    """After each update, gives each variable a new value, as for a constraint.

    Args:
        opt: The graph-mode optimizer to wrap.
        func: ``func(variable)`` returns the value, or None to leave it.

    Example:
        >>> sgd, w = tf.compat.v1.train.GradientDescentOptimizer(1.0), tf.Variable(0.0)
        >>> optimizer = v1.VariableAssignmentOptimizer(sgd, lambda var: tf.maximum(var, -2.0))
        >>> _ = optimizer.minimize(lambda: 5 * w, var_list=[w])
        >>> float(w)
        -2.0
    """

    def __init__(self, opt: GraphOptimizer, func: Callable[..., Tensor]) -> None:
        super().__init__(opt, func)

    def _operation(self, variable: Variable, result: Tensor) -> Tensor:
        return tf.compat.v1.assign(variable, result)
