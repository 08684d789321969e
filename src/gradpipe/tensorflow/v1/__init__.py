"""gradpipe in graph mode, behind the interfaces of tensorpack, tfutils, Analytics Zoo and TFRA.

The optimizers follow the ``tf.compat.v1.train.Optimizer`` protocol, and ``DynamicEmbedding`` is
`gradpipe.tensorflow.DynamicEmbedding`. See ``docs/migrating.md``.
"""

from gradpipe.tensorflow.embeddings.layers import DynamicEmbedding

from . import keras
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
from .variable import (
    CuckooHashTableConfig,
    CuckooHashTableCreator,
    FileSystemSaver,
    FrequencyRestrictPolicy,
    TimestampRestrictPolicy,
    Variable,
    get_variable,
)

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
    "get_gradients_for_keras",
    "get_model_mode",
    "get_variable",
    "keras",
    "safe_embedding_lookup_sparse",
]

_INSTEAD = {
    "RedisTable": "Use DynamicEmbedding(dim, table=gp.RedisTable(...)).",
    "Hkv": "Keras keeps rows on the host. Leave kv_creator out, and bound them with restrict().",
    "shadow_ops": "Use embedding_lookup, which also works eagerly.",
    "warm_start": "Use variable.table.restore(path).",
    "WarmStart": "Use variable.table.restore(path).",
}


def __getattr__(name: str) -> object:
    """Say what to use in place of a name of TFRA's that has no counterpart here."""
    remedy = ""
    for prefix, advice in _INSTEAD.items():
        if name.startswith(prefix):
            remedy = advice
    raise AttributeError(f"{__name__} has no {name}. {remedy} See docs/migrating.md.")
