"""Train on MovieLens in time order, while another process serves (data: GroupLens Research).

The trainer saves a version after each period. The server follows the folder, and prints its error
on the next period beside that of a server which stopped loading after the first few.
"""

import multiprocessing
import tempfile

import numpy as np
import ratings
import torch

import gradpipe as gp
from gradpipe.torch import Checkpoints, DynamicFeatures, Optimizer

PERIODS, STALE_AFTER, BATCH = 20, 10, 256


class RatingModel(torch.nn.Module):
    """Column 0 of each row is a bias. A movie needs two sightings, and old rows make room."""

    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.tensor(3.5))
        fields = {"userId": gp.Field(max_rows=200), "movieId": gp.Field(min_count=2, max_rows=4000)}
        self.features = DynamicFeatures(
            fields, dim=9, output="dict", initializer=gp.init.Normal(0.02)
        )

    def forward(self, frame):
        rows = self.features(frame)
        user, movie = rows["userId"], rows["movieId"]
        return self.mean + user[:, 0] + movie[:, 0] + (user * movie)[:, 1:].sum(1)

    def error(self, frame):
        return (self(frame) - torch.tensor(frame.rating.to_numpy())).square().mean()


def periods():
    frame = ratings.in_time_order()
    return [frame.iloc[rows] for rows in np.array_split(range(len(frame)), PERIODS)]


@torch.no_grad()
def serve(folder, turns):
    live, stale, squares = RatingModel().eval(), RatingModel().eval(), []
    follower, data = Checkpoints(folder, live), periods()
    print("period  live RMSE  stale RMSE  movies")
    for _ in data[1:]:
        turns.wait()  # A real server would call restore() on a timer.
        step = follower.restore()
        if step <= STALE_AFTER:
            Checkpoints(folder, stale).restore(step)
        turns.wait()
        squares.append([float(model.error(data[step])) for model in (live, stale)])
        errors, movies = np.sqrt(squares[-1]), len(live.features.tables["movieId"])
        print(f"{step + 1:6}  {errors[0]:9.4f}  {errors[1]:10.4f}  {movies:6}", flush=True)
    errors = np.sqrt(np.mean(squares[STALE_AFTER:], 0))
    print(f"since the stale one stopped: live {errors[0]:.4f}, stale {errors[1]:.4f}")


def train(folder, turns):
    torch.manual_seed(0)
    model = RatingModel()
    optimizer = Optimizer(torch.optim.Adagrad(model.parameters(), lr=0.1), model=model)
    checkpoints = Checkpoints(folder, model, optimizer)
    for step, frame in enumerate(periods()[:-1], 1):
        for batch in torch.randperm(len(frame)).split(BATCH):
            model.error(frame.iloc[batch.numpy()]).backward()
            optimizer.step()
            optimizer.zero_grad()
        checkpoints.save(step)
        turns.wait()  # The data's clock: the next period begins when the server has this one.
        turns.wait()


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        turns = processes.Barrier(2, timeout=120)
        server = processes.Process(target=serve, args=(folder, turns))
        server.start()
        train(folder, turns)
        server.join()
