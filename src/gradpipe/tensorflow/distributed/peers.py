"""A strategy's workers as `gradpipe.tables.stores.peers.Peers`, over TensorFlow's own all-to-all.

It runs eagerly, also from a graph's callbacks. Those keep their program's order (see `callback`),
so all workers make the same exchanges in turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy import ndarray

from .workers import StrategyWorkers

_GROUP = 0x67726164  # TensorFlow numbers its own groups and instances upwards from 1.
_MEETING, _SIZES, _DATA = range(2**30, 2**30 + 3)  # An instance has one shape for good.
_BLOCK_BYTES = 16 << 20


class StrategyPeers:
    def __init__(self, strategy: tf.distribute.Strategy, size: int) -> None:
        device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
        self._device = device.replace(device_type="CPU", device_index=0).to_string()
        self.size = size
        self.rank = int(self._all_to_all(np.arange(size).repeat(2).reshape(size, 2), _SIZES)[0, 0])

    def _all_to_all(self, rows: ndarray, instance: int, seconds: float = 0) -> ndarray:
        """Send each worker its row of an int64 matrix."""
        with tf.init_scope(), tf.device(self._device):
            return tf.raw_ops.CollectiveAllToAllV2(
                input=rows,
                group_size=self.size,
                group_key=_GROUP,
                instance_key=instance,
                ordering_token=[],
                timeout_seconds=seconds,
            ).numpy()

    def meet(self, seconds: float) -> bool:
        """Say whether all workers call this in time. If not, all their collectives end."""
        try:
            self._all_to_all(np.zeros((self.size, 1), np.int64), _MEETING, seconds)
        except tf.errors.DeadlineExceededError:
            return False
        return True

    def exchange(self, parts: Sequence[ndarray], sizes: list[int] | None = None) -> list[ndarray]:
        """Exchange in blocks, padded to the longest message of any worker, whatever ``sizes``."""
        lengths = [len(part) for part in parts]
        told = self._all_to_all(np.array([(length, max(lengths)) for length in lengths]), _SIZES)
        received = [np.empty(size, np.uint8) for size in told[:, 0]]
        longest = int(told[:, 1].max())
        for start in range(0, longest, _BLOCK_BYTES):
            width = _rounded_up(min(longest - start, _BLOCK_BYTES))
            span = slice(start, start + width)
            block = np.zeros((self.size, width), np.uint8)
            for row, part in zip(block, parts, strict=True):
                row[: len(part[span])] = part[span]
            block = self._all_to_all(block.view(np.int64), _DATA + width // 8).view(np.uint8)
            for row, part in zip(block, received, strict=True):
                part[span] = row[: len(part[span])]
        return received


def _rounded_up(size: int) -> int:
    """Round up to three significant bits, and to whole words, so that there are few shapes."""
    unit = 1 << max(size.bit_length() - 3, 3)
    return size + -size % unit


_known: weakref.WeakKeyDictionary[tf.distribute.Strategy, StrategyPeers | None] = (
    weakref.WeakKeyDictionary()
)


def peers_of(strategy: tf.distribute.Strategy) -> StrategyPeers | None:
    """Return a strategy's one object, by which tables know that they travel together, or None."""
    if strategy not in _known:
        size = StrategyWorkers(strategy).size if strategy.num_replicas_in_sync > 1 else 1
        _known[strategy] = StrategyPeers(strategy, size) if size > 1 else None
    return _known[strategy]
