"""Dynamic loss scaling, by the rule of Keras's ``LossScaleOptimizer``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow.graph import Tensor

from .memory import VariableMemory

_SCALE = "loss_scale/scale"
_STREAK = "loss_scale/streak"


@dataclass
class LossScale:
    """Halves after an overflow, and doubles after ``growth_steps`` micro-batches without one."""

    memory: VariableMemory
    enabled: bool | None = None  # None: decided by the dtype policy.
    initial: float = 2.0**15
    growth_steps: int = 2000
    used: bool = False  # Gradients are unscaled only if a loss has been scaled.

    @property
    def variable(self) -> Any:
        return self.memory.variable(_SCALE, np.float32(self.initial))

    def read(self) -> Tensor:
        return self.memory.read(_SCALE, np.float32(self.initial))

    def update(self, overflow: Tensor) -> None:
        scale = self.read()
        streak = self.memory.read(_STREAK, np.int64(0)) + 1
        grow = streak >= self.growth_steps
        scale = tf.where(overflow, scale / 2, tf.where(grow, scale * 2, scale))
        self.memory.write(_SCALE, tf.clip_by_value(scale, 2.0**-100, 2.0**100))
        self.memory.write(_STREAK, tf.where(overflow | grow, tf.zeros_like(streak), streak))
