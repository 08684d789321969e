"""PyTorch's optimizers as fused formulas, and those formulas on stock embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim

from gradpipe.engine.matrix import Matrix
from gradpipe.optim import formulas
from gradpipe.optim.formulas import Formula

from .backend import THREADS, fits_kernels, on_host

ParamGroup = dict[str, Any]

# Those that have a formula. A subclass may step differently, so it has none.
STOCK_OPTIMIZERS = optim.Adam, optim.AdamW, optim.Adagrad, optim.SGD, optim.SparseAdam

# What PyTorch calls each slot.
STATE_KEYS = {
    "m": "exp_avg",
    "v": "exp_avg_sq",
    "v_max": "max_exp_avg_sq",
    "accumulator": "sum",
    "momentum": "momentum_buffer",
}


def adam_formula(group: ParamGroup, is_adamw: bool = False) -> Formula:
    """Return Adam's formula. Until PyTorch 2.7, only ``is_adamw`` tells if decay is decoupled."""
    decay = group["weight_decay"]
    decoupled = group.get("decoupled_weight_decay", is_adamw)
    formula = formulas.adam(
        float(group["lr"]),
        *map(float, group["betas"]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        per_row=group.get("bias_correction") == "per_row",
        l2=0 if decoupled else decay,
        decay=decay if decoupled else 0,
    )
    return _signed(formula, group)


def _signed(formula: Formula, group: ParamGroup) -> Formula:
    return formula.maximizing() if group["maximize"] else formula


def stock_formula(optimizer: optim.Optimizer, group: ParamGroup) -> Formula:
    """Return the formula of one of `STOCK_OPTIMIZERS`, with a group's present settings."""
    kind = type(optimizer)
    if kind in (optim.Adam, optim.AdamW):
        return adam_formula(group, kind is optim.AdamW)
    if kind is optim.Adagrad:
        formula = formulas.adagrad(
            float(group["lr"]),
            initial=optimizer.defaults["initial_accumulator_value"],
            eps=group["eps"],
            lr_decay=group["lr_decay"],
            l2=group["weight_decay"],
        )
    elif kind is optim.SGD:
        formula = formulas.sgd(
            float(group["lr"]),
            momentum=group["momentum"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            l2=float(group["weight_decay"]),
        )
    else:
        formula = formulas.adam(float(group["lr"]), *group["betas"], raw_eps=group["eps"])
    return _signed(formula, group)


def start_state(state: dict[str, Any], param: Tensor, formula: Formula) -> list[Tensor]:
    """Return a formula's full-size state, and make it first if the optimizer has not."""
    tensors = []
    for slot in formula.slots:
        if not slot.per_element:
            continue
        key = STATE_KEYS[slot.name]
        if state.get(key) is None:
            state[key] = torch.full_like(param, slot.initial)
        tensors.append(state[key])
        if slot.name != "momentum":  # SGD counts no steps.
            state.setdefault("step", torch.tensor(0.0, device="cpu"))
    return tensors


def update_embedding(
    state: dict[str, Any], param: Tensor, ids: Tensor, grads: Tensor, formula: Formula
) -> bool:
    """Update distinct rows in range with the fused kernel. Returns False if it does not apply."""
    if not (fits_kernels(param) and all(slot.per_element for slot in formula.slots)):
        return False
    tensors = start_state(state, param, formula)
    if len(param) >= 2**31 or not all(fits_kernels(t) and t.shape == param.shape for t in tensors):
        return False
    steps = int(state.get("step", 0))
    state_offsets = [tensor.data_ptr() - param.data_ptr() for tensor in tensors]
    matrix = Matrix(on_host(param), param.shape[1])
    matrix.step(formula, state_offsets, steps, on_host(ids), on_host(grads), 1.0, THREADS)
    if "step" in state:
        state["step"] += 1
    torch.autograd.graph.increment_version(param)
    return True
