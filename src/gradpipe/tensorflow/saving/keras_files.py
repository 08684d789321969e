"""Tables in Keras's files and configs. One that layers share is saved once, and stays shared."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.common.config import from_config
from gradpipe.common.saved import VERSION, Arrays, Json, decode_json, encode_json, reading
from gradpipe.engine.snapshots import snapshot
from gradpipe.saving.packing import pack, unpack
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.redis_table import RedisTable, connection_of
from gradpipe.tables.stores.redis.store import cannot_copy
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.tables.table import Table
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.distributed import sharded
from gradpipe.tensorflow.graph import in_session_graph
from gradpipe.tensorflow.training.owners import StateOwner
from gradpipe.tensorflow.weights.placeholder import TableCopy, cannot_save_later

_FIELD_ORDERS = "field_orders"


def check_field_order(saved: Iterable[Sequence[str]], present: Iterable[Sequence[str]]) -> None:
    """Refuse weights if both sides have layers of fields, and no two list the same in one order."""
    saved_lists = [list(fields) for fields in saved]
    present_lists = [list(fields) for fields in present]
    if saved_lists and present_lists and not any(f in present_lists for f in saved_lists):
        raise ValueError(
            f"These weights are for the fields {saved_lists[0]}, but this layer has "
            f"{present_lists[0]}, so the model's outputs would differ. List the same fields in "
            "the same order. To take only tables, pass them to the new layer."
        )


def supplied(argument: str) -> Any:
    """Return what the user passes in ``custom_objects`` for something that is never saved."""
    found = keras.saving.get_registered_object(argument)
    if found is None:
        raise ValueError(
            f"{argument} was not saved, since functions, passwords and unregistered objects never "
            f"are. Supply it again: load_model(path, custom_objects={{{argument!r}: ...}})."
        )
    return found


def unpacked(data: bytes) -> Arrays:
    """Take back what `Saved.serialize` gave."""
    with reading("gradpipe's saved state"):
        return unpack(np.frombuffer(bytearray(data), np.uint8))


class Saved(tf.train.experimental.PythonState):
    """Carries named arrays through ``tf.train.Checkpoint``."""

    def __init__(self, save: Callable[[], Arrays], load: Callable[[Arrays], None]) -> None:
        self.save = save
        self.load = load

    def serialize(self) -> bytes:
        return pack({name: np.asarray(value) for name, value in self.save().items()}).tobytes()

    def deserialize(self, string_value: bytes) -> None:
        self.load(unpacked(string_value))

    def _copy_trackable_to_cpu(self, object_map: object) -> None:
        raise cannot_save_later()


@keras.saving.register_keras_serializable("gradpipe")
class TableLink:
    """What the layers that share a table have in common.

    Attributes:
        field_orders: The fields of each layer of several that has the table, and whether that
            layer's output depends on their order.
        owners: In graph mode, the optimizers that train it.
        is_static: Whether the table is an empty one in a static copy, whose rows lie elsewhere.
    """

    def __init__(self, table: BaseTable) -> None:
        self.table = table
        self.store = table.store
        self.state = Saved(self._checkpoint, self._restore_checkpoint)
        self.field_orders: dict[tuple[str, ...], bool] = {}
        self.token = secrets.randbits(53)
        self.owners: list[StateOwner] = []
        self.is_static = False
        self._place: tuple[Callable[[], object], str | None] = type(None), None  # In a file.

    def add_owner(self, owner: StateOwner) -> None:
        """Note that one of graph mode's or Keras 2's optimizers trains the table."""
        owner.add([self.store])
        if in_session_graph() and owner not in self.owners:
            self.owners.append(owner)

    def check_live(self) -> None:
        if self.is_static:
            raise RuntimeError(
                "A static model's weights do not include its tables' rows. Save or load the model "
                "that it was made from, and call to_static again."
            )

    def copy(self) -> TableCopy:
        self.check_live()
        return TableCopy(self.store.dim, self.store.snapshot(), self.field_orders)

    def restore(self, copy: TableCopy) -> None:
        """Take a copy back. That goes by position, so the fields' order counts for any output."""
        check_field_order(copy.field_orders, self.field_orders)
        self.store.restore(copy.arrays)

    def _orders_that_matter(self) -> list[tuple[str, ...]]:
        return [fields for fields, matters in self.field_orders.items() if matters]

    def _checkpoint(self) -> Arrays:
        self.check_live()
        arrays = dict(sharded.whole_state(self.store))
        if orders := self._orders_that_matter():
            arrays[_FIELD_ORDERS] = encode_json(orders)
        return arrays

    def _restore_checkpoint(self, arrays: Arrays) -> None:
        self.check_live()
        if _FIELD_ORDERS in arrays:
            with reading("a table's saved state"):
                saved = [tuple(fields) for fields in decode_json(arrays.pop(_FIELD_ORDERS))]
            # A checkpoint finds each field by name, and may be read for only some of them.
            names = [sorted(fields) for fields in saved]
            orders = [fields for fields in self._orders_that_matter() if sorted(fields) in names]
            check_field_order(saved, orders)
        sharded.restore_state(self.store, arrays)

    def get_config(self, layer: str = "table") -> Json:
        config = {**self.store.options.to_config(f"{layer}."), "seed": self.store.seed}
        if isinstance(self.table, RedisTable):
            config = {key: config[key] for key in ("dim", "initializer", "rule", "seed")}
            config |= connection_of(self.table, layer)
            if quirks.model_is_being_copied():
                raise cannot_copy(config["name"])
        elif isinstance(self.store, ShardedStore):
            config["gather"] = self.store.gathers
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
        settings = {key: from_config(value, supplied) for key, value in config.items()}
        if (gather := settings.pop("gather", None)) is not None and tf.distribute.has_strategy():
            return cls(sharded.ShardedTable(**settings, gather=gather))
        return cls(RedisTable(**settings) if "url" in settings else Table(**settings))

    def save(self, file: Any) -> None:
        """Write to a layer's entry in a weights file. Later layers get the first one's path."""
        self.check_live()
        last_file, place = self._place
        if place is not None and id(last_file()) == id(file):
            file["header"] = encode_json({"version": VERSION, "at": place})
            return
        for name, array in sharded.whole_state(self.store).items():
            file[name] = array
        if place := getattr(file, "_h5_entry_path", None):
            self._place = weakref.ref(file), place

    def load(self, file: Any) -> None:
        self.check_live()
        with reading("a table's saved state"):
            place = decode_json(file["header"]).get("at")
            if place is not None and self._place[0]() is file and self._place[1] == place:
                return
            source = file if place is None else file.get(place)
            names = *snapshot.NAMES, *sharded.ARRAYS
            arrays = {name: source[name] for name in list(source.keys()) if name in names}
        sharded.restore_state(self.store, arrays)
        if place := getattr(file, "_h5_entry_path", None):
            self._place = weakref.ref(file), place


# By the original's token: the last copy of a table, and the layers that have been given it.
_copies: weakref.WeakValueDictionary[int, BaseTable] = weakref.WeakValueDictionary()
_users: weakref.WeakKeyDictionary[BaseTable, tuple[object, set[str]]] = weakref.WeakKeyDictionary()


def table_for(config: Json, layer: str) -> BaseTable:
    """Return the table of a layer that is made from its config.

    Keras keeps objects shared only within a file, and ``clone_model`` copies layer by layer. So a
    layer also gets the table that another has just been given, unless that has been used since.
    """
    table = keras.saving.deserialize_keras_object(config).table
    token = config.get("shared_object_id")
    if token is None or table.store.local is None:
        return table
    last_copy = _copies.get(token)
    if last_copy is not None:
        first_revision, layers = _users[last_copy]
        local = last_copy.store.local
        is_unused = local is not None and local.revision == first_revision
        if last_copy is table or (is_unused and layer not in layers):
            layers.add(layer)
            return last_copy
    _copies[token] = table
    _users[table] = table.store.local.revision, {layer}
    return table
