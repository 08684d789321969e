"""Choosing gradients by a regex, and refusing one that matches nothing."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Sequence

from gradpipe.pipeline.gradients import Gradients
from gradpipe.pipeline.processor import GradientProcessor

EVERYTHING = ".*"


def check_regex(processor_name: str, pattern: object) -> None:
    """Refuse a pattern that is no string, or does not compile."""
    if not isinstance(pattern, str):
        raise TypeError(
            f"{processor_name} got {pattern!r} as a pattern. Pass a regex, as a string."
        )
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{processor_name}({pattern!r}) is not a valid regex: {error}. Use '.*' for any "
            "characters."
        ) from None


def check_matches(processor_name: str, as_given: str, pattern: str, names: Sequence[str]) -> None:
    """Refuse a pattern that matches nothing, or a name that several parameters have.

    ``as_given`` is what the user wrote, from which ``pattern`` was made. The messages quote it.
    """
    if pattern == EVERYTHING:
        return
    call = f'{processor_name}("{as_given}")'
    matches = Counter(name for name in names if re.fullmatch(pattern, name))
    repeated = [name for name, count in matches.items() if count > 1]
    if repeated:
        raise ValueError(
            f"{call} matches {min(repeated)}, the path of several variables. "
            "Pass model= to the optimizer, and use the chain of layer names."
        )
    if not matches:
        likeness = {name: difflib.SequenceMatcher(None, as_given, name).ratio() for name in names}
        nearest = sorted(names, key=lambda name: likeness[name], reverse=True)[:3]
        raise ValueError(
            f"{call} matches no parameter, so it would do nothing. A regex must match "
            f"the whole name. Nearest: {', '.join(nearest)}."
        )


class RegexProcessor(GradientProcessor):
    """A processor that works on the gradients that its ``regex`` matches."""

    regex: str

    def __post_init__(self) -> None:
        check_regex(type(self).__name__, self.regex)

    def check_names(self, names: Sequence[str]) -> None:
        check_matches(type(self).__name__, self.regex, self.regex, names)

    def _chosen(self, grads: Gradients) -> Gradients:
        """Select the gradients whose whole names match ``regex``."""
        return grads if self.regex == EVERYTHING else grads.select(self.regex)
