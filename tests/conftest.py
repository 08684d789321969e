import gc
import os
import weakref

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Test processes share the cores, so idle threads should sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings
from longest import mark_the_longest
from older import skip_what_is_lacking

if os.environ.get("DISABLE_V2_BEHAVIOR"):
    import tensorflow as tf

    tf.compat.v1.disable_v2_behavior()

BACKEND = os.environ["KERAS_BACKEND"]
KERAS_FRONTS = {"tensorflow": ["eager", "traced"], "jax": ["keras jit"], "torch": ["keras torch"]}[
    BACKEND
]

gc.set_threshold(50_000)  # As support/sitecustomize.py does for the programs that tests start.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before tests are chosen by their marks.
def pytest_collection_modifyitems(items):
    mark_the_longest(items)
    skip_what_is_lacking(items)
    if BACKEND != "tensorflow":
        items[:] = [item for item in items if {"keras_front", "every_front"} & {*item.fixturenames}]


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks through both frameworks.


@pytest.fixture(params=["torch", "eager", "traced"])
def front(request):
    """PyTorch, and TensorFlow both eagerly and in tf.function."""
    return request.param


@pytest.fixture(params=KERAS_FRONTS)
def keras_front(request):
    """Keras on this process's back end. `keras/test_backends.py` starts one for each other."""
    return request.param


@pytest.fixture(params=["torch", "jax", *KERAS_FRONTS] if BACKEND == "tensorflow" else KERAS_FRONTS)
def every_front(request):
    return request.param


@pytest.fixture(params=["torch", "traced"])
def framework(request):
    return request.param


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """An accelerator. Its pools have tiny pages, so that small tables span several chunks."""
    import torch
    from rig import start_lazy

    from gradpipe.torch.device import pool

    if request.param == "lazy":
        start_lazy()
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(pool, "_PAGE_FLOATS", 16)
    monkeypatch.setattr(pool, "_FEWEST_PAGES", 1)
    monkeypatch.setattr(pool, "_pools", weakref.WeakValueDictionary())
    return request.param
