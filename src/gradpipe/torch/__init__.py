"""gradpipe for PyTorch."""

from gradpipe.common.checks import optional_import

optional_import("torch", "torch", "gradpipe.torch")

from .distributed.sharded import ShardedTable  # noqa: E402
from .distributed.towers import average_gradients  # noqa: E402
from .embeddings.converted import convert  # noqa: E402
from .embeddings.features import DynamicEmbeddingCollection, DynamicFeatures  # noqa: E402
from .embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag  # noqa: E402
from .embeddings.records import collate  # noqa: E402
from .export.static import to_static  # noqa: E402
from .saving.checkpoints import Checkpoints  # noqa: E402
from .training.optimizer import Optimizer  # noqa: E402
from .training.sparse_adam import SparseAdam  # noqa: E402

__all__ = [
    "Checkpoints",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "DynamicEmbeddingCollection",
    "DynamicFeatures",
    "Optimizer",
    "ShardedTable",
    "SparseAdam",
    "average_gradients",
    "collate",
    "convert",
    "to_static",
]
