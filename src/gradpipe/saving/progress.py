"""What a command shows while it works."""

from typing import Any

from tqdm import tqdm

DELAY = 1.0  # Seconds. A short command shows nothing.


def progress_bar(label: str, total: int | None = None, unit: str = "B") -> Any:
    return tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=DELAY, leave=False)
