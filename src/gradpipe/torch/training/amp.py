"""The protocol by which ``GradScaler`` hands an optimizer the loss scale, from both sides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import optim

from gradpipe.pipeline.entries import Entry

SCALERS = "found_inf", "grad_scale"  # What it sets on the optimizer for one step.


class LossScaling(NamedTuple):
    """The factor that undoes the loss scale, and whether the scaler has seen an overflow."""

    factor: float
    overflow: bool


class SeesOverflows(optim.Optimizer):
    """``GradScaler`` calls its ``step`` after an overflow too, and leaves unscaling to it."""

    _step_supports_amp_scaling = True

    def _loss_scaling(self) -> LossScaling | None:
        """Return what a scaler has left for this step, if a scaler is taking it."""
        found_inf = vars(self).get("found_inf")
        if found_inf is None:
            return None
        scale = vars(self).get("grad_scale")  # It is None once the user has unscaled.
        return LossScaling(1.0 if scale is None else 1 / float(scale), float(found_inf) > 0)

    def _forget_loss_scaling(self) -> None:
        """Clean up after a step that raised, or the scaler would multiply two scales."""
        for name in SCALERS:
            vars(self).pop(name, None)


def leave_unscaling_to_the_scaler(optimizer: optim.Optimizer) -> None:
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def _takes_grad_scale(weight: torch.Tensor) -> bool:
    """Elsewhere fused Adam may ignore it without a word, as on MPS before mid-2026."""
    return weight.dtype == torch.float32 and weight.device.type in ("cpu", "cuda")


def foldable_factor(optimizer: optim.Optimizer, entries: Sequence[Entry]) -> float | None:
    """Find a factor that all gradients wait for, if a fused optimizer can apply it in its pass."""
    factor = entries[0].factor if entries else None
    if factor is None or type(optimizer) not in (optim.Adam, optim.AdamW):
        return None
    alike = all(e.factor == factor and _takes_grad_scale(e.parameter.native) for e in entries)
    fused = all(group["fused"] for group in optimizer.param_groups)
    return float(factor) if alike and fused and 1e-30 < factor < 1e30 else None


def step(optimizer: optim.Optimizer, arguments: Sequence[Any], factor: float | None) -> None:
    """Take a step, on the gradients times a `foldable_factor` if there is one."""
    if factor is not None:
        vars(optimizer)["grad_scale"] = torch.tensor(1 / factor, dtype=torch.float32, device="cpu")
    try:
        optimizer.step(*arguments)
    finally:
        vars(optimizer).pop("grad_scale", None)
