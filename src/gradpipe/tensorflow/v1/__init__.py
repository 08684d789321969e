"""gradpipe in graph mode, behind the interfaces of tensorpack, tfutils, Analytics Zoo and TFRA.

The optimizers follow the ``tf.compat.v1.train.Optimizer`` protocol. See ``docs/migrating.md``.
"""

from ..layers import DynamicEmbedding
from .embedding import DynamicEmbeddingOptimizer
from .optimizers import ClipOptimizer, MinibatchOptimizer, apply_grad_processors
from .processors import (
    CheckGradient,
    FilterNoneGrad,
    GlobalNormClip,
    GradientProcessor,
    MapGradient,
    PrintGradient,
    ScaleGradient,
    SummaryGradient,
)
from .replicas import ZooOptimizer, get_gradients_for_keras

__all__ = [
    "CheckGradient",
    "ClipOptimizer",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "FilterNoneGrad",
    "GlobalNormClip",
    "GradientProcessor",
    "MapGradient",
    "MinibatchOptimizer",
    "PrintGradient",
    "ScaleGradient",
    "SummaryGradient",
    "ZooOptimizer",
    "apply_grad_processors",
    "get_gradients_for_keras",
]
