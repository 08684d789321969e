"""TFRA's layers, for whichever Keras ``tf.keras`` is: 3, or 2 with ``TF_USE_LEGACY_KERAS=1``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gradpipe.common import checks
from gradpipe.common.saved import Json
from gradpipe.keras_base import quirks as keras_quirks
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings.ops import limit_norm
from gradpipe.tensorflow.export.copying import Copier
from gradpipe.tensorflow.export.static import Freeze, HoldsVariable
from gradpipe.tensorflow.graph import Tensor, plain_python
from gradpipe.tensorflow.v1 import tfra_checkpoints
from gradpipe.tensorflow.v1.absent import IN_LAYERS, no_such
from gradpipe.tensorflow.v1.lookups import embedding_lookup
from gradpipe.tensorflow.v1.policies import BUILT_IN
from gradpipe.tensorflow.v1.serving.frozen import FrozenVariable
from gradpipe.tensorflow.v1.variable import Variable

__all__ = ["BasicEmbedding", "Embedding", "SquashedEmbedding"]

_POLICIES = {kind.__name__: kind for kind in BUILT_IN}
_FOR_THE_TABLE = "partitioner", "checkpoint", "kv_creator", "restrict_policy", "bp_v2"
_IGNORED = "init_capacity", "keep_distribution", "distribute_strategy", "dtype"
_COMBINERS = "sum", "mean", "max", "min", "prod", "std"


class _Keras3Layer(keras.layers.Layer):
    """The layers' base under Keras 3, where a table's own layer is simply a sublayer."""

    def _track(self, params: Variable) -> None:
        self.rows = params.layer
        self.supports_jit = False
        self.built = True


class _Keras2Layer(tf.keras.layers.Layer):
    """The layers' base under Keras 2, which cannot track a table's layer, as that is of Keras 3.

    So this one takes the table's placeholder for its own weight, and saves the table itself.
    """

    def _track(self, params: Variable) -> None:
        self.placeholder = params.layer.embeddings.value
        self.table_state = params.layer.table_state

    @property
    def trainable_weights(self) -> list[Tensor]:
        if keras_quirks.h5_format_is_reading():
            raise ValueError(f"The .h5 format cannot hold {self.name}. Save without that suffix.")
        return super().trainable_weights

    def save_own_variables(self, store: object) -> None:
        self.params.layer.embeddings.link.save(store)

    def load_own_variables(self, store: object) -> None:
        self.params.layer.embeddings.link.load(store)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: object) -> object:
        if save_type == "savedmodel" and isinstance(self.params, Variable):
            raise ValueError(
                f"{self.name} reads its table through Python, so a SavedModel could not run. Use "
                "save_weights, or for serving, gradpipe.tensorflow.to_static(model).save(path)."
            )
        return super()._trackable_children(save_type, **kwargs)


_Layer: Any = _Keras3Layer if tf.keras.layers.Layer is keras.layers.Layer else _Keras2Layer


@tf.keras.utils.register_keras_serializable("gradpipe.v1")
class Embedding(_Layer, HoldsVariable):
    """Maps ids of any shape to ``[..., embedding_size]``. An absent id reads as its first value.

    It also takes ``trainable`` and ``max_norm``. The other arguments are those of `get_variable`.
    ``BasicEmbedding`` is the same class.

    Args:
        embedding_size: The width of a row.
        combiner: For `SquashedEmbedding`: ``"sum"``, ``"mean"``, ``"max"``, ``"min"``, ``"prod"``
            or ``"std"``.
        with_unique: It is ignored, since repeated ids are always merged.

    Attributes:
        params: Its `Variable`.

    Example:
        >>> v1.keras.layers.Embedding(8)(tf.constant([[7, 8, 9]])).shape
        TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding_size: int,
        key_dtype: tf.DType = tf.int64,
        value_dtype: tf.DType = tf.float32,
        combiner: str = "sum",
        initializer: object = None,
        devices: Sequence[str] | None = None,
        name: str = "DynamicEmbeddingLayer",
        with_unique: bool = True,
        short_file_name: bool = False,
        **kwargs: Any,
    ) -> None:
        checks.choice("combiner", combiner, _COMBINERS)
        table_options = {key: kwargs.pop(key) for key in _FOR_THE_TABLE if key in kwargs}
        max_norm = kwargs.pop("max_norm", None)
        layer_options = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        super().__init__(name=name, **layer_options)
        self.embedding_size = int(embedding_size)
        self.combiner = combiner
        self.max_norm = max_norm
        self.with_unique = with_unique
        params = Variable(
            key_dtype,
            value_dtype,
            self.embedding_size,
            devices,
            name=f"{self.name}-parameter",
            initializer="random_normal" if initializer is None else initializer,
            **table_options,
        )
        object.__setattr__(self, "params", params)  # Checkpoints reach its table another way.
        self._track(params)
        self.trainable = kwargs.get("trainable", True)  # Now that it has a weight.

    @property
    def shadow(self) -> Tensor:
        """The table's placeholder."""
        return self.params.saveable

    def replace_variable(self, copier: Copier, freeze: Freeze) -> None:
        """:meta private:"""
        if isinstance(self.params, Variable):
            frozen = FrozenVariable(self.params, freeze(self.params.table.store))
            copier.replace(self.params, frozen)
            if _Layer is _Keras2Layer:
                copier.replace(self.placeholder, tf.Variable(tf.zeros(0), trainable=False))
                copier.replace(self.table_state, None)

    def _lookup_dependency(self, name: str, *args: object, **kwargs: object) -> Any:
        """Load TFRA's own checkpoint, in which the layer has a child ``params``."""
        path = quirks.checkpoint_being_matched()
        is_tfras = path is not None and name == "params" and isinstance(self.params, Variable)
        if is_tfras and not tfra_checkpoints.load(self.params, str(path), True):
            raise ValueError(
                f"{path} has no rows for the table {self.params.name}. Give the layer the name "
                "that it had when it was saved."
            )
        return super()._lookup_dependency(name, *args, **kwargs)

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        ids = tf.convert_to_tensor(ids)
        if ids.dtype.is_integer:
            ids = tf.cast(ids, self.params.key_dtype)
        if isinstance(self.params, FrozenVariable):
            return limit_norm(self.params.lookup(ids), self.max_norm)
        rows = embedding_lookup(self.params, ids, max_norm=self.max_norm)
        if _Layer is _Keras2Layer and not self.trainable:  # Keras 3 freezes the sublayer itself.
            return tf.stop_gradient(rows)
        return rows

    def compute_output_shape(self, shape: Sequence[int | None]) -> Sequence[int | None]:
        return (*shape, self.embedding_size)

    def get_config(self) -> Json:
        if isinstance(self.params, FrozenVariable):  # Or else Keras 2 would load an empty table.
            raise NotImplementedError(f"{self.name} is frozen. Export it, or save the live model.")
        policy = self.params.restrict_policy
        if policy is not None and type(policy) not in BUILT_IN:
            raise NotImplementedError(
                f"{self.name}'s restrict_policy is yours, so no config can name it. Use "
                "tf.train.Checkpoint, and give it the layer's params too."
            )
        initializer = self.params.initializer
        if hasattr(initializer, "get_config"):
            initializer = tf.keras.initializers.serialize(initializer)
        return {
            "name": self.name,
            "trainable": self.trainable,
            "embedding_size": self.embedding_size,
            "key_dtype": self.params.key_dtype.name,
            "combiner": self.combiner,
            "initializer": initializer,
            "max_norm": self.max_norm,
            "restrict_policy": None if policy is None else type(policy).__name__,
        }

    @classmethod
    def from_config(cls, config: Json) -> Embedding:
        policy = _POLICIES.get(config["restrict_policy"])
        initializer = config["initializer"]
        if isinstance(initializer, dict):
            initializer = tf.keras.initializers.deserialize(initializer)
        return cls(**{**config, "initializer": initializer, "restrict_policy": policy})


BasicEmbedding = Embedding


@tf.keras.utils.register_keras_serializable("gradpipe.v1")
class SquashedEmbedding(Embedding):
    """Combines all axes of the ids but the first, or the only one, by its ``combiner``.

    Its arguments are those of `Embedding`.

    Example:
        >>> layer = v1.keras.layers.SquashedEmbedding(1, combiner="sum", initializer="ones")
        >>> layer(tf.constant([[7, 8, 9]])).numpy().tolist()
        [[3.0]]
    """

    @plain_python
    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        rows = super().call(ids)
        combine = getattr(tf.math, f"reduce_{self.combiner}")
        id_axes = rows.shape.rank - 1
        if id_axes == 1:
            return combine(rows, axis=0)
        for _ in range(id_axes - 1):  # One at a time, as in TFRA. That matters for "std".
            rows = combine(rows, axis=1)
        return rows

    def compute_output_shape(self, shape: Sequence[int | None]) -> Sequence[int | None]:
        if len(shape) > 1:
            return shape[0], self.embedding_size
        return (self.embedding_size,)


def __getattr__(name: str) -> object:
    raise no_such(__name__, name, IN_LAYERS)
