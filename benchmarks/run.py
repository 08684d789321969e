"""Run all benchmarks, or those named, each in a process of its own. The output is Markdown."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # For PyTorch's tensors. gradpipe asks for its own.
SECTIONS = {
    "against_fbgemm": "embeddings",
    "against_sparse_adam": "embeddings",
    "against_the_floor": "floor",
    "processors": "beside_the_path",
    "without_a_kernel": "beside_the_path",
    "two_ranks": "beside_the_path",
    "few_ids": "beside_the_path",
    "processors_in_keras": "in_keras",
    "requests": "answering",
    "serving_threads": "answering",
    "top_k": "retrieval",
    "converted": "retrieval",
    "in_jax": "on_jax",
    "in_fit_on_jax": "on_jax",
    "shapes": "embeddings",
    "catching_up": "embeddings",
    "half_rows": "storages",
    "on_disk": "storages",
    "against_tfra": "in_keras",
    "whole_model": "criteo",
    "strings": "columns",
    "conversions": "columns",
    "mixed_fields": "columns",
    "field_memory": "columns",
    "strings_in_keras": "criteo",
    "overheads": "embeddings",
    "dense": "embeddings",
    "table_size": "in_keras",
    "growing": "growth",
    "large": "growth",
    "stream": "growth",
    "checkpoints": "growth",
    "versions": "serving",
    "following": "serving",
    "startup": "growth",
    "all_reduce": "workers",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(SECTIONS)}")
failed = []
for section in chosen:
    print(f"## {section}\n", flush=True)
    program = f"import {SECTIONS[section]} as module; module.{section}()"
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **HUGE_PAGES, **os.environ}
    if subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment
    ).returncode:
        failed.append(section)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
