"""Dynamic loss scaling, by the rule of Keras's ``LossScaleOptimizer``."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradpipe.keras_base.common import Tensor
from gradpipe.pipeline.backend import Memory, Ops

SCALE = "loss_scale/scale"
_STREAK = "loss_scale/streak"


@dataclass
class LossScale:
    """Halves after an overflow, and doubles after ``growth_steps`` micro-batches without one."""

    memory: Memory
    enabled: bool | None = None  # None: decided by the dtype policy.
    initial: float = 2.0**15
    growth_steps: int = 2000
    used: bool = False  # Gradients are unscaled only if a loss has been scaled.

    def read(self) -> Tensor:
        return self.memory.read(SCALE, np.float32(self.initial))

    def update(self, overflow: Tensor, ops: Ops) -> None:
        scale = self.read()
        streak = self.memory.read(_STREAK, np.int64(0)) + 1
        grow = streak >= self.growth_steps
        scale = ops.where(overflow, scale / 2, ops.where(grow, scale * 2, scale))
        self.memory.write(SCALE, ops.minimum(ops.maximum(scale, 2.0**-100), 2.0**100))
        self.memory.write(_STREAK, ops.where(overflow | grow, streak * 0, streak))
