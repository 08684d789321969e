"""Tables in Keras's files and configs. One that layers share is saved once, and stays shared."""

from __future__ import annotations

import operator
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from gradpipe.common.config import from_config
from gradpipe.common.saved import VERSION, Arrays, Json, decode_json, encode_json, reading
from gradpipe.engine.snapshots import snapshot
from gradpipe.keras_base import quirks
from gradpipe.keras_base.placeholder import TableCopy
from gradpipe.saving.format.packing import pack, unpack
from gradpipe.saving.schema import Schema, differences, refuse
from gradpipe.tables.base_table import BaseTable
from gradpipe.tables.redis_table import RedisTable, connection_of
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.stores.redis.store import cannot_copy
from gradpipe.tables.table import Table

SCHEMA = "schema"  # The name of the array that has a layer's, or a table's records.
Records = Sequence[tuple[str, Schema]]  # Of each layer of one table: its name, and its part.


def check_schema(saved: Schema, present: Schema, name: str) -> None:
    with reading(name):
        refuse(differences(saved, present))


def check_records(saved: Records, present: Records) -> None:
    """Compare what the layers of one table were and are.

    They go by their names if those are the same, and otherwise by the order of their making. One
    side may have more of them, since a layer outside the model can use the table too.
    """
    with reading("a table's saved state"):
        if sorted(name for name, _ in saved) == sorted(name for name, _ in present):
            saved = sorted(saved, key=operator.itemgetter(0))
            present = sorted(present, key=operator.itemgetter(0))
        spare = abs(len(saved) - len(present))
        saved_schemas = [schema for _, schema in saved]
        present_schemas = [schema for _, schema in present]
        longer = max(saved_schemas, present_schemas, key=len)
        while saved_schemas and present_schemas:
            found = differences(saved_schemas[0], present_schemas[0])
            if found and spare:
                spare -= 1
                del longer[0]
            else:
                refuse(found)
                del saved_schemas[0], present_schemas[0]


def supplied(argument: str) -> Any:
    """Return what the user passes in ``custom_objects`` for something that is never saved."""
    found = keras.saving.get_registered_object(argument)
    if found is None:
        raise ValueError(
            f"{argument} was not saved, since functions, passwords and unregistered objects never "
            f"are. Supply it again: load_model(path, custom_objects={{{argument!r}: ...}})."
        )
    return found


def packed(arrays: Arrays) -> np.ndarray:
    return pack({name: np.asarray(value) for name, value in arrays.items()})


def unpacked(data: bytes) -> Arrays:
    """Take back the bytes that `packed` gave."""
    with reading("gradpipe's saved state"):
        return unpack(np.frombuffer(bytearray(data), np.uint8))


SHARD_ARRAYS = "shards", "shard_sizes"  # What `whole_state` has besides a header.


def restore_state(store: Store, arrays: Arrays) -> None:
    parts = [arrays]
    if "shards" in arrays:
        with reading("a sharded table's saved state"):
            ends = np.cumsum(arrays["shard_sizes"])[:-1]
            parts = list(map(unpack, np.split(np.asarray(arrays["shards"]), ends)))
    store.restore(*parts)


@keras.saving.register_keras_serializable("gradpipe", "TableLink")
class BaseLink:
    """What the layers that share a table have in common.

    Attributes:
        readers: The layers that read it, in order, but for those that are fields of another.
        is_static: Whether the table is an empty one in a static copy, whose rows lie elsewhere.
    """

    def __init__(self, table: BaseTable) -> None:
        self.table = table
        self.store = table.store
        self.readers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.token = secrets.randbits(53)
        self.is_static = False
        self._place: tuple[Callable[[], object], str | None] = type(None), None  # In a file.

    def check_live(self) -> None:
        if self.is_static:
            raise RuntimeError(
                "A static model's weights do not include its tables' rows. Save or load the model "
                "that it was made from, and call to_static again."
            )

    def copy(self) -> TableCopy:
        self.check_live()
        return TableCopy(self.store.dim, self.store.snapshot(), self.records())

    def restore(self, copy: TableCopy) -> None:
        """Take a copy back, if it was made of layers like this table's."""
        check_records(copy.records, self.records())
        self.store.restore(copy.arrays)

    def records(self) -> Records:
        return [(layer.name, layer.records_of(self)) for layer in self.readers]

    def get_config(self, layer: str = "table") -> Json:
        config = {**self.store.options.to_config(f"{layer}."), "seed": self.store.seed}
        if isinstance(self.table, RedisTable):
            config = {key: config[key] for key in ("dim", "initializer", "rule", "seed", "kind")}
            config |= connection_of(self.table, layer)
            if quirks.model_is_being_copied():
                raise cannot_copy(config["name"])
        return config

    def serialized(self, layer: str) -> Json:
        return {
            "class_name": "TableLink",
            "registered_name": "gradpipe>TableLink",
            "config": self.get_config(layer),
            "shared_object_id": self.token,
        }

    @classmethod
    def from_config(cls, config: Json) -> Self:
        settings = {key: from_config(value, supplied) for key, value in config.items()}
        return cls(cls._table_with(settings.pop("gather", None), settings))

    @classmethod
    def _table_with(cls, gather: bool | None, settings: Json) -> BaseTable:
        """Make a table. Only one that was saved in shards has a ``gather``."""
        return RedisTable(**settings) if "url" in settings else Table(**settings)

    def _whole_state(self) -> Arrays:
        return self.store.snapshot()

    def save(self, file: Any) -> None:
        """Write to a layer's entry in a weights file. Later layers get the first one's path."""
        self.check_live()
        last_file, place = self._place
        if place is not None and id(last_file()) == id(file):
            file["header"] = encode_json({"version": VERSION, "at": place})
            return
        for name, array in self._whole_state().items():
            file[name] = array
        if place := getattr(file, "_h5_entry_path", None):
            self._place = weakref.ref(file), place

    def load(self, file: Any) -> None:
        self.check_live()
        with reading("a table's saved state"):
            place = decode_json(file["header"]).get("at")
            if place is not None and self._place[0]() is file and self._place[1] == place:
                return
            entry_path = getattr(file, "_h5_entry_path", None)
            has_taken_another = self._place[0]() is file and self._place[1] != entry_path
            if has_taken_another and SCHEMA in list(file.keys()):
                raise ValueError("it was saved with a table of its own. Do not share one here")
            source = file if place is None else file.get(place)
            names = *snapshot.NAMES, *SHARD_ARRAYS
            arrays = {name: source[name] for name in list(source.keys()) if name in names}
        restore_state(self.store, arrays)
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
