"""Start a changed model from yesterday's version (data: GroupLens Research).

python examples/warm_start.py

The first model learns one period of ratings. The second has one more field and a wider one. It
predicts each batch of the next period before it learns from it, once warm and once from nothing.
"""

import tempfile

import numpy as np
import ratings
import torch

from gradpipe.torch import Checkpoints, DynamicFeatures, Optimizer

FIRST_FIELDS = {"userId": 8, "movieId": 8}
SECOND_FIELDS = {"userId": 8, "movieId": 16, "genres": 4}
BATCH = 256


class RatingModel(torch.nn.Module):
    """Each field has a head of its own, so a change to one field leaves the others' as they are."""

    def __init__(self, fields):
        super().__init__()
        self.features = DynamicFeatures(fields)
        self.heads = torch.nn.ModuleDict({n: torch.nn.Linear(dim, 1) for n, dim in fields.items()})
        for head in self.heads.values():
            torch.nn.init.constant_(head.weight, 0.25)
            torch.nn.init.zeros_(head.bias)

    def forward(self, frame):
        rows = self.features(frame)
        scores = [self.heads[name](rows[:, part]) for name, part in self.features.slices.items()]
        return 3.5 + sum(scores)[:, 0]


def build(fields):
    torch.manual_seed(0)
    model = RatingModel(fields)
    return model, Optimizer(torch.optim.Adagrad(model.parameters(), lr=0.05), model=model)


def learn(model, optimizer, period):
    """Train once through a period, and return the RMSE of the predictions made on the way."""
    squares = 0.0
    for start in range(0, len(period), BATCH):
        batch = period[start : start + BATCH]
        errors = model(batch) - torch.tensor(batch.rating.to_numpy(np.float32))
        errors.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        squares += errors.square().sum().item()
    return (squares / len(period)) ** 0.5


def main():
    frame = ratings.in_time_order()
    first_period, next_period = frame[:80_000], frame[80_000:90_000]
    with tempfile.TemporaryDirectory() as folder:
        first = build(FIRST_FIELDS)
        learn(*first, first_period)
        Checkpoints(folder, *first).save(1)
        second = build(SECOND_FIELDS)
        print(Checkpoints(folder, *second).warm_start())
    warm, cold = learn(*second, next_period), learn(*build(SECOND_FIELDS), next_period)
    print(f"next period's RMSE: warm {warm:.3f}, cold {cold:.3f}")


if __name__ == "__main__":
    main()
