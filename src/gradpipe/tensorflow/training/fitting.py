"""What ``fit`` knows and does not tell an optimizer. It is read from the running ``train_step``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gradpipe.common.callers import frames
from gradpipe.pipeline.backend import Tensor


class TrainStep(NamedTuple):
    model: keras.Model
    data: Any

    @property
    def batch_size(self) -> Tensor | None:
        first: Any = next((x for x in keras.tree.flatten(self.data) if x is not None), None)
        return tf.shape(first)[0] if tf.is_tensor(first) and first.shape.rank else None

    def call_after_each(self, function: Callable[[], None]) -> None:
        """From the next step on, outside the graph."""
        step = self.model.train_function
        if step is None or getattr(step, "followed_by", None) == function:
            return

        def followed(iterator: object) -> object:
            logs = step(iterator)
            function()
            return logs

        followed.followed_by = function  # type: ignore[attr-defined]
        self.model.train_function = followed


def running_step(optimizer: object) -> TrainStep | None:
    """The ``train_step`` of a model that was compiled with this optimizer, if it is running."""
    for frame in frames():
        code = frame.f_code
        if code.co_name.endswith("train_step") and code.co_argcount > 1:
            model, data = map(frame.f_locals.get, code.co_varnames[:2])
            if isinstance(model, keras.Model) and getattr(model, "optimizer", None) is optimizer:
                return TrainStep(model, data)
    return None
