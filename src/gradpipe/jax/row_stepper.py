"""Running an element-wise Optax transformation, unmodified, on gathered rows and their state."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy import ndarray

from gradpipe.jax.trees import PyTree, named_leaves
from gradpipe.pipeline.host import tables as host_tables
from gradpipe.pipeline.host.jobs import Job, RowState, block_rows, couples_rows


class RowStepper:
    """Its state for a block of rows has slots, which a table keeps, and scalars.

    The scalars are those of the dense weights' state. So a table follows the same schedule, and any
    hyperparameter that has been set there.

    Attributes:
        refusal: Why the transformation cannot work on rows, if it cannot.
    """

    def __init__(self, inner: optax.GradientTransformationExtraArgs, dim: int) -> None:
        self._inner = inner
        self._step = jax.jit(self._step_block)
        try:
            self.refusal = self._try_out(dim)
        except Exception as error:
            self.refusal = f"it cannot take a plain step on one matrix ({error})"

    def _try_out(self, dim: int) -> str | None:
        rng = np.random.default_rng(0)
        rows = rng.normal(size=(block_rows([dim]), dim)).astype(np.float32)
        state = self._inner.init(jnp.asarray(rows))
        self._structure = jax.tree.structure(state)
        self._is_slot = []
        first_values: dict[str, float | None] = {}
        scalars = []
        for name, leaf in named_leaves(state).items():
            value = np.asarray(leaf)
            self._is_slot.append(value.shape == rows.shape)
            if not value.shape:
                scalars.append(leaf)
            elif value.shape == rows.shape and (value == value.flat[0]).all():
                first_values[_slot_name(name)] = float(value.flat[0])
            elif np.array_equal(value, rows):
                first_values[_slot_name(name)] = None
            else:
                return f"its state {name!r} is neither a number nor one for each element"
        self._state = RowState("optax", first_values, [0])
        for size in (1.0, 1e6):  # A clip shows only on large gradients, and a trust ratio on small.
            if couples_rows(
                partial(self._scaled_step, size), rows.shape, first_values.values(), scalars, rng
            ):
                return "its update of one row depends on the other rows. List a clip as a processor"
        return None

    def _scaled_step(
        self, size: float, columns: list[ndarray], grads: ndarray, scalars: Any
    ) -> Any:
        return self._step(columns, np.concatenate([grads[:1], grads[1:] * size]), scalars)

    def _step_block(self, columns: list[Any], grads: Any, scalars: list[Any]) -> Any:
        rows, *slots = columns
        sources = {True: iter(slots), False: iter(scalars)}
        state = self._structure.unflatten([next(sources[is_slot]) for is_slot in self._is_slot])
        updates, state = self._inner.update(grads, state, rows)
        leaves = list(zip(jax.tree.leaves(state), self._is_slot, strict=True))
        columns = [
            optax.apply_updates(rows, updates),
            *(leaf for leaf, is_slot in leaves if is_slot),
        ]
        return columns, [leaf for leaf, is_slot in leaves if not is_slot]

    def on_rows(self, dense_state: PyTree) -> host_tables.OnRows:
        """Describe the step that goes with this state of the dense weights."""
        parts = zip(self._structure.flatten_up_to(dense_state), self._is_slot, strict=True)
        scalars = [part for part, is_slot in parts if not is_slot]

        def step(job: Job) -> ndarray:
            job.step(self._step, scalars)
            return job.scalars

        return host_tables.OnRows(self._state, step)


def _slot_name(path: str) -> str:
    return "optax_" + re.sub(r"\W", "_", path)
