"""The tests that only `make test-long` runs, so that `make test` takes about 20 minutes.

They start several processes, train on real data, or repeat a trial many times.
"""

import re

import pytest

LONGEST = {
    "test_examples": [
        "on_spark",
        "under_torchrun",
        "with_bfloat16_rows",
        r"movielens_keras\[(tensorflow|torch)",
        "deepfm",
        "two_tower",
        "retrieval_in_keras",
        "live_serving",
        "gradient_health",
        r"in_the_docs\[(export|tables|features|processors|storage|tutorial Keras)",
    ],
    "test_structure": ["mypy_finds"],
    "test_signals": [r"at_any_moment.*\[eager", "step_or_an_edit"],
    "test_workers": [
        r"\[(tf_worker|mirrored|torch_tools|torch_worker-3)",
        "on_other_ranks",
    ],
    "test_table": ["bounds_checks_on"],
    "test_redis": ["24_equally_stale", "two_processes_on_one_row"],
    "test_checkpoints_apart": ["after_a_kill", "on_an_object_store"],
    "test_checkpoints": [r"\[traced-memory"],
    "test_soundness": ["a_rank_dies"],
    "test_onnx": ["bags_with_offsets", "every_torch_layer"],
    "test_graph_mode": ["after_disable_v2_behavior"],
    "test_tfra": ["keras_demo"],
    "test_backends": [r"another_back_end\[torch"],
    "test_catch_up": [r"keras_matches_a_dense_matrix\[[1-5]"],
    "test_old_programs": [r"outside_a_session\[True", r"what_it_gave\[keras-0"],
}


def mark_the_longest(items):
    for item in items:
        if any(re.search(pattern, item.name) for pattern in LONGEST.get(item.path.stem, ())):
            item.add_marker(pytest.mark.long)
