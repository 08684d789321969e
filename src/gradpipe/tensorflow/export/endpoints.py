"""Exporting a static model with a second endpoint, for requests that have no blanks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from gradpipe.tensorflow.embeddings.reading import MISSING
from gradpipe.tensorflow.graph import Tensor

_NOT_IN_A_SIGNATURE = re.compile(r"^[_>-]|[^A-Za-z0-9_.>-]")


def export(
    model: keras.Model,
    filepath: Any,
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Any = None,
    **options: Any,
) -> None:
    """Do what ``keras.Model.export`` does, and add ``serve_without_masks`` if there are masks."""
    signature = input_signature
    if signature is None and isinstance(model, keras.Function):
        signature = [keras.tree.map_structure(_dense_spec, model.input)]
    first = signature[0] if signature else None
    names = list(first) if isinstance(first, Mapping) else []
    masked = [name for name in names if f"{name}{MISSING}" in names]
    # Keras misses the lookup tables of a subclassed model that takes a dict.
    is_subclass_of_dict = names and not isinstance(model, keras.Function)
    if format != "tf_saved_model" or not (masked or is_subclass_of_dict):
        type(model).export(model, filepath, format, verbose, input_signature, **options)
        return

    def serve_without_masks(given: Mapping[str, Tensor], *others: Any) -> Any:
        masks = {name + MISSING: tf.zeros_like(given[name], tf.bool) for name in masked}
        return model({**given, **masks}, *others)

    masks = {name + MISSING for name in masked}
    without_masks = {name: signature[0][name] for name in names if name not in masks}
    archive = keras.export.ExportArchive()
    archive.track_and_add_endpoint("serve", model, signature, **options)
    for layer in model._flatten_layers():
        if getattr(layer, "static_rows", None) is not None:
            archive.track(layer.static_rows)
    if masked:
        archive.add_endpoint(
            "serve_without_masks", serve_without_masks, [without_masks, *signature[1:]], **options
        )
    archive.write_out(filepath, verbose=verbose is not False)


def _dense_spec(symbolic: keras.KerasTensor) -> tf.TensorSpec:
    """Describe an input. What a signature's names cannot hold is spelled by its code point."""
    name = _NOT_IN_A_SIGNATURE.sub(lambda found: f"x{ord(found[0]):X}_", symbolic.name)
    return tf.TensorSpec((None, *symbolic.shape[1:]), symbolic.dtype, name)
