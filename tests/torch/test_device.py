"""Layers on an accelerator: what crosses, what waits, and what happens when memory runs out."""

import copy
import gc
from collections import Counter

import numpy as np
import pytest
import torch
from feature_models import fields, random_frame, tables
from rig import close, contents, end_step, make, same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import gradpipe as gp
import gradpipe.torch as gt
from gradpipe.torch.device import placement, pool, transfer

WAITING = "_local_scalar_dense nonzero _unique2 unique_dim masked_select equal"


class Traffic(TorchDispatchMode):
    """Counts what goes ``up`` to a device and comes ``down``, in transfers and in ``bytes``; the
    host's ``waits``; and all ``operations`` but views, which cost a device nothing."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, counts = kwargs or {}, func.overloadpacket.__name__, self.counts
        result = func(*args, **kwargs)
        far = [x for x in tree_leaves((args, result)) if torch.is_tensor(x) and not x.is_cpu]
        source = args[name == "copy_"] if name in ("_to_copy", "copy_") else None
        counts["float64"] += any(tensor.dtype == torch.float64 for tensor in far)
        if source is not None and source.is_cpu != result.is_cpu:
            counts["up" if source.is_cpu else "down"] += 1
            counts["bytes"] += source.numel() * source.element_size()
            counts["waits"] += result.is_cpu or not (kwargs.get("non_blocking") or any(args[2:]))
        counts["waits"] += bool(far) and name in WAITING.split()
        counts["operations"] += not func.is_view
        if len(far) == 1 and far[0] is result and result.device.type == "lazy":
            return torch._to_functional_tensor(result)  # As it would be, but for this mode.
        return result


def traffic(step):
    with Traffic() as mode:
        step()
    return mode.counts


def trainer(device, layer, inputs, processors=()):
    """A step of the layer and a dense head, after one that has added all rows."""
    model = nn.Sequential(layer, nn.Flatten(), nn.LazyLinear(1))
    model(inputs)
    optimizer = gt.Optimizer(
        torch.optim.Adam(model.to(device).parameters()), processors, model=model
    )

    def step():
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step(device)

    step()
    return step


def collection(count, **options):
    return gt.DynamicEmbeddingCollection([f"f{n}" for n in range(count)], 8, **options)


def distinct_ids(count):
    return torch.arange(50)[:, None].repeat(1, count)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def eager(request, monkeypatch):
    """A device that works in place, unlike the lazy one. The CPU gets an accelerator's code."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(placement, "device_for", placement.TorchDevice)
    return request.param


def roomy(monkeypatch):
    monkeypatch.setattr(pool, "_PAGE_FLOATS", 512)
    monkeypatch.setattr(pool, "_FEWEST_PAGES", 64)


@pytest.mark.parametrize(
    "clip", [gp.GlobalNormClip(0.1), gp.AutoClip(), gp.NormClip(0.1), gp.ValueClip(0.01)], ids=repr
)
@pytest.mark.parametrize(("storage", "most"), [("device", 1), ("host", 2)])
def test_a_step_of_26_fields_hardly_waits(device, storage, most, clip, monkeypatch):
    roomy(monkeypatch)
    step = trainer(
        device, collection(26, storage=storage), distinct_ids(26), [gp.SkipNonFinite(), clip]
    )
    counts = traffic(step)
    assert (counts["waits"], counts["float64"]) == (most, 0)


@pytest.mark.parametrize("row_dtype", ["float32", "bfloat16"])
def test_only_positions_cross(device, row_dtype):
    """In the worst case: no id repeats, the rows lie in many chunks, and nothing is remembered."""
    layer, ids = collection(26, storage="device", row_dtype=row_dtype), distinct_ids(26)
    step = trainer(device, layer, ids, [gp.CheckGradient(), gp.GlobalNormClip(0.1)])
    shared = layer.tables["f0"].store.local._contents.rows.pool
    assert len(shared.slabs) > 3
    shared._recent.clear()
    assert 8 <= traffic(step)["bytes"] / ids.numel() <= 24


def test_a_step_with_nothing_to_decide_never_waits(device):
    processors = [gp.Accumulate(1), gp.ValueClip(0.01), gp.AdaptiveClip(0.1)]
    counts = traffic(trainer(device, collection(2, storage="device"), distinct_ids(2), processors))
    assert (counts["waits"], counts["down"], counts["float64"]) == (0, 0, 0)


@pytest.mark.parametrize("kind", ["plain", "late", "features"])
def test_more_fields_take_no_more_operations(eager, kind):
    def operations(count):
        ids, options = distinct_ids(count), {"storage": "device", "catch_up": kind == "late"}
        layer = collection(count, **options)
        if kind == "features":  # Of two widths, in turn.
            layer = gt.DynamicFeatures({f"f{n}": 4 + 4 * (n % 2) for n in range(count)}, **options)
            ids = {f"f{n}": ids[:, n] for n in range(count)}
        step = trainer(eager, layer, ids, [gp.SkipNonFinite(), gp.GlobalNormClip(1e-3)])
        return traffic(step)["operations"]

    assert operations(4) == operations(26)


@pytest.mark.parametrize("kind", ["collection", "features", "limited bags"])
def test_host_rows_cross_once_each_way_through_pinned_memory(device, kind, monkeypatch):
    ids = distinct_ids(26)
    layer = collection(26, max_norm=1.0, default_row=True, padding_id=0)
    if kind == "features":
        layer = gt.DynamicFeatures({"a": 4, "b": gp.Field(8, combiner="mean")})
        ids = {"a": ["x", None], "b": [[1, 2], []]}
    elif kind == "limited bags":
        layer = gt.DynamicEmbeddingBag(8, max_norm=0.1)
    optimizer = gt.Optimizer(torch.optim.SGD(layer.to(device).parameters()), model=layer)
    staged, buffers = transfer.staged, []
    monkeypatch.setattr(transfer, "staged", lambda *a: buffers.append(staged(*a)) or buffers[-1])
    counts = traffic(lambda: (layer(ids).add_(1).sum().backward(), optimizer.step()))
    assert (counts["up"], counts["down"], counts["waits"]) == (1, 1, 1)
    assert [own.is_pinned() for own in buffers] == ([True] * 2 if device == "cuda" else [False])


@pytest.mark.parametrize("storage", ["device", "host", "mixed"])
def test_features_of_every_kind_equal_those_on_the_cpu(device, storage):
    results = []
    for place in (device, "cpu"):
        own, rng = tables(), np.random.default_rng(0)
        for name in {"device": own, "host": (), "mixed": ("user", "hash")}[storage]:
            own[name] = gp.Table(**{**own[name].options, "storage": "device"})
        layer = gt.DynamicFeatures(fields(own)).to(place)
        layer.year.requires_grad_(False)
        optimizer = gt.Optimizer(torch.optim.Adagrad(layer.parameters(), 0.1), model=layer)
        seen = []
        for training in (True, True, False, True):
            rows = layer.train(training)(random_frame(rng))
            rows.sin().sum().backward()
            if training:
                optimizer.step()
            optimizer.zero_grad()
            seen.append(rows.numpy(force=True))
            end_step(device)
        results.append((seen, {name: table.keys() for name, table in layer.tables.items()}))
    close(results[0][0], results[1][0], 1e-4, 1e-5)
    same(results[0][1], results[1][1])


@pytest.mark.parametrize("storage", ["device", "host"])
def test_learned_weights_frozen_fields_and_empty_batches(device, storage):
    results = []
    for place in (device, "cpu"):
        bag = gt.DynamicEmbeddingBag(3, seed=1, padding_id=0, storage=storage)
        both = collection(2, seed=1, storage=storage)
        weights = nn.ParameterList([torch.tensor([[1.0, 2, 3], [4, 5, 6]])])
        model = nn.ModuleList([bag, both, weights]).to(place)
        both.f0.requires_grad_(False)
        optimizer = gt.Optimizer(torch.optim.SGD(model.parameters(), 1), model=model)
        for ids in ([[1, 0, 2], [2, 2, 7]], np.zeros((0, 3), int), [[7, 1, 1], [0, 0, 0]]):
            ids = torch.tensor(ids)
            rows = bag(ids, None, weights[0][: len(ids)]), both(ids[:, :2])
            (rows[0].sin().sum() + rows[1].sin().sum()).backward()
            optimizer.step(), optimizer.zero_grad()
        assert len(both.tables["f0"]) == 0
        own = (
            bag.table.lookup([1, 2, 7]),
            weights[0].numpy(force=True),
            both.f1.all_rows()[1].numpy(force=True),
        )
        results.append(np.concatenate([np.ravel(part) for part in own]))
    close(*results)


def test_strings_that_share_a_hash_stay_apart(device, monkeypatch):
    from gradpipe.ids import arena

    resolve = arena.resolve  # Its flag is false when they do.
    monkeypatch.setattr(arena, "resolve", lambda *given: arena.Resolved(resolve(*given)[0], False))
    ours, theirs = (
        make(front, [], {"t": gp.Table(2, seed=1, storage="device")}) for front in (device, "torch")
    )
    for rig in (ours, theirs):
        for ids in (["a", "b", "a"], ["c", "b", "d"]):
            rig.step(t=(ids, np.arange(6)))
    same(ours["t"].keys(), ["a", "b", "c", "d"])
    close(ours.rows("t", list("abcd")), theirs.rows("t", list("abcd")))


# Moving


def device_of(table):
    return "cpu" if table.store.local.device is None else table.store.local.device.device.type


@pytest.mark.parametrize("storage", ["device", "host"])
def test_a_shared_table_follows_its_model_there_and_back(device, storage):
    def run(places):
        first = gt.DynamicEmbedding(4, seed=1, storage=storage, max_rows=6)
        model = nn.ModuleList([first, gt.DynamicEmbeddingBag(4, table=first.table)])
        for step, place in enumerate(places):
            model.to(place)
            assert model[0].weight is model[1].weight
            assert device_of(first.table) == (place if storage == "device" else "cpu")
            optimizer = gt.Optimizer(torch.optim.Adam(model.parameters()), model=model)
            ids = torch.arange(4)[None] + step
            (model[0](ids).sin().sum() + model[1](ids).sum()).backward()
            optimizer.step()
        assert device_of(copy.deepcopy(first.table)) == device_of(first.table)
        return first.table.state(first.table.keys())["m"], first.all_rows()[1].numpy(force=True)

    close(run(["cpu", device, "cpu", device]), run(["cpu"] * 4))


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("optimizer", ["AdamW", "NAdam"])
def test_under_a_default_device(device, storage, optimizer, tmp_path):
    def run():
        layer = gt.DynamicEmbeddingBag(4, seed=1, storage=storage, default_row=True)
        inner = getattr(torch.optim, optimizer)(layer.parameters())
        wrapper = gt.Optimizer(inner, [gp.Accumulate(2), gp.MapGradient(torch.sin)], model=layer)
        for step in range(4):
            layer([["a", None], ["b", str(step)]]).sum().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            wrapper.step()
            wrapper.load_state_dict(wrapper.state_dict())
            layer.load_state_dict(layer.state_dict())
        checkpoints = gt.Checkpoints(tmp_path / layer.weight.device.type, layer, wrapper)
        checkpoints.save(1), checkpoints.restore()
        return device_of(layer.table), layer.table.lookup(["a", "b", "3"])

    with torch.device(device):
        place, rows = run()
    assert place == (device if storage == "device" else "cpu")
    close(rows, run()[1])


def test_data_parallel_and_keras_say_what_to_do():
    import gradpipe.tensorflow as gk

    with pytest.raises(RuntimeError, match=r"DataParallel.*gp\.AllReduce"):
        collection(2)._replicate_for_data_parallel()  # What it calls, given two GPUs.
    with pytest.raises(ValueError, match="is for PyTorch"):
        gk.DynamicEmbedding(4, storage="device")


# Memory


def test_growing_moves_no_row_and_a_table_that_goes_frees_its_memory(device):
    layer = gt.DynamicEmbedding(4, storage="device").to(device)
    shared, chunks = layer.table.store.local._contents.rows.pool, {}
    for start in range(0, 2000, 100):
        layer.table.upsert(range(start, start + 100), np.full((100, 4), start))
        assert all(shared.slabs[number].rows is own for number, own in chunks.items())
        chunks = {number: chunk.rows for number, chunk in shared.slabs.items()}
        assert sum(map(len, chunks.values())) <= 1.5 * len(layer.table) + 4
    assert len(chunks) < 10
    same(layer.table.lookup(range(2000))[:, 0], np.arange(2000) // 100 * 100)
    del layer
    gc.collect()
    assert not shared.slabs


class Failing(TorchDispatchMode):
    """The device runs out of memory at the n-th operation that allocates, and stays so."""

    def __init__(self, left):
        super().__init__()
        self.left = left

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func._schema.is_mutable) and getattr(result, "nbytes", 0):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError("out of memory")
        return result


@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop"])
@pytest.mark.parametrize("first", [False, True], ids=["later", "first"])
def test_running_out_of_memory_at_any_point_leaves_the_tables_as_they_were(
    eager, optimizer, first, monkeypatch
):
    options = {"seed": 1, "max_rows": 30}
    grads = {"a": (np.arange(5, 45), np.ones((40, 2))), "b": ([1, 99], np.ones((2, 3)))}
    rigs = [
        make(
            front,
            [],
            {"a": gp.Table(2, storage=s, **options), "b": gp.Table(3, storage=s, **options)},
            optimizer,
        )
        for front, s in ((eager, "device"), ("torch", "host"))
    ]
    for rig in rigs:
        rig["b"].upsert([1, 2], np.ones((2, 3)))
        if not first:
            rig.step(a=(np.arange(9), np.ones((9, 2))), b=([1], np.ones((1, 3))))
    ours, failures = rigs[0], 0
    ours.optimizer.zero_grad()
    ours.backward(grads)
    before, staged = {name: contents(ours[name]) for name in "ab"}, transfer.staged

    def on_the_host(*arguments):
        with _disable_current_modes():
            return staged(*arguments)

    monkeypatch.setattr(transfer, "staged", on_the_host)
    while True:
        try:
            with Failing(failures):
                ours.optimizer.step()
            break
        except (MemoryError, torch.OutOfMemoryError):
            failures += 1
        assert [ours[name].stats().updates for name in "ab"] == [1 - first] * 2
        if failures % 8 == 0:
            same({name: contents(ours[name]) for name in "ab"}, before)
    assert failures > 20
    rigs[1].step(**grads)
    for name in "ab":
        close(ours.rows(name, range(100)), rigs[1].rows(name, range(100)))


def test_a_table_that_does_not_fit_stays_where_it_is(device, monkeypatch):
    layer = gt.DynamicEmbedding(4, storage="device")
    layer.table.upsert(range(99), np.ones((99, 4)))
    before = contents(layer.table)
    make_chunk = pool.Slab.__init__

    def at_most_20_pages(chunk, layout, number, pages, shift):
        if pages > 20:
            raise torch.OutOfMemoryError
        make_chunk(chunk, layout, number, pages, shift)

    monkeypatch.setattr(pool.Slab, "__init__", at_most_20_pages)
    monkeypatch.setattr(pool, "_FEWEST_PAGES", 64)
    with pytest.raises(MemoryError, match=r"cannot move.*out of memory.*unchanged"):
        layer.to(device)
    same(contents(layer.table), before)
    same(layer([1]).numpy(force=True), [[1] * 4])
    small = gt.DynamicEmbedding(4, storage="device")  # It makes do with a smaller chunk.
    small.table.upsert([1], np.ones((1, 4)))
    assert device_of(small.to(device).table) == device
