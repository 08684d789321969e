"""gradpipe in graph mode, behind the interfaces of tensorpack, tfutils, Analytics Zoo and TFRA.

The optimizers follow the ``tf.compat.v1.train.Optimizer`` protocol, and ``DynamicEmbedding`` is
`gradpipe.tensorflow.DynamicEmbedding`. See ``docs/migrating.md``.
"""

from gradpipe.tensorflow.embeddings.layers import DynamicEmbedding

from . import keras, shadow_ops
from .absent import IN_PACKAGE, no_such
from .creators import CuckooHashTableConfig, CuckooHashTableCreator, FileSystemSaver
from .embedding import DynamicEmbeddingOptimizer
from .lookups import (
    ModelMode,
    embedding_lookup,
    embedding_lookup_sparse,
    embedding_lookup_unique,
    enable_inference_mode,
    enable_train_mode,
    get_model_mode,
    safe_embedding_lookup_sparse,
)
from .minibatches import ClipOptimizer, MinibatchOptimizer
from .optimizers import (
    AccumGradOptimizer,
    PostProcessOptimizer,
    VariableAssignmentOptimizer,
    apply_grad_processors,
)
from .policies import FrequencyRestrictPolicy, RestrictPolicy, TimestampRestrictPolicy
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
from .serving.frozen import export_frozen
from .variable import Variable, get_variable, trainable_wrapper_filter

__all__ = [
    "AccumGradOptimizer",
    "CheckGradient",
    "ClipOptimizer",
    "CuckooHashTableConfig",
    "CuckooHashTableCreator",
    "DynamicEmbedding",
    "DynamicEmbeddingOptimizer",
    "FileSystemSaver",
    "FilterNoneGrad",
    "FrequencyRestrictPolicy",
    "GlobalNormClip",
    "GradientProcessor",
    "MapGradient",
    "MinibatchOptimizer",
    "ModelMode",
    "PostProcessOptimizer",
    "PrintGradient",
    "RestrictPolicy",
    "ScaleGradient",
    "SummaryGradient",
    "TimestampRestrictPolicy",
    "Variable",
    "VariableAssignmentOptimizer",
    "ZooOptimizer",
    "apply_grad_processors",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "embedding_lookup_unique",
    "enable_inference_mode",
    "enable_train_mode",
    "export_frozen",
    "get_gradients_for_keras",
    "get_model_mode",
    "get_variable",
    "keras",
    "safe_embedding_lookup_sparse",
    "shadow_ops",
    "trainable_wrapper_filter",
]


def __getattr__(name: str) -> object:
    raise no_such(__name__, name, IN_PACKAGE)
