"""Retrieve a user's next movie from all movies, with two towers (data: GroupLens Research).

It trains against negatives that are sampled from the table. Each user's last five ratings are held
out, and it prints how often that movie is among the ten best that the user has not rated before.
"""

import numpy as np
import ratings
import torch
from torch import nn

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, DynamicFeatures, Optimizer

DIM, BATCH, EPOCHS, NEGATIVES, RECENT = 64, 512, 5, 512, 10


class TwoTowers(nn.Module):
    """The user's tower reads their latest movies from the other tower's table."""

    def __init__(self):
        super().__init__()
        self.movies = DynamicEmbedding(DIM)
        recent = gp.Field(table=self.movies.table, combiner="sqrtn")
        features = DynamicFeatures({"userId": 16, "recent": recent})
        self.users = nn.Sequential(features, nn.Dropout(0.2), nn.Linear(features.dim, DIM))

    def loss(self, frame):
        users = self.users(frame)
        negatives = self.movies.sample(NEGATIVES) if len(self.movies.table) else frame.movieId
        own = (users * self.movies(frame.movieId)).sum(1, keepdim=True)
        return -torch.cat([own, users @ self.movies(negatives).T], 1).log_softmax(1)[:, 0].mean()


def recall(best, frame):
    return np.mean([movie in ids for movie, ids in zip(frame.movieId, best, strict=True)])


torch.manual_seed(0)
training, held_out = (x.assign(recent=x.earlier.str[-RECENT:]) for x in ratings.with_histories())
model = TwoTowers()
optimizer = Optimizer(torch.optim.Adam(model.parameters(), lr=0.005), model=model)
for _ in range(EPOCHS):
    for batch in torch.randperm(len(training)).split(BATCH):
        model.loss(training.iloc[batch.numpy()]).backward()
        optimizer.step()
        optimizer.zero_grad()

model.eval()
with torch.no_grad():
    _, best = model.movies.top_k(model.users(held_out), 10, exclude=held_out.earlier)
catalog = training.movieId.value_counts().index.to_numpy()  # The most popular first.
popular = [catalog[~np.isin(catalog, rated)][:10] for rated in held_out.earlier]
print(f"recall at 10 of {len(catalog):,} movies")
print(f"two towers: {recall(best.tolist(), held_out):.4f}")
print(f"popularity: {recall(popular, held_out):.4f}")
