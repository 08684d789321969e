"""The stock embeddings that deepfm.py compares with, and the glue that they need."""

import zlib

import numpy as np
import pandas as pd
import torch
from torch import nn


class Stock(nn.ModuleDict):
    """Stock embeddings. ``rows_of(field, ids)`` gives their row numbers, or -1 for zeros."""

    def __init__(self, matrices, rows_of, sparse):
        super().__init__()
        self.rows_of = rows_of
        for name, matrix in matrices.items():
            padded = torch.cat([torch.zeros_like(matrix[:1]), matrix])
            self[name] = nn.EmbeddingBag.from_pretrained(
                padded, False, sparse=sparse, padding_idx=0
            )

    def forward(self, frame):
        rows = []
        for name, layer in self.items():
            ids, sizes = frame[name].to_numpy(), np.ones(len(frame), int)
            if name == "genres":
                ids, sizes = [id for bag in ids for id in bag], np.array([len(bag) for bag in ids])
            numbers = torch.tensor(self.rows_of(name, ids))
            rows.append(layer(1 + numbers, torch.tensor(sizes.cumsum() - sizes)))
        return torch.cat(rows, 1)


def dense_like(features, training):
    """A vocabulary and a dense matrix for each field, with a new table's first values."""
    known = {
        name: pd.Index(training[name].explode().dropna().unique().tolist())
        for name in features.tables
    }
    matrices = {
        name: torch.tensor(features.tables[name].lookup(ids, training=True))
        for name, ids in known.items()
    }
    return Stock(matrices, lambda name, ids: known[name].get_indexer(ids), sparse=False)


def hashed_like(features):
    """It gets all of the tables' bytes, index included, as rows with Adam's state."""
    tables = features.tables
    sizes = {name: table.stats().bytes // (3 * 4 * table.dim) for name, table in tables.items()}

    def rows_of(name, ids):
        return [zlib.crc32(str(id).encode()) % sizes[name] for id in ids]

    matrices = {name: 0.05 * torch.randn(size, tables[name].dim) for name, size in sizes.items()}
    return Stock(matrices, rows_of, sparse=True)
