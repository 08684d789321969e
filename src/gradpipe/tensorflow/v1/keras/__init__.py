"""TFRA's Keras layers."""

from gradpipe.tensorflow.v1.absent import IN_KERAS, no_such

from . import layers

__all__ = ["layers"]


def __getattr__(name: str) -> object:
    raise no_such(__name__, name, IN_KERAS)
