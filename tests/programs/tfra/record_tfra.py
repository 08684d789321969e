"""Run these programs on the real TFRA, with only their import changed, and keep what they print.

make tfra; .venv-tfra/bin/python tests/programs/tfra/record_tfra.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

OURS = "from gradpipe.tensorflow import v1 as de"
THEIRS = "from tensorflow_recommenders_addons import dynamic_embedding as de"
HERE = Path(__file__).parent

for name in ("tfra_graph", "tfra_keras", "tfra_training", "tfra_checkpoints"):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program.py")
        program.write_text((HERE / f"{name}.py").read_text().replace(OURS, THEIRS))
        saved = HERE.parents[1] / "data" / name if name == "tfra_checkpoints" else folder
        environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}
        environment["SAVING"] = "1"
        out = subprocess.check_output([sys.executable, program, saved], env=environment, text=True)
    (HERE.parents[1] / "data" / f"{name}.json").write_text(out.splitlines()[-1] + "\n")
