"""A table's optimizer state belongs to the optimizer that made it, as a stock weight's does."""

import copy
import pickle

import numpy as np
import pytest
import torch
from rig import close, contents, end_step, same
from torch import nn, optim

import gradpipe as gp
from gradpipe.torch import Checkpoints, DynamicEmbedding, Optimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:gradpipe")
START = torch.tensor(np.random.default_rng(0).normal(size=(4, 2)), dtype=torch.float32)
EVERY = torch.arange(4)
KINDS = {
    "Adam": lambda p: optim.Adam(p, 0.1),
    "Adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    "momentum": lambda p: optim.SGD(p, 0.1, 0.9),
    "NAdam": lambda p: optim.NAdam(p, 0.1),
    "RMSprop": lambda p: optim.RMSprop(p, 0.1, momentum=0.5),
    "subclass": lambda p: type("Mine", (optim.Adagrad,), {})(p, 0.1, initial_accumulator_value=2),
}


class Job:
    """Makes layers and optimizers, of tables or of the stock kind."""

    def __init__(self, stock, kind, device="cpu", **options):
        self.stock, self.kind, self.device, self.options = stock, KINDS[kind], device, options

    def layer(self):
        if self.stock:
            return nn.Embedding.from_pretrained(START.clone(), freeze=False)
        return DynamicEmbedding.from_pretrained(START, freeze=False, **self.options).to(self.device)

    def wrap(self, inner, layer):
        return inner if self.stock else Optimizer(inner, model=layer)

    def optimizer(self, layer, kind=None):
        return self.wrap((kind or self.kind)(layer.parameters()), layer)

    def trained(self):
        layer = self.layer()
        optimizer = self.optimizer(layer)
        train(layer, optimizer, 10)
        return layer, optimizer


def train(layer, optimizer, scale, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (scale * layer(EVERY).sin()).sum().backward()
        optimizer.step()
        end_step(layer.weight.device.type)
    return layer(EVERY).detach().cpu()


def saved(*things):
    return [copy.deepcopy(thing.state_dict()) for thing in things]


def new_optimizer(job):
    layer, _ = job.trained()
    return train(layer, job.optimizer(layer), -1)


def new_optimizer_on_loaded_weights(job):
    (layer := job.layer()).load_state_dict(job.trained()[0].state_dict())
    return train(layer, job.optimizer(layer), -1)


def new_optimizer_on_a_copy(job):
    layer = copy.deepcopy(job.trained()[0])
    return train(layer, job.optimizer(layer), -1)


def earlier_weights_under_the_same_optimizer(job):
    layer, optimizer = job.trained()
    (best,) = saved(layer)
    train(layer, optimizer, 3)
    layer.load_state_dict(best)
    return train(layer, optimizer, -1)


def earlier_weights_saved_with_the_later_optimizer(job):
    layer, optimizer = job.trained()
    (best,) = saved(layer)
    train(layer, optimizer, 3)
    layer.load_state_dict(best)
    weights, state = saved(layer, optimizer)
    (layer := job.layer()).load_state_dict(weights)
    (optimizer := job.optimizer(layer)).load_state_dict(state)
    return train(layer, optimizer, -1)


def rolling_both_back(job):
    results = []
    for order in (1, -1):
        both = job.trained()
        states = saved(*both)
        train(*both, 3)
        for thing, state in list(zip(both, states, strict=True))[::order]:
            thing.load_state_dict(state)
        results.append(train(*both, -1))
    return torch.cat(results)


def an_optimizer_loaded_before_it_is_wrapped(job):
    first, optimizer = job.trained()
    weights, state = saved(first, getattr(optimizer, "inner_optimizer", optimizer))
    (layer := job.layer()).load_state_dict(weights)
    (inner := job.kind(layer.parameters())).load_state_dict(state)
    return train(layer, job.wrap(inner, layer), -1)


def a_new_wrapper_around_the_same_optimizer(job):
    layer, optimizer = job.trained()
    return train(layer, job.wrap(getattr(optimizer, "inner_optimizer", optimizer), layer), -1)


def an_optimizer_loaded_with_its_first_state(job):
    layer = job.layer()
    (first,) = saved(optimizer := job.optimizer(layer))
    train(layer, optimizer, 10)
    optimizer.load_state_dict(first)
    return train(layer, optimizer, -1)


def a_copy_of_both(job):
    return train(*copy.deepcopy(job.trained()), -1)


def turns_with_an_optimizer_that_has_no_state(job):
    layer, optimizer = job.trained()
    plain = job.optimizer(layer, lambda p: optim.SGD(p, 0.1))
    for _ in range(2):
        train(layer, plain, 1)
        train(layer, optimizer, -1)
    return layer(EVERY).detach().cpu()


PROGRAMS = [
    *(new_optimizer, new_optimizer_on_loaded_weights, new_optimizer_on_a_copy),
    *(earlier_weights_under_the_same_optimizer, earlier_weights_saved_with_the_later_optimizer),
    *(rolling_both_back, an_optimizer_loaded_before_it_is_wrapped, a_copy_of_both),
    *(a_new_wrapper_around_the_same_optimizer, an_optimizer_loaded_with_its_first_state),
    turns_with_an_optimizer_that_has_no_state,
]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("kind", KINDS)
def test_as_a_stock_weight(program, kind):
    close(program(Job(False, kind)), program(Job(True, kind)), 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_as_a_stock_weight_with_catch_up(program):
    close(program(Job(False, "Adam", catch_up=True)), program(Job(True, "Adam")), 1e-4, 1e-5)


@pytest.mark.parametrize("program", [new_optimizer, earlier_weights_under_the_same_optimizer])
@pytest.mark.parametrize("kind", ["Adam", "RMSprop"])
def test_as_a_stock_weight_on_a_device(program, kind, device):
    ours = program(Job(False, kind, device, storage="device"))
    close(ours, program(Job(True, kind)), 1e-4, 1e-5)


def test_clearing_the_state_starts_afresh():
    job = Job(False, "Adam")
    layer, optimizer = job.trained()
    assert optimizer.state[layer.weight]["step"] == 3
    optimizer.state.clear()
    close(train(layer, optimizer, -1), new_optimizer(Job(True, "Adam")))


def test_a_stock_optimizer_that_was_pickled_with_its_model_goes_on():
    job = Job(False, "Adam")
    layer, optimizer = job.trained()
    copied, inner = pickle.loads(pickle.dumps((layer, optimizer.inner_optimizer)))
    same(train(copied, job.wrap(inner, copied), -1), train(layer, optimizer, -1))


@pytest.mark.parametrize("copied", [False, True])
def test_the_state_of_a_tables_own_checkpoint_goes_on(copied, tmp_path):
    job = Job(False, "Adam")
    layer, optimizer = job.trained()
    layer.table.save(tmp_path)
    loaded = DynamicEmbedding(2, table=gp.Table.load(tmp_path))
    loaded = copy.deepcopy(loaded) if copied else loaded
    same(train(loaded, job.optimizer(loaded), -1), train(layer, optimizer, -1))


def test_the_state_of_a_rule_goes_on():
    job = Job(False, "Adam", rule=gp.rules.Adam(0.1))
    same(new_optimizer_on_loaded_weights(job), train(*job.trained(), -1))


def test_a_new_optimizer_after_a_restore_starts_afresh(tmp_path):
    job = Job(False, "Adam")
    Checkpoints(tmp_path, *job.trained()).save(1)
    layer = job.layer()
    Checkpoints(tmp_path, layer, job.optimizer(layer)).restore()
    close(train(layer, job.optimizer(layer), -1), new_optimizer(Job(True, "Adam")))


def test_a_version_of_earlier_weights_has_the_later_optimizers_state(tmp_path):
    job = Job(False, "Adam")
    layer, optimizer = job.trained()
    (best,) = saved(layer)
    train(layer, optimizer, 3)
    layer.load_state_dict(best)
    Checkpoints(tmp_path, layer, optimizer).save(1)
    resumed = job.layer()
    Checkpoints(tmp_path, resumed, loaded := job.optimizer(resumed)).restore()
    same(train(resumed, loaded, -1), train(layer, optimizer, -1))


@pytest.mark.parametrize("second", ["Adam", "RMSprop"])
def test_two_optimizers_cannot_take_turns(second):
    job = Job(False, "Adam")
    layer, first = job.trained()
    train(layer, job.optimizer(layer, KINDS[second]), 1)
    before = contents(layer.table)
    (again := job.optimizer(layer)).load_state_dict(first.state_dict())
    for optimizer in (first, again):
        with pytest.raises(RuntimeError, match="take turns"):
            train(layer, optimizer, 1)
    same(contents(layer.table), before)


def test_an_optimizer_cannot_go_back_without_its_model():
    layer, optimizer = Job(False, "Adam").trained()
    (earlier,) = saved(optimizer)
    train(layer, optimizer, 1)
    optimizer.load_state_dict(earlier)
    with pytest.raises(RuntimeError, match=r"after 3 steps.*those of step 6"):
        train(layer, optimizer, 1)


def test_a_first_step_that_fails_leaves_the_state_to_its_owner():
    def fail(*_):
        raise KeyError

    job = Job(False, "Adam")
    layer, optimizer = job.trained()
    (other := job.optimizer(layer)).inner_optimizer.register_step_pre_hook(fail)
    with pytest.raises(KeyError):
        train(layer, other, 1)
    same(train(layer, optimizer, -1), train(*job.trained(), -1))
