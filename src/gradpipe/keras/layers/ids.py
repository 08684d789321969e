"""Ids on their way into a layer, and what a graph can tell of their bytes."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops
from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.ids import encoded
from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id, naming
from gradpipe.ids.space import IdSpace
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.table_layer import FloatIds, plain


def is_encoded(given: Any) -> bool:
    if not (isinstance(given, ndarray | keras.KerasTensor) or ops.is_tensor(given)):
        return False
    has_bytes = str(given.dtype).removeprefix("torch.") == "uint8" and len(given.shape) > 1
    return has_bytes and (given.shape[-1] is None or given.shape[-1] >= encoded.INTEGER_BYTES)


def refuse_plain_tensor(given: Any) -> None:
    if isinstance(given, keras.KerasTensor) or ops.is_tensor(given):
        raise TypeError(
            f"ids came as a {keras.backend.standardize_dtype(given.dtype)} tensor. On "
            f"{keras.backend.backend()}, Keras narrows integers to 32 bits, so different ids may "
            "have become one. Pass layer.tensors(ids), and declare it with layer.inputs(ids)."
        )


def check_symbolic(name: str, ids: keras.KerasTensor) -> None:
    if is_encoded(ids):
        return
    if keras.backend.is_float_dtype(ids.dtype):
        raise FloatIds(f"{name}: ids are floats. Start the model with layer.inputs(ids).")
    with naming(name):
        refuse_plain_tensor(ids)


def in_tables_kind(column: Column, space: IdSpace) -> Column:
    column = space.converted(column)
    space.kind_with(column.values, column.kind)  # It raises if the ids do not fit.
    return column


def declared(array: ndarray, name: str | None = None) -> keras.KerasTensor:
    """Make the input for such arrays. Lists and strings may be longer in another batch."""
    return keras.Input((None,) * (array.ndim - 1), dtype=array.dtype.name, name=name)


def of_small_integers(ids: Tensor) -> Tensor:
    """Encode a tensor of signed integers inside a graph."""
    bits = 64 if keras.backend.standardize_dtype(ids.dtype) == "int64" else 32
    ids = ops.cast(ids, f"int{bits}")
    tags = ops.where(ids < 0, encoded.NEGATIVE, encoded.INTEGER)
    shifted = [ids >> min(8 * place, bits - 1) for place in range(8)]
    return ops.stack([ops.cast(part & 255, "uint8") for part in (tags, *shifted)], -1)


def is_present(ids: Tensor) -> Tensor:
    return ids[..., 0] > encoded.MISSING


def is_element(ids: Tensor) -> Tensor:
    return ids[..., 0] != encoded.NO_ELEMENT


def in_width(ids: Tensor, width: int) -> Tensor:
    """Cut or fill up the ids' bytes. A cut string keeps its length, and so equals no other."""
    lacking = width - ids.shape[-1]
    if lacking <= 0:
        return ids[..., :width]
    return ops.pad(ids, [(0, 0)] * (len(ids.shape) - 1) + [(0, lacking)])


def is_padding(ids: Tensor, padding_id: Id) -> Tensor:
    padding = ops.convert_to_tensor(encoded.encode_one(padding_id))
    ids = in_width(ops.convert_to_tensor(ids), len(padding))
    tags = ops.minimum(ids[..., 0], encoded.STRING)  # A UUID's padding is its text.
    return (tags == padding[0]) & ops.all(ids[..., 1:] == padding[1:], -1)


@keras.saving.register_keras_serializable("gradpipe")
class IdMask(keras.layers.Layer):
    """Marks the ids that are neither missing nor padding, as an operation that a model can save."""

    def __init__(self, padding_id: Id | None, **options: Any) -> None:
        super().__init__(**options)
        self.padding_id = plain(padding_id)

    @classmethod
    def of(cls, ids: Tensor, padding_id: Id | None) -> Tensor:
        is_symbolic = isinstance(ids, keras.KerasTensor)
        return cls(padding_id)(ids) if is_symbolic else _mask(ids, padding_id)

    def call(self, ids: Tensor) -> Tensor:
        return _mask(ids, self.padding_id)

    def compute_output_spec(self, ids: Tensor) -> Any:
        return keras.KerasTensor(ids.shape[:-1], "bool")

    def get_config(self) -> Json:
        return {**super().get_config(), "padding_id": self.padding_id}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        padding_id = keras.saving.deserialize_keras_object(config["padding_id"])
        return cls(**{**config, "padding_id": padding_id})


def _mask(ids: Tensor, padding_id: Id | None) -> Tensor:
    present = is_present(ops.convert_to_tensor(ids))
    return present if padding_id is None else present & ~is_padding(ids, padding_id)
