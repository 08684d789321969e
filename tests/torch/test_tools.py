"""The PyTorch front end among PyTorch's own tools."""

import copy
import io

import numpy as np
import pytest
import torch
from rig import close, contents, end_step, make, same, zeros_table
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import BATCHES, START, Model

import gradpipe as gp
from gradpipe.torch import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    DynamicEmbeddingCollection,
    Optimizer,
)


def sgd(model, processors=(), **options):
    inner = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    return Optimizer(inner, processors, model=model) if hasattr(model.rows, "table") else inner


def agrees_with_dense(loop):
    """Run ``loop(model, optimizer)`` on a table and on its dense twin."""
    models = Model(), Model(dynamic=False)
    for model in models:
        loop(model, sgd(model))
    assert not np.allclose(models[1].numbers(), Model(dynamic=False).numbers(), atol=1e-3)
    close(models[0].numbers(), models[1].numbers())


@pytest.mark.parametrize("clear", ["optimizer", "model", "zeros"])
def test_stock_accumulation_and_clipping_cover_the_table(clear):
    def loop(model, optimizer):
        for pair in (BATCHES[:2], BATCHES[2:]):
            model(pair[1]).backward()  # Thrown away.
            (model if clear == "model" else optimizer).zero_grad(set_to_none=clear != "zeros")
            for ids in pair:
                model(ids).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()

    agrees_with_dense(loop)


@pytest.mark.parametrize("clear", ["optimizer", "model", "never"])
def test_accumulate_however_gradients_are_cleared(clear):
    model, dense = Model(), Model(dynamic=False)
    optimizer = sgd(model, [gp.Accumulate(4)])
    for ids in BATCHES:
        model(ids).backward()
        optimizer.step()
        if clear != "never":
            (model if clear == "model" else optimizer).zero_grad()
    dense(torch.cat(BATCHES)).backward()
    sgd(dense).step()
    close(model.numbers(), dense.numbers())


def test_autograd_grad_leaves_no_gradient_behind():
    def loop(model, optimizer):
        torch.autograd.grad(model(BATCHES[0]), list(model.parameters()))
        model(BATCHES[1]).backward()
        optimizer.step()

    agrees_with_dense(loop)


def test_schedulers_closures_and_groups():
    def loop(model, optimizer):
        optimizer.param_groups[0]["params"].pop(0)
        optimizer.add_param_group({"params": model.rows.parameters(), "lr": 0.5})
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for ids in BATCHES:
            optimizer.zero_grad()
            assert optimizer.step(lambda ids=ids: model(ids).backward() or "loss") == "loss"
            scheduler.step()

    agrees_with_dense(loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def loop(model, optimizer):
        one = torch.ones((), requires_grad=True)
        for ids in BATCHES[:2]:
            checkpoint(lambda x, ids=ids: model(ids) * x, one, use_reentrant=reentrant).backward()
        optimizer.step()

    agrees_with_dense(loop)


def test_torch_compile_and_its_prefix():
    model, dense = Model(), Model(dynamic=False)
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = Optimizer(
        torch.optim.SGD(compiled.parameters(), 0.1), [gp.TrainOnly("rows")], model=compiled
    )
    reference = torch.optim.SGD(dense.rows.parameters(), 0.1)
    for module, stepper in ((compiled, optimizer), (dense, reference)):
        for ids in BATCHES:
            module(ids).backward()
            stepper.step()
            stepper.zero_grad()
    close(model.numbers(), dense.numbers())


def test_autocast_and_casts():
    def loop(model, optimizer):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(BATCHES[1])
        loss.backward()
        optimizer.step()

    agrees_with_dense(loop)
    agrees_with_dense(lambda model, optimizer: (model.double().to("cpu"), loop(model, optimizer)))
    assert Model().bfloat16().rows(BATCHES[0]).dtype == torch.bfloat16


@pytest.mark.parametrize("storage", ["host", "device"])
@pytest.mark.parametrize("tool", ["norm", "value"])
def test_stock_tools_on_a_device(device, storage, tool):
    clip = nn.utils.clip_grad_norm_ if tool == "norm" else nn.utils.clip_grad_value_
    models = Model(storage=storage).to(device), Model(dynamic=False)
    for model in models:
        optimizer = sgd(model)
        for first, second in (BATCHES[:2], BATCHES[2:]):
            model(first.to(model.head.weight.device)).backward()
            model(second).backward()
            clip(model.parameters(), 0.1)
            optimizer.step()
            model.zero_grad()
            end_step(device)
    close(models[0].numbers(), models[1].numbers())


def test_half_precision_sums_are_float32():
    layer = nn.Embedding.from_pretrained(torch.zeros(3, 1).half(), freeze=False, sparse=True)
    optimizer = Optimizer(torch.optim.SGD(layer.parameters(), 1), model=layer)
    scaler = torch.amp.GradScaler("cpu", 1024)
    scaler.scale(layer(torch.tensor([1, 1])).float().sum() * 40_000 / 1024).backward()
    scaler.step(optimizer)
    assert optimizer.last_step.reason == "overflow" or layer.weight[1] == -78.125
    assert layer.weight.isfinite().all()

    model = nn.ParameterList([torch.zeros(1).bfloat16()])
    optimizer = Optimizer(
        torch.optim.SGD(model.parameters(), 1), [gp.Accumulate(512, "sum")], model=model
    )
    for _ in range(512):  # A bfloat16 sum would stop at 256.
        model[0].sum().backward()
        optimizer.step()
    assert model[0] == -512


def test_a_frozen_table():
    model = Model()
    model.rows.requires_grad_(False)
    optimizer = sgd(model, [gp.RequireGradients()])
    model(torch.tensor([0, 99])).backward()
    optimizer.step()
    assert optimizer.last_step.applied
    same(model.rows.table.lookup(model.rows.table.keys()), START)


def test_batch_norm_statistics_update_in_held_steps():
    model = nn.BatchNorm1d(1, momentum=0.5)
    optimizer = Optimizer(torch.optim.SGD(model.parameters(), 1), [gp.Accumulate(9)], model=model)
    model(torch.tensor([[1.0], [3.0]])).sum().backward()
    optimizer.step()
    assert (model.running_mean, model.bias) == (1, 0)


def test_a_forgotten_wrapper_raises():
    model = Model()
    with pytest.raises(RuntimeError, match=r"no gradpipe optimizer.*gradpipe.torch.Optimizer"):
        model(BATCHES[0]).backward()
    optimizer = sgd(model)
    model(BATCHES[0]).backward()
    with pytest.raises(RuntimeError, match="a stock optimizer is stepping it"):
        optimizer.inner_optimizer.step()
    same(model.numbers(), Model().numbers())


def test_a_regulariser_that_densifies_rows_warns():
    layer = nn.EmbeddingBag(3, 2, sparse=True)
    optimizer = Optimizer(torch.optim.Adam(layer.parameters()), model=layer)
    (layer(torch.tensor([[1]])).sum() + layer.weight.square().sum()).backward()
    with pytest.warns(UserWarning, match="sparse=True but a dense gradient"):
        optimizer.step()


class DecayingSums(torch.optim.Optimizer):
    """Takes sparse gradients itself, and moves the rows that are not in them too."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for param in group["params"]:
            total = self.state[param].setdefault("total", torch.zeros_like(param))
            param.sub_(total.mul_(0.5).add_(param.grad), alpha=group["lr"])


@pytest.mark.filterwarnings("error::UserWarning:gradpipe")
@pytest.mark.parametrize("processors", [[], [gp.GlobalNormClip(0.5)]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((torch.optim.SGD, {"momentum": 0.9}), (torch.optim.SGD, {}), (DecayingSums, {})),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        *((torch.optim.Adagrad, {"lr_decay": 0.1}), (torch.optim.SparseAdam, {})),
    ],
)
def test_the_wrapper_keeps_what_an_optimizer_does_with_sparse_gradients(kind, options, processors):
    results = []
    for wrapped in (True, False):
        layer = nn.Embedding.from_pretrained(torch.tensor(START), freeze=False, sparse=True)
        optimizer = kind(layer.parameters(), 0.1, **options)
        optimizer = Optimizer(optimizer, processors, model=layer) if wrapped else optimizer
        for ids in BATCHES * 2:
            optimizer.zero_grad()
            layer(ids).sin().sum().backward()
            if processors and not wrapped:
                layer.weight.grad *= min(0.5 / layer.weight.grad.to_dense().norm(), 1)
            optimizer.step()
        results.append(layer.weight.detach())
    close(*results)


def test_a_sparse_embedding_bag_is_lazy():
    layer = nn.EmbeddingBag.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    optimizer = Optimizer(torch.optim.AdamW(layer.parameters(), 0.1, weight_decay=0.5), model=layer)
    layer(torch.tensor([[0, 0, 2]])).sum().backward()
    optimizer.step()
    close(layer.weight.detach()[:, 0], [0.85, 1, 0.85])


def test_lbfgs_sees_processed_gradients_in_every_evaluation():
    model = nn.ParameterDict({"free": torch.zeros(2), "held": torch.zeros(2)})
    optimizer = Optimizer(torch.optim.LBFGS(model.parameters()), [gp.Freeze("held")], model=model)

    def closure():
        optimizer.zero_grad()
        loss = (model.free + model.held - torch.tensor([1, 2])).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    close(torch.cat([model.free, model.held]).detach(), [1, 2, 0, 0], atol=1e-4)
    assert optimizer.updates == 1


def test_a_failure_in_one_table_changes_nothing():
    rule = gp.rules.SGD(lambda updates: -1)
    rig = make("torch", [], {"w": [0], "a": zeros_table(), "b": zeros_table(rule=rule)})
    with pytest.raises(ValueError, match="lr at update 0 is -1"):
        rig.step(w=[1], a=([1], [1]), b=([1], [1]))
    assert (rig["w"], len(rig["a"]), len(rig["b"])) == (0, 0, 0)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_copies_are_independent_and_go_on_alike(how):
    model = Model()
    optimizer = sgd(model, [gp.Accumulate(2)], momentum=0.9)

    def run(model, optimizer, batches):
        for ids in batches:
            model(ids).backward()
            optimizer.step()

    run(model, optimizer, BATCHES[:3])
    if how == "deepcopy":
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
    else:
        torch.save((model, optimizer), file := io.BytesIO())
        twin, twin_optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    before = contents(twin.rows.table)
    run(model, optimizer, BATCHES[3:])
    same(contents(twin.rows.table), before)
    run(twin, twin_optimizer, BATCHES[3:])
    same(twin.numbers(), model.numbers())


def test_loading_a_state_that_does_not_fit():
    layer = DynamicEmbedding(2)
    layer.table.upsert([1], [[1, 2]])
    with pytest.raises(RuntimeError, match="saved with dim=3, but has 2"):
        layer.load_state_dict(DynamicEmbedding(3).state_dict())
    with pytest.raises(RuntimeError, match="upsert"):
        layer.load_state_dict(nn.Embedding(5, 2).state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict({})
    same(layer.table.lookup([1]), [[1, 2]])


def test_dtensor_parameters_are_refused():
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,)))
        with pytest.raises(TypeError, match="FSDP or DTensor"):
            Optimizer(torch.optim.SGD(model.parameters(), 1), model=model)
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loaders_can_read_after_threads_have_run():
    layer = DynamicEmbeddingBag.from_pretrained(torch.ones(40_000, 64))
    ids = torch.arange(40_000).reshape(-1, 4)
    layer(ids)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(
        range(4), collate_fn=lambda _: layer(ids).mean(), **options
    )
    assert list(loader) == [1] * 4


def test_lightning(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model, optimizer):
            super().__init__()
            self.model, self.configure_optimizers = model, lambda: optimizer

        def training_step(self, ids):
            return self.model(ids)

    def loop(model, optimizer):
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "logger": False}
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **options
        )
        trainer.fit(Module(model, optimizer), torch.utils.data.DataLoader(BATCHES, None))
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        model.load_state_dict({k.removeprefix("model."): v for k, v in saved["state_dict"].items()})

    agrees_with_dense(loop)


def test_accelerate(tmp_path):
    from accelerate import Accelerator

    def loop(model, optimizer):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, optimizer)
        for number, ids in enumerate(BATCHES * 2):
            if number == 4:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(ids))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.load_state(tmp_path)

    agrees_with_dense(loop)


def test_a_fused_optimizer_applies_the_clip_and_step_hooks_run():
    models, calls = (Model(dynamic=False), Model(dynamic=False)), []
    ours, stock = (
        torch.optim.AdamW(model.parameters(), 0.1, eps=0.1, fused=True) for model in models
    )
    ours = Optimizer(ours, [gp.GlobalNormClip(0.05)], model=models[0])
    ours.register_step_post_hook(lambda *_: calls.append(ours.updates))
    for ids in BATCHES:
        for model in models:
            model.zero_grad()
            model(ids).backward()
        nn.utils.clip_grad_norm_(models[1].parameters(), 0.05)
        ours.step()
        stock.step()
    close(models[0].numbers(), models[1].numbers())
    assert calls == [1, 2, 3, 4]


def test_many_backward_passes_add_up():
    layer, rng = DynamicEmbedding(1, initializer=0.0), np.random.default_rng(0)
    optimizer = Optimizer(torch.optim.SGD(layer.parameters(), 1), model=layer)
    batches = rng.integers(50_000, size=(60, 5000))
    for ids in batches:
        layer(ids).sum().backward()
    assert len(layer.weight.inbox) < 30
    optimizer.step()
    same(layer.table.lookup(np.arange(50_000))[:, 0], -np.bincount(batches.ravel(), None, 50_000))


@pytest.mark.parametrize("twist", ["inputs", "frozen", "shared", "own mode", "hook", "ids change"])
def test_a_collection_off_its_usual_path(twist):
    tables = dict.fromkeys("ab", zeros_table()) if twist == "shared" else {}
    layer = DynamicEmbeddingCollection(list("abc"), 1, tables=tables, initializer=0.0)
    optimizer, calls = Optimizer(torch.optim.SGD(layer.parameters(), 1), model=layer), []
    layer.tables["b"].upsert([7], [[0]])
    for _ in range(2):  # The second step finds the layer's anchors cached.
        layer.b.requires_grad_(twist != "frozen").train(twist != "own mode")
        if twist == "hook" and not calls:
            layer.b.weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.sum()))
        loss = (layer(ids := torch.full((1, 3), 7))[0, :, 0] * torch.tensor([1, 2, 4])).sum()
        ids += twist == "ids change"
        loss.backward(inputs=[layer.a.weight, layer.c.weight] if twist == "inputs" else None)
        optimizer.step()
        optimizer.zero_grad()
    b = 0 if twist in ("inputs", "frozen") else -4
    expected = [-6, -6, -8] if twist == "shared" else [-2, b, -8]
    assert [table.lookup(7).item() for table in layer.tables.values()] == expected
    assert calls == [2, 2] * (twist == "hook")
