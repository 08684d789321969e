"""Running the processors for one step. Front ends supply gradients, and apply the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .backend import Backend, Parameter, Workers
from .context import Context, Gate, StepState
from .entries import Entry
from .gradients import NOBODY, Gradients
from .pipeline import Pipeline  # Pickles of release 0.1.0 look for this class here.
from .reduction import MicroBatch, across_replicas
from .stages import NO_OVERFLOW, OVERFLOWED, ImplicitGate, OverflowGate, Stage
from .tensors import Flag, Scalar, Tensor


class _Outcome(NamedTuple):
    """What one processor has made of one replica's gradients."""

    grads: Gradients
    context: Context


class Run:
    """One step: the stages in turn, and then ``apply`` with what is left of the gradients.

    Until a reduction joins them, each of this process's replicas has a micro-batch of its own.
    In a graph, each stage that can stop the step nests the rest in a branch.
    """

    def __init__(
        self, pipeline: Pipeline, ops: Backend, workers: Workers, apply: Callable[[Gradients], None]
    ) -> None:
        self.pipeline = pipeline
        self.ops = ops
        self.workers = workers
        self.state = StepState(
            ops, workers, pipeline.memory, pipeline.parameters, pipeline.traces, pipeline.warned
        )
        self._apply = apply
        if ops.keeps_tables_whole:
            self.state.tables = pipeline.host_tables(ops)

    def step(
        self,
        replicas: Sequence[MicroBatch],
        overflow: Flag | None = None,
        forget_strings: bool = True,
    ) -> None:
        """Take a step. Under loss scaling, ``overflow`` says whether any gradient is not finite.

        A front end whose gradients outlast the step calls `forget_strings` itself, when they go.
        """
        if overflow is not None:
            self._note_overflow(replicas, overflow)
        batches = []
        for grads, weight in replicas:
            useless: Flag = weight <= 0
            if overflow is not None and "window" in self.pipeline.roles:
                useless = overflow | useless
            batches.append(MicroBatch(self._zeroed_if(useless, grads), weight))
        self._run_stages(0, batches)
        if forget_strings:
            self.forget_strings()

    def _note_overflow(self, replicas: Sequence[MicroBatch], overflow: Flag) -> None:
        """Keep which parameter overflowed, for the `OverflowGate` at the end of the window."""
        ops = self.ops
        memory = self.state.memory
        blamed = memory.read(OVERFLOWED, np.float64(NO_OVERFLOW))
        if ops.known(overflow) is not False:
            for batch in replicas:
                culprit = ops.where(overflow, batch.grads.blame_non_finite(), NO_OVERFLOW)
                blamed = ops.maximum(blamed, culprit)
        memory.write(OVERFLOWED, blamed)

    def _calls_in_windows(self) -> Scalar:
        return sum(self.state.memory.read(key, np.int64(0)) for key in self.pipeline.window_counts)

    def forget_strings(self) -> None:
        """Let tables forget the strings that no gradient refers to, unless a window holds some.

        An update does that too, but a frozen table, or one whose steps are skipped, gets none.
        """
        stores = self.pipeline.string_tables()

        def forget(calls_in_windows: int) -> None:
            if not calls_in_windows:
                for store in stores:
                    store.forget_unused()

        if stores:
            self.ops.host(forget, [self._calls_in_windows()])

    def flush(self, replicas: int = 1) -> None:
        """End a partly filled window, by a step that starts there and brings no gradients."""
        ledger = self.pipeline.ledger
        self.state.flushing = True

        def release() -> None:
            roles = [stage.processor.role for stage in self.pipeline.stages]
            first_window = roles.index("window")
            self.state.reduced = "reduce" in roles[:first_window]
            nothing = MicroBatch(Gradients([], [], self.ops, self.workers), np.float64(0))
            self._run_stages(first_window, [nothing] * (1 if self.state.reduced else replicas))

        def note_nothing() -> None:
            ledger.note_end(ledger.code("nothing to flush"), None, self.ops)

        self.ops.branch(self._calls_in_windows() > 0, release, note_nothing)

    def _zeroed_if(self, useless: Flag, grads: Gradients) -> Gradients:
        """Let a micro-batch that overflowed or weighs nothing go on as zeros, even if it is NaN."""
        is_useless = self.ops.known(useless)
        if is_useless is False:
            return grads
        entries = grads.entries()
        values = [entry.value for entry in entries]
        ids = [entry.ids for entry in entries if entry.ids is not None]
        sparse = [entry.ids is not None for entry in entries] + [True] * len(ids)
        results = self.ops.discard(useless, values + ids, sparse)
        new_ids = iter(results[len(values) :])
        zeroed = []
        for entry, value in zip(entries, results[: len(values)], strict=True):
            kept_ids = None if entry.ids is None else next(new_ids)
            zeroed.append(
                Entry(entry.parameter, value, kept_ids, factor=entry.factor, present=not is_useless)
            )
        return grads.with_parts(zeroed)

    def _run_stages(self, start: int, batches: list[MicroBatch]) -> None:
        """Run the stages from number ``start`` on, and apply the result unless a gate closes."""
        stages = self.pipeline.stages
        state = self.state
        for number in range(start, len(stages)):
            stage = stages[number]
            processor = stage.processor
            if isinstance(processor, ImplicitGate) and processor.is_idle(state, batches[0].weight):
                continue
            if processor.role == "reduce" and len(batches) > 1:
                summed = processor.sums_replicas()
                batches = [across_replicas(batches, summed, state.parameters, self.ops)]
            outcomes = self._process(stage, batches)
            closed_gate = self._last_closed_gate(stage, outcomes)
            if closed_gate is not None and self.ops.known(closed_gate > 0) is not False:
                self._stop_or_go_on(number, closed_gate, outcomes)
                return
            batches = self._continue(stage, outcomes)
        self._apply(batches[0].grads)
        size = len(state.parameters)
        self.pipeline.ledger.note_update(state.global_norm, state.clips, size, self.ops)

    def _process(self, stage: Stage, batches: list[MicroBatch]) -> list[_Outcome]:
        outcomes = []
        for replica, batch in enumerate(batches):
            context = Context(self.state, stage.prefix_for(replica), stage.declared, batch.weight)
            grads = stage.processor.process(batch.grads, context)
            if not isinstance(grads, Gradients):
                raise TypeError(
                    f"{type(stage.processor).__name__}.process did not return Gradients. "
                    "Return its argument, or what that one's methods give."
                )
            outcomes.append(_Outcome(grads, context))
        return outcomes

    def _continue(self, stage: Stage, outcomes: list[_Outcome]) -> list[MicroBatch]:
        """Tell a processor that the step goes on, and return what the next one gets."""
        batches = []
        for grads, context in outcomes:
            grads = stage.processor.on_continue(grads, context)
            batches.append(MicroBatch(grads, context.weight))
        if stage.processor.role == "reduce":
            self.state.reduced = True
        return batches

    def _last_closed_gate(self, stage: Stage, outcomes: list[_Outcome]) -> Tensor | None:
        """Number a stage's gates from 1, and find the last that is closed on any worker.

        If none is, this gives 0, or None where that is plain without a tensor.
        """
        ops = self.ops
        last = None
        for outcome in outcomes:
            for number, gate in enumerate(outcome.context.gates, 1):
                if ops.known(gate.predicate) is not False:
                    closed = ops.stack([gate.predicate])[0] * number
                    last = closed if last is None else ops.maximum(last, closed)
        if self.workers.size > 1 and self._workers_may_differ(stage, outcomes[0].context.gates):
            last = self.workers.highest(ops.stack([0 if last is None else last])[0])
        return last

    def _workers_may_differ(self, stage: Stage, gates: list[Gate]) -> bool:
        """Say whether a stage could close a gate on some workers and not on others."""
        if not stage.builtin:
            return True
        if all(gate.hold for gate in gates):
            return False
        # After the reduction all see the same gradients, but an overflow is each one's own.
        return isinstance(stage.processor, OverflowGate) or not self.state.reduced

    def _stop_or_go_on(self, number: int, closed_gate: Tensor, outcomes: list[_Outcome]) -> None:
        stage = self.pipeline.stages[number]
        self.ops.branch(
            closed_gate > 0,
            lambda: self._stop(stage, closed_gate, [outcome.context for outcome in outcomes]),
            lambda: self._run_stages(number + 1, self._continue(stage, outcomes)),
        )

    def _stop(self, stage: Stage, closed_gate: Tensor, contexts: list[Context]) -> None:
        """Record why the step has ended. Unless the gate only holds it, it counts as skipped."""
        ops = self.ops
        ledger = self.pipeline.ledger
        gates: list[Gate] = max((context.gates for context in contexts), key=len)
        # A user's processor may have set more gates on another worker than here.
        reasons = ["error" if gate.error else gate.reason for gate in gates] + ["another worker"]
        index = ops.cast(ops.minimum(closed_gate, len(reasons)) - 1, "int64")
        codes = ops.stack([ledger.code(reason) for reason in reasons])
        ledger.note_end(ops.take(codes, index), self.state.global_norm, ops)

        holds = [gate.hold for gate in gates]
        if holds and all(holds):
            return
        only_held = ops.take(ops.stack([*holds, False]), index) > 0 if any(holds) else False
        ops.branch(only_held, lambda: None, lambda: self._skip(stage, closed_gate, contexts, gates))

    def _skip(
        self, stage: Stage, closed_gate: Tensor, contexts: list[Context], gates: list[Gate]
    ) -> None:
        """Count a skipped step against the parameter at fault, and raise if its gate says so."""
        ops = self.ops
        ledger = self.pipeline.ledger
        culprit = ops.stack([NOBODY])[0]
        for context in contexts:
            for blame in dict.fromkeys(gate.blame for gate in context.gates):
                if blame is not None:
                    culprit = ops.maximum(culprit, blame())
            stage.processor.on_skip(context)
        culprit = self.workers.highest(culprit)
        ledger.note_skip(culprit, len(self.state.parameters), ops)
        for number, gate in enumerate(gates, 1):
            if gate.error is None:
                continue
            is_the_closed_one = abs(closed_gate - number) < 0.5
            if ops.fixed_shapes:
                ledger.keep_error(is_the_closed_one, gate.error, gate.reason, culprit, ops)
            else:
                raise_for(gate, is_the_closed_one, culprit, self.state.parameters, ops)


def raise_for(
    gate: Gate, failed: Flag, culprit: Tensor, parameters: Sequence[Parameter], ops: Backend
) -> None:
    """Raise a gate's error if ``failed``, with the name of the parameter at index ``culprit``."""
    assert gate.error is not None
    names = ["a parameter", *(parameter.name for parameter in parameters)]
    messages = [gate.reason.replace("{}", name) for name in names]
    ops.check(failed, gate.error, messages, ops.cast(culprit + 1, "int64"))
