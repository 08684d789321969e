"""The layers of the package, its walls, and how many calls a step makes."""

import ast
import collections
import graphlib
import re
import sys
from pathlib import Path

import keras
import numba
import numpy as np
import pytest
import tensorflow as tf
import torch
from processes import python

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

PACKAGE = Path(gp.__file__).parent
TESTS = Path(__file__).parent
# Each may import only from those before it. The front ends are last, and apart.
LAYERS = [
    *("common", "kernels", "ids", "optim", "init", "rules", "engine", "tables/stores"),
    *("saving", "tables", "layers"),
    *("pipeline", "processors", "torch", "jax", "keras_base", "tensorflow", "keras"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


# The modules of the engine that other folders may import. None of them hands out a head.
ENGINE_DOORS = {
    f"engine.{name}"
    for name in (
        *("table", "local_tables", "local_update", "plan", "records", "matrix", "locks", "shards"),
        *(
            "block_update",
            "listing",
            "options",
            "initializers",
            "first_values",
            "owners.state_keeper",
        ),
        *("snapshots.capture", "snapshots.chunks", "snapshots.snapshot"),
        *("storage.devices", "storage.rows"),
    )
}
FOR_THE_PIPELINE = {"entries", "parts", "with_parts", "missing_parameters", "step", "gates"}
STACK_READERS = {"_getframe", "_current_frames", "currentframe", "extract_stack", "f_back"}


def attributes_in(tree, use=ast.expr_context):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if isinstance(node.ctx, use)}


def imports_of(name):
    """The module and name of all that a module takes from the package."""
    for node in ast.walk(MODULES[name]):
        if isinstance(node, ast.ImportFrom):
            base = (node.module or "").split(".")
            if node.level:
                base = name.split(".")[: -node.level] + base
            elif base.pop(0) != "gradpipe":
                continue
            for alias in node.names:
                inner = ".".join(filter(None, [*base, alias.name]))
                yield (inner if inner in MODULES else ".".join(filter(None, base))), alias.name


def private_attributes(tree):
    """Those that it uses on an object other than ``self``."""
    for node in ast.walk(tree):
        private = isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if private and getattr(node.value, "id", None) not in ("self", "cls"):
            yield node.attr


def layer_of(module):
    path = module.replace(".", "/") + "/"
    return next((layer for layer in LAYERS if path.startswith(layer + "/")), None)


def test_imports_go_one_way():
    graph = {name: {module for module, _ in imports_of(name)} for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(MODULES)
    for name, used in graph.items():
        own, others = layer_of(name), {layer_of(module) for module in used}
        if own in LAYERS:
            allowed = set(LAYERS[: LAYERS.index(own) + 1]) - ({"torch", "jax"} - {own})
            assert others & set(LAYERS) <= allowed, name


def test_no_module_reaches_into_another():
    defined = {
        name: {
            node.name
            if isinstance(node, ast.FunctionDef)
            else getattr(node, "attr", None) or node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", 0), ast.Store)
            if isinstance(node, ast.FunctionDef | ast.Attribute | ast.Name)
        }
        for name, tree in MODULES.items()
    }
    of_libraries = {"_values", "_fields", "_fields_", "_parameters", "_buffers"}
    ours = set().union(*defined.values()) - of_libraries
    for name, tree in MODULES.items():
        assert set(private_attributes(tree)) & ours <= defined[name], name
        assert not [n for module, n in imports_of(name) if n[0] == "_" and n != module], name


def test_built_in_processors_use_only_the_public_api():
    names = [name for name in MODULES if name.startswith("processors.")]
    assert len(names) > 5
    for name in names:
        assert not list(private_attributes(MODULES[name])), name
        taken = {n for module, n in imports_of(name) if not module.startswith("processors")}
        assert taken - {"checks", "Tensor", "Scalar"} <= set(gp.__all__), name
        assert not attributes_in(MODULES[name]) & FOR_THE_PIPELINE, name


def test_only_the_engine_and_the_kernels_see_inside_a_table():
    for name, tree in MODULES.items():
        if layer_of(name) not in ("engine", "kernels"):
            assert not attributes_in(tree) & {"head", "contents", "_contents"}, name
            for module, taken in imports_of(name):
                assert layer_of(module) != "engine" or module in ENGINE_DOORS, (name, module)
                assert module != "kernels.head" or taken == "STALE", name


def test_only_quirks_read_the_stack_or_change_the_class_of_an_object():
    for name, tree in MODULES.items():
        if name.endswith(".quirks") or name == "common.callers":
            continue
        assert {taken for module, taken in imports_of(name) if module == "common.callers"} <= {
            "warn"
        }
        assert not attributes_in(tree) & STACK_READERS, name
        assert "__class__" not in attributes_in(tree, ast.Store), name


@pytest.mark.parametrize("module", ["torch.quirks", "keras_base.quirks", "tensorflow.quirks"])
def test_each_quirk_names_its_test(module):
    sources = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    functions = [node for node in MODULES[module].body if isinstance(node, ast.FunctionDef)]
    assert len(functions) > 5
    for function in functions:
        named = re.search(r"Test: (test_\w+)", ast.get_docstring(function))
        assert named, function.name
        assert f"def {named[1]}(" in sources, function.name


def test_no_folder_is_a_heap():
    for root in (PACKAGE, TESTS):
        folders = collections.Counter(path.parent for path in root.rglob("*.py"))
        assert not [folder for folder, files in folders.items() if files > 20]


def test_tests_mirror_the_package_and_import_no_other_test():
    for path in TESTS.rglob("test_*.py"):
        assert (PACKAGE / path.parent.relative_to(TESTS)).is_dir(), path
        assert not re.search(r"^\s*(from|import) [\w.]*\btest_", path.read_text(), re.M), path


@pytest.mark.slow
def test_mypy_finds_a_users_slips(tmp_path):
    lines = ["import gradpipe as gp", "import gradpipe.tensorflow as gk, gradpipe.torch as gt"]
    for front in ("gt", "gk"):
        lines += [
            f"{front}.DynamicEmbedding(4, min_count=2).table.save('a')",
            f"{front}.DynamicEmbedding(4, min_cuont=2)  # wrong",
            f"{front}.DynamicEmbedding(4).table.sve('a')  # wrong",
            f"{front}.DynamicEmbeddingBag(4, padding_id=0, ttl=3).table.stats().rows",
            f"{front}.DynamicEmbeddingBag(4, max_rows='many')  # wrong",
            f"{front}.DynamicEmbeddingCollection(['a'], 4).tables['a'].restrict(1)",
            f"{front}.DynamicEmbeddingCollection(['a'], 4, tll=1)  # wrong",
            f"{front}.DynamicEmbedding(4, table=gp.RedisTable('', '', 4)).table.save('a')  # wrong",
        ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    (tmp_path / "mypy.ini").write_text(
        "[mypy-keras.*,tensorflow.*,numba.*]\nfollow_imports = skip\n[mypy]"
    )
    out = python("-m", "mypy", "user.py", cwd=tmp_path, check=False).stdout
    found = {int(line.split(":")[1]) for line in out.splitlines() if ": error:" in line}
    assert found == {number for number, line in enumerate(lines, 1) if "wrong" in line}, out


def kernel_calls(step):
    """The names of the kernels that a step calls from Python, once all are compiled."""
    calls = []

    def counted(name, kernel):
        return lambda *arguments: (calls.append(name), kernel(*arguments))[1]

    step(), step()
    with pytest.MonkeyPatch.context() as patch:
        for module in [m for name, m in sys.modules.items() if name.startswith("gradpipe.")]:
            for name, value in list(vars(module).items()):
                is_compiled = isinstance(value, numba.core.dispatcher.Dispatcher)
                if is_compiled and value.targetoptions.get("nogil") and name != "address_of":
                    patch.setattr(module, name, counted(name, value))
        step()
    return calls


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"rule": gp.rules.SGD(lambda n: 1), "min_count": 2, "max_rows": 3, "padding_id": 0}],
)
def test_a_step_calls_each_kernel_once_for_any_number_of_fields(as_dict, options):
    def step_for(count):
        names = [f"f{i}" for i in range(count)]
        layer = gt.DynamicEmbeddingCollection(names, 4, **options)
        processors = [gp.SkipNonFinite(), gp.GlobalNormClip(0.1)]
        optimizer = gt.Optimizer(torch.optim.Adam(layer.parameters()), processors, model=layer)
        ids = torch.arange(5)[:, None].repeat(1, count)
        given = dict(zip(names, ids.unbind(1), strict=True)) if as_dict else ids

        def step():
            layer(given).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return step

    padding = ["compact"] if "padding_id" in options else []
    expected = [*padding, "plan", "gather", "merge", "prepare", "commit"]
    assert kernel_calls(step_for(2)) == kernel_calls(step_for(40)) == expected


def test_a_graph_calls_python_three_times_for_any_number_of_fields():
    layer = gk.DynamicEmbeddingCollection([f"f{i}" for i in range(30)], 4)
    optimizer = gk.Optimizer(keras.optimizers.Adam(), [gp.GlobalNormClip(0.1)])

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    graph = step.get_concrete_function(np.zeros((5, 30), np.int64)).graph
    calls = [op for op in graph.get_operations() if op.type == "PyFunc"]
    assert len(calls) == 3
    assert max(len(op.inputs) + len(op.outputs) for op in calls) <= 10
