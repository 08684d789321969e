import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test processes share the cores, so idle threads should sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

if os.environ.get("DISABLE_V2_BEHAVIOR"):
    import tensorflow as tf

    tf.compat.v1.disable_v2_behavior()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks through both frameworks.


@pytest.fixture(params=["torch", "eager", "traced"])
def front(request):
    """PyTorch, and TensorFlow both eagerly and in tf.function."""
    return request.param


@pytest.fixture(params=["torch", "traced"])
def framework(request):
    return request.param
