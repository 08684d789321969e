"""Retrieval and converted models, against a plain matrix of a million rows."""

import copy

import torch
from measure import THREADS, cycle, ms, race, show, spread
from workloads import Workload, keys_of

from gradpipe.torch import DynamicEmbedding, Optimizer, convert

ROWS, DIM = 1_000_000, 32
torch.set_num_threads(THREADS)


@torch.no_grad()
def top_k():
    matrix = torch.randn(ROWS, DIM)
    layer = DynamicEmbedding.from_pretrained(matrix, keys_of(range(ROWS)))

    def rows():
        for count in (1, 8, 128):
            queries = torch.randn(20, count, DIM)
            ours = cycle(lambda some: layer.top_k(some, 100), queries)
            peer = cycle(lambda some: (some @ matrix.T).topk(100), queries)
            t = race({"ours": ours, "peer": peer}, 5, 3 if count < 100 else 1)
            yield [count, ms(t["ours"]), ms(t["peer"]), spread(t["ours"] / t["peer"])]

    header = ["Top 100 of a million rows, queries", "`top_k`", "a product and `topk`"]
    show([*header, "times as long (aim: 1.3)"], rows())


def converted():
    """The stock model has the fused AdamW, which is PyTorch's fastest on a CPU."""
    workload = Workload((1024, 8), rows=ROWS, dim=DIM)
    layers = torch.nn.Embedding(ROWS, DIM), torch.nn.Flatten(), torch.nn.Linear(8 * DIM, 1)
    stock = torch.nn.Sequential(*layers)
    model = convert(copy.deepcopy(stock))

    def contestant(model, optimizer):
        def step(ids):
            model(ids).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return cycle(step, torch.from_numpy(workload.batches()))

    ours = contestant(model, Optimizer(torch.optim.AdamW(model.parameters()), model=model))
    peer = contestant(stock, torch.optim.AdamW(stock.parameters(), fused=True))
    t = race({"ours": ours, "peer": peer}, 5, 5)
    header = ["AdamW, a million rows", "converted", "stock", "times as fast (aim: 5)"]
    show(
        header,
        [["8,192 ids", ms(t["ours"]), ms(t["peer"]), spread(t["peer"] / t["ours"], "{:.0f}")]],
    )
