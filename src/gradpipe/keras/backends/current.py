"""The adapter of the back end that Keras runs on."""

from __future__ import annotations

import importlib
from typing import cast

import keras

from gradpipe.keras.backends.adapter import Adapter

_name = keras.backend.backend()
if _name not in ("jax", "torch"):
    raise ImportError(
        f"gradpipe.keras cannot train on Keras's {_name} back end. Set KERAS_BACKEND to "
        "tensorflow, jax or torch."
    )
BACKEND = cast(Adapter, importlib.import_module(f"gradpipe.keras.backends.on_{_name}"))
