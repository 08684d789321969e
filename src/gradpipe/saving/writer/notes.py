"""How the ranks of one save tell each other things, without a collective.

The thread that writes a version cannot use one, since the ranks go on training. So each leaves
small files among the chunks.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from typing import Any

from gradpipe.saving.places import Place

_BEAT_SECONDS = 3.0
_SILENCE_SECONDS = 20.0  # A rank that has left no sign of life for so long is gone.


class FailedElsewhere(OSError):
    pass


class Notes:
    """The notes of one save.

    Attributes:
        is_alone: Whether no collective will come to end a wait, so that silence has to.
    """

    def __init__(self, place: Place, save_id: str, rank: int) -> None:
        self._place = place
        self._save_id = save_id
        self._rank = rank
        self._stopped = threading.Event()
        self.is_alone = False

    def _name(self, rank: int, kind: str) -> str:
        return f"{self._save_id}-{rank}-{kind}.note"

    def leave(self, kind: str, content: object) -> None:
        self._place.publish(self._name(self._rank, kind), json.dumps(content).encode())

    def leave_failure(self) -> None:
        """Leave an empty note, which needs no room on the disk."""
        self._place.publish(self._name(self._rank, "failed"), b"")

    def show_life(self, until: threading.Event) -> None:
        """Leave a note every few seconds, until an event is set."""
        beat = 0
        while not until.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._place.write(self._name(self._rank, f"alive{beat}"), [])
                beat += 1

    def _has_left(self, rank: int, kind: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self._place.read(self._name(rank, kind))
            return True
        return False

    def wait_for(self, rank: int, kind: str, seconds: float = math.inf) -> Any:
        """Return a rank's note, or None after so many seconds or after `stop_waiting`."""
        end = time.monotonic() + seconds
        pause = 0.002
        beats = 0
        last_sign = time.monotonic()
        while not self._stopped.is_set() and time.monotonic() < end:
            with contextlib.suppress(FileNotFoundError, ValueError):  # It may be half written.
                return json.loads(self._place.read(self._name(rank, kind)).tobytes())
            if self._has_left(rank, "failed"):
                raise FailedElsewhere(f"it failed on rank {rank}")
            while self._has_left(rank, f"alive{beats}"):
                beats += 1
                last_sign = time.monotonic()
            if self.is_alone and time.monotonic() > last_sign + _SILENCE_SECONDS:
                raise TimeoutError(f"rank {rank} has died before it wrote its part")
            pause = min(1.5 * pause, 0.5)
            self._stopped.wait(pause)
        return None

    def stop_waiting(self) -> None:
        self._stopped.set()
