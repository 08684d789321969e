"""Every public name has a docstring that names its arguments, with an example that runs."""

import doctest
import importlib
import inspect
import re
import tempfile

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from processes import redis_server

import gradpipe as gp
import gradpipe.jax as gj
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.tensorflow import v1

# docs/api.md tells readers of these.
IMPORTS = dict(np=np, torch=torch, tf=tf, keras=keras, gp=gp, gt=gt, gk=gk, v1=v1)  # noqa: C408
IMPORTS |= dict(jax=jax, jnp=jax.numpy, optax=optax, gj=gj)  # noqa: C408
MODULES = (
    *("", ".init", ".rules", ".torch", ".torch.lightning", ".jax"),
    *(".tensorflow", ".tensorflow.v1", ".tensorflow.v1.keras.layers"),
)
MADE_BY_GRADPIPE = gp.Context, gp.Gradients, gp.Ops
ELSEWHERE = r"arguments\s+are\s+those\s+of|takes\s+\S+\s+arguments"


def public_objects():
    for suffix in MODULES:
        module = importlib.import_module("gradpipe" + suffix)
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield pytest.param(value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("value", list(public_objects()))
def test_the_arguments_are_named(value):
    arguments = [] if value in MADE_BY_GRADPIPE else inspect.signature(value).parameters.values()
    names = [a.name for a in arguments if "VAR" not in a.kind.name and a.name[0] != "_"]
    text = value.__doc__.partition("Example:")[0]
    unnamed = [name for name in names if not re.search(rf"\b{name}\b", text)]
    assert not unnamed or re.search(ELSEWHERE, text)


@pytest.mark.slow
@pytest.mark.parametrize("value", list(public_objects()))
def test_the_examples_run(value, tmp_path, monkeypatch):
    def run(owner, **more):
        examples = doctest.DocTestFinder().find(owner, globs=IMPORTS | more)
        runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
        for example in examples:
            monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
            runner.run(example, out=report.append)
        assert not runner.failures, "".join(report)

    assert ">>> " in value.__doc__
    if value is gp.RedisTable:
        with redis_server(tmp_path) as (url, _):
            return run(value, url=url)
    run(value)
    if value is gp.Table:
        run(gp.Table.__base__)
