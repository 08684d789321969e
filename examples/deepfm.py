"""A deep factorisation model on user, movie, year and genres (data: GroupLens Research).

It predicts whether a rating is 4 or more, and prints the held-out AUC and the time of a step: with
stock dense embeddings, lazy tables and tables that catch up, all from the same first values, and
then with hashed fixed-size tables of the same memory.
"""

import time
import zlib

import numpy as np
import pandas as pd
import ratings
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import gradpipe as gp
from gradpipe.torch import DynamicFeatures, Optimizer

DIM, BATCH, EPOCHS = 16, 1024, 4
FIELDS = {"userId": DIM, "movieId": DIM, "year": DIM, "genres": gp.Field(DIM, combiner="mean")}


class Stock(nn.ModuleDict):
    """Stock embeddings. ``rows_of(field, ids)`` gives their row numbers, or -1 for zeros."""

    def __init__(self, matrices, rows_of, sparse):
        super().__init__()
        self.rows_of = rows_of
        for name, matrix in matrices.items():
            padded = torch.cat([torch.zeros(1, DIM), matrix])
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


def dense_like(features):
    """A vocabulary and a dense matrix for each field, with a new table's first values."""
    known = {name: pd.Index(training[name].explode().dropna().unique().tolist()) for name in FIELDS}
    matrices = {
        name: torch.tensor(features.tables[name].lookup(ids, training=True))
        for name, ids in known.items()
    }
    return Stock(matrices, lambda name, ids: known[name].get_indexer(ids), sparse=False)


def hashed_like(features):
    """It gets all of the tables' bytes, index included, as rows with Adam's state."""
    sizes = {name: table.stats().bytes // (3 * 4 * DIM) for name, table in features.tables.items()}

    def rows_of(name, ids):
        return [zlib.crc32(str(id).encode()) % sizes[name] for id in ids]

    return Stock({n: 0.05 * torch.randn(size, DIM) for n, size in sizes.items()}, rows_of, True)


class DeepFM(nn.Module):
    """First-order terms from column 0, pairwise terms from the rest, and an MLP on all."""

    def __init__(self, features):
        super().__init__()
        self.features = features
        self.mlp = nn.Sequential(nn.Flatten(), nn.Linear(4 * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, frame):
        rows = self.features(frame).unflatten(1, (-1, DIM))
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1))[:, 1:].sum(1) / 2
        return rows[:, :, 0].sum(1) + pairs + self.mlp(rows)[:, 0]


def report(name, features):
    torch.manual_seed(0)
    model, liked = DeepFM(features), torch.tensor((training.rating >= 4).to_numpy()).float()
    adam = torch.optim.AdamW(model.parameters(), lr=0.003, weight_decay=0.1)
    optimizer, times = Optimizer(adam, [gp.GlobalNormClip(1.0)], model=model), []
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(training)).split(BATCH):
            frame, start = training.iloc[batch.numpy()], time.perf_counter()
            nn.functional.binary_cross_entropy_with_logits(model(frame), liked[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)
    with torch.no_grad():
        auc = roc_auc_score(held_out.rating >= 4, model.eval()(held_out))
    print(f"{name:<22} AUC {auc:.4f}, {1e3 * np.median(times):.1f} ms a step")


training, held_out = (own.assign(genres=own.genres.str.split("|")) for own in ratings.split())
lazy = DynamicFeatures(FIELDS, seed=0)  # The year has blanks, so pandas holds it as float64.
report("dense embeddings", dense_like(lazy))
report("lazy tables", lazy)
report("tables that catch up", DynamicFeatures(FIELDS, seed=0, catch_up=True))
report("hashed, lazy", hashed_like(lazy))
