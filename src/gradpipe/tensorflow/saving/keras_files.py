"""Tables and the wrapper's state in ``tf.train.Checkpoint``, and shards in Keras's files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from gradpipe.common.saved import Arrays, Json, decode_json, encode_json, reading
from gradpipe.keras_base.saving.links import (
    SCHEMA,
    BaseLink,
    check_records,
    packed,
    restore_state,
    unpacked,
)
from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.tensorflow.distributed import sharded
from gradpipe.tensorflow.graph import in_session_graph
from gradpipe.tensorflow.weights.placeholder import cannot_save_later


class Saved(tf.train.experimental.PythonState):
    """Carries named arrays through ``tf.train.Checkpoint``."""

    def __init__(self, save: Callable[[], Arrays], load: Callable[[Arrays], None]) -> None:
        self.save = save
        self.load = load

    def serialize(self) -> bytes:
        return packed(self.save()).tobytes()

    def deserialize(self, string_value: bytes) -> None:
        self.load(unpacked(string_value))

    def _copy_trackable_to_cpu(self, object_map: object) -> None:
        raise cannot_save_later()


@keras.saving.register_keras_serializable("gradpipe")
class TableLink(BaseLink):
    """It also serves ``tf.train.Checkpoint``, shards and graph mode.

    Attributes:
        owners: In graph mode, the optimizers that train it.
    """

    def __init__(self, table: BaseTable) -> None:
        super().__init__(table)
        self.state = Saved(self._checkpoint, self._restore_checkpoint)
        self.owners: list[StateOwner] = []

    def get_config(self, layer: str = "table") -> Json:
        config = super().get_config(layer)
        if isinstance(self.store, ShardedStore):
            config["gather"] = self.store.gathers
        return config

    @classmethod
    def _table_with(cls, gather: bool | None, settings: Json) -> BaseTable:
        if gather is not None and tf.distribute.has_strategy():
            return sharded.ShardedTable(**settings, gather=gather)
        return super()._table_with(gather, settings)

    def _whole_state(self) -> Arrays:
        return sharded.whole_state(self.store)

    def add_owner(self, owner: StateOwner) -> None:
        """Note that one of graph mode's or Keras 2's optimizers trains the table."""
        owner.add([self.store])
        if in_session_graph() and owner not in self.owners:
            self.owners.append(owner)

    def _checkpoint(self) -> Arrays:
        self.check_live()
        return {**sharded.whole_state(self.store), SCHEMA: encode_json(self.records())}

    def _restore_checkpoint(self, arrays: Arrays) -> None:
        self.check_live()
        if SCHEMA in arrays:
            with reading("a table's saved state"):
                saved: Any = decode_json(arrays.pop(SCHEMA))
            check_records(saved, self.records())
        restore_state(self.store, arrays)
