"""Retrieve a user's next movie from all movies, with two towers (data: GroupLens Research).

It trains against negatives that are sampled from the table. Each user's last five ratings are held
out, and it prints how often that movie is among the ten best that the user has not rated before.
"""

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
        table, users, seed = self.movies.table, self.users(frame), int(torch.randint(2**62, ()))
        negatives = table.sample(NEGATIVES, seed) if len(table) else frame.movieId
        own = (users * self.movies(frame.movieId)).sum(1, keepdim=True)
        return -torch.cat([own, users @ self.movies(negatives).T], 1).log_softmax(1)[:, 0].mean()


def recall_at_10(scores, ids, frame):
    """``scores`` has a row for each example, and a column for each of ``ids``."""
    rated = torch.stack([torch.isin(ids, torch.tensor(movies)) for movies in frame.earlier])
    best = ids[scores.masked_fill(rated, -torch.inf).topk(10).indices]
    return (best == torch.tensor(frame.movieId.to_numpy())[:, None]).any(1).float().mean()


def examples():
    frame = ratings.in_time_order()
    movies = frame.groupby("userId").movieId.agg(list)
    places = zip(frame.userId, frame.groupby("userId").cumcount(), strict=True)
    frame["earlier"] = [movies[user][:place] for user, place in places]
    frame["recent"] = frame.earlier.str[-RECENT:]
    last = frame.groupby("userId").cumcount(ascending=False) < 5
    return frame[~last], frame[last]


torch.manual_seed(0)
(training, held_out), model = examples(), TwoTowers()
optimizer = Optimizer(torch.optim.Adam(model.parameters(), lr=0.005), model=model)
for _ in range(EPOCHS):
    for batch in torch.randperm(len(training)).split(BATCH):
        model.loss(training.iloc[batch.numpy()]).backward()
        optimizer.step()
        optimizer.zero_grad()

ids, rows = model.eval().movies.all_rows()
with torch.no_grad():
    scores = model.users(held_out) @ rows.T
counts = torch.tensor(training.movieId.value_counts()[ids.numpy()].to_numpy()).float()
print(f"recall at 10 of {len(ids):,} movies")
print(f"two towers: {recall_at_10(scores, ids, held_out):.4f}")
print(f"popularity: {recall_at_10(counts.expand_as(scores), ids, held_out):.4f}")
