import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
from hypothesis import settings

if os.environ.get("DISABLE_V2_BEHAVIOR"):
    import tensorflow as tf

    tf.compat.v1.disable_v2_behavior()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["torch", "eager", "traced"])
def front(request):
    """PyTorch, and TensorFlow both eagerly and in tf.function."""
    return request.param


@pytest.fixture(params=["torch", "traced"])
def framework(request):
    return request.param
