"""Running the processors for one step. Front ends supply gradients, and apply the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from . import reduction
from .backend import Backend, Parameter, Tensor, Workers
from .context import Context, Gate, Shared, gates_of
from .entries import Entry
from .gradients import Gradients, entries_of, rebuilt
from .pipeline import Pipeline
from .processor import GradientProcessor
from .stages import NO_OVERFLOW, OVERFLOWED, ImplicitGate, OverflowGate, Stage

__all__ = ["MicroBatch", "Pipeline", "Run", "raise_for"]  # Saved optimizers look here for Pipeline.


class MicroBatch(NamedTuple):
    """One replica's gradients, with any loss scale undone."""

    grads: Gradients
    weight: Tensor


class Run:
    """One step. In a graph, each stage that can stop the step nests the rest in a branch."""

    def __init__(
        self, pipeline: Pipeline, ops: Backend, workers: Workers, apply: Callable[[Gradients], None]
    ) -> None:
        self.pipeline, self.ops, self.workers, self._apply = pipeline, ops, workers, apply
        self.memory, self.parameters = pipeline.memory, pipeline.parameters
        own = pipeline.traces, pipeline.warned
        self.shared = Shared(ops, workers, self.memory, self.parameters, *own)

    def step(
        self, replicas: Sequence[MicroBatch], overflow: Tensor = None, forget_strings: bool = True
    ) -> None:
        """``overflow`` is given under loss scaling: whether any gradient is not finite.

        A front end whose gradients outlast the step calls `forget_strings` when they go.
        """
        ops = self.ops
        if overflow is not None:
            blamed = self.memory.read(OVERFLOWED, np.float64(NO_OVERFLOW))
            for grads, _ in replicas if ops.known(overflow) is not False else ():
                culprit = ops.where(overflow, grads.blame_non_finite(), NO_OVERFLOW)
                blamed = ops.maximum(blamed, culprit)
            self.memory.write(OVERFLOWED, blamed)
        lanes = []
        for grads, weight in replicas:
            useless = weight <= 0
            if overflow is not None and "window" in self.pipeline.roles:
                useless = overflow | useless
            lanes.append(MicroBatch(self._discard(grads, useless), weight))
        self._run(0, lanes)
        if forget_strings:
            self.forget_strings()

    def _held(self) -> Tensor:
        """How many calls the windows hold."""
        return sum(self.memory.read(key, np.int64(0)) for key in self.pipeline.window_counts)

    def forget_strings(self) -> None:
        """A table remembers a string for as long as a gradient may refer to it. An update ends
        that, but a frozen table, or one whose steps are skipped, gets none."""
        if stores := self.pipeline.string_tables():

            def forget(held: int) -> None:
                for store in () if held else stores:
                    store.forget_unused()

            self.ops.host(forget, [self._held()])

    def flush(self, replicas: int = 1) -> None:
        """End a partly filled window."""
        ledger, ops, shared = self.pipeline.ledger, self.ops, self.shared
        roles, shared.flushing = [stage.processor.role for stage in self.pipeline.stages], True

        def release() -> None:
            first = roles.index("window")
            shared.reduced = "reduce" in roles[:first]
            nothing = MicroBatch(Gradients([], [], ops, self.workers), np.float64(0))
            self._run(first, [nothing] * (1 if shared.reduced else replicas))

        ops.branch(
            self._held() > 0,
            release,
            lambda: ledger.ended(ledger.code("nothing to flush"), None, ops),
        )

    def _discard(self, grads: Gradients, useless: Tensor) -> Gradients:
        """A micro-batch that overflowed or weighs nothing goes on as zeros, even if it was NaN."""
        if (known := self.ops.known(useless)) is False:
            return grads
        entries = entries_of(grads)
        tensors = [e.value for e in entries] + [e.ids for e in entries if e.ids is not None]
        sparse = [e.ids is not None for e in entries] + [True] * (len(tensors) - len(entries))
        results = self.ops.discard(useless, tensors, sparse)
        ids = iter(results[len(entries) :])
        return rebuilt(
            grads,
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
            ],
        )

    def _run(self, start: int, lanes: list[MicroBatch]) -> None:
        stages, shared = self.pipeline.stages, self.shared
        for number in range(start, len(stages)):
            stage = stages[number]
            processor = stage.processor
            if isinstance(processor, ImplicitGate) and processor.idle(shared, lanes[0].weight):
                continue
            if processor.role == "reduce" and len(lanes) > 1:
                how = processor.sums_replicas(), self.parameters, self.ops
                lanes = [MicroBatch(*reduction.across_replicas(lanes, *how))]
            contexts, results = [], []
            for lane, (grads, weight) in enumerate(lanes):
                prefix = f"{stage.prefix[:-1]}@{lane}/" if lane else stage.prefix
                contexts.append(Context(shared, prefix, stage.declared, weight))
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
        self.pipeline.ledger.applied(
            shared.global_norm, shared.clips, len(self.parameters), self.ops
        )

    def _resume(
        self, processor: GradientProcessor, contexts: list[Context], results: list[Gradients]
    ) -> list[MicroBatch]:
        lanes = [
            MicroBatch(processor.on_continue(grads, context), context.weight)
            for grads, context in zip(results, contexts, strict=True)
        ]
        self.shared.reduced |= processor.role == "reduce"
        return lanes

    def _ending(self, stage: Stage, contexts: list[Context]) -> Tensor:
        """The number, from 1, of the last gate that is closed on any worker; 0 or None if none."""
        ops, gates = self.ops, gates_of(contexts[0])
        ending = None
        for context in contexts:
            for number, gate in enumerate(gates_of(context), 1):
                if ops.known(gate.predicate) is not False:
                    closed = ops.stack([gate.predicate])[0] * number
                    ending = closed if ending is None else ops.maximum(ending, closed)
        if self.workers.size > 1 and (not stage.builtin or any(not gate.hold for gate in gates)):
            # After the reduction all see the same gradients, but an overflow is each one's own.
            local = isinstance(stage.processor, OverflowGate) or not stage.builtin
            if local or not self.shared.reduced:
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

    def _stop(self, stage: Stage, ending: Tensor, contexts: list[Context]) -> None:
        ops, ledger = self.ops, self.pipeline.ledger
        gates: list[Gate] = max((gates_of(context) for context in contexts), key=len)
        reasons = ["error" if gate.error else gate.reason for gate in gates] + ["another worker"]
        which = ops.cast(ops.minimum(ending, len(reasons)) - 1, "int64")
        code = ops.take(ops.stack([ledger.code(reason) for reason in reasons]), which)
        ledger.ended(code, self.shared.global_norm, ops)
        if not gates or not all(gate.hold for gate in gates):
            holds = ops.take(ops.stack([*(gate.hold for gate in gates), False]), which) > 0
            holds = holds if any(gate.hold for gate in gates) else False
            ops.branch(holds, lambda: None, lambda: self._skip(stage, ending, contexts, gates))

    def _skip(
        self, stage: Stage, ending: Tensor, contexts: list[Context], gates: list[Gate]
    ) -> None:
        ops, ledger = self.ops, self.pipeline.ledger
        culprit = ops.stack([-1])[0]
        for context in contexts:
            for blame in dict.fromkeys(gate.blame for gate in gates_of(context)):
                culprit = culprit if blame is None else ops.maximum(culprit, blame())
            stage.processor.on_skip(context)
        culprit = self.workers.highest(culprit)
        ledger.skipped(culprit, len(self.parameters), ops)
        for number, gate in enumerate(gates, 1):
            counts = abs(ending - number) < 0.5
            if gate.error is not None and ops.fixed_shapes:
                ledger.failed(counts, gate.error, gate.reason, culprit, ops)
            elif gate.error is not None:
                raise_for(gate, counts, culprit, self.parameters, ops)


def raise_for(
    gate: Gate, failed: Tensor, culprit: Tensor, parameters: Sequence[Parameter], ops: Backend
) -> None:
    assert gate.error is not None
    names = ["a parameter", *(parameter.name for parameter in parameters)]
    messages = [gate.reason.replace("{}", name) for name in names]
    ops.check(failed, gate.error, messages, ops.cast(culprit + 1, "int64"))
