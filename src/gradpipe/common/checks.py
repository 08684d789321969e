"""Argument checks and optional imports, with errors that say what to do."""

from __future__ import annotations

import importlib
import math
import numbers
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

# pathlib has already folded the two slashes of a URL that was wrapped in it.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+(?:::[A-Za-z0-9+.-]+)*):/")


def number(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
) -> None:
    """Require a finite number in ``[low, high]``, or in ``(low, high]`` with ``above``."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} is {value!r}, which is not a number. Pass an int or a float.")
    real = float(value)
    if not (math.isfinite(real) and low <= real <= high) or (above and real == low):
        bounds = [f" {'above' if above else 'of at least'} {low:g}"] if low > -math.inf else []
        bounds += [f" at most {high:g}"] if high < math.inf else []
        raise ValueError(
            f"{name} is {value!r}, which is out of range. "
            f"Pass a finite number{' and'.join(bounds)}."
        )


def integer(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    """Require an integer in ``[low, high]``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, which is not an integer. Pass an int.")
    if int(value) < low or (high is not None and int(value) > high):
        span = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} is {value!r}, which is out of range. Pass an integer {span}.")


def choice(name: str, value: object, options: Sequence[object]) -> None:
    """Require one of ``options``."""
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} is {value!r}, which is unknown. Pass one of {listed}.")


def adam(owner: str, betas: Sequence[float], bias_correction: str) -> None:
    """Check the settings that every Adam here shares."""
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(
            f"{owner}'s betas are {betas!r}, which is out of range. Pass two numbers in [0, 1)."
        )
    choice(f"{owner}'s bias_correction", bias_correction, ("global", "per_row"))


def is_remote(text: str) -> bool:
    if not (url := _URL.match(text)):
        return False
    return url[1].lower() != "file" or urllib.parse.urlsplit(text).netloc not in ("", "localhost")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` and ``file://``. Another URL is refused, or it would become a folder."""
    text = os.fsdecode(path)
    if url := _URL.match(text):
        if not is_remote(text):
            return Path(urllib.parse.unquote(urllib.parse.urlsplit(text).path))
        raise ValueError(
            f"The path is a {url[1]}:// URL, but this call takes local folders only. Use a "
            "local or mounted folder, or Checkpoints, which takes URLs."
        )
    expanded = os.path.expanduser(text)
    if re.match(r"~[^/]*/|~$", expanded):
        raise ValueError(f"The home folder in {text!r} is not known. Pass the whole path.")
    return Path(expanded)


def optional_import(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != module.split(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. Install the extra "
            f"gradpipe[{extra}]: in a checkout, pip install '.[{extra}]'.",
            name=error.name,
        ) from error
