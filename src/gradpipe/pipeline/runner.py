"""Running the processors for one step. Front ends supply gradients, and apply the result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from . import stages as plan
from .accumulate import Accumulate
from .allreduce import AllReduce
from .backend import Backend, Memory, Parameter, Tensor, Workers
from .checks import non_finite
from .gradients import Entry, Gradients
from .health import Health
from .history import Trace
from .ledger import Ledger
from .processor import Context, Gate, GradientProcessor, State

_TRACE = "trace/"


class Piece(NamedTuple):
    """One replica's micro-batch, with any loss scale undone."""

    grads: Gradients
    weight: Any


class Pipeline:
    """A list of processors, with their state and the record of their steps."""

    def __init__(self, processors: Iterable[GradientProcessor], memory: Memory) -> None:
        self.processors = plan.check_processors(processors)
        plan.warn_of_order(self.processors)
        self.memory = memory
        self.ledger = Ledger(memory)
        self.parameters: list[Parameter] = []
        self.stages: list[plan.Stage] = []
        self._bound: tuple[Any, ...] | None = None
        self._ordered = list(self.processors)
        self._traces: dict[str, Trace] = {}
        self._event_files: dict[str, Any] = {}
        self._warned: set[str] = set()

    def bind(
        self, parameters: list[Parameter], names: Sequence[str], implicit: AllReduce | None = None
    ) -> None:
        """Check the processors against the parameters, if either has changed since last time."""
        if self._bound == (self.processors, parameters, implicit):
            return
        processors = plan.check_processors(self.processors)
        if processors != self._ordered:
            plan.warn_of_order(processors)
        for processor in processors:
            processor._bind(names)
        stages = plan.stages(processors, implicit)
        if set(self._open_windows(self.stages)) - set(self._open_windows(stages)):
            raise RuntimeError(
                "Accumulate was removed while it held gradients, which would be lost. "
                "Put it back and call flush() first."
            )
        self.stages, self.parameters, self._ordered = stages, parameters, processors
        self._bound = (processors, parameters, implicit)

    def has(self, kind: Any) -> bool:
        return any(isinstance(processor, kind) for processor in self.processors)

    def _open_windows(self, stages: Sequence[plan.Stage]) -> list[str]:
        prefixes = [stage.prefix for stage in stages if isinstance(stage.processor, Accumulate)]
        return [prefix for prefix in prefixes if self.memory.peek(prefix + "count", 0) > 0]

    @property
    def holding(self) -> bool:
        """Whether a window is partly filled."""
        return bool(self._open_windows(self.stages))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def trace(self, prefix: str, parameter: Parameter) -> Trace:
        key = f"{_TRACE}{prefix}{parameter.key}"
        if key not in self._traces:
            self._traces[key] = Trace()
        return self._traces[key]

    def event_file(self, logdir: str) -> Any:
        from .events import EventFile

        if logdir not in self._event_files:
            self._event_files[logdir] = EventFile(logdir)
        return self._event_files[logdir]

    def health(self) -> Health:
        traces = {key.split("/", 2)[2]: self._traces[key] for key in sorted(self._traces)[::-1]}
        return self.ledger.health(self.parameters, traces)

    def host_state(self, workers: Workers) -> dict[str, ndarray]:
        """What is saved beside the front end's memory."""
        traces = {key: trace.data.copy() for key, trace in self._traces.items()}
        return {"worker": np.array([workers.rank, workers.size]), **traces}

    def check_saved(self, state: dict[str, Any], workers: Workers) -> None:
        """Refuse another worker's half-filled window."""
        rank, size = np.asarray(state.get("worker", (workers.rank, workers.size))).tolist()
        counts = [key for key in state if key.startswith("Accumulate#") and key.endswith("/count")]
        if (rank, size) != (workers.rank, workers.size) and any(state[key] > 0 for key in counts):
            raise ValueError(
                f"This optimizer state holds a half-filled window of rank {rank} of {size}, but "
                f"this is rank {workers.rank} of {workers.size}. Load each rank's own state, or "
                "save after an applied update or after flush()."
            )

    def load_host_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take what `host_state` gave, and return the rest, which is the front end's memory."""
        self._traces = {key: Trace(data) for key, data in state.items() if key.startswith(_TRACE)}
        return {k: v for k, v in state.items() if k != "worker" and not k.startswith(_TRACE)}


class Run:
    """One step. In a graph, each stage that can stop the step nests the rest in a branch."""

    def __init__(
        self, pipeline: Pipeline, ops: Backend, workers: Workers, apply: Callable[[Gradients], None]
    ) -> None:
        self.pipeline, self.ops, self.workers, self._apply = pipeline, ops, workers, apply
        self.memory, self.parameters = pipeline.memory, pipeline.parameters
        self.flushing = False
        self.reduced = False
        self.global_norm: Tensor = None
        self.clips: list[Any] = []

    def step(self, pieces: Sequence[Piece], overflow: Tensor = None) -> None:
        """``overflow`` is given under loss scaling: whether any piece is not finite."""
        ops = self.ops
        if overflow is not None:
            blamed = self.memory.read(plan.SPOILED, np.float64(-2))
            for grads, _ in pieces if ops.known(overflow) is not False else ():
                culprit = ops.where(overflow, non_finite(grads)[1](), -2.0)
                blamed = ops.maximum(blamed, culprit)
            self.memory.write(plan.SPOILED, blamed)
        lanes = []
        for grads, weight in pieces:
            useless = weight <= 0
            if overflow is not None and self.pipeline.has(Accumulate):
                useless = overflow | useless
            lanes.append(Piece(self._discard(grads, useless), weight))
        self._run(0, lanes)

    def flush(self, replicas: int = 1) -> None:
        """End a partly filled window."""
        ledger, ops, stages = self.pipeline.ledger, self.ops, self.pipeline.stages
        windows = [i for i, stage in enumerate(stages) if isinstance(stage.processor, Accumulate)]
        held = sum(self.memory.read(stages[i].prefix + "count", np.int64(0)) for i in windows)
        self.flushing = True

        def release() -> None:
            self.reduced = any(isinstance(s.processor, AllReduce) for s in stages[: windows[0]])
            nothing = Piece(Gradients([], [], ops, self.workers), np.float64(0))
            self._run(windows[0], [nothing] * (1 if self.reduced else replicas))

        ops.branch(
            held > 0, release, lambda: ledger.ended(ledger.code("nothing to flush"), None, ops)
        )

    def _discard(self, grads: Gradients, useless: Tensor) -> Gradients:
        """A piece that overflowed or weighs nothing goes on as zeros, even if it was NaN."""
        known, entries = self.ops.known(useless), grads._entries
        if known is False:
            return grads
        tensors = [e.value for e in entries] + [e.ids for e in entries if e.ids is not None]
        sparse = [e.ids is not None for e in entries] + [True] * (len(tensors) - len(entries))
        results = self.ops.discard(useless, tensors, sparse)
        ids = iter(results[len(entries) :])
        return grads._with(
            [
                Entry(
                    e.parameter,
                    value,
                    None if e.ids is None else next(ids),
                    None,
                    e.factor,
                    not known,
                )
                for e, value in zip(entries, results, strict=False)
            ]
        )

    def _run(self, start: int, lanes: list[Piece]) -> None:
        stages = self.pipeline.stages
        for number in range(start, len(stages)):
            stage = stages[number]
            processor = stage.processor
            if isinstance(processor, AllReduce):
                if len(lanes) > 1 or self.workers.size > 1:
                    lanes = [Piece(*processor._combine(lanes, self.parameters))]
                self.reduced = True
                continue
            if isinstance(processor, plan.ImplicitGate) and processor.idle(self, lanes):
                continue
            contexts, results = [], []
            for lane, (grads, weight) in enumerate(lanes):
                prefix = f"{stage.prefix[:-1]}@{lane}/" if lane else stage.prefix
                contexts.append(Context(self, State(self.memory, prefix, stage.declared), weight))
                results.append(processor.process(grads, contexts[-1]))
                if not isinstance(results[-1], Gradients):
                    raise TypeError(
                        f"{type(processor).__name__}.process did not return Gradients. "
                        "Return its argument, or what that one's methods give."
                    )
            ending = self._ending(stage, contexts)
            stop = False if ending is None else self.ops.known(ending > 0)
            if stop is False:
                lanes = self._resume(processor, contexts, results)
                continue
            self._branch(number, ending, contexts, results)
            return
        self._apply(lanes[0].grads)
        self.pipeline.ledger.applied(self.global_norm, self.clips, len(self.parameters), self.ops)

    @staticmethod
    def _resume(
        processor: GradientProcessor, contexts: list[Context], results: list[Gradients]
    ) -> list[Piece]:
        return [
            Piece(processor._resume(grads, context), context.weight)
            for grads, context in zip(results, contexts, strict=True)
        ]

    def _ending(self, stage: plan.Stage, contexts: list[Context]) -> Tensor:
        """The number, from 1, of the last gate that is closed on any worker; 0 or None if none."""
        ops, gates = self.ops, contexts[0]._gates
        ending = None
        for context in contexts:
            for number, gate in enumerate(context._gates, 1):
                if ops.known(gate.predicate) is not False:
                    closed = ops.stack([gate.predicate])[0] * number
                    ending = closed if ending is None else ops.maximum(ending, closed)
        if self.workers.size > 1 and (not stage.builtin or any(not gate.hold for gate in gates)):
            # After the reduction all see the same gradients, but an overflow is each one's own.
            local = isinstance(stage.processor, plan.OverflowGate) or not stage.builtin
            if local or not self.reduced:
                ending = self.workers.highest(ops.stack([0 if ending is None else ending])[0])
        return ending

    def _branch(
        self, number: int, ending: Tensor, contexts: list[Context], results: list[Gradients]
    ) -> None:
        stage = self.pipeline.stages[number]
        self.ops.branch(
            ending > 0,
            lambda: self._stop(stage, ending, contexts),
            lambda: self._run(number + 1, self._resume(stage.processor, contexts, results)),
        )

    def _stop(self, stage: plan.Stage, ending: Tensor, contexts: list[Context]) -> None:
        ops, ledger = self.ops, self.pipeline.ledger
        gates: list[Gate] = max((context._gates for context in contexts), key=len)
        reasons = ["error" if gate.error else gate.reason for gate in gates] + ["another worker"]
        which = ops.cast(ops.minimum(ending, len(reasons)) - 1, "int64")
        code = ops.take(ops.stack([ledger.code(reason) for reason in reasons]), which)
        ledger.ended(code, self.global_norm, ops)
        if gates and gates[0].hold:
            return
        culprit = ops.stack([-1])[0]
        for context in contexts:
            if context._gates and context._gates[0].blame is not None:
                culprit = ops.maximum(culprit, context._gates[0].blame())
            stage.processor._stopped(context)
        culprit = self.workers.highest(culprit)
        ledger.skipped(culprit, len(self.parameters), ops)
        for number, gate in enumerate(gates, 1):
            if gate.error is not None and ops.fixed_shapes:
                ledger.failed(ending >= number, gate.error, gate.reason, culprit, ops)
            elif gate.error is not None:
                raise_for(gate, ending >= number, culprit, self.parameters, ops)


def raise_for(
    gate: Gate, failed: Tensor, culprit: Tensor, parameters: Sequence[Parameter], ops: Backend
) -> None:
    assert gate.error is not None
    names = ["a parameter", *(parameter.name for parameter in parameters)]
    messages = [gate.reason.format(name) for name in names]
    ops.check(failed, gate.error, messages, ops.cast(culprit + 1, "int64"))
