"""Places where TensorFlow, or Keras on it, offers no hook.

Only here does this front end read the call stack, or replace something of a framework's object.
Each function names a test that fails if the framework changes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import keras
import tensorflow as tf

from gradpipe.common.callers import called_from, frames, module_of

_SAVED_MODEL_BUILDER = "saved_model.builder_impl"


# Training


def call_after_each_step(model: keras.Model, function: Callable[[], None]) -> None:
    """Have ``fit`` call a function outside the graph, after each step from the next on.

    An optimizer cannot add a callback to a ``fit`` that is running.

    Test: test_where_keras_sees_a_gpu_and_chooses_xla
    """
    step = model.train_function
    if step is None or getattr(step, "followed_by", None) == function:
        return

    def step_and_call(iterator: object) -> object:
        logs = step(iterator)
        function()
        return logs

    step_and_call.followed_by = function  # type: ignore[attr-defined]
    model.train_function = step_and_call


def in_gradient_of_loop() -> bool:
    """Say whether the gradient of a ``tf.while_loop`` is being built, which makes slices dense.

    Test: test_a_gradient_passes_through_a_function_but_not_through_a_loop
    """
    return "WhileBodyGrad" in type(tf.compat.v1.get_default_graph()).__name__


def is_model_input(symbolic: keras.KerasTensor) -> bool:
    """Say whether it is what ``keras.Input`` gave, and not the result of an operation.

    Test: test_a_cast_that_may_change_ids_is_refused
    """
    history = getattr(symbolic, "_keras_history", None)
    return history is not None and isinstance(history.operation, keras.layers.InputLayer)


# Code that takes a table's placeholder for the matrix


def give_class(variable: tf.Variable, subclass: type) -> None:
    """Make a variable one of a subclass of its own. TensorFlow has no way to create one so.

    Test: test_graph_modes_variable_refuses_too
    """
    variable.__class__ = subclass


def track_layers_of_sequentials() -> None:
    """Let ``tf.train.Checkpoint`` find the layers of each ``Sequential`` that is being built.

    It finds them only through the model's graph, which a model of float inputs has to give up.
    Keras does not tell a layer which model holds it.

    Test: test_a_sequential_model_needs_no_input_layer
    """
    for frame in frames():
        model = frame.f_locals.get("self") if frame.f_code.co_name == "build" else None
        if isinstance(model, keras.Sequential):
            for number, layer in enumerate(model.layers):
                model._track_trackable(layer, f"layer_{number}", overwrite=True)


def checkpoint_is_collecting_slots() -> bool:
    """Say whether ``tf.train.Checkpoint`` is asking a graph-mode optimizer for its slots.

    It calls ``get_slot`` exactly as a user does, and fails on anything but a variable or None.

    Test: test_an_object_checkpoint_passes_over_a_tables_slots
    """
    return called_from("checkpoint.util", depth=7)


def saver_is_building_restore() -> bool:
    """Say whether a ``Saver`` wants a key to restore, and not to save. It asks both alike.

    Test: test_a_saver_covers_a_layers_table_and_refuses_a_checkpoint_without_one
    """
    return any(frame.f_code.co_name in ("bulk_restore", "restore_op") for frame in frames())


# Exporting


def replace_export(model: keras.Model, export: Callable[..., None]) -> None:
    """Give a model another ``export``, since Keras's own takes no further endpoint.

    Test: test_an_exported_model_takes_a_request_without_masks
    """
    vars(model)["export"] = functools.partial(export, model)


def keras_is_exporting() -> bool:
    """Say whether ``model.export`` is tracing. Older releases never ask a layer what it holds.

    Test: test_a_layer_can_tell_that_keras_is_exporting
    """
    return not tf.executing_eagerly() and called_from("export.saved_model")


def graph_is_being_exported() -> bool:
    """Say whether a ``SavedModelBuilder`` is at work in any thread, since a session has its own.

    Test: test_a_graph_is_not_exported_without_its_table
    """
    for innermost in sys._current_frames().values():
        if any(module_of(frame).endswith(_SAVED_MODEL_BUILDER) for frame in frames(innermost)):
            return True
    return False


def is_converting_to_onnx() -> bool:
    """Say whether a model is being traced for ONNX. Neither Keras nor tf2onnx tells a layer.

    Test: test_keras_bags_with_offsets
    """
    if tf.executing_eagerly():
        return False
    return called_from("keras.src.export.onnx") or called_from("tf2onnx.convert")


def onnx_takes_lookup_tables() -> bool:
    """Say whether the conversion is by ``from_keras``, which alone keeps a lookup table's contents.

    Test: test_keras_strings
    """
    callers = {(module_of(frame), frame.f_code.co_name) for frame in frames()}
    return ("tf2onnx.convert", "from_keras") in callers
