"""A deep factorisation model on user, movie, year and genre strings (data: GroupLens Research).

It predicts whether a rating is 4 or more, once with gradpipe's tables and once with hashed
fixed-size tables of the same memory, and prints the held-out AUC of each.
"""

import zlib

import numpy as np
import ratings
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import gradpipe as gp
from gradpipe.torch import DynamicEmbeddingBag, DynamicEmbeddingCollection, Optimizer

FIELDS = ["userId", "movieId", "year"]
DIM, BATCH, EPOCHS = 16, 1024, 4


class Exact(nn.Module):
    """A row for each id."""

    def __init__(self):
        super().__init__()
        self.fields = DynamicEmbeddingCollection(FIELDS, DIM)
        self.genres = DynamicEmbeddingBag(DIM)

    def forward(self, ids, genres):
        return torch.cat([self.fields(ids), self.genres(genres)[:, None]], 1)

    def tables(self):
        return [*self.fields.tables.values(), self.genres.table]


class Hashed(nn.Module):
    """Ids hashed into a fixed number of rows, where some collide."""

    def __init__(self, sizes):
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(size, DIM, sparse=True) for size in sizes[:-1])
        self.genres = nn.EmbeddingBag(sizes[-1], DIM, sparse=True)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.05)

    def forward(self, ids, genres):
        def buckets(keys, layer):
            return torch.tensor([zlib.crc32(str(k).encode()) for k in keys]) % layer.num_embeddings

        rows = [
            field(buckets(column, field)) for field, column in zip(self.fields, ids.T, strict=True)
        ]
        offsets = torch.tensor(np.cumsum([0, *map(len, genres[:-1])]))
        bags = self.genres(buckets([g for bag in genres for g in bag], self.genres), offsets)
        return torch.stack([*rows, bags], 1)


class DeepFM(nn.Module):
    """First-order terms from column 0, pairwise terms from the rest, and an MLP on all."""

    def __init__(self, embeddings):
        super().__init__()
        self.embeddings = embeddings
        self.mlp = nn.Sequential(nn.Flatten(), nn.Linear(4 * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids, genres):
        rows = self.embeddings(ids, genres)
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1))[:, 1:].sum(1) / 2
        return rows[:, :, 0].sum(1) + pairs + self.mlp(rows)[:, 0]


def features(frame):
    genres = [text.split("|") for text in frame.genres]
    return frame[FIELDS].fillna(0).to_numpy(np.int64), genres


def held_out_auc(embeddings):
    model = DeepFM(embeddings)
    adam = torch.optim.Adam(model.parameters(), lr=0.003)
    optimizer = Optimizer(adam, [gp.GlobalNormClip(1.0)], model=model)
    (ids, genres), liked = features(training), torch.tensor((training.rating >= 4).to_numpy())
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(ids)).split(BATCH):
            logits = model(ids[batch], [genres[i] for i in batch.tolist()])
            nn.functional.binary_cross_entropy_with_logits(logits, liked[batch].float()).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return roc_auc_score(held_out.rating >= 4, model.eval()(*features(held_out)))


torch.manual_seed(0)
training, held_out = ratings.split()
exact = Exact()
auc = held_out_auc(exact)
# The hashed tables get all of the exact ones' bytes, index included, as rows with Adam's state.
sizes = [table.stats().bytes // (3 * 4 * DIM) for table in exact.tables()]
print(f"exact tables:  AUC {auc:.4f}, rows {[len(table) for table in exact.tables()]}")
print(f"hashed tables: AUC {held_out_auc(Hashed(sizes)):.4f}, rows {sizes}")
