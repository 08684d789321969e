"""Choosing gradients by a regex, and refusing one that matches nothing."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor

EVERYTHING = ".*"


def check_regex(owner: str, pattern: object) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"{owner} got {pattern!r} as a pattern. Pass a regex, as a string.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{owner}({pattern!r}) is not a valid regex: {error}. Use '.*' for any characters."
        ) from None


def check_matches(owner: str, shown: str, pattern: str, names: Sequence[str]) -> None:
    """Refuse a pattern that matches nothing, or a name that several parameters have."""
    if pattern == EVERYTHING:
        return
    matched = [name for name in names if re.fullmatch(pattern, name)]
    if repeated := sorted({name for name in matched if matched.count(name) > 1}):
        raise ValueError(
            f'{owner}("{shown}") matches {repeated[0]}, the path of several variables. '
            "Pass model= to the optimizer, and use the chain of layer names."
        )
    if not matched:
        near = sorted(names, key=lambda name: -difflib.SequenceMatcher(None, shown, name).ratio())
        raise ValueError(
            f'{owner}("{shown}") matches no parameter, so it would do nothing. A regex must match '
            f"the whole name. Nearest: {', '.join(near[:3])}."
        )


class RegexProcessor(GradientProcessor):
    """A processor that works on the gradients that its ``regex`` matches."""

    regex: str

    def __post_init__(self) -> None:
        check_regex(type(self).__name__, self.regex)

    def check_names(self, names: Sequence[str]) -> None:
        check_matches(type(self).__name__, self.regex, self.regex, names)

    def _chosen(self, grads: Gradients) -> Gradients:
        return grads if self.regex == EVERYTHING else grads.select(self.regex)
