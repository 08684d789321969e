"""What every framework's optimizer keeps between steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradpipe.tables.stores.protocol import Store

from .backend import Backend, Memory, Parameter, Workers
from .context import TRACES
from .health import Health
from .history import Trace
from .joined.host_tables import HostTables
from .joined.window import by_parameter
from .ledger import TRANSIENT, Ledger
from .numpy_backend import NumpyBackend
from .processor import GradientProcessor
from .stages import Stage, check_processors, stages_of, window_counts
from .validation import check_state
from .window import merge_piles

SavedState = dict[str, Any]  # Arrays, and tensors of the front end, by their keys in the memory.


class Pipeline:
    """A list of processors, with their state and the record of their steps."""

    def __init__(self, processors: Iterable[GradientProcessor], memory: Memory) -> None:
        self.processors = check_processors(processors)
        self._start(memory, Ledger(memory), {})

    def _start(self, memory: Memory, ledger: Ledger, traces: dict[str, Trace]) -> None:
        self.memory = memory
        self.ledger = ledger
        self.traces = traces
        self.parameters: list[Parameter] = []
        self.stages: list[Stage] = []
        self.window_counts: list[str] = []
        self.roles: set[str | None] = set()
        self.warned: set[str] = set()
        self._stores: list[Store] = []
        self._host_tables: HostTables | None = None
        self._bound: tuple[object, ...] | None = None

    def __getstate__(self) -> dict[str, object]:
        self.ledger.count_waiting_clips()
        kept = {name: getattr(self, name) for name in ("processors", "memory", "ledger")}
        return {**kept, "_traces": self.traces}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.processors = state["processors"]
        self._start(state["memory"], state["ledger"], state["_traces"])

    def bind(
        self,
        parameters: list[Parameter],
        names: Sequence[str],
        implicit: GradientProcessor | None = None,
    ) -> None:
        """Check the processors against the parameters, if either has changed since last time.

        ``names`` are all that a processor may refer to, also of parameters that are not trained.
        ``implicit`` is the reduction that the front end needs if none is listed.
        """
        if self._bound == (self.processors, parameters, implicit):
            return
        processors = check_processors(self.processors)
        for processor in processors:
            processor.check_names(names)
        stages = stages_of(processors, implicit)
        if self._holding(set(self.window_counts) - set(window_counts(stages))):
            raise RuntimeError(
                "Accumulate was removed while it held gradients, which would be lost. "
                "Put it back and call flush() first."
            )
        self.stages = stages
        self.parameters = parameters
        self.window_counts = window_counts(stages)
        self.roles = {processor.role for processor in processors}
        self._stores = [p.store for p in parameters if p.store is not None]
        self._host_tables = None
        self._bound = (processors, parameters, implicit)
        for parameter in parameters:
            if parameter.store is not None:
                parameter.store.note_processors(self, parameter.name)

    def host_tables(self, ops: Backend) -> HostTables:
        if self._host_tables is None:
            self._host_tables = HostTables(self.parameters, ops)
        return self._host_tables

    def freezes(self, name: str) -> bool:
        return any(processor.freezes(name) for processor in self.processors)

    def _holding(self, counts: Iterable[str]) -> bool:
        """Say whether any of the windows that count under these keys is partly filled."""
        return any(self.memory.peek(key, 0) > 0 for key in counts)

    @property
    def holding(self) -> bool:
        """Whether a window is partly filled."""
        return self._holding(self.window_counts)

    def string_tables(self) -> list[Store]:
        """Return the tables whose ids are strings, or will be."""
        return [
            store
            for store in self._stores
            if store.space.has_strings or store.space.expects_strings
        ]

    def health(self) -> Health:
        traces: dict[str, Trace] = {}
        for key in sorted(self.traces):  # Of several processors' traces, the first one's counts.
            _, _processor, parameter_key = key.split("/", 2)
            traces.setdefault(parameter_key, self.traces[key])
        return self.ledger.health(self.parameters, traces)

    def state(self, ops: Backend, workers: Workers) -> SavedState:
        """Return all that is saved. ``ops`` must take the values of the front end's memory."""
        self.ledger.count_waiting_clips()
        values = self.memory.save()
        lasting = {key: value for key, value in values.items() if not key.startswith(TRANSIENT)}
        traces = {key: trace.data.copy() for key, trace in self.traces.items()}
        return {
            **merge_piles(by_parameter(lasting, ops), ops),
            "worker": np.array([workers.rank, workers.size]),
            **traces,
        }

    def check_saved(self, state: SavedState, workers: Workers, ops: NumpyBackend) -> None:
        """Refuse what does not fit the parameters, and another worker's half-filled window."""
        stages = stages_of(self.processors)
        check_state(state, self.parameters, stages, ops)
        rank, size = np.asarray(state.get("worker", (workers.rank, workers.size))).tolist()
        filled = any(state.get(key, 0) > 0 for key in window_counts(stages))
        if filled and (rank, size) != (workers.rank, workers.size):
            raise ValueError(
                f"This optimizer state holds a half-filled window of rank {rank} of {size}, but "
                f"this is rank {workers.rank} of {workers.size}. Load each rank's own state, or "
                "save after an applied update or after flush()."
            )

    def load_host_state(self, state: SavedState) -> SavedState:
        """Take this object's part of what `state` gave, and return the front end's memory."""
        self.ledger.count_waiting_clips()
        self.traces.clear()  # In place, since graphs hold it.
        self.traces |= {key: Trace(data) for key, data in state.items() if key.startswith(TRACES)}
        return {key: state[key] for key in state if key != "worker" and key not in self.traces}
