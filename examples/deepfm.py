"""A deep factorisation model on user, movie, year and genres (data: GroupLens Research).

It predicts whether a rating is 4 or more, and prints the held-out AUC and the time of a step: with
stock dense embeddings, lazy tables and tables that catch up, all from the same first values, and
then with hashed fixed-size tables of the same memory.
"""

import time

import baselines
import numpy as np
import ratings
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import gradpipe as gp
from gradpipe.torch import DynamicFeatures, Optimizer

DIM, BATCH, EPOCHS = 16, 1024, 4
FIELDS = {"userId": DIM, "movieId": DIM, "year": DIM, "genres": gp.Field(DIM, combiner="mean")}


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
report("dense embeddings", baselines.dense_like(lazy, training))
report("lazy tables", lazy)
report("tables that catch up", DynamicFeatures(FIELDS, seed=0, catch_up=True))
report("hashed, lazy", baselines.hashed_like(lazy))
