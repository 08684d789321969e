"""Versions of a set of features and a pytree."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Arrays
from gradpipe.engine.snapshots.chunks import Change, ChangedIds
from gradpipe.jax.features import DynamicFeatures, listed_features, stores_of
from gradpipe.jax.optimizer import Optimizer
from gradpipe.jax.trees import PyTree, named_leaves, refuse_trace
from gradpipe.saving.checkpoints import BaseCheckpoints
from gradpipe.saving.loader.gate import Gate
from gradpipe.saving.loader.warm_start import WarmStart
from gradpipe.saving.names import Shape, Shapes
from gradpipe.saving.others import stateful
from gradpipe.saving.schema import Schema
from gradpipe.saving.subject import Subject, Weights
from gradpipe.tables.stores.protocol import Store


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(leaf: Any) -> ndarray:
    """Copy a leaf. A random key is saved as its bits, and a narrow float as float32."""
    array = np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    if array.dtype.kind == "V":
        return array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"A leaf is a {type(leaf).__name__}. Pass arrays and numbers, and the rest in others=."
        )
    return array


def _like(leaf: Any, array: ndarray) -> Any:
    if _is_key(leaf):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    if isinstance(leaf, jax.Array):
        return jnp.array(array, leaf.dtype)
    return np.array(array, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf)(array)


class _Subject(Subject):
    """Its ``pytree`` is set for each call."""

    def __init__(
        self, features: Any, optimizer: Optimizer | None, others: Mapping[str, Any]
    ) -> None:
        self._features = listed_features(features)
        self._stores = stores_of(features)
        self._optimizer = optimizer
        self.pytree: PyTree = None
        adapted = {name: stateful(name, other) for name, other in others.items()}
        model = self._features[0] if self._features else optimizer or self
        super().__init__(model, optimizer is not None, adapted)

    def stores(self) -> dict[str, Store]:
        return {name: store for name, store in self._stores.items() if store.local is not None}

    def _remote(self) -> dict[str, Store]:
        return {
            f"{name}:header": store for name, store in self._stores.items() if store.local is None
        }

    def schema(self) -> Schema:
        return {
            name: x for features in self._features for name, x in features.saved_schema().items()
        }

    def peers(self) -> None:
        return None

    def guard_calls(self, gate: Gate) -> None:
        for features in self._features:
            features.gate = gate

    def weight_arrays(self) -> Arrays:
        arrays = {name: _as_array(leaf) for name, leaf in named_leaves(self.pytree).items()}
        return arrays | {name: store.snapshot()["header"] for name, store in self._remote().items()}

    def weights_in(self, arrays: Arrays) -> Weights:
        return arrays

    def shape_of(self, name: str, weight: Any) -> Shape:
        return weight.shape

    def shapes(self) -> Shapes:
        shapes: dict[str, Shape] = dict.fromkeys(self._remote())
        for name, leaf in named_leaves(self.pytree).items():
            shapes[name] = np.shape(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        return shapes

    def load_weights(self, weights: Weights) -> None:
        leaves = named_leaves(self.pytree).items()
        loaded = [_like(leaf, weights[name]) if name in weights else leaf for name, leaf in leaves]
        self.pytree = jax.tree.structure(self.pytree).unflatten(loaded)
        for store, arrays in self.remote_snapshots(weights).items():
            store.restore(arrays)

    def remote_snapshots(self, weights: Weights) -> dict[Store, Arrays]:
        remote = self._remote().items()
        return {store: {"header": weights[name]} for name, store in remote if name in weights}

    def is_holding(self) -> bool:
        return self._optimizer is not None and self._optimizer.is_holding

    def optimizer_arrays(self) -> Arrays:
        assert self._optimizer is not None
        return self._optimizer.saved_state()

    def stage_optimizer(self, arrays: Arrays, weight_names: Sequence[str]) -> Change:
        assert self._optimizer is not None
        return self._optimizer.stage(arrays)


class Checkpoints:
    """Numbered versions of features, of a pytree, and of an optimizer's processors.

    A version appears whole or not at all, and shares what has not changed with those before it.
    Tables are restored in place, and the pytree is returned.

    Args:
        path: A folder, or a URL that fsspec can write to.
        features: A `DynamicFeatures`, a list of them, or None.
        optimizer: Without one, `restore` takes only what a server needs, and follows the saver.
        keep: How many versions stay. With None, all do.
        overwrite: Whether new versions may push out those of another run.
        others: More to save, by name: a dict of plain values, or a random generator of NumPy or
            Python. `restore` changes each in place.
        storage_options: For fsspec's client, such as an endpoint and keys.

    Example:
        >>> features = gj.DynamicFeatures({"user": 2})
        >>> gj.Checkpoints("runs/ctr", features).save(1, {"bias": jnp.ones(1)})
        >>> served = gj.DynamicFeatures({"user": 2})
        >>> step, tree = gj.Checkpoints("runs/ctr", served).restore({"bias": jnp.zeros(1)})
        >>> step, tree["bias"].tolist()
        (1, [1.0])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        features: DynamicFeatures | Sequence[DynamicFeatures] | None,
        optimizer: Optimizer | None = None,
        *,
        keep: int | None = 3,
        overwrite: bool = False,
        others: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not (optimizer is None or isinstance(optimizer, Optimizer)):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}. Pass a gradpipe.jax.Optimizer."
            )
        self._subject = _Subject(features, optimizer, others or {})
        self._versions = BaseCheckpoints(path, self._subject, keep, overwrite, storage_options)
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _about(self, tree: PyTree) -> Iterator[None]:
        refuse_trace("Checkpoints", tree)
        with self._lock:
            earlier = self._subject.pytree  # A signal's handler may save during another call.
            self._subject.pytree = tree
            try:
                yield
            finally:
                self._subject.pytree = earlier

    @property
    def steps(self) -> list[int]:
        """Those of the versions that are there, in the order in which they were saved."""
        return self._versions.steps

    def save(self, step: SupportsIndex, tree: PyTree, *, wait: bool = True) -> None:
        """Save the tables with ``tree``, such as ``{"params": params, "state": state}``.

        With ``wait=False`` it is written while training goes on.
        """
        with self._about(tree):
            self._versions.save(int(step) if isinstance(step, jax.Array) else step, wait=wait)

    def wait(self) -> None:
        """Return once the last `save` has been written, or raise its failure."""
        self._versions.wait()

    def restore(
        self,
        tree: PyTree,
        step: SupportsIndex | None = None,
        *,
        partial: bool = False,
        missing_ok: bool = False,
    ) -> tuple[int | None, PyTree]:
        """Load a version, by default the newest, and return its step and its pytree.

        ``tree`` gives the structure, and comes back as it is if there is no version. With
        ``partial``, a server's may lack some of what was saved. For the rest, see
        `gradpipe.torch.Checkpoints.restore`.
        """
        with self._about(tree):
            restored = self._versions.restore(step, partial=partial, missing_ok=missing_ok)
            return restored, self._subject.pytree

    def warm_start(
        self,
        tree: PyTree,
        step: SupportsIndex | None = None,
        *,
        rename: Mapping[str, str] | None = None,
    ) -> tuple[WarmStart, PyTree]:
        """Take what fits from a version of a model that has since changed, and report on it."""
        with self._about(tree):
            return self._versions.warm_start(step, rename=rename), self._subject.pytree

    @property
    def changes(self) -> dict[str, ChangedIds]:
        """By table, the ids that a follower's last `restore` has ``changed`` and ``removed``."""
        return self._versions.changes

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Return a context inside which no version is applied, so that several lookups see one."""
        return self._versions.hold()
