"""One pipeline for a pytree of dense gradients and the tables' rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradpipe.common import checks
from gradpipe.common.saved import Arrays, decode_json, encode_json, reading
from gradpipe.common.signals import held
from gradpipe.jax.features import DynamicFeatures, Lookup, stores_of
from gradpipe.jax.row_stepper import RowStepper
from gradpipe.jax.trees import PyTree, check_one_device, describe, kept_where, refuse_trace
from gradpipe.optim.plan import run_update
from gradpipe.pipeline import dispatch
from gradpipe.pipeline.backend import Backend, Parameter, sum_type
from gradpipe.pipeline.entries import Entry, TableGradients, apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.host import tables as host_tables
from gradpipe.pipeline.host.backend import HostBackend, dense_entries, dense_entry
from gradpipe.pipeline.ledger import Step
from gradpipe.pipeline.memory import DictMemory
from gradpipe.pipeline.numpy_backend import NUMPY
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.pipeline.stages import check_processors
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.trainers import Trainer

_REMEDY = "Look its rows up with training=True, or leave that lookup out of the step."
_TINY = 1e-30  # XLA flushes denormal float32 to zero, so smaller factors are applied on the host.


class Optimizer:
    """Runs gradient processors before an Optax transformation, and lets it train tables.

    A table follows its ``rule``, or else the transformation itself, run on the rows of the batch.
    Tables and the processors' state change in place, and `Checkpoints` saves them.

    Args:
        inner: Any Optax transformation. To train a table, it must be element-wise.
        processors: They run in this order, on NumPy arrays. A weight is named by its path, as
            ``params/Dense_0/kernel``, and a table by its field.
        features: The `DynamicFeatures` to train, or a list of them.

    Example:
        >>> features = gj.DynamicFeatures({"user": gp.Field(2, initializer=0.0)})
        >>> optimizer = gj.Optimizer(optax.sgd(1.0), [gp.GlobalNormClip(2.5)], features=features)
        >>> params = {"weights": jnp.array([3.0, 4.0])}
        >>> state = optimizer.init(params)
        >>> x, lookup = features.lookup({"user": ["ann"]})
        >>> loss = lambda params, x: jnp.sum(x @ params["weights"])
        >>> grads, x_grad = jax.jit(jax.grad(loss, (0, 1)))(params, x)
        >>> params, state = optimizer.step(params, state, grads, {lookup: x_grad})
        >>> features.tables["user"].lookup("ann").tolist()
        [-1.5, -2.0]
    """

    def __init__(
        self,
        inner: optax.GradientTransformation,
        processors: Iterable[GradientProcessor] = (),
        *,
        features: DynamicFeatures | Sequence[DynamicFeatures] | None = None,
    ) -> None:
        if not (hasattr(inner, "init") and hasattr(inner, "update")):
            raise TypeError(
                f"inner is {inner!r}. Pass an Optax transformation, such as optax.adam(1e-3)."
            )
        self._inner = optax.with_extra_args_support(inner)
        self._pipeline = Pipeline(processors, DictMemory())
        self._stores = stores_of(features)
        self._trainer = Trainer()
        self._steppers: dict[int, RowStepper] = {}
        self._structure: Any = None
        self._dense: list[Parameter] = []
        self._tables: dict[Store, Parameter] = {}
        self._update = jax.jit(partial(update_where, self._inner))

    @property
    def processors(self) -> list[GradientProcessor]:
        """The processors, in order. The list may be changed between updates."""
        return self._pipeline.processors

    @processors.setter
    def processors(self, processors: Iterable[GradientProcessor]) -> None:
        self._pipeline.processors = check_processors(processors)

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        return self._pipeline.ledger.updates

    @property
    def last_step(self) -> Step:
        """What the last `step` or `flush` did."""
        return self._pipeline.ledger.last_step

    def health(self) -> Health:
        """Each parameter's gradient size, clips and skips, with what looks wrong."""
        return self._pipeline.health()

    def init(self, params: PyTree) -> optax.OptState:
        """The transformation's first state. It refuses one that cannot train the tables."""
        refuse_trace("init", params)
        dense = describe(params)
        tables: dict[Store, Parameter] = {}
        for name, store in self._stores.items():
            if store not in tables:
                index = len(dense) + len(tables)
                tables[store] = Parameter(name, name, index, None, (0, store.dim), "float32", store)
        for table in tables.values():
            dispatch.check_trainable(table, self._inner, None, partial(self._refusal, table))
        self._structure = jax.tree.structure(params)
        self._dense = dense
        self._tables = tables
        self._parameters = [*dense, *tables.values()]
        self._bind()
        return self._inner.init(params)

    def _refusal(self, table: Parameter) -> str | None:
        dim = table.table.dim
        if dim not in self._steppers:
            self._steppers[dim] = RowStepper(self._inner, dim)
        return self._steppers[dim].refusal

    def _bind(self) -> None:
        if self._structure is None:
            raise RuntimeError(
                "The optimizer does not know its weights yet. Call init(params) first."
            )
        self._pipeline.bind(self._parameters, [parameter.name for parameter in self._parameters])

    def step(
        self,
        params: PyTree,
        state: optax.OptState,
        grads: PyTree,
        table_grads: Mapping[Lookup, PyTree] | None = None,
        *,
        weight: float = 1,
    ) -> tuple[PyTree, optax.OptState]:
        """Run the processors, and update unless one of them holds or skips the step.

        Args:
            grads: As ``params``. A leaf may be None.
            table_grads: For each lookup, the gradient with respect to the rows that it gave.
            weight: The number of examples or tokens that the gradients' mean loss is over.

        Returns:
            The next ``params`` and ``state``.
        """
        refuse_trace("step", (params, grads, list((table_grads or {}).values())))
        check_one_device((params, grads))
        weight = np.asarray(weight).item()
        checks.number("weight", weight, 0)

        def take_step(run: Run) -> None:
            gradients = self._gradients(grads, table_grads or {}, run.ops)
            run.step([MicroBatch(gradients, float(weight))])

        return self._run(params, state, take_step)

    def flush(self, params: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        """Apply a partly filled accumulation window."""
        refuse_trace("flush", params)
        return self._run(params, state, Run.flush)

    def _gradients(
        self, grads: PyTree, table_grads: Mapping[Lookup, PyTree], ops: Backend
    ) -> Gradients:
        parts: list[Entry | TableGradients] = []
        for parameter, grad in zip(self._dense, self._structure.flatten_up_to(grads), strict=True):
            if grad is not None:
                parts.append(dense_entry(parameter, np.asarray(grad)))
        shares = [share for lookup, grad in table_grads.items() for share in lookup.shares(grad)]
        if not all(store in self._tables for share in shares for store in share.call.group.stores):
            raise RuntimeError(
                "A lookup is of features that this optimizer was not given, so they would never be "
                "trained. Pass them as features=, or leave that lookup out of the step."
            )
        parts += host_tables.sum_shares(shares, self._tables, _REMEDY, ops)
        given = {parameter for part in parts for parameter in part.parameters}
        return Gradients(parts, [p for p in self._parameters if p not in given], ops)

    def _run(
        self, params: PyTree, state: optax.OptState, action: Callable[[Run], None]
    ) -> tuple[PyTree, optax.OptState]:
        self._bind()
        weights = self._structure.flatten_up_to(params)
        ops = HostBackend(lambda parameter: np.asarray(weights[parameter.index]))
        results = [(params, state)]

        def apply(grads: Gradients) -> None:
            parts = host_tables.table_parts(grads.parts, ops)
            self._trainer.claim([store for part in parts for store in part.group.stores])
            on_rows = {dim: stepper.on_rows(state) for dim, stepper in self._steppers.items()}

            def method_for(table: Parameter) -> host_tables.OnRows | None:
                return on_rows[table.table.dim] if table.table.options.rule is None else None

            def step_weights() -> None:
                results.append(self._stepped(params, state, dense_entries(grads.parts, ops), ops))

            run_update(host_tables.prepare(parts, method_for, ops), step_weights)

        with held:
            action(Run(self._pipeline, ops, ALONE, apply))
        return results[-1]

    def _stepped(
        self, params: PyTree, state: optax.OptState, entries: Sequence[Entry], ops: Backend
    ) -> tuple[PyTree, optax.OptState]:
        factors_given: list[Any] = [entry.factor_or_one for entry in entries]
        apply_factors(list(itertools.compress(entries, np.abs(factors_given) < _TINY)), ops)
        by_index = {entry.parameter.index: entry for entry in entries}
        grads = []
        factors = np.zeros(len(self._dense), np.float32)
        for parameter in self._dense:
            entry = by_index.get(parameter.index)
            grads.append(
                entry.value if entry else np.zeros(parameter.shape, sum_type(parameter.dtype))
            )
            factors[parameter.index] = entry.factor_or_one if entry else 0
        present = np.array([parameter.index in by_index for parameter in self._dense], bool)
        return self._update(params, state, grads, factors, present)

    # For Checkpoints

    @property
    def is_holding(self) -> bool:
        """:meta private:"""
        return self._pipeline.holding

    def saved_state(self) -> Arrays:
        """:meta private:"""
        state = self._pipeline.state(NUMPY, ALONE)
        steps = {table.name: self._trainer.steps_on(store) for store, table in self._tables.items()}
        return {"table_steps": encode_json(steps)} | {key: np.array(state[key]) for key in state}

    def stage(self, arrays: Arrays) -> Callable[[], None]:
        """Check what `saved_state` gave, and return the function that loads it.

        :meta private:
        """
        self._bind()
        state = {key: np.array(array)[()] for key, array in arrays.items()}
        with reading("the optimizer's state"):
            steps = decode_json(state.pop("table_steps"))
            counts = [steps.get(table.name) for table in self._tables.values()]
        self._pipeline.check_saved(state, ALONE, NUMPY)

        def load() -> None:
            self._pipeline.memory.values = self._pipeline.load_host_state(state)  # type: ignore[attr-defined]
            self._trainer.resume(list(self._tables), counts)

        return load


def update_where(
    inner: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    grads: Sequence[Any],
    factors: Any,
    present: Any,
) -> tuple[PyTree, optax.OptState]:
    """Update, but leave a weight whose gradient is not ``present`` as it is, with its state."""
    weights, structure = jax.tree.flatten(params)
    scaled = [(grads[n] * factors[n]).astype(jnp.result_type(w)) for n, w in enumerate(weights)]
    updates, new_state = inner.update(structure.unflatten(scaled), state, params)
    stepped = optax.apply_updates(params, updates)
    return kept_where(present, params, stepped, params), kept_where(
        present, params, new_state, state
    )
