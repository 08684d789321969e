"""TensorBoard event files, written without either framework."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

_BINS = 30


class EventFile:
    """One event file. It is opened for each write, so nothing needs flushing or closing."""

    def __init__(self, logdir: Path) -> None:
        os.makedirs(logdir, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.gradpipe.{secrets.token_hex(4)}"
        self._path = Path(logdir, name)
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def _append(self, event: Event) -> None:
        with open(self._path, "ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def write(self, step: int, gradients: Sequence[tuple[str, ndarray, float]]) -> None:
        """For each name, a histogram of the finite values, and the moving RMS."""
        event = Event(wall_time=time.time(), step=step)
        for name, value, rms in gradients:
            event.summary.value.add(tag=f"{name}/gradient_rms", simple_value=rms)
            finite = value[np.isfinite(value)].astype(np.float64)
            if finite.size:
                low, high = finite.min(), finite.max()
                counts, edges = np.histogram(finite, np.linspace(low, high, _BINS + 1))
                histogram = event.summary.value.add(tag=f"{name}/gradient").histo
                histogram.min, histogram.max, histogram.num = low, high, finite.size
                histogram.sum, histogram.sum_squares = finite.sum(), finite @ finite
                histogram.bucket_limit.extend(edges[1:])
                histogram.bucket.extend(counts)
        self._append(event)
