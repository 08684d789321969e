"""Initializers for table rows. A row's first value depends only on the seed and the id."""

from __future__ import annotations

from dataclasses import dataclass

from gradpipe.common import checks
from gradpipe.common.config import register

__all__ = ["Normal", "TruncatedNormal", "Uniform"]


@register
@dataclass(frozen=True)
class Normal:
    """Normally distributed first values: ``mean + std * z``, where ``|z|`` is at most 5.5.

    Args:
        std: The standard deviation.
        mean: The mean.

    Example:
        >>> table = gp.Table(100, initializer=gp.init.Normal(std=2.0), seed=0)
        >>> print(table.lookup(np.arange(1000), training=True).std().round(1))
        2.0
    """

    std: float = 0.05
    mean: float = 0.0

    def __post_init__(self) -> None:
        checks.number("Normal's std", self.std, 0)
        checks.number("Normal's mean", self.mean)


@register
@dataclass(frozen=True)
class TruncatedNormal(Normal):
    """`Normal` first values, of which none is more than two deviations from the mean.

    Args:
        std: The standard deviation before truncation. After it, 0.88 of that is left.
        mean: The mean.

    Example:
        >>> table = gp.Table(100, initializer=gp.init.TruncatedNormal(std=1.0), seed=0)
        >>> print(table.lookup(np.arange(1000), training=True).max().round(1))
        2.0
    """


@register
@dataclass(frozen=True)
class Uniform:
    """First values spread evenly between ``low`` and ``high``.

    Args:
        low: The least value.
        high: The greatest.

    Example:
        >>> table = gp.Table(100, initializer=gp.init.Uniform(2.0, 4.0), seed=0)
        >>> print(table.lookup(np.arange(1000), training=True).mean().round(1))
        3.0
    """

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        checks.number("Uniform's low", self.low)
        checks.number("Uniform's high", self.high, self.low)
