"""The examples, the docs' code and the wheel, run as a user would."""

import json
import re
import shutil
import zipfile

import pytest
from processes import ROOT, WITHOUT_GRADPIPE, python, require

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
PAGES = [
    pytest.param(page, framework, id=f"{page.stem} {framework or ''}".strip())
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in (text := page.read_text())
    for framework in (("PyTorch", "Keras") if "```python\n# Keras\n" in text else [None])
]
OTHER = {"PyTorch": ("# Keras\n", "tensorflow", "keras"), "Keras": ("# PyTorch\n", "torch")}
HIDE = """import sys
from importlib.machinery import PathFinder
class Without(PathFinder):
    def find_spec(name, *rest):
        return None if name in {} else PathFinder.find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Without"""


def rmse(result):
    assert "tables: 671 users, 8," in result.stdout
    return float(re.search(r"held-out RMSE: ([\d.]+)", result.stdout)[1])


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The project's files, and the folder that their sdist unpacks to."""
    folder = tmp_path_factory.mktemp("sdist")
    made = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".git", *made))
    files = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, source)
    (built,) = folder.glob("gradpipe-*.tar.gz")
    shutil.unpack_archive(built, folder, filter="data")
    return files, folder / built.name.removesuffix(".tar.gz")


def test_the_sdist_holds_the_whole_project(unpacked):
    files, folder = unpacked
    assert len(files) > 300
    assert not [name for name in files if not (folder / name).exists()]


@pytest.fixture(scope="module")
def wheel(unpacked, tmp_path_factory):
    """An environment in which gradpipe is the sdist's wheel, outside the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, unpacked[1])
    (built,) = folder.glob("gradpipe-*-py3-none-any.whl")
    assert {"gradpipe/py.typed", "gradpipe/tables/stores/redis/write.lua"} <= set(
        zipfile.ZipFile(built).namelist()
    )
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", built)
    environment = {"PYTHONPATH": str(folder / "site")}
    assert (
        str(folder)
        in python("-c", "import gradpipe; print(gradpipe.__file__)", env=environment).stdout
    )
    assert (
        "import-tfra"
        in python(folder / "site" / "bin" / "gradpipe", "--help", env=environment).stdout
    )
    return environment


@pytest.fixture(scope="module")
def movielens(wheel):
    return python(EXAMPLES / "movielens.py", env=wheel)


@pytest.fixture(scope="module")
def one_process(movielens):
    return rmse(movielens)


def test_movielens(one_process):
    assert one_process <= 0.89


def test_movielens_with_int8_rows(movielens, one_process):
    narrow = float(re.search(r"with int8 rows: ([\d.]+)", movielens.stdout)[1])
    assert abs(narrow - one_process) < 0.002


def test_movielens_with_bfloat16_rows(one_process):
    halved = rmse(python(EXAMPLES / "movielens.py", "--row-dtype", "bfloat16"))
    assert 0 < abs(halved - one_process) < 0.003


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_movielens_keras(wheel, backend):
    hidden = HIDE.format({"tensorflow", "jax", "torch"} - {backend})
    program = f"{hidden}\nimport movielens_keras"
    env = {**wheel, "KERAS_BACKEND": backend}
    assert rmse(python("-c", program, env=env, cwd=EXAMPLES)) <= 0.89


def test_movielens_flax():
    assert rmse(python(EXAMPLES / "movielens_flax.py")) <= 0.89


def test_movielens_under_torchrun(one_process):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    result = python(*torchrun, "--master-port", 29500, EXAMPLES / "movielens.py", isolated=True)
    assert rmse(result) == pytest.approx(one_process, abs=0.01)


def test_movielens_on_spark(one_process, tmp_path):
    require(shutil.which("java"), "Java")
    result = python(EXAMPLES / "movielens_spark.py", isolated=True, cwd=tmp_path)
    assert rmse(result) == pytest.approx(one_process, abs=0.01)


def test_deepfm():
    out = python(EXAMPLES / "deepfm.py").stdout
    dense, lazy, caught_up, hashed = map(float, re.findall(r"AUC ([\d.]+)", out))
    assert abs(dense - caught_up) <= 0.0005
    assert lazy > hashed > 0.7


def test_two_tower():
    ours, popularity = map(
        float, re.findall(r": ([\d.]+)", python(EXAMPLES / "two_tower.py").stdout)
    )
    assert ours > 1.5 * popularity > 0.03


def test_retrieval_in_keras(tmp_path):
    out = python(EXAMPLES / "retrieval_keras.py", tmp_path).stdout
    ours, popularity, exported = map(float, re.findall(r"^[a-z ]+: ([\d.]+)$", out, re.M))
    assert ours > 1.5 * popularity > 0.03
    assert exported == pytest.approx(ours, abs=0.002)
    program = """import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
ids = {"user": [1], "recent": [[1, 260]], "rated": [[1, 260]]}
print(model.serve({name: tf.constant(x, tf.int64) for name, x in ids.items()}).numpy()[0].tolist())
"""
    best = json.loads(python("-c", WITHOUT_GRADPIPE + program, tmp_path).stdout)
    assert len(set(best) - {0, 1, 260}) == 10


def test_live_serving():
    out = python(EXAMPLES / "live_serving.py").stdout
    live, stale = map(float, re.search(r"live ([\d.]+), stale ([\d.]+)", out).groups())
    assert live < stale - 0.01
    assert out.splitlines()[-2].split()[-1] == "4000"


def test_warm_start():
    out = python(EXAMPLES / "warm_start.py").stdout
    warm, cold = map(float, re.search(r"warm ([\d.]+), cold ([\d.]+)", out).groups())
    assert warm < cold - 0.01
    assert "fresh: 'features.genres'" in out


def test_gradient_health(tmp_path):
    out = python(EXAMPLES / "gradient_health.py", tmp_path / "health.png").stdout
    assert "Vanishing: stem.weight" in out
    assert "Not finite: hidden.weight caused 1" in out
    assert (tmp_path / "health.png").stat().st_size > 10_000


@pytest.mark.parametrize(("page", "framework"), PAGES)
def test_the_code_in_the_docs(page, framework, tmp_path):
    """A page's ```python blocks are one program. Those marked ```py are not run.

    If some are marked for a framework, it is one for each, which cannot import the other."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if framework:
        mark, *absent = OTHER[framework]
        blocks = [HIDE.format(absent), *(block for block in blocks if not block.startswith(mark))]
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert python("page.py", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}).returncode == 0
