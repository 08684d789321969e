"""Live layers under ``torch.compile``, and static ones under every compiler."""

import copy
import io
import random
import shutil

import pytest
import torch
from processes import require
from rig import close, same
from torch import nn

import gradpipe as gp
import gradpipe.torch as gt

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = gt.DynamicEmbedding(2, padding_id=0, max_norm=0.05)
        self.bag = gt.DynamicEmbeddingBag(2, table=self.items.table, padding_id=0, max_norm=0.05)
        self.tags = gt.DynamicEmbeddingBag(2, combiner="sqrtn", padding_id=1)
        self.fields = gt.DynamicEmbeddingCollection(["a", "b c", "d"], 2, default_row=True)
        self.fields.d.requires_grad_(False)
        self.stock = gt.convert(nn.Embedding(9, 2, padding_idx=2))
        self.attention = nn.Parameter(torch.ones(3))

    def forward(self, ids):
        flat = ids.reshape(-1)
        offsets = torch.arange(ids.shape[0]) * 3
        rows = [self.items(ids).sum(1), self.items(ids).sum(1), self.bag(ids), self.tags(ids)]
        rows += [self.tags(flat, offsets, flat / 9), self.tags(ids, None, ids * self.attention)]
        rows += [self.fields(ids).sum(1), self.stock(ids).sum(1)]
        return torch.cat(rows, 1).sin()


def train(model, call):
    optimizer = gt.Optimizer(torch.optim.SGD(model.parameters(), 0.1), model=model)
    torch.manual_seed(0)
    for size in (4, 4, 6, 5):
        call(torch.randint(9, (size, 3))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return call(torch.arange(12).reshape(4, 3)).detach()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_integer_lookups_compile_whole(backend):
    model = EveryLayer()
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    close(train(model, compiled), train(reference, reference), atol=1e-5)
    with torch.no_grad():
        ids = torch.arange(12).reshape(4, 3)
        close(compiled.eval()(ids), reference.eval()(ids), atol=1e-5)


def test_the_default_compiler_keeps_the_tables_gradient():
    require(shutil.which("g++"), "A C++ compiler")
    layer = gt.DynamicEmbedding(1, initializer=0.0)
    optimizer = gt.Optimizer(torch.optim.SGD(layer.parameters(), 1), model=layer)
    torch.compile(layer, fullgraph=True)(torch.tensor([5, 5])).sum().backward()
    optimizer.step()
    same(layer.table.lookup([5]), [[-2]])


def test_a_compiled_lookup_serves_autograd_grad_and_hooks():
    layer = gt.DynamicEmbedding(1, initializer=1.0)
    scale = torch.ones((), requires_grad=True)
    optimizer = gt.Optimizer(torch.optim.SGD(layer.parameters(), 1), model=layer)
    loss = torch.compile(lambda x: (layer(x) * scale).sum(), fullgraph=True, backend="aot_eager")
    assert torch.autograd.grad(loss(torch.tensor([5, 5])), scale)[0] == 2
    assert layer.weight.grad is None
    layer.weight.register_hook(lambda grad: grad * 3)
    loss(torch.tensor([5, 5])).backward()
    optimizer.step()
    same(layer.table.lookup([5]), [[-5]])


class Ranker(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.top = nn.Linear(4, 1)

    def forward(self, batch):
        ids = batch if isinstance(self.rows, gt.DynamicFeatures) else batch["tags"]
        return self.top(self.rows(ids) * batch["scale"]).relu()


@pytest.mark.parametrize("kind", ["features", "bag", "sequential"])
def test_lists_break_the_graph_but_compile_once(kind):
    features = gt.DynamicFeatures({"user": 2, "tags": gp.Field(2, combiner="sum")})
    model = Ranker(gt.DynamicEmbeddingBag(4) if kind == "bag" else features)
    model = nn.Sequential(model, nn.Sigmoid()) if kind == "sequential" else model
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(graph), graph.forward(*inputs))[1]

    compiled, rng = torch.compile(model, backend=backend), random.Random(0)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(12):
            users = [rng.choice([None, f"u{rng.randrange(999)}"]) for _ in range(8)]
            tags = [users[: rng.randrange(4)] for _ in users]
            batch = {"user": users, "tags": tags, "scale": torch.rand(8, 1)}
            close(compiled(batch).detach(), model(batch).detach())
    assert (len(set(runs)), len(runs)) == (1, 12)


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        rows = torch.randn(6, 2)
        self.items = gt.DynamicEmbedding.from_pretrained(rows, padding_id=0, max_norm=1.0)
        table = self.items.table
        self.bag = gt.DynamicEmbeddingBag(2, table=table, padding_id=0, default_row=True)
        self.pair = gt.DynamicEmbeddingCollection(["a", "b"], 2, tables={"a": table, "b": table})
        fields = {"a": gp.Field(table=table), "b": gp.Field(table=table, combiner="mean")}
        self.features = gt.DynamicFeatures(fields)
        nn.init.ones_(self.bag.default_row)

    def forward(self, ids: torch.Tensor):
        offsets = torch.arange(ids.size(0)) * 2
        rows = [self.items(ids).sum(1), self.bag(ids), self.pair(ids).sum(1)]
        rows.append(self.bag(ids.reshape(-1), offsets, ids.reshape(-1) / 3))
        rows.append(self.features({"a": ids[:, 0], "b": ids}))
        return torch.cat(rows, 1)


def scripted_and_loaded(static, _):
    torch.jit.save(torch.jit.script(static), file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


COMPILERS = {
    "script": scripted_and_loaded,
    "trace": torch.jit.trace,
    "fx": lambda static, _: torch.fx.symbolic_trace(static),
    "fullgraph": lambda static, _: torch.compile(static, fullgraph=True, backend="eager"),
    "strict": lambda static, ids: torch.export.export(static, (ids,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row_dtype", [None, "int8"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_static_copies_pass_every_compiler(compiler, row_dtype):
    model = Served().eval()
    ids = torch.tensor([[0, 1], [5, 99], [0, 0]])
    compiled = COMPILERS[compiler](gt.to_static(model, row_dtype=row_dtype), ids.flip(0))
    close(compiled(ids), model(ids).detach(), atol=0.05 if row_dtype else 1e-6)
