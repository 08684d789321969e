"""In PyTorch, ``max_norm`` trains the model that ``nn.Embedding``'s does."""

import copy

import numpy as np
import pytest
import torch
from processes import redis_server
from rig import close, contents, end_step, same
from torch import nn, optim

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, DynamicEmbeddingBag, Optimizer

START = 2 * torch.tensor(np.random.default_rng(0).normal(size=(6, 4)), dtype=torch.float32)
EVERY = torch.arange(6)
SOME = [torch.tensor([[0, 1], [1, 2]]), torch.tensor([[3, 0], [4, 4]])]


def first_rows(ids):
    return START[ids].numpy()


def train(layer, kind, batches, device="cpu"):
    optimizer = kind(layer.parameters(), 0.1)
    optimizer = Optimizer(optimizer, model=layer) if hasattr(layer, "table") else optimizer
    for ids in batches * 4:
        optimizer.zero_grad()
        (layer(ids) - 0.3).square().sum().backward()
        optimizer.step()
        end_step(device)
    return layer.table.lookup(EVERY[:5]) if hasattr(layer, "table") else layer.weight.detach()[:5]


def stock(kind=nn.Embedding):
    return kind.from_pretrained(START.clone(), freeze=False, max_norm=1.0)


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize(
    ("kind", "batches", "options"),
    [
        *((optim.SGD, SOME, {}), (optim.Adagrad, SOME, {}), (optim.RMSprop, [EVERY], {})),
        *((optim.AdamW, [EVERY], {}), (optim.AdamW, SOME, {"catch_up": True})),
    ],
)
def test_the_stored_rows_are_the_stock_layers(kind, batches, options, filled):
    layer = DynamicEmbedding(4, max_norm=1.0, initializer=first_rows, **options)
    if filled:
        layer.table.upsert(EVERY, START)
    close(train(layer, kind, batches), train(stock(), kind, batches), 1e-4, 1e-5)


def test_bags():
    layer = DynamicEmbeddingBag.from_pretrained(START, freeze=False, max_norm=1.0)
    close(train(layer, optim.SGD, SOME), train(stock(nn.EmbeddingBag), optim.SGD, SOME))


def test_on_a_device(device):
    layer = DynamicEmbedding.from_pretrained(START, freeze=False, max_norm=1.0, storage="device")
    close(train(layer.to(device), optim.SGD, SOME, device), train(stock(), optim.SGD, SOME))


def test_on_a_server(tmp_path):
    with redis_server(tmp_path) as (url, _):
        table = gp.RedisTable(url, "limited", 4, initializer=first_rows)
        layer = DynamicEmbedding(4, table=table, max_norm=1.0)
        close(train(layer, optim.SGD, SOME), train(stock(), optim.SGD, SOME), 1e-4, 1e-5)


def test_neither_a_lookup_nor_a_skipped_step_changes_a_row():
    layer = DynamicEmbedding.from_pretrained(START, freeze=False, max_norm=1.0)
    optimizer = Optimizer(optim.SGD(layer.parameters(), 1), [gp.SkipNonFinite()], model=layer)
    before = contents(layer.table)
    (layer(EVERY).sum() * torch.inf).backward()
    optimizer.step()
    same(contents(layer.table), before)


def test_a_shared_table_is_limited_only_where_a_limiting_layer_reads_it():
    def job(dynamic):
        kind = DynamicEmbedding if dynamic else nn.Embedding
        model = nn.ModuleList(kind.from_pretrained(START.clone(), freeze=False) for _ in range(2))
        model[0].max_norm, model[1].weight = 1.0, model[0].weight
        inner = optim.SGD(model.parameters(), 0.1)
        return model, Optimizer(inner, [gp.Accumulate(2, "sum")], model=model) if dynamic else inner

    def backward(model, limited, free):
        (model[0](torch.tensor(limited)) + model[1](torch.tensor(free))).sin().sum().backward()

    (model, optimizer), (resumed, loaded), (dense, reference) = job(True), job(True), job(False)
    backward(model, [0], [3])
    optimizer.step()
    resumed.load_state_dict(model.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    backward(resumed, [1], [4])
    loaded.step()
    backward(dense, [0, 1], [3, 4])
    reference.step()
    close(resumed[1].table.lookup(EVERY), dense[1].weight.detach())
