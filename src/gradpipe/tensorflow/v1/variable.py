"""A table behind TFRA's ``Variable``: its methods make operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.keras_base.anchor import link_of
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings.layers import DynamicEmbedding
from gradpipe.tensorflow.graph import GraphOptimizer, Tensor, callback, in_session_graph

from . import tfra_checkpoints
from .absent import IN_VARIABLE, no_such
from .creators import CuckooHashTableCreator
from .policies import BUILT_IN, RestrictPolicy
from .readers import Readable, SlotReader
from .serving.frozen import mark_lookup
from .serving.imported import INTEGER_PIECES, ImportedTable

_COLLECTION = ("gradpipe_variables",)  # A tuple, so that a MetaGraph leaves it out.
_FIXED_ATTRIBUTES = "dim", "key_dtype", "value_dtype", "initializer", "trainable", "bp_v2"
_ID_KINDS = {tf.int64: "int64", tf.int32: "int64", tf.string: "string"}
_INTEGERS = tf.int8, tf.int32, tf.int64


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


def _integer_row(given: Any, dim: int) -> ndarray:
    """Give the row that an absent key of a table of integers reads as."""
    with tf.init_scope():
        given = given() if isinstance(given, type) else given
        given = given([dim]) if callable(given) else given
        row = tf.get_static_value(0 if given is None else given)
    if row is None:
        raise ValueError("A table of integers needs a constant initializer. Pass a number.")
    return np.broadcast_to(np.reshape(row, -1), (dim,))


class Shard:
    """What a `Variable` lists as its ``tables``. It is the one shard, so it has all rows."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        self.name = f"{variable.name.replace('/', '_')}_mht_1of1"
        self.insert = variable.upsert

    def __getattr__(self, name: str) -> Any:
        if name in ("key_dtype", "value_dtype", "saveable", "remove", "clear", "export"):
            return getattr(self._variable, name)
        raise no_such("A table's shard", name, IN_VARIABLE)

    def size(self, name: str | None = None) -> Tensor:
        return self._variable.size(name=name)

    def lookup(
        self,
        keys: Tensor,
        dynamic_default_values: Tensor = None,
        return_exists: bool = False,
        name: str | None = None,
    ) -> Tensor:
        values, exists = self._variable.lookup(keys, True, name)
        if dynamic_default_values is not None:
            values = tf.where(exists[..., None], values, dynamic_default_values)
        return (values, exists) if return_exists else values

    def accum(
        self, keys: Tensor, values_or_deltas: Tensor, exists: Tensor, name: str | None = None
    ) -> Tensor:
        values = tf.convert_to_tensor(values_or_deltas, self.value_dtype)
        return self._variable.accum(keys, tf.zeros_like(values), values, exists, name)


class Variable(Readable, tf.__internal__.tracking.Trackable):
    """A table whose methods are TensorFlow operations.

    Its arguments are those of `get_variable`, which also finds a table again by its name.

    Attributes:
        table: The `gradpipe.Table` behind it.
        layer: Its `DynamicEmbedding`.
        saveable: Its placeholder. In a ``Saver``'s ``var_list``, either saves the table.
        restrict_policy: The policy that was made for it, or None.
        tables: A list of its one shard, with ``insert`` and the methods that read.
        trainable_store: Its placeholder, under the name of each lookup so far.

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
        label = "value_dtype (see a Table's row_dtype)"
        checks.choice(label, self.value_dtype, [tf.float32, *_INTEGERS])
        is_policy = isinstance(restrict_policy, type) and issubclass(
            restrict_policy, RestrictPolicy
        )
        if restrict_policy is not None and not is_policy:
            raise TypeError(
                f"restrict_policy is {restrict_policy!r}. Pass a subclass of RestrictPolicy."
            )
        if not isinstance(kv_creator, CuckooHashTableCreator | None):
            raise ValueError(
                "kv_creator is not supported. Use DynamicEmbedding(dim, table=gp.RedisTable(...)), "
                "or its storage=gp.OnDisk(...)."
            )
        _check_one_task(devices or ())
        self.name = name
        self.dim = dim
        self.trainable = trainable and self.value_dtype.is_floating
        self.bp_v2 = bp_v2
        self.initializer = initializer
        self.devices = list(devices or ["/CPU:0"])[:1]
        self.shard_num = 1
        self.partition_fn = partitioner or _to_the_one_shard
        self.shared_name = shared_name or f"shared_name.{name}"
        self.checkpoint = checkpoint
        self.init_size = init_size
        self.kv_creator = kv_creator or CuckooHashTableCreator()
        self.short_file_name = short_file_name
        self.trainable_store: dict[str, Any] = {}
        self.adam_beta2: float | None = None  # That of graph mode's Adam, if that trains it.
        self._make_table(restrict_policy)
        self.tables = [Shard(self)]
        self.restrict_policy: Any = restrict_policy  # By its class, a policy knows that it is ours.
        if restrict_policy is not None:
            self.restrict_policy = restrict_policy(self)
            self._track_status()

    def _make_table(self, restrict_policy: Any) -> None:
        width = self.dim
        first_values = self.initializer
        if self.value_dtype.is_integer:
            first_values = self.stored(_integer_row(first_values, self.dim)[None])
            width *= INTEGER_PIECES
        self.layer = DynamicEmbedding(
            width,
            name=self.name.rpartition("/")[2],
            trainable=self.trainable,
            initializer=_initializer(first_values, width),  # type: ignore[arg-type]
            eviction=restrict_policy.eviction if restrict_policy in BUILT_IN else "lru",
        )
        # In TFRA an absent id has one value, its first, whether or not the table is trained.
        self.layer.live_tables.zeros_if_frozen = False
        self.table = self.layer.table
        anchor = self.layer.embeddings
        anchor.store.space.kind = _ID_KINDS[self.key_dtype]
        anchor.value.params = self  # TFRA's programs get from a trainable to its table by this.
        self.saveable = anchor.value
        self.imported: ImportedTable | None = None
        if anchor.saved_table is not None:
            needs_python = callable(first_values) and self.table.options.initializer is first_values
            if not needs_python:
                self.imported = ImportedTable(self)
                anchor.saved_table.restore_imported = self.imported.restore
            owners = anchor.link.owners
            anchor.saved_table.load_tfras = lambda at: tfra_checkpoints.load(self, at, bool(owners))
            if not self.checkpoint:
                anchor.saved_table.leave_rows_out()
        if self.checkpoint:
            self._track_trackable(anchor.link.state, "table_state")

    def _track_status(self) -> None:
        """Let ``tf.train.Checkpoint`` find the tables in which a policy keeps its notes."""
        for name, value in vars(self.restrict_policy).items():
            if isinstance(value, Variable) and value is not self:
                self._track_trackable(value, f"policy{name}")

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {"table": lambda *_: self.saveable} if quirks.saver_is_listing() else {}

    def _lookup_dependency(self, name: str, *args: object, **kwargs: object) -> Any:
        """Load TFRA's own checkpoint, in which the variable has a child named after it."""
        path = quirks.checkpoint_being_matched()
        if path is not None and name.startswith("tables_of_"):
            tfra_checkpoints.load(self, path, True, name.removeprefix("tables_of_"))
        return super()._lookup_dependency(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise no_such("Variable", name, IN_VARIABLE)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_ATTRIBUTES and name in vars(self):
            raise AttributeError(
                f"{name} is fixed when {self.name} is created, so assigning it would change "
                "nothing. Pass it to get_variable."
            )
        super().__setattr__(name, value)

    def stored(self, values: ndarray) -> ndarray:
        """Turn a matrix of values into the table's rows.

        :meta private:
        """
        if self.value_dtype.is_floating:
            return values
        return np.ascontiguousarray(values, "<i8").view("<u2").astype(np.float32)

    def lookup(self, keys: Tensor, return_exists: bool = False, name: str | None = None) -> Tensor:
        """Read the keys' values, with no gradient. An absent key reads as its first value."""
        keys = self._key_tensor(keys)
        values, exists = super().lookup(keys, True, name)
        values = mark_lookup(self, keys, values)
        return (values, exists) if return_exists else values

    def _read(self, keys: ndarray) -> ndarray:
        rows = self.table.lookup(keys, training=True)
        if self.value_dtype.is_floating:
            return rows
        return rows.astype("<u2").view("<i8").astype(self.value_dtype.as_numpy_dtype)

    def _as_matrix(self, keys: ndarray, values: ndarray) -> ndarray:
        if values.shape != (*keys.shape, self.dim):
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"Expected shape {[*keys.shape, self.dim]} for the values of {self.name}, got "
                f"{list(values.shape)}. Pass one row for each key.",
            )
        return values.reshape(-1, self.dim)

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

        def upsert(keys: ndarray, values: ndarray) -> None:
            keys = np.asarray(keys, self.key_dtype.as_numpy_dtype)
            self.table.upsert(keys.reshape(-1), self.stored(self._as_matrix(keys, values)))

        values = tf.convert_to_tensor(values, self.value_dtype)
        return self._operation(upsert, name, self._key_tensor(keys), values)

    def accum(
        self,
        keys: Tensor,
        old_values: Tensor,
        new_values: Tensor,
        exists: Tensor,
        name: str | None = None,
    ) -> Tensor:
        """Add the change to rows that existed, and insert the others.

        A key is passed over if it has gained or lost its row since ``exists`` was read.
        """

        def accumulate(keys: ndarray, old: ndarray, new: ndarray, existed: ndarray) -> None:
            keys = np.asarray(keys, self.key_dtype.as_numpy_dtype)
            old = self._as_matrix(keys, old)
            new = self._as_matrix(keys, new)
            keys = keys.reshape(-1)
            existed = existed.reshape(keys.shape)
            as_read = existed == (self.table.usage(keys)["last_update"] >= 0)
            distinct, first, places = np.unique(keys[as_read], True, True)
            existed, old, new = existed[as_read], old[as_read], new[as_read]
            rows = np.where(existed[first, None], self._read(distinct), new[first])
            np.add.at(rows, places[existed], (new - old)[existed])
            self.table.upsert(distinct, self.stored(rows))

        values = [tf.convert_to_tensor(x, self.value_dtype) for x in (old_values, new_values)]
        flags = tf.convert_to_tensor(exists, tf.bool)
        return self._operation(accumulate, name, self._key_tensor(keys), *values, flags)

    def remove(self, keys: Tensor, name: str | None = None) -> Tensor:
        """Remove rows, with their optimizer state."""
        return self._operation(self.table.remove, name, tf.reshape(self._key_tensor(keys), [-1]))

    def clear(self, name: str | None = None) -> Tensor:
        """Remove all rows."""
        return self._operation(lambda: self.table.remove(self.table.keys()), name)

    def restrict(self, num_reserved: int, **kwargs: Any) -> Tensor:
        """Keep ``num_reserved`` rows by the ``restrict_policy``, if there are over ``trigger``."""
        if self.restrict_policy is None:
            raise ValueError(
                f"{self.name} has no restrict_policy, so nothing says which rows to keep. Create "
                "it with restrict_policy=TimestampRestrictPolicy or FrequencyRestrictPolicy."
            )
        return self.restrict_policy.apply_restriction(num_reserved, **kwargs)

    def get_trainable_by_name(self, name: str) -> Tensor:
        """The placeholder, if a lookup has had this name, or else None."""
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}. Pass the name that a lookup was given.")
        return self.trainable_store.get(name)

    def get_slot_variables(self, optimizer: GraphOptimizer) -> list[SlotReader]:
        """List the slots that an optimizer keeps for this table."""
        slots = [optimizer.get_slot(self, name) for name in optimizer.get_slot_names()]
        return [slot for slot in slots if slot is not None]


def _to_the_one_shard(keys: Tensor, shard_num: int) -> Tensor:
    return tf.zeros(tf.shape(keys), tf.int32)


def trainable_wrapper_filter(
    iterable_object_in: Iterable[Any], test_unaggregated_function: Callable[..., bool] | None = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Divide variables into the ordinary ones and the tables' placeholders.

    Args:
        iterable_object_in: The variables.
        test_unaggregated_function: Says of each item whether it goes second, in place of that test.

    Example:
        >>> variables = [tf.Variable(0.0), v1.Variable().saveable]
        >>> [len(part) for part in v1.trainable_wrapper_filter(variables)]
        [1, 1]
    """
    is_table = test_unaggregated_function or (lambda item: link_of(item) is not None)
    dense = []
    tables = []
    for item in iterable_object_in:
        if is_table(item):
            tables.append(item)
        else:
            dense.append(item)
    return tuple(dense), tuple(tables)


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
        value_dtype: ``tf.float32``, or a type of integer for a table that is not trained.
        dim: The width of a row.
        initializer: A number, one row, or an initializer as for `Table`. By default, zeros.
        trainable: Whether optimizers train it.
        checkpoint: Whether a ``Saver`` saves it.
        kv_creator: None, or a `CuckooHashTableCreator`.
        restrict_policy: A subclass of `RestrictPolicy`, for ``restrict``.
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
                partitioner,
                shared_name,
                name=name,
                initializer=initializer,
                trainable=trainable,
                checkpoint=checkpoint,
                init_size=init_size,
                kv_creator=kv_creator,
                restrict_policy=restrict_policy,
                bp_v2=bp_v2,
                short_file_name=short_file_name,
            )
        elif scope.reuse is False and in_session_graph():
            raise ValueError(
                f"The table {name} already exists. Give this one another name, or share it with "
                "reuse=True in the variable scope."
            )
    return tables[name]
