"""The kernels' rules, catching up and rounding, in tensor operations on gathered rows.

Rows and state are changed in place. Nothing here waits for the device, or needs float64 there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradpipe.kernels import history, rules
from gradpipe.kernels.rules import Rule, Settings
from gradpipe.kernels.runtime.vector import GOLDEN
from gradpipe.optim.formulas import Formula


class _Step(NamedTuple):
    weights: Tensor
    grads: Tensor
    state: Sequence[Tensor]  # One for each of the formula's slots.
    rate: float | Tensor
    eps: float | Tensor


def _sgd(at: _Step, s: Settings) -> None:
    at.weights.sub_(at.grads * at.rate)


def _momentum(at: _Step, s: Settings) -> None:
    share = torch.where(at.state[-1] == 1, 1.0, s.grad_share) if s.counts_steps else s.grad_share
    buffer = at.state[0].mul_(s.momentum).add_(at.grads * share)
    at.weights.add_(torch.add(buffer * s.buffer_step, at.grads, alpha=s.grad_step))


def _adagrad(at: _Step, s: Settings) -> None:
    sums = at.state[0].addcmul_(at.grads, at.grads)
    at.weights.sub_(at.grads * at.rate / ((sums + s.eps_inside).sqrt() + at.eps))


def _rowwise_adagrad(at: _Step, s: Settings) -> None:
    sums = at.state[0].add_(at.grads.square().mean(1, keepdim=True))
    at.weights.sub_(at.grads * (at.rate / (sums.sqrt() + at.eps)))


def _adam(at: _Step, s: Settings) -> None:
    mean = at.state[0].lerp_(at.grads, 1 - s.beta1)
    square = at.state[1].lerp_(at.grads.square(), 1 - s.beta2)
    if len(at.state) > 2 + s.counts_steps:
        square = at.state[2].copy_(torch.maximum(at.state[2], square))
    at.weights.sub_(mean * at.rate / (square.sqrt() + at.eps))


def _ftrl(at: _Step, s: Settings) -> None:
    before = at.state[0].sqrt()
    root = at.state[0].addcmul_(at.grads, at.grads).sqrt()
    linear = at.state[1].add_(at.grads - (root - before) / at.rate * at.weights)
    excess = (linear.abs() - s.l1_penalty).clamp(min=0)
    curvature = ((root + s.smoothing) / at.rate + s.l2_penalty).clamp(min=1e-30)
    at.weights.copy_(0 - excess.copysign(linear) / curvature)


_RULES: dict[Rule, Callable[[_Step, Settings], None]] = {
    rules.sgd: _sgd,
    rules.momentum: _momentum,
    rules.adagrad: _adagrad,
    rules.rowwise_adagrad: _rowwise_adagrad,
    rules.adam: _adam,
    rules.amsgrad: _adam,
    rules.ftrl: _ftrl,
}


def _correction(beta: float, step: float | Tensor) -> float | Tensor:
    """``1 - beta**step``, without the cancellation that float32 would suffer."""
    if isinstance(step, Tensor):
        return -torch.expm1(step * math.log(beta)) if beta else 1.0
    return 1 - beta**step


def step(
    formula: Formula, steps: int, weights: Tensor, state: Sequence[Tensor], grads: Tensor
) -> None:
    """Update rows that have had ``steps`` steps. A slot that is one number is a column."""
    s = formula.settings
    number = state[-1].add_(1) if s.counts_steps else steps + 1
    grads = grads if s.sign == 1 else -grads
    grads = torch.add(grads, weights, alpha=s.l2) if s.l2 else grads
    weights = weights if s.shrink == 1 else weights.mul_(s.shrink)
    root = _correction(s.beta2, number) ** 0.5
    rate = s.rate / (1 + steps * s.rate_decay) * root / _correction(s.beta1, number)
    _RULES[formula.rule](_Step(weights, grads, state, rate, s.raw_eps + s.eps * root), s)


def catch_up(form: int, weights: Tensor, state: Tensor, spans: Tensor) -> None:
    """``spans`` has a row of `History.coefficients` for each. ``state`` begins with the moments."""
    keep, push, pull, fade, square, a, b, c, d, e = (
        spans[:, n : n + 1] for n in range(spans.shape[1])
    )
    dim = weights.shape[1]
    moments = [state[:, number * dim : (number + 1) * dim] for number in range(form)]
    if form == history.SHRINK:
        weights.mul_(keep)
    elif form == history.MOMENTUM:
        pulled = weights * pull
        weights.mul_(keep).addcmul_(moments[0], push)
        moments[0].mul_(fade).add_(pulled)
    else:
        size = (
            moments[1] if form == history.ADAM else moments[2].copy_(moments[2].maximum(moments[1]))
        )
        root = size.sqrt()
        weights.mul_(keep).sub_(moments[0] * ((a + root * b) / (c + root * d + size * e)))
        moments[0].mul_(fade)
        moments[1].mul_(square)


def rounded(weights: Tensor, keys: Tensor) -> Tensor:
    """bfloat16, as `gradpipe.kernels.runtime.vector.at_random` rounds by each row's int32 key."""
    columns = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device)
    noise = (columns * GOLDEN ^ keys[:, None]) >> 16 & 0xFFFF
    bits = weights.view(torch.int32) + noise & -(2**16)
    return torch.where(weights.isnan(), weights, bits.view(torch.float32)).bfloat16()
