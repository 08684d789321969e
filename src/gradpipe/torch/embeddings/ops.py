"""The layer's stock operations in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradpipe.layers.ops import Bags, Barred
from gradpipe.torch.device import transfer


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    """Scale rows down. As in ``nn.Embedding``, their gradient passes as it is."""
    if max_norm is None:
        return rows
    needs_gradient = rows.requires_grad is True  # Under torch.fx it is a proxy.
    plain = rows.detach() if needs_gradient else rows
    limited = plain * (max_norm / plain.norm(2, -1, True).clamp(min=max_norm))
    return limited + (rows - plain) if needs_gradient else limited


class TorchOps:
    """See `gradpipe.layers.ops.TensorOps`. The offsets of bags are their starts."""

    def __init__(self, for_onnx: bool = False) -> None:
        self.for_onnx = for_onnx

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def stack(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.stack(list(tensors), axis)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshape(shape)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(condition.to(chosen.device), chosen, otherwise)

    def equal(self, left: Tensor, right: Tensor) -> Tensor:
        return left == right

    def sqrt(self, tensor: Tensor) -> Tensor:
        return tensor.sqrt()

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def ones_like(self, tensor: Tensor) -> Tensor:
        return torch.ones_like(tensor)

    def search_sorted(self, sorted_ids: Tensor, ids: Tensor) -> Tensor:
        return torch.searchsorted(sorted_ids, ids.contiguous())

    def zeros(self, size: int, template: Tensor) -> Tensor:
        return template.new_zeros(size)

    def cast(self, tensor: Tensor, template: Tensor) -> Tensor:
        return tensor.to(template)

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return transfer.split(tensor, widths, tensor.dim() - 1)

    def take(self, tensor: Tensor, positions: Tensor) -> Tensor:
        if tensor.dim() == 1:
            return tensor.index_select(0, positions)
        return functional.embedding(positions, tensor)

    def as_int64(self, ids: Tensor) -> Tensor:
        if ids.dtype is torch.uint64 and not self.for_onnx:
            return ids.view(torch.int64)
        return ids.long()

    def is_unsigned(self, ids: Tensor) -> bool:
        return ids.dtype is torch.uint64

    def is_padding(self, ids: Tensor, padding_id: Any) -> Tensor:
        return self.as_int64(ids) == padding_id

    def top_k(self, scores: Tensor, k: int, barred: Sequence[Barred]) -> tuple[Tensor, Tensor]:
        for columns, rows in barred:
            if rows is None:
                scores = scores.index_fill(1, columns, -torch.inf)
            else:
                scores = scores.index_put((rows, columns), scores.new_full((), -torch.inf))
        # A slice would tie PyTorch 2.6's export to the number of queries.
        best = scores.narrow(1, 0, scores.size(1) - 1).topk(k)
        return best.values, best.indices

    def limit_norm(self, rows: Tensor, max_norm: float) -> Tensor:
        return limit_norm(rows, max_norm)

    def sum_bags(self, rows: Tensor, bags: Bags) -> Tensor:
        if self.for_onnx:
            return _sum_bags_without_loop(rows, bags)
        starts = bags.offsets
        if starts is None:
            assert bags.shape is not None
            starts = torch.arange(bags.shape[0], device=rows.device) * bags.shape[1]
        index = bags.row_numbers
        if index is None:
            index = torch.arange(rows.shape[0], dtype=starts.dtype, device=rows.device)
        weights = bags.weights
        if isinstance(weights, Tensor) and weights.requires_grad and rows.dtype == torch.bfloat16:
            rows = rows.float()  # Before mid-2026, CUDA has no such weights' gradient in bfloat16.
            weights = weights.float()
        return functional.embedding_bag(  # TorchScript refuses the default norm_type, an integer.
            index, rows, starts, norm_type=2.0, mode="sum", per_sample_weights=weights
        )

    def unflatten(self, rows: Tensor, offsets: Tensor | None) -> Tensor:
        """Make a jagged tensor. Without offsets, the rows have their ids' shape already."""
        if offsets is None:
            return rows
        return torch.nested.nested_tensor_from_jagged(rows, offsets.to(rows.device))


def _sum_bags_without_loop(rows: Tensor, bags: Bags) -> Tensor:
    """Sum for ONNX, in which ``embedding_bag`` becomes a loop. Like that, it sums in float32."""
    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if bags.weights is not None:
        values = values * bags.weights.to(values.dtype)[:, None]
    if bags.offsets is None:
        assert bags.shape is not None
        return values.reshape(*bags.shape, values.shape[1]).sum(1)
    starts = bags.offsets
    bags_begun = starts.new_zeros(rows.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    bag_of_each_row = bags_begun.cumsum(0)[:-1, None] - 1
    sums = values.new_zeros((starts.shape[0], values.shape[1]))
    return sums.scatter_add(0, bag_of_each_row.expand_as(values), values)


OPS = TorchOps()
