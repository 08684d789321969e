"""Places where TensorFlow, or Keras on it, offers no hook.

Only here does this front end read the call stack, or replace something of a framework's object.
Each function names a test that fails if the framework changes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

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


# Saving in graph mode


def restore_being_built() -> tuple[tf.Tensor, list[object]] | None:
    """Give the path and the objects of the restore that a ``Saver`` is building, if it is.

    It hands an object only what it has read for it, and fails on a key that is missing.

    Test: test_a_stock_checkpoint_resumes_under_every_wrapper
    """
    for frame in frames():
        if frame.f_code.co_name == "_AddRestoreOps":
            return frame.f_locals["filename_tensor"], frame.f_locals["saveables"]
    return None


def saver_is_listing() -> bool:
    """Say whether a ``Saver`` asks an object what to save. ``tf.train.Checkpoint`` asks alike.

    Test: test_every_var_list_saves_the_rows
    """
    listing = "op_list_to_dict", "saveable_objects_for_op"
    return any(frame.f_code.co_name in listing for frame in frames())


def checkpoint_being_matched() -> str | None:
    """Give the path that ``tf.train.Checkpoint`` is loading, when it asks an object for a child.

    Test: test_tfras_checkpoints_resume
    """
    for frame in frames():
        if frame.f_code.co_name == "_queue_children_for_restoration":
            return frame.f_locals["checkpoint_position"].checkpoint.save_path_string
    return None


def rewrite_meta_graphs(graph: tf.Graph, rewrite: Callable[[Any], None]) -> None:
    """Have ``rewrite`` change the copy of a graph that a ``Saver`` puts into a ``.meta`` file.

    Test: test_an_imported_graph_restores_its_variables
    """

    def as_graph_def(*args: object, **kwargs: object) -> Any:
        definition = type(graph).as_graph_def(graph, *args, **kwargs)
        if called_from("training.saver", 3) or called_from("framework.meta_graph", 3):
            rewrite(definition)
        return definition

    graph.as_graph_def = as_graph_def


def rewire(operation: tf.Operation, tensor: tf.Tensor) -> None:
    """Give an operation another first input. An import cannot map an input to its own results.

    Test: test_a_frozen_graph_serves_without_gradpipe
    """
    operation._update_input(0, tensor)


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
