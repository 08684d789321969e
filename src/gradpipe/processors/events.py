"""TensorBoard event files, written without a framework."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.summary.writer.record_writer import RecordWriter

from gradpipe.pipeline.context import Sample

_BINS = 30


def _fill_histogram(histogram: HistogramProto, values: ndarray) -> None:
    histogram.min, histogram.max = values.min(), values.max()
    histogram.num = values.size
    histogram.sum = values.sum()
    histogram.sum_squares = values @ values
    counts, edges = np.histogram(values, np.linspace(histogram.min, histogram.max, _BINS + 1))
    histogram.bucket_limit.extend(edges[1:])
    histogram.bucket.extend(counts)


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

    def write(self, step: int, samples: Sequence[Sample], moving_rms: Sequence[float]) -> None:
        """Append an event with each gradient's moving RMS, and a histogram of its finite values."""
        event = Event(wall_time=time.time(), step=step)
        for sample, rms in zip(samples, moving_rms, strict=True):
            name = sample.name
            values = sample.value
            event.summary.value.add(tag=f"{name}/gradient_rms", simple_value=rms)
            finite = values[np.isfinite(values)].astype(np.float64)
            if finite.size:
                _fill_histogram(event.summary.value.add(tag=f"{name}/gradient").histo, finite)
        self._append(event)
