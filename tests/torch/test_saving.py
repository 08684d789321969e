"""A table through the tools that save PyTorch models. Those of several ranks are in programs/."""

import contextlib
import copy
import io
import os

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from rig import Stock, close, contents, make, same, zeros_table
from torch import nn
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint import state_dict as dsd

import gradpipe as gp
from gradpipe.torch import DynamicEmbedding, DynamicEmbeddingCollection, DynamicFeatures, Optimizer

os.environ["HF_HUB_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("error:.*table", "ignore:torch.distributed is disabled")
IDS = np.arange(1000) * 2**40
TABLE_BYTES = 1000 * 3 * 16 * 4  # With Adam's state.


class Towers(nn.Module):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.query = DynamicEmbedding(16)
        self.fields = DynamicEmbeddingCollection(["a", "b"], 16, tables={"a": self.query.table})
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        return (
            self.head(self.query(ids) + self.fields({"a": ids, "b": ids % 3}).sum(1)).square().sum()
        )


def trained(model=None, steps=3):
    model = model or Towers()
    processors = [gp.Accumulate(2), gp.AutoClip()]
    optimizer = Optimizer(torch.optim.Adam(model.parameters()), processors, model=model)
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps):
    for _ in range(steps):
        model(IDS).backward()
        optimizer.step()


def agree(loaded, model):
    assert loaded.query.table is loaded.fields.tables["a"] is not model.query.table
    for name in "ab":
        same(contents(loaded.fields.tables[name]), contents(model.fields.tables[name]))
    same(loaded.eval()(IDS).item(), model.eval()(IDS).item())
    loaded.train(), model.train()


def saved_once(path):
    files = [path] if path.is_file() else path.iterdir()
    assert TABLE_BYTES < sum(file.stat().st_size for file in files) < 1.8 * TABLE_BYTES


@pytest.mark.parametrize(
    "tool", ["torch.save", "safetensors", "dcp", "dcp in place", "dcp to a file"]
)
def test_a_shared_table_is_saved_once_and_stays_shared(tool, tmp_path):
    (model, _), loaded, path = trained(), Towers(), tmp_path / "saved"
    if tool == "torch.save":
        torch.save(model.state_dict(), path)
        assert b"gradpipe" not in path.read_bytes()
        loaded.load_state_dict(torch.load(path, weights_only=True))
    elif tool == "safetensors":
        safetensors.torch.save_model(model, path)
        safetensors.torch.load_model(loaded, path)
    else:
        dcp.save(dsd.get_model_state_dict(model), checkpoint_id=path)
        if tool == "dcp to a file":
            format_utils.dcp_to_torch_save(path, tmp_path / "file")
            state = torch.load(tmp_path / "file", weights_only=True)
        else:
            dcp.load(state := dsd.get_model_state_dict(loaded), checkpoint_id=path)
        if tool != "dcp in place":
            dsd.set_model_state_dict(loaded, state)
    saved_once(path)
    agree(loaded, model)


def test_one_layers_entries_hold_its_shared_table():
    model, _ = trained()
    state = {k.removeprefix("fields.a."): v for k, v in model.state_dict().items() if ".a." in k}
    (layer := DynamicEmbedding(16)).load_state_dict(state)
    same(contents(layer.table), contents(model.query.table))


def test_the_first_releases_safetensors_with_a_shared_table_open(tmp_path):
    (model, _), loaded = trained(), Towers()
    state = {k: v.clone() for k, v in model.state_dict().items() if k.startswith("head")}
    state |= {f"fields.{name}.weight": torch.full((1,), 2.0**-14) for name in "ab"}
    for name in ("query", "fields.a", "fields.b"):
        arrays = contents(model.get_submodule(name).table)
        state |= {f"{name}.table.{key}": torch.tensor(value) for key, value in arrays.items()}
    safetensors.torch.save_file(state, tmp_path / "saved")
    safetensors.torch.load_model(loaded, tmp_path / "saved")
    agree(loaded, model)


@pytest.mark.parametrize(
    "options", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}]
)
@pytest.mark.parametrize("steps", [1, 3])
def test_distributed_checkpoint_resumes_in_a_window(tmp_path, options, steps):
    def state_of(job):
        return dict(enumerate(dsd.get_state_dict(*job, options=options)))

    options, first, second = dsd.StateDictOptions(**options), trained(steps=steps), trained(steps=0)
    dcp.save({"job": state_of(first)}, checkpoint_id=tmp_path)
    assert first[1].updates == steps // 2
    dcp.load(
        {"job": (state := {str(k): v for k, v in state_of(second).items()})}, checkpoint_id=tmp_path
    )
    dsd.set_state_dict(
        *second, model_state_dict=state["0"], optim_state_dict=state["1"], options=options
    )
    for job in (first, second):
        train(*job, 3)
    agree(second[0], first[0])
    assert second[1].updates == first[1].updates == steps // 2 + 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers(tmp_path, dtype):
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "towers"

    class Pretrained(Towers, transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.post_init()

    model, _ = trained(Pretrained(Config()))
    model.save_pretrained(tmp_path)
    saved_once(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path, dtype=dtype, use_kernels=False)
    assert loaded.query(IDS).dtype == dtype
    agree(loaded, model.to(dtype))
    trained(loaded, 2)
    assert loaded.query.table.stats().updates == 2

    file = tmp_path / "model.safetensors"
    tensors = {k: v for k, v in safetensors.torch.load_file(file).items() if "extra" not in k}
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, file, {"format": "pt"})
    with pytest.raises(RuntimeError, match="a table's weight, but not"):
        Pretrained.from_pretrained(tmp_path, use_kernels=False)


def test_the_trainer_of_transformers_clips_and_trains_a_table(tmp_path):
    import transformers

    class Model(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.rows = kind.from_pretrained(torch.arange(6.0).reshape(3, 2), freeze=False)

        def forward(self, ids):
            return {"loss": self.rows(ids).square().mean()}

    results = []
    for kind in (DynamicEmbedding, nn.Embedding):
        model, quiet = Model(kind), {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        optimizer = Optimizer(torch.optim.AdamW(model.parameters(), 0.1), model=model)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, **quiet)
        data = [{"ids": torch.arange(3)}] * 16
        transformers.Trainer(model, arguments, None, data, optimizers=(optimizer, None)).train()
        results.append(model.rows(torch.arange(3)).detach())
    close(*results)


def test_accelerate(tmp_path):
    import accelerate

    accelerator, (model, optimizer) = accelerate.Accelerator(cpu=True), trained()
    twin = copy.deepcopy((model, optimizer))
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.save_state(tmp_path)
    saved_once(tmp_path / "model.safetensors")
    train(model, optimizer, 2)
    accelerator.load_state(tmp_path)
    for job in ((model, optimizer), twin):
        train(*job, 3)
    agree(twin[0], model)
    with accelerate.init_empty_weights():
        empty = Towers()
    empty.load_state_dict(model.state_dict(), assign=True)
    agree(empty, model)


def test_lightning_averages_and_resumes_a_table(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, stock):
            super().__init__()
            kind = nn.Embedding if stock else DynamicEmbedding
            self.rows, self.seen = kind.from_pretrained(torch.ones(3, 1), freeze=False), []

        def training_step(self, ids):
            return (self.rows(ids) * 3).square().sum()

        def validation_step(self, ids):
            self.seen.append(self.rows(ids).item())

        def configure_optimizers(self):
            return Optimizer(torch.optim.SGD(self.parameters(), 0.1), model=self)

    results = []
    for stock in (False, True):
        path, data = tmp_path / f"{stock}.ckpt", torch.utils.data.DataLoader([0, 1, 0])
        for epochs in (1, 3):
            trainer = lightning.Trainer(
                max_epochs=epochs,
                callbacks=[lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)],
                gradient_clip_val=2,
                gradient_clip_algorithm="value",
                accelerator="cpu",
                logger=False,
                default_root_dir=tmp_path / str(epochs),
            )
            trainer.fit(model := Module(stock), data, data, ckpt_path=path if epochs > 1 else None)
            trainer.save_checkpoint(path)
        loaded = Module.load_from_checkpoint(path, stock=stock)
        results.append([*model.seen, *loaded.rows(torch.arange(3)).detach().ravel()])
    close(*results)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", ["collection", "features", "shared", "dict"])
def test_fields_in_another_order_are_refused(kind):
    def build(names):
        if kind == "collection":
            return nn.Sequential(DynamicEmbeddingCollection(names, 2))
        fields = {n: gp.Field(share="a") if kind == "shared" and n != "a" else 2 for n in names}
        return nn.Sequential(DynamicFeatures(fields, output="dict" if kind == "dict" else "concat"))

    saved, swapped, alike = build(["a", "b", "c"]), build(["a", "c", "b"]), build(["a", "b", "c"])
    saved[0].tables["b"].upsert([1], [[1, 2]])
    state = dict(sorted(through_a_file(saved.state_dict()).items()))
    with contextlib.nullcontext() if kind == "dict" else pytest.raises(RuntimeError, match="order"):
        swapped.load_state_dict(state)
    alike.load_state_dict(state)
    assert [len(model[0].tables["b"]) for model in (swapped, alike)] == [kind == "dict", 1]


@pytest.mark.parametrize("how", ["by shape", "no rows", "averaged", "soup", "cast"])
def test_a_state_that_has_lost_its_rows_says_so(how):
    (saved, other), model = (through_a_file(trained()[0].state_dict()) for _ in range(2)), Towers()
    own = model.state_dict()
    state = {
        "by shape": lambda: own | {k: v for k, v in saved.items() if v.shape == own[k].shape},
        "no rows": lambda: {k: v for k, v in saved.items() if v.shape == own[k].shape},
        "averaged": lambda: {k: (v + v) / 2 for k, v in saved.items()},
        "soup": lambda: {
            k: (v + other[k]) / 2 if v.is_floating_point() else v for k, v in saved.items()
        },
        "cast": lambda: {k: v.half() for k, v in saved.items()},
    }[how]()
    with pytest.raises(RuntimeError, match=r"different states|Load both|cast or av"):
        model.load_state_dict(state, strict=False)
    halved = {k: v.half() if v.is_floating_point() else v for k, v in saved.items()}
    model.load_state_dict(halved)
    assert len(model.query.table) == 1000


def test_built_on_the_meta_device():
    model, _ = trained()
    with torch.device("meta"):
        assigned, moved = Towers(), Towers()
    assigned.load_state_dict(model.state_dict(), assign=True)
    moved.to_empty(device="cpu").load_state_dict(model.state_dict())
    for each in (assigned, moved):
        agree(each, model)


def test_a_subclass_keeps_its_own_extra_state():
    class Counting(DynamicEmbedding):
        calls = 0

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, calls):
            self.calls = calls

    saved, loaded = Counting.from_pretrained([[1.0]], ["a"]), Counting(1)
    saved.calls = 5
    assert sorted(saved.state_dict()) == ["_extra_state", "table", "weight"]
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.calls, loaded.table.lookup("a")) == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_damaged_bytes_load_or_raise(seed):
    """Nothing that is loaded may crash a kernel."""
    rng, job = np.random.default_rng(seed), trained()
    for _ in range(150):
        part = job[rng.integers(2)]
        torch.save(part.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        data = state["gradpipe" if part is job[1] else "query._extra_state"][0]
        data[rng.integers(1500, size=2)] = torch.tensor(
            rng.choice(list(b"0123456789-[,"), 2), dtype=torch.uint8
        )
        model, optimizer = twin = copy.deepcopy(job)
        try:
            (model if part is job[0] else optimizer).load_state_dict(state)
        except (ValueError, RuntimeError) as error:
            assert "Cannot load" in str(error)
            agree(model, job[0])
        else:
            train(*twin, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Stock(np.zeros((10, 2))), "rows from 99,999 to 99,999, but the parameter has 10"),
        (Stock(np.zeros((100_000, 3))), r"shape \(1, 2\), where this model needs \(1, 3\)"),
        (zeros_table(3), "where this model needs"),
    ],
)
@pytest.mark.parametrize("built", [False, True])
def test_a_window_of_another_model_is_refused(framework, other, message, built, tmp_path):
    def state_of(optimizer):
        return optimizer.state_dict() if framework == "torch" else optimizer.saved_state.serialize()

    large, small = (
        make(framework, [gp.Accumulate(2)], {"e": part})
        for part in (Stock(np.zeros((100_000, 2))), other)
    )
    large.step(e=([99_999], [[1, 1]]))
    step = lambda: small.step(e=([], []))  # noqa: E731
    for _ in range(2 * built):
        step()
    torch_ = framework == "torch"
    load = small.optimizer.load_state_dict if torch_ else small.optimizer.saved_state.deserialize
    with pytest.raises(ValueError, match=message):
        load(state_of(large.optimizer))
        step()
