"""gradpipe for plain JAX and Flax, with Optax. Rows are looked up and updated outside ``jit``."""

from gradpipe.common.checks import optional_import

optional_import("jax", "jax", __name__)
optional_import("optax", "jax", __name__)

from .checkpoints import Checkpoints  # noqa: E402
from .features import DynamicFeatures, Lookup  # noqa: E402
from .optimizer import Optimizer  # noqa: E402
from .transformation import transform  # noqa: E402

__all__ = ["Checkpoints", "DynamicFeatures", "Lookup", "Optimizer", "transform"]
