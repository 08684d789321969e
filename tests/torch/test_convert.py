"""Stock models in their usual idiom train to the same outputs after `convert`."""

import copy
import io

import pytest
import torch
from rig import close, same
from torch import nn
from torch.nn import functional

import gradpipe.torch as gt

ITEMS = 40


def matrix_of(layer):
    return layer.all_rows()[1] if hasattr(layer, "table") else layer.weight


class NextItem(nn.Module):
    """Self-attention over a padded history, with a softmax that is tied to the items."""

    def __init__(self, tied_layer=False):
        super().__init__()
        self.items = nn.Embedding(ITEMS, 8, padding_idx=0)
        self.places = nn.Embedding(6, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        nn.init.xavier_normal_(self.items.weight)  # The padding's row is no longer zero.
        self.head = nn.Linear(8, self.items.num_embeddings) if tied_layer else None
        if tied_layer:
            self.head.weight = self.items.weight

    def forward(self, ids):
        hidden = self.items(ids) * self.items.embedding_dim**0.5 + self.places(torch.arange(6))
        last = self.block(hidden * (ids != self.items.padding_idx)[..., None] + hidden)[:, -1]
        return self.head(last) if self.head else last @ matrix_of(self.items).T

    def loss(self, ids):
        return functional.cross_entropy(self(ids), (ids[:, -1] + 1) % ITEMS)


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.fields = nn.ModuleList([nn.Embedding(ITEMS, 4, max_norm=1.5), nn.Embedding(ITEMS, 4)])
        self.fields.append(nn.Embedding.from_pretrained(torch.randn(ITEMS, 4)))
        self.tags = nn.EmbeddingBag(ITEMS, 4, padding_idx=-1)
        self.history = nn.EmbeddingBag(ITEMS, 4, mode="sum", include_last_offset=True)
        self.history.weight = self.fields[1].weight
        self.top = nn.Sequential(nn.Linear(20, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, ids):
        rows = [field(ids[:, number]) for number, field in enumerate(self.fields)]
        offsets = torch.arange(len(ids) + 1) * 6
        history = self.history(ids.flatten(), offsets, per_sample_weights=ids.flatten() / ITEMS)
        return self.top(torch.cat([*rows, self.tags(ids[:, 3:]), history], 1))[:, 0]

    def loss(self, ids):
        return functional.binary_cross_entropy_with_logits(self(ids), (ids[:, 0] % 2).float())


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ITEMS, 4)
        self.items = nn.Embedding(ITEMS, 4)
        self.graph = ((torch.rand(2 * ITEMS, 2 * ITEMS) < 0.1) / 8).to_sparse()

    def forward(self, ids):
        layers = [torch.cat([matrix_of(self.users), matrix_of(self.items)])]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.graph, layers[-1]))
        users, items = torch.stack(layers).mean(0).split(ITEMS)
        return (users[ids[:, 0]] * (items[ids[:, 1]] - items[ids[:, 2]])).sum(1)

    def loss(self, ids):
        return functional.softplus(-self(ids)).mean() + 1e-3 * self.users(ids[:, 0]).square().sum()


def with_decay_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1}
    others = {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0}
    return torch.optim.AdamW([matrices, others], 0.01)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-6)


def trained_outputs(model, optimizer):
    torch.manual_seed(1)
    for _ in range(40):
        optimizer.zero_grad()
        model.loss(torch.randint(ITEMS, (4, 6))).backward()
        optimizer.step()
    return model.eval()(torch.randint(ITEMS, (30, 6))).detach()


@pytest.mark.parametrize(
    ("build", "make_optimizer"),
    [
        (NextItem, adam),
        (lambda: NextItem(tied_layer=True), with_decay_groups),
        (Clicks, with_decay_groups),
        (GraphConvolution, adam),
    ],
)
def test_a_converted_model_trains_to_the_stock_outputs(build, make_optimizer):
    torch.manual_seed(0)
    stock = build()
    untrained = copy.deepcopy(stock.state_dict())
    model = gt.convert(copy.deepcopy(stock))
    assert not any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    assert list(dict(model.named_parameters())) == list(dict(stock.named_parameters()))
    expected = trained_outputs(stock, make_optimizer(stock))
    close(
        trained_outputs(model, gt.Optimizer(make_optimizer(model), model=model)), expected, 0, 1e-3
    )

    ids = torch.randint(ITEMS, (5, 6))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    fresh = gt.convert(copy.deepcopy(stock))
    fresh.load_state_dict(model.state_dict())
    for other in (gt.to_static(model), torch.load(file, weights_only=False), fresh):
        close(other(ids).detach(), model(ids).detach(), 0, 1e-5)
    stock.load_state_dict(untrained)
    model.load_state_dict(untrained)
    close(model(ids).detach(), stock(ids).detach(), 0, 1e-5)


def test_settings_are_carried_over():
    shared = nn.Embedding(5, 2, sparse=True).eval()
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    half = nn.Embedding(5, 2, dtype=torch.bfloat16)
    model = nn.ModuleDict({"a": shared, "b": shared, "narrow": half, "kept": nn.Embedding(5, 2)})
    assert gt.convert(model, skip=["kept"], min_count=2) is model
    assert model.a is model.b and not model.a.training and type(model.kept) is nn.Embedding
    assert not model.a.table.options.catch_up and model.a.table.options.min_count == 2
    assert model.narrow.table.options.catch_up
    assert torch.equal(model.narrow(torch.arange(5)), half.weight)
    model.a(input=torch.tensor([99]))
    assert calls == [1]
    same(gt.convert(shared).all_rows()[1].detach(), shared.weight.detach())


def test_a_saved_matrix_replaces_all_rows_or_none():
    layer = gt.convert(nn.Embedding(3, 1))
    layer.table.upsert([77], [[1.0]])
    with pytest.raises(RuntimeError, match=r"shape \(4, 1\)"):
        layer.load_state_dict({"weight": torch.ones(4, 1)})
    assert len(layer.table) == 4
    layer.load_state_dict({"weight": torch.ones(3, 1)})
    same(layer.all_rows()[1].detach(), torch.ones(3, 1))


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: Scaled(3, 2), "DynamicEmbedding"),
        (lambda: nn.EmbeddingBag(3, 2, mode="max"), "mode='sum'"),
        (lambda: nn.Embedding(3, 2, scale_grad_by_freq=True), "Turn that off"),
        (lambda: nn.Embedding(3, 2, max_norm=1, norm_type=1), "norm_type=2"),
        (lambda: nn.Embedding(3, 2, dtype=torch.float64), "model.float"),
        (lambda: nn.Embedding(3, 2, device="meta"), "Load the weights"),
        (lambda: nn.utils.spectral_norm(nn.Embedding(3, 2)), "before that is done"),
        (lambda: nn.Embedding(3, 2), "all_rows"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(make, remedy):
    model = nn.ModuleDict({"first": nn.Embedding(3, 2), "odd": make()})
    if remedy == "all_rows":
        model["other"] = nn.ParameterDict({"matrix": model.odd.weight})
    with pytest.raises(ValueError, match=rf"'odd'.*{remedy}.*skip=\['odd'\]"):
        gt.convert(model)
    assert type(model.first) is nn.Embedding
    assert hasattr(gt.convert(model, skip=["odd"]).first, "table")


@pytest.mark.parametrize(
    "make", [torch.optim.RMSprop, lambda weights: torch.optim.Adam(weights, weight_decay=0.1)]
)
def test_an_optimizer_that_catch_up_cannot_follow_is_refused(make):
    model = gt.convert(nn.ModuleDict({"movies": nn.Embedding(3, 2)}))
    with pytest.raises(ValueError, match=r"movies\.weight.*catch_up=False"):
        gt.Optimizer(make(model.parameters()), model=model)


def test_errors_name_the_counterpart():
    layer = gt.convert(nn.Embedding(3, 2))
    for use in (lambda w: w.T, lambda w: w[1], lambda w: w.pow(2), lambda w: torch.ones(2) @ w):
        with pytest.raises(RuntimeError, match=r"all_rows\(\)"):
            use(layer.weight)
    for arguments, options, counterpart in [
        ((100, 4), {}, "vocabulary"),
        ((), {"num_embeddings": 9, "embedding_dim": 4}, "vocabulary"),
        ((4,), {"padding_idx": 0}, "padding_id instead"),
        ((4,), {"mode": "sum"}, "combiner"),
        ((4,), {"sparse": True}, "catch_up"),
    ]:
        for kind in (gt.DynamicEmbedding, gt.DynamicEmbeddingBag):
            with pytest.raises(TypeError, match=counterpart):
                kind(*arguments, **options)
    with pytest.raises(TypeError, match="min_count"):
        gt.convert(nn.Embedding(3, 2), padding_id=0)
    with pytest.raises(ValueError, match="skip names"):
        gt.convert(nn.Embedding(3, 2), skip=["typo"])
