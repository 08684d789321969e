"""The kernels' rules, catching up and rounding, in tensor operations on gathered rows.

Rows and state are changed in place. Nothing here waits for the device, or needs float64 there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from gradpipe.kernels import history, rules
from gradpipe.kernels.rules import RowRule, Settings
from gradpipe.kernels.runtime.vector import GOLDEN
from gradpipe.optim.formulas import Formula

from . import transfer


class _Step(NamedTuple):
    weights: Tensor
    grads: Tensor
    state: Sequence[Tensor]  # One for each of the formula's slots.
    rate: float | Tensor
    eps: float | Tensor


def _sgd(step: _Step, settings: Settings) -> None:
    step.weights.sub_(step.grads * step.rate)


def _momentum(step: _Step, settings: Settings) -> None:
    share = (
        torch.where(step.state[-1] == 1, 1.0, settings.grad_share)
        if settings.counts_steps
        else settings.grad_share
    )
    buffer = step.state[0].mul_(settings.momentum).add_(step.grads * share)
    step.weights.add_(
        torch.add(buffer * settings.buffer_step, step.grads, alpha=settings.grad_step)
    )


def _adagrad(step: _Step, settings: Settings) -> None:
    sums = step.state[0].addcmul_(step.grads, step.grads)
    step.weights.sub_(step.grads * step.rate / ((sums + settings.eps_inside).sqrt() + step.eps))


def _rowwise_adagrad(step: _Step, settings: Settings) -> None:
    sums = step.state[0].add_(step.grads.square().mean(1, keepdim=True))
    step.weights.sub_(step.grads * (step.rate / (sums.sqrt() + step.eps)))


def _adam(step: _Step, settings: Settings) -> None:
    mean = step.state[0].lerp_(step.grads, 1 - settings.beta1)
    square = step.state[1].lerp_(step.grads.square(), 1 - settings.beta2)
    if len(step.state) > 2 + settings.counts_steps:
        square = step.state[2].copy_(torch.maximum(step.state[2], square))
    step.weights.sub_(mean * step.rate / (square.sqrt() + step.eps))


def _ftrl(step: _Step, settings: Settings) -> None:
    before = step.state[0].sqrt()
    root = step.state[0].addcmul_(step.grads, step.grads).sqrt()
    linear = step.state[1].add_(step.grads - (root - before) / step.rate * step.weights)
    excess = (linear.abs() - settings.l1_penalty).clamp(min=0)
    curvature = ((root + settings.smoothing) / step.rate + settings.l2_penalty).clamp(min=1e-30)
    step.weights.copy_(0 - excess.copysign(linear) / curvature)


_RULES: dict[RowRule, Callable[[_Step, Settings], None]] = {
    rules.sgd: _sgd,
    rules.momentum: _momentum,
    rules.adagrad: _adagrad,
    rules.rowwise_adagrad: _rowwise_adagrad,
    rules.adam: _adam,
    rules.amsgrad: _adam,
    rules.ftrl: _ftrl,
}


def _correction(beta: float, step: float | Tensor) -> float | Tensor:
    """Return ``1 - beta**step``, without the cancellation that float32 would suffer."""
    if isinstance(step, Tensor):
        return -torch.expm1(step * math.log(beta)) if beta else 1.0
    return 1 - beta**step


def step(
    formula: Formula, steps: int, weights: Tensor, state: Sequence[Tensor], grads: Tensor
) -> None:
    """Update rows that have had ``steps`` steps. A slot that is one number is a column."""
    settings = formula.settings
    number = state[-1].add_(1) if settings.counts_steps else steps + 1
    grads = grads if settings.sign == 1 else -grads
    grads = torch.add(grads, weights, alpha=settings.l2) if settings.l2 else grads
    weights = weights if settings.shrink == 1 else weights.mul_(settings.shrink)
    root = _correction(settings.beta2, number) ** 0.5
    rate = (
        settings.rate
        / (1 + steps * settings.rate_decay)
        * root
        / _correction(settings.beta1, number)
    )
    _RULES[formula.rule](
        _Step(weights, grads, state, rate, settings.raw_eps + settings.eps * root), settings
    )


def catch_up(form: int, weights: Tensor, state: Tensor, spans: Tensor) -> None:
    """Apply the steps that records have missed, by the formulas of `gradpipe.kernels.history`.

    ``spans`` has a row of `History.coefficients` for each, and ``state`` begins with the moments.
    """
    columns = [spans[:, number : number + 1] for number in range(spans.shape[1])]
    keep, push, pull, fade, square, a, b, c, d, e = columns
    dim = weights.shape[1]
    moments = [state[:, number * dim : (number + 1) * dim] for number in range(form)]
    if form == history.SHRINK:
        weights.mul_(keep)
    elif form == history.MOMENTUM:
        pulled = weights * pull
        weights.mul_(keep).addcmul_(moments[0], push)
        moments[0].mul_(fade).add_(pulled)
    else:
        size = moments[1]
        if form != history.ADAM:  # AMSGrad divides by the greatest so far.
            size = moments[2].copy_(moments[2].maximum(moments[1]))
        root = size.sqrt()
        weights.mul_(keep).sub_(moments[0] * ((a + root * b) / (c + root * d + size * e)))
        moments[0].mul_(fade)
        moments[1].mul_(square)


def rounded(weights: Tensor, keys: Tensor) -> Tensor:
    """Round to bfloat16 by each row's int32 key, as the kernels' ``at_random`` does."""
    columns = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device)
    noise = (((columns * GOLDEN) ^ keys[:, None]) >> 16) & 0xFFFF
    bits = (weights.view(torch.int32) + noise) & -(2**16)
    return torch.where(weights.isnan(), weights, bits.view(torch.float32)).bfloat16()


def limit_in_place(rows: Tensor, max_norms: ndarray) -> None:
    """Scale each row down to its own limit, which may be infinite."""
    limits = transfer.placed(max_norms[:, None], rows.device)
    rows.mul_((limits / rows.norm(dim=1, keepdim=True)).clamp(max=1))
