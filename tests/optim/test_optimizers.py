"""Row updates against the same optimizer on dense weights."""

import keras
import numpy as np
import pytest
import torch
from rig import Stock, close, contents, make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

ROWS, DIM = 5, 19
START = np.random.default_rng(0).normal(size=(ROWS, DIM)).astype(np.float32)


class TorchOwn(torch.optim.Optimizer):
    """Its state starts from the weights, and it counts steps in a Python number."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if "trail" not in state:
                    state["trail"] = p.clone()
                state["step"] = state.get("step", 0) + 1
                state["trail"].lerp_(p.grad, 0.3)
                p -= group["lr"] * state["trail"] / state["step"]


class KerasOwn(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.trails = [self.add_variable_from_reference(v, "trail", "ones") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        trail = self.trails[self._get_variable_index(variable)]
        trail.assign(0.7 * trail + 0.3 * gradient)
        self.assign_sub(
            variable, learning_rate * trail / keras.ops.cast(self.iterations + 1, "float32")
        )


class TorchAdagradSubclass(torch.optim.Adagrad):
    pass


TORCH = [
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (
        "Adagrad",
        {"lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 0.01, "weight_decay": 0.1},
    ),
    ("Adam", {"betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.8, 0.5), "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.3, "fused": True}),
    ("SparseAdam", {"eps": 0.01, "weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    *((name, {}) for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", TorchOwn)),
    (TorchAdagradSubclass, {"initial_accumulator_value": 0.3, "lr_decay": 0.2}),
]
KERAS = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"initial_accumulator_value": 0.3, "epsilon": 0.01, "weight_decay": 0.1}),
    ("Adam", {"beta_1": 0.8, "beta_2": 0.5, "epsilon": 0.01, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.3}),
    ("SparseAdam", {"beta_2": 0.5, "epsilon": 0.01, "weight_decay": 0.2, "amsgrad": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Ftrl", {"l1_regularization_strength": 0.1, "l2_shrinkage_regularization_strength": 0.1}),
    *(
        (name, {})
        for name in ("Adadelta", "Adamax", "Lion", "Nadam", "ScheduleFreeAdamW", KerasOwn)
    ),
]


def dense_optimizer(front, kind, options, rate=0.1):
    """The stock optimizer, with no gradpipe in it, and a function that steps one weight."""
    kind = "Adam" if kind == "SparseAdam" else kind
    if front == "torch":
        weight = torch.nn.Parameter(torch.tensor(START))
        optimizer = (getattr(torch.optim, kind) if isinstance(kind, str) else kind)(
            [weight], lr=rate, **options
        )

        def step(grad):
            weight.grad = torch.tensor(grad)
            optimizer.step()

        def tensors():
            return [
                weight.data,
                *(v for v in optimizer.state[weight].values() if getattr(v, "ndim", 0)),
            ]

        return step, tensors, lambda tensor, value: tensor.copy_(torch.tensor(value))
    weight = keras.Variable(START)
    optimizer = (getattr(keras.optimizers, kind) if isinstance(kind, str) else kind)(
        learning_rate=rate, **options
    )
    optimizer.build([weight])
    return (
        lambda grad: optimizer.apply([keras.ops.convert_to_tensor(grad)], [weight]),
        lambda: [weight, *(v for v in optimizer.variables if v.ndim)],
        lambda variable, value: variable.assign(value),
    )


def filled_table(**options):
    table = gp.Table(DIM, **options)
    table.upsert(range(ROWS), START)
    return table


def steps_sparse_itself(front, kind, options):
    """A stock embedding is then not lazy. torch/test_tools.py has the bare optimizer."""
    moving = options.get("momentum") and not options.get("weight_decay")
    return (front, kind) == ("torch", "SGD") and moving


@pytest.mark.slow
@pytest.mark.parametrize("all_rows", [True, False], ids=["all rows", "some rows"])
@pytest.mark.parametrize(
    ("front", "kind", "options"),
    [("torch", *case) for case in TORCH] + [("traced", *case) for case in KERAS],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_rows_train_as_a_dense_matrix_does(front, kind, options, all_rows):
    """With some rows, the reference is the dense step with the others and their state put back."""
    rng = np.random.default_rng(1)
    rig = make(front, [], {"t": filled_table(), "e": Stock(START)}, kind, 0.1, **options)
    step, tensors, assign = dense_optimizer(front, kind, options)
    for number in range(7):
        chosen = np.arange(ROWS) if all_rows or number == 0 else rng.permutation(ROWS)[:2]
        ids = np.concatenate([chosen, chosen[:1]])
        rows, dense = rng.normal(size=(len(ids), DIM)).astype(np.float32), np.zeros_like(START)
        np.add.at(dense, ids, rows)
        before = [np.array(tensor) for tensor in tensors()]
        step(dense)
        for tensor, old in zip(tensors(), before, strict=False):
            assign(tensor, np.where(np.isin(range(ROWS), ids)[:, None], np.array(tensor), old))
        rig.step(t=(ids, rows), e=(ids, rows))
        for name in "t" if steps_sparse_itself(front, kind, options) and not all_rows else "te":
            close(rig.rows(name, list(range(ROWS))), np.array(tensors()[0]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "options"), KERAS[:-1], ids=lambda value: str(value)[:20])
def test_without_lazy_a_stock_keras_embedding_trains_as_if_dense(kind, options):
    rig = make(
        "eager",
        [],
        {"e": Stock(START)},
        "Adam" if kind == "SparseAdam" else kind,
        0.1,
        lazy=False,
        **options,
    )
    step, tensors, _ = dense_optimizer("eager", kind, options)
    for ids in ([0, 0, 1], [3, 2, 3]):
        dense = np.zeros_like(START)
        np.add.at(dense, ids, START[:3])
        step(dense)
        rig.step(e=(ids, START[:3]))
    close(rig["e"], np.array(tensors()[0]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    ("front", "kind", "options", "move"),
    [
        (
            "torch",
            "SGD",
            {"momentum": 0.9, "dampening": 0.5},
            0.1,
        ),  # Its first gradient, undampened.
        ("torch", "Rprop", {}, 0.1),
        ("torch", "Adamax", {}, 0.1 * 0.1 / (1 - 0.9**3)),
        ("torch", TorchOwn, {}, 0.1 * 0.3 / 3),
        ("torch", TorchAdagradSubclass, {"initial_accumulator_value": 3}, 0.05),
        ("eager", "Adagrad", {"initial_accumulator_value": 3.0}, 0.05),
        ("eager", "Adamax", {}, 0.1 * 0.1 / (1 - 0.9**3)),
        ("eager", KerasOwn, {}, 0.1 / 3),
    ],
)
def test_a_late_row_has_fresh_state_and_the_tables_step_count(front, kind, options, move, stock):
    if stock and steps_sparse_itself(front, kind, options):
        move = 0.05  # The stock optimizer dampens all but the parameter's first gradient.
    rig = make(
        front, [], {"e": Stock(np.zeros((2, 1))) if stock else zeros_table()}, kind, 0.1, **options
    )
    for ids in ([0], [0], [0, 1]):
        rig.step(e=(ids, np.ones(len(ids))))
    close(rig.rows("e", [1]), [[-move]])


def test_more_rows_than_one_block_of_the_general_keras_path():
    ids, grads = np.arange(2500), np.random.default_rng(0).normal(size=(2500, 64))
    rig = make("traced", [], {"t": zeros_table(64), "w": np.zeros((2500, 64))}, "Nadam", 0.1)
    for _ in range(2):
        rig.step(t=(ids, grads), w=grads)
    close(rig.rows("t", ids), rig["w"], rtol=1e-4)


def test_untouched_rows_and_moments_keep_every_bit(front):
    rig = make(front, [], {"t": gp.Table(3)}, "Adam")
    rig.step(t=([0], [1, 2, 3]))
    before = {"row": rig.rows("t", [0]), **rig["t"].state([0])}
    rig.step(t=([1], [1, 2, 3]))
    assert list(before) == ["row", "m", "v"]
    same({"row": rig.rows("t", [0]), **rig["t"].state([0])}, before)


def test_only_rows_in_the_gradient_decay(front):
    table = zeros_table()
    table.upsert([0, 1], [[1], [1]])
    rig = make(front, [], {"t": table, "e": Stock([[1], [1]])}, "AdamW", 0.1, weight_decay=0.5)
    rig.step(t=([0], [0]), e=([0], [0]))
    close([rig.rows(name, [0, 1]) for name in "te"], [[[0.95], [1]]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("correction", "move"), [("global", 0.2515), ("per_row", 0.1)])
def test_sparse_adam_bias_correction(framework, correction, move):
    parts = {"t": zeros_table(), "e": Stock(np.zeros((2, 1)))}
    rig = make(framework, [], parts, "SparseAdam", 0.1, bias_correction=correction)
    for row in [0] * 999 + [1]:
        rig.step(t=([row], [1]), e=([row], [1]))
    close([rig.rows(name, [1]) for name in "te"], [[[-move]]] * 2, rtol=3e-4)


@pytest.mark.parametrize(
    ("front", "kind"),
    [
        ("torch", "Adafactor"),
        ("torch", "LBFGS"),
        *(("eager", k) for k in ("Adafactor", "Lamb", "Muon")),
    ],
)
def test_an_optimizer_that_couples_rows_is_refused_unless_the_table_has_a_rule(front, kind):
    options = {"exclude_embeddings": False} if kind == "Muon" else {}
    with pytest.raises(TypeError, match=f"{kind} cannot .* t.*rule="):
        make(front, [], {"t": zeros_table(2)}, kind, **options).step(t=([1], [1, 1]))
    if kind != "LBFGS":
        rig = make(front, [], {"t": zeros_table(2, rule=gp.rules.SGD(2))}, kind, **options)
        rig.step(t=([1], [1, 1]))
        same(rig.rows("t", [1]), [[-2, -2]])


def test_torch_muon_is_refused():
    model = torch.nn.ModuleList([torch.nn.Linear(2, 2, bias=False), gt.DynamicEmbedding(2)])
    muon = torch.optim.Muon(model[0].parameters())
    muon.add_param_group({"params": model[1].parameters()})
    with pytest.raises(TypeError, match=r"Muon cannot .* depends on the other rows"):
        gt.Optimizer(muon, model=model)


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (
            gp.rules.SGD(0.1, momentum=0.9, weight_decay=0.1),
            ("torch", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ),
        (gp.rules.Adagrad(0.1, eps=0.1), ("torch", "Adagrad", {"eps": 0.1})),
        (gp.rules.Adam(0.1, weight_decay=0.2), ("torch", "AdamW", {"weight_decay": 0.2})),
        (gp.rules.Adam(0.1, bias_correction="per_row"), ("torch", "Adam", {})),
        (
            gp.rules.Ftrl(0.1, l1=0.5, l2=0.2, beta=0.3),
            (
                "eager",
                "Ftrl",
                {"l1_regularization_strength": 0.5, "l2_regularization_strength": 0.2, "beta": 0.3},
            ),
        ),
    ],
)
def test_rules(framework, rule, reference):
    rig, (step, tensors, _) = (
        make(framework, [], {"t": filled_table(rule=rule)}),
        dense_optimizer(*reference),
    )
    for grads in np.random.default_rng(0).normal(size=(4, ROWS, DIM)).astype(np.float32):
        rig.step(t=(range(ROWS), grads))
        step(grads)
    close(rig.rows("t", range(ROWS)), np.array(tensors()[0]), rtol=1e-4, atol=1e-5)


def test_rowwise_adagrad_with_a_rate_function(framework):
    rule = gp.rules.RowwiseAdagrad(lambda updates: 0.5**updates, eps=0.1, weight_decay=0.2)
    rig, expected, sums = make(framework, [], {"t": filled_table(rule=rule)}), START, 0
    for number, grads in enumerate(np.random.default_rng(0).normal(size=(3, ROWS, DIM))):
        rig.step(t=(range(ROWS), grads))
        grads = grads + 0.2 * expected
        sums = sums + (grads**2).mean(axis=1, keepdims=True)
        expected = expected - 0.5**number * grads / (np.sqrt(sums) + 0.1)
    close(rig.rows("t", range(ROWS)), expected)
    close(rig["t"].state(range(ROWS))["row_accumulator"], sums[:, 0])


def test_a_loaded_state_of_another_kind_is_replaced_with_a_warning(tmp_path):
    table = filled_table()
    make("torch", [], {"t": table}, "Adam", 0.0).step(t=([0], START[:1]))
    table.save(tmp_path)
    table = gp.Table.load(tmp_path)
    with pytest.warns(UserWarning, match=r"another optimizer's state \(m, v\)"):
        make("torch", [], {"t": table}, "Adagrad", 0.0).step(t=([0], START[:1]))
    same(table.lookup(range(ROWS)), START)
    assert list(table.state([0])) == ["accumulator"]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64], ids=["kernel", "tensor operations"]
)
def test_torch_sparse_adam_on_its_own(dtype):
    def model():
        return [torch.nn.Parameter(torch.tensor(START, dtype=dtype)) for _ in range(2)]

    ours, theirs = model(), model()
    optimizers = [
        gt.SparseAdam(ours, lr=0.1, eps=1e-12),
        torch.optim.SparseAdam(theirs[:1], lr=0.1, eps=1e-12),
        torch.optim.Adam(theirs[1:], lr=0.1, eps=1e-12),
    ]
    for ids in ([0, 0, 1], [4, 1], [2]):
        for sparse, dense in (ours, theirs):
            rows = torch.nn.functional.embedding(torch.tensor(ids), sparse, sparse=True)
            (rows.sin().sum() + dense.cos().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(ours[0].detach(), theirs[0].detach())
    same(ours[1].detach().numpy(), theirs[1].detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_keras_sparse_adam_on_its_own_merges_ids_before_clipping(clip, jit):
    import tensorflow as tf

    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    options = {clip: 0.5, "epsilon": 0.1, "weight_decay": 0.1}
    ours, theirs = keras.Variable(START), keras.Variable(START[:1])
    sparse, dense = gk.SparseAdam(schedule, **options), keras.optimizers.Adam(schedule, **options)
    sparse = gk.SparseAdam.from_config(sparse.get_config())
    step = tf.function(
        lambda rows: sparse.apply([tf.IndexedSlices(rows, tf.constant([0, 0]))], [ours]),
        jit_compile=jit,
    )
    for rows in (START[:2], START[2:4]):
        step(tf.constant(rows))
        dense.apply([tf.constant(rows.sum(axis=0, keepdims=True))], [theirs])
    close(ours.numpy()[:1], theirs.numpy(), rtol=1e-4)
    same(ours.numpy()[1:], START[1:])


def test_each_table_follows_its_own_parameter_group():
    fields = gt.DynamicEmbeddingCollection(["a", "b", "c"], 1, initializer=0.0)
    a, b, c = fields.parameters()
    groups = [{"params": [a, c]}, {"params": [b], "lr": 3, "maximize": True}]
    optimizer = gt.Optimizer(torch.optim.SGD(groups, lr=1), model=fields)
    for moved in (1, 2):
        fields([[7, 7, 7]]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert [t.lookup(7).item() / moved for t in fields.tables.values()] == [-1, 3, -1]
    groups = optimizer.param_groups
    groups[1]["params"].append(groups[0]["params"].pop())
    fields([[8, 8, 8]]).sum().backward()
    optimizer.step()
    assert [t.lookup(8).item() for t in fields.tables.values()] == [-1, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AdamW", "RMSprop", "SparseAdam"])
@pytest.mark.parametrize("front", ["eager", "traced"])
def test_what_is_excluded_from_weight_decay_does_not_decay(front, kind):
    parts = {name: gp.Table(1, initializer=1.0) for name in "tu"}
    parts |= {name: Stock([[1]]) for name in "ef"}
    rig = make(front, [], parts, kind, 0.1, weight_decay=0.5)
    rig.optimizer.exclude_from_weight_decay([rig.layers[name].embeddings for name in "te"])
    rig.step(**dict.fromkeys(parts, ([0], [0])))
    close([rig.rows(name, [0]).item() for name in "tuef"], [1, 0.95, 1, 0.95])


@pytest.mark.parametrize("decoupled", [False, True])
def test_sparse_adam_decays_rows_as_adam_does_without_the_kernel(decoupled):
    ours, theirs = (torch.nn.Parameter(torch.tensor(START, dtype=torch.float64)) for _ in range(2))
    options = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": decoupled}
    optimizers = gt.SparseAdam([ours], **options), torch.optim.Adam([theirs], **options)
    for _ in range(3):
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            rows = torch.nn.functional.embedding(torch.arange(ROWS), weight, sparse=weight is ours)
            rows.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    close(ours.detach(), theirs.detach())


def test_another_optimizer_starts_its_step_count_again_and_the_next_save_is_whole(tmp_path):
    table = filled_table()
    rig = make("torch", [], {"t": table}, "Adagrad", 0.0)
    for _ in range(3):
        rig.step(t=([0], START[:1]))
    table.save(tmp_path)
    make("torch", [], {"t": table}, "Adam", 0.1).step(t=([1], np.ones(DIM)))
    close(table.lookup([1]), START[1:2] - 0.1)  # Adam's first step is as long as its rate.
    table.save(tmp_path, incremental=True)
    same(contents(gp.Table.load(tmp_path)), contents(table))
