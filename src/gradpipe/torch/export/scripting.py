"""A static layer as TorchScript takes it: the graph that ``torch.fx`` records of it."""

import torch
from torch import Tensor, nn


def flat_bags(
    ids: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn the arguments of ``nn.EmbeddingBag`` into flat ids, the bags' starts and weights."""
    if offsets is None:
        assert ids.dim() == 2, "Pass [bags, n] ids, or flat ones with offsets."
        starts = torch.arange(ids.size(0), device=ids.device) * ids.size(1)
    else:
        starts = (offsets[:-1] if include_last_offset else offsets).long()
    if weights is None:
        weights = torch.ones(ids.numel(), device=ids.device)
    return ids.reshape(-1), starts, weights.reshape(-1)


class _OfIds(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, ids: Tensor):  # type: ignore[no-untyped-def]
        return self.layer(ids)


class _OfBags(_OfIds):
    def forward(  # type: ignore[no-untyped-def]
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ):
        return self.layer(input, offsets, per_sample_weights)


class _OfFrame(_OfIds):
    def forward(self, frame: dict[str, Tensor]):  # type: ignore[override, no-untyped-def]
        return self.layer(frame)


def scriptable(layer: nn.Module, takes: str) -> nn.Module:
    """Record a layer that ``takes`` ``"ids"``, ``"bags"`` or a ``"frame"``."""
    typed = {"ids": _OfIds, "bags": _OfBags, "frame": _OfFrame}[takes]
    return torch.fx.symbolic_trace(typed(layer))
