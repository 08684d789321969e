"""A small PyTorch model with a table, and batches for it."""

import numpy as np
import torch
from torch import nn

from gradpipe.torch import (
    DynamicEmbedding,
)

START = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
BATCHES = [torch.tensor(ids) for ids in ([0, 1, 1], [2, 0, 5], [3, 3, 3], [4, 1, 0])]


class Model(nn.Module):
    """With ``dynamic=False``, the stock dense twin."""

    def __init__(self, dynamic=True, **options):
        super().__init__()
        if dynamic:
            self.rows = DynamicEmbedding(4, **options)
            self.rows.table.upsert(range(6), START)
        else:
            self.rows = nn.Embedding.from_pretrained(torch.tensor(START), freeze=False)
        torch.manual_seed(0)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.rows(ids).sin()).square().mean()

    def numbers(self):
        table = getattr(self.rows, "table", None)
        rows = self.rows.weight.detach().cpu() if table is None else table.lookup(range(6))
        return np.vstack([rows, self.head.weight.detach().cpu()])
