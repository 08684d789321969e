"""Places where Keras offers no hook, on any back end.

Each function names a test that fails if Keras changes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import keras

from gradpipe.common.callers import called_from, frames, module_of
from gradpipe.keras_base.common import Variable
from gradpipe.saving.loader.gate import Gate, GuardedMethod

_STATELESS = keras.backend.backend() == "jax"  # Its train_step takes a state before the data.


def call_counter(optimizer: keras.optimizers.Optimizer) -> Variable:
    """Return the variable that counts an optimizer's calls. ``iterations`` is derived from it.

    Test: test_the_call_counter_counts_calls_and_not_updates
    """
    return optimizer._iterations


def weight_decay_of(optimizer: keras.optimizers.Optimizer, variable: Variable) -> float:
    """Return an optimizer's weight decay for one variable, which it may have excluded.

    Test: test_what_is_excluded_from_weight_decay_does_not_decay
    """
    decay = getattr(optimizer, "weight_decay", None)
    return decay if decay and optimizer._use_weight_decay(variable) else 0.0


def exclude_alike(
    optimizer: keras.optimizers.Optimizer, variable: Variable, stand_in: Variable
) -> None:
    """Exclude a stand-in from weight decay if the variable that it stands for is listed as such.

    Test: test_a_table_can_be_excluded_from_weight_decay
    """
    listed: set[object] = getattr(optimizer, "_exclude_from_weight_decay", set())
    if optimizer._var_key(variable) in listed:
        listed.add(optimizer._var_key(stand_in))


def stock_class(optimizer: keras.optimizers.Optimizer) -> type:
    """Give the class that an optimizer was made as. On PyTorch, Keras puts a subclass in its place.

    Test: test_tables_train_as_dense_matrices_do
    """
    kind = type(optimizer)
    return (
        getattr(keras.optimizers, kind.__name__, kind)
        if kind.__module__.startswith("keras.")
        else kind
    )


def member_for(optimizer: keras.optimizers.Optimizer, variable: Variable) -> Any:
    """Return the member of a ``MultiOptimizer`` that trains a variable, or any other as it is.

    Test: test_a_multi_optimizer_inside_the_wrapper
    """
    choose = getattr(optimizer, "_optimizer_map", None)
    return optimizer if choose is None else choose(variable)


class TrainStep(NamedTuple):
    """The arguments of a model's ``train_step``, which ``fit`` does not tell an optimizer."""

    model: keras.Model
    data: Any


def running_train_step(optimizer: object) -> TrainStep | None:
    """Find the ``train_step`` of a model that was compiled with this optimizer, if it is running.

    Test: test_fit_weighs_a_short_batch_by_its_size
    """
    for frame in frames():
        code = frame.f_code
        if code.co_name.endswith("train_step") and code.co_argcount > 1:
            model = frame.f_locals.get(code.co_varnames[0])
            data = frame.f_locals.get(code.co_varnames[code.co_argcount - 1 if _STATELESS else 1])
            if isinstance(model, keras.Model) and getattr(model, "optimizer", None) is optimizer:
                return TrainStep(model, data)
    return None


def remake_layer(layer: keras.Layer, kind: type, *arguments: Any, **options: Any) -> None:
    """Make a layer one of another class, in its place in all graphs and lists that have it.

    Keras has no way to replace a layer inside a subclassed model.

    Test: test_every_form_of_keras_model_converts
    """
    kept = {
        name: vars(layer)[name] for name in ("_inbound_nodes", "_outbound_nodes", "_parent_path")
    }
    vars(layer).clear()
    object.__setattr__(layer, "__class__", kind)
    kind.__init__(layer, *arguments, **options)  # type: ignore[misc]
    vars(layer).update(kept)


def tensorboard_is_reading() -> bool:
    """Say whether the ``TensorBoard`` callback is calling. It cannot leave a weight out.

    Test: test_tensorboard_takes_an_empty_table
    """
    return called_from("callbacks.tensorboard")


def h5_format_is_reading() -> bool:
    """Say whether a legacy ``.h5`` file is being written or read, by Keras 3 or by Keras 2.

    That format calls no method of a layer, and only reads its weights.

    Test: test_the_legacy_h5_format_is_refused_by_name
    """
    return called_from("legacy_h5_format") or called_from("hdf5_format")


def guard_calls(model: keras.Layer, gate: Gate) -> None:
    """Make a model's calls and predictions hold a gate open. Keras has no hook around those.

    Test: test_each_call_sees_one_version
    """
    for name in ("call", "predict", "predict_on_batch"):
        if hasattr(model, name) and not isinstance(vars(model).get(name), GuardedMethod):
            vars(model)[name] = GuardedMethod(model, name, gate)


def set_first_epoch(model: keras.Model, epoch: int | None) -> None:
    """Tell a ``fit`` that has begun which epoch to start with, as ``BackupAndRestore`` does.

    Test: test_keras_runs_the_epochs_that_are_left
    """
    model._initial_epoch = epoch


def model_is_being_copied() -> bool:
    """Tell a copy of a model from a save, which Keras makes through the same calls.

    Test: test_a_copy_is_refused_and_a_pickle_shares_the_rows
    """
    return any(module_of(frame) in ("copy", "keras.src.models.cloning") for frame in frames())
