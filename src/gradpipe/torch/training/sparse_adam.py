"""Adam for dense gradients and lazy Adam for sparse ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradpipe.common import checks
from gradpipe.common.signals import held
from gradpipe.torch.device import arithmetic
from gradpipe.torch.weights.anchor import TableParameter

from . import amp, formulas
from .backend import as_torch, describe, entry_of, widened


class SparseAdam(torch.optim.Adam):
    """``torch.optim.Adam`` that also takes sparse gradients, and then changes only their rows.

    Repeated ids are summed first. Only those rows decay, and only their moments move. It takes
    Adam's arguments, and places ``eps`` as Adam does. Tables need the `Optimizer` wrapper.

    Args:
        params: The parameters or their groups, dense and sparse together.
        bias_correction: ``"global"`` corrects by the parameter's step count. ``"per_row"`` uses
            each row's own, so that a row's first step has the same size whenever it comes.

    Example:
        >>> layer = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=True)
        >>> optimizer = gt.SparseAdam(layer.parameters(), lr=0.1)
        >>> layer(torch.tensor([1, 1])).sum().backward()
        >>> optimizer.step()
        >>> layer.weight.detach().flatten()
        tensor([ 0.0000, -0.1000,  0.0000])
    """

    def __init__(
        self, params: Any, *args: Any, bias_correction: str = "global", **kwargs: Any
    ) -> None:
        super().__init__(params, *args, **kwargs)
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)
            checks.adam("SparseAdam", group["betas"], group["bias_correction"])
        amp.leave_unscaling_to_the_scaler(self)  # With fused=True, the rows would miss it.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with held:
            self._update()
        return loss

    def _update(self) -> None:
        """Let Adam step the dense gradients with the sparse ones hidden, and then step those."""
        sparse: list[_SparseGradient] = []
        dense = []
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if isinstance(param, TableParameter):
                    raise RuntimeError(
                        "SparseAdam cannot train a table on its own. Wrap it: "
                        "gradpipe.torch.Optimizer(SparseAdam(...), model=model)."
                    )
                if param.grad.is_sparse:
                    entry = entry_of(describe("a parameter", 0, param), param.grad)
                    ids = None if entry.ids is None else as_torch(entry.ids)
                    value = as_torch(entry.value)
                    sparse.append(_SparseGradient(group, param, param.grad, ids, value))
                else:
                    dense.append(param)
        try:
            for gradient in sparse:
                by_rows = gradient.ids is not None
                gradient.param.grad = None if by_rows else gradient.value.to(gradient.param.dtype)
            super().step()
        finally:
            for gradient in sparse:
                gradient.param.grad = gradient.original
        for param in dense:
            if "row_steps" in self.state[param]:
                self.state[param]["row_steps"] += 1
        for group, param, _, ids, value in sparse:
            if ids is not None:
                step_rows(self.state[param], group, param, ids, value)


class _SparseGradient(NamedTuple):
    """A sparse ``grad`` with its repeated ids summed. One that is not by rows has no ``ids``."""

    group: formulas.ParamGroup
    param: Tensor
    original: Tensor
    ids: Tensor | None
    value: Tensor


def step_rows(
    state: dict[str, Any], group: formulas.ParamGroup, param: Tensor, ids: Tensor, grad: Tensor
) -> None:
    """Take one step on the rows at distinct ``ids``, which are in range."""
    formula = formulas.adam_formula(group)
    if formulas.update_embedding(state, param, ids, grad, formula):
        return
    tensors = formulas.start_state(state, param, formula)
    rows, *slots = (widened(tensor[ids]) for tensor in (param, *tensors))
    steps = int(state["step"])
    if formula.settings.counts_steps:
        if "row_steps" not in state:
            state["row_steps"] = torch.full((len(param), 1), float(steps), device=param.device)
        tensors.append(state["row_steps"])
        slots.append(state["row_steps"][ids].float())
    arithmetic.step(formula, steps, rows, slots, grad)
    for target, new in zip((param, *tensors), (rows, *slots), strict=True):
        target[ids] = new.to(target.dtype)
    state["step"] += 1
