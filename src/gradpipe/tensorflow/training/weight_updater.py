"""Training stock weights with one Keras optimizer: whole, or with ``lazy`` row by row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import keras
import tensorflow as tf

from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.keras_base.common import is_embedding
from gradpipe.keras_base.placeholder import Refused
from gradpipe.keras_base.training.row_stepper import RowSteppers
from gradpipe.keras_base.training.stock_settings import check_lazy, slots_of, without_clips
from gradpipe.pipeline.backend import Parameter
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.tensorflow.distributed.workers import on_each_replica
from gradpipe.tensorflow.graph import Tensor, Variable

from .backend import TensorFlowBackend
from .pairs import native
from .sparse_adam import SparseAdam, warn_dense
from .variables import assign_to_copies, copies, get_rows, raw, set_rows


class WeightUpdater:
    """Steps the weights among ``parameters``, which are all that the optimizer was built for.

    Args:
        is_clipped: Whether its gradients have had the optimizer's own clipping already.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        parameters: Sequence[Parameter],
        steppers: RowSteppers,
        lazy: bool,
        is_clipped: bool,
    ) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._steppers = steppers
        self._lazy = lazy and not isinstance(optimizer, SparseAdam)  # That is lazy by itself.
        self._is_clipped = is_clipped

    def prepare(
        self,
        entries: Sequence[Entry],
        missing: Sequence[Parameter],
        rate: Tensor,
        ops: TensorFlowBackend,
    ) -> Callable[[], None]:
        """Refuse what cannot be applied, and return the function that applies these gradients."""
        lazy = [entry for entry in entries if self._is_lazy(entry)]
        dense = [entry for entry in entries if entry not in lazy]
        for entry in lazy:
            check_lazy(self._optimizer, entry.parameter, self._steppers.refusal)
        if lazy and not dense and self._optimizer.use_ema:
            raise Refused(
                "use_ema keeps no average in a step that updates only lazy rows. Pass lazy=False."
            )
        apply_factors(entries, ops)
        return partial(self._step, lazy, dense, missing, rate, ops)

    def _is_lazy(self, entry: Entry) -> bool:
        if not self._lazy:
            return False
        of_embedding = is_embedding(entry.parameter.native)
        if entry.ids is None and of_embedding and entry.present is True:
            warn_dense(entry.parameter.name)
        return entry.ids is not None and (entry.present is True or of_embedding)

    def _step(
        self,
        lazy: Sequence[Entry],
        dense: Sequence[Entry],
        missing: Sequence[Parameter],
        rate: Tensor,
        ops: TensorFlowBackend,
    ) -> None:
        next_scalars = None
        for entry in lazy:
            next_scalars = self._step_rows(entry, rate)
        certain = [entry for entry in dense if entry.present is True]
        uncertain = [entry for entry in dense if entry.present is not True]

        def step_certain() -> None:
            if certain:
                self._step_whole(certain, missing)
            else:
                self._count_step(next_scalars)

        if uncertain:
            any_is_there = tf.reduce_any([entry.present for entry in uncertain])
            ops.branch(any_is_there, partial(self._step_and_undo, certain, uncertain), step_certain)
        else:
            step_certain()

    def _step_whole(self, entries: Sequence[Entry], missing: Sequence[Parameter]) -> None:
        """Let the optimizer step these. It is told of the missing ones, as without the wrapper."""
        grads = [native(entry) for entry in entries]
        variables = [entry.parameter.native for entry in entries]
        given = {entry.parameter for entry in entries}
        for parameter in missing:
            if parameter not in given and parameter.store is None:
                grads.append(None)
                variables.append(parameter.native)
        with without_clips(self._optimizer) if self._is_clipped else contextlib.nullcontext():
            on_each_replica(partial(self._optimizer.apply, grads, variables))

    def _step_and_undo(self, certain: Sequence[Entry], uncertain: Sequence[Entry]) -> None:
        """Step all, and then put back those that turn out to have had no gradient."""
        kept = []
        for entry in uncertain:
            for variable in (entry.parameter.native, *self._slots_of(entry.parameter)):
                kept.append((entry.present, variable, tf.identity(raw(variable))))
        self._step_whole([*certain, *uncertain], ())
        for present, variable, before in kept:
            assign_to_copies(variable, tf.where(present, raw(variable), before))

    def _count_step(self, next_scalars: Tensor | None) -> None:
        """Advance an optimizer that has had no whole weight to step."""
        if next_scalars is None:
            counter = keras_quirks.call_counter(self._optimizer)
            assign_to_copies(counter, raw(counter) + 1)
            return
        for number, variable in enumerate(self._scalars()):
            assign_to_copies(variable, next_scalars[number])

    def _step_rows(self, entry: Entry, rate: Tensor) -> Tensor:
        """Update a stock embedding's touched rows, and return the optimizer's next scalars."""
        parameter = entry.parameter
        stepper = self._steppers.stepper(parameter)
        slots = self._slots_of(parameter)
        scalars = self._scalars()
        if len(slots) != len(stepper.slots) or len(scalars) != len(stepper.scalars):
            raise TypeError(
                f"The state that {type(self._optimizer).__name__} keeps for {parameter.name} "
                "cannot be found. Create it with add_variable_from_reference, or pass lazy=False."
            )
        variables = [parameter.native, *slots]
        before = tf.stack([tf.cast(raw(variable), tf.float64) for variable in scalars])
        rows = [get_rows(variable, entry.ids) for variable in variables]
        rows, after = stepper.step(rows, tf.cast(entry.value, parameter.dtype), before, rate)
        for variable, new_rows in zip(variables, rows, strict=True):
            for copy in copies(variable):
                set_rows(copy, entry.ids, new_rows)
        return after

    def _slots_of(self, parameter: Parameter) -> list[Variable]:
        weights = [other.native for other in self._parameters]
        return slots_of(self._optimizer, weights, self._parameters.index(parameter))

    def _scalars(self) -> list[Variable]:
        """Find the optimizer's variables that belong to no parameter, but for its rate."""
        slot_ids: set[int] = set()
        for parameter in self._parameters:
            if not parameter.shape:
                slot_ids.update(id(slot) for slot in self._slots_of(parameter))
        scalars = [variable for variable in self._optimizer.variables if not len(variable.shape)]
        return [v for v in scalars if id(v) not in slot_ids and v.name != "learning_rate"]
