"""The optimizers of tfutils, which take another optimizer's class and build it themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.pipeline.reduction import combine_towers
from gradpipe.pipeline.window import Window
from gradpipe.processors.checks import FilterNoneGrad
from gradpipe.processors.clipping import ValueClip
from gradpipe.tensorflow.graph import Tensor, Variable, in_session_graph
from gradpipe.tensorflow.training.backend import TensorFlowBackend
from gradpipe.tensorflow.training.pairs import (
    Pair,
    average_gradients,
    from_pairs,
    native,
    process_pairs,
)
from gradpipe.tensorflow.training.variables import raw

from .optimizers import Proxy

_COUNT_KEY = "minibatch/count"  # In the memory: how many minibatches are being held.


def _build_optimizer(optimizer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not callable(optimizer):
        raise TypeError(
            f"Got a {type(optimizer).__name__} object. Pass an optimizer's class, or a function "
            "that builds one, followed by its arguments."
        )
    return optimizer(*args, **kwargs)


def _under_scopes(variables: list[Variable], scopes: Sequence[Any]) -> list[Variable]:
    """Keep the variables whose names start with a scope, and refuse a scope that starts none."""
    identities: set[int] = set()
    for scope in scopes:
        found = tf.compat.v1.trainable_variables(scope)
        if not found:
            names = ", ".join(variable.name for variable in tf.compat.v1.trainable_variables()[:5])
            raise ValueError(
                f"trainable_names has {scope!r}, which starts no trainable variable's "
                f"name. Use the start of one, such as: {names}."
            )
        identities.update(id(variable) for variable in found)
    return [variable for variable in variables if id(raw(variable)) in identities]


class ClipOptimizer(Proxy):
    """Builds ``optimizer_class(*args, **kwargs)``, and limits what it trains and by how much.

    Args:
        clip: Clip gradients to [-1, 1], and drop the missing ones.
        trainable_names: One scope or a list, matched by prefix as ``get_collection`` does.

    Attributes:
        var_list: The variables of the last ``compute_gradients``.

    Example:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     w = tf.Variable(0.0)
        ...     optimizer = v1.ClipOptimizer(tf.compat.v1.train.AdamOptimizer, learning_rate=0.1)
        ...     session.run(w.initializer)
        ...     print(session.run(optimizer.compute_gradients(5 * w)[0][0]))
        1.0
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        clip: bool = True,
        trainable_names: str | Sequence[str] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        super().__init__(_build_optimizer(optimizer_class, args, kwargs))
        self.clip = clip
        is_one = isinstance(trainable_names, str)
        self.trainable_names = [trainable_names] if is_one else trainable_names
        self.var_list: list[Variable] | None = None

    def compute_gradients(
        self,
        loss: Tensor,
        var_list: Sequence[Variable] | None = None,
        *args: object,
        **kwargs: object,
    ) -> list[Pair]:
        variables = tf.compat.v1.trainable_variables() if var_list is None else list(var_list)
        if self.trainable_names is not None:
            variables = _under_scopes(variables, self.trainable_names)
        self.var_list = variables
        if args:
            pairs = super().compute_gradients(loss, variables, *args, **kwargs)
        else:  # By name, since a user's optimizer need not take it second.
            pairs = super().compute_gradients(loss, var_list=variables, **kwargs)
        if not self.clip:
            return pairs
        return process_pairs(pairs, [FilterNoneGrad(verbose=False), ValueClip(1.0)])


class MinibatchOptimizer(Proxy):
    """Builds ``optimizer(*args, **kwargs)``, and applies the mean gradient of several minibatches.

    Attributes:
        var_list: The variables of the last ``compute_gradients``.
        mini_flag: The operation that `accumulate_gradients` last returned.
        grads_and_vars: The held minibatches' share of the mean, once they are accumulated.

    Example:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     x, w = tf.compat.v1.placeholder(tf.float32, []), tf.Variable(0.0)
        ...     optimizer = v1.MinibatchOptimizer(tf.compat.v1.train.GradientDescentOptimizer, 1.0)
        ...     hold, mean = optimizer.accumulate_gradients(optimizer.compute_gradients(x * w), 2)
        ...     apply = optimizer.apply_gradients(mean)
        ...     session.run(tf.compat.v1.global_variables_initializer())
        ...     _ = session.run(hold, {x: 1.0})
        ...     session.run(apply, {x: 5.0})
        ...     print(session.run(w))
        -3.0
    """

    def __init__(self, optimizer: Callable[..., Any], *args: object, **kwargs: object) -> None:
        super().__init__(_build_optimizer(optimizer, args, kwargs))
        self.var_list: list[Variable] | None = getattr(self._inner, "var_list", None)
        self.mini_flag: Tensor = tf.zeros(1)
        self.grads_and_vars: list[Pair] | None = None
        self._clear: Callable[[], Any] | None = None

    @classmethod
    def aggregate_gradients(cls, grads_and_vars: Any, method: str = "average") -> list[Pair]:
        """Combine the towers' lists of pairs. ``"average"`` is the one method."""
        checks.choice("method", method, ("average",))
        return cls.average_gradients(grads_and_vars)

    @classmethod
    def average_gradients(cls, tower_grads: Any) -> list[Pair]:
        """See `gradpipe.tensorflow.average_gradients`."""
        return average_gradients(tower_grads)

    def compute_gradients(self, *args: object, **kwargs: object) -> list[Pair]:
        pairs = super().compute_gradients(*args, **kwargs)
        variables = [variable for _, variable in pairs]
        self.var_list = getattr(self._inner, "var_list", None) or variables
        return pairs

    def accumulate_gradients(
        self, minibatch_grads: Iterable[Pair], num_minibatches: int = 1
    ) -> tuple[Any, list[Pair]]:
        """Return an operation to run on every minibatch but the last, and the pairs for the last.

        The pairs are the mean of this minibatch and of those that the operation has added.
        Missing gradients are dropped.
        """
        checks.integer("num_minibatches", num_minibatches)
        pairs = [(grad, variable) for grad, variable in minibatch_grads if grad is not None]
        if num_minibatches == 1:
            self._clear = None
            self.mini_flag = tf.zeros(1)
            return self.mini_flag, pairs
        if not in_session_graph():
            raise RuntimeError(
                "accumulate_gradients makes two operations for a session to choose between, but "
                "here both would run at once. Use apply_grad_processors with gp.Accumulate."
            )
        ops = TensorFlowBackend()
        memory = self._memory_for(pairs, ops)
        grads, parameters = from_pairs(pairs, ops)
        window = Window(memory, "minibatch/", ops)

        # The operation that adds a minibatch to the held sums.
        window.add(grads.entries(), 1.0)
        memory.write(_COUNT_KEY, memory.read(_COUNT_KEY, np.float64(0)) + 1)
        with tf.control_dependencies(ops.effects.pending):
            self.mini_flag = tf.identity(tf.ones(1))
        ops.effects.pending = []  # What follows runs in its place, so it must not wait for it.

        # The mean of the held minibatches and the present one.
        count = memory.read(_COUNT_KEY, np.float64(0)) + 1
        sums = window.sums(parameters, grads.entries())
        means = combine_towers([sums, grads.entries()], 1 / count, ops)
        shares = combine_towers([sums], 1 / num_minibatches, ops)
        self.grads_and_vars = [(native(share), share.parameter.native) for share in shares]

        def clear() -> Any:
            ops.effects.pending = []
            window.clear(parameters)
            memory.clear(_COUNT_KEY)
            return tf.group(ops.effects.pending)

        self._clear = clear
        return self.mini_flag, [(native(mean), mean.parameter.native) for mean in means]

    def accu_and_apply_grads(
        self, minibatch_grads: Iterable[Pair], num_minibatch: int, global_step: Variable
    ) -> tuple[Any, Any]:
        """Return the operation for every minibatch but the last, and the one for the last."""
        accumulate, pairs = self.accumulate_gradients(minibatch_grads, num_minibatch)
        return accumulate, self.apply_gradients(pairs, global_step)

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
