"""A table behind TFRA's ``Variable``: its methods make operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.tables.table import Table
from gradpipe.tensorflow.embeddings.layers import DynamicEmbedding
from gradpipe.tensorflow.graph import GraphOptimizer, Tensor, callback, in_session_graph

_COLLECTION = ("gradpipe_variables",)  # A tuple, so that a MetaGraph leaves it out.
_FIXED_ATTRIBUTES = "dim", "key_dtype", "value_dtype", "initializer", "trainable", "bp_v2"
_ID_KINDS = {tf.int64: "int64", tf.int32: "int64", tf.string: "string"}


class TimestampRestrictPolicy:
    """With this ``restrict_policy``, `Variable.restrict` keeps the rows that were updated last.

    Example:
        >>> table = v1.Variable(restrict_policy=v1.TimestampRestrictPolicy)
        >>> table.upsert([1, 2, 3], np.ones((3, 1)))
        >>> table.restrict(2)
        >>> int(table.size())
        2
    """


class FrequencyRestrictPolicy:
    """With this ``restrict_policy``, `Variable.restrict` keeps the rows with the most updates.

    Example:
        >>> table = v1.Variable(restrict_policy=v1.FrequencyRestrictPolicy)
        >>> table.upsert([1, 2, 3], np.ones((3, 1)))
        >>> table.restrict(2, trigger=5)  # Only once there are more than 5.
        >>> int(table.size())
        3
    """


class CuckooHashTableConfig:
    """The ``config`` of a `CuckooHashTableCreator`, which has no settings.

    Example:
        >>> creator = v1.CuckooHashTableCreator(config=v1.CuckooHashTableConfig())
        >>> v1.Variable(dim=4, kv_creator=creator).table
        Table(dim=4, rows=0)
    """


class FileSystemSaver:
    """The ``saver`` of a `CuckooHashTableCreator`.

    Its arguments are ignored, since a table is saved inside the checkpoint.

    Example:
        >>> creator = v1.CuckooHashTableCreator(saver=v1.FileSystemSaver(proc_size=1))
        >>> v1.Variable(dim=4, kv_creator=creator).table
        Table(dim=4, rows=0)
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


@dataclass
class CuckooHashTableCreator:
    """The default ``kv_creator``: a table in this process's memory.

    Args:
        config: It is ignored.
        saver: It is ignored.

    Example:
        >>> v1.Variable(dim=4, kv_creator=v1.CuckooHashTableCreator()).table
        Table(dim=4, rows=0)
    """

    config: CuckooHashTableConfig | None = None
    saver: FileSystemSaver | None = None


def _with_strings_as_bytes(keys: ndarray) -> ndarray:
    if keys.dtype != object:
        return keys
    return np.array([key.encode() if isinstance(key, str) else key for key in keys], object)


def _initializer(given: Tensor, dim: int) -> object:
    """Translate TFRA's initializer into a `Table`'s. Its default is zeros, and it may be a row."""
    if given is None:
        return 0.0
    if tf.is_tensor(given):
        given = tf.get_static_value(given)
        if given is None:
            raise ValueError("initializer is a tensor that only a run can tell. Pass a constant.")
    elif not isinstance(given, list | tuple | ndarray):
        return given
    row = np.broadcast_to(np.float32(given).reshape(-1), (dim,))
    if (row == row[0]).all():
        return float(row[0])
    return lambda ids: np.tile(row, (len(ids), 1))


def _check_one_task(devices: Sequence[str]) -> None:
    specs = [tf.DeviceSpec.from_string(device) for device in devices]
    tasks = {spec.replace(device_type=None, device_index=None) for spec in specs}
    if len(tasks) > 1:
        raise ValueError(
            "devices are of several tasks, but a table lives in one process. Use "
            "gradpipe.tensorflow.ShardedTable, or gp.RedisTable."
        )


class _Readable:
    """TFRA's operations that read a table. A subclass says whether they give rows or a slot."""

    table: Table
    key_dtype: tf.DType
    dim: int

    def _read(self, keys: ndarray) -> ndarray:
        """Return a float32 row of values for each key."""
        raise NotImplementedError

    def _key_tensor(self, keys: Tensor) -> Tensor:
        return tf.convert_to_tensor(keys, self.key_dtype)

    def lookup(self, keys: Tensor, return_exists: bool = False, name: str | None = None) -> Tensor:
        """Read the keys' values, with no gradient. An absent key reads as its first value."""

        def read(flat_keys: ndarray) -> list[ndarray]:
            values = self._read(flat_keys)
            exists = self.table.usage(flat_keys)["last_update"] >= 0
            return [values, exists]

        keys = self._key_tensor(keys)
        values, exists = callback(read, [tf.reshape(keys, [-1])], [tf.float32, tf.bool])
        values = tf.reshape(values, tf.concat([tf.shape(keys), [self.dim]], 0), name)
        values.set_shape(keys.shape.concatenate([self.dim]))
        return (values, tf.reshape(exists, tf.shape(keys))) if return_exists else values

    def export(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        """Read all keys, in rising order, and their values."""

        def read() -> list[ndarray]:
            with self.table.store.lock:
                keys = self.table.keys()
                values = self._read(keys)
            return [_with_strings_as_bytes(keys).astype(self.key_dtype.as_numpy_dtype), values]

        keys, values = callback(read, [], [self.key_dtype, tf.float32])
        return tf.reshape(keys, [-1], name), tf.reshape(values, [-1, self.dim])

    def size(self, index: int | None = None, name: str | None = None) -> Tensor:
        """Count the rows. There is one shard, whatever the ``devices``."""
        checks.choice("index, of the one shard,", index, (None, 0))
        (count,) = callback(lambda: [np.int64(len(self.table))], [], [tf.int64])
        return tf.reshape(count, [], name)


class SlotReader(_Readable):
    """Reads one of an optimizer's slots from a table. ``get_slot`` returns one of these."""

    def __init__(self, table: Table, name: str, first_value: Tensor) -> None:
        self.table = table
        self.name = name
        self.dim = table.dim
        self._first_value = first_value
        self.key_dtype = tf.string if table.store.space.has_strings else tf.int64
        self.params = self  # TFRA's programs read a slot through this attribute.

    def _read(self, keys: ndarray) -> ndarray:
        state = self.table.state(keys)
        if self.name not in state:  # The table has had no update yet.
            return np.zeros((len(keys), self.dim), np.float32)
        return state[self.name]

    def lookup(self, keys: Tensor, return_exists: bool = False, name: str | None = None) -> Tensor:
        values, exists = super().lookup(keys, return_exists=True, name=name)
        values = tf.where(exists[..., None], values, self._first_value)
        return (values, exists) if return_exists else values


class Variable(_Readable):
    """A table whose methods are TensorFlow operations.

    Its arguments are those of `get_variable`, which also finds a table again by its name.

    Attributes:
        table: The `gradpipe.Table` behind it.
        layer: Its `DynamicEmbedding`.
        saveable: In graph mode, what stands for it in a ``Saver``'s ``var_list``.

    Example:
        >>> table = v1.Variable(tf.string, dim=2)
        >>> table.upsert(["ann"], [[1.0, 2.0]])
        >>> table.lookup(["ann", "bo"]).numpy().tolist()
        [[1.0, 2.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        key_dtype: tf.DType = tf.int64,
        value_dtype: tf.DType = tf.float32,
        dim: int = 1,
        devices: Sequence[str] | None = None,
        partitioner: Callable[..., object] | None = None,
        shared_name: str | None = None,
        name: str = "DynamicEmbedding_Variable",
        initializer: object = None,
        trainable: bool = True,
        checkpoint: bool = True,
        init_size: int = 0,
        kv_creator: CuckooHashTableCreator | None = None,
        restrict_policy: type | None = None,
        bp_v2: bool = False,
        short_file_name: bool = False,
    ) -> None:
        self.key_dtype = tf.as_dtype(key_dtype)
        self.value_dtype = tf.as_dtype(value_dtype)
        checks.choice("key_dtype", self.key_dtype, list(_ID_KINDS))
        checks.choice("value_dtype (see a Table's row_dtype)", self.value_dtype, [tf.float32])
        policies = None, TimestampRestrictPolicy, FrequencyRestrictPolicy
        checks.choice("restrict_policy", restrict_policy, policies)
        if not isinstance(kv_creator, CuckooHashTableCreator | None):
            raise ValueError(
                "kv_creator is not supported. Use DynamicEmbedding(dim, table=gp.RedisTable(...)), "
                "or its storage=gp.OnDisk(...)."
            )
        _check_one_task(devices or ())
        self.name = name
        self.dim = dim
        self.trainable = trainable
        self.bp_v2 = bp_v2
        self.initializer = initializer
        self.restrict_policy = restrict_policy
        self.layer = DynamicEmbedding(
            dim,
            name=name.rpartition("/")[2],
            trainable=trainable,
            initializer=_initializer(initializer, dim),  # type: ignore[arg-type]
            eviction="lfu" if restrict_policy is FrequencyRestrictPolicy else "lru",
        )
        # In TFRA an absent id has one value, its first, whether or not the table is trained.
        self.layer.live_tables.zeros_if_frozen = False
        self.table = self.layer.table
        anchor = self.layer.embeddings
        anchor.store.space.kind = _ID_KINDS[self.key_dtype]
        anchor.value.params = self  # TFRA's programs get from a trainable to its table by this.
        self.saveable = anchor.saveable
        if self.saveable is not None:
            self.saveable.probe = None  # A checkpoint has no placeholder for a TFRA table.
            if not checkpoint:
                saved = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
                saved.remove(self.saveable)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_ATTRIBUTES and name in vars(self):
            raise AttributeError(
                f"{name} is fixed when {self.name} is created, so assigning it would change "
                "nothing. Pass it to get_variable."
            )
        super().__setattr__(name, value)

    def _read(self, keys: ndarray) -> ndarray:
        return self.table.lookup(keys, training=True)

    def _operation(
        self, change: Callable[..., object], name: str | None, *inputs: Tensor
    ) -> Tensor:
        """Make an operation that calls ``change`` on the inputs' values, under the table's lock."""

        def run(*arrays: ndarray) -> None:
            with self.table.store.lock:
                change(*arrays)

        return tf.group(callback(run, inputs, []), name=name)

    def upsert(self, keys: Tensor, values: Tensor, name: str | None = None) -> Tensor:
        """Set the keys' rows, adding those that are absent."""
        rows = tf.reshape(tf.convert_to_tensor(values, tf.float32), [-1, self.dim])
        keys = tf.reshape(self._key_tensor(keys), [-1])
        return self._operation(self.table.upsert, name, keys, rows)

    def remove(self, keys: Tensor, name: str | None = None) -> Tensor:
        """Remove rows, with their optimizer state."""
        return self._operation(self.table.remove, name, tf.reshape(self._key_tensor(keys), [-1]))

    def clear(self, name: str | None = None) -> Tensor:
        """Remove all rows."""
        return self._operation(lambda: self.table.remove(self.table.keys()), name)

    def restrict(self, num_reserved: int, *, trigger: int | None = None) -> Tensor:
        """Keep ``num_reserved`` rows by the ``restrict_policy``, if there are over ``trigger``."""
        checks.integer("num_reserved", num_reserved, 0)
        trigger = num_reserved if trigger is None else trigger
        checks.integer("trigger", trigger, 0)
        if self.restrict_policy is None:
            raise ValueError(
                f"{self.name} has no restrict_policy, so nothing says which rows to keep. Create "
                "it with restrict_policy=TimestampRestrictPolicy or FrequencyRestrictPolicy."
            )
        measure = "score" if self.restrict_policy is FrequencyRestrictPolicy else "last_update"

        def evict() -> None:  # Not by the table's own eviction, under which counts would age.
            if len(self.table) > max(trigger, num_reserved):
                keys = self.table.keys()
                order = np.argsort(self.table.usage(keys)[measure], kind="stable")
                self.table.remove(keys[order[: len(keys) - num_reserved]])

        return self._operation(evict, None)

    def get_slot_variables(self, optimizer: GraphOptimizer) -> list[SlotReader]:
        """List the slots that an optimizer keeps for this table."""
        slots = [optimizer.get_slot(self, name) for name in optimizer.get_slot_names()]
        return [slot for slot in slots if slot is not None]


def _tables_by_name() -> dict[str, Variable]:
    """Return the default graph's register of the tables that `get_variable` has made."""
    collection = tf.compat.v1.get_collection_ref(_COLLECTION)
    if not collection:
        collection.append({})
    return collection[0]


def get_variable(
    name: str,
    key_dtype: tf.DType = tf.int64,
    value_dtype: tf.DType = tf.float32,
    dim: int = 1,
    devices: Sequence[str] | None = None,
    partitioner: Callable[..., object] | None = None,
    shared_name: str = "get_variable",
    initializer: object = None,
    trainable: bool = True,
    checkpoint: bool = True,
    init_size: int = 0,
    kv_creator: CuckooHashTableCreator | None = None,
    restrict_policy: type | None = None,
    bp_v2: bool = False,
    short_file_name: bool = False,
) -> Variable:
    """The table of this name in the present variable scope, which is made if it is new.

    ``partitioner``, ``shared_name``, ``init_size``, ``bp_v2`` and one task's ``devices`` change no
    result, and are ignored.

    Args:
        name: Its name within the scope.
        key_dtype: ``tf.int64``, ``tf.int32`` or ``tf.string``.
        value_dtype: Only ``tf.float32`` is taken.
        dim: The width of a row.
        initializer: A number, one row, or an initializer as for `Table`. By default, zeros.
        trainable: Whether optimizers train it.
        checkpoint: Whether a ``Saver`` saves it.
        kv_creator: None, or a `CuckooHashTableCreator`.
        restrict_policy: `TimestampRestrictPolicy` or `FrequencyRestrictPolicy`, for ``restrict``.
        short_file_name: Whether the scope is left out of the name.

    Example:
        >>> with tf.Graph().as_default(), tf.compat.v1.variable_scope("model"):
        ...     print(v1.get_variable("users", dim=8).name)
        model/users
    """
    scope = tf.compat.v1.get_variable_scope()
    if scope.name and not short_file_name:
        name = f"{scope.name}/{name}"
    with tf.init_scope():
        tables = _tables_by_name()
        if name not in tables:
            tables[name] = Variable(
                key_dtype,
                value_dtype,
                dim,
                devices,
                name=name,
                initializer=initializer,
                trainable=trainable,
                checkpoint=checkpoint,
                kv_creator=kv_creator,
                restrict_policy=restrict_policy,
                bp_v2=bp_v2,
            )
        elif scope.reuse is False and in_session_graph():
            raise ValueError(
                f"The table {name} already exists. Give this one another name, or share it with "
                "reuse=True in the variable scope."
            )
    return tables[name]
