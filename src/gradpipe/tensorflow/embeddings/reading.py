"""Reading one field's input as tensors: of its table's kind, and in the field's shape."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from gradpipe.common.saved import Json
from gradpipe.ids.column import Column
from gradpipe.ids.keys import TEXT_KINDS, Id, naming
from gradpipe.ids.reading import column_of, weights_of
from gradpipe.ids.space import IdSpace
from gradpipe.keras_base.layers.table_layer import plain
from gradpipe.layers.inputs import (
    check_dense_shape,
    field_column,
    fitted,
    text_in_a_bag,
)
from gradpipe.layers.layer import FieldSchema
from gradpipe.tensorflow.graph import Tensor

from . import casts, conversion, inputs
from .inputs import GivenIds
from .ops import TensorFlowOps

MISSING = ".missing"  # After a field's label, it names the mask of its missing values.


class SymbolicInput(NamedTuple):
    """What a functional model has given a field: whether a ``keras.Input``, and a ragged one."""

    is_model_input: bool = False
    is_ragged: bool = False


class FieldTensors(NamedTuple):
    """A field's ids, and a vector of their weights or None."""

    ids: GivenIds
    weights: Tensor


class FieldReader:
    def __init__(self, schema: FieldSchema, space: IdSpace, symbolic: SymbolicInput) -> None:
        self._schema = schema
        self._name = schema.name
        self._space = space
        self._symbolic = symbolic

    @property
    def expected_kind(self) -> str:
        """The table's kind of id, or the best guess while it has none."""
        strings = self._space.expects_strings or isinstance(self._schema.padding_id, str | bytes)
        return self._space.kind or ("string" if strings else "int64")

    def ids(self, given: Any, *, of_frame: bool = False, lists: bool = False) -> GivenIds:
        """Convert any container of ids without loss. For the options, see `inputs.as_ids`."""
        if isinstance(given, GivenIds):
            return given
        space = self._space
        expected_kind = self.expected_kind
        with naming(self._name):
            if not tf.is_tensor(given):
                kind = space.declared_kind
                column = column_of(given, of_frame=of_frame, allow_lists=lists, kind=kind)
                return inputs.from_column(self._in_tables_kind(column), expected_kind)
            given = casts.as_given(self._name, given, self._symbolic.is_model_input)
            strings = expected_kind in TEXT_KINDS
            ids = inputs.as_ids(self._name, given, strings, of_frame=of_frame, lists=lists)
            kind = "uuid" if space.kind == "uuid" else space.declared_kind
            return conversion.as_kind(self._name, ids, kind)

    def _in_tables_kind(self, column: Column) -> Column:
        space = self._space
        column = space.converted(column)
        space.kind_with(column.values, column.kind)  # It raises if the ids do not fit.
        if space.kind is None and column.kind == "uuid":
            space.kind = "uuid"  # A tensor cannot say that its strings are UUIDs.
        return column

    def field(self, given: Any, weights: Any, missing: Tensor, as_dict: bool) -> FieldTensors:
        """Read a frame's column, with that of its weights and its mask if it has those."""
        field = self._schema
        is_bag = field.combiner is not None
        with naming(self._name):
            column = None if tf.is_tensor(given) else field_column(given, field)
            if not (weights is None or tf.is_tensor(weights)):
                weights = tf.constant(weights_of(weights, column))
            if column is None:
                given = self._with_text_split(given, missing)
            else:
                given = self._fitted(column, as_dict)
        ids = self.ids(given, of_frame=True, lists=is_bag or not as_dict)
        if missing is not None:
            present = ~tf.cast(GivenIds(missing).flat.values, tf.bool)
            ids = GivenIds(ids.tensor, present if ids.present is None else present & ids.present)
        with naming(self._name):
            if column is None and field.max_len is not None:
                ids = _last_ids(ids, field, field.max_len)
            elif not (is_bag or as_dict):
                ids = ids.single(self._name)
            return FieldTensors(ids, None if weights is None else inputs.flat_weights(weights, ids))

    def _fitted(self, column: Column, as_dict: bool) -> Column:
        """Shape a column as the field's are, also if this one has only blanks for its lists."""
        column = fitted(column, self._schema, as_dict)
        wants_lists = self._schema.combiner is not None or (as_dict and self._symbolic.is_ragged)
        is_flat = column.offsets is None and len(column.shape) == 1
        return column.rows_as_bags() if wants_lists and is_flat else column

    def _with_text_split(self, ids: Tensor, missing: Tensor) -> Tensor:
        """Do to a tensor what `field_column` does to a column with one text for each example."""
        separator = self._schema.separator
        if not isinstance(ids, tf.Tensor) or ids.shape.rank != 1:
            return ids
        if separator is None:
            if self._schema.takes_lists and ids.dtype == tf.string:
                raise text_in_a_bag()
            return ids
        if missing is not None:
            raise ValueError("text that is yet to be split takes no mask. Pass '' for no ids.")
        return conversion.split(self._name, ids, separator)


def _last_ids(ids: GivenIds, field: FieldSchema, count: int) -> GivenIds:
    """Do what `Column.last_of_each` does. In a dense tensor, missing values are padding too."""
    if not ids.is_ragged:
        check_dense_shape(ids.tensor.shape, field, True)
        ids = ids._replace(tensor=ids.tensor[:, None]) if ids.tensor.shape.rank == 1 else ids
    values, present, bags = ids.in_bags()
    assert bags is not None
    is_id = tf.ones(tf.shape(values), tf.bool)
    if field.padding_id is not None:
        is_id = ~TensorFlowOps().is_padding(values, field.padding_id)
    is_real = is_id if present is None else is_id & present
    is_kept = is_id | ~present if ids.is_ragged and present is not None else is_real
    places_after = tf.pad(tf.where(is_kept)[:, 0] + 1, [[1, 0]])
    kept_before = tf.pad(tf.cumsum(tf.cast(is_kept, tf.int64)), [[1, 0]])
    ends = tf.gather(places_after, tf.gather(kept_before, bags.offsets[1:]))[:, None]
    places = tf.maximum(bags.offsets[:-1, None], ends - count) + tf.range(count, dtype=tf.int64)
    places = tf.where(places < ends, places + 1, 0)  # A blank is put before the first value.
    last_ids = tf.gather(tf.concat([tf.zeros(1, values.dtype), values], 0), places)
    last_ids.set_shape([ids.tensor.shape[0], count])
    return GivenIds(last_ids, tf.gather(tf.concat([[False], is_real], 0), tf.reshape(places, [-1])))


@keras.saving.register_keras_serializable("gradpipe")
class SequenceMask(keras.layers.Layer):
    """The mask of a field with a ``max_len``, as an operation that a functional model can save."""

    def __init__(
        self,
        max_len: int,
        padding_id: Id | None,
        kind: str | None,
        separator: str | None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._convert_input_args = False
        self.supports_jit = False
        self.max_len = max_len
        self.padding_id = plain(padding_id)
        self.kind = kind
        self.separator = separator

    @classmethod
    def of(cls, field: FieldSchema) -> Self:
        assert field.max_len is not None
        return cls(field.max_len, field.padding_id, field.kind, field.separator)

    def call(self, ids: Tensor, missing: Tensor = None) -> Tensor:
        settings = self.padding_id, None, False, self.kind, self.separator, self.max_len
        field = FieldSchema(self.name, 1, None, *settings)
        reader = FieldReader(field, IdSpace(declared_kind=self.kind), SymbolicInput(True))
        return reader.field(ids, None, missing, True).ids.mask

    def compute_output_spec(self, ids: Tensor, missing: Tensor = None) -> Any:
        return keras.KerasTensor((ids.shape[0], self.max_len), "bool")

    def get_config(self) -> Json:
        names = "max_len", "padding_id", "kind", "separator"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_config(cls, config: Json) -> Any:
        padding_id = keras.saving.deserialize_keras_object(config["padding_id"])
        return cls(**{**config, "padding_id": padding_id})
