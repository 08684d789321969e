"""The tests that `make test-oldest` skips, since the old libraries lack what they try."""

import re
from importlib import metadata

import pytest
from packaging.version import Version

CURRENT = {
    "torch": "2.13",
    "keras": "3.16",
    "fsspec": "2025.9",
}  # From these on, nothing is skipped.
LACKING = [
    ("torch", r"test_torch_muon", "has no Muon"),
    ("torch", r"torch-SparseAdam-options7-|without_the_kernel", "has no decoupled_weight_decay"),
    ("torch", r"torch\.export\.export\(rows", "refuses a live table, but hides the remedy"),
    ("torch", r"resumes_in_a_window\[.-options1", "cannot flatten the state of tied weights"),
    ("torch", r"beside_fsdp2", "cannot leave a parameter out of FSDP2"),
    (
        "torch",
        r"compile_whole|default_compiler|a_compiled_lookup_serves",
        "breaks the graph",
    ),
    ("torch", r"every_compiler\[(script|fx)", "cannot trace arange of a size"),
    ("torch", r"every_compiler\[(fullgraph|strict)", "breaks the graph in a layer of fields"),
    ("torch", r"stored_once_and_narrow\[torch-3000", "writes 250 kB of notes into the file"),
    ("fsspec", r"after_a_kill\[s3", "hangs in a forked process"),
    ("keras", r"ScheduleFreeAdamW", "has no ScheduleFreeAdamW"),
    ("keras", r"test_a_multi_optimizer", "has no MultiOptimizer"),
    ("keras", r"fine_tuning_in_inference_mode", "overrides an inner call's training=False"),
    ("keras", r"test_keras_resumes.*\.keras", "cannot open the files of a later Keras"),
]


def skip_what_is_lacking(items):
    for package, pattern, lack in LACKING:
        matching = [item for item in items if re.search(pattern, item.nodeid)]
        if matching and Version(version := metadata.version(package)) < Version(CURRENT[package]):
            for item in matching:
                item.add_marker(pytest.mark.skip(f"{package} {version} {lack}"))
