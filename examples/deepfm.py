"""A deep factorisation model on user, movie, year and genres (data: GroupLens Research).

It predicts whether a rating is 4 or more, once with gradpipe's tables and once with hashed
fixed-size tables of the same memory, and prints the held-out AUC of each.
"""

import zlib

import ratings
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import gradpipe as gp
from gradpipe.torch import DynamicFeatures, Optimizer

DIM, BATCH, EPOCHS = 16, 1024, 4
FIELDS = {"userId": DIM, "movieId": DIM, "year": DIM, "genres": gp.Field(DIM, combiner="mean")}


class Hashed(nn.ModuleList):
    """Ids hashed into a fixed number of rows, where some collide."""

    def __init__(self, sizes):
        super().__init__(nn.EmbeddingBag(size, DIM, sparse=True) for size in sizes)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.05)

    def forward(self, frame):
        rows = []
        for name, layer in zip(FIELDS, self, strict=True):
            bags = frame[name] if name == "genres" else [[id] for id in frame[name]]
            hashes = torch.tensor([zlib.crc32(str(id).encode()) for bag in bags for id in bag])
            offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)[:-1]
            rows.append(layer(hashes % layer.num_embeddings, offsets))
        return torch.cat(rows, 1)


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


def held_out_auc(features):
    model, liked = DeepFM(features), torch.tensor((training.rating >= 4).to_numpy()).float()
    adam = torch.optim.Adam(model.parameters(), lr=0.003)
    optimizer = Optimizer(adam, [gp.GlobalNormClip(1.0)], model=model)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(training)).split(BATCH):
            logits = model(training.iloc[batch.numpy()])
            nn.functional.binary_cross_entropy_with_logits(logits, liked[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return roc_auc_score(held_out.rating >= 4, model.eval()(held_out))


torch.manual_seed(0)
training, held_out = (own.assign(genres=own.genres.str.split("|")) for own in ratings.split())
exact = DynamicFeatures(FIELDS)  # The year has blanks, so pandas holds it as float64.
auc, tables = held_out_auc(exact), exact.tables.values()
# The hashed tables get all of the exact ones' bytes, index included, as rows with Adam's state.
sizes = [table.stats().bytes // (3 * 4 * DIM) for table in tables]
print(f"exact tables:  AUC {auc:.4f}, rows {[len(table) for table in tables]}")
print(f"hashed tables: AUC {held_out_auc(Hashed(sizes)):.4f}, rows {sizes}")
