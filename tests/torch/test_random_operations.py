"""Random stock operations on a table and on a dense embedding: one result, or a harmless error."""

import copy

import numpy as np
import pytest
import torch
from rig import close, contents, same
from torch import nn

from gradpipe.torch import DynamicEmbedding, Optimizer

ROWS, DIM = 6, 4
EVERY = torch.arange(ROWS)
LEAVES = ["w", "w.data", "w.detach()", "g", "g", "g.data", "old", "old_g"]
UNARY = [
    *("{}.clone()", "-{}", "{}.abs()", "{}.square()", "{}.sign()", "{}.tanh()", "{} * 0.5"),
    *("{} / 4", "({} + 1)", "{}.clamp(-0.5, 0.5)", "{}.double()", "{}.half().float()", "{}.exp()"),
    *("{}.flatten().view_as(w)", "{}.T", "{}[1]", "{}[:2]", "{}.round()", "{}.relu()"),
    *("({} > 0.3)", "{}.isfinite()", "torch.zeros_like({})", "{}.softmax(1)", "{}.flip(0)"),
    *("nn.functional.normalize({})", "({} @ M.T)", "({} * M)", "({} * M[0])", "{}.cumsum(0)"),
]
BINARY = [
    *("({} + {})", "({} - {})", "({} * {})", "{}.lerp({}, 0.25)", "torch.maximum({}, {})"),
    *("torch.where(g > 0, {}, {})", "torch.add({}, {}, alpha=-0.1)"),
]
READS = [
    *("{}.sum()", "{}.norm()", "{}.norm(1)", "{}.max()", "{}.min()", "{}.mean()", "{}.std()"),
    *("{}.any()", "{}.all()", "{}.count_nonzero()", "{}.sum(0)", "{}.norm(dim=1)", "{}.median()"),
    *("{}.argmax()", "{}.numpy()", "{}.tolist()", "{}.dim()", "{}.shape[-1]", "{}.prod()"),
    *("torch.cat([{}.flatten(), M[0]]).norm()", "torch.equal({}, g)", "{}.amax(1)"),
]
WRITES = [
    *("w.data.copy_({})", "w.data.add_({}, alpha=0.1)", "w.data.lerp_({}, 0.5)", "w.data = {}"),
    *("g.copy_({})", "g.add_({})", "g.mul_({})", "w.grad = {}.detach().clone()"),
    *("old.lerp_({}, 0.5)", "g.mul_(0.5)", "g.clamp_(-1, 1)", "g.zero_()", "w.data.mul_(0.9)"),
    *("w.data.zero_()", "nn.init.normal_(w, 0, 0)", "w.data[2] = 0", "w.data.copy_(M)"),
    *("nn.utils.clip_grad_norm_([w], 1)", "nn.utils.clip_grad_value_([w], 0.5)"),
    *("old = w.detach().clone()", "old_g = g.clone()", "{}.sum().backward()"),
]
TRAINING = [
    *("optimizer.step()", "layer(ids).sin().sum().backward()"),
    "optimizer.zero_grad(); layer(ids).sin().sum().backward()",
    "layer.load_state_dict(state)",
    "state = copy.deepcopy(layer.state_dict())",
]


def expression(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    form = rng.choice(UNARY if rng.random() < 0.6 else BINARY)
    return f"({form.format(*(expression(rng, rng.integers(depth)) for _ in range(2)))})"


def start(stock, matrix):
    """Gives the names that the operations use. SGD moves no row that has no gradient."""
    kind = nn.Embedding if stock else DynamicEmbedding
    layer = kind.from_pretrained(matrix.clone(), freeze=False)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    optimizer = optimizer if stock else Optimizer(optimizer, model=layer)
    layer(EVERY[:3]).square().sum().backward()
    names = {"torch": torch, "nn": nn, "copy": copy, "M": matrix.flip(0), "optimizer": optimizer}
    names |= {"layer": layer, "w": layer.weight, "state": copy.deepcopy(layer.state_dict())}
    return names | {"old": layer.weight.detach().clone(), "old_g": layer.weight.grad.clone()}


def run(code, names, ids):
    names.update(g=names["w"].grad, ids=ids, result=0)
    exec(code, names)
    return torch.as_tensor(names["result"]).detach().double()


def is_valid(code, names, ids):
    """Whether the stock layer runs it, and stays finite and of its type and shape."""
    trial = copy.deepcopy({key: names[key] for key in ("layer", "optimizer", "old", "old_g")})
    trial = names | trial | {"w": trial["layer"].weight}
    trial["w"].grad = names["w"].grad.clone()
    try:
        result = run(code, trial, ids)
    except (RuntimeError, TypeError, IndexError):
        return False
    kept = trial["w"], trial["w"].grad, trial["old"]
    alike = all((x.shape, x.dtype) == ((ROWS, DIM), torch.float32) for x in kept)
    return alike and all(x.abs().max() < 1e3 for x in (*kept, result))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_same_result_or_an_error_that_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    matrix = torch.tensor(rng.normal(size=(ROWS, DIM)), dtype=torch.float32)
    ours, stock = start(False, matrix), start(True, matrix)
    table, served, refused = ours["layer"].table, 0, 0
    for _ in range(250):
        forms = [READS, WRITES, TRAINING][rng.choice(3, p=[0.45, 0.35, 0.2])]
        code = rng.choice(forms).format(expression(rng, rng.integers(3)))
        code = f"result = {code}" if forms is READS else code.replace("data = ", "data = 1 * ")
        ids = torch.tensor(rng.integers(ROWS, size=4))
        if not is_valid(code, stock, ids):
            continue
        before = contents(table)
        try:
            result = run(code, ours, ids)
        except RuntimeError as error:
            assert "table" in str(error), code
            same(contents(table), before)
            refused += 1
        else:
            np.testing.assert_allclose(result, run(code, stock, ids), 1e-3, 1e-4, err_msg=code)
            served += 1
        np.testing.assert_allclose(table.lookup(EVERY), stock["w"].detach(), 1e-3, 1e-4, code)
        close(ours["w"].grad.abs().sum(), stock["w"].grad.abs().sum(), 1e-3, 1e-4)
    assert served > 60 and refused > 30
