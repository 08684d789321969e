"""Versions of a Keras model on JAX and PyTorch."""

from __future__ import annotations

from gradpipe.common.saved import Arrays
from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras_base.saving.checkpoints import BaseCheckpointCallback, KerasCheckpoints
from gradpipe.keras_base.saving.subject import KerasSubject


class _Subject(KerasSubject):
    def sections(self) -> dict[str, Arrays]:
        BACKEND.finish()
        return super().sections()


class Checkpoints(KerasCheckpoints):
    """As `gradpipe.tensorflow.Checkpoints`. A version that one back end has saved opens on all."""

    subject_class = _Subject


class CheckpointCallback(BaseCheckpointCallback):
    """As `gradpipe.tensorflow.CheckpointCallback`."""

    checkpoints_class = Checkpoints
