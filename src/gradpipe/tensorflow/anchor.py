"""The weight that stands for a table among a model's variables."""

from __future__ import annotations

import contextlib
import contextvars
import random
import secrets
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from .._config import from_config
from .._saved import Json
from ..pipeline.backend import Tensor
from ..redis_table import RedisTable, connection_of
from ..stores.protocol import Store
from ..table import BaseTable, Table, store_of
from .graph import Variable, in_session_graph

WRAPPED = contextvars.ContextVar("wrapped", default=False)  # An optimizer may see anchors.
EMPTY_TABLES = contextvars.ContextVar("empty_tables", default=False)  # Configs give only a dim.
_anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def setting(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def draw_seed() -> int:
    """From Python's generator, as Keras's initializers do; under a strategy, the first worker's."""
    seed = random.getrandbits(62)
    if tf.distribute.has_strategy() and not in_session_graph():
        with tf.init_scope():
            seed = int(tf.Variable(seed, dtype=tf.int64, trainable=False).numpy())
    return seed


def supplied(argument: str) -> Any:
    """What the user passes in ``custom_objects`` for something that is never saved."""
    found = keras.saving.get_registered_object(argument)
    if found is None:
        raise ValueError(
            f"{argument} was not saved, since functions, passwords and unregistered objects never "
            f"are. Supply it again: load_model(path, custom_objects={{{argument!r}: ...}})."
        )
    return found


class Saved(tf.train.experimental.PythonState):
    """Carries named arrays through ``tf.train.Checkpoint``."""

    def __init__(
        self, save: Callable[[], dict[str, Any]], load: Callable[[dict[str, Any]], None]
    ) -> None:
        self._save, self._load = save, load

    def serialize(self) -> bytes:
        return safetensors.numpy.save(
            {k: np.asarray(v, order="C") for k, v in self._save().items()}
        )

    def deserialize(self, string_value: bytes) -> None:
        self._load(safetensors.numpy.load(string_value))


@keras.saving.register_keras_serializable("gradpipe")
class TableLink:
    """A table's settings in a layer's config. Layers that share a table share it after loading."""

    def __init__(self, table: BaseTable) -> None:
        self.table = table
        self.token = secrets.randbits(53)
        self.claimed = False  # In graph mode: whether an optimizer that trains tables has it.

    def get_config(self, layer: str = "table") -> Json:
        store = store_of(self.table)
        config = {**store.options.to_config(f"{layer}."), "seed": store.seed}
        if isinstance(self.table, RedisTable):
            config = {key: config[key] for key in ("dim", "initializer", "rule", "seed")}
            config |= connection_of(self.table, layer)
        return config

    def serialized(self, layer: str) -> Json:
        return {
            "class_name": "TableLink",
            "registered_name": "gradpipe>TableLink",
            "config": self.get_config(layer),
            "shared_object_id": self.token,
        }

    @classmethod
    def from_config(cls, config: Json) -> TableLink:
        if EMPTY_TABLES.get():
            return cls(Table(config["dim"], seed=0))
        settings = {key: from_config(value, supplied) for key, value in config.items()}
        return cls(RedisTable(**settings) if "url" in settings else Table(**settings))


class Anchor(keras.Variable):
    """Its gradient is ``IndexedSlices`` of the table's ids and their rows' gradients.

    It has no rows, so that the zeros which TensorFlow makes up for a branch that does not use it
    name no id.
    """

    def __init__(self, table: BaseTable) -> None:
        self.link, self.store = TableLink(table), store_of(table)
        super().__init__("zeros", (0, table.dim), "float32", autocast=False, name="embeddings")
        self.value.gradpipe_link = self.link
        self.graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        _anchors[id(table)] = self

    @classmethod
    def of(cls, table: BaseTable) -> Anchor:
        """Layers that share a table share its weight."""
        known = _anchors.get(id(table))
        graph = tf.compat.v1.get_default_graph() if in_session_graph() else None
        return known if known is not None and known.graph is graph else cls(table)

    @property
    def shape(self) -> Any:
        """The shape of `numpy`, but the true one for an optimizer that makes slots."""
        return tf.TensorShape((0 if WRAPPED.get() else 1, self.link.table.dim))

    @property
    def overwrite_with_gradient(self) -> bool:
        """Every Keras optimizer asks this before it changes anything."""
        if not WRAPPED.get():
            raise ValueError(
                f"{self.path} is a table, which a stock optimizer cannot train. Wrap the "
                "optimizer: gradpipe.tensorflow.Optimizer(optimizer), or set trainable = False."
            )
        return False

    def numpy(self) -> np.ndarray:
        """A stamp of the table's contents, by which `assign` knows that it is stale."""
        stamp = zlib.crc32(str(self.store.fingerprint()).encode()) % 2**24
        return np.full(tuple(self.shape), stamp * 2.0**-60, np.float32)

    def assign(self, value: Tensor) -> Any:
        if not tf.is_tensor(value) and not np.array_equal(value, self.numpy()):
            warnings.warn(
                f"set_weights() cannot carry the table {self.path}, so its rows stay as they are "
                "and do not match the other weights. Use save_weights() and load_weights(); in "
                "place of restore_best_weights, ModelCheckpoint(save_best_only=True).",
                stacklevel=3,
            )
        return value


def link_of(variable: Variable) -> TableLink | None:
    if isinstance(variable, keras.Variable):
        return variable.link if isinstance(variable, Anchor) else None
    return getattr(variable, "gradpipe_link", None)


def store_behind(variable: Variable) -> Store | None:
    link = link_of(variable)
    return None if link is None else store_of(link.table)
