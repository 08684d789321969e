"""What a processor is given besides the gradients."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from . import reduction
from .backend import Backend, Memory, Ops, Parameter, Workers
from .gradients import Gradients
from .history import Trace
from .joined.host_tables import HostTables, separate
from .joined.window import TableWindow
from .tensors import Flag, Operand, Scalar, Tensor
from .window import Window

Blame = Callable[[], Tensor]  # It gives the index of the parameter at fault, or -1.
TRACES = "trace/"  # What the keys of `Trace` objects begin with.


class Gate(NamedTuple):
    """A condition on which a step ends early.

    Attributes:
        error: What to raise, if anything. ``reason`` is then the message, with {} for the name.
        hold: Whether the step only waits. That is the same on every worker, and no fault.
    """

    predicate: Flag
    reason: str
    blame: Blame | None = None
    error: type[Exception] | None = None
    hold: bool = False


class Clip(NamedTuple):
    """Which parameters a processor has clipped: one flag for all, a vector, or a list."""

    parameters: list[Parameter]
    flags: Flag | list[Tensor]


@dataclass(eq=False, slots=True)
class StepState:
    """What all processors of one step have in common.

    Attributes:
        warned: The warnings that this optimizer has given, in this step or an earlier one.
        tables: Those that windows and collectives keep together, if the front end allows that.
        reduced: Whether the workers' gradients have been combined.
    """

    ops: Backend
    workers: Workers
    memory: Memory
    parameters: Sequence[Parameter]
    traces: dict[str, Trace]
    warned: set[str]
    tables: HostTables | None = None
    flushing: bool = False
    reduced: bool = False
    global_norm: Scalar | None = None
    clips: list[Clip] = field(default_factory=list)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)


class State:
    """A processor's declared state, which is saved with the optimizer."""

    def __init__(self, memory: Memory, prefix: str, declared: Mapping[str, ndarray]) -> None:
        self._memory = memory
        self._prefix = prefix
        self._declared = declared

    def _key(self, name: str) -> str:
        if name not in self._declared:
            raise KeyError(f"The state {name!r} is not declared. Return it from initial_state().")
        return self._prefix + name

    def __getitem__(self, name: str) -> Tensor:
        return self._memory.read(self._key(name), self._declared[name])

    def __setitem__(self, name: str, value: Operand) -> None:
        self[name]  # In a graph, the first read makes the variable.
        self._memory.write(self._key(name), value)


class Sample(NamedTuple):
    """One gradient in NumPy, for `Context.observe`. Neither keep nor change its arrays.

    Attributes:
        name: The parameter's name.
        value: The gradient; for a sparse one, its rows.
        weights: The weights that it belongs to, if those were asked for.
        record: Adds it to ``optimizer.health()``, and returns the moving average of its RMS.
            This needs the weights.

    Example:
        >>> def show(update, samples):
        ...     print(update, [(sample.name, float(sample.value.max())) for sample in samples])
        >>> class ShowLargest(gp.GradientProcessor):
        ...     def process(self, grads, context):
        ...         context.observe(grads, show, every=100)
        ...         return grads
        >>> _ = gp.process([ShowLargest()], {"w": [3.0, 4.0]})
        0 [('w', 4.0)]
    """

    name: str
    value: ndarray
    weights: ndarray | None
    record: Callable[[], float]


class Context:
    """What a processor has besides the gradients: operations, its state, and ways to end a step.

    The pipeline makes one for each processor in each step.

    Attributes:
        ops: Tensor operations that work in every framework.
        state: The values declared by ``initial_state``; assign to change them.
        weight: How many examples or tokens the gradients stand for. Later processors see a change.

    Example:
        >>> class WarmUp(gp.GradientProcessor):
        ...     def process(self, grads, context):
        ...         return grads.scaled(context.ops.minimum((context.updates + 1) / 4, 1.0))
        >>> gp.process([WarmUp()], {"w": [8.0]})
        {'w': array([2.])}
    """

    ops: Ops
    state: State
    weight: Scalar

    def __init__(
        self, step: StepState, prefix: str, declared: Mapping[str, ndarray], weight: Scalar
    ) -> None:
        self.ops = step.ops
        self.weight = weight
        self.state = State(step.memory, prefix, declared)
        self._prefix = prefix
        # For the pipeline. A processor needs neither.
        self.step = step
        self.gates: list[Gate] = []

    @property
    def updates(self) -> Tensor:
        """How many updates have been applied before this one."""
        return self.step.memory.read("updates", np.int64(0))

    @property
    def traced(self) -> bool:
        """Whether a graph is being built, so that no tensor has a value yet."""
        return self.step.ops.traced

    @property
    def flushing(self) -> bool:
        """Whether this is a ``flush()``, which brings no gradients of its own."""
        return self.step.flushing

    @property
    def reduced(self) -> bool:
        """Whether the workers' gradients have been combined."""
        return self.step.reduced

    @property
    def first_worker(self) -> bool:
        """True on exactly one replica of one worker, which is the one to write files."""
        return self.step.workers.rank == 0 and "@" not in self._prefix

    # Ending a step. Of several conditions that hold, the last counts.

    def skip_if(self, predicate: Flag, reason: str, *, blame: Blame | None = None) -> None:
        """Skip the whole update, on all workers, if the scalar ``predicate`` is true on any.

        ``blame``, such as ``grads.blame_non_finite``, tells ``health()`` who is at fault.
        """
        self.gates.append(Gate(predicate, str(reason), blame))

    def raise_if(
        self, predicate: Flag, error: type[Exception], message: str, *, blame: Blame | None = None
    ) -> None:
        """Skip as `skip_if` does, and then raise. A ``{}`` in the message is the blamed name."""
        self.gates.append(Gate(predicate, message, blame, error))

    def hold_if(self, predicate: Flag, reason: str) -> None:
        """End the step with no update and no fault. ``predicate`` is the same on all workers."""
        self.gates.append(Gate(predicate, str(reason), hold=True))

    # For the roles

    def add_to_window(self, grads: Gradients, factor: Scalar) -> None:
        """Add ``factor`` times the gradients to this processor's sums, which are saved with it."""
        window = self._window()
        whole, entries = separate(grads, self.step.tables)
        window.add(entries, factor, self.weight > 0)
        if self.step.tables is not None:
            TableWindow(self.step.memory, self._prefix, self.step.tables).add(whole, factor)
        if self.traced:
            window.expect(grads.absent)

    def take_window(self, grads: Gradients) -> Gradients:
        """The sums, which start again from nothing. ``grads`` are the last that were added."""
        window = self._window()
        step = self.step
        whole = []
        if step.tables is not None:
            whole = TableWindow(step.memory, self._prefix, step.tables).take(step.reduced)
        sums = window.sums(step.parameters, separate(grads, step.tables).entries)
        window.clear(step.parameters)
        for entry in sums:
            store = entry.parameter.store
            entry.partial = step.reduced and store is not None and not store.replicated
        summed = {entry.parameter for entry in sums if entry.present is True}
        for part in whole:
            summed.update(part.parameters)
        absent = [parameter for parameter in grads.absent if parameter not in summed]
        return grads.with_parts([*sums, *whole], absent)

    def _window(self) -> Window:
        return Window(self.step.memory, self._prefix, self.step.ops)

    def all_reduce(
        self, grads: Gradients, op: str | None = None, compression: str | None = None
    ) -> Gradients:
        """Everyone's gradients, as `AllReduce` describes. ``weight`` becomes their total."""
        step = self.step
        method = reduction.Reduction(step.ops, step.workers, step.tables, op, compression)
        grads, self.weight = method.across_workers(grads, self.weight, step.parameters)
        step.reduced = True
        return grads

    # Telling the user

    def record_norm(self, norm: Scalar) -> None:
        """Give ``last_step.global_norm`` its value, unless an earlier processor has."""
        if self.step.global_norm is None:
            self.step.global_norm = norm

    def record_clip(self, grads: Gradients, clipped: Flag | list[Tensor]) -> None:
        """Tell ``health()`` which of these were clipped: one flag for all, a vector, or a list.

        Flags in a list may be on a device, for which the step then does not wait.
        """
        self.step.clips.append(Clip(grads.parameters(), clipped))

    def warn(self, message: str) -> None:
        """Warn once for each optimizer."""
        self.step.warn_once(message)

    def observe(
        self,
        grads: Gradients,
        function: Callable[[int, list[Sample]], object],
        *,
        every: int = 1,
        weights: bool = False,
    ) -> None:
        """In every ``every``-th update, call ``function(update, samples)`` in plain Python."""
        ops = self.step.ops
        if ops.fixed_shapes:
            raise ValueError(
                f"{self._prefix.partition('#')[0]} calls back into Python, which XLA cannot do. "
                "Compile with jit_compile=False."
            )
        sampler = _Sampler(function, grads.parameters(), self.step.traces, self._prefix)
        values = grads.values
        update = self.updates

        def call_back() -> None:
            ops.host(sampler.call, [update, *values, *(grads.weights if weights else ())])

        ops.branch(update % every < 1, call_back, lambda: None)


class _Sampler(NamedTuple):
    """Turns the arrays that `Context.observe` brings to the host into the user's samples."""

    function: Callable[[int, list[Sample]], object]
    parameters: list[Parameter]
    traces: dict[str, Trace]
    prefix: str

    def call(self, update: ndarray, *arrays: ndarray) -> None:
        """``arrays`` are each parameter's gradient, and then perhaps each one's weights."""
        count = len(self.parameters)
        samples = []
        for number, parameter in enumerate(self.parameters):
            value = arrays[number]
            weights = arrays[count + number] if len(arrays) > count else None
            record = functools.partial(self._record, int(update), parameter, value, weights)
            samples.append(Sample(parameter.name, value, weights, record))
        self.function(int(update), samples)

    def _record(
        self, update: int, parameter: Parameter, value: ndarray, weights: ndarray | None
    ) -> float:
        if weights is None:
            raise ValueError("record() needs the weights. Pass weights=True to observe().")
        trace = self.traces.setdefault(f"{TRACES}{self.prefix}{parameter.key}", Trace())
        trace.record(update, value, weights)
        return trace.averages().gradient_rms
