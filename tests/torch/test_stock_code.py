"""Code that was written for nn.Embedding, on a table: it gives the stock result, or raises."""

import copy
import io
import pickle  # noqa: F401
import re

import numpy as np
import pytest
import torch
from rig import close, contents, same
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.nn import functional, utils  # noqa: F401
from torch.nn.utils import parametrize, prune  # noqa: F401
from torch.optim import swa_utils

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, DynamicEmbeddingCollection, Optimizer

START = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
A, B, EVERY = torch.tensor([0, 1, 1]), torch.tensor([1, 4]), torch.arange(5)
SAYS_SO = r"(?s)\btable.*\. [A-Z]"  # What happened to the table, and then the remedy.


class Job(nn.Module):
    """``rows`` is a table, or the stock layer. ``w`` is its weight, and ``g`` its gradient."""

    def __init__(self, stock, kind=optim.SGD):
        super().__init__()
        layer = nn.Embedding if stock else DynamicEmbedding
        self.rows = layer.from_pretrained(torch.tensor(START), freeze=False)
        self.scale = nn.Parameter(torch.ones(3))
        inner = kind(self.parameters(), 0.1)
        self.held = [inner if stock else Optimizer(inner, model=self)]

    w = property(lambda self: self.rows.weight)
    g = property(lambda self: self.rows.weight.grad)
    optimizer = property(lambda self: self.held[0])

    def forward(self, ids):
        return (self.rows(ids) * self.scale).square().sum()

    def gradient(self, ids):
        self.zero_grad()
        self(ids).backward()
        return self.g

    def outcome(self):
        """The rows after a step, and after another ordinary one."""
        self.optimizer.step()
        first = self.rows(EVERY).detach().clone()
        if self.w.requires_grad:
            self.gradient(B)
            self.optimizer.step()
        return torch.stack([first, self.rows(EVERY).detach()]).double()


def run(code, stock, job=None):
    """``code`` runs after one backward pass. Its last expression is its result."""
    job = job or Job(stock)
    job.gradient(A)
    names = {**globals(), "job": job, "rows": job.rows, "w": job.w, "g": job.g, "stock": stock}
    *statements, last = code.split("; ")
    exec("\n".join(statements), names)
    try:
        compiled = compile(last, "case", "eval")
    except SyntaxError:
        compiled = compile(last, "case", "exec")
    return eval(compiled, names), job


def project(g, other):
    """PCGrad's step."""
    return g - other * (g * other).sum() / other.norm() ** 2


def averaged(job, **options):
    average = swa_utils.AveragedModel(job.rows, **options)
    for ids in (A, B, A):
        job.gradient(ids)
        job.optimizer.step()
        average.update_parameters(job.rows)
    job.zero_grad()
    return average(EVERY)


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


STOCK = [
    # nn.Embedding
    *("rows.forward(A)", "rows.embedding_dim", "rows.max_norm", "bool(rows.extra_repr())"),
    "type(rows).from_pretrained(torch.ones(2, 3)).weight.requires_grad",
    # nn.Module
    *(f"rows.{name}()(A)" for name in ("cpu", "double", "float", "eval", "train")),
    *(f"copy.deepcopy(rows).{name}()(A)" for name in ("half", "bfloat16")),
    *("job.to(torch.float64)(A)", "job.type(torch.float64)(A)", "job.apply(id)(A)"),
    "rows.compile(backend='eager'); rows(A)",
    *("job.zero_grad()", "job.zero_grad(set_to_none=False)"),
    "job.zero_grad(); rows.requires_grad_(False)(A).requires_grad",
    "rows.requires_grad_(False).share_memory(); job.zero_grad()",
    *(f"len(list(job.{n}()))" for n in ("parameters", "buffers", "children", "modules")),
    *(f"len(dict(job.named_{n}()))" for n in ("parameters", "buffers", "children", "modules")),
    "job.get_parameter('rows.weight') is job.get_submodule('rows').weight",
    "job.set_submodule('twin', rows); job.add_module('a', rows); job.register_module('b', rows)",
    "rows.register_buffer('n', torch.ones(2)); state = copy.deepcopy(rows.state_dict()); "
    "rows.n += 1; rows.load_state_dict(state); rows.get_buffer('n')",
    "rows.register_parameter('p', nn.Parameter(torch.ones(1))); rows.state_dict()['p']",
    "state = saved(job.state_dict()); job.outcome(); job.load_state_dict(state); job.zero_grad()",
    "state = job.state_dict(keep_vars=True); job.load_state_dict(state); state['rows.weight'] is w",
    "old = copy.deepcopy(job.state_dict()); job.outcome(); job.zero_grad(); "
    "[value.copy_(old[key]) for key, value in job.state_dict().items()] and None",
    "state = rows.state_dict(); new = copy.deepcopy(rows).to('meta').to_empty(device='cpu'); "
    "new.load_state_dict(state); new(A)",
    "new = copy.deepcopy(rows).to('meta'); new.load_state_dict(rows.state_dict(), assign=True); "
    "new(A)",
    *("saved(rows)(A)", "pickle.loads(pickle.dumps(rows))(A)", "copy.copy(rows)(A)"),
    "rows.register_forward_hook(lambda m, i, out: 2 * out); rows(A)",
    "rows.register_forward_pre_hook(lambda m, i: i[0] * 0); rows(A)",
    "rows.register_full_backward_pre_hook(lambda m, g: (3 * g[0],)); job.gradient(B).norm()",
    "seen = []; rows.register_full_backward_hook(lambda m, i, o: seen.append(o[0])); "
    "job.gradient(B); seen[0]",
    "seen = []; rows.register_state_dict_pre_hook(lambda *a: seen.append(1)); "
    "rows.register_state_dict_post_hook(lambda *a: seen.append(2)); "
    "rows.register_load_state_dict_pre_hook(lambda *a: seen.append(3)); "
    "rows.register_load_state_dict_post_hook(lambda *a: seen.append(4)); "
    "rows.load_state_dict(rows.state_dict()); seen",
    "other = copy.deepcopy(rows); other.weight = w; job.outcome(); job.zero_grad(); other(A)",
    # The weight
    "[w.is_leaf, w.is_cpu, w.requires_grad, w.dtype == torch.float32, w.is_sparse]",
    "[w.dim(), w.ndim, w.shape[1], w.size(-1), g.dim(), g.shape[1], w.data.size(1)]",
    *("w.data.norm()", "w.detach().abs().max()", "w.detach().pow(2).sum()", "w.data.std()"),
    "w.data.copy_(torch.ones(5, 3)) is None",
    "w.data = torch.ones(5, 3)",
    "old = w.data; w.data = w.data.lerp(w.data - g, 0.5); x = rows(A); w.data = old; x",
    "old = w.detach().clone(); job.outcome(); job.zero_grad(); (w.data - old).abs().sum()",
    "old = w.detach().clone(); job.outcome(); job.zero_grad(); "
    "[torch.equal(old, w.data), old.equal(old)]",
    "e = g * 0.05 / g.norm(); w.data.add_(e); job.gradient(A); w.data.sub_(e) is None",
    "w.data -= 0.3 * g",
    "s = w.data.clone(); job.outcome(); job.zero_grad(); "
    "w.data.copy_(s.mul_(0.9).add_(w.data, alpha=0.1)).grad",
    "averaged(job)",
    "averaged(job, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))",
    "averaged(job, avg_fn=swa_utils.get_ema_avg_fn(0.7))",
    # The gradient
    *("g.norm()", "g.data.norm(2)", "g.norm(1)", "torch.linalg.vector_norm(g, torch.inf)"),
    *("g.sum()", "g.abs().max()", "g.min()", "(g**2).sum()", "g.count_nonzero()", "(g != 0).any()"),
    *("g.isfinite().all()", "g.isnan().any()", "(g * 1e38).mul(g.sign() * 99).isfinite().all()"),
    "torch.cat([p.grad.flatten() for p in job.parameters()]).norm()",
    "torch.dot(g.clone().flatten(), job.gradient(B).view(-1))",
    *(f"utils.clip_grad_norm_(job.parameters(), 0.5, {order})" for order in (2, 1, "torch.inf")),
    *(f"utils.clip_grad_value_(job.parameters(), 0.5, {each})" for each in (None, True)),
    "utils.clip_grad_norm_(job.parameters(), 0.5, foreach=True)",
    *("g.mul_(0) is None", "g.abs().min()", "job.gradient(EVERY).abs().min()", "(g >= -99).all()"),
    *("g.half().float().sum()", "w.data.bfloat16().double().sum()", "g.flatten().view_as(w).sum()"),
    *("torch.linalg.norm(g)", "del w.grad", "w._grad = None"),
    "job.optimizer.step(); w.grad.norm()",
    "job.optimizer.step(); job(B).backward(); w.grad.abs().sum()",
    "utils.clip_grad_norm_(job.parameters(), 0.5); job.optimizer.step(); g.norm()",
    "old = w.detach().clone(); job.outcome(); w.grad = old - w.data",
    *(
        f"f = lambda: utils.clip_grad_{kind}_(job.parameters(), 0.5); "
        "f = torch.compile(f, backend='eager'); f(); job.gradient(B); f()"
        for kind in ("norm", "value")
    ),
    *(f"g.{op} is None" for op in ("mul_(-2)", "div_(4)", "zero_()", "sign_()", "clamp_(-1, 0)")),
    *("w.grad /= 3", "w.grad = g * 0.5", "w.grad.data = g.data.clamp(max=0.1)", "w.grad = None"),
    "w.grad = g + job.gradient(B)",
    "w.grad = project(g, job.gradient(B))",
    "w.grad = torch.zeros_like(w)",
    "w.grad = torch.ones(5, 3)",
    "w.grad = torch.where(g > 0, g, torch.zeros_like(g))",
    "w.grad = (g * 1e30 * 1e8 * 9).nan_to_num().clamp(-1, 1)",
    "t = torch.zeros_like(w); t += g; t.add_(job.gradient(B), alpha=2); w.grad = t",
    "g.mul_(0.5); job(B).backward(); g.norm()",
    "g.add_(w.data, alpha=0.0) is None",
    "w.grad, _ = torch.autograd.grad(job(B) + job(A), [w, job.scale])",
    "torch.autograd.grad(job(B), w)[0].abs().sum()",
    "job(B).backward(inputs=[w])",
    "twin = Job(stock); w.grad = twin.gradient(B)",
    "w.register_hook(lambda g: g.clamp(-0.1, 0.1)); (job(B) + job(A)).backward()",
    "w.register_hook(torch.zeros_like).remove(); w.register_hook(lambda g: -g); job(B).backward()",
    "seen = []; w.register_hook(lambda g: seen.append(g.norm())); job(B).backward(); seen[0]",
    "w.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(0, 1).grad); job(B).backward()",
]
REFUSED = [
    *(f"rows.{name}" for name in ("num_embeddings", "padding_idx", "sparse", "norm_type")),
    *("rows.scale_grad_by_freq", "rows.padding_idx = 0", "rows.max_rows = 5"),
    *("rows.table.max_rows = 5", "rows.table.rule = None", "rows.share_memory()"),
    "rows.weight = nn.Parameter(torch.ones(5, 3))",
    "rows.weight = None",
    "DynamicEmbeddingCollection(['a'], 1).padding_id = 0",
    "rows.weight = DynamicEmbedding(2).weight",
    "rows.load_state_dict(nn.Embedding(5, 3).state_dict())",
    "[v.mul_(0.9) for v in rows.state_dict().values() if v.is_floating_point()]",
    "rows.state_dict()['weight'].copy_(DynamicEmbedding(3).state_dict()['weight'])",
    "torch.func.functional_call(rows, {'weight': torch.ones(5, 3)}, A)",
    *("utils.weight_norm(rows)", "prune.l1_unstructured(rows, 'weight', 0.5)"),
    "parametrize.register_parametrization(rows, 'weight', nn.Tanh()); rows(A)",
    *(f"torch.{tool}(rows, (A,))" for tool in ("jit.trace", "export.export")),
    *("torch.jit.script(job.rows)", "torch.fx.symbolic_trace(nn.Sequential(rows))"),
    "torch.export.export(rows, (A,), strict=True)",
    *(f"nn.init.{name}(w)" for name in ("normal_", "zeros_", "xavier_uniform_", "kaiming_normal_")),
    *("w.data.mul_(0.5)", "w.data[0] = 0", "w.data.add_(1)", "w.data.clamp_(-1, 1)"),
    *("w[A]", "w[0]", "w.T", "w.t()", "w.detach().numpy()", "w.tolist()", "list(w)"),
    *("w.data[0].zero_()", "w.data.round_()", "w.data.clamp_(-2, 1)", "w.data.normal_()"),
    *("w.data = functional.normalize(w.data, dim=-1)", "w.data.copy_(torch.ones(1, 3))"),
    *("w.data = torch.randn(w.shape)", "w.data.view(torch.int32)", "w.data.share_memory_()"),
    *("w.norm()", "w.clone().sum()", "torch.inner(w.data, w.data)", "w.data.sum(axis=0)"),
    *("float(g)", "g.item()", "(g >= 0).sum()", "g.norm(keepdim=True)", "g.add_(w.data)"),
    *("w.grad = torch.ones_like(w)", "w.grad = torch.ones(1)", "w.grad = w.data"),
    *("job(B).backward(create_graph=True)", "rows.weight = nn.Parameter(torch.ones(1))"),
    *("rows.state_dict()['weight'].sum()", "rows.state_dict()['weight'][0]"),
    "torch.linalg.norm(g, 2)",
    "[v.lerp_(v, 0.5) for v in copy.deepcopy(rows.state_dict()).values() if v.is_floating_point()]",
    "rows.load_state_dict({'weight': rows.state_dict()['weight']}, strict=False)",
    *(
        "torch.ones(2, 3) @ w.T",
        "functional.linear(torch.ones(3), w)",
        "functional.embedding(A, w)",
    ),
    *("w.square().sum()", "w.data.norm(dim=0)", "np.asarray(w.data)", "saved(w.detach())"),
    "utils.parameters_to_vector(job.parameters())",
    "utils.vector_to_parameters(torch.ones(4), job.parameters())",
    *("g.add_(0.1)", "g.add_(torch.randn_like(g))", "g[0]", "g.mean()", "g.sum(0)", "saved(g)"),
    "torch.cat([g, g]).abs().max()",
    "w.grad = torch.cat([g, g])[:1] * 2",
    "job.zero_grad(); w.grad = torch.ones(1)",
    "torch.zeros(1).add_(g)",
    "torch.autograd.grad(job(B), w, create_graph=True)",
]


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Full backward hook is firing")
@pytest.mark.parametrize("code", STOCK)
def test_the_stock_result(code):
    (ours, job), (expected, reference) = run(code, False), run(code, True)
    if expected is None:
        assert ours is None
    else:
        close(*(torch.as_tensor(x).detach().double() for x in (ours, expected)), atol=1e-5)
    close(job.outcome(), reference.outcome(), atol=1e-5)


@pytest.mark.parametrize("code", REFUSED)
def test_an_error_that_leaves_the_table_as_it_was(code):
    job = Job(False)
    table = job.rows.table
    before = contents(table), dict(table.options)
    with pytest.raises(Exception, match=SAYS_SO):
        run(code, False, job)
    same(contents(table), before[0])
    assert dict(table.options) == before[1]


def test_the_weight_has_no_rows_for_any_caller():
    weight = Job(False).w
    assert (weight.shape, weight.size(0), len(weight), weight.numel()) == ((0, 3), 0, 0, 0)
    with pytest.raises(RuntimeError, match="random_ expects"):
        torch.randint(weight.shape[0], (4,))


def test_decay_groups_by_dim_take_the_table_for_a_matrix():
    def groups(parameters, lr):
        listed = list(parameters)
        matrices = {"params": [p for p in listed if p.dim() >= 2], "weight_decay": 0.5}
        others = {"params": [p for p in listed if p.dim() < 2], "weight_decay": 0}
        return optim.AdamW([matrices, others], lr)

    jobs = Job(False, groups), Job(True, groups)
    for job in jobs:
        job.gradient(EVERY)
        job.optimizer.step()
    close(*(job.rows(EVERY).detach() for job in jobs))


def test_every_public_method_has_been_tried():
    tried = " ".join(STOCK + REFUSED)
    elsewhere = {"reset_parameters", "get_extra_state", "set_extra_state"}
    devices, deprecated = {"cuda", "ipu", "xpu", "mtia"}, {"register_backward_hook"}
    methods = {n for n in dir(nn.Embedding) if n[0] != "_" and callable(getattr(nn.Embedding, n))}
    untried = {name for name in methods if not re.search(rf"\b{name}\b", tried)}
    assert untried == elsewhere | devices | deprecated


@pytest.mark.parametrize("part", ["weight", "gradient"])
def test_no_method_of_a_parameter_is_silently_wrong(part):
    """Each that needs no argument: a number agrees with the stock one, and so do the rows."""
    quiet = 0
    for name in sorted({name for name in dir(nn.Parameter) if name[0] != "_"}):
        if not callable(getattr(torch.Tensor, name, None)) or name == "backward":
            continue
        results = []
        for job in (Job(False), Job(True)):
            job.gradient(A)
            with torch.no_grad():
                try:
                    result = getattr(job.w if part == "weight" else job.g, name)()
                except Exception:
                    break
            single = isinstance(result, torch.Tensor) and result.dim() == 0
            results.append((result if single or isinstance(result, bool | float) else 0, job))
        if len(results) == 2:
            quiet += 1
            (ours, job), (expected, reference) = results
            close(float(ours), float(expected), atol=1e-5)
            if name != "sqrt_":  # It gives NaN.
                np.testing.assert_allclose(
                    job.outcome(), reference.outcome(), 1e-4, 1e-5, err_msg=name
                )
    assert quiet > 40


@pytest.mark.parametrize(
    ("code", "mean", "deviation"),
    [
        ("nn.init.normal_(w, 3, std=1e-2)", 3, 1e-2),
        ("w.data.normal_()", 0, 1),
        ("nn.init.uniform_(w, -1, 5)", 2, 3**0.5),
        ("w.data.uniform_(to=2)", 1, 3**-0.5),
    ],
)
def test_a_new_table_takes_the_distribution_that_its_weight_is_given(code, mean, deviation):
    layer = DynamicEmbedding(8, seed=0)
    eval(code, {"nn": nn, "w": layer.weight})
    for each in (layer, copy.deepcopy(layer)):
        rows = each(torch.arange(2000)).detach()
        close([(rows.mean() - mean) / deviation, rows.std() / deviation], [0, 1], atol=0.03)


@pytest.mark.parametrize(
    ("code", "number"),
    [
        *(("nn.init.zeros_(w)", 0), ("nn.init.ones_(w)", 1), ("nn.init.constant_(w, 0.5)", 0.5)),
        *(("w.data.zero_()", 0), ("w.data.fill_(2)", 2), ("nn.init.constant_(w, val=3)", 3)),
    ],
)
def test_a_new_table_takes_the_number_that_its_weight_is_given(code, number):
    layer = DynamicEmbedding(2)
    eval(code, {"nn": nn, "w": layer.weight})
    same(layer([7, 2**60]).detach(), np.full((2, 2), number))


SHAPED = ["xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"]
SHAPED += ["trunc_normal_", "orthogonal_", "eye_"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*SHAPED, "sparse_"])
def test_an_initializer_that_needs_a_matrix_is_refused(name):
    layer = DynamicEmbedding(2)
    before = layer(A).detach()
    with pytest.raises(RuntimeError, match=rf"{name} cannot.*initializer="):
        getattr(nn.init, name)(layer.weight, *[0.5] * (name == "sparse_"))
    same(layer(A).detach(), before)


@pytest.mark.parametrize("seed", [None, 1])
def test_reset_parameters(seed):
    layer = DynamicEmbedding(2, seed=seed)
    optimizer, first = Optimizer(optim.Adam(layer.parameters(), 9), model=layer), layer(A).detach()
    for _ in range(2):
        layer(A).sum().backward()
        optimizer.step()
    layer(A).sum().backward()
    layer.reset_parameters()
    optimizer.step()
    assert (len(layer.table), layer.table.stats().updates) == (0, 0)
    assert torch.equal(layer(A), first) == (seed is not None)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.RMSprop, AdamWScheduleFree])
def test_a_stock_optimizer_raises_although_a_wrapper_is_alive(kind):
    job = Job(False)
    job.gradient(A)
    other = kind(job.parameters())
    getattr(other, "train", int)()
    with pytest.raises(RuntimeError, match="a stock optimizer is stepping it"):
        other.step()
    same(job.rows(EVERY).detach() * job.scale.detach(), START)


def test_an_optimizer_around_the_wrapper_may_look_at_the_gradient():
    class Watching(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.norms = [p.grad.norm() for p in self.param_groups[0]["params"]]
            self.inner.step()

    jobs = Job(False), Job(True)
    for job in jobs:
        job.held = [Watching(job.optimizer)]
        job.gradient(A)
    close(*(job.outcome() for job in jobs))
    close(*(job.optimizer.norms for job in jobs))


def test_a_subclass_may_use_the_stock_layers_names():
    class Sized(DynamicEmbedding):
        def __init__(self):
            super().__init__(2)
            self.embedding_dim, self.num_embeddings, self.seed = 2, 100, 1

    assert Sized().num_embeddings == 100


def test_gradients_of_strings_outlive_zero_grad():
    layer = DynamicEmbedding(1, initializer=0.0)
    optimizer, grads = Optimizer(optim.SGD(layer.parameters(), 1), model=layer), []
    for words in (["a", "b"], ["b", "c"]):
        layer(words).sum().backward()
        grads.append(layer.weight.grad)
        optimizer.zero_grad()
    layer.weight.grad = sum(grads)
    optimizer.step()
    same(layer.table.lookup(["a", "b", "c"]), [[-1], [-2], [-1]])


@pytest.mark.parametrize("options", [{"max_rows": 99}, {"ttl": 99}])
def test_a_bounded_table_cannot_be_averaged(options):
    live = DynamicEmbedding.from_pretrained(START, **options)
    close(live.weight.norm(), np.linalg.norm(START))
    with pytest.raises(RuntimeError, match="would evict others"):
        swa_utils.AveragedModel(live).update_parameters(live)


def test_an_update_by_hand_admits_no_id_before_min_count():
    layer = DynamicEmbedding(1, min_count=2)
    optimizer = Optimizer(optim.SGD(layer.parameters(), 1), model=layer)
    layer(A).sum().backward()
    with pytest.raises(RuntimeError, match="only an optimizer's step can admit"):
        layer.weight.data -= 0.1 * layer.weight.grad
    optimizer.step()
    assert len(layer.table) == 0


@pytest.mark.filterwarnings("error")
def test_clipping_a_gradient_that_the_scaler_discards():
    job, scaler = Job(False), torch.amp.GradScaler("cpu")
    scaler.scale(job(A) * 1e38).backward()
    scaler.unscale_(job.optimizer)
    utils.clip_grad_norm_(job.parameters(), 1)
    utils.clip_grad_value_(job.parameters(), 1)
    scaler.step(job.optimizer)
    assert job.optimizer.last_step.reason == "overflow"
    same(job.rows(EVERY).detach(), START)


@pytest.mark.parametrize("clip", [gp.GlobalNormClip(1), gp.ScaleGradient((".*", 0.25))])
@pytest.mark.parametrize("ids", [[[1, 2], [1, 3]], [["a", "b"], ["a", "c"]]])
def test_after_a_step_the_gradient_is_scaled_as_a_dense_one_is(clip, ids):
    layer = DynamicEmbeddingCollection(["a", "b"], 1, min_count=9)
    model = nn.ModuleDict({"layer": layer, "dense": nn.ParameterList([torch.ones(())])})
    optimizer = Optimizer(optim.SGD(model.parameters(), 1), [clip], model=model)
    scaler = torch.amp.GradScaler("cpu", 8)
    scaler.scale(layer(np.array(ids)).sum() + model.dense[0]).backward()
    scaler.step(optimizer)
    factor = model.dense[0].grad
    close(factor, 0.25 if isinstance(clip, gp.ScaleGradient) else 7**-0.5)
    close([layer.a.weight.grad.norm(), layer.b.weight.grad.sum()], [2 * factor, 2 * factor])


def test_an_average_starts_a_new_id_from_its_first_value():
    live = DynamicEmbedding(1, initializer=4.0)
    average = copy.deepcopy(live)
    live.table.upsert(["new"], [[0]])
    average.weight.data.lerp_(live.weight.data, 0.25)
    same(average.table.lookup("new"), [3])


@pytest.mark.parametrize("kind", ["pandas", "arrow", "records", "tuple"])
def test_columns_are_found_by_name(framework, kind):
    import collections

    import pandas as pd
    import pyarrow as pa

    import gradpipe.tensorflow as gk

    def given(**columns):
        frame = pd.DataFrame(columns)
        if kind == "tuple":
            return collections.namedtuple("Batch", columns)(*map(np.array, columns.values()))
        return {"pandas": frame, "arrow": pa.table(frame), "records": frame.to_records(False)}[kind]

    layer = (DynamicEmbeddingCollection if framework == "torch" else gk.DynamicEmbeddingCollection)(
        ["user", "item"], 1
    )
    layer.tables["user"].upsert([2**60 + 1], [[10]])
    layer.tables["item"].upsert(["b"], [[20]])
    rows = layer(given(item=["b"], price=[0.5], user=[2**60 + 1]))
    same(rows.detach() if framework == "torch" else rows, [[[10], [20]]])
    with pytest.raises(ValueError, match=r"lacks \['user'\]"):
        layer(given(item=["b"], usr=[1]))


def test_the_wrapper_passes_on_what_its_optimizer_offers():
    class Counting(optim.SGD):
        patience = 3

        def report(self):
            return self.patience

    optimizer = Job(False, Counting).optimizer
    optimizer.patience += 1
    assert (optimizer.report(), optimizer.inner_optimizer.patience) == (4, 4)
    assert not hasattr(optimizer, "eval")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_schedule_free_optimizer_switches_the_rows():
    results = []
    for job in (Job(False, AdamWScheduleFree), Job(True, AdamWScheduleFree)):
        for _ in range(2):
            job.optimizer.train()
            for _ in range(3):
                job.gradient(EVERY)
                job.optimizer.step()
            job.optimizer.eval()
        results.append(job.rows(EVERY).detach())
    close(*results)


def test_a_step_after_one_that_raised_under_a_loss_scale():
    job, reference, scaler = Job(False), Job(True), torch.amp.GradScaler("cpu")
    job.optimizer.processors = [gp.MapGradient(lambda g: g * poison), gp.CheckGradient()]
    poison = np.nan
    scaler.scale(job(A)).backward()
    with pytest.raises(FloatingPointError):
        scaler.step(job.optimizer)
    job.zero_grad()
    poison = 1
    scaler.scale(job(A)).backward()
    scaler.step(job.optimizer)
    job.zero_grad()
    reference.gradient(A)
    close(job.outcome(), reference.outcome())
