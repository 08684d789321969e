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

from .places import Place


class FailedElsewhere(OSError):
    pass


class Notes:
    """The notes of one save.

    Attributes:
        deadline: The time after which a rank that has left none counts as gone.
    """

    def __init__(self, place: Place, save_id: str, rank: int) -> None:
        self._place = place
        self._save_id = save_id
        self._rank = rank
        self._stopped = threading.Event()
        self.deadline = math.inf

    def _name(self, rank: int, kind: str) -> str:
        return f"{self._save_id}-{rank}-{kind}.note"

    def leave(self, kind: str, content: object) -> None:
        self._place.publish(self._name(self._rank, kind), json.dumps(content).encode())

    def leave_failure(self) -> None:
        """Leave an empty note, which needs no room on the disk."""
        self._place.publish(self._name(self._rank, "failed"), b"")

    def wait_for(self, rank: int, kind: str, seconds: float = math.inf) -> Any:
        """Return a rank's note, or None after so many seconds or after `stop_waiting`."""
        end = time.monotonic() + seconds
        pause = 0.002
        while not self._stopped.is_set() and time.monotonic() < end:
            with contextlib.suppress(FileNotFoundError):
                return json.loads(self._place.read(self._name(rank, kind)).tobytes())
            with contextlib.suppress(FileNotFoundError):
                self._place.read(self._name(rank, "failed"))
                raise FailedElsewhere(f"it failed on rank {rank}")
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"rank {rank} never wrote its part")
            pause = min(1.5 * pause, 0.5)
            self._stopped.wait(pause)
        return None

    def stop_waiting(self) -> None:
        self._stopped.set()
