"""A copy of a Keras model that does not go through its config, so any model has one."""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from gradpipe.keras_base.layers.table_layer import BaseIdLayer, BaseTableLayer
from gradpipe.layers.frozen import check_row_dtype
from gradpipe.saving.loader.gate import GuardedMethod
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.table import Table

_CONTAINERS = collections.OrderedDict, dict, list, set
# A compiled model's, which refer to the original.
_DROPPED = "train_function", "test_function", "predict_function", "history"


def _is_of_keras(thing: object) -> bool:
    kinds = () if isinstance(thing, type | enum.Enum) else type(thing).__mro__
    is_keras_class = any(kind.__module__.startswith("keras.") for kind in kinds)
    return hasattr(thing, "__dict__") and (
        is_keras_class or isinstance(thing, types.SimpleNamespace)
    )


class BaseCopier:
    """Copies Keras's objects, variables, containers and closures. A back end adds its own objects.

    All else is shared: tensors and lookup tables do not change, and the rest cannot be copied.
    An object is made first and filled later, since a deep graph would overflow the stack.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[object, Any]] = {}
        self._unfilled: list[Callable[[], object]] = []
        self._sets: list[set[object]] = []

    def replace(self, original: object, substitute: object) -> None:
        self._copies[id(original)] = original, substitute

    def copy(self, root: object) -> Any:
        result = self._copy_of(root)
        while self._unfilled:
            self._unfilled.pop()()
        while self._sets:  # Keras knows what a layer tracks by id().
            tracked = self._sets.pop()
            for address in [x for x in tracked if type(x) is int and x in self._copies]:
                set.remove(tracked, address)
                set.add(tracked, id(self._copies[address][1]))
        return result

    def _copy_of(self, thing: Any) -> Any:
        if id(thing) not in self._copies:
            self.replace(thing, self._start(thing))
        return self._copies[id(thing)][1]

    def _start(self, thing: Any) -> Any:
        twin: Any
        kind = type(thing)
        copy_of = self._copy_of
        if isinstance(thing, keras.optimizers.Optimizer):
            return None
        if isinstance(thing, np.ndarray):
            return thing.copy()
        if kind is tuple:
            return tuple(map(copy_of, thing))
        if isinstance(thing, tuple) and hasattr(kind, "_make"):
            return kind._make(map(copy_of, thing))
        if isinstance(thing, GuardedMethod):
            return copy_of(thing.unguarded())
        if isinstance(thing, types.MethodType):
            return types.MethodType(thing.__func__, copy_of(thing.__self__))
        if isinstance(thing, functools.partial):
            options = {name: copy_of(value) for name, value in thing.keywords.items()}
            return functools.partial(copy_of(thing.func), *map(copy_of, thing.args), **options)
        if isinstance(thing, types.FunctionType) and thing.__closure__:
            cells = tuple(map(copy_of, thing.__closure__))
            twin = types.FunctionType(thing.__code__, thing.__globals__, None, None, cells)
            twin.__defaults__ = thing.__defaults__
            twin.__kwdefaults__ = thing.__kwdefaults__
            return functools.update_wrapper(twin, thing)
        if isinstance(thing, types.CellType):
            twin = types.CellType()
        elif kind is collections.defaultdict:
            twin = kind(thing.default_factory)
        elif kind in _CONTAINERS or self._has_attributes_to_copy(thing):
            base = next((base for base in _CONTAINERS if issubclass(kind, base)), object)
            twin = base.__new__(kind)
        else:
            return thing
        return self._to_be_filled(thing, twin)

    def _to_be_filled(self, thing: Any, twin: Any) -> Any:
        self._unfilled.append(functools.partial(self._fill, thing, twin))
        return twin

    def _has_attributes_to_copy(self, thing: object) -> bool:
        return _is_of_keras(thing)

    def _key(self, key: object) -> object:
        return self._copy_of(key) if isinstance(key, keras.Operation) else key

    def _fill(self, thing: Any, twin: Any) -> None:
        copy_of = self._copy_of
        if isinstance(thing, types.CellType):
            if thing != types.CellType():
                twin.cell_contents = copy_of(thing.cell_contents)
        elif isinstance(thing, dict):
            base = collections.OrderedDict if isinstance(twin, collections.OrderedDict) else dict
            for key, value in thing.items():
                base.__setitem__(twin, self._key(key), copy_of(value))
        elif isinstance(thing, list):
            list.extend(twin, map(copy_of, thing))
        elif isinstance(thing, set):
            set.update(twin, map(self._key, thing))
            self._sets.append(twin)
        for name, value in vars(thing).items() if self._has_attributes_to_copy(twin) else ():
            if not name.startswith("_self_"):  # TensorFlow's record of children is made anew.
                dropped = name in _DROPPED and isinstance(thing, keras.Model)
                vars(twin)[name] = None if dropped else copy_of(value)


def copy_without_tables(
    model: keras.Layer, copier: BaseCopier, freeze: Callable[[Store], Any], row_dtype: str | None
) -> tuple[Any, dict[Any, Any]]:
    """Copy a model with empty tables, and give each new layer's rows as ``freeze`` makes them."""
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, BaseTableLayer)]
    check_row_dtype(row_dtype, already_static=any(layer.static_rows for layer in layers))
    static_rows = {}  # By the id of a table's anchor.
    for anchor in {id(layer.embeddings): layer.embeddings for layer in layers}.values():
        static_rows[id(anchor)] = freeze(anchor.store)
        empty = anchor.of(Table(anchor.store.dim, seed=0, kind=anchor.store.options.kind))
        empty.store.space.take_kind_of(anchor.store.space)
        empty.trainable = False
        empty.link.is_static = True
        copier.replace(anchor, empty)
        if hasattr(anchor.link, "state"):
            copier.replace(anchor.link.state, empty.link.state)
    for layer in model._flatten_layers():
        if isinstance(layer, BaseIdLayer):
            copier.replace(layer.live_tables, None)
    copy = copier.copy(model)
    if isinstance(copy, keras.Model):
        copy.compiled = False
    by_layer = {}
    for layer in layers:
        by_layer[copier.copy(layer)] = layer.static_rows or static_rows[id(layer.embeddings)]
    return copy, by_layer
