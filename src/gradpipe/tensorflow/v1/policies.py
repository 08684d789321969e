"""TFRA's restrict policies, which say what `Variable.restrict` removes."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.tensorflow.graph import Tensor, callback

from .readers import UsageReader


class RestrictPolicy:
    """The base of a ``restrict_policy`` of your own, for the `Variable` ``var``.

    `apply_update` is called with the distinct ids of each lookup whose gradient is computed. A
    row's optimizer state goes with the row, so ``params_in_slots`` is empty.

    Example:
        >>> class Never(v1.RestrictPolicy):
        ...     def apply_update(self, ids):
        ...         return tf.no_op()
        ...     def apply_restriction(self, num_reserved, **kwargs):
        ...         return tf.no_op()
        >>> v1.Variable(restrict_policy=Never).restrict(0)
    """

    def __init__(self, var: Any) -> None:
        self.var = var
        self.params_in_slots: list[Any] = []

    @property
    def status(self) -> Any:
        """The table of what it has noted for each id."""
        return None

    def apply_update(self, ids: Tensor) -> Tensor:
        """Make the operation that notes a use of these ids."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_update.")

    def apply_restriction(self, num_reserved: int, **kwargs: Any) -> Tensor:
        """Make the operation that leaves at most ``num_reserved`` rows."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_restriction.")


class ByUsage(RestrictPolicy):
    """Goes by what a table notes of its rows' updates anyway, so that training does no more work.

    A subclass, or a policy that is made by hand, is told of every use. It keeps a table for that.
    """

    measure: str
    eviction: str

    def __init__(self, var: Any) -> None:
        super().__init__(var)
        self.follows_training = var.restrict_policy is type(self) and type(self) in BUILT_IN
        self._counted = var
        if not self.follows_training:
            kind = next(kind for kind in BUILT_IN if isinstance(self, kind))
            name = f"{var.name}-status"
            self._counted = type(var)(
                var.key_dtype, name=name, trainable=False, restrict_policy=kind
            )
        self._status = UsageReader(self._counted.table, var.key_dtype, self.measure)

    @property
    def status(self) -> UsageReader:
        """It has ``lookup``, ``export`` and ``size``."""
        return self._status

    def apply_update(self, ids: Tensor) -> Tensor:
        """Note a use of these ids. One that has no row gets it, with its first value."""
        ids = tf.reshape(tf.convert_to_tensor(ids, self.var.key_dtype), [-1])
        return tf.group(callback(lambda keys: self._touch(np.unique(keys), 1), [ids], []))

    def _touch(self, ids: ndarray, counts: ndarray | int) -> None:
        table = self._counted.table
        with table.store.lock:
            keys, kind, _ = table.store.space.parse(ids)
            table.store.local.touch(keys, kind, table.lookup(ids, training=True), counts)

    def load_status(self, ids: ndarray, values: ndarray) -> None:
        """Take over TFRA's counts, or the order of its timestamps.

        :meta private:
        """
        table = self._counted.table
        if self.follows_training:
            has_row = table.usage(ids)["last_update"] >= 0
            ids = ids[has_row]
            values = values[has_row]
        if self.measure == "score":
            self._touch(ids, values - table.usage(ids)["score"].clip(0))
            return
        order = np.argsort(values, kind="stable")
        for same_time in np.split(ids[order], np.flatnonzero(np.diff(values[order])) + 1):
            self._touch(same_time, 1)

    def apply_restriction(self, num_reserved: int, **kwargs: Any) -> Tensor:
        """Keep ``num_reserved`` rows, if there are more than ``trigger``."""
        trigger = kwargs.pop("trigger", None)
        trigger = num_reserved if trigger is None else trigger
        checks.integer("num_reserved", num_reserved, 0)
        checks.integer("trigger", trigger, 0)
        if kwargs:
            raise TypeError(f"restrict has no option {next(iter(kwargs))}. It takes trigger.")
        table = self.var.table
        counted = self._counted.table

        def evict() -> None:  # Not by the table's own eviction, under which counts would age.
            with table.store.lock:
                if len(table) > max(trigger, num_reserved):
                    keys = counted.keys()
                    order = np.argsort(counted.usage(keys)[self.measure], kind="stable")
                    leaving = keys[order[: max(len(keys) - num_reserved, 0)]]
                    table.remove(leaving)
                    counted.remove(leaving)

        return tf.group(callback(evict, [], []))


class TimestampRestrictPolicy(ByUsage):
    """With this ``restrict_policy``, `Variable.restrict` keeps the rows that were updated last.

    Its ``status`` gives the number of each row's last update in ``var``.

    Example:
        >>> table = v1.Variable(restrict_policy=v1.TimestampRestrictPolicy)
        >>> table.upsert([1, 2, 3], np.ones((3, 1)))
        >>> table.restrict(2)
        >>> int(table.size())
        2
    """

    measure = "last_update"
    eviction = "lru"


class FrequencyRestrictPolicy(ByUsage):
    """With this ``restrict_policy``, `Variable.restrict` keeps the rows with the most updates.

    Its ``status`` gives the number of updates of each row of ``var``.

    Example:
        >>> table = v1.Variable(restrict_policy=v1.FrequencyRestrictPolicy)
        >>> table.upsert([1, 2, 3], np.ones((3, 1)))
        >>> table.restrict(2, trigger=5)  # Only once there are more than 5.
        >>> int(table.size())
        3
    """

    measure = "score"
    eviction = "lfu"


BUILT_IN = TimestampRestrictPolicy, FrequencyRestrictPolicy


def noting_use(policy: RestrictPolicy | None, ids: Tensor, rows: Tensor) -> Tensor:
    """Pass a lookup's rows on, and tell a policy of their ids when their gradient is computed."""
    if policy is None or getattr(policy, "follows_training", False):
        return rows

    @tf.custom_gradient
    def noted(rows: Tensor) -> Any:
        def gradient(upstream: Tensor) -> Tensor:
            update = policy.apply_update(tf.unique(tf.reshape(ids, [-1])).y)
            with tf.control_dependencies([] if update is None else [tf.group(update)]):
                return tf.identity(upstream)

        return tf.identity(rows), gradient

    return noted(rows)
