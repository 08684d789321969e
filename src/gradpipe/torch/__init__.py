"""gradpipe for PyTorch."""

from .._checks import optional_import

optional_import("torch", "torch", "gradpipe.torch")

from .checkpoints import Checkpoints  # noqa: E402
from .features import DynamicEmbeddingCollection, DynamicFeatures  # noqa: E402
from .layers import DynamicEmbedding, DynamicEmbeddingBag  # noqa: E402
from .optimizer import Optimizer  # noqa: E402
from .sharded import ShardedTable  # noqa: E402
from .sparse_adam import SparseAdam  # noqa: E402
from .static import to_static  # noqa: E402
from .towers import average_gradients  # noqa: E402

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
    "to_static",
]
