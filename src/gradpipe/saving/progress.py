"""What a command shows while it works."""

from __future__ import annotations

import sys
import threading
import time
from typing import Self

DELAY = 1.0  # Seconds. A short command shows nothing.


class Progress:
    """A line on stderr, with a share of ``total`` if that is known. A log gets one every 10 s."""

    def __init__(self, label: str, total: int = 0) -> None:
        self._label, self._total, self._done = label, total, 0
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._show)

    def advance(self, amount: int) -> None:
        self._done += amount

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _show(self) -> None:
        live, start, pause, line = sys.stderr.isatty(), time.monotonic(), DELAY, ""
        while not self._ended.wait(pause):
            share = f" {min(self._done / self._total, 1):.0%}," if self._total else ""
            line = f"{self._label}:{share} {time.monotonic() - start:.0f} s"
            print(line, end="\r" if live else "\n", file=sys.stderr, flush=True)
            pause = 0.2 if live else 10
        if live and line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)
