"""A signal's handler never sees half a change, and no signal is lost."""

import signal

import pytest
from processes import PROGRAMS, python, redis_server


def check(*arguments, timeout=300):
    assert python(PROGRAMS / "signalled.py", *arguments, timeout=timeout).stdout == "whole\n"


@pytest.mark.slow
@pytest.mark.parametrize("front", ["torch", "eager"])
def test_at_any_moment_of_a_step_or_an_edit(front, tmp_path):
    check("steps_and_edits", tmp_path, front)


@pytest.mark.slow
def test_at_any_moment_of_a_save(tmp_path):
    check("saves", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("front", ["torch", "eager"])
def test_a_handler_saves_a_version_at_any_moment(front, tmp_path):
    check("versions", tmp_path, front)


@pytest.mark.slow
def test_a_handler_saves_during_a_lookup_on_disk(tmp_path):
    check("lookups_on_disk", tmp_path)


@pytest.mark.slow
def test_in_the_first_step_of_a_large_table(tmp_path):
    check("large_first_steps", tmp_path)


@pytest.mark.slow
def test_while_a_step_waits_for_a_server(tmp_path):
    with redis_server(tmp_path) as (url, server):
        check("a_hung_server", tmp_path, url, server.pid, timeout=90)


@pytest.mark.slow
def test_a_traced_step_ends_before_a_ctrl_c_is_raised():
    program = """
import os, signal, gradpipe as gp, rig
signal.signal(signal.SIGINT, signal.default_int_handler)
def rate(updates):
    if updates == 1:
        os.kill(os.getpid(), signal.SIGINT)
    return 1
job = rig.make("traced", [], {"w": [0], "t": rig.zeros_table(rule=gp.rules.SGD(rate))})
try:
    for _ in range(3):
        job.step(w=[1], t=([1], [1]))
except KeyboardInterrupt:
    print(job["w"].item(), job.rows("t", [1]).item(), job.optimizer.updates)
"""
    assert python("-c", program).stdout == "-2.0 -2.0 2\n"


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_step_that_never_would():
    program = """
import signal, time, gradpipe as gp, gradpipe.torch as gt, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
def stuck(grad):
    signal.raise_signal(signal.SIGINT)
    print("held", flush=True)
    signal.raise_signal(signal.SIGINT)
    time.sleep(100)
model = torch.nn.Linear(1, 1)
optimizer = gt.Optimizer(torch.optim.SGD(model.parameters()), [gp.MapGradient(stuck)], model=model)
model(torch.ones(1)).backward()
optimizer.step()
"""
    result = python("-c", program, check=False, timeout=60)
    assert (result.stdout, result.returncode) == ("held\n", -signal.SIGINT)


def test_every_held_signal_is_handled_though_one_handler_raises():
    program = """
import faulthandler, signal, sys
from gradpipe.common.signals import held
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
signal.signal(signal.SIGUSR2, lambda *_: print("second"))
faulthandler.register(signal.SIGUSR2, sys.stderr, chain=True)  # A native handler in front.
try:
    with held:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        print("changed")
except ZeroDivisionError:
    signal.raise_signal(signal.SIGUSR2)
"""
    result = python("-c", program)
    assert result.stdout.split() == ["changed", "second", "second"]
    assert result.stderr.count("most recent call first") == 2
