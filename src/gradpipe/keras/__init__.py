"""gradpipe for Keras 3, on TensorFlow, JAX or PyTorch. On the first it is `gradpipe.tensorflow`."""

from typing import TYPE_CHECKING

from gradpipe.common.checks import optional_import

if TYPE_CHECKING or optional_import("keras", "keras", __name__).backend.backend() == "tensorflow":
    from gradpipe.tensorflow import (
        CheckpointCallback,
        Checkpoints,
        DynamicEmbedding,
        DynamicEmbeddingBag,
        DynamicEmbeddingCollection,
        DynamicFeatures,
        Optimizer,
        SparseAdam,
        average_gradients,
        convert,
        to_static,
    )
else:
    from .checkpoints import CheckpointCallback, Checkpoints
    from .layers.converted import convert
    from .layers.embeddings import DynamicEmbedding, DynamicEmbeddingBag
    from .layers.features import DynamicEmbeddingCollection, DynamicFeatures
    from .layers.static import to_static
    from .training.optimizer import Optimizer, average_gradients
    from .training.sparse_adam import SparseAdam

__all__ = [
    "CheckpointCallback",
    "Checkpoints",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "DynamicEmbeddingCollection",
    "DynamicFeatures",
    "Optimizer",
    "SparseAdam",
    "average_gradients",
    "convert",
    "to_static",
]
