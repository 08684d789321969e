"""The Keras optimizer wrapper."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.keras_base.training.loss_scale import SCALE
from gradpipe.keras_base.training.optimizer import BaseOptimizer
from gradpipe.pipeline.ledger import Step
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import in_xla, plain_python
from gradpipe.tensorflow.saving.keras_files import Saved

from .core import OptimizerCore


@keras.saving.register_keras_serializable("gradpipe")
class Optimizer(BaseOptimizer):
    """Runs gradient processors before any Keras optimizer, and lets it train tables.

    It does its own loss scaling, and is a ``LossScaleOptimizer`` so that Keras adds no other.

    Args:
        optimizer: The optimizer to wrap, which may be a ``MultiOptimizer``. All that it offers is
            passed on. A ``LossScaleOptimizer`` lends its settings.
        processors: They run in this order, on dense, sparse and table gradients together.
        model: With it, parameters are named by their chain of layer names, not by their paths.
        lazy: Update only the touched rows of stock embeddings too, as those of tables are.
        loss_scaling: Whether `scale_loss` scales. By default it does under ``mixed_float16``.
        name: The optimizer's name in Keras.

    Example:
        >>> layer = gk.DynamicEmbedding(2, initializer=0.0)
        >>> optimizer = gk.Optimizer(keras.optimizers.SGD(1.0), [gp.GlobalNormClip(2.5)])
        >>> with tf.GradientTape() as tape:  # Or give it to model.compile.
        ...     loss = tf.reduce_sum(layer(["ann"], training=True) * [3.0, 4.0])
        >>> optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        >>> optimizer.last_step.global_norm, layer.table.lookup("ann").tolist()
        (5.0, [-1.5, -2.0])
    """

    core_class = OptimizerCore
    scale_loss = plain_python(BaseOptimizer.scale_loss)
    build = plain_python(BaseOptimizer.build)
    apply_gradients = plain_python(BaseOptimizer.apply_gradients)
    flush = plain_python(BaseOptimizer.flush)

    def _connect(self) -> None:
        self.saved_state = Saved(self._core.save, self._core.load)

    @plain_python
    @functools.wraps(BaseOptimizer.apply)
    def apply(self, *arguments: Any, **options: Any) -> None:
        super().apply(*arguments, **options)
        has_check = any(processor.role == "check" for processor in self.processors)
        if has_check and in_xla() and (fitting := keras_quirks.running_train_step(self)):
            quirks.call_after_each_step(fitting.model, self._core.raise_kept)

    @property
    def dynamic_scale(self) -> Any:
        """The variable that holds the loss scale, or None if the loss is not scaled."""
        first = np.float32(self._core.loss_scale.initial)
        return self._core.memory.variable(SCALE, first) if self._scales() else None

    @property
    def last_step(self) -> Step:
        """What the last `apply` or `flush` did. Read it outside ``tf.function``."""
        if not tf.executing_eagerly():
            raise RuntimeError(
                "last_step was read while tracing, when no step has run. Read it after the "
                "tf.function returns."
            )
        self._core.raise_kept()
        return self._core.pipeline.ledger.last_step
