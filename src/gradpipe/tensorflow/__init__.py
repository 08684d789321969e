"""gradpipe for Keras 3 on TensorFlow. Graph-mode programs use `gradpipe.tensorflow.v1`."""

from gradpipe.common.checks import optional_import

optional_import("tensorflow", "tensorflow", "gradpipe.tensorflow")
if optional_import("keras", "tensorflow", "gradpipe.tensorflow").backend.backend() != "tensorflow":
    raise ImportError(
        "gradpipe.tensorflow needs Keras to run on TensorFlow, but it uses another backend. "
        "Set KERAS_BACKEND=tensorflow."
    )

from .distributed.sharded import ShardedTable  # noqa: E402
from .embeddings.converted import convert  # noqa: E402
from .embeddings.features import DynamicEmbeddingCollection, DynamicFeatures  # noqa: E402
from .embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag  # noqa: E402
from .export.static import to_static  # noqa: E402
from .saving.checkpoints import CheckpointCallback, Checkpoints  # noqa: E402
from .training.optimizer import Optimizer  # noqa: E402
from .training.pairs import average_gradients  # noqa: E402
from .training.sparse_adam import SparseAdam  # noqa: E402

__all__ = [
    "CheckpointCallback",
    "Checkpoints",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "DynamicEmbeddingCollection",
    "DynamicFeatures",
    "Optimizer",
    "ShardedTable",
    "SparseAdam",
    "average_gradients",
    "convert",
    "to_static",
]
