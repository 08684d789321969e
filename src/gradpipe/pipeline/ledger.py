"""The record of what steps did, kept in the front end's memory so that a graph can write it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .backend import Backend, Memory, Parameter
from .context import Clip
from .health import Health, Skip, describe, mark_vanishing
from .history import Trace
from .tensors import Flag, Scalar, Tensor

TRANSIENT = "last/"  # Keys that describe this process's last step, and are not saved.
_RECENT_SKIPS = 16
_APPLIED = 1  # The code of a step that has no reason to give.
_NO_NORM = -1.0
_MOST_UNCOUNTED = 100  # Updates whose clips may wait on a device.
_NO_STEP = np.zeros(2)


@dataclass(frozen=True)
class Step:
    """What an optimizer's last call did, as ``optimizer.last_step``.

    Attributes:
        applied: Whether the weights were updated.
        reason: Why not: ``"accumulating"``, ``"non-finite"``, ``"overflow"``, ``"zero weight"``,
            ``"nothing to flush"``, ``"no step yet"``, ``"error"``, or a processor's own reason.
        global_norm: The norm before clipping, if `GlobalNormClip` or `AutoClip` ran.

    Example:
        >>> model = torch.nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> optimizer = gt.Optimizer(sgd, [gp.Accumulate(2)], model=model)
        >>> model(torch.ones(1)).backward()
        >>> optimizer.step()
        >>> optimizer.last_step
        Step(applied=False, reason='accumulating', global_norm=None)
    """

    applied: bool
    reason: str | None
    global_norm: float | None


class _UpdateClips(NamedTuple):
    """What was clipped in one update of ``size`` parameters."""

    clips: Sequence[Clip]
    size: int
    ops: Backend


class Ledger:
    """Counts updates, skips and clips, and keeps what the last step did.

    A graph can write only numbers, so a reason or a message is kept as its `code`. Arguments
    called ``size`` are the number of parameters, and a ``culprit`` is one's index or -1.
    """

    _uncounted: tuple[_UpdateClips, ...] = ()

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._reasons: list[str | None] = ["no step yet", None]
        self._errors: dict[int, type[Exception]] = {}

    def code(self, reason: str) -> int:
        if reason not in self._reasons:
            self._reasons.append(reason)
        return self._reasons.index(reason)

    def _add_for_each_parameter(self, key: str, size: int, amounts: Tensor, ops: Backend) -> None:
        counts = self.memory.read(key, np.zeros(size))
        if counts.shape[0] < size:  # Parameters have been added.
            counts = ops.concat([counts, np.zeros(size - counts.shape[0])])
        self.memory.write(key, counts + amounts)

    def _increment(self, key: str) -> None:
        self.memory.write(key, self.memory.read(key, np.int64(0)) + 1)

    def note_end(self, code: Scalar, norm: Scalar | None, ops: Backend) -> None:
        """Keep why a step ended, and its global norm, for `last_step`."""
        self.memory.read("last/step", _NO_STEP)  # In a graph, the first read makes the variable.
        self.memory.write("last/step", ops.stack([code, _NO_NORM if norm is None else norm]))

    def note_update(
        self, norm: Scalar | None, clips: Sequence[Clip], size: int, ops: Backend
    ) -> None:
        """Count an applied update. Clips whose flags are on a device are counted later."""
        self.note_end(_APPLIED, norm, ops)
        self._increment("updates")
        if not clips:
            return
        update = _UpdateClips(clips, size, ops)
        if any(isinstance(clip.flags, list) and ops.would_wait(clip.flags) for clip in clips):
            self._uncounted += (update,)
            if len(self._uncounted) >= _MOST_UNCOUNTED:
                self.count_waiting_clips()
        else:
            self._count_clips(update)

    def count_waiting_clips(self) -> None:
        """Count the clips whose flags are still on a device, before the memory is read or set."""
        uncounted = self._uncounted
        self._uncounted = ()
        for update in uncounted:
            self._count_clips(update)

    def _count_clips(self, update: _UpdateClips) -> None:
        """Count each parameter once, however many processors have clipped it."""
        clips, size, ops = update
        clipped = _flags_by_index(clips[0], size, ops)
        for clip in clips[1:]:
            clipped = ops.maximum(clipped, _flags_by_index(clip, size, ops))
        self._add_for_each_parameter("health/clipped", size, clipped, ops)

    def note_skip(self, culprit: Tensor, size: int, ops: Backend) -> None:
        self._increment("health/skipped")
        blamed = abs(culprit - np.arange(size, dtype=np.float64)) < 0.5
        self._add_for_each_parameter("health/blamed", size, ops.cast(blamed, "float64"), ops)
        # Pairs of an update's number and a culprit, the oldest first.
        recent = self.memory.read("health/recent", np.full(2 * _RECENT_SKIPS, -1.0))
        latest = ops.stack([self.memory.read("updates", np.int64(0)), culprit])
        self.memory.write("health/recent", ops.concat([recent[2:], latest]))

    def keep_error(
        self, failed: Flag, kind: type[Exception], message: str, culprit: Scalar, ops: Backend
    ) -> None:
        """Keep an error that XLA cannot raise, for `raise_kept`."""
        self._errors[self.code(message)] = kind
        kept = self.memory.read("last/error", np.zeros(2))
        error = ops.stack([self.code(message), culprit])
        self.memory.write("last/error", ops.where(failed, error, kept))

    def raise_kept(self, parameters: Sequence[Parameter]) -> None:
        code, culprit = map(int, self.memory.peek("last/error", (0, 0)))
        if code:
            self.memory.clear("last/error")
            name = parameters[culprit].name if culprit >= 0 else "a parameter"
            raise self._errors[code](str(self._reasons[code]).replace("{}", name))

    @property
    def updates(self) -> int:
        return int(self.memory.peek("updates", 0))

    @property
    def last_step(self) -> Step:
        code, norm = self.memory.peek("last/step", (0, _NO_NORM))
        has_norm = code > 0 and norm != _NO_NORM
        reason = self._reasons[int(code)]
        return Step(bool(code == _APPLIED), reason, float(norm) if has_norm else None)

    def health(self, parameters: Sequence[Parameter], traces: Mapping[str, Trace]) -> Health:
        """Make the report on these parameters, whose ``traces`` are under their keys."""
        self.count_waiting_clips()
        clips = dict(enumerate(self.memory.peek("health/clipped", ())))
        skips = dict(enumerate(self.memory.peek("health/blamed", ())))
        lines = []
        copies = []
        for parameter in parameters:
            trace = Trace(traces[parameter.key].data) if parameter.key in traces else None
            clipped = float(clips.get(parameter.index, 0)) / max(self.updates, 1)
            skipped = int(skips.get(parameter.index, 0))
            lines.append(describe(parameter.name, trace, clipped, skipped))
            copies.append(trace)
        names = {parameter.index: parameter.name for parameter in parameters}
        recent = np.reshape(self.memory.peek("health/recent", ()), (-1, 2)).astype(int).tolist()
        return Health(
            mark_vanishing(lines),
            self.updates,
            int(self.memory.peek("health/skipped", 0)),
            tuple(Skip(update, names.get(culprit)) for update, culprit in recent if update >= 0),
            tuple(copies),
        )


def _flags_by_index(clip: Clip, size: int, ops: Backend) -> Tensor:
    """Return 1 at the index of each clipped parameter, or one scalar if that holds for all."""
    if isinstance(clip.flags, list):
        flags = ops.stack(clip.flags)
    else:
        flags = ops.cast(clip.flags, "float64")
    count = len(clip.parameters)
    if count == size and not len(flags.shape):
        return flags
    # A graph cannot assign to elements. So each index takes its flag, or else a zero at the front.
    places = np.zeros(size, np.int64)
    places[[parameter.index for parameter in clip.parameters]] = np.arange(1, count + 1)
    return ops.take(ops.concat([np.zeros(1), flags + np.zeros(count)]), places)
